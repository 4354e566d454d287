"""The process between a supervisor and torchrun, which sees to it that nothing outlives the ranks.

A reward or a tool may start processes, in sessions of their own too. Linux hands an orphan to its nearest
ancestor that is a subreaper, so they all stay below this process, which kills them once torchrun has ended or
the supervisor has gone. The supervisor cannot be the subreaper: under `trainer.api` it is a user's program,
whose other children are none of rlk's business.

This file is run by its path, and imports nothing of rlk.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.02
_FLUSH_SECONDS = 10


def wrap(command: list[str]) -> list[str]:
    """Return the command that runs `command` below a reaper, whose standard input must be an open pipe."""
    # As one argument, so that a search for torchrun or the ranks by their arguments does not find the reaper.
    return [sys.executable, "-P", __file__, json.dumps(command)]


def killable(reaper: psutil.Process) -> list[psutil.Process]:
    """List the processes below a reaper, parents first, without those that still have logs to flush."""
    with suppress(psutil.Error):
        return [each for each in reaper.children(recursive=True) if not _flushes_logs(each)]
    return []


def send(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    """Send a signal to each of the processes that still exists."""
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _flushes_logs(process: psutil.Process) -> bool:
    """Return whether a process is a rank's log masker or W&B's service. Both end by themselves after it."""
    with suppress(psutil.Error):
        is_masker = any(word.endswith("/spec/masking.py") for word in process.cmdline())
        return is_masker or process.name() == "wandb-core"
    return False


def _reap() -> list[int]:
    """Collect the children that have ended, so that no zombies pile up, and return their ids."""
    ended = []
    with suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.append(pid)
    return ended


def _main(command: list[str]) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    # A machine that shuts down signals every process, and the ranks then need their time to save.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, frame: None)  # torchrun would inherit SIG_IGN
    torchrun = subprocess.Popen(command)
    while torchrun.pid not in _reap():
        if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:  # the supervisor has closed the pipe
            break

    # A masker ends only when the last process that holds its pipe has, so the others go first.
    reaper, deadline = psutil.Process(), time.monotonic() + _FLUSH_SECONDS
    while reaper.children() and time.monotonic() < deadline:
        send(killable(reaper), signal.SIGKILL)
        time.sleep(_POLL_SECONDS)
        _reap()
    send(reaper.children(recursive=True), signal.SIGKILL)


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
