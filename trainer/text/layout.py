"""Prompts with their completions, and the plain way to lay them out for one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Group:
    """A prompt and its completions. Masks are built from their lengths, never from token ids."""

    prompt: Sequence[int]
    completions: Sequence[Sequence[int]]
    # For each completion, which tokens are predicted; a dialogue's later prompts are only read. None is all.
    scored: Sequence[Sequence[bool]] | None = None

    @property
    def size(self) -> int:
        """Its tokens, with a copy of the prompt for each completion."""
        return sum(len(self.prompt) + len(completion) for completion in self.completions)

    @property
    def predicted(self) -> int:
        return sum(map(sum, self.flags()))

    def flags(self) -> Sequence[Sequence[bool]]:
        return self.scored or [[True] * len(completion) for completion in self.completions]


@dataclass(frozen=True)
class Layout:
    inputs: dict[str, Any]  # the model's keyword arguments
    predicting: Tensor  # [N] for each completion token, the flat position whose output predicts it


def in_rows(groups: Sequence[Group], device: torch.device) -> Layout:
    """A row for each completion, with its own copy of the prompt. Nothing is predicted from a last token."""
    pairs = [(group.prompt, completion) for group in groups for completion in group.completions]
    rows = [[*prompt, *completion[:-1]] for prompt, completion in pairs]
    width = max(map(len, rows))
    ids, real = right_padded(rows, width, device)
    predicting = [
        number * width + position
        for number, (prompt, _) in enumerate(pairs)
        for position in range(len(prompt) - 1, len(rows[number]))
    ]
    return Layout({"input_ids": ids, "attention_mask": real.long()}, torch.tensor(predicting, device=device))


def right_padded(rows: Sequence[Sequence[int]], width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids, and whether each is real."""
    ids = torch.tensor([list(row) + [0] * (width - len(row)) for row in rows], device=device)
    lengths = torch.tensor([len(row) for row in rows], device=device)
    return ids, torch.arange(width, device=device) < lengths[:, None]


def scored_flags(groups: Sequence[Group]) -> Tensor | None:
    """Whether each of the groups' completion tokens is predicted, or None if all are."""
    if all(group.scored is None for group in groups):
        return None
    return torch.tensor([flag for group in groups for flags in group.flags() for flag in flags])
