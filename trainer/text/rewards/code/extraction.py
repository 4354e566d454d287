"""Find the program in a completion. This parses only the prompt, since what a model writes is untrusted."""

import ast
import re
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from trainer.data.rows import Row
from trainer.text.config.code_tests import entry_point_of, parse
from trainer.text.config.prompts import is_chat, text_of

# A block of Markdown, with its language. One that is never closed runs to the end.
_BLOCK = re.compile(r"```+[ \t]*([\w+#-]*)[^\n`]*\n(.*?)(^[ \t]*```+|```+[ \t\r]*$|\Z)", re.M | re.S)
_FENCE = re.compile(r"^```+\w*\s*$", re.M)
_FUTURE = re.compile(r"^from __future__ import [\w, ]+\n", re.M)


class Starter(NamedTuple):
    """The code in a prompt, and the part of it that comes before the function which it asks for."""

    source: str = ""
    helpers: str = ""


def program_in(answer: str, row: Row, starter: str, names: Sequence[str]) -> str:
    """Return the program of an answer: its last block of Python that defines one of `names`, or all of it.

    `starter` is the code of the row's prompt, which the answer continues or replaces.
    """
    continued = _continued_text(row)
    opened = [
        each for each in _BLOCK.finditer(continued) if not each[3] and _FENCE.match(continued, each.start())
    ]
    if opened:  # the prompt has begun the block, and does not just speak of one
        answer, starter = opened[0][0] + answer, ""
    blocks = [(language.lower(), code) for language, code, _ in _BLOCK.findall(answer)]
    labelled = [code for language, code in blocks if re.fullmatch(r"py(thon)?3?", language)]
    bare = [code for language, code in blocks if not language]
    if starter and starter == continued and not _starts_anew(answer):
        return starter + answer.partition("\n```")[0]
    # A model often follows its solution with a block that shows how to use it.
    defining = [code for code in (*bare, *labelled) if any(_defines(code, name) for name in names)]
    code = (defining or labelled or bare or [answer])[-1]
    if not starter:
        return textwrap.dedent(code) if code[:1].isspace() else code
    code = textwrap.dedent(code) if defining and code[:1].isspace() else code
    return "".join(_FUTURE.findall(code)) + f"{starter}\n{_FUTURE.sub('', code)}"


def starter_of(row: Row) -> Starter:
    """Return the code that a row's prompt asks to have completed, as HumanEval's do. It may be empty.

    That is the prompt itself if it is Python that ends in a function. With an `entry_point`, it may also be
    a block in the prompt that ends in that function.
    """
    asked = [text_of(each) for each in row["prompt"] if each["role"] == "user"] if is_chat(row) else []
    prompt, entry_point = (asked or [""])[-1] if is_chat(row) else row["prompt"], entry_point_of(row)
    blocks = [code for _, code, _ in _BLOCK.findall(prompt)] if entry_point else []
    for source in (prompt, *blocks):
        # Only a prompt that is continued may end in a function without a body.
        for ending in ("", "\n    pass") if source == _continued_text(row) else ("",):
            with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
                *earlier, last = parse(source + ending).body
                if isinstance(last, ast.FunctionDef) and entry_point in (None, last.name):
                    # Without an `entry_point`, nothing tells the prompt's helpers from its stubs.
                    return Starter(source, "\n".join(map(ast.unparse, earlier)) if entry_point else "")
    return Starter()


def _continued_text(row: Row) -> str:
    """Return the text that a completion goes on with: a plain prompt, or an answer that a chat has begun."""
    if not is_chat(row):
        return str(row["prompt"])
    return text_of(row["prompt"][-1]) if row["prompt"][-1]["role"] == "assistant" else ""


def _starts_anew(answer: str) -> bool:
    """Say whether an answer to a plain prompt has a block of its own, and is no function's body."""
    return bool(_BLOCK.search(answer)) and not answer.lstrip("\r\n")[:1].isspace()


def _defines(code: str, name: str) -> bool:
    return bool(re.search(rf"^[ \t]*(def|class) +{name}\b|^{name} *=(?!=)", code, re.M))
