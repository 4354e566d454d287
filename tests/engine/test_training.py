"""Schedules, data order, checkpoints, extensions and stages, on one rank in this process."""

import errno
import gzip
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.running import build, curve, load, prepared, said, train, wait_until
from trainer.__main__ import train as train_rank
from trainer.engine import randomness
from trainer.engine.checkpoint import folders, state
from trainer.engine.optimizer import learning_rate
from trainer.errors import InputError, RlkError
from trainer.launch.prepare import Launch
from trainer.runs import checkpoints
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.runs.reporting.console import Console
from trainer.spec.sections import OptimizerSettings

pytestmark = pytest.mark.whole_runs

EVERY_2 = "train.save_every=2"


def weights(run):
    return run.result()["weights_sha256"]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.85355, 0.5, 0.14645])],
)
def test_schedules_worked_by_hand(schedule, rates):
    settings = OptimizerSettings(lr=1, schedule=schedule, warmup_steps=2)
    assert [learning_rate(settings, step, 6) for step in range(1, 7)] == pytest.approx(
        [0.5, 1, *rates], abs=1e-5
    )


def test_each_epoch_has_every_row_once_in_a_new_order():
    rows = [row for step in range(1, 8) for row in randomness.batch_rows(0, step, 3, 7)]
    epochs = [tuple(rows[start : start + 7]) for start in (0, 7, 14)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs) and len(set(epochs)) == 3


def test_clipping_bounds_the_step(project):
    method = build("rloo.yaml", "optimizer={name: sgd, lr: 1, max_grad_norm: 0.001}")
    before = torch.nn.utils.parameters_to_vector(method.policy.master.parameters())
    assert method.step(1).metrics["grad_norm"] > 0.01
    moved = torch.nn.utils.parameters_to_vector(method.policy.master.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.001, rel=1e-2)


def test_a_loss_that_is_not_finite_stops_before_the_update(project):
    method = build("rloo.yaml", "rewards.0.weight=1e300")
    before = torch.nn.utils.parameters_to_vector(method.policy.master.parameters())
    with pytest.raises(RlkError, match="step 1: the loss is"):
        method.step(1)
    assert torch.equal(torch.nn.utils.parameters_to_vector(method.policy.master.parameters()), before)


def test_evaluation_comes_before_during_and_after_and_counts_each_row_once(project):
    run = train("rloo.yaml", "run", "data.test=prompts.txt", "sampling.batch_size=2", "train.epochs=1.5")
    assert [[record["step"] for record in curve(run, split)] for split in ("val", "test")] == [
        [0, 2, 4, 6],
        [0, 6],
    ]
    assert [row["prompt"] for row in run.predictions("test", 6)] == Path(
        "prompts.txt"
    ).read_text().splitlines()


def test_checkpoints_come_by_the_clock_and_old_ones_are_pruned(project):
    run = train("rloo.yaml", "run", "train.save_every_minutes=1e-9", "train.keep_last=3")
    assert sorted(path.name for path in run.checkpoints.iterdir()) == [
        "step-000004",
        "step-000005",
        "step-000006",
    ]


def test_training_goes_on_during_a_save_which_holds_the_state_of_its_own_step(project, monkeypatch):
    expected = train("rloo.yaml", "plain", EVERY_2, "train.until=2").checkpoints / "step-000002"
    real, run = folders.write_share, RunDirectory(project / "run")

    def slow(state, folder, *ranks):
        wait_until(lambda: "000002" not in folder.name or run.result()["step"] == 4, seconds=60)
        return real(state, folder, *ranks)

    monkeypatch.setattr(folders, "write_share", slow)
    train("rloo.yaml", "run", EVERY_2, "train.keep_last=3")
    assert checkpoints.steps_in(run.checkpoints) == [2, 4, 6]
    found = run.checkpoints / "step-000002"
    assert (found / "checkpoint.json").read_text() == (expected / "checkpoint.json").read_text()
    assert [record["step"] for record in run.metrics if "save_seconds" in record] == [3, 5]


def truncate(folder):
    file = folder / "policy.safetensors"
    file.write_bytes(file.read_bytes()[:-10])


def flip_a_bit(folder):
    content = bytearray((folder / "optimizer.safetensors").read_bytes())
    content[-1] ^= 1
    (folder / "optimizer.safetensors").write_bytes(content)


def misdate(folder):
    manifest = folder / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"step": 4', '"step": 5'))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (truncate, "policy.safetensors is truncated or altered"),
        (flip_a_bit, "optimizer.safetensors is truncated or altered"),
        (misdate, "checkpoint.json was altered"),
        (lambda folder: (folder / "optimizer.safetensors").unlink(), "optimizer.safetensors is missing"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_passed_over(project, harm, cause):
    run = train("rloo.yaml", "run", EVERY_2, stop_after=4)
    harm(run.checkpoints / "step-000004")
    with run.metrics.path.open("a") as metrics:
        metrics.write('{"step": 5, "spl')
    train("rloo.yaml", "run", EVERY_2)
    assert f"step-000004 is damaged ({cause})" in said(
        run
    ) and "resuming from checkpoint step-000002" in said(run)
    unbroken = train("rloo.yaml", "unbroken")
    assert (weights(run), curve(run)) == (weights(unbroken), curve(unbroken))


@pytest.mark.parametrize("harm", [truncate, shutil.rmtree])
def test_with_no_whole_checkpoint_a_run_never_starts_again(project, harm):
    run = train("rloo.yaml", "run", stop_after=3)
    harm(run.checkpoints / "step-000003")
    for _ in range(2):
        with pytest.raises(RlkError, match="no whole checkpoint is left"):
            train("rloo.yaml", "run")
    assert len(curve(run, "train")) == 3


def test_a_full_disk_is_a_clear_error_that_leaves_the_last_checkpoint_good(project, monkeypatch):
    run = train("rloo.yaml", "run", "train.keep_last=1", stop_after=2)

    def fill_up(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RlkError, match="step-000006: the disk is full"):
        patch.setattr(state, "write_tensors", fill_up)
        train("rloo.yaml", "run", "train.keep_last=1")
    assert [(path.name, checkpoints.damage(path)) for path in run.checkpoints.iterdir()] == [
        ("step-000002", None)
    ]
    assert weights(train("rloo.yaml", "run")) == weights(train("rloo.yaml", "unbroken"))


def test_a_stop_drops_the_rollout_in_flight(project):
    attempt = prepared(Launch(load("rloo.yaml")), "run")
    asked_in_step_4 = []

    def stop_requested():
        if attempt.run.result()["step"] == 3:
            asked_in_step_4.append(True)
        return len(asked_in_step_4) > 3  # past the step's start, and among its tokens

    train_rank(attempt, Console(None), stop_requested)
    assert attempt.run.result()["checkpoint"] == attempt.run.result()["step"] == 3
    assert weights(train("rloo.yaml", "run")) == weights(train("rloo.yaml", "unbroken"))


def test_a_resume_refuses_changed_settings_and_inputs_but_not_harmless_ones_or_a_move(project, tmp_path):
    run = train("rloo.yaml", "run", stop_after=2)
    with pytest.raises(InputError, match=r"optimizer\.lr: 0\.003 -> 0\.1\n  train\.steps: 6 -> 4"):
        train("rloo.yaml", "run", "optimizer.lr=0.1", "train.steps=4")
    moved = shutil.copytree(project, tmp_path / "moved")
    Path("prompts.txt").write_text("b\n")
    with pytest.raises(InputError, match=r"data\.train: sha256:\w+ -> sha256:"):
        train("rloo.yaml", "run")
    assert run.result()["step"] == 2
    resumed = train(
        moved / "rloo.yaml", moved / "run", "train.keep_last=5", "notes=moved", "train.eval_every=3"
    )
    assert weights(resumed) == weights(train(moved / "rloo.yaml", "unbroken"))


def test_a_run_from_before_a_setting_existed_resumes(project):
    run = train("rloo.yaml", "run", stop_after=2)
    lock = json.loads(run.lock.read_text())
    del lock["job"]["sampling"]["share_prefix"]
    run.lock.write_text(json.dumps(lock))
    assert weights(train("rloo.yaml", "run")) == weights(train("rloo.yaml", "unbroken"))


def test_a_finished_run_stays_finished_or_is_extended_and_its_job_replays_the_extension(project):
    run = train("rloo.yaml", "run", "train.steps=3")
    before = said(run)
    assert said(train("rloo.yaml", "run", "train.steps=3")) == before
    train("rloo.yaml", "run", "train.steps=6", stop_after=4)
    train("rloo.yaml", "run", "train.steps=6")
    assert [record["step"] for record in curve(run, "train")] == [1, 2, 3, 4, 5, 6]
    replayed = train(run.job, "replayed")
    assert (weights(replayed), curve(replayed)) == (weights(run), curve(run))


def test_a_stopped_run_that_is_extended_takes_the_new_schedule_at_once(project):
    train("rloo.yaml", "run", "train.steps=4", "optimizer.warmup_steps=0", stop_after=2)
    run = train("rloo.yaml", "run", "train.steps=6", "optimizer.warmup_steps=0")
    rates = [record["lr"] / 3e-3 for record in curve(run, "train")]
    assert rates == pytest.approx([1, 3 / 4, 4 / 6, 3 / 6, 2 / 6, 1 / 6])


def test_a_run_starts_from_a_named_checkpoint(project):
    whole = train("rloo.yaml", "whole", EVERY_2, "train.keep_last=3")
    branch = train("rloo.yaml", "branch", "train.from_checkpoint=whole/checkpoints/step-000002")
    assert (weights(branch), curve(branch, "train")) == (weights(whole), curve(whole, "train")[2:])


def test_stages_resume_in_the_right_one_and_equal_a_run_from_the_first_ones_export(project):
    staged = ["first=rloo.yaml", "first.train.steps=3", "first.seed=5"]
    run = train("rloo.yaml", "staged", *staged, "train.until=1")
    train("rloo.yaml", "staged", *staged)
    assert said(run).count("stage 1 of 2") == 1
    with pytest.raises(InputError, match=r"first\.train\.until"):
        train("rloo.yaml", "staged", *staged, "first.train.until=2")
    train("rloo.yaml", "one", "train.steps=3", "seed=5")
    assert weights(run) == weights(train("rloo.yaml", "two", "model.name=run:one"))
    assert [stage.step for stage in Lock.read(run.lock).stages] == [3, 6]


def test_the_best_step_is_exported_though_later_checkpoints_replace_it(project):
    settings = [
        "train={eval_every: 1, save_every: 1, keep_last: 1, best: {metric: reward, mode: min}}",
        "optimizer.lr=0.02",
    ]
    train("rloo.yaml", "run", *settings, stop_after=4)
    run = train("rloo.yaml", "run", *settings)
    lowest = min(curve(run, "val"), key=lambda record: record["reward"])
    assert run.result()["exported_step"] == lowest["step"] < 5
    assert run.result()["metrics"]["val"]["after"]["reward"] == lowest["reward"]
    saved = load_file(checkpoints.folder_for(run.checkpoints, lowest["step"]) / "policy.safetensors")
    assert all(
        torch.equal(saved[name], value) for name, value in load_file(run.export / "model.safetensors").items()
    )


def test_auto_settings_are_settled_once(project, monkeypatch):
    auto = "train={precision: auto, threads: auto}"
    monkeypatch.setattr("trainer.engine.hardware.choose_threads", lambda device: 1)
    monkeypatch.setattr("trainer.engine.hardware.choose_precision", lambda device: "fp32")
    run = train("rloo.yaml", "run", auto, stop_after=2)
    monkeypatch.setattr("trainer.engine.hardware.choose_threads", lambda device: 2)
    monkeypatch.setattr("trainer.engine.hardware.choose_precision", lambda device: "bf16")
    lock = json.loads(train("rloo.yaml", "run", auto).lock.read_text())
    assert "auto" not in lock["job"]["train"].values()
    assert (lock["job"]["train"]["precision"], lock["job"]["train"]["threads"]) == ("fp32", 1)
    assert weights(run) == weights(train("rloo.yaml", "unbroken"))


def test_a_profile_traces_one_step_by_phase_and_changes_nothing(project):
    run = train("rloo.yaml", "run", "train={profile: true, steps: 2}")
    events = json.loads(gzip.decompress((run.logs / "trace-rank-0.json.gz").read_bytes()))["traceEvents"]
    names = [event["name"] for event in events]
    assert [names.count(phase) for phase in ("step", "sample", "train", "update")] == [1] * 4
    assert curve(run) == curve(train("rloo.yaml", "plain", "train.steps=2"))
    assert all(0.05 < record["peak_memory_gib"] < 50 for record in run.metrics if record["split"] == "train")
