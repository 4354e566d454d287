"""A user's function, coroutine, class or factory that scores samples, with retries and a saved state."""

import asyncio
import copy
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

from more_itertools import split_when

from trainer.data.rows import Row
from trainer.engine.checkpoint import reward_state
from trainer.engine.method import RewardError
from trainer.errors import InputError, first_line
from trainer.usercode import loading, runner
from trainer.usercode.settings import PythonSettings
from trainer.usercode.source import OWN_ARGUMENTS

FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0

# What a call has logged. It is applied later, so that neither a failed try nor timing leaves a trace.
Effects = list[Callable[[], None]]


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


class UserScorer(ABC):
    """This scores batches with a user's function. A subclass says which arguments a batch gives."""

    def __init__(self, settings: PythonSettings, role: str, sample: str) -> None:
        """Load the function. `role` and `sample` are words for messages, such as "reward" and "image"."""
        ref, kwargs = settings.function, settings.kwargs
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
        self._retries, self._timeout = settings.retries, settings.timeout_seconds
        self._stateful: Any = None
        owner = getattr(self._function, "__self__", self._function)  # a method's state is its object's
        self.has_state = role == "reward" and reward_state.has_state(owner)
        self.takes_environments = bool(named_by(self._parameters, {"environments": None}))
        if self.has_state:
            reward_state.register(settings.name or settings.default_name(), owner)
            self._stateful = owner if hasattr(owner, "load_state_dict") else None
        # A metric is one figure of the whole split, and a state follows the calls that it has seen.
        self._retries_parts = role == "reward" and self._stateful is None

    @abstractmethod
    def arguments(self, batch: Any, effects: Effects) -> dict[str, Any]:
        """Return new copies of all that the function may ask for. Its logging goes into `effects`."""

    def __call__(self, batch: Any) -> list[float | None]:
        return self.scores(self.call(batch), len(batch.rows))

    def call(self, batch: Any) -> Any:
        """Call the function on a batch, and return its result unchecked."""
        answer = runner.run(self.ask(batch), hosts_loop=self.is_async)
        assert answer is not None
        return answer.accept()

    async def ask(
        self, batch: Any, seed: int | None = None, tries: int = 1, columns: Iterable[str] = ()
    ) -> Answer:
        """Return the function's answer to a batch, and try again what fails. `seed` keys its random draws.

        After an error other than a timeout, each group is tried by itself. A group is never split, since a
        function may rank its members, unless it says which have failed. A part keeps its batch's `columns`.
        """
        state, effects, count = self._state(), Effects(), len(batch.rows)
        offered = {name: [None] * count for name in columns} | self.arguments(batch, effects)
        self._check_arguments(offered, batch.rows[0])
        try:
            value = await runner.call(partial(self._start, offered), seed, self._timeout)
        except runner.CallError as failure:
            error, value, effects = failure.error, [None] * count, []
            parts = list(split_when(range(count), lambda a, b: batch.rows[a].where != batch.rows[b].where))
        else:
            items = value if isinstance(value, list) and len(value) == count else []
            if not (failed := [n for n, each in enumerate(items) if isinstance(each, Exception)]):
                return Answer(value, effects)
            error, value, parts = items[failed[0]], list(items), [failed]
        await asyncio.sleep(self._recover(error, tries, state))
        if not (self._retries_parts and hasattr(batch, "part")) or isinstance(error, TimeoutError):
            return await asyncio.create_task(self.ask(batch, seed, tries + 1))
        again = (self.ask(batch.part(each), seed, tries + 1, offered) for each in parts)
        answers = await asyncio.gather(*again) if self.is_async else [await each for each in again]
        for numbers, answer in zip(parts, answers, strict=True):
            effects += answer.effects
            for number, score in zip(numbers, self.scores(answer.value, len(numbers)), strict=True):
                value[number] = score
        return Answer(value, effects)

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

    def _check_arguments(self, offered: Mapping[str, Any], row: Row) -> None:
        """Raise if the function needs an argument that it is not offered, and has no decorator to give it."""
        required = [] if hasattr(self._function, "__wrapped__") else _required(self._parameters)
        if missing := [name for name in required if name not in {*offered, *self._fixed}]:
            raise RewardError(
                f"{row.where}: {self.title} takes '{missing[0]}', which is no column of this row "
                "or of the others in its batch; give every row the column, with null if it has no value"
            )

    def _start(self, offered: Mapping[str, Any]) -> Any:
        value = self._function(**named_by(self._parameters, offered) | self._fixed)
        return list(value) if inspect.isgenerator(value) else value

    def _state(self) -> Any:
        if self._stateful is None or not self._retries:
            return None
        return copy.deepcopy(self._stateful.state_dict())

    def _recover(self, error: BaseException, tries: int, state: Any) -> float:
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


def named_by(parameters: Mapping[str, inspect.Parameter], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the offered arguments that a function names, or all of them if it takes `**kwargs`."""
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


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
    """Return the rows' columns as copies, so that a function that edits them leaves the data set alone."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [copy.deepcopy(row.get(name)) for row in rows] for name in names}
