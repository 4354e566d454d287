"""Keep the records of a source's files out of memory, and read any of them again on demand."""

import os
import pickle
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from more_itertools import before_and_after

from trainer.data.charsets import TextFile
from trainer.data.indexed import Indexed
from trainer.data.retries import retried
from trainer.errors import InputError

Placed = tuple[str, Any]  # where a record stands, and the record

_SPOOLED_FROM_BYTES = 2**24


class Span(NamedTuple):
    """The text of one record, with the number of its first line and its offset in UTF-8."""

    line: int
    start: int
    text: str


class Store:
    """Records stay in their own file where they can be found again, and otherwise go to a temporary one.

    `size` counts the bytes of them all.
    """

    def __init__(self) -> None:
        self.size = 0
        # All shards share it, since they may be more than a process can keep open.
        self._spool = tempfile.SpooledTemporaryFile(_SPOOLED_FROM_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)

    def index(
        self, file: TextFile, spans: Iterable[Span], parse: Callable[[str, str], Any]
    ) -> Sequence[Placed]:
        """Keep 24 bytes for each span. `parse` gets its text and its place whenever it is read."""
        name, path = str(file.path), file.path.absolute()
        lines, starts, sizes, checksums = array("q"), array("q"), array("I"), array("I")
        verbatim, others = before_and_after(lambda _: file.is_verbatim, spans)
        for span in verbatim:
            raw = span.text.encode()
            lines.append(span.line)
            starts.append(span.start)
            sizes.append(len(raw))
            checksums.append(zlib.crc32(raw))
        self.size += sum(sizes)
        copied = self.copy((f"{name}:{span.line}", span.text) for span in others)

        def get(row: int) -> Placed:
            if row < len(starts):
                where = f"{name}:{lines[row]}"
                text = _unchanged(path, starts[row], sizes[row], checksums[row], where).decode()
            else:
                where, text = copied[row - len(starts)]
            return where, parse(text, where)

        return Indexed(len(starts) + len(copied), get)

    def copy(self, records: Iterable[Placed]) -> Sequence[Placed]:
        """Write the records to the temporary file, and keep 8 bytes for each."""
        ends = array("q", [self._spool.seek(0, os.SEEK_END)])
        for placed in records:
            try:
                ends.append(ends[-1] + self._spool.write(pickle.dumps(placed)))
            except OSError as error:
                raise InputError(
                    f"{placed[0]}: cannot be unpacked into the temporary folder: {error.strerror}; "
                    "set TMPDIR to a folder with room"
                ) from None
            self.size -= len(placed[0])  # where the file lies must not decide whether it counts as large
        self.size += ends[-1] - ends[0]

        def get(row: int) -> Placed:
            self._spool.seek(ends[row])
            return pickle.loads(self._spool.read(ends[row + 1] - ends[row]))

        return Indexed(len(ends) - 1, get)


def _unchanged(path: Path, start: int, size: int, checksum: int, where: str) -> bytes:
    def read() -> bytes:
        # Opened anew each time, so that a file that another has replaced is noticed too.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.pread(descriptor, size, start)
        finally:
            os.close(descriptor)

    try:
        try:
            raw = read()  # setting up the retries takes several times as long as reading a row
        except OSError:
            raw = retried(read)
    except OSError as error:
        raise InputError(f"{where}: the file can no longer be read: {error.strerror}") from None
    if len(raw) != size or zlib.crc32(raw) != checksum:
        raise InputError(f"{where}: the file has changed since it was first read; restore it to go on")
    return raw
