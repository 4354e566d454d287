"""A user's function as a reward or a metric, called as TRL calls it."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from trainer.text.config.prompts import is_chat
from trainer.text.rewards.batch import RewardBatch
from trainer.usercode.function import Effects, UserScorer, columns_of
from trainer.usercode.settings import PythonSettings


class PythonFunction(UserScorer):
    """A user's function as a reward or a metric, which gets the keyword arguments that TRL passes."""

    def __init__(self, settings: PythonSettings, role: str = "reward") -> None:
        super().__init__(settings, role, "completion")

    def arguments(self, batch: RewardBatch, effects: Effects) -> dict[str, Any]:
        return _arguments(batch, effects)


def _arguments(batch: RewardBatch, effects: Effects) -> dict[str, Any]:
    def log_metric(name: str, value: float) -> None:
        if math.isfinite(value):
            effects.append(partial(batch.scored[0].logged.append, (name, float(value))))

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for scored, value in zip(batch.scored, values, strict=True):
            effects.append(partial(scored.extra.update, {column: value}))

    columns = columns_of(batch.rows)
    columns.pop("completion", None)
    chat = is_chat(batch.rows[0])
    prompts = columns.pop("prompt")
    replies = [[{"role": "assistant", "content": text}] if chat else text for text in batch.texts]
    if batch.environments is not None:
        columns["environments"] = list(batch.environments)
    return columns | {
        "prompts": prompts,
        "completions": copy.deepcopy(batch.messages) or replies,
        "completion_ids": [list(ids) for ids in batch.ids],
        "trainer_state": SimpleNamespace(global_step=batch.steps_done, max_steps=batch.steps),
        "log_metric": log_metric,
        "log_extra": log_extra,
    }
