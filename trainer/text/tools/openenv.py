"""An OpenEnv server as an environment. Each rollout has a WebSocket, which is a session on the server.

The protocol is a few JSON messages, so rlk speaks it itself. The package `openenv` would bring gradio.
"""

import asyncio
import json
import math
import random
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import tenacity

from trainer.engine.method import Context, ToolError
from trainer.errors import InputError, first_line, suggest
from trainer.spec.endpoint import bearer_header
from trainer.spec.secrets import redact
from trainer.text.config.prompts import text_of
from trainer.text.config.tools import OpenEnvSettings
from trainer.text.tools import remote
from trainer.text.tools.remote import Json, RemoteTool

_STEP = "Take an action in the environment, and return what is observed."
_OVER = "The episode is over."
_PATIENCE_SECONDS = 15.0  # for a server to come back, or to free the sessions that were just closed
_CLOSE_SECONDS = 5


class _NoSessionError(ConnectionError):
    """The server cannot be reached, has dropped a session, or has no room for another."""


class OpenEnvServer:
    """One environment of a job: its server's address and tools."""

    def __init__(self, settings: OpenEnvSettings, key: str, seconds: float, context: Context) -> None:
        """`key` is the environment's dotted name in the job, and `seconds` the time limit of a call."""
        self.settings, self.say_once, self._key = settings, cache(context.say), key
        self.title, self._seconds = f"the OpenEnv server at {settings.openenv}", seconds
        listing = remote.locked_listing(key, settings.schemas, self.title, context, self._list)
        # An environment has either MCP tools of its own, or one type of action, which is the tool `step`.
        self.schemas, self.has_own_tools = listing["tools"], listing.get("mcp", False)

    def new_environment(self) -> "OpenEnv":
        """Return an environment for one rollout. It contacts the server at its `reset`."""
        return OpenEnv(self)

    def url(self, path: str) -> str:
        """Return the URL of one of the server's routes."""
        base = urlsplit(self.settings.openenv)
        return base._replace(path=f"{base.path.rstrip('/')}/{path}").geturl()

    def new_http(self) -> aiohttp.ClientSession:
        """Return a client that sends the server's key."""
        return aiohttp.ClientSession(headers=bearer_header(self.settings.api_key_env, self.title))

    async def begin(self, session: "_Session", kind: str, data: Json) -> Json:
        """Send a session's first message, and wait a while for a server that is full or restarting."""
        patience = min(_PATIENCE_SECONDS, self._seconds / 2)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_NoSessionError),
            stop=tenacity.stop_before_delay(patience),
            wait=tenacity.wait_exponential(0.1, max=2),
            reraise=True,
        )
        try:
            return await retrying(session.request, kind, data)
        except _NoSessionError as error:
            raise ToolError(f"{self.title} {error}") from None

    async def _list(self) -> Json:
        try:
            async with asyncio.timeout(max(remote.START_SECONDS, self._seconds)):
                return await self._ask_for_tools()
        except InputError:
            raise
        except (aiohttp.ClientError, TimeoutError, RuntimeError, ValueError, LookupError, TypeError) as error:
            cause = f"{self.url('schema')}: {redact(first_line(error))}"
            raise ToolError(f"{self._key}: no OpenEnv server describes itself at {cause}") from None

    async def _ask_for_tools(self) -> Json:
        async with self.new_http() as http, http.get(self.url("schema"), raise_for_status=True) as response:
            described = await response.json()
        action = described["action"]
        parameters = {name: each for name, each in action["properties"].items() if name != "metadata"}
        if parameters and parameters.get("type", {}).get("const") not in ("call_tool", "list_tools"):
            self._check_fields(described)
            own = {key: value for key, value in action.items() if key != "description"}
            description = f"{_STEP} {action.get('description', '')}"
            return {"tools": [remote.schema_of("step", description, own | {"properties": parameters})]}
        session = _Session(self)
        try:
            tools = (await self.begin(session, "step", {"type": "list_tools"}))["observation"].get("tools")
        finally:
            await session.close()
        if not tools:
            raise InputError(f"{self._key}: {self.title} has neither an action with fields nor MCP tools")
        schemas = [
            remote.schema_of(each["name"], each["description"], each["input_schema"]) for each in tools
        ]
        return {"tools": sorted(schemas, key=lambda schema: schema["name"]), "mcp": True}

    def _check_fields(self, described: Json) -> None:
        kinds = (described.get(kind) or {} for kind in ("observation", "reset_observation"))
        known = {name for kind in kinds for name in kind.get("properties", ())} - {"reward", "done"}
        for name in self.settings.fields or ():
            if name not in known:
                raise InputError(
                    f"{self._key}.fields: an observation has no '{name}'; {suggest(name, known)}"
                )


class _Session:
    """One WebSocket to a server, which opens with the first request. It lives on the connections' loop."""

    def __init__(self, server: OpenEnvServer) -> None:
        self._server = server
        self._task: asyncio.Task[None] | None = None

    async def request(self, kind: str, data: Json) -> Json:
        """Return the data of the answer to a message, or raise the error that the server answers with."""
        if self._task is None:
            self._outbox, self._inbox = asyncio.Queue[str](), asyncio.Queue[str | Exception]()
            self._task = asyncio.create_task(self._hold())
        self._outbox.put_nowait(json.dumps({"type": kind, "data": data}, default=str))
        try:
            answer = await self._inbox.get()
        except asyncio.CancelledError:  # its answer would be taken for that of the next message
            self._task.cancel()
            self._task = None
            raise
        if isinstance(answer, Exception):
            await self.close()
            raise _NoSessionError(f"cannot be reached: {redact(first_line(answer))}")
        message = json.loads(answer)
        found: Json = message["data"]
        if message["type"] != "error":
            return found
        if found.get("code") == "CAPACITY_REACHED":
            await self.close()
            raise _NoSessionError(
                f"is full, with max_concurrent_envs={found.get('max_sessions')}. Raise that in its "
                "`create_app`. Each rollout holds a session, so a step needs train.batch_size times the "
                "group size, and an evaluation up to sampling.batch_size for each rank"
            )
        details = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in found.get("errors", ()))
        raise RuntimeError("; ".join(details) or found.get("message"))

    async def close(self) -> None:
        task, self._task = self._task, None
        if task:
            self._outbox.put_nowait(json.dumps({"type": "close"}))
            await asyncio.wait([task], timeout=_CLOSE_SECONDS)  # the server closes once the session is free
            task.cancel()

    async def _hold(self) -> None:
        """Read all the time, even while the model decodes, since only reading answers the server's pings."""
        outbox, inbox = self._outbox, self._inbox

        async def send(socket: aiohttp.ClientWebSocketResponse) -> None:
            with suppress(ConnectionError):  # reading then shows why
                while True:
                    await socket.send_str(await outbox.get())

        try:
            url = self._server.url("ws")
            async with self._server.new_http() as http, http.ws_connect(url, max_msg_size=0) as socket:
                sender = asyncio.create_task(send(socket))
                try:
                    async for message in socket:
                        inbox.put_nowait(message.data)
                finally:
                    sender.cancel()
            raise ConnectionError("the server has closed the session")
        except Exception as error:
            inbox.put_nowait(error)


class OpenEnv:
    """One rollout's episode. Its reward is the sum of its steps' rewards."""

    def __init__(self, server: OpenEnvServer) -> None:
        self._server, self._session = server, _Session(server)
        self.tools = [RemoteTool(schema, server.title, self._act) for schema in server.schemas]
        self._turn = asyncio.Lock()  # the calls of one turn come together, and must be taken in order
        self._rewards: list[float] | None = []
        self.is_done = False

    async def reset(self, /, **row: Any) -> str | None:
        """Start an episode with the row's columns, and return the text that it adds to the prompt."""
        # rlk keys `random` by the group here, so all its members send one seed.
        columns = {name: value for name, value in row.items() if name != "prompt" and value is not None}
        data = {"seed": random.getrandbits(31)} | columns
        answer = await remote.in_background(self._server.begin(self._session, "reset", data))
        self._rewards, self.is_done = [], bool(answer.get("done"))
        text, has_a_prompt = self._text_of(answer["observation"]), bool(text_of(row["prompt"][-1]))
        if not (text or has_a_prompt):
            raise ToolError(
                "the first observation is empty, and so is the prompt. Give the rows a prompt, or add "
                "`fields: [metadata]` if the task is there"
            )
        return ("\n\n" if has_a_prompt else "") + text if text else None

    async def get_reward(self) -> float | None:
        """Return the sum of the rewards, or None if the server dropped the session too soon."""
        return None if self._rewards is None else math.fsum(self._rewards)

    async def close(self) -> None:
        """Free the session."""
        await remote.in_background(self._session.close())

    async def _act(self, name: str, arguments: Json) -> str:
        call = {"type": "call_tool", "tool_name": name, "arguments": arguments}
        answer = await remote.in_background(self._step(call if self._server.has_own_tools else arguments))
        observation = answer["observation"]
        if self._server.has_own_tools and observation.get("error"):
            raise RuntimeError(observation["error"]["message"])
        if self._server.has_own_tools and "result" in observation:
            text = self._text_of_result(name, observation["result"])
        else:
            text = self._text_of(observation)
        return f"{text}\n\n{_OVER}".lstrip("\n") if answer.get("done") else text

    async def _step(self, action: Json) -> Json:
        async with self._turn:
            if self.is_done or self._rewards is None:
                raise RuntimeError(_OVER)
            try:
                answer = await self._session.request("step", action)
            except asyncio.CancelledError:  # the call has timed out, and the episode's state is unknown
                self.is_done = True
                raise
            except _NoSessionError:
                self._rewards, self.is_done = None, True
                self._server.say_once(
                    f"warning: {self._server.title} has dropped a session; its reward abstains there"
                )
                raise RuntimeError(_OVER) from None
            self._rewards.append(float(answer.get("reward") or 0))
            self.is_done = bool(answer.get("done"))
            return answer

    def _text_of(self, observation: Json) -> str:
        """Return the chosen fields of an observation: as JSON, or as it is if that is a single text."""
        names = self._server.settings.fields or [name for name in observation if name != "metadata"]
        shown = {name: observation[name] for name in names if observation.get(name) not in (None, "", [], {})}
        if len(names) == 1 and isinstance(only := shown.get(names[0]), str):
            return only
        return json.dumps(shown, ensure_ascii=False) if shown else ""

    def _text_of_result(self, name: str, result: Any) -> str:
        def warn(kind: str) -> None:
            self._server.say_once(
                f"warning: the tool '{name}' has returned {kind}, which the model does not get"
            )

        if isinstance(result, dict) and isinstance(result.get("content"), list):
            return remote.text_of_result(result, warn)
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
