"""Every operation in plain torch. This form runs on any device, and is what the Triton kernels must equal."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainer.rl.tensors import rows_per_chunk
from trainer.text.kernels.types import (
    PAGE_SIZE,
    LayerAttentionConfig,
    LogitsProcessor,
    PagedBatch,
    dense_attention,
    mask_of,
)

GAMMA, FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return RMSNorm(x + residual) and that sum, for x of [N, H] or [N, heads, D]. It has no gradient."""
    total = x if residual is None else x + residual
    return functional.rms_norm(total, weight.shape, weight, eps), total


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys [N, heads, D] by their tokens' angles, whose cosines and sines are [N, D]."""
    both, half = torch.cat([query, key], 1), query.shape[-1] // 2
    swapped = torch.cat([-both[..., half:], both[..., :half]], -1)
    rotated = torch.addcmul(both * cos[:, None], swapped, sin[:, None])
    return rotated[:, : query.shape[1]], rotated[:, query.shape[1] :]


def silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    """Return silu(gate) * up, the middle of a gated feed-forward network. Each is [N, I]."""
    return functional.silu(gate) * up


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    batch: PagedBatch,
    layer_config: LayerAttentionConfig,
) -> Tensor:
    """Store each sequence's new key and value, and attend from its new query to all that it has stored.

    `query` and the result are [B, heads, D], and `key` and `value` [B, key heads, D]. `cache` is one layer's
    keys and values, [2, key heads, pages, PAGE_SIZE, D].
    """
    (_, heads, pages, _, size), rows, memo = cache.shape, len(query), batch.memo
    if not memo:
        table, positions = batch.page_table.long(), batch.positions[:, None]
        memo["slots"] = (table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE)[:, 0]
        firsts = torch.arange(2 * heads, device=cache.device).view(2, 1, heads, 1) * pages
        memo["pages"] = firsts + table[:, None]
        memo["distances"] = positions - torch.arange(table.shape[1] * PAGE_SIZE, device=cache.device)
    if layer_config.window not in memo:
        memo[layer_config.window] = mask_of(memo["distances"][:, None], layer_config.window, query.dtype)
    cache.flatten(2, 3).index_copy_(2, memo["slots"], torch.stack([key, value]).transpose(1, 2))
    paged, mask = cache.view(-1, PAGE_SIZE * size), memo[layer_config.window]
    if layer_config.cap or not (query.is_cpu and query.dtype == torch.float32):
        keys, values = paged.index_select(0, memo["pages"].flatten()).view(2, rows, heads, -1, size)
        return dense_attention(query[:, :, None], keys, values, mask, layer_config)[:, :, 0]
    # Copying the pages is half of the time. `embedding_bag` sums the values where they lie.
    if "cells" not in memo:
        cells = (memo["pages"][1, ..., None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).view(rows * heads, -1)
        memo["cells"] = cells.repeat_interleave(query.shape[1] // heads, 0)
    keys = paged.index_select(0, memo["pages"][0].flatten()).view(rows, heads, -1, size)
    scores = (query * layer_config.scale).reshape(rows, heads, -1, size) @ keys.mT + mask
    weights = scores.softmax(-1).flatten(0, 2)
    summed = functional.embedding_bag(
        memo["cells"], cache.view(-1, size), mode="sum", per_sample_weights=weights
    )
    return summed.view(query.shape)


def sample(
    logits: Tensor, offsets: Tensor, seeds: Tensor, processor: LogitsProcessor
) -> tuple[Tensor, Tensor]:
    """Draw a token from each row of [B, V] logits, and return the tokens and their log-probabilities.

    A row's noise comes from its seed [B] and from its token's place in the completion, `offsets` [B].
    """
    scores = truncate_(processor.scores(logits, offsets), processor)
    return draw(scores, exponential_noise(seeds, offsets, logits.shape[1]))


def draw(scores: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Draw a token from each row of softmax(scores), and return the tokens and their log-probabilities.

    With exponential noise E, argmax(p / E) is a draw from p. One such race picks a block of the vocabulary
    and a second a token in it, so `noise` is [B, 2, about sqrt(V)]. Inverting the cumulative distribution
    would need one number, but there any rounding in the logits moves every boundary, and flips most rare
    tokens. Here a token flips only when two contenders are within the rounding of each other.
    """
    side, vocabulary = noise.shape[-1], scores.shape[1]
    probabilities = scores.softmax(-1)
    full = (vocabulary - 1) // side * side  # the last block may be short
    blocks = probabilities[:, :full].unflatten(1, (full // side, side))
    sums = torch.cat([blocks.sum(-1), probabilities[:, full:].sum(-1, keepdim=True)], dim=1)
    block = (sums / noise[:, 0, : sums.shape[1]]).argmax(-1, keepdim=True)
    members = block * side + torch.arange(side, device=scores.device)
    chances = probabilities.gather(1, members.clamp(max=vocabulary - 1)) * (members < vocabulary)
    inside = (chances / noise[:, 1]).argmax(-1, keepdim=True)
    return members.gather(1, inside)[:, 0], chances.gather(1, inside)[:, 0].log()


def truncate_(scores: Tensor, processor: LogitsProcessor, kept: Tensor | None = None) -> Tensor:
    """Set the [N, V] scores that top-k, top-p and min-p rule out to -inf, but for the tokens `kept` [N].

    Tokens with equal scores stay or go together, so the result does not depend on how a sort breaks ties.
    """
    if not processor.truncates:
        return scores
    if processor.top_k:
        best = scores.topk(min(processor.top_k, scores.shape[1])).values
        cutoff = best[:, -1:]
    else:
        best = _descending(scores) if processor.top_p < 1 else scores.amax(1, keepdim=True)
        cutoff = torch.full_like(best[:, :1], -torch.inf)
    if processor.top_p < 1:
        # In integers, since a running sum of floats is not deterministic on a GPU.
        below = (best - best[:, :1]).exp_().mul_(2**40).long().cumsum(1)
        total = (scores - best[:, :1]).exp_().masked_fill_(scores < cutoff, 0).sum(1, keepdim=True)
        too_few = (below < (total * (processor.top_p * 2**40)).long()).sum(1, keepdim=True)
        cutoff = best.gather(1, too_few.clamp(max=best.shape[1] - 1))
    if processor.min_p:
        cutoff = cutoff.maximum(best[:, :1] + math.log(processor.min_p))
    dropped = scores < cutoff
    return scores.masked_fill_(
        dropped if kept is None else dropped.scatter_(1, kept[:, None], False), -torch.inf
    )


def _descending(scores: Tensor) -> Tensor:
    if scores.is_cpu:  # numpy's sort is vectorised, and about twenty times as fast as torch's
        return torch.from_numpy(np.sort(scores.numpy())).flip(1)
    return scores.sort(descending=True).values


def token_logprobs(logits: Tensor, ids: Tensor, offsets: Tensor, processor: LogitsProcessor) -> Tensor:
    """Return the fp32 log-probability of each row's token `ids` [N], from [N, V] logits.

    Truncation never rules out the token itself, which rounding or newer weights could otherwise do.
    There is a first derivative only.
    """
    return _TokenLogProbs.apply(logits, ids, offsets, processor)


class _TokenLogProbs(torch.autograd.Function):
    """This takes log_softmax and gathers a few rows at a time, so that [N, V] never exists in fp32."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor, offsets: Tensor, processor: LogitsProcessor) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.rest = ids, offsets, processor
        chosen = logits.new_empty(len(logits), 1, dtype=torch.float32)
        for rows, scores in _scores_in_chunks(logits, *ctx.rest):
            chosen[rows] = torch.log_softmax(scores, -1, out=scores).gather(1, ids[rows, None])
        return chosen[:, 0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        (logits,), (ids, _, processor) = ctx.saved_tensors, ctx.rest
        weights = upstream[:, None] / processor.temperature
        gradient = torch.empty_like(logits)
        for rows, scores in _scores_in_chunks(logits, *ctx.rest):
            # d log p(a) / d logit(v) = ([v = a] - p(v)) / temperature
            part = torch.softmax(scores, -1, out=scores).mul_(-weights[rows])
            gradient[rows] = part.scatter_add_(1, ids[rows, None], weights[rows])
        return gradient, None, None, None


def _scores_in_chunks(
    logits: Tensor, ids: Tensor, offsets: Tensor, processor: LogitsProcessor
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each chunk's rows and fp32 scores. All chunks share one buffer, sized for the device."""
    size = min(len(logits), rows_per_chunk(logits))
    buffer = logits.new_empty(size, logits.shape[1], dtype=torch.float32)
    for start in range(0, len(logits), size):
        rows = slice(start, start + size)
        part = logits[rows]
        scores = processor.adjust_(buffer[: len(part)].copy_(part), offsets[rows])
        yield rows, truncate_(scores, processor, ids[rows])


def block_size(vocabulary: int) -> int:
    """Return the least power of two whose square covers the vocabulary: the length of each race."""
    return 1 << math.isqrt(vocabulary - 1).bit_length()


def exponential_noise(seeds: Tensor, offsets: Tensor, vocabulary: int) -> Tensor:
    """Return the [B, 2, block size] exponential numbers that draw token `offsets` [B] of each completion."""
    count = 2 * block_size(vocabulary)
    bits = splitmix64(seeds[:, None], offsets[:, None] * count + torch.arange(count, device=seeds.device))
    # A rare token wins by a number near 0, which only fp64 resolves finely enough before the logarithm.
    uniform = (_shift_right(bits, 12).double() + 0.5) * 2.0**-52
    return uniform.log_().neg_().float().unflatten(1, (2, -1))


def splitmix64(seeds: Tensor, counters: Tensor) -> Tensor:
    """Return number `counters` (from 0) of each seed's sequence, as the bits of an int64.

    SplitMix64 (Steele, Lea and Flood, 2014) makes its n-th number by a hash of seed + n * GAMMA. So a device
    can compute any of them alone, with no state.
    """
    state = seeds + (counters + 1) * _signed(GAMMA)
    state = (state ^ _shift_right(state, 30)) * _signed(FIRST_MULTIPLIER)
    state = (state ^ _shift_right(state, 27)) * _signed(SECOND_MULTIPLIER)
    return state ^ _shift_right(state, 31)


def _signed(unsigned: int) -> int:
    return unsigned - 2**64


def _shift_right(bits: Tensor, places: int) -> Tensor:
    return (bits >> places) & (2 ** (64 - places) - 1)  # torch would copy the sign bit in
