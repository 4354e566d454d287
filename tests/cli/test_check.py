"""`rlk check` with the tokenizer: what it refuses, what it shows, and what it never loads."""

import datetime
import json
import os
from pathlib import Path

import pytest

from tests.support.running import build, rlk, rlk_here, train
from trainer.runs.lock import Lock
from trainer.text.data import preview

TEMPLATE = (
    "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{{ eos_token }}{% endfor %}"
)
CHAT = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}]
NARRATED = [{"role": "narrator", "content": "d"}, *CHAT]


def data(rows, template=TEMPLATE, **more):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("chat.jinja").write_text(template)
    chat = {"chat": {"template": "chat.jinja"}} if template else {}
    return f"data={json.dumps({'train': 'rows.jsonl', 'val': None} | chat | more)}"


def check(job, *settings, show=0, code=0):
    return rlk_here("check", job, f"--show={show}", *(f"--set={each}" for each in settings), code=code)


def shown(job, *settings):
    done = rlk_here("check", job, "--show=1", "--json", *(f"--set={each}" for each in settings))
    return [each["text"] for each in json.loads(done.stdout)["tokens"][-1]["shown"]]


def trained(text):
    return [part.partition(preview.CLOSING)[0].split() for part in text.split(preview.OPENING)[1:]]


@pytest.mark.parametrize(
    ("job", "row"),
    [
        ("rloo.yaml", {"prompt": NARRATED[:2]}),
        ("sft.yaml", {"messages": NARRATED}),
        ("dpo.yaml", {"prompt": NARRATED[:2], "chosen": "a", "rejected": "b"}),
        ("reward-model.yaml", {"prompt": NARRATED[:2], "chosen": "a", "rejected": "b"}),
    ],
)
def test_a_message_that_the_template_loses_is_refused_with_its_line(project, job, row):
    refusal = check(job, data([row]), code=2).stderr
    assert "rows.jsonl:1: the chat template chat.jinja" in refusal and "of the role 'narrator'" in refusal


@pytest.mark.parametrize(
    ("odd", "cause"),
    [(NARRATED[:2], "narrator"), ([{"role": "user", "content": "a " * 900}], "positions")],
)
def test_of_a_large_split_each_shape_and_the_largest_rows_are_rendered(project, odd, cause):
    rows = [{"prompt": CHAT[:1], "note": "x" * 200}] * (2 * preview.ALL_UP_TO)
    assert f"rendered 64 of {len(rows)} train rows" in check("rloo.yaml", data(rows)).stdout
    refusal = check("rloo.yaml", data([*rows, {"prompt": odd}, *rows]), code=2).stderr
    assert f"rows.jsonl:{len(rows) + 1}: " in refusal and cause in refusal


@pytest.mark.parametrize("section", ["sampling", "evaluation"])
def test_new_tokens_beyond_the_context_are_refused(project, section):
    assert "new ones exceed the 64" in check("rloo.yaml", f"{section}.max_new_tokens=63", code=2).stderr


def test_show_marks_the_tokens_that_training_learns(project):
    rows = data([{"messages": [*CHAT, CHAT[0], CHAT[1] | {"content": "d e"}]}] * 2)
    method = build("sft.yaml", rows)
    group, tokenizer = method.targets[0].group, method.dataset.renderer.tokenizer
    learned = [token for token, flag in zip(group.completions[0], group.flags()[0], strict=True) if flag]
    (text,) = shown("sft.yaml", rows)
    assert trained(text) == [["c", tokenizer.eos_token], ["d", "e", tokenizer.eos_token]]
    assert [word for span in trained(text) for word in span] == tokenizer.convert_ids_to_tokens(learned)

    pair = data([{"prompt": CHAT[:1], "chosen": "c", "rejected": "d"}])
    assert [trained(text)[0][0] for text in shown("dpo.yaml", pair)] == ["c", "d"]
    assert "rows.jsonl:1: rejected, 5 tokens, 2 of them trained on" in check("dpo.yaml", pair, show=1).stdout
    assert shown("rloo.yaml", data([{"prompt": "a b"}], ""))[0].endswith("a b\u27e6...\u27e7")


def test_show_cannot_steer_a_terminal(project):
    file = Path("models/gpt2/tokenizer.json")
    file.write_text(file.read_text().replace('"a":', '"\\u001b":'))
    printed = check("rloo.yaml", "model.name=models/gpt2", data([{"prompt": "\x1b b"}], ""), show=1).stdout
    assert "\x1b" not in printed and r"\x1b b" in printed


def test_without_a_tokenizer_it_says_so(project):
    for file in Path("models/gpt2").glob("tokenizer*"):
        file.unlink()
    assert "no row is rendered until the run starts" in check("rloo.yaml", "model.name=models/gpt2").stdout
    assert "has no tokenizer files" in check("rloo.yaml", "model.name=models/gpt2", show=1, code=2).stderr


def test_it_renders_without_torch_and_without_the_users_code(project):
    Path("mine.py").write_text('raise SystemExit(9)\ndef tool():\n    """Do it."""\n')
    settings = ["--set=tools=[mine.py:tool]", f"--set={data([{'prompt': 'a'}])}"]
    done = rlk("check", "rloo.yaml", *settings, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rendered 1 of 1 train rows; the tools' schemas are made when the run starts" in done.stdout
    assert "transformers" in imported and not any(name.startswith("torch.") for name in imported)


def test_each_file_needs_the_columns_of_a_reward(project):
    Path("mine.py").write_text("def reward(completions, answer): ...\n")
    Path("a.jsonl").write_text('{"prompt": "a", "answer": 1}\n')
    Path("b.jsonl").write_text('{"prompt": "b"}\n')
    for files in ("a.jsonl, b.jsonl", "b.jsonl, a.jsonl"):
        settings = "rewards.0.function=mine.py:reward", f"data={{train: [{files}], val: null}}"
        assert "b.jsonl nor among its `kwargs`" in check("rloo.yaml", *settings, code=2).stderr


def test_a_template_writes_the_day_of_the_first_start_ever_after(project, monkeypatch):
    rows = data([{"prompt": "a"}], "{{ 'c' if strftime_now('%Y') == '2001' else 'd' }} " + TEMPLATE)
    assert shown("rloo.yaml", rows, "data.date=2001-02-03")[0].startswith("c a")
    run, today = train("rloo.yaml", "run", rows, "train.steps=2", stop_after=1), datetime.date.today()

    class Later(datetime.date):
        today = classmethod(lambda cls: cls(2001, 2, 3))

    monkeypatch.setattr(datetime, "date", Later)
    train("rloo.yaml", "run", rows, "train.steps=2")
    assert Lock.read(run.lock).job["data"]["date"] == today.isoformat()
    assert "such as 2026-01-31" in check("rloo.yaml", "data.date=soon", code=2).stderr


def test_a_variant_is_called_by_its_name(project):
    assert check("rloo.yaml", "method=grpo").stdout.startswith("ok: grpo")
    printed = rlk_here("run", "rloo.yaml", "--out=run", "--set=method=grpo", "--set=train.steps=1").stdout
    assert "grpo: 1 steps" in printed and "rloo" not in printed
    assert "trained by `grpo`" in Path("run/export/README.md").read_text()
    rlk_here("report", "run", "--stage=grpo")
    assert "rloo" not in Path("report.html").read_text()
