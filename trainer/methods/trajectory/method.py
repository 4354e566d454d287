"""One step of training: predict every token of some windows from those before it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from torch import nn

from trainer.engine import randomness
from trainer.engine.method import Context, Exported, Method, StepOutput
from trainer.engine.optimizer import Optimizer
from trainer.errors import InputError
from trainer.methods.trajectory import maths
from trainer.methods.trajectory.environment import GymEnvironment, within
from trainer.methods.trajectory.logs import UNKNOWN, Log, columns_of, from_arrays, joined
from trainer.methods.trajectory.model import Gpt, GptConfig, Model, fit_bins
from trainer.methods.trajectory.settings import CollectSettings, TrajectoryJob
from trainer.methods.trajectory.task import TrajectoryTask
from trainer.spec.sections import TrainSettings


class TrajectoryTransformer(Method):
    """The Trajectory Transformer (Janner et al., 2021): a GPT trained on discretised transitions."""

    headline = ("loss",)
    libraries = ("gymnasium", "mujoco")

    def __init__(self, job: TrajectoryJob, context: Context) -> None:
        self.job, self.context = job, context
        log = _training_log(job, context)
        self.task = TrajectoryTask(job, context, _starting_model(job, log), evaluates=True)
        self.gpt, self.windows = self.task.model.gpt, self.task.windows(log)
        self.optimizer = Optimizer(self.gpt.named_parameters(), job, context, undecayed=Gpt.UNDECAYED)
        self.tokens_seen = torch.zeros((), dtype=torch.int64)
        progress = nn.Module()
        progress.register_buffer("tokens", self.tokens_seen)
        self.parts = {"model": self.gpt, "optimizer": self.optimizer, "progress": progress}
        self.train_rows = len(self.windows)

    def auto_micro_batch_size(self) -> int:
        return self.task.windows_per_pass()

    def total_steps(self, train: TrainSettings) -> int:
        if train.epochs and self.job.algorithm.scale_epochs:
            train = train.model_copy(update={"epochs": maths.scaled_epochs(train.epochs, self.train_rows)})
        return super().total_steps(train)

    def step(self, step: int) -> StepOutput:
        job, shape = self.job, self.gpt.shape
        windows = self.windows[randomness.batch_rows(job.seed, step, job.train.batch_size, self.train_rows)]
        is_known = windows[:, 1:] != UNKNOWN
        self.context.note("data", windows.tobytes())
        self.gpt.train()
        places = range(len(windows) if any(job.model.dropouts()) else 0)
        seeds = [randomness.seed_for(job.seed, "dropout", step, place) for place in places]
        for loss in self.task.losses(windows, seeds):
            self.optimizer.backward(loss / int(is_known.sum()))
        tokens = int((is_known & (windows[:, 1:] != shape.bins)).sum())
        self.tokens_seen += tokens
        scale, schedule = 1.0, job.algorithm.token_schedule
        if schedule:
            scale = maths.rate_multiplier(int(self.tokens_seen) / (self.train_rows * shape.block), schedule)
        return StepOutput({**self.optimizer.step(step, scale), "tokens": tokens})

    def evaluate(self, split: str) -> StepOutput:
        return self.task.evaluate(split)

    def export(self, folder: Path) -> None:
        self.task.model.save(folder)

    @classmethod
    def open_export(
        cls, job: TrajectoryJob, context: Context, folder: Path, splits: Sequence[str]
    ) -> Exported:
        task = TrajectoryTask(job, context, Model.load(folder), evaluates=bool(splits))
        context.fit_micro_batch(job.train.micro_batch_size, task.windows_per_pass())
        return task


def _training_log(job: TrajectoryJob, context: Context) -> Log:
    if job.data.train:
        log = job.read_split("train")
    else:
        assert job.data.collect and job.environment
        environment = GymEnvironment.of(job.environment, {}, job.data.keep_observations)
        log = collect(job.data.collect, environment, job.seed, context.ranks.on_progress)
    returns = log.returns()
    context.say(
        f"{'read' if job.data.train else 'collected'} {len(returns)} episodes with {len(log.rewards)} steps, "
        f"{log.terminated.sum()} ending in a terminal; their mean return is {returns.mean():.5g}"
    )
    return log


def _starting_model(job: TrajectoryJob, log: Log) -> Model:
    if job.model.name:
        return replace(Model.load(Path(job.model.name), job.model.dropouts()), planning=job.planning)
    settings, sizes = job.algorithm, job.model
    gamma, penalty = settings.gamma, settings.termination_penalty
    columns = columns_of(log, gamma, penalty)
    outliers = [None] * sum(log.sizes) + [penalty, None]
    fitted = [
        fit_bins(column, settings.bins, settings.binning, outlier)
        for column, outlier in zip(columns, outliers, strict=True)
    ]
    gpt = Gpt(
        GptConfig(*log.sizes, settings.bins, settings.window, sizes.layers, sizes.heads, sizes.width),
        sizes.dropouts(),
    )
    return Model(
        gpt, fitted, gamma, penalty, settings.stride, job.data.keep_observations, log.source, job.planning
    )


def swing_up(observation: np.ndarray) -> float:
    """Pump the pendulum's energy towards that of resting upright, and balance it near the top."""
    cos, sin, speed = map(float, observation)
    if cos > 0.85:
        torque = -10 * math.atan2(sin, cos) - 2 * speed
    else:
        energy = speed**2 / 2 + 15 * (cos - 1)
        torque = -energy * math.copysign(1, speed)
    return max(-2.0, min(2.0, torque))


def collect(
    settings: CollectSettings, environment: GymEnvironment, seed: int, on_progress: Callable[[], None]
) -> Log:
    """Log the episodes of a scripted controller, for a job that brings no data."""
    if settings.controller == "pendulum" and not environment.id.startswith("Pendulum"):
        raise InputError(f"data.collect.controller: `pendulum` cannot steer {environment.id}")
    episodes = []
    with environment.make() as made:
        for number, noise in zip(range(settings.episodes), cycle(settings.noise)):
            generator = randomness.generator(seed, "collect", number)
            observation, _ = made.reset(seed=randomness.seed_for(seed, "collect", number))
            made.action_space.seed(randomness.seed_for(seed, "explore", number))
            steps, is_over = [], False
            while not is_over:
                wanted = (
                    swing_up(observation) if settings.controller == "pendulum" else made.action_space.sample()
                )
                action = within(
                    made.action_space, wanted + generator.normal(0, noise, made.action_space.shape)
                )
                following, reward, terminated, truncated, _ = made.step(action)
                steps.append((np.array(observation), action, reward, terminated))
                observation, is_over = following, terminated or truncated
            columns = map(np.array, zip(*steps, strict=True))
            arrays = dict(zip(("observations", "actions", "rewards", "terminals"), columns, strict=True))
            episodes.append(from_arrays(arrays, environment.id, environment.keep_observations))
            on_progress()
    return joined(episodes, environment.id, {})
