"""Keep one call of a user's code apart from the others: its random numbers, and the processes that it starts.

Calls overlap in an order that their timing decides, so they cannot share one generator and still repeat.
"""

import concurrent.futures
import functools
import multiprocessing.process
import random
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import psutil

_GENERATORS: ContextVar[Callable[[type], Any] | None] = ContextVar("generators", default=None)
_PROCESSES: ContextVar[list[psutil.Process] | None] = ContextVar("processes", default=None)


class _Keyed:
    """A function such as `random.choice`. Outside of a call with a seed, it is the one that it replaces."""

    def __init__(self, kind: type, name: str, original: Callable[..., Any]) -> None:
        self._kind, self._name, self._original = kind, name, original
        functools.update_wrapper(self, original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = _GENERATORS.get()
        return (getattr(own(self._kind), self._name) if own else self._original)(*args, **kwargs)


@functools.cache
def key_random_functions() -> None:
    """Replace the functions of `random` and `numpy.random`, before a user's `from random import choice`."""
    for module, kind in ((random, random.Random), (np.random, np.random.RandomState)):
        for name in getattr(module, "__all__"):  # noqa: B009 (numpy's stubs leave it out)
            if hasattr(kind, name):
                setattr(module, name, _Keyed(kind, name, getattr(module, name)))


@functools.cache
def _track_processes() -> None:
    """Have the standard library's two ways of starting a process note it for the call that is running."""

    def noting(start: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(start)
        def started(process: Any, *args: Any, **kwargs: Any) -> None:
            start(process, *args, **kwargs)
            if (processes := _PROCESSES.get()) is not None:
                with suppress(psutil.Error):
                    processes.append(psutil.Process(process.pid))

        return started

    for owner, name in ((subprocess.Popen, "__init__"), (multiprocessing.process.BaseProcess, "start")):
        setattr(owner, name, noting(getattr(owner, name)))

    # A pool starts its workers in whichever call first uses it. They belong to the call that made it, if any.
    pool: Any = concurrent.futures.ProcessPoolExecutor
    make, submit = pool.__init__, pool.submit

    @functools.wraps(make)
    def made(self: Any, *args: Any, **kwargs: Any) -> None:
        make(self, *args, **kwargs)
        self._rlk_processes = _PROCESSES.get()

    @functools.wraps(submit)
    def submitted(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        token = _PROCESSES.set(getattr(self, "_rlk_processes", None))
        try:
            return submit(self, *args, **kwargs)
        finally:
            _PROCESSES.reset(token)

    pool.__init__, pool.submit = made, submitted


@contextmanager
def isolated(seed: int | None, processes: list[psutil.Process]) -> Iterator[None]:
    """Give the present thread or task generators that start at `seed`, and list the processes it starts."""
    _track_processes()
    generators = None if seed is None else functools.cache(lambda kind: kind(seed % 2**32))
    tokens = _GENERATORS.set(generators), _PROCESSES.set(processes)
    try:
        yield
    finally:
        _GENERATORS.reset(tokens[0])
        _PROCESSES.reset(tokens[1])


def kill(processes: list[psutil.Process]) -> None:
    """Kill processes with all their descendants, which must be found first, while they have a parent."""
    doomed = list(processes)
    for process in processes:
        with suppress(psutil.Error):
            doomed += process.children(recursive=True)
    for process in doomed:
        with suppress(psutil.Error):
            process.kill()
