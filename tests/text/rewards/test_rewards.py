import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from tests.support import tiny
from tests.support.running import build
from trainer.errors import InputError, RlkError

CLASSIFIER = "rewards=[{type: classifier, model: models/classifier, label: GOOD}]"


def step_with(code, *overrides, names=("reward",)):
    Path("mine.py").write_text(code)
    rewards = [{"type": "python", "function": f"mine.py:{name}"} for name in names]
    return build("rloo.yaml", f"rewards={json.dumps(rewards)}", *overrides).step(1)


@pytest.mark.parametrize("prompt", ["a b", [{"role": "user", "content": "a b"}]])
def test_a_function_is_called_as_trl_calls_it(project, prompt):
    Path("rows.jsonl").write_text(json.dumps({"prompt": prompt, "answer": 7, "completion": "not passed"}))
    code = """
import json
def reward(*, trainer_state, log_metric, log_extra, **given):
    json.dump(given | vars(trainer_state), open("call.json", "w"))
    log_metric("seen", 2.5)
    log_extra("place", list(range(6)))
    return [1.0] * 6
"""
    report = step_with(code, "data.train=rows.jsonl", "sampling.temperature=3")
    texts, ids = ([sample[name] for sample in report.samples] for name in ("completion", "completion_ids"))
    assert json.loads(Path("call.json").read_text()) == {
        "prompts": [prompt] * 6,
        "completions": texts
        if prompt == "a b"
        else [[{"role": "assistant", "content": text}] for text in texts],
        "completion_ids": ids,
        "answer": [7] * 6,
        "global_step": 0,
        "max_steps": 6,
    }
    assert any(row[-1] in (tiny.EOS, tiny.END_OF_TURN) for row in ids)
    assert [text.split() for text in texts] == [
        [tiny.WORDS[token] for token in row if token > tiny.END_OF_TURN] for row in ids
    ]
    assert report.metrics["custom/seen"] == 2.5
    assert [sample["place"] for sample in report.samples] == list(range(6))


def test_sources_are_weighted_and_any_may_abstain(project):
    code = """
async def first(completions):
    return [1, None, 3, None, None, None]
class Second:
    def __init__(self, value): self.value = value
    def __call__(self, **_): return [self.value, float("nan"), None, 8, None, None]
"""
    settings = ["rewards.1.weight=0.5", "rewards.1.kwargs.value=4", "algorithm.kl_coef=0"]
    report = step_with(code, *settings, names=("first", "Second"))
    assert [sample["reward"] for sample in report.samples] == [3, None, 3, 4, None, None]
    assert [sample["advantage"] for sample in report.samples] == [0] * 6
    wanted = {
        "reward": 10 / 3,
        "unscored": 0.5,
        "rewards/first": 2,
        "rewards/Second": 6,
        "equal_groups": 1,
        "grad_norm": 0,
    }
    assert {name: report.metrics[name] for name in wanted} == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("[1]", "1 scores for 6 completions"),
        ("1.0", "must return a list"),
        ("[float('inf')] * 6", r"gave inf .*prompts\.txt:"),
    ],
)
def test_a_bad_return_value_stops_the_run(project, returned, message):
    with pytest.raises(RlkError, match=message):
        step_with(f"def reward(**_): return {returned}")


def test_a_classifier_reads_text_with_its_own_tokenizer_and_ignores_padding(project):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForSequenceClassification.from_pretrained(name),
    )
    report = build("rloo.yaml", f"rewards=[{{type: classifier, model: {name}, label: POSITIVE}}]").step(1)
    for sample in report.samples:
        logits = model(**tokenizer(sample["prompt"] + sample["completion"], return_tensors="pt")).logits
        assert sample["reward"] == pytest.approx(logits.softmax(-1)[0, 1].item(), abs=1e-5)


def test_a_decoder_classifier_is_read_at_the_last_real_token_even_if_that_is_the_pad_id(project):
    Path("models/classifier/chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }} <eos> {% endfor %}"
    )
    Path("chat.jsonl").write_text(json.dumps({"prompt": [{"role": "user", "content": "a b"}]}))
    report = build("rloo.yaml", CLASSIFIER, "data.train=chat.jsonl", "sampling.temperature=3").step(1)
    model = AutoModelForSequenceClassification.from_pretrained("models/classifier")
    assert len({len(sample["completion"]) for sample in report.samples}) > 1
    for sample in report.samples:
        ids = torch.tensor(
            [[tiny.WORDS.index(word) for word in f"a b <eos> {sample['completion']} <eos>".split()]]
        )
        expected = model.score(model.transformer(ids).last_hidden_state[0, -1]).softmax(0)[1]
        assert sample["reward"] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_a_reward_model_in_bf16_gives_scores_that_are_not_rounded_to_it(project, kind):
    config = AutoConfig.from_pretrained(f"models/{kind}", num_labels=1)
    tiny.save(AutoModelForSequenceClassification.from_config(config), project / "models/judge")
    report = build("rloo.yaml", "rewards=[{type: classifier, model: models/judge}]", dtype="bf16").step(1)
    scores = torch.tensor([sample["reward"] for sample in report.samples])
    assert (scores != scores.bfloat16().float()).all()


def test_a_wrong_label_or_a_model_with_no_trained_head_is_refused(project):
    with pytest.raises(InputError, match="no label 'good'; did you mean 'GOOD'"):
        build("rloo.yaml", CLASSIFIER, "rewards.0.label=good")
    with pytest.raises(InputError, match=r"no weights for score\.weight"):
        build("rloo.yaml", CLASSIFIER, "rewards.0.label=1", "rewards.0.model=models/gpt2")


@pytest.mark.parametrize(("limit", "share"), [(8, None), (7, 0.5)])
def test_texts_that_a_classifier_cannot_read_whole_are_counted(project, capsys, limit, share):
    """BOS, a prompt of one token and six new ones make eight. In half, one of those has no text."""
    AutoTokenizer.from_pretrained("models/classifier", model_max_length=limit).save_pretrained(
        "models/classifier"
    )
    Path("short.txt").write_text("a")
    sampling = "sampling={min_new_tokens: 6, max_new_tokens: 6, top_k: 2}"
    report = build("rloo.yaml", CLASSIFIER, "data.train=short.txt", sampling).step(1)
    are_cut = [2 + len(each["completion"].split()) > limit for each in report.samples]
    assert report.metrics.get("reward_truncated") == (sum(are_cut) / len(are_cut) or None) == share
    assert capsys.readouterr().out.count("reads only the last") == bool(share)
