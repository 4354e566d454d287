"""The shared maths against numbers worked by hand."""

import math

import pytest
import torch
from torch import tensor

from trainer.rl.maths import clipped_surrogate, k3
from trainer.rl.tensors import by_rows, dot


def test_the_surrogate_clips_only_a_move_that_gains_and_has_a_bound_on_each_side():
    ratios = tensor([1.5, 1.5, 0.5, 0.5], requires_grad=True)
    loss, is_clipped = clipped_surrogate(ratios, tensor([2.0, -2, 2, -2]), 0.2, 0.3)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-2.6, 3, -1, 1.6])
    assert is_clipped.tolist() == [True, False, False, True]
    assert ratios.grad.tolist() == [0, 2, -2, 0]


@pytest.mark.parametrize("precise", [True, False])
def test_the_mean_of_k3_is_the_kl(precise):
    p, q = tensor([0.25, 0.75]), tensor([0.5, 0.5])
    expected = 0.25 * math.log(0.5) + 0.75 * math.log(1.5)
    assert float(p @ k3((q / p).log(), precise=precise)) == pytest.approx(expected, rel=1e-5)


def test_chunks_cover_every_element_once():
    assert dot(torch.arange(5.0), torch.ones(5), chunk_size=2) == 10
    logits, offsets = torch.ones(5, 2**18), torch.arange(5.0)
    assert by_rows(lambda rows, own: rows[:, 0] + own, logits, offsets).tolist() == [1, 2, 3, 4, 5]
