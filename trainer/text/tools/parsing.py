"""Find the tool calls in what a model wrote. Arguments are only ever read as literals or as text.

No table says which model writes which syntax. `syntaxes` proposes some from what a chat template writes for
an example, and the one that reads the example back is the model's.
"""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, Protocol

Call = dict[str, Any]  # {"type": "function", "function": {"name": ..., "arguments": ...}}
Schemas = Sequence[Mapping[str, Any]]

_JSON = json.JSONDecoder()
_DEEPEST = 64  # arguments are copied and written by functions that recurse
_SPACE = re.compile(r"\s*")
_JSON_TYPES: dict[str, Any] = {"integer": int, "number": int | float, "boolean": bool}
_JSON_TYPES |= {"array": list, "object": dict}


class Syntax(Protocol):
    """One way to write tool calls."""

    def read(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        """Return the text before the calls, and the calls. Raise `ValueError` if one is malformed."""


def call_of(name: Any, arguments: Any, identifier: Any = None) -> Call:
    """Return a call in the form that chat templates take."""
    if not isinstance(name, str):
        raise ValueError("a call needs a name")
    _check_is_plain(arguments, _DEEPEST)
    function = {"name": name, "arguments": {} if arguments is None else arguments}
    return {"type": "function", "function": function} | ({"id": identifier} if identifier else {})


class NoCalls:
    """This reads all of a text as content, as is done with a turn whose call is malformed."""

    def read(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        return text, []


@dataclass(frozen=True)
class JsonCalls:
    """A JSON object with a name and arguments, or a list of them, between markers that may be empty.

    Qwen writes `<tool_call>{...}</tool_call>`, Mistral `[TOOL_CALLS][{...}]`, and Llama a bare object.
    """

    opening: str
    closing: str

    def read(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        bare = r'(?:<\|python_tag\|>\s*)?(?=(?:\[\s*)?\{\s*"(?:type":\s*"function",\s*")?name")'
        start = re.compile(re.escape(self.opening) + r"\s*" if self.opening else bare)
        content, calls, end = text, list[Call](), 0
        while found := start.search(text, end):
            content = content if end else text[: found.start()]
            value, end = _JSON.raw_decode(text, found.end())
            end = _after(self.closing, text, end)
            for each in value if isinstance(value, list) else [value]:
                if not isinstance(each, dict):
                    raise ValueError("a call is an object")
                arguments = each.get("arguments", each.get("parameters"))
                if arguments is None and not self.opening:
                    raise ValueError("without a marker, this is an answer in JSON")
                calls.append(call_of(each.get("name"), arguments, each.get("id")))
        return content, calls


@dataclass(frozen=True)
class NamedCalls:
    """A marker and a name, and soon after those the arguments as a JSON object.

    Newer Mistral models write `[TOOL_CALLS]name[ARGS]{...}`, and DeepSeek and gpt-oss do much the same.
    """

    opening: str
    first_opening: str  # the first call's, which may also open a list of calls
    reach: int  # the most characters between a name and its arguments

    def read(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        start = re.compile(rf"{re.escape(self.opening)}\s*([\w.-]++)[^{{]{{0,{self.reach}}}(?=\{{)")
        content, calls, end = text, list[Call](), 0
        while found := start.search(text, end):
            if not end:
                opened = text[: found.start()] + self.opening
                content = opened.removesuffix(
                    self.first_opening if self.first_opening in opened else self.opening
                )
            arguments, end = _JSON.raw_decode(text, found.end())
            calls.append(call_of(found[1], arguments))
        return content, calls


@dataclass(frozen=True)
class TaggedCalls:
    """A name, and each argument in tags of its own, as Qwen3-Coder, Qwen3.5 and GLM write them.

    Strings have no quotes there, so only the tool's schema can tell "7" from 7.
    """

    name: str  # patterns, with a group for the name, and groups for an argument's key and value
    argument: str

    def read(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        content, *blocks = text.split("<tool_call>")
        functions = (each["function"] for each in schemas)
        known = {each["name"]: each.get("parameters", {}).get("properties", {}) for each in functions}
        calls = []
        for block in blocks:
            body, closed, _ = block.partition("</tool_call>")
            if not (closed and (found := re.match(self.name, body))):
                raise ValueError("a call needs a name and a closing tag")
            declared, pairs = known.get(found[1], {}), re.findall(self.argument, body, re.DOTALL)
            calls.append(call_of(found[1], {key: _typed(raw, declared.get(key, {})) for key, raw in pairs}))
        return content, calls


_TAGGED = (
    TaggedCalls(r"\s*<function=([^>\n]+)>", r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"),
    TaggedCalls(r"\s*([^<\s]+)", r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
)


def syntaxes(once: str, twice: str, name: str) -> Iterator[Syntax]:
    """Propose syntaxes, given a template's text for one call of the tool `name`, and for two if it can."""
    yield from _TAGGED
    before, found, after = once.partition(name)
    if not found:
        return
    for start in (place.start() for place in re.finditer(r"[\[{]", before)):
        with suppress(ValueError):
            end = _JSON.raw_decode(once, start)[1]
            yield JsonCalls(once[:start].strip(), once[end:].strip())
    between = twice.partition(name)[2].rpartition(name)[0]
    shared = commonprefix([before[::-1], between[::-1]])[::-1]  # noqa: RUF071 (they are not paths)
    if (opening := shared.strip() or before.strip()) and "{" in after:
        # Models add to what their templates write there, such as an id or a content type.
        yield NamedCalls(opening, before.strip(), after.index("{") + 40)


def _check_is_plain(value: Any, depth: int) -> None:
    """Raise on what Python's JSON reader takes, and a file of samples could not hold."""
    if not depth or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError("the arguments are nested too deeply, or are not JSON")
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_is_plain(each, depth - 1)


def _after(closing: str, text: str, start: int) -> int:
    """Return where a closing marker ends, which only white space may part from `start`."""
    start += len(_SPACE.match(text, start)[0])  # type: ignore[index]
    if not text.startswith(closing, start):
        raise ValueError("a call is not closed")
    return start + len(closing)


def _typed(raw: str, schema: Mapping[str, Any]) -> Any:
    """Return an argument as the type that its schema declares, or as text if it does not spell one."""
    declared = [each.get("type") for each in schema.get("anyOf", [schema])]
    names = [name for each in declared for name in (each if isinstance(each, list) else [each])]
    for read in (json.loads, _python_literal) if names != ["string"] or schema.get("nullable") else ():
        with suppress(ValueError):
            value = read(raw)
            if (value is None and schema.get("nullable")) or any(
                isinstance(value, _JSON_TYPES[name]) for name in names if name in _JSON_TYPES
            ):
                return value
    if names and set(names) <= {"array", "object"}:  # a tool could loop over the text, and seem to work
        raise ValueError("an argument is not the list or the object that its tool takes")
    return raw


def _python_literal(raw: str) -> Any:
    """Read a value as Python writes it, with `True` and single quotes, as Qwen3-Coder often does."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            return json.loads(json.dumps(ast.literal_eval(raw.strip())))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError("not a literal") from error
