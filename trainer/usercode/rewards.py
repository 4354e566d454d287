"""Several sources of reward, weighted and summed, any of which may abstain."""

import asyncio
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.engine.method import RewardError
from trainer.usercode import runner
from trainer.usercode.function import Answer, UserScorer
from trainer.usercode.settings import RewardSettings, by_unique_names


@dataclass
class Scored:
    """One sample's reward, with each source's score and what the sources have logged."""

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
    """A batch of samples, with a row and a place for the scores of each."""

    rows: list[Row]
    scored: list[Scored]


B = TypeVar("B", bound=Scorable)
Scorer = Callable[[B], Sequence[float | None]]


class WeightedSum(Generic[B]):
    """A job's rewards. The `async` ones are awaited together, and the others are then called in order."""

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
        """Return the scores of a batch's samples."""
        return self.score_each({None: batch}) if batch.rows else []

    def score_each(self, batches: Mapping[Any, B]) -> list[Scored]:
        """Score each batch by itself, and join the results. A key other than None seeds its random draws."""
        answers = runner.run(self._await_all(batches), hosts_loop=True) if self._awaited else {}
        assert answers is not None
        for seed, batch in batches.items():
            if seed is not None:
                randomness.reseed(seed)
            for name, (weight, scorer) in self._sources.items():
                if name in self._awaited:
                    scores: Sequence[float | None] = self._awaited[name].scores(
                        answers[seed, name].accept(), len(batch.rows)
                    )
                else:
                    scores = scorer(batch)
                for row, scored, score in zip(batch.rows, batch.scored, scores, strict=True):
                    if score is not None and math.isinf(score):
                        raise RewardError(f"the reward '{name}' gave {score} for a sample of {row.where}")
                    scored.add(name, weight, score)
        return [scored for batch in batches.values() for scored in batch.scored]

    async def _await_all(self, batches: Mapping[Any, B]) -> dict[tuple[Any, str], Answer]:
        asked = {
            (seed, name): scorer.ask(batch, None if seed is None else randomness.seed_for(seed, number))
            for seed, batch in batches.items()
            for number, (name, scorer) in enumerate(self._awaited.items())
        }
        return dict(zip(asked, await asyncio.gather(*asked.values()), strict=True))


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if all are."""
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


def mean_of_each_source(scored: Sequence[Scored]) -> dict[str, float | None]:
    """Return the mean score of each source of reward, under its metric's name."""
    return {f"rewards/{name}": mean(entry.parts[name] for entry in scored) for name in scored[0].parts}
