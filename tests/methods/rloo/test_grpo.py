"""GRPO, Dr. GRPO and DAPO, by hand. test_against_trl.py compares their gradients with TRL's."""

import math
from pathlib import Path

import pytest
import torch

from tests.support.running import build, load
from trainer.errors import InputError
from trainer.methods.rloo import maths
from trainer.methods.rloo.settings import RlooSettings


def gradient(*settings):
    method = build("rloo.yaml", "algorithm.kl_coef=0", *settings)
    method.score(batch := method.sample(1, 3))
    method.forward_backward(batch)
    return method.optimizer.gradient, batch


def test_advantages_by_hand():
    returns = torch.tensor([[1, 2, 5, 8], [0.35] * 4, [1, math.nan, 3, math.nan]], dtype=torch.float64)
    first, equal, gappy = maths.advantages(returns, RlooSettings(variant="grpo")).tolist()
    assert first == pytest.approx([-0.949, -0.632, 0.316, 1.265], abs=1e-3) and equal == [0] * 4
    assert gappy == pytest.approx([-(0.5**0.5), 0, 0.5**0.5, 0], abs=1e-3)


@pytest.mark.parametrize(
    ("variant", "divisors"), [("rloo", (3, 3)), ("grpo", (6, 18)), ("dr_grpo", (30, 30)), ("dapo", (8, 8))]
)
def test_each_variant_divides_by_its_own_lengths(variant, divisors):
    assert maths.weights([2, 6, 0], 10, RlooSettings(variant=variant)) == [
        1 / divisors[0],
        1 / divisors[1],
        0,
    ]


def test_a_setting_that_is_given_beats_the_variants():
    settings = RlooSettings(variant="dapo", clip_high=0.5)
    assert (settings.clip_high, settings.kl_coef, settings.ratio) == (0.5, 0, "token")


def test_on_policy_dr_grpo_is_rloo_times_a_constant(project):
    torch.testing.assert_close(gradient("algorithm.variant=dr_grpo")[0], gradient()[0] * (2 / 3) / 6)


def test_the_overlong_penalty_ramps_to_minus_one(project):
    assert [maths.overlong_penalty(length, 10, 4) for length in (1, 6, 7, 10)] == [0, 0, -0.25, -1]
    samples = (
        build(
            "rloo.yaml",
            "algorithm={kl_coef: 0, overlong_tokens: 6}",
            "rewards.0.weight=0",
            "model.name=models/llama",
            "sampling.temperature=1.5",
        )
        .step(1)
        .samples
    )
    lengths = torch.tensor([len(sample["completion_ids"]) for sample in samples]).view(2, 3).double()
    wanted = -(lengths - lengths.mean(1, keepdim=True)) / 6 * 3 / 2
    assert wanted.any() and [sample["advantage"] for sample in samples] == pytest.approx(
        wanted.flatten().tolist()
    )


def test_truncated_completions_can_be_left_out_of_the_loss(project):
    all_cut = "sampling={max_new_tokens: 2, temperature: 0.5}"
    kept, episodes = gradient(all_cut)
    assert kept.any() and not any(episode.completion.stopped for episode in episodes)
    assert not gradient(all_cut, "algorithm.mask_truncated=true")[0].any()
    with pytest.raises(InputError, match="would mask everything"):
        load("rloo", "algorithm.mask_truncated=true")


def test_refills_replace_equal_groups_and_the_logged_reward_is_the_first_draws(project):
    Path("few.txt").write_text("a\nb\nc\nd\n")
    Path("some.py").write_text(
        "def some(prompts):\n"
        "    return [n % 3 if prompt in 'ab' else 5 for n, prompt in enumerate(prompts)]\n"
    )
    settings = (
        "data.train=few.txt",
        "rewards=[{type: python, function: 'some.py:some'}]",
        "train.batch_size=4",
    )
    plain, refilled = (build("rloo.yaml", *settings, f"algorithm.refills={n}").step(1) for n in (0, 5))
    trained, dropped = refilled.samples[:12], refilled.samples[12:]
    assert [{each["prompt"] for each in own} for own in (plain.samples, trained)] == [set("abcd"), set("ab")]
    assert {(each["prompt"], each["reward"]) for each in dropped[:6]} == {("c", 5), ("d", 5)}
    assert [each.get("dropped") for each in refilled.samples] == [None] * 12 + [True] * 12
    assert [each["group"] for each in refilled.samples] == [n // 3 for n in range(24)]
    assert (refilled.metrics["reward"], refilled.metrics["equal_groups"]) == (3, 0.5)


@pytest.mark.parametrize(
    ("variant", "loss", "slope"), [("grpo", -1.2, 0), ("cispo", -1.5, -1.5), ("sapo", -2.489837, -1.410022)]
)
def test_each_surrogate_at_a_ratio_of_one_and_a_half(variant, loss, slope):
    log_ratio = torch.tensor([[1.5]]).log().requires_grad_()
    found, _ = maths.surrogate(log_ratio.exp(), torch.ones(1, 1), RlooSettings(variant=variant))
    found.backward()
    assert (found.item(), log_ratio.grad.item()) == pytest.approx((loss, slope), abs=1e-5)


def test_gspos_ratio_is_the_geometric_mean_over_a_completions_own_tokens():
    log_probs, mask = torch.tensor([[0.2, -0.1, 0.2, 0]]), torch.tensor([[True, True, True, False]])
    settings, old = RlooSettings(variant="gspo", clip_high=0.5), torch.zeros(1, 4)
    losses, _ = maths.losses(log_probs, old, log_probs, mask, torch.ones(1), settings)
    assert losses.item() == pytest.approx(-3 * 1.105171)


def test_standardised_rewards_count_alike_at_any_scale_and_one_may_abstain():
    nan = torch.nan
    rewards = torch.tensor([[[0.0, 1, 2, nan]], [[nan, 3000, 1000, nan]]], dtype=torch.float64)
    found = maths.sum_of_standardised(rewards, torch.tensor([1.0, 2.0]))[0].tolist()
    assert found == pytest.approx([-1, 2**0.5, 1 - 2**0.5, nan], abs=1e-3, nan_ok=True)


def test_an_entropy_bonus_moves_the_weights_even_where_all_rewards_are_equal(project):
    equal = ["rewards=[{type: regex, pattern: ''}]", "algorithm={variant: dr_grpo, kl_coef: 0}"]
    assert build("rloo.yaml", *equal).step(1).metrics["grad_norm"] == 0
    assert build("rloo.yaml", *equal, "algorithm.entropy_coef=0.1").step(1).metrics["grad_norm"] > 0


def test_a_step_logs_the_entropy_and_each_rewards_spread_and_numbers_its_groups(project):
    method = build("rloo.yaml", "rewards=[length]", "sampling.max_new_tokens=1", "algorithm.k=400")
    prompts = [each.ids for each in method.dataset.batch(1)]
    logits = torch.stack([method.policy.master(torch.tensor([ids])).logits[0, -1] for ids in prompts])
    exact = torch.distributions.Categorical(logits=logits / 0.9).entropy().mean().item()
    report = method.step(1)
    assert report.metrics["entropy"] == pytest.approx(exact, rel=0.05)
    assert report.metrics["rewards/length/std"] == report.metrics["reward_std"]
    assert [each["group"] for each in report.samples] == [0] * 400 + [1] * 400


@pytest.mark.parametrize(
    ("algorithm", "cause"),
    [
        ("{variant: cispo, clip_high: 5}", "clip_high has no effect with cispo, which takes max_ratio"),
        ("{sapo_temperatures: [1, 2]}", "no effect with clip, which takes clip_low and clip_high"),
    ],
)
def test_a_key_of_another_surrogate_is_refused(algorithm, cause):
    with pytest.raises(InputError, match=cause):
        load("rloo", f"algorithm={algorithm}")
