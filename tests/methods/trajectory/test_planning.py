"""The planner against worlds with known answers, and the export at work."""

import json
import shutil

import gymnasium
import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.running import build, curve, load, rlk, said, train
from trainer import inference
from trainer.engine import randomness
from trainer.errors import InputError
from trainer.methods.trajectory import maths
from trainer.methods.trajectory.model import Bins, Gpt, GptConfig, Model
from trainer.methods.trajectory.policy import Memory, PlanningPolicy
from trainer.methods.trajectory.settings import PlanningSettings

REWARDS, STOP = [-3, -1, 0, 10], 4


class World(Gpt):
    """Knows a table (state, action) -> (reward, V, next state) for sure. Both actions are as likely."""

    def __init__(self, table):
        super().__init__(GptConfig(observations=1, actions=1, bins=4, window=5, layers=1, heads=1, width=1))
        self.table = table

    def next_logits(self, tokens, start, cache):
        logits, column = torch.full((len(tokens), 5), -30.0), tokens.shape[1] % 4
        for row, own in zip(logits, tokens.tolist(), strict=True):
            if column == 1:
                row[[0, 1, STOP]] = 0
            else:
                reward, value, following = self.table.get(tuple(own[-(column or 4) :][:2]), (0, 0, 3))
                row[{2: REWARDS.index(reward), 3: REWARDS.index(value), 0: following}[column]] = 0
        return logits


def first_action(table, gamma=0.9, **planning):
    counting, amounts = (
        Bins(np.arange(3) + 0.5, np.arange(4.0)),
        Bins(np.array([-2, -0.5, 5]), np.array(REWARDS)),
    )
    settings = PlanningSettings(beam_width=32, n_expand=1, cdf_act=None, **planning)
    model = Model(World(table), [counting, counting, amounts, amounts], gamma, None, 1, None, {}, settings)
    return PlanningPolicy(model, settings, cached=False).act([0]).item()


def test_a_longer_horizon_sees_a_later_reward_unless_it_is_discounted_away():
    table = {(0, 0): (0, 0, 3), (0, 1): (-1, 0, 1), (1, 1): (10, 0, 3)}
    assert [first_action(table, horizon=horizon) for horizon in (1, 2, 3)] == [0, 1, 1]
    assert [first_action(table, gamma, horizon=2) for gamma in (0.09, 0.11)] == [0, 1]


def test_the_value_stands_for_what_lies_past_the_horizon():
    table = {(0, 0): (0, 0, 3), (0, 1): (-1, 10, 3)}
    assert [first_action(table, gamma, horizon=1) for gamma in (0.09, 0.11)] == [0, 1]


def test_a_finished_beam_earns_its_explicit_value_and_nothing_more():
    table = {(0, 0): (-1, 0, STOP), (0, 1): (0, 0, 1), (1, 0): (-3, 0, STOP), (1, 1): (-3, 0, STOP)}
    table |= {(3, 0): (10, 10, 3), (3, 1): (10, 10, 3)}
    assert first_action(table, horizon=2) == 0
    assert first_action(table, horizon=2, finished_value=-5) == 1


def test_filters_and_estimates_by_hand():
    chances = torch.tensor([[0.5, 0.3, 0.15, 0.05], [0.2, 0.3, 0.15, 0.35]])
    assert (maths.filtered(chances, None, 0.6) > 0).int().tolist() == [[1, 0, 0, 0], [0, 1, 0, 1]]
    assert (maths.filtered(chances, 3, None) > 0).int().tolist() == [[1, 1, 1, 0], [1, 1, 0, 1]]
    assert torch.equal(maths.filtered(chances, 9, None), chances)
    values = torch.tensor([1.0, 2, 3, 4])
    assert maths.estimate(chances, values, None).tolist() == pytest.approx([1.75, 2.65])
    assert [maths.estimate(chances, values, at).tolist() for at in (0.1, 0.6, 0.99)] == [
        [1, 1],
        [2, 3],
        [4, 4],
    ]
    drawn = maths.draw(torch.tensor([[0, 0.1, 0.3, 0]]).expand(4, -1), torch.tensor([0, 0.24, 0.26, 1]))
    assert drawn.tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("planning", [{}, {"plan_freq": 2, "k_obs": 3, "k_rew": None, "percentile": 0.3}])
def test_cached_episodes_side_by_side_act_as_uncached_ones_alone(project, planning):
    model = build("trajectory.yaml").task.model
    for weight in model.gpt.parameters():
        weight.data.normal_(std=0.4)
    settings = PlanningSettings(horizon=4, beam_width=5, cdf_act=0.05, **planning)
    fast, plain = PlanningPolicy(model, settings), PlanningPolicy(model, settings, cached=False)
    together, alone = ([Memory((n,)) for n in range(3)] for _ in range(2))
    actions = []
    for observations in np.random.default_rng(0).normal(size=(6, 3, 3)):
        actions += fast.act_together(together, observations, [-1.0] * 3).tolist()
        assert actions[-3:] == [
            plain.act_together([alone[n]], [observations[n]], [-1.0])[0].tolist() for n in range(3)
        ]
    assert len(np.unique(actions)) > 1


@pytest.mark.parametrize(
    ("stride", "prefix", "steps"), [(1, True, [2, 3, 4]), (2, True, [1, 3]), (1, False, [])]
)
def test_the_prompt_holds_real_transitions_a_stride_apart(project, monkeypatch, stride, prefix, steps):
    model = build("trajectory.yaml", f"algorithm.stride={stride}").task.model
    policy, memory, prompts = (
        PlanningPolicy(model, PlanningSettings(horizon=1, prefix_context=prefix)),
        Memory((0,)),
        [],
    )
    real = policy._planner.plan
    monkeypatch.setattr(
        policy._planner, "plan", lambda given, luck: prompts.append(given) or real(given, luck)
    )
    for observation in np.random.default_rng(0).normal(size=(6, 3)):
        policy.act_together([memory], [observation], [1e9])
    assert prompts[-1][0, :-3].view(-1, 6).tolist() == [memory.transitions[step] for step in steps]
    assert {row[-2] for row in memory.transitions[:-1]} == {len(model.bins[-2].values) - 1}


def test_the_export_alone_plays_in_python_and_from_the_command_line(project):
    run = train("trajectory.yaml", "run")
    shutil.rmtree(run.checkpoints)
    policy, made = PlanningPolicy.load(run.export), gymnasium.make("Pendulum-v1")
    observation, _ = made.reset(seed=randomness.seed_for(0, "episode", 0))
    policy._memory, reward, total = Memory((0, 0)), None, 0
    for _ in range(4):
        observation, reward, *_ = made.step(policy.act(observation, reward))
        total += reward
    assert total == pytest.approx(next(iter(run.predictions("val", 6)))["return"])
    with pytest.raises(InputError, match="an observation is 3 finite numbers"):
        policy.act([1, 0])

    scores = json.loads(rlk("eval", "run", "--gif", "swing.gif", "--json").stdout)
    assert scores == pytest.approx(run.result()["metrics"]["val"]["after"])
    assert Image.open("swing.gif").n_frames > 1
    exported = inference.open_export(load("trajectory.yaml"), run, [])
    assert [
        len(each["action"])
        for each in exported.predict([{"prompt": "[1, 0, 0.5]"}, {"observation": [1, 0, 0]}])
    ] == [1, 1]
    with pytest.raises(InputError, match="could not convert"):
        list(exported.predict([{"prompt": "up"}]))


def test_hopper_trains_and_plays_in_mujoco(project):
    settings = (
        "environment={id: Hopper-v4, max_steps: 200, episodes: 3}",
        "data.collect={episodes: 8, controller: random, noise: [0]}",
    )
    run = train(
        "trajectory.yaml",
        "run",
        *settings,
        "algorithm.bins=20",
        "train={steps: 20, batch_size: 16, eval_every: null}",
    )
    assert "8 ending in a terminal" in said(run)
    losses, played = [record["loss"] for record in curve(run, "train")], list(run.predictions("val", 20))
    assert losses[-1] < losses[0] and len({episode["steps"] for episode in played}) > 1
    after = run.result()["metrics"]["val"]["after"]
    assert after["normalised_score"] == pytest.approx(100 * (after["return"] + 20.272305) / 3254.572305)
    assert Model.load(run.export).bins[-2].values[0] == -100
