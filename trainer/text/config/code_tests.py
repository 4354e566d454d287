"""Read a row's tests for the reward `code`, in the layouts that data sets have, without running them."""

import ast
import builtins
import json
import marshal
import re
import sys
import warnings
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from trainer.data.rows import Row
from trainer.errors import first_line, suggest

# Tests often rely on the solution's imports. If the program supplied these names, it would judge itself.
_USUAL_IMPORTS = {
    **{
        name: f"from collections import {name}" for name in ("Counter", "OrderedDict", "defaultdict", "deque")
    },
    **{name: f"from math import {name}" for name in ("inf", "isclose", "pi")},
    "Decimal": "from decimal import Decimal",
    "Fraction": "from fractions import Fraction",
    "deepcopy": "from copy import deepcopy",
    "np": "import numpy as np",
    "numpy": "import numpy",
    "pytest": "import pytest",
}
_LAYOUTS = "a list of assert statements or of {input, output}, or tests as MBPP, HumanEval or APPS has them"


@dataclass(frozen=True)
class Asserts:
    """Tests that are Python statements. They run in order after `setup`, and share their variables."""

    setup: str
    cases: list[str]
    names: list[str]  # that the program must define


@dataclass(frozen=True)
class Calls:
    """Tests that call one function, each with its arguments and the results that count as right."""

    function: str
    cases: list[tuple[list[Any], list[Any]]]


@dataclass(frozen=True)
class Streams:
    """Tests that run the whole program, each with its standard input and the output that is expected."""

    cases: list[tuple[str, str]]


Tests = Asserts | Calls | Streams


def tests_of(row: Row, column: str) -> Tests:
    """Return a row's tests, or raise an `InputError` that names the row and what is wrong with them."""
    if column not in row:
        known = [name for name in ("test_list", "test", "input_output", "verification_info") if name in row]
        remedy = f"set `tests: {known[0]}`" if known else suggest(column, row)
        raise row.error(f"no column '{column}', in which the reward `code` looks for tests; {remedy}")
    try:
        return _read(row, row[column])
    except ValueError as error:
        raise row.error(f"'{column}' {error}") from None


def entry_point_of(row: Row) -> str | None:
    """Return the name of the function that a row asks for, if it has a column for that."""
    return _function_name(row.get("entry_point") or row.get("fn_name"))


def parse(source: str) -> ast.Module:
    """Parse trusted source, without warning of the invalid escapes that data sets are full of."""
    with warnings.catch_warnings(action="ignore"):
        compile(source, "tests", "exec", dont_inherit=True)  # the parser alone accepts a stray `return`
        return ast.parse(source)


def _read(row: Row, given: Any) -> Tests:
    if isinstance(given, str) and given.lstrip().startswith(("[", "{")):
        given = _from_json(given, "starts like JSON, and is not")
    if isinstance(given, dict) and "test_cases" in given:  # as in Open R1's `verification_info`
        if not str(language := given.get("language") or "python").lower().startswith("python"):
            raise ValueError(f"is for the language {language!r:.40}, and only Python is run")
        given = given["test_cases"]
    if not given or (isinstance(given, str) and not given.strip()):
        raise ValueError("has no tests, so every program would pass; remove the row")
    if isinstance(given, str):
        return _asserts(row, [given])
    if isinstance(given, dict) and {"inputs", "outputs"} <= given.keys():
        inputs, outputs = given["inputs"], given["outputs"]
        if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs) > 0):
            raise ValueError("must have lists of `inputs` and `outputs` that are equally long, and not empty")
        if function := _function_name(given.get("fn_name")):
            return _calls(function, inputs, outputs, is_apps=True)
        return _streams(inputs, outputs)
    if isinstance(given, list) and all(isinstance(each, str) for each in given):
        return _asserts(row, given)
    if isinstance(given, list) and all(isinstance(each, dict) for each in given):
        for number, case in enumerate(given, 1):
            if missing := [key for key in ("input", "output") if key not in case]:
                raise ValueError(
                    f"has no `{missing[0]}` in test {number}; {suggest(missing[0], map(str, case))}"
                )
        inputs, outputs = [case["input"] for case in given], [case["output"] for case in given]
        functions = {_function_name(case.get("fn_name")) or entry_point_of(row) for case in given}
        if len(functions) > 1:
            raise ValueError("has tests that differ in their `fn_name`; write those as assert statements")
        function = functions.pop()
        return _calls(function, inputs, outputs) if function else _streams(inputs, outputs)
    raise ValueError(f"is {given!r:.60}; it must be {_LAYOUTS}")


def _from_json(text: str, fault: str) -> Any:
    try:
        # APPS has numbers with more digits than `int` reads.
        return json.loads(text, parse_int=lambda digits: int(digits if len(digits) < 99 else Decimal(digits)))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{fault}: {error}") from None


def _function_name(name: Any) -> str | None:
    if name and not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"is for the function {name!r:.40}, which is not a name")
    return name or None


def _streams(inputs: list[Any], outputs: list[Any]) -> Streams:
    def text(value: Any, number: int) -> str:
        lines = value if isinstance(value, list) else [value]
        if not all(type(line) in (str, int, float) for line in lines):
            raise ValueError(
                f"has {value!r:.40} in test {number}, where standard input and output are text; to call a "
                "function, name it in the column `entry_point`"
            )
        return "\n".join(map(str, lines))

    cases = [(text(a, n), text(b, n)) for n, (a, b) in enumerate(zip(inputs, outputs, strict=True), 1)]
    if not any(output.strip() for _, output in cases):
        raise ValueError("expects no output in any test, so an empty program would pass")
    return Streams([(given if given.endswith("\n") else given + "\n", output) for given, output in cases])


def _calls(function: str, inputs: list[Any], outputs: list[Any], *, is_apps: bool = False) -> Calls:
    # Some of APPS's problems put each result into a list of its own, and nothing says which.
    may_be_wrapped = is_apps and all(isinstance(each, list) and len(each) == 1 for each in outputs)
    cases = []
    for number, (arguments, result) in enumerate(zip(inputs, outputs, strict=True), 1):
        if isinstance(arguments, str) and isinstance(result, str):  # as in LiveCodeBench
            fault = f"has text in test {number} that is neither a list of arguments nor lines of JSON"
            arguments = [_from_json(line, fault) for line in arguments.splitlines() if line.strip()]
            result = _from_json(result, fault)
        if not isinstance(arguments, list):
            raise ValueError(
                f"has the input {arguments!r:.40} in test {number}; it must be a list of arguments"
            )
        arguments = [_with_numbers_as_keys(each) if is_apps else each for each in arguments]
        cases.append((arguments, [result, *(result if may_be_wrapped else ())]))
    try:
        marshal.dumps(cases)
    except ValueError:
        raise ValueError("has an input or an output that JSON could not hold") from None
    return Calls(function, cases)


def _with_numbers_as_keys(argument: Any) -> Any:
    """Undo what JSON has done to a dictionary whose keys were whole numbers, as APPS's own harness does."""
    if isinstance(argument, dict) and all(re.fullmatch(r"0|-?[1-9][0-9]*", str(key)) for key in argument):
        return {int(key): value for key, value in argument.items()}
    return argument


def _asserts(row: Row, statements: list[str]) -> Asserts:
    setup, entry_point = _setup_of(row), entry_point_of(row)
    trees = [_parsed(each, f"test {number}") for number, each in enumerate(statements, 1)]
    nodes = [node for tree in (_parsed(setup, "its setup"), *trees) for node in ast.walk(tree)]
    if not any(map(_can_fail, trees)):
        raise ValueError(f"has no assert statement, so every program would pass; it must be {_LAYOUTS}")
    cases, waiting = list[str](), ""
    for statement, tree in zip(statements, trees, strict=True):  # what cannot fail prepares the next test
        waiting += f"{statement}\n"
        if _can_fail(tree):
            cases, waiting = [*cases, waiting], ""
    cases[-1] += waiting
    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    # Nothing would call HumanEval's `check`, or tests that are written for pytest.
    for node in (node for tree in trees for node in tree.body):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and node.name not in used:
            cases[-1] += _call_of(node, entry_point)
    imports, names = _free_names(nodes, entry_point)
    return Asserts("\n".join([*imports, setup]), cases, names)


def _setup_of(row: Row) -> str:
    """Return what MBPP runs before a row's tests."""
    lines = []
    for column in ("test_imports", "test_setup_code"):
        given = row.get(column) or []
        lines += given if isinstance(given, list) else [given]
        if not all(isinstance(line, str) for line in lines):
            raise ValueError(f"comes with {given!r:.40} as `{column}`, which must be Python source")
    return "\n".join(lines)


def _parsed(source: str, called: str) -> ast.Module:
    try:
        tree = parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"has no valid Python in {called}: {first_line(error)}") from None
    if any(isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare) for node in tree.body):
        raise ValueError(f"has a comparison without `assert` in {called}, which every program would pass")
    if any(isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple) for node in ast.walk(tree)):
        raise ValueError(f"asserts a tuple in {called}, which every program would pass; remove the brackets")
    return tree


def _can_fail(tree: ast.AST) -> bool:
    """Say whether some code asserts, raises, or calls a function such as numpy's `assert_allclose`."""
    for node in ast.walk(tree):
        called = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
        if isinstance(node, ast.Assert | ast.Raise) or called.startswith("assert_") or called == "raises":
            return True
    return False


def _call_of(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, entry_point: str | None) -> str:
    """Return the statement that runs a definition which the tests never use, or "" if it holds no test."""
    count = len(node.args.args) if isinstance(node, ast.FunctionDef) else None
    if (node.name, count) == ("check", 1):
        if not entry_point:
            raise ValueError("defines `check`, so the row needs an `entry_point` with the function's name")
        return f"check({entry_point})\n"
    if count == 0 and node.name.startswith("test"):
        return f"{node.name}()\n"
    if _can_fail(node):
        raise ValueError(f"has tests in `{node.name}`, which nothing calls")
    return ""


def _free_names(nodes: list[ast.AST], entry_point: str | None) -> tuple[list[str], list[str]]:
    """Return the imports that the tests lack, and the names that they expect the program to define."""
    loaded = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    free = loaded - {name for node in nodes if (name := _bound_by(node))} - {entry_point}
    called = {
        node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    }
    dotted = {
        each.value.id
        for each in nodes
        if isinstance(each, ast.Attribute) and isinstance(each.value, ast.Name)
    }
    modules = (free & dotted & sys.stdlib_module_names) - called
    usual, built_in = free & _USUAL_IMPORTS.keys(), free & vars(builtins).keys()
    names = (free - modules - usual - built_in) | ({entry_point} if entry_point else set())
    if not names:  # MBPP asks for a function `sum`, for one
        names = called & (usual | built_in)
        if len(names) != 1:
            raise ValueError(
                "uses no name that a program would define; if it has the name of one of Python's own "
                "functions, give that as the row's `entry_point`"
            )
    imports = [f"import {name}" for name in modules] + [_USUAL_IMPORTS[name] for name in usual - names]
    return sorted(imports), sorted(names)


def _bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            return name
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.ExceptHandler():
            return node.name
    return None
