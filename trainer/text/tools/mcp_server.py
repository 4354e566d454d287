"""An MCP server as a source of tools. Each rank has one connection to it, which all its rollouts share."""

import asyncio
import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import httpx2
import tenacity

from trainer.engine.method import Context, ToolError
from trainer.errors import InputError, first_line, suggest
from trainer.spec import command
from trainer.spec.endpoint import bearer_header
from trainer.spec.secrets import redact
from trainer.text.config.tools import McpSettings
from trainer.text.tools import remote
from trainer.text.tools.remote import Json, RemoteTool

if TYPE_CHECKING:
    from mcp import Client

_RECONNECTIONS = 4
_BACKOFF_SECONDS = 1.0
_PROBE_SECONDS = 10
_LAST_LINES = 8


class _Connection:
    """One session with a server. A task of its own holds it open, since mcp must close it in that task."""

    def __init__(self, settings: McpSettings, seconds: float) -> None:
        """The server has `seconds` to start."""
        self._settings, self._seconds, self._is_released = settings, seconds, asyncio.Event()
        self._last_lines, self._status = deque[str](maxlen=_LAST_LINES), ""
        self._opened = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._hold())

    async def client(self) -> "Client":
        """Return the client once the server has answered, or raise `ConnectionError`."""
        await asyncio.wait([self._opened, self._task], return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            raise ConnectionError(redact("\n".join([self._task.result(), *self._last_lines])))
        client: Client = self._opened.result()
        return client

    async def close(self) -> None:
        self._is_released.set()
        if not self._opened.done():
            self._task.cancel()
        await asyncio.wait([self._task])

    async def _hold(self) -> str:
        """Keep the session open until it is released or breaks, and return why it has ended."""
        try:
            async with asyncio.timeout(self._seconds) as limit, self._new_client() as client:
                limit.reschedule(None)
                self._opened.set_result(client)
                await self._is_released.wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            return self._status + first_line(error)
        return "the connection was closed"

    @asynccontextmanager
    async def _new_client(self) -> AsyncIterator["Client"]:
        from mcp import Client, StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        # The model reads a result's text, which is worth having even if it breaks the tool's output schema.
        target, client_of = self._settings.mcp, partial(Client, cache=None, validate_tool_results=False)
        if isinstance(target, str):
            async with httpx2.AsyncClient(
                headers=bearer_header(self._settings.api_key_env, target),
                timeout=None,  # each call has its own limit
                limits=httpx2.Limits(max_connections=None),
                event_hooks={"response": [self._note_status]},
            ) as http:
                transport = streamable_http_client(target, http_client=http, max_sse_event_size=None)
                async with client_of(transport) as client:
                    yield client
            return
        program, *arguments = command.argv(target)
        server = StdioServerParameters(command=program, args=arguments, env=command.environment(target))
        with self._error_log() as log:
            async with client_of(stdio_client(server, log)) as client:
                yield client

    async def _note_status(self, response: httpx2.Response) -> None:
        self._status = f"HTTP {response.status_code}, " if response.is_error else ""

    @contextmanager
    def _error_log(self) -> Iterator[TextIO]:
        """Yield a pipe whose lines go to the rank's log. The last ones say why a server did not start."""
        reading, writing = os.pipe()

        def copy() -> None:
            with os.fdopen(reading, errors="replace") as lines:
                for line in lines:
                    self._last_lines.append(line.rstrip()[:300])
                    sys.stderr.write(redact(line))

        copier = threading.Thread(target=copy, name="MCP log", daemon=True)
        copier.start()
        try:
            with os.fdopen(writing, "w") as log:
                yield log
        finally:
            copier.join(timeout=1)  # a process that the server has left behind may hold the pipe


class McpServer:
    """The tools of one entry of `tools`. A server that ends or hangs is started again."""

    def __init__(
        self, settings: McpSettings, key: str, seconds: float, context: Context, *, reads_images: bool = False
    ) -> None:
        """`key` is the entry's dotted name in the job, and `seconds` the time limit of a call."""
        self._settings, self._key, self._seconds, self._context = settings, key, seconds, context
        self._read = remote.content_of_result if reads_images else remote.text_of_result
        target = settings.mcp
        shown = target if isinstance(target, str) else " ".join(Path(word).name for word in target[:3])
        self._title, self._say_once = f"the MCP server `{shown}` ({key})", cache(context.say)
        self._connection: _Connection | None = None
        self._turn, self._may_hang = asyncio.Lock(), False
        self._start_seconds, self._failed_starts = max(remote.START_SECONDS, seconds), 0
        self._loss: ToolError | None = None

    def tools(self) -> list[RemoteTool]:
        """Return the server's tools. Unless the run is a replay, this starts the server and checks them."""
        listing = remote.locked_listing(
            self._key, self._settings.schemas, self._title, self._context, self._list
        )
        return [RemoteTool(schema, self._title, self._call) for schema in listing["tools"]]

    def raise_if_lost(self) -> None:
        """Raise `ToolError`, once, if calls have failed because the server could not be reached again."""
        loss, self._loss = self._loss, None
        if loss:
            raise loss

    def close(self) -> None:
        """End the session, and the server if it is a command's."""
        atexit.unregister(self.close)
        if self._connection:
            remote.wait_for(self._disconnect())

    async def _list(self) -> Json:
        from mcp import MCPError

        seconds, cursor = self._start_seconds, None
        found: dict[str, Any] = {}
        try:
            async with asyncio.timeout(seconds):
                client = await self._client()
                while True:
                    page = await client.list_tools(cursor=cursor)
                    found |= {tool.name: tool for tool in page.tools}
                    if not (cursor := page.next_cursor):
                        break
        except TimeoutError:
            raise ToolError(f"{self._title} has not listed its tools within {seconds:g} seconds") from None
        except (ConnectionError, MCPError) as error:
            raise ToolError(f"{self._title} does not answer: {redact(str(error))}") from None
        if not found:
            raise InputError(f"{self._title} has no tools")
        for name in self._settings.only or ():
            if name not in found:
                raise InputError(
                    f"{self._key}.only: {self._title} has no tool '{name}'; {suggest(name, found)}"
                )
        # A server's own order may differ between its starts, and would change every prompt.
        chosen = (found[name] for name in sorted(set(self._settings.only or found)))
        return {
            "tools": [remote.schema_of(each.name, each.description, each.input_schema) for each in chosen]
        }

    async def _call(self, name: str, arguments: Json) -> Any:
        def warn(kind: str) -> None:
            self._say_once(f"warning: the tool '{name}' has returned {kind}, which the model does not get")

        return self._read(await remote.in_background(self._result(name, arguments)), warn)

    async def _result(self, name: str, arguments: Json) -> Json:
        async with self._turn:
            client = await self._working_client()
            connection = self._connection
        if (result := await self._attempt(client, name, arguments)) is not None:
            return result
        # A server that ends takes all open calls with it. Each is made again alone, so that only a call
        # which ends the server itself fails, whatever others happened to run beside it.
        self._say_once(f"warning: {self._title} has ended or dropped its connection, so rlk opens another")
        async with self._turn:
            if self._connection is connection:
                await self._disconnect()
            if (result := await self._attempt(await self._working_client(), name, arguments)) is not None:
                return result
            await self._disconnect()
        raise ConnectionError("The tool's server ended during this call.")

    async def _attempt(self, client: "Client", name: str, arguments: Json) -> Json | None:
        """Return a call's result, or None if the connection has ended first."""
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

        try:
            result = await client.call_tool(name, arguments)
        except (ConnectionClosedError, SessionNotFoundError):
            return None
        except asyncio.CancelledError:
            self._may_hang = True
            raise
        return result.model_dump(mode="json", by_alias=True)

    async def _working_client(self) -> "Client":
        """Return a client whose server answers, or note that the server is lost and raise."""
        if self._loss:
            raise self._loss
        if self._may_hang and self._connection:
            await self._drop_if_it_hangs()
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(ConnectionError),
            stop=lambda _: self._failed_starts >= _RECONNECTIONS,  # a call may time out between two of them
            wait=tenacity.wait_exponential(min(_BACKOFF_SECONDS, self._seconds / 20)),
            reraise=True,
        )
        try:
            return await retrying(self._client)
        except ConnectionError as error:
            self._loss = ToolError(f"{self._title} does not answer any more: {error}")
            raise self._loss from None

    async def _drop_if_it_hangs(self) -> None:
        """End a server that a call which was given up still blocks, since no later call would be answered."""
        from mcp import MCPError

        try:
            client = await self._client()
            async with asyncio.timeout(min(_PROBE_SECONDS, self._seconds / 4)):
                await client.list_tools()
        except (TimeoutError, ConnectionError, MCPError):
            self._say_once(f"warning: {self._title} has stopped answering, so rlk opens another connection")
            await self._disconnect()
        self._may_hang = False

    async def _client(self) -> "Client":
        if self._connection is None:
            self._connection = _Connection(self._settings, self._start_seconds)
            atexit.register(self.close)  # `rlk eval` and `rlk predict` close nothing
        try:
            client = await self._connection.client()
        except ConnectionError:
            self._connection, self._failed_starts = None, self._failed_starts + 1
            raise
        self._failed_starts = 0
        return client

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()
