"""An export that is written a block at a time has the bytes that transformers writes of the whole model."""

from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support import tiny
from tests.support.running import build
from trainer.text.models import streaming

QUICK = ["sampling.engine=simple", "algorithm.kl_coef=0"]


def policy_of(model, *settings):
    return build("rloo.yaml", f"model.name={tiny.save(model, Path('start'))}", *QUICK, *settings).policy


def files_in(folder):
    return {each.name: each.read_bytes() for each in Path(folder).glob("*.safetensors")}


@pytest.mark.parametrize(
    ("kind", "dtype", "file_bytes"),
    [("gpt2", "bf16", 10**9), ("mixtral", "fp32", 10**9), ("llama", "fp32", 30_000)],
)
def test_the_files_are_those_of_save_pretrained(project, monkeypatch, kind, dtype, file_bytes):
    monkeypatch.setattr(streaming, "FILE_BYTES", file_bytes)
    policy_of(tiny.model(kind), f"export.dtype={dtype}").save(Path("export"))
    whole = AutoModelForCausalLM.from_pretrained("start", dtype=torch.bfloat16 if dtype == "bf16" else "auto")
    whole.save_pretrained("expected", max_shard_size=file_bytes)
    assert files_in("export") == files_in("expected") and (len(files_in("export")) > 1) == (kind == "llama")
    loaded = AutoModelForCausalLM.from_pretrained("export").state_dict()
    assert all(torch.equal(loaded[name], each) for name, each in whole.state_dict().items())


def test_the_stream_has_the_present_adapters_merged_as_peft_merges_them(project):
    policy = policy_of(tiny.model("mixtral", num_local_experts=4), "model.lora.r=2")
    start = load_file("start/model.safetensors")
    assert all(torch.equal(each, start[name]) for name, each in policy.stream_weights(torch.float32))
    for weight in policy.state_dict().values():
        weight.normal_(0, 0.1)
    policy.save(Path("export"))
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("start"), "export/adapter")
    adapted.merge_and_unload().save_pretrained("expected")
    assert files_in("export") == files_in("expected") != files_in("start")
    merged, streamed = load_file("export/model.safetensors"), dict(policy.stream_weights(torch.bfloat16))
    assert streamed.keys() == merged.keys()
    assert all(torch.equal(streamed[name], each.bfloat16()) for name, each in merged.items())
    base = policy.stream_weights(torch.float32, with_adapters=False)
    assert all(torch.equal(each, start[name]) for name, each in base)
