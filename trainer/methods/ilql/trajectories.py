"""From scored dialogues to tokens: which of them are actions, what is cut, and each sample's return."""

import io
import statistics
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from typing import Any, Literal

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from trainer.data.indexed import Indexed, expanded
from trainer.data.rows import Row
from trainer.errors import InputError
from trainer.methods.ilql import maths
from trainer.methods.ilql.samples import Sample, samples_of
from trainer.methods.ilql.settings import IlqlDataSettings
from trainer.text.data.rendering import Renderer
from trainer.text.types import Group, Prompt


@dataclass(frozen=True)
class Dialogue:
    """A dialogue's tokens. The first is never an action, since nothing predicts it; the last always is."""

    ids: list[int]
    is_action: list[bool]

    @property
    def actions(self) -> int:
        return sum(self.is_action)

    def group(self) -> Group:
        """Return the dialogue as a group of one completion, in which only the actions are scored."""
        first = self.is_action.index(True)
        return Group(Prompt(self.ids[:first]), [self.ids[first:]], [self.is_action[first:]])


def dialogue_of(
    parts: Sequence[Sequence[int]], limit: int | None, side: Literal["left", "right"], bos: int
) -> Dialogue | None:
    """Join (prompt, output, prompt, output...) and cut it from `side`. Return None if no output is left."""
    tokens = [(token, number % 2 == 1) for number, part in enumerate(parts) for token in part]
    if tokens[0][1]:
        tokens.insert(0, (bos, False))
    if limit is not None and len(tokens) > limit:
        tokens = tokens[:limit] if side == "right" else tokens[-limit:]
        if tokens[0][1]:
            tokens[0] = (bos, False)
    while tokens and not tokens[-1][1]:
        tokens.pop()
    return Dialogue([token for token, _ in tokens], [acts for _, acts in tokens]) if tokens else None


class TrainingSet:
    """ILQL's training samples as tokens, with their lengths and standardised returns."""

    def __init__(
        self,
        rows: Sequence[Row],
        codec: Renderer,
        settings: IlqlDataSettings,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """Every row is tokenised now, as what is dropped decides the returns. Indexed ones are not kept."""
        self._renderer, self._side, self._prompt_limit = (
            codec,
            settings.truncation_side,
            settings.max_prompt_tokens,
        )
        self._limit = _limit(settings, codec)
        self._bos = codec.tokenize_prompts([Row({"prompt": ""}, "the empty prompt")])[0][0]
        self.scores, self.lengths, self._actions = array("d"), array("i"), array("i")
        self.cut = self.dropped = 0
        held: list[Dialogue] = []
        counts = array("i")
        for row in rows:
            found = [(sample.score, *self._trajectory(sample)) for sample in samples_of(row)]
            kept = [(score, each, uncut) for score, each, uncut in found if each]
            for score, trajectory, uncut in kept:
                self.scores.append(score)
                self.lengths.append(len(trajectory.ids))
                self._actions.append(trajectory.actions)
                self.cut += len(trajectory.ids) < uncut
                held += [] if isinstance(rows, Indexed) else [trajectory]
            counts.append(len(kept))
            self.dropped += len(found) - len(kept)
            on_progress()
        self.trajectories = held or expanded(
            range(len(rows)), counts.__getitem__, lambda n: self._kept(rows[n])
        )
        self.weights = settings.weights(
            row for row, count in zip(rows, counts, strict=True) for _ in range(count)
        )
        if not self.trajectories:
            raise InputError(
                f"{settings.train}: every prompt fills all {self._limit} tokens, so no output is left; "
                "raise data.max_length, or set data.truncation_side to left"
            )
        self.returns = maths.standardised(torch.tensor(self.scores, dtype=torch.float64)).float()

    def describe(self) -> str:
        """Return a report of the first sample, the lengths of all, and how many were cut or dropped."""
        text = io.StringIO()
        console = Console(file=text, width=100, markup=False, emoji=False, highlight=False, color_system=None)
        console.print(self._first_sample(), self._lengths())
        lines = [line.rstrip() for line in text.getvalue().splitlines() if line.strip()]
        lines.append(
            f"{len(self.scores)} samples, of which {self.cut} were cut; {self.dropped} more were dropped"
        )
        if self.cut and self._side == "right":
            lines.append("a sample that lost its end keeps its whole reward; data.max_length sets the limit")
        if min(self.scores) == max(self.scores):
            lines.append("warning: all rewards are equal, so the heads have nothing to prefer")
        return "\n".join(lines)

    def _trajectory(self, sample: Sample) -> tuple[Dialogue | None, int]:
        """Return a sample's tokens, or None if it is dropped, and its length before any cut."""
        parts = self._encode(sample)
        uncut = sum(map(len, parts))
        if self._prompt_limit and len(parts[0]) > self._prompt_limit:
            parts[0] = self._cut_opening(sample, parts[0], self._prompt_limit)
        return dialogue_of(parts, self._limit, self._side, self._bos), uncut

    def _cut_opening(self, sample: Sample, ids: list[int], limit: int) -> list[int]:
        if sample.is_tokenised:  # nothing says which of its tokens frame the text
            return ids[:limit] if self._side == "right" else ids[-limit:]
        opening = Row({"prompt": sample.dialogue[0] if sample.is_plain else []}, sample.row.where)
        return self._renderer.truncated(opening, ids, limit, self._side)

    def _kept(self, row: Row) -> list[Dialogue]:
        return [each for sample in samples_of(row) if (each := self._trajectory(sample)[0])]

    def _encode(self, sample: Sample) -> list[list[int]]:
        renderer, row = self._renderer, sample.row
        turns: list[Any] = sample.dialogue
        if sample.is_tokenised:
            if (highest := max(chain(*turns), default=0)) >= len(renderer.tokenizer):
                raise row.error(
                    f"the id {highest} is beyond the {len(renderer.tokenizer)} tokens of {renderer.name}"
                )
            parts = [*turns[:-1], renderer.stopped(row, turns[-1])]
        elif sample.is_plain:
            # The opening gets the special tokens that a prompt gets in decoding, such as T5's EOS.
            opening = renderer.tokenize_prompts([Row({"prompt": turns[0]}, row.where)])[0]
            between = [renderer.encode_after(*pair) for pair in pairwise(turns[:-1])]
            parts = [
                opening,
                *between,
                renderer.encode_answer(Row({"prompt": turns[-2]}, row.where), turns[-1]),
            ]
        else:
            parts = renderer.encode_dialogue(row, turns, sample.first_output)
        if len(parts) > 2 and renderer.config.is_encoder_decoder:
            raise row.error(
                f"an encoder-decoder model takes one prompt and one output, not {len(parts) // 2}"
            )
        return parts

    def _first_sample(self) -> Table:
        table, first = Table("first sample", "", box=box.SIMPLE), self.trajectories[0]
        for acts, run in groupby(zip(first.ids, first.is_action, strict=True), key=lambda pair: pair[1]):
            text = self._renderer.tokenizer.decode([token for token, _ in run])
            table.add_row(
                "output" if acts else "prompt", repr(text if len(text) < 400 else text[:400] + "...")
            )
        table.add_row("reward", f"{self.scores[0]:g}, standardised to {self.returns[0]:.4g}")
        return table

    def _lengths(self) -> Table:
        table = Table("tokens", "mean", "min", "max", box=box.SIMPLE)
        for name, lengths in {
            "prompt": [total - own for total, own in zip(self.lengths, self._actions, strict=True)],
            "output": list(self._actions),
            "total": list(self.lengths),
        }.items():
            table.add_row(name, f"{statistics.fmean(lengths):.1f}", str(min(lengths)), str(max(lengths)))
        return table


def _limit(settings: IlqlDataSettings, renderer: Renderer) -> int | None:
    positions = getattr(renderer.config.get_text_config(), "max_position_embeddings", None)
    if settings.max_length and positions and settings.max_length > positions:
        raise InputError(f"data.max_length is {settings.max_length}, but the model has {positions} positions")
    return settings.max_length or positions
