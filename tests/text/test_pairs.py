"""Preference rows in the shapes that users have, and those that nothing can be learned from."""

import json
from pathlib import Path

import pytest

from tests.support.running import build, load, rlk_here
from trainer.data import records
from trainer.data.notices import notify
from trainer.errors import InputError

ASK, YES, NO = (
    {"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("assistant", "c"))
)


def write(rows):
    notify.cache_clear()
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "data={train: rows.jsonl, val: null}"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
        {"prompt": [ASK], "chosen": "b", "rejected": "c"},
        {"prompt": "a", "chosen": YES, "rejected": NO},
        {"chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": "a", "chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": [ASK], "chosen": [ASK, YES], "rejected": [NO]},
    ],
)
def test_every_shape_of_a_chat_reads_alike(project, row):
    assert load("dpo.yaml", write([row])).read_split("train") == [
        {"prompt": [ASK], "chosen": [YES], "rejected": [NO]}
    ]


@pytest.mark.parametrize(
    ("texts", "parts"),
    [
        (("a b c", "a b d"), ("a b", " c", " d")),
        (("a", "b"), ("", "a", "b")),
        (("a b", "a b c"), ("a", " b", " b c")),
    ],
)
def test_two_texts_have_their_common_start_as_the_prompt(project, texts, parts):
    (row,) = load("dpo.yaml", write([dict(zip(("chosen", "rejected"), texts, strict=True))])).read_split(
        "train"
    )
    assert (row["prompt"], row["chosen"], row["rejected"]) == parts


def test_a_table_with_other_names_reads_as_chats(project):
    Path("rows.csv").write_text("question,good,bad\na,b,c\n")
    data = "data={train: rows.csv, chat: {}, columns: {prompt: question, chosen: good, rejected: bad}}"
    (row,) = load("dpo.yaml", data).read_split("train")
    assert (row["prompt"], row["chosen"], row["rejected"]) == ([ASK], [YES], [NO])


FLAWED = [
    {"prompt": "a", "chosen": " b", "rejected": " c"},
    {"prompt": "a", "chosen": " b", "rejected": " b"},
    {"prompt": "a", "chosen": None, "rejected": " b"},
    {"prompt": "a", "chosen": " b c d e", "rejected": " b c d f"},
    {"prompt": "a b c d e", "chosen": " b", "rejected": " c"},
    {"prompt": "a", "chosen": " x", "rejected": " y"},
    {"prompt": "a", "chosen": " b c d e", "rejected": " c"},
]


def test_check_counts_and_names_identical_and_empty_pairs(project):
    done = rlk_here("check", "dpo.yaml", "--json", "--set", write(FLAWED))
    assert json.loads(done.stdout)["rows"] == {"train": 5}
    assert f"left out 1 of 7 pairs, since their answers are identical: {project}/rows.jsonl:2" in done.stderr
    assert f"left out 1 of 7 pairs, since an answer is empty: {project}/rows.jsonl:3" in done.stderr


def test_training_counts_and_names_those_that_only_their_tokens_show(project, capsys):
    assert build("dpo.yaml", write(FLAWED), "data.max_tokens=5").train_rows == 2
    said = capsys.readouterr().out.replace(f"{project}/", "")
    assert "left out 1 of 5 pairs, since their answers are equal once cut to 5 tokens: rows.jsonl:4" in said
    assert "since the prompt alone fills the 5 tokens of data.max_tokens: rows.jsonl:5" in said
    assert "since their answers are equal once tokenised: rows.jsonl:6" in said
    assert "cut 1 of 5 pairs that are too long: rows.jsonl:7" in said
    assert build("reward-model.yaml", write(FLAWED), "data.max_tokens=5").train_rows == 1
    assert "left out 3 of 5 pairs, since they have more than the 5 tokens" in capsys.readouterr().out


@pytest.mark.parametrize("job", ["dpo.yaml", "reward-model.yaml"])
def test_of_a_large_file_a_step_goes_without_such_pairs_even_if_none_is_left(
    project, job, monkeypatch, capsys
):
    monkeypatch.setattr(records, "INDEXED_FROM_ROWS", 1)
    method = build(job, write([FLAWED[0], FLAWED[5]]), "train.batch_size=1")
    assert sorted(method.step(step).metrics["grad_norm"] > 0 for step in (1, 2)) == [False, True]
    assert "left out 1 of 1 pairs, since their answers are equal once tokenised" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "chosen": "b"}, "rows.jsonl:1: no column 'rejected'"),
        ({"prompt": "a", "chosen": 1, "rejected": "b"}, "rows.jsonl:1: 'chosen' is 1; it must be text"),
        ({"chosen": [ASK], "rejected": [ASK, NO]}, "'chosen' must end with an answer of the assistant"),
        ({"chosen": [YES], "rejected": [NO]}, "no column 'prompt'"),
        ({"prompt": 3, "chosen": "a", "rejected": "b"}, "the prompt is 3"),
        (FLAWED[1], "train: no pair is left"),
    ],
)
def test_a_bad_row_is_named(project, row, cause):
    with pytest.raises(InputError, match=cause):
        load("dpo.yaml", write([row])).read_data()


def test_a_margin_may_have_a_decimal_comma(project):
    Path("pairs.csv").write_text("prompt;chosen;rejected;margin\na;b;c;0,5\na;c;d;\n")
    rows = load("reward-model.yaml", "data={train: pairs.csv, val: null}").read_split("train")
    assert [row["margin"] for row in rows] == [0.5, 0]


def test_a_question_that_only_one_answer_repeats_is_not_taken_for_the_prompt(project):
    Path("pairs.jsonl").write_text('{"question": "a b", "chosen": "a b c", "rejected": "d"}')
    with pytest.raises(InputError, match="do not hold the column 'question'"):
        load("dpo.yaml", "data={train: pairs.jsonl, val: null}").read_split("train")
