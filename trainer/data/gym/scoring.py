"""Score untrusted answers with a generator's own scorer, in a worker process.

One process scores many answers, so none of them may run as code: it could report its own score, or change
a later one. The scorers' `eval` therefore reads only literals here, and sympy's parser only mathematics.
"""

import ast
import contextlib
import functools
import json
import math
import os
import re
import resource
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from trainer.data.gym.library import generator
from trainer.errors import first_line

VERSION = "0.1.25"  # of the library, whose scorers were read for the tables below
MEMORY_MB = 2048
# The generators whose scorers pass an answer to `eval`, and those that pass it to sympy's parser.
USE_EVAL = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"}
USE_SYMPY = {"countdown", "puzzle24", "polynomial_multiplication"}
USE_SYMPY |= {"simple_integration", "intermediate_integration"}
NEED_THE_SANDBOX = USE_EVAL | USE_SYMPY

# `integrate` and `expand` are not among these, since they would solve the task for the model.
_FUNCTIONS = {"sqrt", "exp", "log", "ln", "Abs", "abs", "pi", "sin", "cos", "tan", "cot", "sec", "csc"}
_FUNCTIONS |= {"asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
_MATHEMATICS = re.compile(r"[A-Za-z0-9+\-*/^(). \t\n]*")
_ATTRIBUTE = re.compile(r"\.\s*[A-Za-z]")
_ARITHMETIC = re.compile(r"[0-9+\-*/() \t\n]*")

Entry = dict[str, Any]


def _makes_24(answer: str, entry: Entry) -> bool:
    from sympy import parse_expr

    has_the_numbers = sorted(map(int, re.findall(r"\d+", answer))) == sorted(entry["metadata"]["numbers"])
    return has_the_numbers and bool(_ARITHMETIC.fullmatch(answer)) and parse_expr(answer) == 24


# What an answer must also satisfy, where the generator's scorer gives full marks to wrong ones.
_FURTHER_CHECKS: dict[str, Callable[[str, Entry], object]] = {
    "complex_arithmetic": lambda answer, _: "nan" not in answer.lower(),  # `nan` is near every number
    "countdown": lambda answer, _: _ARITHMETIC.fullmatch(answer),  # `E/E` is a 1 that uses no number
    # Any text that is not empty counts as `True`, and so does the reference `False`.
    "game_of_life_halting": lambda answer, entry: answer.lower() == entry["answer"].lower(),
    "gsm_symbolic": lambda answer, _: not answer.startswith("-"),  # the sign is not read
    "puzzle24": _makes_24,  # any four numbers pass, and so does 24.5
}


def score(name: str, dataset: Any, answer: str, entry: str) -> float:
    """Return an answer's score from 0 to 1. `entry` is the generator's item, as a Python literal.

    A few scorers, such as that of `gsm_symbolic`, read only an answer's start.
    """
    item = ast.literal_eval(entry)  # a new copy, since a scorer may change it
    with _without_code(name, dataset):
        try:
            if not answer or (name in _FURTHER_CHECKS and not _FURTHER_CHECKS[name](answer, item)):
                return 0.0
            found = float(dataset.score_answer(answer, item))
        except Exception:  # some scorers raise on an answer that they cannot read
            return 0.0
    return min(max(found, 0.0), 1.0) if math.isfinite(found) else 0.0


@contextlib.contextmanager
def _without_code(name: str, dataset: Any) -> Iterator[None]:
    if name in USE_EVAL:
        with mock.patch.dict(vars(sys.modules[type(dataset).__module__]), eval=ast.literal_eval):
            yield
    elif name in USE_SYMPY:
        from sympy.core.random import seed
        from sympy.parsing import sympy_parser

        seed(0)  # sympy tests some equalities at random points
        guarded = functools.partial(_only_mathematics, sympy_parser.stringify_expr)
        with mock.patch.object(sympy_parser, "stringify_expr", guarded):  # whatever sympy parses passes here
            yield
    else:
        yield


def _only_mathematics(translate: Callable[..., str], text: str, *arguments: Any) -> str:
    names = set(re.findall(r"[A-Za-z][A-Za-z0-9]+", text)) - _FUNCTIONS
    if names or not _MATHEMATICS.fullmatch(text) or _ATTRIBUTE.search(text):
        raise ValueError("not a mathematical expression")
    return translate(text, *arguments)


def silence() -> None:
    """Discard what the library prints and warns of, which would fill a pipe or a log."""
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115, PTH123
    warnings.simplefilter("ignore")


def serve() -> None:
    """Answer each line of JSON with one. The process's arguments are the descriptors to read and to write.

    SIGPROF ends the process once an answer has used up its CPU time, since nothing else can interrupt
    arithmetic such as 9**9**9.
    """
    silence()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    load = functools.cache(lambda name, settings: generator(name, json.loads(settings), seed=1))
    with os.fdopen(int(sys.argv[1]), "rb") as requests, os.fdopen(int(sys.argv[2]), "w") as replies:
        for line in requests:
            item, answer, seconds = json.loads(line)
            try:
                dataset = load(item["generator"], json.dumps(item["settings"]))
                print(json.dumps("loaded"), file=replies, flush=True)
                signal.setitimer(signal.ITIMER_PROF, seconds)
                reply: float | str = score(item["generator"], dataset, answer, item["entry"])
            except Exception as error:
                reply = first_line(error)
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    if sys.platform == "linux":  # a sandbox sets this limit itself
        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_MB * 2**20,) * 2)
    serve()
