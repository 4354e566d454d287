"""The supervisor of node 0, and so of every local run. It alone decides how a run ends."""

import errno
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from trainer.data.retries import retried
from trainer.errors import Exit, RlkError, first_line
from trainer.launch.job_changes import RefusedError
from trainer.launch.prepare import Launch, prepare
from trainer.runs.control import volume
from trainer.runs.control.attempt import Attempt, Failure, Mark
from trainer.runs.control.lease import Lease, LeaseHeldError
from trainer.runs.directory import RunDirectory
from trainer.runs.reporting.console import Console
from trainer.spec.secrets import redact
from trainer.spec.sections import TrainSettings
from trainer.supervisor.limits import LimitError, PodLimits, RestartBudget, out_of_time, time_limit
from trainer.supervisor.rendezvous import POLL_SECONDS, Followers, RendezvousState, polled
from trainer.supervisor.signals import TICK_SECONDS, Interrupted, Signals
from trainer.supervisor.torchrun import Placement, Torchrun
from trainer.supervisor.watch import Watch

_LEASE_WAIT_SECONDS = 600  # beyond the grace period, which the pod before this one may still be using


class Leader:
    """The supervisor of node 0: it prepares the run, and starts torchrun again after each loss."""

    def __init__(
        self,
        run: RunDirectory,
        place: Placement,
        signals: Signals,
        *,
        pod_job: str | None = None,
        limits: PodLimits | None = None,
    ) -> None:
        """In a pod, which Kubernetes may replace at any time, `pod_job` is the submitted job's hash."""
        self._run, self._place, self._signals, self._pod_job = run, place, signals, pod_job
        self._console = Console(run)
        self._lease, self._rendezvous = Lease(run.control), RendezvousState(run.control)
        self._followers = Followers(run.control, place.nodes)
        self._limits = limits or PodLimits()
        self._budget = RestartBudget(run, self._limits.submission)
        self._train: TrainSettings | None = None
        self._tickets: dict[int, str | None] = {}

    def supervise(self, load: Callable[[], Launch]) -> Exit:
        """Run the job that `load` returns until it finishes, is stopped or fails.

        Returns OK only after the export, and the signal's exit code after a stop. A failure raises.
        """
        try:
            self._acquire_lease()
        except Interrupted:
            return self._signals.exit_code or Exit.STOPPED
        except OSError as error:
            raise self._cannot_write(error) from None
        try:
            return self._conclude(self._within_the_time_limit(load))
        except (RlkError, OSError) as error:
            raise self._fail(error) from None
        except Exception as error:
            self._fail(RlkError(first_line(error)))
            raise
        finally:
            with suppress(OSError):
                self._lease.release()

    def _acquire_lease(self) -> None:
        run = self._run
        run.check_is_a_run_or_empty()
        deadline = time.monotonic() + self._signals.grace_seconds + _LEASE_WAIT_SECONDS
        with self._signals.interrupting():
            retried(lambda: volume.check(run.control))
            for tries in count():
                try:
                    return self._lease.acquire()
                except LeaseHeldError:
                    if self._pod_job is None or time.monotonic() > deadline:
                        raise
                    if tries == 0:
                        self._console.print("waiting for the pod that this one replaces to leave")
                    time.sleep(POLL_SECONDS)

    def _within_the_time_limit(self, load: Callable[[], Launch]) -> Exit:
        if self._pod_job is None:
            self._budget.reset()
        elif self._rendezvous.read().get("succeeded") == self._pod_job and self._run.is_finished():
            return Exit.OK  # the followers may have left already
        with time_limit(self._run, self._limits, self._signals) as reached:
            code = self._starts(load)
        if reached.is_set() and code != Exit.OK:
            raise out_of_time(self._limits)
        return code

    def _starts(self, load: Callable[[], Launch]) -> Exit:
        """Start the group again and again, until the run finishes, is stopped or fails."""
        while True:
            self._end_earlier_attempts()
            pause = self._budget.begin((self._train or self._limits).max_restarts)
            try:
                with self._signals.interrupting():
                    train = self._get_ready(load, pause)
            except Interrupted:
                self._budget.refund()
                return self._signals.exit_code or Exit.STOPPED
            if train is None:
                self._console.print(f"{self._run.path} has already finished")
                return Exit.OK
            self._budget.record_cause(_unannounced("while the ranks ran"))
            attempt, cause = self._attempt(train.hang_timeout_minutes * 60)
            if attempt.has(Mark.FINISHED):
                return Exit.OK
            if failure := attempt.first_failure():
                self._console.keep(failure.details)
                raise _RankError(failure)
            self._check_lease()
            if self._signals.exit_code or attempt.has(Mark.STOP) or attempt.has(Mark.SAVED):
                self._budget.refund()
                if self._signals.exit_code or self._place.nodes == 1:
                    return self._signals.exit_code or Exit.STOPPED
                cause = "another node was stopped"
            elif attempt.has(Mark.SHRINKING):
                self._budget.refund()  # a micro-batch can be halved only so often
            self._budget.record_cause(cause)
            self._console.say(f"{cause}; starting again from the newest checkpoint")

    def _end_earlier_attempts(self) -> None:
        """Remove earlier attempts' folders, which ends their ranks, also those of a vanished leader."""
        for old in self._run.control.glob("attempt-*"):
            shutil.rmtree(old, ignore_errors=True)

    def _get_ready(self, load: Callable[[], Launch], pause: float) -> TrainSettings | None:
        """Back off, wait for the followers, and prepare the run if that has not been done.

        Returns the job's `train` settings, or None if the run has finished.
        """
        if pause and self._pod_job:
            cause = "" if self._train else f"the start before failed: {self._budget.cause}; "
            self._console.say(f"{cause}waiting {pause:g} seconds")
            time.sleep(pause)
        self._budget.record_cause(_unannounced("while it prepared the run"))
        if self._train is None:
            self._followers.clear()
        self._wait_for_followers()
        if self._train is None and prepare(launch := load(), self._run, self._console):
            self._train = launch.job.train
        return self._train

    def _wait_for_followers(self) -> None:
        used = {None, *self._rendezvous.read().get("tickets", ())}
        began, next_notice = time.monotonic(), 5.0

        def are_all_here() -> bool:
            nonlocal next_notice
            self._check_lease()
            self._tickets = self._followers.tickets()
            absent = [self._followers.name(node) for node, ticket in self._tickets.items() if ticket in used]
            if absent and (waited := time.monotonic() - began) > next_notice:
                next_notice = waited + 60
                self._console.say(f"waiting for {', '.join(absent)} of {self._place.nodes}")
            if absent:
                self._limits.check_wait(waited, ", ".join(absent))
            return not absent

        poll = polled(are_all_here)
        while not poll():
            time.sleep(TICK_SECONDS)

    def _attempt(self, hang_seconds: float) -> tuple[Attempt, str]:
        attempt = Attempt(self._run, uuid.uuid4().hex[:12])
        retried(lambda: attempt.folder.mkdir(exist_ok=True))
        self._rendezvous.post(attempt=attempt.name, tickets=list(self._tickets.values()))

        def gone() -> list[str]:
            now = self._followers.tickets()
            return [self._followers.name(node) for node in now if now[node] != self._tickets[node]]

        watch = Watch(
            attempt,
            Torchrun(attempt, self._place),
            self._signals,
            self._console,
            hang_seconds,
            gone,
            len(self._tickets),
            self._check_lease,
        )
        return attempt, watch.until_it_ends()

    def _check_lease(self) -> None:
        if self._lease.is_lost():
            raise LeaseHeldError(f"another writer has taken over {self._run.path}")

    def _conclude(self, code: Exit) -> Exit:
        if code == Exit.OK:
            self._budget.reset()
            self._rendezvous.post(succeeded=self._pod_job, tickets=list(self._tickets.values()))
        elif self._run.result().get("status") == "running":
            self._run.update_result(status="stopped")
        return code

    def _cannot_write(self, error: OSError) -> RlkError:
        cause = "the disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror
        return RlkError(f"cannot write {error.filename or self._run.path}: {cause}")

    def _fail(self, error: Exception) -> RlkError:
        if isinstance(error, OSError):
            error = self._cannot_write(error)
        assert isinstance(error, RlkError)
        with suppress(OSError):
            if self._lease.is_lost():
                return error
            self._budget.reset()
            self._console.keep(f"error: {error}")
            # A job that was refused at the door has not harmed the run that the directory holds.
            status = self._run.result().get("status", "running")
            is_ours = status == "running" or (isinstance(error, LimitError) and status != "succeeded")
            if is_ours and not isinstance(error, RefusedError):
                self._run.update_result(
                    status="failed", error=redact(str(error)), exit_code=int(error.exit_code)
                )
            # Last, since the first follower to leave fails the job, and Kubernetes then ends this pod.
            tickets = [*self._tickets.values(), *self._followers.tickets().values()]
            self._rendezvous.post(failed=True, tickets=tickets)
        return error


def _unannounced(when: str) -> str:
    return f"a pod ended without warning {when}, perhaps for lack of memory"


class _RankError(RlkError):
    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.exit_code = Exit(failure.exit_code)
