"""The memory estimate against real models, and against numbers worked by hand."""

import gc
import json
from itertools import accumulate
from logging import Logger
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

from tests.support import tiny
from tests.support.running import build
from tests.text.memory.large import sizes, write_models
from tests.text.models.test_paths import FAMILIES
from trainer.text.memory.architecture import OWN_ATTENTION, Architecture, ModelFiles
from trainer.text.memory.sizing import Sizing
from trainer.text.models import cpu
from trainer.text.models.language_model import Execution, LanguageModel
from trainer.text.types import Group, Prompt

WIDER = {"hidden_size": 128, "vocab_size": 500}


@pytest.fixture
def large(project):
    write_models()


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
    shape = {"n_inner": 512} if kind == "gpt2" else {"intermediate_size": 384, "head_dim": 32}
    master, kept = tiny.model(kind, **WIDER | shape), {}
    model = LanguageModel(master, Execution(torch.bfloat16, shares_prefix=True))

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = model.predict([Group(Prompt([1] * 32), [[7]])] * 8)
    for weight in model.module.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    estimated = 256 * 2 * Architecture.of(master.config.to_dict()).kept_per_token(2)
    assert output.hidden.requires_grad
    assert 0.75 < estimated / sum(kept.values()) < 1.34


@pytest.mark.parametrize("remedy", ["seed=0", "model.lora.r=8", "model.gradient_checkpointing=true"])
def test_the_estimate_is_within_a_quarter_of_a_steps_measured_peak(project, remedy):
    shape = {"num_hidden_layers": 6, "intermediate_size": 384, "head_dim": 32}
    tiny.save(tiny.model("llama", **WIDER | shape), project / "models/wider")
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


def test_the_state_of_a_7b_model_worked_by_hand(large):
    def state_gib(*settings):
        return sizes("train.sharding=none", *settings).stages[0].plan.need.state / 2**30

    weights = 7.615e9 / 2**30
    assert state_gib() == pytest.approx(weights * (16 + 2 + 2), rel=0.01)
    lora = ["model.lora.r=8"]
    adapters = 18 * 20.2e6 / 2**30  # peft counts 20,185,088 weights in them
    assert state_gib(*lora) == pytest.approx(weights * 2 + adapters, rel=0.002)
    four_bits = (6.525e9 * 4.5 / 8 + 1.09e9 * 2) / 2**30
    assert state_gib(*lora, "model.quantization=nf4") == pytest.approx(four_bits + adapters, rel=0.002)
    assert state_gib("train.sharding=fsdp") == pytest.approx(weights * (16 + 2) / 8, rel=0.01)


@pytest.mark.parametrize("config", ["", "[]", '{"hidden_size": "wide"}', '{"text_config": 3}'])
def test_a_configuration_that_says_too_little_gives_no_estimate_and_says_so(large, config):
    Path("7b/config.json").write_text(config)
    assert not sizes().stages and "its memory and disk are not estimated" in sizes().warnings()[0]


def test_a_pods_host_memory_worked_by_hand(large):
    weights = 7.615e9 / 2**30
    export = 3 * 4 * 152064 * 3584 / 2**30  # the embeddings in fp32, three times
    # Each rank holds its part of the weights and both moments. Rank 0 then exports in its place.
    assert sizes().host_gib == pytest.approx(8 * 4 + 1.1 * weights * 12, rel=0.001)
    assert sizes(gpus=32).host_gib == pytest.approx(8 * 4 + 1.1 * (weights * 12 * 7 / 32 + export), rel=0.001)
    assert sizes(gpus=1).host_gib == pytest.approx(
        4 + 1.1 * export, rel=0.001
    )  # its part is too large to copy
    assert sizes("model.lora.r=8", gpus=1).host_gib == pytest.approx(4 + 1.1 * export, rel=0.001)
    assert sizes("model.weights=random").host_gib == pytest.approx(8 * (4 + 1.1 * weights * 4), rel=0.001)
    two_stages = sizes("model.lora.r=8", "first={extends: sft.yaml, model: {name: ./7b, lora: null}}", gpus=1)
    assert two_stages.host_gib == sizes(gpus=1).host_gib
    on_cpus = sizes("train.sharding=none", gpus=2, gib=None)
    assert on_cpus.host_gib == pytest.approx(2 * on_cpus.stages[0].plan.need.peak / 2**30)


def test_a_hybrid_keeps_keys_for_its_attention_alone_and_a_state_for_the_rest():
    master = tiny.model("qwen3_5_text", **FAMILIES["qwen3_5_text"])
    model, cache = (
        Architecture.of(master.config.to_dict()),
        master(torch.ones(1, 9, dtype=torch.long)).past_key_values,
    )
    held = [each for layer in cache.layers for value in vars(layer).values() for each in tree_leaves(value)]
    size = sum(each.nbytes for each in held if torch.is_tensor(each) and each.is_floating_point())
    assert size == 9 * model.cache_per_token(4) + model.recurrent_state(4)


def test_reward_models_take_room_from_the_micro_batch(large):
    def on_one_gpu(*more):
        return sizes("model.lora.r=8", "model.gradient_checkpointing=false", *more, gpus=1, gib=64)

    judged = on_one_gpu("rewards=[{type: classifier, model: ./7b}]")
    plan = judged.stages[0].plan
    assert plan.need.reward_models == pytest.approx(2 * (7.615e9 - 0.545e9), rel=0.001)  # it has no head
    assert plan.micro_batch < on_one_gpu().stages[0].plan.micro_batch
    assert "13.2 of reward models" in judged.memory_lines()[0]
    assert ModelFiles.of(judged.job) == plan.sizing.files  # as training reads them
    measured = on_one_gpu("metrics=[{type: bertscore, model: ./7b}]").stages[0].plan
    assert measured.need.reward_models == 2 * plan.need.reward_models  # in fp32
    Path("odd").mkdir()
    assert "leaves out" in on_one_gpu("rewards=[{type: classifier, model: ./odd}]").warnings()[0]


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_the_fused_blocks_keep_what_is_counted(kind, interpreter, monkeypatch):
    # A GPU has one kernel for a norm, which keeps only its input. A CPU composes it of several.
    monkeypatch.setattr(torch.nn.functional, "rms_norm", lambda x, shape, weight, epsilon: x * weight)
    shape = {"intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 4, "attention_dropout": 0.0}
    master, kept = tiny.model(kind, **WIDER | shape, num_key_value_heads=4), {}
    model = LanguageModel(master, Execution(shares_prefix=True, kernels="triton"))

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = model.predict(
            [Group(Prompt([1] * 32), [[7]])]
        )  # a length that a CPU's attention does not pad
    for weight in model.module.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    estimated = 32 * 4 * Architecture.of(master.config.to_dict()).kept_per_token(4, fused=True)
    copied = 32 * 4 * 128 * 4  # a CPU's attention keeps its output twice
    assert output.hidden.requires_grad and estimated + copied == pytest.approx(sum(kept.values()), rel=0.03)


def test_the_cache_is_the_one_that_the_engine_allocates(project):
    method = build("rloo.yaml", "model.name=models/llama", "data.val=null", "sampling.max_new_tokens=50")
    engine, model = method.loader.engine, Architecture.of(method.policy.master.config.to_dict())
    engine.sync_weights()
    engine.recorder = SimpleNamespace(release=lambda: None)  # which asks for the full sizes, as on a GPU
    sizing = Sizing(method.job, model, method.longest, 1, "cpu", 4)
    assert sizing.need(1).kv_cache == pytest.approx(engine.prepare().cache.nbytes, rel=0.1)


@pytest.mark.parametrize("kind", OWN_ATTENTION)
def test_the_models_said_to_keep_their_attention_do(kind):
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.for_model(kind))]
    assert not model_class.is_backend_compatible()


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
    assert (
        Sizing(method.job, model, 10, 1, "cpu", 4, files=ModelFiles.of(method.job)).trained
        == method.optimizer.gradient.numel()
    )


@pytest.mark.parametrize("setting", ["seed=0", "model.lora_experts=false"])
def test_adapted_experts_are_counted_with_the_copies_that_a_pass_keeps(project, setting):
    shape = {"num_local_experts": 32, "num_experts_per_tok": 1, "intermediate_size": 256}
    tiny.save(tiny.model("mixtral", **shape), project / "models/mixture")
    method, kept = build("rloo.yaml", "model.name=models/mixture", "model.lora.r=2", setting), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = method.policy.predict([Group(Prompt([1] * 8), [[7]])])
    for weight in method.policy.module.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    sizing = Sizing(method.job, Architecture.of(method.policy.master.config.to_dict()), 9, 1, "cpu", 4)
    assert output.hidden.requires_grad and sizing.trained == method.optimizer.gradient.numel()
    # The estimate has both blocks, and one more for the backward pass to work in.
    assert 1 < sizing.need(1).training / sum(kept.values()) < 2.5


@pytest.mark.parametrize(
    "settings",
    [[], ["model.lora.r=8"], ["model.trainable_layers=1"], ["model.lora.r=8", "model.quantization=nf4"]],
    ids=["full", "lora", "top", "nf4"],
)
def test_the_state_in_bf16_is_what_a_method_holds(project, monkeypatch, settings):
    monkeypatch.setattr(cpu, "choose_precision", lambda device: "fp32")  # a GPU prepacks nothing
    shape = {"num_hidden_layers": 3, "intermediate_size": 384, "head_dim": 32}
    tiny.save(tiny.model("llama", **WIDER | shape), project / "models/wider")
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
