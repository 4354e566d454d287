"""The reward `reasoning_gym`: take a completion's answer, and have its row's generator score it."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

from trainer import errors
from trainer.data.gym import library, scoring
from trainer.data.gym.source import worker_environment
from trainer.data.rows import Row
from trainer.engine.method import Context, RewardError
from trainer.spec.fields import Section, walk
from trainer.spec.sources import GymData
from trainer.text.config.scores import ReasoningGymSettings
from trainer.text.rewards.batch import RewardBatch
from trainer.usercode import sandbox

_LIFETIME_SECONDS = 1e7  # a worker limits the time of each answer by itself

_Connection = tuple[IO[bytes], IO[bytes], "subprocess.Popen[bytes]"]


class ReasoningGym:
    """This scores 1 if a row's generator gives the completion's answer full marks, and otherwise 0."""

    def __init__(self, settings: ReasoningGymSettings, context: Context) -> None:
        self._settings, self._context = settings, context
        self._plain, self._confined = _Worker(is_confined=False), _Worker(is_confined=True)

    def __call__(self, batch: RewardBatch) -> list[float]:
        scores: dict[tuple[int, str], float] = {}  # a group's equal answers are scored once
        keys = [(id(row), answer_in(reply)) for row, reply in zip(batch.rows, batch.answers, strict=True)]
        for row, key in zip(batch.rows, keys, strict=True):
            if key not in scores:
                scores[key] = self._score(row, key[1])
                self._context.ranks.on_progress()
        return [scores[key] for key in keys]

    def _score(self, row: Row, answer: str) -> float:
        item, seconds = row["reasoning_gym"], self._settings.timeout_seconds
        worker = self._confined if item["generator"] in scoring.NEED_THE_SANDBOX else self._plain
        try:
            score = worker.score(item, answer, seconds)
        except (sandbox.SandboxError, RewardError) as error:
            raise RewardError(f"the reward `reasoning_gym`: {row.where}: {error}") from error
        if score is None:
            self._context.say(
                f"reasoning_gym: {answer[-60:]!r} scores 0, as it took over {seconds:g} s to check, "
                "or crashed the scorer"
            )
            return 0.0
        return score if self._settings.partial_credit else float(score == 1)


def check_sandbox(data: Section) -> None:
    """Raise if the scorer of one of these sources needs the sandbox, and it does not work on this machine."""
    if any(
        isinstance(each, GymData) and each.reasoning_gym in scoring.NEED_THE_SANDBOX for _, each in walk(data)
    ):
        sandbox.check()


def answer_in(reply: str) -> str:
    r"""Return what is in a reply's last `<answer>` tags, or else its last `\boxed{}`, or else all of it."""
    _, opening, tagged = reply.rpartition("</answer>")[0].rpartition("<answer>")
    text = tagged if opening else reply
    _, opening, boxed = text.rpartition(r"\boxed{")
    depth = 1
    for brace in re.finditer("[{}]", boxed) if opening else ():
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return boxed[: brace.start()].strip()
    return text.strip()


class _Worker:
    """A process that runs `scoring.serve`. It starts when first needed, and again after it has ended."""

    def __init__(self, *, is_confined: bool) -> None:
        self._start = _in_the_sandbox if is_confined else _unconfined
        self._connection: _Connection | None = None
        self._stack, self._lock = ExitStack(), threading.Lock()
        weakref.finalize(self, self._stack.close)

    def score(self, item: dict[str, Any], answer: str, seconds: float) -> float | None:
        """Return an answer's score, or None if the answer has ended the process."""
        request = json.dumps([item, answer, seconds]).encode() + b"\n"
        with self._lock:
            # A process may have ended through no fault of this answer, as a sandbox does with its thread.
            for _ in range(2):
                has_loaded, reply = self._exchange(request)
                if isinstance(reply, str):
                    raise RewardError(reply)
                if reply is not None:
                    return reply
                if (status := self._stop()) == -signal.SIGPROF:
                    break
        if not has_loaded:
            raise RewardError(f"the scorer's process ended with the status {status}")
        return None

    def _exchange(self, request: bytes) -> tuple[bool, float | str | None]:
        """Return whether the process has loaded the generator, and its score or error, if it gave one."""
        self._connection = self._connection or self._stack.enter_context(self._start())
        requests, replies, _ = self._connection
        with suppress(BrokenPipeError):
            while request:
                request = request[requests.write(request) :]
        reply = json.loads(replies.readline() or "null")
        return (True, json.loads(replies.readline() or "null")) if reply == "loaded" else (False, reply)

    def _stop(self) -> int:
        assert self._connection
        status, self._connection = self._connection[2].wait(), None
        self._stack.close()
        return status


@contextmanager
def _in_the_sandbox() -> Iterator[_Connection]:
    sandbox.check()
    modules = [each.__name__ for each in (errors, library, scoring)]
    program = sandbox.Program(f"from {scoring.__name__} import serve; serve()", modules=modules)
    with sandbox.serving(program, sandbox.Limits(_LIFETIME_SECONDS, scoring.MEMORY_MB)) as connection:
        yield connection


@contextmanager
def _unconfined() -> Iterator[_Connection]:
    read, write = os.pipe()
    with os.fdopen(read, "rb") as replies:
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", scoring.__name__, "0", str(write)],
                bufsize=0,
                stdin=subprocess.PIPE,
                pass_fds=[write],
                env=worker_environment(),
                start_new_session=True,  # a signal that asks the run to stop must not fail its last step
            )
        finally:
            os.close(write)
        with process:
            assert process.stdin
            try:
                yield process.stdin, replies, process
            finally:
                process.kill()
