"""Act with a trained model, by beam search for the highest predicted return.

policy = PlanningPolicy.load("runs/trajectory/export")
action = policy.act(observation)
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from trainer.engine import randomness
from trainer.errors import InputError
from trainer.methods.trajectory import maths
from trainer.methods.trajectory.model import Gpt, Model, encode_columns
from trainer.methods.trajectory.settings import PlanningSettings


@dataclass
class Memory:
    """What the policy keeps of one episode."""

    key: tuple[int | str, ...]
    transitions: list[list[int]] = field(default_factory=list)
    plan: list[list[int]] = field(default_factory=list)  # the action and reward tokens still to be used


class PlanningPolicy:
    """Chooses actions by planning with a trained trajectory model."""

    def __init__(self, model: Model, settings: PlanningSettings, *, cached: bool = True) -> None:
        self._model, self._settings, self._planner = model, settings, Planner(model, settings, cached=cached)
        self.reset()

    @classmethod
    def load(cls, folder: str | Path, device: str = "cpu", **planning: Any) -> "PlanningPolicy":
        """Load the policy from a run's `export` folder. Keywords replace the job's `planning` settings."""
        model = Model.load(Path(folder))
        model.gpt.to(device).eval()
        return cls(model, PlanningSettings(**model.planning.model_dump() | planning))

    def reset(self, seed: int = 0) -> None:
        """Start a new episode, whose random draws follow from `seed`."""
        self._memory = Memory((seed,))

    def act(self, observation: ArrayLike, reward: float | None = None) -> np.ndarray:
        """Return the next action. Without `reward`, what the last one earned, the model's guess is used."""
        return self.act_together([self._memory], [observation], [reward])[0]

    def act_together(
        self, memories: Sequence[Memory], observations: Sequence[ArrayLike], rewards: Sequence[float | None]
    ) -> np.ndarray:
        """Return the [E, A] next actions of E episodes that are at the same step."""
        own, size = self._model.bins, self._model.gpt.shape.observations
        seen = encode_columns(
            own[:size], list(np.stack([self.checked(each) for each in observations]).T)
        ).tolist()
        for memory, reward in zip(memories, rewards, strict=True):
            if reward is not None and memory.transitions:
                memory.transitions[-1][-2] = int(own[-2].encode(np.array(reward)))
        if not memories[0].plan:
            self._replan(memories, seen)
        for memory, observation in zip(memories, seen, strict=True):
            memory.transitions.append([*observation, *memory.plan.pop(0), 0])
        tokens = np.array([memory.transitions[-1] for memory in memories])
        return np.stack([own[at].values[tokens[:, at]] for at in range(size, len(own) - 2)], 1).astype(
            np.float32
        )

    def checked(self, observation: ArrayLike) -> np.ndarray:
        size = self._model.gpt.shape.observations
        values = np.asarray(observation, np.float32).reshape(-1)[: self._model.keep_observations]
        if len(values) != size or not np.isfinite(values).all():
            raise InputError(f"an observation is {size} finite numbers, not {values.tolist()!s:.80}")
        return values

    def _replan(self, memories: Sequence[Memory], seen: list[list[int]]) -> None:
        planner, stride, device = self._planner, self._model.stride, self._model.gpt.positions.device
        step = len(memories[0].transitions)
        earlier = (
            range(step % stride, step, stride)[-planner.context :] if self._settings.prefix_context else ()
        )
        prompts = [
            [token for at in earlier for token in memory.transitions[at]] + observation
            for memory, observation in zip(memories, seen, strict=True)
        ]
        drawn = [
            randomness.generator(*each.key, "plan", step).random(planner.draws, np.float32)
            for each in memories
        ]
        plans = planner.plan(
            torch.tensor(prompts, device=device), torch.from_numpy(np.stack(drawn)).to(device)
        )
        for memory, plan in zip(memories, plans.tolist(), strict=True):
            memory.plan = plan[: self._settings.plan_freq]


class Beams:
    """Rows of tokens that grow together, within a window of whole transitions."""

    def __init__(self, gpt: Gpt, tokens: Tensor, transitions: int, cached: bool) -> None:
        self._gpt, self._limit, self._cached = gpt, transitions * gpt.shape.columns - 1, cached
        self._tokens = tokens[:, :0]
        self._cache: Tensor | None = None
        self._logits: Tensor | None = None
        self._read = 0  # how many of the tokens the cache holds
        self.append(tokens)

    def logits(self) -> Tensor:
        if self._logits is None:
            if self._cached and self._cache is None:
                self._cache = self._gpt.empty_cache(len(self._tokens), self._limit)
            self._logits = self._gpt.next_logits(self._tokens[:, self._read :], self._read, self._cache)
            self._read = self._tokens.shape[1] if self._cached else 0
        return self._logits

    def append(self, tokens: Tensor) -> None:
        self._tokens, self._logits = torch.cat([self._tokens, tokens], 1), None
        while self._tokens.shape[1] > self._limit:
            # Every position moves, so the cached keys no longer hold.
            self._tokens, self._cache, self._read = self._tokens[:, self._gpt.shape.columns :], None, 0

    def select(self, rows: Tensor) -> None:
        self._tokens = self._tokens[rows]
        self._cache = None if self._cache is None else self._cache.index_select(2, rows)
        self._logits = None if self._logits is None else self._logits[rows]


class Planner:
    """Searches beams for many episodes at once.

    A beam's score after depth t is sum_(i <= t) gamma^i * r_i + gamma^(t + 1) * V_t.
    """

    def __init__(self, model: Model, settings: PlanningSettings, *, cached: bool = True) -> None:
        self._model, self._settings, self._cached = model, settings, cached
        shape, self._device = model.gpt.shape, model.gpt.positions.device
        settings.check_fits(shape.window, model.stride)
        self.context = settings.max_context_transitions or min(5, shape.window)
        self._values = [
            torch.tensor(each.values, dtype=torch.float32, device=self._device) for each in model.bins
        ]
        # How many uniform numbers a plan takes.
        self.draws = (settings.horizon, shape.columns, settings.beam_width * settings.n_expand)

    @torch.no_grad()
    def plan(self, prompts: Tensor, uniforms: Tensor) -> Tensor:
        """Return the action and reward tokens of each episode's best beam, as [E, horizon, A + 1].

        `prompts` are [E, T] tokens that end in an observation, and `uniforms` is [E, *draws].
        """
        settings, shape, gamma = self._settings, self._model.gpt.shape, self._model.gamma
        episodes, candidates = len(prompts), self.draws[2]
        beams = Beams(self._model.gpt, prompts, self.context, self._cached)
        chosen = prompts.new_empty(episodes, 0)
        earned = uniforms.new_zeros(episodes)
        is_finished = torch.zeros(episodes, dtype=torch.bool, device=self._device)
        for depth, noise in enumerate(uniforms.permute(1, 2, 0, 3)):  # noise: [D, E, candidates]
            beams.logits()  # once for each beam, before it is copied
            rows = torch.arange(len(earned), device=self._device).repeat_interleave(
                episodes * candidates // len(earned)
            )
            beams.select(rows)
            chosen, earned, is_finished = chosen[rows], earned[rows], is_finished[rows]
            tokens, reward, value = self._act(beams, noise.flatten(1))
            chosen = torch.cat([chosen, tokens], 1)
            earned = torch.where(is_finished, earned, earned + gamma**depth * reward)
            scores = torch.where(is_finished, earned, earned + gamma ** (depth + 1) * value)
            ranked = scores.view(episodes, -1).argsort(dim=1, descending=True, stable=True)
            ranked += candidates * torch.arange(episodes, device=self._device)[:, None]
            if depth + 1 == settings.horizon:
                break
            rows = ranked[:, : settings.beam_width].flatten()
            beams.select(rows)
            chosen, earned, is_finished = chosen[rows], earned[rows], is_finished[rows]
            ends_now = self._observe(beams, noise[:, :, : settings.beam_width].flatten(1)) & ~is_finished
            earned = earned + ends_now * gamma ** (depth + 1) * settings.finished_value
            is_finished |= ends_now
        return chosen[ranked[:, 0]].view(episodes, settings.horizon, shape.actions + 1)

    def _act(self, beams: Beams, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Add an action, a reward and V to the beams.

        Returns the action's and the reward's tokens, and estimates of r and V from unfiltered distributions.
        """
        settings, shape, tokens = self._settings, self._model.gpt.shape, []
        for column in range(shape.observations, shape.columns - 2):
            tokens.append(_pick(self._probs(beams, column), settings.k_act, settings.cdf_act, noise[column]))
            beams.append(tokens[-1])
        probs = self._probs(beams, -2)
        reward = maths.estimate(probs, self._values[-2], settings.percentile)
        tokens.append(_pick(probs, settings.k_rew, settings.cdf_rew, noise[-2]))
        beams.append(tokens[-1])
        value = maths.estimate(self._probs(beams, -1), self._values[-1], settings.percentile)
        beams.append(torch.zeros_like(tokens[-1]))  # the model never reads V
        return torch.cat(tokens, 1), reward, value

    def _observe(self, beams: Beams, noise: Tensor) -> Tensor:
        """Add the next observation. Returns which beams drew the stop token in place of its first value."""
        k, cdf, first = self._settings.k_obs, self._settings.cdf_obs, len(self._values[0])
        logits = beams.logits()
        token = _pick(torch.cat([logits[:, :first], logits[:, -1:]], 1).softmax(-1), k, cdf, noise[0])
        beams.append(token.clamp(max=first - 1))
        for column in range(1, self._model.gpt.shape.observations):
            beams.append(_pick(self._probs(beams, column), k, cdf, noise[column]))
        return token[:, 0] == first

    def _probs(self, beams: Beams, column: int) -> Tensor:
        """Return the next token's probabilities over a column's own bins, and so without the stop token."""
        return beams.logits()[:, : len(self._values[column])].softmax(-1)


def _pick(probs: Tensor, k: int | None, cdf: float | None, uniforms: Tensor) -> Tensor:
    if k == 1:
        return probs.argmax(-1, keepdim=True)
    return maths.draw(maths.filtered(probs, k, cdf), uniforms)[:, None]
