"""Jobs that learn from preferences: rows with a `chosen` and a `rejected` answer to one prompt."""

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from more_itertools import longest_common_prefix

from trainer.data.indexed import mapped, picked
from trainer.data.notices import notify
from trainer.data.rows import Row
from trainer.errors import InputError
from trainer.spec.fields import Count, setting
from trainer.text.config.data import DataSettings
from trainer.text.config.job import TextJob
from trainer.text.config.layouts import refuse_a_question_elsewhere
from trainer.text.config.prompts import Message, Prompt, check_messages, check_prompts, reasoning_of, text_of

if TYPE_CHECKING:
    from trainer.text.data.rendering import Renderer

SIDES = ("chosen", "rejected")
_ROWS_NAMED = 5


class PairDataSettings(DataSettings):
    trl_names: ClassVar[dict[str, str]] = {"max_length": "data.max_tokens"}

    max_tokens: Count | None = setting(
        None,
        "The most tokens of a prompt with one answer. `dpo` cuts a longer answer, and `reward-model` leaves "
        "its pair out; null is the model's own limit.",
    )


class PairJob(TextJob):
    """A job whose rows are pairs. As read, each has a `prompt`, and the two answers without it."""

    empty_prompts: ClassVar[bool] = True
    numeric_columns: ClassVar[tuple[str, ...]] = ()  # those that the method reads as numbers
    may_mix: ClassVar[bool] = True
    may_pack: ClassVar[bool] = True
    trl_names: ClassVar[dict[str, str]] = PairDataSettings.trl_names

    data: PairDataSettings

    def read_split(self, split: str) -> Sequence[Row]:
        rows = mapped(self.data.read(split, "prompt", numeric=self.numeric_columns), self.as_a_pair)
        kept, left_out = array("q"), defaultdict(list)
        for number, row in enumerate(rows):
            if cause := _flaw(row):
                left_out[cause].append(row.where)
            else:
                kept.append(number)
        for line in describe_left_out(split, left_out, len(rows)):
            notify(line)
        rows = picked(rows, kept)
        check_prompts(row for row in rows if row["prompt"] not in ("", []))
        return self.check_scorable(split, rows)

    def generates_in_evaluation(self) -> bool:
        has_scores = self.metrics or any(each.rewards for each in self.sources().values())
        return bool(self.eval_splits() and has_scores)  # only those read a completion

    def token_limit(self, renderer: "Renderer") -> int:
        """Return the most tokens of a prompt with one answer. Raise if the model is not a causal one."""
        if renderer.config.is_encoder_decoder:
            raise InputError(f"{self.method} needs a causal model, and {renderer.name} has an encoder")
        return min(filter(None, [self.data.max_tokens, renderer.positions]), default=2**20)

    def as_a_pair(self, row: Row) -> Row:
        """Return a row with its prompt apart from its answers, all three as text or all as messages."""
        prompt, (chosen, rejected) = row.get("prompt"), (_answer(row, side) for side in SIDES)
        if prompt is None:
            refuse_a_question_elsewhere(row)
        if isinstance(chosen, list) or isinstance(rejected, list) or isinstance(prompt, list):
            parts: Sequence[Prompt] = _of_a_chat(row, _messages(chosen), _messages(rejected))
        elif prompt is not None:
            parts = prompt, chosen, rejected
        elif self.data.chat:
            raise row.error("data.chat makes the `prompt` a user's turn, and this pair of texts has none")
        else:
            shared = "".join(longest_common_prefix([chosen, rejected])).removesuffix(" ")
            if shared in (chosen, rejected):  # one goes on where the other ends, which is no empty answer
                shared = shared.rstrip().rpartition(" ")[0]
            parts = shared, chosen[len(shared) :], rejected[len(shared) :]
        if any(isinstance(side, list) and any("weight" in each for each in side) for side in parts[1:]):
            raise row.error(
                "a message of `chosen` or `rejected` has the weight 0, but a pair is scored whole"
            )
        return Row(row | dict(zip(("prompt", *SIDES), parts, strict=True)), row.where)


def describe_left_out(
    split: str, rows: Mapping[str, Sequence[str]], total: int, *, may_be_empty: bool = False
) -> list[str]:
    """Return a line for each cause, which counts and names the `rows` left out for it. Raise if all are."""
    lines = [
        f"{split}: left out {len(places)} of {total} pairs, since {cause}: {name_rows(places)}"
        for cause, places in rows.items()
    ]
    if sum(map(len, rows.values())) == total and not may_be_empty:
        raise InputError("\n".join([*lines, f"{split}: no pair is left"]))
    return lines


def name_rows(places: Sequence[str]) -> str:
    """Return the first few of some rows' places, for a message."""
    more = len(places) - _ROWS_NAMED
    return ", ".join(places[:_ROWS_NAMED]) + (f" and {more} more" if more > 0 else "")


def _answer(row: Row, side: str) -> Prompt:
    answer = row.need(side)
    if answer is None or isinstance(answer, str):  # a table has null for an empty cell
        return answer or ""
    if not isinstance(answer, list | dict):
        raise row.error(f"'{side}' is {answer!r:.60}; it must be text or a list of messages")
    messages = [answer] if isinstance(answer, dict) else answer
    check_messages(row, messages, f"'{side}'")
    if messages and messages[-1]["role"] != "assistant":
        raise row.error(f"'{side}' must end with an answer of the assistant")
    return messages


def _messages(answer: Prompt) -> list[Message]:
    return answer if answer and isinstance(answer, list) else [{"role": "assistant", "content": answer or ""}]


def _of_a_chat(row: Row, chosen: list[Message], rejected: list[Message]) -> Sequence[Prompt]:
    """Return the prompt and both answers. Answers that are whole chats hold their prompt themselves."""
    whole = [each for each in (chosen, rejected) if each[0]["role"] != "assistant"]
    if whole:
        pairs = enumerate(zip(whole[0][:-1], whole[-1][:-1], strict=False))
        shared = next((n for n, (a, b) in pairs if a != b), min(map(len, whole)) - 1)
        prompt = [*_missing_from(whole[0][:shared], row), *whole[0][:shared]]
        return prompt, *(each[shared:] if each in whole else each for each in (chosen, rejected))
    if not (given := row.need("prompt")):
        raise row.error("the prompt is empty")
    return given if isinstance(given, list) else [{"role": "user", "content": given}], chosen, rejected


def _missing_from(start: list[Message], row: Row) -> list[Message]:
    """Return the first messages of a row's `prompt`, up to where its whole chats repeat it."""
    prompt = row.get("prompt")
    if not (prompt and isinstance(prompt, list)):
        return []
    check_messages(row, prompt, "the prompt")
    said = "".join(map(text_of, start))
    missing = [each for each in prompt if text_of(each).strip() not in said]
    if missing != prompt[: len(missing)] or (missing and start and missing[-1]["role"] == start[0]["role"]):
        raise row.error("the `prompt` is not how the chats in `chosen` and `rejected` begin; remove one")
    return missing


def _flaw(row: Row) -> str | None:
    if row["chosen"] == row["rejected"]:
        return "their answers are identical"
    return "an answer is empty" if any(_is_empty(row[side]) for side in SIDES) else None


def _is_empty(answer: Prompt) -> bool:
    if isinstance(answer, str):
        return not answer.strip()
    last = answer[-1]
    return not (text_of(last).strip() or reasoning_of(last) or last.get("tool_calls"))
