"""Training through a server: the lag, resuming, tools, and a server that misbehaves."""

import json
import random
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.support import agents, trl_peer, vllm_stand_in
from tests.support.running import build, curve, load, prepared, rlk_here, said, train
from tests.support.scoring import score
from trainer.engine.method import ServerError
from trainer.errors import InputError, RlkError
from trainer.launch.prepare import Launch
from trainer.rl.maths import importance_weights
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.testing import assert_same_bits
from trainer.testing.running import run_attempt
from trainer.text.generation.vllm import server as client
from trainer.text.models.head import Distribution
from trainer.text.types import Group

pytestmark = pytest.mark.whole_runs

LAG = "sampling.lag=1"
SHORT = "train={steps: 4, eval_every: null}"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(client, "POLL_SECONDS", 0.01)


def is_a_draw(path, body):
    return path == "/v1/completions" and "prompt_logprobs" not in body


def test_with_a_lag_a_step_is_sampled_by_the_weights_that_the_step_before_began_with(server):
    method, copies = build("rloo.yaml", *server.settings, LAG, "optimizer.lr=0.02"), []
    sample, drawn = method.sample, []
    method.sample = lambda *args, **kwargs: drawn.append(sample(*args, **kwargs)) or drawn[-1]
    for step in range(1, 5):
        copies.append(build("rloo.yaml", "model.name=models/llama").policy)
        copies[-1].load_state_dict(method.policy.state_dict())
        metrics = method.step(step).metrics
        each, sampler = drawn[-1][0], copies[max(0, step - 2)]
        expected = score(Distribution.of(method.loader.sampling.processor), sampler, [Group.of([each])])[0]
        assert each.sampler_logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        assert (metrics["sampler_gap"] > 0.01) == (step > 1)
    method.close()


def test_with_a_lag_the_next_step_is_drawn_while_this_one_trains(server):
    method, asked = build("rloo.yaml", *server.settings, LAG), threading.Semaphore(0)
    server.faults = lambda path, body, answer: (is_a_draw(path, body) and asked.release()) or answer
    method.context.on_gradient = lambda _: found.extend(asked.acquire(timeout=20) for _ in range(12))
    found = []
    method.step(1)
    assert found == [True] * 12  # six completions each for two steps, before the first update
    method.close()


@pytest.mark.parametrize(
    ("job", "settings"),
    [
        ("rloo", [LAG, "train.precision=bf16"]),
        # An adapter, refills and several updates.
        pytest.param("rloo-dapo", [LAG, "rewards=[{type: regex, pattern: a}]"], marks=pytest.mark.long),
        pytest.param("distill", [LAG, "model.teacher=models/gpt2"], marks=pytest.mark.long),
        pytest.param("ppo", [], marks=pytest.mark.long),
    ],
)
def test_a_resume_equals_an_unbroken_run_however_often_it_evaluates(server, job, settings):
    settings = [*server.settings, *settings, "train.steps=4"]
    unbroken = train(f"{job}.yaml", "unbroken", *settings, "train.eval_every=null")
    for stop_after in (1, 3, None):
        resumed = train(f"{job}.yaml", "resumed", *settings, "train.eval_every=2", stop_after=stop_after)
    assert curve(resumed, "train") == curve(unbroken, "train")
    assert list(resumed.train_samples) == list(unbroken.train_samples)
    assert resumed.result()["weights_sha256"] == unbroken.result()["weights_sha256"]
    assert ("importance_weight" in curve(resumed, "train")[0]) == (job != "distill")
    assert not (resumed.control / "vllm").exists()
    assert Lock.read(resumed.lock).stages[0].environments[0].software["vllm"] == "0.0.0, not started by rlk"


def test_rounds_go_on_through_it_while_the_trainer_trains_and_under_random_delays(server):
    settings = [*server.settings, "sampling={lag: 2, round_tokens: 2}", SHORT, "data.val=null"]
    unbroken = train("rloo.yaml", "unbroken", *settings)
    server.faults = lambda path, body, answer: time.sleep(random.random() / 50) or answer
    train("rloo.yaml", "resumed", *settings, stop_after=2)
    assert_same_bits(train("rloo.yaml", "resumed", *settings), unbroken)
    last = [each for each in unbroken.train_samples if each["step"] == 4 and len(each["completion_ids"]) > 2]
    assert last and all(
        each["policy_versions"] == [[1, 2], [2, len(each["completion_ids"]) - 2]] for each in last
    )


def test_tools_and_several_turns_work_through_it_with_a_lag(project):
    settings = [f"{key}={json.dumps(value)}" for key, value in agents.make_an_agent().items()]
    with vllm_stand_in.serving("models/random") as server:
        settings += [f"sampling={{engine: vllm, url: '{server.url}', lag: 1}}", SHORT, "data.val=null"]
        unbroken = train("rloo.yaml", "unbroken", *settings)
        train("rloo.yaml", "resumed", *settings, stop_after=2)
        assert_same_bits(train("rloo.yaml", "resumed", *settings), unbroken)
    assert any(0 in each["action_mask"] for each in unbroken.train_samples)
    assert curve(unbroken)[0]["sampler_gap"] < 1e-4


@pytest.mark.long
def test_an_agent_with_sub_agents_works_through_it_with_a_lag(project, monkeypatch):
    agents.make_an_agent()
    settings = ["model.name=models/random", f"agent={agents.FILES / 'clients.py'}:team", "rewards=[]", SHORT]
    with vllm_stand_in.serving("models/random") as server:
        settings += [f"sampling={{engine: vllm, url: '{server.url}', lag: 1, max_new_tokens: 60}}"]
        settings += ["data={val: null, chat: {template: chat.jinja}}", "train.batch_size=1"]
        unbroken = train("rloo.yaml", "unbroken", *settings)
        monkeypatch.setenv("DELAY_SECONDS", "0.05")
        train("rloo.yaml", "resumed", *settings, stop_after=2)
        assert_same_bits(train("rloo.yaml", "resumed", *settings), unbroken)
    assert curve(unbroken)[0]["agent/branches"] > 3 and curve(unbroken)[0]["sampler_gap"] < 1e-4


def test_importance_weights_worked_by_hand():
    log_ratios = torch.tensor([0.25, 0.8, 1.5, 3]).log()
    assert importance_weights(log_ratios, 2, masks=False).tolist() == pytest.approx([0.25, 0.8, 1.5, 2])
    assert importance_weights(log_ratios, 2, masks=True).tolist() == pytest.approx([0, 0.8, 1.5, 0])


@pytest.mark.parametrize("job", ["rloo", "a2c"])
def test_a_tokens_gradient_is_weighted_by_its_probability_over_the_servers(server, job):
    """The server claims that every token was half as likely, as after a lag."""

    def halved(path, body, answer):
        if is_a_draw(path, body):
            own = answer["choices"][0]["logprobs"]
            own["token_logprobs"] = [each - 0.693147 for each in own["token_logprobs"]]
        return answer

    def gradient(correction):
        only_the_policy = [
            "algorithm={value_coef: 0, entropy_coef: 0}" if job == "a2c" else "algorithm.kl_coef=0"
        ]
        method = build(f"{job}.yaml", *server.settings, *only_the_policy, f"sampling.vllm={correction}")
        method.health.check_sampler_gap = lambda gap: None
        report, (found, *_) = trl_peer.our_gradients(method)
        method.close()
        return next(each for name, each in found.items() if "lm_head" in name), report.metrics

    server.faults = halved
    plain, _ = gradient("{correction: none}")
    for correction, weight, capped in (
        ("{cap: 3}", 2, 0),
        ("{cap: 1.5}", 1.5, 1),
        ("{cap: 1.5, correction: mask}", 0, 1),
    ):
        found, metrics = gradient(correction)
        torch.testing.assert_close(found, weight * plain, atol=1e-5, rtol=1e-3)
        assert (metrics["importance_weight"], metrics["importance_capped"]) == pytest.approx(
            (weight, capped), abs=1e-3
        )


def test_a_server_that_stumbles_or_loses_its_weights_changes_no_bit(server):
    settings = [*server.settings, SHORT, "model.lora.r=4", "sampling.vllm.request_minutes=0.01"]
    calm, draws = train("rloo.yaml", "calm", *settings), Counter()

    def stumble(path, body, answer):
        draws[is_a_draw(path, body)] += 1
        choice = answer["choices"][0] if is_a_draw(path, body) else None
        match draws[True] if choice else None:
            case 2:
                return "<html>Bad Gateway"
            case 9:
                choice["token_ids"].pop()
            case 13:
                raise vllm_stand_in.RefusalError(500, "the engine is dead")
            case 18:
                server.models = {"policy": server.models["policy"]}
                raise ConnectionError
            case 27:
                time.sleep(1)
            case 31:
                choice["logprobs"]["token_logprobs"][0] = float("nan")
        return answer

    server.faults = stumble
    stormy = train("rloo.yaml", "stormy", *settings)
    assert_same_bits(stormy, calm)
    assert draws[True] > 31 and "is asked again, since its answer is no completion" in said(stormy)


def test_each_adapter_is_read_once_even_if_the_answer_to_its_load_is_lost(server):
    loads = []

    def lose_the_second(path, body, answer):
        loads.extend([path] * (path == "/v1/load_lora_adapter"))
        if path == "/v1/load_lora_adapter" and len(loads) == 2:
            raise ConnectionError
        return answer

    server.faults = lose_the_second
    run = train("rloo.yaml", "run", *server.settings, SHORT, "model.lora.r=4", "data.val=null")
    assert len(curve(run)) == server.adapters_read == 4


def test_one_probe_that_looks_stale_by_chance_does_not_fail_the_run(server):
    settings, first = [*server.settings, SHORT, "optimizer.lr=1e-5", "data.val=null"], []

    def repeat_the_first_proof_once(path, body, answer):
        if path == "/v1/completions" and not is_a_draw(path, body):
            first.append(answer)
            return first[0] if len(first) == 2 else answer
        return answer

    calm = train("rloo.yaml", "calm", *settings)
    server.faults = repeat_the_first_proof_once
    assert_same_bits(train("rloo.yaml", "run", *settings), calm)
    assert len(first) == 4 + 1


def ignores_updates(server):
    server.reload = lambda folder: None


def loads_wrongly(server):
    server.reload = lambda folder: trl_peer.move_away_from_the_reference(server.models["policy"])


def cuts_short(server):
    def cut(path, body, answer):
        if is_a_draw(path, body):
            answer["choices"][0] |= {
                "token_ids": [7],
                "logprobs": {"token_logprobs": [-1]},
                "finish_reason": "length",
            }
        return answer

    server.faults = cut


def garbles(server):
    server.faults = lambda path, body, answer: {} if is_a_draw(path, body) else answer


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (ignores_updates, "they fit the weights from before the update"),
        (loads_wrongly, "it has loaded the weights wrongly"),
        (cuts_short, "at its context limit, after . tokens of prompt and 1 of 6 new ones"),
        (garbles, "has failed 4 times in a row: its answer is no completion"),
        (
            lambda server: setattr(server, "is_processed", False),
            "start it with --logprobs-mode processed_logprobs",
        ),
    ],
)
def test_a_lasting_fault_is_named_before_anything_is_learned_and_no_step_is_lost(server, fault, cause):
    """At this rate, an update moves the log-probabilities by less than the tolerance for rounding."""
    settings = [*server.settings, SHORT, "optimizer.lr=1e-5", "data.val=null"]
    calm, answer, updates = train("rloo.yaml", "calm", *settings), server.answer, []

    def from_the_third_update(path, body):
        updates.extend([path] * (path == "/collective_rpc"))
        if len(updates) == 3 and path == "/collective_rpc":
            fault(server)
        return answer(path, body)

    healthy = dict(vars(server))
    server.answer = from_the_third_update
    with pytest.raises(ServerError, match=cause):
        train("rloo.yaml", "run", *settings)
    run = RunDirectory(Path("run"))
    assert run.result()["checkpoint"] == len(curve(run)) == 2
    server.__dict__ = healthy
    assert_same_bits(train("rloo.yaml", "run", *settings), calm)


def test_a_server_that_is_slow_to_start_is_awaited_for_a_while(server):
    ready_at = time.monotonic() + 1.5

    def starting(path, body, answer):
        if time.monotonic() < ready_at:
            raise ConnectionError
        return answer

    server.faults = starting
    with pytest.raises(RlkError, match=r"not ready after 0.002 minutes \(sampling.vllm.start_minutes\)"):
        build("rloo.yaml", *server.settings, "sampling.vllm.start_minutes=0.002")
    build("rloo.yaml", *server.settings).close()


def test_a_stop_does_not_wait_for_a_server_that_is_down(server):
    """The server goes down in the third step's update, and only then does the stop come."""
    updates = []

    def dies(path, body, answer):
        updates.extend([path] * (path == "/collective_rpc"))
        if len(updates) > 2:
            raise ConnectionError
        return answer

    def listen(method, context):
        context.stop_requested = lambda: len(updates) > 2

    server.faults = dies
    attempt = prepared(Launch(load("rloo.yaml", *server.settings, "data.val=null")), "run")
    run_attempt(attempt, None, listen)
    assert attempt.run.result()["checkpoint"] == 2 and "stopped after step 2" in said(attempt.run)


def test_an_export_is_used_without_a_server(server):
    train("rloo.yaml", "run", *server.settings, LAG, SHORT, "train.save_every=3")
    server.faults = None  # any request would fail
    assert "rlk's own engine" in rlk_here("eval", "run", "--step=3").stderr


@pytest.mark.parametrize(
    ("job", "settings", "cause"),
    [
        ("nlpo", "{engine: vllm}", "changes the logits while it decodes"),
        ("ilql", "{engine: vllm}", "changes the logits while it decodes"),
        ("ppo", "{engine: vllm, lag: 1}", "needs rollouts from its present weights"),
        ("grpo", "{lag: 1}", "a lag needs round_tokens, or an engine with devices of its own"),
        ("grpo", "{url: 'http://localhost:1'}", "url has no effect without engine: vllm"),
        ("grpo", "{engine: vllm, url: 'http://me:word@localhost'}", "sampling.url"),
        (
            "grpo",
            "{engine: vllm, url: 'http://localhost', vllm: {gpus: 2}}",
            "no effect on the servers of a url",
        ),
        ("grpo", "{engine: vllm, vllm: {args: [--host=0.0.0.0]}}", "--host is set by rlk"),
        ("grpo", "{engine: vllm, top_p: 0.9, min_p: 0.1}", "use one of the two"),
    ],
)
def test_what_a_server_cannot_do_is_refused_when_the_job_is_read(job, settings, cause):
    with pytest.raises(InputError, match=cause):
        load(job, f"sampling={settings}")
