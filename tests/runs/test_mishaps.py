"""What a run does when its inputs, its directory or its job are changed behind its back."""

import errno
import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from tests.support.running import curve, load, prepared, rlk, rlk_here, said, train
from trainer import api
from trainer.cli.app import app
from trainer.engine.method import RewardError
from trainer.errors import InputError, RlkError
from trainer.launch.prepare import Launch
from trainer.runs.control.attempt import Attempt, Failure
from trainer.runs.control.lease import Lease
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.runs.reporting.compare import as_junit, compare
from trainer.spec import inputs
from trainer.supervisor import leader, torchrun
from trainer.testing.running import run_attempt

pytestmark = pytest.mark.whole_runs

MINE = "rewards.0.function=mine.py:reward"
TWO = "train.steps=2"
STAGED = ["first=rloo.yaml", "first.train.steps=1", TWO, "rewards.0.retries=0", "data.val=null", MINE]
KEY = "a-long/private+value"


def write_reward(fails_after=None):
    for name in [name for name in sys.modules if name.startswith("mine_")]:
        del sys.modules[name]  # a real start is a new process
    Path("mine.py").write_text(
        "def reward(completion_ids, trainer_state):\n"
        f"    assert trainer_state.global_step != {fails_after}\n"
        "    return [sum(ids) for ids in completion_ids]\n"
    )


def rewrite_unseen(path):
    """Change a file, but neither its size nor its time of modification."""
    before = path.stat()
    path.write_text(path.read_text().replace("a", "b"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("when", ["before a start", "while the ranks read", "in an earlier stage"])
def test_data_that_is_not_the_locks_is_never_trained_on(project, monkeypatch, when):
    monkeypatch.setattr(inputs, "SMALL_BYTES", 0)
    data = Path(shutil.copy("prompts.txt", "large.txt"))
    first = ["first=rloo.yaml", "first.train.steps=1"] * (when == "in an earlier stage")
    attempt = prepared(Launch(load("rloo.yaml", "data.train=large.txt", *first)), "run")
    if when == "before a start":
        rewrite_unseen(data)
    with pytest.raises(InputError, match=r"large\.txt \(data\.train\) has changed"):
        run_attempt(attempt, on_built=lambda method, context: rewrite_unseen(data))
    assert curve(attempt.run) == []


def test_data_that_was_only_touched_is_trained_on(project, monkeypatch):
    monkeypatch.setattr(inputs, "SMALL_BYTES", 0)
    attempt = prepared(Launch(load("rloo.yaml", "train.steps=1")), "run")
    Path("prompts.txt").touch()
    run_attempt(attempt)
    assert attempt.run.is_finished()


def test_a_mended_stage_that_saved_nothing_goes_on_from_the_finished_one(project):
    write_reward(fails_after=0)
    with pytest.raises(RewardError):
        train("rloo.yaml", "run", *STAGED)
    write_reward()
    run = train("rloo.yaml", "run", *STAGED)
    assert said(run).count("stage 1 of 2") == 1
    unbroken = train("rloo.yaml", "unbroken", *STAGED)
    comparison = compare(Lock.read(unbroken.lock), Lock.read(run.lock))
    assert (comparison.drift, comparison.check, comparison.settings) == (None, "bit for bit", [])


def test_a_mended_stage_with_a_checkpoint_is_given_the_command_that_goes_on(project):
    write_reward(fails_after=1)
    with pytest.raises(RewardError):
        train("rloo.yaml", "run", *STAGED)
    write_reward()
    with pytest.raises(InputError, match="goes on from the finished stages and step 1") as refusal:
        train("rloo.yaml", "run", *STAGED)
    words = shlex.split(str(refusal.value).splitlines()[-1])
    assert words[:4] == ["rlk", "run", "JOB", "--out"]
    run, unbroken = train("rloo.yaml", words[4], *STAGED, *words[6::2]), train("rloo.yaml", "whole", *STAGED)
    assert [record["step"] for record in curve(run)] == [2]
    assert run.result()["weights_sha256"] == unbroken.result()["weights_sha256"]


@pytest.mark.parametrize(("length", "steps"), [(TWO, [1, 2]), ("train.steps=3", [3])])
def test_another_rate_on_a_finished_run_is_given_a_command_that_trains(project, length, steps):
    train("rloo.yaml", "run", TWO, "data.val=null")
    changed = length, "data.val=null", "optimizer.lr=0.01"
    with pytest.raises(InputError, match="with the changed job") as refusal:
        train("rloo.yaml", "run", *changed)
    words = shlex.split(str(refusal.value).splitlines()[-1])
    assert [record["step"] for record in curve(train("rloo.yaml", words[4], *changed, *words[6::2]))] == steps


def test_a_damaged_export_is_not_handed_on_and_is_made_again(project):
    run = train("rloo.yaml", "run", TWO)
    file = run.export / "model.safetensors"
    whole = file.read_bytes()
    file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    for command in (("export", "run", "--out=model"), ("predict", "run", "a"), ("eval", "run")):
        assert "is damaged: the weights in model.safetensors" in rlk_here(*command, code=2).stderr
    with pytest.raises(InputError, match="is damaged"):
        train("rloo.yaml", "next", TWO, "model.name=run:./run")
    assert "is damaged, so the model is exported again" in said(train("rloo.yaml", "run", TWO))
    assert file.read_bytes() == whole


def test_a_lost_export_is_made_again_and_a_lost_lock_is_refused(project):
    run = train("rloo.yaml", "run", TWO)
    weights = run.result()["weights_sha256"]
    shutil.rmtree(run.export)
    assert train("rloo.yaml", "run", TWO).has_export() and run.result()["weights_sha256"] == weights
    run.lock.unlink()
    with pytest.raises(InputError, match=r"run\.lock\.json is gone"):
        train("rloo.yaml", "run", "seed=1")


@pytest.mark.parametrize("harm", ["deleted", '{"step": 1, "spl\n', "\0\0\0\n"])
def test_lost_metrics_are_named_and_never_compare_as_equal(project, harm):
    run = train("rloo.yaml", "run", "train.steps=3", "data.val=null", stop_after=2)
    lines = run.metrics.path.read_text().splitlines(keepends=True)
    run.metrics.path.unlink()
    if harm != "deleted":
        run.metrics.path.write_text(harm + lines[1])
    train("rloo.yaml", "run", "train.steps=3", "data.val=null")
    named = "has no record of 2 steps from 1 to 2" if harm == "deleted" else "metrics.jsonl:1 is garbled"
    assert named in said(run)
    assert [record["step"] for record in curve(run)] == ([3] if harm == "deleted" else [2, 3])
    assert compare(Lock.read(run.lock), Lock.read(run.lock)).drift.where == "step 1 (train)"


def test_junit_is_well_formed_whatever_the_notes_hold():
    one, other = (
        Lock(job={"notes": notes}, inputs={}, stages=[{"method": "rloo"}])
        for notes in ("", "\ufffe\uffff\ud800")
    )
    assert r"\ufffe" in ElementTree.fromstring(as_junit(compare(one, other))).findtext(".//system-out")


@pytest.mark.parametrize(
    ("number", "cause"), [(errno.ENOSPC, "the disk is full"), (errno.EROFS, "Read-only")]
)
def test_a_disk_that_takes_nothing_at_the_start_is_one_line(project, monkeypatch, number, cause):
    def refuse(lease):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(Lease, "acquire", refuse)
    with pytest.raises(RlkError, match=f"^cannot write run: {cause}"):
        api.run(load("rloo.yaml"), "run")


def test_the_error_of_a_collective_call_is_shown_when_no_rank_died(project, monkeypatch):
    class Unreachable:
        def __init__(self, attempt: Attempt, place):
            attempt.report_loss(Failure("NCCL error: no socket interface found", 1, 1))

        is_whole = end = lambda self, patience=0: False
        last_error = staticmethod(lambda: torchrun.LOST)

    monkeypatch.setattr(leader, "Torchrun", Unreachable)
    with pytest.raises(RlkError, match=r"gave up .* rank 1: NCCL error: no socket interface found"):
        api.run(load("rloo.yaml"), "run")


def test_a_secret_is_masked_in_samples_and_refused_in_data(project, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    Path("mine.py").write_text(
        "import os\n"
        "def reward(completions, log_extra, log_metric):\n"
        "    key = os.environ['JUDGE_API_KEY']\n"
        "    log_extra('asked', [{'headers': [key], 'error': ValueError(key)}] * len(completions))\n"
        "    log_metric(key, 1)\n"
        "    return [1] * len(completions)\n"
    )
    run = train("rloo.yaml", "run", MINE, "train.steps=1")
    assert next(iter(run.train_samples))["asked"] == {"headers": ["[secret]"], "error": "[secret]"}
    assert [file.name for file in run.path.rglob("*.*") if KEY.encode() in file.read_bytes()] == []
    Path("val.txt").write_text(f"a b\nc {KEY}\n")
    with pytest.raises(InputError, match=r"val\.txt:2: this looks like a secret"):
        api.load("rloo.yaml")


@pytest.mark.long
def test_a_crash_names_the_reward_and_what_it_printed_is_masked(project, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    Path("mine.py").write_text(
        "import os, resource, signal\n"
        "def reward(completions):\n"
        "    os.system('echo the key is $JUDGE_API_KEY')\n"
        "    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "    signal.raise_signal(signal.SIGSEGV)\n"
    )
    failed = rlk("run", "rloo.yaml", "--out=run", f"--set={MINE}", "--set=train.max_restarts=0", code=1)
    assert "rank 0 was at mine.py:5 in reward" in failed.stderr
    log = RunDirectory(project / "run").rank_log(0).read_text()
    assert "the key is [secret]" in log and 'mine.py", line 5 in reward' in log


def test_eval_scores_against_the_runs_copy_of_its_start_and_saves_the_predictions(project):
    run = train("rloo.yaml", "run", "train.steps=1", "metrics=[kl]")
    Path("models").rename("gone")
    Path("other.txt").write_text("a b\nc\n")
    done = CliRunner().invoke(app, ["eval", "run", "--data=other.txt", "--json"], catch_exceptions=False)
    assert isinstance(json.loads(done.stdout)["kl"], float)
    lines = (run.samples / "eval" / "other.jsonl").read_text().splitlines()
    assert [json.loads(line)["prompt"] for line in lines] == ["a b", "c"]
