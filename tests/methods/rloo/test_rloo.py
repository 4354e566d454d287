import itertools
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import tiny
from tests.support.running import build, curve, said, train
from trainer.methods.rloo import maths
from trainer.methods.rloo.settings import RlooSettings
from trainer.rl.maths import leave_one_out


def advantages(*groups):
    return leave_one_out(torch.tensor(groups, dtype=torch.float64)).tolist()


def on_policy_loss(log_probs, returns, settings):
    fixed, mask = log_probs.detach(), torch.ones_like(log_probs, dtype=torch.bool)
    return maths.losses(log_probs, fixed, fixed, mask, maths.advantages(returns, settings)[0], settings)[
        0
    ].mean()


def test_advantages_worked_by_hand():
    first, second = advantages([1, 2, 5, 8], [100, 100, 100, 103])
    assert first == pytest.approx([-4, -8 / 3, 4 / 3, 16 / 3])
    assert second == pytest.approx([-1, -1, -1, 3])


def test_a_constant_changes_nothing_and_equal_rewards_give_exact_zeros():
    assert advantages([1001, 1002, 1005, 1008]) == advantages([1, 2, 5, 8])
    assert advantages([0.35] * 8) == [[0] * 8]


def test_a_missing_reward_leaves_the_baseline():
    missing = math.nan
    assert advantages([1, missing, 3], [missing, 5, missing], [missing] * 3) == [[-2, 0, 2], [0] * 3, [0] * 3]


@pytest.mark.parametrize("k", [2, 3])
def test_the_expected_gradient_is_the_exact_one_with_kl(k):
    logits = torch.tensor([0.3, -0.5, 1.0, 0.1], dtype=torch.float64, requires_grad=True)
    rewards = torch.tensor([1.0, 0.0, -2.0, 4.0], dtype=torch.float64)
    log_pi, log_ref = logits.log_softmax(0), torch.tensor([0.1, 0.2, 0.3, 0.4], dtype=torch.float64).log()
    objective = (log_pi.exp() * (rewards - 0.3 * (log_pi - log_ref))).sum()
    ours = with_mean_baseline = 0
    for actions in itertools.product(range(4), repeat=k):
        drawn = torch.tensor([actions])
        chance = log_pi[drawn].sum().exp().item()
        returns = maths.penalised(rewards[drawn], log_pi[drawn], log_ref[drawn], 0.3)
        ours += chance * on_policy_loss(log_pi[drawn].T, returns, RlooSettings())
        with_mean_baseline += chance * on_policy_loss(log_pi[drawn].T, returns, RlooSettings(baseline="mean"))
    exact, found, biased = (
        torch.autograd.grad(value, logits, retain_graph=True)[0]
        for value in (-objective, ours, with_mean_baseline)
    )
    torch.testing.assert_close(found, exact)
    torch.testing.assert_close(biased, exact * (k - 1) / k)


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_before_the_first_update_kl_is_0_and_sampler_and_scorer_agree_despite_dropout_and_temperature(
    project, model
):
    method = build("rloo.yaml", f"model.name=models/{model}", "sampling.temperature=0.7")
    config = method.policy.master.config
    assert getattr(config, "attn_pdrop", None) or config.attention_dropout
    metrics = method.step(1).metrics
    assert metrics["kl"] == 0
    assert metrics["sampler_gap"] < 1e-5


def test_the_plain_path_trains_as_the_fast_one_does(project):
    fast, plain = train("rloo.yaml", "fast"), train("rloo.yaml", "plain", "sampling.share_prefix=false")
    assert [sample["completion_ids"] for sample in fast.train_samples] == [
        s["completion_ids"] for s in plain.train_samples
    ]
    for name in ("kl", "grad_norm"):
        found, expected = ([record[name] for record in curve(run, "train")] for run in (fast, plain))
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_the_reference_after_a_resume_is_the_starting_model(project):
    train("rloo.yaml", "run", stop_after=3)
    assert abs(curve(train("rloo.yaml", "run"), "train")[3]["kl"]) > 0.01


def test_in_bf16_steps_of_1e_6_reach_the_weights_and_the_state_stays_fp32(project):
    tiny.save(tiny.model("gpt2").bfloat16(), Path("models/half"))
    run = train("rloo.yaml", "run", "model.name=models/half", "train.precision=bf16", "optimizer.lr=1e-6")
    name = "transformer.h.0.mlp.c_fc.weight"
    moved = (
        load_file(run.export / "model.safetensors")[name] - load_file("models/half/model.safetensors")[name]
    )
    assert 1e-7 < moved.abs().median() < 1e-5
    saved = [
        tensor for file in run.checkpoints.glob("*/*.safetensors") for tensor in load_file(file).values()
    ]
    assert {tensor.dtype for tensor in saved} == {torch.float32}
    first = curve(run, "train")[0]
    assert first["kl"] == 0, "the sampler's own log-probabilities must not enter the KL"


def test_reward_rises_its_negation_falls_and_a_larger_kl_coef_stays_closer(project):
    def ending(name, *overrides):
        settings = [
            "train={steps: 30, batch_size: 6, eval_every: null}",
            "sampling.min_new_tokens=6",
            "algorithm.k=4",
        ]
        steps = curve(train("rloo.yaml", name, *settings, "algorithm.kl_coef=0.002", *overrides), "train")
        mean = lambda part, key: sum(record[key] for record in part) / len(part)  # noqa: E731
        key = "rewards/early_letters"
        return mean(steps[-5:], key) / mean(steps[:2], key), mean(steps[-5:], "kl")

    gain, far = ending("up")
    assert gain > 2
    assert ending("down", "rewards.0.weight=-1")[0] < 0.5
    assert ending("held", "algorithm.kl_coef=0.2")[1] < far / 3


def test_a_warning_comes_once_when_nearly_all_completions_are_cut_off(project):
    run = train("rloo.yaml", "run", "sampling={max_new_tokens: 1, temperature: 0.3}")
    assert said(run).count("raise sampling.max_new_tokens") == 1
    assert curve(run, "train")[0]["truncated"] == 1
