"""Users' reward functions: their forms, their failures and their state."""

import asyncio
import json
import random
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.running import curve, load, rlk, said, train
from trainer.data.rows import Row
from trainer.engine.checkpoint import reward_state
from trainer.engine.checkpoint.state import read_part
from trainer.engine.method import RewardError
from trainer.errors import InputError, RlkError
from trainer.launch.prepare import check
from trainer.runs import checkpoints
from trainer.runs.directory import RunDirectory
from trainer.text.rewards.batch import PythonFunction, RewardBatch
from trainer.usercode import function, loading
from trainer.usercode.rewards import WeightedSum
from trainer.usercode.settings import PythonSettings

MINE = "rewards.0.function=mine.py:reward"
SHORT = "train.steps=4"
# Its scores depend on all that it has seen, and it fails in step 3 for as long as there is a file `down`.
STATEFUL = """
import os
from pathlib import Path
from rewards import early_letters

class reward:
    def __init__(self):
        self.seen = {}
    def __call__(self, completion_ids, trainer_state):
        for ids in completion_ids:
            self.seen[ids[0]] = self.seen.get(ids[0], 0) + 1
        is_down = Path("down").exists() and os.environ.get("RANK", "1") == "1"
        if is_down and trainer_state.global_step == 2:
            raise ConnectionError("503")
        scores = early_letters(completion_ids)
        total = sum(self.seen.values())
        return [score * total / self.seen[ids[0]] for score, ids in zip(scores, completion_ids)]
    def state_dict(self):
        return {"seen": self.seen}
    def load_state_dict(self, state):
        self.seen = state["seen"]
"""


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(function, "FIRST_PAUSE_SECONDS", 0)


@pytest.fixture
def score(tmp_path):
    def scored(code, *names, **settings):
        (tmp_path / "mine.py").write_text(code)
        entries = [
            PythonSettings(type="python", function=f"{tmp_path}/mine.py:{name}", **settings)
            for name in names or ["reward"]
        ]
        rows = [Row({"prompt": "p"}, "rows:1")] * 2
        return WeightedSum(entries, PythonFunction).score(RewardBatch(rows, ["a", "b"], [[1], [2] * 8], 0, 1))

    return scored


def test_a_factory_is_called_once_with_the_kwargs(score):
    code = """
def reward(most, scale=2):
    return lambda completion_ids, **_: [scale * len(ids) / most for ids in completion_ids]
"""
    assert [each.reward for each in score(code, kwargs={"most": 8})] == [0.25, 2]


@pytest.mark.parametrize("kind", ["", "async "])
def test_a_failed_try_is_made_again_and_leaves_no_trace(score, kind):
    code = f"""
class reward:
    tries = calls = 0
    {kind}def __call__(self, completions, log_metric):
        self.tries, self.calls = self.tries + 1, self.calls + 1
        log_metric("try", self.tries)
        completions.pop()
        if self.tries < 3:
            raise ConnectionError("503")
        return [self.calls, len(completions)]
    def state_dict(self): return {{"calls": self.calls}}
    def load_state_dict(self, state): self.calls = state["calls"]
"""
    scored = score(code)
    assert ([each.reward for each in scored], scored[0].logged) == ([1, 1], [("try", 3)])
    with pytest.raises(RewardError, match="'reward' failed on try 2 of 2: ConnectionError: 503"):
        score(code, retries=1)


@pytest.mark.parametrize(
    "code",
    [
        "import time\ndef reward(completions):\n  try: time.sleep(60)\n  except Exception: time.sleep(60)",
        "import asyncio\nasync def reward(completions): await asyncio.sleep(60)",
    ],
)
def test_a_call_that_takes_too_long_is_ended_where_it_waits(score, code):
    with pytest.raises(
        RewardError, match=r"try 2 of 2: TimeoutError: no answer within 0\.02 seconds"
    ) as raised:
        score(code, retries=1, timeout_seconds=0.02)
    stack = pytest.ExceptionInfo.from_exception(raised.value.__cause__).traceback
    assert "reward" in [entry.name for entry in stack]


FLAKY = """
CALLS = []
{kind}def reward(completions, hint, log_extra):
    CALLS.append("".join(completions))
    is_down = len(CALLS) < 4 and "c" in completions
    if is_down and {raises}:
        raise ConnectionError("503")
    log_extra("calls", [CALLS] * len(completions))
    return [ConnectionError("503") if is_down and each == "c" else ord(each) - 97 for each in completions]
"""


@pytest.mark.parametrize("kind", ["", "async "])
@pytest.mark.parametrize(("raises", "calls"), [(True, ["abcd", "ab", "cd", "cd"]), (False, ["abcd", *"ccc"])])
def test_only_the_groups_or_completions_that_failed_are_tried_again(tmp_path, kind, raises, calls):
    (tmp_path / "mine.py").write_text(FLAKY.format(kind=kind, raises=raises))
    rows = [Row({"prompt": "p", "hint": 1}, "rows:1")] * 2 + [Row({"prompt": "q"}, "rows:2")] * 2
    rewards = WeightedSum(
        [PythonSettings(type="python", function=f"{tmp_path}/mine.py:reward")], PythonFunction
    )
    scored = rewards.score(RewardBatch(rows, list("abcd"), [[1]] * 4, 0, 1))
    assert [(each.reward, each.extra["calls"]) for each in scored] == [(n, calls) for n in range(4)]


@pytest.mark.parametrize("failure", ["time.sleep(60)", "1 / 0"])
def test_a_reward_that_is_down_is_not_tried_for_every_group(tmp_path, failure):
    (tmp_path / "mine.py").write_text(
        f"import time\nCALLS = []\ndef reward(completions):\n  CALLS.append(1); {failure}"
    )
    settings = PythonSettings(type="python", function=f"{tmp_path}/mine.py:reward", timeout_seconds=0.05)
    rows = [Row({"prompt": "p"}, f"rows:{n}") for n in range(9)]
    with pytest.raises(RewardError, match="try 4 of 4"):
        PythonFunction(settings)(RewardBatch(rows, ["a"] * 9, [[1]] * 9, 0, 1))
    assert len(loading.load(settings.function).__globals__["CALLS"]) == 4


def test_an_async_reward_may_set_a_signal_handler_and_keeps_its_loop(score):
    code = """
import asyncio, signal
LOOPS = set()
async def reward(completions):
    signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
    LOOPS.add(asyncio.get_running_loop())
    return [len(LOOPS)] * 2
"""
    assert [each.reward for _ in range(3) for each in score(code, retries=0)] == [1] * 6


def test_async_rewards_run_together_and_log_in_the_jobs_order(score):
    code = """
import asyncio
begun = asyncio.Event()
async def first(completions, log_metric):
    await begun.wait()
    log_metric("first", 1)
    return [1, 2]
async def second(completions, log_metric):
    begun.set()
    log_metric("second", 2)
    return [10, 20]
"""
    scored = score(code, "first", "second", timeout_seconds=5, retries=0)
    assert [each.reward for each in scored] == [11, 22]
    assert scored[0].logged == [("first", 1), ("second", 2)]


@pytest.mark.parametrize("returned", ["{0: 0.5, 1: 0.7}", "{0.5, 0.7}", "'12'"])
def test_a_result_that_only_looks_like_a_list_is_refused(score, returned):
    with pytest.raises(RewardError, match="must return a list"):
        score(f"def reward(completions): return {returned}")


def test_a_missing_column_is_refused_before_training_and_by_name_within_it(project, score):
    Path("rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "answer": 1}')
    data = "data={train: rows.jsonl, val: null}"
    Path("mine.py").write_text("def reward(completions, answer, hint=None): ...")
    check(load("rloo.yaml", MINE, data))
    Path("mine.py").write_text("class reward:\n  def __call__(self, completions, answers, **_): ...")
    with pytest.raises(InputError, match=r"mine\.py:2: reward takes 'answers'.*did you mean 'answer'"):
        check(load("rloo.yaml", MINE, data))
    with pytest.raises(RewardError, match="rows:1: the reward 'reward' takes 'answer'"):
        score("def reward(completions, answer): ...")


def test_a_run_whose_reward_is_only_nan_fails_and_an_idle_source_is_named(project):
    Path("mine.py").write_text("def reward(completions): return [float('nan')] * len(completions)")
    with pytest.raises(RlkError, match="'reward' gave only None or NaN for 2 steps"):
        train("rloo.yaml", "run", MINE, "train.steps=2")
    both = "rewards=[length, {type: python, function: 'mine.py:reward'}]"
    assert "warning: the reward 'reward' gave only" in said(train("rloo.yaml", "both", both, "train.steps=1"))


def test_a_failing_reward_saves_the_step_before_and_its_state_resumes(project):
    Path("mine.py").write_text(STATEFUL)
    Path("down").touch()
    run = RunDirectory(project / "run")
    with pytest.raises(RewardError, match="try 4 of 4"):
        train("rloo.yaml", "run", MINE, SHORT, "train.eval_every=null")
    assert checkpoints.steps_in(run.checkpoints) == [2]
    Path("down").unlink()
    train("rloo.yaml", "run", MINE, SHORT, "train.eval_every=1", "rewards.0.retries=9")
    unbroken = train("rloo.yaml", "unbroken", MINE, SHORT, "train.eval_every=null")
    assert curve(run, "train") == curve(unbroken, "train")
    assert run.result()["weights_sha256"] == unbroken.result()["weights_sha256"]


def test_a_checkpoint_without_a_rewards_state_opens_with_a_warning(project):
    Path("mine.py").write_text(STATEFUL)
    folder = train("rloo.yaml", "run", MINE, "train.steps=2", stop_after=1).checkpoints / "step-000001"
    for name in ("reward_state.safetensors", checkpoints.MANIFEST):
        (folder / name).unlink()
    checkpoints.seal(folder, 1)
    run = train("rloo.yaml", "run", MINE, "train.steps=2")
    assert run.is_finished() and "step-000001 has no state of the reward 'reward'" in said(run)


@pytest.mark.long
def test_a_reward_that_fails_on_one_rank_of_two_has_both_save(project):
    Path("mine.py").write_text(STATEFUL)
    Path("down").touch()
    settings = [MINE, SHORT, "rewards.0.retries=0", "train.eval_every=null"]
    failed = rlk(
        "run", "rloo.yaml", "--out=run", "--procs=2", *(f"--set={each}" for each in settings), code=1
    )
    assert "rank 1: ConnectionError: 503 (mine.py:14 in __call__)" in failed.stderr
    run = RunDirectory(project / "run")
    assert (run.result()["checkpoint"], said(run).count("rloo: ")) == (2, 1)

    saved = read_part(run.checkpoints / "step-000002", "reward_state")["json"]
    states = [reward_state.loads(each["reward"]) for each in json.loads(saved.numpy().tobytes())]
    assert [sum(state["seen"].values()) for state in states] == [6, 6]


def test_a_state_keeps_its_types_without_a_pickle():
    state = {
        "random": random.Random(0).getstate(),
        "numpy": [np.arange(6, dtype=np.int16).reshape(2, 3), np.float32(0.1), np.zeros((0, 2))],
        (1, "a"): [Counter("aab"), deque([1.5], 3), defaultdict(list, a=[b"x"]), {3}, float("inf"), None],
        "tensor": torch.ones(2, dtype=torch.bfloat16),
    }
    assert repr(reward_state.loads(reward_state.dumps(state))) == repr(state)
    with pytest.raises(TypeError, match="the type object"):
        reward_state.dumps({"client": object()})


@pytest.mark.parametrize("kind", ["", "async "])
def test_a_caller_may_have_a_loop_running_as_a_notebook_does(score, kind):
    async def cell():
        loop, scored = asyncio.get_running_loop(), score(f"{kind}def reward(completions): return [1, 2]")
        return asyncio.get_running_loop() is loop and [each.reward for each in scored]

    assert asyncio.run(cell()) == [1, 2]
