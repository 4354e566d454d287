"""What the cluster commands show besides their answer. It goes to stderr, so that scripts can read stdout."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import filesize
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from trainer.runs.reporting.console import printable

_LINE_SECONDS = 30  # between two lines of progress, where no bar can be drawn


def say(text: str) -> None:
    """Print a note to stderr, with control characters escaped."""
    print(printable(text), file=sys.stderr, flush=True)


def show(line: str) -> None:
    """Print a line of a run's log to stdout, with control characters escaped."""
    print(printable(line), flush=True)


@contextmanager
def transfer(caption: str, size: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar for `size` bytes, and yield the function that advances it."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task(printable(caption), total=size)
        due = time.monotonic() + _LINE_SECONDS

        def advance(count: int) -> None:
            nonlocal due
            progress.advance(task, count)
            if not progress.console.is_terminal and time.monotonic() >= due:
                due = time.monotonic() + _LINE_SECONDS
                done = filesize.decimal(int(progress.tasks[0].completed))
                say(f"{caption}: {done} of {filesize.decimal(size)}")

        yield advance
        progress.update(task, completed=size)
