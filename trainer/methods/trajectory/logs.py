"""Read logged episodes (D4RL and d3rlpy HDF5, NPZ with the same keys, Minari), and cut them into windows.

A transition is the row (observation, action, reward, V), and a window is some consecutive transitions.

Past a terminal, a window holds the stop token. What lies past a timeout is left out of the loss.
"""

import hashlib
import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from trainer.errors import InputError
from trainer.runs import files
from trainer.spec import refs

_SUFFIXES = (".hdf5", ".h5", ".npz")
_END_KEYS = ("timeouts", "truncations", "episode_terminals")
UNKNOWN = -1  # a token after a timeout, which the loss skips


@dataclass(frozen=True)
class Log:
    """Logged episodes, one after another, with a row for each step."""

    where: str
    observations: np.ndarray  # [rows, O]
    actions: np.ndarray  # [rows, A]
    rewards: np.ndarray  # [rows]
    ends: np.ndarray  # [episodes]: the row after each one's last
    terminated: np.ndarray  # [episodes]: False for one that was cut off
    source: dict[str, Any] = field(default_factory=dict)  # what Minari says of the environment

    @property
    def sizes(self) -> tuple[int, int]:
        return self.observations.shape[1], self.actions.shape[1]

    def episodes(self) -> list[slice]:
        return [slice(start, end) for start, end in zip([0, *self.ends[:-1]], self.ends, strict=True)]

    def returns(self) -> np.ndarray:
        return np.add.reduceat(self.rewards, [0, *self.ends[:-1]], dtype=np.float64)

    def check_sizes(self, observations: int, actions: int, other: str) -> None:
        if self.sizes != (observations, actions):
            raise InputError(
                f"{self.where}: has {self.sizes[0]} observation and {self.sizes[1]} action values a step, "
                f"but {other} has {observations} and {actions}"
            )

    def summaries(self) -> list[dict[str, Any]]:
        found = []
        for rows, terminated in zip(self.episodes(), self.terminated.tolist(), strict=True):
            content = b"".join(
                each[rows].tobytes() for each in (self.observations, self.actions, self.rewards)
            )
            found.append({"terminated": terminated, "sha256": hashlib.sha256(content).hexdigest()})
        return found


def read(paths: Sequence[Path], keep_observations: int | None) -> Log:
    """Read all the logs in these files and folders, and return them as one."""
    logs = []
    for path in paths:
        found = [file for file in refs.files_under(path) if file.suffix.lower() in _SUFFIXES]
        if not found:
            raise InputError(f"{path}: expected a Minari data set, or files ending in {', '.join(_SUFFIXES)}")
        logs += [_read_file(file, keep_observations) for file in found]
    return joined(logs, ", ".join(map(str, paths)), logs[0].source)


def joined(logs: Sequence[Log], where: str, source: dict[str, Any]) -> Log:
    for log in logs:
        log.check_sizes(*logs[0].sizes, logs[0].where)

    def column(name: str) -> np.ndarray:
        return (
            getattr(logs[0], name) if len(logs) == 1 else np.concatenate([getattr(log, name) for log in logs])
        )

    starts = np.cumsum([0, *(len(log.rewards) for log in logs[:-1])])
    ends = np.concatenate([start + log.ends for start, log in zip(starts, logs, strict=True)])
    return Log(
        where,
        column("observations"),
        column("actions"),
        column("rewards"),
        ends,
        column("terminated"),
        source,
    )


def from_arrays(arrays: Mapping[str, Any], where: str, keep_observations: int | None, extra: int = 0) -> Log:
    """Return the log in some named arrays. `extra` is how many more observations than steps they hold."""
    if "discrete_action" in arrays and np.asarray(arrays["discrete_action"]).any():
        raise InputError(f"{where}: its actions are discrete, and only continuous ones are supported")
    rewards = _numbers(arrays, "rewards", where)
    if not len(rewards):
        raise InputError(f"{where}: has no steps")

    def column(name: str, *, single: bool = False, extra: int = 0) -> np.ndarray:
        values = _numbers(arrays, name, where)
        if len(values) != len(rewards) + extra:
            raise InputError(f"{where}: '{name}' has {len(values)} rows, but 'rewards' has {len(rewards)}")
        if single and values.shape[1] != 1:
            raise InputError(f"{where}: '{name}' has {values.shape[1]} values a step, where one belongs")
        return values[:, 0] if single else values[: len(rewards)]

    terminals = column("terminations" if "terminations" in arrays else "terminals", single=True) != 0
    is_last = terminals.copy()
    for name in _END_KEYS:
        if name in arrays:
            is_last |= column(name, single=True) != 0
    is_last[-1] = True  # the log itself cuts the last episode off
    last = np.flatnonzero(is_last)
    observations = column("observations", extra=extra)[:, :keep_observations]
    return Log(
        where, observations, column("actions"), column("rewards", single=True), last + 1, terminals[last]
    )


def _numbers(arrays: Mapping[str, Any], name: str, where: str) -> np.ndarray:
    """Return a named array as [rows, values] of finite floats, or raise `InputError` if it is not that."""
    if name not in arrays:
        raise InputError(f"{where}: has no '{name}', only {', '.join(list(arrays)[:12]) or 'nothing'}")
    try:
        stored = arrays[name]  # an NPZ refuses here what it could only unpickle
        is_table = not isinstance(stored, Mapping) and stored.dtype.kind in "biuf" and stored.ndim in (1, 2)
    except ValueError:
        is_table = False
    if not is_table:
        raise InputError(
            f"{where}: '{name}' is ragged or nested; it must be numbers, with a row for each step"
        )
    with np.errstate(over="ignore"):
        values = np.asarray(stored, np.float32)
    values = values[:, None] if values.ndim == 1 else values
    if not np.isfinite(values).all():
        row, place = np.argwhere(~np.isfinite(values))[0]
        raise InputError(f"{where}: '{name}' is {values[row, place]} at row {row}, column {place} (from 0)")
    return values


def _read_file(file: Path, keep_observations: int | None) -> Log:
    import h5py

    is_npz = file.suffix.lower() == ".npz"
    if is_npz and not zipfile.is_zipfile(file):
        raise InputError(f"{file}: cannot be read: it is not a whole NPZ archive")
    try:
        with np.load(file, allow_pickle=False) if is_npz else h5py.File(file, locking=False) as arrays:
            names = [name for name in arrays if re.fullmatch(r"episode_\d+", name)]
            if is_npz or not names:
                return from_arrays(arrays, str(file), keep_observations)
            names.sort(key=lambda name: int(name.removeprefix("episode_")))
            episodes = [from_arrays(arrays[name], f"{file}: {name}", keep_observations, 1) for name in names]
            return joined(episodes, str(file), _minari_source(file))
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"{file}: cannot be read: {error}") from None


def _minari_source(file: Path) -> dict[str, Any]:
    """Return the environment's id and settings from Minari's metadata, but no entry point, which is code."""
    metadata = files.read_json(file.with_name("metadata.json"))
    source: dict[str, Any] = {}
    if "ref_min_score" in metadata and "ref_max_score" in metadata:
        source["reference_scores"] = [metadata["ref_min_score"], metadata["ref_max_score"]]
    try:
        spec = json.loads(metadata.get("eval_env_spec") or metadata.get("env_spec") or "{}")
        if ":" not in spec.get("id", ":"):
            source |= {
                "id": spec["id"],
                "kwargs": spec.get("kwargs") or {},
                "max_steps": spec.get("max_episode_steps"),
            }
    except (ValueError, TypeError, AttributeError):
        raise InputError(f"{file.with_name('metadata.json')}: env_spec is not a JSON object") from None
    return source


def columns_of(log: Log, gamma: float, termination_penalty: float | None) -> list[np.ndarray]:
    """Return a log's columns: each value of the observation and the action, the reward, and V.

    V_t = r_(t+1) + gamma * r_(t+2) + ..., after the penalty has replaced each terminal's reward.
    """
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
    """A log's training windows. One starts at every step but an episode's last, and is cut out on demand."""

    def __init__(self, log: Log, tokens: np.ndarray, length: int, stride: int, stop: int) -> None:
        self._tokens, self._ends, self._offsets = tokens, log.ends, stride * np.arange(length)
        self._filler = np.where(log.terminated, stop, UNKNOWN)
        self._windows_so_far = log.ends - np.arange(1, len(log.ends) + 1)
        if not len(self):
            raise InputError(f"{log.where}: no episode has more than one step")

    def __len__(self) -> int:
        return int(self._windows_so_far[-1])

    def __getitem__(self, numbers: Sequence[int]) -> np.ndarray:
        """Return some windows as [windows, length * D] tokens, transition after transition."""
        episodes = self._windows_so_far.searchsorted(numbers, side="right")
        rows = (np.asarray(numbers, int) + episodes)[:, None] + self._offsets
        is_real = rows < self._ends[episodes, None]
        found = np.where(is_real[..., None], self._tokens[rows * is_real], self._filler[episodes, None, None])
        return found.reshape(len(numbers), -1)
