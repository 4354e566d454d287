"""The supervisor of every node but the first: join each attempt, and leave as the leader says."""

import time
from contextlib import suppress

from trainer.errors import Exit
from trainer.runs.control.attempt import Attempt, Failure, Mark
from trainer.runs.control.lease import Lease, LeaseHeldError
from trainer.runs.directory import RunDirectory
from trainer.runs.reporting.console import Console
from trainer.supervisor.limits import LimitError, PodLimits
from trainer.supervisor.rendezvous import Followers, JoinRequest, RendezvousState, Silence, polled
from trainer.supervisor.signals import TICK_SECONDS, Signals
from trainer.supervisor.torchrun import LOST, Placement, Torchrun
from trainer.supervisor.watch import pass_on_a_stop


def follow(
    run: RunDirectory, place: Placement, signals: Signals, pod_job: str, limits: PodLimits | None = None
) -> Exit:
    """Supervise a node other than node 0 until the run ends or is stopped, and return the exit code.

    Raises `LimitError` if node 0 stays away for too long.
    """
    return _Follower(run, place, signals, pod_job, limits or PodLimits()).follow()


class _Follower:
    def __init__(
        self, run: RunDirectory, place: Placement, signals: Signals, pod_job: str, limits: PodLimits
    ) -> None:
        self._run, self._place, self._signals = run, place, signals
        self._pod_job, self._limits = pod_job, limits
        self._rendezvous, self._request = RendezvousState(run.control), JoinRequest(run.control, place.node)
        self._lease, self._silence = Lease(run.control), Silence()

    def follow(self) -> Exit:
        self._request.renew()
        poll = polled(self._next)
        try:
            while self._signals.exit_code is None:
                self._request.heartbeat()
                if isinstance(found := poll(), Exit):
                    return found
                if found:
                    self._take_part(found)
                    poll = polled(self._next)
                time.sleep(TICK_SECONDS)
            return self._signals.exit_code
        except LimitError as error:
            with suppress(OSError, LeaseHeldError):  # another follower may be doing the same
                self._fail_in_the_leaders_place(error)
            raise
        finally:
            with suppress(OSError):
                self._request.withdraw()

    def _next(self) -> Exit | Attempt | None:
        """Return how the run has ended, or the attempt in which this node has a place."""
        current = self._rendezvous.read()
        listed = current.get("tickets", ())
        if current.get("succeeded") == self._pod_job:
            return Exit.OK
        if current.get("failed") and any(issued in listed for issued in self._request.issued):
            return Exit.FAILED
        if "attempt" in current and self._request.current in listed:
            return Attempt(self._run, current["attempt"])
        self._check_the_leader()
        return None

    def _take_part(self, attempt: Attempt) -> None:
        torchrun = Torchrun(attempt, self._place)
        is_over = polled(lambda: self._is_over(attempt, torchrun))
        try:
            while torchrun.is_whole() and not self._signals.out_of_time and not is_over():
                self._request.heartbeat()
                time.sleep(TICK_SECONDS)
        finally:
            torchrun.end(patience=1)
        with suppress(OSError):
            if self._signals.exit_code:  # so that the leader does not count this start
                attempt.mark(Mark.STOP)
            elif (cause := torchrun.last_error()) != LOST:
                attempt.report_crash(Failure(f"node {self._place.node}: {cause}"))
        if self._signals.exit_code is None:
            self._request.renew()

    def _is_over(self, attempt: Attempt, torchrun: Torchrun) -> bool:
        # Ranks whose peers have vanished wait for ever, so they cannot be left to end by themselves.
        if not attempt.is_current() or self._rendezvous.read().get("attempt") != attempt.name:
            return True
        if attempt.has(Mark.HUNG):
            torchrun.ask_for_stacks()
            return True
        self._check_the_leader()
        return pass_on_a_stop(attempt, torchrun, self._signals) and not attempt.has(Mark.TRAINING)

    def _check_the_leader(self) -> None:
        self._limits.check_wait(self._silence.seconds(self._lease.renewed_at()), "node 0")

    def _fail_in_the_leaders_place(self, error: LimitError) -> None:
        self._lease.acquire()
        try:
            Console(self._run).keep(f"error: {error}")
            if self._run.result().get("status") != "succeeded":
                self._run.update_result(status="failed", error=str(error), exit_code=int(error.exit_code))
            tickets = Followers(self._run.control, self._place.nodes).tickets()
            self._rendezvous.post(failed=True, tickets=list(tickets.values()))
        finally:
            self._lease.release()
