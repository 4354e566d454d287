"""The reward `code`: run a completion's program against its row's tests, in the sandbox.

The tests and their answers never enter the program's process. Its standard output is compared here, and
whatever calls its functions runs in a second sandbox (`checker.py`), which gets plain data from it.
"""

import hashlib
import marshal
import math
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from trainer.data.rows import Row
from trainer.engine.method import Context, RewardError
from trainer.errors import InputError
from trainer.text.config.code import CodeSettings
from trainer.text.config.code_tests import Asserts, Calls, Streams, Tests, tests_of
from trainer.text.rewards.batch import RewardBatch
from trainer.text.rewards.code import checker, remote, server, values
from trainer.text.rewards.code.extraction import Starter, program_in, starter_of
from trainer.usercode import sandbox
from trainer.usercode.settings import file_of

_HEARTBEAT_SECONDS = 1.0


@dataclass(frozen=True, eq=False)
class _Problem:
    """What a row asks of a program."""

    tests: Tests
    starter: Starter
    names: list[str]  # that the program must define


@dataclass(frozen=True)
class _Verdict:
    """How a program has fared in a row's tests."""

    passed: int
    timed_out: bool = False
    fault: str | None = None  # of the tests themselves, which no program could have passed


class Code:
    """This scores 1 if a completion's program passes all of its row's tests, or the share that it passes."""

    def __init__(self, settings: CodeSettings, context: Context) -> None:
        self._settings, self._context, self._say_once = settings, context, cache(context.say)
        self._limits = sandbox.Limits(settings.timeout_seconds, settings.memory_mb)
        self._stops_early = settings.score == "all"
        if not context.replays:
            sandbox.check()
            if context.folder:
                _refuse_if_readable(str(context.folder))

    def __call__(self, batch: RewardBatch) -> list[float | None]:
        rows = {id(row): row for row in batch.rows}
        problems = {key: self._problem(row) for key, row in rows.items()}
        attempts = []
        for row, answer in zip(batch.rows, batch.answers, strict=True):
            problem = problems[id(row)]
            attempts.append((problem, program_in(answer, row, problem.starter.source, problem.names)))
        verdicts = self._judge_all(set(attempts))  # a group's equal programs run once
        return [
            self._score(batch, n, verdicts[each], len(each[0].tests.cases)) for n, each in enumerate(attempts)
        ]

    def _problem(self, row: Row) -> _Problem:
        _refuse_if_readable(file_of(row))
        tests = tests_of(row, self._settings.tests)
        if isinstance(tests, Streams):
            return _Problem(tests, Starter(), [])
        return _Problem(
            tests, starter_of(row), tests.names if isinstance(tests, Asserts) else [tests.function]
        )

    def _judge_all(self, attempts: set[tuple[_Problem, str]]) -> dict[tuple[_Problem, str], _Verdict]:
        pool, cancelled = ThreadPoolExecutor(sandbox.cores(), "code reward"), threading.Event()
        try:
            futures = {each: pool.submit(self._judge, *each, cancelled) for each in attempts}
            # Every program has a time limit, so this wait is no hang, however long it is.
            while wait(futures.values(), _HEARTBEAT_SECONDS).not_done:
                self._context.ranks.on_progress()
            return {attempt: future.result() for attempt, future in futures.items()}
        except sandbox.SandboxError as error:
            raise RewardError(f"the reward `code`: {error}") from error
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)

    def _score(self, batch: RewardBatch, number: int, verdict: _Verdict, count: int) -> float | None:
        name = self._settings.name or self._settings.default_name()
        batch.scored[number].logged.append((f"{name}/timed_out", float(verdict.timed_out)))
        if verdict.fault:
            self._say_once(f"warning: {batch.rows[number].where}: not scored, as its tests {verdict.fault}")
            return None
        return float(verdict.passed == count) if self._stops_early else verdict.passed / count

    def _judge(self, problem: _Problem, program: str, cancelled: threading.Event) -> _Verdict:
        if isinstance(problem.tests, Streams):
            return self._run_on_each_input(program, problem.tests, cancelled)
        return self._call_from_a_checker(program, problem.tests, problem.starter.helpers, cancelled)

    def _run_on_each_input(self, program: str, tests: Streams, cancelled: threading.Event) -> _Verdict:
        passed, timed_out = 0, False
        for given, expected in tests.cases:
            result = sandbox.run(sandbox.Program(program, given), self._limits, cancelled)
            is_right = result.ok and same_output(result.stdout, expected)
            passed, timed_out = passed + is_right, timed_out or result.limit == "time"
            if cancelled.is_set() or (self._stops_early and not is_right):
                break
        return _Verdict(passed, timed_out)

    def _call_from_a_checker(
        self, program: str, tests: Asserts | Calls, helpers: str, cancelled: threading.Event
    ) -> _Verdict:
        request = marshal.dumps(vars(tests) | {"helpers": helpers, "stops_early": self._stops_early})
        # With the tests' seed, a program could draw their random cases, and so their answers, for itself.
        seed = int.from_bytes(hashlib.sha256(marshal.dumps(tests.cases, 2)).digest()[:8])
        shared = (values.__name__, remote.__name__)
        checked, served = sandbox.run_pair(
            sandbox.Program(
                f"from {checker.__name__} import main; main()",
                request,
                seed=seed,
                modules=(*shared, checker.__name__),
            ),
            sandbox.Program(
                f"from {server.__name__} import main; main(with_typing={isinstance(tests, Calls)})",
                files={server.SOLUTION: program},
                modules=(*shared, server.__name__),
            ),
            self._limits,
            cancelled,
        )
        lines = checked.stdout.splitlines()
        faults = [line.removeprefix(checker.FAULT) for line in lines if line.startswith(checker.FAULT)]
        timed_out = "time" in (checked.limit, served.limit)
        return _Verdict(lines.count(checker.PASSED), timed_out, faults[0] if faults else None)


def same_output(printed: str, expected: str) -> bool:
    """Compare two outputs by lines and words. Only an expected decimal fraction has a tolerance."""
    ours, theirs = (
        [line.split() for line in text.split("\n") if line.strip()] for text in (printed, expected)
    )
    return len(ours) == len(theirs) and all(
        len(a) == len(b) and all(map(_same_word, a, b)) for a, b in zip(ours, theirs, strict=True)
    )


def _same_word(printed: str, expected: str) -> bool:
    if printed != expected and "." in expected.strip("."):
        with suppress(ValueError):
            return math.isfinite(float(expected)) and checker.is_close(float(printed), float(expected))
    return printed == expected


@cache
def _refuse_if_readable(path: str) -> None:
    if path and sandbox.is_readable(path):
        raise InputError(
            f"{path} lies among the interpreter's own files, where a program could read the tests; move it"
        )
