"""The tests that every method must pass, as a class to inherit, and assertions that two runs agree."""

from functools import partial
from itertools import product
from pathlib import Path
from typing import ClassVar
from unittest import mock

import torch

from trainer import inference
from trainer.engine.method import Context, Method, StepOutput
from trainer.launch.prepare import Launch
from trainer.launch.rerun import launch_from
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.runs.reporting.compare import compare
from trainer.testing import gradients, running, three_ranks, tiny
from trainer.testing.running import curve, exact_settings, load, train

try:
    import pytest
except ModuleNotFoundError:
    raise ModuleNotFoundError(
        "trainer.testing.Conformance needs pytest, which rlk does not install; run `pip install pytest`",
        name="pytest",
    ) from None


class Conformance:
    """The conformance suite. Subclass it under a name that starts with `Test`, and set `jobs`.

    `jobs` is a folder in which each `*.yaml` is a case, beside the files that it reads. It is copied, and the
    tiny models are added as `models/`. A job must take at least 6 steps, in fp32 on the CPU, and have the
    split `val`. With 2 rows a step out of at most 7, it crosses an epoch and leaves one of 3 ranks idle.
    """

    jobs: ClassVar[Path]
    # The values of `train.sharding` to try on three ranks, for the jobs that allow them.
    shardings: ClassVar[tuple[str, ...]] = ("none", "fsdp")
    # Slow modules that the jobs import late. They are then imported once, and not by each of three ranks.
    preload: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def cases(cls) -> list[str]:
        """Return the names of the job files, without their suffix."""
        names = sorted(path.stem for path in cls.jobs.glob("*.yaml"))
        assert names, f"{cls.jobs} holds no *.yaml job"
        return names

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "case" in metafunc.fixturenames:
            metafunc.parametrize("case", self.cases(), scope="class")
        if "sharding" in metafunc.fixturenames:
            metafunc.parametrize("sharding", self.shardings)

    @pytest.fixture(scope="class")
    @classmethod
    def job_folder(cls, tmp_path_factory: pytest.TempPathFactory) -> Path:
        """Return the folder in which the jobs run. Override this to add models or data of your own."""
        folder = tmp_path_factory.mktemp("conformance")
        return tiny.write_project(folder / "project", tiny.write_models(folder / "models"), cls.jobs)

    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, job_folder: Path, case: str) -> Path:
        """Return a case's job file."""
        return job_folder / f"{case}.yaml"

    @pytest.fixture(scope="class")
    @classmethod
    def unbroken(cls, job: Path, tmp_path_factory: pytest.TempPathFactory) -> RunDirectory:
        """Return a case's run on one rank with no stop, with which the tests compare."""
        run = gradients.train(job, tmp_path_factory.mktemp("unbroken"))
        assert run.result()["step"] >= 6, f"{job.name} must take at least 6 steps"
        assert "val" in run.result()["metrics"], f"{job.name} must have the split `val`"
        return run

    @pytest.fixture(scope="class")
    @classmethod
    def rerun(cls, unbroken: RunDirectory, tmp_path_factory: pytest.TempPathFactory) -> RunDirectory:
        """Return a second run of a case, which is started from the lock of the first."""
        folder = tmp_path_factory.mktemp("rerun")
        return train(launch_from(Lock.read(unbroken.lock), unbroken.lock, folder / "files"), folder / "run")

    @pytest.fixture(scope="class")
    @classmethod
    def reseeded(cls, job: Path, tmp_path_factory: pytest.TempPathFactory) -> tuple[RunDirectory, list[str]]:
        """Return a case's run with another seed, and the changes that its steps made too early."""
        launch, faults = Launch(load(job, f"seed={load(job).seed + 1}")), list[str]()
        attempt = running.prepared(launch, tmp_path_factory.mktemp("reseeded"))
        assert attempt
        running.run_attempt(attempt, None, partial(_watch_stop_points, faults))
        return attempt.run, faults

    @pytest.fixture(scope="class")
    @classmethod
    def on_three_ranks(cls, job_folder: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
        """Return a folder with every case's first step on three ranks, as `SHARDING/CASE`.

        An exact run that has stopped after that step is `SHARDING/CASE.exact`.
        """
        with three_ranks.once(tmp_path_factory, f"{cls.__module__}.{cls.__name__}") as folder:
            if not folder.exists():
                jobs = [job_folder / f"{case}.yaml" for case in cls.cases()]
                runs: list[three_ranks.Run] = []
                for job, each in product(jobs, cls.shardings):
                    if each == "none" or load(job).may_shard:
                        runs.append(
                            (job, folder / each / job.stem, ["train.until=1", f"train.sharding={each}"], None)
                        )
                        if load(job).may_be_exact:
                            runs.append(
                                (job, folder / each / f"{job.stem}.exact", exact_settings(job, each), 1)
                            )
                three_ranks.train(runs, preload=cls.preload)
        return folder

    def test_two_runs_give_the_same_bits_and_another_seed_does_not(
        self, unbroken: RunDirectory, rerun: RunDirectory, reseeded: tuple[RunDirectory, list[str]]
    ) -> None:
        assert_same_bits(rerun, unbroken)
        assert reseeded[0].result()["weights_sha256"] != unbroken.result()["weights_sha256"]

    def test_stopped_and_resumed_equals_unbroken(
        self, job: Path, unbroken: RunDirectory, tmp_path: Path
    ) -> None:
        for step in (2, 5):
            assert train(job, tmp_path, stop_after=step).result()["checkpoint"] == step
            assert not (tmp_path / "export").exists()
        assert_same_bits(train(job, tmp_path), unbroken)

    def test_a_step_changes_no_part_while_it_can_still_be_stopped(
        self, reseeded: tuple[RunDirectory, list[str]]
    ) -> None:
        assert not reseeded[1]

    @pytest.mark.parametrize("size", [1, 2])
    def test_gradient_is_the_same_for_any_micro_batch(
        self, job: Path, unbroken: RunDirectory, size: int, tmp_path: Path
    ) -> None:
        run = gradients.train(job, tmp_path, f"train.micro_batch_size={size}", stop_after=1)
        assert_same_gradient(run, unbroken)

    def test_gradient_and_evaluation_are_the_same_on_three_ranks(
        self, job: Path, unbroken: RunDirectory, on_three_ranks: Path, sharding: str
    ) -> None:
        if sharding != "none" and not load(job).may_shard:
            pytest.skip("the method keeps its model whole on each rank")
        run = RunDirectory(on_three_ranks / sharding / job.stem)
        assert Lock.read(run.lock).ranks == 3
        assert_same_gradient(run, unbroken)
        assert_same_start(run, unbroken)

    def test_an_exact_run_that_moves_from_three_ranks_to_one_keeps_its_bits(
        self, job: Path, on_three_ranks: Path, sharding: str, tmp_path: Path
    ) -> None:
        if not (stopped := on_three_ranks / sharding / f"{job.stem}.exact").exists():
            pytest.skip("the method does not say that it `may_be_exact`, or cannot be sharded")
        settings = exact_settings(job, sharding)
        moved, alone = train(job, stopped, *settings), train(job, tmp_path, *settings)
        assert [each.ranks for each in Lock.read(moved.lock).stages[-1].environments.values()] == [3, 1]
        assert_same_bits(moved, alone)

    def test_export_reloads_and_scores_as_the_trained_model_did(
        self, job: Path, unbroken: RunDirectory
    ) -> None:
        exported = inference.open_export(load(job), unbroken, ["val"])
        assert exported.evaluate("val").metrics == pytest.approx(unbroken.result()["metrics"]["val"]["after"])

    def test_rerun_from_the_lock_verifies(self, unbroken: RunDirectory, rerun: RunDirectory) -> None:
        comparison = compare(Lock.read(unbroken.lock), Lock.read(rerun.lock))
        assert (comparison.drift, comparison.check) == (None, "bit for bit")


def _watch_stop_points(faults: list[str], method: Method, context: Context) -> None:
    """Have each step note in `faults` if a stop within it would not save the state from before it."""
    take_step = method.step

    def state() -> dict[str, torch.Tensor]:
        parts = method.parts.items()
        return {
            f"{name}/{key}": each.clone() for name, part in parts for key, each in part.state_dict().items()
        }

    def step(number: int) -> StepOutput:
        before = state()

        def stop_point() -> None:
            changed = [
                name for name, each in state().items() if name not in before or not each.equal(before[name])
            ]
            if changed:
                faults.append(f"{changed[0]} changed before the last point at which step {number} can stop")

        with mock.patch.object(context, "stop_point", stop_point):
            return take_step(number)

    vars(method)["step"] = step


def assert_same_bits(run: RunDirectory, expected: RunDirectory) -> None:
    """Assert that a run has succeeded with exactly the metrics, weights and samples of another."""
    assert run.result()["status"] == "succeeded"
    assert curve(run) == curve(expected)
    assert run.result()["weights_sha256"] == expected.result()["weights_sha256"]
    assert list(run.train_samples) == list(expected.train_samples)


def assert_same_gradient(run: RunDirectory, expected: RunDirectory) -> None:
    """Assert that two runs of `gradients.train` or `three_ranks.train` agree in their first gradient."""
    files = [each.path / "gradient.pt" for each in (run, expected)]
    assert all(map(Path.exists, files)), "a method without an `Optimizer` must call `context.on_gradient`"
    found, wanted = (torch.load(file, weights_only=True) for file in files)
    assert wanted.norm() > 0, "the first gradient is zero, so this job shows nothing; vary its rewards"
    assert (found - wanted).norm() <= 1e-4 * wanted.norm()


def assert_same_start(run: RunDirectory, unbroken: RunDirectory) -> None:
    """Assert that two runs scored the split `val` alike before training, to rounding."""
    found, expected = (each.result()["metrics"]["val"]["before"] for each in (run, unbroken))
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name] == (None if value is None else pytest.approx(value, rel=1e-4, abs=1e-6)), name
