"""The memory estimate against real models, and the choices that rest on it."""

import gc
import json
from dataclasses import replace
from itertools import accumulate
from logging import Logger
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace

import pytest
import torch
from trainer.text.memory.utilization import too_small
from transformers import Qwen2Config

from tests.support import tiny
from tests.support.running import build, load, rlk_here
from tests.text.models.test_paths import FAMILIES
from trainer import api
from trainer.cli.jobs import check
from trainer.cluster import memory
from trainer.cluster.preflight import nodes
from trainer.engine import hardware
from trainer.errors import InputError
from trainer.text.memory.architecture import Architecture
from trainer.text.memory.model_files import ModelFiles
from trainer.text.memory.sizing import Sizing, choose_shard_size
from trainer.text.models import prepacked
from trainer.text.models.language_model import Execution, LanguageModel
from trainer.text.types import Group

WIDER = {"hidden_size": 128, "vocab_size": 500}
QWEN_7B = Qwen2Config(
    vocab_size=152064,
    hidden_size=3584,
    intermediate_size=18944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
    tie_word_embeddings=False,
)
LARGE = ["model.name=./7b", "sampling.max_new_tokens=512", "train.batch_size=64", "train.precision=auto"]


@pytest.fixture
def large(project):
    QWEN_7B.save_pretrained("7b")


@pytest.mark.parametrize("kind", [*FAMILIES, "t5", "bart"])
def test_weights_are_counted_from_the_saved_configuration(kind, tmp_path):
    heads = {"head_dim": 32, "num_key_value_heads": 4} if kind == "gpt_neox" else {}  # it has no others
    model = tiny.model(kind, **FAMILIES[kind] | WIDER | heads) if kind in FAMILIES else tiny.seq2seq(kind)
    model.config.save_pretrained(tmp_path)
    found = Architecture.of(json.loads((tmp_path / "config.json").read_text()))
    left_out = ("wpe", "embed_positions", "relative_attention_bias", "mlp.gate.")
    counted = (
        w for name, w in model.named_parameters() if w.ndim > 1 and not any(n in name for n in left_out)
    )
    assert found.weights == sum(map(torch.numel, counted))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3", "gemma2"])
def test_activations_are_within_a_third_of_what_a_pass_keeps(kind):
    sizes = {"n_inner": 512} if kind == "gpt2" else {"intermediate_size": 384, "head_dim": 32}
    master, kept = tiny.model(kind, **WIDER | sizes), {}
    model = LanguageModel(master, Execution(torch.bfloat16, shares_prefix=True))

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = model.predict([Group([1] * 32, [[7]])] * 8)
    for weight in model.module.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    estimated = 256 * 2 * Architecture.of(master.config.to_dict()).kept_per_token(2)
    assert output.hidden.requires_grad
    assert 0.75 < estimated / sum(kept.values()) < 1.34


@pytest.mark.parametrize("remedy", ["seed=0", "model.lora.r=8", "model.gradient_checkpointing=true"])
def test_the_estimate_is_within_a_quarter_of_a_steps_measured_peak(project, remedy):
    sizes = {"num_hidden_layers": 6, "intermediate_size": 384, "head_dim": 32}
    tiny.save(tiny.model("llama", **WIDER | sizes), project / "models/wider")
    (project / "long.txt").write_text("a " * 9)
    lengths = ("data={train: long.txt, val: null}", "sampling={min_new_tokens: 24, max_new_tokens: 24}")
    method = build("rloo.yaml", "model.name=models/wider", *lengths, "train.batch_size=4", remedy)
    batch = method.roll_out(1)
    method.roll_out = lambda step: batch
    method.step(1)
    modules = [each.module for each in (method.policy, method.reference) if hasattr(each, "module")]
    held = [method.optimizer.gradient, *method.optimizer.state_dict().values()]
    held += [weight for module in modules for weight in module.parameters()]
    with torch.profiler.profile(profile_memory=True) as profiler:
        method.forward_backward(batch[1])
    changes = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    activations = max(accumulate(each.nbytes() for each in sorted(changes, key=lambda each: each.start_ns())))
    need = Sizing(method.job, Architecture.of(method.policy.master.config.to_dict()), 34, 1, "cpu", 4).need(
        12
    )
    assert 0.75 < (need.state + need.training) / (sum(each.nbytes for each in held) + activations) < 1.34


def test_auto_takes_the_largest_micro_batch_that_fits(project, monkeypatch):
    method, chosen = build("rloo.yaml", "train.batch_size=10"), []
    for spare in (2**30, 2**20, 2**19, -(2**20)):
        monkeypatch.setattr(hardware, "capacity", lambda device, spare=spare: 2**30 + 2**19 + spare)
        chosen.append(method.auto_micro_batch_size())
    assert chosen[0] == 30  # the whole step
    assert chosen[0] > chosen[1] > chosen[2] > chosen[3] == 1


def test_the_state_of_a_7b_model_worked_by_hand(large):
    def state_gib(gpus, *settings):
        return memory.estimate(load("rloo.yaml", *LARGE, *settings), gpus, 80, None).need.state / 2**30

    weights = 7.615e9 / 2**30
    assert state_gib(8) == pytest.approx(weights * (16 + 2 + 2), rel=0.01)
    lora = ["model.lora.r=8"]
    adapters = 18 * 20.2e6 / 2**30  # peft counts 20,185,088 weights in them
    assert state_gib(8, *lora) == pytest.approx(weights * 2 + adapters, rel=0.002)
    four_bits = (6.525e9 * 4.5 / 8 + 1.09e9 * 2) / 2**30
    assert state_gib(8, *lora, "model.quantization=nf4") == pytest.approx(four_bits + adapters, rel=0.002)
    # Each of two models keeps 1.09e9 embedding weights gathered, and two blocks of 0.233e9 are too.
    gathered = 2 * (2 * 1.09e9 + 2 * 0.233e9) / 2**30
    assert state_gib(8, "train.sharding=fsdp") == pytest.approx(weights * (16 + 2) / 8 + gathered, rel=0.01)


def test_check_names_the_changes_that_fit(large):
    flags = [f"--set={each}" for each in LARGE]
    said = rlk_here("check", "rloo.yaml", "--gpus=8", *flags).stdout
    assert "more than a GPU's 80 GiB; each of these would fit" in said
    remedies = [line.split()[1] for line in said.splitlines() if line.startswith("  --set")]
    assert remedies == ["train.sharding=fsdp", "model.lora.r=8"]
    small = json.loads(rlk_here("check", "rloo.yaml", "--gpu-memory=8", "--json", *flags).stdout)["memory"]
    assert (small["fits"], small["remedies"]) == (False, [])


def test_a_micro_batch_that_is_too_large_is_named(large):
    job = load("rloo.yaml", *LARGE, "model.lora.r=8", "train.micro_batch_size=24")
    first = memory.estimate(job, 8, 80, None).remedies()[0].split()[1]
    assert first.startswith("train.micro_batch_size=")
    assert memory.estimate(load("rloo.yaml", *LARGE, "model.lora.r=8", first), 8, 80, None).fits


def test_preflight_takes_a_gpus_memory_from_its_nodes_label(large):
    plan = api.plan(load("rloo.yaml", *LARGE, "model.lora.r=8"), 8, None, "large", "large")
    for labels, warns in (({}, False), ({"nvidia.com/gpu.memory": "40960"}, True)):
        said = []
        nodes._check_gpu_memory(plan, [{"metadata": {"labels": labels}}], said.append)
        assert said[0].startswith("memory: about")
        assert any("more than a GPU's 40 GiB" in line for line in said) == warns


def test_preflight_still_estimates_where_the_rows_cannot_be_read(large):
    plan, said = api.plan(load("rloo.yaml", *LARGE), 8, None, "large", "large"), []
    Path("prompts.txt").unlink()
    nodes._check_gpu_memory(plan, [], said.append)
    assert said[0].startswith("memory: about")


@pytest.mark.parametrize("config", ["", "[]", '{"hidden_size": "wide"}', '{"text_config": 3}'])
def test_a_configuration_that_says_too_little_gives_no_estimate(large, config):
    Path("7b/config.json").write_text(config)
    assert memory.estimate(load("rloo.yaml", *LARGE), 1, 80, None) is None


def test_a_small_gpu_is_offered_four_bits_but_never_with_sharding(large):
    remedies = memory.estimate(load("rloo.yaml", *LARGE), 2, 16, None).remedies()
    assert remedies and all("nf4" in each and "lora" in each and "fsdp" not in each for each in remedies)


def test_a_pods_host_memory_worked_by_hand(large):
    def host_gib(gpus, ranks_per_node, *settings):
        job = load("rloo.yaml", *LARGE, *settings)
        return memory.estimate(job, gpus, 80, None, ranks_per_node=ranks_per_node).host_gib

    weights = 7.615e9 / 2**30
    # Each rank holds its part of the weights and both moments. Rank 0 then holds the export in its place.
    assert host_gib(8, 8) == pytest.approx(8 * 4 + 1.1 * weights * (12 * 7 / 8 + 4), rel=0.001)
    assert host_gib(32, 8) == pytest.approx(8 * 4 + 1.1 * weights * (12 * 7 / 32 + 4), rel=0.001)
    assert host_gib(1, 1) == pytest.approx(4 + 1.1 * weights * 12, rel=0.001)
    assert host_gib(1, 1, "model.lora.r=8") == pytest.approx(4 + 1.1 * weights * 4, rel=0.001)
    assert host_gib(8, 8, "model.weights=random") == pytest.approx(8 * (4 + 1.1 * weights * 4), rel=0.001)
    assert host_gib(
        1, 1, "model.lora.r=8", "first={extends: sft.yaml, model: {name: ./7b, lora: null}}"
    ) == host_gib(1, 1)
    on_cpus = memory.estimate(load("rloo.yaml", *LARGE), 0, 80, None, ranks_per_node=2)
    assert on_cpus.host_gib == pytest.approx(2 * on_cpus.need.peak / 2**30)


def five_arguments(job, config, gpus, gpu_gib, rows):
    return SimpleNamespace(lines=lambda: [f"{config['hidden_size']} on {gpus}"], record=lambda: {"own": 1})


def test_a_plug_ins_estimator_need_not_know_of_nodes(large, monkeypatch):
    job = load("rloo.yaml", *LARGE)
    monkeypatch.setattr(type(job), "memory_estimator", f"{__name__}:five_arguments")
    report = memory.estimate(job, 16, 80, None, ranks_per_node=4)
    assert (report.lines(), report.record(), report.host_gib) == (["3584 on 16"], {"own": 1}, 16)


@pytest.mark.parametrize(
    ("asked", "world_size", "gib", "expected"),
    [
        ("auto", 48, 80, 4),
        ("auto", 48, 47, 8),
        ("auto", 20, 47, 20),  # neither 8 nor 12 divides it
        ("auto", 48, 1, 48),
        ("auto", 4, 80, 4),
        ("all", 48, 80, 48),
        (2, 48, 1, 2),
    ],
)
def test_the_shard_size_is_the_fewest_nodes_that_fit(large, asked, world_size, gib, expected):
    unhurried = ["sampling.cuda_graphs=false", "sampling.batch_size=4"]
    job = load("rloo.yaml", *LARGE, *unhurried, "train.sharding=fsdp", f"train.shard_size={asked}")
    model = Architecture.of(QWEN_7B.to_dict())
    assert choose_shard_size(job, model, 600, world_size, 4, "cuda", 2, gib * 2**30) == expected
    if asked == "auto":
        assert choose_shard_size(job, None, 600, world_size, 4, "cuda", 2, gib * 2**30) == world_size


def test_a_shard_size_must_divide_the_ranks_where_they_are_known(large, capsys):
    settings = [*LARGE, "train.sharding=fsdp", "train.shard_size=4"]
    with pytest.raises(InputError, match=r"4 does not divide the number of ranks, 6; .* all, 1, 2, 3, 6"):
        check("rloo.yaml", settings, gpus=6)
    check("rloo.yaml", settings)
    assert "on each of 4 GPUs" in capsys.readouterr().out


def test_reward_models_take_room_from_the_micro_batch(large):
    def estimate(*more):
        return memory.estimate(load("rloo.yaml", *LARGE, "model.lora.r=8", *more), 1, 80, None)

    alone, judged = estimate(), estimate("rewards=[{type: classifier, model: ./7b}]")
    assert judged.need.reward_models == pytest.approx(2 * (7.615e9 - 0.545e9), rel=0.001)  # it has no head
    assert judged.micro_batch < alone.micro_batch and "13.2 of reward models" in judged.lines()[0]
    # Training reads the same files by itself.
    assert replace(judged.sizing, files=None).fitting(80 * 2**30) == judged.micro_batch
    measured = estimate("metrics=[{type: bertscore, model: ./7b}]")
    assert measured.need.reward_models == 2 * judged.need.reward_models  # in fp32
    Path("odd").mkdir()
    assert "leaves out" in estimate("rewards=[{type: classifier, model: ./odd}]").lines()[2]


@pytest.mark.parametrize(
    ("added", "resizes", "expected"),
    [
        ({"additional_special_tokens": ["<x>", "<y>"]}, "auto", 18),
        ({"additional_special_tokens": ["<x>", "<y>"]}, "false", 0),
        ({"pad_token": "<pad>"}, "auto", 0),
        ({"pad_token": "<pad>"}, "true", 17),
    ],
)
def test_grown_embeddings_are_counted_as_training_grows_them(project, added, resizes, expected):
    tiny.tokenizer(**added).save_pretrained("models/llama")
    method = build(
        "rloo.yaml", "model.name=models/llama", "model.lora.r=2", f"model.resize_embeddings={resizes}"
    )
    assert ModelFiles.of(method.job).grown_vocabulary == expected
    model = Architecture.of(json.loads(Path("models/llama/config.json").read_text()))
    assert Sizing(method.job, model, 10, 1, "cpu", 4)._trained == method.optimizer.gradient.numel()


@pytest.mark.parametrize("setting", ["seed=0", "model.lora_experts=false"])
def test_adapted_experts_are_counted_with_the_copies_that_a_pass_keeps(project, setting):
    sizes = {"num_local_experts": 32, "num_experts_per_tok": 1, "intermediate_size": 256}
    tiny.save(tiny.model("mixtral", **sizes), project / "models/mixture")
    method, kept = build("rloo.yaml", "model.name=models/mixture", "model.lora.r=2", setting), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = method.policy.predict([Group([1] * 8, [[7]])])
    for weight in method.policy.module.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    sizing = Sizing(method.job, Architecture.of(method.policy.master.config.to_dict()), 9, 1, "cpu", 4)
    assert output.hidden.requires_grad and sizing._trained == method.optimizer.gradient.numel()
    # The estimate has both blocks, and one more for the backward pass to work in.
    assert 1 < sizing.need(1).training / sum(kept.values()) < 2.5


@pytest.mark.parametrize(
    ("job", "rows", "gpus", "expected"),
    [
        ("rloo.yaml", 6, 8, "6 rows for 8 GPUs, so 2 will be idle"),
        ("rloo.yaml", 16, 8, "each GPU decodes at most 6 of a step's completions"),
        ("rloo.yaml", 48, 8, None),
        ("rloo.yaml", 1, 1, None),
        ("sft.yaml", 16, 8, "each GPU trains on at most 200 tokens"),
        ("sft.yaml", 48, 8, None),
    ],
)
def test_a_job_too_small_for_its_gpus(project, job, rows, gpus, expected):
    warning = too_small(load(job, f"train.batch_size={rows}"), gpus, 100)
    assert expected in warning if expected else warning is None


@pytest.mark.parametrize("job", ["rloo.yaml", "trajectory.yaml"])
def test_check_warns_of_idle_gpus_once_with_or_without_an_estimate(project, capsys, job):
    check(job, ["train.batch_size=2"], gpus=8)
    assert capsys.readouterr().out.count("6 will be idle") == 1


@pytest.mark.parametrize(
    "settings",
    [[], ["model.lora.r=8"], ["model.trainable_layers=1"], ["model.lora.r=8", "model.quantization=nf4"]],
    ids=["full", "lora", "top", "nf4"],
)
def test_the_state_in_bf16_is_what_a_method_holds(project, monkeypatch, settings):
    monkeypatch.setattr(prepacked, "choose_precision", lambda device: "fp32")  # a GPU prepacks nothing
    sizes = {"num_hidden_layers": 3, "intermediate_size": 384, "head_dim": 32}
    tiny.save(tiny.model("llama", **WIDER | sizes), project / "models/wider")
    method = build("rloo.yaml", "model.name=models/wider", "sampling.engine=simple", *settings, dtype="bf16")
    method.optimizer.step(1)  # which makes the moments
    held, waiting, seen = {}, [method], set()
    while waiting:
        for each in gc.get_referents(waiting.pop()):
            if id(each) not in seen and not isinstance(each, type | ModuleType | FunctionType | Logger):
                seen.add(id(each))
                waiting.append(each)
                if torch.is_tensor(each) and not each.is_meta:
                    held[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
    model = Architecture.of(method.policy.master.config.to_dict())
    state = Sizing(method.job, model, 10, 1, "cuda", 2).need(1).state
    assert state == pytest.approx(sum(held.values()), rel=0.03)
