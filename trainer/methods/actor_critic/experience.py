"""What a rollout leaves for the update. Every rank holds all of it, so any rank can take any completion."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from more_itertools import sliced
from torch import Tensor

from trainer.engine import randomness
from trainer.engine.method import Context
from trainer.text.distribution import Tokens
from trainer.text.episodes import Episode, group_of
from trainer.text.layout import Group


def groups_of(episodes: Iterable[Episode]) -> list[Group]:
    return [group_of([episode]) for episode in episodes]


@dataclass(frozen=True)
class Experience:
    """Episodes, and [N] numbers for their tokens as they stood before the update."""

    episodes: Sequence[Episode]
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor

    @property
    def groups(self) -> list[Group]:
        return groups_of(self.episodes)

    @property
    def tokens(self) -> Tokens:
        return Tokens.of(self.groups, self.log_probs.device)

    @property
    def token_count(self) -> int:
        return len(self.log_probs)

    def select(self, numbers: Sequence[int]) -> "Experience":
        lengths = [len(episode.completion.ids) for episode in self.episodes]

        def of(column: Tensor) -> Tensor:
            by_episode = column.split(lengths)
            return torch.cat([by_episode[number] for number in numbers])

        columns = (self.log_probs, self.values, self.advantages, self.returns)
        return Experience([self.episodes[number] for number in numbers], *map(of, columns))

    def minibatches(self, epochs: int, count: int, *key: int | str) -> Iterator["Experience"]:
        """Whole completions, shuffled anew for each epoch, and the same on every rank."""
        for numbers in randomness.minibatches(len(self.episodes), epochs, count, *key):
            yield self.select(sorted(numbers))

    def micro_batches(self, context: Context) -> list["Experience"]:
        """This rank's share, which may be nothing."""
        share, size = context.ranks.share(range(len(self.episodes))), context.micro_batch_size
        return [self.select(part) for part in sliced(share, size)]
