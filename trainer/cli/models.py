"""Find, fetch and load the model that a command names: a run's, a checkpoint's, or a job file's first."""

import dataclasses
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from trainer.cli.options import load_job
from trainer.data.notices import notify
from trainer.errors import InputError
from trainer.launch import hub
from trainer.launch.trained import Trained
from trainer.launch.untrained import Untrained
from trainer.runs import checkpoints
from trainer.runs.files import PARTIAL
from trainer.spec.fields import replace
from trainer.spec.job import Job
from trainer.spec.secrets import withhold_tokens
from trainer.text.config.job import TextJob

if TYPE_CHECKING:
    from trainer.engine.method import Exported

Model = Trained | Untrained

# So many training rows stand in for a missing validation set; or this share, if the method does not sample.
_TRAINING_ROWS = 256
_TRAINING_SHARE = 0.1


def is_a_job_file(source: Path) -> bool:
    """Say whether an argument names a job file. A bare name means a run, even if a template has it too."""
    return source.suffix in (".yaml", ".yml") and not source.is_dir()


def find(
    source: Path, overrides: Sequence[str], *, stage: str | None, step: str | None, split: str | None
) -> Model:
    """Return the model of a run or a job file, with the job that scores it on a split."""
    if not is_a_job_file(source):
        return Trained.find(source, overrides, stage=stage, step=step, split=split)
    if step is not None:
        raise InputError(f"{source} is a job file, which has no steps yet; name its run to choose a step")
    return Untrained.of(load_job(str(source), overrides), stage)


def data_setting(
    source: Path, overrides: Sequence[str], stage: str | None, step: str | None, split: str
) -> str:
    """Return the setting that holds a split's rows, which in a mixture belongs to one of its sources."""
    job = find(source, overrides, stage=stage, step=step, split=None).job
    if not (isinstance(job, TextJob) and job.data.mix):
        return f"data.{split}"
    kind, _, name = split.partition(".")
    if name not in job.data.mix:
        choices = " or ".join(f"{kind}.{each}" for each in job.data.mix)
        raise InputError(
            f"--data: say which source's rewards and tools score the file, with --split {choices}"
        )
    return f"data.mix.{name}.{kind}"


def is_a_start(model: Model) -> bool:
    """Say whether a model is the one that its stage starts from, which is loaded as the job names it."""
    return isinstance(model, Untrained) or (model.step == 0 and not has_checkpoint(model))


def has_checkpoint(trained: Trained) -> bool:
    """Say whether a run has the checkpoint of the chosen step."""
    return trained.step in checkpoints.steps_in(trained.run.checkpoints)


def to_score(model: Model, source: Path, split: str, rows: int | None) -> tuple[Model, list[str]]:
    """Return the model with its job ready to score what `--split` and `--rows` ask for, and those splits."""
    job, is_training = model.job, split.partition(".")[0] == "train"
    known = job.eval_splits()
    if _samples(job):
        known += _training_splits(job).values()
    elif rows or is_training:
        raise InputError(
            f"--rows and --split train are for a method that samples completions in training, which "
            f"{job.method} does not; `rlk eval --data` scores any file"
        )
    if not (splits := [each for each in known if split in (each, each.partition(".")[0])]):
        others = f", or use --split {' or '.join(known)}" if known else ""
        raise InputError(
            f"the job in {source} has no '{split}' data; name a file with `rlk eval --data`{others}"
        )
    if isinstance(job, TextJob) and split in ("val", "test"):
        for name in (each for each in job.data.mix if f"{split}.{each}" not in splits):
            notify(f"the source {name} has no {split} rows, so it is not scored")
    return _for_training_rows(model, splits) if is_training else model, splits


def to_score_at_the_start(
    model: Untrained, source: Path, rows: int | None
) -> tuple[Model, dict[str, int | None]]:
    """Return what scores a job file by default: each source's validation rows, or else some training rows.

    Each split comes with the number of its rows to score, or None for all.
    """
    job = model.job
    lacking = _without_validation(job) if isinstance(job, TextJob) else []
    for name in lacking:
        amount = f"at most {rows or _TRAINING_ROWS}" if _samples(job) else f"{_TRAINING_SHARE:.0%}"
        owner = f"the source {name}" if name else "the job"
        notify(f"{owner} has no validation set, so this scores {amount} of its training rows")
    if lacking and _samples(job):
        held_out = {each: rows for each in job.eval_splits() if each.partition(".")[0] == "val"}
        counts = held_out | {_training_splits(job)[name]: rows or _TRAINING_ROWS for name in lacking}
        return _for_training_rows(model, counts), counts
    for name in lacking:
        job = replace(job, ("data", "mix", name, "val") if name else ("data", "val"), _TRAINING_SHARE)
    ready, splits = to_score(Untrained(job), source, "val", rows)
    return ready, dict.fromkeys(splits, rows)


def _samples(job: Job) -> TypeGuard[TextJob]:
    return isinstance(job, TextJob) and job.load().samples


def _training_splits(job: TextJob) -> dict[str | None, str]:
    return {name: f"train.{name}" if name else "train" for name in job.sources()}


def _without_validation(job: TextJob) -> list[str | None]:
    return [name for name, each in job.sources().items() if each.data.val is None]


def _for_training_rows(model: Model, splits: Iterable[str]) -> Model:
    """Return a model whose job scores training rows, which have only been checked for the rewards."""
    job = model.job
    assert isinstance(job, TextJob)
    for split in splits:
        job.source_of(split)[0].check_scorable("val", [])  # it must be clear which samples pass
    if job.metrics:
        notify("`metrics` are for held-out rows, so with training rows only the rewards are computed")
    # Training rows are checked for the room that `sampling` needs, and these are decoded by `evaluation`.
    job = replace(job, ("sampling", "max_new_tokens"), job.new_tokens("val"))
    return dataclasses.replace(model, job=replace(job, ("metrics",), []))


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
def users_code(model: Model) -> Iterator[None]:
    """Make the job's `requirements` importable, and withhold rlk's tokens from the user's code."""
    with ExitStack() as stack:
        if isinstance(model, Untrained):
            stack.enter_context(model.with_packages())
        else:
            model.use_packages()
        stack.enter_context(withhold_tokens(model.job.shared_tokens()))
        yield


@contextmanager
def opened(model: Model, splits: list[str]) -> Iterator["Exported"]:
    """Yield a model that is ready to predict and to evaluate `splits`."""
    from trainer.inference import open_export, open_start

    if isinstance(model, Trained) and not is_a_start(model):
        with export_of(model) as folder, users_code(model):
            yield open_export(model.job, model.run, splits, folder, model.step)
    else:
        with users_code(model):
            yield open_start(model.job, splits)
