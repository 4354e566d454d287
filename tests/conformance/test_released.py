"""What commits 509ae81 and 19cd3aa computed and stored, which every later one must reproduce and open."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.conformance.curves import assert_close, columns, stored
from tests.support.running import curve, load, rlk, rlk_here, said, train
from trainer import api, methods
from trainer.data.notices import notify
from trainer.launch import upgrade
from trainer.launch.prepare import check
from trainer.methods.gec.tagger import Tagger
from trainer.methods.trajectory.task import TrajectoryTask
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.runs.records import Records
from trainer.spec import loading
from trainer.testing import three_ranks
from trainer.text.generation import simple

pytestmark = pytest.mark.whole_runs

CURVES = stored("509ae81")
FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")  # of checkpoints; its run is sharded over two ranks


@pytest.fixture
def first_noise(monkeypatch):
    """Draw the random numbers of commit 509ae81, so that all else can be held to what it computed."""

    def pcg64(seeds, offsets, vocabulary):
        shape = (int(offsets[0]) + 1, 2, math.isqrt(vocabulary - 1) + 1)
        drawn = [
            np.random.default_rng(seed).standard_exponential(shape, np.float32)[-1] for seed in seeds.tolist()
        ]
        return torch.from_numpy(np.stack(drawn))

    log_probs, losses = Tagger.log_probs, TrajectoryTask.losses
    monkeypatch.setattr(simple, "exponential_noise", pcg64)
    monkeypatch.setattr(Tagger, "log_probs", lambda *given, key=(), **more: log_probs(*given, **more))
    monkeypatch.setattr(TrajectoryTask, "losses", lambda self, windows, seeds=(): losses(self, windows, []))


@pytest.mark.parametrize("case", CURVES)
def test_each_method_reproduces_its_released_curve(home, case, tmp_path, first_noise):
    job = home / f"{case}.yaml"
    as_released = [f"{name}={json.dumps(value)}" for name, value in load(job).earlier_defaults.items()]
    assert_close(columns(curve(train(job, tmp_path, *as_released))), CURVES[case])


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "released"))
    return Lock.read(Path("finished.lock.json"))


@pytest.fixture
def sharded(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_2, tmp_path / "released"))
    return Lock.read(Path("finished.lock.json"))


def assert_resumed_to_the_end(run, finished):
    assert "resuming from checkpoint step-000003" in said(run)
    assert_close(columns(curve(run)), columns(finished.stages[0].curve))
    expected = Records(Path("finished.samples.jsonl"))
    assert [each["completion_ids"] for each in run.train_samples] == [
        each["completion_ids"] for each in expected
    ]


def test_a_stopped_run_of_format_1_resumes_to_the_end_that_it_had(released, first_noise):
    assert_resumed_to_the_end(train("job.yaml", "stopped"), released)


def test_a_stopped_sharded_run_of_format_2_resumes_on_one_rank(sharded):
    assert_resumed_to_the_end(train("job.yaml", "stopped"), sharded)


@pytest.mark.ranks
def test_a_stopped_sharded_run_of_format_2_resumes_with_the_sizes_that_it_had(sharded):
    three_ranks.train_in_turn([(2, [(Path("job.yaml"), Path("stopped").absolute(), [], None)])])
    run = RunDirectory(Path("stopped"))
    assert_resumed_to_the_end(run, sharded)
    job = Lock.read(run.lock).job
    del sharded.job["train"]["packing"]  # which is retired
    sharded.job["model"] |= {"train_embeddings": False, "counts_blocks": False}  # which are newer
    sharded.job["model"] |= {"images": False, "processor": {}}
    sharded.job["train"] |= {"context_parallel": 1, "expert_parallel": 1}  # as are these
    assert job["train"] == sharded.job["train"] and job["model"] == sharded.job["model"]
    assert job["sampling"]["batch_size"] == sharded.job["sampling"]["batch_size"]


@pytest.mark.ranks
def test_a_lock_of_a_sharded_run_verifies(sharded):
    done = rlk("rerun", "finished.lock.json", "--verify", "--tolerance=0.001", "--out=again")
    assert "match: 6 steps agree" in done.stdout and "on 2 x cpu" in done.stdout


def test_a_lock_of_format_1_verifies(released, first_noise):
    done = rlk_here("rerun", "finished.lock.json", "--verify", "--tolerance=0.001", "--out=again")
    assert "match: 6 steps agree" in done.stdout


def test_a_run_of_format_1_goes_on_with_todays_noise_and_says_so(released):
    notify.cache_clear()
    done = rlk_here("run", "job.yaml", "--out=stopped")
    assert "drew other random numbers" in done.stderr
    assert curve(RunDirectory(Path("stopped")), "train")[-1]["step"] == 6


def test_a_job_with_a_retired_key_opens_with_a_notice(project, capsys):
    notify.cache_clear()
    job = api.load("rloo.yaml", ["sampling.noise=pcg64", "train.packing=sequences"])
    assert job.to_dict() == api.load("rloo.yaml").to_dict()
    check(job)
    assert "sampling.noise no longer has any effect" in capsys.readouterr().err


@pytest.mark.parametrize("case", ["rloo", "ppo", "sft", "ilql", "dpo", "distill", "reward-model"])
def test_a_stored_job_opens_with_the_defaults_that_have_changed_since(project, case):
    stored = load(f"{case}.yaml").to_dict()
    for name, (released, present) in upgrade._DEFAULTS.items():
        section, key = name.split(".")
        if key in stored.get(section, {}) and stored[section][key] == present:
            stored[section][key] = released
    assert (
        loading.resolve(loading.from_dict(stored, "lock", project), (), methods.SCHEMAS).to_dict() == stored
    )
