"""OpenEnv servers as environments: a stand-in, and under the marker `published` the real library."""

import json
import os
import random
import socket
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
import torch
from aiohttp import web

from tests.support import servers
from tests.support.agents import call, results, scripted
from tests.support.running import curve, load, train
from tests.support.serving import refusing, serving
from trainer.assets import ROOT
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.method import Context, ToolError
from trainer.errors import InputError
from trainer.runs.lock import Lock
from trainer.text.config.tools import OpenEnvSettings
from trainer.text.tools import openenv
from trainer.text.tools.toolbox import Toolbox
from trainer.usercode import runner

pytestmark = pytest.mark.usefixtures("project")

PYTHON = Path(os.environ.get("RLK_OPENENV", ROOT / ".tools" / "openenv" / "bin" / "python"))
SESSIONS, DROPS = 4, -99


@contextmanager
def real(game, sessions=SESSIONS):
    if not PYTHON.exists():
        pytest.skip("needs OpenEnv, which tools/openenv.sh installs")
    script = Path(next(iter(servers.__path__)), "openenv_games.py")
    variables = {"PATH": os.environ["PATH"], "HF_HUB_OFFLINE": "1", "GRADIO_ANALYTICS_ENABLED": "False"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = [PYTHON, "-B", script, str(listener.fileno()), game, str(sessions)]
        process = subprocess.Popen(words, pass_fds=[listener.fileno()], env=variables)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        yield url
    finally:
        process.kill()
        process.wait()


def stand_in():
    """Serve the game `Count` of openenv_games.py without the library. The move `DROPS` ends a session."""
    sessions = []

    async def schema(request):
        action = {
            "properties": {"metadata": {}, "k": {"type": "integer"}},
            "required": ["k"],
            "type": "object",
        }
        seen = {"properties": {name: {} for name in ("done", "reward", "metadata", "text", "total")}}
        return web.json_response({"action": action, "observation": seen})

    async def session(request):
        await (ws := web.WebSocketResponse()).prepare(request)
        if len(sessions) == SESSIONS:
            await ws.send_json(
                {"type": "error", "data": {"code": "CAPACITY_REACHED", "max_sessions": SESSIONS}}
            )
            return ws
        sessions.append(request)
        try:
            async for message in ws:
                kind, data = message.json()["type"], message.json().get("data")
                if kind == "close" or data.get("k") == DROPS:
                    break
                if kind == "reset":
                    total, target = 0, data.get("target") or random.Random(data["seed"]).randrange(10, 10**6)
                    text, reward = f"Count to {target}.", None
                elif isinstance(data["k"], int):
                    total += data["k"]
                    text, reward = "Go on.", 1 if total == target else 0.25
                else:
                    errors = [{"loc": ["k"], "msg": "Input should be a valid integer"}]
                    await ws.send_json({"type": "error", "data": {"errors": errors}})
                    continue
                seen = {"metadata": {"hidden": "answer"}, "text": text, "total": total}
                answer = {"observation": seen, "reward": reward, "done": total == target}
                await ws.send_json({"type": "observation", "data": answer})
        finally:
            sessions.pop()
        return ws

    return serving(web.get("/schema", schema), web.get("/ws", session))


@pytest.fixture(scope="module", params=["stand-in", pytest.param("real", marks=pytest.mark.published)])
def url(request):
    with stand_in() if request.param == "stand-in" else real("count") as found:
        yield found


def step(k):
    return call("step", json.dumps({"k": k}))


def method_for(url, turns, *overrides, more=""):
    return closing(scripted(turns, f"environment={{openenv: '{url}'{more}}}", "rewards=[]", *overrides))


def test_an_episode_sums_its_rewards_takes_a_turns_calls_in_order_and_ends_when_it_is_done(url):
    Path("rows.jsonl").write_text('{"prompt": "Play.", "target": 3}')
    turns = [f"{step(1)}\n{step(None)}\n{step(2)}", step(1)]
    with method_for(url, turns, "data.train=rows.jsonl", "sampling.max_new_tokens=700") as method:
        (found,) = method.sample(1, 1)
        (schema,) = method.dataset.toolbox.schemas(found.row)
    assert schema["function"]["parameters"]["properties"] == {"k": {"type": "integer"}}
    assert found.row["prompt"][-1]["content"] == 'Play.\n\n{"text": "Count to 3.", "total": 0}'
    assert results(found) == [
        '{"text": "Go on.", "total": 1}',
        "{'error': 'k: Input should be a valid integer'}",
        '{"text": "Go on.", "total": 3}\n\nThe episode is over.',
        "{'error': 'The episode is over.'}",
    ]
    assert found.scored.parts == {"OpenEnv": 1.25}


def test_a_group_gets_one_task_and_each_member_a_session_that_is_freed(url):
    settings = ("data.train=null", "train.batch_size=2")
    with method_for(url, [step(k) for k in range(1, 5)], *settings, more=", fields: [text, total]") as method:
        steps = [method.sample(number, 2) for number in (1, 2, 1)]
    first, second, again = ([each.row["prompt"][-1]["content"] for each in found] for found in steps)
    assert first[0] == first[1] != first[2] == first[3] != second[3]
    assert first == again
    assert [json.loads(results(each)[0])["total"] for each in steps[0]] == [1, 2, 3, 4]


def test_a_server_that_is_full_says_what_to_raise(url, monkeypatch):
    monkeypatch.setattr(openenv, "_PATIENCE_SECONDS", 0.2)
    with method_for(url, []) as method:
        with pytest.raises(ToolError, match=r"is full, with max_concurrent_envs=4. Raise that"):
            method.sample(1, SESSIONS + 1)
        monkeypatch.setattr(openenv, "_PATIENCE_SECONDS", 15)
        assert [each.reward for each in method.sample(1, SESSIONS)] == [0] * SESSIONS


def test_a_run_locks_the_schemas_of_a_named_server_and_a_replay_takes_them_from_there(url):
    Path("rows.jsonl").write_text('{"environment": "count", "target": 2}')
    entry = f"environment={{count: {{openenv: '{url}', fields: [text]}}, other: counter.py:Counter}}"
    run = train(
        "scripted.yaml", "run", entry, "rewards=[]", "data.train=rows.jsonl", "sampling.max_new_tokens=2"
    )
    assert curve(run)[0]["rewards/OpenEnv"] == 0
    pinned = Lock.read(run.lock).pins().settings
    context = Context(Ranks(torch.device("cpu")), torch.float32, folder=run.path, pinned=pinned, replays=True)
    with refusing() as off:
        toolbox = Toolbox(load("scripted.yaml", entry.replace(url, off)), context)
    assert [each["function"]["name"] for each in toolbox.schemas({})] == ["step"]


def test_a_dropped_session_abstains_and_its_instance_opens_another(capsys):
    turns = [step(DROPS), step(1), "Done.", "Done.", step(1), step(1)]
    with stand_in() as url, method_for(url, turns, "tool_use.reuse_environments=true") as method:
        assert [each.reward for each in method.sample(1, 2)] == [None, 0.25]
        assert [each.reward for each in method.sample(2, 2)] == [0.25, 0.25]
    assert "has dropped a session" in capsys.readouterr().out


def test_a_wrong_url_or_field_is_refused_at_the_start(url):
    with pytest.raises(InputError, match="an observation has no 'txt'; did you mean 'text'"):
        method_for(url, [], more=", fields: [txt]")
    with pytest.raises(ToolError, match=r"no OpenEnv server describes itself at .*/web/schema: .*404"):
        method_for(f"{url}/web", [])
    with pytest.raises(InputError, match=r"environment\.openenv: should be a URL"):
        load("scripted.yaml", "environment={openenv: 'localhost:8000'}")
    with pytest.raises(InputError, match="cannot be a number or have a dot"):
        load("scripted.yaml", f"environment={{v1.2: {{openenv: '{url}'}}}}")


def test_a_class_may_still_be_called_openenv():
    job = load("scripted.yaml", "environment={openenv: counter.py:Counter}")
    assert job.environment == {"openenv": f"{Path.cwd()}/counter.py:Counter"}
    job = load("scripted.yaml", "environment={openenv: {openenv: 'http://a.invalid'}}")
    assert job.environment == {"openenv": OpenEnvSettings(openenv="http://a.invalid")}


@pytest.mark.published
def test_an_environments_own_mcp_tools_are_offered_by_name():
    turns = [call("echo", '{"message": "ab"}'), call("echo")]
    with real("echo") as url:
        with method_for(url, turns, "data.train=null", more=", fields: [metadata]") as method:
            (found,) = method.sample(1, 1)
        with method_for(url, [], "data.train=null") as method, pytest.raises(ToolError, match="is empty"):
            method.sample(1, 1)
    answered, failed = results(found)
    assert (answered, found.reward) == ("abab", 1.0)
    assert failed.startswith("{'error'") and "message" in failed
    assert "Say a word." in found.row["prompt"][-1]["content"]


@pytest.mark.published
def test_a_session_outlives_the_servers_pings_while_all_else_blocks_but_not_a_step_that_times_out():
    with real("count") as url, ExitStack() as stack:
        method = stack.enter_context(
            method_for(url, [step(1), step(99), step(1)], "tool_use.timeout_seconds=2")
        )
        decode = method.script.step

        def slowly():
            runner.event_loop().loop.call_soon_threadsafe(time.sleep, 1.5)
            time.sleep(2)
            return decode()

        method.script.step = slowly
        (found,) = method.sample(1, 1)
    errors = ["{'error': 'No answer within 2 seconds.'}", "{'error': 'The episode is over.'}"]
    assert (results(found), found.reward) == (['{"text": "Go on.", "total": 1}', *errors], 0.25)
