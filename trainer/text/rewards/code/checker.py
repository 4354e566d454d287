"""The tests' side: it runs them in a sandbox of its own, and prints a line for each that the program passes.

A name that neither the tests nor Python define is looked up in the program, through the pipe.
"""

import builtins
import marshal
import math
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

from trainer.text.rewards.code.remote import OPERATIONS, Link, Operation

PASSED, FAULT = "passed", "fault: "
_TOLERANCE = 1e-6

Case = Callable[[], object]


class _Builtins(dict[str, object]):
    """Python's own names, which a program cannot replace, and behind them the program's."""

    def __init__(self, link: Link, taken: list[str]) -> None:
        super().__init__({name: value for name, value in vars(builtins).items() if name not in taken})
        self._link = link

    def __missing__(self, name: str) -> object:
        return self._link.ask("global", name)


def _of_the_tests_classes(operation: Operation) -> Operation:
    """Guard an operation on attributes. Those of a function or a generator would lead to the answers."""

    def guarded(target: object, name: str, *value: object) -> object:
        if type(target).__module__ != "__main__" or name.startswith("_"):
            raise AttributeError(name)
        return operation(target, name, *value)

    return guarded


# What a program may do with a function, an iterator or another object that a test has passed to it.
_OPERATIONS = {name: OPERATIONS[name] for name in ("call", "iter", "next", "bool", "hash", "eq", "ne")} | {
    name: _of_the_tests_classes(OPERATIONS[name]) for name in ("getattr", "setattr")
}


def is_close(result: float, expected: float) -> bool:
    """Say whether a number is within the tolerance of an expected fraction."""
    return math.isclose(result, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)


def _matches(result: object, expected: object) -> bool:
    """Compare a result with what JSON has made of the right one, in which tuples are lists and keys text."""
    if isinstance(expected, list):
        is_as_long = isinstance(result, list | tuple) and len(result) == len(expected)
        return is_as_long and all(map(_matches, result, expected))  # type: ignore[call-overload]
    if isinstance(expected, dict) and isinstance(result, dict):
        ours, theirs = ({str(key): value for key, value in each.items()} for each in (result, expected))
        return ours.keys() == theirs.keys() and all(_matches(ours[key], theirs[key]) for key in theirs)
    if isinstance(expected, float) and isinstance(result, int | float):
        return is_close(result, expected)
    return (result == expected) is True  # an array would compare its elements


def _calls(link: Link, function: str, cases: list[tuple[list[object], list[object]]]) -> Iterator[Case]:
    def test(arguments: list[object], accepted: list[object]) -> None:
        try:
            found = getattr(link.ask("global", "Solution")(), function)  # type: ignore[operator]
        except (KeyError, AttributeError):
            found = link.ask("global", function)
        result = found(*arguments)
        assert any(_matches(result, each) for each in accepted)

    return (partial(test, *case) for case in cases)


def _asserts(link: Link, helpers: str, setup: str, cases: list[str], names: list[str]) -> Iterator[Case]:
    scope = vars(sys.modules.setdefault("tests", ModuleType("__main__")))
    scope["__builtins__"] = _Builtins(link, names)
    exec(helpers, scope)  # the prompt's own, since a program could redefine its copies to make a test pass
    exec(setup, scope)
    return (partial(exec, case, scope) for case in cases)


def main() -> None:
    """Run the tests that are on the standard input."""
    tests, link, report = marshal.loads(sys.stdin.buffer.read()), Link(_OPERATIONS), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # a test may print what the program has returned

    def attempt(case: Case) -> bool:
        """Say whether a test passes. If it fails before it has reached the program, it is itself at fault."""
        try:
            case()
        except BaseException as error:
            if not link.is_used:
                os.write(report, f"{FAULT}fail by themselves: {error!r:.200}\n".encode(errors="replace"))
                os._exit(0)
            return False
        return not link.is_broken  # a bare `except` may have hidden that

    def set_up() -> None:
        if "function" in tests:
            cases.extend(_calls(link, tests["function"], tests["cases"]))
        else:
            cases.extend(_asserts(link, tests["helpers"], tests["setup"], tests["cases"], tests["names"]))

    cases: list[Case] = []
    attempt(set_up)  # if this fails, there are no cases to pass
    for case in cases:
        if attempt(case):
            os.write(report, f"{PASSED}\n".encode())
        elif tests["stops_early"]:
            break
    if not link.is_used:
        os.write(report, f"{FAULT}never use the program\n".encode())
    os._exit(0)
