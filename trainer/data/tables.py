"""CSV, TSV and xlsx files, as people and spreadsheets save them: a header, and the rows under it.

The separator is a comma, a semicolon, a tab or a bar. A workbook's numbers are read as they are shown, such
as 007 or 25%, but exactly in a column of numbers such as `reward`.
"""

import csv
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, TypeVar

from trainer.data import charsets
from trainer.data.cells import Dialect, Formatted, as_chat, as_texts, as_value, shown
from trainer.data.charsets import TextFile, read_bytes, with_plain_newlines
from trainer.data.notices import excerpt, notify
from trainer.data.records import MAX_LINE, Placed, Span, Store, line_spans
from trainer.errors import InputError

T = TypeVar("T")
_Line = tuple[str, list[str], T]  # where it is, its cells, and what its reader keeps of it

_MOST_TITLE_LINES = 20
_WITH_COMMA = re.compile(r"[-+]?\d*,\d+(e[-+]?\d+)?", re.IGNORECASE)
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_TOTAL = re.compile(r"((grand |sub-?)?total[es]?|sum|summe|gesamt|totaal|average|итого|合计|合計) ?:?")
_FIGURE = re.compile(r"[-+($€£\s]*\d[\d.,\s]*[%)$€£]?|=.*")


def plain(name: str) -> str:
    """Return a column's name in lower case, without the spaces around it."""
    return name.strip().lower()


def separated(
    path: Path,
    usual: str,
    known: Collection[str],
    numeric: Collection[str],
    columns: Mapping[str, str],
    encoding: str | None,
    store: Store,
) -> Sequence[Placed]:
    """Read a CSV or TSV file. `columns` maps our names to the file's.

    The separator is the one under which a line near the top names most of the `known` columns.
    """
    file = TextFile(path, encoding)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    opening = with_plain_newlines(next(file.lines(MAX_LINE), ""))
    stated = re.fullmatch(r'"?sep=(.)"?\n', opening)  # Excel's hint

    def lines(dialect: Dialect, start: int, width: int = 0) -> Iterator[_Line[Span]]:
        doubts = _Doubts()
        for span, doubt in dialect.rows(dropwhile(lambda span: span.line < start, line_spans(file)), width):
            if any(map(str.strip, cells := dialect.cells(span.text))):
                if doubt and width:
                    doubts.add(doubt, f"{path}:{span.line}", span.text)
                yield f"{path}:{span.line}", cells, span
        doubts.tell()

    def fitness(top: list[_Line[Span]]) -> tuple[int, int]:
        cells = top[_header_among(top, known)][1] if top else []
        return _recognised(cells, known), len(cells)

    tops = {
        mark: list(islice(lines(Dialect(mark), 2 if stated else 1), _MOST_TITLE_LINES + 1))
        for mark in dict.fromkeys(stated[1] if stated else usual + ",;\t|")
    }
    separator = max(tops, key=lambda mark: fitness(tops[mark]))
    if not (top := tops[separator]):
        return []
    header = _Header(top, known, numeric, columns, commas_are_decimal=separator == ";")
    _, names, span = top[header.number]
    dialect = Dialect(separator, separator != "\t" and span.text.count(f"{separator} ") == len(names) - 1 > 0)
    below = islice(lines(dialect, span.line, len(header.names)), 1, None)
    return store.index(
        file,
        (span for _, _, span in header.rows_among(below)),
        lambda text, where: header.record(dialect.cells(text), where),
    )


def workbook(
    path: Path,
    known: Collection[str],
    numeric: Collection[str],
    columns: Mapping[str, str],
    store: Store,
) -> Sequence[Placed]:
    """Read the one visible sheet of an xlsx file that holds data."""
    import openpyxl

    content = io.BytesIO(read_bytes(path))
    try:
        if sum(part.file_size for part in zipfile.ZipFile(content).infolist()) > charsets.MAX_BYTES:
            raise ValueError(f"it holds over {charsets.MAX_BYTES >> 30} GiB; save it as CSV")
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it drops
            sheets = {
                sheet.title: list(_sheet_lines(path, sheet))
                for sheet in openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets
                if sheet.sheet_state == "visible"
            }
    except Exception as error:  # of zipfile, of the XML parser, or its own
        raise InputError(f"{path}: cannot be read as an xlsx workbook: {error}") from None
    filled = {title: lines for title, lines in sheets.items() if lines}
    ours = [
        title for title, lines in filled.items() if _recognised(lines[_header_among(lines, known)][1], known)
    ]
    if len(ours) > 1:
        raise InputError(
            f"{path}: the sheets '{ours[0]}' and '{ours[1]}' both hold data; save one of them alone"
        )
    if not filled:
        return []
    title = next(iter(ours or filled))
    if len(filled) > 1:
        notify(f"{path}: only the sheet '{title}' is read, of {', '.join(filled)}")
    header, doubts = _Header(filled[title], known, numeric, columns), _Doubts()
    rows = list(header.rows_among(filled[title][header.number + 1 :]))
    for where, cells, own in rows:
        for column, doubt in own.items():
            doubts.add(doubt, where, cells[column])
    doubts.tell()
    return store.copy((where, header.record(cells, where)) for where, cells, _ in rows)


def _sheet_lines(path: Path, sheet: Any) -> Iterator[_Line[dict[int, str]]]:
    sheet.reset_dimensions()  # some programs record them wrongly
    width = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        read = list(map(shown, row))
        cells = [text for text, _ in read]
        if any(map(str.strip, cells)):
            width = max(width, len(cells))
            doubts = {column: doubt for column, (_, doubt) in enumerate(read) if doubt}
            yield f"{path}: sheet '{sheet.title}', row {number}", cells + [""] * (width - len(cells)), doubts


def _recognised(cells: Iterable[str], known: Collection[str]) -> int:
    return sum(plain(cell) in known for cell in cells)


def _header_among(lines: Sequence[_Line[Any]], known: Collection[str]) -> int:
    """Return the index of the header among a table's lines. What stands above it is a title."""
    top = range(min(len(lines), _MOST_TITLE_LINES + 1))
    best = max(top, key=lambda number: _recognised(lines[number][1], known))
    filled = [sum(bool(cell.strip()) for cell in line[1]) for line in lines[: best + 1]]
    # Above a header stand only shorter lines. Otherwise this is a row that happens to hold a column's name.
    return best if all(count < filled[-1] or count == 1 for count in filled[:-1]) else 0


class _Doubts:
    """Gathers a table's notices, so that each kind is told once with its first example."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[str, str]] = {}
        self._counts: Counter[str] = Counter()

    def add(self, doubt: str, where: str, text: str) -> None:
        self._first.setdefault(doubt, (where, text))
        self._counts[doubt] += 1

    def tell(self) -> None:
        for doubt, (where, text) in self._first.items():
            more = self._counts[doubt] - 1
            notify(f"{where}: {doubt}: {excerpt(text)}" + (f" (and {more:,} more)" if more else ""))


class _Header:
    """A table's header, found among its top lines. It turns the lines below it into records."""

    def __init__(
        self,
        top: Sequence[_Line[Any]],
        known: Collection[str],
        numeric: Collection[str],
        columns: Mapping[str, str],
        *,
        commas_are_decimal: bool = False,
    ) -> None:
        self.number = _header_among(top, known)
        self._where, cells, _ = top[self.number]
        self.names = list(map(plain, cells))
        if repeated := [name for name, count in Counter(self.names).items() if name and count > 1]:
            raise InputError(f"{self._where}: the header names '{repeated[0]}' twice")
        while not self.names[-1]:
            self.names.pop()
        if self.number:
            notify(f"{self._where}: this is the header, so the lines above it are skipped as a title")
        self._named = set(self.names) - {""}
        self._commas_are_decimal = commas_are_decimal

        def theirs(*ours: str) -> set[str]:
            return self._named & {plain(columns.get(name, name)) for name in ours}

        self._numeric = self._named & set(numeric)
        self._chats = (theirs("conversations") | (self._named & set(known))) - self._numeric
        self._lists, self._values = theirs("references"), theirs("tools", "chat_template_kwargs")

    def rows_among(self, lines: Iterable[_Line[T]]) -> Iterator[_Line[T]]:
        """Yield the lines that are data, without repeated headers and the totals at the end."""
        doubts, totals = _Doubts(), list[_Line[T]]()
        for line in lines:
            where, cells, _ = line
            filled = [name for cell in cells if (name := plain(cell))]
            if len(filled) == len(self._named) and self._named == set(filled):
                if list(map(plain, cells[: len(self.names)])) != self.names:
                    raise InputError(f"{where}: a second header has the columns in another order")
                doubts.add("a repeated header is skipped", where, ", ".join(cells))
            elif (
                len(self.names) > 1
                and _TOTAL.fullmatch(filled[0])
                and all(map(_FIGURE.fullmatch, filled[1:]))
            ):
                totals.append(line)
                continue
            else:
                yield from totals  # rows follow, so these were rows too
                totals.clear()
                yield line
        for where, cells, _ in totals:
            doubts.add("a row of totals is skipped", where, ", ".join(cells))
        doubts.tell()

    def record(self, cells: list[str], where: str) -> dict[str, Any]:
        """Return a row's cells by their columns' names."""
        if len(cells) < len(self.names) or any(map(str.strip, cells[len(self.names) :])):
            raise InputError(
                f"{where}: {len(cells)} cells, but the header has {len(self.names)}; "
                "put cells that contain the separator in double quotes, and double the quotes inside them"
            )
        record: dict[str, Any] = {}
        for name, cell in zip(self.names, cells, strict=False):
            if name in self._numeric:
                record[name] = self._number(cell, name, where)
            elif name:
                record[name] = self._value(str(cell), name, where)
        return record

    def _value(self, cell: str, name: str, where: str) -> Any:
        if name in self._values:
            return as_value(cell, where)
        value = as_chat(cell, where) if name in self._chats else cell
        if name in self._lists and value is cell and (value := as_texts(cell, where)) is not cell:
            notify(
                f"{self._where}: cells of '{name}' that spell a list of texts are read as several answers; "
                "to keep them as text, use JSON Lines"
            )
        return value

    def _number(self, cell: str, name: str, where: str) -> str:
        if isinstance(cell, Formatted):
            return cell.exact
        if not _WITH_COMMA.fullmatch(figure := cell.strip()):
            return cell
        if _MAY_BE_THOUSANDS.fullmatch(figure) and not self._commas_are_decimal:
            raise InputError(
                f"{where}: the comma in the {name} {figure} is ambiguous; write decimals with a point"
            )
        return figure.replace(",", ".")
