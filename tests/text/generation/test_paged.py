"""The paged engine against the simple one on the plain path, and against transformers' own forward pass."""

import weakref
from dataclasses import replace

import pytest
import torch

from tests.support import tiny
from tests.text.models.test_paths import FAMILIES
from trainer.errors import RlkError
from trainer.text.config.model import LoraSettings, TextModelSettings
from trainer.text.generation import model_runner, scheduler
from trainer.text.generation.generator import Request, SamplingParams
from trainer.text.generation.model_runner import Recorder
from trainer.text.generation.paged import EngineConfig, PagedGenerator
from trainer.text.generation.simple import SimpleGenerator
from trainer.text.kernels import load_kernels
from trainer.text.kernels.types import LogitsProcessor
from trainer.text.models.language_model import Execution, LanguageModel
from trainer.text.models.llama import LlamaTrunk
from trainer.text.models.trainable import TrainableModel
from trainer.text.types import Completion, Prompt

PARAMS = SamplingParams(LogitsProcessor((tiny.EOS,), 1.5), max_new_tokens=24)
# Prompts whose prefixes are empty, end inside a page, fill one exactly, and take several.
PROMPTS = [[1], [1, 6, 7], [1, *range(16)], [6 + n * n % 10 for n in range(37)]]
SERVED = {kind: changes for kind, changes in FAMILIES.items() if kind != "qwen3_5_text"}  # which is a hybrid
WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


def requests(params=PARAMS, group_size=3, prompts=PROMPTS):
    return [
        Request(prompt, 100 * n + member, params, n * group_size + member)
        for n, prompt in enumerate(map(Prompt, prompts))
        for member in range(group_size)
    ]


def paged(policy, sequences=64, kernels="torch", recorder=None, **config):
    if not isinstance(policy, LanguageModel):
        policy = LanguageModel(policy, Execution(shares_prefix=True))
    generator = PagedGenerator(policy, load_kernels(kernels), EngineConfig(sequences, **config), recorder)
    generator.sync_weights()
    return generator


def simple(master):
    return SimpleGenerator(LanguageModel(master, Execution()), 64)


def assert_same(found, expected):
    assert [(each.ids, each.stopped) for each in found] == [(each.ids, each.stopped) for each in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.log_probs == pytest.approx(theirs.log_probs, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [*SERVED.items(), ("qwen2", WINDOWED), ("llama", {"attention_bias": True, "mlp_bias": True})],
)
def test_every_family_draws_what_the_simple_engine_draws(kind, changes):
    master = tiny.model(kind, **changes)
    for name, weight in master.named_parameters():  # they start as zeros and ones, which would hide a fault
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(len(name)))
    generator = paged(master, 5, prefill_tokens=20)
    assert isinstance(generator.model._trunk, LlamaTrunk) == (kind in ("llama", "mistral", "qwen2", "qwen3"))
    assert_same(generator.generate_all(requests()), simple(master).generate_all(requests()))


@pytest.mark.parametrize(
    "params",
    [
        PARAMS,
        replace(PARAMS, processor=LogitsProcessor((tiny.EOS, 15), 0.8, 4, top_k=9, top_p=0.9, min_p=0.02)),
        replace(PARAMS, greedy=True),
    ],
)
def test_no_size_of_the_engine_changes_a_token(params):
    master = tiny.model("llama")
    expected = simple(master).generate_all(requests(params))
    assert params.greedy or len({len(each.ids) for each in expected}) > 3
    for sequences, config in [
        (1, {}),
        (2, {"sync_interval": 16, "prefill_tokens": 7}),
        (64, {"sync_interval": 5}),
    ]:
        assert_same(paged(master, sequences, **config).generate_all(requests(params)), expected)


def test_matrices_that_are_packed_for_a_cpu_follow_the_weights():
    master = tiny.model("llama", hidden_size=256, intermediate_size=256, initializer_range=0.05)
    policy = LanguageModel(master, Execution(shares_prefix=True))
    generator = paged(policy)
    for _ in range(2):
        assert_same(
            generator.generate_all(requests(group_size=1)),
            simple(master).generate_all(requests(group_size=1)),
        )
        master.model.layers[0].mlp.up_proj.weight.data *= -1
        policy.refresh()
        generator.sync_weights()


@pytest.mark.parametrize("recorded", [False, True])
def test_sequences_that_run_out_of_pages_are_preempted_and_draw_the_same(monkeypatch, recorded):
    master, preempted, preempt = tiny.model("llama"), [], scheduler.Scheduler._preempt
    monkeypatch.setattr(
        scheduler.Scheduler, "_preempt", lambda self, each: preempted.append(preempt(self, each))
    )
    long = requests(replace(PARAMS, processor=LogitsProcessor(()), max_new_tokens=50), 4, PROMPTS[:2])
    generator = paged(master, cache_bytes=0, recorder=Recorder(lambda step: step) if recorded else None)
    assert_same(generator.generate_all(long), simple(master).generate_all(long))
    assert generator.preemptions == len(preempted) > 0


@pytest.mark.parametrize("config", [{"prefill_tokens": 45}, {"prefill_tokens": 7, "cache_bytes": 0}])
def test_completions_that_were_begun_go_on_as_if_they_had_never_paused(config):
    master = tiny.model("qwen2", **WINDOWED)
    expected = paged(master).generate_all(requests())
    begun = [
        replace(each, begun=Completion(whole.ids[:count], whole.log_probs[:count], False))
        for each, whole in zip(requests(), expected, strict=True)
        for count in [len(whole.ids) * (each.number % 3) // 3]
    ]
    assert_same(paged(master, **config).generate_all(begun), expected)


def test_the_triton_kernels_draw_the_same_through_padded_batches(interpreter):
    master = tiny.model("qwen3", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    few = requests(replace(PARAMS, max_new_tokens=3), 2, PROMPTS[1:3])
    generator = paged(master, 3, "triton", recorder=Recorder(lambda step: step), sync_interval=2)
    assert_same(generator.generate_all(few), simple(master).generate_all(few))


def test_a_prompt_is_read_once_and_a_freed_slot_is_refilled_at_once():
    generator, fed = paged(tiny.model("llama"), 4, prefill_tokens=20), []
    generator.prepare(requests())
    generator.model.module.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: fed.append(len(ids[0]))
    )
    for request in requests():
        generator.add_request(request)
    lengths = []
    while len(lengths) < 12:
        waiting = 12 - len(lengths)
        lengths += [len(completion.ids) for _, completion in generator.step()]
        assert fed[-1] == min(4, waiting)
    assert sum(fed) == sum(len(prompt) - 1 for prompt in PROMPTS) + sum(lengths)
    assert max(fed) == 20


def test_requests_may_come_at_any_time_with_any_length_and_parameters():
    master, recorded = tiny.model("llama"), []
    generator = paged(master, 8, recorder=Recorder(lambda step: recorded.append(step) or step), max_length=30)
    late = [*requests(), *requests(replace(PARAMS, greedy=True), 1, PROMPTS[:1])]
    finished, queue = {}, list(late)
    while len(finished) < 13:
        if queue:
            for request in queue[:3]:
                generator.add_request(request)
            del queue[:3]
        finished |= generator.step()
    found = [finished[request] for request in late]
    assert_same(found, simple(master).generate_all(late))
    assert len(recorded) == 3  # at first, for the longer prompts, and for the other parameters


class Watching(Recorder):
    """A recorder whose replays are the steps themselves. It notes the size and width of each."""

    def __init__(self):
        super().__init__(lambda step: self.recorded.append(step.args[1:]) or step)
        self.recorded, self.warmed = [], []

    def _warm_up(self, step):
        self.warmed.append(step.args[1:])
        super()._warm_up(step)


def test_each_rollout_records_the_graphs_that_it_needs_and_only_the_first_warms_them_up(monkeypatch):
    monkeypatch.setattr(model_runner, "_NARROWEST_TABLE", 1)
    master, recorder = tiny.model("llama"), Watching()
    policy = LanguageModel(master, Execution(shares_prefix=True))
    generator = paged(policy, 200, recorder=recorder, max_length=1000)
    endless = replace(PARAMS, processor=LogitsProcessor(()), max_new_tokens=40)
    for rollout in (1, 2):
        generator.sync_weights()
        many = requests(endless, 17, PROMPTS[:1])
        assert_same(generator.generate_all(many), simple(master).generate_all(many))
        generator.release()
        assert recorder.recorded == [(64, 1), (64, 2), (64, 4)] * rollout
        for weight in master.parameters():
            weight.data *= 1.2
        policy.refresh()
    assert recorder.warmed == [(64, 1), (64, 2), (64, 4)]


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_nothing_is_held_after_a_release_and_the_cache_comes_after_the_weights(batch_invariant):
    policy = LanguageModel(tiny.model("llama"), Execution(shares_prefix=True))
    generator = PagedGenerator(
        policy,
        load_kernels("torch"),
        EngineConfig(8, 64, batch_invariant=batch_invariant),
        Recorder(lambda step: step),
    )
    generator.sync_weights()
    assert generator.runner is None
    generator.generate_all(requests())
    cache, copy = weakref.ref(generator.runner.cache), generator.model.module.model.layers[0].mlp.gate_up_proj
    generator.release()
    assert cache() is None and copy.weight.untyped_storage().nbytes() == 0


@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_adapters_are_merged_anew_after_each_update(kind):
    master, settings = tiny.model(kind), TextModelSettings(name="tiny", lora=LoraSettings(r=2, alpha=5))
    policy = TrainableModel(master, Execution(shares_prefix=True), settings)
    generator, before = paged(policy), None
    assert not any("lora" in name for name, _ in generator.model.module.named_parameters())
    for _ in range(2):
        for name, weight in master.named_parameters():
            weight.data += 0.1 * torch.randn_like(weight) * ("lora_B" in name)
        policy.refresh()
        generator.release()
        generator.sync_weights()
        found = generator.generate_all(requests())
        assert_same(found, simple(master).generate_all(requests()))
        assert found != before
        before = found


def test_equal_prompts_share_a_prefill():
    generator, fed = paged(tiny.model("llama")), []
    generator.prepare(requests())
    generator.model.module.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: fed.append(len(ids[0]))
    )
    one = replace(PARAMS, max_new_tokens=1)
    generator.generate_all([Request(Prompt([key, *PROMPTS[3][1:]]), 0, one) for key in (6, 7, 6)])
    assert fed == [2 * (len(PROMPTS[3]) - 1), 3]


@pytest.mark.parametrize("params", [PARAMS, replace(PARAMS, greedy=True)])
def test_nothing_is_drawn_from_logits_that_are_not_finite(params):
    master = tiny.model("llama")
    master.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RlkError, match="logits are not finite"):
        paged(master).generate_all(requests(params))
