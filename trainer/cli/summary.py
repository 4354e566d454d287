"""How a finished run is shown: its scores before and after, and some of what it writes."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainer.runs.directory import RunDirectory
from trainer.runs.reporting.console import finished_line, number, printable, scores_lines
from trainer.text.config.prompts import text_of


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
