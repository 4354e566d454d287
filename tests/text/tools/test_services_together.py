"""A judge, an MCP server and an OpenEnv server in whole runs."""

from pathlib import Path

import pytest
from aiohttp import web

from tests.support.running import curve, load, rlk, rlk_here, train
from tests.support.servers import mcp_tools
from tests.support.serving import serving
from tests.text.rewards.test_judge import answers_in, by_length, completion
from tests.text.tools.test_mcp import over_http
from tests.text.tools.test_openenv import stand_in
from trainer.errors import InputError
from trainer.runs.lock import Lock

pytestmark = pytest.mark.usefixtures("project")

RANKS = "rewards=[{{type: judge, url: '{}/v1', model: wise, rubric: Be long., mode: rank}}]"


def judge(questions):
    async def handle(request):
        if "Verdict" not in (question := (await request.json())["messages"][0]["content"]):
            return completion("OK")
        questions.append(question)
        return await by_length(question)

    return serving(web.post("/v1/chat/completions", handle))


def test_a_run_ranks_two_groups_of_one_row_apart_and_may_resume_with_another_limit():
    Path("one.txt").write_text("a b")
    with judge(questions := []) as url:
        job = ("random.yaml", "run", "environment=null", RANKS.format(url), "train.batch_size=2")
        job += ("data={train: one.txt, val: null}",)
        train(*job, "train.steps=1")
        run = train(*job, "train.steps=2", "rewards.0.max_concurrent=1")
    assert len(questions) == 4
    assert all(1 < len(answers_in(question)) <= 4 for question in questions)
    assert [each["reward"] for each in curve(run)] == pytest.approx([0.5, 0.5])
    with pytest.raises(InputError, match="its mean would always be"):
        load("random.yaml", RANKS.format(url).replace("rewards", "metrics"))


@pytest.mark.long
def test_a_run_with_three_services_replays_and_exports_with_all_of_them_off():
    tools = over_http(mcp_tools.server_of(mcp_tools.add, mcp_tools.roll))
    with judge([]) as url, tools as mcp, stand_in() as openenv:
        run = train(
            *("random.yaml", "run", RANKS.format(url), f"tools=[{{mcp: '{mcp}'}}]"),
            f"environment={{openenv: '{openenv}', fields: [text]}}",
            *("train={batch_size: 1, steps: 2, save_every: 1}", "data.val=null"),
        )
    assert any(each["tools/call_frequency"] for each in curve(run))
    rlk_here("rerun", "run", "--verify", "--replay", "--tolerance", "0", "--out", "again")
    assert Lock.read(Path("again/run.lock.json")).stages == Lock.read(run.lock).stages
    rlk_here("export", "run", "--step", "1", "--out", "exported")
    assert list(Path("exported").glob("*.safetensors"))


@pytest.mark.long
def test_a_metric_counts_the_unreadable_verdicts_of_all_ranks():
    Path("two.txt").write_text("a a a\nb b b")

    async def handle(request):
        question = (await request.json())["messages"][0]["content"]
        return await by_length(question) if "\na a a\n</user" in question else completion("No.")

    with serving(web.post("/v1/chat/completions", handle)) as url:
        metric = f"metrics=[{{type: judge, url: '{url}/v1', model: wise, rubric: Be long.}}]"
        settings = ("environment=null", "data.val=two.txt", "train.steps=1", metric)
        rlk("run", "random.yaml", *(f"--set={each}" for each in settings), "--out", "run", "--procs", "2")
    assert '"custom/judge/unreadable": 0.5' in Path("run/metrics.jsonl").read_text()
