"""OpenAI's `/v1/responses`."""

import json
from collections.abc import Iterator
from typing import Any

from trainer.text.agents import chat, completions_api
from trainer.text.agents.chat import (
    MODEL,
    Chat,
    History,
    Json,
    RefusalError,
    Reply,
    content_in,
    list_in,
    text_in,
)
from trainer.text.config.prompts import Message

error = completions_api.error
_ID = "resp_"


def read(body: Json, history: History) -> Chat:
    """Return what a request asks for, or raise `RefusalError`."""
    for key in ("conversation", "prompt", "background"):
        if body.get(key):
            raise RefusalError(f"rlk has no `{key}`; send the items as `input`, or a `previous_response_id`")
    text = body.get("text") if isinstance(body.get("text"), dict) else None
    options = chat.options(
        body,
        {"input", "instructions", "previous_response_id", "include", "text", "background"},
        {"text.format": text and text.get("format") not in (None, {"type": "text"})},
        tool_choice=body.get("tool_choice"),
    )
    previous = body.get("previous_response_id")
    messages = history(str(previous).removeprefix(_ID)) if previous else []
    if instructions := text_in(body.get("instructions"), "`instructions`"):  # they replace the earlier ones
        has_some = bool(messages) and messages[0]["role"] == "system"
        messages[:has_some] = [{"role": "system", "content": instructions}]
    given = body.get("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else list_in(body, "input")
    return Chat(messages + _messages(items), list(map(_tool, list_in(body, "tools"))), **options)


def write(reply: Reply) -> Json:
    """Return the body of a response."""
    status, items = "incomplete" if reply.finish_reason == "length" else "completed", list[Json]()
    if reply.reasoning:
        content = [{"type": "reasoning_text", "text": reply.reasoning}]
        items.append({"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": content})
    if reply.content or not reply.calls:
        part = {"type": "output_text", "text": reply.content, "annotations": []}
        message = {"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "status": status}
        items.append(message | {"content": [part]})
    for each in reply.calls:
        function = each["function"] | {"arguments": json.dumps(each["function"]["arguments"])}
        ids = {"id": f"fc_{each['id']}", "call_id": each["id"]}
        items.append({"type": "function_call", "status": "completed", **ids, **function})
    return {
        "id": _ID + reply.id,
        "object": "response",
        "created_at": 0,
        "model": MODEL,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": items,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        },
    }


def stream(reply: Reply, body: Json) -> Iterator[str]:
    """Yield the events of a response, with one delta for each item."""
    for number, (kind, fields) in enumerate(_events(write(reply))):
        yield chat.event({"type": f"response.{kind}", "sequence_number": number, **fields}, is_named=True)


def _events(whole: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = whole | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(whole["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | empty}
        if item["type"] == "function_call":
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {key: item[key] for key in ("name", "arguments")}
        for part in item.get("content", ()):
            place |= {"content_index": 0}
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
            yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield whole["status"], {"response": whole}


def _messages(items: list[Any]) -> list[Message]:
    """Return the items as messages. The reasoning, the text and the calls of one turn are items in a row."""
    messages: list[Message] = []

    def add_to_the_turn(content: str = "", reasoning: str = "", *calls: Json) -> None:
        last = messages.pop() if messages and messages[-1]["role"] == "assistant" else {}
        messages.append(
            chat.assistant(
                "\n".join(filter(None, [last.get("content"), content])),
                last.get("reasoning_content", "") + reasoning,
                [*last.get("tool_calls", ()), *calls],
            )
        )

    for number, item in enumerate(items, 1):
        where = f"item {number} of `input`"
        match item:
            case {"type": "function_call", "name": str(name)}:
                add_to_the_turn("", "", chat.call(item.get("call_id"), name, item.get("arguments") or {}))
            case {"type": "function_call_output", "call_id": str(identifier)}:
                result = content_in(item.get("output"), where)
                messages.append({"role": "tool", "content": result, "tool_call_id": identifier})
            case {"type": "reasoning"}:
                parts = [each.get("text") for each in list_in(item, "content") if isinstance(each, dict)]
                add_to_the_turn("", text_in(parts, where))
            case {"role": "assistant"}:
                add_to_the_turn(text_in(item.get("content"), where))
            case {"role": "system" | "developer" | "user" as role}:
                content = (content_in if role == "user" else text_in)(item.get("content"), where)
                messages.append({"role": "system" if role == "developer" else role, "content": content})
            case {"type": "item_reference"}:
                raise RefusalError(f"{where} refers to a stored item; set `store: false`, and send it whole")
            case _:
                raise RefusalError(f"{where} is {item!r:.60}, and neither a message, a call nor its output")
    return messages


def _tool(given: Any) -> Json:
    match given:
        case {"type": "function", "name": str(name)}:
            return chat.schema(name, given.get("description"), given.get("parameters"))
    raise RefusalError(f"the tool {given!r:.60} is not a function, and rlk runs no tools of its own here")
