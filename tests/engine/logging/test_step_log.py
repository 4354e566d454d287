"""The records of steps are written in the background, and are never behind a checkpoint."""

import errno
import io
import threading
from contextlib import ExitStack

import pytest

from tests.support.running import curve, load, prepared, said, train
from tests.support.slow_volume import slow_volume
from trainer.__main__ import train as train_rank
from trainer.engine.logging.run_writer import StepLog
from trainer.engine.logging.trackers import Trackers
from trainer.engine.method import StepOutput
from trainer.engine.session import Session
from trainer.errors import RlkError
from trainer.launch.prepare import Launch
from trainer.runs import checkpoints, files
from trainer.runs.directory import RunDirectory
from trainer.runs.records import Records
from trainer.runs.reporting.console import Console

QUIET = ["data.val=null", "train={steps: 6, save_every: null, hang_timeout_minutes: 0.001}"]


@pytest.mark.long
def test_on_a_volume_where_every_operation_takes_50_ms_no_step_waits_and_nothing_changes(
    project, monkeypatch
):
    """The short hang timeout makes nearly every collective call a heartbeat."""
    monkeypatch.setattr(
        Session, "_say", lambda self, text: None
    )  # a warning does wait, and this job gets one
    attempt, counts = prepared(Launch(load("rloo.yaml", *QUIET)), "slow"), {}
    with ExitStack() as slow:

        def watch(method, context):
            step, operations = method.step, slow.enter_context(slow_volume(attempt.run.path, 0.05))

            def counted(number):
                counts[number] = sum(is_main for _, _, is_main in operations)
                return step(number)

            method.step = counted

        train_rank(attempt, Console(attempt.run, io.StringIO()), lambda: False, watch)
    assert counts[6] == counts[1] > 0
    slowed, usual = attempt.run, train("rloo.yaml", "usual", *QUIET)
    assert slowed.result()["weights_sha256"] == usual.result()["weights_sha256"]
    assert curve(slowed) == curve(usual) and list(slowed.train_samples) == list(usual.train_samples)
    assert [line[:8] for line in said(slowed).splitlines() if line.startswith("step ")] == [
        f"step {step}/6" for step in range(1, 7)
    ]


def test_the_steps_that_end_during_a_write_are_written_together(project):
    run, answers, writes = RunDirectory(project / "run"), threading.Event(), []
    log = StepLog(run, Trackers(load("rloo.yaml"), run, 0, print), Console(run), lambda: writes.append(1))
    files.write_behind(lambda: answers.wait(60))
    for step in range(1, 51):
        log.add({"step": step, "split": "train"}, StepOutput({}), "a line")
    answers.set()
    assert run.result()["step"] == 50 and len(writes) == 1
    assert [record["step"] for record in run.metrics] == list(range(1, 51))


def test_a_step_that_cannot_be_recorded_fails_the_run_before_its_checkpoint(project, monkeypatch):
    append = Records.append

    def fill_up(self, records):
        if (records := list(records)) and records[-1]["step"] == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        append(self, records)

    monkeypatch.setattr(Records, "append", fill_up)
    with pytest.raises((OSError, RlkError), match=r"No space left|disk is full"):
        train("rloo.yaml", "run", "data.val=null", "train={steps: 2, save_every: 1}")
    assert 2 not in checkpoints.steps_in(project / "run" / "checkpoints")
