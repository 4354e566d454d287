"""All that rlk relies on in a server, asked of the stand-in and, in `make test-vllm`, of a real vLLM."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.running import build
from tests.support.scoring import score
from trainer.engine.method import ServerError
from trainer.spec.cluster import Servers
from trainer.text.generation.generator import Request, StopStrings
from trainer.text.generation.vllm.keepers import local_servers
from trainer.text.models.head import Distribution
from trainer.text.types import Group, Prompt

PROMPT = [1, 7, 8, 9]
KINDS = [
    pytest.param(("stand-in", "null"), id="stand-in"),
    pytest.param(("stand-in", "{r: 4}"), id="stand-in, LoRA", marks=pytest.mark.vllm),
    pytest.param(("real", "null"), id="real", marks=pytest.mark.vllm),
    pytest.param(("real", "{r: 4}"), id="real, LoRA", marks=pytest.mark.vllm),
]


@pytest.fixture(scope="module", params=KINDS)
def method(request, tmp_path_factory, tiny_models, stand_in_command):
    """RLOO on a server that rlk has started. The model's embeddings are tied, and vLLM needs heads of 64."""
    kind, lora = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tiny.write_project(tmp_path_factory.mktemp("vllm") / "project", tiny_models))
        Path("logs").mkdir()
        sizes = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "initializer_range": 0.05}
        tiny.save(tiny.model("llama", **sizes, tie_word_embeddings=True), Path("wide"))
        patch.setenv("RLK_VLLM", stand_in_command if kind == "stand-in" else os.environ["RLK_VLLM"])
        with local_servers(Servers(1), []) as variables:
            for name, value in variables.items():
                patch.setenv(name, value)
            settings = [f"model={{name: wide, lora: {lora}}}", "sampling={engine: vllm, max_new_tokens: 12}"]
            built = build("rloo.yaml", *settings, "optimizer={lr: 0.003, schedule: constant}")
            yield built
            built.close()


def draw(method, seeds=range(8), prompt=PROMPT, processor=None, **changes):
    params = method.loader.sampling
    params = replace(params, processor=replace(params.processor, **processor or {}), **changes)
    method.loader.engine.sync_weights()
    return method.loader.engine.generate_all(
        [Request(Prompt(prompt), seed, params) for seed in seeds]
    ), params


def test_its_log_probabilities_are_the_trainers_and_a_stop_token_is_kept(method):
    endings = set()
    for processor in ({}, {"top_k": 5, "top_p": 0.8}, {"min_p": 0.3, "top_k": 6}, {"min_new_tokens": 5}):
        drawn, params = draw(method, processor=processor)
        group = Group(Prompt(PROMPT), [each.ids for each in drawn])
        for each, row in zip(
            drawn, score(Distribution.of(params.processor), method.policy, [group]), strict=True
        ):
            assert each.log_probs == pytest.approx(row[: len(each.ids)].tolist(), abs=1e-4), processor
            stops = [n for n, token in enumerate(each.ids) if token in params.processor.stop_ids]
            assert stops == [len(each.ids) - 1] * each.stopped and (each.stopped or len(each.ids) == 12)
            assert min(stops, default=12) >= params.processor.min_new_tokens
            endings.add(each.stopped)
    assert endings == {True, False}


def test_a_seed_gives_the_same_completion_alone_and_among_others(method):
    together, _ = draw(method, [2**63 - 1, *range(15)])
    (alone,), _ = draw(method, [2**63 - 1])
    assert alone == together[0] and len({tuple(each.ids) for each in together}) > 8


def test_greedy_takes_the_likeliest_tokens(method):
    (each,), _ = draw(method, [3], greedy=True)
    assert method.policy.predict([Group(Prompt(PROMPT), [each.ids])]).logits.argmax(-1).tolist() == each.ids


def test_a_stop_string_ends_a_completion_with_its_token(method):
    free, _ = draw(method)
    stopped, _ = draw(method, stop=StopStrings(["c"], method.dataset.renderer))
    c = tiny.WORDS.index("c")
    assert any(c in each.ids[:-1] for each in free)
    assert [each.ids for each in stopped] == [
        e.ids[: e.ids.index(c) + 1] if c in e.ids else e.ids for e in free
    ]


def test_each_update_reaches_it(method):
    before, _ = draw(method)
    for step in (1, 2, 3):
        metrics = method.step(step).metrics
        assert metrics["sampler_gap"] < 1e-4 and metrics["importance_weight"] == pytest.approx(1, abs=1e-4)
    after, _ = draw(method)
    assert abs(before[0].log_probs[0] - after[0].log_probs[0]) > 1e-2
    assert sum(each.is_dir() for each in Path("control/vllm").glob("*/*")) == 1 + bool(method.job.model.lora)


def test_a_completion_that_its_context_cuts_short_is_named(method):
    prompt = [1] + [7] * (method.longest - 3)
    with pytest.raises(ServerError, match=r"at its context limit, after .* and 2 of 12 new ones"):
        draw(method, [0], prompt, {"min_new_tokens": 2})
    with pytest.raises(
        ServerError, match="the vLLM server 0 cannot be used: it answered /v1/completions with 400"
    ):
        draw(method, [0], prompt * 2)
