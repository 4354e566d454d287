"""Open a data file for its bytes, and decompress it if its name says so."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

from trainer.errors import InputError

# xopen's name for the format of each ending. It knows neither `.zstd` nor capitals by itself.
COMPRESSIONS = {".gz": "gz", ".zst": "zst", ".zstd": "zst", ".bz2": "bz2", ".xz": "xz"}
_POINTERS = {b"version https://git-lfs.": "git lfs pull", b"/annex/objects/": "git annex get"}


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
