"""Seconds per planned action at the paper's Hopper shape: cached and side by side, or uncached and alone.

The weights are random, since the work does not depend on them. The context is full, as in most of an episode.
"""

import argparse
import time

import numpy as np
import torch

from trainer.methods.trajectory.model import Gpt, GptConfig, Model, fit_bins
from trainer.methods.trajectory.policy import Memory, PlanningPolicy
from trainer.methods.trajectory.settings import PlanningSettings
from trainer.runs import provenance

HOPPER = GptConfig(observations=11, actions=3, bins=100, window=10, layers=4, heads=4, width=128)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=2)
    episodes = parser.parse_args().episodes
    torch.manual_seed(0)
    generator, settings = np.random.default_rng(0), PlanningSettings()
    fitted = [fit_bins(generator.normal(size=10_000), HOPPER.bins, "quantile") for _ in range(HOPPER.columns)]
    model = Model(Gpt(HOPPER).eval(), fitted, 0.99, None, 1, None, {}, settings)
    history = generator.integers(HOPPER.bins, size=(episodes, 5, HOPPER.columns))
    observations = generator.normal(size=(episodes, HOPPER.observations))

    def timed(cached, groups):
        policy, start, actions = PlanningPolicy(model, settings, cached=cached), time.perf_counter(), []
        for group in groups:
            memories = [Memory((n,), history[n].tolist()) for n in group]
            actions += policy.act_together(memories, observations[group], [None] * len(group)).tolist()
        return (time.perf_counter() - start) / episodes, actions

    fast, fast_actions = timed(True, [list(range(episodes))])
    plain, plain_actions = timed(False, [[n] for n in range(episodes)])
    same = sum(ours == theirs for ours, theirs in zip(fast_actions, plain_actions, strict=True))
    print(f"{provenance.usable_cores()} cores of {provenance.processor()}; torch {torch.__version__}")
    print(f"uncached {plain:.2f} s, cached {fast:.2f} s: {plain / fast:.1f}x; {same}/{episodes} same actions")


if __name__ == "__main__":
    main()
