"""The flow-matching models that denoise: their interface, Stable Diffusion 3, and a small one on pixels.

x = (1 - sigma) * image + sigma * noise, and the network predicts the velocity noise - image.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from trainer.data.rows import Row
from trainer.engine.method import Context
from trainer.errors import InputError
from trainer.methods.diffusion.settings import (
    FLOW_TYPE,
    DiffusionSampling,
    check_classes,
    check_pipeline,
    flow_config,
)
from trainer.rl.tensors import align
from trainer.runs import files

# What the network is told of the prompts: tensors with one row for each.
Condition = tuple[Tensor, ...]
_TIMESTEPS = 1000
_FREQUENCIES = 16


class BackboneOutput(NamedTuple):
    """What a backbone computes for B noisy latents: their velocity, and features for the policy."""

    velocity: Tensor  # [B, *latent_shape]
    tokens: Tensor  # [B, patches, 2 * width]: before the first block, beside those after the last norm
    embedding: Tensor  # [B, width], of the noise level and the prompt


class Backbone(Protocol):
    """What denoising needs of a flow-matching model. `model.loader` may return any object that has it."""

    network: nn.Module
    latent_shape: tuple[int, int, int]
    grid: tuple[int, int]  # the patches' rows and columns
    width: int
    usual_guidance: float
    libraries: tuple[str, ...]

    def blocks(self) -> Iterable[nn.Module]:
        """Return the parts of `network` that are gathered one at a time when it is sharded."""

    def check(self, rows: Sequence[Row]) -> None:
        """Raise `InputError` for a row whose prompt the model cannot read."""

    def encode(self, prompts: Sequence[str]) -> Condition: ...

    def no_prompt(self) -> Condition:
        """Return the condition of the empty prompt, as one row. Guidance steers away from it."""

    def predict(self, latents: Tensor, sigma: Tensor, condition: Condition) -> BackboneOutput: ...

    def decode(self, latents: Tensor) -> Tensor:
        """Return the images of B latents, as [B, 1 or 3, H, W] pixels from -1 to 1."""


class StableDiffusion3:
    """A diffusers pipeline of the Stable Diffusion 3 family, as a `Backbone`."""

    usual_guidance = 7.0
    libraries: tuple[str, ...] = ("diffusers",)

    def __init__(self, folder: Path, sampling: DiffusionSampling, context: Context) -> None:
        self._device, self._dtype = context.device, context.dtype
        self.pipeline = pipeline = _load_pipeline(folder, context.dtype)
        self.network: nn.Module = pipeline.transformer
        # The transformer is moved later, as it may be sharded on the way.
        for part in pipeline.components.values():
            if isinstance(part, nn.Module) and part is not self.network:
                align(part.to(context.device))
        config, scale = pipeline.transformer.config, pipeline.vae_scale_factor
        unit, most = scale * config.patch_size, config.pos_embed_max_size
        sides = [side or config.sample_size * scale for side in (sampling.height, sampling.width)]
        if any(side % unit or (most and side > most * unit) for side in sides):
            limit = f", up to {most * unit}" if most else ""
            raise InputError(f"sampling.height and sampling.width must be multiples of {unit}{limit}")
        self.latent_shape = (config.in_channels, sides[0] // scale, sides[1] // scale)
        self.grid = (sides[0] // unit, sides[1] // unit)
        self.width = config.num_attention_heads * config.attention_head_dim
        self._seen: dict[str, Tensor] = {}
        for name in ("pos_embed", "time_text_embed", "norm_out"):
            getattr(self.network, name).register_forward_hook(
                lambda module, given, output, name=name: self._seen.update({name: output})
            )

    def blocks(self) -> Iterable[nn.Module]:
        return self.pipeline.transformer.transformer_blocks

    def check(self, rows: Sequence[Row]) -> None:
        """Accept every row, since the model reads any text."""

    def encode(self, prompts: Sequence[str]) -> Condition:
        tokens, _, pooled, _ = self.pipeline.encode_prompt(
            list(prompts), None, None, self._device, do_classifier_free_guidance=False
        )
        return tokens, pooled

    def no_prompt(self) -> Condition:
        return self.encode([""])

    def predict(self, latents: Tensor, sigma: Tensor, condition: Condition) -> BackboneOutput:
        (velocity,) = self.network(latents.to(self._dtype), *condition, _TIMESTEPS * sigma, return_dict=False)
        tokens = torch.cat([self._seen.pop("pos_embed"), self._seen.pop("norm_out")], 2)
        return BackboneOutput(velocity, tokens, self._seen.pop("time_text_embed"))

    def decode(self, latents: Tensor) -> Tensor:
        vae = self.pipeline.vae
        unscaled = latents / vae.config.scaling_factor + (vae.config.shift_factor or 0)
        return vae.decode(unscaled.to(self._dtype), return_dict=False)[0]


def _load_pipeline(folder: Path, dtype: torch.dtype) -> Any:
    import diffusers  # it takes seconds to import

    diffusers.utils.logging.disable_progress_bar()
    index = check_pipeline(folder)
    absent = {name: None for name, kind in index.items() if kind == [None, None]}  # T5 is optional
    try:
        return diffusers.StableDiffusion3Pipeline.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, local_files_only=True, **absent
        )
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the pipeline in {folder}: {cause}") from error


@dataclass(frozen=True)
class FlowConfig:
    classes: list[str]
    size: int
    channels: int
    patch: int
    width: int
    layers: int
    heads: int
    guidable: bool  # whether it has learned to draw without a class


class FlowTransformer(nn.Module):
    """The small class-conditional transformer on pixels that the method `flow` trains."""

    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.patches = nn.Conv2d(config.channels, width, config.patch, stride=config.patch)
        self.positions = nn.Parameter(0.2 * torch.randn((config.size // config.patch) ** 2, width))
        self.labels = nn.Embedding(len(config.classes) + 1, width)  # the last stands for no class
        self.time = nn.Sequential(nn.Linear(2 * _FREQUENCIES, width), nn.SiLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, config.heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(config.layers)
        )
        self.norm = nn.LayerNorm(width)
        self.out = nn.Linear(width, config.channels * config.patch**2)
        nn.init.normal_(self.labels.weight, std=0.2)

    def forward(self, images: Tensor, sigma: Tensor, labels: Tensor) -> BackboneOutput:
        dtype, side = self.positions.dtype, self.config.size // self.config.patch
        angles = sigma[:, None] * torch.logspace(0, math.log10(200), _FREQUENCIES, device=sigma.device)
        embedding = self.time(torch.cat([angles.sin(), angles.cos()], 1).to(dtype)) + self.labels(labels)
        before = self.patches(images.to(dtype)).flatten(2).mT + self.positions
        hidden = before + embedding[:, None]
        for block in self.blocks:
            hidden = block(hidden)
        after = self.norm(hidden)
        velocity = nn.functional.pixel_shuffle(
            self.out(after).mT.unflatten(2, (side, side)), self.config.patch
        )
        return BackboneOutput(velocity, torch.cat([before, after], 2), embedding)

    def save(self, folder: Path) -> None:
        header = {"format": 1, "model_type": FLOW_TYPE}
        files.write_json(folder / "config.json", header | asdict(self.config))
        save_file(self.state_dict(), folder / "model.safetensors")

    @classmethod
    def load(cls, folder: Path) -> "FlowTransformer":
        stored = flow_config(folder)
        try:
            network = cls(FlowConfig(**{field.name: stored[field.name] for field in fields(FlowConfig)}))
            network.load_state_dict(load_file(folder / "model.safetensors"))
        except (KeyError, OSError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{folder} is not a whole export of a `flow` job: {error}") from error
        return network


class FlowBackbone:
    """A `FlowTransformer` as a `Backbone`, whose prompts are the names of its classes."""

    usual_guidance = 1.0
    libraries: tuple[str, ...] = ()

    def __init__(self, network: FlowTransformer) -> None:
        self.network: nn.Module = network.eval()
        self._blocks, self._device = network.blocks, network.positions.device
        self.config = config = network.config
        self.latent_shape = (config.channels, config.size, config.size)
        self.grid = (config.size // config.patch, config.size // config.patch)
        self.width = config.width
        self._numbers = {name: number for number, name in enumerate(config.classes)}

    def blocks(self) -> Iterable[nn.Module]:
        return self._blocks

    def check(self, rows: Sequence[Row]) -> None:
        check_classes(rows, self.config.classes)

    def encode(self, prompts: Sequence[str]) -> Condition:
        return (torch.tensor([self._numbers[prompt] for prompt in prompts], device=self._device),)

    def no_prompt(self) -> Condition:
        return (torch.tensor([len(self._numbers)], device=self._device),)

    def predict(self, latents: Tensor, sigma: Tensor, condition: Condition) -> BackboneOutput:
        return self.network(latents, sigma, *condition)

    def decode(self, latents: Tensor) -> Tensor:
        return latents
