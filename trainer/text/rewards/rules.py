"""Scores that need no model: patterns, lengths, and whether an answer equals its reference."""

import json
import os
import re
import signal
import subprocess
import sys
import weakref
from pathlib import Path

from more_itertools import sliding_window

from trainer.engine.method import Context
from trainer.errors import RlkError
from trainer.text.config.numbers import same_number
from trainer.text.config.prompts import is_chat, text_of
from trainer.text.config.scores import (
    LengthSettings,
    MathAnswerSettings,
    RegexSettings,
    RepetitionPenaltySettings,
)
from trainer.text.rewards.batch import RewardBatch
from trainer.text.rewards.overlap import AgainstReferences


class ExactMatch(AgainstReferences):
    """This scores 1 if a completion equals one of its references, and otherwise 0."""

    def score(self, text: str, references: list[str]) -> float:
        return float(text in references)


class NumericAnswer(AgainstReferences):
    """This scores 1 if a completion's final number equals that of a reference, and otherwise 0."""

    def score(self, text: str, references: list[str]) -> float:
        return float(any(same_number(text, reference) for reference in references))


class Regex:
    """This scores 1 if a regular expression is found in a completion, and otherwise 0."""

    def __init__(self, settings: RegexSettings) -> None:
        self._pattern = re.compile(settings.pattern)

    def __call__(self, batch: RewardBatch) -> list[float]:
        return [float(self._pattern.search(text) is not None) for text in batch.texts]


class RepetitionPenalty:
    """This scores -1 if a completion shares an n-gram of words with its prompt, and otherwise 0."""

    def __init__(self, settings: RepetitionPenaltySettings) -> None:
        self._n = settings.ngram

    def __call__(self, batch: RewardBatch) -> list[float]:
        prompts = (map(text_of, row["prompt"]) if is_chat(row) else [row["prompt"]] for row in batch.rows)
        return [
            -1.0 if any(self._ngrams(each) & self._ngrams(text) for each in prompt) else 0.0
            for prompt, text in zip(prompts, batch.texts, strict=True)
        ]

    def _ngrams(self, text: str) -> set[tuple[str, ...]]:
        return set(sliding_window(re.findall(r"\w+", text.lower()), self._n))


class Length:
    """This scores the number of tokens, or with a target, minus the distance from it as a share of it."""

    def __init__(self, settings: LengthSettings) -> None:
        self._target = settings.target

    def __call__(self, batch: RewardBatch) -> list[float]:
        lengths = batch.lengths or [len(ids) for ids in batch.ids]
        if self._target is None:
            return list(map(float, lengths))
        return [-abs(length - self._target) / self._target for length in lengths]


class MathAnswer(AgainstReferences):
    """This scores 1 if a completion's answer is mathematically equal to a reference, and otherwise 0.

    The work is done in another process, since nothing else can interrupt arithmetic such as 9^9^9^9.
    """

    def __init__(self, settings: MathAnswerSettings, context: Context) -> None:
        self._seconds, self._context = settings.timeout_seconds, context
        self._worker: subprocess.Popen[str] | None = None

    def score(self, text: str, references: list[str]) -> float:
        worker = self._worker = self._worker or self._start()
        assert worker.stdin and worker.stdout
        print(json.dumps([text, references]), file=worker.stdin, flush=True)
        if verdict := worker.stdout.readline():
            return float(verdict)
        self._worker = None
        self._stop()
        if worker.returncode != -signal.SIGPROF:
            raise RlkError(f"math_answer: math-verify's process ended with the status {worker.returncode}")
        self._context.say(
            f"math_answer: {text[-60:]!r} scores 0, as it took over {self._seconds:g} s to check"
        )
        return 0.0

    def _start(self) -> "subprocess.Popen[str]":
        # It is run as a file, because importing this package would import torch. The order of sympy's
        # sets follows the hash seed.
        worker = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py")), str(self._seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # a signal that asks the run to stop must not fail its last step
        )
        self._stop = weakref.finalize(self, worker.communicate)  # it ends when its input does
        return worker
