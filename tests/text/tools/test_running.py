"""Tools and environments of many kinds, also such as raise, hang or say too much."""

import asyncio
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

import psutil
import pytest
import torch
from transformers import AutoTokenizer

from tests.support.agents import call, results, scripted
from tests.support.running import build, load, said, train, wait_until
from trainer.assets import ROOT
from trainer.data.notices import notify
from trainer.data.rows import Row
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.method import Context, RewardError, StopRequestedError, ToolError
from trainer.errors import InputError
from trainer.launch.prepare import check
from trainer.runs.directory import RunDirectory
from trainer.text.rollout.metrics import rollout_metrics
from trainer.text.tools.env import Env
from trainer.text.tools.parsing import call_of
from trainer.text.tools.toolbox import Toolbox
from trainer.usercode import loading, runner

CONTEXT = Context(Ranks(torch.device("cpu")), torch.float32)

pytestmark = pytest.mark.usefixtures("project")

ONLY_TOOLS = ("environment=null", "rewards=[length]", "tools=[mine.py:TOOLS]")


def write(*bodies, head=""):
    """Write mine.py with a tool without arguments for each `def name(): code`, all of them in `TOOLS`."""
    tools = [body.replace("(): ", '():\n    """A tool."""\n    ', 1) for body in bodies]
    names = [body.split("def ")[1].partition("(")[0] for body in bodies]
    imports = "import asyncio, random, sys, threading, time\n"
    Path("mine.py").write_text("\n".join([imports, dedent(head), *tools, f"TOOLS = [{', '.join(names)}]"]))


def play(names, *overrides):
    """Return the trajectory of a turn that calls these tools, and of one more."""
    return scripted(["\n".join(map(call, names))], *ONLY_TOOLS, *overrides).sample(1, 1)[0]


def test_results_come_in_the_order_of_their_calls_and_async_tools_run_together():
    write(
        "async def waits(): await MET.wait(); return 'waited'",
        "def first(): return 1",
        "async def sets(): MET.set(); return {'a': None}",
        "def blocks(): return [{'type': 'text', 'text': 'a'}, {'type': 'text', 'text': 'b'}]",
        "def rows(): return [(1, '\\ud800')]",
        head="MET = asyncio.Event()",
    )
    found = play(["waits", "first", "sets", "blocks", "rows"])
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert results(found) == ["waited", "1", "{'a': None}", parts, "[(1, '\\ud800')]"]
    assert found.reward == sum(found.action_mask) < len(found.completion_ids)


@pytest.mark.parametrize("threads", ["true", "false"])
def test_a_tool_that_raises_or_exits_gives_an_error_that_the_model_reads(threads):
    write(
        "def exits(): sys.exit(3)",
        "def its_own(): raise TimeoutError('mine')",
        "def image(): return [{'type': 'image', 'image': None}]",
        "async def exits_later(): raise SystemExit",
    )
    found = play(
        ["exits", "its_own", "image", "exits_later"],
        f"tool_use.threads={threads}",
        "sampling.max_new_tokens=800",
    )
    errors = ["The tool ended with SystemExit(3).", "mine"]
    errors += [
        "The tool returned an image, and this model reads only text.",
        "The tool ended with SystemExit().",
    ]
    assert (results(found), found.text) == ([str({"error": each}) for each in errors], "Done.")
    metrics = rollout_metrics([found])
    assert (metrics["tools/failure_frequency"], metrics["tools/timeout_frequency"]) == (1, 0)


@pytest.mark.parametrize("threads", ["true", "false"])
def test_a_tool_that_hangs_is_given_up_and_leaves_no_thread(threads):
    write("def spins(): \n    while True: pass", "async def sleeps(): await asyncio.sleep(1000)")
    before = set(threading.enumerate())
    found = play(["spins", "sleeps"], f"tool_use={{timeout_seconds: 0.1, threads: {threads}}}")
    assert (results(found), found.text) == (["{'error': 'No answer within 0.1 seconds.'}"] * 2, "Done.")
    metrics = rollout_metrics([found])
    assert metrics["tools/failure_frequency"] == metrics["tools/timeout_frequency"] == 1
    wait_until(lambda: not [each for each in set(threading.enumerate()) - before if "tool" in each.name])


def test_a_run_is_warned_if_its_model_never_calls_a_tool_or_has_no_room_for_results(capsys):
    method = scripted([call("zero")] * 2, "sampling.max_new_tokens=40")
    for step in range(1, 7):
        method.health.check(rollout_metrics(method.sample(step, 2)))
        said = capsys.readouterr().out
        assert ("results were cut or dropped" in said, "has called a tool" in said) == (step == 1, step == 6)


@pytest.mark.parametrize("limit", [None, 5])
def test_megabytes_are_cut_to_what_the_model_has_room_for(limit):
    write(
        "def flood(): return 'word ' * 2_000_000",
        "def short(): return 'ok'",
        "def fails(): raise OSError('e' * 10**6)",
    )
    found = play(
        ["flood", "short", "fails"],
        f"tool_use.max_result_tokens={limit or 'null'}",
        "sampling.max_new_tokens=300",
    )
    flood, short, fails = results(found)
    assert flood.startswith("word word") and flood.endswith("[truncated]") and fails.endswith("[truncated]")
    assert (short, found.text) == ("ok", "Done.")
    kept = len(AutoTokenizer.from_pretrained("models/scripted").encode(flood.removesuffix("[truncated]")))
    assert kept == 5 if limit else kept > 5
    assert len(found.completion_ids) < 260  # the model was left room to answer
    assert rollout_metrics([found])["tools/truncation_frequency"] == 2 / 3
    assert len(str(found.record())) < 10_000


def test_arguments_are_data_and_reach_only_the_tools():
    text = "__import__('os').abort() {{ 7 * 7 }}"
    turns = [
        call("add", f'{{"k": "{text}"}}'),
        call("add", "[3]"),
        call("reset"),
        call("_p"),
        call("get_reward"),
    ]
    found = scripted(turns, "sampling.max_new_tokens=800").sample(1, 1)[0]
    assert found.tool_calls[1].arguments == {"k": text}
    assert [each.status for each in found.tool_calls[1:]] == ["error", "error", *["unknown"] * 3]


def test_an_environment_keeps_one_thread_so_sqlite_works():
    Path("mine.py").write_text(
        dedent('''
        import sqlite3
        class Table:
            def __init__(self):
                self.db = sqlite3.connect(":memory:")
            async def reset(self):
                return [{"type": "text", "text": " Look."}]
            def look(self):
                """Look."""
                return self.db.execute("select 6 * 7").fetchone()[0]
            def get_reward(self):
                return self.look()
        ''')
    )
    method = scripted([call("look")], "environment=mine.py:Table", "rewards=[]", "tool_use.threads=true")
    (found,) = method.sample(1, 1)
    assert method.dataset.toolbox.threads
    assert (results(found), found.reward, found.row["prompt"][0]["content"]) == (["42"], 42, "Count. Look.")


@pytest.mark.parametrize(
    ("head", "code"),
    [
        ("import signal", "signal.signal(signal.SIGUSR2, signal.SIG_DFL); return 1"),
        ("import sqlite3; DB = sqlite3.connect(':memory:')", "return DB.execute('select 1').fetchone()[0]"),
    ],
)
def test_tools_that_need_the_main_thread_get_it_or_stop_the_run(head, code):
    write(f"def tool(): {code}", head=head)
    assert results(play(["tool"])) == ["1"]
    with pytest.raises(RewardError, match="the tool 'tool' needs the main thread"):
        play(["tool"], "tool_use.threads=true")


@pytest.mark.parametrize("lag", [0, 1])
def test_sync_tools_do_not_run_at_once_unless_that_is_asked_for(lag):
    write("def tool(): BUSY.append(1); time.sleep(0.02); return len(BUSY) * BUSY.pop()", head="BUSY = []")
    served = ["sampling={engine: vllm, lag: 1}"] * lag
    toolbox = Toolbox(load("scripted.yaml", *ONLY_TOOLS, *served), CONTEXT)

    async def rollout(env):
        await env.reset(Row({"prompt": []}, "row"), 0)
        return (await env.step([call_of("tool", {})], 1, 0))[0].result

    async def four():
        return await asyncio.gather(*(rollout(Env(toolbox, 60, CONTEXT)) for _ in range(4)))

    assert runner.run(four()) == ["1"] * 4


def test_a_keyboard_interrupt_of_a_tools_own_is_an_error_that_the_model_reads():
    write("def tool(): raise KeyboardInterrupt")
    assert "The tool ended with KeyboardInterrupt()" in results(play(["tool"], "tool_use.threads=true"))[0]


def test_a_secret_in_a_result_or_an_error_does_not_reach_the_tokens(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "word-word-word")
    write("def tells(): return 'word-word-word'", "def fails(): raise OSError('word-word-word')")
    method = scripted([call("tells") + "\n" + call("fails")], *ONLY_TOOLS, "sampling.max_new_tokens=200")
    text = method.dataset.renderer.decode(method.sample(1, 1)[0].completion_ids)
    assert text.count("[secret]") == 2 and "word-word" not in text


TWO = """
from counter import Counter
MADE = []
class Other:
    def __init__(self):
        MADE.append(self)
    def reset(self, word):
        return word
    def get_reward(self):
        return len(MADE)
"""


@pytest.mark.parametrize(("reuse", "made"), [("false", [3, 5]), ("true", [2, 2])])
def test_a_column_chooses_the_environment_and_instances_are_fresh_unless_reused(reuse, made):
    Path("mine.py").write_text(TWO)
    Path("rows.jsonl").write_text(
        '{"environment": "count", "n": 1}\n{"environment": "other", "word": "Hi."}\n'
    )
    settings = ["environment={count: mine.py:Counter, other: mine.py:Other}", "data.train=rows.jsonl"]
    method = scripted(
        [], *settings, "rewards=[]", "train.batch_size=2", f"tool_use.reuse_environments={reuse}"
    )
    for step, count in enumerate(made, 1):
        found = {each.row["environment"]: each for each in method.sample(step, 2)}
        assert found["count"].scored.parts == {"Counter": 0, "Other": None}
        assert found["other"].scored.parts == {"Counter": None, "Other": count}
    counting, other = (
        method.dataset.renderer.tokenizer.decode(found[each].prompt_ids) for each in ("count", "other")
    )
    assert '"name": "add"' in counting and "user\nGo.<|im_end|>" in counting
    assert "<tools>" not in other and "user\nHi.<|im_end|>" in other


def test_gymnasiums_frozen_lake_is_played_through_the_example_without_any_data():
    shutil.copytree(ROOT / "examples/gymnasium", "example")
    moves = ["down", "down", "right", "jump", "down", "right", "right", "up"]
    turns = [call("act", f'{{"action": "{each}"}}') for each in moves]
    settings = ["model.name=models/scripted", "train.batch_size=1", "sampling.max_new_tokens=1200"]
    (found,) = scripted(turns, *settings, job="example/job.yaml").sample(1, 1)
    assert found.row["prompt"][0]["content"].endswith("on H.\n@ F F F\nF H F H\nF F F H\nH F F G")
    assert results(found)[3] == "{'error': 'Choose from left, down, right, up.'}"
    assert results(found)[-2].endswith("H F F @\nThe game is over.")
    assert (results(found)[-1], found.scored.parts) == ("{'error': 'The game is over.'}", {"TextGame": 1})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("def reset(self, **_): raise OSError('down')", "count.txt:1: reset of Bad failed: OSError: down"),
        ("def reset(self, level): pass", "reset of Bad failed: TypeError.* 'level'"),
        ("def reset(self): return 7", "Bad.reset returned 7; it must return None, text"),
        ("def reset(self): pass\n    def get_reward(self): return 'high'", "get_reward returned 'high'"),
    ],
)
def test_an_environment_that_fails_ends_the_run_as_a_reward_does(body, cause):
    Path("mine.py").write_text(f"class Bad:\n    {body}\n")
    with pytest.raises(RewardError, match=cause):
        build("random.yaml", "environment=mine.py:Bad", "data.train=count.txt").sample(1, 1)


def test_settings_for_tools_that_a_job_lacks_get_a_notice(capsys):
    notify.cache_clear()
    check(load("random.yaml", "environment=null", "tools=[]"))
    assert "sampling.max_turns have no effect" in "".join(capsys.readouterr())


BAD = """\
def bare(x): return x
class NoReset: pass
class Helper:
    def reset(self): pass
    def tidy(self): pass
class Mute:
    def reset(self): pass
class Picky(Mute):
    def __init__(self, size): pass
wrapped = lambda x: x
def judge(environments): pass
"""


@pytest.mark.parametrize(
    ("overrides", "cause", "is_static"),
    [
        (["tools=[bad.py:bare]"], "bad.py:1: the tool 'bare' needs type hints, and a docstring", True),
        (["environment=bad.py:NoReset"], "bad.py:2: an environment needs a method `reset", True),
        (["environment=bad.py:Helper"], "bad.py:5: the tool 'tidy' .* begins with _ is not a tool", True),
        (["environment={a: dice.py:Dice}"], "letters.txt:1: no column 'environment'", True),
        (["environment={}"], "environment: names no environment", True),
        (["environment=null", "rewards=[]"], "rewards: needs at least 1 entry", True),
        (["environment=null", "data.train=null"], "data.train: is required, unless", True),
        (
            ["environment=null", "rewards.0.function=bad.py:judge"],
            "bad.py:11: judge takes 'environments'",
            True,
        ),
        (["sampling.min_new_tokens=2"], "min_new_tokens would keep a turn from ending", True),
        (["evaluation.beams=2"], "beam search cannot call tools", True),
        (["method=nlpo", "algorithm=null"], "tools: the method nlpo cannot train on several turns", True),
        (["method=ilql", "algorithm=null", "tools=[]"], "environment: the method ilql cannot", True),
        (["tools=[bad.py:wrapped]"], "bad.py:10: the tool '<lambda>' needs type hints", False),
        (["tools=[dice.py:Dice]"], "is a class; .* goes under `environment:`", False),
        (["tools=[dice.py:roll, dice.py:roll]"], r"dice.py:\d+: a second tool is called 'roll'", False),
        (["environment=bad.py:Picky"], "Picky: cannot be made without arguments", False),
        (["environment=bad.py:Mute", "rewards=[]"], "no environment has a method `get_reward`", False),
        (["data.chat=null"], "chat template of .*random cannot write a tool call", False),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(overrides, cause, is_static, monkeypatch):
    """What is `static` is refused by `rlk check` and `rlk submit` too, which import nothing."""
    monkeypatch.setattr("trainer.text.loader.ModelLoader.load_policy", None)
    Path("bad.py").write_text(BAD)
    if "algorithm=null" in overrides:
        Path("random.yaml").write_text(Path("random.yaml").read_text().replace("algorithm: {k: 4}\n", ""))
        overrides = [each for each in overrides if each != "algorithm=null"]
    with pytest.raises(InputError, match=cause):
        check(load("random.yaml", *overrides)) if is_static else build("random.yaml", *overrides)


def test_a_reward_that_imports_the_environment_gets_the_same_class_and_may_read_its_database():
    Path("ledger.py").write_text(
        "import sqlite3\nclass Ledger:\n    def reset(self):\n        self.db = sqlite3.connect(':memory:')\n"
        "    def look(self):\n        'Look.'\n"
    )
    Path("audit.py").write_text(
        "from ledger import Ledger\ndef audit(environments, **_):\n    (own,) = environments\n"
        "    return [isinstance(own, Ledger) * own.db.execute('select 7').fetchone()[0]]\n"
    )
    settings = ("environment=ledger.py:Ledger", "rewards=[{type: python, function: 'audit.py:audit'}]")
    assert scripted([], *settings).sample(1, 1)[0].reward == 7


@pytest.mark.parametrize("threads", ["true", "false"])
def test_an_error_that_is_no_exception_is_a_result_too(threads):
    write(
        "def now(): raise Odd('a')", "async def later(): raise Odd('b')", head="class Odd(BaseException): ..."
    )
    found = play(["now", "later"], f"tool_use.threads={threads}", "sampling.max_new_tokens=200")
    assert results(found) == [str({"error": f"The tool ended with Odd('{each}')."}) for each in "ab"]


def test_a_calls_time_starts_when_the_coroutines_before_it_have_let_it_begin(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=lambda: now[0]))

    async def blocks(number):
        time.sleep(0.02)
        now[0] += 40
        return number

    async def four():
        return await asyncio.gather(*(runner.finish(blocks(number), 0, 60) for number in range(4)))

    assert runner.run(four()) == [0, 1, 2, 3]


@pytest.mark.parametrize("threads", ["true", "false"])
def test_a_timeout_ends_the_calls_processes_and_no_others(threads):
    write(
        "def serves(): return subprocess.Popen(['sleep', '60']).pid",
        "def shell(): subprocess.run(SHELL, shell=True)",
        "async def later(): await (await asyncio.create_subprocess_shell(SHELL)).wait()",
        "def forks(): \n    child = SPAWN.Process(target=time.sleep, args=(60,)); child.start()\n"
        "    print(child.pid, file=open('pids', 'a'), flush=True); child.join()",
        head="import multiprocessing, subprocess; SHELL = 'sleep 60 & echo $! >> pids; wait'; "
        "SPAWN = multiprocessing.get_context('spawn')",
    )
    settings = [f"tool_use={{timeout_seconds: 0.5, threads: {threads}}}", "sampling.max_new_tokens=400"]
    found = play(["serves", "shell", "later", "forks"], *settings)
    assert [each.status for each in found.tool_calls] == ["ok", *["timeout"] * 3]

    def is_alive(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE

    pids = Path("pids").read_text().split()
    assert is_alive(results(found)[0]) and len(pids) == 3
    psutil.Process(int(results(found)[0])).kill()
    wait_until(lambda: not any(map(is_alive, pids)))


def test_tools_may_start_a_loop_block_one_or_raise_what_asyncio_minds():
    write(
        "def nested(): return asyncio.run(asyncio.sleep(0, 'nested'))",
        "def empty(): return next(iter([]))",
        "async def spins(): await asyncio.gather(forever())",
        "async def cancelled(): raise asyncio.CancelledError",
        "async def after(): return 'after'",
        head="async def forever():\n    while True: pass",
    )
    turns = ["\n".join(map(call, ["nested", "empty", "cancelled"])), call("spins"), call("after")]
    found = scripted(
        turns, *ONLY_TOOLS, "tool_use.timeout_seconds=0.3", "sampling.max_new_tokens=600"
    ).sample(1, 1)[0]
    assert [each.status for each in found.tool_calls] == ["ok", "error", "error", "timeout", "ok"]
    assert results(found)[::4] == ["nested", "after"]
    assert len([each for each in threading.enumerate() if each.name == "event loop"]) == 1


def test_a_timeout_leaves_a_shared_pool_working():
    write(
        "def slow(): return POOL.submit(time.sleep, 1).result()",
        "def quick(): return POOL.submit(abs, -1).result() + (POOL.shutdown() or 0)",
        head="import concurrent.futures, multiprocessing\n"
        "POOL = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context('spawn'))",
    )
    tools = Toolbox(load("scripted.yaml", *ONLY_TOOLS), CONTEXT).tools_of(None)
    with pytest.raises(runner.OverdueError):
        runner.run(runner.call(tools["slow"], 0, 0.3))
    assert runner.run(runner.call(tools["quick"], 0, None)) == 1


STOPPED = """
import threading
MADE, CLOSED, BLOCKED, FREE = [], [], [], threading.Event()
class Box:
    def __init__(self):
        MADE.append(self)
    def reset(self):
        BLOCKED.append(self)
        FREE.wait(30)
    def close(self):
        CLOSED.append(self)
"""


@pytest.mark.parametrize(("threads", "when"), [("false", "MADE"), ("true", "BLOCKED")])
def test_a_stop_closes_every_environment_without_waiting_for_its_calls(threads, when):
    Path("mine.py").write_text(STOPPED)
    method = scripted([], "environment=mine.py:Box", "rewards=[length]", f"tool_use.threads={threads}")
    module = loading.load(method.job.environment).reset.__globals__
    method.context.stop_requested = lambda: len(module[when]) >= 3
    began = time.monotonic()
    with pytest.raises(StopRequestedError):
        method.sample(1, 3)
    assert time.monotonic() - began < 25 and set(module["CLOSED"]) == set(module["MADE"])
    module["FREE"].set()


def test_an_error_of_rlks_own_is_no_answer_of_a_tool(monkeypatch):
    write("def tool(): return 1")
    monkeypatch.setattr("trainer.text.tools.env.mask_text", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        play(["tool"])


SESSIONS = """
import asyncio
from pathlib import Path
BEGUN, ALL_BEGUN = [], asyncio.Event()
class Session:
    async def reset(self):
        self.number = len(BEGUN)
        BEGUN.append(self)
        if len(BEGUN) == 4:
            ALL_BEGUN.set()
        await ALL_BEGUN.wait()
    def get_reward(self):
        return 1 / (not Path("down").exists())
    def close(self):
        print(self.number, file=open("closed", "a"), flush=True)
"""


@pytest.mark.parametrize("setting", ["threads: false", "threads: true", "reuse_environments: true"])
def test_async_resets_run_together_and_each_environment_is_closed_once_also_after_a_failure(setting):
    Path("mine.py").write_text(SESSIONS)
    method = scripted(
        [], "environment=mine.py:Session", "rewards=[]", f"tool_use={{timeout_seconds: 5, {setting}}}"
    )
    assert "close" not in method.dataset.renderer.tokenizer.decode(method.sample(1, 4)[0].prompt_ids)
    assert Path("closed").exists() != ("reuse" in setting)
    Path("down").touch()
    with pytest.raises(ToolError, match="get_reward of Session failed: ZeroDivisionError"):
        method.sample(2, 4)
    method.close()
    assert sorted(Path("closed").read_text().split()) == list("4567" if "reuse" in setting else "01234567")


def test_a_close_with_arguments_is_a_tool():
    Path("mine.py").write_text(
        "class Room:\n    def reset(self): pass\n    def close(self, door: str):\n"
        "        '''Close.\n\n        Args:\n            door: Which.\n        '''\n        return door\n"
    )
    method = scripted([call("close", '{"door": "north"}')], "environment=mine.py:Room", "rewards=[length]")
    assert results(method.sample(1, 1)[0]) == ["north"]


@pytest.mark.parametrize(("fault", "fails"), [("sides + sidez", True), ("1 / random.randrange(2)", False)])
def test_a_tool_that_only_ever_fails_stops_the_run_with_its_traceback(fault, fails):
    Path("mine.py").write_text(
        "import random\ndef roll(sides: int):\n    '''Roll.\n\n"
        f"    Args:\n        sides: Its sides.\n    '''\n    return {fault}\n"
    )
    settings = ["tools=[mine.py:roll]", "train={steps: 11, batch_size: 6, eval_every: null}", "data.val=null"]
    if not fails:
        assert train("random.yaml", "run", *settings).is_finished()
        return
    with pytest.raises(
        ToolError, match=r"(?s)'roll' has failed on all of its \d+ calls.*mine.py\", line 8.*sidez"
    ):
        train("random.yaml", "run", *settings)
    assert "a tool or an environment has failed; step 9 is saved" in said(RunDirectory(Path("run")))


@pytest.mark.parametrize(("arguments", "is_warned"), [("{}", True), ('{"a": 1}', False)])
def test_a_short_run_is_warned_of_a_failing_tool_unless_the_arguments_are_wrong(arguments, is_warned, capsys):
    write("def tool(): return 1 / 0")
    method = scripted([call("tool", arguments)] * 10, *ONLY_TOOLS)
    method.context.steps = 1
    assert rollout_metrics(method.sample(1, 10))["tools/failure_frequency"] == 1
    assert ("first error was ZeroDivisionError" in capsys.readouterr().out) == is_warned
