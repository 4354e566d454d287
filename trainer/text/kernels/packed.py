"""Attention over a packed row, which has every token of a forward pass once and no padding.

A prompt stands once, followed by its completions, whose positions each continue from it. Attention alone
regroups the tokens: into tiles of spans that are about as long as each other, or for FlashAttention into
sequences of variable length, which need no mask.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from trainer.engine.hardware import to_device
from trainer.text.kernels.types import Attention, LayerAttentionConfig, aligned, dense_attention, mask_of

# A further tile costs about as much as this many scores of padding.
_SCORES_WORTH_A_TILE = {"cpu": 2**14, "cuda": 2**19}
_LONG_SPAN = 2048  # tokens


@dataclass(frozen=True)
class Span:
    """A run of tokens in a packed row. Each sees all of `prefix`, and `own` up to itself."""

    own: range
    prefix: range = range(0)

    @property
    def keys(self) -> int:
        """The number of tokens that the span's last token attends to."""
        return len(self.prefix) + len(self.own)


class TiledAttention:
    """Attention over a packed row in plain torch, which batches spans of similar lengths into tiles.

    A short span is padded with copies of its last token, whose results are dropped.
    """

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        queries, keys, real = [], [], []
        self._positions: list[tuple[Tensor, Tensor]] = []  # of each tile's [B, Q] queries and [K] keys
        for tile in _tiles_of(spans, _SCORES_WORTH_A_TILE[device.type]):
            facts = [(span.own.start, len(span.own), span.prefix.start, len(span.prefix)) for span in tile]
            start, length, prefix_start, before = torch.tensor(facts).T[:, :, None]
            steps = torch.arange(len(tile[0].own))
            places = torch.arange(aligned(max(span.keys for span in tile)))
            offsets = steps.minimum(length - 1)
            queries.append((start + offsets).flatten())
            real.append((steps < length).flatten())
            own = start + (places - before).minimum(length - 1)
            keys.append(torch.where(places < before, prefix_start + places, own).flatten())
            self._positions.append((to_device(before + offsets, device), to_device(places, device)))
        self._query_counts, self._key_counts = [len(each) for each in queries], [len(each) for each in keys]
        gathered, kept = torch.cat(queries), torch.cat(real).nonzero()[:, 0]
        self._queries, self._keys = to_device(gathered, device), to_device(torch.cat(keys), device)
        self._back = to_device(kept[gathered[kept].argsort()], device)
        self._masks: dict[tuple[int, int | None], Tensor] = {}  # by tile and window

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_config: LayerAttentionConfig) -> Tensor:
        queries = query.index_select(0, self._queries).split(self._query_counts)
        keys, values = (part.index_select(0, self._keys).split(self._key_counts) for part in (key, value))
        attended = []
        for number, (positions, places) in enumerate(self._positions):
            q, k, v = (
                each[number].unflatten(0, (len(positions), -1)).transpose(1, 2)
                for each in (queries, keys, values)
            )
            window = layer_config.window
            if (
                _is_long(positions.shape[1], len(places))
                and not layer_config.cap
                and (window or len(places)) >= len(places)
            ):
                found = _causal_attention(q, k, v, positions[:, :1], layer_config.scale)
            else:
                if (number, window) not in self._masks:
                    self._masks[number, window] = mask_of(positions[:, :, None] - places, window, query.dtype)
                found = dense_attention(q, k, v, self._masks[number, window], layer_config)
            attended.append(found.transpose(1, 2).flatten(0, 1))
        return torch.cat(attended).index_select(0, self._back)


def _is_long(queries: int, keys: int) -> bool:
    """Say whether a span's mask would cost more than computing queries for its prefix too."""
    return queries >= max(_LONG_SPAN, keys // 2)


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, first: Tensor, scale: float) -> Tensor:
    """Attend as `dense_attention` does, but with no mask, whose size would be the square of the length.

    The kernel's causal rule needs each query at its own key's place. `first` [B, 1] is that of a row's first.
    """
    heads, keys = query.shape[1], key.shape[2]
    # The places beyond a row's real queries hold padding, which no real query sees.
    taken = (torch.arange(keys, device=key.device) - first).clamp(0, query.shape[2] - 1)
    back = (torch.arange(query.shape[2], device=key.device) + first).clamp(max=keys - 1)
    key, value = (part.repeat_interleave(heads // key.shape[1], 1) for part in (key, value))
    placed = query.take_along_dim(taken[:, None, :, None], 2)
    attended = scaled_dot_product_attention(placed, key, value, is_causal=True, scale=scale)
    return attended.take_along_dim(back[:, None, :, None], 2)


def _tiles_of(spans: Sequence[Span], most_padding: int) -> Iterator[list[Span]]:
    tile: list[Span] = []
    queries = keys = scores = 0
    for span in sorted(spans, key=lambda span: (-len(span.own), -span.keys)):
        own = len(span.own) * span.keys
        if tile and (len(tile) + 1) * queries * max(keys, span.keys) - (scores + own) > most_padding:
            yield tile
            tile, queries, keys, scores = [], 0, 0, 0
        tile.append(span)
        queries, keys, scores = max(queries, len(span.own)), max(keys, span.keys), scores + own
    yield tile


def packed_attention(spans: Sequence[Span], device: torch.device, *, fused: bool) -> Attention:
    """Return the attention of a packed row whose tokens the spans cover, in order."""
    return (VarlenAttention if fused and device.type != "cpu" else TiledAttention)(spans, device)


class VarlenAttention:
    """FlashAttention with a sequence for each span, whose keys are its prefix's and then its own.

    With fewer queries than keys, the kernel aligns the causal mask with the last key. So a completion sees
    all of its prompt, and itself up to each token.
    """

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans, self._device = spans, device
        lengths = [len(span.own) for span in spans], [span.keys for span in spans]
        bounds = torch.tensor([[0, *accumulate(each)] for each in lengths], dtype=torch.int32)
        self._bounds = to_device(bounds, device)
        # For single queries the kernel takes a decoding path, whose sums depend on the batch.
        self._longest = max(2, *lengths[0]), max(2, *lengths[1])
        self._keys = None
        if any(span.prefix for span in spans):
            parts = (np.arange(part.start, part.stop) for span in spans for part in (span.prefix, span.own))
            self._keys = to_device(torch.from_numpy(np.concatenate(list(parts))), device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_config: LayerAttentionConfig) -> Tensor:
        """Attend with queries [N, heads, D] to keys and values [N', key heads, D]."""
        size = query.shape[-1]
        if (
            layer_config.cap
            or query.dtype != torch.bfloat16
            or size % 8
            or size > 256
            or value.shape[-1] != size
        ):
            return self._tiles.attend(query, key, value, layer_config)
        if self._keys is not None:
            key, value = key.index_select(0, self._keys), value.index_select(0, self._keys)
        attended = varlen_attn(
            query,
            key,
            value,
            self._bounds[0],
            self._bounds[1],
            *self._longest,
            scale=layer_config.scale,
            window_size=(layer_config.window - 1 if layer_config.window else -1, 0),
            **_grouped_heads_option(varlen_attn),
        )
        assert isinstance(attended, Tensor)
        return attended

    @cached_property
    def _tiles(self) -> TiledAttention:
        """The fallback for what the kernel does not take: fp32, capped scores and unusual head sizes."""
        return TiledAttention(self._spans, self._device)


@cache
def _grouped_heads_option(function: Callable[..., object]) -> dict[str, Any]:
    """Return the argument that allows grouped key heads. torch 2.11 has none, and takes them anyway."""
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(function).parameters else {}
