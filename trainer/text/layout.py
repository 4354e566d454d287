"""Lay prompts and completions out as a batch for one forward pass.

The plain layout gives each completion a row with its own copy of the prompt. The shared layout puts a
prompt once in a row, followed by several of its completions; a mask lets each see only the prompt and
itself, and each one's positions continue from the prompt. The packed layout uses the same mask to fill
rows with whole unrelated sequences, in place of padding. The model computes the same numbers in all three.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

PROMPT, PADDING = 0, -1  # a position's owner; completions are numbered from 1 in their row
_PACKED_ROW = 128  # long enough to level rows of short sequences, and short enough for attention to be cheap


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


def lay_out(groups: Sequence[Group], share: bool, device: torch.device, dtype: torch.dtype) -> Layout:
    rows = [row for group in groups for row in _rows_of(group, share)]
    width = max(len(row.prompt) + sum(len(completion) - 1 for completion in row.completions) for row in rows)
    ids, positions, owners, predicting = [], [], [], []
    for number, row in enumerate(rows):
        start, length = number * width, len(row.prompt)
        row_ids, row_positions, row_owners = list(row.prompt), list(range(length)), [PROMPT] * length
        for owner, completion in enumerate(row.completions, 1):
            fed = completion[:-1]  # nothing is predicted from the last token
            predicting += [start + length - 1, *range(start + len(row_ids), start + len(row_ids) + len(fed))]
            row_ids += fed
            row_positions += range(length, length + len(fed))
            row_owners += [owner] * len(fed)
        padding = width - len(row_ids)
        ids.append(row_ids + [0] * padding)
        positions.append(row_positions + [0] * padding)
        owners.append(row_owners + [PADDING] * padding)
    owned = torch.tensor(owners, device=device)
    is_shared = any(len(row.completions) > 1 for row in rows)
    inputs = {
        "input_ids": torch.tensor(ids, device=device),
        "position_ids": torch.tensor(positions, device=device),
        "attention_mask": shared_mask(owned, width, dtype) if is_shared else (owned != PADDING).long(),
    }
    return Layout(inputs, torch.tensor(predicting, device=device))


def pack(groups: Sequence[Group], device: torch.device, dtype: torch.dtype) -> Layout:
    pairs = [(group.prompt, completion) for group in groups for completion in group.completions]
    sequences = [[*prompt, *completion[:-1]] for prompt, completion in pairs]
    lengths = [len(sequence) for sequence in sequences]
    # Longest first into the emptiest row, which leaves the rows nearly level.
    used = [0] * max(1, sum(lengths) // max(_PACKED_ROW, 2 * max(lengths)))
    places = {}
    for number in sorted(range(len(pairs)), key=lambda number: -lengths[number]):
        row = used.index(min(used))
        places[number] = (row, used[row])
        used[row] += lengths[number]
    width = max(used)
    ids, positions, owners = ([[fill] * width for _ in used] for fill in (0, 0, PADDING))
    predicting: list[int] = []
    for number, (prompt, _) in enumerate(pairs):
        (row, start), length = places[number], lengths[number]
        span = slice(start, start + length)
        ids[row][span], positions[row][span] = sequences[number], range(length)
        owners[row][span] = [number + 1] * length
        predicting += range(row * width + start + len(prompt) - 1, row * width + start + length)
    inputs = {
        "input_ids": torch.tensor(ids, device=device),
        "position_ids": torch.tensor(positions, device=device),
        "attention_mask": shared_mask(torch.tensor(owners, device=device), width, dtype),
    }
    return Layout(inputs, torch.tensor(predicting, device=device))


def scored_flags(groups: Sequence[Group]) -> Tensor | None:
    """Whether each of the groups' completion tokens is predicted, or None if all are."""
    if all(group.scored is None for group in groups):
        return None
    return torch.tensor([flag for group in groups for flags in group.flags() for flag in flags])


def shared_mask(owners: Tensor, queries: int, dtype: torch.dtype) -> Tensor:
    """[R, T] owners to the additive mask [R, 1, queries, T] of the last `queries` positions."""
    length = owners.shape[1]
    keys = owners[:, None, :]
    visible = (keys == PROMPT) | (keys == owners[:, length - queries :, None])
    visible = visible.tril(length - queries)
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)[:, None]


def _rows_of(group: Group, share: bool) -> Iterator[Group]:
    """Attention costs the square of a row's length, so a row takes only so many completion tokens."""
    room = max(512, 2 * len(group.prompt)) if share else 0
    row: list[Sequence[int]] = []
    for completion in group.completions:
        if row and sum(map(len, row)) + len(completion) > room:
            yield Group(group.prompt, row)
            row = []
        row.append(completion)
    yield Group(group.prompt, row)
