"""Mixtures of experts: the routes that the paged engine records, their replay, and rows that stay apart."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import tiny
from tests.support.running import build
from trainer.text.generation.experts import dense_experts
from trainer.text.generation.generator import Request, SamplingParams
from trainer.text.generation.paged import EngineConfig, PagedGenerator
from trainer.text.kernels import load_kernels
from trainer.text.kernels.types import LogitsProcessor
from trainer.text.models.language_model import Execution, LanguageModel
from trainer.text.models.parts import recompute_blocks
from trainer.text.models.routing import mixtures_of
from trainer.text.types import Group, Prompt, sampler_gap

DEEPSEEK = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
KINDS = {
    "qwen3_moe": {"moe_intermediate_size": 16, "num_experts": 8},
    "mixtral": {"num_local_experts": 8},
    "glm4_moe": DEEPSEEK | {"moe_intermediate_size": 16},  # it chooses among groups, and has a dense block
}
PARAMS = SamplingParams(LogitsProcessor((3,)), 20, records_routes=True)
PROMPTS = [[5, 6, 7] * 6, [5, 6, 7] * 6, [9]]


def mixture(kind="qwen3_moe", **changes):
    model = tiny.model(kind, num_experts_per_tok=2, **KINDS.get(kind, {}) | changes)
    torch.manual_seed(0)
    for layer in mixtures_of(model).values():
        for weight in layer.parameters():
            weight.data.normal_(0, 0.3)
    return model


def drawn_by(policy, numbers=range(3), **config):
    engine = PagedGenerator(policy, load_kernels("torch"), EngineConfig(4, records_routes=True, **config))
    engine.sync_weights()
    return engine.generate_all([Request(Prompt(PROMPTS[n]), n + 1, PARAMS, n) for n in numbers])


def chosen_by(model, work):
    """Return the experts that each mixture is given during some work, as [N, mixtures, top_k]."""
    found = []
    hooks = [
        each.experts.register_forward_pre_hook(lambda _, args: found.append(args[1]))
        for each in mixtures_of(model).values()
    ]
    work()
    for each in hooks:
        each.remove()
    return torch.stack(found, 1).numpy()


@pytest.mark.parametrize(
    "config",
    [{}, {"sync_interval": 8}, {"draft_tokens": 3}, {"cache_bytes": 1, "batch_invariant": True}],
    ids=str,
)
def test_the_recorded_routes_are_those_of_transformers_own_pass(config):
    model = mixture()
    for prompt, each in zip(
        PROMPTS, drawn_by(LanguageModel(model, Execution(shares_prefix=True)), **config), strict=True
    ):
        ids = torch.tensor([prompt + each.ids[:-1]])
        assert each.routes.dtype == np.int8
        np.testing.assert_array_equal(each.routes, chosen_by(model, lambda ids=ids: model(ids)))


@pytest.mark.parametrize("kind", KINDS)
def test_replaying_a_models_own_routes_changes_no_logit_or_gradient_and_other_routes_are_taken(kind):
    policy = LanguageModel(mixture(kind), Execution(shares_prefix=True))
    drawn, policy.replays_routes = drawn_by(policy, batch_invariant=True)[:2], True
    group = Group(Prompt(PROMPTS[0]), [each.ids for each in drawn])

    def logits_and_gradient(model, routes):
        logits = model.predict([replace(group, routes=routes)]).logits
        return logits, torch.autograd.grad(logits.sin().sum(), list(model.master.parameters()))

    own = [each.routes for each in drawn]
    expected = logits_and_gradient(policy, None)
    torch.testing.assert_close(logits_and_gradient(policy, own), expected)
    torch.testing.assert_close(logits_and_gradient(policy, [None, own[1]]), expected)

    other = [(each + 1) % 8 for each in own]
    moved, blocks = logits_and_gradient(policy, other), list(mixtures_of(policy.module))
    taken = chosen_by(policy.module, lambda: policy.predict([replace(group, routes=other)]))
    np.testing.assert_array_equal(taken, np.concatenate([other[0], other[1][len(PROMPTS[0]) :]])[:, blocks])
    assert not torch.allclose(moved[0], expected[0], atol=1e-3)
    padded = LanguageModel(policy.master, Execution())
    padded.replays_routes = True
    recompute_blocks(padded.module)
    torch.testing.assert_close(logits_and_gradient(padded, other), moved, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_with_fixed_rows_a_sequence_has_the_same_bits_alone_and_the_tokens_of_the_usual_experts(kind):
    policy = LanguageModel(mixture(kind), Execution(shares_prefix=True))
    together = drawn_by(policy, batch_invariant=True)
    assert together == [drawn_by(policy, [n], batch_invariant=True)[0] for n in range(3)]
    for dense, usual in zip(together, drawn_by(policy), strict=True):
        assert dense.ids == usual.ids and dense.log_probs == pytest.approx(usual.log_probs, abs=1e-4)


def test_dense_experts_with_biases_and_transposed_weights_equal_transformers_own():
    layer, x = mixtures_of(mixture("gpt_oss", num_local_experts=8))[0], torch.randn(5, 32)
    _, weights, chosen = layer.router(x)
    torch.testing.assert_close(
        dense_experts(layer.experts, x, chosen, weights), layer.experts(x, chosen, weights)
    )


def test_in_bf16_replay_brings_the_trainer_nearer_to_the_sampler_and_leaves_the_reference_alone(project):
    tiny.save(
        mixture(num_hidden_layers=6, hidden_size=64, num_experts=32),
        Path("models/mixture"),
    )
    settings = "model={name: models/mixture, lora: {r: 2}}", "sampling={max_new_tokens: 24, ignore_eos: true}"
    # An exact run's sampler has other kernels than its trainer, as any has on a GPU.
    settings += ("train.exact=true",)
    gaps, references = [], []
    for replays in ("true", "false"):
        method = build("rloo.yaml", *settings, f"sampling.routing_replay={replays}", dtype="bf16")
        drawn = method.sample(1, 8)
        for each, found in zip(drawn, method.learner.logprobs(method.policy, drawn), strict=True):
            each.old_logprobs = found
        gaps.append(sampler_gap(drawn))
        references.append([each.full for each in method.learner.logprobs(method.load_reference(), drawn)])
    assert gaps[0] < 0.6 * gaps[1]
    torch.testing.assert_close(*references, atol=0, rtol=0)
    assert method.context.settled["model.experts_implementation"] == "grouped_mm"
