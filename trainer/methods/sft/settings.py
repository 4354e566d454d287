"""The settings of SFT, the shapes of row that it reads, and the token sequences that it learns of each."""

from array import array
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

from trainer.data.indexed import mapped, picked
from trainer.data.notices import notify
from trainer.data.rows import Row
from trainer.errors import InputError
from trainer.spec.fields import Count, Section, setting
from trainer.text.config.data import DataSettings
from trainer.text.config.job import TextJob
from trainer.text.config.prompts import (
    ImageToken,
    Message,
    TokenSequence,
    check_messages,
    check_prompts,
    is_chat,
)
from trainer.text.config.references import is_exchange, reference_in, references_of

if TYPE_CHECKING:
    from trainer.text.data.rendering import Renderer

_REMEDY = "shorten the row, or cut it with data.max_prompt_tokens or data.max_completion_tokens"
_SHAPES = "a `prompt` with a `completion` or `references`, or `messages`, or a `text`"


class SftDataSettings(DataSettings):
    max_completion_tokens: Count | None = setting(
        None, "Longer completions are cut on the right to this many tokens."
    )


class SftSettings(Section):
    loss_on: Literal["completion", "all"] = setting(
        "completion", "Whether the loss covers only the completion, or the prompt too."
    )


class SftJob(TextJob):
    may_be_exact: ClassVar[bool] = True
    may_read_images: ClassVar[bool] = True
    may_mix: ClassVar[bool] = True
    empty_prompts: ClassVar[bool] = True
    may_use_tools: ClassVar[bool] = True

    data: SftDataSettings
    algorithm: SftSettings = setting(SftSettings(), "The method's own hyperparameters.")

    def read_split(self, split: str) -> Sequence[Row]:
        rows = mapped(self._desirable(split, self.data.read(split, "text")), _with_prompt_and_references)
        rows = mapped(rows, lambda row: self.for_tools(_before_its_calls(row))) if self.uses_tools else rows
        check_prompts(row for row in rows if row["prompt"] != "" or "text" not in row)
        return self.check_scorable(split, rows)

    def encode_answers(self, renderer: "Renderer", row: Row) -> list[TokenSequence]:
        (prompt,) = renderer.encode_prompts([row], 1, self.data)
        return [each for target in self.encode_targets(renderer, row, prompt.prompt) for each in target]

    def encode_targets(
        self, renderer: "Renderer", row: Row, prompt: list[int]
    ) -> Iterator[list[TokenSequence]]:
        """Yield the sequences of each of a row's targets. `prompt` has the ids of the row's prompt.

        A target is a reference or a dialogue. It has several sequences if no one holds all its answers.
        """
        if self.algorithm.loss_on == "all" and renderer.config.is_encoder_decoder:
            raise InputError(
                "algorithm.loss_on: an encoder-decoder model never predicts its prompt; use 'completion'"
            )
        if is_chat(row):
            targets = [self._encode_chat(renderer, row, messages, first) for messages, first in _chats(row)]
        else:
            targets = [[[prompt, renderer.encode_answer(row, text)]] for text in row["references"]]
        for target in targets:
            yield [self._sequence(renderer, row, turns) for turns in target]

    def _encode_chat(
        self, renderer: "Renderer", row: Row, messages: list[Message], first: int
    ) -> list[list[list[int]]]:
        """Return each of a chat's sequences as the ids of a prompt, an answer, a prompt and so on."""
        sequences = renderer.encode_answers(row, messages, first)
        if not sequences:
            raise row.error("every answer has the weight 0, so there is nothing to learn; remove the row")
        if self.algorithm.loss_on == "all" and any("weight" in each for each in messages):
            raise row.error("an answer has the weight 0, but algorithm.loss_on: all learns every token")
        if renderer.config.is_encoder_decoder and sum(map(len, sequences)) > 2:
            raise row.error("an encoder-decoder model learns one answer at a time; give each its own row")
        return sequences

    def _sequence(self, renderer: "Renderer", row: Row, turns: list[list[int]]) -> TokenSequence:
        """Join some turns, cut them as the job asks, and flag the tokens that the loss covers."""
        prompt = renderer.truncated(row, turns[0], self.data.max_prompt_tokens, self.data.truncation_side)
        sequence = TokenSequence.of([prompt, *turns[1:]], self.data.max_completion_tokens)
        renderer.check_fits(row, len(prompt), len(sequence.completion), _REMEDY)
        if self.algorithm.loss_on == "all":
            rest = prompt[1:] + sequence.completion
            return TokenSequence(
                prompt[:1], rest, [type(each) is not ImageToken for each in rest], sequence.is_cut
            )
        return sequence

    def _desirable(self, split: str, rows: Sequence[Row]) -> Sequence[Row]:
        """Leave out the rows that TRL's unpaired preferences mark as bad answers, with a false `label`."""
        if "label" in self.data.columns.values() and "label" not in self.data.columns:
            return rows  # the label is what the model is to write
        kept = array("q", (n for n, row in enumerate(rows) if str(row.get("label")).lower() != "false"))
        if len(kept) == len(rows):
            return rows
        if not kept:
            raise InputError(f"{self.data.splits()[split]}: every row has `label: false`, so none is left")
        notify(f"{split}: left out {len(rows) - len(kept)} of {len(rows)} rows, which have `label: false`")
        return picked(rows, kept)


def _with_prompt_and_references(row: Row) -> Row:
    """Give a row of any shape the `prompt` and `references` that evaluation generates from and scores by."""
    # A table that holds rows of several shapes has null in the columns of the others.
    filled = {column for column, value in row.items() if value is not None}
    if "messages" in filled and not {"completion", "references"} & filled:
        messages = row["messages"]
        check_messages(row, messages, "'messages'")
        if len(messages) < 2 or messages[-1]["role"] != "assistant":
            raise row.error("'messages' must end with an answer of the assistant to an earlier message")
        row |= {"prompt": messages[:-1], "references": reference_in(messages[-1])}
    elif "text" in row and not {"prompt", "completion", "references"} & filled:
        if not isinstance(row["text"], str):
            raise row.error(f"'text' is {row['text']!r:.60}; it must be text")
        row |= {"prompt": "", "references": row["text"]}
    elif "prompt" not in row or not {"completion", "references"} & set(row):
        raise row.error(
            f"a row needs {_SHAPES}, and this one has {', '.join(row) or 'no columns'}; "
            "name yours in the job, as `data.columns: {prompt: NAME, completion: NAME}`"
        )
    row["references"] = references_of(row)
    return row


def _before_its_calls(row: Row) -> Row:
    """End a transcript's prompt before the calls that lead to its last answer, which evaluation makes."""
    prompt, messages = row["prompt"], row.get("messages")
    if not (isinstance(messages, list) and prompt == messages[:-1]):
        return row
    while len(prompt) > 1 and (prompt[-1]["role"] == "tool" or prompt[-1].get("tool_calls")):
        prompt = prompt[:-1]
    return Row(row | {"prompt": prompt}, row.where)


def _chats(row: Row) -> list[tuple[list[Message], int]]:
    """Return the whole chat of each of a row's targets, and the number of its first message to learn."""
    prompt, references = row["prompt"], row["references"]
    messages, completion = row.get("messages"), row.get("completion")
    if isinstance(messages, list) and messages[: len(prompt)] == prompt and len(messages) > len(prompt):
        are_calls = (each["role"] == "tool" or each.get("tool_calls") for each in messages[len(prompt) : -1])
        if all(are_calls) and references == [reference_in(messages[-1])]:
            return [(messages, 1)]
    # A message may have more than the text that stands for it among the references.
    given = [completion] if isinstance(completion, dict) else completion
    if isinstance(given, list) and given and all(isinstance(each, dict) and "role" in each for each in given):
        answers = [given] if is_exchange(given) else [[each] for each in given]
        if references == [reference_in(each[-1]) for each in answers]:
            return [([*prompt, *each], len(prompt)) for each in answers]
    return [([*prompt, {"role": "assistant", "content": text}], len(prompt)) for text in references]
