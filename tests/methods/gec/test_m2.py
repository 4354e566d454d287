"""The MaxMatch score, against cases worked by hand and the results of the public scorer."""

import random
from pathlib import Path

import pytest

from tests.support.running import curve, train
from trainer.methods.gec.corpus import Corpus
from trainer.methods.gec.scores import m2_scores


def read(path):
    corpus = Corpus()
    corpus.add(Path(path), {})
    return corpus


def m2_file(source, *edits):
    lines = (f"A {span}|||X|||{words}|||REQUIRED|||-NONE-|||{annotator}" for span, words, annotator in edits)
    return "\n".join([f"S {source}", *lines, "", ""])


@pytest.mark.parametrize(
    ("edits", "correction", "precision", "recall"),
    [
        ([("1 2", "x", 0)], "a x c d e f", 1, 1),
        ([("1 2", "x||y", 0), ("4 5", "-NONE-", 0)], "a y c d e f", 1, 0.5),
        ([("1 4", "x c y", 0)], "a x c y e f", 1, 1),  # a phrase with an unchanged word inside
        ([("0 5", "x b c d y", 0)], "x b c d y f", 0, 0),  # but not with three
        ([("0 1", "x", 0)], "x b y d z f", 0.5, 1),  # wrong edits close together count as one
        ([("5 6", "z", 0)], "x b c d y z", 1 / 3, 1),
        ([("2 2", "x", 0)], "a b x x c d e f", 0.5, 1),  # an edit is matched once
        ([("1 2", "x", 0), ("1 2", "y", 1), ("3 3", "z", 1)], "a y c d e f", 1, 0.5),
        ([("1 2", "x", 0)], "a b c d e f", 1, 0),
    ],
)
def test_cases_worked_by_hand(tmp_path, edits, correction, precision, recall):
    (tmp_path / "a.m2").write_text(m2_file("a b c d e f", *edits))
    found = m2_scores(read(tmp_path / "a.m2").sentences, [correction.split()])
    f_score = 1.25 * precision * recall / (0.25 * precision + recall) if recall else 0
    assert list(found.values()) == pytest.approx([precision, recall, f_score])


def imperfect(sentences, seed):
    """Corrections with most of one annotator's edits, and some words dropped, doubled or swapped."""
    generator = random.Random(seed)
    for sentence in sentences:
        words = list(sentence.source)
        for start, end, corrections in sorted(generator.choice(sentence.gold), reverse=True):
            if generator.random() < 0.7:
                words[start:end] = corrections[0]
        for _ in range(generator.choice([0, 0, 0, 1, 2, 3]) * (len(words) > 4)):
            at = generator.randrange(len(words) - 1)
            words[at : at + 2] = generator.choice(
                [words[at : at + 1], words[at : at + 2][::-1], [words[at], "the", words[at + 1]]]
            )
        yield words


@pytest.mark.parametrize(
    ("name", "expected"),
    [("CWEB-G.dev.m2", [0.2488, 0.7471, 0.2871]), ("CWEB-S.dev.m2", [0.2220, 0.7917, 0.2593])],
)
def test_it_gives_the_public_scorers_result(shared, name, expected):
    """The figures are those that NUS's m2scorer prints for the same corrections.

    In one sentence of each thousand, it breaks a tie towards one more wrong edit.
    """
    sentences = read(shared / "data/cweb" / name).sentences[:1000]
    assert list(m2_scores(sentences, list(imperfect(sentences, 0))).values()) == pytest.approx(
        expected, abs=4e-4
    )


def test_evaluation_counts_the_sentences_that_training_would_skip(project):
    Path("a.m2").write_text(
        m2_file("a b c", ("0 1", "d", 0)) + m2_file("a b c", ("0 2", "d", 0), ("1 3", "e", 0))
    )
    corpus = read("a.m2")
    assert (len(corpus.sentences), len(corpus.unaligned)) == (1, 1)
    settings = ("data={train: a.m2, val: a.m2}", "train={steps: 40, eval_every: null}", "optimizer.lr=0.01")
    found = curve(train("gec-sft.yaml", "run", *settings), "val")[-1]
    assert (found["recall"], found["m2_precision"], found["m2_recall"]) == (1, 0.5, pytest.approx(1 / 3))
