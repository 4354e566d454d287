"""Time rlk and TRL to a fixed held-out reward on workload A: `python benchmarks/time_to_reward.py`.

Both train with GRPO on the same rows in each step. Only the training steps are timed, and the time is
interpolated between the two evaluations around the target.
"""

import argparse
import tempfile
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import contenders
from transformers import AutoTokenizer
from workloads import WORKLOADS

from trainer.assets import JOBS

TARGET, LEARNING_RATE, STEPS, EVAL_EVERY, HELD_OUT_ROWS = 0.7, 1e-4, 12, 3, 64
PROMPT_TOKENS = 6
WORKLOAD = replace(WORKLOADS["A"], variant="grpo")


def prompts(split):
    """Return prompts of one length. TRL pads on the left and gives no positions, which misleads GPT-2."""
    tokenizer, texts = AutoTokenizer.from_pretrained(WORKLOAD.model), JOBS / "reviews" / f"{split}.txt"
    encoded = map(tokenizer.encode, texts.read_text().splitlines())
    return [tokenizer.decode(ids[:PROMPT_TOKENS]) for ids in encoded if len(ids) >= PROMPT_TOKENS]


def with_rlk(workload, rows, held_out, seed):
    """Return the seconds of each step, and the held-out rewards by step."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "val.txt").write_text("\n".join(held_out))
        settings = (
            f"optimizer={{lr: {LEARNING_RATE:f}, schedule: constant}}",
            f"train.eval_every={EVAL_EVERY}",
        )
        records = contenders.rlk(
            workload, rows, STEPS, f"seed={seed}", f"data.val={folder}/val.txt", *settings
        )
    rewards = {each["step"]: each["reward"] for each in records if each["split"] == "val"}
    return [each["step_seconds"] for each in records if each["split"] == "train"], rewards


def with_trl(rows, held_out, seed):
    plan = replace(
        contenders.plan_of(WORKLOAD, rows, STEPS),
        batches=contenders.batches_of(WORKLOAD, rows, STEPS, seed),
        learning_rate=LEARNING_RATE,
        fp32_weights=True,
        seed=seed,
        held_out=held_out,
        eval_every=EVAL_EVERY,
    )
    steps = contenders.trl(plan)
    rewards = {n: each["held_out_reward"] for n, each in enumerate(steps, 1) if "held_out_reward" in each}
    return [each["step_seconds"] for each in steps], rewards


def to_the_target(seconds, rewards):
    """Say after how many steps and seconds the reward first reached the target."""
    for (before, low), (after, high) in pairwise(sorted(rewards.items())):
        if high >= TARGET:
            share = (TARGET - low) / (high - low)
            taken = sum(seconds[:before]) + share * sum(seconds[before:after])
            return f"{before + share * (after - before):.1f} | {taken:.0f}"
    return f"over {STEPS} | over {sum(seconds):.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    rows, held_out = [{"prompt": each} for each in prompts("train")], prompts("val")[:HELD_OUT_ROWS]
    print(f"| seed | trainer | steps to {TARGET} | seconds | held-out reward, every {EVAL_EVERY} steps |")
    for seed in parser.parse_args().seeds:
        runs = {
            "TRL": with_trl(rows, held_out, seed),
            "rlk": with_rlk(WORKLOAD, rows, held_out, seed),
            "rlk, lag 2": with_rlk(replace(WORKLOAD, lag=2, round_tokens=8), rows, held_out, seed),
        }
        for name, (seconds, own) in runs.items():
            rewards = {0: runs["rlk"][1][0]} | own  # all start from the same model
            curve = " ".join(f"{each:.2f}" for each in rewards.values())
            print(f"| {seed} | {name} | {to_the_target(seconds, rewards)} | {curve} |", flush=True)


if __name__ == "__main__":
    main()
