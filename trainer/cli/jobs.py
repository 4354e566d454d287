"""Commands that take a job from a template to a run here: templates, init, data, check, schema, run."""

import json
import math
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainer.cli.options import AsJson, JobName, Overrides, Procs, Sweep, load_sweep, template_names
from trainer.errors import InputError, first_line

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
    if sized := re.search(r"(\d+) GPUs", written[0].read_text().partition("\n")[0]):
        steps[-1:] = (f"rlk {command} {written[0]} --gpus {sized[1]}" for command in ("check", "submit"))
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
    show: Annotated[
        int,
        typer.Option(
            min=0, metavar="N", help="Print the first N rows as the model will read them.", show_default=False
        ),
    ] = 0,
    as_json: AsJson = False,
    sweep: Sweep = None,
) -> None:
    """Validate a job's settings, data and reward files, render its rows, and plan its sizes."""
    jobs = load_sweep(job, overrides, sweep)
    found = {point: _check(each, gpus, gpu_memory, show, as_json=as_json) for point, each in jobs.items()}
    if as_json:
        records = [record | {"set": point} for point, record in found.items()] if sweep else found[()]
        print(json.dumps(records, indent=2))
        return
    for point, lines in found.items():
        print("\n  ".join([" ".join(point), *lines]) if sweep else "\n".join(lines))


def _check(job: "Job", gpus: int | None, gpu_memory: float | None, show: int, *, as_json: bool) -> Any:
    """Check one job, and return a record of it or the lines to print."""
    import hashlib

    from trainer.cluster import settings
    from trainer.cluster.sizes import JobSizes
    from trainer.launch.machines import USUAL_GPU_GIB, Machines, separate_servers
    from trainer.launch.prepare import checked_data, training_rows
    from trainer.runs.lock import method_title
    from trainer.runs.reporting.console import printable
    from trainer.spec.cluster import Servers
    from trainer.spec.secrets import redact

    cluster = settings.load(job)
    trains = [each.train for each in job.stages()]
    groups = [
        size for each in trains for size in (each.shard_size, each.context_parallel, each.expert_parallel)
    ]
    count = gpus or math.lcm(*(size for size in groups if isinstance(size, int)))
    per_node = max(each for each in range(1, cluster.gpus_per_node + 1) if count % each == 0)
    gib = gpu_memory or cluster.gpu_memory_gib or USUAL_GPU_GIB
    servers = separate_servers(job, count // per_node, per_node, gib) if gpus else Servers()
    every = [checked_data(stage) for stage in job.stages()]
    machines = Machines(count // per_node, per_node - servers.gpus, gib, servers)
    sizes, data = JobSizes.of(job, machines, list(map(training_rows, every))), every[-1]
    if gpus:
        sizes.refuse_if_impossible()
    rows, title = {split: len(rows) for split, rows in data.items()}, method_title(job.to_dict())
    tokens = [_render_rows(stage, own, show) for stage, own in zip(job.stages(), every, strict=True)]
    if show and not any(each["shown"] for each in tokens):
        raise InputError(f"--show: {tokens[-1]['summary'] or f'the method {title} reads no tokens'}")
    shares = _shares(job, data)
    if as_json:
        digest = hashlib.sha256()
        for split, own in data.items():
            for row in own:
                digest.update(json.dumps([split, row], sort_keys=True, default=str).encode())
        found = {"method": title, "rows": rows, "sha256": digest.hexdigest(), "tokens": tokens}
        return found | ({"sources": shares} if shares else {}) | sizes.record(cluster)
    verdict = ", ".join([f"ok: {title}", *(f"{count} {split} rows" for split, count in rows.items())])
    lines = [verdict]
    for name, share in shares.items():
        epochs = "" if share["epochs"] is None else f", {share['epochs']:.3g} epochs"
        lines.append(
            f"source {name}: {share['rows_in_a_step']} of a step's {job.train.batch_size} rows{epochs}"
        )
    for stage in (each for each in tokens if each["summary"]):
        whose = f" of {stage['method']}" if tokens[1:] else ""
        lines.append(f"tokens{whose}: {stage['summary']}")
    lines += sizes.lines(cluster) if gpus else [*sizes.memory_lines(), *sizes.warnings()]
    lines += [
        f"\n{each['row']}: {each['caption']}\n{each['text']}" for own in tokens for each in own["shown"]
    ]
    return [printable(redact(line)) for line in lines]


def _shares(job: "Job", data: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """Return for each source of a mixture its rows in a step, and its epochs if its rows could be read."""
    from trainer.launch.prepare import training_rows
    from trainer.text.config.job import TextJob

    if not (isinstance(job, TextJob) and job.data.mix):
        return {}
    train, found = job.train, {}
    steps = train.steps or math.ceil((train.epochs or 0) * len(training_rows(data) or ()) / train.batch_size)
    for name, source in job.sources().items():
        rows = data.get(f"train.{name}")
        epochs = steps * source.rows_in_a_step / len(rows) if rows else None
        found[str(name)] = {"rows_in_a_step": source.rows_in_a_step, "epochs": epochs}
    return found


def _render_rows(stage: "Job", data: Mapping[str, Sequence[Any]], show: int) -> dict[str, Any]:
    """Render a stage's rows with its tokenizer, and return a record of how many were, or of why none was."""
    from trainer.launch import hub
    from trainer.launch.prepare import splits_of
    from trainer.runs.lock import method_title
    from trainer.spec import refs
    from trainer.spec.masking import masked
    from trainer.text.config.images import UnsuitedModelError, first_with_an_image
    from trainer.text.config.job import TextJob

    record: dict[str, Any] = {
        "method": method_title(stage.to_dict()),
        "summary": "",
        "rendered": {},
        "shown": [],
    }

    def skipped(cause: str) -> dict[str, Any]:
        return record | {"summary": f"no row is rendered until the run starts, since {cause}"}

    if not isinstance(stage, TextJob):
        return record
    if not data:
        return skipped("data.loader is your code" if stage.data.loader else "there is no data here")
    chats = (each.data.chat for each in stage.stages() if isinstance(each, TextJob))
    if any(chat and chat.template and refs.is_remote(chat.template) for chat in chats):
        return skipped("the chat template is not on this machine")
    if obstacle := next(filter(None, (hub.fetch_tokenizer(each.model) for each in stage.stages())), None):
        return skipped(obstacle)
    has_images = any(map(first_with_an_image, data.values()))
    with nullcontext() if has_images else _without_torch():  # processors need it
        from trainer.text.data.preview import Preview

        try:
            previews = {
                name: Preview.of(source, has_images=has_images and source.model.images is not False)
                for name, source in stage.sources().items()
            }
        except Exception as error:  # the job's `requirements`, or its image, may have what is missing here
            if isinstance(error, UnsuitedModelError):
                raise
            return skipped(f"the tokenizer does not load here: {first_line(error)}")
        rendered, shown = dict[str, int](), list[Any]()
        for name, preview in previews.items():
            own = splits_of(data, name)
            for split, rows in own.items():
                rendered[f"{split}.{name}" if name else split] = preview.check(split, rows)
            shown += masked(list(preview.show(own, show))) if own else []
    counts = ", ".join(f"{rendered[split]} of {len(rows)} {split} rows" for split, rows in data.items())
    later = "; the tools' schemas are made when the run starts" * any(
        each.job.uses_tools for each in previews.values()
    )
    later += "; the agent writes the real prompts" * any(each.job.has_agent for each in previews.values())
    later += "; the method renders the others itself, when the run starts" * (0 in rendered.values())
    return record | {"summary": f"rendered {counts}{later}", "rendered": rendered, "shown": shown}


@contextmanager
def _without_torch() -> Iterator[None]:
    """Hide torch, unless it is loaded. transformers would spend seconds on importing it for a tokenizer."""
    if "torch" in sys.modules:
        yield
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it says that torch is missing
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]


@commands.command()
def schema() -> None:
    """Print a JSON Schema of job files, for editors."""
    from trainer import methods
    from trainer.spec import loading
    from trainer.spec.schema import json_schema

    method_of = {name: loading.read(path).value["method"] for name, path in loading.named_jobs().items()}
    print(json.dumps(json_schema(methods.SCHEMAS, method_of), indent=2))


@commands.command()
def run(
    job: JobName,
    out: Annotated[
        Path | None,
        typer.Option(
            help="The run directory, or the folder of a sweep's. [default: runs/JOB, runs/JOB-sweep]"
        ),
    ] = None,
    procs: Procs = None,
    overrides: Overrides = None,
    profile: Annotated[bool, typer.Option("--profile", help="Write a torch trace of one step.")] = False,
    sweep: Sweep = None,
) -> None:
    """Train on this machine. The same command on the same directory resumes."""
    from trainer.cli.train import run_sweep, train_here
    from trainer.launch.prepare import Launch
    from trainer.spec.refs import RUNS_FOLDER

    jobs, launches = load_sweep(job, [*(overrides or ()), *["train.profile=true"] * profile], sweep), {}
    for point, loaded in jobs.items():
        words = [job, *(word for each in (*(overrides or ()), *point) for word in ("--set", each))]
        command = shlex.join(["rlk", "run", *words, *(["--procs", str(procs)] if procs else [])])
        launches[point] = Launch.of(loaded, command)
    if sweep:
        run_sweep(launches, out or RUNS_FOLDER / f"{Path(job).stem}-sweep", procs)
    else:
        train_here(launches[()], out or RUNS_FOLDER / Path(job).stem, procs)
