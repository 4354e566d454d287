import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.support.running import build, load, train
from trainer.errors import InputError
from trainer.text.pretrained import Source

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
    base, merged = (Source(str(folder)).language_model(CPU) for folder in (f"models/{model}", run.export))
    inputs = {"input_ids": torch.tensor([[6, 7, 8]]), "labels": torch.tensor([[9, 10, 11]])}
    untrained = base(**inputs).logits
    adapted = peft.PeftModel.from_pretrained(base, run.export / "adapter")
    torch.testing.assert_close(adapted(**inputs).logits, merged(**inputs).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(untrained, merged(**inputs).logits, atol=1e-2)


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
        (["model.trainable_layers=3"], "the model has 2 blocks"),
        (["model.trainable_layers=0", "model.lora={r: 2}"], "leaves no layer"),
    ],
)
def test_settings_that_do_not_fit_are_refused(project, overrides, cause):
    with pytest.raises(InputError, match=cause):
        build("ilql.yaml", *overrides)


def test_a_method_without_lora_refuses_it(project):
    with pytest.raises(InputError, match=r"model\.lora"):
        load("rloo.yaml", "model.lora={r: 2}")
