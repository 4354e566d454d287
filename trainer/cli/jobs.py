"""Commands about job files: templates, init, check."""

import json
from pathlib import Path
from typing import Annotated

import typer

from trainer.cli.options import AsJson, JobName, Overrides, load_job

commands = typer.Typer()


@commands.command()
def templates(as_json: AsJson = False) -> None:
    """List the job templates."""
    from trainer.spec import loading

    summaries = {
        name: path.read_text().partition("\n")[0].lstrip("# ") for name, path in loading.templates().items()
    }
    width = max(map(len, summaries))
    lines = (f"{name:{width}}  {summary}" for name, summary in summaries.items())
    print(json.dumps(summaries, indent=2) if as_json else "\n".join(lines))


@commands.command()
def init(
    template: Annotated[str, typer.Argument(help="A name from `rlk templates`.")],
    path: Annotated[Path | None, typer.Argument(help="The file to write. [default: TEMPLATE.yaml]")] = None,
) -> None:
    """Write an editable copy of a template, with the files that it names."""
    from trainer.spec.copying import copy_template

    written = copy_template(template, path or Path(f"{template}.yaml"))
    print(*(f"wrote {file}" for file in written), f"next: rlk run {written[0]}", sep="\n")


@commands.command()
def check(job: JobName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Validate a job's settings, data and reward files, without loading a model."""
    from trainer.spec.inputs import hash_json

    loaded = load_job(job, overrides)
    data = [{split: list(rows) for split, rows in stage.read_data().items()} for stage in loaded.stages()][-1]
    rows = {split: len(rows) for split, rows in data.items()}
    if as_json:
        print(json.dumps({"method": loaded.method, "rows": rows, "sha256": hash_json(data)}, indent=2))
    else:
        print(f"ok: {loaded.method}", *(f"{count} {split} rows" for split, count in rows.items()), sep=", ")
