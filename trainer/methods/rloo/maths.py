"""RLOO's estimator. A whole completion is one action; all tensors are [G prompts, K completions].

    l_i  = sum_t log pi(y_it | x, y_i<t)
    R_i  = r(x, y_i) - beta * (l_i - lref_i)
    A_i  = R_i - mean_{j != i} R_j        (`rewards.advantages.leave_one_out`)
    loss = -mean_i(A_i * l_i)

The baseline of y_i does not depend on y_i, so the loss has an unbiased gradient of E[r] - beta * KL.
"""

from torch import Tensor


def penalised(rewards: Tensor, log_probs: Tensor, reference_log_probs: Tensor, kl_coef: float) -> Tensor:
    return rewards - kl_coef * (log_probs - reference_log_probs).detach()


def loss(log_probs: Tensor, advantages: Tensor, completions_in_step: int) -> Tensor:
    """These completions' part of the step's loss. One divisor serves every micro-batch and rank."""
    return -(advantages.to(log_probs.dtype) * log_probs).sum() / completions_in_step
