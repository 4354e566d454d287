"""The other side of one rollout: its environment, if it has one, and its tools."""

import copy
import inspect
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.engine.method import RewardError
from trainer.errors import first_line
from trainer.spec.masking import known_secrets, mask_text
from trainer.text.config.prompts import text_of
from trainer.text.tools.parsing import Call
from trainer.text.tools.toolbox import Toolbox
from trainer.text.types import ToolCall
from trainer.usercode.runner import BackgroundLoop, OverdueError

Answered = list[tuple[Call, ToolCall]]  # each call as it was parsed, and the record of what came of it


class _UnknownToolError(Exception):
    """The model has called a name that no tool has."""


class Env:
    """One rollout's tools, and its own instance of an environment. `reset` comes first, then each `step`."""

    def __init__(self, toolbox: Toolbox, seconds: float, turns: AbstractContextManager[Any]) -> None:
        """A call may take `seconds`. Calls run inside `turns`, which can limit how many rollouts' do."""
        self._toolbox, self._seconds, self._turns = toolbox, seconds, turns
        self.environment: Any = None
        self._give_back: Callable[[], None] | None = None

    def reset(self, row: Row, seed: int, loop: BackgroundLoop) -> tuple[Row, str | None]:
        """Return the row with what the environment adds to its prompt, and that text alone."""
        self._row, name = row, self._toolbox.name_in(row)
        instance = self._required("the constructor", partial(self._toolbox.take, name, seed))
        self.environment, self._worker = instance.environment, instance.worker
        self._give_back = partial(self._toolbox.give_back, name, instance)
        self._tools = self._toolbox.tools_of(self.environment)
        if self.environment is None:
            return row, None
        parameters = inspect.signature(self.environment.reset).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        offered = {key: value for key, value in row.items() if name is None or key != "environment"}
        columns = copy.deepcopy({key: offered[key] for key in offered if takes_all or key in parameters})
        reset, seed = partial(self.environment.reset, **columns), randomness.seed_for(seed, "reset")
        observation = self._required("reset", partial(self._wait_for, reset, seed, loop))
        if observation is None:
            return row, None
        if not (isinstance(observation, str) or _are_text_blocks(observation)):
            raise RewardError(
                f"{row.where}: {type(self.environment).__name__}.reset returned {observation!r:.60}; it must "
                "return None, text, or a list of blocks of the type 'text'"
            )
        *earlier, last = row["prompt"]
        text = _readable(text_of({"content": observation}))
        added = [{"type": "text", "text": text}] if isinstance(last["content"], list) else text
        prompt = [*earlier, last | {"content": last["content"] + added if last["content"] else added}]
        return Row(row | {"prompt": prompt}, row.where), text

    def step(self, calls: Sequence[Call], turn: int, seed: int, loop: BackgroundLoop) -> Future[Answered]:
        """Start a turn's calls. As in TRL, sync tools run in order, and then the async ones together.

        The results come in the order of the calls, since many templates tell them apart by that alone.
        """
        numbered = [(call, randomness.seed_for(seed, number)) for number, call in enumerate(calls)]
        outcome: Future[Answered] = Future()
        # Without threads, sync tools belong to the main thread, which this is.
        early = None if self._toolbox.threads else self._call_in_order(numbered, turn)

        def answer() -> None:
            try:
                with self._turns:
                    answered, awaitables = early or self._call_in_order(numbered, turn)
                    answered += self._await_together(awaitables, turn, loop)
                    places = {id(call): number for number, call in enumerate(calls)}
                    outcome.set_result(sorted(answered, key=lambda each: places[id(each[0])]))
            except BaseException as error:
                outcome.set_exception(error)

        if early and not early[1]:
            outcome.set_result(early[0])
        else:
            threading.Thread(target=answer, name="tool calls", daemon=True).start()
        return outcome

    def reward(self, seed: int, loop: BackgroundLoop) -> float | None:
        """Return what the environment's `get_reward` says, or None if it has none."""
        if not hasattr(type(self.environment), "get_reward"):
            return None
        value = self._required("get_reward", partial(self._wait_for, self.environment.get_reward, seed, loop))
        with suppress(TypeError, ValueError):
            if not isinstance(value, str | bytes):
                return None if value is None else float(value)
        raise RewardError(
            f"{self._row.where}: {type(self.environment).__name__}.get_reward returned {value!r:.60}; it "
            "must return a number or None"
        )

    def close(self) -> None:
        """Let go of the instance. Calls that have not begun never will."""
        give_back, self._give_back, self._tools, self.environment = self._give_back, None, {}, None
        if give_back:
            give_back()

    def _required(self, called: str, work: Callable[[], Any]) -> Any:
        """Do what a rollout cannot go on without. A failure ends the run, which is saved first."""
        try:
            return work()
        except Exception as error:
            owner = "the environment" if self.environment is None else type(self.environment).__name__
            cause = (
                f"{error} Raise tool_use.timeout_seconds"
                if isinstance(error, OverdueError)
                else first_line(error)
            )
            raise RewardError(f"{self._row.where}: {called} of {owner} failed: {cause}") from error

    def _wait_for(self, function: Callable[[], Any], seed: int, loop: BackgroundLoop) -> Any:
        value = self._worker.call(function, seed, self._seconds)
        if not inspect.isawaitable(value):
            return value
        return loop.result(loop.start(value, seed), self._seconds)

    def _call_in_order(
        self, numbered: Sequence[tuple[Call, int]], turn: int
    ) -> tuple[Answered, list[tuple[Call, int, Any]]]:
        """Call each tool. An async one only gives its coroutine here, which is returned apart."""
        answered: Answered = []
        awaitables = []
        for call, seed in numbered:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            try:
                if name not in self._tools:
                    raise _UnknownToolError(f"Tool {name} not found.")
                if not isinstance(arguments, dict):
                    raise TypeError("The arguments must be an object of names and values.")
                tool = partial(self._tools[name], **copy.deepcopy(arguments))
                value = self._worker.call(partial(_content_of_call, tool), seed, self._seconds)
            except Exception as error:
                answered.append((call, _failure(call, turn, error)))
                continue
            if inspect.isawaitable(value):
                awaitables.append((call, seed, value))
            else:
                answered.append((call, ToolCall(turn, name, arguments, value)))
        return answered, awaitables

    def _await_together(
        self, awaitables: Sequence[tuple[Call, int, Any]], turn: int, loop: BackgroundLoop
    ) -> Answered:
        started = [(call, loop.start(awaitable, seed)) for call, seed, awaitable in awaitables]
        answered = []
        for call, future in started:
            try:
                content, function = _content(loop.result(future, self._seconds)), call["function"]
                answered.append((call, ToolCall(turn, function["name"], function["arguments"], content)))
            except Exception as error:
                answered.append((call, _failure(call, turn, error)))
        return answered


def _content_of_call(tool: Callable[[], Any]) -> Any:
    value = tool()
    return value if inspect.isawaitable(value) else _content(value)


def _content(value: Any) -> str | list[dict[str, str]]:
    """Return a result as a message's content: blocks of text as they are, and all else as `str` writes it."""
    if _are_text_blocks(value):
        return [{"type": "text", "text": _readable(block["text"])} for block in value]
    if isinstance(value, list) and any(
        isinstance(each, dict) and each.get("type") == "image" for each in value
    ):
        raise TypeError("The tool returned an image, and this model reads only text.")
    return _readable(str(value))


def _are_text_blocks(value: Any) -> bool:
    def is_text(block: Any) -> bool:
        return isinstance(block, dict) and block.get("type") == "text" and isinstance(block.get("text"), str)

    return isinstance(value, list) and bool(value) and all(map(is_text, value))


def _readable(text: str) -> str:
    """Return text for the model to read: without secrets, or lone surrogates, which a tokenizer refuses."""
    return mask_text(text, known_secrets()).encode(errors="replace").decode()


def _failure(call: Call, turn: int, error: Exception) -> ToolCall:
    function, result = call["function"], str({"error": _readable(str(error))})
    status: Any = {OverdueError: "timeout", _UnknownToolError: "unknown"}.get(type(error), "error")
    return ToolCall(turn, function["name"], function["arguments"], result, status)
