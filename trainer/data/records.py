"""Read the records of plain text, JSON, JSON Lines and Parquet files, each with where it stands.

A `Store` keeps them out of memory, and reads any of them again on demand.
"""

import io
import json
import os
import pickle
import re
import tempfile
import weakref
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from more_itertools import before_and_after

from trainer.data import charsets
from trainer.data.charsets import BOM, TextFile, is_compressed, open_bytes, read_bytes
from trainer.data.indexed import Indexed
from trainer.data.retries import retried
from trainer.errors import InputError

Placed = tuple[str, Any]  # where a record stands, and the record

_SPOOLED_FROM_BYTES = 2**24
# A source that reaches either is not held in memory.
INDEXED_FROM_BYTES = 2**26
INDEXED_FROM_ROWS = 200_000
MAX_LINE = 2**26
MAX_DEPTH = 100  # copying or saving a row recurses, and must stay far from Python's limit

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class Span(NamedTuple):
    """The text of one record, with the number of its first line and its offset in UTF-8."""

    line: int
    start: int
    text: str


class Store:
    """Keeps records out of memory, and reads any of them again on demand. `size` counts their bytes.

    A record is read from its own file if it can be found there by offset, and else from a temporary file.
    """

    def __init__(self) -> None:
        self.size = 0
        # All shards share it, since they may be more than a process can keep open.
        self._spool = tempfile.SpooledTemporaryFile(_SPOOLED_FROM_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)

    def index(
        self, file: TextFile, spans: Iterable[Span], parse: Callable[[str, str], Any]
    ) -> Sequence[Placed]:
        """Return the spans' records, at 24 bytes of memory each. `parse` makes one when it is read."""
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
        """Write records to the temporary file, and return them as a sequence that costs 8 bytes for each."""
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


def line_spans(file: TextFile) -> Iterator[Span]:
    """Yield every line of a file, blank ones included."""
    start = 0
    for number, line in enumerate(file.lines(MAX_LINE), 1):
        yield Span(number, start, line)
        start += len(line.encode())


def _filled_lines(file: TextFile) -> Iterator[Span]:
    return (span for span in line_spans(file) if _bare(span.text).strip())


def _bare(line: str) -> str:
    return line.removeprefix(BOM).rstrip("\r\n")  # files that were joined with `cat` have marks inside


def lines(path: Path, store: Store, encoding: str | None) -> Sequence[Placed]:
    """Read each line that is not blank as a record."""
    file = TextFile(path, encoding)
    return store.index(file, _filled_lines(file), lambda text, where: _bare(text))


def json_records(path: Path, store: Store, encoding: str | None) -> Sequence[Placed]:
    """Read a JSON array or JSON Lines. The content decides which, and not the file's name."""
    file = TextFile(path, encoding)
    if file.first_character() != "[":
        return store.index(file, _filled_lines(file), _parsed)
    text = file.read()
    try:
        records = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}:{getattr(error, 'lineno', 1)}: not valid JSON ({_cause(error)})") from None
    placed = ((f"{path}: item {number}", record) for number, record in enumerate(records, 1))
    return store.copy((where, checked(record, where)) for where, record in placed)


def _parsed(line: str, where: str) -> Any:
    try:
        record = json.loads(line.removeprefix(BOM))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{where}: not valid JSON ({_cause(error)}); each line must hold one whole row"
        ) from None
    may_be_bad = line.count("[") + line.count("{") > MAX_DEPTH or _ESCAPED_SURROGATE.search(line)
    return checked(record, where) if may_be_bad else record


def _cause(error: Exception) -> str:
    return "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", str(error))


def checked(record: Any, where: str) -> Any:
    """Return a parsed value, or raise `InputError` if it is nested too deeply or holds a lone surrogate."""
    level = [record]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                below += [*value, *value.values()]
            elif isinstance(value, list):
                below += value
            elif isinstance(value, str) and (half := _SURROGATE.search(value)):
                raise InputError(
                    f"{where}: {half[0]!a} is half of a character (a lone surrogate), "
                    "as when text is cut within an emoji; remove it"
                )
        if not (level := below):
            return record
    raise InputError(f"{where}: the row is nested more than {MAX_DEPTH} levels deep")


def unpadded(value: Any, *, drops: bool = False) -> Any:
    """Return a row of an Arrow table without the nulls in its calls' arguments and its tools' schemas.

    Arrow gives each object the keys of all objects in its place, and a template would write those.
    """
    if isinstance(value, list):
        is_nested = value and isinstance(value[0], dict | list)
        return [unpadded(each, drops=drops) for each in value] if is_nested else value
    if not isinstance(value, dict):
        return value
    return {
        key: unpadded(each, drops=drops or key in ("arguments", "tools"))
        for key, each in value.items()
        if each is not None or not drops
    }


def parquet(path: Path, store: Store) -> Sequence[Placed]:
    """Read a Parquet file's rows, a batch at a time."""
    import pyarrow

    try:
        return store.copy(_parquet_rows(path))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: cannot be read as Parquet: {error}") from None


def _parquet_rows(path: Path) -> Iterator[Placed]:
    import pyarrow.parquet

    with open_bytes(path):  # it names the cause if the file is a pointer, or cannot be read
        source = io.BytesIO(read_bytes(path)) if is_compressed(path) else path
        file = pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
        if file.metadata.num_rows > charsets.MAX_ROWS:
            raise InputError(f"{path}: holds over {charsets.MAX_ROWS:,} rows; split it")
        if repeated := [name for name, count in Counter(file.schema_arrow.names).items() if count > 1]:
            raise InputError(f"{path}: has two columns called '{repeated[0]}'")
        done = 0
        for batch in file.iter_batches(1024, use_threads=False):
            places = [f"{path}: row {done + number}" for number in range(1, len(batch) + 1)]
            try:
                rows = batch.to_pylist()
            except (OverflowError, ValueError):
                rows = [_parquet_row(batch, number, where) for number, where in enumerate(places)]
            yield from zip(places, map(unpadded, rows), strict=True)
            done += len(batch)


def _parquet_row(batch: Any, number: int, where: str) -> dict[str, Any]:
    row = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            row[name] = column[number].as_py()
        except (OverflowError, ValueError) as error:
            raise InputError(f"{where}: the column '{name}' cannot be read: {error}") from None
    return row
