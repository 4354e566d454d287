"""Decide what a changed job may keep of the run that its directory holds."""

import shlex
import shutil
from collections.abc import Sequence
from itertools import count, takewhile

from trainer.runs import checkpoints
from trainer.runs.changes import Change
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock, Pins
from trainer.spec.fields import walk
from trainer.spec.job import Job
from trainer.spec.yaml_io import dotted


def stage_of(name: str, job: Job) -> int:
    """Return the number, from 0, of the stage that a setting with a dotted name belongs to."""
    return len(job.stages()) - 1 - len(list(takewhile("first".__eq__, name.split("."))))


def unchanged_stages(refused: Sequence[Change], job: Job, old: Lock) -> int:
    """Return how many of the opening stages none of the `refused` changes touches."""
    if len(old.stages) != len(job.stages()):
        return 0
    return min(stage_of(change.name, job) for change in refused)


def later_stages(run: RunDirectory, job: Job, kept: int) -> list[RunDirectory]:
    """Return the directories of the run's stages, but for the first `kept`."""
    spared = run.stages(job)[:kept]
    return [each for each in (run, *map(RunDirectory, run.path.glob("stages/*"))) if each not in spared]


def has_work_to_lose(run: RunDirectory, stages: Sequence[RunDirectory]) -> bool:
    """Return whether any of the stages has saved something, or has trained in a run that did not fail."""
    if any(checkpoints.steps_in(stage.checkpoints) or "checkpoint" in stage.result() for stage in stages):
        return True
    return run.result().get("status") != "failed" and any(stage.result().get("step") for stage in stages)


def clear(run: RunDirectory, stages: Sequence[RunDirectory]) -> None:
    """Remove what some stages of a run have written."""
    for stage in stages:
        shutil.rmtree(run.samples if stage == run else stage.path, ignore_errors=True)
    shutil.rmtree(run.path / "tensorboard", ignore_errors=True)
    # Without its W&B id, the new job starts a curve of its own.
    for file in (run.metrics.path, run.path / "result.json", *run.control.glob("wandb*")):
        file.unlink(missing_ok=True)


def pins_to_keep(old: Lock, job: Job, kept: int, given: Pins) -> Pins:
    """Return the choices of the `kept` stages and the hub commits that still hold, over the `given` pins."""
    pins = old.pins_for(job)
    own = {name: value for name, value in pins.settings.items() if stage_of(name, job) < kept}
    pins.settings = given.settings | pins.revisions().settings | own
    return pins


def way_on(run: RunDirectory, job: Job, kept: int, refused: Sequence[Change], command: str) -> str:
    """Return the command that trains a changed job in a new directory, from any work that fits."""
    stages, depth = run.stages(job), len(job.stages()) - 1 - kept
    prefix, settings, taken = "first." * depth, [], []
    if kept and stages[kept - 1].has_export():
        settings += [f"{prefix}first=null"]
        resolved = run.resolved_stages(job)
        settings += [f"{'first.' * n}model.name={resolved[kept].model.name}" for n in range(depth + 1)]
        finished = {str(each.export.absolute()) for each in stages[:kept]}
        for n, (stage, own) in enumerate(reversed(list(zip(job.stages(), resolved, strict=True))[kept:])):
            found = ((key, value) for key, value in walk(own) if key in stage.stage_refs())
            settings += [f"{'first.' * n}{dotted(key)}={path}" for key, path in found if path in finished]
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
