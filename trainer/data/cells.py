"""The cells of a table: how a CSV or TSV line splits into them, and what each stands for.

A cell's value may be the text that a spreadsheet shows for a number, or a list that pandas wrote out.
"""

import ast
import csv
import datetime
import json
import re
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from typing import Any

from trainer.data.charsets import with_plain_newlines
from trainer.data.records import Span, checked
from trainer.errors import InputError

_LITERAL = r'(?:"[^"]*"|\\.|[_*].|\[\$[^\]]*\]|[-+ $€£¥()%])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})([#0][-#0, \\]*(?<=[#0]))(?:\.(0*)(#*))?(E\+0+)?({_LITERAL})")
_FRACTION_FORMAT = re.compile(r"(#\\? )?\?+/(\?+)")
_LIST_OF_MAPPINGS = re.compile(r"\s*\[\s*\{")
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})


@dataclass(frozen=True)
class Dialect:
    """The way in which a CSV or TSV file separates its cells, whether a program or a person wrote it."""

    separator: str
    is_spaced: bool = False  # whether a space follows each separator

    def cells(self, text: str) -> list[str]:
        """Split one row. A quote that does not enclose a whole cell is part of the text."""
        text = with_plain_newlines(text).removesuffix("\n")
        if '"' not in text and not self.is_spaced:
            return text.split(self.separator)
        try:
            cells = self._first_row(iter([text]))
        except csv.Error:
            return self._as_typed(text)
        has_padded_quote = self.separator != "\t" and any(re.match(' +"', cell) for cell in cells)
        return self._as_typed(text) if has_padded_quote else cells

    def rows(self, lines: Iterator[Span], width: int = 0) -> Iterator[tuple[Span, str | None]]:
        """Join the lines that a quoted cell runs over. Each row comes with any doubt about its quotes.

        `width` is the number of cells in the header, where that is known.
        """
        ahead: deque[Span] = deque()

        def feed(taken: list[Span]) -> Iterator[str]:
            yield with_plain_newlines(taken[0].text)
            while following := ahead.popleft() if ahead else next(lines, None):
                taken.append(following)
                yield following.text

        while first := ahead.popleft() if ahead else next(lines, None):
            taken, doubt, is_one_row = [first], None, True
            if '"' in first.text:
                try:
                    self._first_row(feed(taken))
                except csv.Error:
                    is_one_row = False
                if is_one_row and self._are_rows(taken, width):
                    # Text seldom holds tabs, but often commas.
                    is_one_row = self.separator != "\t"
                    doubt = "a quote joins lines that look like rows into one cell; if it is stray, remove it"
            if not is_one_row:
                ahead.extendleft(reversed(taken[1:]))
                yield first, "a quote does not enclose a cell, so it is kept as typed"
            elif len(taken) > 1:
                yield first._replace(text="".join(span.text for span in taken)), doubt
            else:
                yield first, None

    def _first_row(self, lines: Iterator[str]) -> list[str]:
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=self.is_spaced, strict=True)
        return next(reader, [])

    def _as_typed(self, text: str) -> list[str]:
        mark = re.escape(self.separator)
        cell = re.compile(rf' *+"((?:[^"]|"")*+)" *{mark}|([^{mark}]*){mark}')
        return [
            found[2] if found[1] is None else found[1].replace('""', '"')
            for found in cell.finditer(text + self.separator)
        ]

    def _are_rows(self, lines: list[Span], width: int) -> bool:
        """Return whether the lines of one quoted row would each be a whole row, if the quotes were text."""
        if len(lines) < 2 or width < 2:
            return False
        split = [line.text.split(self.separator) for line in lines if line.text.strip()]
        return all(
            len(cells) == width and cells[0].strip() and not any(cell.startswith(" ") for cell in cells)
            for cells in split
        )


class Formatted(str):
    """The text that a spreadsheet shows for a number. `exact` is the number itself, spelt out."""

    exact: str


def shown(cell: Any) -> tuple[str, str | None]:
    """Return an openpyxl cell's text as its spreadsheet shows it, and a notice if that may be wrong."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return "", None
    if isinstance(value, str):
        text = unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        doubt = "a formula's error is read as text" if cell.data_type == "e" else None
        return text.replace("\r\n", "\n").replace("\r", "\n"), doubt
    if isinstance(value, bool):
        return str(value).upper(), None
    if isinstance(value, int | float):
        number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # a spreadsheet's precision
        exact = f"{number:f}" if abs(number.adjusted()) < 20 else str(value)
        if cell.number_format in ("General", "@", None):
            return exact, None
        if (formatted := _formatted(number, cell.number_format)) is None:
            return exact, f"a number is read without its format {cell.number_format}"
        text = Formatted(formatted)
        text.exact = exact
        return text, None
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        has_year = "y" in cell.number_format.lower()
        return value.date().isoformat(), None if has_year else "a date may have been typed as a fraction"
    return str(value), None


def _formatted(number: Decimal, formats: str) -> str | None:
    """Return a number in one of Excel's number formats, or None if the format is not a usual one."""
    sections = re.sub(r"\[[A-Za-z]+\d*\]", "", formats).split(";")  # without colours
    own = 1 if number < 0 and len(sections) > 1 else 2 if number == 0 and len(sections) > 2 else 0
    sign, number = "-" if number < 0 and not own else "", abs(number)
    if match := _FRACTION_FORMAT.fullmatch(sections[own]):
        fraction = Fraction(number).limit_denominator(10 ** len(match[2]) - 1)
        whole, rest = divmod(fraction, 1)
        return sign + (f"{whole} {rest}" if match[1] and whole and rest else str(fraction))
    if not (match := _NUMBER_FORMAT.fullmatch(sections[own])):
        return None
    before, integer, fixed, optional, exponent, after = match.groups("")
    number *= 100 ** re.sub(r'"[^"]*"|\\.', "", before + after).count("%")
    places = len(fixed + optional)
    if exponent:
        digits = f"{float(number):.{places}E}"
    else:
        rounded = number.quantize(Decimal(10) ** -places, context=Context(999, ROUND_HALF_UP))
        left, _, right = f"{rounded:f}".partition(".")
        left = f"{int(left):,}" if "," in integer else left.zfill(integer.count("0"))
        if re.search("[- ]", integer):  # groups of digits, as in a telephone number
            mask = integer.replace("\\", "").replace("0", "{}")
            if "#" in mask or len(left) != integer.count("0"):
                return None
            left = mask.format(*left)
        digits = f"{left}.{right.rstrip('0').ljust(len(fixed), '0')}".removesuffix(".")
    return f"{sign}{_literal(before)}{digits}{_literal(after)}".strip()


def _literal(part: str) -> str:
    return re.sub(
        r'"([^"]*)"|\\(.)|[_*].|\[\$([^-\]]*)[^\]]*\]', lambda match: "".join(match.groups("")), part
    )


def as_chat(cell: str, where: str) -> Any:
    """Return the messages that a cell spells in JSON or Python, or else the cell."""
    if not _LIST_OF_MAPPINGS.match(cell):
        return cell
    value = as_value(cell, where)
    if isinstance(value, list):
        is_chat = all(
            isinstance(turn, dict) and any(map(set(turn).issuperset, _MESSAGE_KEYS)) for turn in value
        )
        return value if is_chat else cell
    if all(re.search(rf"""['"]{key}['"]\s*:""", cell) for key in ("role", "content")):
        raise InputError(
            f"{where}: the cell looks like a list of messages, but is neither JSON nor Python; "
            "save the table as JSON Lines or Parquet"
        )
    return cell


def as_texts(cell: str, where: str) -> Any:
    """Return the list of texts that a cell spells in JSON or Python, or else the cell."""
    value = as_value(cell, where)
    if not (isinstance(value, list) and value and all(isinstance(each, str) for each in value)):
        return cell
    # NumPy writes no commas, and Python joins texts that stand side by side.
    if (
        len(value) == 1
        and re.search(r"""['"]\s+['"]""", cell)
        and not re.search(r"""['"]\s+['"]""", value[0])
    ):
        raise InputError(
            f"{where}: the list {cell:.40} has no commas; save the table as JSON Lines or Parquet"
        )
    return value


def as_value(cell: str, where: str) -> Any:
    """Return the list or mapping that a cell spells in JSON or Python, or else the cell."""
    for parse in (json.loads, ast.literal_eval) if cell.lstrip().startswith(("[", "{")) else ():
        value = None
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),  # of unknown escapes
        ):
            value = parse(cell.strip())
        if isinstance(value, list | dict):
            return checked(value, where)
    return cell
