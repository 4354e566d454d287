"""Decide what a changed job may keep of the run that its directory holds."""

import shlex
import shutil
from collections.abc import Sequence
from itertools import count, takewhile
from typing import Any

from trainer.errors import InputError
from trainer.runs import changes, checkpoints
from trainer.runs.changes import Change
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock, Pins, Replay
from trainer.spec.fields import replace, walk
from trainer.spec.inputs import Inputs
from trainer.spec.job import Job
from trainer.spec.sections import Extension
from trainer.spec.yaml_io import dotted


class RefusedError(InputError):
    """The run directory holds the saved work of another job."""


def differences(old: Lock, job: Job, found: Inputs) -> list[Change]:
    """Return the settings and inputs in which a job differs from a lock's."""
    found_changes = changes.between(
        changes.identity(old.asked_job(), old.inputs), changes.identity(job.to_dict(), found.hashes())
    )
    pinned = old.pins().settings  # spelling out what was settled changes nothing
    return [change for change in found_changes if (change.name, change.after) not in pinned.items()]


def claim(run: RunDirectory, job: Job) -> None:
    """Remove old records from a directory that has no lock, or refuse it if it holds saved work."""
    stages = later_stages(run, job, 0)
    if has_work_to_lose(run, stages):
        raise RefusedError(
            f"{run.path} holds saved work, but {run.lock.name} is gone, so nothing says which job it is of. "
            "Restore the lock, or choose another run directory or name; train.from_checkpoint can start "
            "that run from one of this one's checkpoints."
        )
    if run.result() or run.metrics.path.exists():
        _clear(run, stages)


def clear_changed_stages(
    job: Job, run: RunDirectory, refused: list[Change], kept: int, command: str | None
) -> None:
    """Clear all but the first `kept` stages for a changed job, or refuse it if they have saved work."""
    later = later_stages(run, job, kept)
    if has_work_to_lose(run, later):
        raise RefusedError(
            f"{run.path} holds a run of a different job:\n"
            + "".join(f"  {change}\n" for change in refused)
            + "Restore those settings to resume it, or choose another run directory or name."
            + (suggest_command(run, job, kept, refused, command) if command else "")
        )
    _clear(run, later)


def refuse_other_answers(old: Lock, replay: Replay | None, job: Job, run: RunDirectory) -> None:
    """Refuse to go on live with a replay, or the reverse. The lock could not say what such a run proves."""
    before, now = (each and each.journals for each in (old.replay, replay))
    if before != now and has_work_to_lose(run, later_stages(run, job, 0)):
        held = f"a replay of {old.replay.source}" if old.replay else "a run that is no replay"
        raise RefusedError(f"{run.path} holds {held}; choose another run directory or name")


def with_history(job: Job, old: Lock, run: RunDirectory) -> Job:
    """Record an extension in the job, so that a rerun gives the earlier steps the schedule that they had."""
    history = [Extension(**entry) for entry in old.job["train"]["extended_from"]]
    before = run.result().get("steps")
    if before and _is_longer(job, old, before):
        history.append(Extension(steps=before, at=max(checkpoints.steps_in(run.checkpoints), default=0)))
    return replace(job, ("train", "extended_from"), history)


def _is_longer(job: Job, old: Lock, steps_before: int) -> bool:
    """Say whether a job asks for more steps or epochs than the lock's job did."""
    train, was = job.train, old.job["train"]
    if train.steps is not None:
        return train.steps > max(steps_before, was["steps"] or 0)
    return was["epochs"] is not None and (train.epochs or 0) > was["epochs"]


def last_step(job: Job, old: Lock, result: dict[str, Any]) -> float:
    """Return the step at which a job ends in a run that has this result; infinity if it extends the run."""
    extended = len(job.train.extended_from) > len(old.job["train"]["extended_from"])
    return min(job.train.until or float("inf"), float("inf") if extended else result["steps"])


def refused_changes(differences: list[Change], job: Job) -> list[Change]:
    """Return those of the differences with which a run cannot be resumed."""
    extended = any(change.name.startswith("train.extended_from") for change in differences)
    changeable = job.changeable()

    def is_allowed(change: Change) -> bool:
        if change.is_among(("train.eval_every",)):
            # With `train.best`, it decides which steps compete.
            return not any(stage.train.best for stage in job.stages())
        effect = change.effect(changeable)
        if effect == "length" or change.name.startswith("train.extended_from"):
            return extended and not change.name.startswith("first.")
        return effect is not None

    return [change for change in differences if not is_allowed(change)]


def _stage_of(name: str, job: Job) -> int:
    """Return the number, from 0, of the stage that a setting with a dotted name belongs to."""
    return len(job.stages()) - 1 - len(list(takewhile("first".__eq__, name.split("."))))


def unchanged_stages(refused: Sequence[Change], job: Job, old: Lock) -> int:
    """Return how many of the opening stages none of the `refused` changes touches."""
    if len(old.stages) != len(job.stages()):
        return 0
    return min(_stage_of(change.name, job) for change in refused)


def later_stages(run: RunDirectory, job: Job, kept: int) -> list[RunDirectory]:
    """Return the directories of the run's stages, but for the first `kept`."""
    spared = run.stages(job)[:kept]
    return [each for each in (run, *map(RunDirectory, run.path.glob("stages/*"))) if each not in spared]


def has_work_to_lose(run: RunDirectory, stages: Sequence[RunDirectory]) -> bool:
    """Return whether any of the stages has saved something, or has trained in a run that did not fail."""
    if any(checkpoints.steps_in(stage.checkpoints) or "checkpoint" in stage.result() for stage in stages):
        return True
    return run.result().get("status") != "failed" and any(stage.result().get("step") for stage in stages)


def _clear(run: RunDirectory, stages: Sequence[RunDirectory]) -> None:
    """Remove what some stages of a run have written."""
    for stage in stages:
        shutil.rmtree(run.samples if stage == run else stage.path, ignore_errors=True)
    for folder in (run.path / "tensorboard", run.journal.path):
        shutil.rmtree(folder, ignore_errors=True)
    # Without its W&B id, the new job starts a curve of its own.
    for file in (run.metrics.path, run.path / "result.json", *run.control.glob("wandb*")):
        file.unlink(missing_ok=True)


def pins_to_keep(old: Lock, job: Job, kept: int, given: Pins) -> Pins:
    """Return the choices of the `kept` stages and the hub commits that still hold, over the `given` pins."""
    pins = old.pins_for(job)
    own = {name: value for name, value in pins.settings.items() if _stage_of(name, job) < kept}
    pins.settings = given.settings | pins.revisions().settings | own
    return pins


def after_finished_stages(run: RunDirectory, job: Job, kept: int) -> dict[str, str]:
    """Return the settings that put the exports of a run's first `kept` stages in those stages' place."""
    resolved, depth = run.resolved_stages(job), len(job.stages()) - 1 - kept
    settings = {"first." * depth + "first": "null"}
    settings |= {"first." * n + "model.name": str(resolved[kept].model.name) for n in range(depth + 1)}
    finished = {str(each.export.absolute()) for each in run.stages(job)[:kept]}
    for n, (stage, own) in enumerate(reversed(list(zip(job.stages(), resolved, strict=True))[kept:])):
        found = ((key, value) for key, value in walk(own) if key in stage.stage_refs())
        settings |= {"first." * n + dotted(key): path for key, path in found if path in finished}
    return settings


def suggest_command(run: RunDirectory, job: Job, kept: int, refused: Sequence[Change], command: str) -> str:
    """Return the command that trains a changed job in a new directory, from any work that fits."""
    stages, depth = run.stages(job), len(job.stages()) - 1 - kept
    prefix, settings, taken = "first." * depth, [], []
    if kept and stages[kept - 1].has_export():
        settings += [f"{name}={value}" for name, value in after_finished_stages(run, job, kept).items()]
        taken += ["the finished stages"]
    steps = checkpoints.steps_in(stages[kept].checkpoints)
    fits = not any(change.is_among(("method", "model", "optimizer.name")) for change in refused)
    # A finished stage's checkpoint leaves no step to take, unless the job has become longer.
    is_finished = stages[kept].result().get("status") == "succeeded"
    if steps and fits and (not is_finished or (job.stages()[kept].train.steps or 0) > steps[-1]):
        folder = checkpoints.folder_for(stages[kept].checkpoints, steps[-1])
        settings += [f"{prefix}train.from_checkpoint={folder}"]
        taken += [f"step {steps[-1]}"]
    here = run.path.resolve()
    fresh = next(path for n in count(2) if not (path := here.with_name(f"{here.name}-{n}")).exists())
    flags = shlex.join(["--out", str(fresh), *(word for each in settings for word in ("--set", each))])
    start = f"goes on from {' and '.join(taken)}" if taken else "starts anew"
    return f"\nThis {start} with the changed job:\n  {command} {flags}"
