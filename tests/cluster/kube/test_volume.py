"""The volume's agent, run on this machine behind a connection that may drop."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest

from trainer.cli import terminal
from trainer.cluster.kube.volume import Volume
from trainer.cluster.run import fetch_run
from trainer.errors import RlkError

WEIGHTS = os.urandom(1_000_000)


class Connection:
    """Stands in for the WebSocket of an exec, and fails with `error` once it has carried `limit` bytes."""

    def __init__(self, command, limit, error):
        self.url, self.carried = urlencode([("command", part) for part in command]), 0
        self._limit, self._error = limit, error
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._process = subprocess.Popen([sys.executable, *command[1:]], **pipes)

    def settimeout(self, seconds):
        pass

    def send_binary(self, message):
        self._process.stdin.write(message[1:])

    def recv(self):
        if self.carried >= self._limit:
            raise self._error
        if data := self._process.stdout.read(min(32768, self._limit - self.carried)):
            self.carried += len(data)
            return b"\1" + data
        return b"\3" + json.dumps({"status": "Failure" if self._process.wait() else "Success"}).encode()

    def shutdown(self):
        self._process.kill()
        self._process.communicate()


@pytest.fixture
def remote(tmp_path):
    """A run whose `fetch(limit, error)` returns its connections and its progress in bytes."""
    folder = tmp_path / "volume"
    (folder / "export").mkdir(parents=True)
    (folder / "a.log").write_text("first")
    (folder / "empty").touch()
    (folder / "export/weights").write_bytes(WEIGHTS)

    def fetch(limit=10**9, error=None):
        connections, progress = [], []

        def execute(pod, container, command):
            connections.append(Connection(command, limit, error))
            return connections[-1]

        api = SimpleNamespace(namespace="team", execute=execute)
        volume = Volume(api, "pod", "volume", print)
        run = SimpleNamespace(api=api, name="run", folder=folder, volume=lambda: nullcontext(volume))
        fetch_run(run, tmp_path / "copy", lambda *_: nullcontext(progress.append), with_checkpoints=False)
        return connections, sum(progress)

    return SimpleNamespace(folder=folder, copy=tmp_path / "copy", fetch=fetch)


def test_a_fetch_goes_on_after_dropped_connections_and_its_urls_are_short(remote):
    connections, progress = remote.fetch(300_000, ConnectionResetError())
    assert (remote.copy / "export/weights").read_bytes() == WEIGHTS
    assert sorted(path.name for path in remote.copy.iterdir()) == [".fetched", "a.log", "empty", "export"]
    assert progress == len(WEIGHTS) + len("first")
    assert sum(each.carried for each in connections) < len(WEIGHTS) + 2000
    assert max(len(each.url) for each in connections) < 1000


def test_the_next_fetch_keeps_what_arrived_unless_the_file_has_changed(remote):
    with pytest.raises(RlkError, match="the same command goes on"):
        remote.fetch(600_000, RlkError("log in again"))
    (remote.folder / "a.log").write_text("another")
    (remote.folder / "empty").unlink()
    connections, _ = remote.fetch()
    assert sum(each.carried for each in connections) < 402_000
    assert (remote.copy / "export/weights").read_bytes() == WEIGHTS
    assert (remote.copy / "a.log").read_text() == "another" and not (remote.copy / "empty").exists()


def test_progress_is_printed_in_lines_where_there_is_no_terminal(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "_LINE_SECONDS", 0)
    with terminal.transfer("fetching", 4_000_000) as advance:
        advance(1_000_000)
    assert "fetching: 1.0 MB of 4.0 MB" in capsys.readouterr().err
