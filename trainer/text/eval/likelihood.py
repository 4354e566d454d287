"""Metrics that ask a model how likely a text is."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from more_itertools import chunked, divide, flatten, repeat_each

from trainer.engine.method import Context
from trainer.text.config.prompts import image_places
from trainer.text.data.exchange import bring_images
from trainer.text.learner import MicroBatch
from trainer.text.memory.sizing import TOKENS_PER_PASS
from trainer.text.models.head import Distribution
from trainer.text.models.language_model import SupportsPredict
from trainer.text.rewards.batch import RewardBatch
from trainer.text.types import Group, trajectories_of

RAW = Distribution(stop_ids=())


@dataclass(frozen=True)
class Evaluation:
    """A whole split with its completions, and the means to score them."""

    batch: RewardBatch
    completions: list[Group]  # a group for each completion
    references: list[Group]
    policy: SupportsPredict
    start_model: Callable[[], SupportsPredict]
    distribution: Distribution
    context: Context
    windows: Mapping[int, list[Group]] = field(default_factory=dict)  # of the joined references, by stride


def kl(evaluation: Evaluation) -> tuple[float, list[float]]:
    """Return the mean and each completion's log pi - log pi_start. For samples, the mean estimates the KL."""
    own, start = (
        log_likelihoods(model, evaluation.completions, evaluation.distribution, evaluation.context)
        for model in (evaluation.policy, evaluation.start_model())
    )
    each = [a - b for a, b in zip(own, start, strict=True)]
    return statistics.fmean(each), each


def perplexity_of_references(evaluation: Evaluation) -> tuple[float, list[float]]:
    """Return the perplexity of the references under the policy, overall and for each completion's row."""
    overall, rows = _perplexity(evaluation.policy, evaluation.references, evaluation.context)
    return overall, list(repeat_each(rows, len(evaluation.completions) // len(rows)))


def perplexity_in_windows(stride: int, evaluation: Evaluation) -> tuple[float, None]:
    """Return the perplexity under the policy of all the references as one text."""
    return _perplexity(evaluation.policy, evaluation.windows[stride], evaluation.context)[0], None


def perplexity_of_completions(evaluation: Evaluation) -> tuple[float, list[float]]:
    """Return the perplexity of the completions under the starting model, overall and for each row."""
    return _perplexity(evaluation.start_model(), evaluation.completions, evaluation.context)


def log_likelihoods(
    model: SupportsPredict, groups: Sequence[Group], distribution: Distribution, context: Context
) -> list[float]:
    """Return each group's log-probability, summed over its completions. The ranks share the work."""

    def sums(part: Sequence[Group]) -> torch.Tensor:
        return MicroBatch(trajectories_of(part), distribution, context.device).logprobs(model).sampled.sum(1)

    return score_groups(sums, groups, context)


@torch.no_grad()
def score_groups(
    score: Callable[[Sequence[Group]], torch.Tensor], groups: Sequence[Group], context: Context
) -> list[float]:
    """Return each group's sum of a figure that `score` gives for every completion of some groups, as [S].

    Every rank calls this with all the groups, and they share the passes.
    """
    at_once = max(1, TOKENS_PER_PASS[context.device.type] // max(group.size for group in groups))
    by_rank = context.plan_passes(
        lambda size: [list(chunked(each, at_once)) for each in divide(size, groups)]
    )
    sums: list[float] = []
    if any(any(map(image_places, (group.prompt.ids, *group.completions))) for group in groups):
        own = flatten(context.with_padding(by_rank)[context.ranks.rank])
        bring_images(
            context.ranks, ([*group.prompt.ids, *each] for group in own for each in group.completions)
        )
    for part, is_padding in context.in_lockstep(by_rank):
        scores = score(part).cpu().split([len(group.completions) for group in part])
        sums += [each.sum().item() for each in scores] * (not is_padding)
    return context.ranks.concatenate(sums)


def _perplexity(
    model: SupportsPredict, groups: Sequence[Group], context: Context
) -> tuple[float, list[float]]:
    sums, counts = log_likelihoods(model, groups, RAW, context), [group.predicted for group in groups]
    each = [_exp(-total / count) for total, count in zip(sums, counts, strict=True)]
    return _exp(-sum(sums) / sum(counts)), each


def _exp(nats: float) -> float:
    return math.exp(nats) if nats < 700 else math.inf
