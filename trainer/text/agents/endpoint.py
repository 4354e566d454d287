"""The HTTP server that agents call. It listens on loopback, and each rollout has a key of its own."""

import asyncio
import json
import os
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Protocol

from aiohttp import web

from trainer.spec.masking import masked
from trainer.text.agents import completions_api, messages_api, responses_api
from trainer.text.agents.chat import MODEL, Api, Chat, Json, RefusalError, Reply
from trainer.text.config.prompts import Message

_HOST = "127.0.0.1"
_LARGEST_BODY = 2**26
_BACKLOG = 4096  # all rollouts connect at once
# A long reply may take an hour, and clients give up on a connection that is silent for some minutes.
KEEP_ALIVE_SECONDS = 30.0
_COUNT = "messages/count_tokens"
_APIS: dict[str, Api] = {
    "chat/completions": completions_api,
    "responses": responses_api,
    "messages": messages_api,
    _COUNT: messages_api,
}


class Session(Protocol):
    """One rollout, as the endpoint serves it."""

    def answer(self, chat: Chat, *, is_retry: bool) -> "asyncio.Future[Reply]":
        """Begin to sample a reply, or raise `RefusalError`."""

    def history(self, reply_id: str) -> list[Message]:
        """Return the chat that ends with an earlier reply, or raise `RefusalError`."""

    def count_tokens(self, chat: Chat) -> int:
        """Return the length of a chat's prompt, or raise `RefusalError`."""

    def refused(self, refusal: RefusalError) -> None:
        """Note that a request was refused."""


class Endpoint:
    """This serves the three APIs in the present event loop, which is the one that decodes."""

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self.base_url = ""

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Listen on a free port, which `base_url` then names."""
        _exempt_loopback_from_proxies()
        app = web.Application(client_max_size=_LARGEST_BODY)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, _HOST, 0, backlog=_BACKLOG).start()
            self.base_url = f"http://{_HOST}:{runner.addresses[0][1]}/v1"
            yield
        finally:
            await runner.cleanup()

    @contextmanager
    def key_for(self, session: Session) -> Iterator[str]:
        """Yield a new API key, whose requests go to a session until the block ends."""
        key = f"rlk-{secrets.token_hex(16)}"
        self._sessions[key] = session
        try:
            yield key
        finally:
            del self._sessions[key]

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        # Anthropic's clients add /v1 to the URL that they are given, which may have it already.
        path = request.path.strip("/").removeprefix("v1/").removeprefix("v1/")
        api = _APIS.get(path, completions_api)
        try:
            raw = await request.read() if self._session_of(request) else b""
        except web.HTTPRequestEntityTooLarge:
            raw = None
        if (session := self._session_of(request)) is None:  # the rollout may also have ended meanwhile
            cause = "this is not the API key of a running rollout; use the one that rlk has given the agent"
            return web.json_response(api.error(cause, "invalid_api_key"), status=401)
        if path == "models":
            model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "rlk"}
            return web.json_response({"object": "list", "data": [model]})
        try:
            if path not in _APIS or request.method != "POST":
                served = ", ".join(f"/v1/{each}" for each in _APIS)
                raise RefusalError(
                    f"rlk serves POST to {served}, and not {request.method} {request.path:.80}"
                )
            body = _parsed(raw)
            chat = api.read(body, session.history)
            if path == _COUNT:
                return web.json_response({"input_tokens": session.count_tokens(chat)})
            # The official SDKs number their retries, and send no idempotency key.
            reply = session.answer(chat, is_retry=request.headers.get("x-stainless-retry-count", "0") != "0")
        except RefusalError as refusal:
            session.refused(refusal)
            return web.json_response(
                api.error(str(refusal), refusal.code), status=400 if path in _APIS else 404
            )
        return await _respond(request, api, body, reply)

    def _session_of(self, request: web.Request) -> Session | None:
        bearer = request.headers.get("authorization", "").partition(" ")[2]
        return self._sessions.get(bearer) or self._sessions.get(request.headers.get("x-api-key", ""))


async def _respond(
    request: web.Request, api: Api, body: Json, reply: "asyncio.Future[Reply]"
) -> web.StreamResponse:
    """Send a reply once it is sampled, and until then what a client skips. Sampling outlives a connection."""
    is_stream = bool(body.get("stream"))
    response = web.StreamResponse()
    response.content_type = "text/event-stream" if is_stream else "application/json"
    with suppress(ConnectionError):
        while (await asyncio.wait([reply], timeout=KEEP_ALIVE_SECONDS))[1]:
            await response.prepare(request)
            await response.write(b": sampling\n\n" if is_stream else b"\n")
        if reply.cancelled() or reply.exception():  # the run is stopping
            raise web.HTTPServiceUnavailable
        text = (
            "".join(api.stream(reply.result(), body)) if is_stream else json.dumps(api.write(reply.result()))
        )
        await response.prepare(request)
        await response.write_eof(text.encode())
    return response


def _parsed(raw: bytes | None) -> Json:
    """Return a request's body without secrets, and without lone surrogates, which a tokenizer refuses."""
    if raw is None:
        raise RefusalError(f"the request has more than {_LARGEST_BODY // 2**20} MiB")
    try:
        whole = json.dumps(json.loads(raw), ensure_ascii=False, allow_nan=False).encode(errors="replace")
        body = masked(json.loads(whole))
    except (ValueError, RecursionError) as error:
        raise RefusalError(f"the request is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise RefusalError("the request must be a JSON object")
    return body


def _exempt_loopback_from_proxies() -> None:
    """The SDKs obey `HTTP_PROXY`, and would send a rollout's key and its prompts to the cluster's proxy."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if exempt != "*" and _HOST not in exempt.split(","):
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, [exempt, _HOST]))))
