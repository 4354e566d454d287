"""The files of a stage's journal, which holds what its tools, environments, agents and rewards answered.

    journal/index.jsonl             a line for each finished segment, with the hash of its entries
    journal/start.json              the number of the latest start, and what its answers depend on
    journal/train-000012/2-0.jsonl  the entries that rank 0 of the second start used in step 12

A segment holds the entries of one training step or one evaluation. Each file has a single writer, since NFS
cannot append from two machines at once.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from trainer.data.retries import retried
from trainer.errors import Exit, InputError, RlkError
from trainer.runs import files
from trainer.runs.records import Record, Records

SETUP = "setup"  # the segment of what is asked while a method is built, such as the tools' schemas


class UnknownRequestError(RlkError):
    """A replay has made a request that the run did not make, so the two differ."""

    exit_code = Exit.DIFFERS


def segment_name(split: str, step: int) -> str:
    """Return the name of the segment of a training step, or of an evaluation after that step."""
    return f"{split}-{step:06d}"


def step_of(segment: str) -> int:
    """Return the step in a segment's name, or 0 if it has none."""
    number = segment.rpartition("-")[2]
    return int(number) if number.isdecimal() else 0


def line_of(key: str, value: object) -> bytes:
    """Return an entry as its line in a file."""
    return json.dumps([key, value], separators=(",", ":"), default=str).encode() + b"\n"


def hash_line(line: bytes) -> bytes:
    """Return the SHA-256 of an entry's line."""
    return hashlib.sha256(line).digest()


def hash_segment(line_hashes: Iterable[bytes]) -> str:
    """Return the hash of a segment, which depends neither on its entries' order nor on their files."""
    return hashlib.sha256(b"".join(sorted(set(line_hashes)))).hexdigest()


@dataclass(frozen=True)
class JournalFolder:
    """This reads and checks the folder `journal/` of one stage."""

    path: Path

    @property
    def index(self) -> Records:
        """The finished segments, each with the step after which it was finished and the start that did so."""
        return Records(self.path / "index.jsonl", ("step", "segment", "start", "sha256"))

    def finished(self) -> dict[str, Record]:
        """Return the latest record of each finished segment, by name."""
        return {record["segment"]: record for record in self.index}

    def file(self, segment: str, start: int, rank: int) -> Path:
        """Return the path of the entries that one rank of one start used in a segment."""
        return self.path / segment / f"{start}-{rank}.jsonl"

    def files_by_start(self, segment: str) -> list[tuple[int, Path]]:
        """Return a segment's files, each with the start that wrote it, from the earliest start on."""
        names = files.names_in(self.path / segment) or ()
        starts = ((name.partition("-")[0], name) for name in names if name.endswith(".jsonl"))
        return sorted((int(start), self.path / segment / name) for start, name in starts if start.isdecimal())

    def read(self, segment: str, start: int | None = None) -> dict[str, bytes]:
        """Return a segment's lines by their keys: those of one `start`, or else the latest of all starts."""
        paths = (path for own, path in self.files_by_start(segment) if start in (None, own))
        return {key: line for path in paths for key, line in _entries(path)}

    def is_whole(self, record: Record) -> bool:
        """Say whether the files of a finished segment have the hash that the index holds."""
        return _has_the_hash(self.read(record["segment"], record["start"]), record)

    def read_checked(self, record: Record) -> dict[str, bytes]:
        """Return the lines of a finished segment, or raise `InputError` if they lack the index's hash."""
        lines = self.read(record["segment"], record["start"])
        if not _has_the_hash(lines, record):
            raise InputError(
                f"{self.path / record['segment']} is not what the run recorded: an entry is missing or has "
                "been changed, so the run cannot be replayed"
            )
        return lines

    def sha256(self) -> str | None:
        """Return the journal's hash for the lock, or None if it is empty. This reads only the index."""
        hashes = _running_hashes(self.finished().values())
        return hashes[-1] if hashes else None

    def matching(self, sha256: str) -> dict[str, Record]:
        """Return the finished segments that a lock's hash covers, or raise `InputError` if it fits none.

        A run may have gone on after its lock was written, so the hash may be of the opening segments alone.
        """
        finished = self.finished()
        if sha256 not in (hashes := _running_hashes(finished.values())):
            raise InputError(
                f"{self.index.path} does not have the hash that the lock holds: the journal is another "
                "run's, or has been changed, so the run cannot be replayed"
            )
        return dict(list(finished.items())[: hashes.index(sha256) + 1])


def _has_the_hash(lines: dict[str, bytes], record: Record) -> bool:
    return bool(hash_segment(map(hash_line, lines.values())) == record["sha256"])


def _running_hashes(records: Iterable[Record]) -> list[str]:
    def extend(before: str, record: Record) -> str:
        return hashlib.sha256(f"{before} {record['segment']} {record['sha256']}".encode()).hexdigest()

    return list(accumulate(records, extend, initial=""))[1:]


def _entries(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield each key of a file with its line, and skip a line that a kill has cut short."""
    with suppress(FileNotFoundError), retried(lambda: path.open("rb")) as file:
        for line in file:
            with suppress(ValueError, TypeError):
                key, _ = json.loads(line)
                if isinstance(key, str) and line.endswith(b"\n"):
                    yield key, line
