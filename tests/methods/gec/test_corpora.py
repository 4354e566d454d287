"""Reading corpora, scoring them, and ordinary text."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from tests.support.running import load, train
from trainer.errors import InputError
from trainer.methods.gec import alignment, scores
from trainer.methods.gec.corpus import Corpus, Sentence, Text

M2 = """S a b ( c ) d
A 5 6|||R:OTHER|||e f|||REQUIRED|||-NONE-|||0
A 0 0|||M:DET|||g||h|||REQUIRED|||-NONE-|||0
A 1 2|||U:DET|||-NONE-|||2|||-NONE-|||0
A -1 -1|||noop|||-NONE-|||REQUIRED|||-NONE-|||1

S c d

S h i j
A 0 1|||U:DET||||||3|||-NONE-|||0
A 1 2|||UNK||||||3|||-NONE-|||0"""
RECORDS = [
    {"text": "a b ( c ) d", "references": ["g a ( c ) e f", "a b ( c ) d"]},
    {"text": "c d", "references": ["c d"]},
    {"text": "h i j", "references": ["i j"]},
]


def read(path):
    corpus = Corpus()
    corpus.add(Path(path), {})
    return corpus


def test_every_format_gives_the_same_sentences_and_they_mix(project):
    Path("a.m2").write_bytes(M2.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("a.json").write_text(json.dumps(RECORDS))
    Path("dev.src").write_text("c d \nh i j\n")
    Path("dev.ref0").write_text("c d\ni j")
    sources = "data.train=[a.m2, a.json, dev.src, {source: dev.src, references: [dev.ref0]}]"
    assert load("gec.yaml", sources).read_data()["train"] == RECORDS * 2 + RECORDS[1:] * 2


def test_references_beside_a_source_travel_with_it(project):
    Path("dev.src").write_text("a b c\n")
    Path("dev.ref0").write_text("a c\n")
    run = train("gec-sft.yaml", "run", "data.val=dev.src", stop_after=1)
    assert next(iter(run.predictions("val", 0)))["references"] == ["a c"]
    Path("dev.ref0").write_text("a d\n")
    with pytest.raises(InputError, match="holds a run of a different job"):
        train("gec-sft.yaml", "run", "data.val=dev.src")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.m2", "S a\nA 0|||R|||b", r"x.m2:2: expected `S words`"),
        ("x.m2", "A 0 1|||R|||b|||1|||-NONE-|||0", "x.m2:1: expected"),
        ("x.m2", "\n", "x.m2: has no sentences"),
        ("x.jsonl", '{"text": "a", "references": []}', "x.jsonl:1: the references are"),
        ("x.jsonl", '{"text": "a"}', "x.jsonl:1: no column 'references'"),
        ("x.src", "a\n", "no x.ref0 lies beside it"),
        ("y.src", "a\n", "y.ref0: has 2 lines, but .*y.src has 1"),
    ],
)
def test_bad_corpora_are_named(project, name, content, message):
    Path("y.ref0").write_text("a\nb\n")
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        load("gec.yaml", f"data.train={name}").read_data()


def test_real_m2_files(shared):
    eracond, cweb = read(shared / "data/eracond"), read(shared / "data/cweb/CWEB-S.dev.m2")
    assert len(eracond.sentences) + len(eracond.skipped) == 1725
    assert sum("whitespace" in cause for cause in eracond.skipped) == 22
    assert Sentence.of("it is not doing", ["It is not doing .", "It is not working ."]) in eracond.sentences
    assert len(cweb.sentences) + len(cweb.skipped) == 2862 and not cweb.skipped
    assert {len(sentence.references) for sentence in cweb.sentences} == {2}


def test_jflegs_published_scores(shared):
    sentences = read(shared / "data/jfleg").sentences
    unchanged = [sentence.source for sentence in sentences]
    checked = [sentence.source for sentence in read(shared / "data/jfleg/dev/dev.spellchecked.src").sentences]
    assert len(sentences) == 754
    assert scores.gleu(sentences, unchanged) == pytest.approx(0.382, abs=0.002)
    assert scores.gleu(sentences, checked) == pytest.approx(0.434, abs=0.002)
    assert scores.google_gleu(sentences, unchanged) == pytest.approx(0.781, abs=0.001)


def test_scores_by_hand():
    sentences = [Sentence.of("a b c d e f g x", ["a b c d e f g h"])]
    assert scores.gleu(sentences, [sentences[0].references[0]]) == 1
    assert scores.gleu(sentences, [sentences[0].source]) == pytest.approx(
        (6 / 8 * 5 / 7 * 4 / 6 * 3 / 5) ** 0.25
    )
    assert scores.gleu(sentences, [["q"]]) == 0
    sentences = [Sentence.of("a b c d e f g", ["A b C d E f G", "a b c"])]
    found = scores.edit_scores(sentences, [["A", "b", "c", "d", "e", "f", "x"]])
    assert found == pytest.approx({"precision": 1 / 2, "recall": 1 / 4, "f0.5": 5 / 12})


def test_the_template_validates_on_other_sentences_and_gives_its_data_to_the_first_stage(project):
    data = load("gec").read_data()
    train_set, val_set = ({row["references"][0] for row in data[split]} for split in ("train", "val"))
    assert len(val_set) == 40 and not train_set & val_set
    assert 0.1 < sum(row["text"] in row["references"] for row in data["train"]) / len(data["train"]) < 0.2
    job = load("gec", "data={train: corrections.jsonl, val: null}")
    assert job.first.data == job.data and job.first.train.best is None
    assert load("gec", "first.data.train=corrections.jsonl", "data.train=val.txt").first.data.train.endswith(
        "jsonl"
    )


def test_text_is_cut_as_the_corpora_are():
    text = Text.of("Dr. Lee can\u2019t pay $3.50 (it's well-known)... See https://a.org/x?y=1. OK?")
    assert (
        " ".join(text.words)
        == "Dr. Lee ca n't pay $ 3.50 ( it 's well-known ) ... See https://a.org/x?y=1 . OK ?"
    )
    assert [sentence[-2] for sentence in text.sentences()] == ["https://a.org/x?y=1", "OK"]


@pytest.mark.parametrize(
    ("text", "words", "result"),
    [
        ("  he go\tto  school ", "He goes to school .", "  He goes\tto  school. "),
        ("However it isn\u2019t, bad", "However , it is n't bad", "However, it isn\u2019t bad"),
        ('She said "cat is here"', 'She said " the cat is here . "', 'She said "the cat is here."'),
        ("(the the cat) do go", "( cat ) do n't go", "(cat) don't go"),
        ("cat sat, some one left", "A cat sat and someone left", "A cat sat and someone left"),
        ("well known  ice-cream", "well-known ice cream", "well-known  ice cream"),
    ],
)
def test_corrections_keep_the_spacing(text, words, result):
    cut = Text.of(text)
    assert cut.rewritten(alignment.edits(cut.words, words.split())) == result


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text(" \t\u00a0ab'\u2019\".,-()nt1@\u00e9\u4e2d"), st.data())
def test_unedited_text_comes_back_as_it_was_and_edits_lose_no_word(text, data):
    cut = Text.of(text)
    assert cut.rewritten([]) == text and [word for each in cut.sentences() for word in each] == cut.words
    target = data.draw(st.lists(st.sampled_from([*cut.words, "z", ","]), max_size=6))
    written = Text.of(cut.rewritten(alignment.edits(cut.words, target)))
    assert "".join(written.words) == "".join(target)
