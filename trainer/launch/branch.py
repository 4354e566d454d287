"""Turn a run and one of its steps into the launch of a branch, which goes on from there with changes."""

import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer import methods
from trainer.errors import InputError
from trainer.launch import job_changes
from trainer.launch.prepare import Launch
from trainer.launch.rerun import CHECKPOINT, launch_from
from trainer.launch.submission import VOLUME, run_folder
from trainer.runs import changes, checkpoints, files
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock, Parent, value_at
from trainer.spec import loading, refs
from trainer.spec.fields import FileRef, replace
from trainer.spec.inputs import Inputs, hash_json
from trainer.spec.job import Job
from trainer.spec.layers import parse_override
from trainer.spec.yaml_io import dotted
from trainer.text.config.job import TextJob

# The checkpoint has settled these: it holds the weights, and the state of one optimiser for them.
_OF_THE_MODEL = ("model.name", "model.weights", "model.lora", "model.trainable_layers")
_OF_THE_CHECKPOINT = ("method", "first", "optimizer.name", CHECKPOINT, *_OF_THE_MODEL)


@dataclass(frozen=True)
class Branch:
    """A new run that goes on from a checkpoint of the last stage of its parent."""

    lock: Lock  # the parent's
    lock_path: Path
    run: RunDirectory  # the parent's; for a cluster run, as a pod sees it
    parent: Parent
    overrides: Sequence[str]
    steps: int | None  # how many to take, if not all that are left
    out: Path | None
    is_on_the_volume: bool

    @classmethod
    def of(
        cls,
        lock: Lock,
        lock_path: Path,
        step: str,
        overrides: Sequence[str],
        steps: int | None,
        out: Path | None,
        on_the_volume: Sequence[int] | None = None,
    ) -> "Branch":
        """Check the step and the overrides of a branch.

        For a cluster run, `lock_path` is its name, and `on_the_volume` has steps of its checkpoints.
        """
        if step != "last" and not step.isdecimal():
            raise InputError(f"--from-step: expected a number or `last`, got '{step}'")
        _refuse_settled(overrides)
        is_here = on_the_volume is None
        run = RunDirectory(lock_path.resolve().parent if is_here else run_folder(str(lock_path)))
        saved = checkpoints.steps_in(run.checkpoints) if on_the_volume is None else on_the_volume
        parent = Parent(name=run.path.name, step=max(saved, default=0) if step == "last" else int(step))
        branch = cls(lock, lock_path, run, parent, overrides, steps, out, not is_here)
        if out and out.resolve() == run.path:
            raise InputError(f"--out: {out} is the run itself, and a branch needs a directory of its own")
        if parent.step not in saved and not (is_here and branch._own_checkpoint.is_dir()):
            known = f"it has those of the steps {', '.join(map(str, saved))}" if saved else "it has none here"
            known = known if is_here or not saved else f"its newest is that of step {saved[-1]}"
            raise InputError(
                f"--from-step {step}: {parent.name} has no such checkpoint; {known}. "
                "train.save_every and train.keep_last say which are kept"
            )
        return branch

    @property
    def name(self) -> str:
        """Its default name, which follows from the command, so that the same command resumes it."""
        return f"{self.parent.name[:25]}-from-{self.parent.step}-{hash_json(list(self.overrides))[:6]}"

    @property
    def folder(self) -> Path:
        """Its run directory on this machine."""
        return self.out or refs.RUNS_FOLDER / self.name

    def launch(self, scratch: Path, say: Callable[[str], None], *, current_inputs: bool) -> Launch:
        """Return the parent's job with the overrides, from the checkpoint on, and say what has changed."""
        start = checkpoints.folder_for(self.run.checkpoints, self.parent.step)
        is_pruned = not (self.is_on_the_volume or start.is_dir())
        own = self._without_earlier_stages(scratch)
        own[CHECKPOINT] = json.dumps(self._ref(self._own_checkpoint if is_pruned else start))
        own |= {"train.until": str(self.parent.step + self.steps)} if self.steps else {}
        given = [*(f"{name}={value}" for name, value in own.items()), *self.overrides]
        launch = launch_from(self.lock, self.lock_path, scratch, given, current_inputs=current_inputs)
        if is_pruned or self.is_on_the_volume:
            launch.origin.sources[CHECKPOINT] = self._ref(start)
        launch.origin.parent = self.parent
        self._refuse_without_steps(launch.job)
        changed = [
            each
            for each in self._changes(launch.job)
            if not (each.name.startswith("first.") or each.is_among(tuple(own)))
        ]
        _refuse_undone(launch.job, changed)
        what = "; ".join(map(str, changed)) or "no change"
        say(f"branching from {self.parent.name} at step {self.parent.step}, with {what}")
        if any(each.is_among(("seed", "train.batch_size")) for each in changed):
            say("warning: the seed and the batch size decide the rows and the noise, so those differ too")
        return launch

    def with_own_checkpoint(self, launch: Launch) -> Launch:
        """Link the checkpoint into the branch's directory, since the parent may prune it before a restart."""
        given, own = Path(str(launch.job.train.from_checkpoint)), self._own_checkpoint
        if not own.is_dir():
            (run := RunDirectory(self.folder)).check_is_a_run_or_empty()
            if run.lock.exists():
                raise InputError(f"{self.folder} holds another run; choose another --out")
            with files.atomic_directory(own) as folder:
                shutil.copytree(given, folder, copy_function=_link_or_copy, dirs_exist_ok=True)
        if len({hash_json(files.read_json(each / checkpoints.MANIFEST)) for each in (given, own)}) > 1:
            raise InputError(f"{self.folder} holds a branch of another run; choose another --out")
        return dataclasses.replace(
            launch, job=replace(launch.job, ("train", "from_checkpoint"), FileRef(own))
        )

    @property
    def _own_checkpoint(self) -> Path:
        return checkpoints.folder_for(
            RunDirectory(self.folder.absolute()).parent_checkpoints, self.parent.step
        )

    def _ref(self, path: Path | str) -> str:
        """Return how a job names a path, which may lie on a cluster's volume."""
        is_remote = self.is_on_the_volume and Path(path).is_relative_to(VOLUME)
        return f"{refs.ON_VOLUME}{Path(path).relative_to(VOLUME)}" if is_remote else str(path)

    def _without_earlier_stages(self, scratch: Path) -> dict[str, str]:
        """Return the settings, as YAML, that take the earlier stages' exports and do not train them again."""
        if not (earlier := len(self.lock.stages) - 1):
            return {}
        document = loading.from_dict(self.lock.asked_job(), str(self.lock_path), scratch)
        job = loading.resolve(document, (), methods.SCHEMAS, only=())
        settings = job_changes.after_finished_stages(self.run, job, earlier)
        return {
            name: value if name == "first" else json.dumps(self._ref(value))
            for name, value in settings.items()
            if name == "first" or value != value_at(job.to_dict(), name)
        }

    def _changes(self, job: Job) -> list[changes.Change]:
        """Return the settings and inputs in which the branch differs from its parent."""
        job = replace(job, ("train", "from_checkpoint"), None)  # hashing it would take long
        found = job_changes.differences(self.lock, job, Inputs(job))
        # A file on a cluster's volume has a hash in the lock, and none here.
        return [each for each in found if not str(each.after).startswith((refs.ON_VOLUME, refs.OF_RUN))]

    def _refuse_without_steps(self, job: Job) -> None:
        train, step = job.train, self.parent.step
        is_as_long = train.epochs is not None and train.epochs == self.lock.job["train"]["epochs"]
        steps = train.steps or (self.run.result().get("steps") if is_as_long else None)
        for name, last in (("train.steps", steps), ("train.until", train.until)):
            if last is not None and last <= step:
                raise InputError(
                    f"--from-step: the job ends at step {last}, so no step is left after {step}; "
                    f"choose an earlier one, or raise {name} with --set"
                )


def _refuse_settled(overrides: Sequence[str]) -> None:
    """Refuse an override that the checkpoint would undo, or would not fit."""
    for key, given in map(parse_override, overrides):
        for name in [dotted(key), *dict(changes.flatten(given.value, dotted(key)))]:
            if any(f"{name}.".startswith(f"{each}.") for each in _OF_THE_CHECKPOINT):
                raise InputError(
                    f"--set {name}: the checkpoint has settled that, so a branch cannot change it; "
                    "without --from-step the job is run anew"
                )


def _refuse_undone(job: Job, changed: Sequence[changes.Change]) -> None:
    """Refuse a change that the checkpoint's state would undo, or that needs state which it lacks."""
    for change in changed:
        if change.name == "algorithm.kl_coef" and job.to_dict()["algorithm"].get("kl_target"):
            raise InputError(
                "algorithm.kl_coef: with a kl_target the checkpoint holds the coefficient, so this would "
                "have no effect; change algorithm.kl_target, or set it to null"
            )
        overlaps = change.name == "sampling.lag" and isinstance(job, TextJob) and job.sampling.overlaps
        if overlaps and not change.before:
            raise InputError("sampling.lag: the checkpoint lacks the older weights that a lag samples from")


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, target)
