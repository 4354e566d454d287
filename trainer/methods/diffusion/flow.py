"""Flow matching (Lipman et al., 2023; Liu et al., 2023) for the small class-conditional transformer.

x = (1 - sigma) * image + sigma * noise,  sigma ~ U(0, 1)
loss = mean((network(x, sigma, class) - (noise - image))^2)
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from more_itertools import flatten, sliced
from PIL import Image, ImageOps
from torch import Tensor

from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.engine.method import Context, Exported, Method, StepOutput
from trainer.engine.optimizer import Optimizer
from trainer.methods.diffusion import pictures
from trainer.methods.diffusion.backbone import FlowBackbone, FlowConfig, FlowTransformer
from trainer.methods.diffusion.denoiser import Denoiser, Fixed
from trainer.methods.diffusion.settings import FlowJob, as_prompts, classes_of
from trainer.runs.records import Record

_EVALUATED_TOGETHER = 1024  # images that take their noise from one key


class FlowTask:
    def __init__(
        self, job: FlowJob, context: Context, network: FlowTransformer, splits: Sequence[str]
    ) -> None:
        self._job, self._context, self.network = job, context, network.to(context.device)
        backbone = FlowBackbone(network)
        self.denoiser = Denoiser(backbone, job.sampling.guidance, context)
        self.pixels, self._labels = {}, {}
        for split in splits:
            rows = job.read_split(split)
            backbone.check(rows)
            self.pixels[split] = load_pixels(rows, network.config, context.ranks.on_progress)
            (self._labels[split],) = backbone.encode([row["prompt"] for row in rows])

    def losses(
        self, split: str, rows: Sequence[int], key: tuple[int | str, ...], label_dropout: float = 0.0
    ) -> Iterator[Tensor]:
        """Yield the losses of this rank's share of the rows, a micro-batch at a time.

        Each rank draws the noise of all the rows, so that a row's noise does not depend on the number of
        ranks.
        """
        context, generator = self._context, randomness.generator(self._job.seed, *key)
        shape = (len(rows), *self.denoiser.backbone.latent_shape)
        drawn = generator.standard_normal(shape, np.float32), *generator.random((2, len(rows)), np.float32)
        shares = context.shares(list(range(len(rows))))
        for places in flatten(map(context.micro_batches, shares)):
            noise, sigma, uniform = (torch.from_numpy(each[places]).to(context.device) for each in drawn)
            numbers = [rows[place] for place in places]
            images = self.pixels[split][numbers].to(context.device) / 127.5 - 1
            labels = self._labels[split][numbers].masked_fill(
                uniform < label_dropout, len(self.network.config.classes)
            )
            with context.autocast():
                velocity = self.network(images.lerp(noise, sigma.view(-1, 1, 1, 1)), sigma, labels).velocity
            yield (velocity.float() - (noise - images)).square().mean((1, 2, 3))

    @torch.no_grad()
    def evaluate(self, split: str) -> StepOutput:
        rows, sums = range(len(self.pixels[split])), list[float]()
        for start in rows[::_EVALUATED_TOGETHER]:
            together = rows[start : start + _EVALUATED_TOGETHER]
            sums += (part.double().sum().item() for part in self.losses(split, together, ("evaluate", start)))
            self._context.stop_point()
        classes = self.network.config.classes[:10]
        prompts = (
            classes * min(10, pictures.GRID_IMAGES // len(classes)) if self._context.ranks.is_main else []
        )
        with self.denoiser.together():
            images = [pictures.thumbnail(image) for image in self._draw(prompts, "evaluate")]
        lines = list(sliced(images, len(classes)))
        made = {"grid": pictures.rows_of(lines)} if lines else {}
        return StepOutput({"loss": self._context.total(sums) / len(rows)}, pictures=made)

    def predict(self, rows: Sequence[Record]) -> Iterable[Record]:
        checked = as_prompts(rows)
        self.denoiser.backbone.check(checked)
        prompts = [row["prompt"] for row in checked]
        for prompt, image in zip(prompts, self._draw(prompts, "predict"), strict=True):
            yield {"prompt": prompt, "text": prompt, "png": pictures.png(image)}

    def _draw(self, prompts: Sequence[str], purpose: str) -> list[Image.Image]:
        noise = self.denoiser.noise([(self._job.seed, purpose, "image", n) for n in range(len(prompts))])
        even = Fixed.even([self._job.sampling.steps] * len(prompts))
        return self.denoiser.images(self.denoiser.denoise(prompts, noise, even).latents)


class Flow(Method):
    headline = ("loss",)
    libraries = ("pillow",)

    def __init__(self, job: FlowJob, context: Context) -> None:
        self.job, self.context = job, context
        self.task = FlowTask(job, context, _starting_network(job), ["train", *job.eval_splits()])
        self.optimizer = Optimizer(self.task.network.named_parameters(), job, context)
        self.parts = {"model": self.task.network, "optimizer": self.optimizer}
        self.train_rows = len(self.task.pixels["train"])

    def auto_micro_batch_size(self) -> int:
        return self.task.denoiser.images_per_pass()

    def step(self, step: int) -> StepOutput:
        job = self.job
        rows = randomness.batch_rows(job.seed, step, job.train.batch_size, self.train_rows)
        if self.context.exact:
            self.context.note("data", self.task.pixels["train"][rows].numpy().tobytes())
        for losses in self.task.losses("train", rows, ("noise", step), job.algorithm.label_dropout):
            self.optimizer.backward(losses.sum() / len(rows))
        return StepOutput(dict(self.optimizer.step(step)))

    def evaluate(self, split: str) -> StepOutput:
        return self.task.evaluate(split)

    def export(self, folder: Path) -> None:
        self.task.network.save(folder)

    @classmethod
    def open_export(cls, job: FlowJob, context: Context, folder: Path, splits: Sequence[str]) -> Exported:
        task = FlowTask(job, context, FlowTransformer.load(folder), splits)
        context.fit_micro_batch(job.train.micro_batch_size, task.denoiser.images_per_pass())
        return task


def _starting_network(job: FlowJob) -> FlowTransformer:
    guidable = job.algorithm.label_dropout > 0
    if job.model.name:
        network = FlowTransformer.load(Path(job.model.name))
        network.config = replace(network.config, guidable=guidable)
        return network
    sizes = job.model.model_dump(include={"size", "channels", "patch", "width", "layers", "heads"})
    return FlowTransformer(FlowConfig(classes_of(job.read_split("train")), guidable=guidable, **sizes))


def load_pixels(rows: Sequence[Row], config: FlowConfig, on_progress: Callable[[], None]) -> Tensor:
    """Return the rows' images as [N, channels, size, size] bytes, scaled and cropped to the centre square."""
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
    """Return an image upright, with 8 bits a channel, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip these at 255
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _digits() -> list[Image.Image]:
    from sklearn.datasets import load_digits

    return [Image.fromarray((image * 255 / 16).round().astype(np.uint8)) for image in load_digits().images]
