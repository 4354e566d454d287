"""Find, fetch and load the model that a command names: a run's, a checkpoint's, or a job file's first."""

import dataclasses
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.cli.options import load_job
from trainer.data.notices import notify
from trainer.errors import InputError
from trainer.launch import hub
from trainer.launch.trained import Trained
from trainer.launch.untrained import Untrained
from trainer.runs import checkpoints
from trainer.runs.files import PARTIAL
from trainer.spec.fields import replace
from trainer.spec.secrets import withhold_tokens
from trainer.text.config.job import TextJob

if TYPE_CHECKING:
    from trainer.engine.method import Exported

Model = Trained | Untrained


def is_a_job_file(source: Path) -> bool:
    """Say whether an argument names a job file. A bare name means a run, even if a template has it too."""
    return source.suffix in (".yaml", ".yml") and not source.is_dir()


def find(source: Path, overrides: Sequence[str], *, stage: str | None, step: str | None, split: str) -> Model:
    """Return the model of a run or a job file, with the job that scores it on a split."""
    if not is_a_job_file(source):
        return Trained.find(source, overrides, stage=stage, step=step, split=split)
    if step is not None:
        raise InputError(f"{source} is a job file, which has no steps yet; name its run to choose a step")
    return Untrained.of(load_job(str(source), overrides), stage)


def is_a_start(model: Model) -> bool:
    """Say whether a model is the one that its stage starts from, which is loaded as the job names it."""
    return isinstance(model, Untrained) or (model.step == 0 and not has_checkpoint(model))


def has_checkpoint(trained: Trained) -> bool:
    """Say whether a run has the checkpoint of the chosen step."""
    return trained.step in checkpoints.steps_in(trained.run.checkpoints)


def to_score(model: Model, source: Path, split: str, rows: int | None) -> tuple[Model, list[str]]:
    """Return the model with its job ready to score what `--split` and `--rows` ask for, and those splits."""
    job = model.job
    if not (isinstance(job, TextJob) and job.load().samples):
        if rows or split == "train":
            raise InputError(
                f"--rows and --split train are for a method that samples completions in training, which "
                f"{job.method} does not; `rlk eval --data` scores any file"
            )
    elif split == "train":
        if job.metrics:
            notify("`metrics` are for held-out rows, so only the rewards score the split train")
        # Training rows are checked for the room that `sampling` needs, and these are decoded by `evaluation`.
        job = replace(job, ("sampling", "max_new_tokens"), job.new_tokens("val"))
        return dataclasses.replace(model, job=replace(job, ("metrics",), [])), [split]
    if splits := [each for each in job.eval_splits() if split in (each, each.partition(".")[0])]:
        return model, splits
    can_score_train = isinstance(job, TextJob) and job.load().samples
    remedy = "name a file with --data" + ", or use --split train" * can_score_train
    raise InputError(f"the job in {source} has no '{split}' data; {remedy}")


def fetch_to_score(model: Model, *, quiet: bool) -> None:
    """Download the hub models that scoring a model needs."""
    traits = model.job.export_traits()
    needs_start = traits.loading_needs_base or traits.scoring_needs_base or is_a_start(model)
    hub.fetch(model.job, quiet=quiet, skip=("first.", "data.", *(() if needs_start else ("model.",))))


def fetch_to_predict(trained: Trained, *, quiet: bool) -> None:
    """Download the hub models that a run's model needs to answer a prompt."""
    if trained.job.export_traits().loading_needs_base or is_a_start(trained):
        hub.fetch(trained.job, quiet=quiet, skip=("first.", "data.", "rewards."))


def write(trained: Trained, folder: Path) -> None:
    """Write the chosen model's files into an empty folder."""
    if trained.step is None:
        shutil.copytree(trained.run.export, folder, dirs_exist_ok=True)
        return
    from trainer.inference import export_checkpoint

    trained.use_packages()
    hub.fetch(trained.job, quiet=True, skip=("first.", "data.", "model.teacher_revision"))
    with redirect_stdout(sys.stderr):
        export_checkpoint(trained.job, trained.run, trained.step, folder, trained.precision)


@contextmanager
def export_of(trained: Trained) -> Iterator[Path]:
    """Yield the folder of the chosen model. A checkpoint is exported into a temporary one in the run."""
    if trained.step is None:
        yield trained.run.export
        return
    with tempfile.TemporaryDirectory(PARTIAL, ".export-", trained.run.path) as folder:
        write(trained, Path(folder))
        yield Path(folder)


@contextmanager
def opened(model: Model, splits: list[str]) -> Iterator["Exported"]:
    """Yield a model that is ready to predict and to evaluate `splits`, with rlk's tokens withheld meanwhile."""
    from trainer.inference import open_export, open_start

    with ExitStack() as stack:
        if isinstance(model, Untrained):
            stack.enter_context(model.with_packages())
        else:
            model.use_packages()
        if isinstance(model, Trained) and not is_a_start(model):
            folder = stack.enter_context(export_of(model))
            stack.enter_context(withhold_tokens(model.job.shared_tokens()))
            yield open_export(model.job, model.run, splits, folder, model.step)
        else:
            stack.enter_context(withhold_tokens(model.job.shared_tokens()))
            yield open_start(model.job, splits)
