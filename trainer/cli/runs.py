"""Commands about runs that are on a cluster: list, status, logs, wait, cancel, fetch, delete."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainer.cli.options import AsJson, KubeContext, Namespace, RunName
from trainer.errors import InputError

if TYPE_CHECKING:
    from trainer.cluster.kube.api import Api
    from trainer.cluster.run import ClusterRun
    from trainer.cluster.status import Status
    from trainer.spec.cluster import ClusterSettings

commands = typer.Typer()


def connect(namespace: str | None, context: str | None) -> tuple["Api", "ClusterSettings"]:
    """Load the cluster settings, and return a client for their namespace together with them."""
    from trainer.cluster import image, settings
    from trainer.cluster.kube.api import Api

    cluster = settings.load(namespace=namespace, context=context)
    cluster = cluster.model_copy(update={"image": image.resolve(cluster.image)[0]})
    return Api(cluster.context, cluster.namespace), cluster


def open_run(name: str, namespace: str | None, context: str | None) -> "ClusterRun":
    """Return the cluster run with this name, or raise `InputError` if there is none."""
    from trainer.cli.terminal import say
    from trainer.cluster.run import ClusterRun

    api, cluster = connect(namespace, context)
    return ClusterRun(api, name, cluster, say).require()


def watch(api: "Api", name: str, cluster: "ClusterSettings", *, follow: bool) -> "Status":
    """Wait for a cluster run to end, and return its status. With `follow`, print its log meanwhile."""
    from trainer.cli.terminal import say, show
    from trainer.cluster.run import ClusterRun
    from trainer.cluster.status import follow_log, wait_for

    run = ClusterRun(api, name, cluster, say)
    return (follow_log(run, show) if follow else None) or wait_for(run)


def exit_with(outcomes: Sequence["Status"], *, quiet: bool = False) -> None:
    """Print how some runs ended, and exit with the lowest of their non-zero exit codes, if any."""
    for outcome in () if quiet else outcomes:
        _print(outcome, as_json=False)
    if codes := [outcome.exit_code for outcome in outcomes if outcome.exit_code]:
        raise typer.Exit(min(codes))


def _print(status: "Status", as_json: bool) -> None:
    from dataclasses import asdict

    from trainer.runs.reporting.console import scores_lines

    print(
        json.dumps(asdict(status), indent=2)
        if as_json
        else "\n".join([str(status), *status.servers, *scores_lines(asdict(status))])
    )


@commands.command("list")
def list_runs(namespace: Namespace = None, context: KubeContext = None, as_json: AsJson = False) -> None:
    """List the runs in a namespace."""
    from dataclasses import asdict

    from trainer.cli.terminal import say
    from trainer.cluster.run import ClusterRun, run_names
    from trainer.cluster.status import status_of

    api, cluster = connect(namespace, context)
    statuses = [status_of(ClusterRun(api, name, cluster, say), read_volume=False) for name in run_names(api)]
    if as_json:
        print(json.dumps([asdict(status) for status in statuses], indent=2))
    elif not statuses:
        say(f"no runs in the namespace {api.namespace}")
    else:
        rows = [("NAME", "STATUS", ""), *((each.name, each.status, each.detail[:100]) for each in statuses)]
        width = max(len(row[0]) for row in rows)
        print(*(f"{name:{width}}  {state:9}  {detail}".rstrip() for name, state, detail in rows), sep="\n")


@commands.command()
def status(
    name: RunName, namespace: Namespace = None, context: KubeContext = None, as_json: AsJson = False
) -> None:
    """Show a run's step, reward and time left, or why it is not running. RUN may be a directory."""
    from trainer.cluster.status import status_of, status_of_folder

    is_folder = Path(name, "result.json").is_file()
    _print(
        status_of_folder(Path(name)) if is_folder else status_of(open_run(name, namespace, context)), as_json
    )


@commands.command()
def logs(
    name: RunName,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep showing it until the run ends.")
    ] = False,
    stored: Annotated[
        bool, typer.Option("--all", help="The whole log from the volume, over all pods.")
    ] = False,
    rank: Annotated[
        int | None, typer.Option(min=0, help="What one rank's libraries and rewards printed.")
    ] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    server: Annotated[int | None, typer.Option(min=0, help="What one vLLM server printed.")] = None,
) -> None:
    """Show a run's log."""
    from trainer.cli.terminal import show
    from trainer.cluster.status import follow_log, show_log, show_stored_log

    from_volume = stored or rank is not None or server is not None
    if follow and from_volume:
        raise InputError("--all, --rank and --server read the volume once, and cannot be followed")
    run = open_run(name, namespace, context)
    if from_volume:
        show_stored_log(run, show, rank, server)
    elif not follow:
        show_log(run, show)
    elif failed := follow_log(run, show):
        exit_with([failed])


@commands.command()
def wait(
    name: RunName,
    timeout: Annotated[float | None, typer.Option(min=0, help="Give up after this many seconds.")] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    as_json: AsJson = False,
) -> None:
    """Wait for a run to end, and exit with its outcome."""
    from trainer.cluster.status import wait_for

    outcome = wait_for(open_run(name, namespace, context), timeout)
    _print(outcome, as_json)
    exit_with([outcome], quiet=True)


@commands.command()
def cancel(name: RunName, namespace: Namespace = None, context: KubeContext = None) -> None:
    """Stop a run: it saves, and frees its GPUs."""
    from trainer.cluster.status import FINAL, status_of

    run = open_run(name, namespace, context)
    found = status_of(run, read_volume=False)
    # A run that Kueue has deactivated is stopped, but could be activated again while it has its workload.
    if found.status in FINAL and not (found.status == "stopped" and run.workload()):
        print(f"nothing to cancel; {found}")
    else:
        run.cancel()
        print(f"{name} has stopped; `rlk resume {name}` goes on with it")


@commands.command()
def fetch(
    name: RunName,
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="Where to put it. [default: runs/RUN]")
    ] = None,
    checkpoints: Annotated[bool, typer.Option("--checkpoints", help="Bring the checkpoints too.")] = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Copy a run's directory to this machine: export, metrics, samples, journal, lock and logs."""
    from trainer.cli.terminal import transfer
    from trainer.cluster.run import fetch_run
    from trainer.spec.refs import RUNS_FOLDER

    folder = folder or RUNS_FOLDER / name
    fetch_run(open_run(name, namespace, context), folder, transfer, with_checkpoints=checkpoints)
    print(f"fetched {name} into {folder}")


@commands.command()
def delete(
    name: RunName,
    data: Annotated[bool, typer.Option("--data", help="Remove its results and checkpoints too.")] = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Remove a run from the cluster. Its results stay on the volume unless --data is given."""
    run = open_run(name, namespace, context)
    run.delete(with_data=data)
    if data:
        print(f"deleted {name} and its results")
    else:
        how = ", where rlk finds them while volume.claim names it" if run.settings.volume.claim else ""
        print(f"deleted {name}; its results stay on the claim {run.claim}{how}")
