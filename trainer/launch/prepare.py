"""Get a run directory ready: for a first start, a resume or an extension."""

import dataclasses
import json
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from trainer import methods
from trainer.data.gym import source as gym
from trainer.data.indexed import joined
from trainer.data.notices import notify
from trainer.errors import InputError, require
from trainer.launch import hub, job_changes, upgrade
from trainer.runs import checkpoints, files
from trainer.runs.control.input_files import remember, stamps_of, write_inputs
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import PLANNED, RETIRED, Lock, Origin, Pins, Replay, Results, method_title, value_at
from trainer.runs.provenance import origin_of
from trainer.runs.reporting.console import Console
from trainer.spec import inputs, refs, yaml_io
from trainer.spec.fields import ModelRef, Ref, walk
from trainer.spec.job import Job
from trainer.usercode.settings import check_functions

T = TypeVar("T")


@dataclass(frozen=True)
class Launch:
    """A job to start, with where it came from and the choices that an earlier run of it pinned."""

    job: Job
    origin: Origin = field(default_factory=Origin)
    pins: Pins = field(default_factory=Pins)
    # What the user typed, without `--out`, for a message that builds on it; None in a pod.
    command: str | None = "rlk run JOB"
    replay: Replay | None = None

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
    for name in (name for name in job._typed or () if name.endswith(RETIRED)):
        notify(f"{name} no longer has any effect; remove it from the job")
    for stage in job.stages():
        hub.with_retries(partial(checked_data, stage))
        if "tensorboard" in stage.report_to:
            require("tensorboard", "tensorboard", "report_to: tensorboard")


def checked_data(stage: Job) -> Mapping[str, Sequence[Mapping[str, Any]]]:
    """Return the rows of each of a stage's splits, or refuse a stage that needs more than they hold."""
    if (best := stage.train.best) and best.split not in stage.eval_splits():
        title = method_title(stage.to_dict())
        raise InputError(f"train.best: the stage {title} has no data for the split '{best.split}'")
    data = stage.read_data()
    for name, source in stage.sources().items():
        check_functions(source, splits_of(data, name))
    return data


def splits_of(data: Mapping[str, T], source: str | None) -> dict[str, T]:
    """Return the splits of one source of a mixture, under the names that they have in it."""
    named = ((*split.partition("."), rows) for split, rows in data.items())
    return {own: rows for own, _, name, rows in named if name == source} if source else dict(data)


def training_rows(data: Mapping[str, Sequence[T]]) -> Sequence[T] | None:
    """Return the training rows of all sources, or None if none could be read."""
    return joined([rows for split, rows in data.items() if split.partition(".")[0] == "train"]) or None


def at_its_commits(launch: Launch, run: RunDirectory | None) -> Job:
    """Return the job with the hub commits that its run has pinned, so that checking it needs no hub."""
    job, pins = with_its_pins(launch, run)
    return pins.revisions().apply(job)


def with_its_pins(launch: Launch, run: RunDirectory | None) -> tuple[Job, Pins]:
    """Return the job as its run was started, if it was, and the pins that hold for it."""
    job, pins = launch.job, launch.pins
    if run and run.lock.is_file():
        old = Lock.read(run.lock).with_defaults(methods.SCHEMAS, run.lock)
        job, pins = upgrade.as_it_was_started(job, launch.origin.typed, old)[0], old.pins_for(job)
    return job, pins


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
        job_changes.claim(run, job)
    else:
        job_changes.refuse_other_answers(old, launch.replay, job, run)
        job = job_changes.with_history(job, old, run)
        if refused := job_changes.refused_changes(job_changes.differences(old, job, found), job):
            job, kept = launch.job, job_changes.unchanged_stages(refused, job, old)
            job_changes.clear_changed_stages(job, run, refused, kept, launch.command)
            if kept:
                console.say(f"the job has changed from stage {kept + 1} on, so the stages before it are kept")
                pins, stages = job_changes.pins_to_keep(old, job, kept, launch.pins), stages[:kept]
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
            elif result["step"] >= job_changes.last_step(job, old, result):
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
    pinned = lock.pins().apply(job)
    revisions = hub.fetch(pinned, quiet=not console.stream.isatty()) | gym.revisions(pinned)
    for name, revision in revisions.items():
        lock.settle(name, revision)
    if wanted := [requirement for stage in job.stages() for requirement in stage.requirements]:
        lock.requirements = install_requirements(run, wanted, lock.requirements)
    write_inputs(run, lock, job, found)
    files.write_text(run.job, yaml_io.dump(lock.asked_job()))
    remember(run, stamps)
    lock.write(run.lock)
    return True


def _sizes_in_use(old: Lock, job: Job, run: RunDirectory) -> dict[str, Any]:
    """Return the planner's settings that the lock's job gave by hand, for each stage with saved work."""
    sizes: dict[str, Any] = {}
    for depth, stage in enumerate(reversed(run.stages(job))):
        if checkpoints.steps_in(stage.checkpoints) or stage.is_finished():
            names = ("first." * depth + name for name in PLANNED)
            sizes |= {name: value_at(old.job, name) for name in names if name not in old.asked}
    return {name: value for name, value in sizes.items() if value not in (None, "auto")}


def _across_releases(launch: Launch, old: Lock, run: RunDirectory, console: Console) -> Launch:
    """Give a job the run's values for settings that a release has changed, if that lets it resume."""
    job, kept = upgrade.as_it_was_started(launch.job, launch.origin.typed, old)
    if not kept or not job_changes.has_work_to_lose(run, job_changes.later_stages(run, job, 0)):
        return launch
    extended = job_changes.with_history(job, old, run)
    if job_changes.refused_changes(job_changes.differences(old, extended, inputs.Inputs(job)), extended):
        return launch
    console.say(f"the run keeps the values that it was started with for {', '.join(kept)}")
    if old.origin.typed is None:  # the tables also keep values that were typed, so later starts need them too
        launch = dataclasses.replace(launch, origin=launch.origin.model_copy(update={"typed": None}))
    return dataclasses.replace(launch, job=job)


def _lock_for(launch: Launch, job: Job, found: inputs.Inputs, pins: Pins, stages: list[Results]) -> Lock:
    """Return the lock of a start, with the pinned choices and the results of the stages that are kept."""
    lock = Lock(
        job=found.portable(job).to_dict(),
        ranks=pins.ranks,
        requirements=pins.requirements,
        changeable=job.changeable(),
        inputs=found.hashes(),
        origin=launch.origin,
        replay=launch.replay,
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


def install_requirements(run: RunDirectory, wanted: Sequence[str], pinned: list[str] | None) -> list[str]:
    """Install the requirements that the environment lacks, and return their exact versions.

    `pinned` is what an earlier start returned. If it is given, nothing is resolved again.
    """
    if pinned is None:
        # `--target` alone would ignore what is installed, and might fetch a second torch.
        report = json.loads(_pip("--dry-run", "--report", "-", "--", *wanted))
        pinned = sorted(
            f"{item['metadata']['name']}=={item['metadata']['version']}" for item in report["install"]
        )
    if pinned and not run.packages.is_dir():
        with files.atomic_directory(run.packages) as folder:
            _pip("--no-deps", "--target", str(folder), "--", *pinned)
    return pinned


def _pip(*arguments: str) -> str:
    """Run `pip install` with some arguments and return its output, or raise with its errors."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-input", "--no-cache-dir", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if line.startswith("ERROR")]
        raise InputError("requirements: pip failed: " + " ".join(errors or done.stderr.splitlines()[-1:]))
    return done.stdout
