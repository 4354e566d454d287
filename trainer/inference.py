"""Use a run's export or checkpoint: what `rlk eval`, `predict` and `export` do with their arguments."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch

from trainer import methods
from trainer.engine import hardware, randomness
from trainer.engine.checkpoint.state import load_state
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.method import Context, Exported, Stateful
from trainer.engine.optimizer import Optimizer
from trainer.engine.session import DTYPES
from trainer.errors import InputError, RlkError
from trainer.runs import checkpoints, files
from trainer.runs.directory import RunDirectory
from trainer.runs.reporting.card import model_card, scores_at
from trainer.spec.job import Job


@runtime_checkable
class SupportsVideo(Protocol):
    """An export that `rlk eval --gif` can record."""

    def film(self, file: Path) -> None:
        """Save a GIF of the model at work."""


def open_export(
    job: Job, run: RunDirectory, splits: list[str], folder: Path | None = None, step: int | None = None
) -> Exported:
    """Load a run's export on this machine, ready to predict and to evaluate `splits`.

    `folder` is another export in the run's directory, of the checkpoint at `step`.
    """
    if run.packages.is_dir():
        sys.path.insert(0, str(run.packages))
    job = run.resolved_stages(job)[-1]
    device = torch.device(hardware.choose_device(job.train.device))
    precision = hardware.choose_precision(device) if job.train.precision == "auto" else job.train.precision
    hardware.make_repeatable(device, torch.get_num_threads(), deterministic=job.train.deterministic)
    context = Context(Ranks(device), DTYPES[precision], _say)
    context.steps = context.steps_done = run.result().get("step", 0)
    if step is not None:
        context.steps, context.steps_done = run.result().get("steps", step), step
    randomness.reseed(job.seed, "build")
    return methods.method_named(job.method).open_export(
        job, context, (folder or run.export).resolve(), splits
    )


def export_checkpoint(job: Job, run: RunDirectory, step: int, folder: Path, precision: str) -> None:
    """Write into `folder` the export that a run would have made at one of its checkpoints.

    This takes no GPU, since the run may be using it. `precision` is the one that the run has trained in.
    """
    checkpoint = checkpoints.folder_for(run.checkpoints, step)

    def load(parts: Mapping[str, Stateful]) -> None:
        parts = {name: part for name, part in parts.items() if not isinstance(part, Optimizer)}
        try:
            if cause := checkpoints.damage(checkpoint, parts=tuple(parts)):
                raise RlkError(f"{checkpoint} is not a whole checkpoint: {cause}")
            load_state(parts, checkpoint)
        except (RlkError, OSError):
            if checkpoint.is_dir():
                raise
            raise RlkError(f"the run has pruned {checkpoint} meanwhile; train.keep_last keeps more") from None

    randomness.reseed(job.seed, "build")
    context = Context(Ranks(torch.device("cpu")), DTYPES[precision], _say)
    methods.method_named(job.method).export_checkpoint(job, context, load, folder)
    files.write_text(folder / "README.md", model_card(job, step, scores_at(run.metrics, step)))


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def film(exported: Exported, file: Path) -> None:
    """Save a GIF of an export at work, or raise `InputError` if it cannot make one."""
    if not isinstance(exported, SupportsVideo):
        raise InputError("--gif is for a model that acts in an environment, which this run's does not")
    exported.film(file)
