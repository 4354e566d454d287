"""Whole jobs on the pretended GPU, which executes every CUDA branch and refuses what a GPU would."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.conformance.sameness import assert_same_bits
from tests.support import agents, pretend_cuda, tiny, tiny_images
from tests.support.running import curve, load, prepared, said
from trainer import inference
from trainer.launch.hub import snapshot
from trainer.launch.prepare import Launch
from trainer.runs.lock import Lock
from trainer.testing import running
from trainer.text.kernels import TRITON_OPERATIONS, checks

pytestmark = pytest.mark.pretend_gpu

BF16 = "train={precision: auto, threads: auto}"
FAST = ["model.kernels=triton", "sampling.cuda_graphs=true"]
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
SHORT = ["train={steps: 2, eval_every: null}", "data.val=null", "sampling.max_new_tokens=3", "algorithm.k=2"]
QUESTIONS = [
    ("A baker makes 12 rolls an hour. How many does she make in 3 hours?", "36"),
    ("Tom has 7 marbles and loses 2. How many are left?", "5"),
]


@pytest.fixture
def qwen(project):
    tiny.save(tiny.model("qwen3", **SMALL), project / "models/qwen")
    return ["model.name=models/qwen", BF16, *SHORT]


def settled(run):
    return Lock.read(run.lock).stages[-1].environments[0].settings


def assert_took_the_fast_path(outcome):
    assert "fallbacks" not in outcome.result.result() and outcome.result.has_export()
    assert (settled(outcome.result)["precision"], settled(outcome.result)["model.plain_kernels"]) == (
        "bf16",
        "none",
    )
    for counts in outcome.counts:
        assert counts["graph replays"] and counts["flash attention backward"]
        assert sum(name.startswith("kernel ") for name in counts) >= len(TRITON_OPERATIONS)


@pytest.mark.parametrize("sharding", ["none", "fsdp"])
def test_the_default_job_on_two_ranks_through_kernels_and_graphs(qwen, sharding):
    outcome = pretend_cuda.train("rloo.yaml", "run", *qwen, *FAST, f"train.sharding={sharding}", ranks=2)
    assert_took_the_fast_path(outcome)
    assert all(counts["nccl calls"] for counts in outcome.counts) and len(outcome.counts) == 2
    assert all(each["sampler_gap"] < 0.1 for each in curve(outcome.result, "train"))


def test_rounds_and_drafts_through_kernels_and_graphs(qwen):
    sampling = "sampling={max_new_tokens: 6, ignore_eos: true, temperature: 0.05, "
    sampling += "draft_tokens: 2, lag: 1, round_tokens: 3}"
    outcome = pretend_cuda.train("rloo.yaml", "run", *qwen, *FAST, sampling, "train.batch_size=1")
    assert_took_the_fast_path(outcome)
    first, second = outcome.result.metrics
    assert first["sample/decode_steps"] + second["sample/decode_steps"] < 6 + 3
    assert first["sampler_gap"] < 0.5 and second["policy_age"] == 0.5


def test_grpo_on_chat_prompts_takes_the_fast_path_by_default_and_its_export_loads(project):
    source = snapshot("HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "*.txt"])
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    tiny.model("llama", max_position_embeddings=128, **SMALL, **ids).save_pretrained("models/chat")
    tokenizer.save_pretrained("models/chat")
    rows = (
        {"prompt": [{"role": "user", "content": text}], "references": answer} for text, answer in QUESTIONS
    )
    Path("questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("length.py").write_text(
        "def length(completion_ids, **_):\n    return [ids[0] % 7 for ids in completion_ids]\n"
    )
    settings = [
        "model.name=models/chat",
        "data.train=questions.jsonl",
        "algorithm.variant=grpo",
        "train.steps=1",
    ]
    rewards = "rewards=[math_answer, {type: python, function: 'length.py:length'}]"
    outcome = pretend_cuda.train("rloo.yaml", "run", BF16, *SHORT, *settings, rewards)
    assert_took_the_fast_path(outcome)
    before, after = (
        AutoModelForCausalLM.from_pretrained(each) for each in ("models/chat", outcome.result.export)
    )
    assert not torch.equal(before.lm_head.weight, after.lm_head.weight)


def with_a_wrong_kernel(attempt):
    load_kernels = checks.load_kernels

    def with_the_fault(name, **options):
        kernels = load_kernels(name, **options)
        wrong = replace(kernels, silu_mul=lambda *given: 2 * kernels.silu_mul(*given))
        return wrong if name == "triton" else kernels

    checks.load_kernels = with_the_fault
    running.run_attempt(attempt)


def test_a_kernel_that_fails_its_check_falls_back_alone(qwen):
    attempt = prepared(Launch(load("rloo.yaml", *qwen, "train.steps=1")), "run")
    (counts,) = pretend_cuda.call(with_a_wrong_kernel, attempt).counts
    assert settled(attempt.run)["model.plain_kernels"] == "silu_mul"
    assert counts["graph replays"] and counts["flash attention backward"]
    (fallback,) = attempt.run.result()["fallbacks"]
    assert fallback.startswith("falling back to plain torch in silu_mul")


def held_around_each_rollout(attempt):
    """Return the bytes on the GPU before each rollout, while it decodes, and after it."""
    seen = []

    def watch(method, context):
        engine, sample = method.loader.engine, method.sample
        release = engine.release

        def sample_and_measure(*arguments, **options):
            seen.append([torch.cuda.memory_allocated()])
            drawn = sample(*arguments, **options)
            seen[-1].append(torch.cuda.memory_allocated())
            return drawn

        engine.release = lambda: (seen[-1].append(torch.cuda.memory_allocated()), release())
        method.sample = sample_and_measure

    running.run_attempt(attempt, on_built=watch)
    return seen


@pytest.mark.parametrize("sharding", ["none", "fsdp"])
def test_the_sampler_holds_no_memory_in_training(qwen, sharding):
    job = load(
        "rloo.yaml", *qwen, "model.kernels=torch", "sampling.cuda_graphs=true", f"train.sharding={sharding}"
    )
    outcome = pretend_cuda.call(held_around_each_rollout, prepared(Launch(job), "run"), ranks=2)
    assert len(outcome.result) == 2 and outcome.counts[0]["graph replays"]
    assert all(during > before >= after for before, during, after in outcome.result)


def test_the_planner_shards_a_job_that_needs_it_and_plans_again_for_other_gpus(project):
    tiny.save(
        tiny.model("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=8),
        project / "models/wide",
    )
    settings = ["model.name=models/wide", BF16, *SHORT, "model.kernels=torch"]
    run = pretend_cuda.train("rloo.yaml", "run", *settings, ranks=2, memory_gib=1.16, stop_after=1).result
    assert "plan: train.sharding=fsdp, train.shard_size=2" in said(run) and "warning" not in said(run)
    with pytest.raises(Exception, match="the job cannot fit: the weights and optimiser state"):
        pretend_cuda.train("rloo.yaml", "run", *settings, memory_gib=0.1)
    pretend_cuda.train("rloo.yaml", "run", *settings)
    lock = Lock.read(run.lock)
    assert (lock.job["train"]["sharding"], lock.asked["train.sharding"]) == ("none", "auto")
    assert run.result()["status"] == "succeeded"


def plain_kernels(job):
    return ["model.kernels=torch"] * load(job).has_planner


@pytest.mark.parametrize("job", sorted(each.name for each in tiny.JOBS.glob("*.yaml")))
def test_every_method_stops_resumes_and_exports_with_the_plain_kernels(project, job):
    tiny_images.write_inputs(project)
    settings = [BF16, "train={steps: 2, epochs: null}", *plain_kernels(job)]
    pretend_cuda.train(job, "run", *settings, stop_after=1)
    outcome = pretend_cuda.train(job, "run", *settings)
    assert outcome.result.has_export() and "resuming from checkpoint" in said(outcome.result)
    assert settled(outcome.result)["device"] == "cuda" and outcome.counts[0]["operations"]


@pytest.mark.parametrize(
    "setting",
    [
        "model.lora.r=2",
        "rewards=[{type: classifier, model: models/classifier, label: GOOD}]",
        "model.name=models/mixture",
    ],
)
def test_adapters_a_reward_model_and_experts(qwen, setting):
    tiny.save(tiny.model("mixtral", num_local_experts=4), Path("models/mixture"))
    run = pretend_cuda.train("rloo.yaml", "run", *qwen, "model.kernels=torch", setting).result
    assert run.has_export() and settled(run)["sampling.engine"] == "paged"


def test_tools_through_kernels_and_graphs(project):
    settings = agents.make_an_agent() | {"sampling.max_new_tokens": 10, "train.steps": 1}
    overrides = [f"{name}={json.dumps(value)}" for name, value in settings.items()]
    assert_took_the_fast_path(pretend_cuda.train("rloo.yaml", "run", BF16, *SHORT, *overrides, *FAST))


@pytest.mark.parametrize("has_tools", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_mixture_replays_the_routes_that_its_graphs_record(project, has_tools):
    settings = (agents.make_an_agent() if has_tools else {}) | {
        "sampling.max_new_tokens": 6,
        "train.steps": 1,
    }
    agents.write_random_model(Path("models/mixture"), "mixtral", num_local_experts=4, num_hidden_layers=1)
    overrides = [f"{name}={json.dumps(value)}" for name, value in settings.items()]
    overrides += ["model.name=models/mixture"]
    assert_took_the_fast_path(pretend_cuda.train("rloo.yaml", "run", BF16, *SHORT, *overrides, *FAST))


def test_an_exact_run_has_the_same_bits_on_one_and_two_gpus(qwen):
    settings = [*qwen, "model.kernels=torch", "train.exact=true"]
    assert_same_bits(*(pretend_cuda.train("rloo.yaml", f"on-{n}", *settings, ranks=n).result for n in (1, 2)))


def predict_with_the_export(job, run):
    (record,) = inference.open_export(job, run, []).predict([{"prompt": "a b"}])
    return (
        record["text"],
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.cudnn_sdp_enabled(),
    )


def test_an_export_predicts_in_deterministic_mode_without_cudnns_attention(qwen):
    settings = [*qwen, "model.kernels=torch"]
    run = running.train("rloo.yaml", "run", *settings, "train.precision=fp32")
    text, *modes = pretend_cuda.call(predict_with_the_export, load("rloo.yaml", *settings), run).result
    assert isinstance(text, str) and modes == [True, False]
