"""Evaluation: its decoding, its metrics, what it saves, and the choice of the best step."""

import importlib.util
import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import tiny
from tests.support.running import build, curve, load, train
from trainer import inference
from trainer.errors import InputError, RlkError
from trainer.runs.lock import Lock

PATHS = [("gpt2", True), ("llama", True), ("llama", False), ("t5", True), ("bart", True)]


def written(method):
    return [sample["completion_ids"] for sample in method.evaluate("val").samples]


@pytest.mark.parametrize(("name", "share"), PATHS)
@pytest.mark.parametrize(("beams", "least"), [(1, 0), (3, 0), (4, 2)])
def test_greedy_and_beams_find_what_transformers_finds(project, name, share, beams, least):
    evaluation = f"evaluation={{temperature: 0, beams: {beams}, max_new_tokens: 7, min_new_tokens: {least}}}"
    method = build("rloo.yaml", f"model.name=models/{name}", f"sampling.share_prefix={share}", evaluation)
    model, stops = method.policy.master, method.dataset.renderer.stop_ids
    # Makes stopping likely enough for beams to finish at different times.
    paged = method.loader.engine
    for each in (model, method.policy.module, *([paged.model.module] if paged else [])):
        each.lm_head.register_forward_hook(lambda _, __, logits: logits + (torch.arange(16) == 0) * 1.0)
    options = {"num_beams": beams, "max_new_tokens": 7, "min_new_tokens": least, "forced_eos_token_id": None}
    expected = []
    for example in method.dataset.examples["val"]:
        ids = torch.tensor([example.ids])
        found = model.generate(ids, attention_mask=torch.ones_like(ids), eos_token_id=stops, **options)
        expected.append(found[0, 1 if method.policy.is_seq2seq else ids.shape[1] :].tolist())
    assert written(method) == expected


def test_top_k_draws_among_the_likeliest_and_leaves_training_alone(project):
    method, plain = build("rloo.yaml", "evaluation={top_k: 2, temperature: 50}"), build("rloo.yaml")
    ranks = set()
    for example, ids in zip(method.dataset.examples["val"], written(method), strict=True):
        logits = method.policy.master(torch.tensor([example.ids + ids])).logits[0, len(example.ids) - 1 : -1]
        ranks |= {int((row > row[token]).sum()) for row, token in zip(logits, ids, strict=True)}
    assert ranks == {0, 1}
    assert method.step(1).samples == plain.step(1).samples


def test_a_stop_string_ends_the_text_before_it_is_scored(project):
    long = "sampling={min_new_tokens: 20, max_new_tokens: 20}"
    whole = build("rloo.yaml", long).evaluate("val").samples
    cut = build("rloo.yaml", long, "evaluation.stop=[c]", "rewards=[length]").evaluate("val").samples
    assert any("c" in sample["completion"] for sample in whole)
    for before, after in zip(whole, cut, strict=True):
        ids = before["completion_ids"]
        assert after["completion"] == before["completion"].partition("c")[0]
        assert after["reward"] == (ids.index(8) + 1 if 8 in ids else 20)


def log_prob(model, prompt, ids):
    labels = torch.tensor([[-100] * len(prompt) + ids])
    return -model(torch.tensor([prompt + ids]), labels=labels).loss.item() * len(ids)


def test_kl_and_perplexities_equal_those_from_transformers(project):
    metrics = "metrics=[kl, perplexity, {type: perplexity, of: completions, name: fluency}]"
    run = train("sft.yaml", "run", metrics)
    trained, start = (AutoModelForCausalLM.from_pretrained(path) for path in (run.export, "models/gpt2"))
    tokenizer, found = tiny.tokenizer(), run.result()["metrics"]["val"]
    own, first, references = [], [], []
    for saved in run.predictions("val", 6):
        prompt, ids = tokenizer(saved["prompt"])["input_ids"], saved["completion_ids"]
        own.append(log_prob(trained, prompt, ids))
        first.append((log_prob(start, prompt, ids), len(ids)))
        assert saved["metrics"]["kl"] == pytest.approx(own[-1] - first[-1][0], abs=1e-4)
        for answer in tokenizer(saved["references"], add_special_tokens=False)["input_ids"]:
            references.append((log_prob(trained, prompt, [*answer, tiny.EOS]), len(answer) + 1))
    nats, fluency = (-sum(p for p, _ in pairs) / sum(n for _, n in pairs) for pairs in (references, first))
    expected = {"loss": nats, "perplexity": math.exp(nats), "fluency": math.exp(fluency)}
    expected["kl"] = (sum(own) - sum(p for p, _ in first)) / len(own)
    assert {name: found["after"][name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert found["before"]["kl"] == 0


def test_kl_after_a_first_stage_is_from_that_stages_export(project):
    overrides = ("first=sft.yaml", "metrics=[kl]")
    run = train("rloo.yaml", "run", *overrides)
    found = run.result()["metrics"]["val"]
    assert found["before"]["kl"] == 0 != found["after"]["kl"]
    assert load("rloo.yaml", *overrides).evaluates_against_its_start()
    assert not load("sft.yaml", "metrics=[perplexity]").evaluates_against_its_start()
    exported = inference.open_export(load("rloo.yaml", *overrides), run, ["val"])
    assert exported.evaluate("val").metrics == pytest.approx(found["after"])


def test_a_users_metric_gives_a_figure_for_each_row_or_for_the_split(project):
    (project / "mine.py").write_text(
        "def each(prompts, **_): return [len(p) if len(p) > 1 else None for p in prompts]\n"
        "def whole(completions, log_metric): return log_metric('seen', 1) or len(completions)\n"
        "def several(references): return {'most': max(map(len, references)), 'none': float('nan')}\n"
        "def wrong(completions): return [1]\n"
    )

    def evaluated(*names):
        entries = [{"type": "python", "function": f"mine.py:{name}"} for name in names]
        return build("sft.yaml", f"metrics={json.dumps(entries)}", "sampling.batch_size=3").evaluate("val")

    report = evaluated("each", "whole", "several")
    assert {
        "each": 11 / 3,
        "whole": 4,
        "several/most": 2,
        "several/none": None,
    }.items() <= report.metrics.items()
    assert report.metrics["custom/seen"] == 1
    assert [sample["metrics"] for sample in report.samples] == [{"each": n} for n in (None, 3, 5, 3)]
    with pytest.raises(RlkError, match="the metric 'wrong' returned 1 scores for 4"):
        evaluated("wrong")


def test_several_validation_sets_and_the_best_step(project):
    data = "data={val: {near: pairs.jsonl, far: pairs-val.jsonl}, test: pairs-val.jsonl}"
    settings = (data, "optimizer={lr: 0.02, schedule: constant}", "metrics=[rouge1]", "train.steps=12")
    run = train("sft.yaml", "run", *settings, "train.best={metric: loss, mode: min, split: val.far}")
    losses = {record["step"]: record["loss"] for record in curve(run, "val.far")}
    best = min(losses, key=losses.get)
    assert list(losses) == [record["step"] for record in curve(run, "val.near")] == [0, 2, 4, 6, 8, 10, 12]
    assert [record["step"] for record in curve(run, "test")] == [0, 12]
    assert 0 < best == run.result()["exported_step"] < 12
    assert run.result()["metrics"]["test"]["after"]["loss"] == losses[best]
    exported = inference.open_export(load("sft.yaml", *settings), run, ["val.far"])
    assert exported.evaluate("val.far").metrics["loss"] == pytest.approx(losses[best])
    assert len(list(run.predictions("val.near", 4))) == 5
    assert {"rouge-score", "nltk"} <= set(Lock.read(run.lock).stages[0].environments[0].software)


def test_a_missing_library_is_reported_before_anything_loads(project, monkeypatch):
    job, real = load("sft.yaml"), importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "sacrebleu" else real(name))
    with pytest.raises(InputError, match=r"'chrf' needs the package 'sacrebleu'.*\[metrics\]"):
        job.read_data()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("metrics=[blue]", "did you mean 'bleu'"),
        ("rewards=[kl]", "unknown type 'kl'"),
        ("metrics=[length, length]", "would be called 'length'"),
        ("metrics=[{type: length, name: reward}]", "would be called 'reward'"),
        ("metrics=[{type: length, weight: 2}]", "only a reward takes"),
        ("metrics=[{type: regex, pattern: '('}]", "metrics.0.pattern: not a regular expression"),
        ("metrics=[rougeL]", "val.txt:1: no column 'references'"),
        ("rewards=[exact_match]", "prompts.txt:1: no column 'references'"),
        ("evaluation={beams: 2, temperature: 0.5}", "neither a temperature nor top_k"),
        ("evaluation.min_new_tokens=7", "at least 7 tokens and at most 6"),
        ("data.val={a/b: val.txt}", "cannot name a set"),
    ],
)
def test_bad_settings(project, override, message):
    with pytest.raises(InputError, match=message):
        load("rloo.yaml", override).read_data()


def test_a_best_step_without_its_data_is_refused_before_any_stage_starts(project):
    settings = ("first=sft.yaml", "train.best={metric: reward, split: test}")
    with pytest.raises(InputError, match=r"train\.best: the stage rloo has no data for the split 'test'"):
        train("rloo.yaml", "run", *settings)
    assert not (project / "run").exists()
