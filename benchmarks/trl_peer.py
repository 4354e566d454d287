"""Time TRL: `trl_peer.py FOLDER` reads a `Plan` from FOLDER/plan.json, and writes FOLDER/steps.json.

TRL gets whatever is known to make it faster: weights and a reward model wholly in the type that rlk computes
in, no activation checkpointing or dropout, a fused optimiser, micro-batches sorted by length, and on a GPU
FlashAttention and Liger's kernels where they are installed. `contenders.fastest_trl` probes the rest.

Nothing here may import rlk: this also runs in vLLM's environment, whose transformers rlk does not support.
"""

import json
import resource
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import cheap_reward
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available
from trl import (
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    RewardConfig,
    RewardTrainer,
    RLOOConfig,
    RLOOTrainer,
    SFTConfig,
    SFTTrainer,
)
from trl_plan import Plan

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TRAINERS = {
    "rloo": (RLOOTrainer, RLOOConfig),
    "grpo": (GRPOTrainer, GRPOConfig),
    "sft": (SFTTrainer, SFTConfig),
    "dpo": (DPOTrainer, DPOConfig),
    "reward-model": (RewardTrainer, RewardConfig),
}
_PAGE = 32


class Stopwatch(TrainerCallback):
    """This records each step's seconds, the part of them until the rewards are asked for, and its tokens."""

    def __init__(self):
        self.steps = []

    def on_step_begin(self, *args, **kwargs):
        self.start, self.tokens, self.sample_seconds = time.perf_counter(), 0, 0.0

    def on_sampled(self, completion_ids):
        self.tokens, self.sample_seconds = sum(map(len, completion_ids)), time.perf_counter() - self.start

    def on_step_end(self, *args, **kwargs):
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        self.steps.append(
            {
                "step_seconds": time.perf_counter() - self.start,
                "sample_seconds": self.sample_seconds,
                "tokens": self.tokens,
                "peak_memory_gib": _peak_bytes() / 2**30,
            }
        )


class HeldOut(TrainerCallback):
    """This adds the mean held-out reward to the stopwatch's records, outside the time of a step."""

    def __init__(self, plan, score, stopwatch):
        self.plan, self.score, self.steps = plan, score, stopwatch.steps

    def on_step_end(self, args, state, control, *, model, processing_class, **_):
        if state.global_step % self.plan.eval_every:
            return
        prompts, count = list(self.plan.held_out), self.plan.new_tokens
        inputs = processing_class(prompts, padding=True, return_tensors="pt").to(DEVICE)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        ids = model.generate(**inputs, **lengths, do_sample=True, top_k=0, use_cache=True)
        scores = self.score(prompts, processing_class.batch_decode(ids[:, -count:]))
        self.steps[-1]["held_out_reward"] = sum(scores) / len(scores)


def sentiment(name, dtype):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype).to(DEVICE)

    @torch.no_grad()
    def positive(prompts, completions, **_):
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        logits = model(**tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)).logits
        return logits.float().softmax(-1)[:, 1].tolist()

    return positive


def fastest_settings(folder, steps, sequences, micro_batches, dtype):
    loading = {"dtype": dtype}  # the reference model too
    if DEVICE.type == "cuda" and dtype != torch.float32:
        if is_flash_attn_3_available():
            loading["attn_implementation"] = "flash_attention_3"
        elif is_flash_attn_2_available():
            loading["attn_implementation"] = "flash_attention_2"
    return {
        "output_dir": str(folder),
        "max_steps": steps,
        "per_device_train_batch_size": sequences // micro_batches,
        "gradient_accumulation_steps": micro_batches,
        "bf16": False,  # autocast
        "model_init_kwargs": loading,
        "use_liger_kernel": DEVICE.type == "cuda" and find_spec("liger_kernel") is not None,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "use_cpu": DEVICE.type == "cpu",
        "save_strategy": "no",
        "report_to": [],
    }


def sampling_settings(plan, sequences, longest_prompt):
    settings = {
        "beta": plan.kl_coef,
        "num_generations": plan.k,
        "max_completion_length": plan.new_tokens,
        "disable_dropout": True,
    }
    if plan.sampler == "vllm":
        return settings | {"use_vllm": True, "vllm_mode": "colocate"}
    if plan.sampler == "continuous":
        # By default the cache takes half of the free memory, and a page is longer than a prompt, so that
        # nothing is shared. A CPU attends to a whole batch's keys at once, and so needs small batches.
        pages = 2 * sequences * -(-(longest_prompt + plan.new_tokens) // _PAGE)
        sizes = {"page_size": _PAGE, "num_blocks": pages, "max_batch_tokens": 256}
        return settings | {
            "use_transformers_continuous_batching": True,
            "transformers_continuous_batching_config": sizes if DEVICE.type == "cpu" else None,
            # It ignores `min_new_tokens`, so a fixed length takes having no stop token.
            "generation_kwargs": {"eos_token_id": -1} if plan.fixed_length else None,
        }
    return settings | {
        "cache_implementation": "static" if plan.sampler == "static" else None,
        "generation_kwargs": {"min_new_tokens": plan.new_tokens} if plan.fixed_length else None,
    }


def time_steps(plan, folder):
    """Train as the plan says, and return a record of each step."""
    dtype = getattr(torch, plan.dtype)
    weights = torch.float32 if plan.fp32_weights else dtype
    tokenizer = AutoTokenizer.from_pretrained(plan.model, padding_side="left" if plan.k else "right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def length(row):
        return len(tokenizer(json.dumps(row))["input_ids"])

    rows = [row for batch in plan.batches for row in sorted(batch, key=length)]
    sequences, stopwatch = len(plan.batches[0]) * (plan.k or 1), Stopwatch()
    settings = fastest_settings(folder, len(plan.batches), sequences, plan.micro_batches, weights)
    settings |= {"learning_rate": plan.learning_rate, "bf16": weights != dtype, "seed": plan.seed}
    settings["lr_scheduler_type"] = "constant"
    arguments = {
        "model": plan.model,
        "train_dataset": Dataset.from_list(rows),
        "processing_class": tokenizer,
        "peft_config": plan.lora_rank and LoraConfig(r=plan.lora_rank, target_modules="all-linear"),
        "callbacks": [stopwatch],
    }
    if plan.k:
        score = sentiment(plan.classifier, dtype) if plan.classifier else getattr(cheap_reward, plan.reward)

        def reward(**given):
            stopwatch.on_sampled(given["completion_ids"])
            return score(**given)

        arguments["reward_funcs"] = reward
        arguments["callbacks"] += [HeldOut(plan, score, stopwatch)] if plan.held_out else []
        settings |= sampling_settings(plan, sequences, max(map(length, rows))) | {"shuffle_dataset": False}
        settings |= {"loss_type": "grpo"} if plan.method == "grpo" else {}
    else:
        settings["train_sampling_strategy"] = "sequential"
    trainer_class, config_class = TRAINERS[plan.method]
    trainer = trainer_class(args=config_class(**settings), **arguments)
    assert trainer.model.dtype == weights
    trainer.train()
    if plan.fixed_length:
        assert {step["tokens"] for step in stopwatch.steps} == {sequences * plan.new_tokens}
    return stopwatch.steps


def _peak_bytes():
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    steps = time_steps(Plan(**json.loads((folder / "plan.json").read_text())), folder)
    (folder / "steps.json").write_text(json.dumps(steps))
