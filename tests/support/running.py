"""The ways to run a job, and one to wait for it."""

import io
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

# This binds `run_here` by name, so it must not first be imported while `rlk_here` replaces it.
import trainer.api  # noqa: F401
from trainer.__main__ import train as train_rank
from trainer.cli.app import main
from trainer.errors import Exit
from trainer.runs.reporting.console import Console
from trainer.testing.running import RLK, build, curve, load, prepared, rlk, said, train  # noqa: F401


def rlk_here(*arguments, code=0, input=""):
    """Do as `rlk` does, but in this process, where torch is loaded. A run has one rank, unsupervised."""

    def run_here(launch, folder, procs):
        assert procs in (None, 1)
        if attempt := prepared(launch, folder):
            train_rank(attempt, Console(attempt.run, sys.stdout), lambda: False)
        return Exit.OK

    command, exit_code = ["rlk", *map(str, arguments)], 0
    with (
        mock.patch.multiple(sys, argv=command, stdin=io.StringIO(input)),
        mock.patch("trainer.supervisor.local.run_here", run_here),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as errors,
    ):
        try:
            main()
        except SystemExit as ending:
            exit_code = ending.code
    assert exit_code == code, f"exit {exit_code}\n{out.getvalue()}\n{errors.getvalue()}"
    return subprocess.CompletedProcess(command, exit_code, out.getvalue(), errors.getvalue())


def wait_until(condition, seconds=180, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return found
