"""The other side of one rollout: its environment, if it has one, and its tools."""

import asyncio
import copy
import inspect
import json
import math
import sys
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from trainer.data.images import Image, is_pillow, map_images
from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.engine.journal import hash_request
from trainer.engine.method import Context, ToolError
from trainer.errors import InputError, first_line
from trainer.spec.masking import known_secrets, mask_text
from trainer.text.config.images import as_parts, part_of, with_loaded_parts
from trainer.text.config.prompts import is_image_part, text_of
from trainer.text.tools.parsing import Call
from trainer.text.tools.toolbox import Instance, Toolbox
from trainer.text.types import ToolCall
from trainer.usercode import runner
from trainer.usercode.function import named_by

_NEEDS_THE_MAIN_THREAD = (
    "only works in main thread",
    "can only be used in that same thread",
    "no current event loop",
)
_PATIENCE_STEPS, _PATIENCE_CALLS = 10, 8

Content = str | list[dict[str, Any]]  # of a message


class Env:
    """One rollout's tools, and its own instance of an environment. `reset` comes first, then each `step`.

    Every answer goes through the journal. Where that stands in for the environment, no instance is made.
    """

    def __init__(self, toolbox: Toolbox, seconds: float, context: Context, place: int = 0) -> None:
        """Each call of the user's code may take `seconds`. `place` tells the step's rollouts apart."""
        self._toolbox, self._seconds, self._context = toolbox, seconds, context
        self._journal, self._place = context.journal, place
        self._history = ""  # a hash of the row, and of the calls and answers so far
        self.instance: Instance | None = None
        self.class_name: str | None = None  # the environment's, if the rollout has one
        # For each call that reached its tool, the tool's name, and its error unless it answered.
        self.outcomes: list[tuple[str, BaseException | None]] = []

    @property
    def environment(self) -> Any:
        """The user's object, or None if the rollout has only tools or the journal stands in for it."""
        return self.instance.environment if self.instance else None

    async def reset(self, row: Row, seed: int) -> tuple[Row, Content | None]:
        """Return the row with what the environment adds to its prompt, and that content alone."""
        self._row, found = row, None
        self._extend_history(row)
        if self._toolbox.has_environments and self._journal.stands_in_for_environments():
            found = self._journal.find(seed, self._history, f"the reset of an environment for {row.where}")
            found = with_loaded_parts(found)
        if found is None:
            found = await self._reset(row, seed)
            if self.environment is not None:
                self._record(seed, found)
        self._extend_history(found)
        self.class_name, text = found
        if text is None:
            return row, None
        *earlier, last = row["prompt"]
        if isinstance(text, list):
            content = as_parts(last["content"]) + text
        else:
            added = [{"type": "text", "text": text}] if isinstance(last["content"], list) else text
            content = last["content"] + added if last["content"] else added
        prompt = [*earlier, last | {"content": content}]
        return Row(row | {"prompt": prompt}, row.where), text

    async def step(self, calls: Sequence[Call], turn: int, seed: int) -> list[ToolCall]:
        """Run a turn's calls. As in TRL, sync tools run in order, and then the async ones together.

        The results come in the order of the calls, since many templates tell them apart by that alone.
        """
        self._extend_history(calls)
        rest = [await self._start(call, turn, randomness.seed_for(seed, n)) for n, call in enumerate(calls)]
        results = await asyncio.gather(*(finish() for finish in rest))
        self._extend_history([each.result for each in results])
        return results

    async def reward(self, seed: int) -> float | None:
        """Return what the environment's `get_reward` says, or None if it has none."""
        if (found := self._find(seed, f"{self.class_name}.get_reward")) is None:
            found = [await self._reward(seed)]
            self._journal.record(seed, self._history, found)
        value: float | None = found[0]
        return value

    def _extend_history(self, event: Any) -> None:
        if self._journal.is_kept:
            self._history = hash_request(self._place, [self._history, event])

    def _record(self, seed: int, answer: Any, *, is_failure: bool = False) -> None:
        """Put an answer into the journal, with the pixels that a replay will need."""
        whole = map_images(answer, Image.url) if self._journal.is_kept else answer
        self._journal.record(seed, self._history, whole, is_failure=is_failure)

    def _find(self, seed: int, called: str) -> Any:
        """Return the journal's answer to a call, or None. A live instance must see every call itself."""
        if self.environment is not None:
            return None
        description = f"{called} in a rollout of {self._row.where}"
        found = self._journal.find(seed, self._history, description)
        if found is None and self.instance is None:
            raise self._journal.abandon(f"it has no answer to {description}")
        return with_loaded_parts(found)

    async def _reset(self, row: Row, seed: int) -> list[Any]:
        """Make and reset an instance, and return its class's name and what it adds to the prompt."""
        name = self._toolbox.name_in(row)
        with self._required("the constructor"):
            await self._toolbox.take(name, seed, partial(setattr, self, "instance"))
        assert self.instance is not None
        self._worker, self._tools = self.instance.worker, self._toolbox.tools_of(self.environment)
        if self.environment is None:
            return [None, None]
        offered = {key: value for key, value in row.items() if name is None or key != "environment"}
        columns = copy.deepcopy(named_by(inspect.signature(self.environment.reset).parameters, offered))
        with self._required("reset"):
            reset = partial(self.environment.reset, **map_images(columns, Image.open))
            observation = await self._call(reset, randomness.seed_for(seed, "reset"))
        if _shows_an_image(observation):
            try:
                return [
                    type(self.environment).__name__,
                    _blocks(_content(observation, self._toolbox.reads_images)),
                ]
            except (TypeError, InputError) as error:
                cause = " ".join([str(error), *getattr(error, "__notes__", ())])
                raise ToolError(f"{row.where}: {type(self.environment).__name__}.reset: {cause}") from None
        if not (observation is None or isinstance(observation, str) or _are_text_blocks(observation)):
            raise ToolError(
                f"{row.where}: {type(self.environment).__name__}.reset returned {observation!r:.60}; it must "
                "return None, text, or a list of blocks of the types 'text' and 'image'"
            )
        text = None if observation is None else _readable(text_of({"content": observation}))
        return [type(self.environment).__name__, text]

    async def _reward(self, seed: int) -> float | None:
        if not hasattr(type(self.environment), "get_reward"):
            return None
        with self._required("get_reward"):
            value = await self._call(self.environment.get_reward, seed)
        with suppress(TypeError, ValueError):
            if value is None or not (isinstance(value, str | bytes) or math.isinf(value)):
                return None if value is None else float(value)
        raise ToolError(
            f"{self._row.where}: {type(self.environment).__name__}.get_reward returned {value!r:.60}; it "
            "must return a finite number or None"
        )

    async def _call(self, function: Callable[[], Any], seed: int) -> Any:
        return await runner.call(function, seed, self._seconds, self._worker)

    @contextmanager
    def _required(self, called: str) -> Iterator[None]:
        """End the run, which is saved first, if a call fails that a rollout cannot go on without."""
        try:
            yield
        except runner.CallError as failure:
            owner = "the environment" if self.environment is None else type(self.environment).__name__
            if isinstance(failure, runner.OverdueError) and self.instance:
                failure.error.args = (f"{failure.error}; raise tool_use.timeout_seconds",)
            cause = first_line(failure.error)
            raise ToolError(f"{self._row.where}: {called} of {owner} failed: {cause}") from failure.error

    async def _start(self, call: Call, turn: int, seed: int) -> Callable[[], Awaitable[ToolCall]]:
        """Do a call's sync part, and return the rest of it."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if found := self._find(seed, f"the call {name}({json.dumps(arguments):.200}) of turn {turn}"):
            self.outcomes += [(name, None)] * (found[1] == "ok")
            return partial(_ready, ToolCall(turn, name, arguments, *found))

        def record(result: Any, status: Any = "ok") -> ToolCall:
            self._record(seed, [result, status], is_failure=status in ("error", "timeout"))
            return ToolCall(turn, name, arguments, result, status)

        def accept(content: Any) -> None:
            """Record an answer as soon as there is one, so that a stop or a kill does not lose it."""
            if not inspect.isawaitable(content):
                self.outcomes.append((name, None))
                answers.append(record(_readable(content) if isinstance(content, str) else _blocks(content)))

        answers, value, failure = list[ToolCall](), None, None
        if name in self._tools and isinstance(arguments, dict):
            tool = partial(
                _content_of_call,
                partial(self._tools[name], **copy.deepcopy(arguments)),
                self._toolbox.reads_images,
            )
            try:
                value = await runner.start(tool, seed, self._seconds, self._worker, accept)
            except runner.CallError as error:
                failure = error

        async def finish() -> ToolCall:
            if name not in self._tools:
                return record(_error(f"Tool {name} not found."), "unknown")
            if not isinstance(arguments, dict):
                return record(_error("The arguments must be an object of names and values."), "error")
            try:
                if failure:
                    raise failure
                if not answers:
                    accept(await runner.finish(value, seed, self._seconds))
            except runner.CallError as error:
                return record(*self._failure(name, arguments, error))
            return answers[0]

        return finish

    def _failure(self, name: str, arguments: dict[str, Any], failure: runner.CallError) -> tuple[str, Any]:
        """Return what the model reads of a tool's error, and the call's status."""
        error = failure.error
        if self._worker and any(sign in str(error) for sign in _NEEDS_THE_MAIN_THREAD):
            raise ToolError(
                f"the tool '{name}' needs the main thread ({first_line(error):.200}); leave "
                "tool_use.threads at auto, and use no sampling.lag"
            )
        with suppress(TypeError, ValueError):  # wrong arguments are the model's fault, and not the tool's
            inspect.signature(self._tools[name]).bind(**arguments)
            self.outcomes.append((name, error))
        if isinstance(failure, runner.OverdueError):
            return _error(f"No answer within {self._seconds:g} seconds."), "timeout"
        return _error(
            str(error) if isinstance(error, Exception) else f"The tool ended with {error!r}."
        ), "error"


class BrokenToolCheck:
    """This notices a tool that only ever fails, or a run would train on its errors and succeed."""

    def __init__(self, context: Context) -> None:
        self._context, self._has_answered = context, set[str]()
        self._failing_steps, self._failed_calls = dict[str, set[int]](), Counter[str]()
        self._tracebacks: dict[str, str] = {}

    def check(self, envs: Sequence[Env], *, is_training: bool) -> None:
        """Take this rank's rollouts, and raise once a tool has had its chances. Every rank calls this."""
        outcomes = [each for env in envs for each in env.outcomes]
        for name, error in outcomes:
            if error and name not in self._tracebacks:
                self._tracebacks[name] = "".join(traceback.format_exception(error)[-12:])[-4000:]
                print(f"the first failure of the tool '{name}':\n{self._tracebacks[name]}", file=sys.stderr)
        own = Counter((name, error is None) for name, error in outcomes)
        gathered = self._context.ranks.gather((own, self._tracebacks))
        counts = sum((theirs for theirs, _ in gathered), Counter[tuple[str, bool]]())
        for name in [name for name, has_answered in counts if has_answered]:
            self._has_answered.add(name)
            self._failing_steps.pop(name, None)
        for name in sorted({name for name, _ in counts if not counts[name, True]}) if is_training else ():
            steps = self._failing_steps.setdefault(name, set())
            is_new = self._context.steps_done not in steps
            steps.add(self._context.steps_done)
            self._failed_calls[name] += counts[name, False]
            calls, is_last = self._failed_calls[name], self._context.steps_done + 1 == self._context.steps
            shown = next(theirs[name] for _, theirs in gathered if name in theirs)
            if name not in self._has_answered and len(steps) >= _PATIENCE_STEPS and calls >= _PATIENCE_CALLS:
                raise ToolError(
                    f"the tool '{name}' has failed on all of its {calls} calls, in {len(steps)} steps. If "
                    f"its errors are meant as answers, return them as text.\n{shown}"
                )
            if is_new and (len(steps) == _PATIENCE_STEPS or (is_last and name not in self._has_answered)):
                self._context.say(
                    f"warning: the tool '{name}' has only failed, in the last {len(steps)} of the steps "
                    f"that called it. Its first error was {shown.splitlines()[-1]:.300}"
                )


async def _ready(call: ToolCall) -> ToolCall:
    return call


def _content_of_call(tool: Callable[[], Any], reads_images: bool) -> Any:
    """Call a tool, and turn its result into text within the call, since `__str__` is the user's code too."""

    async def awaited(value: Awaitable[Any]) -> str | list[str]:
        return _content(await value, reads_images)

    value = tool()
    return awaited(value) if inspect.isawaitable(value) else _content(value, reads_images)


def _content(value: Any, reads_images: bool) -> str | list[str]:
    """Return the texts and the images of a result that is blocks, and any other as `str` writes it."""
    if _are_text_blocks(value):
        return [block["text"] for block in value]
    if not _shows_an_image(value):
        return str(value)
    if not reads_images:
        error = TypeError("The tool returned an image, and this model reads only text.")
        error.add_note("Images need a vision-language model, with model.images: true.")
        raise error
    return [
        _held(each)
        if is_pillow(each) or is_image_part(each)
        else each["text"]
        if _is_text(each)
        else str(each)
        for each in (value if isinstance(value, list) else [value])
    ]


def _held(given: Any) -> Image:
    """Return a tool's image, which is read at once since its file may soon hold another, and tried."""
    image = Image.of(Image.of(given).content())
    image.open()
    return image


def _shows_an_image(value: Any) -> bool:
    return any(
        is_pillow(each) or is_image_part(each) for each in (value if isinstance(value, list) else [value])
    )


def _blocks(parts: Sequence[str]) -> list[dict[str, Any]]:
    return [
        part_of(each) if isinstance(each, Image) else {"type": "text", "text": _readable(each)}
        for each in parts
    ]


def _is_text(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") == "text" and isinstance(block.get("text"), str)


def _are_text_blocks(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_text, value))


def _readable(text: str) -> str:
    """Return text for the model to read: without secrets, or lone surrogates, which a tokenizer refuses."""
    return mask_text(text, known_secrets()).encode(errors="replace").decode()


def _error(message: str) -> str:
    return str({"error": _readable(message)})
