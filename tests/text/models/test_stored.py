"""A model that is read a block at a time is the one that transformers loads whole."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support import tiny
from tests.support.running import build, curve, load, train
from tests.text.models.test_checkpoints import mixture, multimodal
from tests.text.models.test_paths import FAMILIES, GROUPS
from trainer import inference
from trainer.errors import InputError, RlkError
from trainer.pretrained import PretrainedSource
from trainer.text.loader import packed_attention_unsupported
from trainer.text.models.language_model import Execution, LanguageModel
from trainer.text.models.parts import grow_embeddings
from trainer.text.models.stored import MustLoadWholeError, StoredWeights

CPU = torch.device("cpu")
LORA, START = "model.lora.r=2", "model.name=models/start"
MODELS = {
    "gpt2": lambda: tiny.model("gpt2"),
    "gpt2 without its prefix": lambda: tiny.model("gpt2", "AutoModel"),
    "llama in bf16": lambda: tiny.model("llama").bfloat16(),
    "gemma2": lambda: tiny.model("gemma2", **FAMILIES["gemma2"]),
    "gpt_neox": lambda: tiny.model("gpt_neox"),
    "mixtral": lambda: mixture("mixtral"),
    "qwen3_moe": mixture,
    "gemma3": lambda: multimodal("gemma3"),
    "qwen3_5": lambda: multimodal("qwen3_5"),
    "t5": lambda: tiny.seq2seq("t5"),
    "bart": lambda: tiny.seq2seq("bart"),
}


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return PretrainedSource(str(folder))


def everything(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


@pytest.mark.parametrize("kind", MODELS)
def test_weights_buffers_ties_and_files_are_those_of_a_plain_load(tmp_path, kind):
    source = saved(MODELS[kind](), tmp_path / "start", max_shard_size="20KB")
    stored, expected = StoredWeights(source), source.language_model(CPU)
    master = stored.structure(CPU)
    matrices = [each for each in master.parameters() if each.ndim > 1]
    assert len({each.untyped_storage().data_ptr() for each in matrices}) == 1
    if not master.config.is_encoder_decoder:
        assert packed_attention_unsupported(master, 64) == packed_attention_unsupported(expected, 64)
    model = LanguageModel(master, Execution(), stored=stored)
    torch.testing.assert_close(everything(master), everything(expected), rtol=0, atol=0)
    assert type(master) is type(expected) and not master.training
    assert model._head_is_separable == LanguageModel(expected, Execution())._head_is_separable
    for name, each in (("ours", master), ("theirs", expected)):
        each.save_pretrained(tmp_path / name)
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "ours" / file).read_bytes() == (tmp_path / "theirs" / file).read_bytes()


def test_stand_ins_show_a_model_that_ignores_the_packed_layout(tmp_path, monkeypatch):
    master = StoredWeights(saved(tiny.model("llama"), tmp_path)).structure(CPU)
    rotary = type(master.model.rotary_emb)
    plain = rotary.forward
    monkeypatch.setattr(
        rotary, "forward", lambda self, x, **_: plain(self, x, torch.arange(x.shape[1])[None])
    )
    assert packed_attention_unsupported(master, 64) == "it gives other logits when completions share a prompt"


def test_grown_embeddings_get_the_mean_of_the_stored_rows(tmp_path):
    source, tokenizer = saved(tiny.model("llama"), tmp_path), tiny.tokenizer()
    tokenizer.add_tokens(["<new>", "<newer>"])
    stored, expected = StoredWeights(source), source.language_model(CPU)
    master = stored.structure(CPU)
    for model in (master, expected):
        grow_embeddings(model, tokenizer)
    LanguageModel(master, Execution(), stored=stored)
    torch.testing.assert_close(everything(master), everything(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda weights: {"lm_head.weight": weights["transformer.wte.weight"].clone()}, None),
        (lambda weights: {"lm_head.weight": weights["transformer.wte.weight"] + 1}, "a weight that differs"),
    ],
)
def test_a_tied_weight_that_is_stored_twice_stays_tied_only_if_equal(tmp_path, change, reason):
    source, file = saved(tiny.model("gpt2"), tmp_path), tmp_path / "model.safetensors"
    weights = {name: each.clone() for name, each in load_file(file).items()}
    save_file(weights | change(weights), file, {"format": "pt"})
    if reason:
        with pytest.raises(MustLoadWholeError, match=reason):
            StoredWeights(source).structure(CPU)
    else:
        master = StoredWeights(source).structure(CPU)
        assert master.lm_head.weight is master.transformer.wte.weight


def test_a_missing_weight_is_named_and_never_left_a_stand_in(project):
    file = tiny.save(tiny.model("llama"), Path("models/start")) / "model.safetensors"
    weights = {name: each.clone() for name, each in load_file(file).items() if name != "model.norm.weight"}
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(InputError, match=r"has no weights for model\.norm\.weight"):
        build("rloo.yaml", START, dtype="bf16")


def test_frozen_weights_are_held_only_in_bf16_and_exported_as_they_were_stored(project):
    method = build("rloo.yaml", "model.name=models/llama", "model.trainable_layers=1", dtype="bf16")
    held = {(each.requires_grad, each.dtype) for each in method.policy.master.parameters()}
    assert held == {(True, torch.float32), (False, torch.bfloat16)}
    assert {each.dtype for each in method.reference.master.parameters()} == {torch.bfloat16}
    method.export(project / "export")
    file = project / "models/llama/model.safetensors"
    stored = {name: each.clone() for name, each in load_file(file).items()}
    torch.testing.assert_close(load_file("export/model.safetensors"), stored, rtol=0, atol=0)
    save_file({name: each + 1 for name, each in stored.items()}, file, {"format": "pt"})
    with pytest.raises(RlkError, match="have changed since training started"):
        method.export(project / "again")


@pytest.fixture
def wide(project):
    """A Llama whose layers are whole blocks of NF4, with one token that ends a completion."""
    pytest.importorskip("bitsandbytes")
    tiny.save(tiny.model("llama", hidden_size=64, intermediate_size=128, head_dim=16), Path("models/start"))
    return (START, LORA, "model.quantization=nf4", "train.steps=2", "train.eval_every=null")


def test_a_4_bit_base_computes_as_transformers_own_does(wide):
    policy = build("rloo.yaml", *wide).policy
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = AutoModelForCausalLM.from_pretrained("models/start", quantization_config=config).train()
    theirs.model.apply(lambda layer: setattr(layer, "attention_dropout", 0.0))
    group = GROUPS[0]
    ids = torch.tensor([[*group.prompt.ids, *group.completions[0]]])
    expected = theirs(ids).logits[0, len(group.prompt.ids) - 1 : -1]
    torch.testing.assert_close(
        policy.predict([group]).logits[: len(expected)], expected, atol=1e-4, rtol=1e-4
    )
    layer = policy.master.model.layers[0].mlp.up_proj.base_layer
    assert layer.weight.untyped_storage().nbytes() == 4


@pytest.mark.parametrize("more", [(), ("model.name=models/gpt2", "train.precision=bf16")])
def test_a_4_bit_run_resumes_exactly_and_exports_the_model_that_it_trained(wide, more):
    run = train("rloo.yaml", "run", *wide, *more)
    train("rloo.yaml", "resumed", *wide, *more, stop_after=1)
    resumed = train("rloo.yaml", "resumed", *wide, *more)
    assert (curve(resumed), resumed.result()["weights_sha256"]) == (
        curve(run),
        run.result()["weights_sha256"],
    )
    assert curve(run, "train")[0]["kl"] == pytest.approx(0, abs=1e-6) and curve(run, "train")[1]["kl"]
    assert all(each.isfinite().all() for each in load_file(run.export / "model.safetensors").values())
    if not more:
        exported = inference.open_export(load("rloo.yaml", *wide), run, ["val"])
        assert exported.evaluate("val").metrics == pytest.approx(run.result()["metrics"]["val"]["after"])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ([], "quantization needs lora"),
        ([LORA, "train.sharding=fsdp"], "4-bit weights are not sharded"),
        ([LORA, "sampling.engine=paged"], "needs the simple engine"),
    ],
)
def test_what_a_4_bit_base_cannot_do_is_refused(project, settings, cause):
    with pytest.raises(InputError, match=cause):
        load("rloo.yaml", "model.quantization=nf4", *settings)


def test_a_checkpoint_in_4_bits_loads_as_its_unpacked_weights(wide):
    packing = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    packed = AutoModelForCausalLM.from_pretrained(
        "models/start", quantization_config=packing, device_map="cpu"
    )
    packed.save_pretrained("packed")
    model, ids = PretrainedSource("packed").language_model(CPU), torch.tensor([[3, 4, 5]])
    assert all(each.dtype == torch.float32 for each in model.parameters())
    assert not hasattr(model.config, "quantization_config")
    torch.testing.assert_close(model(ids).logits, packed(ids).logits, atol=1e-4, rtol=1e-4)
