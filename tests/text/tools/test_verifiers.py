"""The real verifiers library as an agent, in an environment of its own."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.agents import call, scripted
from trainer.assets import ROOT

PYTHON = Path(os.environ.get("RLK_VERIFIERS", ROOT / ".tools" / "verifiers" / "bin" / "python"))

pytestmark = [pytest.mark.published, pytest.mark.usefixtures("project")]


@pytest.fixture(autouse=True)
def _installed(project, monkeypatch):
    if not PYTHON.exists():
        pytest.skip("needs verifiers, which tools/verifiers.sh installs")
    shutil.copy(ROOT / "examples" / "verifiers" / "agent.py", "agent.py")
    monkeypatch.setenv("PYTHONPATH", str(project))  # in place of installing the taskset


def rows(settings):
    Path("env.toml").write_text(settings)
    return subprocess.run([PYTHON, "agent.py", "env.toml", "--rows=2"], capture_output=True, text=True)


def test_a_taskset_with_a_tool_gives_one_sequence_and_its_own_reward():
    written = rows('taskset.id = "sums"')
    assert json.loads(written.stdout.splitlines()[0])["prompt"] == "What is 1000 + 500?", written.stderr
    Path("tasks.jsonl").write_text(written.stdout.splitlines()[0])
    settings = (
        "environment=null",
        "rewards=[]",
        "data.train=tasks.jsonl",
        f"agent=[{PYTHON}, agent.py, env.toml]",
    )
    method = scripted([call("sums_add", '{"a": 1000, "b": 500}'), "It is 1500."], *settings)
    (right,), (wrong,) = method.sample(1, 1), method.sample(1, 1)
    assert (right.agent.status, right.reward, wrong.reward) == ("ok", 1, 0), right.agent.error
    assert [each["content"] for each in right.messages] == ["", "1500", "It is 1500."] and not right.branches


def test_a_harness_with_a_shell_never_runs_unconfined_by_default():
    refused = rows('taskset.id = "sums"\nagent.harness.id = "bash"')
    assert refused.returncode == 1 and "runs what the model writes; set agent.runtime.type" in refused.stderr
