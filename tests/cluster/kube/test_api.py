"""What a user sees when there is no cluster to talk to, and which requests are sent again."""

import json
import socket
import socketserver
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from unittest import mock

import pytest

from tests.support.running import rlk
from trainer.cluster import submit
from trainer.cluster.kube.api import Api, ApiError, UnreachableError, retry
from trainer.errors import RlkError


def test_no_image_no_kubeconfig_and_no_server_are_one_line_each(project, monkeypatch):
    assert "no image is set" in rlk("submit", "rloo.yaml", code=2).stderr
    assert rlk("list", code=2).stderr.startswith("error: no cluster to talk to")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{closed.getsockname()[1]}"
        config = {
            "clusters": [{"name": "c", "cluster": {"server": server}}],
            "contexts": [{"name": "mine", "context": {"cluster": "c"}}],
        }
        Path("kubeconfig").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", "kubeconfig")
        (line,) = rlk("list", "--context=mine", code=1).stderr.splitlines()
    assert line.startswith(f"error: cannot reach the cluster at {server} (context mine)")


def test_a_lost_connection_is_tried_again_and_told_once(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    said, lost = [], UnreachableError("no route")
    assert retry(mock.Mock(side_effect=[lost, lost, "found"]), said.append) == "found"
    assert said == ["no route; trying again"]
    with pytest.raises(UnreachableError):
        retry(mock.Mock(side_effect=[lost, "found"]), said.append, seconds=0)
    with pytest.raises(ApiError):
        retry(mock.Mock(side_effect=[ApiError("forbidden", 403), "found"]), said.append)


def test_a_workload_is_sent_again_only_while_its_runtime_is_not_seen(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    unseen = ApiError("the runtime must be created before the TrainJob", 403)
    api = mock.Mock(**{"create.side_effect": [unseen, "created", ApiError("invalid", 422), "created"]})
    assert submit._create_once_seen(api, {}, dry_run=False) == "created"
    with pytest.raises(ApiError, match="invalid"):
        submit._create_once_seen(api, {}, dry_run=False)


def api_at(server, tmp_path, monkeypatch, user=(), **cluster):
    config = {
        "clusters": [{"name": "c", "cluster": {"server": server, **cluster}}],
        "users": [{"name": "u", "user": dict(user) or {"token": "a"}}],
        "contexts": [{"name": "mine", "context": {"cluster": "c", "user": "u"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    return Api("mine", None)


@contextmanager
def serving(handler):
    with socketserver.TCPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        page = b"<html>\r\n<head><title>414 Request-URI Too Large</title></head>\r\n</html>"
        self.wfile.write(b"HTTP/1.1 414 Too Large\r\nContent-Length: %d\r\n\r\n%s" % (len(page), page))


def test_a_proxys_refusal_of_an_exec_keeps_its_status(tmp_path, monkeypatch):
    with serving(Refusing) as port, pytest.raises(ApiError, match=r"^HTTP 414 Request-URI Too Large$"):
        api_at(f"http://127.0.0.1:{port}", tmp_path, monkeypatch).execute("pod", "volume", ["true"])


class RefusingBehindSocks(Refusing):
    """Speaks the opening of SOCKS 5, and then answers in the place of the server that was asked for."""

    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\5\0")
        self.rfile.read(10)
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        super().handle()


def test_requests_and_execs_go_through_a_socks_proxy(tmp_path, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with serving(RefusingBehindSocks) as port:
        proxy = {"proxy-url": f"socks5://127.0.0.1:{port}"}
        api = api_at(f"http://127.0.0.1:{port}", tmp_path, monkeypatch, **proxy)
        for ask in (api.version, lambda: api.execute("pod", "volume", ["true"])):
            with pytest.raises(ApiError, match="HTTP 414"):
                ask()


def test_a_credential_plug_in_that_fails_says_to_log_in(tmp_path, monkeypatch):
    plug_in = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh"}
    plug_in["args"] = ["-c", "echo the session has expired >&2; exit 1"]
    with pytest.raises(RlkError, match=r"the session has expired\); log in again$"):
        api_at("https://127.0.0.1:1", tmp_path, monkeypatch, {"exec": plug_in})
