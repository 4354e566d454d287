"""The loss, the learning-rate schedule, and how the planner reads a distribution over bins."""

import math

import torch
from torch import Tensor

from trainer.methods.trajectory.logs import UNKNOWN
from trainer.methods.trajectory.settings import TokenSchedule


def weighted_losses(logits: Tensor, targets: Tensor, column_weights: Tensor) -> Tensor:
    """[B, T]. Target i is token i + 1 of its window, and has the weight of that token's column."""
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=UNKNOWN, reduction="none"
    )
    columns = torch.arange(1, targets.shape[1] + 1, device=targets.device) % len(column_weights)
    return losses.view_as(targets) * column_weights[columns]


def rate_multiplier(epochs_of_tokens: float, schedule: TokenSchedule) -> float:
    warmup = schedule.warmup_epochs
    if epochs_of_tokens < warmup:
        return epochs_of_tokens / warmup
    progress = min(1.0, (epochs_of_tokens - warmup) / (schedule.final_epochs - warmup))
    return max(schedule.floor, (1 + math.cos(math.pi * progress)) / 2)


def scaled_epochs(reference_epochs: float, windows: int) -> int:
    """As many updates as `reference_epochs` over a million windows."""
    return max(1, math.floor(1e6 / windows * reference_epochs))


def filtered(probs: Tensor, k: int | None, cdf: float | None) -> Tensor:
    """Keep the k likeliest, and drop the least likely while their sum stays below `cdf`. Not renormalised."""
    if k is None and cdf is None:
        return probs
    rising, order = probs.sort(dim=-1, stable=True)
    keep = _running_sum(rising) >= (cdf or 0)
    keep[..., : -(k or rising.shape[-1])] = False
    keep[..., -1] = True
    return probs * keep.gather(-1, order.argsort(-1))


def draw(probs: Tensor, uniforms: Tensor) -> Tensor:
    """A token for each row, by its inverse distribution function."""
    sums = _running_sum(probs)
    return ((sums >= uniforms[:, None] * sums[:, -1:] * (1 - 1e-6)) & (probs > 0)).byte().argmax(-1)


def estimate(probs: Tensor, values: Tensor, percentile: float | None) -> Tensor:
    """The mean of the bins' values, or the value of the bin in which a percentile falls."""
    if percentile is None:
        return probs @ values
    return values[draw(probs, probs.new_full(probs.shape[:1], percentile))]


def _running_sum(probs: Tensor) -> Tensor:
    # As a product, since `cumsum` of floats is not deterministic on CUDA.
    return probs @ probs.new_ones(probs.shape[-1], probs.shape[-1]).triu()
