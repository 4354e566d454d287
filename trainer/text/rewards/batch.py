"""What a reward is given, and what it leaves behind."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trainer.data.rows import Row


@dataclass
class Scored:
    reward: float | None = None  # None if every source abstained
    parts: dict[str, float | None] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)  # from `log_extra`
    logged: list[tuple[str, float]] = field(default_factory=list)  # from `log_metric`


@dataclass
class Batch:
    """This rank's completions; a row is repeated for each of its own."""

    rows: list[Row]
    texts: list[str]
    ids: list[list[int]]
    steps_done: int
    steps: int
    separator: str = ""  # between a plain prompt and its completion, to read them as one text
    scored: list[Scored] = field(init=False)

    def __post_init__(self) -> None:
        self.scored = [Scored() for _ in self.rows]

    def part(self, numbers: Sequence[int]) -> "Batch":
        rows, texts, ids = self.rows, self.texts, self.ids
        return replace(
            self,
            rows=[rows[n] for n in numbers],
            texts=[texts[n] for n in numbers],
            ids=[ids[n] for n in numbers],
        )
