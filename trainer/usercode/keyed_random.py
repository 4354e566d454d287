"""Give each call of a user's code its own copy of the global generators of `random` and `numpy.random`.

Calls overlap in an order that their timing decides, so they cannot share one generator and still repeat.
"""

import functools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

_GENERATORS: ContextVar[Callable[[type], Any] | None] = ContextVar("generators", default=None)


class _Keyed:
    """A function such as `random.choice`. Outside of `keyed`, it is the one that it has replaced."""

    def __init__(self, kind: type, name: str, original: Callable[..., Any]) -> None:
        self._kind, self._name, self._original = kind, name, original
        functools.update_wrapper(self, original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = _GENERATORS.get()
        return (getattr(own(self._kind), self._name) if own else self._original)(*args, **kwargs)


@functools.cache
def install() -> None:
    """Replace the modules' functions. That must come before a user's `from random import choice`."""
    for module, kind in ((random, random.Random), (np.random, np.random.RandomState)):
        for name in getattr(module, "__all__"):  # noqa: B009 (numpy's stubs leave it out)
            if hasattr(kind, name):
                setattr(module, name, _Keyed(kind, name, getattr(module, name)))


@contextmanager
def keyed(seed: int) -> Iterator[None]:
    """Let the present thread or asyncio task draw from generators that start at `seed`."""
    token = _GENERATORS.set(functools.cache(lambda kind: kind(seed % 2**32)))
    try:
        yield
    finally:
        _GENERATORS.reset(token)
