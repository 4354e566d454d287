"""Sweeps on this machine. Their runs train in this process, in the place of a supervisor's ranks."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support.running import curve, train
from trainer.cli.app import app
from trainer.cli.train import folder_name
from trainer.errors import Exit, InputError, RlkError
from trainer.runs.directory import RunDirectory
from trainer.spec.layers import sweep_points
from trainer.supervisor import local

SHORT = ["train.steps=2", "data.val=null", "train.eval_every=null"]


def rlk(*arguments):
    return CliRunner().invoke(app, [*arguments, *(f"--set={each}" for each in SHORT)])


@pytest.fixture
def mishaps(project, monkeypatch):
    """What happens to the run of each seed: "fails", or "stops" after one step."""
    planned = {}

    def run_here(launch, folder, procs):
        mishap = planned.get(launch.job.seed)
        if mishap == "fails":
            raise RlkError("a reward raised")
        train(launch, folder, stop_after=1 if mishap else None)
        return Exit.INTERRUPTED if mishap else Exit.OK

    monkeypatch.setattr(local, "run_here", run_here)
    return planned


def statuses(done):
    return [line.split("  ")[1] for line in done.stdout.splitlines() if line.startswith("runs/rloo-sweep/")]


def test_a_sweep_outlives_a_failure_ends_at_a_stop_and_resumes(mishaps):
    mishaps |= {0: "fails", 2: "stops"}
    done = rlk("run", "rloo.yaml", "--sweep=seed=0,1,2,3")
    assert (done.exit_code, statuses(done)) == (130, ["failed", "succeeded", "stopped", "not started"])
    finished = Path("runs/rloo-sweep/seed-1/export/model.safetensors").stat().st_mtime_ns
    del mishaps[2]
    done = rlk("run", "rloo.yaml", "--sweep=seed=2,1,0")
    assert (done.exit_code, statuses(done)) == (1, ["succeeded", "succeeded", "failed"])
    assert "error: a reward raised" in done.stderr
    assert Path("runs/rloo-sweep/seed-1/export/model.safetensors").stat().st_mtime_ns == finished
    resumed = RunDirectory(Path("runs/rloo-sweep/seed-2"))
    assert curve(resumed) == curve(train("rloo.yaml", "alone", *SHORT, "seed=2"))
    assert rlk("run", "rloo.yaml", "--sweep=seed=1,2").exit_code == 0
    refused = rlk("run", "rloo.yaml", "--sweep=seed=1,2", "--out=alone").exception
    assert "no folder for a sweep's run directories" in str(refused)


def test_the_summary_has_the_mean_and_the_spread_of_the_seeds_that_succeeded(project, monkeypatch):
    def run_here(launch, folder, procs):
        seed, size = launch.job.seed, launch.job.train.batch_size
        if seed == 3 or (size == 4 and seed):
            raise RlkError("a reward raised")
        scores = {"before": {"reward": 1.0}, "after": {"reward": size + 2.0 * seed, "kl": None}}
        RunDirectory(folder).update_result(step=2, exported_step=2, metrics={"val": scores})
        return Exit.OK

    monkeypatch.setattr(local, "run_here", run_here)
    done = rlk("run", "rloo.yaml", "--sweep=seed=0,1,2,3", "--sweep=train.batch_size=2,4")
    assert done.stdout.splitlines()[-2:] == [
        "mean ± standard deviation over seeds:",
        "train.batch_size=2  3 seeds  val:  reward 1 ± 0 -> 4 ± 2  kl - -> -",
    ]
    assert "±" not in rlk("run", "rloo.yaml", "--sweep=train.batch_size=2,4").stdout


@pytest.mark.parametrize(
    ("swept", "error"),
    [
        ("train.batch_size=2,0", "batch_size"),
        ("data.train=prompts.txt,bad.jsonl", "bad.jsonl:1"),
        ("optimizer.lr=1,1.0", "the same job twice"),
        ("seed=0,0", "the same job twice"),
    ],
)
@pytest.mark.parametrize("command", ["run", "check"])
def test_one_bad_job_refuses_the_sweep_before_any_run(mishaps, command, swept, error):
    Path("bad.jsonl").write_text('{"prompt": 1}')
    raised = rlk(command, "rloo.yaml", f"--sweep={swept}").exception
    assert isinstance(raised, InputError) and error in str(raised) and not Path("runs").exists()


def test_check_reports_on_each_job_of_a_grid(project):
    grid = ["check", "rloo.yaml", "--sweep=seed=0,1", "--sweep=train.micro_batch_size=1,2"]
    records = json.loads(rlk(*grid, "--json").stdout)
    assert [each["memory"]["micro_batch_size"] for each in records] == [1, 2, 1, 2]
    assert records[1]["set"] == ["seed=0", "train.micro_batch_size=2"]
    assert "seed=1 train.micro_batch_size=2\n  ok: rloo, 7 train rows" in rlk(*grid).stdout


def test_each_run_has_a_plain_directory_name_of_its_own():
    (point,) = sweep_points(["seed=0", "optimizer.lr=1e-6", "algorithm.variant=grpo"])
    assert folder_name(point) == "seed-0_optimizer.lr-1e-06_algorithm.variant-grpo"
    odd = sweep_points([f"notes=a/b,a-b,A-b,../..,'',é,[1],{'x' * 300},{'x' * 301}"])
    names = {folder_name(each) for each in odd}
    assert len(names) == len(odd) and all(Path(name).name == name and len(name) < 120 for name in names)


def test_jobs_that_differ_only_in_where_they_run_are_a_sweep(project):
    assert rlk("check", "rloo.yaml", "--sweep=cluster.backend=job,pytorchjob").stdout.count("ok: rloo") == 2
