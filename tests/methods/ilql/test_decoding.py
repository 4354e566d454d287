import json
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from tests.support import tiny
from tests.support.running import build, load, train
from trainer import inference
from trainer.errors import InputError
from trainer.launch import hub
from trainer.text.types import Group

A, B, C = (tiny.WORDS.index(letter) for letter in "abc")


def with_opinions(method):
    """Heads start at 0, which would steer nothing."""
    for weight in method.heads.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return method


def written(method, beta=None):
    samples = method.evaluate("val").samples
    return [sample["completion_ids"] for sample in samples if beta in (None, sample["beta"])]


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_a_real_model_decodes_and_scores_as_transformers_does(project, name):
    prompts = ["translate English to German: The house by the river is small.", "summarize: It rained"]
    Path("prompts.txt").write_text("\n".join(prompts))
    Path("rows.json").write_text(json.dumps([{"prompt": prompts[0], "completion": " Das Haus", "reward": 1}]))
    data, greedy = "data={train: rows.json, val: prompts.txt}", "evaluation={beta: 0, temperature: 0}"
    overrides = (data, greedy, f"model.name={name}", "model.trainable_layers=0", "algorithm.head_width=4")
    overrides += ("data.max_length=null", "algorithm.awac_beta=0", "rewards=[]")
    hub.fetch(load("ilql.yaml", *overrides), quiet=True)
    method = with_opinions(build("ilql.yaml", *overrides))
    model, tokenizer = method.policy.master, method.dataset.renderer.tokenizer

    expected, plain = [], GenerationConfig(max_new_tokens=6, do_sample=False)
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        skipped = 1 if method.policy.is_seq2seq else inputs["input_ids"].shape[1]
        expected.append(model.generate(**inputs, generation_config=plain)[0, skipped:].tolist())
    assert written(method) == expected
    alone = [next(iter(method.sweep.predict([{"prompt": prompt}])))["completion"] for prompt in prompts]
    assert alone == tokenizer.batch_decode(expected, skip_special_tokens=True)

    asked = tokenizer(prompts[0])["input_ids"]
    answer = [*tokenizer.encode(" Das Haus", add_special_tokens=False), tokenizer.eos_token_id]
    ids, labels = (
        (asked, answer) if method.policy.is_seq2seq else (asked + answer, [-100] * len(asked) + answer)
    )
    own = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
    assert method.accumulate([0], len(answer))["awac_loss"] / len(answer) == pytest.approx(own, rel=1e-4)


@pytest.mark.parametrize("job", ["ilql", "ilql-t5"])
@pytest.mark.parametrize(("setting", "among"), [("temperature=0", 1), ("top_k=2", 2)])
def test_tokens_are_the_best_by_probability_and_advantage(project, job, setting, among):
    hot = "sampling.temperature=20"  # so that the second best is drawn too
    method = with_opinions(build(f"{job}.yaml", hot, "evaluation.beta=[0, 4]", f"evaluation.{setting}"))
    guide, ranks = method.heads.guide, set()
    for example, ids in zip(method.dataset.examples["val"], written(method, 4), strict=True):
        output = method.policy.predict([Group(example.prompt, [ids])])
        states = guide.states(output.hidden)
        advantages = torch.stack([head(states) for head in guide.targets]).amin(0) - guide.v(states)
        scores = output.logits.log_softmax(-1) + 4 * advantages
        ranks |= {int((row > row[token]).sum()) for row, token in zip(scores, ids, strict=True)}
    assert ranks == set(range(among))
    assert written(method, 4) != written(method, 0)


@pytest.mark.parametrize("job", ["ilql", "ilql-t5"])
def test_a_forbidden_token_never_appears(project, job):
    rules = f"[{{forbid: [c, {tiny.EOS}, <end>]}}, {{after: b, allow: [a, c]}}, {{after: a, allow: [b]}}]"
    overrides = (f"{job}.yaml", "evaluation.beta=[0, 1]", "sampling.max_new_tokens=20")
    assert any(C in ids for ids in written(with_opinions(build(*overrides))))
    masked = written(with_opinions(build(*overrides, f"evaluation.logit_mask={rules}")))
    pairs = {pair for ids in masked for pair in pairwise(ids)}
    assert all(len(ids) == 20 and C not in ids for ids in masked)
    assert {second for first, second in pairs if first == B} == {A}
    assert {second for first, second in pairs if first == A} == {B}
    assert masked[0][0] == A  # the first prompt ends with b


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("[{forbid: [a b]}]", "'a b' is not one token"),
        ("[{forbid: [z]}]", "'z' is not one token"),
        ("[{after: 16, forbid: [a]}]", "16 is not one token"),
        ("[{after: a}]", "give either forbid or allow"),
        ("[{forbid: [b]}, {after: a, allow: [b]}]", "leaves no token after 'a'"),
        ("[{after: a, allow: [<eos>]}]", "but a stop token"),
    ],
)
def test_a_bad_mask_is_refused(project, rules, cause):
    with pytest.raises(InputError, match=cause):
        build("ilql.yaml", f"evaluation.logit_mask={rules}", "sampling.min_new_tokens=1")


def test_text_is_trimmed_at_a_stop_string(project):
    def texts(*overrides):
        method = with_opinions(build("ilql.yaml", "evaluation.beta=1", *overrides))
        return [sample["completion"] for sample in method.evaluate("val").samples]

    whole = texts()
    stop = max("abcdefghij", key="".join(whole).count)
    assert texts(f"evaluation.stop=[{stop}]") == [text.partition(stop)[0] for text in whole] != whole


def test_the_export_decodes_with_its_heads_and_is_a_plain_model_without_them(project):
    overrides = (
        "evaluation.beta=[0, 4]",
        "optimizer.lr=0.02",
        "algorithm.target_every=1",
        "train.batch_size=7",
    )
    run = train("ilql.yaml", "run", *overrides)
    exported = inference.open_export(load("ilql.yaml", *overrides), run, ["val"])
    report = exported.evaluate("val")
    assert report.samples == list(run.predictions("val", 6))
    assert report.metrics["reward"] == report.metrics["reward@beta=4"] != report.metrics["reward@beta=0"]

    def predicted(beta):
        opened = inference.open_export(load("ilql.yaml", f"evaluation.beta={beta}"), run, [])
        return list(opened.predict([{"prompt": prompt} for prompt in ("", "a", "b c", "d", "e")]))

    assert predicted([0, 4]) == predicted(4) != predicted(0)
    _, loading = AutoModelForCausalLM.from_pretrained(run.export, output_loading_info=True)
    assert not any(loading.values())
    (run.export / "heads.safetensors").unlink()
    with pytest.raises(InputError, match="cannot read the heads"):
        predicted(4)
