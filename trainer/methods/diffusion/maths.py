"""TPDM's policy, reward and loss. A run of N denoising steps is one episode.

r ~ Beta(alpha, beta)                  sigma' = r * sigma, or sigma - r
R = q * (1 + gamma + ... + gamma^(N-1)) / N  -  kl_coef * sum_n KL(policy_n || reference_n)
A = R - the mean R of the prompt's other episodes
loss = mean(max(-A * rho, -A * clip(rho, 1 - eps, 1 + eps))),  rho = prod_n pi(r_n) / pi_old(r_n)
"""

import math

import torch
from torch import Tensor
from torch.distributions import Beta

from trainer.rl.maths import bounded_exp, clipped_surrogate

_EDGE = 1e-3
# The reference imitates Stable Diffusion 3's usual schedule.
_REFERENCE_STEPS, _REFERENCE_SHIFT, _REFERENCE_SHARPNESS = 28, math.e, 18


def policy(outputs: Tensor, prediction_type: str) -> Beta:
    """Return the distribution of r from the network's [B, 2] outputs. It always has one peak."""
    a, b = outputs.double().unbind(-1)
    if prediction_type == "alpha_beta":
        return Beta(1 + bounded_exp(a), 1 + bounded_exp(b), validate_args=False)
    return _peaked_at(a.sigmoid(), bounded_exp(b))


def _peaked_at(mode: Tensor, concentration_above_2: Tensor | float) -> Beta:
    return Beta(1 + mode * concentration_above_2, 1 + (1 - mode) * concentration_above_2, validate_args=False)


def next_sigma(sigma: Tensor, action: Tensor, relative: bool) -> Tensor:
    """Return the [B] noise levels that follow [B] levels and actions r.

    Only the step is clamped. Scoring a clamped action would push the peak outwards without end.
    """
    r = action.clamp(_EDGE, 1 - _EDGE)
    return r * sigma if relative else (sigma - r).clamp(min=0)


def reference(sigma: Tensor, relative: bool) -> Beta:
    """Return the distribution of r that the KL penalty pulls towards, at [B] noise levels."""
    if not relative:
        return Beta(torch.full_like(sigma, 1.4), torch.full_like(sigma, 11.2))
    shift = _REFERENCE_SHIFT
    time = sigma / (shift + (1 - shift) * sigma)
    earlier = (time - 1 / _REFERENCE_STEPS).clamp(min=_EDGE)
    ratio = shift * earlier / (1 + (shift - 1) * earlier) / sigma
    return _peaked_at(ratio.clamp(max=1 - _EDGE), _REFERENCE_SHARPNESS)  # it passes 1 near sigma = 0


def discounted(quality: float, steps: int, gamma: float) -> float:
    """Return an image's quality q, discounted for the number of steps that it took."""
    return quality * sum(gamma**n for n in range(steps)) / steps


def clipped_loss(log_ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Return the clipped loss of each of [B] episodes, from log rho and A."""
    return clipped_surrogate(bounded_exp(log_ratio), advantages, clip, clip)[0]
