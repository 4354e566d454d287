"""Returns, advantages and losses. A state is a prompt with the tokens so far, and an action the next token.

    k_t     = log pi(a_t | s_t) - log pi_0(a_t | s_t)
    r_t     = R [t is the last token] - beta * k_t
    delta_t = r_t + gamma * V_{t+1} - V_t
    A_t     = delta_t + gamma * lambda * A_{t+1}
    G_t     = A_t + V_t
    rho_t   = pi(a_t | s_t) / pi_old(a_t | s_t)

`trainer.rl` has A_t (`advantages.gae`) and the control of beta (`kl.KlCoefficient`).
Losses are given for each of N tokens. The caller divides their sum by the tokens of the whole minibatch,
so that one divisor serves every micro-batch and rank.
"""

import torch
from torch import Tensor

from trainer.rl.maths import clipped_surrogate


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """Return the [S, T] rewards r_t from [S] scores and [S, T] k_t. `mask` marks a completion's tokens."""
    is_last = torch.arange(1, mask.shape[1] + 1, device=mask.device) == mask.sum(1, keepdim=True)
    return scores[:, None] * is_last - kl_coef * kl


def a2c_loss(log_probs: Tensor, advantages: Tensor) -> Tensor:
    """Return the [N] policy-gradient losses -A_t * log pi(a_t | s_t)."""
    return -advantages * log_probs


def clipped_loss(ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Return PPO's [N] losses -min(rho_t * A_t, clip(rho_t, 1 - clip, 1 + clip) * A_t)."""
    return clipped_surrogate(ratios, advantages, clip, clip)[0]


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None = None) -> Tensor:
    """Return the [N] squared errors (G_t - V_t)^2, with V_t kept within `clip` of its old value."""
    if clip is not None:
        values = old_values + (values - old_values).clamp(-clip, clip)
    return (returns - values).square()


def exact_kl(scores: Tensor, old_scores: Tensor) -> Tensor:
    """Return KL(pi || pi_old), [N], from two [N, V] tables of scores that rule the same tokens out."""
    log_probs = scores.log_softmax(-1)
    log_ratios = (log_probs - old_scores.log_softmax(-1)).masked_fill(scores.isneginf(), 0)
    return (log_probs.exp() * log_ratios).sum(-1)


def explained_variance(values: Tensor, returns: Tensor) -> float | None:
    """Return the share of the variance of [N] returns that [N] values explain: 1 for a perfect critic."""
    variance = returns.var(correction=0)
    return float(1 - (returns - values).var(correction=0) / variance) if variance > 0 else None
