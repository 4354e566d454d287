"""Whole runs of a random agent that really samples its calls: the same bits, whatever its tools' timing."""

import base64
import json
from pathlib import Path

import pytest
import torch
import yaml
from typer.testing import CliRunner

from tests.support.running import build, curve, load, prepared, rlk, said, train
from trainer.cli.app import app
from trainer.errors import InputError
from trainer.launch.prepare import Launch
from trainer.launch.rerun import launch_from
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.testing import assert_same_bits, gradients, running, three_ranks
from trainer.testing.conformance import assert_same_gradient
from trainer.usercode import loading

pytestmark = [pytest.mark.whole_runs, pytest.mark.usefixtures("project")]

PPO = ("method: grpo", "method: ppo"), ("{k: 4}", "{epochs: 1, minibatches: 1, gamma: 0.9, gae_lambda: 1}")


def rewrite(*pairs):
    text = Path("random.yaml").read_text()
    for pair in pairs:
        text = text.replace(*pair)
    Path("random.yaml").write_text(text)


def command(*words, code=0):
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.stdout


@pytest.mark.parametrize(
    "settings",
    [
        ("sampling.engine=paged",),
        ("sampling={engine: simple, batch_size: 8}",),
        ("model.name=models/mixture",),
    ],
    ids=["paged", "simple", "mixture"],
)
def test_random_delays_and_a_stop_between_turns_change_no_bit(settings, monkeypatch):
    settings = (*settings, "train.steps=2", "data.val=null")
    expected = train("random.yaml", "prompt", *settings)
    first = curve(expected)[0]
    assert first["rollout/turns_max"] > 2 and 0 < first["tools/failure_frequency"] < 1
    assert first["sampler_gap"] < 1e-5
    assert {"tools/checksums/1/add", "tools/checksums/1/roll"} <= first.keys()
    assert first["tokens"] == sum(
        sum(each["action_mask"]) for each in expected.train_samples if each["step"] == 1
    )

    monkeypatch.setenv("DELAY_SECONDS", "0.04")
    attempt, delays = prepared(Launch(load("random.yaml", *settings)), "delayed"), []

    def listen(method, context):
        module = loading.load(method.job.tools[0]).__globals__
        delay = module["_delay"]
        module["_delay"] = lambda: delays.append(context.steps_done) or delay()
        context.stop_requested = lambda: delays.count(1) >= 2

    running.run_attempt(attempt, None, listen)
    assert attempt.run.result()["checkpoint"] == 1 and delays.count(1) >= 2
    assert_same_bits(train("random.yaml", "delayed", *settings), expected)


def test_no_way_of_running_the_tools_changes_a_bit_and_both_engines_draw_the_same():
    def drawn(*settings):
        return [
            each.record() | {"logprobs": each.sampler_logprobs}
            for each in build("random.yaml", *settings).sample(1, 4)
        ]

    expected = drawn()
    assert drawn("tool_use.threads=true") == drawn("tool_use={threads: true, max_concurrent: 1}") == expected
    for ours, theirs in zip(drawn("sampling.engine=simple"), expected, strict=True):
        assert ours == theirs | {"logprobs": pytest.approx(theirs["logprobs"], abs=1e-4)}
    prompts = [each["prompt"][0]["content"] for each in expected]
    assert prompts[::4] == prompts[3::4] and len({each[-1] for each in prompts}) > 1


WAITER = '''
import itertools, threading
ORDER, OTHERS_WENT_ON = itertools.count(), threading.Event()
class Waiter:
    def reset(self):
        self.calls = 0
    def add(self, k: int):
        """Add.

        Args:
            k: A number.
        """
        self.calls += 1
        if next(ORDER) == 0:
            return OTHERS_WENT_ON.wait(50)
        if self.calls == 2:
            OTHERS_WENT_ON.set()
        return 0
'''


def test_a_rollout_that_waits_for_a_tool_holds_up_no_other():
    """The first call returns only once another rollout has had a result, and has called again."""
    Path("waiter.py").write_text(WAITER)
    found = build("random.yaml", "environment=waiter.py:Waiter", "tool_use.threads=true").sample(1, 12)
    answers = [call.result for each in found for call in each.tool_calls]
    assert answers.count("True") == 1 and "False" not in answers


def test_members_with_different_prompts_are_each_trained_on_their_own(capsys):
    Path("mine.py").write_text(
        "import itertools\nN = itertools.count()\n"
        "class Counting:\n    def reset(self): return ' a' * (next(N) % 3)\n"
    )
    assert build("random.yaml", "environment=mine.py:Counting").step(1).metrics["sampler_gap"] < 1e-5
    assert "gave the members of one group different prompts" in capsys.readouterr().out


def test_ppo_counts_time_in_sampled_tokens_and_pays_the_last_of_them():
    rewrite(*PPO)
    method, seen = build("random.yaml", "algorithm.normalize_advantages=false", "train.batch_size=12"), []
    update = method.update
    method.update = lambda experience, step: seen.append(experience) or update(experience, step)
    metrics, episodes = method.step(1).metrics, seen[0].trajectories
    assert any(not all(each.action_mask) for each in episodes)
    # The critic and the KL start at 0, so a return is the discounted reward.
    returns = [
        each.reward * 0.9**left for each in episodes for left in reversed(range(sum(each.action_mask)))
    ]
    torch.testing.assert_close(seen[0].returns, torch.tensor(returns), atol=1e-5, rtol=1e-5)
    assert (metrics["tokens"], metrics["clip_fraction"]) == (len(returns), 0)
    assert metrics["sampler_gap"] < 1e-5 and metrics["approx_kl"] < 1e-9 < metrics["grad_norm"]


@pytest.mark.parametrize("method", ["rloo", "a2c", "trpo"])
def test_the_other_methods_take_a_step_on_several_turns(method):
    rewrite(
        ("grpo", method),
        ("algorithm: {k: 4}", "algorithm: {cg_steps: 2, epochs: 1}" if method == "trpo" else ""),
    )
    metrics = build("random.yaml", "train.batch_size=8").step(1).metrics
    assert metrics["tools/call_frequency"] > 0 and metrics["sampler_gap"] < 1e-5 < metrics["grad_norm"]


def test_sft_learns_a_transcripts_calls_as_a_rollout_would_sample_them():
    from tests.support.agents import add, play

    rollout = play([add(3), "Done."])
    Path("transcripts.jsonl").write_text(json.dumps({"messages": rollout.record()["messages"]}))
    Path("sft.yaml").write_text(
        "{method: sft, model: {name: models/scripted}, data: {train: transcripts.jsonl},"
        " environment: 'counter.py:Counter', sampling: {engine: simple}}"
    )
    (row,) = load("sft.yaml").read_split("train")
    assert [each["role"] for each in row["prompt"]] == ["user"]  # an evaluation makes the call itself
    group = build("sft.yaml").targets[0].group
    assert (group.prompt.ids, group.completions) == (rollout.prompt_ids, [rollout.completion_ids])
    assert group.scored == [rollout.action_mask]


def test_eval_and_predict_run_the_tools_and_a_rerun_names_the_one_that_answers_otherwise(monkeypatch):
    run = train("random.yaml", "first", "train.steps=1")
    assert "checksums" not in said(run) + (run.export / "README.md").read_text()
    for file in ("dice.py", "chat.jinja"):
        Path(file).unlink()  # the run has its own copies
    assert json.loads(command("eval", "first", "--json")) == run.result()["metrics"]["val"]["after"]
    answers = [json.loads(line) for line in command("predict", "first", *"abcdefghij", "--json").splitlines()]
    assert any(each["role"] == "tool" for answer in answers for each in answer["messages"])

    monkeypatch.setenv("LOADED", "1")
    train(launch_from(Lock.read(run.lock), run.lock, Path("files").absolute()), "second")
    verdict = command("compare", "first", "second", code=3)
    assert "the tool 'roll' was the first to answer differently, at step " in verdict
    assert 'roll was called with {"sides": 9}: expected ' in verdict
    Path("first.json").write_bytes(run.lock.read_bytes())
    assert json.loads(command("compare", "first.json", "second", "--json", code=3))["tool"]["tool"] == "roll"
    # Other calls get other answers, which is no fault of a tool's.
    monkeypatch.delenv("LOADED")
    other = launch_from(Lock.read(run.lock), run.lock, Path("more").absolute(), ["sampling.temperature=0.3"])
    train(other, "third")
    assert "was the first to answer" not in command("compare", "first", "third", code=3)


def test_tools_environments_and_templates_travel_to_a_pod_as_rewards_do():
    Path("tools").mkdir()
    Path("tools/own.py").write_text("from helper import roll\n")
    Path("tools/helper.py").write_text(Path("dice.py").read_text())
    settings = ["tools=[tools/own.py:roll]", "environment={a: counter.py:Counter}", "model.name=a/b"]
    Path("rows.jsonl").write_text('{"environment": "a"}\n')
    settings += ["data={train: rows.jsonl, val: null}", "cluster.image=rlk:test"]
    rendered = command("render", "random.yaml", *(f"--set={each}" for each in settings), "--gpus=1")
    (found,) = (each for each in yaml.safe_load_all(rendered) if each and each["kind"] == "ConfigMap")
    carried = [base64.b64decode(each).decode() for each in found.get("binaryData", {}).values()]
    for file in ("tools/own.py", "tools/helper.py", "counter.py", "dice.py", "chat.jinja"):
        assert Path(file).read_text() in [*carried, *found["data"].values()]
    job = " ".join(found["data"].values())
    assert all(f"inputs/{each}" in job for each in ("tools/own.py:roll", "counter.py:Counter", "chat.jinja"))


@pytest.mark.long
def test_a_kill_between_turns_changes_no_bit_and_rerun_verify_names_a_tool(monkeypatch):
    settings = ["--set=train.save_every=1", "--set=data.val=null"]
    expected = train("random.yaml", "unbroken", *(each.removeprefix("--set=") for each in settings))
    marker = Path("killed").absolute()
    monkeypatch.setenv("DELAY_SECONDS", "0.05")
    monkeypatch.setenv("KILL_ONCE", f"{Path('killed-run/checkpoints/step-000001').absolute()}:{marker}")
    rlk("run", "random.yaml", "--out=killed-run", *settings)
    run = RunDirectory(Path("killed-run"))
    assert marker.exists() and "resuming from checkpoint" in said(run)
    assert_same_bits(run, expected)
    monkeypatch.setenv("LOADED", "1")
    verdict = rlk("rerun", "killed-run", "--verify", "--steps=1", code=3).stdout
    assert "the tool 'roll' was the first to answer differently, at step 1 (train), turn 1" in verdict


@pytest.mark.long
def test_three_ranks_have_the_gradient_and_the_samples_of_one():
    Path("ppo.yaml").write_text(Path("random.yaml").read_text().replace(*PPO[0]).replace(*PPO[1]))
    settings, jobs = (
        ["train.until=1", "train.batch_size=2"],
        [Path(each).absolute() for each in ("random.yaml", "ppo.yaml")],
    )
    three_ranks.train(
        [(job, job.with_suffix(".three"), [*settings, "train.sharding=fsdp"], None) for job in jobs]
    )
    for job in jobs:
        three, one = (
            RunDirectory(job.with_suffix(".three")),
            gradients.train(job, job.with_suffix(".one"), *settings),
        )
        assert_same_gradient(three, one)
        for ours, theirs in zip(three.train_samples, one.train_samples, strict=True):
            assert ours == theirs | {"advantage": pytest.approx(theirs["advantage"], abs=1e-4)}


LONG_TASKS = """
import itertools
N = itertools.count()
class Tasks:
    def reset(self):
        return " a" * 5000 * (next(N) >= {})
"""


def test_a_task_that_is_too_long_fails_the_run_after_its_last_step_is_saved():
    Path("mine.py").write_text(LONG_TASKS.format(2))
    sizes = ["train={steps: 3, batch_size: 1, eval_every: null}", "algorithm.k=2", "data.val=null"]
    with pytest.raises(InputError, match="exceed the"):
        train("random.yaml", "run", "environment=mine.py:Tasks", *sizes)
    assert RunDirectory(Path("run")).result()["checkpoint"] == 1


def test_a_prompt_that_is_cut_after_reset_is_counted():
    Path("mine.py").write_text(LONG_TASKS.format(0))
    settings = ["environment=mine.py:Tasks", "data={val: 0.5, max_prompt_tokens: 60}"]
    assert build("random.yaml", *settings).evaluate("val").metrics["prompts_truncated"] == 1
