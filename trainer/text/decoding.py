"""Feed a model one token at a time, for K siblings of each of G prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from trainer.text.layout import PADDING, PROMPT, shared_mask


@dataclass(frozen=True)
class Output:
    logits: Tensor  # [N, V]
    hidden: Tensor  # [N, H], what the model's head reads


class Forward(Protocol):
    def __call__(self, predicting: Tensor, **inputs: Any) -> tuple[Output, Any]:
        """Run the model with its head at the flat positions `predicting` only. Also returns its cache."""


class Decoder(Protocol):
    def start(self) -> Output:
        """Read the prompts, and predict the first token of each of the G * K sequences."""

    def advance(self, tokens: Tensor) -> Output:
        """Append [G * K] tokens, and predict the next."""

    def keep(self, groups: Tensor) -> None:
        """Go on with these groups only, in this order. Beam search names a group more than once."""


def _left_padded(
    prompts: Sequence[Sequence[int]], width: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Ids, whether each is real, and positions that start at each row's first real token."""
    ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=device)
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
    positions = torch.arange(width, device=device) - (width - lengths[:, None])
    return ids, positions >= 0, positions.clamp(min=0)


def _last_of_each_row(ids: Tensor) -> Tensor:
    rows, width = ids.shape
    return torch.arange(1, rows + 1, device=ids.device) * width - 1


class SharedDecoder:
    """One row for each prompt, which is read once and has one copy of its keys and values.

    Each step appends a token for every sibling to that row, under the mask of the shared layout.
    """

    def __init__(
        self,
        forward: Forward,
        prompts: Sequence[Sequence[int]],
        siblings: int,
        width: int,
        new_tokens: int,
        like: Tensor,
    ) -> None:
        self._forward, self._siblings, self._dtype = forward, siblings, like.dtype
        self._ids, real, self._positions = _left_padded(prompts, width, like.device)
        taking_turns = torch.arange(1, siblings + 1, device=like.device).repeat(len(prompts), new_tokens - 1)
        self._owners = torch.cat([torch.where(real, PROMPT, PADDING), taking_turns], dim=1)  # [G, T]
        self._length = width
        self._cache = Cache(layer_class_to_replicate=_RoomyLayer)

    def start(self) -> Output:
        output = self._run(self._ids, self._positions, _last_of_each_row(self._ids))
        self._positions = self._positions[:, -1:].expand(-1, self._siblings)
        return Output(*(part.repeat_interleave(self._siblings, 0) for part in (output.logits, output.hidden)))

    def advance(self, tokens: Tensor) -> Output:
        self._positions = self._positions + 1
        self._length += self._siblings
        everywhere = torch.arange(len(tokens), device=tokens.device)
        return self._run(tokens.view(-1, self._siblings), self._positions, everywhere)

    def keep(self, groups: Tensor) -> None:
        self._owners, self._positions = self._owners[groups], self._positions[groups]
        self._cache.batch_select_indices(groups)

    def _run(self, ids: Tensor, positions: Tensor, predicting: Tensor) -> Output:
        mask = shared_mask(self._owners[:, : self._length], ids.shape[1], self._dtype)
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": mask}
        return self._forward(predicting, **inputs, cache=self._cache, use_cache=True)[0]


class PlainDecoder:
    """A row for each sequence, with an ordinary mask and the model's own cache."""

    def __init__(
        self, forward: Forward, prompts: Sequence[Sequence[int]], siblings: int, width: int, like: Tensor
    ) -> None:
        self._forward, self._siblings = forward, siblings
        repeated = [prompt for prompt in prompts for _ in range(siblings)]
        self._ids, real, self._positions = _left_padded(repeated, width, like.device)
        self._mask = real.long()
        self._cache: Any = None
        self._live = torch.arange(len(repeated), device=like.device)

    def start(self) -> Output:
        return self._run()

    def advance(self, tokens: Tensor) -> Output:
        self._ids = self._ids.new_zeros(len(self._ids), 1).index_put_((self._live,), tokens[:, None])
        self._positions = self._positions[:, -1:] + 1
        self._mask = torch.cat([self._mask, torch.ones_like(self._ids)], dim=1)
        return self._run()

    def keep(self, groups: Tensor) -> None:
        # Not every kind of cache can drop rows, so finished ones stay and only skip the head.
        self._live = self._live.view(-1, self._siblings)[groups].flatten()
        if len(self._live.unique()) < len(self._live):  # beams that fork need a row each
            rows, self._live = self._live, torch.arange(len(self._live), device=groups.device)
            self._ids, self._positions, self._mask = self._ids[rows], self._positions[rows], self._mask[rows]
            self._cache.reorder_cache(rows)

    def _run(self) -> Output:
        inputs = {"input_ids": self._ids, "position_ids": self._positions, "attention_mask": self._mask}
        predicting = _last_of_each_row(self._ids)[self._live]
        output, self._cache = self._forward(predicting, **inputs, cache=self._cache, use_cache=True)
        return output


class _RoomyLayer(DynamicLayer):
    """One layer's keys and values with room to spare, so that a new token does not copy all earlier ones."""

    keys: Any
    values: Any

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if start == 0:
            self._room = [key_states[:, :, :0], value_states[:, :, :0]]
        if end > self._room[0].shape[2]:
            self._room = [_lengthened(old[:, :, :start], end + max(256, end // 4)) for old in self._room]
        for room, new in zip(self._room, (key_states, value_states), strict=True):
            room[:, :, start:end] = new
        self.keys, self.values = (room[:, :, :end] for room in self._room)
        self.is_initialized = True
        return self.keys, self.values

    def batch_select_indices(self, indices: Tensor) -> None:
        end = self.get_seq_length()
        self._room = [room[indices] for room in self._room]
        self.keys, self.values = (room[:, :, :end] for room in self._room)


def _lengthened(states: Tensor, length: int) -> Tensor:
    rows, heads, used, size = states.shape
    room = states.new_empty(rows, heads, length, size)
    room[:, :, :used] = states
    return room
