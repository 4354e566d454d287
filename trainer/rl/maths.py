"""The maths that methods share: advantages, policy-gradient losses, and estimates and control of the KL.

A loss is for each action. The caller sums them, and divides by a count of the whole step.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

# No ordinary ratio comes near exp(20), and the product of two such ratios is still finite in fp32.
MAX_LOG_RATIO = 20.0


def leave_one_out(returns: Tensor) -> Tensor:
    """Return each of [G groups, K samples] returns less the mean of the others in its group.

    NaN marks a sample with no reward: it stays out of the baselines, and its advantage is 0.
    """
    scored = ~returns.isnan()
    count = scored.sum(1, keepdim=True)
    # Measured from the group's largest, so that equal returns give exactly 0 and not a rounding residue.
    largest = torch.where(scored, returns, -torch.inf).amax(1, keepdim=True)
    relative = torch.where(scored, returns - largest, 0)
    others = (relative.sum(1, keepdim=True) - relative) / (count - 1)
    return torch.where(scored & (count > 1), relative - others, 0)


def gae(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Return the generalised advantage estimates (Schulman et al., 2016) of [S, T] rewards and values.

    A_t = delta_t + gamma * lambda * A_{t+1}, where delta_t = r_t + gamma * V_{t+1} - V_t. Both inputs are 0
    after a sequence's end, so nothing is bootstrapped from there.
    """
    deltas = rewards - values
    deltas[:, :-1] += gamma * values[:, 1:]
    advantages = deltas
    for t in reversed(range(deltas.shape[1] - 1)):
        advantages[:, t] += gamma * gae_lambda * advantages[:, t + 1]
    return advantages


def standardised(values: Tensor) -> Tensor:
    """Shift and scale [N] values to mean 0 and population deviation 1. A single value gives 0."""
    return (values - values.mean()) / (values.std(correction=0) + 1e-8)


def bounded_exp(log_ratios: Tensor) -> Tensor:
    """Return exp of each entry, capped at exp(MAX_LOG_RATIO) so that one outlier cannot overflow a step."""
    return log_ratios.clamp(max=MAX_LOG_RATIO).exp()


def clipped_surrogate(
    ratios: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """Return PPO's loss -min(rho * A, clip(rho, 1 - low, 1 + high) * A), and where the clip took effect.

    `ratios` holds rho = pi / pi_old, and `advantages` broadcasts to it. Both results have its shape.
    """
    free, clipped = ratios * advantages, ratios.clamp(1 - clip_low, 1 + clip_high) * advantages
    return -torch.minimum(free, clipped), clipped < free


def entropy(scores: Tensor) -> Tensor:
    """Return the [N] entropies of softmax([N, V] scores), where -inf marks a token that cannot be drawn."""
    log_probs = scores.log_softmax(-1)
    return -(log_probs.exp() * log_probs.masked_fill(scores.isneginf(), 0)).sum(-1)


def importance_weights(log_ratios: Tensor, cap: float, *, masks: bool) -> Tensor:
    """Return the weights rho = p / q that let tokens drawn from q stand for tokens drawn from p.

    Their variance is bounded by cutting them to `cap`, or with `masks` by a 0 outside [1 / cap, cap].
    """
    ratios = bounded_exp(log_ratios.detach())
    return ratios * ((ratios <= cap) & (ratios >= 1 / cap)) if masks else ratios.clamp(max=cap)


def k3(log_ratios: Tensor, *, precise: bool = True) -> Tensor:
    """Return Schulman's estimator rho - 1 - log rho for each log rho = log q(x) - log p(x), of any shape.

    It is never negative, and its mean over x drawn from p is KL(p || q). `precise` uses expm1, which keeps
    the digits of a ratio near 1. Without it, the rounding is that of GRPO's formula as written.
    In a loss, multiply it by p / p_old, or its gradient lacks the part that comes from drawing x from p.
    A log rho above `MAX_LOG_RATIO` counts as that.
    """
    log_ratios = log_ratios.clamp(max=MAX_LOG_RATIO)
    return log_ratios.expm1() - log_ratios if precise else log_ratios.exp() - log_ratios - 1


def adapted_kl_coef(kl_coef: float, kl_per_token: float, target: float) -> float:
    """Return the coefficient moved by at most 2% to bring the KL to `target` (Ziegler et al., 2019)."""
    error = min(max((kl_per_token - target) / target, -0.2), 0.2)
    return kl_coef * (1 + 0.1 * error)


class KlCoefficient:
    """The coefficient of a KL penalty: adaptive if it has a target, and part of a checkpoint."""

    def __init__(self, value: float, target: float | None) -> None:
        self.value, self._target = value, target

    def adapt(self, kl_per_token: float) -> None:
        """Update the coefficient from the KL that a step measured."""
        if self._target is not None:
            self.value = adapted_kl_coef(self.value, kl_per_token, self._target)

    def state_dict(self) -> Mapping[str, Tensor]:
        return {"value": torch.tensor(self.value, dtype=torch.float64)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if self._target is not None:  # a fixed one is the job's, also when it starts from another run's state
            self.value = state["value"].item()
