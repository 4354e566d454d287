"""MCP servers as tools, against the real library, and the built-in tool `python`."""

import json
import shutil
import socket
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest
import torch
import uvicorn
from mcp import types
from mcp.server import Server
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.agents import TEMPLATES, add, call, results, scripted
from tests.support.running import load, rlk, rlk_here, said, train, wait_until
from tests.support.servers import mcp_tools
from tests.support.serving import refusing
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.method import Context, ToolError
from trainer.errors import InputError
from trainer.launch.prepare import check
from trainer.runs.lock import Lock
from trainer.spec.masking import NAMED
from trainer.spec.secrets import withhold_tokens
from trainer.text.tools import interpreter, remote
from trainer.text.tools.toolbox import Toolbox

pytestmark = pytest.mark.usefixtures("project")

ONLY_TOOLS = ("environment=null", "rewards=[length]")
ROOMY = "sampling.max_new_tokens=700"


def command(*only):
    shutil.copy(mcp_tools.__file__, "server.py")
    return f"tools=[{{mcp: [python, server.py], only: [{', '.join(only)}]}}]"


@contextmanager
def over_http(server, port=0, seen=None):
    app = server.streamable_http_app()

    async def noting(scope, receive, send):
        if seen is not None and scope["type"] == "http":
            seen.add(dict(scope["headers"]).get(b"authorization"))
        await app(scope, receive, send)

    web = uvicorn.Server(uvicorn.Config(noting, log_config=None, timeout_graceful_shutdown=0.1))
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=web.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: web.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            web.should_exit = True
            thread.join()


def port_of(url):
    return int(url.split(":")[2].partition("/")[0])


def toolbox(*overrides, **given):
    context = Context(Ranks(torch.device("cpu")), torch.float32, print, folder=Path.cwd(), **given)
    return closing(Toolbox(load("scripted.yaml", *ONLY_TOOLS, *overrides), context)), context


def played(calls, *overrides):
    with closing(scripted(["\n".join(calls)], *ONLY_TOOLS, ROOMY, *overrides)) as method:
        return results(method.sample(1, 1)[0])


def test_a_commands_tools_answer_without_rlks_tokens_and_the_server_ends_with_the_run(monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setenv("MINE", "kept")
    variables = [call("variable", f'{{"name": "{name}"}}') for name in ("HF_TOKEN", "MINE")]
    with withhold_tokens(()):
        *found, pid = played(
            [add(2), call("refuse"), call("draw"), *variables, call("pid")],
            command("add", "refuse", "draw", "variable", "pid"),
        )
    assert found == [
        "3",
        "{'error': 'Error executing tool refuse: no such city'}",
        "A dot:\n[image/png: left out, as only text can be read]",
        "unset",
        "kept",
    ]
    assert "'draw' has returned image/png" in capsys.readouterr().out
    assert not psutil.pid_exists(int(pid))


def test_the_lock_keeps_the_schemas_for_resumes_and_replays(monkeypatch, capsys):
    monkeypatch.setenv(NAMED, "")
    monkeypatch.setenv("TOOLS", "a-made-up-value")
    server, seen = mcp_tools.server_of(mcp_tools.roll, mcp_tools.add), set()
    with over_http(server, seen=seen) as url:
        entry = f"tools=[{{mcp: '{url}', api_key_env: TOOLS}}]"
        job = ("random.yaml", "run", "environment=null", entry, "data.val=null", "train.batch_size=2")
        run = train(*job, "train.steps=1")
        pinned = Lock.read(run.lock).pins().settings
        assert [each["name"] for each in json.loads(pinned["tools.0.schemas"])["tools"]] == ["add", "roll"]
        assert '"result": "7"' in (run.path / "samples" / "train.jsonl").read_text()
        server.add_tool(mcp_tools.refuse)
        assert "still offered those of the lock" in said(train(*job, "train.steps=2"))
        server.remove_tool("add")
        with pytest.raises(InputError, match="has changed since the run began: its tool 'add' is gone"):
            train(*job, "train.steps=3")
    assert seen == {b"Bearer a-made-up-value"}
    monkeypatch.delenv("TOOLS")
    with toolbox(entry, pinned=pinned, replays=True)[0] as replayed:
        assert list(replayed.tools_of(None)) == ["add", "roll"]
    with pytest.raises(InputError, match="a replay does not ask"):
        toolbox(entry, replays=True)


def test_names_that_clash_or_do_not_exist_are_refused():
    with over_http(mcp_tools.server_of(mcp_tools.add, mcp_tools.roll)) as url:
        with pytest.raises(InputError, match=r"second tool is called 'roll'.*with `only`.*dice\.py:\d+"):
            toolbox(f"tools=[dice.py:roll, {{mcp: '{url}'}}]")
        with pytest.raises(InputError, match=r"tools\.0\.only: .* did you mean 'add'"):
            toolbox(f"tools=[{{mcp: '{url}', only: [ad]}}]")
        with toolbox(f"tools=[dice.py:roll, {{mcp: '{url}', only: [add]}}]")[0] as made:
            assert list(made.tools_of(None)) == ["roll", "add"]


def test_a_result_that_breaks_its_own_output_schema_still_reaches_the_model():
    async def listed(context, params):
        schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
        pages = {None: ("lax", "next"), "next": ("later", None)}
        name, cursor = pages[params and params.cursor]
        tool = types.Tool(name=name, input_schema={"type": "object"}, output_schema=schema)
        return types.ListToolsResult(tools=[tool], next_cursor=cursor)

    async def called(context, params):
        return types.CallToolResult(content=[types.TextContent(type="text", text=params.name)])

    with over_http(Server("lax", on_list_tools=listed, on_call_tool=called)) as url:
        assert played([call("lax"), call("later")], f"tools=[{{mcp: '{url}'}}]") == ["lax", "later"]


def test_a_server_that_does_not_start_says_why():
    Path("broken.py").write_text("raise SystemExit('no database here')")
    with pytest.raises(
        ToolError, match=r"(?s)`python broken.py` \(tools.0\) does not answer.*no database here"
    ):
        toolbox("tools=[{mcp: [python, broken.py]}]")
    with pytest.raises(ToolError, match="No such file"):
        toolbox("tools=[{mcp: [no-such-program]}]")
    with refusing() as url, pytest.raises(ToolError, match="does not answer: ConnectError"):
        toolbox(f"tools=[{{mcp: '{url}'}}]")


def test_a_server_at_a_url_may_restart_but_one_that_stays_away_stops_the_step(monkeypatch):
    monkeypatch.setattr("trainer.text.tools.mcp_server._BACKOFF_SECONDS", 0)
    with over_http(mcp_tools.server_of(mcp_tools.add)) as url:
        method = scripted(
            [add(1), "Done.", add(2), "Done.", add(3)], *ONLY_TOOLS, f"tools=[{{mcp: '{url}'}}]"
        )
        assert results(method.sample(1, 1)[0]) == ["2"]
    with over_http(mcp_tools.server_of(mcp_tools.add), port_of(url)):
        assert results(method.sample(2, 1)[0]) == ["3"]
    with closing(method), socket.socket() as held, pytest.raises(ToolError, match="does not answer any more"):
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", port_of(url)))
        method.sample(3, 1)


@pytest.mark.long
def test_only_the_call_that_ends_the_server_fails():
    found = played([add(1), call("crash"), add(2)], command("add", "crash"))
    assert found == ["2", str({"error": "The tool's server ended during this call."}), "3"]


@pytest.mark.long
def test_a_server_that_a_call_blocks_is_replaced():
    turns = [call("pid"), call("block"), call("pid"), call("pid")]
    settings = (*ONLY_TOOLS, ROOMY, command("pid", "block"), "tool_use.timeout_seconds=12")
    with closing(scripted(turns, *settings)) as method:
        before, blocked, _, after = results(method.sample(1, 1)[0])
    assert blocked == "{'error': 'No answer within 12 seconds.'}"
    assert int(after) != int(before)
    assert not psutil.pid_exists(int(before))


@pytest.mark.long
def test_a_lock_carries_the_server_to_a_rerun_on_two_ranks():
    overrides = [word for each in ("environment=null", command("add", "roll")) for word in ("--set", each)]
    rlk("run", "random.yaml", *overrides, "--out", "run", "--procs", "2")
    Path("server.py").unlink()
    shutil.copy("run/run.lock.json", "kept.lock.json")
    rlk("rerun", "kept.lock.json", "--verify", "--out", "again")
    assert Lock.read(Path("again/run.lock.json")).inputs["tools.0.mcp.1"]
    assert "tools/call_frequency" in rlk_here("eval", "run").stdout


def test_a_schema_is_made_plain_enough_for_chat_templates():
    (tool,) = remote.wait_for(mcp_tools.server_of(mcp_tools.find).list_tools())
    schema = remote.schema_of(tool.name, None, tool.input_schema)
    assert schema["parameters"]["properties"]["place"] == {
        "type": "object",
        "properties": {
            "title": {"type": "string"},
            "floor": {"type": "integer", "default": None, "nullable": True},
        },
        "required": ["title"],
    }
    tools = [{"type": "function", "function": each} for each in (schema, remote.schema_of("bare", None, {}))]
    for name in ("qwen3", "gptoss", "gemma4"):
        template, chat = (TEMPLATES / f"{name}.jinja").read_text(), [{"role": "user", "content": "Hi."}]
        (text,), _ = render_jinja_template([chat], tools=tools, chat_template=template)
        assert "floor" in text and "bare" in text
    tree = {
        "$defs": {"T": {"type": "array", "items": {"$ref": "#/$defs/T"}}},
        "properties": {"t": {"$ref": "#/$defs/T"}},
    }
    assert "$ref" not in json.dumps(remote.schema_of("tree", None, tree))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{mcp: python server.py}", "tools.0.mcp: should be a URL .*, or should be a valid list"),
        ("{mcp: [python, dic.py]}", r"tools.0.mcp.1: no such file: .*did you mean 'dice.py'"),
        ("{mpc: [python]}", "tools.0.mpc: unknown key; did you mean 'mcp'"),
        ("{mcp: [node], api_key_env: KEY}", "has no effect with a command"),
        ("{mcp: [node], schemas: '[]'}", "should be `auto`"),
    ],
)
def test_a_bad_entry_is_refused_by_the_check(entry, cause):
    with pytest.raises(InputError, match=cause):
        check(load("scripted.yaml", f"tools=[{entry}]"))


def test_python_runs_a_program_and_its_sandbox_is_tested_at_the_start_of_all_but_a_replay(monkeypatch):
    assert played([call("python", '{"code": "print(6 * 7)"}')], "tools=[python]") == ["42"]
    prepared = []
    monkeypatch.setattr(interpreter, "prepare", lambda: prepared.append(True))
    toolbox("tools=[python]", replays=True)
    assert not prepared
    toolbox("tools=[python]")
    assert prepared == [True]
