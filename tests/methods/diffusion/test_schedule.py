"""The policy, the reward and the update, against known answers."""

import math

import numpy as np
import pytest
import torch
from torch.distributions import kl_divergence

from tests.support.running import build, curve, said, train
from trainer.methods.diffusion import maths
from trainer.methods.diffusion.backbone import BackboneOutput, FlowBackbone
from trainer.methods.diffusion.denoiser import Fixed
from trainer.methods.diffusion.task import Learned
from trainer.rl.maths import leave_one_out

IMAGE = torch.linspace(-1, 1, 16).view(1, 1, 4, 4)


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def run_schedule(method, images, sampled):
    uniforms = np.random.default_rng(0).random((images, 28)) if sampled else None
    schedule, denoiser = Learned(method.task.predictor, images, uniforms), method.task.denoiser
    denoiser.denoise(["c"] * images, denoiser.noise([(n,) for n in range(images)]), schedule)
    return schedule


@pytest.fixture
def exact_velocity(monkeypatch):
    """The backbone's data is one image, whose velocity is known."""
    real = FlowBackbone.predict

    def predict(self, latents, sigma, condition):
        return real(self, latents, sigma, condition)._replace(
            velocity=(latents - IMAGE) / sigma.view(-1, 1, 1, 1)
        )

    monkeypatch.setattr(FlowBackbone, "predict", predict)


@pytest.mark.parametrize(
    ("biases", "alpha", "beta", "mode", "steps", "sampled"),
    [((2.5, 1.0), 13.182, 3.718, 0.8176, 23, 18.6), ((1.5, 0.5), 5.482, 2.649, 0.7311, 15, 11.5)],
)
def test_the_biases_set_the_starting_policy(project, biases, alpha, beta, mode, steps, sampled):
    method = build("diffusion.yaml", "algorithm={{init_alpha: {}, init_beta: {}}}".format(*biases))
    method.task.predictor.out.weight.data.zero_()
    (choices,) = run_schedule(method, 1, sampled=False).choices
    assert (choices[0].alpha, choices[0].beta, choices[0].action) == pytest.approx(
        (alpha, beta, mode), abs=5e-4
    )
    assert len(choices) == steps and choices[-1].sigma < 0.01 <= choices[-2].sigma
    lengths = [len(each) for each in run_schedule(method, 500, sampled=True).choices]
    assert np.mean(lengths) == pytest.approx(sampled, abs=0.4)


def test_a_run_ends_at_the_cap_while_still_noisy(project):
    method = build("diffusion.yaml", "algorithm={init_alpha: 4, max_inference_steps: 5}")
    assert all(len(each) == 5 and each[-1].sigma > 0.5 for each in run_schedule(method, 3, False).choices)


def test_the_discount_is_the_mean_over_the_steps():
    found = [maths.discounted(1, steps, 0.97) for steps in (1, 10, 28)]
    assert found == pytest.approx([1, 0.87525, 0.68310], abs=1e-5)
    assert maths.discounted(0.4, 7, 1.0) == pytest.approx(0.4)


def test_advantages_compare_only_siblings():
    advantages = leave_one_out(doubles([1, 2, 3, 6], [101, 102, 103, 106]))
    assert advantages.tolist() == [pytest.approx([-8 / 3, -4 / 3, 0, 4])] * 2


def test_a_steps_advantages_come_from_siblings_with_one_prompt_and_one_noise(project):
    method = build("diffusion.yaml")
    episodes, _ = method.task.roll_out(1)
    samples = method.step(1).samples
    for start in (0, 3):
        group = episodes[start : start + 3]
        assert len({episode.prompt for episode in group}) == 1
        # The first choice is made from the noise alone.
        assert [each.choices[0].alpha for each in group] == pytest.approx(
            [group[0].choices[0].alpha] * 3, rel=1e-7
        )
        assert len({each.choices[0].action for each in group}) == 3
        totals = [each.reward - 0.05 * sum(choice.kl for choice in each.choices) for each in group]
        wanted = [total - (sum(totals) - total) / 2 for total in totals]
        assert [sample["advantage"] for sample in samples[start : start + 3]] == pytest.approx(wanted)
    assert episodes[0].choices[0].alpha != pytest.approx(episodes[3].choices[0].alpha, rel=1e-7)


def test_mean_kl_averages_over_real_steps_only(project):
    summed, _ = build("diffusion.yaml").task.roll_out(1)
    averaged, _ = build("diffusion.yaml", "algorithm.mean_kl=true").task.roll_out(1)
    assert [each.kl for each in averaged] == pytest.approx([each.kl / len(each.choices) for each in summed])


@pytest.mark.parametrize("prediction_type", ["alpha_beta", "mode_concentration"])
@pytest.mark.parametrize("form", ["relative: true", "relative: false, init_alpha: -1, init_beta: 1"])
def test_the_ratio_is_one_before_the_first_update(project, form, prediction_type):
    method = build("diffusion.yaml", f"algorithm={{{form}, prediction_type: {prediction_type}}}")
    method.task.predictor.out.weight.data.normal_(std=3)
    schedule = run_schedule(method, 12, sampled=True)
    assert len({len(each) for each in schedule.choices}) > 1
    assert all(
        choice.sigma >= 0 and min(choice.alpha, choice.beta) > 1
        for each in schedule.choices
        for choice in each
    )
    assert schedule.log_ratios(range(12)).abs().max() < 1e-5
    method.task.predictor.out.bias.data[0] += 0.3
    assert schedule.log_ratios(range(12)).abs().min() > 1e-4


@pytest.mark.parametrize("job", ["diffusion.yaml", "diffusion-sd3.yaml"])
def test_only_the_policy_is_trained_and_saved(project, job):
    method = build(job)
    network, predictor = method.task.denoiser.backbone.network, method.task.predictor
    backbone, policy = ({k: v.clone() for k, v in each.state_dict().items()} for each in (network, predictor))
    for step in (1, 2):
        method.step(step)
    assert all(torch.equal(value, backbone[name]) for name, value in network.state_dict().items())
    assert not any(torch.equal(value, policy[name]) for name, value in predictor.state_dict().items())
    assert method.parts == {"policy": predictor, "optimizer": method.optimizer}


def test_the_reference_schedule():
    reference = maths.reference(doubles(1.0), relative=True)
    assert (reference.concentration1.item(), reference.concentration0.item()) == pytest.approx(
        (18.758, 1.242), abs=1e-3
    )
    policy = maths.policy(doubles([2.5, 1.0]), "alpha_beta")
    assert kl_divergence(policy, reference).item() == pytest.approx(2.159, abs=1e-3)
    assert (maths.reference(doubles(0.0026, 1e-3, 1e-6), relative=True).concentration0 > 1).all()


def test_mode_concentration_gives_that_mode_and_concentration():
    policy = maths.policy(doubles([math.log(3), math.log(8)]), "mode_concentration")
    assert (policy.concentration1.item(), policy.concentration0.item()) == pytest.approx((7, 3))


def test_the_clipped_loss_by_hand():
    found = maths.clipped_loss(doubles(1.5, 1.5, 0.5, 0.5).log(), doubles(2, -2, 2, -2), 0.2)
    assert found.tolist() == pytest.approx([-2.4, 3.0, -1.0, 1.6])


def test_the_predictor_lays_tokens_out_row_by_row(project):
    predictor = build("diffusion-sd3.yaml", "sampling={height: 8, width: 12}").task.predictor
    seen = []
    predictor.first.register_forward_pre_hook(lambda module, given: seen.append(given[0]))
    predictor(torch.arange(6.0).view(1, 6, 1).expand(1, 6, 32), torch.zeros(1, 16))
    assert seen[0][0, 0].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_any_schedule_follows_an_exact_velocity_and_finished_images_leave_the_batch(project, exact_velocity):
    denoiser, levels, batches = (
        build("diffusion.yaml").task.denoiser,
        [[0.3], [0.9, 0.5, 0.0], [0.6, 0.01]],
        [],
    )
    denoiser.backbone.network.register_forward_pre_hook(lambda module, given: batches.append(len(given[0])))
    noise = denoiser.noise([(0,), (1,), (2,)])
    found = denoiser.denoise(["c", "i", "c"], noise, Fixed(levels)).latents
    torch.testing.assert_close(found, IMAGE + torch.tensor([0.3, 0, 0.01]).view(3, 1, 1, 1) * (noise - IMAGE))
    assert batches == [3, 2, 1]


def test_guidance_mixes_the_velocity_and_all_that_the_policy_sees(project):
    denoiser, seen = build("diffusion.yaml", "sampling.guidance=3").task.denoiser, []

    def one_step(images, taken, sigma, prediction):
        seen.append(prediction)
        return 0 * sigma, [True]

    backbone, noise = denoiser.backbone, denoiser.noise([(0,)])
    denoiser.denoise(["c"], noise, one_step)
    none, given = (
        backbone.predict(noise, torch.ones(1), c) for c in (backbone.no_prompt(), backbone.encode(["c"]))
    )
    torch.testing.assert_close(
        seen[0], BackboneOutput(*(3 * b - 2 * a for a, b in zip(none, given, strict=True)))
    )


def test_a_constant_quality_shortens_the_runs_and_a_negative_one_lengthens_them(project):
    (project / "flat.py").write_text("def flat(images):\n    return [-1.0] * len(images)\n")
    settings = (
        "rewards=[{type: python, function: 'flat.py:flat'}]",
        "algorithm={init_alpha: 1.5, kl_coef: 0, gamma: 0.9, minibatches: 1}",
        "train={steps: 12, batch_size: 8, eval_every: null}",
        "optimizer.lr=0.01",
    )
    shifted = train("diffusion.yaml", "shifted", *settings, "algorithm.quality_shift=2")
    before, after = curve(shifted, "val")
    assert before["reward"] == pytest.approx(maths.discounted(1, 15, 0.9)) and before["quality"] == -1
    assert after["steps"] <= before["steps"] - 3 and "warning" not in said(shifted)
    negative = train("diffusion.yaml", "negative", *settings)
    assert curve(negative, "val")[-1]["steps"] >= before["steps"] + 3
    assert said(negative).count("raise algorithm.quality_shift above 1") == 1
