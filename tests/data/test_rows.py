import csv
import gzip
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from trainer.data.rows import read_rows
from trainer.errors import InputError
from trainer.text.config.prompts import check_prompts

cells = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), max_size=8)
tables = st.lists(
    st.fixed_dictionaries({"prompt": cells.filter(str.strip), "answer": cells}), min_size=1, max_size=4
)


def read_prompts(path, columns):
    rows = read_rows(path, columns, "prompt")
    check_prompts(rows)
    return rows


def as_table(rows, delimiter):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["prompt", "answer"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@settings(
    derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(tables, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_every_format_and_encoding_gives_the_same_rows(tmp_path, rows, encoding):
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)
    files = {"a.jsonl": lines, "b.json": lines, "c.json": json.dumps(rows)}
    tables = {name: as_table(rows, mark) for name, mark in (("d.csv", ","), ("e.tsv", "\t"), ("f.csv", ";"))}
    for name, text in (files | tables).items():
        (tmp_path / name).write_bytes(text.encode(encoding))
        assert read_rows(tmp_path / name, {}, "prompt") == rows


def test_text_stays_text_and_columns_are_renamed(tmp_path):
    (tmp_path / "a.csv").write_text("question\n007\n\nNA\nnull\n")
    rows = read_prompts(tmp_path / "a.csv", {"prompt": "question"})
    assert [(row["prompt"], row.where[-1]) for row in rows] == [("007", "2"), ("NA", "4"), ("null", "5")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": ', "a.jsonl:2: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}', "a.jsonl:1: no column 'prompt' among text"),
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": 7}', "a.jsonl:3: the prompt is 7"),
        ("a.jsonl", b'{"prompt": ""}', "a.jsonl:1: the prompt is empty"),
        ("a.jsonl", b'{"prompt": [{"role": "user"}]}', "a.jsonl:1: message 1"),
        ("a.jsonl", b'"a"\n{"prompt": [{"role": "user", "content": "b"}]}', "a.jsonl:2: plain and chat"),
        ("a.csv", b"prompt\na, b\n", "a.csv:2: 2 cells, but the header has 1"),
        ("a.csv", b'prompt,b\na,b\n"c,d,e\n', "a.csv:3: 3 cells, but the header has 2"),
        ("a.csv", b"prompt,b\n1,2\nb,prompt\n3,4", "a.csv:3: a second header has the columns in another"),
        ("a.csv", b"prompt\n[{'role': 'user'} {'content': 'a'}]", "a.csv:2: the cell looks like a list of"),
        ("a.csv", b"prompt,references\na,['b' 'c']", "a.csv:2: the list .* has no commas"),
        ("a.txt", b"a\n\x81\xe9\n", "a.txt:2: not UTF-8 .*data.encoding"),
        ("a.txt", "a\nb".encode("utf-16-le"), "a.txt:1: holds NUL bytes.*data.encoding"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\nsize 1\n", "a.txt: .*git lfs pull"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "a.parquet: .*git lfs pull"),
        ("a.jsonl", b'"\\ud83d\\ude00"\n{"prompt": "a \\ud83d"}', "a.jsonl:2: .*lone surrogate"),
        ("a.json", b'["a", {"prompt": "a", "b": ["\\uDE00"]}]', "a.json: item 2: .*lone surrogate"),
        ("a.jsonl", b'{"prompt": "a", "b": ' + b"[" * 600 + b"]" * 600 + b"}", "a.jsonl:1: .*100 levels"),
        ("a.jsonl.gz", gzip.compress(b'"a"\n' * 9)[:-9], "a.jsonl.gz: cannot be read"),
        ("a.jsonl", b'{"a": ' * 100_000, "a.jsonl:1: not valid JSON .nested too deeply"),
        ("a.parquet", b"PAR1", "a.parquet: cannot be read as Parquet"),
        ("a.xlsx", b"prompt\na", "a.xlsx: cannot be read as an xlsx"),
        ("a.csv", b"Prompt, prompt\na,b", "a.csv:1: the header names 'prompt' twice"),
        ("a.txt", b"\n", "has no rows"),
        ("a.doc", b"a", "expected a file ending in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / name, {})
