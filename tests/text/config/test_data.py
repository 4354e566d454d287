"""Sampling weights, truncation and users' loaders."""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.support.running import build, load, rlk, train
from trainer.data.notices import notify
from trainer.data.rows import Row
from trainer.errors import InputError
from trainer.pretrained import PretrainedSource
from trainer.text.data.rendering import Renderer


def test_rows_are_drawn_in_proportion_to_their_weights(project):
    (project / "weighted.csv").write_text("prompt,w\nd,0\na,1\nb,0\nc,3\ne,0\n")
    data = build("rloo.yaml", "data={train: weighted.csv, weighted_by: w}", "train.batch_size=100").dataset
    drawn = Counter(example.row["prompt"] for step in range(1, 41) for example in data.batch(step))
    assert set(drawn) == {"a", "c"}
    assert drawn["c"] / 4000 == pytest.approx(0.75, abs=0.02)
    assert data.batch(3) == data.batch(3) != data.batch(4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,w\na,1\nb,-1\n", r"csv:3: the weight is -1.0;"),
        ("prompt,w\na,nan\n", r"csv:2: the weight is nan;"),
        ("prompt,ww\na,1\n", "did you mean 'ww'"),
        ("prompt,w\na,0\n", "every row has the weight 0"),
    ],
)
def test_bad_weights(project, text, message):
    (project / "weighted.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        load("rloo.yaml", "data={train: weighted.csv, weighted_by: w}").read_data()


@pytest.mark.parametrize(("side", "kept"), [("left", [1, 6, 8]), ("right", [1, 13, 6])])
def test_truncation_keeps_bos_and_is_counted(project, capsys, side, kept):
    method = build("rloo.yaml", f"data={{max_prompt_tokens: 3, truncation_side: {side}}}")
    assert method.dataset.examples["val"][2].ids == kept  # of "h a c"
    assert f"train: cut 3 of 7 prompts to 3 tokens, on the {side}" in capsys.readouterr().out
    assert method.evaluate("val").metrics["prompts_truncated"] == 1 / 5


def test_without_a_limit_a_long_prompt_is_refused(project):
    (project / "long.txt").write_text("a\n" + "b " * 70)
    with pytest.raises(InputError, match=r"long.txt:2: 71 prompt tokens.*data.max_prompt_tokens"):
        build("rloo.yaml", "data.train=long.txt")


def test_a_chat_is_cut_only_on_the_left(tiny_models):
    codec, row = (
        Renderer(PretrainedSource(str(tiny_models / "llama"))),
        Row({"prompt": [{"role": "user", "content": "a b c"}]}, ""),
    )
    (ids,) = codec.tokenize_prompts([row])
    assert codec.tokenizer.decode(codec.truncated(row, ids, 4, "left")) == "<bos> c <end> <assistant>"
    with pytest.raises(InputError, match="cue to answer"):
        codec.truncated(row, ids, 4, "right")


def test_a_users_loader_reads_any_format_and_check_does_not_run_it(project):
    (project / "mine.dat").write_text("a b;c;d e f")
    (project / "reading.py").write_text(
        "open('imported', 'w').close()\n"
        "def rows(path):\n"
        "    for text in path.read_text().split(';'):\n"
        "        yield {'q': text}\n"
        "def nothing(path): pass\n"
    )
    data = "data={train: mine.dat, val: mine.dat, loader: 'reading.py:rows', columns: {prompt: q}}"
    assert json.loads(rlk("check", "rloo.yaml", "--set", data, "--json").stdout)["rows"] == {}
    assert not (project / "imported").exists()
    run = train("rloo.yaml", "run", data, "train.steps=1")
    assert [saved["prompt"] for saved in run.predictions("val", 1)] == ["a b", "c", "d e f"]
    with pytest.raises(InputError, match="the loader 'nothing' returned None"):
        build("rloo.yaml", data, "data.loader=reading.py:nothing")


def test_a_held_out_file_in_the_training_folder_is_not_trained_on(project):
    Path("all").mkdir()
    for name in "ab":
        Path(f"all/{name}.txt").write_text(name)
    data = load("rloo.yaml", "data={train: all, val: all/b.txt}").read_data()
    assert {split: [row["prompt"] for row in rows] for split, rows in data.items()} == {
        "train": ["a"],
        "val": ["b"],
    }


def test_a_templates_validation_rows_beside_the_users_training_rows_are_told(project, capsys):
    notify.cache_clear()
    load("rloo").read_data()
    assert not capsys.readouterr().err
    load("rloo", "data.train=prompts.txt").read_data()
    assert "data.val is still the template's own" in capsys.readouterr().err


def test_rouge_refuses_a_reference_that_it_cannot_read(project):
    Path("rows.jsonl").write_text(json.dumps({"prompt": "a", "references": "\u4f60\u597d"}))
    with pytest.raises(InputError, match=r"rows.jsonl:1: rougeL reads only ASCII .* chrf"):
        load("rloo.yaml", "data={train: rows.jsonl, val: null}", "rewards=[rougeL]").read_data()
