"""Statistics and decisions are joint: several whole steps on three ranks equal those on one.

The ranks are threads, which start at once; the conformance suite runs real processes.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.running import build

STEPS = (1, 2, 3)


def steps_on_three_ranks(job, *overrides):
    # One thread computes at a time, since forward-mode differentiation keeps global state.
    turn, barrier, offered = threading.Lock(), threading.Barrier(3, timeout=120), [None] * 3

    def run(rank, method):
        def all_gather(content, size):
            offered[rank] = content.ljust(size, b"\0")
            turn.release()
            try:
                barrier.wait()
                gathered = list(map(memoryview, offered))
                barrier.wait()
            finally:
                turn.acquire()
            return gathered

        ranks = method.context.ranks
        ranks.rank, ranks.world_size, ranks._all_gather = rank, 3, all_gather
        ranks.sum_ = lambda tensor: tensor.copy_(sum(ranks.gather(tensor.clone())))
        ranks.all_to_all = lambda contents: [each[rank] for each in ranks.gather(contents)]
        with turn:
            return [method.step(step).metrics for step in STEPS]

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(run, range(3), [build(job, *overrides) for _ in range(3)]))


@pytest.mark.parametrize(
    ("job", "overrides", "decided"),
    [
        ("ppo.yaml", ["algorithm.early_stop_kl=0.01"], lambda metrics: metrics["updates"] < 4),
        ("nlpo.yaml", ["algorithm.mask.refresh_every=2"], lambda metrics: metrics["kl_coef"] != 0.1),
        # The critic's first minibatch has a return of 0, and Adam would turn its rounding into a whole step.
        (
            "trpo.yaml",
            ["algorithm.damping=1e-4", "optimizer.name=sgd"],
            lambda metrics: 0 < metrics["step_fraction"] < 1,
        ),
    ],
    ids=["early stop", "mask and coefficient", "line search"],
)
def test_three_ranks_decide_as_one_does(project, job, overrides, decided):
    method = build(job, *overrides)
    alone = [method.step(step).metrics for step in STEPS]
    assert any(map(decided, alone))
    first, *others = steps_on_three_ranks(job, *overrides)
    assert others == [first, first]
    for found, expected in zip(first, alone, strict=True):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-4)
