"""Rows that are too many to hold, and are read again whenever they are needed.

Each function here takes a list or an `Indexed`, and keeps a list a list.
"""

import bisect
import heapq
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeVar

S = TypeVar("S")
T = TypeVar("T")

_PROBED = 256


class Indexed(Sequence[T]):
    def __init__(self, length: int, get: Callable[[int], T]) -> None:
        self._numbers, self._get = range(length), get

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, at: Any) -> Any:
        return (
            list(map(self._get, self._numbers[at])) if isinstance(at, slice) else self._get(self._numbers[at])
        )

    def __iter__(self) -> Iterator[T]:
        return map(self._get, self._numbers)


def mapped(items: Sequence[S], change: Callable[[S], T]) -> Sequence[T]:
    if isinstance(items, Indexed):
        return Indexed(len(items), lambda number: change(items[number]))
    return list(map(change, items))


def picked(items: Sequence[T], numbers: Sequence[int]) -> Sequence[T]:
    if isinstance(items, Indexed):
        kept = array("q", numbers)
        return Indexed(len(kept), lambda number: items[kept[number]])
    return [items[number] for number in numbers]


def joined(parts: Sequence[Sequence[T]]) -> Sequence[T]:
    if any(isinstance(part, Indexed) for part in parts):
        return expanded(parts, len, lambda part: part)
    return [item for part in parts for item in part]


def expanded(items: Sequence[S], count: Callable[[S], int], make: Callable[[S], Sequence[T]]) -> Indexed[T]:
    """What `make` gives for each item, end to end. `count` says how many that is, and is called once each."""
    starts = array("q", accumulate(map(count, items), initial=0))

    def get(number: int) -> T:
        owner = bisect.bisect_right(starts, number) - 1
        return make(items[owner])[number - starts[owner]]

    return Indexed(starts[-1], get)


def largest(items: Sequence[T]) -> list[T]:
    """All of a list; otherwise those few that are likeliest to be too long for a model."""
    return (
        heapq.nlargest(_PROBED, items, lambda item: len(str(item)))
        if isinstance(items, Indexed)
        else list(items)
    )
