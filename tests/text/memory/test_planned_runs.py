"""What a run does with its plan: it trains under it, pins it, and keeps it on a resume."""

import pytest
import torch

from tests.conformance.sameness import assert_same_bits
from tests.support import tiny
from tests.support.running import build, load, prepared, said, train
from trainer.__main__ import _failure
from trainer.engine import hardware
from trainer.launch.prepare import Launch
from trainer.runs.lock import PLANNED, Lock, value_at
from trainer.testing import running
from trainer.text.generation.kv_cache import CacheShape
from trainer.text.learner import Learner
from trainer.text.memory.planner import FILL

pytestmark = pytest.mark.whole_runs

SHORT = "train={steps: 2, eval_every: null}"
LONG = ["model.name=models/deep", "data.val=null", "sampling={min_new_tokens: 40, max_new_tokens: 40}", SHORT]


@pytest.fixture
def deep(project):
    tiny.save(tiny.model("llama", num_hidden_layers=12), project / "models/deep")


@pytest.fixture
def leave(monkeypatch):
    """Give each rank so many MiB beyond what the estimate reserves for the libraries."""

    def set_capacity(mib):
        monkeypatch.setattr(hardware, "capacity", lambda device: (2**30 + mib * 2**20) / FILL["cpu"])

    return set_capacity


def sizes_of(run):
    return {name: value_at(Lock.read(run.lock).job, name) for name in (*PLANNED, "train.micro_batch_size")}


def test_auto_takes_the_largest_micro_batch_that_fits(project, leave):
    chosen = []
    for mib in (1024, 1.5, 1, -1):
        leave(mib)
        method = build("rloo.yaml", "train.batch_size=10", "model.gradient_checkpointing=false")
        chosen.append(method.auto_micro_batch_size())
    assert chosen[0] == 30  # the whole step
    assert chosen[0] > chosen[1] > chosen[2] > chosen[3] == 1


def test_a_run_that_is_short_of_memory_recomputes_and_a_resume_keeps_its_plan(deep, leave):
    leave(3.2)
    unbroken, stopped = train("rloo.yaml", "unbroken", *LONG), train("rloo.yaml", "run", *LONG, stop_after=1)
    planned = sizes_of(stopped)
    assert planned["model.gradient_checkpointing"] is True and "auto" not in planned.values()
    assert "plan: train.sharding=none" in said(stopped)
    leave(1024)
    assert_same_bits(train("rloo.yaml", "run", *LONG), unbroken)
    assert sizes_of(stopped) == planned
    assert sizes_of(train("rloo.yaml", "roomy", *LONG))["model.gradient_checkpointing"] is False


def test_a_run_keeps_the_sizes_that_its_job_once_spelt_out(project):
    spelt_out = ["sampling.batch_size=2", "model.gradient_checkpointing=true"]
    train("rloo.yaml", "run", SHORT, *spelt_out, stop_after=1)
    run = train("rloo.yaml", "run", SHORT)
    assert (sizes_of(run)["sampling.batch_size"], sizes_of(run)["model.gradient_checkpointing"]) == (2, True)
    assert_same_bits(run, train("rloo.yaml", "unbroken", SHORT, *spelt_out))


def test_a_small_cache_preempts_says_so_once_and_draws_the_same(deep):
    small, whole = (
        train("rloo.yaml", "small", *LONG, "sampling.kv_cache_gib=1e-6"),
        train("rloo.yaml", "whole", *LONG),
    )
    assert all(each["sample/preemptions"] > 0 for each in small.metrics)
    assert all(each["sample/preemptions"] == 0 for each in whole.metrics)
    assert said(small).count("the KV cache ran out") == 1
    assert [each["completion_ids"] for each in small.train_samples] == [
        each["completion_ids"] for each in whole.train_samples
    ]


def test_the_cache_also_bounds_the_batches_of_the_simple_engine(deep):
    per_sequence = 44 * 12 * 2 * 16 * 4 / 2**30  # tokens, layers, keys and values, their width, and bytes
    method = build(
        "rloo.yaml", *LONG, "sampling.engine=simple", f"sampling.kv_cache_gib={4.5 * per_sequence:.9f}"
    )
    assert method.loader.generator(method.policy)._batch_size == 4


@pytest.mark.parametrize(
    ("owner", "name", "helps", "does_not"),
    [
        (CacheShape, "allocate", "--set sampling.kv_cache_gib=", "micro_batch"),
        (Learner, "forward_backward", "--set model.gradient_checkpointing=true", "kv_cache"),
    ],
)
def test_running_out_of_memory_names_what_helps_in_that_phase(
    project, monkeypatch, owner, name, helps, does_not
):
    def run_out(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.\nSee the documentation")

    job = load("rloo.yaml", "data.val=null", SHORT, "train.halve_micro_batch_at=[]")
    attempt = prepared(Launch(job), "run")
    with pytest.raises(torch.OutOfMemoryError) as raised:
        running.run_attempt(attempt, on_built=lambda *_: monkeypatch.setattr(owner, name, run_out))
    message = _failure(raised.value, 0, "", attempt.run).message
    assert helps in message and does_not not in message and "\n" not in message
