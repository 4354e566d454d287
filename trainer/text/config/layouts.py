"""Bring a row from the layouts of OpenAI, ShareGPT, Alpaca, TRL, verl and ms-swift into rlk's own.

That is TRL's: `prompt`, `completion`, `messages`, `chosen` and `rejected`, with OpenAI's messages. The file's
other columns stay, since reward functions receive every column.
"""

import json
import mimetypes
from pathlib import Path
from typing import Any

from more_itertools import always_iterable, longest_common_prefix

from trainer.data.records import checked
from trainer.data.rows import Row
from trainer.text.config.images import Locate, with_images
from trainer.text.config.prompts import Message, check_messages, text_of

_CHAT_COLUMNS = ("prompt", "messages", "completion", "references", "chosen", "rejected")
_TEXT_COLUMNS = ("prompt", "messages", "conversations", "instruction", "query")
_ROLES = {
    spelling: role
    for role, others in {
        "system": ["developer"],
        "user": ["human", "prompter"],
        "assistant": ["gpt", "chatgpt", "bot", "model", "ai"],
        "tool": ["observation", "function", "function_response", "tool_response", "ipython"],
    }.items()
    for spelling in (role, *others)
}
_CALLERS = ("function_call", "tool_call")  # speakers whose text is a call as JSON
_WEIGHTS = ("weight", "loss", "loss_scale", "train", "training")
_ANSWERS = {"references", "completion", "response", "output", "text"}
_QUESTIONS = ("question", "input", "query", "problem", "context", "instruction")
_MEDIA = ("video", "videos", "audio", "audios")


def in_our_layout(row: Row, locate: Locate = Path, *, has_environment: bool = False) -> Row:
    """Return a row with rlk's columns and roles, or raise if it holds something that would be lost.

    An environment's `reset` decides what the model reads of a row, so no prompt is made up for it. `locate`
    finds the files of its images.
    """
    row = Row(row, row.where)
    _refuse_media(row)
    if row.get("messages") is None and _are_messages(row.get("conversations")):  # ShareGPT
        row["messages"] = row["conversations"]
    for column in _CHAT_COLUMNS:
        if _are_messages(row.get(column)):
            is_list = isinstance(row[column], list)
            read = _messages(row, column, row[column] if is_list else [row[column]])
            row[column] = read if is_list else read[0]
    if not has_environment and all(row.get(column) is None for column in ("prompt", "messages", "text")):
        row |= _of_an_instruction(row)
    has_answer = False
    if isinstance(messages := row.get("messages"), list) and _are_messages(messages):
        has_answer = messages[-1]["role"] == "assistant"
        if row.get("rejected_response") is not None and row.get("rejected") is None:  # ms-swift
            row |= {"prompt": messages[:-1], "chosen": messages[-1:], "rejected": row["rejected_response"]}
        elif not (has_environment or has_answer) and row.get("prompt") is None:
            row["prompt"] = messages
    truth = row["reward_model"].get("ground_truth") if isinstance(row.get("reward_model"), dict) else None
    if isinstance(truth, str | int | float | list) and not (has_answer or _ANSWERS & row.keys()):  # verl
        row["references"] = truth
    return with_images(row, locate)


def _of_an_instruction(row: Row) -> dict[str, Any]:
    """Return the columns for Alpaca's or Dolly's `instruction`, or ms-swift's `query`, and its answer."""
    is_alpaca = isinstance(row.get("instruction"), str)
    if not (is_alpaca or (isinstance(row.get("query"), str) and row.get("response") is not None)):
        return {}
    question = [row["instruction" if is_alpaca else "query"], row.get("input"), row.get("context")]
    if _hold_their_question(row, str(question[0])):
        return {}
    history = row.get("history") or []
    if not all(isinstance(turn, list) and len(turn) == 2 for turn in always_iterable(history)):
        raise row.error(f"'history' is {history!r:.60}; it must be a list of [question, answer]")
    texts = [*(text for turn in history for text in turn), "\n".join(str(each) for each in question if each)]
    found: dict[str, Any] = {
        "prompt": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    }
    answer = row.get("output", row.get("response"))
    if row.get("rejected_response") is not None and row.get("rejected") is None:
        return found | {"chosen": row.get("chosen_response", answer), "rejected": row["rejected_response"]}
    if answer is None or {"completion", "references"} & row.keys():
        return found
    if history and isinstance(answer, str):  # SFT learns the earlier answers too, as LLaMA-Factory does
        found["messages"] = [*found["prompt"], {"role": "assistant", "content": answer}]
    return found | {"completion": answer}


def refuse_a_question_elsewhere(row: Row) -> None:
    """Raise if a pair without a `prompt` has a column with a question that its answers do not hold."""
    for column in filter(None, map(row.spelling_of, _QUESTIONS)):
        if (
            isinstance(row[column], str)
            and row[column].strip()
            and not _hold_their_question(row, row[column])
        ):
            raise row.error(
                f"has no `prompt`, and its answers do not hold the column '{column}', so they would be "
                f"trained on without it; name it in the job, as `data.columns: {{prompt: {column}}}`"
            )


def _hold_their_question(row: Row, question: str) -> bool:
    """Say whether a pair's answers are whole chats or transcripts in which the question is asked."""
    chosen, rejected = row.get("chosen"), row.get("rejected")
    if isinstance(chosen, str) and isinstance(rejected, str):
        return question.strip() in "".join(longest_common_prefix([chosen, rejected]))
    if not (isinstance(chosen, list) and _are_messages(chosen)):
        return False
    check_messages(row, chosen, "'chosen'")
    return question.strip() in "".join(text_of(each) for each in chosen if each["role"] != "assistant")


def _are_messages(value: object) -> bool:
    listed = value if isinstance(value, list) else [value]
    return bool(listed) and all(
        isinstance(each, dict) and isinstance(each.get("role") or each.get("from"), str) for each in listed
    )


def _messages(row: Row, column: str, given: list[dict[str, Any]]) -> list[Message]:
    messages: list[Message] = []
    for number, each in enumerate(given, 1):
        where = f"message {number} of '{column}'"
        message = dict(each)
        if message.get("role") is None:
            message["role"], message["content"] = message.pop("from"), message.pop("value", None)
        speaker = message["role"].strip().lower()
        # Any other role stays as it is, for a template that knows it.
        message["role"] = "assistant" if speaker in _CALLERS else _ROLES.get(speaker, message["role"])
        if speaker in _CALLERS:
            message |= {"content": "", "tool_calls": _calls(row, where, message.get("content"))}
        elif call := message.pop("function_call", None):  # OpenAI's older form
            message |= {"content": message.get("content") or "", "tool_calls": _calls(row, where, call)}
        weights = [value for key in _WEIGHTS if (value := message.pop(key, None)) is not None]
        if odd := [value for value in weights if value not in (0, 1)]:
            raise row.error(f"{where} has the weight {odd[0]!r:.20}; only 0 and 1 can be trained on")
        if message["role"] == "assistant" and 0 in weights:
            message["weight"] = 0
        if speaker in _CALLERS and messages and messages[-1]["role"] == "assistant":
            # ms-swift has a message for an answer's text, and one for each of its calls.
            calls = [*(messages[-1].get("tool_calls") or ()), *message["tool_calls"]]
            messages[-1] = message | messages[-1] | {"tool_calls": calls}
        else:
            messages.append(message)
    return messages


def _calls(row: Row, where: str, given: Any) -> list[dict[str, Any]]:
    try:
        calls = checked(json.loads(given), row.where) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        calls = None
    listed = calls if isinstance(calls, list) else [calls]
    if not (listed and all(isinstance(each, dict) and "name" in each for each in listed)):
        raise row.error(f"{where} is {given!r:.60}; a call must be JSON with a 'name' and its 'arguments'")
    return [{"type": "function", "function": each} for each in listed]


def _refuse_media(row: Row) -> None:
    """Raise if a row has video, sound or their files."""
    for column in _MEDIA:
        for each in always_iterable(row.get(column), base_type=(str, bytes, dict)):
            kind = mimetypes.guess_type(each)[0] or "" if isinstance(each, str) else ""
            is_marked = f"<{column.removesuffix('s')}>" in str([row.get(name) for name in _TEXT_COLUMNS])
            is_content = each is not None and not isinstance(each, str | int | float)
            if is_content or is_marked or kind.startswith(("image/", "video/", "audio/")):
                raise row.error(
                    f"has the column '{column}', but rlk trains on text and images alone, so the model "
                    "would not get it; remove the column if the rest is enough"
                )
