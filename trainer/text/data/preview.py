"""Render a job's rows for `rlk check`, by the code that training uses, and show them as the model reads them.

Nothing here imports torch or runs the user's code.
"""

import heapq
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise

from trainer.data.indexed import likely_size
from trainer.data.notices import notify
from trainer.data.rows import Row
from trainer.pretrained import PretrainedSource
from trainer.text.config.agent import likely_request
from trainer.text.config.data import ChatSettings
from trainer.text.config.job import PromptJob, TextJob
from trainer.text.config.pairs import SIDES, PairJob, describe_left_out
from trainer.text.config.prompts import ImageToken, TokenSequence
from trainer.text.data.markers import shape_of
from trainer.text.data.rendering import Renderer

OPENING, CLOSING = "\u27e6", "\u27e7"  # around the tokens that are trained on
# Of a larger split, only its first and its largest rows are rendered, and one for each shape of chat.
ALL_UP_TO, _LARGEST, _MOST_SHAPES = 500, 64, 500
_CHAT_COLUMNS = ("prompt", "messages", "completion", *SIDES)
# The schemas of a job's tools are made by importing them, so this one stands for them all.
_ARGUMENT = {"type": "string", "description": "An argument."}
_STAND_IN = {
    "name": "your_tools",
    "description": "Their schemas are made when the run starts.",
    "parameters": {"type": "object", "properties": {"argument": _ARGUMENT}, "required": ["argument"]},
}


@dataclass(frozen=True)
class Preview:
    """One stage of a job, with the renderer that its training would use."""

    job: TextJob
    renderer: Renderer

    @classmethod
    def of(cls, job: TextJob, *, has_images: bool = False) -> "Preview":
        """Load a stage's tokenizer, and its processor if its rows have images.

        An earlier stage's export brings that stage's template and the settings of its processor with it.
        """
        source, chat, settings = PretrainedSource.of(job.model), job.data.chat, job.model.processor
        for earlier in reversed(job.stages()[:-1]):
            if isinstance(earlier, TextJob) and earlier.passes_its_model_on:
                theirs, settings = PretrainedSource.of(earlier.model), earlier.model.processor | settings
                source = replace(source, config_changes=theirs.config_changes | source.config_changes)
                source = replace(source, other_tokenizer=source.other_tokenizer or theirs.other_tokenizer)
                if earlier.data.chat and not (chat and chat.template):
                    chat = (chat or ChatSettings()).model_copy(
                        update={"template": earlier.data.chat.template}
                    )
        tools = (lambda row: [{"type": "function", "function": _STAND_IN}]) if job.uses_tools else None
        processor = settings if has_images else None
        renderer = Renderer(
            source, empty_prompts=job.empty_prompts, say=notify, chat=chat, tools=tools, processor=processor
        )
        renderer.fix_date(job.data.date)
        return cls(job, renderer)

    def check(self, split: str, rows: Sequence[Row]) -> int:
        """Render a split, raise at a row that training would refuse, and return how many were rendered."""
        chosen, left_out, cut, rendered = _representatives(rows), dict[str, list[str]](), 0, 0
        for row in chosen:
            sequences = self._encode(split, row)
            rendered += bool(sequences)
            if isinstance(sequences, str):
                left_out.setdefault(sequences, []).append(row.where)
            else:
                cut += any(each.is_cut for each in sequences)
        for line in describe_left_out(split, left_out, len(chosen), may_be_empty=len(chosen) < len(rows)):
            notify(line)
        if cut:
            notify(f"{split}: {cut} of the {len(chosen)} rendered rows are cut")
        return rendered

    def show(self, data: Mapping[str, Sequence[Row]], count: int) -> Iterator[dict[str, str]]:
        """Yield the place, a caption and the marked text of each sequence of the first training rows."""
        split, rows = next(iter(data.items()))
        for row in rows[:count]:
            sequences = self._encode(split, row)
            if isinstance(sequences, str):
                yield {"row": row.where, "caption": f"left out, since {sequences}", "text": ""}
                continue
            for number, each in enumerate(sequences):
                yield {
                    "row": row.where,
                    "caption": self._caption(split, each, number),
                    "text": self._marked(each),
                }

    def _encode(self, split: str, row: Row) -> list[TokenSequence] | str:
        """Return the sequences of a row's given answers, or else of the prompt that the model completes."""
        job, prompts, row = self.job, [], likely_request(row) if self.job.has_agent else row
        if isinstance(job, PromptJob) if split == "train" else job.generates_in_evaluation():
            prompts = self.renderer.encode_prompts([row], job.new_tokens(split), job.data)
        return job.encode_answers(self.renderer, row) or prompts

    def _caption(self, split: str, sequence: TokenSequence, number: int) -> str:
        size = f"{len(sequence.prompt) + len(sequence.completion)} tokens" + " once cut" * sequence.is_cut
        if not sequence.completion:
            return f"{size}, after which the model writes up to {self.job.new_tokens(split)}"
        side = f"{SIDES[number]}, " if isinstance(self.job, PairJob) else ""
        return f"{side}{size}, {sum(sequence.scored)} of them trained on"

    def _marked(self, sequence: TokenSequence) -> str:
        """Return a sequence's text with its special tokens, and with brackets around the trained ones."""
        ids, flags = sequence.prompt + sequence.completion, [False] * len(sequence.prompt) + sequence.scored
        spans = [(is_trained, len(list(run))) for is_trained, run in groupby(flags)]
        # A span that is decoded alone may lose its first space, so the whole text is cut at the spans' ends.
        ends, reached = [0], 0
        for _, size in spans:
            reached += size
            ends.append(len(self._decode(ids[:reached])))
        text = self._decode(ids)
        pieces = (
            OPENING + text[start:end] + CLOSING if is_trained else text[start:end]
            for (is_trained, _), (start, end) in zip(spans, pairwise(ends), strict=True)
        )
        return "".join(pieces) + ("" if sequence.completion else f"{OPENING}...{CLOSING}")

    def _decode(self, ids: list[int]) -> str:
        decode = partial(self.renderer.tokenizer.decode, clean_up_tokenization_spaces=False)
        runs = groupby(ids, lambda each: isinstance(each, ImageToken))
        return "".join(
            f"[{len(list(run))} image tokens]" if is_image else decode(list(run)) for is_image, run in runs
        )


def _representatives(rows: Sequence[Row]) -> list[Row]:
    """Return all rows of a small split; of a large one, those that are likeliest to be refused, in order."""
    if len(rows) <= ALL_UP_TO:
        return list(rows)
    first_of_shape: dict[Hashable, int] = {}

    def size_of(number: int) -> int:
        row = rows[number]
        if len(first_of_shape) < _MOST_SHAPES:
            first_of_shape.setdefault(_shape(row), number)
        return likely_size(row)

    largest = heapq.nlargest(_LARGEST, range(len(rows)), size_of)
    return [rows[number] for number in sorted({*largest, *first_of_shape.values()})]


def _shape(row: Row) -> Hashable:
    """Return what rows share if a chat template treats them alike."""
    chats = []
    for column in _CHAT_COLUMNS:
        try:
            chats.append(shape_of(row[column]) if isinstance(row.get(column), list) else None)
        except (LookupError, TypeError, AttributeError):  # a column that the method does not read as a chat
            chats.append(None)
    return *chats, bool(row.get("system")), bool(row.get("tools")), repr(row.get("chat_template_kwargs"))
