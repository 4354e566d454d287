"""The commands that need no cluster, as a user runs them."""

import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.running import RLK, load, rlk, rlk_here, train
from trainer.runs.changes import identity
from trainer.spec import loading
from trainer.spec.inputs import Inputs
from trainer.spec.loading import copy_template

pytestmark = pytest.mark.whole_runs


def git(*arguments):
    subprocess.run(
        ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments], check=True
    )


@pytest.mark.parametrize("arguments", [["--help"], ["render", "rloo", "--gpus=8"], ["check", "rloo"]])
def test_torch_is_not_imported(arguments, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *RLK[1:], *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported
    assert not any(name.startswith("torch.") for name in imported)
    assert "check" in arguments or not imported & {"torch", "transformers"}  # which reads a cached tokenizer


@pytest.mark.parametrize("template", [*loading.templates(), "agent-8b"])
def test_init_writes_a_copy_that_stands_alone(tmp_path, monkeypatch, template):
    monkeypatch.chdir(tmp_path)
    copy_template(template, Path("mine/job.yaml"))
    copy, original = (
        identity(job.to_dict(), Inputs(job).hashes()) for job in (load("mine/job.yaml"), load(template))
    )
    assert copy == original


def test_init_of_a_recipe_for_several_gpus_suggests_their_number(project):
    said = rlk_here("init", "gsm8k-grpo-32b", "big.yaml").stdout
    assert said.endswith("next: rlk check big.yaml --gpus 32 && rlk submit big.yaml --gpus 32\n")


def test_render_warns_that_a_model_out_of_reach_gets_no_plan(project):
    errors = rlk_here("render", "rloo.yaml", "--gpus=8", "--set=model.name=volume:models/large").stderr
    assert "not estimated" in errors and "cluster.volume.size" in errors
    assert "not estimated" not in rlk_here("render", "rloo.yaml", "--gpus=8").stderr


def test_init_overwrites_nothing_and_check_counts_rows(project):
    assert "rloo.yaml exists already" in rlk_here("init", "rloo", code=2).stderr
    assert "rloo" in rlk_here("templates").stdout
    checked = json.loads(rlk_here("check", "rloo.yaml", "--json").stdout)
    assert checked["rows"] == {"train": 7, "val": 5}
    Path("same.json").write_text(json.dumps(Path("prompts.txt").read_text().splitlines()))
    assert (
        json.loads(rlk_here("check", "rloo.yaml", "--json", "--set=data.train=same.json").stdout) == checked
    )


def test_bad_input_is_refused_before_a_run_directory_exists(project):
    Path("bad.jsonl").write_text('{"prompt": "a"}\n{"prompt": 1}')
    assert (
        "bad.jsonl:2: the prompt is 1" in rlk("run", "rloo.yaml", "--set=data.train=bad.jsonl", code=2).stderr
    )
    assert not Path("runs").exists()
    assert "neither a run directory nor empty" in rlk("run", "rloo.yaml", "--out=models", code=2).stderr


def test_a_terminal_gets_a_bar_and_a_summary_and_the_export_can_be_used(project):
    Path("trainer.py").write_text("raise SystemExit('a file of the user stood in for the package')")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-P", *RLK[1:], "run", "rloo.yaml"]
    process = subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    )
    os.close(theirs)
    screen = b""
    with suppress(OSError):  # how a terminal's end shows on Linux
        while chunk := os.read(ours, 65536):
            screen += chunk
    assert process.wait() == 0, screen
    for expected in ("━", "6/6", "reward", "kl", "tokens/s", "left", "before", "after", "h a c"):
        assert expected in screen.decode()
    Path("trainer.py").unlink()

    AutoModelForCausalLM.from_pretrained("runs/rloo/export")
    AutoTokenizer.from_pretrained("runs/rloo/export")
    shutil.move("runs/rloo", "moved")
    for name in ("models", "rewards.py", "val.txt"):
        shutil.move(name, f"{name}.gone")
    after = json.loads(Path("moved/result.json").read_text())["metrics"]["val"]["after"]
    assert json.loads(rlk_here("eval", "moved", "--json").stdout) == pytest.approx(after)
    lines = rlk_here("predict", "moved", "--json", input="a b\nc\n").stdout.splitlines()
    assert [json.loads(line)["prompt"] for line in lines] == ["a b", "c"]


def test_a_committed_lock_verifies_in_a_fresh_checkout_and_catches_a_changed_reward(
    project, tmp_path, monkeypatch
):
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Start")
    rlk_here("run", "rloo.yaml", "--set=model.name=models/llama")
    shutil.copy("runs/rloo/run.lock.json", "locked.json")
    lock = json.loads(Path("locked.json").read_text())
    assert (len(lock["origin"]["git_commit"]), lock["origin"]["git_dirty"]) == (40, False)
    assert str(tmp_path) not in json.dumps(lock)
    git("add", "locked.json")
    git("rm", "-rq", "models", "prompts.txt")  # the lock holds them
    git("commit", "-qm", "Lock")
    git("clone", "-q", ".", tmp_path / "fresh")
    shutil.rmtree(project)
    monkeypatch.chdir(tmp_path / "fresh")

    assert "match: 6 steps agree bit for bit" in rlk_here("rerun", "locked.json", "--verify").stdout
    Path("rewards.py").write_text(Path("rewards.py").read_text().replace("1 / (token", "2 / (token"))
    reports = ["--markdown=summary.md", "--junit=junit.xml"]
    drifted = rlk_here("rerun", "locked.json", "--verify", "--steps=1", *reports, code=3)
    assert "changed input: rewards.0.function" in drifted.stderr
    assert "differs: first at step 0 (val), reward" in drifted.stdout
    assert "step 1/6" in drifted.stdout and "step 2/6" not in drifted.stdout
    assert "the runs differ" in Path("summary.md").read_text() and "<failure" in Path("junit.xml").read_text()


def test_compare_names_the_setting_and_the_first_step(project):
    train("rloo.yaml", "a")
    train("rloo.yaml", "b", "optimizer.lr=0.01")
    printed = rlk_here("compare", "a", "b", code=3).stdout
    assert "first at step 1 (train), lr" in printed and "optimizer.lr: 0.003 -> 0.01" in printed
    assert json.loads(rlk_here("compare", "a", "a/run.lock.json", "--json").stdout)["matches"] is True
