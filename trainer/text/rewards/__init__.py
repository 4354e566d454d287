"""Rewards: several sources, weighted and summed, any of which may abstain."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence

from trainer.engine.method import Context
from trainer.errors import RlkError
from trainer.text.rewards import overlap, rules
from trainer.text.rewards.batch import Batch, Scored
from trainer.text.rewards.classifier import Classifier
from trainer.text.rewards.python import PythonFunction
from trainer.text.score_settings import AnyReward

Scorer = Callable[[Batch], Sequence[float | None]]


def scorer_for(entry: AnyReward, context: Context) -> Scorer:
    match entry.type:
        case "classifier":
            return Classifier(entry, context)
        case "python":
            return PythonFunction(entry)
        case "regex":
            return rules.Regex(entry)
        case "length":
            return rules.Length(entry)
        case "exact_match":
            return rules.ExactMatch()
        case "numeric_answer":
            return rules.NumericAnswer()
        case "rouge1" | "rouge2" | "rougeL" | "rougeLsum":
            return overlap.Rouge(entry)
        case "bleu" | "chrf" | "ter":
            return overlap.Sacrebleu(entry)
        case "meteor":
            return overlap.Meteor(entry)
        case "bertscore":
            return overlap.BertScore(entry, context)


def _complement(scorer: Scorer) -> Scorer:
    return lambda batch: [None if score is None else 1 - score for score in scorer(batch)]


class Rewards:
    def __init__(self, settings: Sequence[AnyReward], context: Context) -> None:
        self._sources: dict[str, tuple[float, Scorer]] = {}
        for number, entry in enumerate(settings, 1):
            name = entry.name or entry.default_name()
            scorer = scorer_for(entry, context)
            if entry.type == "ter":  # an error rate, and rewards are maximised
                scorer = _complement(scorer)
            self._sources[f"{name}_{number}" if name in self._sources else name] = (entry.weight, scorer)

    def score(self, batch: Batch) -> list[Scored]:
        if not batch.rows:
            return []
        for name, (weight, scorer) in self._sources.items():
            for row, scored, score in zip(batch.rows, batch.scored, scorer(batch), strict=True):
                if score is not None and math.isinf(score):
                    raise RlkError(f"the reward '{name}' gave {score} for a completion of {row.where}")
                scored.parts[name] = None if score is None or math.isnan(score) else score
                if score is not None and not math.isnan(score):
                    scored.reward = (scored.reward or 0.0) + weight * score
        return batch.scored


def mean(values: Iterable[float | None]) -> float | None:
    """Of the values that are there."""
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


def summarise(scored: Sequence[Scored]) -> dict[str, float | None]:
    rewards = [entry.reward for entry in scored if entry.reward is not None]
    logged = [pair for entry in scored for pair in entry.logged]
    own = {
        "reward": mean(rewards),
        "reward_std": statistics.pstdev(rewards) if rewards else None,
        "unscored": 1 - len(rewards) / len(scored),
    }
    parts = {f"rewards/{name}": mean(entry.parts[name] for entry in scored) for name in scored[0].parts}
    custom = {
        f"custom/{name}": mean(value for key, value in logged if key == name)
        for name, _ in dict(logged).items()
    }
    return own | parts | custom if parts else custom
