"""The lines that a person following a run sees. They are also kept in the run directory."""

import math
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TextIO

from trainer.runs.directory import RunDirectory
from trainer.runs.reporting.tool_calls import without_checksums
from trainer.spec.secrets import redact

LOG = "console.log"

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_STEP_LINE = re.compile(r"^step (\d+)/(\d+)  (.*)  left (\S+)$")


def printable(text: str) -> str:
    """Escape control characters, which could steer a terminal, and the others that XML forbids."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


class Console:
    """Writes a run's messages to a stream and to its logs/console.log.

    `show` may be replaced, so that a progress display can print the messages itself.
    """

    def __init__(self, run: RunDirectory | None, stream: TextIO | None = None) -> None:
        self._run = run
        self.stream = stream or sys.stdout
        self.show: Callable[[str], None] = self.print

    def say(self, text: str) -> None:
        """Show a message and add it to the log, with secrets redacted and control characters escaped."""
        text = printable(redact(text))
        self.show(text)
        self.keep(text)

    def print(self, text: str) -> None:
        """Write text to the stream only, as it is."""
        with suppress(OSError):  # a closed pipe or terminal must not end a run
            print(text, file=self.stream, flush=True)

    def keep(self, text: str) -> None:
        """Add text to the log only, with secrets redacted."""
        if self._run:
            with suppress(OSError):
                self._run.logs.mkdir(parents=True, exist_ok=True)
                with (self._run.logs / LOG).open("a", encoding="utf-8", errors="backslashreplace") as log:
                    log.write(redact(text) + "\n")


def number(value: Any) -> str:
    """Format a metric for display: a float to about four digits, and None as a dash."""
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def finite(value: Any) -> float | None:
    """Return a finite number as it is, and None for anything else, such as NaN."""
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def numbers(metrics: Mapping[str, Any]) -> str:
    """Format metrics as `name value` pairs on one line."""
    return "  ".join(
        f"{name.replace('_per_second', '/s')} {number(value)}"
        for name, value in without_checksums(metrics).items()
    )


def scores_lines(result: Mapping[str, Any]) -> list[str]:
    """Return a line for each split of a result, with its scores as `name before -> after`."""
    return [
        f"{split}:  "
        + "  ".join(
            f"{name} {number((scores['before'] or {}).get(name))} -> {number(value)}"
            for name, value in without_checksums(scores["after"]).items()
        )
        for split, scores in result.get("metrics", {}).items()
    ]


def finished_line(result: Mapping[str, Any], *more: str) -> str:
    """Return the last line of a run that has succeeded, which repeats each of its fallbacks."""
    fallbacks = (f"warning: {each}" for each in result.get("fallbacks", ()))
    return printable("; ".join([f"finished {result['step']} steps", *more, *fallbacks]))


def duration(seconds: float) -> str:
    """Format seconds as H:MM:SS."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


def step_line(step: int, steps: int, metrics: Mapping[str, Any], seconds_left: float) -> str:
    """Format the log line of a training step. `rlk status` reads it back with `parse_step_line`."""
    return f"step {step}/{steps}  {numbers(metrics)}  left {duration(seconds_left)}"


def parse_step_line(line: str) -> dict[str, Any] | None:
    """Read a run's progress from a line that `step_line` made, or return None for any other."""
    if not (match := _STEP_LINE.match(line)):
        return None
    pairs = (pair.rpartition(" ") for pair in match[3].split("  "))
    metrics = {name: float(value) for name, _, value in pairs if name and value != "-"}
    hours, minutes, seconds = map(int, match[4].split(":"))
    left = hours * 3600 + minutes * 60 + seconds
    return {"step": int(match[1]), "steps": int(match[2]), "latest": metrics, "seconds_left": left}
