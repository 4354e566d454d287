"""Commands that start work on a cluster: render, submit, resume."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainer.cli.options import (
    AsJson,
    BackendName,
    Image,
    JobName,
    KubeContext,
    Namespace,
    Nodes,
    Overrides,
    RunName,
    Sweep,
    sweep_jobs,
)
from trainer.cli.runs import exit_with, open_run, watch
from trainer.errors import InputError

if TYPE_CHECKING:
    from trainer.cluster.kube.api import Api
    from trainer.cluster.plan import RunPlan
    from trainer.cluster.submit import SubmitOutcome
    from trainer.spec.job import Job

commands = typer.Typer()

Gpus = Annotated[int, typer.Option(min=0, help="GPUs over all nodes; 0 trains on CPUs.")]
Name = Annotated[str | None, typer.Option(help="The run's name. [default: JOB and a hash of the job]")]
Follow = Annotated[
    bool, typer.Option("--follow", "-f", help="Show the log, and exit with the run's outcome.")
]
Wait = Annotated[bool, typer.Option("--wait", help="Wait, and exit with the run's outcome.")]


@commands.command()
def render(
    job: JobName,
    gpus: Gpus = 1,
    nodes: Nodes = None,
    backend: BackendName = None,
    image: Image = None,
    name: Name = None,
    overrides: Overrides = None,
    sweep: Sweep = None,
) -> None:
    """Print the manifests of a run, or of each run of a sweep. Needs no cluster."""
    from trainer.cli.terminal import say
    from trainer.cluster.kube import helm
    from trainer.cluster.kube.helm import PLACEHOLDER_IMAGE
    from trainer.cluster.sizes import JobSizes
    from trainer.launch.machines import USUAL_GPU_GIB

    points = sweep_jobs(job, overrides, sweep)
    plans = _plans(job, points, gpus, nodes, name, backend=backend, image=image)
    print("".join(helm.render(plan.name, plan.values()) for plan in plans), end="")
    notes, warnings = [], []
    for plan, (point, _) in zip(plans, points, strict=True):
        volume = plan.settings.volume
        if point:
            notes.append(f"{plan.name} has {' '.join(point)}")
        if plan.settings.image is None:
            notes.append(f"no image is set, so the manifests name {PLACEHOLDER_IMAGE}")
        if plan.shape.nodes > 1 and not (volume.claim or volume.storage_class):
            notes.append(helm.SHARED_FROM_DEFAULT)
        for item in plan.uploads.values():
            notes.append(f"{item.path} is too large for a ConfigMap; `rlk submit` uploads it to the volume")
        sizes = JobSizes.of(plan.local_job, plan.machines(plan.settings.gpu_memory_gib or USUAL_GPU_GIB))
        warnings += [] if sizes.stages else sizes.warnings()
    for line in dict.fromkeys([*(f"note: {note}" for note in notes), *warnings]):
        say(line)


@commands.command()
def submit(
    job: JobName,
    gpus: Gpus = 1,
    nodes: Nodes = None,
    backend: BackendName = None,
    image: Image = None,
    name: Name = None,
    overrides: Overrides = None,
    sweep: Sweep = None,
    follow: Follow = False,
    wait: Wait = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check everything, and create nothing.")] = False,
    namespace: Namespace = None,
    context: KubeContext = None,
    as_json: AsJson = False,
) -> None:
    """Check a job against the cluster, then create its run. Safe to repeat."""
    points = sweep_jobs(job, overrides, sweep)
    if follow and len(points) > 1:
        raise InputError("--follow shows one run; use --wait with --sweep")
    flags = {"backend": backend, "image": image, "namespace": namespace, "context": context}
    plans = _plans(job, points, gpus, nodes, name, **flags)
    api, outcomes = create(plans, dry_run=dry_run)
    announce(
        api,
        outcomes,
        plans[0].settings.context,
        as_json,
        dry_run=dry_run,
        points=[each for each, _ in points],
    )
    if (follow or wait) and not dry_run:
        exit_with([watch(api, plan.name, plan.settings, follow=follow) for plan in plans], quiet=as_json)
    elif not dry_run:
        exit_with([each.ended for each in outcomes if each.ended], quiet=True)


@commands.command()
def resume(
    name: RunName,
    gpus: Annotated[int | None, typer.Option(min=0, help="Go on with another number of GPUs.")] = None,
    nodes: Nodes = None,
    image: Image = None,
    overrides: Overrides = None,
    follow: Follow = False,
    wait: Wait = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Go on with a stopped or failed run, or extend a finished one with --set train.steps=N."""
    import tempfile

    from trainer.cli.terminal import say, transfer
    from trainer.cluster.status import FINAL, status_of
    from trainer.cluster.submit import plan_again, resubmit

    run = open_run(name, namespace, context)
    changed = bool(overrides or image or nodes) or gpus is not None
    status = status_of(run, read_volume=False)
    if status.status not in FINAL and changed:
        raise InputError(f"{name} is {status.status}; stop it first with `rlk cancel {name}`")
    has_ended = status.status in ("stopped", "failed", "stopping") and not status.waiting_helps
    if not (has_ended or changed):
        say(f"nothing to resume; {status}")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            plan = plan_again(run, Path(scratch), overrides or [], gpus, nodes, image, say=say)
            announce(run.api, [resubmit(run, plan, transfer)], context, as_json=False)
    if follow or wait:
        exit_with([watch(run.api, name, run.settings, follow=follow)])


def _plans(
    job: str,
    points: Sequence[tuple[tuple[str, ...], "Job"]],
    gpus: int,
    nodes: int | None,
    name: str | None,
    **flags: str | None,
) -> list["RunPlan"]:
    from trainer import api

    plans = []
    for number, (point, loaded) in enumerate(points):
        own = f"{name}-{number}" if name and point else name
        plans.append(api.plan(loaded, gpus, nodes, own, Path(job).stem, **flags))
    if len({plan.name for plan in plans}) < len(plans):
        raise InputError("--sweep gives the same job twice")
    return plans


def create(plans: Sequence["RunPlan"], *, dry_run: bool = False) -> tuple["Api", list["SubmitOutcome"]]:
    """Connect to the plans' cluster and create their runs. Return the client and each plan's outcome."""
    from trainer.cli.terminal import say, transfer
    from trainer.cluster import preflight
    from trainer.cluster.kube.api import Api
    from trainer.cluster.submit import submit

    settings = plans[0].settings
    preflight.require_image(settings)
    api = Api(settings.context, settings.namespace)
    return api, submit(api, plans, say, transfer, dry_run=dry_run)


def announce(
    api: "Api",
    outcomes: Sequence["SubmitOutcome"],
    context: str | None,
    as_json: bool,
    *,
    dry_run: bool = False,
    points: Sequence[Sequence[str]] = ((),),
) -> None:
    """Print what a submit did for each run. `points` holds each run's overrides from `--sweep`."""
    if as_json:
        records = [
            {
                "name": each.name,
                "namespace": api.namespace,
                "kind": each.kind,
                "created": each.created,
                "set": point,
            }
            for each, point in zip(outcomes, points, strict=True)
        ]
        print(json.dumps(records if points[0] else records[0], indent=2))
        return
    for each, point in zip(outcomes, points, strict=True):
        verb = "created" if each.created else "would create" if dry_run else "already submitted:"
        print(f"{verb} {each.kind} {each.name} in the namespace {api.namespace}", *point, flush=True)
        if not dry_run:
            print(f"  {each.kubectl_logs(api.namespace, context)}", flush=True)
