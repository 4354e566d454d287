"""A chat as text: what a model's template makes of a row, and where in that text the answers are."""

import datetime
import json
import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise, product
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

from jinja2 import TemplateError

from trainer.data.rows import Row
from trainer.text.config.prompts import (
    REASONING_FIELDS,
    Message,
    answers_to_learn,
    continued,
    function_of,
    has_images,
    is_image_part,
    is_prefill,
    reasoning_of,
    template_variables,
    text_of,
    with_system,
)
from trainer.text.data import markers
from trainer.text.data.reasoning import with_reasoning

if TYPE_CHECKING:
    from trainer.text.data.image_processor import ImageProcessor

# A template is a program, and fails as Python does on a value of the wrong type.
_FAILURES = (TemplateError, TypeError, ValueError, ArithmeticError, RecursionError)
_USUAL_KEYS = {"role", "content", "tool_calls", "tool_call_id", "weight", *REASONING_FIELDS}
_TODAY = re.compile(r"""strftime_now\(\s*('[^']*'|"[^"]*")\s*\)""")
_QUESTION: Message = {"role": "user", "content": "QUESTION"}
_ANSWER: Message = {"role": "assistant", "content": "ANSWER"}


class Turn(NamedTuple):
    """One answer as the template writes it at the end of a chat, and the text before it."""

    prompt: str
    answer: str


class ChatTemplate:
    """A tokenizer's chat template, which is given each row in the form that it reads.

    `stops` are the texts of the tokens that end an answer. `say` is told once of each thing that is left out.
    """

    def __init__(
        self,
        tokenizer: Any,
        model: str,
        stops: Sequence[str] = (),
        say: Callable[[str], None] = print,
        *,
        fill: Callable[[Row], Row] = lambda row: row,
        file: str | None = None,
        images: "ImageProcessor | None" = None,
    ) -> None:
        """`fill` adds what a job gives to every row. `file` names a template that is not the model's own.

        Without a processor of `images`, a chat that has one is refused.
        """
        self.images = images
        self._tokenizer, self._model, self._say, self._fill = tokenizer, model, say, fill
        self.title = f"the chat template {file}" if file else f"the chat template of {model}"
        self._said: set[str] = set()
        self.date: datetime.date | None = None  # what the template takes for today; None is the real day
        self._faults: dict[Hashable, list[tuple[markers.Part, str]]] = {}  # by the shape of a chat
        as_text = self._probe([_QUESTION, _ANSWER])
        as_parts = self._probe([_in_parts(_QUESTION), _in_parts(_ANSWER)])
        self._needs_parts = "QUESTION" not in as_text and "QUESTION" in as_parts
        self._reads_parts = as_parts == as_text
        fields = (
            name
            for name in REASONING_FIELDS
            if "REASON" in self._probe([_QUESTION, _ANSWER | {name: "REASON"}])
        )
        self._reasoning_field = next(fields, None)
        self.end_of_turn = self._token_after_answer() or self._token_after_answer("user")
        thought = self._probe([_QUESTION, _ANSWER | {"reasoning_content": "REASON"}])
        if self.end_of_turn and self.end_of_turn in thought.partition("REASON")[2].partition("ANSWER")[0]:
            self.end_of_turn = self._token_after_answer(skip=self.end_of_turn)  # it ends reasoning too
        self._stops = [stop for stop in (*stops, self.end_of_turn) if stop]
        # gpt-oss and OLMo close an earlier answer with another token than the last.
        self.endings = (*self._stops, *filter(None, [self._token_after_answer("user")]))

    def prompt(self, row: Row, messages: Sequence[Message]) -> str:
        """Return the text from which the model answers a chat, or goes on with its last message."""
        if not is_prefill(messages):
            return self.render(row, messages, add_generation_prompt=True)
        if not text_of(messages[-1]):
            return self.render(row, messages[:-1], add_generation_prompt=True)
        return self.render(row, messages, continue_final_message=True)

    def dialogue(self, row: Row, messages: Sequence[Message], first: int) -> list[str] | None:
        """Return a chat's text as prompt, answer, prompt, answer and so on, from message number `first`.

        Return None if the template rewrites the chat so far that no one text holds all of those answers.
        """
        numbers = answers_to_learn(messages, first)
        turns = [self._turn(row, messages[: n + 1], n == first) for n in numbers]
        if not turns:
            return []
        whole, cuts = "".join(turns[-1]), [0]
        for number, turn in zip(numbers, turns, strict=True):
            if whole.startswith(turn.prompt + turn.answer):
                span = (len(turn.prompt), len(turn.prompt + turn.answer))
            elif found := self._find_rewritten(row, messages[: number + 1], turn, whole):
                span = found
            else:
                return None
            cuts += span
        return [whole[a:b] for a, b in pairwise(cuts)] if cuts == sorted(cuts) else None

    def render(
        self,
        row: Row,
        messages: Sequence[Message],
        *,
        proves: bool = True,
        is_learned: bool = False,
        **options: bool,
    ) -> str:
        """Return what the template writes for some messages, with the row's system prompt and variables.

        With `proves`, raise if it loses any part of them. If the last message `is_learned`, its reasoning
        is such a part too.
        """
        if not self._tokenizer.chat_template:
            raise row.error(
                f"the prompt is a chat, but {self._model} has no chat template; set data.chat.template"
            )
        if not self.images and any(map(has_images, messages)):
            raise row.error(
                f"has an image, but {self._model} reads only text here; that needs a vision-language model, "
                "with model.images: true"
            )
        row = self._fill(row)
        variables = template_variables(row)
        for name in variables:
            if name not in str(self._tokenizer.chat_template):
                column = "tools" if name == "tools" else f"chat_template_kwargs.{name}"
                self._notice(row, f"does not read `{column}`, so that is left out")
        chat = with_system(row, messages)
        for key in {key for each in chat for key in each if each[key] is not None} - _USUAL_KEYS:
            if key not in str(self._tokenizer.chat_template):
                self._notice(row, f"does not read a message's `{key}`, so that is left out")
        return self._write(row, chat, variables | options, is_learned, proves)

    def _write(
        self, row: Row, chat: list[Message], variables: dict[str, Any], is_learned: bool, proves: bool
    ) -> str:
        """Return a chat's text in the first form of its calls that the template writes whole, or raise."""
        has_calls = any(each.get("tool_calls") for each in chat)
        shape = markers.shape_of(chat), repr(row.get("chat_template_kwargs")), is_learned, *variables
        failure, loss = "", ""
        # Templates disagree on whether a call's arguments are JSON text, and on its message's empty content.
        # Servers give them an object, so that comes first.
        for form in product((False, True), ("", None)) if has_calls else [(False, "")]:
            try:
                text = self._apply(chat, form, variables)
                if (shape, form) not in self._faults and (proves or has_calls):
                    marked, parts = markers.marked(chat, is_learned=is_learned)
                    written = self._apply(marked, form, variables)
                    self._faults[shape, form] = list(markers.faults(parts, written))
            except _FAILURES as error:
                failure = f"refuses this prompt: {error}"
                continue
            faults = [each for each in self._faults.get((shape, form), ()) if proves or each[0].is_first_call]
            lost = [(part, fault) for part, fault in faults if not part.if_dropped or fault != "leaves out"]
            if not lost:
                for part, _ in faults:
                    self._notice(row, str(part.if_dropped))
                return text
            part, fault = lost[0]
            loss = loss or f"refuses this prompt: it {fault} {part.name}; {part.remedy}"
        raise row.error(f"{self.title} {loss or failure}")

    def _apply(
        self, messages: Sequence[Message], form: tuple[bool, str | None], variables: dict[str, Any]
    ) -> str:
        """Run the template on some messages, with their calls in the `form` that `_with_calls` takes."""
        chat = [_with_calls(self._shaped(message), *form) for message in messages]
        if date := self.date:  # transformers passes a template no functions, so the calls are replaced
            source = self._tokenizer.get_chat_template(tools=variables.get("tools"))
            dated = _TODAY.sub(lambda call: date.strftime(call[1]), source)
            variables = variables | {"chat_template": dated}
        write = partial(self._tokenizer.apply_chat_template, tokenize=False, **variables)
        return self.images.render(chat, write) if self.images else write(chat)

    def _turn(self, row: Row, messages: Sequence[Message], may_continue: bool) -> Turn:
        """Return a chat's last answer and its prompt. With `may_continue`, the answer may end a prefill."""
        *before, message = messages
        if may_continue and is_prefill(before):
            prompt = self.prompt(row, before)
            whole = "".join(self._turn(row, continued(before, message), False))
            if not whole.startswith(prompt):
                raise self._refusal(row, len(messages))
            return Turn(prompt, whole[len(prompt) :])
        asked = self.render(row, before, add_generation_prompt=True)
        answered = self.render(row, messages, is_learned=True)
        # The cue to answer may end with something that a given answer lacks, such as `<think>`.
        prompt = shared_start(asked, answered)
        if prompt == asked or self._holds_all(row, before, prompt, asked):
            answer = answered[len(prompt) :]
        else:  # Mistral's system prompt, for one, is written only while the user's message is the last
            bare = Row({"chat_template_kwargs": row.get("chat_template_kwargs")}, row.where)
            cue = self.render(bare, [_QUESTION], add_generation_prompt=True)
            prompt, alone = asked, self.render(bare, [_QUESTION, message])
            if not alone.startswith(cue):
                raise self._refusal(row, len(messages))
            answer = alone[len(cue) :]
        if restored := with_reasoning(answer, text_of(message), asked):
            prompt, answer = asked, restored
        return Turn(prompt, self._closed(answer, message))

    def _holds_all(self, row: Row, before: Sequence[Message], start: str, asked: str) -> bool:
        """Say whether the `start` of a prompt lacks at most the cue to answer."""
        return len(start) >= len(shared_start(asked, self.render(row, before)))

    def _find_rewritten(
        self, row: Row, messages: Sequence[Message], turn: Turn, whole: str
    ) -> tuple[int, int] | None:
        """Return where an earlier answer lies in the whole chat, if nothing that it says was dropped."""
        *before, message = messages
        start = shared_start(turn.prompt, whole)
        if reasoning_of(message) or message.get("tool_calls") or not self.endings:
            return None
        if not self._holds_all(row, before, start, turn.prompt):
            return None
        ending = "|".join(map(re.escape, self.endings))
        pattern = rf"(?s)(?:(?!{ending}).)*?{re.escape(text_of(message).strip())}\s*(?:{ending})"
        found = re.compile(pattern).match(whole, len(start))
        return found.span() if found else None

    def _closed(self, answer: str, message: Message) -> str:
        """End an answer with its last stop token. A newline that follows that belongs to the next prompt."""
        if ends := [answer.rindex(stop) + len(stop) for stop in self._stops if stop in answer]:
            return answer[: max(ends)]
        # GLM closes no answer: the model stops by writing the next speaker's token.
        following = self._token_after_answer("tool" if message.get("tool_calls") else "user")
        return answer + following if following in self._stops else answer

    def _token_after_answer(self, next_role: str | None = None, skip: str = "") -> str:
        """Return the added token that follows an answer, at a chat's end or before a message of a role."""
        chat = [_QUESTION, _ANSWER, *([{"role": next_role, "content": "?"}] if next_role else [])]
        after = self._probe([self._shaped(message) for message in chat]).partition("ANSWER")[2]
        ids = self._tokenizer(after.strip().removeprefix(skip), add_special_tokens=False)["input_ids"]
        token = self._tokenizer.added_tokens_decoder.get(ids[0]) if ids else None
        return token.content if token and ids[0] != self._tokenizer.unk_token_id else ""

    def _probe(self, chat: list[Message]) -> str:
        """Return the template's text for an example chat, or "" if it refuses that."""
        with suppress(*_FAILURES):
            return self._tokenizer.apply_chat_template(chat, tokenize=False)
        return ""

    def _shaped(self, message: Message) -> Message:
        """Return a message with its content as the template reads it, and without a table's null fields."""
        shaped = {key: value for key, value in message.items() if value is not None and value != []}
        if self._reasoning_field and not shaped.get(self._reasoning_field) and reasoning_of(message):
            shaped[self._reasoning_field] = reasoning_of(message)
        is_users = isinstance(shaped.get("content"), list) and message["role"] == "user"
        if has_images(shaped) or (is_users and self._reads_parts):
            parts = (
                part if is_image_part(part) else {"type": "text", "text": part["text"]}
                for part in shaped["content"]
            )
            return shaped | {"content": list(parts)}
        return _in_parts(shaped) if self._needs_parts else shaped | {"content": text_of(message)}

    def _notice(self, row: Row, what: str) -> None:
        if what not in self._said:
            self._said.add(what)
            self._say(f"{row.where}: {self.title} {what}")

    def _refusal(self, row: Row, number: int) -> Exception:
        return row.error(
            f"{self.title} does not write the answer in message {number} after its "
            "prompt; give the row as a plain `prompt` and `completion`, with the template's markers in them"
        )


def shared_start(one: str, other: str) -> str:
    """Return the start that two texts share, without the half of a tag such as `<think>`."""
    if other.startswith(one):
        return one
    return re.sub(r"<[^<>\s]*\Z", "", commonprefix([one, other]))  # noqa: RUF071 (they are not paths)


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": text_of(message)}]}


def _with_calls(message: Message, as_text: bool, empty: str | None) -> Message:
    """Return a message with `empty` for no content, and its calls' arguments as JSON text or as objects."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = function_of(call).get("arguments") or {}
        if isinstance(arguments, str) and not as_text:
            arguments = json.loads(arguments)
        elif as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = function_of(call) | {"arguments": arguments}
        calls.append({"type": "function", **call, "function": function})
    return message | {"content": message["content"] or empty, "tool_calls": calls}
