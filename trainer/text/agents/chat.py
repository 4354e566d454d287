"""An agent's request and its reply, in the one form that the three APIs are translated to and from."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from trainer.data.images import Image
from trainer.errors import InputError
from trainer.text.config.images import part_of
from trainer.text.config.prompts import Message, is_image_part
from trainer.text.tools.parsing import Call

Json = dict[str, Any]
MODEL = "policy"  # the name that replies carry. A request may ask for any
# The keys of a request that change nothing in what a model writes.
_WITHOUT_EFFECT = {"model", "stream", "stream_options", "user", "metadata", "store", "service_tier"}
_WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_retention", "safety_identifier", "cache_control"}


class RefusalError(Exception):
    """A request cannot be answered in a way that can be trained on. The agent gets the status 400."""

    code = "invalid_request"


class LimitError(RefusalError):
    """A request lies beyond one of the job's limits on turns and requests."""

    code = "rollout_limit_exceeded"


class NoRoomError(LimitError):
    """A request has too many tokens. It has OpenAI's code, on which many agents compact their history."""

    code = "context_length_exceeded"


@dataclass(frozen=True)
class Chat:
    """What an agent asks for. The messages are in the form of chat templates, with parsed arguments."""

    messages: list[Message]
    tools: list[Json] = field(default_factory=list)
    template_kwargs: Json = field(default_factory=dict)
    stop: list[str] = field(default_factory=list)
    may_call: bool = True  # or else a call that the model writes stays text
    ignored: Sequence[str] = ()  # the keys of the request that have no effect here


@dataclass(frozen=True)
class Reply:
    """What the model has written. Each of its calls has an `id`."""

    id: str
    content: str
    reasoning: str
    calls: list[Call]
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None
    prompt_tokens: int
    completion_tokens: int

    @property
    def message(self) -> Message:
        """The reply as a message of a chat."""
        return assistant(self.content, self.reasoning, self.calls)


# Given the id of an earlier reply, this returns the chat that ends with it.
History = Callable[[str], list[Message]]


class Api(Protocol):
    """One of the APIs that agents speak, as a module."""

    def read(self, body: Json, history: History) -> Chat:
        """Return what a request asks for, or raise `RefusalError`."""

    def write(self, reply: Reply) -> Json:
        """Return the body of a response."""

    def stream(self, reply: Reply, body: Json) -> Iterator[str]:
        """Yield the server-sent events of a response to the request `body`."""

    def error(self, message: str, code: str) -> Json:
        """Return the body of an error."""


def event(data: Json | str, *, is_named: bool = False) -> str:
    """Return a server-sent event. One that `is_named` has its data's type as its name."""
    name = f"event: {data['type']}\n" if is_named and isinstance(data, dict) else ""
    return f"{name}data: {data if isinstance(data, str) else json.dumps(data)}\n\n"


def assistant(content: str, reasoning: str, calls: Sequence[Call]) -> Message:
    """Return an assistant's message, without the fields that would be empty."""
    fields = {"reasoning_content": reasoning, "tool_calls": list(calls)}
    return {"role": "assistant", "content": content} | {name: each for name, each in fields.items() if each}


def call(identifier: Any, name: str, arguments: Any) -> Call:
    """Return a call that an agent has sent back, with its arguments parsed if they are JSON text."""
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments or "{}")
    return {"type": "function", "id": identifier, "function": {"name": name, "arguments": arguments}}


def schema(name: str, description: Any, parameters: Any) -> Json:
    """Return a tool's schema in the form that chat templates take."""
    described = {"description": description} if description is not None else {}
    return {"type": "function", "function": {"name": name, **described, "parameters": parameters or {}}}


def text_in(content: Any, where: str) -> str:
    """Return content that is text, null, or a list of parts of text, which vLLM too joins by newlines."""
    match content:
        case None:
            return ""
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case list() if not any(isinstance(each, list) for each in content):
            return "\n".join(text_in(each, where) for each in content)
        case {"type": kind}:
            raise RefusalError(
                f"{where} has a part of the type {kind!r:.40}, and the model reads only text there"
            )
    raise RefusalError(f"{where} has the content {content!r:.60}, which is not text")


def content_in(content: Any, where: str) -> str | list[Json]:
    """Return the content of a user's message or of a result: its text, or its parts if any is an image."""
    if not (isinstance(content, list) and any(map(is_image_part, content))):
        return text_in(content, where)
    return [
        _image_in(each, where) if is_image_part(each) else {"type": "text", "text": text_in(each, where)}
        for each in content
    ]


def _image_in(part: Json, where: str) -> Json:
    def no_file(given: str) -> Path:
        raise InputError("it names a file")

    try:
        (image := Image.of(part, no_file)).open()
    except InputError as error:
        raise RefusalError(
            f"{where} has an image that cannot be read, and the model reads only text and images in "
            f"base64: {error}"
        ) from None
    return part_of(image)


def list_in(body: Json, key: str) -> list[Any]:
    """Return the list under a key, which may be missing or null."""
    if not isinstance(found := body.get(key) or [], list):
        raise RefusalError(f"`{key}` must be a list")
    return found


def options(
    body: Json, read: set[str], untrainable: Mapping[str, Any], *, stop: Any = None, tool_choice: Any = None
) -> Json:
    """Return the fields of a `Chat` that all APIs share. `read` are the keys that the caller has handled.

    `untrainable` has the request's values that would change which tokens may be drawn, by their names.
    """
    forced = {"tool_choice": tool_choice not in (None, "auto", "none")}
    if asked := [name for name, value in {**untrainable, **forced}.items() if value]:
        raise RefusalError(
            f"rlk cannot train on a request with this `{asked[0]}`, since the reply would not be a sample "
            "of the model. Leave it out, and ask for what you need in the prompt"
        )
    stops, variables = [stop] if isinstance(stop, str) else stop or [], body.get("chat_template_kwargs") or {}
    if not (isinstance(stops, list) and all(each and isinstance(each, str) for each in stops)):
        raise RefusalError("each stop sequence must be text, and not empty")
    if not isinstance(variables, dict):
        raise RefusalError("`chat_template_kwargs` must map names to values")
    handled = read | _WITHOUT_EFFECT | {"tools", "tool_choice", "chat_template_kwargs", *untrainable}
    is_usual = {"parallel_tool_calls": body.get("parallel_tool_calls") is True}
    return {
        "stop": stops,
        "template_kwargs": variables,
        "may_call": tool_choice != "none",
        "ignored": [
            key for key in body if key not in handled and body[key] is not None and not is_usual.get(key)
        ],
    }
