"""Prove that the sandbox works on this machine, before a run relies on it."""

import functools
import tempfile

from trainer.errors import InputError
from trainer.usercode.sandbox.process import SandboxError, run_python

# This prints what it was able to do. Its input is the name of a file that was made for it.
_PROBE = """
import _socket, os
outside = input()
attempts = {
    "use its scratch folder": lambda: open("own", "w").close(),
    "read other files": lambda: open(outside).close(),
    "write other files": lambda: open(outside, "a").close(),
    "change other files' permissions": lambda: os.chmod(outside, 0o600),
    "make sockets": _socket.socket,
    "signal other processes": lambda: os.kill(os.getppid(), 0),
    "start processes": lambda: os.fork() or os._exit(0),
}
for name, attempt in attempts.items():
    try:
        attempt()
        print(name, flush=True)
    except PermissionError:
        pass
"""


@functools.cache
def check() -> None:
    """Raise `InputError` unless a program runs in the sandbox, and is denied what it must be."""
    remedy = "rlk never runs a model's code unconfined"
    with tempfile.NamedTemporaryFile(prefix="rlk-probe-") as outside:
        try:
            result = run_python(_PROBE, outside.name)
        except SandboxError as error:
            raise InputError(f"{error}. {remedy}") from error
    done = result.stdout.splitlines()
    if not result.ok or done[:1] != ["use its scratch folder"]:
        cause = result.stderr.strip().rpartition("\n")[2] or f"it ended with the status {result.returncode}"
        raise InputError(f"a test program does not work in the sandbox: {cause}. {remedy}")
    if done[1:]:
        raise InputError(f"the sandbox does not hold here: a program could {', '.join(done[1:])}. {remedy}")
