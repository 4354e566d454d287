"""The real command under torchrun, with real signals."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from benchmarks import chaos
from tests.support.running import RLK, curve, rlk, said, train, wait_until
from trainer.runs.directory import RunDirectory

# A reward that does what files in the current folder tell it to, from the third step on.
OBEDIENT = """
import os, time
from pathlib import Path
from rewards import early_letters

def reward(trainer_state, **arguments):
    if trainer_state.global_step >= 2 and os.environ.get("RANK") == os.environ.get("VICTIM", "0"):
        Path("reached").touch()
        while Path("wait").exists():
            time.sleep(0.01)
        if Path("hang").exists():
            Path("hang").unlink()
            time.sleep(1000)
        if Path("die").exists():
            os.kill(os.getpid(), 9)
        if Path("overflow").exists():
            while '"step": 2' not in Path("runs/job/result.json").read_text():  # written in the background
                time.sleep(0.01)
            return [1e300 * number for number, _ in enumerate(arguments["completions"])]
    return early_letters(**arguments)
"""


@pytest.fixture
def run(project):
    Path("obedient.py").write_text(OBEDIENT)
    Path("job.yaml").write_text(
        "extends: rloo.yaml\nrewards: [{type: python, function: 'obedient.py:reward'}]"
    )
    return RunDirectory(project / "runs" / "job")


@pytest.mark.long
def test_ctrl_c_saves_and_a_second_writer_is_refused_and_two_ranks_resume_the_run(run):
    Path("wait").touch()
    first = subprocess.Popen([*RLK, "run", "job.yaml"], start_new_session=True)
    wait_until(Path("reached").exists)
    assert f"is being written by process {first.pid}" in rlk("run", "job.yaml", code=2).stderr
    os.killpg(first.pid, signal.SIGINT)
    wait_until(lambda: list(run.control.glob("attempt-*/stop")))
    Path("wait").unlink()
    assert first.wait(60) == 130
    assert run.result()["status"] == "stopped"
    assert run.result()["checkpoint"] == run.result()["step"] >= 2

    printed = rlk("run", "job.yaml", "--procs", 2).stdout
    assert printed.count("step 6/6") == 1, "only rank 0 prints"
    unbroken = train("job.yaml", "unbroken")
    assert [row["completion_ids"] for row in run.train_samples] == [
        r["completion_ids"] for r in unbroken.train_samples
    ]
    compared = rlk("compare", unbroken.path, run.path).stdout
    assert "ranks: 1 -> 1 from step 0, 2 from step" in compared and "within a tolerance" in compared


@pytest.mark.long
def test_the_watchdog_restarts_a_group_with_a_hung_rank(run):
    Path("hang").touch()
    rlk("run", "job.yaml", "--set=train={hang_timeout_minutes: 0.1, save_every: 1}")
    assert "no rank made progress for 6 seconds" in said(run)
    assert "rank 0 was at obedient.py:13 in reward" in said(run)
    assert curve(run) == curve(train("job.yaml", "unbroken"))


@pytest.mark.long
def test_a_rank_that_keeps_dying_without_progress_fails_the_run(run):
    Path("die").touch()
    failed = rlk("run", "job.yaml", "--set=train.max_restarts=1", code=1)
    assert "gave up after 2 starts without a new checkpoint" in failed.stderr
    assert run.result()["status"] == "failed"


@pytest.mark.long
def test_a_loss_that_is_not_finite_on_one_rank_stops_all(run, monkeypatch):
    monkeypatch.setenv("VICTIM", "1")
    Path("overflow").touch()
    assert "step 3: the loss is" in rlk("run", "job.yaml", "--procs", 2, code=1).stderr
    assert (run.result()["status"], run.result()["step"]) == ("failed", 2)
    assert not [p for p in psutil.process_iter(["cmdline"]) if str(run.path) in (p.info["cmdline"] or ())]


@pytest.mark.long
def test_a_short_run_of_the_chaos_script(project):
    assert chaos.unleash(project, kills=3, seed=7) >= 1
