"""Turns in the paged engine have the same bits whenever they arrive, and are not prefilled twice."""

import random
from dataclasses import replace

import pytest
import torch

from tests.support import tiny
from tests.text.generation.test_paged import PARAMS, paged, simple
from tests.text.models.test_paths import FAMILIES
from trainer.text.generation import kv_cache, model_runner
from trainer.text.generation.generator import Request
from trainer.text.generation.model_runner import Recorder
from trainer.text.types import Prompt

SYSTEM = [1, *(6 + n % 7 for n in range(18))]
PROMPTS = [SYSTEM + [7 + n] * (1 + 5 * n) for n in range(3) for _ in range(3)]
LONG = replace(PARAMS, max_new_tokens=60)


def next_turn(number, prompt, turns):
    results = ([*each.ids, *[6 + number] * (1 + 4 * n)] for n, each in enumerate(turns))
    context = Prompt([*prompt, *(token for each in results for token in each)])
    return Request(context, 10 * number + len(turns), replace(PARAMS, max_new_tokens=14), number, number)


def play(generator, order, prompts=PROMPTS, count=3):
    """Return each rollout's turns, if each comes back from its tools after a random number of steps."""
    chance, found, away = random.Random(order), [[] for _ in prompts], dict.fromkeys(range(len(prompts)), 0)
    generator.prepare([Request(Prompt(each), 0, LONG) for each in prompts])
    while any(len(turns) < count for turns in found):
        away = {number: steps - 1 for number, steps in away.items()}
        for number in [number for number, steps in away.items() if steps < 0]:
            generator.add_request(next_turn(number, prompts[number], found[number]))
            del away[number]
        for request, completion in generator.step():
            found[request.number].append(completion)
            if len(found[request.number]) < count:
                away[request.number] = chance.randrange(12) if order else 0
            else:
                generator.end(request.number)
    generator.release()
    generator.sync_weights()
    return found


@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("gemma2", FAMILIES["gemma2"])])
def test_no_order_of_arrival_and_no_lack_of_pages_changes_a_bit(kind, changes, monkeypatch):
    master, swaps, read = tiny.model(kind, max_position_embeddings=128, **changes), [], kv_cache.read_pages
    monkeypatch.setattr(model_runner, "read_pages", lambda *given: swaps.append(1) or read(*given))
    expected = play(paged(master, 6), 0)
    assert play(paged(master, 6), 1) == play(paged(master, 6, sync_interval=4), 2) == expected
    swaps.clear()
    assert play(paged(master, 6, cache_bytes=1), 3) == expected and swaps

    turns = [next_turn(n, PROMPTS[n], own[:count]) for n, own in enumerate(expected) for count in range(3)]
    anew = simple(master).generate_all([replace(each, conversation=None, number=0) for each in turns])
    for ours, theirs in zip((each for own in expected for each in own), anew, strict=True):
        assert ours.ids == theirs.ids and ours.log_probs == pytest.approx(theirs.log_probs, abs=1e-4)


def test_running_turns_that_outgrow_the_cache_are_swapped_and_keep_their_bits():
    master, params = (
        tiny.model("llama", max_position_embeddings=128),
        replace(LONG, processor=replace(LONG.processor, stop_ids=())),
    )

    def run(**config):
        requests = [Request(Prompt([1, 6]), n, params, n, conversation=n) for n in range(4)]
        return paged(master, 4, **config).generate_all(requests)

    assert run(cache_bytes=1) == run()


def test_a_turn_that_rewrites_its_history_draws_as_a_new_conversation_does():
    master = tiny.model("llama", max_position_embeddings=128)
    first, second = (Request(Prompt(PROMPTS[n]), n, PARAMS, conversation=0) for n in (6, 0))
    generator = paged(master, 2)
    generator.generate_all([first])
    assert generator.generate_all([second])[0].ids == simple(master).generate_all([second])[0].ids


def test_a_shared_prefix_and_earlier_turns_are_prefilled_once():
    generator, fed = paged(tiny.model("llama", max_position_embeddings=128), 16), []
    prefill = kv_cache.PrefillAttention.__init__

    def count(self, cache, chunk, kernels):
        fed.extend(len(positions) for _, positions in chunk)
        prefill(self, cache, chunk, kernels)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kv_cache.PrefillAttention, "__init__", count)
        play(generator, 1)
    prompts = 16 + sum(len(prompt) - 1 - 16 for prompt in PROMPTS[::3])
    # A result of 1 token and one of 5, each after the two tokens that end the turn before, less its last.
    assert sum(fed) == prompts + len(PROMPTS) * (2 + 6)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wide_matrices_on_two_threads_keep_their_bits_too(dtype):
    """These take oneDNN's packed products, and are shared out among the threads."""
    from trainer.text.models.language_model import Execution, LanguageModel

    sizes = {"hidden_size": 256, "intermediate_size": 300, "num_hidden_layers": 1}
    master, threads = tiny.model("llama", max_position_embeddings=128, **sizes), torch.get_num_threads()
    generator = paged(LanguageModel(master, Execution(dtype, shares_prefix=True)), 5)
    torch.set_num_threads(2)
    try:
        assert play(generator, 0, PROMPTS[2:7], 2) == play(generator, 1, PROMPTS[2:7], 2)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.long
def test_the_triton_kernels_keep_their_bits_through_recorded_steps(interpreter):
    master = tiny.model(
        "qwen3",
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=128,
    )
    generator = paged(
        master, 3, "triton", recorder=Recorder(lambda step: step), sync_interval=2, max_length=100
    )
    found = play(generator, 0, PROMPTS[2:5], 2)
    assert play(generator, 1, PROMPTS[2:5], 2) == found
    plain = play(paged(master, 3), 0, PROMPTS[2:5], 2)
    assert [[each.ids for each in own] for own in found] == [[each.ids for each in own] for own in plain]
