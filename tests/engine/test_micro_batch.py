"""A step that runs out of memory is repeated with a smaller micro-batch, and the lock records that."""

import pytest
import torch

from tests.support.running import curve, rlk, said, train
from trainer.engine.micro_batch import MicroBatchTooLargeError
from trainer.launch.rerun import launch_from
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.runs.reporting.compare import compare
from trainer.testing import assert_same_bits
from trainer.text.learner import MicroBatch
from trainer.text.rollout.rollout import Rollout

JOB = ("train={steps: 4, eval_every: null, batch_size: 4, micro_batch_size: 4}",)


def run_out(patch, from_pass, most):
    """From a pass on, memory holds only `most` sequences. Returns the sizes of the passes that fitted."""
    real, sizes = MicroBatch.logprobs, []

    def logprobs(batch, *arguments, **options):
        if torch.is_grad_enabled():
            if len(sizes) >= from_pass and len(batch.trajectories) > most:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            sizes.append(len(batch.trajectories))
        return real(batch, *arguments, **options)

    patch.setattr(MicroBatch, "logprobs", logprobs)
    return sizes


def test_the_step_is_repeated_smaller_and_a_rerun_follows_the_lock(project, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        sizes = run_out(patch, from_pass=2, most=1)
        for size in (2, 1):
            with pytest.raises(MicroBatchTooLargeError, match=f"step 3 ran out .* of size {size}"):
                train("sft.yaml", "run", *JOB, "train.save_every=2")
        run = train("sft.yaml", "run", *JOB, "train.save_every=2")
    assert sizes == [4, 4, *[1] * 8] and "the micro-batch is halved at step 3, 3" in said(run)
    lock = Lock.read(run.lock)
    assert lock.job["train"]["halve_micro_batch_at"] == [3, 3]
    sizes = run_out(monkeypatch, from_pass=99, most=1)
    again = train(launch_from(lock, run.lock, tmp_path / "scratch"), "again")
    assert sizes == [4, 4, *[1] * 8]
    assert_same_bits(again, run)
    assert compare(lock, Lock.read(again.lock)).environment == []


@pytest.mark.parametrize("setting", ["train.micro_batch_size=1", "train.halve_micro_batch_at=[]"])
def test_where_it_may_not_shrink_the_error_stands(project, monkeypatch, setting):
    run_out(monkeypatch, from_pass=0, most=0)
    with pytest.raises(torch.OutOfMemoryError):
        train("sft.yaml", "run", *JOB, setting)


def test_running_out_while_decoding_is_not_blamed_on_the_micro_batch(project, monkeypatch):
    def play(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Rollout, "generate", play)
    with pytest.raises(torch.OutOfMemoryError):
        train("rloo.yaml", "run", "data.val=null", "train.eval_every=null")


def test_a_new_micro_batch_starts_whole_again(project):
    run = train("sft.yaml", "run", *JOB, stop_after=1)
    lock = Lock.read(run.lock)
    lock.settle("train.halve_micro_batch_at", [1])
    lock.write(run.lock)
    train("sft.yaml", "run", *JOB, "train.micro_batch_size=3")
    assert Lock.read(run.lock).job["train"]["halve_micro_batch_at"] == [] and len(curve(run, "train")) == 4


RUNS_OUT = """
import os, torch
from trainer.text.learner import MicroBatch

real = MicroBatch.logprobs

def logprobs(batch, *arguments, **options):
    if os.environ["RANK"] == "1" and torch.is_grad_enabled() and len(batch.trajectories) > 1:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return real(batch, *arguments, **options)

MicroBatch.logprobs = logprobs
"""


@pytest.mark.long
def test_one_sharded_rank_runs_out_and_the_command_still_finishes(project):
    with (project / "rewards.py").open("a") as file:
        file.write(RUNS_OUT)
    settings = "train={steps: 1, sharding: fsdp, micro_batch_size: 2, max_restarts: 0}"
    done = rlk("run", "rloo.yaml", "--out=run", "--procs=2", f"--set={settings}")
    assert "rank 1: step 1 ran out of memory, and is repeated with micro-batches of size 1" in done.stdout
    assert Lock.read(RunDirectory(project / "run").lock).job["train"]["halve_micro_batch_at"] == [1]
