"""The fast path, the plain path and a bare forward pass give the same numbers."""

import copy

import pytest
import torch

from tests.support import tiny
from trainer.engine import randomness
from trainer.text.distribution import Distribution
from trainer.text.layout import Group
from trainer.text.model import LanguageModel, why_not_shared
from trainer.text.sampling import sample

# Unequal lengths, and EOS (which is also the pad id) inside a prompt and at the end of completions.
GROUPS = [
    Group([1, 6, tiny.EOS, 7, 8], [[9, 10, tiny.EOS], [11], [12, 13, 14, 15, 6]]),
    Group([1], [[tiny.EOS], [7, 7], [8, 9, 10]]),
]
WARM = Distribution([tiny.EOS], temperature=0.7)
FAMILIES = {kind: {} for kind in ("gpt2", "gpt_neox", "llama", "qwen2", "qwen3", "mistral", "phi", "phi3")}
FAMILIES["gemma2"] = {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 2.0, "sliding_window": 64}
FAMILIES["mixtral"] = {"num_local_experts": 4, "num_experts_per_tok": 2}


def one_by_one(model, groups=GROUPS):
    """Each sequence alone through the stock model, with no mask, padding or positions of ours."""
    sums = []
    for group in groups:
        for completion in group.completions:
            logits = model(torch.tensor([[*group.prompt, *completion]])).logits[0, len(group.prompt) - 1 : -1]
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
    assert why_not_shared(master, 64) is None
    ours = WARM.score(LanguageModel(master, torch.float32, shares_prefix=shares_prefix), GROUPS).sum(1)
    expected = one_by_one(master)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradient(master, ours), gradient(master, expected), atol=1e-4, rtol=1e-4)


def test_a_group_too_long_for_one_row_is_split_and_scores_the_same():
    master = tiny.model("llama")
    groups = [Group([1, 6], [[6 + (n * t) % 10 for t in range(50)] for n in range(12)])]
    ours = WARM.score(LanguageModel(master, torch.float32, shares_prefix=True), groups).sum(1)
    torch.testing.assert_close(ours, one_by_one(master, groups))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_bf16_gives_fp32_gradients_close_to_the_exact_ones_and_follows_the_master(kind):
    master = tiny.model(kind)
    expected = gradient(master, one_by_one(master))
    model = LanguageModel(master, torch.bfloat16, shares_prefix=True)
    log_probs = WARM.score(model, GROUPS).sum(1)
    found = gradient(master, log_probs)
    assert log_probs.dtype == found.dtype == torch.float32
    assert (found - expected).norm() < 0.05 * expected.norm()

    with torch.no_grad():
        master.get_output_embeddings().weight.mul_(0.5)
    model.refresh()
    torch.testing.assert_close(WARM.score(model, GROUPS).sum(1), one_by_one(master), atol=0.1, rtol=0)


@pytest.mark.parametrize("kind", FAMILIES)
def test_both_decoders_draw_the_same_alone_and_left_padded_and_agree_with_the_scorer(kind):
    master = tiny.model(kind, **FAMILIES[kind])
    prompts = [group.prompt for group in GROUPS] + [[1, 9, 9]]

    def draw(slots, shares_prefix):
        model = LanguageModel(master, torch.float32, shares_prefix=shares_prefix)
        chosen = [prompts[slot] for slot in slots]
        generators = [randomness.generator(0, slot, n) for slot in slots for n in range(2)]
        decoder = model.decoder(chosen, 2, max(map(len, chosen)), 40)
        return sample(decoder, Distribution([tiny.EOS, 15], temperature=0.7), generators, 2, 40)

    fast = draw([0, 1, 2], True)
    ids = [completion.ids for completion in fast]
    assert len({max(len(ids[n]), len(ids[n + 1])) for n in (0, 2, 4)}) > 1, (
        "groups should finish at different times"
    )
    assert ids == [completion.ids for completion in draw([0, 1, 2], False)]
    assert ids == [completion.ids for slot in range(3) for completion in draw([slot], True)]
    scored = one_by_one(master, [Group(prompt, ids[2 * n : 2 * n + 2]) for n, prompt in enumerate(prompts)])
    assert [sum(completion.log_probs) for completion in fast] == pytest.approx(scored.tolist(), abs=1e-4)


def test_models_that_cannot_share_a_prefix_are_recognised():
    assert "window of 8" in why_not_shared(tiny.model("mistral", sliding_window=8), 20)
    assert why_not_shared(tiny.model("mistral", sliding_window=32), 20) is None
    deaf = copy.deepcopy(tiny.model("gpt2"))
    deaf.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    assert "other logits" in why_not_shared(deaf, 20)
