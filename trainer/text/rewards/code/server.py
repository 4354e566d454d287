"""The program's side of a test: it loads the program, and calls it as the checker asks.

The program can change all of this, and gains nothing by that: it can only choose what its functions return.
"""

import os
import sys
from types import ModuleType

from trainer.text.rewards.code.remote import OPERATIONS, GoneError, Link

SOLUTION = "solution.py"


def main(with_typing: bool) -> None:
    """Serve the program. Its module is not `__main__`, so a demonstration under that guard is not run."""
    names = vars(sys.modules.setdefault("solution", ModuleType("solution")))
    link = Link(OPERATIONS | {"global": names.__getitem__})
    if with_typing:  # LeetCode's signatures, which APPS has, use `List` without importing it
        exec("from typing import *", names)
    with open(SOLUTION, "rb") as file:  # noqa: PTH123 (every program would pay for importing pathlib)
        exec(compile(file.read(), SOLUTION, "exec"), names)
    try:
        link.serve()
    except GoneError:
        os._exit(0)
