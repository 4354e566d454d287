"""rlk from Python.

    from trainer import api

    job = api.load("rloo", {"optimizer.lr": 5e-5})
    print(api.run(job, "runs/slow").metrics)
    print(api.submit(job, gpus=8).wait().status)

Bad input raises `InputError`, and a failed run `RlkError`.
"""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer import methods
from trainer.errors import InputError, RlkError
from trainer.launch.prepare import Launch, checked_data
from trainer.launch.upgrade import typed_in
from trainer.runs.directory import RunDirectory
from trainer.spec import loading, secrets
from trainer.spec.job import Job
from trainer.supervisor.local import run_here

if TYPE_CHECKING:
    from trainer.cluster.kube.volume import Advance
    from trainer.cluster.plan import RunPlan
    from trainer.cluster.run import ClusterRun
    from trainer.cluster.status import Status

__all__ = ["InputError", "Job", "Result", "RlkError", "Submitted", "load", "run", "submit"]


@dataclass(frozen=True)
class Result:
    """The outcome of a run on this machine, and the folder that holds it."""

    status: str  # succeeded, or stopped
    step: int
    metrics: dict[str, dict[str, Any]]  # by split: "before" and "after"
    weights_sha256: str | None
    folder: Path

    @property
    def export(self) -> Path:
        """The folder of the trained model."""
        return RunDirectory(self.folder).export


class Submitted:
    """A handle to a run on a cluster, which `submit` returns."""

    def __init__(self, cluster_run: "ClusterRun") -> None:
        self._run, self.name = cluster_run, cluster_run.name

    def status(self) -> "Status":
        """Return how the run is doing now."""
        from trainer.cluster.status import status_of

        return status_of(self._run)

    def wait(self) -> "Status":
        """Wait until the run has succeeded, failed or been stopped, and return its status."""
        from trainer.cluster.status import wait_for

        return wait_for(self._run)


def load(job: str | Path, overrides: Mapping[str, Any] | Sequence[str] = ()) -> Job:
    """Load and validate a job from a template's name or a file.

    Overrides are values by dotted key, or `key=value` strings as with `--set`.
    """
    if isinstance(overrides, Mapping):
        overrides = [
            f"{key}={json.dumps(value, ensure_ascii=False, default=str)}" for key, value in overrides.items()
        ]
    document = loading.read(job)
    loaded = loading.resolve(document, overrides, methods.SCHEMAS)
    loaded._typed = typed_in(document)
    secrets.refuse_secrets(loaded)
    return loaded


def run(job: Job, out: str | Path, procs: int | None = None) -> Result:
    """Train on this machine, or resume. Call it from the main thread, which hears Ctrl-C."""
    run_here(Launch.of(job), Path(out), procs)
    found = RunDirectory(Path(out)).result()
    return Result(
        found["status"], found["step"], found.get("metrics", {}), found.get("weights_sha256"), Path(out)
    )


def submit(
    job: Job, gpus: int = 1, nodes: int | None = None, name: str | None = None, **cluster: str | None
) -> Submitted:
    """Create the job's run, unless it exists. Keywords are cluster settings, such as `namespace`."""
    from trainer.cluster import preflight
    from trainer.cluster.kube.api import Api
    from trainer.cluster.run import ClusterRun
    from trainer.cluster.submit import submit as create

    planned = plan(job, gpus, nodes, name, job.method, **cluster)
    preflight.require_image(planned.settings)
    server = Api(planned.settings.context, planned.settings.namespace)
    create(server, [planned], _say, _transfer)
    return Submitted(ClusterRun(server, planned.name, planned.settings, _say))


def plan(
    job: Job, gpus: int, nodes: int | None, name: str | None, stem: str, **cluster: str | None
) -> "RunPlan":
    """Work out what submitting a job would create, without contacting a cluster.

    Without a `name`, the run is called `stem` and a hash.
    """
    from trainer.cluster import settings
    from trainer.cluster.plan import RunPlan, Topology

    chosen = settings.load(job, **cluster)
    shape = Topology.of(gpus, nodes, chosen.gpus_per_node)
    for stage in job.stages():
        checked_data(stage)
    return RunPlan.of(Launch.of(job), chosen, shape, name, stem)


def _say(text: str) -> None:
    print(text, file=sys.stderr)


@contextmanager
def _transfer(caption: str, size: int) -> Iterator["Advance"]:
    _say(caption)
    yield lambda count: None
