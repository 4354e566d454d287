"""Find a model that a run has trained, and the job to use it with: a stage's export, or a checkpoint."""

import dataclasses
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer import methods
from trainer.errors import InputError, suggest
from trainer.runs import checkpoints
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock, value_at
from trainer.spec import inputs, loading
from trainer.spec.fields import Ref, map_refs, replace
from trainer.spec.job import Job


@dataclass(frozen=True)
class Trained:
    """One stage of a run. `step` is that of the checkpoint to use, or None for the export.

    Step 0 is the model that the stage started from, which needs no checkpoint.
    """

    job: Job
    run: RunDirectory  # the stage's own directory
    step: int | None
    packages: Path
    precision: str  # what the stage has trained in

    @classmethod
    def find(
        cls,
        folder: Path,
        overrides: Sequence[str] = (),
        *,
        stage: str | None = None,
        step: str | int | None = None,
        split: str | None = None,
        anew: bool = False,
    ) -> "Trained":
        """Read a run's lock. A fetched run may lack large inputs, so only those of `split` must be there.

        With `anew`, the export's own checkpoint takes its place, so that it can be written in another way.
        """
        run = RunDirectory.named(folder)
        lock = Lock.read(run.lock).with_defaults(methods.SCHEMAS, run.lock)
        number = stage_number(lock, stage)
        prefix = "first." * (len(lock.stages) - 1 - number)

        def resolved(only: Sequence[str]) -> Job:
            document = loading.from_dict(lock.asked_job(), str(run.lock), run.path.absolute())
            own = [prefix + each for each in overrides]
            return loading.resolve(document, own, methods.SCHEMAS, only=tuple(prefix + each for each in only))

        def kept(key: object, ref: Ref) -> str:
            """Name the run's copy of a small input by its path. A model's stored name looks like a hub id."""
            return str(run.path.absolute() / ref) if ref.startswith(f"{inputs.FOLDER}/") else ref

        whole = resolved(resolved(()).stages()[number].inputs_to_evaluate(split) if split else ())
        whole = map_refs(lock.pins_for(whole).lasting().apply(whole), kept)
        job, own = run.resolved_stages(whole)[number], run.stages(whole)[number]
        if prefix:  # its directory has no stages of its own
            job = replace(job, ("first",), None)
        precision = value_at(lock.job, f"{prefix}train.precision").replace("auto", "fp32")
        checkpoint = checkpoint_to_use(own, step, anew=anew)
        if checkpoint is None:
            own.check_export()
        return cls(job, own, checkpoint, run.packages, precision)

    def reading_images(self) -> "Trained":
        """Return the model as one that is given images, even if it was trained on text alone."""
        if not getattr(self.job, "may_read_images", False):
            raise InputError(f"the model of {self.job.method} is given no images")
        return dataclasses.replace(self, job=replace(self.job, ("model", "images"), True))

    def use_packages(self) -> None:
        """Make the job's `requirements` importable."""
        if self.packages.is_dir():
            sys.path.insert(0, str(self.packages))


def stage_number(lock: Lock, name: str | None) -> int:
    """Return the place among a lock's stages of the one that `--stage` names; by default, of the last."""
    names = lock.titles()
    found = [n for n, stage in enumerate(lock.stages) if name in (None, stage.method, names[n], str(n + 1))]
    if not found:
        raise InputError(f"--stage: the run has no stage '{name}'; {suggest(str(name), names)}")
    return found[-1]


def checkpoint_to_use(run: RunDirectory, asked: str | int | None, *, anew: bool) -> int | None:
    """Return the step of the checkpoint that `--step` asks for, or None if the run's export serves."""
    result, saved = run.result(), checkpoints.steps_in(run.checkpoints)
    choices = f"--step takes a checkpoint of the steps {', '.join(map(str, saved))}" if saved else ""
    if not choices and any(run.path.glob("stages/*")) and not result.get("step"):
        choices = "--stage chooses an earlier stage"
    exported = result.get("exported_step") if run.is_finished() else None
    asked = exported if anew and asked is None else asked
    if asked is None:
        if result.get("status") == "succeeded" and not run.has_export():
            raise InputError(f"{run.export} is gone; the command that trained the run exports it again")
        if not run.export.is_dir():
            problem = f"the run in {run.path} has no export yet: it is {result.get('status', 'not started')}"
            raise InputError("; ".join(filter(None, [problem, choices])))
        return None
    if asked != "last" and not str(asked).isdecimal():
        raise InputError(f"--step: expected a number or `last`, got '{asked}'")
    step = max(saved, default=result.get("checkpoint")) if asked == "last" else int(asked)
    if step is not None and step == exported and not anew:
        return None
    if step not in saved and step != 0:
        if (run.path / ".fetched").exists():
            choices += "; " * bool(choices) + "--cluster uses those that are on the cluster"
        remedy = choices or "it has saved none"
        raise InputError(f"--step {asked}: {run.path} has no such checkpoint; {remedy}")
    return step
