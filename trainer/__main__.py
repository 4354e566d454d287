"""What torchrun starts: `python -m trainer RUN_DIRECTORY ATTEMPT`, once for each rank."""

import errno
import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trainer import methods
from trainer.data.retries import is_transient
from trainer.errors import RlkError, first_line
from trainer.runs.control.attempt import Attempt, Failure, Mark
from trainer.runs.directory import RunDirectory
from trainer.runs.reporting.console import Console
from trainer.spec import loading, masking
from trainer.spec.secrets import redact, withhold_tokens

if TYPE_CHECKING:
    from trainer.engine.method import Context, Method

_REPORT_SECONDS = 10


def train(
    attempt: Attempt,
    console: Console,
    stop_requested: Callable[[], bool],
    on_built: "Callable[[Method, Context], None] | None" = None,
) -> None:
    """Take this rank's part in an attempt. `on_built` is shown each stage's method before it trains."""
    # Importing torch takes seconds, and the signal handlers must be in place by then.
    from trainer.engine.session import Session

    if attempt.run.packages.is_dir():
        sys.path.insert(0, str(attempt.run.packages))
    job = loading.load(attempt.run.job, [], methods.SCHEMAS)
    with withhold_tokens(job.shared_tokens()):
        Session(job, attempt, methods.method_named, console, stop_requested, on_built).run()


def main() -> None:
    attempt = Attempt(RunDirectory(Path(sys.argv[1])), sys.argv[2])
    rank = int(os.environ["RANK"])
    stop_requested = _listen_for_a_stop()
    _die_with_the_supervisor()
    console = _log_to_a_file(attempt.run, rank)
    _write_stacks_on_a_crash(attempt, rank)
    try:
        train(attempt, console, stop_requested)
    except BaseException as error:
        details = redact(traceback.format_exc())
        try:
            print(details, file=sys.stderr, flush=True)
            report(error, details, attempt, rank)
        except OSError:  # the volume itself is the trouble, so the supervisor will not hear of it
            console.print(details)
        finally:
            os._exit(1)  # a normal exit would wait for collectives that never finish
    from trainer.engine.distributed.ranks import Ranks

    Ranks.leave()


def report(error: BaseException, details: str, attempt: Attempt, rank: int) -> None:
    """Tell the leader of the error that ends this rank: a loss or a crash restarts it, a failure does not."""
    from trainer.engine.distributed.ranks import PeerFailedError, in_one_line, is_peer_lost
    from trainer.engine.journal import AbandonedError
    from trainer.engine.micro_batch import MicroBatchTooLargeError

    if isinstance(error, PeerFailedError):
        time.sleep(_REPORT_SECONDS)  # leaving first would look like a loss, and bring a restart
    elif isinstance(error, MicroBatchTooLargeError):
        attempt.mark(Mark.SHRINKING)
        attempt.report_crash(Failure(str(error), 1, rank, details))
    elif isinstance(error, AbandonedError):
        attempt.report_crash(Failure(str(error), 1, rank, details))
    elif is_peer_lost(error):
        attempt.report_loss(Failure(redact(in_one_line(error)), 1, rank, details))
    elif _is_the_volumes(error):
        attempt.report_crash(Failure(redact(f"the volume did not answer: {error}"), 1, rank, details))
    else:
        attempt.report(_failure(error, rank, details, attempt.run))


def _is_the_volumes(error: BaseException) -> bool:
    """Say whether an error is the volume's. A checkpoint's comes as text, as one rank tells the others."""
    is_quoted = any(os.strerror(number) in str(error) for number in (errno.ESTALE, errno.EIO))
    return is_transient(error) or (type(error) is RlkError and is_quoted)


def _listen_for_a_stop() -> Callable[[], bool]:
    """Return a function that says whether this rank has been asked to stop.

    The supervisor passes on any node's stop as SIGUSR2, so that no rank has to ask the volume.
    """
    received: list[int] = []
    for number in (signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, frame: received.append(number))
    return lambda: bool(received)


def _die_with_the_supervisor() -> None:
    """End this rank when its standard input closes, which it does however the supervisor ends."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(pipe, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _log_to_a_file(run: RunDirectory, rank: int) -> Console:
    """Send all that libraries and rewards print to the rank's log, and return the user's console."""
    console = Console(run, os.fdopen(os.dup(1), "w", errors="backslashreplace"))
    # A process masks the secrets. A thread would lose a crash's last words, and could wait for the GIL.
    with run.rank_log(rank).open("ab") as log:
        command = [sys.executable, "-I", masking.__file__]
        masker = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
        )
    assert masker.stdin is not None
    os.dup2(masker.stdin.fileno(), 1)
    os.dup2(masker.stdin.fileno(), 2)
    return console


def _write_stacks_on_a_crash(attempt: Attempt, rank: int) -> None:
    """Have the stack written on a fatal signal, and on the SIGUSR1 that a supervisor sends to a hung rank."""
    with suppress(FileNotFoundError):  # a newer attempt has begun
        file = os.open(attempt.stack_file(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o664)
        faulthandler.enable(file)
        faulthandler.register(signal.SIGUSR1, file)


def _failure(error: BaseException, rank: int, details: str, run: RunDirectory) -> Failure:
    from trainer.engine.method import RewardError

    if isinstance(error, RewardError) and error.__cause__:
        error = error.__cause__  # the user's own error says more
    if isinstance(error, RlkError):
        return Failure(redact(str(error)), error.exit_code, rank)
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([frame for frame in frames if frame.filename.startswith(str(run.path))] or frames)[-1]
    place = f"({Path(frame.filename).name}:{frame.lineno} in {frame.name})"
    message = _gpu_trouble(error, place) or f"{type(error).__name__}: {error} {place}"
    if isinstance(error, KeyError) and error.args in (("HF_TOKEN",), ("WANDB_API_KEY",)):
        message += f"; your code sees that token only with `share_tokens: [{error.args[0]}]` in the job"
    return Failure(redact(message), 1, rank, details)


def _gpu_trouble(error: BaseException, place: str) -> str | None:
    """Put an error of a GPU in one line, with settings that avoid it. A resume may change each of them."""
    from trainer.engine.distributed.ranks import in_one_line

    if type(error).__name__ == "DistBackendError":
        return f"NCCL failed {place}: {in_one_line(error)}"
    if type(error).__name__ == "OutOfMemoryError":
        return " ".join([f"the GPU ran out of memory {place}.", *getattr(error, "__notes__", ())])
    kind = type(error)
    if (
        kind.__name__ == "AcceleratorError"
        or kind.__module__.startswith("triton")
        or "Triton Error" in str(error)
    ):
        return (
            f"a GPU kernel failed {place}: {first_line(error)}. `rlk gpu-test` checks the GPU. A language "
            "model's run resumes without rlk's kernels with --set model.kernels=torch."
        )
    return None


if __name__ == "__main__":
    main()
