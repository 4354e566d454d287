"""Get a run directory ready: for a first start, a resume or an extension."""

import dataclasses
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from trainer import methods
from trainer.errors import InputError, require
from trainer.launch import hub, mending, requirements, upgrade
from trainer.launch.inputs import write_inputs
from trainer.runs import changes, checkpoints, files
from trainer.runs.control.inputs import remember, stamps_of
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import PLANNED, Lock, Origin, Pins, Results, method_title, value_at
from trainer.runs.provenance import origin_of
from trainer.runs.reporting.console import Console
from trainer.spec import inputs, refs, yaml_io
from trainer.spec.fields import ModelRef, Ref, replace, walk
from trainer.spec.job import Job
from trainer.spec.sections import Extension
from trainer.usercode.settings import check_functions


class RefusedError(InputError):
    """The directory holds another job's run."""


@dataclass(frozen=True)
class Launch:
    """A job to start, with where it came from and the choices that an earlier run of it pinned."""

    job: Job
    origin: Origin = field(default_factory=Origin)
    pins: Pins = field(default_factory=Pins)
    # What the user typed, without `--out`, for a message that builds on it; None in a pod.
    command: str | None = "rlk run JOB"

    @classmethod
    def of(cls, job: Job, command: str = "rlk run JOB") -> "Launch":
        """Return the launch of a job that the user has loaded on this machine."""
        origin = origin_of(inputs.Inputs(job))
        origin.typed = job._typed
        return cls(job, origin, command=command)


def check(job: Job) -> None:
    """Refuse a job whose inputs are missing or bad, without touching the run directory."""
    for key, ref in walk(job):
        if isinstance(ref, Ref) and refs.is_remote(ref):
            raise InputError(
                f"{yaml_io.dotted(key)}: '{ref}' is not on this machine; only `rlk submit` can use it"
            )
    for stage in job.stages():
        hub.with_retries(partial(checked_data, stage))
        if "tensorboard" in stage.report_to:
            require("tensorboard", "tensorboard", "report_to: tensorboard")


def checked_data(stage: Job) -> Mapping[str, Sequence[Mapping[str, Any]]]:
    """Return the rows of each of a stage's splits, or refuse a stage that needs more than they hold."""
    if (best := stage.train.best) and best.split not in stage.eval_splits():
        title = method_title(stage.to_dict())
        raise InputError(f"train.best: the stage {title} has no data for the split '{best.split}'")
    check_functions(stage, data := stage.read_data())
    return data


def at_its_commits(launch: Launch, run: RunDirectory | None) -> Job:
    """Return the job with the hub commits that its run has pinned, so that checking it needs no hub."""
    job, pins = launch.job, launch.pins
    if run and run.lock.is_file():
        old = Lock.read(run.lock).with_defaults(methods.SCHEMAS, run.lock)
        job, pins = upgrade.as_it_was_started(job, launch.origin.typed, old)[0], old.pins_for(job)
    return pins.revisions().apply(job)


def prepare(launch: Launch, run: RunDirectory, console: Console) -> bool:
    """Write the job, its inputs and its lock into the run directory, and fetch what the job needs.

    Returns False if the run has already finished. Raises `RefusedError` if the directory holds saved work of
    a different job. Stages that a change does not touch are kept, if the later ones have saved nothing.
    """
    old = Lock.read(run.lock).with_defaults(methods.SCHEMAS, run.lock) if run.lock.exists() else None
    launch = _across_releases(launch, old, run, console) if old else launch
    job, stamps, found = launch.job, stamps_of(launch.job, run), inputs.Inputs(launch.job)
    pins, stages = (old.pins_on_resume(job), old.stages) if old else (launch.pins, [])
    if old is None:
        _claim(run, job)
    else:
        job = _with_history(job, old, run)
        if refused := _refused(_differences(old, job, found), job):
            job, kept = launch.job, mending.unchanged_stages(refused, job, old)
            _make_way(launch, run, refused, kept)
            if kept:
                console.say(f"the job has changed from stage {kept + 1} on, so the stages before it are kept")
                pins, stages = mending.pins_to_keep(old, job, kept, launch.pins), stages[:kept]
            else:
                console.say("the earlier job in this directory saved nothing, so the new one takes its place")
                shutil.rmtree(run.packages, ignore_errors=True)
                run.lock.unlink()
                pins, stages = launch.pins, []
        elif (result := run.result()).get("status") == "succeeded":
            if not run.has_export():
                console.say(f"{run.export} is gone, so the model is exported again")
            elif run.has_damaged_export():
                console.say(f"{run.export} is damaged, so the model is exported again")
            elif result["step"] >= _last_step(job, old, result):
                return False
    if old and stages:
        pins.settings = _sizes_in_use(old, job, run) | pins.settings
    for _, ref in walk(job):
        if isinstance(ref, ModelRef) and Path(ref).is_absolute():
            other = RunDirectory(Path(ref).parent)
            if other.export == Path(ref):
                other.check_export()
    run.update_result(status="running", error=None, exit_code=None)
    lock = _lock_for(launch, job, found, pins, stages)
    for name, commit in hub.fetch(lock.pins().apply(job), quiet=not console.stream.isatty()).items():
        lock.settle(name, commit)
    if wanted := [requirement for stage in job.stages() for requirement in stage.requirements]:
        lock.requirements = requirements.install(run, wanted, lock.requirements)
    write_inputs(run, lock, job, found)
    files.write_text(run.job, yaml_io.dump(lock.asked_job()))
    remember(run, stamps)
    lock.write(run.lock)
    return True


def _sizes_in_use(old: Lock, job: Job, run: RunDirectory) -> dict[str, Any]:
    """Return the sizes that a run's job once spelt out, in each stage that has saved work with them."""
    sizes: dict[str, Any] = {}
    for depth, stage in enumerate(reversed(run.stages(job))):
        if checkpoints.steps_in(stage.checkpoints) or stage.is_finished():
            names = ("first." * depth + name for name in PLANNED)
            sizes |= {name: value_at(old.job, name) for name in names if name not in old.asked}
    return {name: value for name, value in sizes.items() if value not in (None, "auto")}


def _differences(old: Lock, job: Job, found: inputs.Inputs) -> list[changes.Change]:
    differences = changes.between(
        changes.identity(old.asked_job(), old.inputs), changes.identity(job.to_dict(), found.hashes())
    )
    pinned = old.pins().settings  # spelling out what was settled changes nothing
    return [change for change in differences if (change.name, change.after) not in pinned.items()]


def _across_releases(launch: Launch, old: Lock, run: RunDirectory, console: Console) -> Launch:
    """Keep a saved run's values for settings that a release has changed, if nothing else is in the way."""
    job, kept = upgrade.as_it_was_started(launch.job, launch.origin.typed, old)
    if not kept or not mending.has_work_to_lose(run, mending.later_stages(run, job, 0)):
        return launch
    extended = _with_history(job, old, run)
    if _refused(_differences(old, extended, inputs.Inputs(job)), extended):
        return launch
    console.say(f"the run keeps the values that it was started with for {', '.join(kept)}")
    return dataclasses.replace(launch, job=job)


def _claim(run: RunDirectory, job: Job) -> None:
    """Empty a directory that has no lock of an earlier job's records, or refuse it if there is saved work."""
    stages = mending.later_stages(run, job, 0)
    if mending.has_work_to_lose(run, stages):
        raise RefusedError(
            f"{run.path} holds saved work, but {run.lock.name} is gone, so nothing says which job it is of. "
            "Restore the lock, or choose another run directory or name; train.from_checkpoint can start "
            "that run from one of this one's checkpoints."
        )
    if run.result() or run.metrics.path.exists():
        mending.clear(run, stages)


def _make_way(launch: Launch, run: RunDirectory, refused: list[changes.Change], kept: int) -> None:
    """Clear all but the first `kept` stages for a changed job, or refuse it if they have saved work."""
    later = mending.later_stages(run, launch.job, kept)
    if mending.has_work_to_lose(run, later):
        raise RefusedError(
            f"{run.path} holds a run of a different job:\n"
            + "".join(f"  {change}\n" for change in refused)
            + "Restore those settings to resume it, or choose another run directory or name."
            + (mending.way_on(run, launch.job, kept, refused, launch.command) if launch.command else "")
        )
    mending.clear(run, later)


def _lock_for(launch: Launch, job: Job, found: inputs.Inputs, pins: Pins, stages: list[Results]) -> Lock:
    lock = Lock(
        job=found.portable(job).to_dict(),
        ranks=pins.ranks,
        requirements=pins.requirements,
        changeable=job.changeable(),
        inputs=found.hashes(),
        origin=launch.origin,
        stages=[*stages, *(Results(method=stage.method) for stage in job.stages()[len(stages) :])],
    )
    for results in lock.stages:
        results.plugin = methods.plugin_of(results.method)
    for name, value in pins.settings.items():
        if name.endswith("revision") or value_at(lock.job, name) == "auto":
            lock.settle(name, value)
    for name, path in found.small_files().items():
        lock.embed(name, path.read_bytes())
    return lock


def _with_history(job: Job, old: Lock, run: RunDirectory) -> Job:
    """Record an extension in the job, so that a rerun gives the earlier steps the schedule that they had."""
    history = [Extension(**entry) for entry in old.job["train"]["extended_from"]]
    before = run.result().get("steps")
    if before and _is_longer(job, old, before):
        history.append(Extension(steps=before, at=max(checkpoints.steps_in(run.checkpoints), default=0)))
    return replace(job, ("train", "extended_from"), history)


def _is_longer(job: Job, old: Lock, steps_before: int) -> bool:
    train, was = job.train, old.job["train"]
    if train.steps is not None:
        return train.steps > max(steps_before, was["steps"] or 0)
    return was["epochs"] is not None and (train.epochs or 0) > was["epochs"]


def _last_step(job: Job, old: Lock, result: dict[str, Any]) -> float:
    extended = len(job.train.extended_from) > len(old.job["train"]["extended_from"])
    return min(job.train.until or float("inf"), float("inf") if extended else result["steps"])


def _refused(differences: list[changes.Change], job: Job) -> list[changes.Change]:
    extended = any(change.name.startswith("train.extended_from") for change in differences)
    changeable = job.changeable()

    def is_allowed(change: changes.Change) -> bool:
        if change.is_among(("train.eval_every",)):
            return not any(
                stage.train.best for stage in job.stages()
            )  # otherwise it decides which steps compete
        effect = change.effect(changeable)
        if effect == "length" or change.name.startswith("train.extended_from"):
            return extended and not change.name.startswith("first.")
        return effect is not None

    return [change for change in differences if not is_allowed(change)]
