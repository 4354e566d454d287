"""Tell the user what was guessed or left out while a file was read."""

import sys
from contextlib import suppress
from functools import cache

from trainer.spec.secrets import redact


@cache
def notify(text: str) -> None:
    """Print a notice to stderr once, however often the process reads the file.

    The command reads all data before it starts a rank, so the user sees the command's notice. A rank's copy
    of it goes to the rank's log.
    """
    escaped = "".join(each if each.isprintable() else repr(each)[1:-1] for each in redact(text))
    with suppress(OSError):
        print(f"notice: {escaped}", file=sys.stderr, flush=True)


def excerpt(text: str, around: int = 0) -> str:
    """Quote a few words of a file. Secrets are masked first, since one that is cut would not be found."""
    text, start = redact(text).strip(), max(0, around - 30)
    return repr(text[start : start + 80])
