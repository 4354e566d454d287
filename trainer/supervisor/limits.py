"""The limits that outlast a pod: on starts without progress, and on the running time.

Kubernetes forgets both with the pod, so they are counted on the volume, for each submission of the run.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from trainer.errors import RlkError
from trainer.runs import checkpoints, files
from trainer.runs.directory import RunDirectory
from trainer.spec.secrets import redact
from trainer.spec.sections import TrainSettings
from trainer.supervisor.signals import Signals

_RESUMABLE = "`rlk resume` goes on from the newest checkpoint"
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5, 120
_RECORD_SECONDS = 10.0


class LimitError(RlkError):
    """The run has reached a limit. Nothing is wrong with what it has saved, so it can be resumed."""


@dataclass(frozen=True)
class PodLimits:
    """What a pod knows of its limits before it has loaded the job, which may be what kills it."""

    submission: str = ""  # differs for each `rlk submit` and `rlk resume`
    max_restarts: int = TrainSettings.model_fields["max_restarts"].default
    node_wait_minutes: float | None = None
    time_limit_seconds: float | None = None

    def check_wait(self, seconds: float, missing: str) -> None:
        """Raise `LimitError` if the wait for the `missing` nodes has lasted too long."""
        if self.node_wait_minutes is not None and seconds > self.node_wait_minutes * 60:
            raise LimitError(
                f"{missing} did not join within {self.node_wait_minutes:g} minutes "
                "(train.node_wait_minutes), so the other nodes are freed. A pod that stays Terminating on "
                f"a dead machine needs `rlk cancel`; {_RESUMABLE}."
            )


class RestartBudget:
    """Counts the starts since the last new checkpoint, to enforce `train.max_restarts`.

    A start counts from its beginning, so that one that takes its supervisor with it counts too.
    """

    def __init__(self, run: RunDirectory, submission: str) -> None:
        self._run, self._path, self._submission = run, run.control / "setbacks.json", submission
        self._noted: dict[str, Any] = {}

    def begin(self, max_restarts: int) -> float:
        """Count a start, and return the seconds for which to back off. Raise `LimitError` if none is left."""
        folders = [self._run.checkpoints, *self._run.path.glob("stages/*/checkpoints")]
        progress = sum(max(checkpoints.steps_in(folder), default=0) for folder in folders)
        fresh: dict[str, Any] = {"submission": self._submission, "progress": progress}
        noted = files.read_json(self._path)
        self._noted = noted if fresh.items() <= noted.items() else fresh | {"count": 0, "cause": ""}
        if (count := self._noted["count"]) > max_restarts:
            raise LimitError(f"gave up after {count} starts without a new checkpoint: {self.cause}")
        self._note(count=count + 1)
        return min(_FIRST_PAUSE_SECONDS * 2 ** (count - 1), _LONGEST_PAUSE_SECONDS) if count else 0

    @property
    def cause(self) -> str:
        """Why the latest start ended."""
        return str(self._noted["cause"])

    def record_cause(self, cause: str) -> None:
        """Record why this start has ended, or the cause to report if its supervisor dies."""
        self._note(cause=redact(cause))

    def refund(self) -> None:
        """Take back the count of a start that was stopped, since a preemption is nobody's fault."""
        self._note(count=self._noted["count"] - 1)

    def reset(self) -> None:
        """Forget all starts."""
        self._path.unlink(missing_ok=True)

    def _note(self, **changes: Any) -> None:
        self._noted |= changes
        files.write_json(self._path, self._noted)


@contextmanager
def time_limit(run: RunDirectory, limits: PodLimits, signals: Signals) -> Iterator[threading.Event]:
    """Add the block's time to the submission's. At the limit, set the event and stop as SIGTERM does."""
    reached, ended, path = threading.Event(), threading.Event(), run.control / "running-time.json"
    if not limits.time_limit_seconds:
        yield reached
        return
    noted, limit = files.read_json(path), limits.time_limit_seconds
    used = noted["seconds"] if noted.get("submission") == limits.submission else 0.0
    if used >= limit:
        raise out_of_time(limits)
    origin = time.monotonic() - used

    def record() -> None:
        with suppress(OSError):  # the next record makes up for it
            files.write_json(path, {"submission": limits.submission, "seconds": time.monotonic() - origin})

    def keep_recording() -> None:
        while not ended.wait(_RECORD_SECONDS):
            record()

    def stop_at_the_limit() -> None:
        if not ended.wait(origin + limit - time.monotonic()) and signals.exit_code is None:
            reached.set()
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    threads = [threading.Thread(target=work, daemon=True) for work in (keep_recording, stop_at_the_limit)]
    for thread in threads:
        thread.start()
    try:
        yield reached
    finally:
        ended.set()
        for thread in threads:
            thread.join()
        record()


def out_of_time(limits: PodLimits) -> LimitError:
    """Return the error of a run that has used up its time."""
    hours = (limits.time_limit_seconds or 0) / 3600
    return LimitError(
        f"the run reached its time limit of {hours:.3g} hours (cluster.time_limit_hours); {_RESUMABLE}"
    )
