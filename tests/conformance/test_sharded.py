"""The same promises under `train.sharding: fsdp` on three ranks, of which one or two have no rows."""

import pytest
import torch

from tests.support.running import curve, load, train
from trainer import inference
from trainer.engine.checkpoint.state import read_part
from trainer.errors import InputError
from trainer.runs import files
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.runs.reporting.compare import compare
from trainer.testing import assert_same_bits, assert_same_gradient, assert_same_start, gradients, three_ranks

# Between them: a reference, a value model, a mask model, heads beside the model, LoRA, recomputed blocks,
# a teacher, an encoder, beams, bf16, and ranks with different numbers of micro-batches.
CASES = {
    "rloo": ["train.batch_size=4", "train.micro_batch_size=2"],
    "rloo-dapo": ["algorithm.kl_coef=0.1", "algorithm.epochs=1", "algorithm.refills=1"],
    "nlpo": ["algorithm.mask.refresh_every=1", "algorithm.epochs=1"],
    "sft-bart": [],
    "ilql-t5": [],
    "dpo": ["model.lora.r=4"],
    "reward-model": [],
    "distill": [],
}
# These add no kind of part to a checkpoint, so they are not resumed.
UNBROKEN_ONLY = {"dpo", "distill"}
SHORT = ["train.steps=2", "train.eval_every=null"]
FSDP = "train.sharding=fsdp"

pytestmark = pytest.mark.ranks


def cases(names=CASES):
    quick = ("rloo", "nlpo", "dpo")
    return [pytest.param(name, marks=() if name in quick else pytest.mark.long) for name in names]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory, home):
    selected = (item for item in request.session.items if item.path == request.path)
    users = (item for item in selected if {"runs", "case"} <= set(item.fixturenames))
    needed = {"rloo", *(item.callspec.params["case"] for item in users)}
    with three_ranks.once(tmp_path_factory, "sharded") as folder:
        if not folder.exists():
            plan, rloo = [], home / "rloo.yaml"
            for case in sorted(needed):
                job, settings = home / f"{case}.yaml", [*SHORT, *CASES[case]]
                gradients.train(job, folder / case / "whole", *settings)
                resumed = [("resumed", 1), ("resumed", None)] * (case not in UNBROKEN_ONLY)
                for name, stop_after in [("unbroken", None), *resumed]:
                    plan.append((job, folder / case / name, [*settings, FSDP], stop_after))
            settings = [*SHORT, *CASES["rloo"]]
            train(rloo, folder / "to-sharded", *settings, stop_after=1)
            plan.append((rloo, folder / "to-sharded", [*settings, FSDP], None))
            plan.append((rloo, folder / "from-sharded", [*settings, FSDP], 1))
            plan.append(
                (rloo, folder / "bf16", [*settings, FSDP, "train.precision=bf16", "train.until=1"], None)
            )
            three_ranks.train(plan, preload=["peft"])
            train(rloo, folder / "from-sharded", *settings)
    return lambda *names: RunDirectory(folder.joinpath(*names))


@pytest.mark.parametrize("case", cases())
def test_gradient_and_evaluation_are_those_of_one_whole_model(runs, case):
    sharded, whole = runs(case, "unbroken"), runs(case, "whole")
    assert_same_gradient(sharded, whole)
    assert_same_start(sharded, whole)
    norms = [curve(run, "train")[0]["grad_norm"] for run in (sharded, whole)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)


def test_bf16_gives_nearly_that_gradient(runs):
    found, wanted = (torch.load(run.path / "gradient.pt") for run in (runs("bf16"), runs("rloo", "whole")))
    assert 0 < (found - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize("case", cases(case for case in CASES if case not in UNBROKEN_ONLY))
def test_stopped_and_resumed_equals_unbroken_and_verifies(runs, case):
    resumed, unbroken = runs(case, "resumed"), runs(case, "unbroken")
    assert "resuming from checkpoint" in (resumed.logs / "console.log").read_text()
    assert_same_bits(resumed, unbroken)
    comparison = compare(Lock.read(unbroken.lock), Lock.read(resumed.lock))
    assert (comparison.drift, comparison.check) == (None, "bit for bit")


@pytest.mark.parametrize("case", cases())
def test_export_reloads_and_scores_as_the_sharded_model_did(runs, home, case):
    run = runs(case, "unbroken")
    exported = inference.open_export(load(home / f"{case}.yaml", *SHORT, *CASES[case], FSDP), run, ["val"])
    expected = run.result()["metrics"]["val"]["after"]
    assert exported.evaluate("val").metrics == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("name", ["to-sharded", "from-sharded"])
def test_a_checkpoint_moves_between_sharded_and_whole(runs, name):
    moved, whole = runs(name), runs("rloo", "whole")
    assert [each.ranks for each in Lock.read(moved.lock).stages[0].environments.values()] in ([1, 3], [3, 1])
    for part in ("policy", "optimizer"):
        found, wanted = (read_part(run.checkpoints / "step-000002", part) for run in (moved, whole))
        assert found.keys() == wanted.keys()
        # A key's bias has no true gradient, so Adam scales its rounding up to a whole step.
        for key in (key for key in wanted if not key.endswith("c_attn.bias")):
            assert (found[key] - wanted[key]).norm() <= 1e-3 * wanted[key].norm(), key


def test_sharding_counts_as_another_machine_and_not_as_another_job(runs):
    comparison = compare(*(Lock.read(runs("rloo", name).lock) for name in ("whole", "unbroken")))
    assert "settings.train.sharding" in [change.name for change in comparison.environment]
    assert not comparison.settings and comparison.drift is None


def test_each_rank_holds_a_third_of_the_state(runs):
    def held(name, rank):
        return files.read_json(runs("nlpo", name).path / f"state-{rank}.json")["numbers"]

    assert all(0.3 < held("unbroken", rank) / held("whole", 0) < 0.36 for rank in range(3))


@pytest.mark.parametrize("case", ["trpo", "gec", "flow", "trajectory"])
def test_other_methods_refuse_it(home, case):
    with pytest.raises(InputError, match="keeps its model whole on each rank"):
        load(home / f"{case}.yaml", FSDP)
