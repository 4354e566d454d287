import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parameters_to_vector

from tests.support.running import build
from trainer.engine.method import StopRequestedError
from trainer.errors import RlkError
from trainer.methods.actor_critic import maths
from trainer.methods.actor_critic.method import Experience


def batch_of(method):
    episodes = method.roll_out(1)
    (log_probs, values, _, _) = method.compute_old_logprobs(episodes)
    return Experience(episodes, log_probs, values, torch.randn_like(values), values)


@pytest.mark.parametrize("model", ["gpt2", "llama", "t5", "bart"])
def test_fisher_product_is_the_hessian_of_the_kl(project, model):
    settings = (f"model.name=models/{model}", "train.batch_size=3")
    method = build("trpo.yaml", *settings, micro_batch_size=2)
    batch, vector = batch_of(method), torch.randn_like(method.flat.gradient)
    with sdpa_kernel(SDPBackend.MATH):  # the others have no second derivative
        logits = method.policy.predict(batch.groups).logits
    scores = method.distribution.scores(logits, batch.tokens.offsets)
    scores, weights = scores.clamp(min=-1e4), list(method.policy.master.parameters())
    kl = maths.exact_kl(scores, scores.detach()).mean()
    slope = torch.cat([part.flatten() for part in torch.autograd.grad(kl, weights, create_graph=True)])
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(slope @ vector, weights)])
    found = method.fisher_product(batch, vector) - 0.1 * vector
    assert (found - expected).norm() < 1e-4 * expected.norm()
    rough = build("trpo.yaml", *settings, dtype="bf16").fisher_product(batch, vector) - 0.1 * vector
    assert (rough - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("critic", ["separate", "shared"])
def test_failed_line_search_restores_the_policy_and_the_critic_still_learns(project, monkeypatch, critic):
    method = build("trpo.yaml", f"algorithm.critic={critic}", "algorithm.line_search_steps=3")
    before, tried = method.flat.read(), []

    def too_far(*_):
        tried.append((method.flat.read() - before).norm().item())
        return 1.0, 1.0

    monkeypatch.setattr(method, "_try", too_far)
    assert method.step(1).metrics["step_fraction"] == 0
    assert [length / tried[0] for length in tried] == pytest.approx([1, 0.8, 0.64], rel=1e-3)
    assert torch.equal(parameters_to_vector(method.policy.master.parameters()), before)
    assert method.critic.head.any()


def test_full_step_is_sized_to_the_trust_region(project):
    """In a region small enough for the KL to be quadratic, and with next to no damping."""
    metrics = build("trpo.yaml", "algorithm.max_kl=1e-4", "algorithm.damping=1e-6").step(1).metrics
    assert metrics["step_fraction"] >= 0.8
    assert metrics["step_kl"] == pytest.approx(1e-4 * metrics["step_fraction"] ** 2, rel=0.05)
    assert metrics["gain"] > 0


def test_no_gradient_is_no_step_and_a_broken_one_is_an_error(project):
    method = build("trpo.yaml")
    batch, before = batch_of(method), method.flat.read()
    batch.advantages.zero_()
    assert method.update(batch, 1)["step_fraction"] == 0
    batch.advantages.fill_(torch.nan)
    with pytest.raises(RlkError, match="step 2: the policy gradient's norm is nan"):
        method.update(batch, 2)
    assert torch.equal(method.flat.read(), before)


def test_stop_during_the_solve_changes_no_state(project):
    method = build("trpo.yaml")
    before = {
        name: {k: v.clone() for k, v in part.state_dict().items()} for name, part in method.parts.items()
    }
    method.context.stop_requested = lambda: bool(method.flat.gradient.any())
    with pytest.raises(StopRequestedError):
        method.step(1)
    after = {name: dict(part.state_dict()) for name, part in method.parts.items()}
    torch.testing.assert_close(after, before, rtol=0, atol=0)
