"""Run directories whose records are made up, so that a test can say what went wrong in them."""

import random
import statistics
from functools import cache
from pathlib import Path

from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock, Results
from trainer.testing import load

WORDS = [
    "the",
    "film",
    "plot",
    "cast",
    "is",
    "was",
    "slow",
    "warm",
    "long",
    "fine",
    "and",
    "but",
    "very",
    "too",
]


def healthy(chance, progress):
    """Return a rollout's text, rewards and held-out accuracy, and the entropy, at a share of the training."""
    right = float(chance.random() < 0.3 + 0.5 * progress)
    text = " ".join(chance.choices(WORDS, k=20))
    return {"text": text, "rewards": {"right": right}, "accuracy": right, "entropy": 2 - progress}


@cache
def _job():
    return load("grpo", "metrics=[{type: exact_match, name: accuracy}]").to_dict()


def write(
    folder, behave=healthy, steps=30, groups=4, group_size=4, prompts=12, seed=0, splits=("val",), **result
):
    """`behave` is like `healthy`, and may return only what differs from that.

    `result` has the fields of result.json in which the run differs from one that has succeeded.
    """
    run, chance = RunDirectory(Path(folder)), random.Random(seed)
    run.samples.mkdir(parents=True)
    stage = Results(method="rloo", headline=["reward"])
    Lock(job=_job() | {"seed": seed}, inputs={}, stages=[stage]).write(run.lock)
    run.update_result(**{"status": "succeeded", "step": steps, "steps": steps} | result)

    def draw(step, prompt):
        own = healthy(chance, step / steps) | behave(chance, step / steps)
        sample = {"prompt": f"question {prompt}", "completion": own["text"], "rewards": own["rewards"]}
        reward = sum(each or 0 for each in own["rewards"].values())
        return own, sample | {"completion_ids": [0] * len(own["text"].split()), "reward": reward}

    def log(step, split, drawn, name):
        figures = [
            {"reward": each["reward"], "completion_length": len(each["completion_ids"]), name: own[name]}
            | {f"rewards/{key}": value or 0 for key, value in each["rewards"].items()}
            for own, each in drawn
        ]
        means = {key: statistics.fmean(each[key] for each in figures) for key in figures[0]}
        run.metrics.append([{"step": step, "split": split} | means])

    for step in range(steps + 1):
        if step:
            places = [group for group in range(groups) for _ in range(group_size)]
            drawn = [draw(step, (step * groups + group) % prompts) for group in places]
            log(step, "train", drawn, "entropy")
            run.train_samples.append(
                {"step": step, "group": group, "advantage": each["reward"] - 0.5}
                | each
                | own.get("columns", {})
                for group, (own, each) in zip(places, drawn, strict=True)
            )
        for split in splits if step % max(3, steps // 3) == 0 else ():
            drawn = [draw(step, 1000 + row) for row in range(60)]
            log(step, split, drawn, "accuracy")
            run.predictions(split, step).append(
                each | {"metrics": {"accuracy": own["accuracy"]}} for own, each in drawn
            )
    return run


def write_mixture(folder, sources, **sizes):
    """Write a run with a source for each behaviour in `sources`, with the rows of a run of its own."""
    parts = {name: write(Path(folder, name), behave, **sizes) for name, behave in sources.items()}
    first, run = next(iter(parts.values())), RunDirectory(Path(folder, "mixture"))
    run.samples.mkdir(parents=True)
    lock = Lock.read(first.lock)
    lock.job["data"]["mix"] = {name: {"rewards": None} for name in sources}
    lock.write(run.lock)
    run.update_result(**first.result())
    for records in zip(*(each.metrics for each in parts.values()), strict=True):
        step, own = records[0]["step"], dict(zip(parts, records, strict=True))
        if records[0]["split"] == "train":
            means = {key: statistics.fmean(each[key] for each in records) for key in ("reward", "entropy")}
            figures = {f"sources/{name}/{key}": each[key] for name, each in own.items() for key in each}
            run.metrics.append([{"step": step, "split": "train"} | means | figures])
            continue
        for name, record in own.items():
            run.metrics.append([record | {"split": f"val.{name}"}])
            run.predictions(f"val.{name}", step).append(parts[name].predictions("val", step))
    samples = (each | {"source": name} for name, part in parts.items() for each in part.train_samples)
    run.train_samples.append(sorted(samples, key=lambda each: each["step"]))
    return run
