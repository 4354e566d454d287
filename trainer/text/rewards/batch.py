"""What a reward is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trainer.data.rows import Row
from trainer.text.config.prompts import Message
from trainer.text.data.reasoning import split_reasoning
from trainer.usercode.rewards import Scored

_FOR_EACH_COMPLETION = ("rows", "texts", "ids", "messages", "lengths", "environments", "cues")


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
