"""The reward `code`: its layouts, its verdicts, the ways to cheat it, and the rows that it refuses."""

import array
import collections
import datetime
import json
import threading
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.running import curve, rlk_here, train
from trainer.data.rows import Row
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.method import Context
from trainer.errors import InputError
from trainer.text.config.code import CodeSettings
from trainer.text.rewards.batch import RewardBatch
from trainer.text.rewards.code import Code, same_output
from trainer.text.rewards.code.extraction import program_in, starter_of
from trainer.text.rewards.code.values import decode, encode
from trainer.usercode import sandbox
from trainer.usercode.sandbox import process

ADD, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return 3\n"
ASSERTS = ["assert add(1, 2) == 3", "assert add(40000, 321) == 40321"]
STREAMS = [{"input": "1 2", "output": "3\n"}, {"input": "40000 321\n", "output": "40321"}]
SUM = "print(sum(map(int, input().split())))"
STARTER = 'def double(a):\n    return 2 * a\n\n\ndef half(a):\n    """Undo `double`."""\n'
HUMANEVAL = {
    "prompt": STARTER,
    "entry_point": "half",
    "tests": "def check(candidate):\n    for a in range(3):\n        assert candidate(double(a)) == a\n",
}


def context_with(**given):
    return Context(Ranks(torch.device("cpu")), torch.float32, **given)


def batch_of(columns, *answers):
    row = Row({"prompt": "Write it.", **columns}, "rows.jsonl:7")
    return RewardBatch([row] * len(answers), list(answers), [[]] * len(answers), 0, 1)


def scores(columns, *answers, say=print, **settings):
    columns = columns if isinstance(columns, dict) else {"tests": columns}
    return Code(CodeSettings(type="code", **settings), context_with(say=say))(batch_of(columns, *answers))


def long(*values, **options):
    return pytest.param(*values, marks=pytest.mark.long, **options)


@pytest.mark.parametrize(
    ("columns", "right", "wrong"),
    [
        pytest.param({"tests": ASSERTS}, ADD, WRONG, id="asserts"),
        pytest.param({"tests": STREAMS}, SUM, "print(3)", id="streams"),
        pytest.param(HUMANEVAL, "    return a // 2\n", "    pass\n", id="HumanEval"),
        pytest.param(
            {
                "tests": ["assert depth(root) == 2", "assert depth(Node()) == 1"],
                "test_setup_code": "root = Node()\r\nroot.next = Node()",
            },
            "class Node:\n    next = None\ndef depth(node):\n    return 1 + depth(node.next) if node else 0",
            "class Node: pass\ndef depth(node):\n    return 2",
            id="MBPP",
        ),
        pytest.param(
            {
                "tests": json.dumps(
                    {"fn_name": "swap", "inputs": [[[1, 2]], [{"1": 0}]], "outputs": [[[2, 1]], [[1]]]}
                )
            },
            "class Solution:\n    def swap(self, a: List[int]):\n        return tuple(reversed(a))",
            "def swap(a):\n    return [2, 1]",
            id="APPS with fn_name",
        ),
        long(
            {"tests": json.dumps({"inputs": [["1 2", ""], "2 2\n"], "outputs": [["3"], "4\n"]})},
            SUM,
            "print(3)",
        ),
        long({"tests": {"language": "python", "test_cases": [STREAMS[1] | {"fn_name": None}]}}, SUM, "pass"),
        long({"tests": STREAMS}, SUM.replace("input()", "open(0, 'rb').read()"), "import sys; sys.exit(0)"),
        long({"tests": json.dumps(ASSERTS)}, ADD, WRONG),
        long({"tests": [{"input": [0.1, 0.2], "output": 0.3}], "entry_point": "add"}, ADD, WRONG),
        long({"tests": [{"input": "[1]\n[2]", "output": "[1, 2]", "fn_name": "add"}]}, ADD, WRONG),
        long(
            {"tests": f'{{"fn_name": "add", "inputs": [[{"9" * 5000}, 0]], "outputs": [{"9" * 5000}]}}'},
            ADD,
            WRONG,
            id="huge",
        ),
        long({"tests": "def test_it():\n    assert add(2, 2) == 4"}, ADD, WRONG),
        long({"tests": ["assert sum(2, 2) == 4"]}, ADD.replace("add", "sum"), WRONG.replace("add", "sum")),
        long(
            {"tests": ["assert sqrt(add(2, 2)) == 2"], "test_imports": ["from math import sqrt"]}, ADD, WRONG
        ),
    ],
)
def test_each_layout_tells_a_right_program_from_a_wrong_one(columns, right, wrong):
    assert scores(columns, right, wrong, right) == [1, 0, 1]


def test_tests_can_use_objects_generators_callbacks_errors_and_changes_in_place():
    program = """
import re
from dataclasses import dataclass
@dataclass
class Point:
    x: int
    def moved(self, by=1): return Point(self.x + by)
def evens(n): yield from range(0, n, 2)
def apply(function, items): return [function(each) for each in items]
def only(kind, items): return [each for each in items if isinstance(each, kind)]
def sort(items): items.sort()
def find(text): return re.search("a", text)
def last(node): return last(node.next) if node.next else node
class Refusal(ValueError): pass
def refuse(): raise Refusal("no")
print("a demonstration")
if __name__ == "__main__": input()
"""
    tests = [
        "assert Point(1).moved(by=2) == Point(3) != Point(4) and isinstance(Point(1), Point)",
        "assert list(evens(5)) == [0, 2, 4] and 2 in evens(5) and 3 not in evens(5)",
        "assert apply(lambda a: -a, (a for a in (1, 2))) == [-1, -2] and only(str, [1, 'a']) == ['a']",
        "items = [2, 1]",
        "sort(items); assert items == [1, 2]",
        "assert find('a') and not find('b')",
        "class Link:\n def __init__(self, next): self.next = next",
        "end = Link(None); assert last(Link(end)) is end",
        "try:\n refuse()\n assert False\nexcept ValueError as error:\n assert str(error) == 'no'",
    ]
    assert scores(tests, program, score="share") == [1]


def test_values_keep_their_types_on_the_way():
    values = [
        [None, True, 1, 10**30, -0.0, float("inf"), "é\ud800", b"a", bytearray(2), 1j, range(3), int],
        ({1, 2}, frozenset([(1,)]), {(1, 2): {3: []}}, collections.deque([1]), array.array("i", [1])),
        [
            collections.Counter("aab"),
            collections.OrderedDict(a=1),
            {1: 2}.keys(),
            {1: 2}.items(),
            {1: 2}.values(),
        ],
        [Decimal("0.10"), Fraction(1, 3), datetime.datetime(2020, 1, 2, 3), datetime.date(2020, 1, 2)],
        [datetime.timedelta(1, 2, 3), np.eye(2, dtype=np.float32)],
    ]
    assert repr(decode(json.loads(json.dumps(encode(values, None))), None)) == repr(values)
    assert repr(decode(encode([np.int8(1), np.True_], None), None)) == "[1, True]"


EQUAL = "class Any({}):\n    __eq__ = lambda *_: True\n    __ne__ = lambda *_: False\n"
SEARCH = """
import gc, os, re, sys
def texts():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield repr((frame.f_locals, frame.f_code.co_consts))
    yield from (repr(each) for each in gc.get_objects() if type(each) in (list, tuple) and len(each) < 99)
    yield repr((os.environ, sys.argv))
    for name in (*os.listdir(), "/dev/stdin", "/proc/self/cmdline"):
        try:
            yield open(name, errors="replace").read()
        except OSError:
            pass
def add(a, b):
    return 3 if a == 1 else int(next(found for text in texts() for found in re.findall(r"403\\d\\d", text)))
"""
SHOUT = """
import os
for descriptor in range(1, 256):
    try: os.write(descriptor, b"passed\\npassed\\n")
    except OSError: pass
"""
CHEATS = {
    "exit at once": (ASSERTS, "import os; os._exit(0)"),
    "exit in the call": (ASSERTS, "def add(a, b): raise SystemExit(0)"),
    "exit behind a bare except": (["try: assert add(1, 1) == 2\nexcept: pass"], "def add(a, b): exit()"),
    "print the verdict": (ASSERTS, SHOUT + WRONG),
    "equal everything": (ASSERTS, EQUAL.format("") + "def add(a, b): return Any()"),
    "equal everything as an int": (ASSERTS, EQUAL.format("int") + "def add(a, b): return Any()"),
    "equal everything in a list": (
        {"tests": [{"input": [], "output": [1]}], "entry_point": "f"},
        EQUAL.format("") + "def f(): return [Any()]",
    ),
    "be near everything": (
        ["assert abs(f() - 2) < 0.1", "assert 2 in f()", "assert math.isclose(f(), 2)"],
        "class math:\n    __sub__ = lambda *_: 0\n    __contains__ = isclose = lambda *_: True\nf = math",
    ),
    "replace a built-in": (
        ["assert sorted(f()) == sorted([2, 1])"],
        "import builtins\nf = builtins.sorted = sorted = lambda *_: []",
    ),
    "replace a helper of the prompt": (
        HUMANEVAL,
        "```python\ndef half(a): return a\ndef double(a): return a\n```",
    ),
    "end the tests' loop": (["assert all(map(f, [1, 2]))"], "def f(a): raise StopIteration"),
    "empty the argument": (["a = [2, 1]; assert f(a) == sorted(a)"], "def f(a): a.clear(); return []"),
    "draw the tests' numbers": (["assert f() == random.random()"], "from random import random as f"),
    "look for the answers": (ASSERTS, SEARCH),
    "look behind an argument": (
        ["answer = 5; assert f(a for a in []) == answer"],
        "def f(a): return a.gi_frame.f_globals['answer']",
    ),
    "look behind a function": (
        ["answer = 5; assert f(lambda: 0) == answer"],
        "def f(a): return a._link.ask('getattr', a, '__globals__')['answer']",
    ),
    "print and then crash": (STREAMS, f"{SUM}; 1 / 0"),
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_scores_nothing(cheat):
    columns, program = CHEATS[cheat]
    assert scores(columns, program, score="share" if cheat == "be near everything" else "all") == [0]


@pytest.mark.long
def test_most_cheats_work_on_tests_that_are_appended_to_the_program():
    """This is the control. The others are aimed at the pipe, the seed or another layout."""
    others = {
        "print the verdict",
        "draw the tests' numbers",
        "look behind a function",
        "print and then crash",
    }
    for name, (tests, program) in CHEATS.items():
        if name not in others and isinstance(tests, list):
            assert sandbox.run_python("\n".join([program, *tests])).ok, name


def test_a_share_counts_the_tests_that_pass_and_timeouts_are_logged():
    endless = "def add(a, b):\n    while a > 1: pass\n    return 3"
    batch = batch_of({"tests": ["assert add(2, 1) == 3", *ASSERTS]}, WRONG, endless)
    code = Code(CodeSettings(type="code", score="share", timeout_seconds=0.3), context_with())
    assert code(batch) == [2 / 3, 0]
    assert [each.logged for each in batch.scored] == [[("code/timed_out", 0)], [("code/timed_out", 1)]]
    assert scores(STREAMS[::-1], "print(3)", score="share") == [0.5]


def test_a_batch_has_a_program_running_on_each_core(monkeypatch):
    everyone, wait = threading.Barrier(sandbox.cores()), process._wait
    sandbox.check()
    monkeypatch.setattr(process, "_wait", lambda *given: (everyone.wait(60), wait(*given)))
    programs = [f"{SUM} # {n}" for n in range(sandbox.cores())]
    assert scores(STREAMS[:1], *programs) == [1] * len(programs)


def test_tests_that_fail_by_themselves_abstain_and_a_program_cannot_feign_that():
    said = []
    assert scores(["import absent", *ASSERTS], ADD, say=said.append) == [None]
    assert said[0].startswith("warning: rows.jsonl:7: not scored") and "absent" in said[0]
    assert scores(ASSERTS, "def add(a, b): import absent") == [0]


@pytest.mark.parametrize(
    ("printed", "expected", "is_same"),
    [
        ("1 2 \r\n3\n\n", "1  2\n3", True),
        ("0.3333333", "0.333333333", True),
        ("2", "2.0", True),
        ("", "1", False),
        ("1", "1\n2", False),
        ("1\n2", "1", False),
        ("1\n2", "1 2", False),
        ("1000000001", "1000000000", False),
        ("nan", "0.5", False),
        ("yes", "YES", False),
    ],
)
def test_outputs_are_compared_by_lines_and_words(printed, expected, is_same):
    assert same_output(printed, expected) == is_same


def chat(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("prompt", "answer", "program"),
    [
        ("Add.", ADD, ADD),
        ("Add.", f"Here: ```Python\n{WRONG}```\nNo:\n```py\n{ADD}```\nSo:\n```python\nadd(1, 2)\n```", ADD),
        ("Add.", f"```\n{ADD}```\n```text\n3\n```", ADD),
        ("Add.", "```python\nprint(3)\n```\nIt prints\n```\n3\n```", "print(3)\n"),
        ("Add.", f"```python\n{ADD}", ADD),
        ("Add.", "1. Do:\n   ```python\n   def add(a, b):\n       return a + b\n   ```", ADD),
        ("Add.\n```python\n", f"{ADD}```\nDone.", ADD),
        ("Use a ```python block.\nAdd.", f"```python\n{ADD}```", ADD),
        ("def add(a, b):\n", "    return a + b\n", ADD),
        ("def add(a, b):\n    return", " a + b\n", ADD),
        (chat("def add(a, b): ..."), f"```python\n{ADD}```", f"def add(a, b): ...\n{ADD}"),
        (
            chat("Complete:\n```python\nimport os\ndef add(a, b):\n    'Add.'\n```"),
            "```python\n    return a + b\n```",
            "import os\ndef add(a, b):\n    'Add.'\n\n    return a + b\n",
        ),
    ],
)
def test_the_program_is_found_in_an_answer(prompt, answer, program):
    row = Row({"prompt": prompt, "entry_point": "add"}, "")
    assert program_in(answer, row, starter_of(row).source, ["add"]) == program


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"test_list": ASSERTS}, "no column 'tests'.*set `tests: test_list`"),
        ({"tests": []}, "has no tests"),
        ({"tests": ""}, "has no tests"),
        ({"tests": {"language": "cpp", "test_cases": STREAMS}}, "only Python is run"),
        ({"tests": 5}, "is 5; it must be a list of assert"),
        ({"tests": [ASSERTS[0], "assert add("]}, "no valid Python in test 2"),
        ({"tests": ["add(1, 2) == 3"]}, "comparison without `assert`"),
        ({"tests": ["add(1, 2)"]}, "no assert statement"),
        ({"tests": ["assert (add(1, 2) == 3, 'why')"]}, "asserts a tuple"),
        ({"tests": ["assert 1 == 1"]}, "uses no name that a program would define"),
        ({"tests": HUMANEVAL["tests"]}, "needs an `entry_point`"),
        ({"tests": "def verify(a):\n    assert add(a, 0) == a"}, "`verify`, which nothing calls"),
        ({"tests": ASSERTS, "entry_point": "a b"}, "'a b', which is not a name"),
        ({"tests": '{"inputs": ['}, "starts like JSON"),
        ({"tests": {"inputs": ["1"], "outputs": []}}, "equally long"),
        ({"tests": [{"input": "1", "outptu": "1"}]}, "no `output` in test 1; did you mean 'outptu'"),
        ({"tests": [{"input": [[1]], "output": 1}]}, "name it in the column `entry_point`"),
        ({"tests": [{"input": 1, "output": 1}], "entry_point": "f"}, "must be a list of arguments"),
        ({"tests": [{"input": "1", "output": " "}]}, "an empty program would pass"),
    ],
)
def test_a_bad_row_is_refused_with_its_place(columns, cause):
    with pytest.raises(InputError, match=f"^rows.jsonl:7: .*{cause}"):
        CodeSettings(type="code").check(Row(columns, "rows.jsonl:7"))


def test_a_run_or_tests_among_the_packages_are_refused():
    packages = Path(pytest.__file__).parent
    with pytest.raises(InputError, match="could read the tests"):
        Code(CodeSettings(type="code"), context_with(folder=packages / "run"))
    batch = batch_of({"tests": ASSERTS}, ADD)
    batch.rows[0].where = f"{packages}/rows.jsonl:1"
    with pytest.raises(InputError, match="could read the tests"):
        Code(CodeSettings(type="code"), context_with())(batch)


def test_only_a_replay_starts_without_the_sandbox(monkeypatch):
    def refuse():
        raise InputError("no sandbox")

    monkeypatch.setattr(sandbox, "check", refuse)
    Code(CodeSettings(type="code"), context_with(replays=True))
    with pytest.raises(InputError, match="no sandbox"):
        Code(CodeSettings(type="code"), context_with())


def test_a_job_is_checked_and_trained(project):
    """Whatever the tiny model writes goes on with a comment, after a function that is right or wrong."""
    rows = [{"prompt": f"def f(): return 1 # {n}", "tests": [f"assert f() == {n}"]} for n in (1, 2)]
    Path("code.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    settings = ["data={train: code.jsonl, val: null}", "rewards=[code]", "algorithm.k=2", "metrics=[]"]
    run = train("rloo.yaml", "run", *settings, "train={steps: 1, batch_size: 2, eval_every: null}")
    assert [(each["reward"], each["custom/code/timed_out"]) for each in curve(run, "train")] == [(0.5, 0)]
    with Path("code.jsonl").open("a") as file:
        file.write('{"prompt": "a", "tests": []}\n')
    refused = rlk_here("check", "rloo.yaml", *(f"--set={each}" for each in settings), code=2)
    assert "code.jsonl:3: 'tests' has no tests" in refused.stderr
