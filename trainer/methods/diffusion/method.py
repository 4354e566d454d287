"""One step of learning a noise schedule: roll out, compare a prompt's episodes, and update as PPO does."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from more_itertools import flatten, sliced
from safetensors.torch import load_file, save_file
from torch import Tensor

from trainer.engine import randomness
from trainer.engine.method import Context, Exported, Method, StepOutput
from trainer.engine.optimizer import Optimizer
from trainer.methods.diffusion import maths
from trainer.methods.diffusion.denoiser import folder_of, open_denoiser
from trainer.methods.diffusion.settings import DiffusionJob, is_flow_export
from trainer.methods.diffusion.task import DenoisingEpisode, Learned, ScheduleTask, summarise
from trainer.rl.maths import leave_one_out
from trainer.runs import files
from trainer.usercode.rewards import mean

_WEIGHTS, _BACKBONE = "policy.safetensors", "backbone"


class Diffusion(Method):
    headline = ("reward", "quality", "steps")

    def __init__(self, job: DiffusionJob, context: Context) -> None:
        self.job, self.context = job, context
        self._folder = folder_of(str(job.model.name), job.model.revision)
        denoiser = open_denoiser(self._folder, job, context)
        self.libraries = ("pillow", "scipy", *denoiser.backbone.libraries)
        self.task = ScheduleTask(job, context, denoiser, ["train", *job.eval_splits()])
        self.optimizer = Optimizer(self.task.predictor.named_parameters(), job, context)
        self.parts = {"policy": self.task.predictor, "optimizer": self.optimizer}
        self.train_rows = len(self.task.rows["train"])
        self._has_warned = False

    def auto_micro_batch_size(self) -> int:
        return self.task.denoiser.images_per_pass()

    def step(self, step: int) -> StepOutput:
        settings, ranks = self.job.algorithm, self.context.ranks
        mine, schedule = self.task.roll_out(step)
        episodes = ranks.concatenate(mine)
        self.context.note("samples", [[choice.sigma for choice in each.choices] for each in episodes])
        self.context.note("rewards", [each.reward for each in episodes])
        totals = [
            math.nan if each.reward is None else each.reward - settings.kl_coef * each.kl for each in episodes
        ]
        returns = torch.tensor(totals, dtype=torch.float64, device=self.context.device)
        advantages = leave_one_out(returns.view(-1, settings.k)).flatten()
        with self.context.phase("train"):
            updates = self._ppo_epochs(step, schedule, advantages)
        self._warn_of_negative_quality(episodes)
        metrics = summarise(episodes) | {name: mean(each[name] for each in updates) for name in updates[0]}
        paired = zip(episodes, advantages.tolist(), strict=True)
        return StepOutput(metrics, [episode.record() | {"advantage": value} for episode, value in paired])

    def _ppo_epochs(self, step: int, schedule: Learned, advantages: Tensor) -> list[dict[str, float]]:
        """Update on each minibatch of each epoch, and return the metrics of the updates.

        Minibatches are drawn from the whole step's episodes, and each rank scores those that it holds.
        """
        job, settings, k = self.job, self.job.algorithm, self.job.algorithm.k
        shares = [
            [place * k + member for place in places for member in range(k)] for places in self.task.shares()
        ]
        held = {episode: image for image, episode in enumerate(flatten(shares))}
        updates, key = [], (job.seed, "minibatches", step)
        for minibatch in map(
            set, randomness.minibatches(len(advantages), settings.epochs, settings.minibatches, *key)
        ):
            own = [[held[episode] for episode in share if episode in minibatch] for share in shares]
            updates.append(self._update(step, schedule, advantages[list(held)], own, len(minibatch)))
        return updates

    def _update(
        self, step: int, schedule: Learned, advantages: Tensor, shares: list[list[int]], in_minibatch: int
    ) -> dict[str, float]:
        clip, size = self.job.algorithm.clip, self.context.micro_batch_size
        found: list[float] = []
        for images in flatten(sliced(share, size) for share in shares):
            log_ratio = schedule.log_ratios(images)
            self.optimizer.backward(
                maths.clipped_loss(log_ratio, advantages[images], clip).sum() / in_minibatch
            )
            found += log_ratio.tolist()
        update = self.optimizer.step(step)
        log_ratios = np.array(self.context.ranks.concatenate(found))
        return update | {
            "ratio": float(np.exp(log_ratios).mean()),
            "clip_fraction": float((abs(np.expm1(log_ratios)) > clip).mean()),
            "approx_kl": float((log_ratios**2).mean() / 2),
        }

    def _warn_of_negative_quality(self, episodes: Sequence[DenoisingEpisode]) -> None:
        shift = self.job.algorithm.quality_shift
        lowest = min(
            (each.scored.reward for each in episodes if each.scored.reward is not None), default=-shift
        )
        if lowest + shift < 0 and self.job.algorithm.gamma < 1 and not self._has_warned:
            self._has_warned = True
            self.context.say(
                f"warning: an image has the quality {lowest:.3g}. Below 0 the discount rewards longer runs: "
                f"raise algorithm.quality_shift above {-lowest:.3g}."
            )

    def evaluate(self, split: str) -> StepOutput:
        return self.task.evaluate(split)

    def export(self, folder: Path) -> None:
        save_file(self.task.predictor.state_dict(), folder / _WEIGHTS)
        files.write_json(folder / "policy.json", {"format": 1} | self.job.algorithm.model_dump())
        if is_flow_export(self._folder):  # it is small, and may be nowhere else
            shutil.copytree(self._folder, folder / _BACKBONE, copy_function=shutil.copyfile)

    @classmethod
    def open_export(
        cls, job: DiffusionJob, context: Context, folder: Path, splits: Sequence[str]
    ) -> Exported:
        # A small pipeline folder is kept inside the run, under a relative name.
        here = (path for path in (folder / _BACKBONE, folder.parent / str(job.model.name)) if path.is_dir())
        denoiser = open_denoiser(
            next(here, None) or folder_of(str(job.model.name), job.model.revision), job, context
        )
        context.fit_micro_batch(job.train.micro_batch_size, denoiser.images_per_pass())
        task = ScheduleTask(job, context, denoiser, splits)
        task.predictor.load_state_dict(load_file(folder / _WEIGHTS))
        return task
