"""Two nodes of two ranks: hybrid sharding, checkpoints in shares, overlapped sums, and bulk exchanges."""

import os
import subprocess
import sys
from contextlib import chdir

import pytest
import torch
from safetensors.torch import load_file

from tests.conftest import ROOT
from tests.engine.distributed import four_ranks
from tests.support import tiny
from tests.support.running import curve, train
from trainer.engine.checkpoint.state import read_part
from trainer.runs import checkpoints
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.testing import assert_same_bits, assert_same_gradient, gradients, three_ranks

FIRST = "checkpoints/step-000001"

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_models):
    with three_ranks.once(tmp_path_factory, "four-ranks") as folder:
        if not folder.exists():
            with chdir(tiny.write_project(folder, tiny_models)):
                env = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
                env |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
                subprocess.run([sys.executable, "-m", four_ranks.__name__], check=True, env=os.environ | env)
                gradients.train("rloo.yaml", "whole", *four_ranks.JOB)
                start = (f"train.from_checkpoint=hybrid/{FIRST}", "train.until=1")
                train("rloo.yaml", "to-one", *four_ranks.JOB, *start)
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return [torch.load(folder / f"found-{rank}.pt", weights_only=False) for rank in range(4)]


def test_hybrid_sharding_has_the_gradient_of_one_rank_and_resumes_exactly(folder):
    hybrid, resumed, whole = (RunDirectory(folder / name) for name in ("hybrid", "resumed", "whole"))
    assert_same_gradient(hybrid, whole)
    assert curve(hybrid)[0]["grad_norm"] == pytest.approx(curve(whole)[0]["grad_norm"], rel=1e-4)
    assert_same_bits(resumed, hybrid)
    assert Lock.read(hybrid.lock).stages[0].environments[0].settings["shard_size"] == 2


@pytest.mark.parametrize("name", ["hybrid", "to-whole", "to-sharded"])
def test_each_rank_writes_a_quarter(folder, name):
    files = sorted((folder / name / FIRST).glob("policy-*-of-00004.safetensors"))
    numbers = [sum(each.numel() for each in load_file(file).values()) for file in files]
    assert sum(numbers) == sum(each.numel() for each in read_part(folder / name / FIRST, "policy").values())
    assert len(numbers) == 4 and max(numbers) < 0.26 * sum(numbers)


@pytest.mark.parametrize("name", ["to-whole", "to-sharded", "to-one"])
@pytest.mark.parametrize("part", ["policy", "optimizer"])
def test_a_checkpoint_moves_to_any_layout_without_a_changed_bit(folder, name, part):
    moved, start = (read_part(folder / each / FIRST, part) for each in (name, "hybrid"))
    torch.testing.assert_close(moved, start, rtol=0, atol=0)


def test_the_files_hold_the_weights_that_were_trained(folder):
    saved = read_part(folder / "hybrid/checkpoints/step-000002", "policy")
    torch.testing.assert_close(saved, load_file(folder / "hybrid/export/model.safetensors"), rtol=0, atol=0)


def test_if_one_rank_cannot_write_all_say_so_and_the_checkpoint_is_absent(folder, found):
    assert all("step-000002: the disk is full" in each["full"] for each in found)
    left = [(path.name, checkpoints.damage(path)) for path in (folder / "full/checkpoints").iterdir()]
    assert left == [("step-000001", None)]


def test_frozen_shards_are_in_bf16_and_the_export_has_their_stored_values(folder, found):
    assert all(each["held"] == {(True, torch.float32, 0.25), (False, torch.bfloat16, 0.25)} for each in found)
    start, end = (
        load_file(folder / each / "model.safetensors") for each in ("models/llama", "frozen/export")
    )
    changed = {name for name in start if not torch.equal(start[name], end[name])}
    assert changed == {name for name in start if ".layers.1." in name}


@pytest.mark.parametrize("case", [("fp32", 9), ("bf16", 9), ("fp32", 2)])
def test_a_sum_that_overlaps_the_backward_pass_gives_the_same_bits(found, case):
    for rank, each in enumerate(found):
        (plain, _), (overlapped, [started_early]) = each[case]
        assert (
            plain.norm() > 0 and torch.equal(overlapped, plain) and torch.equal(plain, found[0][case][0][0])
        )
        assert started_early == (-(-len(plain) // 1000) if rank < case[1] else 0)


def test_trajectories_arrive_as_they_were(found):
    def fields(each):
        return vars(each) | {"masks": None if each.masks is None else each.masks.tolist()}

    expected = [fields(each) for rank in range(4) for each in four_ranks.trajectories_of(rank)]
    assert all(list(map(fields, each["trajectories"])) == expected for each in found)


def test_a_rank_gets_only_the_tokens_of_its_passes_and_rank_0_no_routes(found):
    expected = [each for rank in range(4) for each in four_ranks.trajectories_of(rank)]
    for own, held in zip(found, [set(), {0, 2}, {1, 2}, {0, 3, 4, 5}], strict=True):
        for number, (each, sent) in enumerate(zip(own["brought"], expected, strict=True)):
            assert (each.length, each.sampled_count, each.reward) == (
                sent.length,
                sent.sampled_count,
                sent.reward,
            )
            assert (each.completion == sent.completion) == (number in held or not held)
            assert each.routes is None if number not in held else (each.routes == sent.group).all()
