"""The figures that a step logs about its rollouts."""

import statistics
from collections.abc import Sequence
from itertools import compress, repeat

from trainer.text import rewards
from trainer.text.rollout.tool_metrics import tool_metrics
from trainer.text.types import Trajectory
from trainer.usercode.rewards import mean


def rollout_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float | None]:
    """Return the mean rewards and lengths of some trajectories, and the share that was cut off."""
    return (
        rewards.summarise([each.scored for each in trajectories])
        | {
            "completion_length": mean(each.action_count for each in trajectories),
            "truncated": mean(each.finish_reason == "length" for each in trajectories),
        }
        | tool_metrics(trajectories)
    )


def step_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float | None]:
    """Return `rollout_metrics`, with each reward's standard deviation and the entropy of a token.

    The entropy is the mean of -log p over the tokens that were drawn, which costs no pass over the logits.
    """
    metrics = rollout_metrics(trajectories)
    for name in trajectories[0].scored.parts:
        scores = [score for each in trajectories if (score := each.scored.parts[name]) is not None]
        metrics[f"rewards/{name}/std"] = statistics.pstdev(scores) if scores else None
    drawn = (sum(compress(each.sampler_logprobs, each.action_mask or repeat(True))) for each in trajectories)
    return metrics | {"entropy": -sum(drawn) / sum(each.action_count for each in trajectories)}
