"""Several turns in a chat template: reading a model's calls, and the tokens that bring it what follows."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from os.path import commonprefix
from typing import Any

from transformers.utils.chat_template_utils import mark_control_tokens

from trainer.data.rows import Row
from trainer.errors import InputError
from trainer.text.config.images import as_parts
from trainer.text.config.prompts import Message, has_images
from trainer.text.data.chat_template import shared_start
from trainer.text.data.reasoning import CUE_TOKENS, split_reasoning
from trainer.text.data.rendering import Renderer
from trainer.text.tools.parsing import Call, NoCalls, Schemas, Syntax, call_of, syntaxes

# A parser takes a turn's ids, its text, the ids before it, and the tools' schemas.
Parser = Callable[[Sequence[int], str, Sequence[int], Schemas], Message]

_NAME, _VALUE, _RESULT = "example_tool", "EXAMPLE_VALUE", "EXAMPLE_RESULT"
_ARGUMENTS = {"count": 7, "text": _VALUE}
_TYPES = {"count": {"type": "integer"}, "text": {"type": "string"}}
_SCHEMAS = [{"type": "function", "function": {"name": _NAME, "parameters": {"properties": _TYPES}}}]
_QUESTION: Message = {"role": "user", "content": "QUESTION"}
_PROBE = Row({}, "tools")
_REMEDY = "take a model that was trained to call tools, or give a template of your own as data.chat.template"


class ToolTemplate:
    """The part of a chat template that concerns tools, and messages that follow a sampled turn.

    A rollout is never rendered again. Its ids only grow: by what was sampled, and by a `suffix`.
    """

    def __init__(self, renderer: Renderer, say: Callable[[str], None], *, for_an_agent: bool = False) -> None:
        """Refuse a template that cannot write calls, unless it is `for_an_agent`, which may need none."""
        # What this renders are examples, of which it checks the parts that it uses.
        self._renderer, self._render = renderer, partial(renderer.template.render, proves=False)
        self._title, tokenizer = renderer.template.title, renderer.tokenizer
        self._say, self._proves, setting = say, for_an_agent, "agent" if for_an_agent else "tools"
        if renderer.config.is_encoder_decoder:
            raise InputError(
                f"{setting}: {renderer.name} is an encoder-decoder, which cannot go on after a result"
            )
        if not tokenizer.chat_template:
            raise InputError(f"{setting}: {renderer.name} has no chat template; {_REMEDY}")
        source, added = str(tokenizer.chat_template), tokenizer.added_tokens_decoder.values()
        controls = (token.content for token in added if token.special or token.content in source)
        # TRL's parsers take reasoning out of the content for Qwen's templates and for those that know of it.
        self._splits_reasoning = "think" in source or "<tool_call>" in source
        marks = sorted((re.escape(each) for each in controls if each.strip()), key=len, reverse=True)
        self._control_tokens = re.compile("|".join(marks) or "(?!)")
        self._stops = [tokenizer.decode([each]) for each in renderer.stop_ids]
        self._needs_ids, self._opening = False, lru_cache(16)(self._encode_opening)
        self._parse: Parser | None = None
        if not for_an_agent:
            self.require_calls()

    def require_calls(self) -> None:
        """Raise `InputError` unless the template can write calls and results, and rlk can read the calls."""
        if self._parse:
            return
        if cause := self._fault():
            self._needs_ids = True  # Mistral's templates want an id for each call
            if self._fault():
                self._needs_ids = False
                raise InputError(f"tools: {self._title} {cause}; {_REMEDY}")
        self._parse = self._choose_parser()
        self.preserves_prefixes = self._preserves_prefixes()
        if not self.preserves_prefixes:
            self._say(
                f"{self._title} rewrites earlier turns when a chat goes on. A rollout keeps its tokens as "
                "they were sampled, with any reasoning, and takes only the tools' results from the template"
            )

    def parse(self, ids: Sequence[int], text: str, before: Sequence[int], schemas: Schemas | None) -> Message:
        """Return a turn as a message. It is plain content if a call is malformed, or `schemas` is None."""
        with suppress(ValueError, TypeError, LookupError, RecursionError):
            if self._parse and schemas is not None:
                return self._parse(ids, text, before, schemas)
        return self._parse_with(NoCalls(), ids, text, before, [])

    def encode(self, row: Row) -> list[int]:
        """Return the ids of a prompt that is a chat under way. After its first answer, results stay text."""
        messages = self._with_writable_roles(row["prompt"], opens=True)
        first = next((n for n, each in enumerate(messages) if each["role"] == "assistant"), len(messages))
        marked = [*messages[:first], *self._marked(messages[first:])]
        if marked == messages:
            return self._renderer.tokenize_prompts([Row(row | {"prompt": messages}, row.where)])[0]
        return self._renderer.encode_marked(self._renderer.template.prompt(row, marked))

    def common_length(self, row: Row, ids: Sequence[int]) -> int:
        """Return how many of a prompt's first ids any other question would have too: a system prompt's."""
        system = [each for each in row["prompt"][:1] if each["role"] == "system"]
        opening = self._opening(json.dumps(row | {"prompt": [*system, _QUESTION]}))
        return len(commonprefix([opening, list(ids)]))  # noqa: RUF071 (they are not paths)

    def _encode_opening(self, row: str) -> list[int]:
        return self._renderer.tokenize_prompts([Row(json.loads(row), "agent")])[0]

    def suffix(self, row: Row, calls: Sequence[Call], results: Sequence[Message], last: int) -> list[int]:
        """Return the ids that follow a turn that ended with `last`: its results, and the cue to go on.

        An agent may add any other messages after the results. Raise `ValueError` if the template then writes
        the end of the turn differently.
        """
        results = self._with_writable_roles(results, opens=False)
        marked = self._marked(results)
        variables = Row({name: row[name] for name in ("chat_template_kwargs",) if name in row}, row.where)
        closed, text = self._cut(variables, calls, marked, proves=self._proves)
        renderer, stop_ids = self._renderer, self._renderer.stop_ids
        is_plain = marked == list(results)
        ids = renderer.encode_after(closed, text) if is_plain else renderer.encode_marked(text)
        if last not in stop_ids:  # a stop string ended the turn, so nothing has closed it yet
            ending = [each for each, stop in zip(stop_ids, self._stops, strict=True) if closed.endswith(stop)]
            return ending[:1] + ids
        return ids[1:] if ids and ids[0] in stop_ids else ids  # GLM stops by opening the result itself

    def _with_writable_roles(self, messages: Sequence[Message], *, opens: bool) -> list[Message]:
        """Make later system messages a user's, or part of the one before, for a template that takes only one.

        Agents send reminders in that role. With `opens`, the messages are the first of their chat.
        """
        found: list[Message] = []
        for each in messages:
            if each["role"] != "system" or (opens and not found) or self._writes_later_systems:
                found.append(each)
            elif found and has_images(found[-1]) and found[-1]["role"] == "user":
                added = as_parts(f"\n\n{each['content']}")
                found[-1] = found[-1] | {"content": found[-1]["content"] + added}
            elif found and found[-1]["role"] in ("system", "user"):
                found[-1] = found[-1] | {"content": f"{found[-1]['content']}\n\n{each['content']}"}
            else:
                found.append(each | {"role": "user"})
        return found

    @cached_property
    def _writes_later_systems(self) -> bool:
        chat = [_QUESTION, {"role": "assistant", "content": _VALUE}, {"role": "system", "content": _RESULT}]
        with suppress(InputError):
            return _RESULT in self._render(_PROBE, chat, add_generation_prompt=True).partition(_VALUE)[2]
        return False

    def _marked(self, messages: Sequence[Message]) -> list[Message]:
        """Mark what spells a control token in results as text, so that no tool can write a turn of the chat.

        Many agents hand the model a result as a user's message.
        """
        return [
            mark_control_tokens(each, self._control_tokens) if each["role"] in ("tool", "user") else each
            for each in messages
        ]

    def _exchange(self, calls: Sequence[Call], results: Sequence[Message]) -> list[Message]:
        """Return an example turn, and `results` as they answer `calls`, which are in the same order."""
        count = next((n for n, each in enumerate(results) if each["role"] != "tool"), len(results))
        if not calls:
            return [{"role": "assistant", "content": _VALUE}, *results]
        # gpt-oss heads a result with its call's name, and Llama refuses a turn with more than one call.
        examples = [call_of(_safe(call["function"]["name"]), _ARGUMENTS) for call in calls]
        others = results[count:]
        results = [
            {"role": "tool", "name": _safe(each["name"]), "content": each["content"]}
            for each in results[:count]
        ]
        if not self._needs_ids:
            return [{"role": "assistant", "content": "", "tool_calls": examples[:1]}, *results, *others]
        given = (str(call.get("id")) for call in calls)
        ids = [own if re.fullmatch("[a-zA-Z0-9]{9}", own) else f"call{n:05d}" for n, own in enumerate(given)]
        examples = [call | {"id": own} for call, own in zip(examples, ids, strict=True)]
        answers = [result | {"tool_call_id": own} for result, own in zip(results, ids, strict=False)]
        return [
            {"role": "assistant", "content": "", "tool_calls": examples},
            *answers,
            *results[len(ids) :],
            *others,
        ]

    def _cut(
        self, row: Row, calls: Sequence[Call], results: Sequence[Message], *, proves: bool = False
    ) -> tuple[str, str]:
        """Render an example turn with some results, and return that turn's ending and all that follows.

        The cut is found from the turn's last argument on, so a template may rewrite all that comes earlier.
        """
        turn, *answers = self._exchange(calls, results)
        asked = self._render(row, [_QUESTION, turn]).rstrip()
        whole = self._render(row, [_QUESTION, turn, *answers], proves=proves, add_generation_prompt=True)
        ending = asked[asked.rindex(_VALUE) :]
        cut = len(_VALUE.join(whole.split(_VALUE)[: asked.count(_VALUE)]))
        if not whole.startswith(ending, cut) and (stops := [each for each in self._stops if each in ending]):
            ending = ending[: min(ending.index(each) + len(each) for each in stops)]  # Phi-3 ends a chat too
        if not whole.startswith(ending, cut):
            raise ValueError("the turn ends differently once a result follows it")
        return ending, whole[cut + len(ending) :]

    def _fault(self) -> str | None:
        """Say what keeps the template from writing a call and its result, if anything does."""
        try:
            turn, _ = self._exchange([call_of(_NAME, _ARGUMENTS)], [_result()])
            if _VALUE not in self._render(_PROBE, [_QUESTION, turn]):
                return "does not write a tool call's arguments"
            _, text = self._cut(_PROBE, [call_of(_NAME, _ARGUMENTS)], [_result()])
        except InputError as error:
            return f"cannot write a tool call with its result ({str(error).partition('this prompt: ')[2]})"
        except ValueError:
            return "rewrites the end of a turn once a result follows it, so the sampled tokens cannot go on"
        return None if _RESULT in text else "does not write a tool's result after its call"

    def _preserves_prefixes(self) -> bool:
        """Say whether the text of a chat with calls, with reasoning or without, only grows as it goes on."""
        turn, result = self._exchange([call_of(_NAME, _ARGUMENTS)], [_result()])
        for answer in (turn, turn | {"reasoning_content": "REASON", "thinking": "REASON"}):
            chat = [_QUESTION, answer, result, answer, result]
            with suppress(InputError):
                whole = self._render(_PROBE, chat, add_generation_prompt=True)
                if not all(whole.startswith(self._render(_PROBE, chat[:n]).rstrip()) for n in (2, 4)):
                    return False
        return True

    def _choose_parser(self) -> Parser:
        """Return the first parser that reads back the call which the template writes for an example."""
        call, tokenizer = call_of(_NAME, _ARGUMENTS), self._renderer.tokenizer
        encode = partial(tokenizer.encode, add_special_tokens=False)
        before, turn = self._written([call])
        for parser in self._parsers(self._without_stops(turn)):
            with suppress(ValueError, TypeError, LookupError):
                found = parser(encode(turn), self._without_stops(turn), encode(before), _SCHEMAS)
                if [each["function"] for each in found["tool_calls"]] == [call["function"]]:
                    return parser
        raise InputError(
            f"tools: rlk cannot read calls as {self._title} writes them, which is {turn!r:.200}. Give the "
            "tokenizer a `response_template`, or give a template that writes JSON as data.chat.template"
        )

    def _parsers(self, once: str) -> Iterator[Parser]:
        if getattr(self._renderer.tokenizer, "response_template", None):
            yield self._parse_with_the_tokenizer
        twice = ""
        with suppress(InputError):
            twice = self._written([call_of(_NAME, _ARGUMENTS)] * 2)[1]
        for syntax in syntaxes(once, twice, _NAME):
            yield partial(self._parse_with, syntax)

    def _written(self, calls: Sequence[Call]) -> tuple[str, str]:
        """Return the text of a turn with some calls, cut after all that it shares with a turn of words."""
        ids = [{"id": f"call{n:05d}"} if self._needs_ids else {} for n in range(len(calls))]
        turn = {"role": "assistant", "content": "", "tool_calls": [*map(dict.__or__, calls, ids)]}
        called = self._render(_PROBE, [_QUESTION, turn])
        start = shared_start(
            called, self._render(_PROBE, [_QUESTION, turn | {"content": "_", "tool_calls": []}])
        )
        # A template may write empty reasoning before calls alone.
        start += "".join(called[len(start) :].rpartition("</think>")[:2])
        return start, called[len(start) :].rstrip()

    def _without_stops(self, text: str) -> str:
        return next((text.removesuffix(stop) for stop in self._stops if text.endswith(stop)), text)

    def _parse_with(
        self, syntax: Syntax, ids: Sequence[int], text: str, before: Sequence[int], schemas: Schemas
    ) -> Message:
        reply = split_reasoning(text, self._renderer.tokenizer.decode(before[-CUE_TOKENS:]))
        # A call that the model only thinks about is not made.
        content, calls = syntax.read(reply.rest, schemas)
        message: Message = {"role": "assistant", **reply.fields}
        if not self._splits_reasoning:
            message, content = {"role": "assistant"}, text.removesuffix(reply.rest) + content
        return message | (
            {"content": content.rstrip(), "tool_calls": calls} if calls else {"content": content}
        )

    def _parse_with_the_tokenizer(
        self, ids: Sequence[int], text: str, before: Sequence[int], schemas: Schemas
    ) -> Message:
        found: Any = self._renderer.tokenizer.parse_response(
            list(ids), prefix=list(before), tools=list(schemas)
        )
        functions = [
            (each.get("function") or each, each.get("id")) for each in found.pop("tool_calls", None) or ()
        ]
        calls = [call_of(function["name"], function.get("arguments"), own) for function, own in functions]
        message = {"role": "assistant", **found, "content": self._without_stops(found.get("content") or "")}
        return message | ({"tool_calls": calls} if calls else {})


def _safe(name: str) -> str:
    """A model may call any name, and no template is to fail on it."""
    return name if re.fullmatch(r"[\w.-]+", name) and _VALUE not in name else "unknown"


def _result() -> Message:
    return {"role": "tool", "name": _NAME, "content": _RESULT}
