"""Turn SIGTERM, SIGHUP and Ctrl-C into a supervisor's request to stop, with a grace period."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from trainer.errors import Exit

TICK_SECONDS = 0.05


class Interrupted(BaseException):
    """A stop arrived when there was nothing to save.

    It is not an `Exception`, so that no library swallows it.
    """


class Signals:
    """Records a request to stop, and times the grace period. `exit_code` is None until one arrives."""

    def __init__(self, grace_seconds: float) -> None:
        self.grace_seconds = grace_seconds
        self._deadline = float("inf")
        self._raising = False
        self.exit_code: Exit | None = None

    @property
    def out_of_time(self) -> bool:
        """Whether the grace period after a stop has run out, or Ctrl-C came a second time."""
        return time.monotonic() > self._deadline

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle SIGTERM, SIGINT and SIGHUP inside the block, then restore the earlier handlers."""
        earlier = {
            number: signal.signal(number, self._on_signal) for number in (signal.SIGTERM, signal.SIGINT)
        }
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            earlier[signal.SIGHUP] = signal.signal(signal.SIGHUP, self._on_signal)
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """Raise `Interrupted` on a signal, for a wait or a download that would not look for one."""
        self._raising = True
        try:
            if self.exit_code:
                raise Interrupted
            yield
        finally:
            self._raising = False

    def _on_signal(self, number: int, frame: object) -> None:
        if self.exit_code is None:
            self.exit_code = Exit.INTERRUPTED if number == signal.SIGINT else Exit.STOPPED
            self._deadline = time.monotonic() + self.grace_seconds
        elif number == signal.SIGINT:  # a second Ctrl-C means now
            self._deadline = 0.0
        if self._raising:
            raise Interrupted
