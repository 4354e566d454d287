"""The policy that chooses each next noise level, and making and scoring images with it.

Training, evaluation and prediction all go through `ScheduleTask`.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from more_itertools import sliced
from PIL.Image import Image
from scipy.special import betaincinv
from torch import Tensor, nn
from torch.distributions import Beta, kl_divergence

from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.engine.method import Context, StepOutput
from trainer.methods.diffusion import maths, pictures
from trainer.methods.diffusion.backbone import Backbone, BackboneOutput
from trainer.methods.diffusion.denoiser import Denoiser, Fixed
from trainer.methods.diffusion.rewards import ImageBatch, Starts, quality_from
from trainer.methods.diffusion.settings import DiffusionJob, ScheduleSettings, as_prompts
from trainer.runs.records import Record
from trainer.usercode.rewards import Scored, mean, mean_of_each_source

_POOLED_SIDE = 16


class TimePredictor(nn.Module):
    """The policy's network, which reads a backbone's features and gives the distribution of the action."""

    def __init__(self, backbone: Backbone, settings: ScheduleSettings) -> None:
        super().__init__()
        self.settings, self._grid, channels = settings, backbone.grid, settings.channels
        self.first = nn.Conv2d(2 * backbone.width, channels, 3, padding=1)
        self.norm = nn.GroupNorm(1, channels)
        self.modulation = nn.Linear(backbone.width, 2 * channels)
        self.second = nn.Conv2d(channels, channels, 3, stride=2, padding=1)
        self.hidden = nn.Linear(channels, channels)
        self.out = nn.Linear(channels, 2)
        for layer in (self.first, self.modulation, self.second, self.hidden, self.out):
            assert layer.bias is not None
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        self.out.bias.data = torch.tensor([settings.init_alpha, settings.init_beta])

    def forward(self, tokens: Tensor, embedding: Tensor) -> Beta:
        silu = nn.functional.silu
        scale, shift = self.modulation(silu(embedding.float()))[:, :, None, None].chunk(2, dim=1)
        grid = self.norm(self.first(tokens.float().mT.unflatten(2, self._grid)))
        grid = self.second(silu(grid * (1 + scale) + shift))
        # A fixed window, since adaptive pooling has no deterministic backward pass on CUDA.
        window = [math.ceil(side / _POOLED_SIDE) for side in grid.shape[2:]]
        pooled = nn.functional.avg_pool2d(grid, window, ceil_mode=True).amax((2, 3))
        return maths.policy(self.out(silu(self.hidden(pooled))), self.settings.prediction_type)


@dataclass(frozen=True)
class Choice:
    """The policy's action at one denoising step of one image, with the distribution that it came from."""

    action: float
    sigma: float  # after the step
    alpha: float
    beta: float
    log_prob: float
    kl: float
    entropy: float


class Learned:
    """The schedule that the policy chooses as images are denoised.

    Given `uniforms` [images, most steps], it samples each action and keeps the policy's inputs for the
    update. Without them it takes the mode.
    """

    def __init__(self, predictor: TimePredictor, images: int, uniforms: np.ndarray | None = None) -> None:
        self._predictor, self._uniforms = predictor, uniforms
        self.choices: list[list[Choice]] = [[] for _ in range(images)]
        self._inputs: list[list[tuple[Tensor, Tensor]]] = [[] for _ in range(images)]

    def __call__(
        self, images: list[int], taken: int, sigma: Tensor, seen: BackboneOutput
    ) -> tuple[Tensor, Sequence[bool]]:
        settings = self._predictor.settings
        policy = self._predictor(seen.tokens, seen.embedding)
        alpha, beta = policy.concentration1, policy.concentration0
        if self._uniforms is None:
            action = policy.mode
        else:
            # By the inverse distribution function, a rounding error in alpha moves the draw only as much.
            drawn = betaincinv(alpha.cpu().numpy(), beta.cpu().numpy(), self._uniforms[images, taken])
            action = sigma.new_tensor(drawn).clamp(1e-12, 1 - 1e-12)
            for image, tokens, embedding in zip(images, seen.tokens, seen.embedding, strict=True):
                self._inputs[image].append((tokens, embedding))
        lower = maths.next_sigma(sigma, action, settings.relative)
        kl = kl_divergence(policy, maths.reference(sigma, settings.relative))
        table = torch.stack([action, lower, alpha, beta, policy.log_prob(action), kl, policy.entropy()], 1)
        for image, values in zip(images, table.tolist(), strict=True):
            self.choices[image].append(Choice(*values))
        return lower, ((lower < settings.min_sigma) | (taken + 1 == settings.max_inference_steps)).tolist()

    def extend(self, other: "Learned") -> None:
        """Add the finished images of another schedule after these, for `log_ratios`."""
        self.choices += other.choices
        self._inputs += other._inputs

    def log_ratios(self, images: Sequence[int]) -> Tensor:
        """Return log rho of these images' episodes under the current policy, without running the backbone."""
        inputs = [each for image in images for each in self._inputs[image]]
        policy = self._predictor(*(torch.stack(column) for column in zip(*inputs, strict=True)))
        choices = [(choice.action, choice.log_prob) for image in images for choice in self.choices[image]]
        actions, old = policy.concentration1.new_tensor(choices).unbind(1)
        each_step = policy.log_prob(actions) - old
        return torch.stack([part.sum() for part in each_step.split([len(self.choices[n]) for n in images])])


@dataclass
class DenoisingEpisode:
    """The denoising of one image: the schedule's choices, and what they earned."""

    prompt: str
    choices: list[Choice]
    scored: Scored
    reward: float | None  # the shifted quality, discounted for the steps
    kl: float
    # Only in an evaluation: the same start under an even schedule of the same length, and thumbnails.
    even_quality: float | None = None
    image: Image | None = None
    strip: list[Image] = field(default_factory=list)
    fixed_quality: float | None = None  # under `evaluation.fixed`
    metrics: dict[str, float | None] = field(default_factory=dict)

    def record(self) -> Record:
        sigmas = [choice.sigma for choice in self.choices]
        scores = {"quality": self.scored.reward, "reward": self.reward}
        return {"prompt": self.prompt, "steps": len(sigmas)} | scores | {"sigmas": sigmas}


def summarise(episodes: Sequence[DenoisingEpisode]) -> dict[str, float | None]:
    """Return the mean metrics of some episodes.

    `kl` is for an image and `entropy` for a denoising step. `unscored` is the share of images without a
    reward.
    """
    return {
        "reward": mean(episode.reward for episode in episodes),
        "quality": mean(episode.scored.reward for episode in episodes),
        "steps": mean(len(episode.choices) for episode in episodes),
        "kl": mean(episode.kl for episode in episodes),
        "entropy": mean(choice.entropy for episode in episodes for choice in episode.choices),
        "unscored": mean(episode.reward is None for episode in episodes),
    } | mean_of_each_source([episode.scored for episode in episodes])


class ScheduleTask:
    """Makes images with the learned schedule and scores them, for training, evaluation and prediction."""

    def __init__(
        self, job: DiffusionJob, context: Context, denoiser: Denoiser, splits: Sequence[str]
    ) -> None:
        self._job, self._context, self.denoiser = job, context, denoiser
        self.rows = {split: job.read_split(split) for split in splits}
        every_row = [row for rows in self.rows.values() for row in rows]
        denoiser.backbone.check(every_row)
        self._quality = quality_from(job.rewards if splits else [], every_row, context)
        held_out = [row for split, rows in self.rows.items() if split != "train" for row in rows]
        self._metrics = quality_from(job.metrics if held_out else [], held_out, context)
        # Keyed here, so that the start does not depend on what loading the other models drew.
        randomness.reseed(job.seed, "policy")
        self.predictor = TimePredictor(denoiser.backbone, job.algorithm).to(context.device)

    def roll_out(self, step: int) -> tuple[list[DenoisingEpisode], Learned]:
        """Return this rank's episodes, k in a row for each prompt and noise, and the schedule of them all."""
        job, rows = self._job, self.rows["train"]
        batch = [rows[n] for n in randomness.batch_rows(job.seed, step, job.train.batch_size, len(rows))]
        self._context.note("data", [row["prompt"] for row in batch])
        episodes, schedule = [], Learned(self.predictor, 0)
        with self.denoiser.together():
            for places in self.shares():
                own, chosen = self._roll_out(step, places, [batch[place] for place in places])
                episodes += own
                schedule.extend(chosen)
        return episodes, schedule

    def shares(self) -> Iterator[Sequence[int]]:
        """Yield the places of this rank's prompts in a step, in the pieces that are computed apart."""
        job, context = self._job, self._context
        return context.shares(
            range(job.train.batch_size), max(1, context.micro_batch_size // job.algorithm.k)
        )

    def _roll_out(
        self, step: int, places: Sequence[int], rows: list[Row]
    ) -> tuple[list[DenoisingEpisode], Learned]:
        job, context = self._job, self._context
        k, most = job.algorithm.k, job.algorithm.max_inference_steps
        noise = self.denoiser.noise([(job.seed, "noise", step, place) for place in places])
        starts = Starts(rows, noise, self.denoiser)
        drawn = [
            randomness.generator(job.seed, "schedule", step, place).random((k, most)) for place in places
        ]
        schedule = Learned(self.predictor, k * len(places), np.array(drawn).reshape(-1, most))
        prompts = [prompt for prompt in starts.prompts for _ in range(k)]
        with context.phase("sample"):
            latents = self.denoiser.denoise(prompts, noise.repeat_interleave(k, 0), schedule).latents
        with context.phase("reward"):
            return self._score(ImageBatch(starts, k, latents), schedule), schedule

    def evaluate(self, split: str) -> StepOutput:
        ranks, size = self._context.ranks, self._context.micro_batch_size
        numbers = range(len(self.rows[split]) * self._job.evaluation.images_per_prompt)
        episodes = []
        with self.denoiser.together():
            for share in self._context.shares(numbers):
                for part in sliced(share, size):
                    episodes += self._evaluate(self.rows[split], part)
        episodes = ranks.concatenate(episodes)
        even = {
            "even_quality": mean(each.even_quality for each in episodes),
            "even_reward": mean(self._discounted(each.even_quality, len(each.choices)) for each in episodes),
        }
        metrics = summarise(episodes) | even
        if fixed := self._job.evaluation.fixed:
            qualities = [each.fixed_quality for each in episodes]
            metrics["fixed_quality"] = mean(qualities)
            metrics["fixed_reward"] = mean(self._discounted(each, len(fixed.levels())) for each in qualities)
        metrics |= {
            f"metrics/{name}": mean(each.metrics[name] for each in episodes) for name in self._metrics.names
        }
        records = [
            each.record()
            | {"even_quality": each.even_quality}
            | ({"metrics": each.metrics} if each.metrics else {})
            for each in episodes
        ]
        return StepOutput(metrics, records, _pictures(episodes) if ranks.is_main else {})

    def predict(self, rows: Sequence[Record]) -> Iterable[Record]:
        checked = as_prompts(rows)
        self.denoiser.backbone.check(checked)
        size = self._context.micro_batch_size
        for start in range(0, len(checked), size):
            prompts = [row["prompt"] for row in checked[start : start + size]]
            noise = self.denoiser.noise([(self._job.seed, "predict", start + n) for n in range(len(prompts))])
            schedule = Learned(self.predictor, len(prompts))
            images = self.denoiser.images(self.denoiser.denoise(prompts, noise, schedule).latents)
            for prompt, choices, image in zip(prompts, schedule.choices, images, strict=True):
                found = {"steps": len(choices), "sigmas": [choice.sigma for choice in choices]}
                text = f"{len(choices)} steps  {prompt}"
                yield {"prompt": prompt} | found | {"text": text, "png": pictures.png(image)}

    def _evaluate(self, rows: list[Row], numbers: Sequence[int]) -> list[DenoisingEpisode]:
        """Make and score some images. Image n has the same prompt and noise in every evaluation."""
        denoiser = self.denoiser
        noise = denoiser.noise([(self._job.seed, "evaluate", number) for number in numbers])
        starts = Starts([rows[number % len(rows)] for number in numbers], noise, denoiser)
        schedule = Learned(self.predictor, len(numbers))
        watched = sum(number < self._job.evaluation.strips for number in numbers)
        denoised = denoiser.denoise(starts.prompts, noise, schedule, watched)
        batch = ImageBatch(starts, 1, denoised.latents)
        episodes = self._score(batch, schedule)
        even = self.qualities(starts, Fixed.even([len(each) for each in schedule.choices]))
        fixed = self._job.evaluation.fixed
        compared = self.qualities(starts, Fixed([fixed.levels()] * len(numbers))) if fixed else None
        unscored = copy.copy(batch)  # which keeps the images, if they have been decoded
        unscored.scored = [Scored() for _ in numbers]
        measured = self._metrics.score(unscored)
        for place, episode in enumerate(episodes):
            episode.even_quality, episode.metrics = even[place], measured[place].parts
            episode.fixed_quality = compared[place] if compared else None
            if numbers[place] < pictures.GRID_IMAGES:
                episode.image = pictures.thumbnail(batch.images[place])
            if frames := denoised.frames.get(place):
                episode.strip = list(map(pictures.thumbnail, denoiser.images(torch.stack(frames))))
        return episodes

    def qualities(self, starts: Starts, schedule: Fixed) -> list[float | None]:
        """Return the quality of the image that a fixed schedule makes from each start."""
        latents = self.denoiser.denoise(starts.prompts, starts.noise, schedule).latents
        return [scored.reward for scored in self._quality.score(ImageBatch(starts, 1, latents))]

    def _score(self, batch: ImageBatch, schedule: Learned) -> list[DenoisingEpisode]:
        episodes = []
        for row, choices, scored in zip(
            batch.rows, schedule.choices, self._quality.score(batch), strict=True
        ):
            kl = sum(choice.kl for choice in choices) / (len(choices) if self._job.algorithm.mean_kl else 1)
            episodes.append(
                DenoisingEpisode(
                    row["prompt"], choices, scored, self._discounted(scored.reward, len(choices)), kl
                )
            )
        return episodes

    def _discounted(self, quality: float | None, steps: int) -> float | None:
        settings = self._job.algorithm
        return (
            None
            if quality is None
            else maths.discounted(quality + settings.quality_shift, steps, settings.gamma)
        )


def _pictures(episodes: Sequence[DenoisingEpisode]) -> dict[str, bytes]:
    made = {"grid": pictures.grid([episode.image for episode in episodes if episode.image])}
    if watched := [episode for episode in episodes if episode.strip]:
        made["strips"] = pictures.rows_of([episode.strip for episode in watched])
        titles = {"sigma": "noise level after the step", "action": "mode", "alpha": "alpha", "beta": "beta"}
        made["schedule"] = pictures.curves(
            {
                title: [[getattr(choice, name) for choice in episode.choices] for episode in watched]
                for name, title in titles.items()
            }
        )
    return made
