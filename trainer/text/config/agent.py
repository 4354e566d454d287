"""The settings of a user's own agent, and what its rows need."""

import ast
import json
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from trainer.data.rows import Row
from trainer.errors import InputError
from trainer.spec import refs
from trainer.spec.command import Command
from trainer.spec.fields import CodeRef, Count, Positive, Section, setting
from trainer.text.config.prompts import Message
from trainer.usercode.source import definition

SIGNATURE = "an agent is a function that takes (row, base_url, api_key)"
# What the planner allows for an agent's own system prompt and schemas, which only the run gets to see.
UNSEEN_PROMPT_TOKENS = 2048
ROW_ROLE = "row"
_SHOWN_CHARACTERS = 1000


class AgentSettings(Section):
    """A program that plays each rollout by calling the model through an API."""

    function: CodeRef | None = setting(
        None,
        "A function `run(row, base_url, api_key)`, as `file.py:name`. `agent: file.py:name` says the same.",
    )
    command: Command | None = setting(
        None, "A program with its arguments. It reads the row on standard input, and the usual API variables."
    )
    timeout_seconds: Positive = setting(
        600.0,
        "An agent that goes this long without waiting for the model is ended, and counts as hung.",
        on_resume="harmless",
    )
    max_requests: Count = setting(256, "The most requests of one rollout, with those of its sub-agents.")
    max_concurrent: Count | None = setting(
        None, "The most agents that a rank runs at once; null is `sampling.batch_size`.", on_resume="rounding"
    )

    @model_validator(mode="after")
    def _names_one_program(self) -> Self:
        if (self.function is None) == (self.command is None):
            raise ValueError("give either a function or a command")
        return self

    def check_source(self) -> None:
        """Raise if the source of the function shows that it cannot be called as an agent."""
        if not (self.function and (file := refs.local_path(self.function))):
            return
        found = definition(ast.parse(file.read_bytes()).body, self.function.rpartition(":")[2])
        if not isinstance(found, ast.FunctionDef | ast.AsyncFunctionDef) or found.decorator_list:
            return
        given = found.args
        count = len(given.posonlyargs + given.args + given.kwonlyargs)
        required = count - len(given.defaults) - sum(each is not None for each in given.kw_defaults)
        if required > 3 or (count < 3 and not given.vararg):
            raise InputError(f"{file}:{found.lineno}: {SIGNATURE}")


def _spelt_out(given: Any) -> Any:
    if isinstance(given, str | list):
        return {"function" if isinstance(given, str) else "command": given}
    return given


Agent = Annotated[
    AgentSettings | None,
    BeforeValidator(_spelt_out, json_schema_input_type=AgentSettings | str | list[str] | None),
]


def likely_request(row: Row) -> Row:
    """Return the chat that an agent probably begins with: its row's prompt, or else an empty one."""
    columns = {"prompt": _chat_in(row) or [{"role": "user", "content": ""}]}
    return Row(columns | {"chat_template_kwargs": row.get("chat_template_kwargs")}, row.where)


def as_a_chat(row: Row) -> Row:
    """Return an agent's row as samples have it. Without a prompt, the row's start stands for one."""
    stand_in = {
        "role": ROW_ROLE,
        "content": json.dumps(row, ensure_ascii=False, default=str)[:_SHOWN_CHARACTERS],
    }
    return Row(row | {"prompt": _chat_in(row) or [stand_in]}, row.where)


def _chat_in(row: Row) -> list[Message] | None:
    match row.get("prompt"):
        case str(text) if text:
            return [{"role": "user", "content": text}]
        case [{"role": _}, *_] as messages:
            return list(messages)
    return None
