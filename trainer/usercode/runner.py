"""Call users' functions under a time limit. Rewards, tools and environments all go through `call`.

rlk's own coroutines, such as rollouts, await those calls inside `run`.

- A user's coroutine runs on the one `event_loop` of the run. That has a thread of its own, so that tools
  work while the model decodes. Rewards borrow it for the main thread.
- A plain function runs in the thread that has called `run`, as it does in TRL, or else in a `Worker`. No
  loop is running there meanwhile, so it may start one.
"""

import asyncio
import ctypes
import functools
import inspect
import signal
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar, copy_context
from queue import SimpleQueue
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import psutil

from trainer.usercode import isolation

T = TypeVar("T")

_POLL_SECONDS = 0.05  # how soon `run` hears a request to stop
_GRACE_SECONDS = 1.0  # for an interrupted call to end
# The plain functions that wait for `run` to call them.
_WAITING: ContextVar[deque[Callable[[], None]]] = ContextVar("waiting")


class CallError(Exception):
    """A user's function has raised `error`. Any other exception that comes out of `call` is rlk's own."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error


class OverdueError(CallError):
    """A call has used up its time. Its `error` has the stack at which it was interrupted."""


class _Interrupt(BaseException):
    """This ends a call that is given up. A function's own `except Exception` lets it through."""


def run(
    main: Coroutine[Any, Any, T], should_stop: Callable[[], bool] = lambda: False, *, hosts_loop: bool = False
) -> T | None:
    """Run one of rlk's coroutines in this thread, and return its result, or None if told to stop first.

    With `hosts_loop`, users' coroutines run in this thread too. They may then set signal handlers, but one
    that blocks cannot be interrupted.
    """
    users = event_loop() if hosts_loop else None
    with _outside_any_loop(), users.borrowed() if users else closing(asyncio.new_event_loop()) as loop:
        try:
            return _run_on(loop, deque(), main, should_stop)
        finally:
            _cancel(loop, [each for each in asyncio.all_tasks(loop) if not (users and each in users.calls)])


class LastingLoop:
    """An event loop whose tasks outlive a `run`. A thread serves them meanwhile, so no connection dies."""

    def __init__(self) -> None:
        self._events, self._waiting = _EventLoop("lasting loop"), deque[Callable[[], None]]()

    def run(self, main: Coroutine[Any, Any, T], should_stop: Callable[[], bool]) -> T | None:
        """Do as the function `run` does, but cancel the other tasks only if there is no result."""
        with _outside_any_loop(), self._events.borrowed() as loop:
            found = None
            try:
                return (found := _run_on(loop, self._waiting, main, should_stop))
            finally:
                _cancel(loop, asyncio.all_tasks(loop) if found is None else ())

    def close(self) -> None:
        """Cancel all tasks, and end the thread."""
        with _outside_any_loop(), self._events.borrowed() as loop, closing(loop):
            _cancel(loop, asyncio.all_tasks(loop))


def _run_on(
    loop: asyncio.AbstractEventLoop,
    waiting: deque[Callable[[], None]],
    main: Coroutine[Any, Any, T],
    should_stop: Callable[[], bool],
) -> T | None:
    token = _WAITING.set(waiting)
    task = loop.create_task(main)
    task.add_done_callback(lambda _: loop.stop())
    _WAITING.reset(token)
    while not task.done():
        if should_stop():
            return None
        if waiting:
            waiting.popleft()()
            continue
        timer = loop.call_later(_POLL_SECONDS, loop.stop)
        loop.run_forever()
        timer.cancel()
    return task.result()


def _cancel(loop: asyncio.AbstractEventLoop, tasks: Collection[asyncio.Task[Any]]) -> None:
    for each in tasks:
        each.cancel()
    ended = asyncio.gather(*tasks, return_exceptions=True) if tasks else None
    while ended and not ended.done():
        loop.call_soon(loop.stop)
        loop.run_forever()


@contextmanager
def _outside_any_loop() -> Iterator[None]:
    """Hide the caller's own event loop, such as a notebook's, beside which asyncio would run no other."""
    callers = asyncio.events._get_running_loop()
    asyncio.events._set_running_loop(None)
    try:
        yield
    finally:
        asyncio.events._set_running_loop(callers)


async def call(
    function: Callable[[], Any], seed: int | None, seconds: float | None, worker: "Worker | None" = None
) -> Any:
    """Return a function's result, awaited if need be, or raise `CallError`. `seed` keys its random draws."""
    return await finish(await start(function, seed, seconds, worker), seed, seconds)


async def start(
    function: Callable[[], Any],
    seed: int | None,
    seconds: float | None,
    worker: "Worker | None" = None,
    on_return: Callable[[Any], None] = lambda value: None,
) -> Any:
    """Do the first half of `call`. An `async` function only makes its coroutine here.

    `on_return` gets the result at once, whereas the caller goes on only after all other waiting functions.
    """
    made = _Call(seed, seconds)
    if worker:
        worker.submit(functools.partial(made.run, function))
        on_return(value := await made.result(time.monotonic, worker.replace_thread, worker.replace_thread))
        return value
    done = asyncio.get_running_loop().create_future()

    def run_here() -> None:
        if not done.cancelled():
            made.run_with_an_alarm(function)
            done.set_result(None)
            with suppress(CallError):
                on_return(made.unwrap())

    _WAITING.get().append(functools.partial(copy_context().run, run_here))  # which names the journal's step
    done.get_loop().stop()
    await done
    return made.unwrap()


async def finish(value: Any, seed: int | None, seconds: float | None) -> Any:
    """Do the second half of `call`, which awaits what `start` has returned if that is awaitable."""
    if not inspect.isawaitable(value):
        return value
    made, loop, queued = _Call(seed, seconds), event_loop(), time.monotonic()
    asyncio.run_coroutine_threadsafe(made.run_async(value, loop), loop.loop)
    # A coroutine that blocks holds up those behind it. Their time does not count while that queue moves.
    return await made.result(lambda: max(queued, loop.last_beginning), lambda: loop.replace_if_stuck_in(made))


class _EventLoop:
    """An event loop with a thread of its own, from which it can be borrowed."""

    def __init__(self, name: str) -> None:
        self.loop, self.last_beginning = asyncio.new_event_loop(), time.monotonic()
        self.calls = WeakKeyDictionary[asyncio.Task[Any], _Call]()  # that each task works for
        self.loop.set_task_factory(self._new_task)
        self._is_free, self._running = threading.Event(), threading.Lock()
        self._is_free.set()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    @contextmanager
    def borrowed(self) -> Iterator[asyncio.AbstractEventLoop]:
        """Stop the loop in its own thread, so that the caller can run it."""
        self._is_free.clear()
        self.loop.call_soon_threadsafe(self.loop.stop)
        try:
            with self._running:
                yield self.loop
        finally:
            self._is_free.set()

    def _serve(self) -> None:
        while self._is_free.wait() and not self.loop.is_closed():
            with self._running:
                if self._is_free.is_set() and not self.loop.is_closed():
                    self.loop.run_forever()

    def is_running(self, made: "_Call") -> bool:
        """Say whether the loop is just now in one of a call's tasks."""
        task = asyncio.current_task(self.loop)
        return task is not None and self.calls.get(task) is made

    def replace_if_stuck_in(self, made: "_Call") -> None:
        """Have later calls take a new loop, if a call that was interrupted still blocks this one."""
        if self.is_running(made) and event_loop() is self:
            event_loop.cache_clear()

    def _new_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task, parent = asyncio.Task(coroutine, loop=loop, **options), asyncio.current_task(loop)
        if parent is not None and parent in self.calls:
            self.calls[task] = self.calls[parent]
        return task


@functools.cache
def event_loop() -> _EventLoop:
    """Return the one loop of the run, since an async client stays bound to the loop that it first ran in."""
    return _EventLoop("event loop")


class Worker:
    """A thread that takes calls one after another, since objects such as sqlite3's belong to a thread.

    It is a daemon, unlike those of `ThreadPoolExecutor`, so that a call that hangs cannot block the exit.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, work: Callable[[], None]) -> None:
        """Queue some work, and start the thread if there is none."""
        self._calls.put(work)
        if self._thread is None:
            self.replace_thread()

    def replace_thread(self) -> None:
        """Go on in a new thread. The one before leaves once its present call returns."""
        self._thread = threading.Thread(target=self._serve, name="tool", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """End the thread after the calls that are queued."""
        if self._thread:
            self._calls.put(None)

    def _serve(self) -> None:
        while self._thread is threading.current_thread() and (work := self._calls.get()):
            with suppress(_Interrupt):  # one that came just as its call ended
                work()
            del work  # it holds the environment


class _Call:
    """One call of a user's function, from its start to its result or its interruption."""

    def __init__(self, seed: int | None, seconds: float | None) -> None:
        self._seed, self._seconds, self._processes = seed, seconds, list[psutil.Process]()
        self._value: Any = None
        self._error: BaseException | None = None
        self._began: float | None = None
        self._ended, self._is_given_up, self._lock = Future[None](), False, threading.RLock()
        self._interrupt: Callable[[], None] | None = None  # while it runs
        self._ended.set_running_or_notify_cancel()  # so that only the call itself ends it

    def run(self, function: Callable[[], Any]) -> None:
        """Call a plain function in a worker's thread."""
        with self._running(functools.partial(_raise_in, threading.get_ident())):
            self._value = None if self._is_given_up else function()

    def run_with_an_alarm(self, function: Callable[[], Any]) -> None:
        """Call a plain function in this thread, where only a signal can end it."""

        def ring(number: int, frame: object) -> None:
            self._give_up()
            raise _Interrupt

        with _alarm(self._seconds, ring), self._running(None):
            self._value = function()
        # A rank has its own handler for Ctrl-C, so there the function itself has raised this.
        if (
            isinstance(self._error, KeyboardInterrupt)
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            raise self._error

    async def run_async(self, awaitable: Awaitable[Any], loop: _EventLoop) -> None:
        """Await a coroutine on the users' loop."""
        task, thread, loop.last_beginning = asyncio.current_task(), threading.get_ident(), time.monotonic()
        assert task is not None
        loop.calls[task] = self

        def interrupt() -> None:
            if loop.is_running(self):  # it blocks, and would never see a cancellation
                _raise_in(thread)
            loop.loop.call_soon_threadsafe(task.cancel)

        with self._running(interrupt):
            self._value = None if self._is_given_up else await awaitable

    async def result(
        self,
        queued_since: Callable[[], float],
        on_stuck: Callable[[], None],
        on_abandoned: Callable[[], None] = lambda: None,
    ) -> Any:
        """Wait for a call in another thread. Until it begins, its time counts from `queued_since`.

        `on_stuck` is called if it outlasts its interruption, and `on_abandoned` if the wait is cancelled
        while it runs.
        """
        ended = asyncio.wrap_future(self._ended)
        try:
            while not self._ended.done() and not self._is_given_up:
                left = None
                if self._seconds is not None:
                    left = (self._began or queued_since()) + self._seconds - time.monotonic()
                    left = min(self._seconds, left + (0 if self._began else _GRACE_SECONDS))
                    if left <= 0:
                        self._give_up()
                await asyncio.wait([ended], timeout=_GRACE_SECONDS if self._is_given_up else left)
        except asyncio.CancelledError:
            self._give_up()
            if self._began and not self._ended.done():
                on_abandoned()
            raise
        finally:
            ended.cancel()
        if not self._ended.done():
            on_stuck()
        return self.unwrap()

    def unwrap(self) -> Any:
        """Return the function's result, or raise what became of it."""
        if self._is_given_up:
            overdue = TimeoutError(f"no answer within {self._seconds:g} seconds")
            raise OverdueError(overdue.with_traceback(self._error.__traceback__ if self._error else None))
        if self._error is not None:
            raise CallError(self._error)
        return self._value

    @contextmanager
    def _running(self, interrupt: Callable[[], None] | None) -> Iterator[None]:
        """Keep whatever the block raises. `SystemExit` would otherwise end a thread, or the users' loop."""
        try:
            try:
                self._began, self._interrupt = time.monotonic(), interrupt
                with isolation.isolated(self._seed, self._processes):
                    yield
            finally:
                with self._lock:
                    self._interrupt = None
        except BaseException as error:
            self._error = error
        finally:
            if self._is_given_up:  # it may have started one more meanwhile
                isolation.kill(self._processes)
            self._ended.set_result(None)

    def _give_up(self) -> None:
        """Kill the call's processes, and then interrupt it. Its own clean-up might orphan their children."""
        self._is_given_up = True
        isolation.kill(self._processes)
        with self._lock:
            if self._interrupt:
                self._interrupt()


@contextmanager
def _alarm(seconds: float | None, ring: Callable[[int, object], None]) -> Iterator[None]:
    """Have `ring` called in the main thread after `seconds`, and then put back any alarm that was set."""
    if seconds is None:
        yield
        return
    began, handler = time.monotonic(), signal.signal(signal.SIGALRM, ring)
    # It rings again, since the function's clean-up may wait for the very thing that hangs.
    outer, interval = signal.setitimer(signal.ITIMER_REAL, seconds, _GRACE_SECONDS)
    try:
        with suppress(_Interrupt):  # one that came just as its call ended
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        left = outer and max(outer - (time.monotonic() - began), 0.001)
        signal.setitimer(signal.ITIMER_REAL, left, interval)


def _raise_in(thread: int) -> None:
    """Raise in a thread once it runs Python again. An endless loop would slow all others through the GIL."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Interrupt))
