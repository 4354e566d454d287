"""The loss, the learning-rate schedule, and how the planner reads a distribution over bins."""

import math

import torch
from torch import Tensor

from trainer.methods.trajectory.logs import UNKNOWN
from trainer.methods.trajectory.settings import TokenSchedule


def weighted_losses(logits: Tensor, targets: Tensor, column_weights: Tensor) -> Tensor:
    """Return the [B, T] weighted cross-entropies. Target i is token i + 1, and has that column's weight."""
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=UNKNOWN, reduction="none"
    )
    columns = torch.arange(1, targets.shape[1] + 1, device=targets.device) % len(column_weights)
    return losses.view_as(targets) * column_weights[columns]


def rate_multiplier(epochs_of_tokens: float, schedule: TokenSchedule) -> float:
    """Return the factor on the learning rate: a linear warm-up, and then a cosine decay to a floor."""
    warmup = schedule.warmup_epochs
    if epochs_of_tokens < warmup:
        return epochs_of_tokens / warmup
    progress = min(1.0, (epochs_of_tokens - warmup) / (schedule.final_epochs - warmup))
    return max(schedule.floor, (1 + math.cos(math.pi * progress)) / 2)


def scaled_epochs(reference_epochs: float, windows: int) -> int:
    """Return the number of epochs that make as many updates as `reference_epochs` over a million windows."""
    return max(1, math.floor(1e6 / windows * reference_epochs))


def filtered(probs: Tensor, k: int | None, cdf: float | None) -> Tensor:
    """Zero all but the k likeliest tokens, and the least likely while their sum stays below `cdf`.

    The result is not normalised again.
    """
    if k is None and cdf is None:
        return probs
    rising, order = probs.sort(dim=-1, stable=True)
    keep = _running_sum(rising) >= (cdf or 0)
    keep[..., : -(k or rising.shape[-1])] = False
    keep[..., -1] = True
    return probs * keep.gather(-1, order.argsort(-1))


def draw(probs: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a token for each row of probabilities, by its inverse distribution function."""
    sums = _running_sum(probs)
    return ((sums >= uniforms[:, None] * sums[:, -1:] * (1 - 1e-6)) & (probs > 0)).byte().argmax(-1)


def estimate(probs: Tensor, values: Tensor, percentile: float | None) -> Tensor:
    """Return the mean of the bins' values for each row, or the value at a `percentile`."""
    if percentile is None:
        return probs @ values
    return values[draw(probs, probs.new_full(probs.shape[:1], percentile))]


def _running_sum(probs: Tensor) -> Tensor:
    # As a product, since `cumsum` of floats is not deterministic on CUDA.
    return probs @ probs.new_ones(probs.shape[-1], probs.shape[-1]).triu()
