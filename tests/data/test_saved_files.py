"""Files that are easily misread: each gives the right rows, a notice, or a refusal."""

import bz2
import csv
import datetime
import gzip
import json
import lzma
import time
import tracemalloc
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest

from trainer import methods
from trainer.cli import jobs
from trainer.data import notices, records
from trainer.data.indexed import Indexed
from trainer.data.rows import read_rows
from trainer.errors import InputError
from trainer.launch import prepare
from trainer.methods.gec.settings import CorpusData
from trainer.spec import loading, yaml_io

POLISH = "Opisz łąkę i żółwia"
CHAT = [{"role": "user", "content": 'it\'s "hi"'}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notices.notify.cache_clear()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def cells(source, **options):
    return [list(row.values()) for row in read_rows(Path(source), {}, "prompt", **options)]


def job(*overrides):
    write("job.yaml", "method: rloo\nmodel: {name: m/m}\ndata: {train: a.txt}\nrewards: [length]")
    return loading.load("job.yaml", overrides, methods.SCHEMAS)


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize(
    ("name", "body", "rows", "notice"),
    [
        ("a.tsv", '"Hamlet" is?\tx', [['"Hamlet" is?', "x"]], "a.tsv:2: a quote"),
        ("a.tsv", '"a\tx\nb\ty\n5"\tz', [['"a', "x"], ["b", "y"], ['5"', "z"]], "kept as typed"),
        ("a.tsv", 'a\t"x\nb\ty"', [["a", '"x'], ["b", 'y"']], "kept as typed"),
        ("a.tsv", 'a\t"if x:\n\ty"', [["a", "if x:\n\ty"]], ""),
        ("a.csv", '"a,x\nb,"y, z"', [['"a', "x"], ["b", "y, z"]], "kept as typed"),
        ("a.csv", '"A" or B,"y, z"', [['"A" or B', "y, z"]], "kept as typed"),
        ("a.csv", '"f(a,b)\ng()",x', [["f(a,b)\ng()", "x"]], "a quote joins lines"),
        ("a.csv", '"a, b\nc",x', [["a, b\nc", "x"]], ""),
        ("a.csv", '"a b", "c, d"\ne, f\ng," ""h"""', [["a b", "c, d"], ["e", " f"], ["g", ' "h"']], ""),
        (
            "a.csv",
            "a,b\n\ufeffPrompt,references\nc,d",
            [["a", "b"], ["c", "d"]],
            "a.csv:3: a repeated header",
        ),
        ("a.csv", "total,1\nb,2\nTotal:,3", [["total", "1"], ["b", "2"]], "a.csv:4: a row of totals"),
        ("a.csv", "a,b\nsum,to add up", [["a", "b"], ["sum", "to add up"]], ""),
        ("a.csv", "a,\"['b', 'c']\"\nd,\"[1, 2]\"", [["a", ["b", "c"]], ["d", "[1, 2]"]], "several answers"),
    ],
)
@pytest.mark.parametrize("indexed_from", [1, 1000])
def test_a_tables_rows(monkeypatch, capsys, indexed_from, name, body, rows, notice):
    monkeypatch.setattr(records, "INDEXED_FROM_ROWS", indexed_from)
    header = "prompt\treferences" if name == "a.tsv" else "prompt,references"
    assert cells(write(name, f"{header}\n{body}\n")) == rows
    said = capsys.readouterr().err
    assert notice in said and said.count("notice:") == bool(notice)


def test_spaces_after_the_headers_commas_are_no_part_of_any_cell():
    assert cells(write("a.csv", 'prompt, references\n"a b", "c\nd"\ne, f\n')) == [["a b", "c\nd"], ["e", "f"]]


@pytest.mark.parametrize("spell", [repr, json.dumps])
def test_a_chat_in_a_cell_is_a_chat(spell):
    other = spell([{"from": "Oslo", "role": "port"}])
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["question", "completion"], [spell(CHAT), other]])
    (row,) = read_rows(Path("a.csv"), {"prompt": "question"}, "prompt")
    assert (row["prompt"], row["completion"]) == (CHAT, other)


def test_a_workbooks_cells_are_read_as_they_are_shown(capsys):
    shown = [
        (7, "000", "007"),
        (0.25, "0%", "25%"),
        (0.125, "0.00", "0.13"),
        (1.75, "# ?/?", "1 3/4"),
        (1000.5, "$#,##0.00", "$1,000.50"),
        (-1200, "#,##0_);[Red](#,##0)", "(1,200)"),
        (3, "#,##0.00\\ [$€-407]", "3.00 €"),
        (12345, "0.00E+00", "1.23E+04"),
        (5550123, "000\\-0000", "555-0123"),
        (2.5, '0.0#" kg"', "2.5 kg"),
        (1e-5, "General", "0.00001"),
        (0.1 + 0.2, "General", "0.3"),
        ("a_x000D_\nb", "General", "a\nb"),
        (5000, "0,", "5000"),
        (datetime.date(2024, 3, 4), "d/m", "2024-03-04"),
        ("#N/A", "General", "#N/A"),
    ]
    book = openpyxl.Workbook()
    book.active.append(["prompt", "reward"])
    for number, (value, number_format, _) in enumerate(shown, 2):
        book.active.cell(number, 1, value).number_format = number_format
        book.active.cell(number, 2, 0.256).number_format = "0%"
    book.save("a.xlsx")
    assert cells("a.xlsx", numeric=["reward"]) == [[text, 0.256] for _, _, text in shown]
    said = capsys.readouterr().err
    assert "row 15: a number is read without" in said and "row 16: a date" in said
    assert "row 17: a formula's error" in said


def test_a_parquet_value_that_python_cannot_hold_is_refused_with_its_row():
    times = pyarrow.array([0, 2**62], pyarrow.timestamp("us"))
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a", "b"], "t": times}), "a.parquet")
    with pytest.raises(InputError, match=r"a\.parquet: row 2: the column 't' cannot be read"):
        cells("a.parquet")


@pytest.mark.parametrize("text", ["Il dit «\xa0à\xa0demain\xa0»", "“AMANHÃ” é outro dia", "a→b", "√2", "✓✓"])
def test_utf_and_western_text_are_read_without_a_setting(capsys, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert cells(write("a.txt", text.encode(encoding))) == [[text]]
    assert not capsys.readouterr().err
    if len(text) > 3:
        assert cells(write("a.txt", text.encode("cp1252"))) == [[text]]
        assert repr(text) in capsys.readouterr().err


def test_an_accent_far_into_a_file_is_guessed_too():
    assert cells(write("a.txt", ("plain words " * 100_000 + "\ncafé").encode("cp1252")))[1] == ["café"]


def test_a_guess_is_told_once_by_check_and_before_a_run_and_the_setting_overrides_it(capsys, monkeypatch):
    monkeypatch.setattr("trainer.launch.hub.read_config", lambda model: {})
    write("a.txt", f"plain\n{POLISH}".encode("cp1250"))
    loaded = job("data.val=0.5")
    for command in (lambda: jobs.check("job.yaml", ["data.val=0.5"]), lambda: prepare.check(loaded)):
        notices.notify.cache_clear()
        command()
        said = capsys.readouterr().err
        assert said.count("line 2 as 'Opisz ³¹kê i ¿ó³wia'") == 1 and "data.encoding" in said
    assert job("data.encoding=cp1250").read_data()["train"][1]["prompt"] == POLISH
    assert not capsys.readouterr().err
    with pytest.raises(InputError, match=r"data\.encoding: .*'rot13' is not an encoding"):
        job("data.encoding=rot13")


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
def test_a_damaged_line_is_shown_as_read_and_spoils_no_other(capsys, start):
    write("a.txt", start + "Translate 猫\n".encode() + b"caf\xe9\n" + "très\n".encode())
    assert cells("a.txt") == [["Translate 猫"], ["café"], ["très"]]
    assert "are read as Windows-1252, and line 2 as 'café'" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"a\.txt:2: not UTF-8"):
        cells("a.txt", encoding="utf-8")


def test_an_encoding_that_seems_wrong_or_has_no_effect_is_told(capsys):
    cells(write("a.txt", "café"), encoding="cp1250")
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"]}), "a.parquet")
    cells("a.parquet", encoding="cp1250")
    said = capsys.readouterr().err
    assert "a.txt: the file looks like UTF-8" in said and "data.encoding has no effect on a.parquet" in said


def test_the_grammar_and_diffusion_methods_take_the_encoding():
    for name in ("a.src", "a.ref0", "a.txt"):
        write(name, POLISH.encode("cp1250"))
    write("a.m2", f"S {POLISH}\n".encode("cp1250"))
    write("a.jsonl", f'{{"text": "a", "references": "{POLISH}"}}'.encode("cp1250"))
    sources = ["a.src", "a.m2", "a.jsonl", {"clean": "a.txt"}, {"source": "a.src", "references": ["a.ref0"]}]
    sentences = CorpusData(train=sources, encoding="cp1250").read("train").sentences
    assert {sentence.references for sentence in sentences} == {(tuple(POLISH.split()),)}
    write("job.yaml", "method: diffusion\nmodel: {name: m/m}\ndata: {train: a.txt, encoding: cp1250}")
    loaded = loading.load("job.yaml", ["rewards=[{type: closeness}]"], methods.SCHEMAS)
    assert loaded.read_split("train")[0]["prompt"] == POLISH


def test_a_notice_holds_no_secret(capsys, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "0123456789" * 9)
    cells(write("a.txt", f"é {'0123456789' * 9}".encode("cp1252")))
    assert "'é [secret]'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ending", "compress"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zst", zstd), ("ZSTD", zstd)],
)
def test_compressed_shards_are_read_whole_or_refused(monkeypatch, ending, compress):
    monkeypatch.setattr("subprocess.Popen", None)  # no helper program may be started
    write("all/1.jsonl", '"a"')
    shard = write(f"all/2.jsonl.{ending}", compress(b'"b"\n') + compress(b'"c"\n'))
    assert cells("all") == [["a"], ["b"], ["c"]]
    whole = shard.read_bytes()
    for damaged in (whole[:-5], whole[:10] + b"\xff" * 30, b'"not compressed"'):
        write(shard, damaged)
        with pytest.raises(InputError, match=rf"2\.jsonl\.{ending}: cannot be read"):
            cells("all")


@pytest.mark.parametrize("source", ["all", "all/*", "all/**/*"])
def test_files_that_are_not_training_data_are_named(capsys, source):
    for name in ("part.txt", "md5sums.txt", "dataset_info.json", "more.jsonl.lz4"):
        write(f"all/{name}", name)
    assert cells(source) == [["part.txt"]]
    assert "dataset_info.json, md5sums.txt, more.jsonl.lz4" in capsys.readouterr().err
    for name in ("eval.jsonl", "test.jsonl", "validation-0.txt"):
        held_out = write(f"all/{name}", '"a"')
        with pytest.raises(InputError, match=f"another split: {name}"):
            cells(source)
        held_out.unlink()


def test_shards_of_one_split_are_read_and_a_copy_is_told(capsys):
    write("all/test-0.txt", "a")
    write("all/test-0.txt.gz", gzip.compress(b"a"))
    assert cells("all") == [["a"], ["a"]]
    assert "repeat other files there: test-0.txt.gz" in capsys.readouterr().err


def test_a_pattern_may_join_held_out_splits(capsys):
    write("dev.txt", "a")
    write("test.txt", "b")
    assert cells("*.txt") == [["a"], ["b"]]
    assert "several splits (dev, test), which are read as one" in capsys.readouterr().err


def test_a_line_keeps_its_number_after_a_blank_one():
    rows = read_rows(write("a.txt", "a\n\nb"), {}, "prompt")
    assert [(row.where, row["prompt"]) for row in rows] == [("a.txt:1", "a"), ("a.txt:3", "b")]


def test_a_validation_file_inside_the_training_folder_is_told(capsys):
    write("all/a.txt", "a")
    write("all/b.txt", "b")
    job("data={train: all, val: all/b.txt}").read_data()
    assert "b.txt: data.val is also part of data.train" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["all", "all/**/*.txt"])
@pytest.mark.parametrize(("target", "message"), [("gone", "is a broken link"), (".", "form a loop")])
def test_bad_links_are_refused(source, target, message):
    write("all/a.txt", "a")
    Path("all/b.txt").symlink_to(target)
    with pytest.raises(InputError, match=rf"b\.txt: .*{message}"):
        cells(source)


@pytest.mark.parametrize("form", ["jsonl", "csv", "txt", "txt.gz", "parquet"])
def test_shards_that_are_large_together_are_not_held(monkeypatch, form):
    monkeypatch.setattr(records, "INDEXED_FROM_BYTES", 2**23)
    monkeypatch.setattr(records, "_SPOOLED_FROM_BYTES", 1)
    prompts = [f"{number} {'a' * 3000}" for number in range(100)]
    text = "\n".join(map(json.dumps, prompts) if form == "jsonl" else ["prompt"] * (form == "csv") + prompts)
    for shard in range(40):
        file = write(f"all/{shard}.{form}", gzip.compress(text.encode()) if "gz" in form else text)
        if form == "parquet":
            pyarrow.parquet.write_table(pyarrow.table({"prompt": prompts}), file)
    tracemalloc.start()
    rows = read_rows(Path("all"), {}, "prompt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert isinstance(rows, Indexed) and peak < 40 * len(text) / 4
    assert [row["prompt"] for row in rows] == prompts * 40


@pytest.mark.parametrize(
    ("name", "text"), [("a.jsonl", '"é"\n"b"\n'), ("a.txt", "é\r\nb\r\n"), ("a.csv", 'prompt\n"é\né"\nb\n')]
)
def test_an_indexed_file_that_changes_is_never_read(monkeypatch, name, text):
    monkeypatch.setattr(records, "INDEXED_FROM_ROWS", 2)
    rows = read_rows(write(name, text), {}, "prompt")
    for change in (
        lambda: write(name, text.replace("b", "c")),
        lambda: write("other", text.replace("b", "c")).replace(name),
        lambda: write(name, ""),
        Path(name).unlink,
    ):
        write(name, text)
        assert rows[1] == {"prompt": "b"}
        change()
        with pytest.raises(InputError, match=rf"{name}:\d: the file (has changed|can no longer)"):
            rows[1]


def test_very_many_lines_are_refused_and_very_many_columns_read_quickly():
    write("a.txt.gz", gzip.compress(b"a\n" * 2**20) * 64)
    names = ["prompt", *(f"c{number}" for number in range(40_000))]
    write("a.csv", f"{','.join(names)}\n{'1,' * len(names)}")
    start = time.process_time()
    with pytest.raises(InputError, match=r"a\.txt\.gz: holds over 20,000,000 lines"):
        cells("a.txt.gz")
    assert cells("a.csv") == [["1"] * len(names)]
    assert time.process_time() - start < 5


def test_yaml_merges_mappings():
    text = "a: &a {x: 1, y: 1}\nb: &b {<<: *a, z: 2}\nc: {y: 3, <<: [{x: 4}, *b], '<<': 5}"
    document = yaml_io.parse(text, "job.yaml", Path())
    assert document.value["c"] == {"x": 4, "y": 3, "z": 2, "<<": 5}
    assert str(document.place_of(("c", "z"))) == "job.yaml:2"
    for bad, message in (("a: {<<: 1}", "<< takes a mapping"), ("a: &a {<<: *a}", "levels of nesting")):
        with pytest.raises(InputError, match=f"job.yaml:1: .*{message}"):
            yaml_io.parse(bad, "job.yaml", Path())
