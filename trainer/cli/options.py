"""Arguments that several commands take."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainer.assets import JOBS, RECIPES
from trainer.errors import InputError

if TYPE_CHECKING:
    from trainer.spec.job import Job


def template_names(incomplete: str) -> list[str]:
    """Return the names of the templates and recipes that start with `incomplete`, for shell completion."""
    names = (path.stem for folder in (JOBS, RECIPES) for path in folder.glob("*.yaml"))
    return sorted(name for name in names if name.startswith(incomplete))


def _job_names(incomplete: str) -> list[str]:
    folder, slash, start = incomplete.rpartition("/")
    here = Path(folder + slash).glob(f"{start}*")
    files = [folder + slash + path.name for path in here if path.is_dir() or path.suffix in (".yaml", ".yml")]
    return template_names(incomplete) + sorted(files)


JobName = Annotated[
    str,
    typer.Argument(
        metavar="JOB", help="The name of a template or a recipe, or a YAML file.", autocompletion=_job_names
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Override a setting; the value is read as YAML. Repeatable."
    ),
]
Sweep = Annotated[
    list[str] | None, typer.Option(metavar="KEY=A,B", help="One run for each value. Repeat it for a grid.")
]
Stage = Annotated[
    str | None,
    typer.Option(metavar="METHOD", help="A stage of the job, by its method or number. [default: the last]"),
]
Rows = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Score a random sample of this many rows of each split."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Procs = Annotated[
    int | None, typer.Option(min=1, help="Processes on this machine. [default: one a GPU, or 1]")
]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="The Kubernetes namespace.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="The name of a cluster run.")]
Nodes = Annotated[int | None, typer.Option(min=1, help="Nodes. [default: as few as hold the GPUs]")]
BackendName = Annotated[
    str | None, typer.Option(help="pytorchjob, trainjob or job. [default: pytorchjob, where it is served]")
]
Image = Annotated[str | None, typer.Option(metavar="REF", help="The trainer's image.")]
KubeContext = Annotated[str | None, typer.Option("--context", help="The kubeconfig context.")]


def load_job(name: str, overrides: Sequence[str] | None) -> "Job":
    """Load and validate the job that a command's JOB argument and `--set` flags describe."""
    from trainer import api

    return api.load(name, overrides or ())


def sweep_jobs(
    name: str, overrides: Sequence[str] | None, sweep: Sequence[str] | None
) -> list[tuple[tuple[str, ...], "Job"]]:
    """Load each point of a `--sweep`, as its overrides and its job. Without one, the only point is ()."""
    from trainer.spec.layers import sweep_points

    return [(point, load_job(name, [*(overrides or ()), *point])) for point in sweep_points(sweep or ())]


def load_sweep(
    name: str, overrides: Sequence[str] | None, sweep: Sequence[str] | None
) -> dict[tuple[str, ...], "Job"]:
    """Return the jobs of a `--sweep` by their overrides, and refuse one that has the same job twice."""
    jobs = dict(points := sweep_jobs(name, overrides, sweep))
    if len({(job.model_dump_json(), job.cluster.model_dump_json()) for job in jobs.values()}) < len(points):
        raise InputError("--sweep gives the same job twice")
    return jobs
