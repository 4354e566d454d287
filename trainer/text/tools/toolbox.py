"""Load a job's tools and environments by the conventions of TRL's `tools` and `environment_factory`."""

import asyncio
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from transformers.utils import get_json_schema

from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.engine.method import Context
from trainer.errors import InputError, first_line
from trainer.spec.fields import CodeRef
from trainer.text.config.job import TextJob
from trainer.text.config.tools import (
    Environment,
    McpSettings,
    OpenEnvSettings,
    ToolEntry,
    by_name,
    environment_name,
)
from trainer.text.tools import interpreter
from trainer.text.tools.mcp_server import McpServer
from trainer.text.tools.openenv import OpenEnv, OpenEnvServer
from trainer.text.tools.remote import RemoteTool
from trainer.usercode import isolation, loading, runner
from trainer.usercode.source import NOT_A_TOOL, RESERVED, lacks_a_schema, lacks_reset

Tool = Callable[..., Any]
Schema = dict[str, Any]


@dataclass(frozen=True)
class Instance:
    """An environment, or None for a rollout that has only tools, and the worker that runs its code."""

    environment: Any
    worker: runner.Worker | None  # None for the main thread
    name: str | None  # by which a row chooses it


@dataclass(frozen=True)
class _Kind:
    """What a job's environment makes: instances of one class, whose tools follow the standalone ones."""

    schemas: list[Schema]
    reward: str | None = None  # the class's name, if it has `get_reward`


class Toolbox:
    """A job's standalone tools, and a source of instances of each of its environments."""

    def __init__(self, job: TextJob, context: Context, *, reads_images: bool = False) -> None:
        """Import the user's code, start any servers, and find the tools of each environment."""
        self.reads_images = reads_images  # whether the model does, so that a result may hold one
        self._servers: list[McpServer] = []
        try:
            self._set_up(job, context)
        except BaseException:
            for server in self._servers:
                server.close()
            raise

    def _set_up(self, job: TextJob, context: Context) -> None:
        isolation.key_random_functions()
        self._settings, self._choices, self._prefix = job.tool_use, job.environment, job.prefix_of_tools
        self._tools = [tool for n, entry in enumerate(job.tools) for tool in self._load(n, entry, context)]
        self.has_environments = job.environment is not None
        refs = by_name(self._choices)
        factories = {name: self._factory(name, entry, context) for name, entry in refs.items()}
        # With a lag, the main thread trains while the tools run. They then take turns in one other thread.
        self.threads = self._settings.threads is True or job.sampling.overlaps
        self._shared_worker = runner.Worker() if self.threads and self._settings.threads is not True else None
        self._idle: dict[str | None, list[Instance]] = {name: [] for name in factories}
        self._hang_seconds = 60 * job.train.hang_timeout_minutes
        self._factories, self._say_once = factories, cache(context.say)
        self._kinds: dict[str | None, _Kind] = {}
        for name, factory in factories.items():
            if found := context.journal.find(0, ["tools", name], "the request for the tools' schemas"):
                self._kinds[name] = _Kind(**found)
                continue
            made: list[Instance] = []
            try:
                runner.run(self.take(name, randomness.seed_for(job.seed, "environment"), made.append))
            except runner.CallError as failure:
                cause = first_line(failure.error)
                raise InputError(
                    f"{refs[name]}: cannot be made without arguments: {cause}"
                ) from failure.error
            self._kinds[name] = self._inspect(factory, made[0].environment)
            context.journal.record(0, ["tools", name], vars(self._kinds[name]))
            self.give_back(made, are_reset=False)

    @property
    def reward_names(self) -> list[str]:
        """The names of the classes that have a `get_reward`."""
        return list(dict.fromkeys(kind.reward for kind in self._kinds.values() if kind.reward))

    def name_in(self, row: Row) -> str | None:
        """Return the name of the environment that a row chooses, or None if the job has no choice."""
        return environment_name(self._choices, row)

    def schemas(self, row: Row) -> list[Schema]:
        """Return the JSON schemas of the tools that a row's prompt offers."""
        if isinstance(self._choices, Mapping) and "environment" not in row:  # a probe of the template
            return next(iter(self._kinds.values())).schemas
        return self._kinds[self.name_in(row)].schemas

    def tools_of(self, environment: Any) -> dict[str, Tool]:
        """Return the tools of a rollout in an environment, or in None, by name."""
        return {tool.__name__: tool for tool in (*self._tools, *_methods(environment))}

    async def take(self, name: str | None, seed: int, hand_over: Callable[[Instance], None]) -> None:
        """Give `hand_over` an instance for one rollout. A new one's constructor draws its numbers by `seed`.

        That happens as soon as there is one, so that it can be closed even if the rollout is cancelled.
        """
        if self._idle[name]:
            return hand_over(self._idle[name].pop())
        worker, factory = (
            self._shared_worker or (runner.Worker() if self.threads else None),
            self._factories[name],
        )
        if factory is None:
            return hand_over(Instance(None, worker, name))
        try:
            # The watchdog hears of a hang in the main thread, and not of one in a worker.
            seconds = self._hang_seconds if worker else None
            await runner.start(lambda: hand_over(Instance(factory(), worker, name)), seed, seconds, worker)
        except runner.CallError:
            self._end(worker)
            raise

    def give_back(self, instances: Iterable[Instance], *, are_reset: bool = True) -> None:
        """Keep instances for later rollouts if the job asks for that, and otherwise close them.

        This raises if an MCP server was lost for good during their rollouts, which must not be trained on.
        """
        dropped: list[Instance] = []
        for each in instances:
            is_kept = self._settings.reuse_environments and each.environment is not None
            (self._idle[each.name] if is_kept else dropped).append(each)
        runner.run(self._close(dropped, are_reset))
        for server in self._servers if sys.exception() is None else ():  # or else the step has ended already
            server.raise_if_lost()

    def close(self) -> None:
        """End the MCP servers, and close the instances that were kept for later rollouts."""
        for server in self._servers:
            server.close()
        for idle in self._idle.values():
            runner.run(self._close(idle, True))
            idle.clear()

    def _load(self, number: int, entry: ToolEntry, context: Context) -> list[Tool]:
        # A replay imports none of the user's code, which might connect to a service. A server's entry is
        # loaded even then, since its schemas are among the settings that two runs are compared by.
        if isinstance(entry, CodeRef):
            return [] if context.replays else _load_tools(entry)
        if isinstance(entry, McpSettings):
            server = McpServer(
                entry,
                f"{self._prefix}tools.{number}",
                self._settings.timeout_seconds,
                context,
                reads_images=self.reads_images,
            )
            self._servers.append(server)
            return list(server.tools())
        if not context.replays:
            interpreter.prepare()
        return [interpreter.python]

    def _factory(
        self, name: str | None, entry: Environment | None, context: Context
    ) -> Callable[[], Any] | None:
        if isinstance(entry, OpenEnvSettings):
            key = self._prefix + ("environment" if name is None else f"environment.{name}")
            return OpenEnvServer(entry, key, self._settings.timeout_seconds, context).new_environment
        return _load_callable(entry) if entry and not context.replays else None

    async def _close(self, instances: Iterable[Instance], are_reset: bool) -> None:
        async def close(instance: Instance) -> None:
            environment, seconds = instance.environment, self._settings.timeout_seconds
            try:
                if _has_a_closer(type(environment)):
                    await runner.call(environment.close, None, seconds, instance.worker)
            except runner.CallError as failure:
                if are_reset:  # or else it may well have nothing to close
                    name = type(environment).__name__
                    self._say_once(f"warning: {name}.close has failed: {first_line(failure.error)}")
            finally:
                self._end(instance.worker)

        await asyncio.gather(*map(close, instances))

    def _end(self, worker: runner.Worker | None) -> None:
        if worker and worker is not self._shared_worker:
            worker.close()

    def _inspect(self, factory: Callable[[], Any] | None, environment: Any) -> _Kind:
        if factory and not callable(getattr(environment, "reset", None)):
            raise InputError(f"{_place(factory)}: {lacks_reset(type(environment).__name__)}")
        tools, named = [*self._tools, *_methods(environment)], dict[str, Tool]()
        schemas = list(map(_schema_of, tools))
        for tool in tools:
            if first := named.get(tool.__name__):
                remedy = "rename one"
                if isinstance(first, RemoteTool) or isinstance(tool, RemoteTool):
                    remedy += f", or leave an MCP server's out with `only`. The first is of {_place(first)}"
                raise InputError(f"{_place(tool)}: a second tool is called '{tool.__name__}'; {remedy}")
            named[tool.__name__] = tool
        has_reward = callable(getattr(type(environment), "get_reward", None))
        return _Kind(schemas, type(environment).__name__ if has_reward else None)


def _load_callable(ref: CodeRef) -> Any:
    if not callable(found := loading.load(ref)):
        raise InputError(
            f"{ref} cannot be called; an environment is a class, or a function that makes an instance. "
            "Name several in the job, as `environment: {NAME: FILE.py:CLASS}`"
        )
    return found


def _load_tools(ref: CodeRef) -> list[Tool]:
    found = loading.load(ref)
    tools = list(found) if isinstance(found, list | tuple) else [found]
    for tool in tools:
        if inspect.isclass(tool):
            raise InputError(f"{ref} is a class; a class whose methods are tools goes under `environment:`")
        if not (callable(tool) and hasattr(tool, "__name__")):
            raise InputError(f"{ref}: a tool must be a function with a name, which {tool!r:.60} is not")
    return tools


def _methods(environment: Any) -> Iterable[Tool]:
    """Yield the public functions of an environment's class. Looking at the instance would run properties."""
    if isinstance(environment, OpenEnv):
        yield from environment.tools
        return
    for name, _ in inspect.getmembers(type(environment), inspect.isfunction):
        is_reserved = name in RESERVED or (name == "close" and _has_a_closer(type(environment)))
        if not (name.startswith("_") or is_reserved):
            yield getattr(environment, name)


def _has_a_closer(kind: type) -> bool:
    """Say whether a class has a `close` without arguments. One with any, as for a door, is a tool."""
    close = getattr(kind, "close", None)
    if not inspect.isfunction(close):
        return False
    _, *parameters = inspect.signature(close).parameters.values() or [None]
    return all(
        each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        for each in parameters
        if each
    )


def _schema_of(tool: Tool) -> Schema:
    if isinstance(tool, RemoteTool):
        return {"type": "function", "function": tool.schema}
    try:
        schema: Schema = get_json_schema(tool)
    except Exception as error:  # a type hint is code, and can fail in any way
        cause = lacks_a_schema(tool.__name__) + NOT_A_TOOL * inspect.ismethod(tool)
        raise InputError(f"{_place(tool)}: {cause} ({first_line(error)})") from None
    return schema


def _place(code: Any) -> str:
    """Return the file and line of a function or class, or else its name."""
    if isinstance(code, RemoteTool):
        return code.server
    with suppress(OSError, TypeError):
        code = inspect.unwrap(code)
        return f"{inspect.getsourcefile(code)}:{inspect.getsourcelines(code)[1]}"
    return getattr(code, "__name__", repr(code))
