"""Run prepared attempts one after another, under torchrun or not, and keep each one's first gradient."""

import sys
from pathlib import Path
from unittest import mock

import torch

from trainer.__main__ import train
from trainer.engine.ranks import Ranks
from trainer.runs.attempt import Attempt
from trainer.runs.console import Console
from trainer.runs.directory import RunDirectory


def train_keeping_gradient(attempt):
    """The gradient is the first long vector that the ranks sum."""
    real, kept = Ranks.sum_, attempt.run.path / "gradient.pt"

    def sum_(ranks, tensor):
        real(ranks, tensor)
        if ranks.is_first and tensor.ndim == 1 and len(tensor) > 1000 and not kept.exists():
            torch.save(tensor.clone(), kept)
        return tensor

    with mock.patch.object(Ranks, "sum_", sum_):
        train(attempt, Console(None), lambda: False)


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        train_keeping_gradient(
            Attempt(RunDirectory(folder.parent.parent), folder.name.removeprefix("attempt-"))
        )
    Ranks.leave()
