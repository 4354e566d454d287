"""Count the sampled tokens that `data.curriculum` needs to reach the held-out score of uniform sampling.

SmolLM2-135M completes five kinds of line with a number. It mostly solves the first, sometimes the next two,
and hardly ever the last two. Both orders train for the same number of steps, with the same seeds.
"""

import argparse
import json
import random
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import numpy as np

KINDS = (
    lambda a, b, c: (f"{a}, {a + 1}, {a + 2}, {a + 3},", a + 4),
    lambda a, b, c: (f"x = {a}, y = {b}, so x =", a),
    lambda a, b, c: (f"x = {a}, y = {b}, z = {c}, so y =", b),
    lambda a, b, c: (f"x = {a}, y = {b}, so x + y =", a + b),
    lambda a, b, c: (f"{a} * {b} =", a * b),
)
TRAIN_ROWS, VAL_ROWS = 12, 20  # of each kind
JOB = """
method: grpo
model: {name: HuggingFaceTB/SmolLM2-135M, trainable_layers: 4}
data: {train: train.jsonl, val: val.jsonl}
rewards: [{type: python, function: "reward.py:is_right"}]
sampling: {max_new_tokens: 5}
evaluation: {samples: 2}
algorithm: {k: 8, kl_coef: 0}
optimizer: {lr: 1.5e-4, schedule: constant}
train: {steps: 60, batch_size: 6, eval_every: 10, threads: 1, precision: fp32}
"""
REWARD = """
import re
def is_right(completions, answer):
    return [float(re.match(rf" *{own}(?!\\d)", text) is not None) for text, own in zip(completions, answer)]
"""


def write_task(folder: Path) -> None:
    draws, rows = random.Random(0), {"train": [], "val": []}
    for kind in KINDS:
        for number, first in enumerate(draws.sample(range(11, 95), TRAIN_ROWS + VAL_ROWS)):
            row = dict(zip(("prompt", "answer"), kind(first, *draws.sample(range(11, 95), 2)), strict=True))
            rows["train" if number < TRAIN_ROWS else "val"].append(json.dumps(row) + "\n")
    folder.mkdir(parents=True, exist_ok=True)
    files = {f"{split}.jsonl": "".join(own) for split, own in rows.items()}
    for name, text in (files | {"job.yaml": JOB, "reward.py": REWARD}).items():
        (folder / name).write_text(text)


def curve(folder: Path, order: str, seed: int, settings: list[str]) -> np.ndarray:
    """Train, or read a finished run, and return the sampled tokens and the score at each evaluation."""
    run = folder / f"{order}-{seed}"
    settings = [f"seed={seed}", *settings, *["data.curriculum=pass_rate"] * (order == "curriculum")]
    command = [sys.executable, "-m", "trainer.cli", "run", folder / "job.yaml", f"--out={run}"]
    subprocess.run([*command, *(f"--set={each}" for each in settings)], check=True, stdout=sys.stderr)
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    tokens = [0, *accumulate(each["tokens"] for each in records if each["split"] == "train")]
    return np.array([(tokens[each["step"]], each["reward"]) for each in records if each["split"] == "val"])


def tokens_to_reach(score: float, points: np.ndarray) -> float | None:
    """Return where a curve first reaches a score, by a straight line between two evaluations."""
    after = next((n for n, (_, own) in enumerate(points) if own >= score), None)
    if not after:
        return after
    return float(np.interp(score, points[after - 1 : after + 1, 1], points[after - 1 : after + 1, 0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/curriculum"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--orders", nargs="+", default=["uniform", "curriculum"])
    parser.add_argument("--set", action="append", default=[], dest="settings")
    arguments = parser.parse_args()
    write_task(folder := arguments.out.absolute())
    means = {}
    for order in arguments.orders:
        curves = [curve(folder, order, seed, arguments.settings) for seed in arguments.seeds]
        means[order] = np.mean(curves, axis=0)
        print(order, "ends at", [round(float(each[-1, 1]), 3) for each in curves])
        print("  " + "  ".join(f"{tokens:.0f}: {score:.3f}" for tokens, score in means[order]))
    if len(means) == 2:
        score = means["uniform"][-1, 1]
        uniform, ours = (tokens_to_reach(score, means[order]) for order in ("uniform", "curriculum"))
        verdict = "never" if ours is None else f"with {ours / uniform:.2f} of the tokens"
        print(f"the curriculum reaches uniform sampling's last score, {score:.3f}, {verdict}")


if __name__ == "__main__":
    main()
