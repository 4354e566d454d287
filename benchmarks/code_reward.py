"""The CPU time of the reward `code` for a trivial program, beside a plain `python -c`, and its verdicts.

With --humaneval or --mbpp and that data set's published file, it also scores every reference solution, as it
is and with its functions' bodies removed.
"""

import argparse
import ast
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from trainer.data.rows import Row, read_rows
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.method import Context
from trainer.runs import provenance
from trainer.text.config.code import CodeSettings
from trainer.text.rewards.batch import RewardBatch
from trainer.text.rewards.code import Code

FUNCTION = "def add(a, b):\n    return a + b\n"
TRIVIAL = {
    "three asserts": (FUNCTION, {"tests": [f"assert add({n}, 1) == {n + 1}" for n in range(3)]}),
    "three calls": (
        FUNCTION,
        {"entry_point": "add", "tests": [{"input": [n, 1], "output": n + 1} for n in range(3)]},
    ),
    "one standard input": ("print(int(input()) + 1)\n", {"tests": [{"input": "1", "output": "2"}]}),
}


def reward(**settings):
    context = Context(Ranks(torch.device("cpu")), torch.float32, print)
    code = Code(CodeSettings(type="code", **settings), context)
    return lambda rows, texts: code(RewardBatch(list(rows), texts, [[]] * len(texts), 0, 1))


def timed(work):
    """Return the result of some work, its CPU time with that of its processes, and its wall time."""
    before, start = sum(os.times()[:4]), time.perf_counter()
    return work(), sum(os.times()[:4]) - before, time.perf_counter() - start


def trivial(count):
    _, plain, _ = timed(lambda: [subprocess.run([sys.executable, "-c", FUNCTION]) for _ in range(count)])
    print(f"{'python -c, unconfined':24}{plain / count:.3f} CPU s a program")
    score = reward()
    for name, (program, columns) in TRIVIAL.items():
        rows = [Row({"prompt": "Add.", **columns}, name)] * count
        texts = [f"{program}# {n}" for n in range(count)]  # equal ones would run only once
        scores, cpu, wall = timed(lambda: score(rows, texts))  # noqa: B023
        assert scores == [1.0] * count
        print(f"{name:24}{cpu / count:.3f} CPU s a program, {cpu / plain:.1f}x; {cpu / wall:.1f} cores busy")


def without_bodies(source):
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.body = [ast.Pass()]
    return ast.unparse(tree)


def published(name, rows, score, solutions, emptied):
    for kind, texts, expected in (("reference solutions", solutions, 1.0), ("without bodies", emptied, 0.0)):
        scores, cpu, _ = timed(lambda: score(rows, texts))  # noqa: B023
        odd = [row["task_id"] for row, each in zip(rows, scores, strict=True) if each != expected]
        print(f"{name}, {kind}: {scores.count(1.0)} of {len(rows)} score 1, in {cpu:.0f} CPU s; wrong: {odd}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=64)
    parser.add_argument("--humaneval", type=Path, help="HumanEval.jsonl.gz")
    parser.add_argument("--mbpp", type=Path, help="mbpp.jsonl")
    arguments = parser.parse_args()
    print(f"{provenance.usable_cores()} cores of {provenance.processor()}; Python {sys.version.split()[0]}")
    if arguments.programs:
        trivial(arguments.programs)
    if arguments.humaneval:
        rows = read_rows(arguments.humaneval, {}, "prompt")
        solutions = [row["canonical_solution"] for row in rows]
        published("HumanEval", rows, reward(tests="test"), solutions, ["    pass\n"] * len(rows))
    if arguments.mbpp:
        rows = read_rows(arguments.mbpp, {"prompt": "text"}, "prompt")
        solutions = [row["code"] for row in rows]
        published("MBPP", rows, reward(tests="test_list"), solutions, list(map(without_bodies, solutions)))


if __name__ == "__main__":
    main()
