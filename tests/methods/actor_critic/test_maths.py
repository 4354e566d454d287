"""The family's formulas, against numbers worked out from their definitions."""

import math

import pytest
import torch
from torch import tensor

from trainer.methods.actor_critic import maths, nlpo
from trainer.methods.actor_critic.trpo import conjugate_gradient
from trainer.rl.maths import adapted_kl_coef, entropy, gae, standardised


def test_gae_of_a_completion_is_the_same_beside_a_longer_one():
    rewards = tensor([[0, 0, 1.0, 0], [0, 0, 0, 1]])
    values = tensor([[0.5, 0.6, 0.7, 0], [0.1, 0.2, 0.3, 0.4]])
    advantages = gae(rewards, values, gamma=0.99, gae_lambda=0.95)
    assert advantages[0].tolist() == pytest.approx([0.446829, 0.37515, 0.3, 0], abs=1e-6)
    assert gae(rewards, values, 1, 1)[1].tolist() == pytest.approx([0.9, 0.8, 0.7, 0.6])


def test_the_score_is_paid_on_the_last_token_and_the_penalty_on_each():
    mask = tensor([[True, True, False], [True, True, True]])
    kl = tensor([[1.0, -2, 0], [0, 4, 2]])
    rewards = maths.token_rewards(tensor([3.0, 5]), kl, mask, kl_coef=0.5)
    assert rewards.tolist() == [[-0.5, 4, 0], [0, -2, 4]]


@pytest.mark.parametrize(("kl", "expected"), [(0.3, 0.102), (0.09, 0.099), (0.1, 0.1), (-1, 0.098)])
def test_adaptive_coefficient(kl, expected):
    assert adapted_kl_coef(0.1, kl, target=0.1) == pytest.approx(expected)


def test_clipped_loss_has_no_gradient_where_it_is_clipped():
    ratios = tensor([1.5, 1.5, 0.5], requires_grad=True)
    loss = maths.clipped_loss(ratios, tensor([1.0, -1, -1]), clip=0.2)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1.2, 1.5, 0.8])
    assert ratios.grad.tolist() == [0, 1, 0]


def test_clipped_value_replaces_the_value():
    values, old, returns = tensor([0.9, 0.4, 0.0]), tensor([0.5, 0.5, 0.5]), torch.ones(3)
    assert maths.value_loss(values, old, returns).tolist() == pytest.approx([0.01, 0.36, 1])
    assert maths.value_loss(values, old, returns, clip=0.2).tolist() == pytest.approx([0.09, 0.36, 0.49])


def test_standardising_one_token_gives_zero():
    assert standardised(tensor([7.0])).tolist() == [0]
    assert standardised(tensor([1.0, 5])).tolist() == pytest.approx([-1, 1])


def test_entropy_and_kl_pass_over_tokens_that_cannot_be_drawn():
    scores = tensor([[0.75, 0.25, 0]]).log().requires_grad_()
    found = entropy(scores)
    (100 * found).backward()
    assert found.item() == pytest.approx(-0.75 * math.log(0.75) - 0.25 * math.log(0.25))
    slope = 100 * 0.75 * 0.25 * math.log(3)
    assert scores.grad[0].tolist() == pytest.approx([-slope, slope, 0], rel=1e-5)
    kl = maths.exact_kl(scores, tensor([[0.5, 0.5, 0]]).log())
    assert kl.item() == pytest.approx(0.75 * math.log(1.5) + 0.25 * math.log(0.5))


def test_explained_variance():
    returns = tensor([0.0, 2])
    assert maths.explained_variance(returns + 5, returns) == 1
    assert maths.explained_variance(torch.ones(2), returns) == 0
    assert maths.explained_variance(returns, torch.ones(2)) is None


@pytest.mark.parametrize(
    ("top_p", "min_tokens", "always", "expected"),
    [
        (0.7, 1, [], [0, 1]),
        (0.5, 1, [], [0, 1]),  # the mass must exceed top_p, not only reach it
        (0.4, 1, [3], [0, 3]),
        (0, 3, [], [0, 1, 2]),
        (0.1, 100, [], [0, 1, 2, 3]),
        (1, 1, [], [0, 1, 2, 3]),
    ],
)
def test_mask_keeps_the_shortest_prefix(top_p, min_tokens, always, expected):
    allowed = nlpo.plausible(tensor([[0.5, 0.3, 0.15, 0.05]]), top_p, min_tokens, always)
    assert allowed[0].nonzero().flatten().tolist() == expected


def test_mask_of_a_large_vocabulary_equals_a_full_sort_and_survives_packing():
    noise = torch.randn(4, 9001, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    probabilities = (noise * tensor([[0.5], [2], [3], [9]])).softmax(-1)
    ordered, order = probabilities.sort(descending=True)
    in_order = (ordered.cumsum(1) - ordered <= 0.9) | (torch.arange(9001) < 100)
    expected = torch.zeros_like(in_order).scatter(1, order, in_order)
    assert expected.sum(1).max() > 4096 and expected.sum(1).min() == 100
    assert torch.equal(nlpo.plausible(probabilities, 0.9, 100), expected)
    packed = nlpo.pack_mask(expected)
    assert (packed.shape, packed.dtype) == ((4, 1126), torch.uint8)
    assert torch.equal(nlpo.unpack_mask(packed, 9001), expected)
    assert nlpo.count_allowed(packed) == expected.sum()


def test_conjugate_gradient_solves_and_gives_the_curvature_at_any_step():
    root = torch.randn(5, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    matrix, target = root @ root.T + torch.eye(5), torch.arange(5.0).double()
    assert torch.allclose(conjugate_gradient(matrix.mv, target, 15), torch.linalg.solve(matrix, target))
    early = conjugate_gradient(matrix.mv, target, 2)
    assert early @ matrix @ early == pytest.approx(early @ target)
    assert not conjugate_gradient(matrix.mv, 0 * target, 3).any()
