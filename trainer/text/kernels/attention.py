"""The attention of the fast path. Tokens come as one packed row, and an `Attention` knows which see which.

The rest of a transformer works on each token alone, so it needs neither padding nor copies of a prompt.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_MOST_SCORES_PER_HEAD = 1024 * 1024
_FEW_QUERIES = 16
_KEYS_IN_A_VECTOR = 32


@dataclass(frozen=True)
class LayerAttentionConfig:
    """One layer's attention settings: its index, score scale, sliding window and soft cap."""

    layer: int
    scale: float
    window: int | None
    cap: float | None


class Attention(Protocol):
    """The attention of one forward pass. It holds the metadata that says which tokens see which."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_config: LayerAttentionConfig) -> Tensor:
        """Attend from [N, heads, D] queries to [N, key heads, D] keys and values. Return [N, heads, D]."""


def aligned(keys: int) -> int:
    """Round a number of keys up to a multiple of the vector width, for which softmax is much faster."""
    return -(-keys // _KEYS_IN_A_VECTOR) * _KEYS_IN_A_VECTOR


def mask_of(distances: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """Return an additive mask [B, 1, Q, K], given how far each of K keys lies behind each of Q queries."""
    hidden = distances < 0 if window is None else (distances < 0) | (distances >= window)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)[:, None]


def dense_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer_config: LayerAttentionConfig
) -> Tensor:
    """Attend from [B, heads, Q, D] queries to [B, key heads, K, D] keys and values, under a mask."""
    rows, heads, queries, size = query.shape
    key_heads, keys = key.shape[1:3]
    heads_per_key = heads // key_heads
    # torch's fused CPU kernel gains nothing from bf16 instructions, and two products are two to four times
    # as fast. They hold every score at once, so long rows go to the fused kernel, which cannot cap scores.
    products_pay = query.is_cpu and query.dtype == torch.bfloat16 and queries * keys <= _MOST_SCORES_PER_HEAD
    if products_pay or layer_config.cap:
        # Query heads that share a key head are stacked, so that its keys and values are read once.
        stacked = (query * layer_config.scale).reshape(rows, key_heads, -1, size)
        scores = (stacked @ key.transpose(2, 3)).view(rows, heads, queries, keys)
        if layer_config.cap:
            scores = (scores / layer_config.cap).tanh() * layer_config.cap
        attended = (scores + mask).softmax(-1).view(rows, key_heads, -1, keys) @ value
    elif queries <= _FEW_QUERIES:
        stacked, mask = query.reshape(rows, key_heads, -1, size), mask.repeat(1, 1, heads_per_key, 1)
        attended = scaled_dot_product_attention(stacked, key, value, mask, scale=layer_config.scale)
    else:
        key, value = (
            part.repeat_interleave(heads_per_key, 1) if heads_per_key > 1 else part for part in (key, value)
        )
        attended = scaled_dot_product_attention(query, key, value, mask, scale=layer_config.scale)
    return attended.reshape(rows, heads, queries, -1)
