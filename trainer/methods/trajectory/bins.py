"""Cut each column of numbers into tokens, and turn tokens back into numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Bins:
    """One column's. A column with tied values may have fewer bins than were asked for."""

    cuts: np.ndarray  # [bins - 1]: the least value of each bin but the first
    values: np.ndarray  # [bins]: what each token stands for

    def encode(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.cuts, numbers, side="right")


def fit(numbers: np.ndarray, count: int, binning: str, outlier: float | None = None) -> Bins:
    """An `outlier` below all other values, such as the termination penalty, gets a bin to itself."""
    ordered = np.sort(numbers).astype(np.float64)
    if outlier is not None and ordered[0] == np.float32(outlier) < ordered[-1]:
        others = ordered[ordered > ordered[0]]
        rest = fit(others, count - 1, binning)
        return Bins(np.insert(rest.cuts, 0, (outlier + others[0]) / 2), np.insert(rest.values, 0, outlier))
    if binning == "uniform" and ordered[0] < ordered[-1]:
        edges = np.linspace(ordered[0], ordered[-1], count + 1)
        return Bins(edges[1:-1], (edges[:-1] + edges[1:]) / 2)
    quantiles, times = np.unique(ordered[np.arange(count) * len(ordered) // count], return_counts=True)
    # A value that spans several quantiles has its bin to itself: the next one starts right above it.
    firsts = np.union1d(ordered.searchsorted(quantiles), ordered.searchsorted(quantiles[times > 1], "right"))
    firsts = firsts[firsts < len(ordered)]
    lows, highs = ordered[firsts], ordered[np.append(firsts[1:], len(ordered)) - 1]
    return Bins((highs[:-1] + lows[1:]) / 2, (lows + highs) / 2)


def encode(bins: Sequence[Bins], columns: Sequence[np.ndarray]) -> np.ndarray:
    """[rows, columns] tokens."""
    tokens = np.empty((len(columns[0]), len(columns)), np.int16)
    for place, (own, column) in enumerate(zip(bins, columns, strict=True)):
        tokens[:, place] = own.encode(column)
    return tokens
