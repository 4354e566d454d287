"""Anthropic's `/v1/messages`."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from trainer.text.agents import chat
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

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_event = partial(chat.event, is_named=True)


def read(body: Json, history: History) -> Chat:
    """Return what a request asks for, or raise `RefusalError`."""
    choice, config = body.get("tool_choice"), body.get("output_config")
    options = chat.options(
        body,
        {"messages", "system", "stop_sequences"},
        {
            "output_config.format": isinstance(config, dict) and config.get("format"),
            "output_format": body.get("output_format"),
        },
        stop=body.get("stop_sequences"),
        tool_choice=choice.get("type") if isinstance(choice, dict) else choice,
    )
    system = text_in(body.get("system"), "`system`")
    messages = [{"role": "system", "content": system}] if system else []
    for number, given in enumerate(list_in(body, "messages"), 1):
        messages += _messages(given, f"message {number}")
    return Chat(messages, list(map(_tool, list_in(body, "tools"))), **options)


def write(reply: Reply) -> Json:
    """Return the body of a response."""
    blocks: list[Json] = []
    if reply.reasoning:
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": reply.id})
    if reply.content or not reply.calls:
        blocks.append({"type": "text", "text": reply.content})
    for each in reply.calls:
        name, arguments = each["function"]["name"], each["function"]["arguments"]
        blocks.append({"type": "tool_use", "id": each["id"], "name": name, "input": arguments})
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": MODEL,
        "content": blocks,
        "stop_reason": "stop_sequence" if reply.stop_string else _STOP_REASONS[reply.finish_reason],
        "stop_sequence": reply.stop_string,
        "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
    }


def stream(reply: Reply, body: Json) -> Iterator[str]:
    """Yield the events of a response, with one delta for each block."""
    whole = write(reply)
    ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
    yield _event({"type": "message_start", "message": whole | {"content": []} | dict.fromkeys(ending)})
    for index, block in enumerate(whole["content"]):
        kind = block["type"]
        empty: Json = {"input": {}} if kind == "tool_use" else {kind: ""}
        if kind == "tool_use":
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            delta = {"type": f"{kind}_delta", kind: block[kind]}
        yield _event({"type": "content_block_start", "index": index, "content_block": block | empty})
        yield _event({"type": "content_block_delta", "index": index, "delta": delta})
        yield _event({"type": "content_block_stop", "index": index})
    yield _event({"type": "message_delta", "delta": ending, "usage": whole["usage"]})
    yield _event({"type": "message_stop"})


def error(message: str, code: str) -> Json:
    """Return the body of an error. Agents look for the words "prompt is too long" to compact a history."""
    opening = "prompt is too long: " * (code == chat.NoRoomError.code)
    return {"type": "error", "error": {"type": "invalid_request_error", "message": opening + message}}


def _messages(given: Any, where: str) -> list[Message]:
    """Return a message as chat templates take it, in which each result of a tool is a message of its own."""
    match given:
        case {"role": "user" | "assistant" | "system" as role, "content": content}:
            pass
        case _:
            raise RefusalError(f"{where} needs the role user or assistant, and a content")
    texts, thoughts, calls, results = [], [], [], []
    for block in content if isinstance(content, list) else [content]:
        match role, block:
            case "assistant", {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case "assistant", {"type": "tool_use", "name": str(name)}:
                calls.append(chat.call(block.get("id"), name, block.get("input") or {}))
            case "user", {"type": "tool_result", "tool_use_id": str(identifier)}:
                result = content_in(block.get("content"), where)
                results.append({"role": "tool", "content": result, "tool_call_id": identifier})
            case _:
                texts.append(block)
    if role == "assistant":
        return [chat.assistant(text_in(texts, where), "\n".join(thoughts), calls)]
    said = (content_in if role == "user" else text_in)(texts, where)
    return results + [{"role": role, "content": said}] * bool(texts or not results)


def _tool(given: Any) -> Json:
    match given:
        case {"name": str(name), "input_schema": dict(parameters)}:
            return chat.schema(name, given.get("description"), parameters)
    raise RefusalError(f"the tool {given!r:.60} has no `input_schema`, and rlk runs no tools of its own here")
