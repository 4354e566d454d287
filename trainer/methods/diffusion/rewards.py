"""Score the quality of images by a job's rewards: closeness, a model, or a user's function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from trainer.data.rows import Row
from trainer.engine.method import Context
from trainer.methods.diffusion.denoiser import Denoiser, Fixed
from trainer.methods.diffusion.settings import ClosenessSettings, ImageReward
from trainer.usercode.function import Effects, UserScorer, columns_of
from trainer.usercode.rewards import Scored, WeightedSum


class Starts:
    """The prompts and the starting noise of some images."""

    def __init__(self, rows: list[Row], noise: Tensor, denoiser: Denoiser) -> None:
        self.rows, self.prompts = rows, [row["prompt"] for row in rows]
        self.noise, self.denoiser = noise, denoiser
        self._solutions: dict[int, Tensor] = {}

    def solution(self, steps: int) -> Tensor:
        """Return the latents to which so many even steps lead from these starts."""
        if steps not in self._solutions:
            even = Fixed.even([steps] * len(self.rows))
            self._solutions[steps] = self.denoiser.denoise(self.prompts, self.noise, even).latents
        return self._solutions[steps]


class ImageBatch:
    """Finished [B, *latent_shape] latents to score. Each start has `group_size` consecutive ones."""

    def __init__(self, starts: Starts, group_size: int, latents: Tensor) -> None:
        self.starts, self.group_size, self.latents = starts, group_size, latents
        self.rows = [row for row in starts.rows for _ in range(group_size)]
        self.scored = [Scored() for _ in self.rows]
        self._decode = functools.cache(functools.partial(starts.denoiser.images, latents))  # copies share it

    @property
    def images(self) -> list[Image]:
        return self._decode()


ImageScorer = Callable[[ImageBatch], Sequence[float | None]]


def closeness(settings: ClosenessSettings, batch: ImageBatch) -> list[float]:
    solution = batch.starts.solution(settings.steps).repeat_interleave(batch.group_size, 0)
    error = (batch.latents - solution).double().square().mean((1, 2, 3))
    return torch.exp(-error / settings.tolerance).tolist()


class ImageFunction(UserScorer):
    """A user's function as a reward of images."""

    def arguments(self, batch: ImageBatch, effects: Effects) -> dict[str, Any]:
        columns: dict[str, Any] = columns_of(batch.rows)
        prompts = columns.pop("prompt")
        return columns | {"prompts": prompts, "images": [image.copy() for image in batch.images]}


def quality_from(
    settings: Sequence[ImageReward], rows: Sequence[Row], context: Context
) -> WeightedSum[ImageBatch]:
    """Return the weighted sum of a job's image rewards. It refuses any of `rows` that it cannot score."""

    def scorer_for(entry: ImageReward) -> ImageScorer:
        if entry.type == "closeness":
            return functools.partial(closeness, entry)
        if entry.type == "python":
            return ImageFunction(entry, "reward", "image")
        # transformers takes seconds to import.
        from trainer.methods.diffusion import reward_models

        if entry.type == "image_reward":
            score = reward_models.ImageRewardModel(entry, context).score
        elif entry.type == "clip":
            score = reward_models.Clip(entry, context).score
        else:
            score = reward_models.Classifier(entry, rows, context).score
        return lambda batch: score([row["prompt"] for row in batch.rows], batch.images)

    def request_of(batch: ImageBatch) -> list[object]:
        return [batch.rows, batch.latents.detach().float().cpu().numpy()]

    return WeightedSum(settings, scorer_for, context.journal, request_of)
