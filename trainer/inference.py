"""Use an export, a checkpoint or a job's starting model: what `rlk eval`, `predict` and `export` do."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch

from trainer import methods
from trainer.data.rows import Row
from trainer.engine import hardware, randomness
from trainer.engine.checkpoint.state import load_state
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.method import Context, Exported, Method, Stateful, StepOutput
from trainer.engine.optimizer import Optimizer
from trainer.engine.session import DTYPES
from trainer.errors import InputError, RlkError
from trainer.runs import checkpoints, files
from trainer.runs.directory import RunDirectory
from trainer.runs.records import Record
from trainer.runs.reporting.card import model_card, scores_at
from trainer.spec.fields import replace
from trainer.spec.job import Job
from trainer.text.config.job import TextJob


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
    context = _context_for(job, torch.get_num_threads())
    context.steps = context.steps_done = run.result().get("step", 0)
    if step is not None:
        context.steps, context.steps_done = run.result().get("steps", step), step
    randomness.reseed(job.seed, "build")
    return methods.method_named(job.method).open_export(
        job, context, (folder or run.export).resolve(), splits
    )


def open_start(job: Job, splits: Sequence[str]) -> Exported:
    """Load the model that a stage starts from, ready to evaluate `splits` as its run would at step 0."""
    from trainer.text.eval.evaluator import ExportedModel
    from trainer.text.method import TextMethod

    train, kind = job.train, methods.method_named(job.method)
    usual_threads = 1 if train.exact else torch.get_num_threads()
    context = _context_for(job, usual_threads if train.threads == "auto" else train.threads)
    context.exact = train.exact
    if isinstance(job, TextJob) and (kind.evaluate is TextMethod.evaluate or not splits):
        # One frozen model needs a fraction of the memory that the method's training does.
        sources = job.sources().values() if train.epochs and splits else ()
        rows = sum(len(read_rows(each, "train")) for each in sources)
        context.steps = train.steps or math.ceil((train.epochs or 0) * rows / train.batch_size)
        randomness.reseed(job.seed, "build")
        return ExportedModel(job, context, None, splits)
    if isinstance(job, TextJob) and job.sampling.engine == "vllm":
        _say("the starting model generates with rlk's own engine, whose samples differ from vLLM's")
        job = replace(job, ("sampling",), job.sampling.model_copy(update={"engine": "auto", "lag": 0}))
    randomness.reseed(job.seed, "build")
    method = kind(job, context)
    context.steps = method.total_steps(train)
    context.fit_micro_batch(train.micro_batch_size, method.auto_micro_batch_size())
    return _UntrainedMethod(method)


class _UntrainedMethod:
    """A method that has taken no step, for an evaluation that needs more of it than its policy."""

    def __init__(self, method: Method) -> None:
        self._method, self.dataset = method, getattr(method, "dataset", None)

    def evaluate(self, split: str) -> StepOutput:
        return self._method.evaluate(split)

    def predict(self, rows: Sequence[Record]) -> Iterable[Record]:
        raise InputError("this method's model can only be scored before it is trained")


def evaluate(exported: Exported, job: Job, split: str, rows: int | None = None) -> StepOutput:
    """Score a split, or a sample of so many `rows` of it, with the random numbers of a run's evaluation."""
    if rows:
        from trainer.text.eval.sample import HasDataset, keep_a_sample

        if not isinstance(exported, HasDataset):
            raise InputError(f"--rows: the method {job.method} scores whole splits only")
        keep_a_sample(exported.dataset, split, rows)
    randomness.reseed(job.seed, "evaluate", split, 0)
    return exported.evaluate(split)


def read_rows(job: TextJob, split: str) -> Sequence[Row]:
    """Return the rows of a split in the order in which a run reads them, without loading a model."""
    randomness.reseed(job.seed, "load")  # a user's loader may shuffle
    source, own = job.source_of(split)
    return source.read_split(own)


def _context_for(job: Job, threads: int) -> Context:
    device = torch.device(hardware.choose_device(job.train.device))
    precision = hardware.choose_precision(device) if job.train.precision == "auto" else job.train.precision
    hardware.make_repeatable(device, threads, deterministic=job.train.deterministic)
    return Context(Ranks(device), DTYPES[precision], _say)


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
