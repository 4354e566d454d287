import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import GenerationConfig

from tests.support import tiny
from tests.support.running import build
from trainer.errors import InputError
from trainer.text.kernels.plain import draw


def completions(method, group_size, step=1):
    return [each.completion for each in method.sample(step, group_size)]


def test_draws_follow_the_softmax_and_never_take_a_forbidden_token():
    scores = torch.tensor([1.0, -torch.inf, 0.0, 2.0, -1.0, 0.5, -torch.inf])
    noise = torch.from_numpy(np.random.default_rng(0).standard_exponential((40_000, 2, 3), np.float32))
    tokens, log_probs = draw(scores.expand(40_000, -1), noise)
    counts = torch.bincount(tokens, minlength=7)
    torch.testing.assert_close(counts / 40_000, scores.softmax(0), atol=0.007, rtol=0)
    assert counts[1] == counts[6] == 0
    torch.testing.assert_close(log_probs, scores.log_softmax(0)[tokens])


def test_the_models_generation_defaults_are_ignored_but_for_stop_ids(project):
    defaults = GenerationConfig(do_sample=True, top_k=1, repetition_penalty=5.0, eos_token_id=[tiny.EOS, 15])
    defaults.save_pretrained("models/gpt2")
    Path("prompts.txt").write_text("a b\n")
    method = build("rloo.yaml", "sampling={max_new_tokens: 1, temperature: 1}", "train.batch_size=1")
    counts = Counter(completion.ids[0] for completion in completions(method, 5000))
    expected = method.policy.master(torch.tensor([[tiny.BOS, 6, 7]])).logits[0, -1].softmax(0)
    assert [counts[token] / 5000 for token in range(16)] == pytest.approx(expected.tolist(), abs=0.02)
    assert method.dataset.renderer.stop_ids == [tiny.EOS, tiny.END_OF_TURN, 15]


def test_a_completion_ends_at_its_first_stop_token_or_is_marked_as_cut(project):
    drawn = completions(build("rloo.yaml", "sampling.temperature=3"), 40)
    stops = {tiny.EOS, tiny.END_OF_TURN}
    assert {completion.ids[-1] for completion in drawn if completion.stopped} == stops
    assert not any(stops & set(completion.ids[:-1]) for completion in drawn)
    cut = [completion for completion in drawn if not completion.stopped]
    assert cut and all(len(completion.ids) == 6 and completion.ids[-1] not in stops for completion in cut)


def test_min_new_tokens_holds_in_sampling_and_in_scoring(project):
    method = build("rloo.yaml", "sampling={min_new_tokens: 3, temperature: 3}", "algorithm.k=30")
    assert min(len(completion.ids) for completion in completions(method, 30)) == 4
    assert method.step(1).metrics["sampler_gap"] < 1e-5


def test_noise_differs_between_siblings_slots_and_steps_but_not_with_the_decode_batch(project):
    Path("prompts.txt").write_text("a\n")
    settings = ["rloo.yaml", "sampling={min_new_tokens: 6, temperature: 3}"]
    method = build(*settings)
    drawn = [tuple(completion.ids) for step in (1, 2) for completion in completions(method, 3, step)]
    assert len(set(drawn)) == 12
    assert [tuple(c.ids) for c in completions(build(*settings, "sampling.batch_size=1"), 3)] == drawn[:6]


def test_a_method_can_have_the_greedy_completions_of_its_steps_prompts(project):
    method = build("rloo.yaml", "model.name=models/llama")
    sampled, greedy = method.sample(1, 1), method.sample(1, 1, greedy=True)
    assert [each.prompt_ids for each in greedy] == [each.prompt_ids for each in sampled]
    for each in greedy:
        logits = method.policy.master(torch.tensor([[*each.prompt_ids, *each.completion_ids]])).logits
        assert logits[0, len(each.prompt_ids) - 1 : -1].argmax(-1).tolist() == each.completion_ids


def test_plain_and_chat_prompts_each_begin_with_one_bos(project):
    Path("chat.jsonl").write_text(json.dumps({"prompt": [{"role": "user", "content": "a b"}]}))
    Path("plain.txt").write_text("a b")
    examples = build("rloo.yaml", "data={train: chat.jsonl, val: plain.txt}").dataset.examples
    assert [tiny.WORDS[i] for i in examples["train"][0].ids] == [
        "<bos>",
        "<user>",
        "a",
        "b",
        "<end>",
        "<assistant>",
    ]
    assert [tiny.WORDS[i] for i in examples["val"][0].ids] == ["<bos>", "a", "b"]


def test_a_prompt_is_never_cut_silently(project):
    Path("prompts.txt").write_text("a\n" + "b " * 60)
    with pytest.raises(InputError, match=r"prompts\.txt:2: 61 prompt tokens and 6 new ones exceed the 64"):
        build("rloo.yaml")
