"""Run a user's code under a time limit: sync code in a thread, and coroutines on the run's event loop."""

import asyncio
import ctypes
import functools
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from queue import SimpleQueue
from typing import Any, Protocol, Self

from trainer.usercode.keyed_random import keyed

_AGAIN_SECONDS = 1.0
_GRACE_SECONDS = 5.0


class _Alarm(BaseException):
    """The time is up. It is not an `Exception`, so that the function's own handlers let it through."""


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise `TimeoutError`, with the stack of the block at that moment, once it has run for `seconds`.

    It takes a signal to end the block, since a thread cannot be ended and would run beside the next try.
    """
    if seconds is None:
        yield
        return
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("timeout_seconds needs the main thread, or an `async` function")

    def ring(number: int, frame: object) -> None:
        raise _Alarm

    start, handler = time.monotonic(), signal.signal(signal.SIGALRM, ring)
    # It rings again, since the function's clean-up may wait for the very thing that hangs.
    outer, interval = signal.setitimer(signal.ITIMER_REAL, seconds, _AGAIN_SECONDS)
    try:
        yield
    except _Alarm as alarm:
        raise timed_out(seconds).with_traceback(alarm.__traceback__) from None
    finally:
        left = outer and max(outer - (time.monotonic() - start), 0.001)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, left, interval)


def timed_out(seconds: float | None) -> TimeoutError:
    """Return the error of a call that has used up its time."""
    return TimeoutError(f"no answer within {seconds:g} seconds (timeout_seconds)")


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """Return the one loop of the run, since an async client stays bound to the loop that it first ran in."""
    return asyncio.new_event_loop()


class OverdueError(Exception):
    """A call has used up its time. Unlike a `TimeoutError`, this cannot come from the user's own code."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"No answer within {seconds:g} seconds.")


class _Interrupt(BaseException):
    """This ends a thread whose call was given up. A tool's `except Exception` lets it through."""


class Worker(Protocol):
    """The place where one rollout's sync code runs, one call after another."""

    def call(self, function: Callable[[], Any], seed: int, seconds: float | None) -> Any:
        """Return a function's result, or raise its error or `OverdueError`. `seed` keys its random draws."""

    def close(self) -> None:
        """Give back what the worker holds."""


class MainThread:
    """A `Worker` that calls a function on the spot, and interrupts it with a signal."""

    def call(self, function: Callable[[], Any], seed: int, seconds: float | None) -> Any:
        outcome: Future[Any] = Future()
        with suppress(TimeoutError), time_limit(seconds):
            _settle(outcome, function, seed)
        if not outcome.done():
            raise OverdueError(seconds or 0)
        return outcome.result()

    def close(self) -> None:
        pass


class OwnThread:
    """A `Worker` with one thread for all its calls, since objects such as sqlite3's belong to a thread.

    It is a daemon, unlike those of `ThreadPoolExecutor`, so that a call that hangs cannot block the exit.
    """

    def __init__(self, turns: AbstractContextManager[Any]) -> None:
        """Each call runs inside `turns`, which may be a lock that all workers share."""
        self._turns = turns
        self._running: tuple[threading.Thread, SimpleQueue[Callable[[], None] | None]] | None = None

    def call(self, function: Callable[[], Any], seed: int, seconds: float | None) -> Any:
        if self._running is None:
            calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
            self._running = threading.Thread(target=_serve, args=(calls,), name="tool", daemon=True), calls
            self._running[0].start()
        (thread, calls), outcome = self._running, Future[Any]()
        with self._turns:
            calls.put(lambda: _settle(outcome, function, seed))
            if not wait([outcome], seconds).done:
                _interrupt(thread)
                self.close()
                raise OverdueError(seconds or 0)
        return outcome.result()

    def close(self) -> None:
        running, self._running = self._running, None
        if running:
            running[1].put(None)


class BackgroundLoop:
    """While this is entered, a thread runs the event loop on which async rewards run at other times."""

    def __enter__(self) -> Self:
        self._loop, self._pending = event_loop(), set[Future[Any]]()
        self._begun_at: dict[Future[Any], list[float]] = {}
        self._last_beginning = time.monotonic()
        self._thread = threading.Thread(target=self._loop.run_forever, name="async tools", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        for future in list(self._pending):
            future.cancel()
        self._loop.call_soon_threadsafe(self._loop.call_soon, self._loop.stop)
        self._thread.join(_GRACE_SECONDS)
        if self._thread.is_alive():  # a coroutine blocks without awaiting, so the loop is lost
            _interrupt(self._thread)
            event_loop.cache_clear()

    def start(self, awaitable: Awaitable[Any], seed: int) -> Future[Any]:
        """Begin to await something, whose random draws `seed` keys."""

        times = [time.monotonic()]  # when it was handed over, and then when it began

        async def run() -> Any:
            self._last_beginning = time.monotonic()
            times.append(self._last_beginning)
            try:
                with keyed(seed):
                    return await awaitable
            except (Exception, asyncio.CancelledError, GeneratorExit, _Interrupt):
                raise
            except BaseException as error:  # at `SystemExit`, asyncio would end the loop
                raise _exited(error) from error

        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        self._pending.add(future)
        self._begun_at[future] = times
        future.add_done_callback(self._pending.discard)
        return future

    def result(self, future: Future[Any], seconds: float) -> Any:
        """Return what a started call gives, or raise `OverdueError` once it has had `seconds`.

        A coroutine that blocks holds up those behind it. Their time does not count while that queue moves.
        """
        times = self._begun_at.pop(future)
        while not future.done():
            since = times[1] if len(times) > 1 else max(times[0], self._last_beginning)
            if (left := since + seconds - time.monotonic()) <= 0 and future.cancel():
                raise OverdueError(seconds)
            wait([future], max(0.0, left))
        return future.result()


def _settle(outcome: Future[Any], function: Callable[[], Any], seed: int) -> None:
    try:
        with keyed(seed):
            outcome.set_result(function())
    except Exception as error:
        outcome.set_exception(error)
    except (_Interrupt, _Alarm):
        raise
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and _may_be_ctrl_c():
            raise
        outcome.set_exception(_exited(error))


def _may_be_ctrl_c() -> bool:
    """A rank has its own handler for that signal, so there the tool itself has raised the exception."""
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def _exited(error: BaseException) -> RuntimeError:
    return RuntimeError(f"The tool ended with {error!r}.")


def _serve(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    with suppress(_Interrupt):
        while call := calls.get():
            call()
            del call  # it holds the environment


def _interrupt(thread: threading.Thread) -> None:
    """Raise in a thread once it runs Python again. An endless loop would slow all others through the GIL."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Interrupt)
    )
