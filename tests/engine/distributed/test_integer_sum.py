"""The fixed-point sum of an exact run, through the optimiser that uses it."""

from itertools import permutations

import pytest
import torch
from torch import nn

from trainer.engine.distributed.ranks import Ranks
from trainer.engine.distributed.sharding import checksum
from trainer.engine.method import Context
from trainer.engine.optimizer import Optimizer
from trainer.errors import RlkError
from trainer.spec.job import Job

CPU = Ranks.alone(torch.device("cpu"))


def step_with(passes, said=None, *, exact=True, **settings):
    """Take a step in which each pass has the given gradient, and return their sum and the weight."""
    job = Job(method="any", model={"name": "any"}, optimizer={"lr": 1, "max_grad_norm": None} | settings)
    found, say = [], (said if said is not None else []).append
    context = Context(CPU, torch.float32, say, steps=1, exact=exact)
    context.on_gradient = lambda gradient: found.extend(each.tolist() for each in gradient)
    weight = nn.Parameter(torch.zeros(len(passes[0])))
    optimizer = Optimizer([("layer.weight", weight)], job, context)
    for gradient in passes:
        optimizer.backward(weight @ torch.tensor(gradient))
    try:
        optimizer.step(1)
    except RlkError:
        assert not weight.any()
        raise
    return found[0], weight.tolist()


def test_passes_add_up_to_the_true_sum_in_any_order_which_floats_do_not():
    passes = [[2.0**16, 1.0], [2.0**-20, 0.25], [-(2.0**16), -3.0]]
    for order in permutations(passes):
        assert step_with(order, name="sgd") == ([2.0**-20, -1.75], [-(2.0**-20), 1.75])
    assert step_with(passes, exact=False)[0] == [0, -1.75]


def test_what_is_below_one_unit_is_dropped_towards_zero():
    assert step_with([[1.0, 3.5 * 2.0**-44, -3.5 * 2.0**-44]])[0] == [1, 3 * 2.0**-44, -3 * 2.0**-44]


@pytest.mark.parametrize("passes", [[[2.0**19]], [[-1e30]], [[2.0**18], [2.0**18]]])
def test_a_total_that_might_wrap_is_named(passes):
    with pytest.raises(RlkError, match=r"step 1: overflow in the gradient of layer\.weight"):
        step_with(passes)


def test_the_largest_total_that_fits_is_exact():
    assert step_with([[-(2.0**18)], [1 - 2.0**18]])[0] == [1 - 2.0**19]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_value_that_is_not_finite_is_named(value):
    with pytest.raises(RlkError, match=r"the gradient of layer\.weight is not finite"):
        step_with([[1.0, 1.0], [0.0, value]])


@pytest.mark.parametrize("settings", [{"name": "sgd"}, {"eps": 1e-20}])
def test_an_underflow_that_would_have_moved_the_weights_fails(settings):
    with pytest.raises(RlkError, match="step 1: underflow in the gradient, whose largest entry is 1e-15"):
        step_with([[1e-15, 0.0]], **settings)


def test_an_underflow_far_below_eps_warns_and_a_gradient_of_zero_does_not():
    said = []
    step_with([[0.0]], said)
    assert said == []
    step_with([[1e-15]], said)
    assert len(said) == 1 and said[0].startswith("warning: step 1: underflow")


def test_the_checksum_ignores_cuts_and_sees_two_opposite_roundings():
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0)).abs()
    nudged = values.clone()
    nudged[:2] = values[:2].nextafter(torch.tensor([9.0, -9.0]))
    assert checksum(values.split(7), CPU) == checksum([values], CPU) != checksum([nudged], CPU)
