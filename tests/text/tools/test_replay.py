"""Resumes and replays of runs whose tools, environments and rewards ask a service that answers at random."""

import io
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import service as services, vllm_stand_in
from tests.support.running import RLK, curve, load, prepared, rlk, rlk_here, said, train, wait_until
from trainer.__main__ import train as train_rank
from trainer.engine.journal import AbandonedError
from trainer.errors import RlkError
from trainer.launch.prepare import Launch
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.runs.reporting.console import Console
from trainer.testing import assert_same_bits, running, three_ranks

pytestmark = [pytest.mark.whole_runs, pytest.mark.usefixtures("project")]
long = pytest.mark.long


def rewards(*names, key="rewards"):
    return f"{key}={json.dumps([{'type': 'python', 'function': f'served.py:{name}'} for name in names])}"


SMALL = (
    "train={steps: 2, batch_size: 2}",
    "algorithm.k=3",
    "sampling.max_new_tokens=24",
    "tools=[served.py:roll]",
)
GAME = *SMALL, "environment=served.py:Game", rewards("Judge", "totals"), rewards("overall", key="metrics")
TOOLS = *SMALL, "environment=null", "data.val=null", rewards("Judge")


class KilledError(RuntimeError):
    """This ends a rank without a checkpoint, as a kill does."""


@pytest.fixture
def service(monkeypatch):
    with services.serving(monkeypatch) as running_service:
        yield running_service


@pytest.fixture
def steady(service):
    """The service with answers that repeat, so that two runs can be compared."""
    service.answer = lambda name: 0.7
    return service


def kill_in_the_update(step, out, *settings):
    def listen(method, context):
        def on_gradient(_):
            if context.steps_done + 1 == step:
                raise KilledError

        context.on_gradient = on_gradient

    attempt = prepared(Launch(load("random.yaml", *settings)), out)
    with pytest.raises(KilledError):
        running.run_attempt(attempt, None, listen)
    return attempt.run


def journal_hash(run):
    return Lock.read(run.lock).stages[-1].journal_sha256


def test_a_run_with_a_random_judge_verifies_with_every_service_off_and_not_with_them_on(service):
    run = train(Launch.of(load("random.yaml", *GAME)), "run")
    assert service.take_calls().keys() == {"reset", "add", "roll", "get_reward", "judge", "totals", "metric"}
    assert "differs" in rlk_here("rerun", "run", "--verify", "--steps", 1, code=3).stdout
    service.switch_off()
    verdict = rlk_here("rerun", "run", "--verify", "--replay", "--out", "replayed").stdout
    assert "match: 2 steps agree bit for bit\nreplayed: this proves the trainer, and not the tools" in verdict
    replayed = RunDirectory(Path("replayed"))
    assert_same_bits(replayed, run)
    assert list(replayed.predictions("val", 2)) == list(run.predictions("val", 2))
    assert journal_hash(replayed) == journal_hash(run)

    # The run was not evaluated after its first step.
    assert "match: 1 steps" in rlk_here("rerun", "run", "--verify", "--replay", "--steps", 1).stdout
    flags = "--set", "optimizer.lr=0.1", "--junit", "junit.xml"
    stopped = rlk_here("rerun", "run", "--verify", "--replay", *flags, code=3).stdout
    assert "differs: the replay stopped at step 2 (train): the journal has no answer to" in stopped
    assert "letters.txt:" in stopped and 'failures="1"' in Path("junit.xml").read_text()

    def refusal(source, *flags):
        return rlk_here("rerun", source, "--verify", "--replay", *flags, code=2).stderr

    assert "needs the run's directory" in refusal(shutil.copy(run.lock, "bare.lock.json"))
    assert "rewards.0.function" in refusal("run", "--set", "rewards.0.function=served.py:noisy")
    assert (
        "holds a run that is no replay" in rlk_here("rerun", "run", "--replay", "--out", "run", code=2).stderr
    )
    Path("served.py").write_text(Path("served.py").read_text() + "\n# mended\n")
    assert "these have changed:\n  " in refusal("run")
    file = run.journal.file("train-000002", 1, 0)
    file.write_text(file.read_text().replace('"Game"', '"Other"', 1))
    assert "train-000002 is not what the run recorded" in refusal("run", "--locked-inputs")
    run.lock.write_text(run.lock.read_text().replace('"journal_sha256"', '"unknown"'))
    assert "the run has no journal" in refusal("run")


def test_a_resume_pays_for_no_finished_step_and_plays_the_environments_of_the_last_anew(service):
    settings = *GAME, "data.val=null", "metrics=[]"
    run = kill_in_the_update(2, "run", *settings)
    first = curve(run)
    service.take_calls()
    train("random.yaml", "run", *settings)
    calls = service.take_calls()
    assert (calls["reset"], calls["get_reward"], calls["totals"]) == (6, 6, 6)  # one step's rollouts
    assert curve(run)[:1] == first and len(curve(run)) == 2
    assert "reusing the journal's answers, which reach step 2" in said(run)
    service.switch_off()
    rlk_here("rerun", "run", "--verify", "--replay")


def test_a_stop_between_two_calls_repeats_neither_and_changes_no_bit(steady):
    settings = *TOOLS, "train={steps: 1, batch_size: 8}"
    expected, whole = train("random.yaml", "unbroken", *settings), steady.take_calls()
    assert whole["roll"] > 3
    attempt = prepared(Launch(load("random.yaml", *settings)), "run")
    train_rank(attempt, Console(attempt.run, io.StringIO()), lambda: steady.calls["roll"] >= 2)
    assert attempt.run.result()["checkpoint"] == 0
    assert_same_bits(train("random.yaml", "run", *settings), expected)
    assert steady.take_calls() == whole and journal_hash(attempt.run) == journal_hash(expected)


@pytest.mark.parametrize(
    ("names", "repeated"),
    [
        (("noisy", "noisy_too"), 0),
        pytest.param(("noisy", "Novelty", "Judge"), 3, marks=long),
    ],
    ids=["drawing", "with a state"],
)
def test_rewards_that_draw_or_keep_a_state_resume_and_replay_with_the_same_bits(steady, names, repeated):
    # The metric draws from the generators as the rewards have left them.
    settings = *TOOLS, "data.val=letters.txt", rewards(*names), rewards("noisy", key="metrics")
    expected, whole = train("random.yaml", "unbroken", *settings), steady.take_calls()
    attempt, drawing = prepared(Launch(load("random.yaml", *settings)), "run"), str(names).count("noisy")
    train_rank(attempt, Console(attempt.run, io.StringIO()), lambda: steady.calls["noisy"] >= drawing)
    assert steady.calls["noisy"] == drawing and not curve(attempt.run)  # it has stopped before that metric
    kill_in_the_update(2, "run", *settings)
    assert_same_bits(train("random.yaml", "run", *settings), expected)
    calls = steady.take_calls()
    assert calls.pop("noisy") - whole.pop("noisy") == repeated and calls == whole
    steady.switch_off()
    rlk_here("rerun", "run", "--verify", "--replay")


@long
def test_a_reward_with_a_state_that_reads_environments_gets_live_ones_at_a_resume(steady):
    settings = *GAME, rewards("Novelty")
    expected = train("random.yaml", "unbroken", *settings)
    kill_in_the_update(2, "run", *settings)
    assert_same_bits(train("random.yaml", "run", *settings), expected)


@long
def test_a_resume_that_samples_otherwise_starts_again_with_live_environments(steady):
    expected = train("random.yaml", "unbroken", *GAME)
    kill_in_the_update(2, "run", *GAME)

    def change_the_weights(method, context):
        for weight in method.policy.master.parameters():
            weight.data.mul_(3)

    with pytest.raises(AbandonedError, match="has no answer to"):
        running.run_attempt(prepared(Launch(load("random.yaml", *GAME)), "run"), None, change_the_weights)
    assert_same_bits(train("random.yaml", "run", *GAME), expected)


@long
def test_a_mended_reward_and_a_mended_service_get_no_stale_answers(steady):
    Path("mine.py").write_text(
        "from served import ask\ndef score(completions): return [ask('score')] * len(completions)"
    )
    settings = *TOOLS, "rewards=[{type: python, function: 'mine.py:score'}]"
    steady.answer = lambda name: float("nan") if name == "score" else 0.7
    with pytest.raises(RlkError, match="nothing to learn from"):
        train("random.yaml", "run", *settings)
    steady.answer = lambda name: 0.5
    assert [each["reward"] for each in curve(train("random.yaml", "run", *settings))] == [0.5, 0.5]

    kill_in_the_update(2, "other", *settings).update_result(status="failed")
    Path("mine.py").write_text("def score(completions): return [0.25] * len(completions)")
    rlk("run", "random.yaml", "--out", "other", *(word for each in settings for word in ("--set", each)))
    assert [each["reward"] for each in curve(RunDirectory(Path("other")))] == [0.25, 0.25]


@long
def test_each_stage_and_a_branch_replay_from_their_own_journals(service):
    first = json.dumps(load("random.yaml", *GAME).to_dict() | {"model": {}})
    run = train("random.yaml", "run", *GAME, "train.save_every=1", f"first={first}")
    assert len({stage.journal_sha256 for stage in Lock.read(run.lock).stages} - {None}) == 2
    service.take_calls()
    train("random.yaml", "branch", *GAME, f"train.from_checkpoint={run.checkpoints / 'step-000001'}")
    assert service.take_calls()["judge"] == 3  # its step, and two evaluations
    service.switch_off()
    for name in ("run", "branch"):
        rlk_here("rerun", name, "--verify", "--replay")


@long
def test_with_a_lag_the_rollouts_that_are_ahead_are_reused_and_replayed(service):
    with vllm_stand_in.serving("models/random") as server:
        lag = f"sampling={{engine: vllm, url: '{server.url}', lag: 1}}"
        settings = *TOOLS, lag, "data.val=letters.txt", "train={steps: 3, batch_size: 8, eval_every: 1}"
        attempt = prepared(Launch(load("random.yaml", *settings)), "run")

        def listen(method, context):
            context.on_gradient = lambda _: method.rollout.before_sync()  # which waits for those ahead

        running.run_attempt(attempt, 1, listen)
        run = attempt.run
        assert (run.result()["checkpoint"], run.journal.read("train-000002") != {}) == (1, True)
        train("random.yaml", "run", *settings)
        samples = [*run.train_samples, *(each for n in range(4) for each in run.predictions("val", n))]
        rolls = sum(call["name"] == "roll" for each in samples for call in each.get("tool_calls", ()))
        assert service.take_calls()["roll"] == rolls
        service.switch_off()
        rlk_here("rerun", "run", "--verify", "--replay")


@long
def test_after_a_real_kill_the_run_restarts_without_asking_again_and_replays(service):
    words = [word for each in (*TOOLS, "train.steps=3") for word in ("--set", each)]
    supervisor = subprocess.Popen([*RLK, "run", "random.yaml", "--out", "run", *words])
    answer, before = service.answer, []

    def kill_the_rank_in_step_3(name):
        if name == "judge" and service.calls[name] == 3:
            before.append(service.calls["roll"])
            ranks = [
                each
                for each in psutil.Process(supervisor.pid).children(recursive=True)
                if "RANK" in each.environ()
            ]
            index = RunDirectory(Path("run")).journal
            wait_until(lambda: sum(len(index.read(f"train-{n:06d}")) for n in (1, 2, 3)) >= before[0] + 4)
            os.kill(ranks[0].pid, signal.SIGKILL)
        return answer(name)

    service.answer = kill_the_rank_in_step_3
    assert supervisor.wait() == 0 and "starting again" in said(RunDirectory(Path("run")))
    assert service.take_calls() == {"roll": before[0], "judge": 4}
    service.switch_off()
    assert "proves the trainer" in rlk("rerun", "run", "--verify", "--replay").stdout
    flags = "--verify", "--replay", "--set", "seed=5"
    assert "differs: rank 0: the replay stopped at step 1" in rlk("rerun", "run", *flags, code=3).stdout


@pytest.mark.ranks
def test_an_exact_run_resumes_and_replays_on_other_numbers_of_ranks(service):
    settings = [*GAME, "train={exact: true, steps: 3, batch_size: 5}"]
    first = curve(run := kill_in_the_update(3, "run", *settings))
    service.take_calls()
    three_ranks.train([(Path("random.yaml"), run.path, settings, None)])
    assert service.take_calls()["reset"] == 15 + 5  # step 3, and the evaluation after it
    assert curve(run)[:3] == first
    service.switch_off()
    assert "3 steps agree bit for bit" in rlk_here("rerun", "run", "--verify", "--replay").stdout
    assert "3 steps agree bit for bit" in rlk("rerun", "run", "--verify", "--replay", "--procs", 2).stdout
