"""Metrics that ask a model how likely a text is."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from more_itertools import sliced

from trainer.engine.method import Context
from trainer.text.distribution import Distribution
from trainer.text.layout import Group
from trainer.text.model import Scorer
from trainer.text.rewards.batch import Batch
from trainer.text.sizing import TOKENS_PER_PASS

RAW = Distribution(stop_ids=())


@dataclass(frozen=True)
class Evaluation:
    """A whole split with its completions, and the means to score them."""

    batch: Batch
    completions: list[Group]  # a group for each row
    references: list[Group]
    policy: Scorer
    start_model: Callable[[], Scorer]
    distribution: Distribution
    context: Context


def kl(evaluation: Evaluation) -> tuple[float, list[float]]:
    """log pi - log pi_start of a whole completion. If they are sampled, the mean estimates the KL."""
    own, start = (
        log_likelihoods(model, evaluation.completions, evaluation.distribution, evaluation.context)
        for model in (evaluation.policy, evaluation.start_model())
    )
    each = [a - b for a, b in zip(own, start, strict=True)]
    return statistics.fmean(each), each


def perplexity_of_references(evaluation: Evaluation) -> tuple[float, list[float]]:
    return _perplexity(evaluation.policy, evaluation.references, evaluation.context)


def perplexity_of_completions(evaluation: Evaluation) -> tuple[float, list[float]]:
    return _perplexity(evaluation.start_model(), evaluation.completions, evaluation.context)


@torch.no_grad()
def log_likelihoods(
    model: Scorer, groups: Sequence[Group], distribution: Distribution, context: Context
) -> list[float]:
    """Of each group, summed over its completions. The ranks share the work, and all get the whole result."""
    mine = context.ranks.share(groups)
    at_once = max(1, TOKENS_PER_PASS[context.device.type] // max(group.size for group in groups))
    sums: list[float] = []
    for part in sliced(mine, at_once):
        if context.stop_requested():
            break
        scores = distribution.score(model, part).sum(1).cpu()
        sums += [each.sum().item() for each in scores.split([len(group.completions) for group in part])]
        context.ranks.on_progress()
    context.stop_point()
    return context.ranks.concatenate(sums)


def _perplexity(model: Scorer, groups: Sequence[Group], context: Context) -> tuple[float, list[float]]:
    sums, counts = log_likelihoods(model, groups, RAW, context), [group.predicted for group in groups]
    each = [_exp(-total / count) for total, count in zip(sums, counts, strict=True)]
    return _exp(-sum(sums) / sum(counts)), each


def _exp(nats: float) -> float:
    return math.exp(nats) if nats < 700 else math.inf
