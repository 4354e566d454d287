"""Runs of a random model with agents that use the official SDKs: the same tokens, and the same bits."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.running import build, curve, load, prepared, rlk_here, said, train
from trainer.launch.prepare import Launch
from trainer.runs.directory import RunDirectory
from trainer.runs.reporting.rollouts import shown
from trainer.testing import assert_same_bits, gradients, running, three_ranks
from trainer.testing.conformance import assert_same_gradient
from trainer.text.types import sequences_of
from trainer.usercode import loading

pytestmark = [pytest.mark.whole_runs, pytest.mark.usefixtures("project")]

TEAM = ("agent=clients.py:team", "rewards=[]")
SMALL_CACHE = "sampling.kv_cache_gib=1e-7"
PAGED, SIMPLE, MIXTURE = "sampling.engine=paged", "sampling.engine=simple", "model.name=models/mixture"


def tokens(*settings):
    drawn = build("agent.yaml", *settings).sample(1, 3)
    return [(list(each.prompt_ids), each.completion_ids, each.action_mask, each.reward) for each in drawn]


def starts_of(method):
    return loading.load(method.dataset.agent.function).__globals__["STARTS"]


def test_an_agent_of_each_sdk_has_the_ids_and_masks_of_the_same_job_with_tools(monkeypatch):
    expected = tokens("agent=null", "tools=[clients.py:TOOLS]")
    assert any(mask.count(False) > 12 for _, _, mask, _ in expected)
    for api in ("completions", "responses", "messages"):
        for stream in ("", "1"):
            monkeypatch.setenv("STREAM", stream)
            assert tokens(f"agent=clients.py:{api}") == expected, (api, stream)
    assert (
        tokens(SIMPLE) == tokens("agent={function: 'clients.py:completions', max_concurrent: 1}") == expected
    )


def test_each_sampled_token_of_a_team_is_trained_once_with_its_rollouts_advantage():
    method = build(
        "agent.yaml",
        *TEAM,
        "algorithm={baseline: others, divide_by_std: false, average_over: all_tokens, kl_coef: 0}",
    )
    _, batch = method.roll_out(1)
    method.score(batch)
    method.forward_backward(batch)
    for group in (batch[:3], batch[3:]):
        for each in group:
            assert (each.agent.status, each.agent.requests, len(each.sequences)) == ("ok", 8, 5)
            assert each.sampled_count == int(each.reward)  # which the agent has summed from `usage`
            advantage = each.reward - sum(other.reward for other in group if other is not each) / 2
            assert [own.advantage for own in each.sequences] == pytest.approx([advantage] * 5)
            assert each.messages[-1]["content"] == each.text
    total = sum(each.sampled_count for each in batch)
    assert {each.loss_weight for each in sequences_of(batch)} == {1 / total}


@pytest.mark.parametrize("algorithm", ["{kl_in: reward, ratio: completion, average_over: completions}", "{}"])
def test_the_gradient_of_branches_is_that_of_a_plain_forward_pass_on_each_request(algorithm):
    method = build("agent.yaml", *TEAM, f"algorithm={algorithm}", "algorithm.kl_coef=0.1")
    generator, asked = method.loader.generator(method.policy), []
    generate = generator.generate

    async def noting(request):
        asked.append((request, await generate(request)))
        return asked[-1][1]

    generator.generate = noting
    _, batch = method.roll_out(1)
    method.score(batch)
    method.forward_backward(batch, last=True)
    model = AutoModelForCausalLM.from_pretrained("models/random")
    for request, completion in asked:
        rollout, ids = batch[request.number], torch.tensor([*request.prompt.ids, *completion.ids])
        logits = model(ids[None, :-1]).logits[0]
        logprobs = logits.log_softmax(-1).gather(1, ids[1:, None])[-len(completion.ids) :]
        (-rollout.advantage * rollout.loss_weight * logprobs.sum()).backward()
    for ours, theirs in zip(method.policy.master.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param((*TEAM, PAGED), id="team-paged"),
        pytest.param(
            (*TEAM, PAGED, SMALL_CACHE, "data.max_prompt_tokens=40", "algorithm.k=12"),
            id="team-swapping",
            marks=pytest.mark.long,
        ),
        pytest.param((*TEAM, SIMPLE), id="team-simple", marks=pytest.mark.long),
        pytest.param((SIMPLE, "rewards=[length]"), id="simple"),
        pytest.param((MIXTURE, "rewards=[length]"), id="mixture", marks=pytest.mark.long),
    ],
)
def test_random_delays_change_no_bit(settings, monkeypatch):
    settings = (*settings, "train={steps: 1, batch_size: 1}")
    expected = train("agent.yaml", "prompt", *settings)
    first = curve(expected)[0]
    assert first["sampler_gap"] < 1e-5 and first["grad_norm"] and first["agent/requests"] > 1
    assert ("one request at a time" in said(expected)) == ({*TEAM, SIMPLE} <= set(settings))
    assert ("were preempted" in said(expected)) == (SMALL_CACHE in settings)
    monkeypatch.setenv("DELAY_SECONDS", "0.06")
    assert_same_bits(train("agent.yaml", "delayed", *settings), expected)


@pytest.mark.long
def test_a_resume_runs_no_finished_agent_again():
    settings = (*TEAM, "agent={function: 'clients.py:team', max_concurrent: 2}")
    expected, starts = train("agent.yaml", "whole", *settings), []

    def stop_in_step_two(method, context):
        starts.append(starts_of(method))
        context.stop_requested = lambda: len(starts[0]) >= 6 + 5

    attempt = prepared(Launch(load("agent.yaml", *settings)), "stopped")
    running.run_attempt(attempt, None, stop_in_step_two)
    assert attempt.run.result()["checkpoint"] == 1
    before = len(starts[0])
    assert_same_bits(train("agent.yaml", "stopped", *settings), expected)
    assert 0 < len(starts[0]) - before <= 3


@pytest.mark.parametrize("engine", [PAGED, pytest.param(SIMPLE, marks=pytest.mark.long)])
def test_a_replay_proves_a_run_whose_agent_cannot_even_be_imported(engine, monkeypatch):
    Path("mine.py").write_text("import os\nassert not os.environ.get('OFF')\nfrom clients import team\n")
    run = train(
        "agent.yaml", "run", "agent=mine.py:team", "rewards=[]", engine, "train={steps: 1, batch_size: 1}"
    )
    monkeypatch.setenv("OFF", "1")
    monkeypatch.setattr(loading, "load", None)
    rlk_here("rerun", "run", "--verify", "--replay", "--tolerance=0", "--out=again")
    assert_same_bits(RunDirectory(Path("again")), run)


@pytest.mark.parametrize("method", ["ppo\nalgorithm: {minibatches: 2}", "distill"])
def test_other_methods_train_on_every_branch(method):
    job = Path("agent.yaml").read_text().replace("algorithm: {k: 3}\n", "")
    Path("agent.yaml").write_text(job.replace("grpo", method))
    teacher = ["model.teacher=models/mixture"] * (method == "distill")
    run = train("agent.yaml", "run", *TEAM, "train.steps=1", *teacher)
    (record,), samples = curve(run), list(run.train_samples)
    assert record["tokens"] == sum(int(each["reward"]) for each in samples) and record["grad_norm"]


COMMAND = """
import json, os, sys, urllib.request
row = json.load(sys.stdin)
body = {"max_tokens": 9, "system": "h i", "messages": [{"role": "user", "content": row["task"]}]}
headers = {"x-api-key": os.environ["ANTHROPIC_API_KEY"]}
url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
request = urllib.request.Request(url, json.dumps(body).encode(), headers)
text = json.load(urllib.request.urlopen(request))["content"][0]["text"]
print(json.dumps({"reward": 1000}))
json.dump({"reward": len(text)}, open(os.environ["RLK_RESULT_FILE"], "w"))
"""


def test_a_command_is_trained_evaluated_reported_and_asked_behind_a_proxy(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "example.com")
    Path("mine.py").write_text(COMMAND)
    Path("tasks.jsonl").write_text('{"task": "a b"}\n{"task": "c"}\n')
    data = "data={train: tasks.jsonl, val: tasks.jsonl}"
    run = train("agent.yaml", "run", "agent=[python, mine.py]", "rewards=[]", data, "train.steps=1")
    assert all(each["reward"] == len(each["completion"]) for each in run.train_samples)
    Path("mine.py").unlink()  # the run has its own copy
    assert json.loads(rlk_here("eval", "run", "--json").stdout) == run.result()["metrics"]["val"]["after"]
    answers = rlk_here("predict", "run", "--data=tasks.jsonl", "--json").stdout.splitlines()
    assert [json.loads(each)["messages"][1]["content"] for each in answers] == ["a b", "c"]
    rlk_here("report", "run", "--out=report.html")
    turns = shown(list(run.train_samples)[:1])["rollouts"][0]["turns"]
    assert turns[0] == ("system", "h i") and [who for who, _ in turns] == ["system", "user", "assistant"]


@pytest.mark.long
def test_the_sdks_of_a_command_need_only_the_variables_that_it_is_given():
    main = "import clients, json, sys; clients.{}(json.load(sys.stdin), base_url=None, api_key=None)"
    expected = tokens()
    for api in ("completions", "messages"):
        Path("mine.py").write_text(main.format(api))
        assert tokens("agent=[python, mine.py]", "train.batch_size=1")[:3] == expected[:3]


@pytest.mark.long
def test_three_ranks_have_the_gradient_and_the_samples_of_one():
    job, settings = Path("agent.yaml").absolute(), [*TEAM, "train.until=1", "algorithm.kl_coef=0.1"]
    three_ranks.train([(job, job.with_suffix(".three"), [*settings, "train.sharding=fsdp"], None)])
    three, one = RunDirectory(job.with_suffix(".three")), gradients.train(job, Path("one"), *settings)
    assert_same_gradient(three, one)
    assert list(three.train_samples) == list(one.train_samples)


@pytest.mark.long
def test_an_exact_run_of_a_team_has_the_same_bits_on_three_ranks(monkeypatch):
    job = Path("agent.yaml").absolute()
    settings = [*TEAM, *running.exact_settings(job)]
    expected = train(job, "one", *settings)
    monkeypatch.setenv("DELAY_SECONDS", "0.05")
    three_ranks.train([(job, job.with_suffix(".three"), settings, None)])
    assert_same_bits(RunDirectory(job.with_suffix(".three")), expected)
