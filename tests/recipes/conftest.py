"""Stand-ins for the public data sets: a few made-up rows in the shape that each is published in."""

import csv
import json

import datasets
import h5py
import numpy as np
import pytest

from tests.support import tiny_vision
from trainer.data import hub, public

TEXTS = ["a b c d e f", "b a d c f e", "c d a b g h", "d e f g a b", "e f a c h i"]
M2 = "".join(f"S {text}\nA 1 2|||R:OTHER|||j|||REQUIRED|||-NONE-|||0\n\n" for text in TEXTS)
ROBOTS = {"hopper": (11, 3), "halfcheetah": (17, 6), "walker2d": (17, 6), "ant": (111, 8)}
HUB = {
    "openai/gsm8k": lambda n, text: {"question": text, "answer": f"It is <<{n}+0={n}>>{n}.\n#### {n}"},
    "hiyouga/geometry3k": lambda n, text: {
        "images": [tiny_vision.shape("red", n)],
        "problem": f"<image>{text}",
        "answer": str(n),
    },
    "stanfordnlp/imdb": lambda n, text: {"text": text, "label": n % 2},
    "allenai/common_gen": lambda n, text: {
        "concept_set_idx": n // 2,
        "concepts": ["a", "bcd"[n // 2]],
        "target": text,
    },
    "abisee/cnn_dailymail": lambda n, text: {"article": text, "highlights": "a b .\nc d .", "id": str(n)},
    "Helsinki-NLP/news_commentary": lambda n, text: {
        "id": str(n),
        "translation": {"de": text * bool(n), "en": text},
    },
    "wmt/wmt16": lambda n, text: {"translation": {"de": text[::-1], "en": text}},
    "li2017dailydialog/daily_dialog": lambda n, text: {
        "dialog": [f" {word} " for word in text.split()],
        "act": [3, 4, 3, 4, 3, 1 + n % 2],
        "emotion": [0] * 6,
    },
    "CarperAI/openai_summarize_comparisons": lambda n, text: {
        "prompt": f"POST: {text}",
        "chosen": "TL;DR:  a b",
        "rejected": "TL;DR:  c",
    },
    "CarperAI/openai_summarize_tldr": lambda n, text: {"prompt": f"POST: {text}\nTL;DR: ", "label": "a b"},
    "sentence-transformers/coco-captions": lambda n, text: {"caption1": text, "caption2": "a"},
}


def cell(value, *, header=False, span=1):
    return {"value": value, "is_header": header, "column_span": span, "row_span": 1}


TABLE = {
    "table_page_title": "a",
    "table_section_title": "",
    "table": [
        [cell("b", header=True), cell("c", header=True, span=2)],
        [cell("d", header=True), cell("e", header=True), cell("f", header=True)],
        [cell("g", header=True), cell("h"), cell("i")],
    ],
    "highlighted_cells": [[2, 2]],
    "sentence_annotations": [{"original_sentence": "a", "final_sentence": "g i"}],
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A folder with each download under the last part of its address, and each archive unpacked."""
    folder = tmp_path_factory.mktemp("published")
    for split in ("train", "dev"):
        write(folder / f"totto_data.zip/totto_data/totto_{split}_data.jsonl", f"{json.dumps(TABLE)}\n" * 3)
    problem = {"text": "a b", "test_list": ["assert f(1) == 2"], "test_setup_code": ""}
    write(
        folder / "mbpp.jsonl",
        "".join(f"{json.dumps(problem | {'task_id': n})}\n" for n in (11, 511, 601, 602)),
    )
    for name in ("ABC.train.gold.bea19.m2", "ABCN.dev.gold.bea19.m2"):
        write(folder / "wi+locness_v2.1.bea19.tar.gz/wi+locness/m2" / name, M2)
    write(folder / "conll14st-test-data.tar.gz/conll14st-test-data/noalt/official-2014.combined.m2", M2)
    stories = [{"document_id": split, "set": split} for split in ("train", "valid", "test")]
    write_csv(folder / "summaries.csv", [story | {"summary": " A b,\nc."} for story in stories])
    write_csv(
        folder / "qaps.csv",
        [each | {"question": "D e?", "answer1": "F", "answer2": "g "} for each in stories],
    )
    generator = np.random.default_rng(0)
    for robot, (observations, actions) in ROBOTS.items():
        with h5py.File(folder / f"{robot}_medium-v2.hdf5", "w") as file:
            for name, shape in {
                "observations": (40, observations),
                "actions": (40, actions),
                "rewards": 40,
            }.items():
                file[name] = generator.normal(size=shape)
            file["terminals"], file["timeouts"] = np.arange(40) == 19, np.arange(40) == 39
    return folder


@pytest.fixture
def public_data(published, monkeypatch):
    def table(source):
        return datasets.Dataset.from_list([HUB[source.dataset](*each) for each in enumerate(TEXTS)])

    monkeypatch.setattr(hub, "load", table)
    monkeypatch.setattr(public, "download", lambda url: published / url.rpartition("/")[2])
