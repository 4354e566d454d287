"""What a user sees when there is no cluster to talk to, and which requests are sent again."""

import json
import socket
from pathlib import Path
from unittest import mock

import pytest

from tests.support.running import rlk
from trainer.cluster import submit
from trainer.cluster.kube.api import ApiError, UnreachableError, retry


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
