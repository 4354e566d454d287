"""Follow one attempt from node 0: pass on a stop, notice a hang or a lost node, and say why it ended."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainer.runs.control.attempt import Attempt, Mark
from trainer.runs.reporting.console import Console
from trainer.supervisor.rendezvous import Silence, polled
from trainer.supervisor.signals import TICK_SECONDS, Signals
from trainer.supervisor.torchrun import LOST, Torchrun

_START_SECONDS = 600  # loading a model reports no progress, so the start is given at least this long
_REPORT_SECONDS = 5
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_SHOWN = 5


@dataclass
class Watch:
    """The leader's watch over an attempt. `gone` names the followers that have left it."""

    attempt: Attempt
    torchrun: Torchrun
    signals: Signals
    console: Console
    hang_seconds: float
    gone: Callable[[], list[str]]
    followers: int
    check_lease: Callable[[], None]

    def until_it_ends(self) -> str:
        """Wait for the attempt to end, kill what is left of it on this node, and return the cause."""
        self._silence, self._lost_node = Silence(), False
        poll, cause, patience = polled(self._reason_to_end), None, 0
        try:
            while cause is None and self.torchrun.is_whole():
                time.sleep(TICK_SECONDS)
                cause = "stopped" if self.signals.out_of_time else poll()
            # A rank that died by itself leaves torchrun a moment to note how, and its peers to report.
            is_ending = cause is None or self.attempt.first_failure() is not None
            patience = 5 if self.attempt.has(Mark.FINISHED) else 1 if is_ending else 0
        finally:
            self.torchrun.end(patience=patience)
        if cause is None or self._lost_node:
            cause = self._explain(cause or LOST)
        return cause + log_stacks(self.attempt, self.console)

    def _reason_to_end(self) -> str | None:
        """Return why the attempt must be ended, if it must."""
        attempt = self.attempt
        is_stopping = pass_on_a_stop(attempt, self.torchrun, self.signals)
        is_training = attempt.has(Mark.TRAINING)
        if self.signals.exit_code and not is_training:
            return "stopped"
        self.check_lease()
        if attempt.first_failure():
            return "a rank failed"
        if gone := self.gone():
            self._lost_node = True
            return f"{gone[0]} was lost"
        # A save reports no progress either. After a stop, only the grace period limits it.
        allowed = self.hang_seconds if is_training else max(self.hang_seconds, _START_SECONDS)
        if self._silence.seconds(attempt.last_beat()) > allowed and not is_stopping:
            attempt.mark(Mark.HUNG)
            self.torchrun.ask_for_stacks()
            return f"no rank made progress for {self.hang_seconds:g} seconds (train.hang_timeout_minutes)"
        return None

    def _explain(self, loss: str) -> str:
        """Return why the group was lost: how a rank died if that is known, or else the error of its peers."""
        attempt = self.attempt
        if attempt.has(Mark.FINISHED) or attempt.has(Mark.STOP) or attempt.first_failure():
            return loss
        deadline = time.monotonic() + _REPORT_SECONDS
        while len(self.gone()) < self.followers and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS)  # a follower reports how its ranks died before it leaves
        own, crash = self.torchrun.last_error(), attempt.first_crash()
        if crash:
            self.console.keep(crash.details)
        if accounts := [str(each) for each in (crash, own) if each not in (None, LOST)]:
            return "; ".join(accounts if loss == LOST else [loss, *accounts])
        if error := attempt.first_loss():
            self.console.keep(error.details)
            return f"{loss}, or the ranks cannot reach each other: {error}"
        return loss


def pass_on_a_stop(attempt: Attempt, torchrun: Torchrun, signals: Signals) -> bool:
    """Pass a stop on to this node's ranks and to the other nodes, and return whether there is one."""
    is_marked = attempt.has(Mark.STOP)
    if not (is_marked or signals.exit_code):
        return False
    if attempt.has(Mark.TRAINING):  # before that, a rank may not be listening yet
        torchrun.ask_to_stop()
    if not is_marked:
        attempt.mark(Mark.STOP)
    return True


def log_stacks(attempt: Attempt, console: Console) -> str:
    """Copy the stacks that `faulthandler` wrote into the logs, and return a phrase on where a rank was.

    The phrase is empty if no rank wrote a stack.
    """
    places = []
    for rank, text in attempt.stacks().items():
        console.keep(f"the stack of rank {rank}:\n{text}")
        with suppress(OSError), attempt.run.rank_log(rank).open("a") as log:
            log.write(text)
        frames = _FRAME.findall(text.partition("Current thread")[2].partition("\n\n")[0] or text)
        users = [each for each in frames if each[0].startswith(str(attempt.run.path.resolve()))]
        if frames:
            shown = dict.fromkeys([frames[0], *(users or frames)[:_SHOWN]])
            calls = ", called from ".join(f"{Path(file).name}:{line} in {name}" for file, line, name in shown)
            places.append((not users, rank, calls))  # the other ranks only wait for the one in a user's code
    return "; rank {} was at {}".format(*min(places)[1:]) if places else ""
