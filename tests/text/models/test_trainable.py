from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.support import tiny
from tests.support.running import build, curve, load, train
from trainer import inference
from trainer.errors import InputError
from trainer.pretrained import PretrainedSource
from trainer.text.types import Group, Prompt

pytestmark = pytest.mark.whole_runs

CPU = torch.device("cpu")


def changed_by(run, model):
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (f"models/{model}", run.export))
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize(
    ("model", "top"),
    [("gpt2", "transformer.h.1."), ("llama", "model.layers.1."), ("t5", "decoder.block.1.")],
)
def test_only_the_top_blocks_are_trained_and_saved(project, model, top):
    tuning = (f"model.name=models/{model}", "model.lora=null", "model.trainable_layers=1")
    run = train("ilql-t5.yaml", "run", *tuning, "train.until=2")
    saved = load_file(run.checkpoints / "step-000002" / "policy.safetensors")
    assert changed_by(run, model) == set(saved)
    assert saved and all(name.startswith(top) for name in saved)


@pytest.mark.parametrize(("model", "precision"), [("gpt2", "bf16"), ("t5", "fp32")])
def test_the_export_has_the_adapters_merged_and_apart(project, model, precision):
    run = train("ilql-t5.yaml", "run", f"model.name=models/{model}", f"train.precision={precision}")
    base, merged = (
        PretrainedSource(str(folder)).language_model(CPU) for folder in (f"models/{model}", run.export)
    )
    inputs = {"input_ids": torch.tensor([[6, 7, 8]]), "labels": torch.tensor([[9, 10, 11]])}
    untrained = base(**inputs).logits
    adapted = peft.PeftModel.from_pretrained(base, run.export / "adapter")
    torch.testing.assert_close(adapted(**inputs).logits, merged(**inputs).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(untrained, merged(**inputs).logits, atol=1e-2)


@pytest.mark.parametrize(
    ("variant", "model", "dtype"),
    [
        ("rslora", "llama", "fp32"),
        ("dora", "llama", "bf16"),
        ("loha", "llama", "fp32"),
        ("lokr", "llama", "bf16"),
        ("ia3", "llama", "fp32"),
        ("ia3", "gpt2", "bf16"),
    ],
)
def test_each_kind_of_adapter_starts_as_its_base_and_exports_what_it_learned(project, variant, model, dtype):
    settings = (f"model={{name: models/{model}, lora: {{variant: {variant}}}}}", "optimizer.lr=0.02")
    run = train("rloo.yaml", "run", *settings, f"train={{steps: 3, eval_every: null, precision: {dtype}}}")
    kl = [record["kl"] for record in run.metrics if record["split"] == "train"]
    assert abs(kl[0]) < (1e-5 if dtype == "fp32" else 0.1) < abs(kl[-1])
    base, merged = (
        PretrainedSource(str(folder)).language_model(CPU) for folder in (f"models/{model}", run.export)
    )
    ids = torch.tensor([[6, 7, 8]])
    untrained, adapted = base(ids).logits, peft.PeftModel.from_pretrained(base, run.export / "adapter")
    config = adapted.active_peft_config
    assert getattr(config, f"use_{variant}", False) or config.peft_type == variant.upper()
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(untrained, merged(ids).logits, atol=1e-2)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_frozen_weights_are_kept_once_and_exported_unchanged(project, stored):
    tiny.save(tiny.model("llama").to(stored), project / "models/base")
    settings = ("model={name: models/base, lora: {r: 2, target_modules: [q_proj]}}", "train.steps=1")
    policy, name = build("rloo.yaml", *settings, dtype="bf16").policy, "model.layers.0.mlp.up_proj.weight"
    master, computing = (each.get_parameter(name) for each in (policy.master, policy.module))
    assert master.data_ptr() == computing.data_ptr()
    exported = load_file(
        train("rloo.yaml", "run", *settings, "train.precision=bf16").export / "model.safetensors"
    )
    assert {each.dtype for each in exported.values()} == {torch.float32}
    assert torch.equal(exported[name], load_file("models/base/model.safetensors")[name].float())


def test_adapters_go_to_the_named_layers_of_the_top_blocks(project):
    tuning = ("model.lora={target_modules: [c_attn, mlp.c_proj]}", "model.trainable_layers=1")
    run = train("ilql.yaml", "run", *tuning, "train.until=2")
    assert changed_by(run, "gpt2") == {
        f"transformer.h.1.{name}.weight" for name in ("attn.c_attn", "mlp.c_proj")
    }


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.lora={target_modules: [c_attn, c_prj]}"], "no linear layer is called 'c_prj'; did you mean"),
        (["model.lora={variant: loha}"], "peft has no loha for GPT-2"),
        (["model.lora={variant: ia3, r: 4}"], "r has no effect on ia3"),
        (["model.lora={variant: dora}", "model.quantization=nf4"], "to be lora or rslora, not dora"),
        (["model.trainable_layers=3"], "the model has 2 blocks"),
        (["model.trainable_layers=0", "model.lora={r: 2}"], "leaves no layer"),
    ],
)
def test_settings_that_do_not_fit_are_refused(project, overrides, cause):
    with pytest.raises(InputError, match=cause):
        build("ilql.yaml", *overrides)


def test_a_method_with_no_heads_of_its_own_needs_a_layer_to_train(project):
    with pytest.raises(InputError, match="leaves nothing to train"):
        load("rloo.yaml", "model.trainable_layers=0")


@pytest.mark.parametrize("job", ["rloo", "rloo-t5", "sft", "ppo", "nlpo", "a2c", "trpo"])
def test_every_method_trains_adapters_alone_and_resumes(project, job):
    settings = ("model.lora={r: 2}", "train={steps: 3, eval_every: null}")
    train(f"{job}.yaml", "run", *settings, stop_after=2)
    run, whole = (train(f"{job}.yaml", out, *settings) for out in ("run", "whole"))
    assert curve(run) == curve(whole) and run.result()["weights_sha256"] == whole.result()["weights_sha256"]
    for file in run.checkpoints.glob("step-000003/*.safetensors"):
        assert all("lora_" in name or "head" in name or name == "value" for name in load_file(file)), file
    assert changed_by(run, "t5" if "t5" in job else Path(load(f"{job}.yaml").model.name).name)
    exported = inference.open_export(load(f"{job}.yaml", *settings), run, ["val"])
    after = {
        name: value for name, value in run.result()["metrics"]["val"]["after"].items() if value is not None
    }
    found = exported.evaluate("val").metrics
    assert {name: found[name] for name in after} == pytest.approx(after, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("job", "dtype"), [("rloo.yaml", "fp32"), ("rloo.yaml", "bf16"), ("rloo-t5.yaml", "fp32")]
)
def test_the_reference_is_the_policy_with_its_adapters_off(project, job, dtype):
    method, start = build(job, "model.lora={r: 2}", dtype=dtype), build(job, dtype=dtype).reference
    assert method.reference._model is method.policy
    assert [method.step(step).metrics["kl"] == 0 for step in (1, 2)] == [True, False]
    groups = [Group(Prompt([1, 6]), [[7, 8], [9]])]
    assert torch.equal(method.reference.predict(groups).logits, start.predict(groups).logits)
    assert method.step(3).metrics["grad_norm"] > 0


@pytest.mark.parametrize("lora", ["null", "{r: 2}"])
@pytest.mark.parametrize(
    ("job", "dtype"), [("rloo.yaml", "bf16"), ("ppo-t5.yaml", "fp32"), ("sft.yaml", "fp32")]
)
def test_gradient_checkpointing_keeps_less_and_changes_nothing(project, job, dtype, lora):
    def step(recomputes):
        method, kept = (
            build(job, f"model={{lora: {lora}, gradient_checkpointing: {recomputes}}}", dtype=dtype),
            [],
        )
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: kept.append(each.numel()) or each, lambda each: each
        ):
            method.step(1)
        return sum(kept), method.policy.state_dict()

    (whole, plain), (less, recomputed) = step(False), step(True)
    assert less < whole / 2
    torch.testing.assert_close(recomputed, plain, rtol=0, atol=0)
