"""Append-only JSON Lines files whose records carry a step: the metrics and the training samples."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainer.data.retries import retried
from trainer.runs import files

Record = dict[str, Any]

# An exact run's step has a metric `checksums/STAGE` for each of these stages that it has.
STAGE_CHECKSUM, STAGES_OF_A_STEP = "checksums/", ("data", "samples", "rewards", "gradient", "weights")
# How often the KV cache ran out depends on the number of ranks, and with tools on when they answer.
PREEMPTIONS, DECODE_STEPS = "sample/preemptions", "sample/decode_steps"


def is_measured(name: str) -> bool:
    """Return whether a metric may differ between equal runs: a time, a speed, a size or the preemptions."""
    return name.endswith(("_seconds", "_per_second", "_gib")) or name in (PREEMPTIONS, DECODE_STEPS)


def computed(record: Record) -> Record:
    """Return a record without the metrics that may differ between equal runs, so that a rerun matches it."""
    return {name: value for name, value in record.items() if not is_measured(name)}


def to_lines(records: Iterable[Record]) -> str:
    """Format records as JSON Lines."""
    return "".join(json.dumps(record, default=str) + "\n" for record in records)


class Records:
    """A JSON Lines file of records. Iterating reads it, and skips lines that are cut short or garbled."""

    def __init__(self, path: Path, keys: tuple[str, ...] = ()) -> None:
        """A line that lacks one of `keys` counts as garbled."""
        self.path, self._keys = path, keys

    def __iter__(self) -> Iterator[Record]:
        return (record for record, _ in self._lines() if record)

    def append(self, records: Iterable[Record]) -> None:
        """Add records to the end of the file, creating it if need be."""
        if not (lines := to_lines(records).encode()):
            return
        start: int | None = None

        def write() -> None:
            nonlocal start
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                if start is None:
                    start = file.tell()
                else:  # the try before may have written some of the lines
                    file.truncate(start)
                file.write(lines)

        retried(write)

    def rewind(self, step: int) -> None:
        """Drop the records after `step`, and a last line that a kill cut short."""
        if self.path.exists():
            kept = (end for record, end in self._lines() if record and record["step"] <= step)
            os.truncate(self.path, max(kept, default=0))

    def damage(self, steps: range = range(0)) -> str | None:
        """Name the first garbled line and the training `steps` without a record; None if there is neither.

        What follows the last whole record does not count as garbled, since a kill may have left it.
        """
        found = [record for record, _ in self._lines()]
        while found and found[-1] is None:
            found.pop()
        missing = sorted(
            set(steps) - {each["step"] for each in found if each and each.get("split") == "train"}
        )
        causes = [f"{self.path}:{found.index(None) + 1} is garbled"] if None in found else []
        if missing:
            span = (
                f"{len(missing)} steps from {missing[0]} to {missing[-1]}"
                if missing[1:]
                else f"step {missing[0]}"
            )
            causes.append(f"{self.path} has no record of {span}")
        return "; ".join(causes) or None

    def sync(self) -> None:
        """Flush the file to disk, if it exists."""
        if self.path.exists():
            files.sync(self.path)

    def _lines(self) -> Iterator[tuple[Record | None, int]]:
        """Yield each line's record, or None if it holds none, and the offset at which the line ends."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                try:
                    record = json.loads(line) if line.endswith(b"\n") else None
                except ValueError:
                    record = None
                is_whole = isinstance(record, dict) and all(key in record for key in self._keys)
                yield record if is_whole else None, file.tell()


def readable(sample: Record) -> Record:
    """Return a sample without the columns that only a program reads: lists of ids, and the action mask."""
    return {
        name: value
        for name, value in sample.items()
        if not (name.endswith(("_ids", "action_mask")) and isinstance(value, list))
    }
