"""Context and expert parallelism on two pretended GPUs."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import pretend_cuda, tiny
from tests.support.running import curve, load, prepared
from tests.text.vllm.test_transfer import on_pretended_gpus
from trainer.engine.distributed.ranks import Ranks
from trainer.gpu_test import layouts
from trainer.launch.prepare import Launch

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


def errors_in_bf16(job):
    return layouts.gradient_errors(
        job, Ranks.join("cuda", lambda: None), "train.device=cuda", "model.kernels=torch"
    )


@pytest.mark.long
def test_the_check_of_the_layouts_passes_in_bf16(tmp_path):
    job = layouts.workload(small=False).write(tmp_path, torch.device("cpu"))
    errors = pretend_cuda.call(errors_in_bf16, job, ranks=2).result
    assert len(errors) == 4 and all(0 < each < layouts.TOLERANCE["bf16"] for each in errors.values())


@pytest.mark.long
def test_split_experts_reach_vllm_over_nccl_as_they_do_in_patches(project, monkeypatch):
    monkeypatch.setenv("RLK_VLLM", "true")
    tiny.save(tiny.model("mixtral", num_local_experts=4, num_hidden_layers=1), Path("models/mixture"))
    settings = ["model={name: models/mixture, kernels: torch}", "data.val=null", "algorithm.k=2"]
    settings += ["sampling={engine: vllm, max_new_tokens: 3, vllm: {colocate: true}}"]
    settings += [
        "train={steps: 2, eval_every: null, precision: auto, context_parallel: 2, expert_parallel: 2}"
    ]
    job = Launch(load("rloo.yaml", *settings))
    attempts = [(prepared(job, out), out == "patched") for out in ("run", "patched")]
    over_nccl, patched = pretend_cuda.call(on_pretended_gpus, attempts, ranks=2).result
    assert (over_nccl[0][0], patched[-1][0]) == ("nccl", "sparse_disk")
    run, other = (curve(attempt.run) for attempt, _ in attempts)
    assert run == other and all(each["sampler_gap"] < 0.1 for each in run)
