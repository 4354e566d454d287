"""Load a frozen backbone, and take Euler steps from noise to images, each at its own noise levels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from huggingface_hub import snapshot_download
from more_itertools import sliced
from PIL import Image
from torch import Tensor

from trainer.engine import randomness
from trainer.engine.method import Context
from trainer.errors import InputError
from trainer.methods.diffusion.backbone import (
    Backbone,
    BackboneOutput,
    Condition,
    FlowBackbone,
    FlowTransformer,
    StableDiffusion3,
)
from trainer.methods.diffusion.settings import DiffusionJob, is_flow_export
from trainer.rl.tensors import align
from trainer.spec.fields import CodeRef
from trainer.usercode import loading

_PATCHES_IN_A_PASS = 16384


class Schedule(Protocol):
    def __call__(
        self, images: list[int], taken: int, sigma: Tensor, seen: BackboneOutput
    ) -> tuple[Tensor, Sequence[bool]]:
        """Return each image's next noise level after `taken` steps, and whether it is its last."""


@dataclass(frozen=True)
class Fixed:
    """A schedule whose noise levels are given in advance."""

    levels: Sequence[Sequence[float]]  # for each image, the noise level after each step

    @classmethod
    def even(cls, steps: Sequence[int]) -> "Fixed":
        return cls([[1 - n / count for n in range(1, count + 1)] for count in steps])

    def __call__(
        self, images: list[int], taken: int, sigma: Tensor, seen: BackboneOutput
    ) -> tuple[Tensor, Sequence[bool]]:
        own = [self.levels[image] for image in images]
        return sigma.new_tensor([levels[taken] for levels in own]), [
            len(levels) == taken + 1 for levels in own
        ]


@dataclass
class Denoised:
    latents: Tensor
    frames: dict[int, list[Tensor]] = field(default_factory=dict)  # of watched images, after each step


class _StoppedError(Exception):
    pass


class Denoiser:
    """Turns noise into images with a backbone, under classifier-free guidance and a given schedule."""

    def __init__(self, backbone: Backbone, guidance: float, context: Context) -> None:
        self.backbone, self._guidance, self._context = backbone, guidance, context
        with torch.no_grad():
            self._no_prompt = backbone.no_prompt()

    def images_per_pass(self) -> int:
        return max(1, _PATCHES_IN_A_PASS // (self.backbone.grid[0] * self.backbone.grid[1]))

    def noise(self, keys: Sequence[tuple[int | str, ...]]) -> Tensor:
        shape = self.backbone.latent_shape
        drawn = [randomness.generator(*key).standard_normal(shape, np.float32) for key in keys]
        return torch.from_numpy(np.array(drawn, np.float32).reshape(-1, *shape)).to(self._context.device)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Let every rank denoise inside this block, as much as it needs, or until it hears of a stop.

        Each forward pass of a sharded backbone needs all ranks, and their images take different numbers of
        steps. So the ranks vote before each pass, and one that has finished runs idle passes until all have.
        The block must make no other collective call.
        """
        with suppress(_StoppedError):
            yield
        while self._any_rank_has_a_pass(this_one=False):
            self._idle_pass()
        self._context.stop_point()

    @torch.no_grad()
    def denoise(
        self, prompts: Sequence[str], noise: Tensor, schedule: Schedule, watched: int = 0
    ) -> Denoised:
        """Denoise each image until its schedule ends. The first `watched` also keep their frames."""
        result = Denoised(noise.clone(), {image: [] for image in range(min(watched, len(prompts)))})
        latents, size = result.latents, self._context.micro_batch_size
        condition, row_of = self._encode(prompts)
        sigma = noise.new_ones(len(prompts), dtype=torch.float64)
        active, taken = list(range(len(prompts))), 0
        while active:
            going_on = []
            for images in sliced(active, size):
                at = torch.tensor(images, device=noise.device)
                seen = self._guided(
                    latents[at], sigma[at].float(), tuple(part[row_of[at]] for part in condition)
                )
                lower, is_last = schedule(images, taken, sigma[at], seen)
                latents[at] += (lower - sigma[at]).float().view(-1, 1, 1, 1) * seen.velocity.float()
                sigma[at] = lower
                going_on += [image for image, last in zip(images, is_last, strict=True) if not last]
            for image in result.frames.keys() & set(active):
                result.frames[image].append(latents[image].clone())
            active, taken = going_on, taken + 1
        return result

    @torch.no_grad()
    def images(self, latents: Tensor) -> list[Image.Image]:
        """Decode [B, *latent_shape] latents into RGB images."""
        images = []
        for numbers in self._context.micro_batches(range(len(latents))):
            part = latents[numbers[0] : numbers[-1] + 1]
            pixels = ((self.backbone.decode(part).float().nan_to_num() + 1) * 127.5).round().clamp(0, 255)
            arrays = pixels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).to("cpu", torch.uint8).numpy()
            images += [Image.fromarray(array) for array in arrays]
        return images

    def _any_rank_has_a_pass(self, *, this_one: bool) -> bool:
        return self._context.ranks.any(this_one) if self._context.shards else this_one

    @torch.no_grad()
    def _idle_pass(self) -> None:
        blank = torch.zeros((1, *self.backbone.latent_shape), device=self._context.device)
        self.backbone.predict(blank, blank.new_ones(1), self._no_prompt)

    def _encode(self, prompts: Sequence[str]) -> tuple[Condition, Tensor]:
        """Encode each distinct prompt once. Return their condition, and each prompt's row in it."""
        rows = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        different, size = list(rows), self._context.micro_batch_size
        parts = [self.backbone.encode(part) for part in sliced(different, size)]
        row_of = torch.tensor([rows[prompt] for prompt in prompts], device=self._context.device)
        return tuple(torch.cat(pieces) for pieces in zip(*parts, strict=True)), row_of

    def _guided(self, latents: Tensor, sigma: Tensor, condition: Condition) -> BackboneOutput:
        if self._context.stop_requested():
            raise _StoppedError
        self._any_rank_has_a_pass(this_one=True)
        if self._guidance == 1:
            return self.backbone.predict(latents, sigma, condition)
        pairs = zip(self._no_prompt, condition, strict=True)
        both = tuple(torch.cat([none.expand_as(given), given]) for none, given in pairs)
        seen = self.backbone.predict(torch.cat([latents, latents]), torch.cat([sigma, sigma]), both)
        halves = (part.chunk(2) for part in seen)
        return BackboneOutput(*(none + self._guidance * (given - none) for none, given in halves))


def folder_of(name: str, revision: str) -> Path:
    """Return a backbone's local folder. The supervisor has downloaded it, so this does not go online."""
    if Path(name).is_absolute():
        return Path(name)
    found = snapshot_download(
        name, revision=revision, allow_patterns="model_index.json", local_files_only=True
    )
    return Path(found)


def open_denoiser(folder: Path, job: DiffusionJob, context: Context) -> Denoiser:
    """Load the frozen backbone in `folder`, shard it if the job asks, and return its denoiser."""
    backbone = _load(folder, job, context)
    backbone.network.requires_grad_(False)
    align(backbone.network)
    if context.shards:
        for module in (*backbone.blocks(), backbone.network):
            context.shards.shard(module)
    else:
        backbone.network.to(context.device)
    guidance = backbone.usual_guidance if job.sampling.guidance is None else job.sampling.guidance
    return Denoiser(backbone, guidance, context)


def _load(folder: Path, job: DiffusionJob, context: Context) -> Backbone:
    sampling = job.sampling
    if job.model.loader:
        return _from_the_loader(job.model.loader, folder, job, context)
    if not is_flow_export(folder):
        return StableDiffusion3(folder, sampling, context)
    network = FlowTransformer.load(folder).to(context.device, context.dtype)
    if {sampling.height, sampling.width} - {None, network.config.size}:
        raise InputError(
            f"sampling.height and sampling.width: this backbone only draws {network.config.size}"
        )
    if sampling.guidance not in (None, 1) and not network.config.guidable:
        raise InputError("sampling.guidance needs a backbone trained with algorithm.label_dropout above 0")
    return FlowBackbone(network)


def _from_the_loader(loader: CodeRef, folder: Path, job: DiffusionJob, context: Context) -> Backbone:
    backbone = loading.load(loader)(folder, job.sampling, context.device, context.dtype)
    members = [*Backbone.__annotations__, *(name for name in vars(Backbone) if not name.startswith("_"))]
    if missing := [name for name in members if not hasattr(backbone, name)]:
        raise InputError(
            f"model.loader: what {loader} returned is no Backbone; it lacks {', '.join(missing)}"
        )
    return backbone
