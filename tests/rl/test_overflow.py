"""One wild log-probability ratio must not end a run, and ordinary ones are left as they are."""

import pytest
import torch

from trainer.methods.diffusion.maths import clipped_loss
from trainer.methods.rloo.maths import losses
from trainer.methods.rloo.settings import RlooSettings
from trainer.rl.maths import bounded_exp, k3


def test_ordinary_ratios_keep_their_bits():
    log_ratios = torch.linspace(-100, 19.9, 1000)
    assert torch.equal(bounded_exp(log_ratios), log_ratios.exp())
    assert torch.equal(k3(log_ratios), log_ratios.expm1() - log_ratios)


@pytest.mark.parametrize("variant", ["rloo", "grpo"])
def test_rloos_loss_and_gradient_stay_finite(variant):
    log_probs = torch.tensor([[-1.0, -200.0]] * 3, requires_grad=True)
    old, reference = torch.tensor([[-200.0, -200.0]] * 3), torch.full((3, 2), -1.0)
    mask, advantages = torch.ones(3, 2, dtype=torch.bool), torch.tensor([1.0, 0.0, -1.0])
    loss, _ = losses(log_probs, old, reference, mask, advantages, RlooSettings(variant=variant))
    loss.sum().backward()
    assert loss.isfinite().all() and log_probs.grad.isfinite().all()


def test_the_diffusion_loss_and_gradient_stay_finite():
    log_ratios = torch.full((2,), 200.0, requires_grad=True)
    loss = clipped_loss(log_ratios, torch.tensor([1.0, -1.0]), 0.2)
    loss.sum().backward()
    assert loss.isfinite().all() and log_ratios.grad.isfinite().all()
