"""The templates that have no simpler method to beat, beside their own start."""

import json
from pathlib import Path
from statistics import fmean

import numpy as np

from comparisons.trial import HELD_OUT, picked, training_records
from trainer import api

REVIEWS = {
    "data.val": None,
    "data.test": HELD_OUT / "reviews.txt",
    "train.eval_every": None,
    "metrics": [{"type": "perplexity", "of": "completions"}],
}


def against_its_start(template, trial):
    """Return a template's headline figures on `val`, before and after."""
    found = trial.train("run", template).metrics["val"]
    names = ("reward", "positive", "accuracy", "gleu", "perplexity", "loss")
    return {"trained": picked(found["after"], *names), "its start": picked(found["before"], *names)}


def sentiment(template, trial):
    """Return the sentiment and fluency of held-out reviews, and what a critic explains late in training."""
    result = trial.train("run", template, REVIEWS)
    before, after = (
        picked(result.metrics["test"][when], "reward", "perplexity") for when in ("before", "after")
    )
    steps = training_records(result)
    if "explained_variance" in steps[-1]:
        after["explained_variance"] = fmean(
            record["explained_variance"] for record in steps[len(steps) // 2 :]
        )
    return {"trained": after, "untrained": before}


def vision(trial):
    """The control is the same job on the same rows, whose images have been shuffled among them."""
    rows = list(map(json.loads, Path(api.load("vision").data.train).read_text().splitlines()))
    images = np.random.default_rng(trial.seed).permutation([row["image"] for row in rows]).tolist()
    shuffled = (row | {"image": each} for row, each in zip(rows, images, strict=True))
    found = trial.train("run", "vision").metrics["val"]
    control = trial.train("control", "vision", {"data.train": trial.write("shuffled.jsonl", shuffled)})
    return {
        "trained": picked(found["after"], "reward"),
        "its start": picked(found["before"], "reward"),
        "trained on shuffled images": picked(control.metrics["val"]["after"], "reward"),
    }
