"""Score given completions outside of a learner."""

import torch

from trainer.text.learner import MicroBatch
from trainer.text.types import trajectories_of


def score(distribution, model, groups):
    """Return the [S, T] log-probabilities of the groups' completions, as they are sampled."""
    device = getattr(model, "device", "cpu")
    return MicroBatch(trajectories_of(groups), distribution, torch.device(device)).logprobs(model).sampled
