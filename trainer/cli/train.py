"""Train a job or a sweep on this machine, and show how each run has ended."""

import hashlib
import re
import sys
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainer.errors import Exit, InputError, RlkError
from trainer.launch.prepare import Launch, check
from trainer.runs.directory import RunDirectory
from trainer.runs.reporting.console import finished_line, number, printable, scores_lines
from trainer.runs.reporting.seeds import spread_lines
from trainer.spec.secrets import redact
from trainer.supervisor import local
from trainer.text.config.prompts import text_of

Point = tuple[str, ...]  # the overrides that set one run apart, such as ("seed=0", "optimizer.lr=0.1")
_LONGEST_NAME = 100


def train_here(launch: Launch, folder: Path, procs: int | None) -> None:
    """Train in `folder` and print the summary. If the run is stopped, exit with the signal's code."""
    code = local.run_here(launch, folder, procs)
    if code != Exit.OK:
        print(f"stopped; the same command resumes the run in {folder}", file=sys.stderr)
        raise typer.Exit(code)
    show_summary(RunDirectory(folder))


def folder_name(point: Sequence[str]) -> str:
    """Name a sweep's run by its values, so that it keeps its directory when the sweep gains others."""
    spelt = "_".join(re.sub(r'="(.*)"$|=', r"-\1", each, count=1) for each in point)
    name = re.sub(r"[^a-z0-9_.-]+", "-", spelt.lower())[:_LONGEST_NAME].strip("-.")
    return name if name == spelt else f"{name}-{hashlib.sha256(repr(tuple(point)).encode()).hexdigest()[:6]}"


def run_sweep(launches: Mapping[Point, Launch], folder: Path, procs: int | None) -> None:
    """Train or resume each run, and print a summary. A failure does not end the sweep, and a stop does."""
    if folder.is_file() or RunDirectory(folder).lock.exists():
        raise InputError(f"{folder} is no folder for a sweep's run directories; choose another with --out")
    runs = {point: RunDirectory(folder / folder_name(point)) for point in launches}
    if len(set(runs.values())) < len(runs):
        raise InputError("--sweep gives the same job twice")
    for launch in launches.values():
        check(launch.job)
    statuses, code = dict.fromkeys(runs, "not started"), Exit.OK
    for place, (point, run) in enumerate(runs.items(), 1):
        print(printable(f"run {place} of {len(runs)}: {' '.join(point)}"), flush=True)
        try:
            stop = local.run_here(launches[point], run.path, procs)
        except (RlkError, OSError) as error:
            print(f"error: {printable(redact(str(error)))}", file=sys.stderr)
            statuses[point], code = "failed", Exit.FAILED
            continue
        statuses[point] = "succeeded" if stop == Exit.OK else "stopped"
        if stop != Exit.OK:
            code = stop
            break
        show_summary(run)
    show_sweep({runs[point]: status for point, status in statuses.items()})
    results = {point: runs[point].result() for point, status in statuses.items() if status == "succeeded"}
    for line in spread_lines(results):
        print(printable(line))
    if code != Exit.OK:
        print(f"the same command resumes the unfinished runs in {folder}", file=sys.stderr)
        raise typer.Exit(code)


def show_summary(run: RunDirectory) -> None:
    """Print a finished run's scores and where its model is; on a terminal, some samples too."""
    result, terminal = run.result(), Console(highlight=False, markup=False, emoji=False)
    if terminal.is_terminal:
        for split, scores in result["metrics"].items():
            terminal.print(_scores(split, scores["before"] or {}, scores["after"]))
        if split := next(iter(result["metrics"]), None):
            terminal.print(_samples(run, split, result["exported_step"]))
    else:
        print(*scores_lines(result), sep="\n", end="\n" if result["metrics"] else "")
    for picture in sorted(run.samples.glob(f"*-{result['exported_step']:06d}.png")):
        print(f"picture: {picture}")
    print(finished_line(result, f"the model is in {run.export}"))


def show_sweep(statuses: Mapping[RunDirectory, str]) -> None:
    """Print a line for each run of a sweep: its directory, how it ended, and its scores if it succeeded."""
    width = max(len(str(run.path)) for run in statuses)
    for run, status in statuses.items():
        scores = scores_lines(run.result()) if status == "succeeded" else []
        print(printable("  ".join([f"{run.path!s:{width}}", status, *scores])))


def _scores(split: str, before: dict[str, Any], after: dict[str, Any]) -> Table:
    table = Table(split, "before", "after", box=box.SIMPLE)
    for name, value in after.items():
        table.add_row(Text(printable(name)), number(before.get(name)), number(value))
    return table


def _samples(run: RunDirectory, split: str, step: int) -> Table | str:
    table = Table("prompt", "before", "after", box=box.SIMPLE, leading=1)
    earlier = iter(run.predictions(split, 0))
    for after in islice(run.predictions(split, step), 4):
        if "completion" in after:
            prompt = after["prompt"] if isinstance(after["prompt"], str) else text_of(after["prompt"][-1])
            cells = (prompt, next(earlier, {}).get("completion", ""), after["completion"])
            table.add_row(*(Text(printable(" ".join(cell.split()))[:300]) for cell in cells))
    return table if table.row_count else ""
