"""Returns, advantages and losses. A state is a prompt with the tokens so far, and an action the next token.

    k_t     = log pi(a_t | s_t) - log pi_0(a_t | s_t)
    r_t     = R [t is the last token] - beta * k_t
    delta_t = r_t + gamma * V_{t+1} - V_t
    A_t     = delta_t + gamma * lambda * A_{t+1}
    G_t     = A_t + V_t
    rho_t   = pi(a_t | s_t) / pi_old(a_t | s_t)

Losses are given for each of N tokens. The caller divides their sum by the tokens of the whole minibatch,
so that one divisor serves every micro-batch and rank.
"""

import torch
from torch import Tensor


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """[S, T] r_t, from each completion's [S] score. `mask` marks the places that a completion fills."""
    is_last = torch.arange(1, mask.shape[1] + 1, device=mask.device) == mask.sum(1, keepdim=True)
    return scores[:, None] * is_last - kl_coef * kl


def gae(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """[S, T] A_t. Both inputs are 0 after a completion's end, so nothing is bootstrapped from there."""
    deltas = rewards - values
    deltas[:, :-1] += gamma * values[:, 1:]
    advantages = deltas
    for t in reversed(range(deltas.shape[1] - 1)):
        advantages[:, t] += gamma * gae_lambda * advantages[:, t + 1]
    return advantages


def standardised(values: Tensor) -> Tensor:
    """By the population's deviation, so that a single token gives 0 and not NaN."""
    return (values - values.mean()) / (values.std(correction=0) + 1e-8)


def adapted_kl_coef(kl_coef: float, kl_per_token: float, target: float) -> float:
    error = min(max((kl_per_token - target) / target, -0.2), 0.2)
    return kl_coef * (1 + 0.1 * error)


def a2c_loss(log_probs: Tensor, advantages: Tensor) -> Tensor:
    return -advantages * log_probs


def clipped_loss(ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None = None) -> Tensor:
    if clip is not None:
        values = old_values + (values - old_values).clamp(-clip, clip)
    return (returns - values).square()


def approximate_kl(log_ratios: Tensor) -> Tensor:
    """rho - 1 - log rho: never negative, and its mean over tokens drawn from pi_old is KL(pi_old || pi)."""
    return log_ratios.expm1() - log_ratios


def entropy(scores: Tensor) -> Tensor:
    """[N] of softmax([N, V] scores), where -inf marks a token that cannot be drawn."""
    log_probs = scores.log_softmax(-1)
    return -(log_probs.exp() * log_probs.masked_fill(scores.isneginf(), 0)).sum(-1)


def exact_kl(scores: Tensor, old_scores: Tensor) -> Tensor:
    """[N] KL(pi || pi_old) over the whole vocabulary. Both rule the same tokens out."""
    log_probs = scores.log_softmax(-1)
    log_ratios = (log_probs - old_scores.log_softmax(-1)).masked_fill(scores.isneginf(), 0)
    return (log_probs.exp() * log_ratios).sum(-1)


def explained_variance(values: Tensor, returns: Tensor) -> float | None:
    """1 for a perfect critic, and 0 for one that does no better than a constant."""
    variance = returns.var(correction=0)
    return float(1 - (returns - values).var(correction=0) / variance) if variance > 0 else None
