"""Download the public data sets of the recipes, and write them in the shapes that the recipes read.

They come from the hub, or from an address of their makers. Prompts are worded as in the papers.
"""

import csv
import json
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, product
from pathlib import Path
from typing import Any

from trainer.data import hub
from trainer.errors import InputError, RlkError, first_line, suggest
from trainer.spec.sources import HubData

Rows = Iterator[dict[str, Any]]
# Rows to write as JSON Lines, or a file to copy.
Content = Iterable[dict[str, Any]] | Path

_ON_THE_HUB = {"train": "train", "val": "validation", "test": "test"}
_NARRATIVEQA = "904246f6d1fe99a99a08a03501fe3e619af2cee5"
_MBPP = "2251e8c67a7fe7d6348714967ee101080b28e956"
_END_OF_UTTERANCE = "<EOU>"


def hub_table(dataset: str, split: str, config: str | None = None, revision: str = "main") -> Any:
    """Return a split of a hub data set, as a `datasets.Dataset`."""
    return hub.load(HubData(dataset=dataset, config=config, split=split, revision=revision))


def download(url: str) -> Path:
    """Return the cached copy of a file, or for an archive the folder of its contents."""
    import datasets  # it takes seconds to import

    try:
        return Path(datasets.DownloadManager().download_and_extract(url))
    except Exception as error:  # its own, or its HTTP client's
        raise RlkError(f"cannot download {url}: {first_line(error)}") from None


def imdb(split: str) -> Rows:
    """Yield reviews with their first half as the prompt. The training reviews are cut 80 to 20."""
    table = hub_table("stanfordnlp/imdb", "test" if split == "test" else "train").shuffle(seed=42)
    cut = int(0.8 * len(table))
    rows = {"train": range(cut), "val": range(cut, len(table)), "test": range(min(5000, len(table)))}
    for review in table.select(rows[split]):
        words = review["text"].split()
        yield {"prompt": " ".join(words[: max(1, len(words) // 2)]), "references": [review["text"]]}


def imdb_scored() -> Rows:
    """Yield all labelled reviews, with the reward 1 for a positive one and 0 for a negative one."""
    for split in ("train", "test"):
        for review in hub_table("stanfordnlp/imdb", split):
            yield {"text": review["text"], "reward": review["label"]}


def imdb_opening() -> Rows:
    """Yield the one prompt that trlx continues, as often as it does."""
    yield from [{"prompt": "I don't know much about Hungarian underground"}] * 256


def commongen(split: str) -> Rows:
    """Yield each set of concepts once, with all of its sentences."""
    sentences = defaultdict(list)
    for row in hub_table("allenai/common_gen", _ON_THE_HUB[split]):
        sentences[" ".join(row["concepts"])].append(row["target"])
    for concepts, references in sentences.items():
        yield {"prompt": f"generate a sentence with: {concepts}.", "references": references}


def cnn_dailymail(split: str) -> Rows:
    """Yield news articles with their highlights."""
    for row in hub_table("abisee/cnn_dailymail", _ON_THE_HUB[split], "3.0.0"):
        yield {"prompt": f"Summarize: {row['article']}", "references": [row["highlights"]]}


def totto_tables(split: str) -> Rows:
    """Yield tables with the sentences that describe their highlighted cells."""
    folder = download("https://storage.googleapis.com/totto-public/totto_data.zip")
    name = f"totto_data/totto_{'dev' if split == 'val' else split}_data.jsonl"
    with (folder / name).open(encoding="utf-8") as lines:
        for example in map(json.loads, lines):
            references = [each["final_sentence"] for each in example["sentence_annotations"]]
            yield {"prompt": _linearised(example), "references": references}


def wmt16(split: str) -> Rows:
    """Yield English sentences with their German translations. Training takes WMT16's news commentary."""
    dataset = "Helsinki-NLP/news_commentary" if split == "train" else "wmt/wmt16"
    for row in hub_table(dataset, _ON_THE_HUB[split], "de-en"):
        english, german = (row["translation"][language].strip() for language in ("en", "de"))
        if english and german:
            yield {"prompt": f"translate English to German: {english}", "references": [german]}


def narrativeqa(split: str) -> Rows:
    """Yield each question before its story's summary, with both answers, in lower case as in UnifiedQA."""

    def records(name: str) -> Iterator[dict[str, str]]:
        url = f"https://raw.githubusercontent.com/google-deepmind/narrativeqa/{_NARRATIVEQA}/{name}"
        with download(url).open(encoding="utf-8", newline="") as file:
            yield from csv.DictReader(file)

    summaries = {row["document_id"]: row["summary"] for row in records("third_party/wikipedia/summaries.csv")}
    for row in records("qaps.csv"):
        if row["set"] == ("valid" if split == "val" else split):
            # UnifiedQA's separator is a backslash and an n, since T5 has no token for a new line.
            prompt = " ".join([row["question"], "\\n", *summaries[row["document_id"]].split()])
            answers = [row[name].strip().lower() for name in ("answer1", "answer2")]
            yield {"prompt": prompt.lower(), "references": list(filter(None, answers))}


def dailydialog(split: str) -> Rows:
    """Yield each utterance that has five before it, with its intent numbered from 0."""
    # The data set's main branch is a script, which `datasets` no longer runs.
    table = hub_table("li2017dailydialog/daily_dialog", _ON_THE_HUB[split], revision="refs/convert/parquet")
    for row in table:
        said = row["dialog"]
        for turn in range(5, len(said)):
            yield {
                "prompt": f"{_END_OF_UTTERANCE.join(said[turn - 5 : turn])} {_END_OF_UTTERANCE}",
                "references": [said[turn] + _END_OF_UTTERANCE],
                "last_utterance": f"{said[turn - 1]} ",
                "intent": row["act"][turn] - 1,
            }


def mbpp(split: str) -> Rows:
    """Yield programming problems with their tests. A prompt shows the first, which names the function."""
    numbers = {"test": range(11, 511), "val": range(511, 601), "train": range(601, 975)}[split]
    url = f"https://raw.githubusercontent.com/google-research/google-research/{_MBPP}/mbpp/mbpp.jsonl"
    with download(url).open(encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            if row["task_id"] in numbers:
                prompt = f"{row['text']} Your Python code should pass this test:\n{row['test_list'][0]}"
                yield {"prompt": prompt} | {name: row[name] for name in ("test_list", "test_setup_code")}


def tldr_pairs() -> Rows:
    """Yield posts with a better and a worse summary."""
    for row in hub_table("CarperAI/openai_summarize_comparisons", "train"):
        summaries = {name: row[name].removeprefix("TL;DR:").strip() for name in ("chosen", "rejected")}
        yield {"prompt": f"{row['prompt']} TL;DR:"} | summaries


def tldr_posts() -> Rows:
    """Yield the first 1,000 validation posts with their authors' summaries."""
    for row in hub_table("CarperAI/openai_summarize_tldr", "valid[:1000]"):
        yield {"prompt": row["prompt"], "references": [row["label"]]}


def captions(split: str) -> Rows:
    """Yield COCO's distinct captions. A fixed 256 of them are for validation."""
    table = hub_table("sentence-transformers/coco-captions", "train").shuffle(seed=0)
    distinct = list(dict.fromkeys(caption.strip() for caption in table["caption1"]))
    cut = min(256, len(distinct) // 2)
    yield from ({"prompt": caption} for caption in (distinct[:cut] if split == "val" else distinct[cut:]))


def _in_archive(url: str, name: str) -> Path:
    return download(url) / name


def _d4rl(name: str) -> Path:
    return download(f"https://rail.eecs.berkeley.edu/datasets/offline_rl/gym_mujoco_v2/{name}")


def _splits(rows: Callable[[str], Rows], *splits: str) -> dict[str, Callable[[], Content]]:
    return {f"{split}.jsonl": partial(rows, split) for split in splits or _ON_THE_HUB}


_BEA = "https://www.cl.cam.ac.uk/research/nl/bea2019st/data/wi+locness_v2.1.bea19.tar.gz"
_CONLL = "https://www.comp.nus.edu.sg/~nlp/conll14st/conll14st-test-data.tar.gz"
_D4RL_FILES = [
    f"{robot}_{policy}-v2.hdf5"
    for robot, policy in product(
        ("ant", "halfcheetah", "hopper", "walker2d"),
        ("random", "medium", "medium_replay", "medium_expert", "expert"),
    )
]

# By the name of a folder, and then of a file in it.
DATA_SETS: dict[str, dict[str, Callable[[], Content]]] = {
    "bea2019": {
        "train.m2": partial(_in_archive, _BEA, "wi+locness/m2/ABC.train.gold.bea19.m2"),
        "dev.m2": partial(_in_archive, _BEA, "wi+locness/m2/ABCN.dev.gold.bea19.m2"),
    },
    "cnn_dailymail": _splits(cnn_dailymail),
    "coco_captions": _splits(captions, "train", "val"),
    "commongen": _splits(commongen, "train", "val"),
    "conll2014": {
        "test.m2": partial(_in_archive, _CONLL, "conll14st-test-data/noalt/official-2014.combined.m2")
    },
    "d4rl": {name: partial(_d4rl, name) for name in _D4RL_FILES},
    "dailydialog": _splits(dailydialog),
    "imdb": _splits(imdb) | {"scored.jsonl": imdb_scored, "opening.jsonl": imdb_opening},
    "mbpp": _splits(mbpp),
    "narrativeqa": _splits(narrativeqa),
    "tldr": {"pairs.jsonl": tldr_pairs, "val.jsonl": tldr_posts},
    "totto": _splits(totto_tables, "train", "val"),
    "wmt16": _splits(wmt16),
}


def _linearised(example: Mapping[str, Any]) -> str:
    """Write a ToTTo table (Parikh et al., 2020) as text: its titles, and its highlighted cells."""
    cells = "".join(
        _tagged("cell", " ".join(_cell_with_headers(example["table"], row, place)))
        for row, place in example["highlighted_cells"]
    )
    titles = (
        _tagged(name, example[f"table_{name}"])
        for name in ("page_title", "section_title")
        if example[f"table_{name}"]
    )
    return ("".join(titles) + _tagged("table", cells.strip())).strip()


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}> {text} </{tag}> "


def _cell_with_headers(table: list[list[dict[str, Any]]], row: int, place: int) -> Iterator[str]:
    """Yield a cell's text, then the headers above it that share a column, and then those to its left."""
    start, end = _columns(table[row])[place]
    yield table[row][place]["value"]
    for above in table[:row]:
        for cell, (left, right) in zip(above, _columns(above), strict=True):
            if cell["is_header"] and left < end and start < right:
                yield _tagged("col_header", cell["value"]).strip()
    for cell in table[row][:place]:
        if cell["is_header"]:
            yield _tagged("row_header", cell["value"]).strip()


def _columns(row: list[dict[str, Any]]) -> list[tuple[int, int]]:
    """Return the first column of each cell, and the column after its last."""
    ends = list(accumulate(cell["column_span"] for cell in row))
    return list(zip([0, *ends], ends, strict=False))


def fetch(missing: Sequence[Path]) -> Iterator[Path]:
    """Write some files, and yield each as it is done. A file's folder is named after its data set."""
    for path in missing:
        if (name := path.parent.name) not in DATA_SETS:
            raise InputError(
                f"no such file: {path}. Its folder is not named after a data set that rlk can download; "
                f"{suggest(name, DATA_SETS)}"
            )
        if path.name not in DATA_SETS[name]:
            raise InputError(
                f"{path}: the data set {name} has no such file; {suggest(path.name, DATA_SETS[name])}"
            )
    for path in missing:
        _write(path, DATA_SETS[path.parent.name][path.name]())
        yield path


def _write(path: Path, content: Content) -> None:
    """Write a file whole or not at all, since one that exists is never fetched again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        partial = Path(folder, path.name)
        if isinstance(content, Path):
            shutil.copyfile(content, partial)
        else:
            _write_rows(partial, content)
        partial.rename(path)


def _write_rows(path: Path, rows: Iterable[object]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
