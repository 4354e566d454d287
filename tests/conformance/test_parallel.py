"""Context and expert parallelism on two and four ranks, against one process."""

import time
from typing import NamedTuple

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.support import tiny
from tests.support.running import RLK, curve, load, rlk, said, train
from tests.text.models.test_paths import FAMILIES
from trainer import inference
from trainer.engine.checkpoint.state import read_part
from trainer.errors import InputError
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.testing import assert_same_bits, assert_same_gradient, assert_same_start, gradients, three_ranks

pytestmark = pytest.mark.ranks


class Case(NamedTuple):
    job: str
    ranks: int
    layout: str
    settings: tuple[str, ...] = ()
    resumes: bool = False


def layout(sharding, context=1, expert=1, size="auto"):
    degrees = f"context_parallel: {context}, expert_parallel: {expert}"
    return f"train={{sharding: {sharding}, shard_size: {size}, {degrees}}}"


SHORT = ("train={steps: 2, eval_every: null, micro_batch_size: 2}", "optimizer.max_grad_norm=0.01")
LLAMA, RECOMPUTE = "model.name=MODELS/llama", "model.gradient_checkpointing=true"
MIXTURE, BALANCED = "model.name=MODELS/mixture", "model.router_aux_loss_coef=0.1"
# The models have four heads and two key heads, and the mixture six experts, which four ranks hold unevenly.
QUICK = {
    "both": Case("rloo", 4, layout("fsdp", 4, 2), (MIXTURE, RECOMPUTE, BALANCED), resumes=True),
}
LONG = {
    "context": Case("rloo", 2, layout("none", 2), (LLAMA,)),
    "hybrid": Case("rloo", 2, layout("fsdp", 1, 2), ("model.name=MODELS/hybrid", RECOMPUTE)),
    "context-4": Case("rloo", 4, layout("none", 4), (LLAMA, RECOMPUTE), resumes=True),
    "context-2-of-4": Case("rloo", 4, layout("none", 2), ("train.batch_size=3",), resumes=True),
    "context-fsdp": Case("rloo", 2, layout("fsdp", 2), (LLAMA, "model.lora.r=2"), resumes=True),
    "context-over-copies": Case("dpo", 4, layout("fsdp", 4, size=2)),
    "one-token": Case(
        "rloo", 4, layout("none", 4), ("sampling.max_new_tokens=1", "train.micro_batch_size=1")
    ),
    "window": Case("rloo", 2, layout("none", 2), ("model.name=MODELS/window",)),
    "experts": Case("rloo", 2, layout("fsdp", 1, 2), (MIXTURE,), resumes=True),
    "experts-4": Case("sft", 4, layout("fsdp", 1, 4), ("model.name=MODELS/sparse", RECOMPUTE), resumes=True),
    "experts-in-copies": Case("rloo", 4, layout("fsdp", 2, 2, size=2), (MIXTURE,), resumes=True),
    "frozen-experts": Case(
        "rloo", 2, layout("fsdp", 2, 2), (MIXTURE, "model={lora: {r: 2}, lora_experts: false}")
    ),
    "top-block": Case("rloo", 2, layout("fsdp", 1, 2), (MIXTURE, "model.trainable_layers=1")),
    "ppo": Case("ppo", 2, layout("none", 2), ("algorithm={epochs: 1, minibatches: 1}",)),
    "nlpo": Case("nlpo", 2, layout("fsdp", 2, 2), (MIXTURE, "algorithm.epochs=1")),
    "ilql": Case("ilql", 2, layout("none", 2)),
    "reward-model": Case("reward-model", 2, layout("fsdp", 2, 2), (MIXTURE,)),
    "distill": Case("distill", 2, layout("fsdp", 2, 2), (MIXTURE,)),
    "whole-teacher": Case("distill", 4, layout("none", 4), ("model.teacher=MODELS/two-heads",)),
}
CASES = QUICK | LONG
EXACT = ("train={exact: true, batch_size: 3}", "sampling.batch_size=3")


def cases(*, resumes=False):
    names = (name for name, case in CASES.items() if case.resumes or not resumes)
    return [pytest.param(name, marks=[pytest.mark.long] * (name in LONG)) for name in names]


def write_models(folder):
    experts = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
    tiny.save(tiny.model("qwen3_moe", num_experts=6, **experts), folder / "mixture")
    # With one expert for a token and 32 in all, some ranks get no tokens.
    tiny.save(tiny.model("mixtral", num_local_experts=32, num_experts_per_tok=1), folder / "sparse")
    hybrid = FAMILIES["qwen3_5_text"] | {"shared_expert_intermediate_size": 8, "num_experts": 4}
    tiny.save(tiny.model("qwen3_5_moe_text", **hybrid, **experts), folder / "hybrid")
    tiny.save(tiny.model("llama"), folder / "llama")
    tiny.save(tiny.model("mistral", sliding_window=3), folder / "window")
    tiny.save(tiny.model("llama", num_attention_heads=2), folder / "two-heads")


def settings_of(case, folder):
    return [each.replace("MODELS", str(folder / "models")) for each in (*SHORT, *CASES[case].settings)]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory, home):
    selected = (item for item in request.session.items if item.path == request.path)
    needed = {item.callspec.params["case"] for item in selected if "case" in item.fixturenames} | {"both"}
    with three_ranks.once(tmp_path_factory, "parallel") as folder:
        if not folder.exists():
            write_models(folder / "models")
            plans = {4: [], 2: []}
            for name in sorted(needed):
                case, settings = CASES[name], settings_of(name, folder)
                job = home / f"{case.job}.yaml"
                gradients.train(job, folder / name / "whole", *settings)
                for out, stop in [("unbroken", None), *[("resumed", 1), ("resumed", None)] * case.resumes]:
                    plans[case.ranks].append((job, folder / name / out, [*settings, case.layout], stop))
            three_ranks.train_in_turn([each for each in plans.items() if each[1]])
    return lambda *names: RunDirectory(folder.joinpath(*names))


@pytest.mark.parametrize("case", cases())
def test_gradient_loss_and_evaluation_are_those_of_one_process(runs, case):
    split, whole = runs(case, "unbroken"), runs(case, "whole")
    assert "sharing the tokens" in said(split) or "splitting the experts" in said(split)
    assert_same_gradient(split, whole)
    assert_same_start(split, whole)
    found, wanted = (curve(run, "train")[0] for run in (split, whole))
    for name in {"grad_norm", "loss", "kl", "sampler_gap"} & wanted.keys():
        assert found[name] == pytest.approx(wanted[name], rel=1e-3, abs=1e-6), name


@pytest.mark.parametrize("case", cases(resumes=True))
def test_stopped_and_resumed_equals_unbroken(runs, case):
    assert "resuming from checkpoint" in said(runs(case, "resumed"))
    assert_same_bits(runs(case, "resumed"), runs(case, "unbroken"))


@pytest.mark.parametrize("case", cases())
def test_the_export_is_what_one_process_makes_of_the_last_checkpoint(runs, home, tmp_path, case):
    run, settings = runs(case, "unbroken"), settings_of(case, runs().path)
    job = load(home / f"{CASES[case].job}.yaml", *settings, CASES[case].layout)
    inference.export_checkpoint(job, run, 2, tmp_path / "again", "fp32")
    found, wanted = (load_file(each / "model.safetensors") for each in (run.export, tmp_path / "again"))
    assert found.keys() == wanted.keys() and all(torch.equal(found[name], wanted[name]) for name in wanted)


@pytest.mark.long
def test_a_run_goes_on_with_other_degrees(runs, home):
    moved, whole, settings = runs("moved"), runs("both", "whole"), settings_of("both", runs().path)
    starts = [(4, CASES["both"].layout, 1), (2, layout("fsdp", 1, 2), None)]
    three_ranks.train_in_turn(
        [(ranks, [(home / "rloo.yaml", moved.path, [*settings, own], stop)]) for ranks, own, stop in starts]
    )
    environments = Lock.read(moved.lock).stages[0].environments.values()
    assert [each.settings.get("train.context_parallel") for each in environments] == [4, None]
    for part in ("policy", "optimizer"):
        found, wanted = (read_part(run.checkpoints / "step-000002", part) for run in (moved, whole))
        assert found.keys() == wanted.keys()
        assert all((found[key] - wanted[key]).norm() <= 1e-3 * wanted[key].norm() for key in wanted)


def test_the_mixture_samples_in_the_engine_whose_routes_are_replayed(runs):
    lock = Lock.read(runs("both", "unbroken").lock)
    assert lock.job["sampling"]["routing_replay"]
    assert lock.stages[0].environments[0].settings["sampling.engine"] == "paged"


@pytest.mark.long
def test_a_killed_run_of_the_real_command_resumes_to_the_same_bits(runs, home, tmp_path):
    degrees = "train={context_parallel: 2, expert_parallel: 2, steps: 8, save_every: 1, eval_every: null}"
    model = MIXTURE.replace("MODELS", str(runs().path / "models"))
    command = ["run", home / "rloo.yaml", "--procs=2", f"--set={degrees}", f"--set={model}"]
    unbroken, killed = (RunDirectory(tmp_path / name) for name in ("unbroken", "killed"))
    rlk(*command, f"--out={unbroken.path}")
    victim = psutil.Popen([*RLK, *command, f"--out={killed.path}"])
    while victim.poll() is None and "checkpoint" not in killed.result():
        time.sleep(0.01)
    processes = [*reversed(victim.children(recursive=True)), victim]
    for process in processes:
        process.kill()
    psutil.wait_procs(processes, timeout=5)
    assert killed.result()["status"] == "running"
    rlk(*command, f"--out={killed.path}")
    assert "resuming from checkpoint" in said(killed) and "splitting the experts" in said(killed)
    assert_same_bits(killed, unbroken)


@pytest.mark.long
def test_an_exact_run_has_the_same_bits_on_two_and_four_ranks_and_keeps_its_degree(home, tmp_path):
    job = home / "rloo.yaml"

    def run(sharding, name, stop_after=None):
        return job, tmp_path / f"{sharding}-{name}", [*SHORT, *EXACT, layout(sharding, 2)], stop_after

    on_two = [run(each, *own) for each in ("none", "fsdp") for own in (("two",), ("moved", 1))]
    on_four = [run(each, "moved") for each in ("none", "fsdp")]
    three_ranks.train_in_turn([(2, [*on_two, run("none", "stopped", 1)]), (4, on_four)])
    for each in ("none", "fsdp"):
        assert_same_bits(*(RunDirectory(tmp_path / f"{each}-{name}") for name in ("moved", "two")))
    with pytest.raises(InputError, match="this exact run has trained with 2, and 1 would change its bits"):
        train(job, tmp_path / "none-stopped", *SHORT, *EXACT, layout("none", 1))
