"""What the four methods share, and PPO's update."""

import pytest
import torch

from tests.support.running import build, load
from trainer.errors import InputError
from trainer.launch import hub
from trainer.rl.maths import adapted_kl_coef

ONE_UPDATE = ("algorithm.epochs=1", "algorithm.minibatches=1")


def first_gradient(method, monkeypatch):
    kept = []
    real = method.optimizer.step
    monkeypatch.setattr(
        method.optimizer, "step", lambda step: kept.append(method.optimizer.gradient.clone()) or real(step)
    )
    method.step(1)
    return kept[0]


def experience_of(method, step, monkeypatch):
    """What `update` is given in a step, and the step's report. Nothing is trained."""
    given = []
    with monkeypatch.context() as patch:
        patch.setattr(method, "update", lambda experience, step: given.append(experience) or {})
        report = method.step(step)
    return given[0], report


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_real_model_starts_on_policy_and_padding_changes_nothing(project, monkeypatch, name):
    (project / "real.txt").write_text(
        "The film\nTranslate English to German: it was a long and slow evening\n"
    )
    settings = (f"model.name={name}", "data={train: real.txt, val: null}", "train.batch_size=2")
    hub.fetch(load("ppo.yaml", *settings), quiet=True)
    method = build("ppo.yaml", *settings, "sampling.max_new_tokens=4")
    torch.nn.init.normal_(method.critic.head, std=0.005)
    experience, report = experience_of(method, 1, monkeypatch)
    together = method.compute_old_logprobs(experience.trajectories)
    alone = torch.cat([method.compute_old_logprobs([episode]) for episode in experience.trajectories], dim=1)
    _, values, kl, _ = together
    assert values.std() > 1e-4
    assert kl.abs().max() < 1e-4
    assert (together - alone).abs().max() < 1e-4
    assert report.metrics["sampler_gap"] < 1e-4
    # No ratio of the first minibatch is further than 1e-4 from 1.
    method.job = load("ppo.yaml", *settings, "algorithm.clip=1e-4")
    assert method.accumulate(experience.select([0]))["clip_fraction"] == 0


@pytest.mark.parametrize("critic", ["separate", "shared"])
def test_a2c_gradient_equals_a_token_by_token_derivation(project, monkeypatch, critic):
    options = "{kl_coef: 0.3, gamma: 0.9, gae_lambda: 1, value_coef: 0.7, entropy_coef: 0.2, kl_target: null}"
    method = build(
        "a2c.yaml",
        f"algorithm={options}",
        f"algorithm.critic={critic}",
        "train.batch_size=7",
        micro_batch_size=3,
    )
    method.step(1)  # so that the policy has left the reference, and the values are not 0
    experience, _ = experience_of(method, 2, monkeypatch)
    assert len({len(episode.completion.ids) for episode in experience.trajectories}) > 1
    method.accumulate(experience)
    found = method.optimizer.gradient.clone()
    method.optimizer.discard()

    def next_token(model, ids, offset):
        logits = model.master(torch.tensor([ids])).logits[0, -1] / 0.9
        banned = torch.tensor(method.dataset.renderer.stop_ids if offset < 2 else [], dtype=torch.long)
        return torch.distributions.Categorical(logits=logits.index_fill(0, banned, -1e9))

    trunk, losses = (method.critic.trunk or method.policy).master.transformer, []
    for episode in experience.trajectories:
        ids, later = episode.completion.ids, episode.scored.reward / 0.9
        for offset in reversed(range(len(ids))):
            state, action = episode.prompt_ids + ids[:offset], torch.tensor(ids[offset])
            policy, reference = (
                next_token(each, state, offset) for each in (method.policy, method.reference)
            )
            later = 0.9 * later - 0.3 * (policy.log_prob(action) - reference.log_prob(action)).item()
            value = trunk(torch.tensor([state])).last_hidden_state[0, -1] @ method.critic.head[0]
            acting = -(later - value.item()) * policy.log_prob(action) - 0.2 * policy.entropy()
            losses.append(acting + 0.7 * (later - value) ** 2)
    torch.stack(losses).mean().backward()
    assert (found - method.optimizer.gradient).norm() < 1e-4 * found.norm()


def test_first_update_of_ppo_is_that_of_a2c(project, monkeypatch):
    same = ("algorithm.gae_lambda=0.95", "algorithm.normalize_advantages=true")
    a2c = first_gradient(build("a2c.yaml", *same), monkeypatch)
    ppo = first_gradient(build("a2c.yaml", "method=ppo", *same, *ONE_UPDATE), monkeypatch)
    assert (ppo - a2c).norm() < 1e-5 * a2c.norm()


@pytest.mark.parametrize(
    ("settings", "column"),
    [("{normalize_rewards: true, gamma: 0}", "returns"), ("{normalize_rewards: false}", "advantages")],
)
def test_normalised_over_the_whole_rollout(project, monkeypatch, settings, column):
    values = getattr(experience_of(build("ppo.yaml", f"algorithm={settings}"), 1, monkeypatch)[0], column)
    assert (values.mean().item(), values.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-5)


def test_each_epoch_covers_every_completion_once_in_a_new_order(project, monkeypatch):
    experience, _ = experience_of(build("ppo.yaml", "train.batch_size=7"), 1, monkeypatch)
    number = {id(episode): n for n, episode in enumerate(experience.trajectories)}
    batches = [[number[id(e)] for e in batch.trajectories] for batch in experience.minibatches(2, 3, "key")]
    assert [len(batch) for batch in batches] == [3, 2, 2] * 2
    assert batches[:3] != batches[3:]
    for epoch in (batches[:3], batches[3:]):
        assert sorted(n for batch in epoch for n in batch) == list(range(7))


def test_early_stop_abandons_the_step_and_its_gradient(project):
    stopped = build("ppo.yaml", "algorithm.minibatches=1", "algorithm.early_stop_kl=1e-6")
    single = build("ppo.yaml", *ONE_UPDATE)
    assert build("ppo.yaml", "algorithm.early_stop_kl=10").step(1).metrics["updates"] == 4
    for step in (1, 2):
        assert stopped.step(step).metrics["updates"] == single.step(step).metrics["updates"] == 1
    torch.testing.assert_close(stopped.policy.state_dict(), single.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("target", [0.02, None])
def test_coefficient_follows_the_kl_per_token(project, target):
    method = build("a2c.yaml", f"algorithm.kl_target={target or 'null'}")
    expected = 0.1
    for step in (1, 2, 3):
        metrics = method.step(step).metrics
        assert metrics["kl_coef"] == expected
        assert metrics["kl"] * 2 == pytest.approx(metrics["kl_per_token"] * metrics["tokens"])
        expected = adapted_kl_coef(expected, metrics["kl_per_token"], target) if target else 0.1
    assert (expected == 0.1) == (target is None)


def test_no_penalty_needs_no_reference(project):
    method = build("ppo.yaml", "algorithm.kl_coef=0")
    assert method.reference is None
    assert method.step(1).metrics["kl"] is None


def test_completions_without_a_reward_are_left_out(project, monkeypatch):
    (project / "some.py").write_text(
        "def odd(prompts, **_):\n    return [1.0 if n % 2 else None for n in range(len(prompts))]\n"
        "def none(prompts, **_):\n    return [None] * len(prompts)\n"
    )
    experience, report = experience_of(build("ppo.yaml", "rewards.0.function=some.py:odd"), 1, monkeypatch)
    assert [episode.scored.reward for episode in experience.trajectories] == [1, 1]
    assert [sample["advantage"] for sample in report.samples[::2]] == [0, 0]
    method = build("ppo.yaml", "rewards.0.function=some.py:none")
    assert method.step(1).metrics["unscored"] == 1
    torch.testing.assert_close(
        method.policy.master.state_dict(), method.reference.master.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("job", ["ppo-t5.yaml", "nlpo.yaml", "trpo.yaml"])
def test_bf16_copies_follow_their_weights(project, job):
    method = build(job, dtype="bf16")
    for step in (1, 2, 3):
        metrics = method.step(step).metrics
    assert metrics["sampler_gap"] < 0.05
    for model in (method.policy, method.critic.trunk):
        computing = {name: weight.clone() for name, weight in model.module.state_dict().items()}
        model.refresh()
        torch.testing.assert_close(computing, model.module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("job", "override", "message"),
    [
        ("ppo.yaml", "algorithm.minibatches=5", r"minibatches \(5\) is above train.batch_size \(4\)"),
        ("nlpo.yaml", "algorithm.kl_coef=0", "kl_coef must start above 0"),
        ("a2c.yaml", "algorithm.clip=0.2", "algorithm.clip: unknown key"),
        ("trpo.yaml", "algorithm.entropy_coef=0.1", "algorithm.entropy_coef: unknown key"),
    ],
)
def test_settings_that_would_have_no_effect_are_refused(project, job, override, message):
    with pytest.raises(InputError, match=message):
        load(job, override)


def test_the_value_head_can_have_a_rate_of_its_own(project):
    """Adam's first step moves each weight by its rate."""
    settings = (
        "algorithm={epochs: 1, minibatches: 1, value_head_lr: 0.5}",
        "optimizer={lr: 0.01, warmup_steps: 2}",
    )
    method = build("ppo.yaml", *settings)
    before = {name: weight.detach().clone() for name, weight in method.optimizer.parameters.items()}
    assert method.step(1).metrics["lr"] == 0.005
    moved = {
        name: (weight - before[name]).abs().max().item()
        for name, weight in method.optimizer.parameters.items()
    }
    assert (moved.pop("critic.head"), max(moved.values())) == pytest.approx((0.25, 0.005), rel=1e-3)
