"""The real torchrun, with ranks that do not import torch."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.running import wait_until
from trainer.runs.control.attempt import Attempt
from trainer.runs.directory import RunDirectory
from trainer.spec import masking
from trainer.supervisor import reaper
from trainer.supervisor.torchrun import Placement, Torchrun

# As in a collective call, a rank does not leave on SIGTERM.
RANK = """
import os, pathlib, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
pathlib.Path(f"ready-{os.environ['RANK']}").write_text(str(os.getpid()))
time.sleep(600)
"""


@pytest.fixture
def started(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("trainer.supervisor.torchrun._LOG_SECONDS", 20)
    (tmp_path / "trainer.py").write_text(RANK)
    run = RunDirectory(tmp_path / "run")
    run.logs.mkdir(parents=True)
    run.rank_log(0).write_text("  what():  the error of an earlier attempt\n\n")
    torchrun = Torchrun(Attempt(run, "a"), Placement(2))
    ready = [tmp_path / f"ready-{rank}" for rank in range(2)]
    wait_until(lambda: all(file.exists() and file.read_text() for file in ready))
    assert torchrun.is_whole()
    yield torchrun, run, [psutil.Process(int(file.read_text())) for file in ready]
    if torchrun._process.returncode is None:
        torchrun.end(patience=0)


def test_how_a_rank_died_is_known_although_its_peer_still_waits(started):
    torchrun, run, ranks = started
    ranks[1].send_signal(signal.SIGKILL)
    wait_until(lambda: not torchrun.is_whole())
    torchrun.end(patience=0)
    assert torchrun.last_error() == "a rank was killed by SIGKILL, perhaps for lack of memory"
    run.rank_log(1).write_text(
        "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        "  what():  [Rank 1] Process group watchdog thread terminated with exception: NCCL error\n"
        "Last error:\nNET/IB: Got completion with error 12\nException raised from run at ...\nframe #0\n"
    )
    assert torchrun.last_error() == (
        "rank 1 aborted: [Rank 1] Process group watchdog thread terminated with exception: NCCL error "
        "Last error: NET/IB: Got completion with error 12"
    )


@pytest.mark.long
def test_a_sigterm_to_torchrun_itself_kills_no_save_after_30_seconds(started):
    torchrun, _, ranks = started
    os.kill(ranks[0].ppid(), signal.SIGTERM)
    with pytest.raises(subprocess.TimeoutExpired):
        torchrun._process.wait(33)
    assert torchrun.is_whole()


# The shell ends at once, so its child is an orphan, with neither the rank's session nor its variables. That
# child holds the masker's pipe, so the rank's last line, which has no end, is written only once it is dead.
# A shell stands in for W&B's service, and needs a moment after the rank has gone.
LEAVES_AN_ORPHAN = """
import os, pathlib, subprocess, sys, time
masker = subprocess.Popen(
    [sys.executable, "-I", {masker!r}], stdin=subprocess.PIPE, stdout=open("log", "w"), start_new_session=True
)
os.dup2(masker.stdin.fileno(), 1)
subprocess.run("/bin/sleep 600 & echo $! > orphan", shell=True, env={{}}, start_new_session=True)
os.mkfifo("fifo")
service = subprocess.Popen(
    ["./wandb-core", "-c", "read; read -t 0.3 <> fifo; : > uploaded"], stdin=subprocess.PIPE
)
os.write(1, b"the last line")
pathlib.Path("ready").touch()
while not pathlib.Path("leave").exists():
    time.sleep(0.01)
"""


@pytest.fixture
def untidy_rank(tmp_path, monkeypatch):
    """Yields a function that waits for the rank and returns its orphan. Afterwards that must be dead."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trainer.py").write_text(LEAVES_AN_ORPHAN.format(masker=masking.__file__))
    (tmp_path / "wandb-core").symlink_to("/bin/bash")
    orphans = []

    def orphan():
        wait_until((tmp_path / "ready").exists)
        orphans.append(psutil.Process(int((tmp_path / "orphan").read_text())))
        return orphans[0]

    yield orphan
    is_alive = orphans[0].is_running()
    reaper.send(orphans, signal.SIGKILL)
    assert not is_alive
    assert (tmp_path / "log").read_text() == "the last line" and (tmp_path / "uploaded").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has subreapers")
class TestNothingOutlivesTheRanks:
    def test_after_they_have_ended_normally(self, untidy_rank, tmp_path, monkeypatch):
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        torchrun = Torchrun(Attempt(RunDirectory(tmp_path / "run"), "a"), Placement(1))
        orphan = untidy_rank()
        assert torchrun.is_whole() and orphan.is_running()
        (tmp_path / "leave").touch()
        wait_until(lambda: not torchrun.is_whole())
        torchrun.end(patience=60)

    def test_after_the_supervisor_has_died(self, untidy_rank):
        with subprocess.Popen(reaper.wrap([sys.executable, "trainer.py"]), stdin=subprocess.PIPE) as process:
            orphan = untidy_rank()
            process.terminate()  # as a machine that shuts down does; the ranks may be saving
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.2)
            assert orphan.is_running()
