"""The rewards `judge` and `code`, and the tool `python`, in a replay."""

import random

import pytest
from aiohttp import web

from tests.support.running import rlk_here, train
from tests.support.serving import serving
from tests.text.rewards.test_judge import completion, label_in


@pytest.mark.long
def test_a_random_judges_run_verifies_only_with_the_judge_and_its_key_gone(project, monkeypatch):
    async def handle(request):
        question = (await request.json())["messages"][0]["content"]
        score = random.SystemRandom().randint(1, 9)
        return completion(f"{label_in(question)}: {score}" if "Verdict" in question else "OK")

    (project / "rows.jsonl").write_text('{"prompt": "a b", "tests": ["assert f()"]}\n' * 3)
    monkeypatch.setenv("JUDGE_KEY", "a-made-up-value")
    with serving(web.post("/v1/chat/completions", handle)) as url:
        judge = f"type: judge, url: '{url}/v1', model: wise, rubric: Be long., api_key_env: JUDGE_KEY"
        scores = f"rewards=[{{{judge}}}, {{type: code, tests: tests}}]", f"metrics=[{{{judge}, name: other}}]"
        data = "data={train: rows.jsonl, val: rows.jsonl}", "train={steps: 2, batch_size: 2}"
        train("random.yaml", "run", "environment=null", "tools=[dice.py:roll, python]", *scores, *data)
        rlk_here("rerun", "run", "--verify", code=3)
    monkeypatch.delenv("JUDGE_KEY")
    assert "2 steps agree bit for bit" in rlk_here("rerun", "run", "--verify", "--replay").stdout
