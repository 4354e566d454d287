"""Attention for one new token of each sequence, over a paged KV cache, in the manner of Flash-Decoding.

One kernel attends to the cached tokens, a split of them for each program. A second merges the splits, adds
the new token itself and stores it. A split has a fixed length, so a sequence's sums have the same order in
any batch and for any size of cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.text.kernels.fused.layers import with_dense_rows
from trainer.text.kernels.types import PAGE_SIZE, LayerAttentionConfig, PagedBatch

SPLIT_SIZE = 256
_LEAST_DOT_SIDE = 16  # Triton multiplies nothing smaller


@triton.jit
def _capped(scores: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP > 0:
        scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)  # CAP * tanh(scores / CAP)
    return scores


@triton.jit
def _first_visible(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(position - WINDOW + 1, 0)


@triton.jit
def _split_kernel(
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    table_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    query_stride: int,
    head_stride: int,
    table_stride: int,
    scale: float,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    PAGE: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, key_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    position = tl.load(positions_ptr + row).to(tl.int32)
    start = tl.maximum(split * SPLIT, _first_visible(position, WINDOW))
    end = tl.minimum((split + 1) * SPLIT, position)
    if start < end:
        # The query heads that share this key head are the rows of one product, so its keys are read once.
        members, dims = tl.arange(0, GROUP_BLOCK), tl.arange(0, DIM_BLOCK)[None, :]
        heads, is_member = key_head * GROUP + members, members < GROUP
        own = is_member[:, None] & (dims < DIM)
        queries = tl.load(query_ptr + row * query_stride + heads[:, None] * DIM + dims, own, 0.0)
        peak = tl.full([GROUP_BLOCK], float("-inf"), tl.float32)
        mass = tl.zeros([GROUP_BLOCK], tl.float32)
        weighted = tl.zeros([GROUP_BLOCK, DIM_BLOCK], tl.float32)
        for first in range(start, end, BLOCK):
            tokens = first + tl.arange(0, BLOCK)
            cached = tokens < end
            pages = tl.load(table_ptr + row * table_stride + tokens // PAGE, cached, 0).to(tl.int64)
            cells = key_head * head_stride + (pages * PAGE + tokens % PAGE)[:, None] * DIM + dims
            keys = tl.load(keys_ptr + cells, cached[:, None] & (dims < DIM), 0.0)
            values = tl.load(values_ptr + cells, cached[:, None] & (dims < DIM), 0.0)
            scores = _capped(tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale, CAP)
            scores = tl.where(cached[None, :], scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            rescale, chances = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
            weighted *= rescale[:, None]
            weighted += tl.dot(chances.to(values.dtype), values, input_precision="ieee")
            peak, mass = new_peak, mass * rescale + tl.sum(chances, 1)
        places = (row * tl.num_programs(1) * GROUP + heads) * tl.num_programs(2) + split
        tl.store(partial_ptr + places[:, None] * DIM + dims, weighted / mass[:, None], own)
        tl.store(lse_ptr + places, peak + tl.log(mass), is_member)


@triton.jit(do_not_specialize=["splits"])  # so that page tables of every width run the same code
def _merge_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    table_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    query_stride: int,
    key_stride: int,
    value_stride: int,
    head_stride: int,
    table_stride: int,
    splits: int,
    scale: float,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    PAGE: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    key_head, place = head // GROUP, row * tl.num_programs(1) + head
    position, dims = tl.load(positions_ptr + row).to(tl.int32), tl.arange(0, DIM_BLOCK)
    inside = dims < DIM
    query = tl.load(query_ptr + row * query_stride + head * DIM + dims, inside, 0.0)
    key = tl.load(key_ptr + row * key_stride + key_head * DIM + dims, inside, 0.0)
    value = tl.load(value_ptr + row * value_stride + key_head * DIM + dims, inside, 0.0)
    if head % GROUP == 0:  # no program of either kernel reads these cells in this step
        page = tl.load(table_ptr + row * table_stride + position // PAGE).to(tl.int64)
        cells = key_head * head_stride + (page * PAGE + position % PAGE) * DIM + dims
        tl.store(keys_ptr + cells, key, inside)
        tl.store(values_ptr + cells, value, inside)
    peak = _capped(tl.sum(query.to(tl.float32) * key.to(tl.float32)) * scale, CAP)
    mass, weighted = tl.full([], 1.0, tl.float32), value.to(tl.float32)
    first = _first_visible(position, WINDOW)
    for split in range(first // SPLIT, tl.where(first < position, tl.cdiv(position, SPLIT), 0)):
        lse = tl.load(lse_ptr + place * splits + split)
        partial = tl.load(partial_ptr + (place * splits + split) * DIM + dims, inside, 0.0)
        new_peak = tl.maximum(peak, lse)
        rescale, share = tl.exp(peak - new_peak), tl.exp(lse - new_peak)
        peak, mass, weighted = new_peak, mass * rescale + share, weighted * rescale + partial * share
    tl.store(out_ptr + place * DIM + dims, weighted / mass, inside)


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    batch: PagedBatch,
    layer_config: LayerAttentionConfig,
) -> Tensor:
    """Compute `plain.paged_attention` with two kernels: one for the splits, and one to merge them."""
    query, key, value = map(with_dense_rows, (query, key, value))
    (rows, heads, dim), key_heads, table = query.shape, key.shape[1], batch.page_table
    splits, group = triton.cdiv(table.shape[1] * PAGE_SIZE, SPLIT_SIZE), heads // key_heads
    partial = query.new_empty(rows, heads, splits, dim, dtype=torch.float32)
    lse, out = partial.new_empty(rows, heads, splits), query.new_empty(query.shape)
    state = (cache[0], cache[1], table, batch.positions, partial, lse)
    strides = (cache.stride(1), table.stride(0))
    constants = {
        "GROUP": group,
        "DIM": dim,
        "DIM_BLOCK": max(_LEAST_DOT_SIDE, triton.next_power_of_2(dim)),
        "WINDOW": layer_config.window or 2**30,
        "CAP": float(layer_config.cap or 0),
        "PAGE": PAGE_SIZE,
        "SPLIT": SPLIT_SIZE,
    }
    _split_kernel[rows, key_heads, splits](
        query,
        *state,
        query.stride(0),
        *strides,
        layer_config.scale,
        GROUP_BLOCK=max(_LEAST_DOT_SIDE, triton.next_power_of_2(group)),
        BLOCK=64 if dim * query.itemsize <= 256 else 32,  # wide heads must fit in shared memory too
        **constants,
    )
    token_strides = (query.stride(0), key.stride(0), value.stride(0))
    _merge_kernel[rows, heads](
        query,
        key,
        value,
        *state,
        out,
        *token_strides,
        *strides,
        splits,
        layer_config.scale,
        **constants,
        num_warps=1,
    )
    return out
