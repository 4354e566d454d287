"""A user's function as a reward or a metric, called as TRL calls it."""

import asyncio
import copy
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from trainer.errors import InputError, RlkError
from trainer.spec import user_code
from trainer.text.prompts import is_chat
from trainer.text.rewards.batch import Batch
from trainer.text.score_settings import PythonSettings


class PythonFunction:
    def __init__(self, settings: PythonSettings, role: str = "reward") -> None:
        self.title = f"the {role} '{settings.default_name()}'"
        found: Any = user_code.load(settings.function)
        if not callable(found):
            raise InputError(f"{settings.function} cannot be called")
        # A class is built once from the job's `kwargs`; a function gets them with each call.
        is_class = inspect.isclass(found)
        self._function: Callable[..., Any] = found(**settings.kwargs) if is_class else found
        self._fixed = {} if is_class else settings.kwargs
        self._parameters = inspect.signature(self._function).parameters

    def __call__(self, batch: Batch) -> list[float | None]:
        return self.scores(self.call(batch), batch)

    def call(self, batch: Batch) -> Any:
        result = self._function(**self._accepted(_arguments(batch) | self._fixed))
        return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result

    def scores(self, result: Any, batch: Batch) -> list[float | None]:
        try:
            scores = [None if score is None else float(score) for score in result]
        except (TypeError, ValueError):
            raise RlkError(
                f"{self.title} returned {result!r:.80}; it must return a list "
                "with a number or None for each completion"
            ) from None
        if len(scores) != len(batch.rows):
            raise RlkError(f"{self.title} returned {len(scores)} scores for {len(batch.rows)} completions")
        return scores

    def _accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values()):
            return arguments
        return {
            name: value
            for name, value in arguments.items()
            if name in self._parameters or name in self._fixed
        }


def _arguments(batch: Batch) -> dict[str, Any]:
    def log_metric(name: str, value: float) -> None:
        if math.isfinite(value):
            batch.scored[0].logged.append((name, float(value)))

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for scored, value in zip(batch.scored, values, strict=True):
            scored.extra[column] = value

    # Copies, since a function that edits its arguments must not edit the data set.
    names = dict.fromkeys(
        name for row in batch.rows for name in row if name not in ("completion", "completion_ids")
    )
    columns = {name: [copy.deepcopy(row.get(name)) for row in batch.rows] for name in names}
    chat = is_chat(batch.rows[0])
    prompts = columns.pop("prompt")
    return columns | {
        "prompts": prompts,
        "completions": [[{"role": "assistant", "content": text}] if chat else text for text in batch.texts],
        "completion_ids": [list(ids) for ids in batch.ids],
        "trainer_state": SimpleNamespace(global_step=batch.steps_done, max_steps=batch.steps),
        "log_metric": log_metric,
        "log_extra": log_extra,
    }


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since an async client stays bound to the loop that it first ran in."""
    return asyncio.new_event_loop()
