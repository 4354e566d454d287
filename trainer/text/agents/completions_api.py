"""OpenAI's `/v1/chat/completions`."""

import json
from collections.abc import Iterator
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
from trainer.text.config.prompts import Message, reasoning_of
from trainer.text.tools.parsing import Call


def read(body: Json, history: History) -> Chat:
    """Return what a request asks for, or raise `RefusalError`."""
    if body.get("n") not in (None, 1):
        raise RefusalError("`n` must be 1; make a request for each sample")
    if body.get("functions"):
        raise RefusalError("`functions` is the form before `tools`; send `tools`")
    untrainable = {
        "response_format": body.get("response_format") not in (None, {"type": "text"}),
        **{name: body.get(name) for name in ("logit_bias", "structured_outputs", "audio")},
        **{
            name: body.get(name)
            for name in ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
        },
    }
    options = chat.options(
        body,
        {"messages", "n", "stop"},
        untrainable,
        stop=body.get("stop"),
        tool_choice=body.get("tool_choice"),
    )
    messages = [_message(each, f"message {n}") for n, each in enumerate(list_in(body, "messages"), 1)]
    return Chat(messages, list(map(_tool, list_in(body, "tools"))), **options)


def write(reply: Reply) -> Json:
    """Return the body of a response. It has no time in it, since an agent might show that to the model."""
    calls = [
        each | {"function": each["function"] | {"arguments": json.dumps(each["function"]["arguments"])}}
        for each in reply.calls
    ]
    message = chat.assistant(reply.content, reply.reasoning, calls)
    message |= {"content": None} if calls and not reply.content else {}
    return {
        "id": f"chatcmpl-{reply.id}",
        "object": "chat.completion",
        "created": 0,
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "finish_reason": reply.finish_reason, "logprobs": None}],
        "usage": {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens,
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        },
    }


def stream(reply: Reply, body: Json) -> Iterator[str]:
    """Yield the events of a response: its whole message, its end, and its usage if that was asked for."""
    whole: Json = write(reply) | {"object": "chat.completion.chunk"}
    usage, delta = whole.pop("usage"), whole["choices"][0]["message"]
    for index, each in enumerate(delta.get("tool_calls", ())):
        each["index"] = index
    yield chat.event(whole | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
    yield chat.event(whole | {"choices": [{"index": 0, "delta": {}, "finish_reason": reply.finish_reason}]})
    match body:
        case {"stream_options": {"include_usage": True}}:
            yield chat.event(whole | {"choices": [], "usage": usage})
    yield chat.event("[DONE]")


def error(message: str, code: str) -> Json:
    """Return the body of an error."""
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


def _message(given: Any, where: str) -> Message:
    match given:
        case {"role": "assistant"}:
            calls = [_call(each, where) for each in list_in(given, "tool_calls")]
            return chat.assistant(text_in(given.get("content"), where), reasoning_of(given), calls)
        case {"role": "system" | "developer" | "user" | "tool" as role}:
            kept = {key: given[key] for key in ("name", "tool_call_id") if isinstance(given.get(key), str)}
            content = (content_in if role in ("user", "tool") else text_in)(given.get("content"), where)
            return {"role": "system" if role == "developer" else role, "content": content} | kept
    raise RefusalError(f"{where} needs one of the roles system, developer, user, assistant and tool")


def _call(given: Any, where: str) -> Call:
    match given:
        case {"function": {"name": str(name)} as function}:
            return chat.call(given.get("id"), name, function.get("arguments") or {})
    raise RefusalError(f"{where} has a tool call without a function's name")


def _tool(given: Any) -> Json:
    match given:
        case {"type": "function", "function": {"name": str()} as function}:
            return {"type": "function", "function": {k: v for k, v in function.items() if k != "strict"}}
    raise RefusalError(f"the tool {given!r:.60} is not a function with a name")
