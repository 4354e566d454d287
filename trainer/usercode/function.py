"""A user's function, coroutine, class or factory that scores samples."""

import asyncio
import copy
import inspect
import itertools
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.engine.checkpoint import reward_state
from trainer.engine.method import RewardError
from trainer.errors import InputError, first_line
from trainer.spec.fields import CodeRef
from trainer.usercode import loading
from trainer.usercode.keyed_random import keyed
from trainer.usercode.runner import event_loop, time_limit, timed_out
from trainer.usercode.settings import PythonSettings
from trainer.usercode.source import OWN_ARGUMENTS

FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0

# What a call has logged. It is applied later, so that neither a failed try nor timing leaves a trace.
Effects = list[Callable[[], None]]


class UserFunction:
    def __init__(self, ref: CodeRef, kwargs: Mapping[str, Any], role: str, sample: str) -> None:
        """`role` and `sample` are words for messages, such as "reward" and "completion"."""
        self.title, self._sample = f"the {role} '{ref.rpartition(':')[2]}'", sample
        found: Any = loading.load(ref)
        if not callable(found):
            raise InputError(f"{ref} cannot be called")
        # A class or a factory is called once with the job's `kwargs`; a function gets them with each call.
        made = found(**kwargs) if inspect.isclass(found) or _may_be_a_factory(found, kwargs) else None
        if inspect.isclass(found) and not callable(made):
            raise InputError(f"{ref} is a class without a `__call__` method")
        self._function: Callable[..., Any] = made if callable(made) else found
        self._fixed = {} if callable(made) else dict(kwargs)
        self._parameters = inspect.signature(self._function).parameters
        self.is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))

    def missing_from(self, offered: Mapping[str, Any]) -> list[str]:
        """Return the arguments that the function cannot do without, and is not offered."""
        if hasattr(self._function, "__wrapped__"):  # its decorator may supply them
            return []
        return [name for name in _required(self._parameters) if name not in {*offered, *self._fixed}]

    def start(self, offered: Mapping[str, Any]) -> Any:
        """Call the function with those of the arguments that it names, or all if it takes `**kwargs`."""
        takes_all = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())
        taken = {name: value for name, value in offered.items() if takes_all or name in self._parameters}
        return self._function(**taken | self._fixed)

    def call_with(self, offered: Mapping[str, Any]) -> Any:
        """Call the function as `start` does, and wait for its result."""
        result = self.start(offered)
        return event_loop().run_until_complete(result) if inspect.isawaitable(result) else result

    def scores(self, result: Any, count: int) -> list[float | None]:
        """Return a result as `count` scores, or raise if it is anything else."""
        try:
            if isinstance(result, Mapping | Set | str | bytes):  # these would give their keys or letters
                raise TypeError
            scores = [None if score is None else float(score) for score in result]
        except (TypeError, ValueError):
            raise RewardError(
                f"{self.title} returned {result!r:.80}; it must return a list "
                f"with a number or None for each {self._sample}"
            ) from None
        if len(scores) != count:
            raise RewardError(f"{self.title} returned {len(scores)} scores for {count} {self._sample}s")
        return scores


def _required(parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    named = (each for each in parameters.values() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL))
    return [each.name for each in named if each.default is each.empty]


def _may_be_a_factory(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether a function takes nothing of a batch, as TRL's `get_soft_overlong_punishment` does."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if takes_all or inspect.iscoroutinefunction(function) or OWN_ARGUMENTS & parameters.keys():
        return False
    return set(_required(parameters)) <= kwargs.keys()


def columns_of(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """Copies, since a function that edits its arguments must not edit the data set."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [copy.deepcopy(row.get(name)) for row in rows] for name in names}


@dataclass(frozen=True)
class Answer:
    """What a successful call returned, and what it logged."""

    value: Any
    effects: Effects

    def accept(self) -> Any:
        """Apply what the call logged, and return its result."""
        for effect in self.effects:
            effect()
        return self.value


class UserScorer(UserFunction, ABC):
    """Scores batches with a user's function. A subclass says which arguments a batch gives."""

    def __init__(self, settings: PythonSettings, role: str, sample: str) -> None:
        super().__init__(settings.function, settings.kwargs, role, sample)
        self._retries, self._timeout = settings.retries, settings.timeout_seconds
        self._stateful: Any = None
        owner = getattr(self._function, "__self__", self._function)  # a method's state is its object's
        if role == "reward" and reward_state.has_state(owner):
            reward_state.register(settings.name or settings.default_name(), owner)
            self._stateful = owner if hasattr(owner, "load_state_dict") else None

    @abstractmethod
    def arguments(self, batch: Any, effects: Effects) -> dict[str, Any]:
        """Return new copies of all that the function may ask for. Its logging goes into `effects`."""

    def __call__(self, batch: Any) -> list[float | None]:
        return self.scores(self.call(batch), len(batch.rows))

    def call(self, batch: Any) -> Any:
        """Call the function on a batch, and return its result unchecked."""
        if self.is_async:
            return ask_together([self], batch)[0].accept()
        state = self._state()
        for tries in itertools.count(1):
            effects: Effects = []
            offered = self._offer(batch, effects)
            try:
                with time_limit(self._timeout):
                    value = self.call_with(offered)
                    value = list(value) if inspect.isgenerator(value) else value
            except Exception as error:
                time.sleep(self._recover(error, tries, state))
            else:
                break
        return Answer(value, effects).accept()

    async def ask(self, batch: Any) -> Answer:
        """Await an `async` function's answer to a batch."""
        state, tries = self._state(), 0
        while True:
            effects: Effects = []
            offered, limit, tries = self._offer(batch, effects), asyncio.timeout(self._timeout), tries + 1
            try:
                async with limit:
                    return Answer(await self.start(offered), effects)
            except Exception as error:
                if limit.expired():  # the cancellation has the stack at which the function was waiting
                    error = timed_out(self._timeout).with_traceback((error.__cause__ or error).__traceback__)
                await asyncio.sleep(self._recover(error, tries, state))

    def _offer(self, batch: Any, effects: Effects) -> dict[str, Any]:
        offered = self.arguments(batch, effects)
        if missing := self.missing_from(offered):
            raise RewardError(
                f"{batch.rows[0].where}: {self.title} takes '{missing[0]}', which is no column of this row "
                "or of the others in its batch; give every row the column, with null if it has no value"
            )
        return offered

    def _state(self) -> Any:
        if self._stateful is None or not self._retries:
            return None
        return copy.deepcopy(self._stateful.state_dict())

    def _recover(self, error: Exception, tries: int, state: Any) -> float:
        """Undo a failed try and return the seconds to wait before the next, or raise if it was the last."""
        if tries > self._retries:
            raise RewardError(
                f"{self.title} failed on try {tries} of {tries}: {first_line(error)}"
            ) from error
        if self._stateful is not None:
            self._stateful.load_state_dict(copy.deepcopy(state))
        pause = min(FIRST_PAUSE_SECONDS * 2.0 ** min(tries - 1, 30), _LONGEST_PAUSE_SECONDS)
        print(f"{self.title} failed ({first_line(error)}); trying again in {pause:g} s", file=sys.stderr)
        return pause


def ask_together(scorers: Sequence[UserScorer], batch: Any) -> list[Answer]:
    """Await several `async` functions at once. If any fails, the others are cancelled."""
    return _await_all([event_loop().create_task(scorer.ask(batch)) for scorer in scorers])


def ask_about_each(scorers: Sequence[UserScorer], batches: Mapping[int, Any]) -> list[list[Answer]]:
    """Await several `async` functions on all batches at once. A batch's key seeds their random draws."""
    tasks = []
    for (seed, batch), (number, scorer) in itertools.product(batches.items(), enumerate(scorers)):
        with keyed(randomness.seed_for(seed, number)):  # a task keeps the context that it was made in
            tasks.append(event_loop().create_task(scorer.ask(batch)))
    answers = iter(_await_all(tasks) if tasks else ())
    return [[next(answers) for _ in scorers] for _ in batches]


def _await_all(tasks: Sequence["asyncio.Task[Answer]"]) -> list[Answer]:
    try:
        return event_loop().run_until_complete(asyncio.gather(*tasks))
    finally:
        for task in tasks:
            task.cancel()
