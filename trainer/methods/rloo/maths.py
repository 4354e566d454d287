"""RLOO's estimator, in which a whole completion is one action:

    l_i  = sum_t log pi(y_it | x, y_i<t)
    R_i  = r(x, y_i) - beta * (l_i - lref_i)
    A_i  = R_i - mean_{j != i} R_j
    loss = -mean_i(A_i * l_i)

The baseline of y_i does not depend on y_i, so the loss has an unbiased gradient of E[r] - beta * KL.
The loss is written with a clipped ratio rho = pi / pi_old, whose gradient is the same while rho = 1.

GRPO (Shao et al., 2024), Dr. GRPO (Liu et al., 2025) and DAPO (Yu et al., 2025) change the baseline, take the
ratio token by token, and divide by lengths. GSPO (Zheng et al., 2025) takes the geometric mean of those
ratios. CISPO (MiniMax, 2025) and SAPO (Gao et al., 2025) replace the clip, which drops a token's gradient, by
a weight that only limits it. Tensors are [G prompts, K completions] or [S completions, T].
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.methods.rloo.settings import RlooSettings
from trainer.rl.maths import bounded_exp, clipped_surrogate, k3, leave_one_out


def penalised(rewards: Tensor, log_probs: Tensor, reference_log_probs: Tensor, kl_coef: float) -> Tensor:
    """Return R_i, the rewards less the KL penalty. All three tensors have one entry for each completion."""
    return rewards - kl_coef * (log_probs - reference_log_probs).detach()


def overlong_penalty(length: int, most: int, ramp: int | None) -> float:
    """Return DAPO's length penalty, which falls from 0 to -1 over the last `ramp` tokens before `most`."""
    return min(0.0, (most - ramp - length) / ramp) if ramp else 0.0


def sum_of_standardised(rewards: Tensor, weights: Tensor) -> Tensor:
    """Return [G, K] weighted sums of [R, G, K] rewards, each standardised within its group first.

    NaN marks a reward that abstained. It adds nothing, and the sum is NaN where all of them did.
    """
    by_group = rewards.flatten(0, 1)
    centred = _from_the_mean(by_group)
    standardised = (centred / _deviation(centred, by_group)).view_as(rewards)
    return (weights[:, None, None] * standardised).sum(0).masked_fill(rewards.isnan().all(0), torch.nan)


def advantages(returns: Tensor, settings: RlooSettings) -> Tensor:
    """Return the advantages A_i of [G, K] returns, in which NaN marks a completion with no reward."""
    found = leave_one_out(returns) if settings.baseline == "others" else _from_the_mean(returns)
    if not settings.divide_by_std:
        return found
    among = returns.reshape(1, -1) if settings.divide_by_std == "batch" else returns
    return found / _deviation(_from_the_mean(among), among)


def _from_the_mean(returns: Tensor) -> Tensor:
    count = _scored(returns)
    return leave_one_out(returns) * (count - 1) / count


def _deviation(centred: Tensor, returns: Tensor) -> Tensor:
    """Return each row's sample standard deviation, plus the 1e-4 that keeps it from being 0."""
    return (centred.square().sum(1, keepdim=True) / (_scored(returns) - 1)).sqrt() + 1e-4


def _scored(returns: Tensor) -> Tensor:
    return (~returns.isnan()).sum(1, keepdim=True).clamp(min=2)


def weights(lengths: Sequence[int], most: int, settings: RlooSettings) -> list[float]:
    """Return the weight of each completion's summed loss in an update. A masked one has the length 0."""
    count, total = len(lengths), sum(lengths)
    divisors = {"completions": count, "max_tokens": count * most, "all_tokens": total}
    return [1 / divisors.get(settings.average_over, count * length) if length else 0.0 for length in lengths]


def surrogate(ratio: Tensor, gain: Tensor, settings: RlooSettings) -> tuple[Tensor, Tensor]:
    """Return the loss for each ratio rho with the advantage `gain`, and where it was clipped.

    At rho = 1 all three have the gradient -A * d log pi.
    """
    if settings.surrogate == "cispo":
        # -min(rho, cap) * A * log pi, with a constant weight. rho / rho.detach() has the gradient of log pi.
        weight = ratio.detach().clamp(max=settings.max_ratio)
        return -weight * gain * ratio / ratio.detach().clamp(min=1e-30), ratio > settings.max_ratio
    if settings.surrogate == "sapo":
        tau = torch.where(gain > 0, *settings.sapo_temperatures)
        return -4 / tau * (tau * (ratio - 1)).sigmoid() * gain, torch.zeros_like(ratio, dtype=torch.bool)
    return clipped_surrogate(ratio, gain, settings.clip_low, settings.clip_high)


def losses(
    log_probs: Tensor,
    old: Tensor,
    reference: Tensor,
    mask: Tensor,
    advantages: Tensor,
    settings: RlooSettings,
    untruncated: Tensor | None = None,
    importance: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each completion's loss and its share that was clipped, both [S].

    Log-probabilities are [S, T], padded with 0. With top-k, top-p or min-p, `log_probs` and `old` are those
    of the truncated distribution, and the KL compares `untruncated` with the reference. `importance` weighs
    each token's policy gradient, where another model than `old` has drawn the tokens.
    """
    log_ratio, gain = log_probs - old, advantages.to(log_probs.dtype)[:, None]
    if importance is not None:  # this leaves the ratio's value as it is, and so the clip
        log_ratio = log_ratio.detach() + importance * (log_ratio - log_ratio.detach())
    if settings.ratio != "token":
        log_ratio = log_ratio.sum(1, keepdim=True)
    if settings.ratio == "sequence":
        log_ratio = log_ratio / mask.sum(1, keepdim=True)
    counts = mask.any(1, keepdim=True) if settings.ratio == "completion" else mask
    terms, is_clipped = surrogate(bounded_exp(log_ratio), gain, settings)
    loss = (terms * counts).sum(1)
    if settings.kl_in == "loss":
        # The ratio makes this the KL's gradient, and not only its value.
        gap = reference - (log_probs if untruncated is None else untruncated)
        loss = loss + settings.kl_coef * (k3(gap, precise=False) * bounded_exp(log_probs - old)).sum(1)
    return loss, (is_clipped & counts).sum(1) / counts.sum(1)
