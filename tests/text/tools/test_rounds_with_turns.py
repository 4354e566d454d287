"""Rollouts with tools and agents that span steps: their tokens, their calls, resumes and replays."""

import time
from collections import Counter
from pathlib import Path

import pytest

from tests.support import vllm_stand_in
from tests.support.running import build, curve, rlk_here, said, train
from tests.text.tools.test_replay import GAME, TOOLS, journal_hash, service, steady  # noqa: F401
from trainer.runs.directory import RunDirectory
from trainer.testing import assert_same_bits, running, three_ranks
from trainer.text.agents import endpoint
from trainer.usercode import loading

pytestmark = [pytest.mark.whole_runs, pytest.mark.usefixtures("project")]
long = pytest.mark.long

SMALL = "data.val=null", "train={steps: 3, batch_size: 1}", "algorithm={k: 3, kl_coef: 0}"
ROUNDS = "sampling={lag: 2, round_tokens: 3}"
JOBS = ["random.yaml", "agent.yaml"]
OWN_AGENTS = """
import os, random, time
from clients import _openai

def _ask(client, text):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model="any", messages=messages).choices[0].message.content

def rewrites(row, base_url, api_key):
    client, text = _openai(base_url, api_key), row["prompt"]
    for _ in range(3):
        text = "a " + _ask(client, text)[:6] + os.environ.get("NOTE", "")
    return len(text)

def impatient(row, base_url, api_key):
    return len(_ask(_openai(base_url, api_key).with_options(timeout=1, max_retries=0), "a b"))

def hangs(row, base_url, api_key):
    text = _ask(_openai(base_url, api_key), "a b")
    is_stuck = random.random() < 0.4
    while is_stuck:
        time.sleep(0.01)
    return len(text)
"""


@pytest.fixture(autouse=True)
def _agents(project):
    Path("own.py").write_text(OWN_AGENTS)


def tokens_of(run):
    return [
        (each["step"], each["row"], each["completion_ids"], each["action_mask"]) for each in run.train_samples
    ]


@pytest.mark.parametrize("job", JOBS)
def test_with_weights_that_stay_each_prompt_is_trained_once_with_the_turns_that_it_has_without_rounds(job):
    settings = *SMALL, "optimizer.lr=1e-30", "train.batch_size=2"
    expected, run = train(job, "whole", *settings), train(job, "rounds", *settings, ROUNDS)
    assert tokens_of(run) == tokens_of(expected)
    last = [each for each in run.train_samples if each["step"] == 3]
    for each in last:
        drawn = sum(each["action_mask"])
        counts = [min(3, drawn), min(3, drawn - 3), drawn - 6]
        assert each["policy_versions"] == [
            [version, count] for version, count in enumerate(counts) if count > 0
        ]
    assert any(len(each["policy_versions"]) == 3 and not all(each["action_mask"]) for each in last)


@pytest.mark.parametrize(
    ("job", "settings"),
    [
        ("random.yaml", ()),
        ("agent.yaml", ()),
        pytest.param("random.yaml", ("model.name=models/mixture",), marks=long),
        pytest.param("random.yaml", ("data.val=letters.txt", "train.eval_every=1"), marks=long),
        pytest.param("agent.yaml", ("agent=own.py:rewrites", "rewards=[]"), marks=long),
        pytest.param("agent.yaml", ("agent=clients.py:team", "rewards=[]"), marks=long),
    ],
)
def test_stops_and_random_delays_change_no_bit(job, settings, monkeypatch):
    settings = *SMALL, ROUNDS, *settings
    expected, overlaps = train(job, "whole", *settings), "agent=clients.py:team" in settings
    assert ("several requests at once" in said(expected)) == overlaps
    assert overlaps or curve(expected, "train")[-1]["policy_age"] > 0
    monkeypatch.setenv("DELAY_SECONDS", "0.02")
    for step in (1, 2, None):
        run = train(job, "stopped", *settings, stop_after=step)
    assert_same_bits(run, expected)


def test_an_unbroken_run_starts_each_agent_once():
    method = build("agent.yaml", *SMALL, ROUNDS)
    starts = loading.load(method.dataset.agent.function).__globals__["STARTS"]
    starts.clear()
    for step in (1, 2, 3):
        method.sample(step, 3)
        assert len(starts) == 9
    method.close()


def test_a_resume_asks_no_tool_again_that_a_later_step_has_called(steady):  # noqa: F811
    settings = *TOOLS, "train={steps: 3, batch_size: 4}", ROUNDS
    expected, whole = train("random.yaml", "unbroken", *settings), steady.take_calls()
    run = train("random.yaml", "run", *settings, stop_after=1)
    assert run.journal.read("train-000003")
    assert_same_bits(train("random.yaml", "run", *settings), expected)
    assert steady.take_calls() == whole and journal_hash(run) == journal_hash(expected)


def test_a_run_replays_although_its_environments_answered_otherwise_after_a_resume(service):  # noqa: F811
    settings = *GAME, "data.val=null", "metrics=[]", "train.steps=3", ROUNDS
    train("random.yaml", "run", *settings, stop_after=1)
    run = train("random.yaml", "run", *settings)
    assert Counter(each["step"] for each in run.train_samples) == {1: 6, 2: 6, 3: 6}
    assert any(each["policy_versions"][0][0] > 0 for each in run.train_samples)  # it lost its first tokens
    service.switch_off()
    rlk_here("rerun", "run", "--verify", "--replay", "--tolerance=0")


@long
@pytest.mark.parametrize("agent", ["own.py:rewrites", "clients.py:team"])
def test_an_agents_run_replays_after_a_resume(agent, monkeypatch):
    settings = *SMALL, ROUNDS, f"agent={agent}", "rewards=[]", "sampling.round_tokens=9"
    train("agent.yaml", "run", *settings, stop_after=1)
    monkeypatch.setenv("NOTE", " b")
    train("agent.yaml", "run", *settings)
    monkeypatch.setattr(loading, "load", None)
    rlk_here("rerun", "run", "--verify", "--replay", "--tolerance=0")


@long
def test_a_run_that_has_stopped_early_replays(steady):  # noqa: F811
    train("random.yaml", "run", *GAME, "train={steps: 4, until: 2}", ROUNDS)
    steady.switch_off()
    rlk_here("rerun", "run", "--verify", "--replay")


def test_a_waiting_request_outlives_its_clients_time_limit_while_the_step_trains(monkeypatch):
    monkeypatch.setattr(endpoint, "KEEP_ALIVE_SECONDS", 0.1)
    settings = "agent=own.py:impatient", "rewards=[]", "sampling={lag: 1, round_tokens: 1}"
    method = build("agent.yaml", *SMALL, *settings)
    method.sample(1, 1)
    time.sleep(1.5)
    (each,) = method.sample(2, 1)
    method.close()
    assert each.agent.status == "ok" and each.policy_versions[0] == (0, 1)


@long
def test_an_agent_that_hangs_ahead_of_its_step_holds_no_step_up_for_good():
    run = train("agent.yaml", "run", *SMALL, ROUNDS, "agent={function: 'own.py:hangs', timeout_seconds: 2}")
    assert {each["status"] for each in run.train_samples} == {"ok", "timeout"} and len(curve(run)) == 3


@long
@pytest.mark.parametrize("job", JOBS)
def test_with_vllm_the_rounds_of_turns_overlap_with_training_and_resume(job):
    runs = []
    for out, stops in (("whole", [None]), ("stopped", [1, 2, None])):
        with vllm_stand_in.serving("models/random") as server:
            vllm = f"sampling={{engine: vllm, url: '{server.url}', lag: 2, round_tokens: 3}}"
            runs += [train(job, out, *SMALL, "train.steps=4", vllm, stop_after=each) for each in stops][-1:]
    assert_same_bits(*runs)
    assert curve(runs[0])[-1]["policy_age"] > 1


@long
def test_exact_runs_with_turns_change_their_number_of_ranks_with_the_same_bits():
    jobs = [Path(each).absolute() for each in JOBS]
    runs = [
        (job, job.with_suffix(".moved"), [*running.exact_settings(job), "train.steps=3", ROUNDS])
        for job in jobs
    ]
    for job, out, settings in runs:
        train(job, out, *settings, stop_after=1)
    three_ranks.train([(*each, None) for each in runs])
    for job, out, settings in runs:
        assert_same_bits(RunDirectory(out), train(job, job.with_suffix(".one"), *settings))
