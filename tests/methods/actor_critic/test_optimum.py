"""One token of four earns 1. The best policy under a penalty of 0.5 is proportional to exp(reward / 0.5)."""

import math

import pytest
import torch

from tests.support.running import build
from trainer.text.types import Group, Prompt

pytestmark = pytest.mark.whole_runs

OPTIMUM = math.e**2 / (math.e**2 + 3)
COMMON = {"kl_coef": 0.5, "normalize_advantages": False}
OWN = {
    "ppo": {"epochs": 2, "minibatches": 1},
    "nlpo": {"epochs": 2, "minibatches": 1, "mask": {"refresh_every": 2}},
    "a2c": {},
    "trpo": {"epochs": 2, "minibatches": 1, "cg_steps": 3, "critic": "shared"},
}


@torch.no_grad()
def chances(method):
    return (
        method.policy.predict([Group(Prompt(method.dataset.examples["train"][0].ids), [[3]])])
        .logits[0]
        .softmax(-1)
    )


@pytest.mark.parametrize("name", ["ppo", "nlpo", "a2c"])
def test_policy_settles_at_the_optimum(bandit, name):
    method = build(bandit(name, COMMON | OWN[name]), "optimizer.lr=2e-3", "train.steps=60")
    assert chances(method)[3].item() == pytest.approx(0.25)
    reports = [method.step(step) for step in range(1, 61)]
    assert chances(method)[3].item() == pytest.approx(OPTIMUM, abs=0.01)
    # There, every token has the same penalised reward, and the critic has found it.
    assert reports[-1].metrics["value"] == pytest.approx(0.5 * math.log((math.e**2 + 3) / 4), abs=0.02)


def test_trpo_settles_at_the_optimum_within_its_trust_region(bandit):
    """Its steps do not shrink with the gradient, so it circles the optimum as widely as `max_kl` allows."""
    method = build(bandit("trpo", COMMON | OWN["trpo"]), "optimizer.lr=1e-2", "train.steps=40")
    path = [chances(method)]
    for step in range(1, 41):
        metrics = method.step(step).metrics
        path.append(chances(method))
        moved = (path[-1] * (path[-1] / path[-2]).log()).sum().item()
        assert moved < 0.01
        assert metrics["step_kl"] == pytest.approx(moved, abs=1e-6)
    settled = torch.stack(path[21:])[:, 3]
    assert settled.mean().item() == pytest.approx(OPTIMUM, abs=0.02)
    widest_step = math.sqrt(2 * 0.01 * 0.25)
    assert (settled - OPTIMUM).abs().max() < widest_step
