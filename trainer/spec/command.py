"""A setting that is a command line. The files that it names are inputs of the job."""

import os
import sys
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from trainer.spec import refs
from trainer.spec.fields import Argument

PYTHON = "python"
_INTERPRETERS = (PYTHON, "python3", "node", "sh", "bash")
_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh")


class _Word(Argument):
    """An argument after the program. A Python file takes along the modules beside it that it imports."""

    __slots__ = ()

    def companions(self, path: Path) -> list[Path]:
        return [file for file in refs.code_files(path) if file != path] if path.suffix == ".py" else []


class _Script(_Word):
    """The file that an interpreter is told to run, which must therefore exist."""

    __slots__ = ()

    def must_exist(self) -> bool:
        return not self.startswith("/")  # an absolute path may be one of the cluster's image


class _Program(_Script):
    """A program that is given by its path. An installed one would not work if it were copied."""

    __slots__ = ()

    def is_input(self, path: Path) -> bool:
        return super().is_input(path) and bool(path.suffix and _interpreter_of(path))


def _typed(words: list[str]) -> list[str]:
    """Give each word that may name a file the type by which it is found, hashed and carried."""
    program, *arguments = words
    if not program or (" " in program and "/" not in program.partition(" ")[0]):
        raise ValueError("give the program and each of its arguments as an item, as in [python, server.py]")
    typed: list[str] = [_Program(program) if "/" in program else program]
    for number, word in enumerate(arguments):
        if not word or word.startswith(("-", refs.OF_RUN, refs.OF_STAGE)):
            typed.append(word)
        elif number == 0 and Path(program).name in _INTERPRETERS and word.endswith(_SCRIPT_SUFFIXES):
            typed.append(_Script(word))
        else:
            typed.append(_Word(word))
    return typed


Command = Annotated[list[str], Field(min_length=1), AfterValidator(_typed)]


def argv(command: Command) -> list[str]:
    """Return the arguments with which to start a located command. `python` is the trainer's interpreter."""
    program, *arguments = map(str, command)
    if program == PYTHON:
        return [sys.executable, "-B", *arguments]  # no bytecode, since the script may be in a run directory
    # The copy of a script in a run directory or a ConfigMap has lost its right to be executed.
    if "/" in program and not os.access(program, os.X_OK):
        return [*_interpreter_of(Path(program)), program, *arguments]
    return [program, *arguments]


def environment(command: Command) -> dict[str, str]:
    """Return the variables for a command of the user's. Its `python` finds the job's `requirements`.

    While a job runs, `withhold_tokens` has already taken rlk's own tokens out of the environment.
    """
    variables = dict(os.environ)
    installed = [folder for folder in sys.path if Path(folder).name == "packages"]  # a run's own
    if installed and command[0] == PYTHON:
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [*installed, variables.get("PYTHONPATH")]))
    return variables


def _interpreter_of(script: Path) -> list[str]:
    """Return the program and the argument in a script's `#!` line, or nothing if it has no such line."""
    try:
        with script.open("rb") as file:
            line = file.readline(256)
    except OSError:
        return []
    return os.fsdecode(line[2:]).strip().split(maxsplit=1) if line.startswith(b"#!") else []
