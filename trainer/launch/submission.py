"""A job as a pod receives it: what the CLI sends along, and where the chart mounts it."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from trainer import methods
from trainer.errors import InputError
from trainer.launch import plugins
from trainer.launch.prepare import Launch, at_its_commits, check
from trainer.launch.replay import check_journals
from trainer.runs import provenance
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Origin, Pins, Replay
from trainer.runs.reporting.console import Console
from trainer.spec import loading, refs, yaml_io
from trainer.spec.fields import Ref, map_refs

CONFIG = Path("/etc/rlk")
VOLUME = Path("/data")
OTHER_VOLUMES = Path("/mnt/runs")  # the volumes of the runs that `run:NAME` refers to, if they have their own


class Submission(BaseModel):
    """The launch.json in a run's ConfigMap. The pod reads the first five fields, the CLI the rest."""

    cli: str | None = None
    origin: Origin = Field(default_factory=Origin)
    pins: Pins = Field(default_factory=Pins)
    plugins: dict[str, str] = Field(default_factory=dict)  # by method, as `distribution==version`
    replay: Replay | None = None
    format: int = 1
    identity: str = ""
    gpus: int = 0
    nodes: int = 1
    files: list[str] = Field(default_factory=list)
    cluster: dict[str, Any] = Field(default_factory=dict)


def run_folder(name: str, volume: Path = VOLUME) -> Path:
    """Return the path of a run's directory, as a pod sees it."""
    return volume / "runs" / name


def load_launch(console: Console, run: RunDirectory | None = None) -> Launch:
    """Read and check the job that is mounted in this pod, resolving its paths on the volume."""
    submission = Submission.model_validate_json((CONFIG / "launch.json").read_bytes())
    if submission.cli not in (None, provenance.build()):
        console.say(
            f"warning: submitted by rlk {submission.cli}, but the image has rlk {provenance.build()}. "
            "`rlk image build --push` makes a matching one."
        )
    mounted, pins = loading.read(CONFIG / "job.yaml"), submission.pins
    pins.requirements = plugins.provide(
        submission.plugins, _requirements(mounted.value), pins.requirements, run, console.say
    )
    stored = loading.resolve(mounted, (), methods.SCHEMAS, only=())
    document = loading.from_dict(map_refs(stored, _on_the_volume).to_dict(), "the job", CONFIG)
    job = loading.resolve(document, (), methods.SCHEMAS)
    replay = submission.replay
    if replay:
        replay = replay.model_copy(update={"source": str(_run_to_replay(replay.source))})
        if not (run and run.lock.exists()):  # later starts check each step as they read it
            check_journals(replay, job)
    launch = Launch(job, submission.origin, pins, command=None, replay=replay)
    check(at_its_commits(launch, run))
    return launch


def _run_to_replay(source: str) -> Path:
    """Return the directory in a pod that has the journals of a cluster run, or those that were uploaded."""
    if source.startswith(refs.ON_VOLUME):
        return VOLUME / source.removeprefix(refs.ON_VOLUME)
    name = source.removeprefix(refs.OF_RUN)
    own = run_folder(name, OTHER_VOLUMES / name)
    return own if own.is_dir() else run_folder(name, VOLUME)


def _requirements(job: dict[str, Any] | None) -> list[str]:
    """Return the requirements of all stages of a job that cannot be validated yet."""
    return [*_requirements(job.get("first")), *job.get("requirements", ())] if job else []


def _on_the_volume(key: yaml_io.Key, ref: Ref) -> str:
    """Return the path in a pod of a setting that names a file on the volume, or another run's export."""
    if ref.startswith(refs.ON_VOLUME):
        return str(VOLUME / ref.removeprefix(refs.ON_VOLUME).lstrip("/"))
    if not ref.startswith(refs.OF_RUN):
        return ref
    name = ref.removeprefix(refs.OF_RUN)
    for volume in (OTHER_VOLUMES / name, VOLUME):
        if (export := RunDirectory(run_folder(name, volume)).export).is_dir():
            return str(export)
    raise InputError(f"{yaml_io.dotted(key)}: the run '{name}' has no export on the volume; has it finished?")
