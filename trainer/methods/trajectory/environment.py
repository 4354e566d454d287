"""The Gymnasium environment that a job acts in."""

import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from trainer.errors import InputError

if TYPE_CHECKING:
    from trainer.methods.trajectory.settings import EnvironmentSettings

# The returns of a random policy and of an expert, from D4RL (Fu et al., 2020).
D4RL_SCORES = {
    "HalfCheetah": (-280.178953, 12135.0),
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
    "Ant": (-325.6, 3879.7),
}


@dataclass(frozen=True)
class GymEnvironment:
    """A Gymnasium environment's id and settings, from which instances are made."""

    id: str
    kwargs: dict[str, Any]
    max_steps: int | None
    reference_scores: tuple[float, float] | None
    keep_observations: int | None
    # Whether the scores are D4RL's, for an environment or data that they were not measured on.
    borrows_scores: bool = False

    @classmethod
    def of(
        cls, settings: "EnvironmentSettings", source: Mapping[str, Any], keep: int | None
    ) -> "GymEnvironment":
        """Return the environment of a job's settings, filled in from `source`, what the data says of it."""
        name = settings.id or source.get("id")
        if not name:
            raise InputError("environment.id is needed, since the data does not name its environment")
        bare = name.rpartition(":")[2]
        known = source if source.get("id") == bare else {}
        own_scores, (family, _, version) = (
            settings.reference_scores or known.get("reference_scores"),
            bare.partition("-"),
        )
        scores = own_scores or D4RL_SCORES.get(family)
        # D4RL's files name no environment. Its versions up to v4 pay the rewards that D4RL recorded.
        is_d4rl = version in ("v2", "v3", "v4") and not (source.get("id") or settings.kwargs)
        kwargs = known.get("kwargs", {}) | settings.kwargs
        borrows = bool(scores) and not (own_scores or is_d4rl)
        return cls(name, kwargs, settings.max_steps or known.get("max_steps"), scores, keep, borrows)

    def make(self, **options: Any) -> gymnasium.Env[np.ndarray, np.ndarray]:
        try:
            with warnings.catch_warnings(action="ignore"):  # that v4, which D4RL needs, is out of date
                made = gymnasium.make(self.id, self.max_steps, **self.kwargs | options)
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            raise InputError(
                f"cannot make the environment {self.id}: {str(error).strip():.300} "
                "(one from another package is named as `environment.id: package:Name-v0`)"
            ) from None
        for kind, space in (("observations", made.observation_space), ("actions", made.action_space)):
            if not isinstance(space, gymnasium.spaces.Box) or len(space.shape) != 1:
                raise InputError(
                    f"the {kind} of {self.id} are {space}; only vectors of numbers are supported"
                )
        if not (made.spec and made.spec.max_episode_steps):
            raise InputError(f"{self.id} has no time limit; set environment.max_steps")
        return made

    def sizes(self) -> tuple[int, int]:
        with closing(self.make()) as made:
            observation, action = made.observation_space.sample(), made.action_space.sample()
        return len(observation[: self.keep_observations]), len(action)

    def normalised(self, total: float) -> float:
        assert self.reference_scores
        low, high = self.reference_scores
        return 100 * (total - low) / (high - low)


def within(space: Any, action: np.ndarray) -> np.ndarray:
    """Return an action clipped to the bounds of its space, and in that space's type."""
    return np.clip(action, space.low, space.high).astype(space.dtype)
