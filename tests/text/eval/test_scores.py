"""The built-in scores equal their libraries called directly, and known answers."""

import importlib
import math
from types import SimpleNamespace

import pytest
import sacrebleu
import torch
from pydantic import TypeAdapter

from tests.support import tiny
from trainer.data.rows import Row
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.method import Context
from trainer.errors import InputError
from trainer.launch.hub import snapshot
from trainer.text.config.numbers import final_number
from trainer.text.config.scores import AnyMetric, AnyReward
from trainer.text.eval.metrics import Metrics, diversity
from trainer.text.rewards import Rewards
from trainer.text.rewards.batch import RewardBatch

CONTEXT = Context(Ranks(torch.device("cpu")), torch.float32)
TEXTS = [
    "Two dogs are running across the wide field.",
    "the cat sat",
    "",
    "A big car stops.\nA man gets out.",
]
REFERENCES = [
    ["A dog runs across a field.", "Two dogs are running across the grass.", "Dogs play."],
    ["the cat sat down"],
    ["Nothing was said.", "Silence."],
    ["A man gets out.\nA large automobile stops.", "The driver leaves."],
]


def batch_of(texts, references):
    rows = [Row({"prompt": "p", "references": each}, f"row {n}") for n, each in enumerate(references)]
    return RewardBatch(
        rows, [f" {text}" for text in texts], [list(range(len(text.split()))) for text in texts], 0, 1
    )


def as_reward(entry, texts=TEXTS, references=REFERENCES):
    rewards = Rewards([TypeAdapter(AnyReward).validate_python(entry)], CONTEXT)
    return [scored.reward for scored in rewards.score(batch_of(texts, references))]


def as_metric(entry, texts=TEXTS, references=REFERENCES):
    metrics = Metrics([TypeAdapter(AnyMetric).validate_python(entry)], CONTEXT)
    figures = metrics.measure(SimpleNamespace(batch=batch_of(texts, references)))
    (overall,) = figures.overall.values()
    return overall, [value for each in figures.each for value in each.values()]


def test_rouge_1_of_three_words_in_four():
    assert as_reward("rouge1", ["the cat sat"], ["the cat sat down"]) == [pytest.approx(6 / 7)]


@pytest.mark.parametrize("kind", ["rouge1", "rouge2", "rougeL", "rougeLsum"])
def test_rouge_equals_rouge_score(kind):
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer([kind], use_stemmer=True)
    expected = [
        max(scorer.score(reference, text)[kind].fmeasure for reference in references)
        for text, references in zip(TEXTS, REFERENCES, strict=True)
    ]
    assert as_reward(kind) == expected
    assert as_metric(kind) == (pytest.approx(sum(expected) / 4), expected)


@pytest.mark.parametrize("kind", ["bleu", "chrf", "ter"])
def test_bleu_chrf_and_ter_equal_sacrebleu(kind):
    sentence, corpus = (getattr(sacrebleu, f"{level}_{kind}") for level in ("sentence", "corpus"))
    expected = [sentence(*pair).score / 100 for pair in zip(TEXTS, REFERENCES, strict=True)]
    streams = [[each[n] if n < len(each) else None for each in REFERENCES] for n in range(3)]
    assert as_metric(kind) == (corpus(TEXTS, streams).score / 100, expected)
    assert as_reward(kind) == ([1 - score for score in expected] if kind == "ter" else expected)


def test_meteor_without_synonyms_has_its_known_answer():
    # Three matches in one chunk: P = 1 and R = 3/4, less the penalty 0.5 (1/3)^3.
    expected = 0.75 / (0.9 + 0.1 * 0.75) * (1 - 0.5 / 27)
    found = as_reward({"type": "meteor", "synonyms": False}, ["the cats sat"], ["the cat sat down"])
    assert found == [pytest.approx(expected)]


def test_meteor_equals_nltk():
    from nltk import word_tokenize
    from nltk.corpus import wordnet
    from nltk.translate.meteor_score import meteor_score

    try:
        wordnet.ensure_loaded()
    except LookupError:
        pytest.skip("needs `python -m nltk.downloader wordnet`")
    expected = [
        meteor_score(
            [word_tokenize(each, preserve_line=True) for each in references],
            word_tokenize(text, preserve_line=True),
        )
        for text, references in zip(TEXTS, REFERENCES, strict=True)
    ]
    assert as_reward("meteor") == expected
    pair = (["a big dog"], ["a great dog"])
    assert as_reward("meteor", *pair) > as_reward({"type": "meteor", "synonyms": False}, *pair)


def test_meteor_says_how_to_get_wordnet(monkeypatch):
    def missing(word):
        raise LookupError

    monkeypatch.setitem(
        vars(importlib.import_module("nltk.corpus")), "wordnet", SimpleNamespace(synsets=missing)
    )
    with pytest.raises(InputError, match=r"nltk\.downloader wordnet"):
        as_reward("meteor")


def test_bertscore_equals_torchmetrics_pair_by_pair(tmp_path):
    from torchmetrics.functional.text import bert_score

    folder = str(tiny.save(tiny.model("bert", "AutoModel"), tmp_path))
    texts = ["a b c d e f", "g h", "c c d j"]
    references = [["a b c", "j i h g f e d", "a b c d e"], ["g h i j"], ["d d", "c c d j"]]
    expected = [
        max(bert_score([text], [one], folder, num_layers=1, max_length=64)["f1"].item() for one in each)
        for text, each in zip(texts, references, strict=True)
    ]
    found = as_reward({"type": "bertscore", "model": folder, "layer": 1}, texts, references)
    assert found == pytest.approx(expected, abs=1e-5)
    assert found[2] == pytest.approx(1) and found[1] < 0.99


def test_the_sentiment_classifier_has_its_known_answers():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    folder = str(snapshot(name, ["*.json", "*.txt", "*.safetensors"]))
    entry = {"type": "classifier", "model": folder, "label": 1, "include_prompt": False}
    _, found = as_metric(entry, ["This movie was wonderful.", "This movie was terrible."], ["x", "x"])
    assert found == pytest.approx([0.9999, 0.0003], abs=5e-5)


def test_rules():
    texts, references = ["Paris", "on 2024-05-17 in paris"], [["Rome", " Paris"], ["paris"]]
    assert as_reward("exact_match", texts, references) == [1, 0]
    assert as_reward({"type": "regex", "pattern": r"\d{4}-\d\d-\d\d"}, texts, references) == [0, 1]
    assert as_reward("length", texts, references) == [1, 4]
    assert as_reward({"type": "length", "target": 2}, texts, references) == [-0.5, -1]
    answers = ["So $1,200.00.", "It is 12", "no idea"]
    assert as_reward("numeric_answer", answers, ["3 * 400\n#### 1200", 13, "4"]) == [1, 0, 0]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("2 + 3 = 5. #### 5\nQuestion: 7 cats", 5),
        (r"first 4, so \boxed{-1,234.5} of 9", -1234.5),
        ("pages 10-12", 12),
        ("he lost -$8", -8),
        ("1,2,3", 3),
        ("about .5", 0.5),
        ("7 #### none", None),
        ("9" * 5000, None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == number


def test_every_gsm8k_answer_is_read(shared):
    from trainer.data.rows import read_rows

    for row in read_rows(shared / "data/gsm8k/test.jsonl", {}, "prompt"):
        assert final_number(row["answer"]) == int(row["answer"].rpartition("#### ")[2].replace(",", ""))


def test_diversity():
    assert diversity(["A b a", "b, c"]) == pytest.approx(
        {
            "distinct_1": 3 / 5,
            "entropy_1": -(0.8 * math.log2(0.4) + 0.2 * math.log2(0.2)),
            "unique_1": 1,
            "distinct_2": 1,
            "entropy_2": math.log2(3),
            "unique_2": 3,
            "msttr": None,
        }
    )
    assert diversity(["a " * 100, "a b c " * 45])["msttr"] == pytest.approx(0.02)


def test_cider_equals_the_coco_caption_scorer():
    """The figures are those of pycocoevalcap 1.2, for the same texts as bare words in lower case."""
    overall, each = as_metric("cider")
    assert each == pytest.approx([2.821195, 5.776668, 0, 2.095238], abs=1e-6) and overall == pytest.approx(
        sum(each) / 4
    )


def test_repeating_the_prompt_is_penalised():
    rows = [
        Row({"prompt": prompt}, "row")
        for prompt in ("Use: dog ball catch.", [{"role": "user", "content": "a dog, a ball"}])
    ]
    rewards = Rewards([TypeAdapter(AnyReward).validate_python("repetition_penalty")], CONTEXT)
    texts = ["Dog, ball, catch!", "A dog a day", "A dog has a ball", "a dog"]
    assert [each.reward for each in rewards.score(RewardBatch(rows * 2, texts, [[]] * 4, 0, 1))] == [
        -1,
        -1,
        0,
        0,
    ]


def test_a_classifier_takes_its_label_and_its_prompt_from_each_row(tiny_models):
    def scores(rows, **settings):
        entry = {"type": "classifier", "model": str(tiny_models / "classifier")} | settings
        rewards = Rewards([TypeAdapter(AnyReward).validate_python(entry)], CONTEXT)
        batch = RewardBatch([Row(row, "row 1") for row in rows], [" c d"] * len(rows), [[]] * len(rows), 0, 1)
        return [each.reward for each in rewards.score(batch)]

    (good,) = scores([{"prompt": "a b"}], label="GOOD")
    rows = [{"prompt": "j", "last": "a b", "wanted": label} for label in ("GOOD", 0)]
    own = {"label_column": "wanted", "prompt_column": "last"}
    assert scores(rows, **own) == pytest.approx([good, 1 - good], abs=1e-6)
    assert scores(rows, **own, score="accuracy") == [good > 0.5, good < 0.5]
    with pytest.raises(InputError, match=r"row 1: .* has no label '7'"):
        scores([rows[0] | {"wanted": 7}], **own)
