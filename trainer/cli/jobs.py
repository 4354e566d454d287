"""Commands about job files: templates, init, data, check, schema."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainer.cli.options import AsJson, JobName, Overrides, Sweep, load_sweep, template_names

if TYPE_CHECKING:
    from trainer.spec.job import Job

commands = typer.Typer()


@commands.command()
def templates(as_json: AsJson = False) -> None:
    """List the templates, which are small, and then the recipes, which have a published experiment's size."""
    from trainer.spec import loading

    summaries = {
        name: path.read_text().partition("\n")[0].lstrip("# ") for name, path in loading.named_jobs().items()
    }
    width = max(map(len, summaries))
    lines = (f"{name:{width}}  {summary}" for name, summary in summaries.items())
    print(json.dumps(summaries, indent=2) if as_json else "\n".join(lines))


@commands.command()
def init(
    template: Annotated[
        str, typer.Argument(help="A name from `rlk templates`.", autocompletion=template_names)
    ],
    path: Annotated[Path | None, typer.Argument(help="The file to write. [default: TEMPLATE.yaml]")] = None,
) -> None:
    """Write an editable copy of a template or a recipe, with the files that come with it."""
    from trainer import methods
    from trainer.spec import loading, refs
    from trainer.spec.loading import copy_template

    written = copy_template(template, path or Path(f"{template}.yaml"))
    has_data = all(map(refs.exists, loading.data_paths(written[0], (), methods.SCHEMAS)))
    steps = [f"rlk {command} {written[0]}" for command in (["run"] if has_data else ["data", "run"])]
    print(*(f"wrote {file}" for file in written), f"next: {' && '.join(steps)}", sep="\n")


@commands.command()
def data(job: JobName, overrides: Overrides = None) -> None:
    """Download the public data that a recipe, or a job made from one, names. No file is overwritten."""
    from trainer import methods
    from trainer.data import public
    from trainer.spec import loading, refs

    missing = [
        path for path in loading.data_paths(job, overrides or (), methods.SCHEMAS) if not refs.exists(path)
    ]
    for file in public.fetch(missing):
        print(f"wrote {file}", flush=True)
    if not missing:
        print("no file is missing")


@commands.command()
def check(
    job: JobName,
    overrides: Overrides = None,
    gpus: Annotated[
        int | None,
        typer.Option(min=1, help="Plan the job for this many GPUs, and refuse it if it cannot fit."),
    ] = None,
    gpu_memory: Annotated[
        float | None,
        typer.Option(
            min=1, metavar="GIB", help="The memory of each. [default: cluster.gpu_memory_gib, or 80]"
        ),
    ] = None,
    as_json: AsJson = False,
    sweep: Sweep = None,
) -> None:
    """Validate a job's settings, data and reward files, and plan its sizes, without loading a model."""
    jobs = load_sweep(job, overrides, sweep)
    found = {point: _check(each, gpus, gpu_memory, as_json=as_json) for point, each in jobs.items()}
    if as_json:
        records = [record | {"set": point} for point, record in found.items()] if sweep else found[()]
        print(json.dumps(records, indent=2))
        return
    for point, lines in found.items():
        print("\n  ".join([" ".join(point), *lines]) if sweep else "\n".join(lines))


def _check(job: "Job", gpus: int | None, gpu_memory: float | None, *, as_json: bool) -> Any:
    """Check one job, and return a record of it or the lines to print."""
    import hashlib

    from trainer.cluster import settings
    from trainer.cluster.sizes import USUAL_GPU_GIB, JobSizes, Machines
    from trainer.launch.prepare import checked_data
    from trainer.spec.cluster import Servers

    cluster = settings.load(job)
    count = gpus or max(
        size if isinstance(size := each.train.shard_size, int) else 1 for each in job.stages()
    )
    per_node = max(each for each in range(1, cluster.gpus_per_node + 1) if count % each == 0)
    servers = job.servers(per_node) if gpus else Servers()
    gib = gpu_memory or cluster.gpu_memory_gib or USUAL_GPU_GIB
    every = [checked_data(stage) for stage in job.stages()]
    machines = Machines(count // per_node, per_node - servers.gpus, gib, servers)
    sizes, data = JobSizes.of(job, machines, [each.get("train") for each in every]), every[-1]
    if gpus:
        sizes.refuse_if_impossible()
    rows = {split: len(rows) for split, rows in data.items()}
    if as_json:
        digest = hashlib.sha256()
        for split, own in data.items():
            for row in own:
                digest.update(json.dumps([split, row], sort_keys=True, default=str).encode())
        found = {"method": job.method, "rows": rows, "sha256": digest.hexdigest()}
        return found | sizes.record(cluster)
    verdict = ", ".join([f"ok: {job.method}", *(f"{count} {split} rows" for split, count in rows.items())])
    return [verdict, *(sizes.lines(cluster) if gpus else [*sizes.memory_lines(), *sizes.warnings()])]


@commands.command()
def schema() -> None:
    """Print a JSON Schema of job files, for editors."""
    from trainer import methods
    from trainer.spec import loading
    from trainer.spec.schema import json_schema

    method_of = {name: loading.read(path).value["method"] for name, path in loading.named_jobs().items()}
    print(json.dumps(json_schema(methods.SCHEMAS, method_of), indent=2))
