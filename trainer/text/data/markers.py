"""Find what a chat template loses, by giving it a chat whose every part is a marker of its own.

The real texts would not do, since templates trim, quote and escape them, and they may repeat.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from trainer.text.config.prompts import REASONING_FIELDS, Message, function_of, reasoning_of, text_of

_OTHER_TEMPLATE = "take a template that writes it, with data.chat.template"
_WITHOUT_CALLS = f"put the `tool_calls` into `content`, or {_OTHER_TEMPLATE}"


class Part(NamedTuple):
    """A message's content or reasoning, or a call's name or arguments, with the marker that stands for it."""

    marker: str
    name: str
    remedy: str
    may_move: bool = False
    if_dropped: str | None = None  # what to tell the user, if a template may leave it out by design
    may_repeat: bool = False
    is_first_call: bool = False  # a template that loses this part cannot write calls at all


def shape_of(chat: Sequence[Message]) -> Hashable:
    """Return what chats share if a template treats them alike: their roles, and which parts they have."""
    return tuple(
        (each["role"], bool(text_of(each)), bool(reasoning_of(each)), len(each.get("tool_calls") or ()))
        for each in chat
    )


def marked(chat: Sequence[Message], *, is_learned: bool) -> tuple[list[Message], list[Part]]:
    """Return the chat with a marker in the place of each part, and those parts in order.

    Templates drop earlier reasoning by design, so only that of a last answer which `is_learned` is a part.
    """
    messages, parts = [], list[Part]()
    for number, message in enumerate(chat, 1):
        role, calls, own = message["role"], message.get("tool_calls") or [], dict(message)
        where = f"message {number}, of the role '{role}'"
        if is_learned and number == len(chat) and reasoning_of(message):
            marker, remedy = f"Qx{len(parts)}xQ", "to train on it, put it in `content`; otherwise remove it"
            own |= {field: marker for field in REASONING_FIELDS if message.get(field)}
            parts.append(Part(marker, f"the `reasoning_content` of message {number}", remedy, may_move=True))
        if text_of(message):
            own["content"] = f"Qx{len(parts)}xQ"
            is_usual = role in ("system", "user", "assistant", "tool")
            remedy = _OTHER_TEMPLATE if is_usual else "name its role system, user, assistant or tool"
            # A template may put the system prompt into the last question, or a text after its calls.
            notice = None
            if calls and number < len(chat):  # gpt-oss takes it for reasoning
                notice = "leaves out the `content` beside the calls of an earlier answer"
            elif role == "system" and chat[-1]["role"] != "user":  # as Mistral's do
                notice = "writes the system prompt only while a user's message is the last"
            parts.append(Part(own["content"], where, remedy, role == "system" or bool(calls), notice))
        own["tool_calls"] = []
        for place, call in enumerate(calls, 1):
            marker = f"Qx{len(parts)}xQ"
            own["tool_calls"].append(call | {"function": function_of(call) | {"arguments": {"key": marker}}})
            remedy = "give each call a message of its own" if place > 1 else _WITHOUT_CALLS
            where, is_first = f"call {place} in message {number}", place == 1
            parts += [
                Part(marker, f"the arguments of {where}", remedy, is_first_call=is_first),
                Part(function_of(call)["name"], f"the name of {where}", remedy, True, None, True, is_first),
            ]
        messages.append(own)
    return messages, parts


def faults(parts: Sequence[Part], text: str) -> Iterator[tuple[Part, str]]:
    """Yield each part whose marker is not in the text once and in its turn, with what has become of it."""
    reached = 0
    for part in parts:
        if not (count := text.count(part.marker)) or (count > 1 and not part.may_repeat):
            yield part, "repeats" if count else "leaves out"
        elif f'\\"key\\": \\"{part.marker}' in text:  # it was JSON text already
            yield part, "quotes a second time"
        elif not part.may_move:
            if text.index(part.marker) < reached:
                yield part, "changes the place of"
            reached = text.index(part.marker)
