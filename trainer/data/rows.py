"""Read a file of rows: JSON Lines, JSON, CSV, TSV or plain text. Every row knows where it came from."""

import codecs
import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer.errors import InputError, suggest
from trainer.spec import user_code
from trainer.spec.fields import CodeRef


class Row(dict[str, Any]):
    def __init__(self, columns: Mapping[str, Any], where: str) -> None:
        super().__init__(columns)
        self.where = where

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.where}: {cause}")

    def need(self, column: str) -> Any:
        if column not in self:
            raise self.error(
                f"no column '{column}' among {', '.join(self) or 'none'}; "
                f"name yours in the job, as `data.columns: {{{column}: NAME}}`"
            )
        return self[column]


def read_rows(
    path: Path, columns: Mapping[str, str], text_column: str, loader: CodeRef | None = None
) -> list[Row]:
    """`columns` maps our names to the file's. A bare line or string becomes the column `text_column`."""
    rows = []
    for where, record in _loaded(path, loader) if loader else _parsed(path):
        if isinstance(record, str):
            record = {columns.get(text_column, text_column): record}
        if not isinstance(record, dict):
            raise InputError(f"{where}: a row is an object or a string, not {type(record).__name__}")
        rows.append(_renamed(Row(record, where), columns))
    if not rows:
        raise InputError(f"{path}: has no rows")
    return rows


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path}: holds NUL bytes, so it is not UTF-8 text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _renamed(row: Row, columns: Mapping[str, str]) -> Row:
    for ours, theirs in columns.items():
        if theirs not in row:
            raise row.error(f"no column '{theirs}' (data.columns.{ours}); {suggest(theirs, row)}")
    # The file's own names stay, since reward functions receive every column.
    row.update({ours: row[theirs] for ours, theirs in columns.items()})
    return row


Records = Iterator[tuple[str, Any]]


def _parsed(path: Path) -> Records:
    reader = _READERS.get(path.suffix.lower())
    if reader is None or not path.is_file():
        raise InputError(f"{path}: expected a file ending in {', '.join(_READERS)}")
    return reader(path, read_text(path))


def _loaded(path: Path, loader: CodeRef) -> Records:
    """What a user's function makes of a file or folder of any kind."""
    function, name = user_code.load(loader), loader.rpartition(":")[2]
    if not callable(function):
        raise InputError(f"data.loader: {loader} cannot be called")
    records = function(path)
    if isinstance(records, str | Mapping) or not isinstance(records, Iterable):
        raise InputError(
            f"{path}: the loader '{name}' returned {records!r:.60}; it must return or yield rows"
        )
    for number, record in enumerate(records, 1):
        yield f"{path}: row {number} from '{name}'", record


def _lines(path: Path, text: str) -> Records:
    # Not `splitlines`, which also breaks at form feeds and Unicode separators inside a row.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"{path}:{number}", line


def _json_lines(path: Path, text: str) -> Records:
    for where, line in _lines(path, text):
        try:
            yield where, json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InputError(
                f"{where}: not valid JSON ({cause}); each line must hold one whole row"
            ) from None


def _json(path: Path, text: str) -> Records:
    if not text.lstrip().startswith("["):
        yield from _json_lines(path, text)
        return
    try:
        records = json.loads(text)
    except (ValueError, RecursionError) as error:
        line, cause = getattr(error, "lineno", 1), getattr(error, "msg", error)
        raise InputError(f"{path}:{line}: not valid JSON ({cause})") from None
    for number, record in enumerate(records, 1):
        yield f"{path}: item {number}", record


def _table(path: Path, text: str) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text), delimiter="\t" if path.suffix.lower() == ".tsv" else ",", strict=True
    )
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            where, line = f"{path}:{line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if repeated := [name for name in header if name and header.count(name) > 1]:
                    raise InputError(f"{where}: the header names '{repeated[0]}' twice")
            elif len(cells) != len(header):
                raise InputError(
                    f"{where}: {len(cells)} cells, but the header has {len(header)}; "
                    "put cells that contain the separator in double quotes"
                )
            else:
                yield where, {name: cell for name, cell in zip(header, cells, strict=True) if name}
    except csv.Error as error:
        raise InputError(f"{path}:{line}: badly quoted cell ({error})") from None


_READERS: dict[str, Callable[[Path, str], Records]] = {
    ".jsonl": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".txt": _lines,
}
