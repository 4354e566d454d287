"""Models as people have them: mixtures of experts, multimodal ones, adapters, and added tokens."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from tests.support import tiny
from tests.support.running import build, curve, load, rlk, said, train
from trainer.engine.checkpoint.state import read_part
from trainer.errors import InputError
from trainer.launch import hub
from trainer.methods import SCHEMAS
from trainer.pretrained import PretrainedSource
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.text.types import Prompt, Trajectory

CPU = torch.device("cpu")
IDS = torch.tensor([[1, 6, 7, 8, 9]])
ONE_STEP = ("model.name=models/start", "train={steps: 1, eval_every: null}", "optimizer.lr=0.02")
MIXTURES = {
    "qwen3_moe": {"moe_intermediate_size": 12, "num_experts": 3},
    "qwen2_moe": {"moe_intermediate_size": 12, "num_experts": 3, "shared_expert_intermediate_size": 8},
    "mixtral": {"num_local_experts": 3},
    "gpt_oss": {"num_local_experts": 3},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def start_from(model):
    return tiny.save(model, Path("models/start"))


def mixture(kind="qwen3_moe", **changes):
    return tiny.model(kind, num_experts_per_tok=2, **MIXTURES[kind] | changes)


def multimodal(kind):
    text = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.15}
    text |= {"eos_token_id": 0, "bos_token_id": 1, "pad_token_id": None}
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    if kind == "qwen3_5":
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
        text |= {"layer_types": ["full_attention"], "rope_parameters": rope | {"mrope_section": [2, 1, 1]}}
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
        vision |= {"out_hidden_size": 32, "num_position_embeddings": 4}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config).eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS, use_cache=False).logits


def moved(before, after):
    weights = after.state_dict()
    assert weights.keys() == before.state_dict().keys()
    return {name for name, weight in before.state_dict().items() if not torch.equal(weight, weights[name])}


def assert_the_adapter_gives_the_export(run, auto_class):
    expected = logits(auto_class.from_pretrained(run.export))
    adapted = peft.PeftModel.from_pretrained(
        auto_class.from_pretrained("models/start"), run.export / "adapter"
    )
    merged = PretrainedSource(str(run.export / "adapter")).language_model(CPU)
    for model in (adapted, merged):
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["qwen3_moe", *map(slow, ["qwen2_moe", "mixtral", "gpt_oss"])])
def test_lora_reaches_the_experts_in_training_in_the_engine_and_in_the_export(project, kind):
    start_from(before := mixture(kind))
    run = train("rloo.yaml", "run", *ONE_STEP, "model.lora={r: 2}", "train.steps=2")
    changed = moved(before, AutoModelForCausalLM.from_pretrained(run.export))
    assert {f"model.layers.1.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")} <= changed
    assert Lock.read(run.lock).job["sampling"]["engine"] == ("simple" if kind == "gpt_oss" else "paged")
    assert curve(run, "train")[1]["sampler_gap"] < 1e-4
    assert_the_adapter_gives_the_export(run, AutoModelForCausalLM)


@pytest.mark.parametrize(
    ("setting", "adapted"),
    [
        ("model.lora={target_modules: [gate_proj, up_proj]}", {"gate_up_proj"}),
        ("model.lora={target_modules: [experts]}", {"gate_up_proj", "down_proj"}),
        ("model={lora: {target_modules: all-linear}, lora_experts: false}", set()),
    ],
)
def test_experts_are_targeted_by_the_names_that_recipes_use(project, setting, adapted):
    start_from(mixture())
    modules = build("sft.yaml", *ONE_STEP, setting).policy.master.modules()
    assert {each.parameter_name for each in modules if hasattr(each, "parameter_name")} == adapted


@pytest.mark.parametrize(("shares", "size"), [(True, 100), (True, 1), (False, 2)])
def test_the_balancing_loss_is_that_of_transformers_however_the_update_is_split(project, shares, size):
    start_from(model := mixture(output_router_logits=True, router_aux_loss_coef=3.0))
    method = build("sft.yaml", *ONE_STEP, f"sampling.share_prefix={shares}", micro_batch_size=size)
    rows = [([1, 6, 7], [8, 9, 0], 0), ([1, 6, 7], [10], 0), ([1, 11], [12, 13], 1)]
    trajectories = [Trajectory(prompt=Prompt(p), completion_ids=c, group=group) for p, c, group in rows]
    for part in (trajectories[:2], trajectories[2:]):
        method.learner.forward_backward(
            part, lambda batch: (0 * batch.logprobs(method.policy).full.sum(), {})
        )
    found = method.learner.optimizer_step(1)
    ids = torch.tensor([[*p, *c, *[-1] * (6 - len(p + c))] for p, c, _ in rows])
    loss = 3 * model(input_ids=ids.clamp(min=0), attention_mask=ids >= 0).aux_loss
    loss.backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None]).norm()
    assert (found["loss"], found["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def test_router_settings_that_are_not_followed_are_named(project, capsys):
    start_from(mixture("mixtral", output_router_logits=True, router_jitter_noise=0.1))
    build("trpo.yaml", *ONE_STEP)
    printed = capsys.readouterr().out
    assert "jitter noise is off" in printed and "leaving out the router's load-balancing loss" in printed
    with pytest.raises(InputError, match="a llama model has no router logits"):
        build("sft.yaml", "model={name: models/llama, router_aux_loss_coef: 0.1}")


@pytest.mark.parametrize(
    ("kind", "tuning"),
    [
        ("qwen3_5", "lora={r: 2}"),
        slow("qwen3_5", "lora=null"),
        slow("gemma3", "lora={r: 2}"),
        ("gemma3", "lora=null"),
        slow("llava", "trainable_layers=1"),
    ],
)
def test_a_multimodal_export_is_the_checkpoint_with_only_its_text_side_changed(project, kind, tuning):
    folder = start_from(before := multimodal(kind))
    (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    run = train("rloo.yaml", "run", *ONE_STEP, f"model.{tuning}", "optimizer.weight_decay=0.1")
    changed = moved(before, AutoModelForImageTextToText.from_pretrained(run.export))
    assert changed and all(name.startswith(("model.language_model.", "lm_head.")) for name in changed)
    assert json.loads((run.export / "config.json").read_text())["architectures"] == [type(before).__name__]
    assert (run.export / "preprocessor_config.json").read_text() == '{"do_resize": false}'
    if "r:" in tuning:
        assert_the_adapter_gives_the_export(run, AutoModelForImageTextToText)


def test_a_multimodal_run_whose_layers_were_its_trunk_and_head_resumes_so_and_a_new_one_takes_blocks(project):
    start_from(multimodal("llava"))
    settings = [*ONE_STEP, "model.trainable_layers=1", "train.steps=2"]
    assert all(".language_model.layers." in name for name in build("sft.yaml", *settings).policy.state_dict())
    run = train("sft.yaml", "run", *settings, "model.counts_blocks=false", stop_after=1)
    stored = json.loads(run.lock.read_text())
    del stored["job"]["model"]["counts_blocks"]
    stored["origin"]["typed"] = None
    run.lock.write_text(json.dumps(stored))
    run = train("sft.yaml", "run", *settings)
    assert list(read_part(run.checkpoints / "step-000002", "policy")) == ["lm_head.weight"]


def write_adapter(base="models/llama", **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    adapted.save_pretrained("models/start")
    return adapted


def test_an_adapter_is_merged_into_its_base_which_the_lock_holds_too(project):
    adapted = write_adapter(use_dora=True)
    policy = build("sft.yaml", *ONE_STEP).policy.master
    torch.testing.assert_close(logits(policy), logits(adapted), atol=1e-4, rtol=0)
    assert all(weight.requires_grad for weight in policy.parameters())
    assert hub.read_config(load("sft.yaml", *ONE_STEP).model)["model_type"] == "llama"
    run = train("sft.yaml", "run", *ONE_STEP, "model.lora={r: 2}")
    assert "model.base" in Lock.read(run.lock).inputs and "merged into it" in said(run)
    torch.testing.assert_close(
        logits(PretrainedSource(str(run.export / "adapter")).language_model(CPU)),
        logits(AutoModelForCausalLM.from_pretrained(run.export)),
        atol=1e-4,
        rtol=0,
    )


def test_an_adapters_base_on_the_hub_is_downloaded_and_pinned(project, monkeypatch):
    Path("models/start").mkdir()
    Path("models/start/adapter_config.json").write_text(
        '{"base_model_name_or_path": "a/b", "revision": "v2"}'
    )
    monkeypatch.setattr(hub, "snapshot_download", lambda name, revision, **_: f"{name}/commit-of-{revision}")
    assert hub.fetch(load("sft.yaml", *ONE_STEP), quiet=True) == {"model.base_revision": "commit-of-v2"}


@pytest.mark.filterwarnings("ignore:.*unexpected adapter keys")
def test_an_adapter_without_its_base_is_refused(project):
    write_adapter()
    tiny.save(tiny.model("llama", num_hidden_layers=1), Path("models/shallow"))
    with pytest.raises(InputError, match=r"does not fit .*shallow: only one of them has .*layers\.1"):
        build("sft.yaml", *ONE_STEP, "model.base=models/shallow")
    with pytest.raises(InputError, match=r"model\.base has no effect"):
        load("sft.yaml", "model.base=models/shallow")
    Path("models/start/adapter_config.json").write_text('{"base_model_name_or_path": "/gone/model"}')
    with pytest.raises(InputError, match=r"adapter_config\.json: .*/gone/model.*give it as model\.base"):
        load("sft.yaml", *ONE_STEP)


@pytest.mark.parametrize(
    ("kind", "lora"), [slow("llama", "null"), ("llama", "{r: 2}"), slow("gpt2", "{r: 2}")]
)
def test_added_tokens_get_embeddings_that_are_trained_and_exported(project, kind, lora):
    start_from(before := tiny.model(kind, vocab_size=14))
    settings = (*ONE_STEP, f"model.lora={lora}")
    grown = build("rloo.yaml", *settings).policy.master
    torch.testing.assert_close(logits(grown)[..., :14], logits(before))
    head = grown.get_output_embeddings().weight
    torch.testing.assert_close(head[15], head[:14].mean(0))
    run = train("rloo.yaml", "run", *settings)
    assert "no embeddings for 2 of the tokenizer's tokens" in said(run) and not curve(run, "train")[0]["kl"]
    exported = AutoModelForCausalLM.from_pretrained(run.export)
    assert not torch.equal(exported.get_output_embeddings().weight[15], head[15])
    if lora != "null":
        merged = PretrainedSource(str(run.export / "adapter")).language_model(CPU)
        torch.testing.assert_close(logits(merged), logits(exported), atol=1e-4, rtol=0)


def test_a_padding_token_alone_does_not_grow_the_embeddings(project):
    tiny.tokenizer(pad_token="[PAD]").save_pretrained(start_from(tiny.model("llama")))
    assert build("sft.yaml", *ONE_STEP).policy.vocabulary == len(tiny.WORDS)


def test_the_export_has_the_asked_type_and_the_checkpoints_generation_settings(project):
    folder = start_from(tiny.model("llama", tie_word_embeddings=True).bfloat16())
    own = {"temperature": 0.6, "repetition_penalty": 1.1, "eos_token_id": 0}
    (folder / "generation_config.json").write_text(json.dumps(own))
    run = train("sft.yaml", "run", *ONE_STEP, "model.lora={r: 2}", "export.dtype=bf16")
    weights = load_file(run.export / "model.safetensors")
    assert weights.keys() == load_file(folder / "model.safetensors").keys()
    assert {each.dtype for each in weights.values()} == {torch.bfloat16}
    found = GenerationConfig.from_pretrained(run.export)
    assert (found.temperature, found.repetition_penalty, found.max_new_tokens) == (0.6, 1.1, None)
    assert found.eos_token_id == [tiny.EOS, tiny.END_OF_TURN]


def test_one_runs_sampling_is_not_taken_for_the_next_runs(project):
    train("sft.yaml", "one", *ONE_STEP[1:], "sampling.temperature=0.5")
    run = train("sft.yaml", "two", *ONE_STEP[1:], "sampling.temperature=0.7", "model.name=run:one")
    assert GenerationConfig.from_pretrained(run.export).temperature == 0.7


def test_a_lock_from_before_these_keys_pins_what_its_run_did(project):
    lock = Lock.read(train("sft.yaml", "run", *ONE_STEP[1:]).lock)
    earlier = dict.fromkeys(("lora_experts", "router_aux_loss_coef", "freeze_towers", "resize_embeddings"), 0)
    lock.job["model"] = {name: value for name, value in lock.job["model"].items() if name not in earlier}
    del lock.job["export"]
    model = lock.with_defaults(SCHEMAS, "lock").pins().lasting().apply(load("sft.yaml")).model
    assert {name: getattr(model, name) for name in earlier} == earlier


@pytest.mark.long
def test_a_sharded_mixture_with_adapters_and_balancing_has_the_gradient_of_a_whole_one(project):
    start_from(mixture(output_router_logits=True, router_aux_loss_coef=3.0))
    settings = (*ONE_STEP, "model={lora: {r: 2}, gradient_checkpointing: true}", "train.precision=fp32")
    flags = (f"--set={each}" for each in (*settings, "train.sharding=fsdp", "train.max_restarts=0"))
    rlk("run", "rloo.yaml", "--out", "sharded", "--procs", 2, *flags)
    sharded, whole = RunDirectory(project / "sharded"), train("rloo.yaml", "whole", *settings)
    for name in ("loss", "grad_norm"):
        assert curve(sharded, "train")[0][name] == pytest.approx(curve(whole, "train")[0][name], rel=1e-4)
