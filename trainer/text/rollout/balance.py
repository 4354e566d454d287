"""Deal a step's prompts to the ranks so that they finish sampling together."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

import torch
from torch import Tensor

from trainer.text.types import Example


class LengthHistory:
    """How many tokens each row's group drew when it was last sampled. It is a part of a checkpoint.

    A step reads only what was known when its rollouts began, so that a resume deals it alike.
    """

    is_optional = True  # a checkpoint of one rank has none

    def __init__(self, sources: Iterable[str | None], lag: int) -> None:
        self._sources, self._lag = {name: number for number, name in enumerate(sources)}, lag
        self._tokens: dict[tuple[int, int], dict[int, int]] = {}  # by source and row, and then by step

    def observe(self, step: int, examples: Sequence[Example], tokens: Sequence[int]) -> None:
        """Note how many tokens the group of each of a step's prompts has drawn."""
        for example, count in zip(examples, tokens, strict=True):
            by_step = self._tokens.setdefault(self._key(example), {})
            for outdated in sorted(each for each in by_step if each < step - self._lag)[:-1]:
                del by_step[outdated]
            by_step[step] = count

    def deal(self, step: int, examples: Sequence[Example], ranks: int) -> list[list[int]] | None:
        """Return the numbers of each rank's prompts, or None if none has been sampled before."""
        known = {}
        for number, example in enumerate(examples):
            by_step = self._tokens.get(self._key(example), {})
            if steps := [each for each in by_step if each < step - self._lag]:
                known[number] = by_step[max(steps)]
        if not known:
            return None
        usual = fmean(known.values())
        return longest_first([known.get(number, usual) + 1 for number in range(len(examples))], ranks)

    def state_dict(self) -> Mapping[str, Tensor]:
        rows = sorted((*key, *each) for key, by_step in self._tokens.items() for each in by_step.items())
        return {"tokens": torch.tensor(rows, dtype=torch.long).view(-1, 4)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._tokens = {}
        for source, row, step, count in state["tokens"].tolist():
            self._tokens.setdefault((source, row), {})[step] = count

    def _key(self, example: Example) -> tuple[int, int]:
        return self._sources[example.source], example.number or 0


def longest_first(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Return the numbers of each rank's items. From the costliest down, each goes to the least loaded."""
    shares, loads = [list[int]() for _ in range(ranks)], [0.0] * ranks
    for number in sorted(range(len(costs)), key=lambda number: -costs[number]):
        rank = loads.index(min(loads))
        shares[rank].append(number)
        loads[rank] += costs[number]
    return shares
