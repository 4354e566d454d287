"""The two races of `plain.draw`, with their noise made in the kernel and no fp32 copy of the logits.

Top-k, top-p and min-p take no sort: each comes down to a least logit, which bisection finds.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.text.kernels import plain
from trainer.text.kernels.types import LogitsProcessor

ROW_BLOCK = 4096
_GAMMA = tl.constexpr(plain.GAMMA)
_FIRST_MULTIPLIER = tl.constexpr(plain.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(plain.SECOND_MULTIPLIER)


def row_constants(logits: Tensor, processor: LogitsProcessor) -> dict[str, Any]:
    """Return the constants that `load_logits` needs, for every kernel that reads a row of logits."""
    return {
        "VOCABULARY": logits.shape[1],
        "STOP_IDS": tuple(processor.stop_ids) if processor.min_new_tokens else (),
    }


def row_block(logits: Tensor) -> int:
    """Return how many logits a program reads at a time, where one program reads a whole row."""
    return min(ROW_BLOCK, triton.next_power_of_2(logits.shape[1]))


@triton.jit
def load_logits(
    row_ptr: tl.tensor,
    columns: tl.tensor,
    too_early: tl.tensor,
    VOCABULARY: tl.constexpr,
    STOP_IDS: tl.constexpr,
) -> tl.tensor:
    """Load logits in fp32, with -inf past the vocabulary and for a stop token that comes too early."""
    logits = tl.load(row_ptr + columns, columns < VOCABULARY, float("-inf")).to(tl.float32)
    for number in tl.static_range(len(STOP_IDS)):
        logits = tl.where(too_early & (columns == STOP_IDS[number]), float("-inf"), logits)
    return logits


@triton.jit
def _mass_from(
    row_ptr: tl.tensor,
    too_early: tl.tensor,
    least: tl.tensor,
    peak: tl.tensor,
    temperature: float,
    COUNT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    STOP_IDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Sum exp((logit - peak) / temperature) over the logits from `least` up, or with COUNT count them."""
    sums = tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        logits = load_logits(row_ptr, first + tl.arange(0, BLOCK), too_early, VOCABULARY, STOP_IDS)
        sums += tl.where(logits >= least, 1.0 if COUNT else tl.exp((logits - peak) / temperature), 0.0)
    return tl.sum(sums)


@triton.jit
def _bisect(
    row_ptr: tl.tensor,
    too_early: tl.tensor,
    wanted: tl.tensor,
    peak: tl.tensor,
    temperature: float,
    COUNT: tl.constexpr,
    BITS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    STOP_IDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Find the largest float from which up the logits have the `wanted` mass, one bit of it at a time.

    As an int32, a float keeps its order once a negative one has all but its sign bit flipped.
    """
    found, rank = tl.full([], float("-inf"), tl.float32), tl.full([], -(2**31), tl.int64)
    stride = tl.full([], 2**31, tl.int64)
    for _ in range(BITS):
        bits = (rank + stride).to(tl.int32)
        least = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.float32, bitcast=True)
        mass = _mass_from(row_ptr, too_early, least, peak, temperature, COUNT, VOCABULARY, STOP_IDS, BLOCK)
        found, rank = tl.where(mass >= wanted, least, found), tl.where(mass >= wanted, rank + stride, rank)
        stride = stride // 2
    return found


@triton.jit
def _cutoff_kernel(
    logits_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    min_new_tokens: int,
    temperature: float,
    TOP_K: tl.constexpr,
    TOP_P: tl.constexpr,
    LOG_MIN_P: tl.constexpr,
    BITS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    STOP_IDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    row_ptr, early = logits_ptr + row * VOCABULARY, tl.load(offsets_ptr + row) < min_new_tokens
    peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        peaks = tl.maximum(
            peaks, load_logits(row_ptr, first + tl.arange(0, BLOCK), early, VOCABULARY, STOP_IDS)
        )
    peak, cutoff = tl.max(peaks), tl.full([], float("-inf"), tl.float32)
    if TOP_K > 0:
        cutoff = _bisect(row_ptr, early, TOP_K, peak, temperature, True, BITS, VOCABULARY, STOP_IDS, BLOCK)
    if TOP_P < 1:
        mass = TOP_P * _mass_from(
            row_ptr, early, cutoff, peak, temperature, False, VOCABULARY, STOP_IDS, BLOCK
        )
        cutoff = _bisect(row_ptr, early, mass, peak, temperature, False, BITS, VOCABULARY, STOP_IDS, BLOCK)
    tl.store(cutoffs_ptr + row, tl.maximum(cutoff, peak + temperature * LOG_MIN_P))


def cutoffs(logits: Tensor, offsets: Tensor, processor: LogitsProcessor) -> Tensor | None:
    """Return the least logit that each row of contiguous [N, V] logits keeps, or None if all are kept."""
    if not processor.truncates:
        return None
    found = logits.new_empty(len(logits), dtype=torch.float32)
    _cutoff_kernel[(len(logits),)](
        logits,
        offsets,
        found,
        processor.min_new_tokens,
        processor.temperature,
        TOP_K=processor.top_k or 0,
        TOP_P=processor.top_p,
        LOG_MIN_P=math.log(processor.min_p) if processor.min_p else -math.inf,
        BITS=16 if logits.dtype == torch.bfloat16 else 32,  # bf16 is the upper half of an fp32
        BLOCK=row_block(logits),
        **row_constants(logits, processor),
        num_warps=16,
    )
    return found


@triton.jit
def _log_noise(seed: tl.tensor, counters: tl.tensor) -> tl.tensor:
    """Return the logarithm of `plain.exponential_noise`."""
    state = seed.to(tl.uint64) + (counters + 1).to(tl.uint64) * _GAMMA
    state = (state ^ (state >> 30)) * _FIRST_MULTIPLIER
    state = (state ^ (state >> 27)) * _SECOND_MULTIPLIER
    uniform = (((state ^ (state >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52
    return tl.log((-tl.log(uniform)).to(tl.float32))


@triton.jit
def _logsumexp(scores: tl.tensor) -> tl.tensor:
    peak = tl.maximum(tl.max(scores), -1e30)  # a block may hold nothing but -inf
    return peak + tl.log(tl.sum(tl.exp(scores - peak)))


@triton.jit
def _block_scores(
    logits_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    too_early: tl.tensor,
    temperature: float,
    VOCABULARY: tl.constexpr,
    STOP_IDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    columns = block * BLOCK + tl.arange(0, BLOCK)
    logits = load_logits(logits_ptr + row * VOCABULARY, columns, too_early, VOCABULARY, STOP_IDS)
    if cutoffs_ptr is not None:
        logits = tl.where(logits < tl.load(cutoffs_ptr + row), float("-inf"), logits)
    return logits / temperature


@triton.jit
def _block_mass_kernel(
    logits_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    min_new_tokens: int,
    temperature: float,
    VOCABULARY: tl.constexpr,
    STOP_IDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    early = tl.load(offsets_ptr + row) < min_new_tokens
    scores = _block_scores(
        logits_ptr, cutoffs_ptr, row, block, early, temperature, VOCABULARY, STOP_IDS, BLOCK
    )
    tl.store(masses_ptr + row * BLOCK + block, _logsumexp(scores))


@triton.jit
def _race_kernel(
    logits_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    min_new_tokens: int,
    temperature: float,
    VOCABULARY: tl.constexpr,
    STOP_IDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    seed, offset = tl.load(seeds_ptr + row), tl.load(offsets_ptr + row)
    early, counters = offset < min_new_tokens, offset * 2 * BLOCK + lanes
    masses = tl.load(masses_ptr + row * BLOCK + lanes, lanes * BLOCK < VOCABULARY, float("-inf"))
    block = tl.argmax(masses - _log_noise(seed, counters), 0)
    scores = _block_scores(
        logits_ptr, cutoffs_ptr, row, block, early, temperature, VOCABULARY, STOP_IDS, BLOCK
    )
    lane = tl.argmax(scores - _log_noise(seed, counters + BLOCK), 0)
    # After a NaN the winner means nothing. It must still be a token, and the host will see the NaN below.
    tl.store(tokens_ptr + row, tl.minimum(block * BLOCK + lane, VOCABULARY - 1))
    tl.store(logprobs_ptr + row, tl.sum(tl.where(lanes == lane, scores, 0.0)) - _logsumexp(masses))


def sample(
    logits: Tensor, offsets: Tensor, seeds: Tensor, processor: LogitsProcessor
) -> tuple[Tensor, Tensor]:
    """Draw a token from each row of [B, V] logits, and return the [B] tokens and log-probabilities."""
    logits, offsets, seeds = logits.contiguous(), offsets.contiguous(), seeds.contiguous()
    (rows, vocabulary), block = logits.shape, plain.block_size(logits.shape[1])
    masses = logits.new_empty(rows, block, dtype=torch.float32)
    drawn = logits.new_empty(rows, dtype=torch.long), masses.new_empty(rows)
    inputs = (logits, cutoffs(logits, offsets, processor), offsets, masses)
    settings, constants = (processor.min_new_tokens, processor.temperature), row_constants(logits, processor)
    _block_mass_kernel[rows, triton.cdiv(vocabulary, block)](
        *inputs, *settings, **constants, BLOCK=block, num_warps=1
    )
    _race_kernel[(rows,)](*inputs, seeds, *drawn, *settings, **constants, BLOCK=block)
    return drawn
