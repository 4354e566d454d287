"""Read the images of a `flow` job at the model's size."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from trainer.data.rows import Row
from trainer.methods.diffusion.flow_model import FlowConfig


def load_pixels(rows: Sequence[Row], config: FlowConfig, on_progress: Callable[[], None]) -> Tensor:
    """[N, channels, size, size] bytes. An image is scaled to cover the square, and cut at the centre."""
    digits = _digits() if "digit" in rows[0] else []
    arrays = []
    for row in rows:
        with digits[row["digit"]] if digits else Image.open(row.where) as image:
            plain = _plain(image).convert("L" if config.channels == 1 else "RGB")
        square = ImageOps.fit(plain, (config.size, config.size), Image.Resampling.LANCZOS)
        arrays.append(np.atleast_3d(np.asarray(square)))
        on_progress()
    return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2)


def _plain(image: Image.Image) -> Image.Image:
    """Upright, with 8 bits a channel, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip these at 255
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _digits() -> list[Image.Image]:
    from sklearn.datasets import load_digits

    return [Image.fromarray((image * 255 / 16).round().astype(np.uint8)) for image in load_digits().images]
