"""What both forms of an operation take, and the plain attention that the fast path builds on.

Tokens come as one packed row, and an `Attention` knows which see which. The rest of a transformer works on
each token alone, so it needs neither padding nor copies of a prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

PAGE_SIZE = 16  # tokens in a page of the KV cache
_MOST_SCORES_PER_HEAD = 1024 * 1024
_FEW_QUERIES = 16
_KEYS_IN_A_VECTOR = 32


@dataclass(frozen=True)
class LogitsProcessor:
    """How logits become the distribution of the next token.

    Stop tokens are banned until a completion has `min_new_tokens`, and the logits are divided by the
    temperature. Then `top_k`, `top_p` and `min_p` truncate the distribution, in that order.
    """

    stop_ids: Sequence[int]
    temperature: float = 1.0
    min_new_tokens: int = 0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float | None = None

    @property
    def truncates(self) -> bool:
        return bool(self.top_k or self.top_p < 1 or self.min_p)

    def untruncated(self) -> Self:
        """Return the same processor without top-k, top-p and min-p."""
        return replace(self, top_k=None, top_p=1.0, min_p=None)

    def scores(self, logits: Tensor, offsets: Tensor) -> Tensor:
        """Turn [N, V] logits into unnormalised log-probabilities in fp32, before any truncation.

        `offsets` [N] are the tokens' places in their completions.
        """
        return self.adjust_(logits.to(torch.float32, copy=True), offsets)

    def adjust_(self, scores: Tensor, offsets: Tensor) -> Tensor:
        """Apply the temperature and the minimum length to fp32 [N, V] scores, in place."""
        if self.temperature != 1:
            scores /= self.temperature
        if self.min_new_tokens:
            too_early = offsets < self.min_new_tokens
            for stop in self.stop_ids:
                scores[:, stop].masked_fill_(too_early, -torch.inf)
        return scores


@dataclass(frozen=True)
class PagedBatch:
    """Where the keys and values of a decode step's B sequences lie in the KV cache."""

    page_table: Tensor  # [B, P] int32, each sequence's pages in order
    positions: Tensor  # [B] of the token that is fed, and so the number of tokens that are cached
    # What the plain form works out in a step's first layer, for the others.
    memo: dict[Any, Tensor] = field(default_factory=dict)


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
