"""An evaluation's scores row by row, and the paired comparison of two models' scores on the same rows."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from more_itertools import chunked, powerset

from trainer.runs.records import Record

CONFIDENCE = 0.95
_SUBSETS = 10_000
_DIGITS = 12  # beyond these, a difference of two means is rounding


@dataclass(frozen=True)
class ScoredRow:
    """The samples of one row of an evaluation."""

    samples: Sequence[Record]

    @classmethod
    def all_of(cls, samples: Sequence[Record], each: int) -> list["ScoredRow"]:
        """Group an evaluation's samples by their place, since two rows may have the same prompt."""
        return list(map(cls, chunked(samples, each, strict=True)))

    def scores(self, reward: str | None) -> list[float]:
        """Return what one reward, or with None their weighted sum, gave the samples that it scored."""
        found = (
            each.get("rewards", {}).get(reward) if reward else each.get("reward") for each in self.samples
        )
        return [score for score in found if score is not None]

    def mean(self, reward: str | None) -> float | None:
        """Return the mean of `scores`, or None if no sample has one."""
        return statistics.fmean(scores) if (scores := self.scores(reward)) else None

    def passed(self, reward: str | None, threshold: float) -> int:
        """Count the samples that pass. One without a score does not."""
        return sum(score >= threshold for score in self.scores(reward))


@dataclass(frozen=True)
class PairedScores:
    """Two models' mean scores on the same rows, with a confidence interval for the second less the first."""

    rows: int
    first: float
    second: float
    low: float  # infinite if there are too few rows
    high: float

    @classmethod
    def of(cls, pairs: Sequence[tuple[float, float]]) -> "PairedScores":
        """Compare the two scores of each row."""
        first, second = zip(*pairs, strict=True)
        low, high = paired_interval([difference(*pair) for pair in pairs])
        return cls(len(pairs), statistics.fmean(first), statistics.fmean(second), low, high)

    @property
    def better(self) -> Literal["first", "second"] | None:
        """Which of the two scores better, or None if the interval holds 0."""
        return "second" if self.low > 0 else "first" if self.high < 0 else None


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Return the share of all subsets of k out of a row's `samples` that hold one of those that `passed`.

    This is the estimator of Chen et al. (2021).
    """
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def difference(first: float, second: float) -> float:
    """Return the second score less the first, which is 0 if they differ by rounding alone."""
    return round(second - first, _DIGITS)


def paired_interval(differences: Sequence[float]) -> tuple[float, float]:
    """Return the confidence interval for the mean of paired differences that a permutation test gives.

    It holds each value that a test with random signs does not reject, and its ends are quantiles of the
    means of random subsets. Unlike a t interval or a bootstrap, it finds nothing in a few changed rows.
    """
    values, generator = np.array(differences, dtype=float), np.random.default_rng(0)
    subsets: Iterable[np.ndarray]
    if len(values) <= math.log2(_SUBSETS):
        subsets = map(np.array, powerset(differences))
    else:
        subsets = (values[generator.random(len(values)) < 0.5] for _ in range(_SUBSETS - 1))
    means = sorted(round(float(each.mean()), _DIGITS) for each in subsets if len(each))
    # The empty subset stands for the signs as they are, and lies beyond both ends.
    outside = math.floor((len(means) + 1) * (1 - CONFIDENCE) / 2)
    return (means[outside - 1], means[-outside]) if outside else (-math.inf, math.inf)
