"""A token's log-probability and its gradient, each in one pass over the logits and with no fp32 copy."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.text.kernels.fused.sampling import cutoffs, load_logits, row_block, row_constants
from trainer.text.kernels.types import LogitsProcessor


@triton.jit
def _load_scores(
    logits_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    token: tl.tensor,
    too_early: tl.tensor,
    temperature: float,
    VOCABULARY: tl.constexpr,
    STOP_IDS: tl.constexpr,
) -> tl.tensor:
    logits = load_logits(logits_ptr + row * VOCABULARY, columns, too_early, VOCABULARY, STOP_IDS)
    if cutoffs_ptr is not None:
        logits = tl.where((logits < tl.load(cutoffs_ptr + row)) & (columns != token), float("-inf"), logits)
    return logits / temperature


@triton.jit
def _logprob_kernel(
    logits_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    min_new_tokens: int,
    temperature: float,
    VOCABULARY: tl.constexpr,
    STOP_IDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token, early = tl.load(ids_ptr + row), tl.load(offsets_ptr + row) < min_new_tokens
    peak, mass = tl.full([], -1e30, tl.float32), tl.full([], 0.0, tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        scores = _load_scores(
            logits_ptr, cutoffs_ptr, row, columns, token, early, temperature, VOCABULARY, STOP_IDS
        )
        new_peak = tl.maximum(peak, tl.max(scores))
        peak, mass = new_peak, mass * tl.exp(peak - new_peak) + tl.sum(tl.exp(scores - new_peak))
    own = _load_scores(logits_ptr, cutoffs_ptr, row, token, token, early, temperature, VOCABULARY, STOP_IDS)
    tl.store(lse_ptr + row, peak + tl.log(mass))
    tl.store(out_ptr + row, own - peak - tl.log(mass))


@triton.jit
def _logprob_backward_kernel(
    logits_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    min_new_tokens: int,
    temperature: float,
    VOCABULARY: tl.constexpr,
    STOP_IDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token, early = tl.load(ids_ptr + row), tl.load(offsets_ptr + row) < min_new_tokens
    scores = _load_scores(
        logits_ptr, cutoffs_ptr, row, columns, token, early, temperature, VOCABULARY, STOP_IDS
    )
    # d log p(a) / d logit(v) = ([v = a] - p(v)) / temperature
    slope = tl.where(columns == token, 1.0, 0.0) - tl.exp(scores - tl.load(lse_ptr + row))
    gradient = slope * (tl.load(upstream_ptr + row) / temperature)
    tl.store(gradient_ptr + row * VOCABULARY + columns, gradient, columns < VOCABULARY)


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor, offsets: Tensor, processor: LogitsProcessor) -> Tensor:
        logits, ids, offsets = logits.contiguous(), ids.contiguous(), offsets.contiguous()
        lse, out = (logits.new_empty(len(ids), dtype=torch.float32) for _ in range(2))
        inputs = (logits, cutoffs(logits, offsets, processor), ids, offsets, lse)
        ctx.save_for_backward(*inputs)
        ctx.settings = processor.min_new_tokens, processor.temperature
        ctx.constants = row_constants(logits, processor) | {"BLOCK": row_block(logits), "num_warps": 8}
        _logprob_kernel[(len(ids),)](*inputs, out, *ctx.settings, **ctx.constants)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        inputs = ctx.saved_tensors
        gradient = torch.empty_like(inputs[0])
        _logprob_backward_kernel[len(gradient), triton.cdiv(gradient.shape[1], row_block(gradient))](
            *inputs, upstream.contiguous(), gradient, *ctx.settings, **ctx.constants
        )
        return gradient, None, None, None


token_logprobs = _TokenLogProbs.apply  # see `plain.token_logprobs`
