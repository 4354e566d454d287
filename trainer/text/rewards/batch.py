"""What a reward is given, and how a user's function is called with it, as TRL calls one."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from trainer.data.images import Image, map_images
from trainer.data.rows import Row
from trainer.text.config.images import COLUMNS as IMAGE_COLUMNS
from trainer.text.config.prompts import Message, is_chat
from trainer.text.data.reasoning import split_reasoning
from trainer.usercode.function import Effects, UserScorer, columns_of
from trainer.usercode.rewards import Scored
from trainer.usercode.settings import PythonSettings

_FOR_EACH_COMPLETION = ("rows", "texts", "ids", "messages", "lengths", "environments", "cues", "groups")


@dataclass
class RewardBatch:
    """The completions that a reward scores. A row is repeated for each of its completions."""

    rows: list[Row]
    texts: list[str]
    ids: list[list[int]]
    steps_done: int
    steps: int
    separator: str = ""  # between a plain prompt and its completion, to read them as one text
    # With tools: each completion's messages, how many of its tokens were sampled, and its environment.
    messages: list[list[Message]] | None = None
    lengths: list[int] | None = None
    environments: list[Any] | None = None
    cues: list[str] | None = None  # the end of each prompt, which may have opened the reasoning
    groups: list[int] | None = None  # the number of each one's prompt; two groups may have the same row
    scored: list[Scored] = field(init=False)

    def __post_init__(self) -> None:
        self.scored = [Scored() for _ in self.rows]

    @property
    def answers(self) -> list[str]:
        """Each completion without its reasoning. One whose reasoning never ends has an empty answer."""
        cues = self.cues or [""] * len(self.texts)
        return [split_reasoning(text, cue).rest for text, cue in zip(self.texts, cues, strict=True)]

    def part(self, numbers: Sequence[int]) -> "RewardBatch":
        """Return the completions with these numbers as a batch, which shares their `scored`."""
        columns = {name: getattr(self, name) for name in _FOR_EACH_COMPLETION}
        parts: Any = {name: [own[n] for n in numbers] for name, own in columns.items() if own is not None}
        part = replace(self, **parts)
        part.scored = [self.scored[n] for n in numbers]
        return part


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

    columns, opened = columns_of(batch.rows), cache(Image.open)
    columns |= {name: map_images(columns[name], opened) for name in IMAGE_COLUMNS if name in columns}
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
