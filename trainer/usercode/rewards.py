"""Several sources of reward, weighted and summed, any of which may abstain."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.engine.method import RewardError
from trainer.usercode.function import Answer, UserScorer, ask_about_each, ask_together
from trainer.usercode.settings import RewardSettings, by_unique_names


@dataclass
class Scored:
    reward: float | None = None  # None if every source that has a weight abstained
    parts: dict[str, float | None] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)  # from `log_extra`
    logged: list[tuple[str, float]] = field(default_factory=list)  # from `log_metric`
    weights: dict[str, float] = field(default_factory=dict, compare=False)  # of the parts
    is_truncated: bool = False  # whether a reward model has read only the end of its text

    def add(self, name: str, weight: float, score: float | None) -> None:
        """Add one source's score. With None or NaN, the source abstains."""
        self.weights[name] = weight
        self.parts[name] = None if score is None or math.isnan(score) else score
        # A source of weight 0 is only logged, so it does not make a completion count as scored.
        counted = [name for name, weight in self.weights.items() if weight] or self.weights
        self.reward = None
        for each in counted:
            if (part := self.parts[each]) is not None:
                self.reward = (self.reward or 0.0) + self.weights[each] * part


class Scorable(Protocol):
    rows: list[Row]
    scored: list[Scored]


B = TypeVar("B", bound=Scorable)
Scorer = Callable[[B], Sequence[float | None]]


class WeightedSum(Generic[B]):
    def __init__(
        self,
        settings: Sequence[RewardSettings],
        scorer_for: Callable[[Any], Scorer[B]],
    ) -> None:
        named = by_unique_names(settings)
        self._sources = {name: (entry.weight, scorer_for(entry)) for name, entry in named.items()}
        self._awaited = {
            name: scorer
            for name, (_, scorer) in self._sources.items()
            if isinstance(scorer, UserScorer) and scorer.is_async
        }

    @property
    def names(self) -> list[str]:
        """The names under which the sources are logged."""
        return list(self._sources)

    def score(self, batch: B) -> list[Scored]:
        return self._score(batch, ()) if batch.rows else []

    def score_each(self, batches: Mapping[int, B]) -> list[Scored]:
        """Score each batch by itself, with its key as the seed of any random draws, and join the results."""
        scored = []
        answers = ask_about_each([*self._awaited.values()], batches)
        for (seed, batch), own in zip(batches.items(), answers, strict=True):
            randomness.reseed(seed)
            scored += self._score(batch, own)
        return scored

    def _score(self, batch: B, answers: Sequence[Answer]) -> list[Scored]:
        for name, weight, scores in self._scores(batch, answers):
            for row, scored, score in zip(batch.rows, batch.scored, scores, strict=True):
                if score is not None and math.isinf(score):
                    raise RewardError(f"the reward '{name}' gave {score} for a sample of {row.where}")
                scored.add(name, weight, score)
        return batch.scored

    def _scores(
        self, batch: B, answers: Sequence[Answer]
    ) -> Iterator[tuple[str, float, Sequence[float | None]]]:
        """Yield each source's name, weight and scores, in order.

        The `async` ones are awaited together, unless their `answers` are given.
        """
        awaited = self._awaited
        for name, (weight, scorer) in self._sources.items():
            if name in awaited:
                answers = answers or ask_together([*awaited.values()], batch)
                answer = answers[list(awaited).index(name)]
                yield name, weight, awaited[name].scores(answer.accept(), len(batch.rows))
            else:
                yield name, weight, scorer(batch)


def mean(values: Iterable[float | None]) -> float | None:
    """Of the values that are there."""
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


def mean_of_each_source(scored: Sequence[Scored]) -> dict[str, float | None]:
    return {f"rewards/{name}": mean(entry.parts[name] for entry in scored) for name in scored[0].parts}
