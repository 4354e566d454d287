"""Which training rows each step takes: by epochs, by given weights, or by what they have taught so far."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from trainer.engine import randomness
from trainer.spec.job import Job
from trainer.text.config.job import TextJob

# How likely a row is to be drawn, by its level: it is new; its last group had unequal rewards; its last one,
# two, or three or more had equal ones. The last weight is the floor by which no row vanishes.
_WEIGHTS = np.array([1, 1, 1 / 8, 1 / 16, 1 / 32])
_NEW, _TEACHING, _LAST = 0, 1, len(_WEIGHTS) - 1


class DataOrder:
    """The training rows of each step: epochs, or independent draws in proportion to weights."""

    def __init__(self, job: Job, rows: int, weights: Sequence[float] | None) -> None:
        """`job` may be one source of a mixture, which gets its share of a step, in an order of its own."""
        self._seed, self._size, self._rows, self._shuffles = job.seed, job.train.batch_size, rows, True
        if isinstance(job, TextJob):
            self._size, self._shuffles = job.rows_in_a_step, job.data.shuffle
            self._seed = randomness.seed_for(job.seed, job.source_name) if job.source_name else job.seed
        self._cumulative = None if weights is None else np.cumsum(np.divide(weights, max(weights)))

    def rows(self, step: int, refill: int = 0) -> list[int]:
        """Return a step's row numbers. A refill is a further batch, which does not move the epoch on."""
        if not (self._shuffles or refill):
            return [number % self._rows for number in range((step - 1) * self._size, step * self._size)]
        if self._cumulative is None and not refill:
            return randomness.batch_rows(self._seed, step, self._size, self._rows)
        points = randomness.generator(self._seed, "order", step).random((refill + 1, self._size))[refill]
        if self._cumulative is None:
            return (points * self._rows).astype(int).tolist()
        return np.searchsorted(self._cumulative, points * self._cumulative[-1], side="right").tolist()


class Curriculum(DataOrder):
    """This draws the rows that still teach. It is a part of a checkpoint, with one byte for each row.

    A group whose rewards are all equal has no gradient, and its row will probably give another such group.
    The rows of a step follow from the groups of the steps before it, less those that `sampling.lag` overlaps.
    Later ones are kept apart, so a step that is cut short and repeated draws the same rows again.
    """

    def __init__(self, job: TextJob, rows: int) -> None:
        super().__init__(job, rows, None)
        self._levels, self._lag = np.zeros(rows, np.uint8), job.sampling.lag
        self._recent = np.zeros((0, 4), np.int64)  # a group's step, refill and row, and whether it teaches

    def rows(self, step: int, refill: int = 0) -> list[int]:
        """Draw a step's rows by their weights. None is drawn twice, unless the step has more than all."""
        levels, draws = self._levels_for(step), randomness.generator(self._seed, "curriculum", step, refill)
        members = [np.flatnonzero(levels == level) for level in range(len(_WEIGHTS))]
        rounds, rest = divmod(self._size, self._rows)
        left = np.array(list(map(len, members)))
        for _ in range(rest):
            left[draws.choice(len(left), p=left * _WEIGHTS / (left @ _WEIGHTS))] -= 1
        chosen = (
            draws.choice(own, len(own) - n, replace=False) for own, n in zip(members, left, strict=True)
        )
        return draws.permutation(np.concatenate([*[np.arange(self._rows)] * rounds, *chosen])).tolist()

    def observe(self, step: int, refill: int, groups: Sequence[tuple[int, bool]]) -> None:
        """Note for each group of a draw its row, and whether its rewards were unequal."""
        self._levels, (steps, refills) = self._levels_for(step), self._recent.T[:2]
        is_open = (steps >= step - self._lag) & ((steps < step) | (refills < refill))
        self._recent = np.concatenate([self._recent[is_open], [(step, refill, *each) for each in groups]])

    def shares(self, step: int) -> dict[str, float]:
        """Return the shares of the rows that are new, and that taught when last drawn, before a step."""
        levels = self._levels_for(step)
        return {"new": float(np.mean(levels == _NEW)), "teaching": float(np.mean(levels == _TEACHING))}

    def state_dict(self) -> Mapping[str, Tensor]:
        return {"levels": torch.from_numpy(self._levels), "recent": torch.from_numpy(self._recent)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if len(state["levels"]) != self._rows:
            raise RuntimeError(f"it is of {len(state['levels'])} rows, and the data has {self._rows}")
        self._levels, self._recent = (state[name].cpu().numpy().copy() for name in ("levels", "recent"))

    def _levels_for(self, step: int) -> np.ndarray:
        levels = self._levels.copy()
        for _, _, row, teaches in self._recent[self._recent[:, 0] < step - self._lag]:
            levels[row] = _TEACHING if teaches else min(max(levels[row], _TEACHING) + 1, _LAST)
        return levels
