"""The fast path, the plain path and a bare forward pass give the same numbers."""

import copy

import pytest
import torch
from transformers import BloomConfig, BloomForCausalLM

from tests.support import tiny
from tests.support.scoring import score
from trainer.engine import randomness
from trainer.text.generation.simple import sample
from trainer.text.loader import packed_attention_unsupported
from trainer.text.memory.sizing import LOGITS_AT_ONCE
from trainer.text.models.head import Distribution
from trainer.text.models.language_model import Execution, LanguageModel
from trainer.text.models.layout import pack
from trainer.text.types import Group, Prompt

# Unequal lengths, and EOS (which is also the pad id) inside a prompt and at the end of completions.
GROUPS = [
    Group(Prompt([1, 6, tiny.EOS, 7, 8]), [[9, 10, tiny.EOS], [11], [12, 13, 14, 15, 6]]),
    Group(Prompt([1]), [[tiny.EOS], [7, 7], [8, 9, 10]]),
]
WARM = Distribution([tiny.EOS], temperature=0.7)
FAMILIES = {kind: {} for kind in ("gpt2", "gpt_neox", "llama", "qwen2", "qwen3", "mistral", "phi", "phi3")}
FAMILIES["gemma2"] = {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 2.0, "sliding_window": 4}
FAMILIES["mistral"] = {"sliding_window": 3}
FAMILIES["granite"] = {"logits_scaling": 3.0}
FAMILIES["gemma3_text"] = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES["mixtral"] = {"num_local_experts": 4, "num_experts_per_tok": 2}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
FAMILIES["qwen3_5_text"] = HYBRID | {"head_dim": 32}


def one_by_one(model, groups=GROUPS):
    """Each sequence alone through the stock model, with no mask, padding or positions of ours."""
    sums = []
    for group in groups:
        for completion in group.completions:
            logits = model(torch.tensor([[*group.prompt.ids, *completion]])).logits[
                0, len(group.prompt.ids) - 1 : -1
            ]
            sums.append((logits / 0.7).log_softmax(-1)[range(len(completion)), completion].sum())
    return torch.stack(sums)


def gradient(model, log_probs):
    model.zero_grad()
    (log_probs * torch.linspace(-1, 2, len(log_probs))).sum().backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("shares_prefix", [True, False])
def test_scores_and_gradients_equal_those_of_each_sequence_alone(kind, shares_prefix):
    master = tiny.model(kind, **FAMILIES[kind])
    assert packed_attention_unsupported(master, 64) is None
    ours = score(WARM, LanguageModel(master, Execution(shares_prefix=shares_prefix)), GROUPS).sum(1)
    expected = one_by_one(master)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradient(master, ours), gradient(master, expected), atol=1e-4, rtol=1e-4)


def test_a_hybrid_recomputes_the_copies_of_a_long_prompt_and_has_the_gradient_of_each_sequence_alone():
    master = tiny.model("qwen3_5_text", **FAMILIES["qwen3_5_text"])
    groups = [Group(Prompt([1, *[7, 8, 9] * 6]), [[6 + n] * (1 + n) for n in range(5)]), GROUPS[1]]
    ours = score(WARM, LanguageModel(master, Execution(shares_prefix=True)), groups).sum(1)
    expected = one_by_one(master, groups)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradient(master, ours), gradient(master, expected), atol=1e-3, rtol=1e-4)


def test_spans_of_unlike_lengths_take_several_tiles_and_each_token_is_computed_once():
    master = tiny.model("llama")
    groups = [
        Group(Prompt([1, 6]), [[6 + (n * t) % 10 for t in range(2 + 5 * (n % 12))] for n in range(24)]),
        Group(Prompt([1, *[7] * 40]), [[8, 9]]),
    ]
    layout = pack(groups, torch.device("cpu"))
    assert len(layout.inputs["attention"]._positions) > 1
    assert layout.inputs["input_ids"].numel() == sum(
        len(g.prompt.ids) + g.predicted - len(g.completions) for g in groups
    )
    ours = score(WARM, LanguageModel(master, Execution(shares_prefix=True)), groups).sum(1)
    expected = one_by_one(master, groups)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradient(master, ours), gradient(master, expected), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_a_chunked_head_gives_the_same_gradient_and_keeps_one_chunk_of_logits(kind, monkeypatch):
    master, kept = tiny.model(kind, **FAMILIES[kind] | {"vocab_size": 101}), {}
    monkeypatch.setitem(LOGITS_AT_ONCE, "cpu", 4 * 101)

    def keep(tensor):
        if tensor.shape[1:] == (101,) and len(tensor) != 32:  # not the head's weight
            kept[tensor.data_ptr()] = len(tensor)
        return tensor

    model = LanguageModel(master, Execution(shares_prefix=True))
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        ours = score(WARM, model, GROUPS).sum(1)
    assert list(kept.values()) == [4] * (2 if kind == "gemma2" else 1)  # of 15 rows; a cap keeps its own
    expected = one_by_one(master)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradient(master, ours), gradient(master, expected), atol=1e-4, rtol=1e-4)


def test_long_rope_scores_each_sequence_as_it_does_alone():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 8}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [1.5, 4.0, 16.0, 32.0]}
    master = tiny.model("phi3", head_dim=8, rope_parameters=rope, original_max_position_embeddings=8)
    assert "above 8 tokens" in packed_attention_unsupported(master, 9)
    assert packed_attention_unsupported(master, 8) is None
    groups = [Group(Prompt([1, 6, 7]), [[8, 9], [6, 7, 8, 9] * 3])]
    torch.testing.assert_close(
        score(WARM, LanguageModel(master, Execution()), groups).sum(1), one_by_one(master, groups)
    )


def test_a_head_that_does_something_unknown_is_left_inside_its_model():
    master = tiny.model("llama")
    master.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits.abs()))
    assert "other logits" in packed_attention_unsupported(master, 20)
    torch.testing.assert_close(
        score(WARM, LanguageModel(master, Execution()), GROUPS).sum(1), one_by_one(master)
    )


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen2", "gemma2"])
def test_bf16_gives_fp32_gradients_close_to_the_exact_ones_and_follows_the_master(kind):
    master = tiny.model(kind, **FAMILIES[kind])
    expected = gradient(master, one_by_one(master))
    model = LanguageModel(master, Execution(torch.bfloat16, shares_prefix=True))
    log_probs = score(WARM, model, GROUPS).sum(1)
    found = gradient(master, log_probs)
    assert log_probs.dtype == found.dtype == torch.float32
    assert (found - expected).norm() < 0.05 * expected.norm()

    with torch.no_grad():
        score(WARM, model, GROUPS)  # this packs the weights, which must not then go stale
        for weight in master.parameters():
            weight.mul_(0.5).add_(0.02 * (weight.ndim == 1))
    model.refresh()
    for with_gradients in (False, True):
        with torch.set_grad_enabled(with_gradients):
            torch.testing.assert_close(
                score(WARM, model, GROUPS).sum(1), one_by_one(master), atol=0.1, rtol=0
            )


@pytest.mark.parametrize("kind", FAMILIES)
def test_both_decoders_draw_the_same_alone_and_left_padded_and_agree_with_the_scorer(kind):
    master = tiny.model(kind, **FAMILIES[kind])
    prompts = [group.prompt.ids for group in GROUPS] + [[1, 9, 9]]

    def draw(slots, shares_prefix):
        model = LanguageModel(master, Execution(shares_prefix=shares_prefix))
        chosen = [prompts[slot] for slot in slots]
        seeds = [randomness.seed_for(0, slot, n) for slot in slots for n in range(2)]
        decoder = model.decoder(chosen, 2, max(map(len, chosen)), 40)
        return sample(decoder, Distribution([tiny.EOS, 15], temperature=0.7), seeds, 40)

    fast = draw([0, 1, 2], True)
    ids = [completion.ids for completion in fast]
    assert len({max(len(ids[n]), len(ids[n + 1])) for n in (0, 2, 4)}) > 1, (
        "groups should finish at different times"
    )
    assert ids == [completion.ids for completion in draw([0, 1, 2], False)]
    assert ids == [completion.ids for slot in range(3) for completion in draw([slot], True)]
    scored = one_by_one(
        master, [Group(Prompt(prompt), ids[2 * n : 2 * n + 2]) for n, prompt in enumerate(prompts)]
    )
    assert [sum(completion.log_probs) for completion in fast] == pytest.approx(scored.tolist(), abs=1e-4)


def test_models_that_cannot_share_a_prefix_are_recognised():
    assert "cannot be replaced" in packed_attention_unsupported(
        BloomForCausalLM(BloomConfig(vocab_size=16)), 20
    )
    silent = tiny.model("llama", sliding_window=8)
    assert "window of 8" in packed_attention_unsupported(silent, 20)
    assert packed_attention_unsupported(silent, 8) is None
    deaf = copy.deepcopy(tiny.model("gpt2"))
    deaf.transformer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    assert "other logits" in packed_attention_unsupported(deaf, 20)
