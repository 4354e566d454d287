"""The tool `python`, which runs a model's program in the sandbox."""

import asyncio
import functools
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from trainer.usercode import sandbox

LIMITS = sandbox.Limits()
MAX_CHARACTERS = 10_000
_ADDRESS = re.compile(r" at 0x[0-9a-f]{6,}")  # in an object's default `repr`, and different in every process

# asyncio's own pool has at most 32 threads, and users' tools need it too.
_pool = functools.cache(lambda: ThreadPoolExecutor(sandbox.cores(), "python tool"))


def prepare() -> None:
    """Raise `InputError` if the sandbox does not work on this machine."""
    sandbox.check()


async def python(code: str) -> str:
    """Run a Python program and return what it prints. Nothing is kept between calls, and there is no network.

    Args:
        code: The source code of the program.
    """
    if not isinstance(code, str):
        return "The argument 'code' must be a string."
    program, cancelled = sandbox.Program(code, echo=True), threading.Event()
    try:
        loop = asyncio.get_running_loop()
        return _report(await loop.run_in_executor(_pool(), sandbox.run, program, LIMITS, cancelled))
    finally:
        cancelled.set()


def _report(result: sandbox.SandboxResult) -> str:
    """Return what the model reads: the program's output and errors, and what stopped it."""
    if result.limit == "time":  # how much it had printed by then depends on the machine
        return f"The program was stopped at its time limit of {LIMITS.seconds:g} seconds."
    if result.limit == "threads":
        return "The program was stopped, as it started too many threads."
    parts = [_shortened(_ADDRESS.sub(" at 0x...", text)) for text in (result.stdout, result.stderr)]
    if result.limit == "output":
        parts.append("The program was stopped, as it wrote too much.")
    elif result.returncode < 0:
        parts.append(f"The program was ended by a signal: {signal.strsignal(-result.returncode)}.")
    elif result.returncode and not result.stderr:
        parts.append(f"The program exited with the status {result.returncode}.")
    return "\n".join(filter(None, parts)) or "The program printed nothing."


def _shortened(text: str) -> str:
    text, half = text.rstrip("\n"), MAX_CHARACTERS // 2
    if len(text) <= MAX_CHARACTERS:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
