"""What the tools of MCP and OpenEnv servers share: their schemas, their results, and a loop for sockets."""

import asyncio
import base64
import functools
import inspect
import json
import keyword
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextvars import Context as Variables
from typing import Any, TypeVar

from trainer.engine.method import Context
from trainer.errors import InputError
from trainer.spec.masking import masked

T = TypeVar("T")
Json = dict[str, Any]

START_SECONDS = 120  # at least, for a server to start and to list its tools
_HEARTBEAT_SECONDS = 1
_BY_NAME = ("properties", "patternProperties")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


class RemoteTool:
    """A server's tool as an `async` function. `schema` has its name, description and parameters."""

    def __init__(self, schema: Json, server: str, call: Callable[[str, Json], Awaitable[str]]) -> None:
        self.schema, self.server, self._call, self.__name__ = schema, server, call, schema["name"]
        # By this, a call that lacks an argument counts as the model's fault, and not as the tool's.
        names = dict.fromkeys(schema["parameters"].get("required", ()))
        plain = [name for name in names if name.isidentifier() and not keyword.iskeyword(name)]
        required = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in plain]
        others = inspect.Parameter("_".join([*plain, "others"]), inspect.Parameter.VAR_KEYWORD)
        self.__signature__ = inspect.Signature([*required, others])

    async def __call__(self, /, **arguments: Any) -> str:
        return await self._call(self.__name__, arguments)


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """Return the loop of all connections. Users' code may block its own, while a server expects a pong."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="connections", daemon=True).start()
    return loop


def _submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    # In the caller's context, a server that `work` starts would be killed if that one call timed out.
    return Variables().run(asyncio.run_coroutine_threadsafe, work, _loop())


async def in_background(work: Coroutine[Any, Any, T]) -> T:
    """Await some work on the connections' loop, from another loop. Cancelling the wait cancels the work."""
    return await asyncio.wrap_future(_submit(work))


def wait_for(work: Coroutine[Any, Any, T], heartbeat: Callable[[], None] = lambda: None) -> T:
    """Return the result of some work on the connections' loop. The work must have a time limit."""
    future, is_done = _submit(work), threading.Event()
    future.add_done_callback(lambda _: is_done.set())
    while not is_done.wait(_HEARTBEAT_SECONDS):
        heartbeat()
    return future.result()


def locked_listing(
    key: str, given: str, server: str, context: Context, ask: Callable[[], Coroutine[Any, Any, Json]]
) -> Json:
    """Return a server's listing, whose `tools` are schemas, as the run's first start found it.

    `given` is the setting `KEY.schemas`, and `ask` gets the present listing. The lock pins that setting.
    """
    name = f"{key}.schemas"
    locked = context.pinned.get(name) if given == "auto" else given
    if locked is None and context.replays:
        raise InputError(f"{name}: the lock has none for this device, and a replay does not ask {server}")
    # An export builds the tools too, perhaps far from their server.
    if locked is None or (context.folder and not context.replays):
        found = masked(wait_for(ask(), context.ranks.on_progress))
        locked = locked or context.ranks.gather(json.dumps(found))[0]
        _compare(json.loads(locked), found, server, context)
    context.settled[name] = locked
    listing: Json = json.loads(locked)
    return listing


def _compare(locked: Json, found: Json, server: str, context: Context) -> None:
    present = {each["name"]: each["parameters"] for each in found["tools"]}
    for each in locked["tools"]:
        if present.get(each["name"]) != each["parameters"]:
            change = "has other parameters" if each["name"] in present else "is gone"
            raise InputError(
                f"{server} has changed since the run began: its tool '{each['name']}' {change}. Restore the "
                "server to go on, or train with it in a new run directory."
            )
    if found != locked:
        context.say(
            f"warning: {server} has added, reordered or reworded tools since the run began; the model is "
            "still offered those of the lock"
        )


def schema_of(name: str, description: str | None, parameters: Json) -> Json:
    """Return a tool's schema in the plain form that chat templates are written for."""
    definitions = {
        f"#/{section}/{title}": node
        for section in ("$defs", "definitions")
        for title, node in parameters.get(section, {}).items()
    }

    def plain(node: Any, inside: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [plain(each, inside) for each in node]
        if not isinstance(node, dict):
            return node
        own = {
            key: value
            for key, value in node.items()
            if key not in ("title", "$schema", "$defs", "definitions")
        }
        if (target := own.get("$ref")) in definitions:
            del own["$ref"]
            if target in inside:  # a tree's schema cannot be written out
                return {"type": "object"} | own
            return plain(definitions[target] | own, (*inside, target))
        if len(options := own.get("anyOf", ())) == 2 and {"type": "null"} in options:
            other: Json = next((each for each in own.pop("anyOf") if each != {"type": "null"}), {})
            return plain(other | own | {"nullable": True}, inside)
        for key in own.keys() & _BY_NAME:
            own[key] = {field: plain(value, inside) for field, value in own[key].items()}
        return own | {key: plain(own[key], inside) for key in _NESTED if key in own}

    whole = {"type": "object", "properties": {}} | plain(parameters, ())
    return {"name": name, "description": (description or "").strip(), "parameters": whole}


def content_of_result(result: Mapping[str, Any], on_dropped: Callable[[str], None]) -> str | list[Json]:
    """Return an MCP tool's result for a model that reads images: as parts, if it has an image."""
    blocks = result.get("content") or ()
    if result.get("isError") or result.get("is_error") or all(each.get("type") != "image" for each in blocks):
        return text_of_result(result, on_dropped)
    return [
        {"type": "image", "image": base64.b64decode(each["data"])}
        if each.get("type") == "image"
        else {"type": "text", "text": text_of_result({"content": [each]}, on_dropped)}
        for each in blocks
    ]


def text_of_result(result: Mapping[str, Any], on_dropped: Callable[[str], None]) -> str:
    """Return the text of an MCP tool's result, with a note in place of any media. An error is raised."""
    parts = []
    for block in result.get("content") or ():
        inner = block.get("resource") or block
        if isinstance(inner.get("text"), str):
            parts.append(inner["text"])
        elif block.get("type") == "resource_link":
            parts.append(f"[link: {block.get('uri')}]")
        else:
            kind = inner.get("mimeType") or inner.get("mime_type") or block.get("type")
            parts.append(f"[{kind}: left out, as only text can be read]")
            on_dropped(kind)
    structured = result.get("structuredContent", result.get("structured_content"))
    text = json.dumps(structured, ensure_ascii=False) if structured and not parts else "\n".join(parts)
    if result.get("isError") or result.get("is_error"):
        raise RuntimeError(text or "The tool has failed.")
    return text
