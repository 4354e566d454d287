"""The worker process that generates a split's items. It reads a request as JSON, and prints JSON."""

import hashlib
import json
import math
import random
import signal
import sys
from collections import Counter
from collections.abc import Mapping
from itertools import count
from typing import Any

from trainer.data.gym import library, scoring
from trainer.errors import InputError, first_line

ITEM_SECONDS = 60  # of CPU time. With settings that nothing satisfies, some generators search for ever
PATIENCE = 1000  # a generator is taken to be exhausted after this many items in a row that were of no use


def split_of(question: str) -> str:
    """Return the only split that may have a question. Of every eight, six are for training.

    A generator that words one problem in several ways can still have that problem in two splits.
    """
    return {0: "val", 1: "test"}.get(hashlib.sha256(question.encode()).digest()[0] % 8, "train")


def generate(name: str, settings: Mapping[str, Any], split: str, size: int) -> dict[str, Any]:
    """Return a split's first `size` distinct items, and how many were left out for each cause.

    Seeds cannot keep splits apart: item n of the seed s is item 0 of s + n, and small generators repeat.
    """
    items, left_out, seen = list[dict[str, Any]](), Counter[str](), set[str]()
    last_kept = 0
    for number in count():
        if len(items) == size or number - last_kept > PATIENCE:
            break
        signal.setitimer(signal.ITIMER_PROF, ITEM_SECONDS)
        if number % library.CHUNK == 0:
            dataset = library.generator(name, settings, seed=1 + number)
        random.seed(number)  # a few generators draw from the global one
        try:
            entry = _literal(dataset[number % library.CHUNK])
        except Exception as error:
            left_out[f"on which the generator failed with {type(error).__name__}"] += 1
            continue
        question, answer = entry["question"].strip(), entry["answer"]
        if question in seen or split_of(question) != split:
            continue
        seen.add(question)
        answer = None if answer is None else str(answer).strip()  # a puzzle with many solutions may have none
        if answer is not None and scoring.score(name, dataset, answer, repr(entry)) < 1:
            left_out["whose own answer does not score 1"] += 1
            continue
        items.append({"question": question, "answer": answer, "entry": repr(entry)})
        last_kept = number
    signal.setitimer(signal.ITIMER_PROF, 0)
    return {"items": items, "left_out": left_out}


def _literal(value: Any) -> Any:
    """Return a value in the types that `ast.literal_eval` reads. JSON would lose some scorers' tuples."""
    if isinstance(value, dict):
        return {_literal(key): _literal(each) for key, each in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(map(_literal, value))
    if type(value).__module__ == "numpy":
        return _literal(value.tolist())
    is_plain = value is None or type(value) in (str, int, bool)
    return value if is_plain or (type(value) is float and math.isfinite(value)) else str(value)


if __name__ == "__main__":
    output = sys.stdout
    scoring.silence()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    try:
        json.dump(generate(**json.load(sys.stdin)), output)
    except InputError as refusal:
        json.dump({"error": first_line(refusal)}, output)
    output.flush()
