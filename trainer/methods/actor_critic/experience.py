"""What a rollout leaves for the update. Every rank holds all of it, so any rank can take any completion."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.engine import randomness
from trainer.text.learner import MicroBatch
from trainer.text.models.distribution import Tokens
from trainer.text.types import Group, Trajectory


def groups_of(episodes: Iterable[Trajectory]) -> list[Group]:
    """Return each trajectory as a group of its own, which is what a model reads."""
    return [Group.of([each]) for each in episodes]


@dataclass(frozen=True)
class Experience:
    """Trajectories, and [N] numbers for their tokens as those stood before the update."""

    trajectories: Sequence[Trajectory]
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor

    @property
    def groups(self) -> list[Group]:
        """The trajectories as a model reads them, each as a group of its own."""
        return groups_of(self.trajectories)

    @property
    def tokens(self) -> Tokens:
        """The N completion tokens, laid end to end."""
        return Tokens.of(self.groups, self.log_probs.device)

    @property
    def token_count(self) -> int:
        return len(self.log_probs)

    def of(self, batch: MicroBatch) -> "Experience":
        """Return the part that a micro-batch holds."""
        return self.select([self.trajectories.index(each) for each in batch.trajectories])

    def select(self, numbers: Sequence[int]) -> "Experience":
        """Return the trajectories with these numbers, with their tokens' columns."""
        lengths = [episode.action_count for episode in self.trajectories]

        def of(column: Tensor) -> Tensor:
            by_episode = column.split(lengths)
            return torch.cat([by_episode[number] for number in numbers])

        columns = (self.log_probs, self.values, self.advantages, self.returns)
        return Experience([self.trajectories[number] for number in numbers], *map(of, columns))

    def minibatches(self, epochs: int, count: int, *key: int | str) -> Iterator["Experience"]:
        """Yield minibatches of whole completions, shuffled anew for each epoch and alike on every rank."""
        for numbers in randomness.minibatches(len(self.trajectories), epochs, count, *key):
            yield self.select(sorted(numbers))
