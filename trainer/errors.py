"""The errors that reach a user as a message, and the exit codes."""

import difflib
import importlib.util
from collections.abc import Iterable
from enum import IntEnum


class Exit(IntEnum):
    """The exit codes of rlk's commands and of a pod's supervisor."""

    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    DIFFERS = 3
    INTERRUPTED = 130
    STOPPED = 143


class RlkError(Exception):
    """A failure whose message says all there is to say, so it is shown without a traceback."""

    exit_code = Exit.FAILED


class InputError(RlkError, ValueError):
    """A bad job, data file or command line."""

    exit_code = Exit.BAD_INPUT


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the remedy for a misspelt name: the nearest valid one, or else a list of them all."""
    names = sorted(choices)
    if nearest := difflib.get_close_matches(word, names, n=1, cutoff=0.5):
        return f"did you mean '{nearest[0]}'?"
    return f"choose from {', '.join(names)}" if names else "there are none"


def first_line(error: BaseException) -> str:
    """Return an error as one line, with its type unless it is one of rlk's."""
    line = str(error).strip().partition("\n")[0].rstrip(".")
    return line if isinstance(error, RlkError) else f"{type(error).__name__}: {line}"


def require(module: str, extra: str, needed_for: str) -> None:
    """Raise `InputError` if a module is missing, and name the extra of rlk that installs it."""
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"{needed_for} needs the package '{module}'. "
            f"Install rlk again with its extra '{extra}': in a checkout, "
            f"`pip install '.[{extra}]' -c constraints.txt`."
        )
