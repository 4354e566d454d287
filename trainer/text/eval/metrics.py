"""Metrics: what an evaluation reports besides its rewards. Every rank has the whole split's completions."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from more_itertools import sliced, sliding_window

from trainer.engine import randomness
from trainer.engine.method import Context
from trainer.errors import RlkError
from trainer.text import rewards
from trainer.text.config.scores import (
    AnyMetric,
    CiderSettings,
    DiversitySettings,
    KlSettings,
    PerplexitySettings,
)
from trainer.text.eval import likelihood
from trainer.text.eval.likelihood import Evaluation
from trainer.text.rewards.batch import PythonFunction, RewardBatch
from trainer.text.rewards.overlap import Sacrebleu, stripped
from trainer.usercode.recording import RECORDED_TYPES, recorded
from trainer.usercode.rewards import Verdict, accept, mean, verdict_of
from trainer.usercode.settings import PythonSettings

_BETWEEN_HEARTBEATS = 256

# The split's figure, or several by name, and each completion's own if it has one.
Measured = tuple[float | Mapping[str, float | None] | None, Sequence[float | None] | None]
_ORDERS, _SIGMA = range(1, 5), 6.0
Ngram = tuple[str, ...]
_SEGMENT = 100


@dataclass(frozen=True)
class Figures:
    """The metrics' values by name, for the whole split and for each completion."""

    overall: dict[str, float | None]
    each: list[dict[str, float | None]]


class Metrics:
    """This computes the entries of a job's `metrics`."""

    def __init__(self, settings: Sequence[AnyMetric], context: Context) -> None:
        self._context = context
        named = {entry.name or entry.default_name(): entry for entry in settings}
        self._measures = {name: self._build(name, entry) for name, entry in named.items()}

    def measure(self, evaluation: Evaluation) -> Figures:
        """Compute every metric of an evaluation. Every rank must call this."""
        figures = Figures({}, [{} for _ in evaluation.batch.rows])
        for name, measure in self._measures.items():
            self._context.stop_point()
            overall, each = measure(evaluation)
            if isinstance(overall, Mapping):
                figures.overall.update({f"{name}/{part}": _finite(value) for part, value in overall.items()})
            else:
                figures.overall[name] = _finite(overall)
            for found, value in zip(figures.each, each or (), strict=each is not None):
                found[name] = _finite(value)
        return figures

    def _build(self, name: str, entry: AnyMetric) -> Callable[[Evaluation], Measured]:
        match entry:
            case KlSettings():
                return likelihood.kl
            case PerplexitySettings(stride=int(stride)):
                return partial(likelihood.perplexity_in_windows, stride)
            case PerplexitySettings(of="references"):
                return likelihood.perplexity_of_references
            case PerplexitySettings():
                return likelihood.perplexity_of_completions
            case CiderSettings():
                return _cider
            case DiversitySettings():
                return lambda evaluation: (diversity(evaluation.batch.texts), None)
            case PythonSettings():
                function = None if self._context.replays else PythonFunction(entry, "metric")
                return partial(self._users, name, function)
            case _ if entry.type in RECORDED_TYPES:
                scorer = None if self._context.replays else rewards.scorer_for(entry, self._context)
                return partial(self._scored, partial(self._recorded_scores, name, scorer), None)
            case _:
                own = rewards.scorer_for(entry, self._context)
                corpus = own.corpus if isinstance(own, Sacrebleu) else None
                return partial(self._scored, lambda batch, place: own(batch), corpus)

    def _scored(
        self,
        score: Callable[[RewardBatch, int], Sequence[float | None]],
        corpus: Callable[[RewardBatch], float | None] | None,
        evaluation: Evaluation,
    ) -> Measured:
        """Score a split in parts. `score` takes a part, and the number of its first completion."""
        ranks, batch = self._context.ranks, evaluation.batch
        scores: list[float | None] = []
        notes = []
        for share in self._context.shares(range(len(batch.rows)), _BETWEEN_HEARTBEATS):
            for part in sliced(share, _BETWEEN_HEARTBEATS):
                scores += score(batch.part(part), part[0])
                notes += [(batch.scored[n].logged, batch.scored[n].extra) for n in part]
                ranks.on_progress()
        scores = ranks.concatenate(scores)
        # What a judge has logged of one rank's share must reach the others.
        for scored, note in zip(batch.scored, ranks.concatenate(notes), strict=True):
            scored.logged, scored.extra = note
        return corpus(batch) if corpus else mean(scores), scores

    def _recorded_scores(
        self, name: str, scorer: rewards.RewardFunction | None, batch: RewardBatch, place: int
    ) -> list[float | None]:
        def call() -> Verdict:
            assert scorer is not None
            return verdict_of(scorer, batch)

        return accept(self._recorded(name, batch, place, call), batch)

    def _recorded(self, name: str, batch: RewardBatch, place: int, call: Callable[[], Verdict]) -> Verdict:
        seed, where = (
            randomness.seed_for("metric", name, place),
            f"{len(batch.rows)} completions for the metric '{name}'",
        )
        verdict: Verdict = recorded(self._context.journal, seed, rewards.request_of(batch), where, name, call)
        return verdict

    def _users(self, name: str, function: PythonFunction | None, evaluation: Evaluation) -> Measured:
        """Call a user's metric once with the whole split, so that it can compute a figure of the corpus."""

        def call() -> Verdict:
            figure: dict[str, Any] = {}

            def score(batch: RewardBatch) -> Sequence[float | None]:
                assert function is not None
                figure["overall"], each = _measured(function, batch)
                return each or ()

            return verdict_of(score, evaluation.batch) | figure

        # What the function logs must reach the other ranks too, since `train.best` may name it.
        verdict = self._context.ranks.run_on_main(lambda: self._recorded(name, evaluation.batch, 0, call))
        return verdict["overall"], accept(verdict, evaluation.batch) or None


def _measured(function: PythonFunction, batch: RewardBatch) -> Measured:
    result = function.call(batch)
    if isinstance(result, Mapping):
        return {str(part): _number(function, value) for part, value in result.items()}, None
    if result is None or isinstance(result, Real) or getattr(result, "ndim", None) == 0:
        return _number(function, result), None
    scores = [_finite(score) for score in function.scores(result, len(batch.rows))]
    return mean(scores), scores


def _cider(evaluation: Evaluation) -> Measured:
    scores = cider(*stripped(evaluation.batch))
    return mean(scores), scores


def _number(function: PythonFunction, value: Any) -> float | None:
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError):
        raise RlkError(f"{function.title} returned {value!r:.80} where a number belongs") from None


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def cider(texts: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """Return each text's score against its references. Case and punctuation do not count.

    CIDEr-D (Vedantam et al., 2015) weighs an n-gram by how rare it is among a split's references. The usual
    package for it needs Java, and is no longer kept.

        g(s)     = count of an n-gram in s * log(rows / rows whose references hold it)
        sim(c,r) = min(g(c), g(r)) . g(r) / (|g(c)| |g(r)|) * exp(-(len(c) - len(r))^2 / (2 * 6^2))
        CIDEr-D  = 10 * mean of sim(c, r) over n = 1..4 and the references r
    """
    worded = [list(map(_words, own)) for own in references]
    rows_with = Counter(
        gram
        for own in worded
        for gram in {g for words in own for n in _ORDERS for g in sliding_window(words, n)}
    )

    def tf_idf(words: list[str], n: int) -> dict[Ngram, float]:
        counts = Counter(sliding_window(words, n))
        return {
            gram: count * math.log(len(texts) / max(1, rows_with[gram])) for gram, count in counts.items()
        }

    def similarity(ours: list[str], theirs: list[str], n: int) -> float:
        penalty = math.exp(-((len(ours) - len(theirs)) ** 2) / (2 * _SIGMA**2))
        return _clipped_cosine(tf_idf(ours, n), tf_idf(theirs, n)) * penalty

    return [
        10 * statistics.fmean(similarity(ours, theirs, n) for theirs in own for n in _ORDERS)
        for ours, own in zip(map(_words, texts), worded, strict=True)
    ]


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _clipped_cosine(ours: Mapping[Ngram, float], theirs: Mapping[Ngram, float]) -> float:
    norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
    shared = sum(min(weight, theirs[gram]) * theirs[gram] for gram, weight in ours.items() if gram in theirs)
    return shared / norms if norms else 0.0


def diversity(texts: Sequence[str]) -> dict[str, float | None]:
    """Return the distinct share, entropy and count of unique 1- and 2-grams, and the texts' MSTTR."""
    worded = [re.findall(r"\w+", text.lower()) for text in texts]
    figures: dict[str, float | None] = {}
    for n in (1, 2):
        counts = Counter(tuple(words[at : at + n]) for words in worded for at in range(len(words) - n + 1))
        total = counts.total()
        bits = sum(count * math.log2(total / count) for count in counts.values())
        figures[f"distinct_{n}"] = len(counts) / total if total else None
        figures[f"entropy_{n}"] = bits / total if total else None
        figures[f"unique_{n}"] = sum(count == 1 for count in counts.values())
    # The mean segmental type-token ratio: unlike distinct_1, it does not fall as the set grows.
    stream = [word for words in worded for word in words]
    starts = range(0, len(stream) - _SEGMENT + 1, _SEGMENT)
    return figures | {"msttr": mean(len(set(stream[at : at + _SEGMENT])) / _SEGMENT for at in starts)}
