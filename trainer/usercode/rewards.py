"""Several sources of reward, weighted and summed, any of which may abstain."""

import asyncio
import copy
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.engine.journal import Journal
from trainer.engine.method import RewardError
from trainer.usercode import runner
from trainer.usercode.function import UserScorer
from trainer.usercode.recording import RECORDED_TYPES, RecordedCalls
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


# What a recorded source has said of a batch, as JSON: its `scores`, and `logged` and `extra` if it has any.
Verdict = dict[str, Any]


def verdict_of(scorer: Scorer[B], batch: B) -> Verdict:
    """Call a scorer, and return its scores and what it has logged. The batch stays as it was."""
    return _verdict(scorer(own := _unscored(batch)), own.scored)


def accept(verdict: Verdict, batch: Scorable) -> list[float | None]:
    """Add what a source has logged to a batch, and return its scores."""
    for scored, pairs in zip(batch.scored, verdict.get("logged", ()), strict=False):
        scored.logged += [(name, value) for name, value in pairs]
    for scored, columns in zip(batch.scored, verdict.get("extra", ()), strict=False):
        scored.extra |= columns
    return list(verdict["scores"])


def _unscored(batch: B) -> B:
    own = copy.copy(batch)
    own.scored = [Scored() for _ in batch.rows]
    return own


def _verdict(scores: Iterable[float | None], scored: Sequence[Scored]) -> Verdict:
    notes: Verdict = {"logged": [each.logged for each in scored], "extra": [each.extra for each in scored]}
    return {"scores": [None if score is None else float(score) for score in scores]} | {
        name: values for name, values in notes.items() if any(values)
    }


class WeightedSum(Generic[B]):
    """A job's rewards. The `async` ones are awaited together, and the others are then called in order.

    Those of the `RECORDED_TYPES` go through the journal, and a replay does not build them.
    """

    def __init__(
        self,
        settings: Sequence[RewardSettings],
        scorer_for: Callable[[Any], Scorer[B]],
        journal: Journal | None = None,
        request_of: Callable[[B], Any] = lambda batch: batch.rows,
    ) -> None:
        """`request_of` returns all of a batch that its scores may depend on."""
        named, self._journal = by_unique_names(settings), journal or Journal()
        self._weights, self._request_of = {name: entry.weight for name, entry in named.items()}, request_of
        self._recorded = {name for name, entry in named.items() if entry.type in RECORDED_TYPES}
        self._scorers = {
            name: scorer_for(entry)
            for name, entry in named.items()
            if not (self._journal.replays and name in self._recorded)
        }
        self._functions = {name: each for name, each in self._scorers.items() if isinstance(each, UserScorer)}
        self._awaited = {name: each for name, each in self._functions.items() if each.is_async}
        if any(each.has_state and each.takes_environments for each in self._functions.values()):
            self._journal.needs_live_environments = True

    @property
    def names(self) -> list[str]:
        """The names under which the sources are logged."""
        return list(self._weights)

    def score(self, batch: B, place: int = 0) -> list[Scored]:
        """Return the scores of a batch's samples. In the journal, `place` tells it from an equal batch."""
        return self.score_each({None: batch}, place) if batch.rows else []

    def score_each(self, batches: Mapping[Any, B], place: int = 0) -> list[Scored]:
        """Score each batch by itself, and join the results. A key other than None seeds its random draws."""
        calls = {
            seed: self._calls_for(batch, place if seed is None else seed) for seed, batch in batches.items()
        }
        verdicts = runner.run(self._await_all(batches, calls), hosts_loop=True) if self._awaited else {}
        assert verdicts is not None
        for seed, batch in batches.items():
            if seed is not None:
                randomness.reseed(seed)
            for name, weight in self._weights.items():
                if name in self._recorded:
                    scores = accept(verdicts.get((seed, name)) or self._call(name, batch, calls[seed]), batch)
                else:
                    scores = _finite(name, batch, self._scorers[name](batch))
                for scored, score in zip(batch.scored, scores, strict=True):
                    scored.add(name, weight, score)
            if own := calls[seed]:
                own.close(keeps_generators=seed is None)
        return [scored for batch in batches.values() for scored in batch.scored]

    def _calls_for(self, batch: B, place: int) -> RecordedCalls | None:
        if not (self._recorded and self._journal.is_kept):
            return None
        where = f"the {len(batch.rows)} samples that begin with one of {batch.rows[0].where}"
        is_whole = not any(self._is_always_called(name, batch) for name in self._functions)
        return RecordedCalls(self._journal, place, self._request_of(batch), where, is_whole=is_whole)

    def _is_always_called(self, name: str, batch: B) -> bool:
        """Say whether a source must see a batch: it keeps a state, or may read and change live instances."""
        function = self._functions.get(name)
        is_live = any(each is not None for each in _environments(function, batch))
        return function is not None and (function.has_state or is_live)

    def _find(self, name: str, batch: B, calls: RecordedCalls | None) -> Verdict | None:
        found: Verdict | None = (
            calls.find(name) if calls and not self._is_always_called(name, batch) else None
        )
        if not found and any(each is None for each in _environments(self._functions.get(name), batch)):
            raise self._journal.abandon(f"the reward '{name}' needs environments that were not made")
        return found

    def _call(self, name: str, batch: B, calls: RecordedCalls | None) -> Verdict:
        if verdict := self._find(name, batch, calls):
            return verdict
        record = calls and calls.recorder(name)
        verdict = verdict_of(lambda own: _finite(name, own, self._scorers[name](own)), batch)
        if record:
            record(verdict)
        return verdict

    async def _ask(self, name: str, batch: B, calls: RecordedCalls | None, seed: int | None) -> Verdict:
        if verdict := self._find(name, batch, calls):
            return verdict
        record, function, own = calls and calls.recorder(name), self._awaited[name], _unscored(batch)
        scores = function.scores((await function.ask(own, seed)).accept(), len(own.rows))
        verdict = _verdict(_finite(name, own, scores), own.scored)
        if record:
            record(verdict)
        return verdict

    async def _await_all(
        self, batches: Mapping[Any, B], calls: Mapping[Any, RecordedCalls | None]
    ) -> dict[tuple[Any, str], Verdict]:
        asked = {
            (seed, name): self._ask(
                name, batch, calls[seed], None if seed is None else randomness.seed_for(seed, number)
            )
            for seed, batch in batches.items()
            for number, name in enumerate(self._awaited)
        }
        return dict(zip(asked, await asyncio.gather(*asked.values()), strict=True))


def _environments(function: UserScorer | None, batch: Scorable) -> Sequence[Any]:
    """Return the instances that a function is given. One that the journal has stood in for is None."""
    return (getattr(batch, "environments", None) or ()) if function and function.takes_environments else ()


def _finite(name: str, batch: Scorable, scores: Sequence[float | None]) -> list[float | None]:
    for row, score in zip(batch.rows, scores, strict=True):
        if score is not None and math.isinf(score):
            raise RewardError(f"the reward '{name}' gave {score} for a sample of {row.where}")
    return list(scores)


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if all are."""
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


def mean_of_each_source(scored: Sequence[Scored]) -> dict[str, float | None]:
    """Return the mean score of each source of reward, under its metric's name."""
    names = dict.fromkeys(name for entry in scored for name in entry.parts)
    return {f"rewards/{name}": mean(entry.parts.get(name) for entry in scored) for name in names}
