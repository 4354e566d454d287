"""Drafts change how many passes a rollout takes, and none of its tokens."""

import random
from dataclasses import replace
from itertools import islice

import pytest
import torch

from tests.support import tiny
from tests.text.generation.test_paged import PARAMS, PROMPTS, WINDOWED, assert_same, paged, requests
from trainer.text.generation import drafts, paged as engine
from trainer.text.generation.drafts import DraftCosts, NgramDrafter
from trainer.text.generation.generator import Request
from trainer.text.generation.model_runner import Recorder
from trainer.text.generation.scheduler import Sequence, prefix_of
from trainer.text.kernels import plain
from trainer.text.kernels.types import LogitsProcessor
from trainer.text.types import Prompt

ENDLESS = replace(PARAMS, processor=LogitsProcessor((), 1.5), max_new_tokens=40)


def draft_with(monkeypatch, expected=None, asked=()):
    """Draft what each request is known to draw, or else at random, always with full confidence."""
    known, draws = (
        {each.seed: own.ids for each, own in zip(asked, expected or (), strict=True)},
        random.Random(0),
    )

    def propose(self, sequence, alone):
        yield from ((each, 1.0) for each in known.get(sequence.request.seed, [])[len(sequence.ids) :])
        while True:
            yield draws.randrange(16), 1.0

    monkeypatch.setattr(NgramDrafter, "propose", propose)


@pytest.mark.parametrize(
    ("kind", "changes", "params", "config"),
    [
        ("llama", {}, PARAMS, {}),
        ("gpt2", {}, replace(PARAMS, greedy=True), {"sync_interval": 16}),
        ("qwen2", WINDOWED, replace(PARAMS, processor=LogitsProcessor((tiny.EOS, 15), 0.8, 4, top_k=9)), {}),
        ("llama", {}, ENDLESS, {"cache_bytes": 0}),
        ("llama", {}, PARAMS, {"batch_invariant": True}),
    ],
)
def test_the_tokens_are_the_same_with_no_drafter_ours_a_perfect_one_and_a_random_one(
    monkeypatch, kind, changes, params, config
):
    master, asked = tiny.model(kind, **changes), requests(params, 2)
    without = paged(master, 8, **config)
    expected = without.generate_all(asked)
    assert_same(paged(master, 8, draft_tokens=3, **config).generate_all(asked), expected)
    draft_with(monkeypatch)
    assert_same(paged(master, 8, draft_tokens=3, **config).generate_all(asked), expected)
    draft_with(monkeypatch, expected, asked)
    generator = paged(master, 8, draft_tokens=3, **config)
    assert_same(generator.generate_all(asked), expected)
    if "cache_bytes" not in config:
        assert generator.decode_steps == -(-max(len(each.ids) for each in expected) // 4)


def test_the_triton_kernels_verify_drafts_in_a_recorded_step(interpreter, monkeypatch):
    master = tiny.model("qwen3", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    asked = requests(replace(ENDLESS, max_new_tokens=4), 1, [list(range(1, 16))])  # it crosses a page's end
    expected = paged(master).generate_all(asked)
    draft_with(monkeypatch, expected, asked)
    monkeypatch.setattr(engine, "ROWS_WITH_DRAFTS", 4)
    generator = paged(master, 1, "triton", Recorder(lambda step: step), draft_tokens=3)
    assert_same(generator.generate_all(asked), expected)
    assert generator.decode_steps == 1


def test_with_fixed_rows_a_sequence_has_the_same_bits_beside_any_others():
    master, asked = tiny.model("llama"), requests(ENDLESS, 2)
    generator = paged(master, 4, draft_tokens=2, batch_invariant=True)
    together = generator.generate_all(asked)
    assert generator.decode_steps < 2 * 40
    for each, expected in list(zip(asked, together, strict=True))[1::3]:
        assert paged(master, 4, draft_tokens=2, batch_invariant=True).generate_all([each]) == [expected]


def test_a_batch_drafts_alike_whatever_batch_came_before_it():
    master, asked = tiny.model("llama"), requests(ENDLESS, 4, PROMPTS[1:2])
    first, later = paged(master, 2, draft_tokens=2), paged(master, 2, draft_tokens=2)
    later.generate_all(asked[2:])
    later.decode_steps = 0
    assert later.generate_all(asked[:2]) == first.generate_all(asked[:2])
    assert later.decode_steps == first.decode_steps < 40


def test_auto_waits_for_few_sequences_and_gives_up_on_drafts_that_fail(monkeypatch):
    master, costs, rows = tiny.model("llama"), DraftCosts(row=1 / 16, host=0.01), []
    monkeypatch.setattr(DraftCosts, "of", lambda *_, **__: costs)

    def run(asked):
        generator = paged(master, 16, draft_tokens="auto")
        generator.model.module.get_input_embeddings().register_forward_pre_hook(
            lambda _, ids: rows.append(len(ids[0]))
        )
        generator.prepare(asked)
        rows.clear()
        return generator.generate_all(asked), generator.decode_steps

    many, few = (requests(replace(ENDLESS, max_new_tokens=60), count, PROMPTS[:1]) for count in (9, 2))
    expected = paged(master).generate_all(many)
    draft_with(monkeypatch, expected, many)
    assert run(many)[1] == 60 and run(few)[1] == 13
    monkeypatch.setattr(NgramDrafter, "propose", lambda *_, **__: iter([(0, 1.0)] * 4))
    found, _ = run(few)
    assert_same(found, expected[:2])
    spent = sum(1 + count * costs.row + 2 * costs.host * (count > 2) for count in rows)
    assert 10 in rows and spent / (60 * (1 + 2 * costs.row)) < 1.03


def test_a_draft_follows_the_longest_match_in_the_prompt_or_the_group():
    def sequence(*ids):
        request = Request(Prompt([1, 2, 3, 4, 9, 3, 5, 1]), 0, replace(PARAMS, greedy=True))
        return Sequence(request, prefix_of(request), ids=list(ids))

    drafter, ours, sibling = NgramDrafter(16), sequence(2, 3), sequence(7, 8, 10)
    drafter.join(ours, alone=False)
    drafter.join(sibling, alone=False)
    # 1 2 3 has 4 votes for 4. The sibling's text begins with the prompt's end, so 3 alone has 1 for 4 and 2
    # for 5. Any other token has 8.
    found = list(islice(drafter.propose(ours, alone=False), 2))
    assert found == [(4, pytest.approx(5 / 15)), (9, pytest.approx(5 / 15 * 10 / 18))]
    ours.ids.append(7)
    assert [token for token, _ in drafter.propose(ours, alone=False)] == [8, 10]
    drafter.join(ours, alone=True)
    assert not list(drafter.propose(ours, alone=True))


def test_the_drafter_reads_the_noise_that_the_sampler_draws_with():
    noise = plain.exponential_noise(torch.tensor([2**62 + 5]), torch.tensor([7]), 16).flatten()
    assert [drafts.exponential(2**62 + 5, 7 * 8 + n) for n in range(8)] == pytest.approx(noise.tolist())
