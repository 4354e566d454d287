"""Context and expert parallelism on two pretended GPUs."""

from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from tests.support import pretend_cuda, tiny
from tests.support.running import curve

pytestmark = pytest.mark.pretend_gpu


def test_a_mixture_shares_its_passes_and_splits_its_experts(project):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    tiny.save(tiny.model("mixtral", num_local_experts=4, **sizes), Path("models/mixture"))
    outcome = pretend_cuda.train(
        "rloo.yaml",
        "run",
        "model={name: models/mixture, gradient_checkpointing: true}",
        "train={steps: 1, eval_every: null, precision: auto, sharding: fsdp, context_parallel: 2}",
        *("train.expert_parallel=2", "data.val=null", "sampling.max_new_tokens=3", "algorithm.k=2"),
        ranks=2,
    )
    assert all(counts["flash attention backward"] and counts["nccl exchanges"] for counts in outcome.counts)
    (step,) = curve(outcome.result, "train")
    assert step["sampler_gap"] < 0.1 and step["grad_norm"] > 0
    assert AutoModelForCausalLM.from_pretrained(outcome.result.export).config.num_local_experts == 4
