"""A user's function, class or coroutine that scores samples."""

import asyncio
import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainer.data.rows import Row
from trainer.errors import InputError, RlkError
from trainer.spec import user_code
from trainer.spec.fields import CodeRef


class UserFunction:
    def __init__(self, ref: CodeRef, kwargs: Mapping[str, Any], role: str, sample: str) -> None:
        """`role` and `sample` are words for messages, such as "reward" and "completion"."""
        self.title, self._sample = f"the {role} '{ref.rpartition(':')[2]}'", sample
        found: Any = user_code.load(ref)
        if not callable(found):
            raise InputError(f"{ref} cannot be called")
        # A class is built once from the job's `kwargs`; a function gets them with each call.
        is_class = inspect.isclass(found)
        self._function: Callable[..., Any] = found(**kwargs) if is_class else found
        self._fixed = {} if is_class else dict(kwargs)
        self._parameters = inspect.signature(self._function).parameters

    def call_with(self, offered: Mapping[str, Any]) -> Any:
        """The function receives those of the arguments that it names, or all if it takes `**kwargs`."""
        takes_all = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())
        taken = {name: value for name, value in offered.items() if takes_all or name in self._parameters}
        result = self._function(**taken | self._fixed)
        return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result

    def scores(self, result: Any, count: int) -> list[float | None]:
        try:
            scores = [None if score is None else float(score) for score in result]
        except (TypeError, ValueError):
            raise RlkError(
                f"{self.title} returned {result!r:.80}; it must return a list "
                f"with a number or None for each {self._sample}"
            ) from None
        if len(scores) != count:
            raise RlkError(f"{self.title} returned {len(scores)} scores for {count} {self._sample}s")
        return scores


def columns_of(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """Copies, since a function that edits its arguments must not edit the data set."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [copy.deepcopy(row.get(name)) for row in rows] for name in names}


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since an async client stays bound to the loop that it first ran in."""
    return asyncio.new_event_loop()
