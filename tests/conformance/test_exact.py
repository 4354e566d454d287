"""`train.exact` on 1, 2, 3, 4 and 8 ranks, in both precisions, sharded and not."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import exact
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.runs.reporting.compare import compare
from trainer.testing import assert_same_bits, assert_same_gradient, curve, gradients, said, three_ranks

pytestmark = pytest.mark.long

# The numbers of ranks that take the two steps of a run.
MOVES = {
    ("fp32", "none"): [(2, 4)],
    ("bf16", "none"): [(3, 2)],
    ("fp32", "fsdp"): [(2, 3)],
    ("bf16", "fsdp"): [(4, 3)],
}
ON_EIGHT = {"rloo-dapo", "tools", "ppo", "gec"}
DEPEND_ON_THEIR_BATCHES = {"reward-models"}
PRELOAD = ("diffusers.loaders.single_file_utils", "diffusers.models.autoencoders", "nltk", "peft")


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny_models):
    return exact.write_project(tmp_path_factory.mktemp("exact") / "project", tiny_models)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("precision", "sharding"), MOVES)
def test_every_case_has_the_bits_of_one_rank(project, precision, sharding, tmp_path):
    jobs = {case: job for case in exact.CASES if (job := exact.job_of(project, case, precision, sharding))}
    launches, moved = [], []
    for sizes in [*MOVES[precision, sharding], (8, 1)]:
        cases = [case for case in jobs if 8 not in sizes or case in ON_EIGHT]
        moved += [(case, sizes, tmp_path / f"{case}-{sizes[0]}") for case in cases]
        for size, stop_after in zip(sizes, (1, None), strict=True):
            # Eight ranks hold two copies of a sharded model.
            more = ["train.shard_size=4"] * (size == 8 and sharding == "fsdp")
            runs = [
                (jobs[c][0], out, [*jobs[c][1], *more], stop_after) for c, own, out in moved if own == sizes
            ]
            launches.append((size, runs))
    three_ranks.train_in_turn(launches, preload=PRELOAD)
    alones = {case: gradients.train(job, tmp_path / case, *own) for case, (job, own) in jobs.items()}
    for case in jobs.keys() - DEPEND_ON_THEIR_BATCHES if precision == "fp32" else ():
        usual = [*jobs[case][1], "train={exact: false, until: 1}"]
        assert_same_gradient(alones[case], gradients.train(jobs[case][0], tmp_path / f"{case}-usual", *usual))
    for case, sizes, out in moved:
        alone, run = alones[case], RunDirectory(out)
        assert curve(run) == curve(alone), case
        assert_same_bits(run, alone)
        assert f"from {sizes[0]} to {sizes[1]}; the run is exact" in said(run), case
        comparison = compare(Lock.read(alone.lock), Lock.read(run.lock))
        assert (comparison.drift, comparison.check) == (None, "bit for bit"), case
        assert 8 in sizes or not comparison.environment, case


def test_a_short_run_of_the_kills_script():
    script = Path(__file__).parents[2] / "benchmarks/kills.py"
    command = [sys.executable, script, "--kills=16", "--seed=1", "--cases", "tools", "rloo-dapo", "trpo"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "16 kills" in done.stdout.splitlines()[-1]
