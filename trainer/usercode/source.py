"""Read the source of users' rewards, tools and environments, since checking a job never imports them.

Only what is certain is refused here. Training imports the code, and finds the rest before it loads a model.
"""

import ast
from pathlib import Path

from trainer.errors import InputError
from trainer.spec import refs
from trainer.spec.fields import CodeRef

# The arguments that rlk passes besides a row's columns, to a function of text or of images.
OWN_ARGUMENTS = frozenset(
    {"prompts", "completions", "completion_ids", "images", "trainer_state", "log_metric", "log_extra"}
)
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
RESERVED = ("reset", "get_reward")  # the public methods of an environment that are not tools
NOT_A_TOOL = "; a method whose name begins with _ is not a tool"


def required_parameters(ref: CodeRef) -> tuple[int, list[str]]:
    """Return a function's line and its parameters without a default; none where the source leaves doubt."""
    file, name = refs.local_path(ref), ref.rpartition(":")[2]
    if file is None:
        return 0, []
    found = definition(ast.parse(file.read_bytes()).body, name)
    is_class = isinstance(found, ast.ClassDef)
    if isinstance(found, ast.ClassDef):
        found = definition(found.body, "__call__")
    if not isinstance(found, ast.FunctionDef | ast.AsyncFunctionDef) or found.decorator_list:
        return 0, []
    given = found.args
    positional = [*given.posonlyargs, *given.args]
    required = positional[is_class : len(positional) - len(given.defaults)]
    required += [
        each for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True) if not default
    ]
    return found.lineno, [each.arg for each in required]


def state_dict_line(ref: CodeRef) -> int | None:
    """Return the line at which a reward's class defines `state_dict`, if its source shows that it does."""
    file = refs.local_path(ref)
    found = file and definition(ast.parse(file.read_bytes()).body, ref.rpartition(":")[2])
    method = definition(found.body, "state_dict") if isinstance(found, ast.ClassDef) else None
    return method.lineno if method else None


def definition(body: list[ast.stmt], name: str) -> ast.stmt | None:
    """Return the last statement that defines or assigns a name."""

    def binds(statement: ast.stmt) -> bool:
        targets = getattr(statement, "targets", ())
        return getattr(statement, "name", None) == name or any(
            getattr(t, "id", None) == name for t in targets
        )

    return next(filter(binds, reversed(body)), None)


def check_tool(ref: CodeRef) -> None:
    """Raise if a tool's function lacks what its schema is made from."""
    if (file := refs.local_path(ref)) and isinstance(found := _find(ref, file), _FUNCTIONS):
        _check_function(file, found, "")


def check_environment(ref: CodeRef) -> None:
    """Raise if an environment's class has no `reset`, or a public method that cannot be a tool."""
    if not ((file := refs.local_path(ref)) and isinstance(found := _find(ref, file), ast.ClassDef)):
        return
    if not (found.bases or found.decorator_list or definition(found.body, "reset")):
        raise InputError(f"{file}:{found.lineno}: {lacks_reset(found.name)}")
    for member in found.body if not found.decorator_list else ():
        if not isinstance(member, _FUNCTIONS) or member.name.startswith("_") or member.name in RESERVED:
            continue
        if member.name == "close" and len(member.args.args) - len(member.args.defaults) == 1:
            continue  # it closes the environment
        if ast.get_docstring(member) or not found.bases:  # or else it may inherit a docstring
            _check_function(file, member, NOT_A_TOOL)


def lacks_reset(name: str) -> str:
    """Return the cause for which a class without `reset` is refused."""
    return f"an environment needs a method `reset(self, **row)`, which {name} lacks"


def lacks_a_schema(name: str) -> str:
    """Return the cause for which a function without type hints or a docstring is refused."""
    return f"the tool '{name}' needs type hints, and a docstring with an `Args:` section for its arguments"


def _find(ref: CodeRef, file: Path) -> ast.stmt | None:
    source = file.read_bytes()
    writes_docstrings = b"__doc__ =" in source
    return None if writes_docstrings else definition(ast.parse(source).body, ref.rpartition(":")[2])


def _check_function(file: Path, function: ast.FunctionDef | ast.AsyncFunctionDef, remedy: str) -> None:
    arguments = [
        each for each in (*function.args.args, *function.args.kwonlyargs) if each.arg not in ("self", "cls")
    ]
    described = ast.get_docstring(function) or ""
    is_whole = described and all(each.annotation and each.arg in described for each in arguments)
    if not (is_whole or function.decorator_list):
        raise InputError(f"{file}:{function.lineno}: {lacks_a_schema(function.name)}{remedy}")
