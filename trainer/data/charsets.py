"""Read a data file as bytes or as text: decompress it if its name says so, and find its encoding."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

from bs4.dammit import EncodingDetector, UnicodeDammit
from more_itertools import consume

from trainer.data.notices import excerpt, notify
from trainer.errors import InputError

# xopen's name for the format of each ending. It knows neither `.zstd` nor capitals by itself.
COMPRESSIONS = {".gz": "gz", ".zst": "zst", ".zstd": "zst", ".bz2": "bz2", ".xz": "xz"}
_POINTERS = {b"version https://git-lfs.": "git lfs pull", b"/annex/objects/": "git annex get"}
MAX_BYTES = 2**30  # of a file that is compressed or read whole, once it is unpacked
MAX_ROWS = 20_000_000  # of a compressed file
BOM = "\ufeff"

_BLOCK = 2**16
_USUAL = ["utf-8", "windows-1252"]  # with more to choose from, most short lines are misread
_UNDECODABLE = "\udc80"
codecs.register_error("rlk-mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))
_REMEDY = "state the file's encoding as `data.encoding`, or save it as UTF-8"


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSIONS


def inner_name(path: Path) -> Path:
    """Return the path without the ending of its compression."""
    return path.with_suffix("") if is_compressed(path) else path


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for reading. A failure to read or decompress it becomes an `InputError`."""
    try:
        with path.open("rb") as file:
            for start, command in _POINTERS.items():
                if file.peek(len(start)).startswith(start):
                    raise InputError(f"{path}: is a pointer to the data, which `{command}` fetches")
            with _decompressed(file, path) if is_compressed(path) else file as content:
                yield content
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}") from None


@contextmanager
def _decompressed(file: BinaryIO, path: Path) -> Iterator[IO[bytes]]:
    from xopen import xopen  # it loads every codec, and most jobs need none

    try:
        # With any other number of threads, xopen starts a helper program for some formats.
        with xopen(file, "rb", threads=0, format=COMPRESSIONS[path.suffix.lower()]) as content:
            yield content
    except InputError:
        raise
    except Exception as error:  # each codec has a type of its own
        raise InputError(f"{path}: cannot be read: {error}") from None


def _blocks(path: Path) -> Iterator[bytes]:
    size = lines = returns = 0
    with open_bytes(path) as file:
        while block := file.read(_BLOCK):
            size += len(block)
            if size > MAX_BYTES:
                raise InputError(
                    f"{path}: holds over {MAX_BYTES >> 30} GiB; split it, or use uncompressed JSON Lines"
                )
            if is_compressed(path):
                lines, returns = lines + block.count(b"\n"), returns + block.count(b"\r")
                if max(lines, returns) > MAX_ROWS:
                    raise InputError(f"{path}: holds over {MAX_ROWS:,} lines; split or decompress it")
            yield block


def read_bytes(path: Path) -> bytes:
    """Read a whole file, and decompress it if its name says so."""
    return b"".join(_blocks(path))


def read_text(path: Path, encoding: str | None = None) -> str:
    """Read a whole file as text in which every line ends in a plain newline."""
    return TextFile(path, encoding).read()


def with_plain_newlines(text: str) -> str:
    """Return text without a byte-order mark, and with the line ends of Unix."""
    return text.removeprefix(BOM).replace("\r\n", "\n").replace("\r", "\n")


class TextFile:
    """A text file in the encoding that the job or its byte-order mark states.

    Without one, each line is UTF-8 or else Windows-1252, so that a damaged line spoils no other.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        if is_compressed(path):
            consume(_blocks(path))  # which enforces the limits before any parsing
        with open_bytes(path) as file:
            marked = EncodingDetector.strip_byte_order_mark(file.read(4))[1]
        stated = encoding or (marked if marked != "utf-8" else None)
        self.path, self._encoding = path, stated and codecs.lookup(stated).name.removesuffix("-sig")
        # Whether the lines read so far lie in the file as their UTF-8, and so can be found again by offset.
        self.is_verbatim = self._encoding in (None, "utf-8") and not is_compressed(path)
        self._has_told = False

    def lines(self, longest: int) -> Iterator[str]:
        """Yield each line with the ending that it has in the file, and refuse one above `longest`."""
        # Not `splitlines`, which also breaks at form feeds and Unicode separators inside a row.
        with self._open(self._encoding or "latin-1") as text:  # in which each byte is one character
            for number, line in enumerate(iter(lambda: text.readline(longest + 1), ""), 1):
                if len(line) > longest:
                    raise InputError(
                        f"{self.path}:{number}: the line is longer than {longest >> 20} MiB; "
                        "a line holds one row"
                    )
                if "\0" in line:
                    raise InputError(f"{self.path}:{number}: holds NUL bytes; if it is text, {_REMEDY}")
                if line.isascii():
                    yield line
                else:
                    yield self._checked(number, line) if self._encoding else self._decoded(number, line)

    def read(self) -> str:
        """Return the whole text, in which every line ends in a plain newline."""
        if self.path.stat().st_size > MAX_BYTES:
            raise InputError(f"{self.path}: holds over {MAX_BYTES >> 30} GiB; split it, or use JSON Lines")
        whole = io.StringIO()
        whole.writelines(map(with_plain_newlines, self.lines(MAX_BYTES)))
        return whole.getvalue()

    def first_character(self) -> str:
        """Return the first character that is not blank, if there is one near the start."""
        with self._open(self._encoding or "utf-8") as text:
            return text.read(_BLOCK).removeprefix(BOM).lstrip()[:1]

    @contextmanager
    def _open(self, encoding: str) -> Iterator[io.TextIOWrapper]:
        with open_bytes(self.path) as file, io.TextIOWrapper(file, encoding, "rlk-mark", newline="") as text:
            try:
                yield text
            except UnicodeError:  # UTF-16 without a byte-order mark
                raise self._refusal(1) from None

    def _decoded(self, number: int, line: str) -> str:
        raw = line.encode("latin-1")
        found = UnicodeDammit(raw, _USUAL)
        if found.unicode_markup is None or found.original_encoding not in _USUAL:
            raise self._refusal(number)
        text = BOM * raw.startswith(codecs.BOM_UTF8) + found.unicode_markup  # the mark counts in offsets
        if found.original_encoding != "utf-8":
            self.is_verbatim = False
            self._tell("lines that are not UTF-8 are read as Windows-1252", number, text)
        return text

    def _checked(self, number: int, line: str) -> str:
        assert self._encoding
        if _UNDECODABLE in line:
            raise self._refusal(number)
        if not (self._has_told or self._encoding.startswith("utf")):
            if UnicodeDammit(line.encode(self._encoding), _USUAL).original_encoding == "utf-8":
                self._tell(f"the file looks like UTF-8, but is read as {self._encoding}", number, line)
            self._has_told = True
        return line

    def _tell(self, doubt: str, number: int, line: str) -> None:
        if not self._has_told:
            first = next(at for at, character in enumerate(line.strip() + BOM) if not character.isascii())
            shown = excerpt(line, first)
            notify(f"{self.path}: {doubt}, and line {number} as {shown}. If that is wrong, {_REMEDY}.")
        self._has_told = True

    def _refusal(self, number: int) -> InputError:
        name = (self._encoding or "utf-8").upper()
        return InputError(f"{self.path}:{number}: not {name} text; mend the line, {_REMEDY}")
