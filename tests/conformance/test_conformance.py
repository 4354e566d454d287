"""What every method promises. Each job in jobs/ is a case, and each registered method must have one.

A job here takes 6 steps of 2 rows from at most 7, so it crosses an epoch and leaves one of 3 ranks idle.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from tests.conformance import first_gradients
from tests.support import tiny, tiny_images
from tests.support.running import curve, load, prepared, train
from trainer import inference, methods
from trainer.runs.compare import compare
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.supervisor.prepare import Launch
from trainer.supervisor.rerun import launch_from

CASES = sorted(path.stem for path in tiny.JOBS.glob("*.yaml"))


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny_models):
    project = tiny.write_project(tmp_path_factory.mktemp("conformance") / "project", tiny_models)
    return tiny_images.write_inputs(project)


@pytest.fixture(scope="module", params=CASES)
def job(request, home):
    return home / f"{request.param}.yaml"


@pytest.fixture(scope="module")
def unbroken(job):
    attempt = prepared(Launch(load(job)), job.with_suffix(".unbroken"))
    first_gradients.train_keeping_gradient(attempt)
    return attempt.run


@pytest.fixture(scope="module")
def on_three_ranks(tmp_path_factory, home):
    """Every case's first step. One launch serves all cases and test workers, as starting ranks is slow."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "three-ranks"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            attempts = [
                prepared(Launch(load(home / f"{case}.yaml", "train.until=1")), folder / case)
                for case in CASES
            ]
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
            loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
            command = [
                *torchrun,
                *loopback,
                first_gradients.__file__,
                *(attempt.folder for attempt in attempts),
            ]
            subprocess.run(
                command,
                check=True,
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None,
            )
    return folder


def assert_same_bits(run, expected):
    assert run.result()["status"] == "succeeded"
    assert curve(run) == curve(expected)
    assert run.result()["weights_sha256"] == expected.result()["weights_sha256"]
    assert list(run.train_samples) == list(expected.train_samples)


def assert_same_gradient(run, expected):
    found, wanted = (torch.load(each.path / "gradient.pt") for each in (run, expected))
    assert wanted.norm() > 0
    assert (found - wanted).norm() <= 1e-4 * wanted.norm()


def test_every_method_has_a_case(home):
    assert {load(home / f"{case}.yaml").method for case in CASES} == set(methods.SCHEMAS)


def test_two_runs_give_the_same_bits_and_another_seed_does_not(job, unbroken, tmp_path):
    assert_same_bits(train(job, tmp_path / "again"), unbroken)
    other = train(job, tmp_path / "other", "seed=1")
    assert other.result()["weights_sha256"] != unbroken.result()["weights_sha256"]


def test_stopped_and_resumed_equals_unbroken(job, unbroken, tmp_path):
    for step in (2, 5):
        assert train(job, tmp_path, stop_after=step).result()["checkpoint"] == step
        assert not (tmp_path / "export").exists()
    assert_same_bits(train(job, tmp_path), unbroken)


@pytest.mark.parametrize("size", [1, 2])
def test_gradient_is_the_same_for_any_micro_batch(job, unbroken, size, tmp_path):
    attempt = prepared(Launch(load(job, f"train.micro_batch_size={size}", "train.until=1")), tmp_path)
    first_gradients.train_keeping_gradient(attempt)
    assert_same_gradient(attempt.run, unbroken)


def test_gradient_and_evaluation_are_the_same_on_three_ranks(job, unbroken, on_three_ranks):
    run = RunDirectory(on_three_ranks / job.stem)
    assert Lock.read(run.lock).ranks == 3
    assert_same_gradient(run, unbroken)
    found, expected = (each.result()["metrics"]["val"]["before"] for each in (run, unbroken))
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name] == (None if value is None else pytest.approx(value, rel=1e-4, abs=1e-6)), name


def test_export_reloads_and_scores_as_the_trained_model_did(job, unbroken):
    exported = inference.open_export(load(job), unbroken, ["val"])
    assert exported.evaluate("val").metrics == pytest.approx(unbroken.result()["metrics"]["val"]["after"])


def test_rerun_from_the_lock_verifies(unbroken, tmp_path):
    lock = Lock.read(unbroken.lock)
    rerun = train(launch_from(lock, Path(unbroken.lock), tmp_path / "files"), tmp_path / "rerun")
    comparison = compare(lock, Lock.read(rerun.lock))
    assert (comparison.drift, comparison.check) == (None, "bit for bit")
