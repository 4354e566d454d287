"""An evaluation's scores row by row, and the paired comparison of two models' scores on the same rows."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from more_itertools import chunked

from trainer.runs.records import Record

CONFIDENCE = 0.95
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
    """Two models' mean scores on the same rows, and how sure the difference of the second to the first is."""

    rows: int
    first: float
    second: float
    interval: tuple[float, float] | None  # the paired t interval; a single row has none
    p_value: float  # of the paired permutation test

    @classmethod
    def of(cls, pairs: Sequence[tuple[float, float]]) -> "PairedScores":
        """Compare the two scores of each row."""
        first, second = map(statistics.fmean, zip(*pairs, strict=True))
        differences = [difference(*pair) for pair in pairs]
        return cls(len(pairs), first, second, _t_interval(differences), _p_value(differences))

    @property
    def excludes_zero(self) -> bool:
        """Whether the whole interval lies on one side of 0."""
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)

    @property
    def better(self) -> Literal["first", "second"] | None:
        """Which of the two scores better, or None if chance explains the difference.

        The permutation test must agree, since a t interval is too narrow when only a few rows have changed.

        That test needs at least six rows that have changed.
        """
        if not (self.excludes_zero and self.p_value < 1 - CONFIDENCE):
            return None
        return "second" if self.second > self.first else "first"


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Return the share of all subsets of k out of a row's `samples` that hold one of those that `passed`.

    This is the estimator of Chen et al. (2021).
    """
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def difference(first: float, second: float) -> float:
    """Return the second score less the first, which is 0 if they differ by rounding alone."""
    return round(second - first, _DIGITS)


def _t_interval(differences: Sequence[float]) -> tuple[float, float] | None:
    from scipy import stats  # slow to import, and training does not need it

    if len(differences) < 2:
        return None
    if len(set(differences)) == 1:  # scipy has no interval for a variance of 0
        return differences[0], differences[0]
    low, high = stats.ttest_1samp(differences, 0).confidence_interval(CONFIDENCE)
    return float(low), float(high)


def _p_value(differences: Sequence[float]) -> float:
    """Return how often random signs give a sum as far from 0. It is exact for up to 13 rows that changed."""
    import numpy as np
    from scipy import stats

    if len(changed := list(filter(None, differences))) < 2:
        return 1.0
    return float(
        stats.permutation_test([changed], np.sum, permutation_type="samples", batch=256, rng=0).pvalue
    )
