"""Append-only JSON Lines files whose records carry a step: the metrics and the training samples."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainer.runs import files

Record = dict[str, Any]


def is_measured(name: str) -> bool:
    """Times and sizes differ between two runs that computed the same thing."""
    return name.endswith(("_seconds", "_per_second", "_gib"))


def computed(record: Record) -> Record:
    return {name: value for name, value in record.items() if not is_measured(name)}


def to_lines(records: Iterable[Record]) -> str:
    return "".join(json.dumps(record, default=str) + "\n" for record in records)


class Records:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[Record]:
        return (record for record, _ in self._whole_lines())

    def append(self, records: Iterable[Record]) -> None:
        if lines := to_lines(records):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(lines)

    def rewind(self, step: int) -> None:
        """Drop what came after `step`, and a line that a kill tore."""
        if self.path.exists():
            os.truncate(
                self.path, sum(size for record, size in self._whole_lines() if record["step"] <= step)
            )

    def sync(self) -> None:
        if self.path.exists():
            files.sync(self.path)

    def _whole_lines(self) -> Iterator[tuple[Record, int]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n") or not line.startswith(b"{"):
                    return
                yield json.loads(line), len(line)
