"""From a log to training windows. A transition is the row (observation, action, reward, V)."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from trainer.errors import InputError
from trainer.methods.trajectory.logs import Log

UNKNOWN = -1  # a token after a timeout, which the loss skips


def columns_of(log: Log, gamma: float, termination_penalty: float | None) -> list[np.ndarray]:
    """V_t = r_(t+1) + gamma * r_(t+2) + ..., after the penalty has replaced each terminal's reward."""
    rewards = log.rewards.copy()
    if termination_penalty is not None:
        rewards[log.ends[log.terminated] - 1] = termination_penalty
    values = np.empty_like(rewards)
    for rows in log.episodes():
        later = rewards[rows][:0:-1].tolist()
        values[rows] = list(accumulate(later, lambda value, reward: reward + gamma * value, initial=0.0))[
            ::-1
        ]
    return [*log.observations.T, *log.actions.T, rewards, values]


class Windows:
    """One starts at every step but an episode's last. Only the log's tokens are stored."""

    def __init__(self, log: Log, tokens: np.ndarray, length: int, stride: int, stop: int) -> None:
        self._tokens, self._ends, self._offsets = tokens, log.ends, stride * np.arange(length)
        self._filler = np.where(log.terminated, stop, UNKNOWN)
        self._windows_so_far = log.ends - np.arange(1, len(log.ends) + 1)
        if not len(self):
            raise InputError(f"{log.where}: no episode has more than one step")

    def __len__(self) -> int:
        return int(self._windows_so_far[-1])

    def __getitem__(self, numbers: Sequence[int]) -> np.ndarray:
        """[windows, length * D], row after row."""
        episodes = self._windows_so_far.searchsorted(numbers, side="right")
        rows = (np.asarray(numbers, int) + episodes)[:, None] + self._offsets
        is_real = rows < self._ends[episodes, None]
        found = np.where(is_real[..., None], self._tokens[rows * is_real], self._filler[episodes, None, None])
        return found.reshape(len(numbers), -1)
