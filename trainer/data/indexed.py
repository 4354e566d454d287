"""Rows that are too many to hold, and are read again whenever they are needed.

Each function here takes a list or an `Indexed`, and keeps a list a list.
"""

import bisect
import heapq
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeVar

from trainer.data.images import Image, images_in

S = TypeVar("S")
T = TypeVar("T")

_PROBED = 256
_PIXELS_FOR_A_CHARACTER = 200


class Indexed(Sequence[T]):
    """A sequence that holds no items, and calls `get` with an item's number whenever it is read."""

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
    """Return the items with `change` applied to each."""
    if isinstance(items, Indexed):
        return Indexed(len(items), lambda number: change(items[number]))
    return list(map(change, items))


def picked(items: Sequence[T], numbers: Sequence[int]) -> Sequence[T]:
    """Return the items that have these numbers, in their order."""
    if isinstance(items, Indexed):
        kept = array("q", numbers)
        return Indexed(len(kept), lambda number: items[kept[number]])
    return [items[number] for number in numbers]


def joined(parts: Sequence[Sequence[T]]) -> Sequence[T]:
    """Return the items of all the parts as one sequence."""
    if any(isinstance(part, Indexed) for part in parts):
        return expanded(parts, len, lambda part: part)
    return [item for part in parts for item in part]


def expanded(items: Sequence[S], count: Callable[[S], int], make: Callable[[S], Sequence[T]]) -> Indexed[T]:
    """Return the sequences that `make` gives for the items, joined end to end and made on demand.

    `count` gives the length of an item's sequence without making it, and is called once for each item.
    """
    starts = array("q", accumulate(map(count, items), initial=0))

    def get(number: int) -> T:
        owner = bisect.bisect_right(starts, number) - 1
        return make(items[owner])[number - starts[owner]]

    return Indexed(starts[-1], get)


def largest(items: Sequence[T]) -> list[T]:
    """Return all of a list, or of an `Indexed` the few items that are likeliest to be too long."""
    return heapq.nlargest(_PROBED, items, likely_size) if isinstance(items, Indexed) else list(items)


def likely_size(item: Any) -> int:
    """Return an item's characters, counting an image as the text that takes about as many tokens."""
    images = set(images_in(item)) if Image.any_was_read else ()
    return len(str(item)) + sum(math.prod(each.size) for each in images) // _PIXELS_FOR_A_CHARACTER
