"""Prompts and chats as rows hold them: their checks, their parts, and the record of their tokens."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from trainer.data.images import Image
from trainer.data.records import MAX_DEPTH, checked
from trainer.data.rows import Row

Message = dict[str, Any]
Prompt = str | list[Message]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class ImageToken(int):
    """The id of a token in whose place a model reads one of the `count` features of an `image`.

    It equals only the tokens of the same image, so prompts that differ in their images alone share nothing.
    The same id as a plain `int`, which a model may sample, is an ordinary token.
    """

    image: Image
    count: int

    def __new__(cls, number: int, image: Image, count: int) -> "ImageToken":
        token = super().__new__(cls, number)
        token.image, token.count = image, count
        return token

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageToken) and self.image == other.image

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.image)

    def __repr__(self) -> str:
        return f"<{self.image}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageToken, (int(self), self.image, self.count)


def image_places(ids: Sequence[int]) -> list[tuple[ImageToken, list[int]]]:
    """Return each image among some ids, with the places of its tokens. The last may lack some of those."""
    found: list[tuple[ImageToken, list[int]]] = []
    for place, token in enumerate(ids) if ImageToken in set(map(type, ids)) else ():
        if isinstance(token, ImageToken):
            if not found or len(found[-1][1]) == found[-1][0].count:
                found.append((token, []))
            found[-1][1].append(place)
    return found


class TokenSequence(NamedTuple):
    """The ids of a prompt and of what follows it, with a flag for each later token that is trained on."""

    prompt: list[int]
    completion: list[int]
    scored: list[bool]
    is_cut: bool = False

    @classmethod
    def of(cls, turns: Sequence[list[int]], most: int | None, *, is_cut: bool = False) -> "TokenSequence":
        """Join the ids of a prompt, an answer, a prompt and so on, with at `most` so many after the first."""
        prompt, *rest = turns
        completion = [token for turn in rest for token in turn]
        scored = [number % 2 == 0 for number, turn in enumerate(rest) for _ in turn]
        if (images := image_places(completion[:most])) and len(images[-1][1]) < images[-1][0].count:
            most = images[-1][1][0]  # an image is kept whole or not at all
        # What is cut loses its stop token too: the model must not learn to stop in mid-sentence.
        return cls(prompt, completion[:most], scored[:most], is_cut or completion[:most] != completion)


def check_prompts(rows: Iterable[Row]) -> None:
    """Raise unless every row has a valid prompt, and they are all plain text or all chats."""
    first = None
    for row in rows:
        check_prompt(row)
        first = first or row
        if is_chat(row) != is_chat(first):
            raise row.error(
                f"plain and chat prompts are mixed; the first row ({first.where}) is of the other kind"
                + ". A row with an image is a chat, and `data.chat: {}` makes all rows so"
                * Image.any_was_read
            )


def is_chat(row: Row) -> bool:
    """Say whether the row's prompt is a list of chat messages."""
    return isinstance(row["prompt"], list)


def check_prompt(row: Row) -> None:
    """Raise unless the row's prompt is text or a list of messages, and not empty."""
    prompt = row.need("prompt")
    if not isinstance(prompt, str | list):
        raise row.error(f"the prompt is {prompt!r}; it must be text or a list of messages")
    if not prompt:
        raise row.error("the prompt is empty")
    if isinstance(prompt, list):
        check_messages(row, prompt, "the prompt")


def check_messages(row: Row, messages: object, called: str) -> None:
    """Raise unless `messages` is a list of roles with contents. The error names it as `called`."""
    if not isinstance(messages, list):
        raise row.error(f"{called} is {messages!r:.60}; it must be a list of messages")
    for number, message in enumerate(messages, 1):
        if fault := _fault_of(message):
            raise row.error(f"message {number} of {called} {fault}")
    template_variables(row)


def is_image_part(part: Any) -> bool:
    """Say whether a part of a message is an image or the place of one, in any API's spelling."""
    return isinstance(part, dict) and part.get("type") in ("image", "image_url", "input_image")


def has_images(message: Message) -> bool:
    """Say whether a message's content has an image among its parts."""
    return isinstance(message.get("content"), list) and any(map(is_image_part, message["content"]))


def without_images(messages: Sequence[Message]) -> list[Message]:
    """Return a chat with only its text, for a model that reads nothing else."""
    return [each | {"content": text_of(each)} if has_images(each) else each for each in messages]


def text_of(message: Message) -> str:
    """Return a message's content as one text, also if it comes in parts or is null. Images are left out."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if not is_image_part(part))


def reasoning_of(message: Message) -> str:
    """Return the reasoning that a message has in a field of its own, or "" if it has none."""
    fields = (message.get(name) for name in REASONING_FIELDS)
    return next((field.strip() for field in fields if isinstance(field, str)), "")


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Return the name and the arguments of a tool call, which OpenAI's form keeps under `function`."""
    return call.get("function") or call


def is_prefill(prompt: Sequence[Message]) -> bool:
    """Say whether a chat ends with the start of the assistant's answer, which the model is to continue."""
    return len(prompt) > 1 and prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")


def answers_to_learn(messages: Sequence[Message], first: int) -> list[int]:
    """Return the numbers, from `first` on, of the assistant's messages that do not have the weight 0."""
    numbers = range(first, len(messages))
    return [n for n in numbers if messages[n]["role"] == "assistant" and messages[n].get("weight") != 0]


def continued(prompt: Sequence[Message], answer: Message) -> list[Message]:
    """Return a chat with an answer added: as a new message, or as the rest of the chat's prefill."""
    if not is_prefill(prompt):
        return [*prompt, answer]
    return [*prompt[:-1], prompt[-1] | answer | {"content": text_of(prompt[-1]) + text_of(answer)}]


def with_system(row: Row, messages: Sequence[Message]) -> list[Message]:
    """Return a chat that opens with the row's column `system`, unless it has a system message already."""
    system = row.get("system")
    if isinstance(system, str) and system and all(each["role"] != "system" for each in messages):
        return [{"role": "system", "content": system}, *messages]
    return list(messages)


def template_variables(row: Row) -> dict[str, Any]:
    """Return what the row's columns `chat_template_kwargs` and `tools` give to a chat template."""
    given, tools = _structured(row, "chat_template_kwargs") or {}, _structured(row, "tools") or []
    if not isinstance(given, dict):
        raise row.error(f"'chat_template_kwargs' is {given!r:.60}; it must map names to values")
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise row.error(
            f"'tools' is {tools!r:.60}; it must be a list of JSON schemas. Rename a column that is "
            "not meant for the chat template"
        )
    variables = {name: value for name, value in given.items() if value is not None}
    return variables | {"tools": tools} if tools else variables


def _structured(row: Row, column: str) -> Any:
    """Return a column's value. Tables and many hub data sets hold a structure as JSON text."""
    try:
        return checked(json.loads(row.get(column, "")), row.where)
    except RecursionError:
        raise row.error(f"'{column}' is nested more than {MAX_DEPTH} levels deep") from None
    except (TypeError, ValueError):
        return row.get(column)


def _fault_of(message: Any) -> str | None:
    needs = "needs a 'role' and a 'content', both text"
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return needs
    content, calls = message.get("content"), message.get("tool_calls") or []
    if not (isinstance(calls, list) and all(map(_names_a_function, calls))):
        return "has 'tool_calls' that are not a list of functions, each with a 'name'"
    if not isinstance(content, list):
        return None if isinstance(content, str) or (content is None and calls) else needs
    for part in (each for each in content if not is_image_part(each)):
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            return f"has the part {part!r:.60}; a model reads only parts of the types 'text' and 'image'"
    return None


def _names_a_function(call: Any) -> bool:
    function = isinstance(call, dict) and function_of(call)
    return isinstance(function, dict) and isinstance(function.get("name"), str)
