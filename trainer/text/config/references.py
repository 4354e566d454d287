"""A row's references: the answers that a completion is compared with, or trained towards."""

import json
import math
from decimal import Decimal
from typing import Any

from trainer.data.rows import Row
from trainer.text.config.prompts import Message, check_messages, text_of


def references_of(row: Row) -> list[str]:
    """Return a row's reference answers, from the column `references` or else `completion`."""
    column = "completion" if "completion" in row and row.get("references") is None else "references"
    given = row.need(column)
    listed = given if isinstance(given, list) else [given]
    if listed and all(isinstance(each, dict) and "role" in each for each in listed):
        check_messages(row, listed, f"'{column}'")
        listed = listed[-1:] if is_exchange(listed) else listed
        listed = [reference_in(each) if each["role"] == "assistant" else None for each in listed]
    # A true or false completion is a slip, such as a label in the wrong column.
    answers = [
        None if column == "completion" and isinstance(each, bool) else _as_text(each) for each in listed
    ]
    if not answers or None in answers:
        raise row.error(f"'{column}' is {given!r:.60}; it must be text, or a list of texts")
    if not all(answer and answer.strip() for answer in answers):
        raise row.error(f"'{column}' holds an empty answer")
    return [answer for answer in answers if answer]


def is_exchange(messages: list[Message]) -> bool:
    """Say whether a completion's messages follow each other, as with a tool, and are not alternatives."""
    return any(message["role"] != "assistant" for message in messages)


def reference_in(answer: Message) -> str:
    """Return an answer's text, or its tool calls as JSON if it says nothing else."""
    text, calls = text_of(answer), answer.get("tool_calls")
    return json.dumps(calls, ensure_ascii=False, default=str) if calls and not text.strip() else text


def _as_text(answer: Any) -> str | None:
    if isinstance(answer, float):  # `str` would write 0.00001 as 1e-05
        return format(Decimal(str(answer)), "f") if math.isfinite(answer) else None
    return str(answer) if isinstance(answer, str | int) else None
