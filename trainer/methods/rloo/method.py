"""One RLOO step: sample, score, and take one on-policy update."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from trainer.engine.method import Context, Exported, Method, Report
from trainer.engine.optimizer import Optimizer
from trainer.methods.rloo import maths
from trainer.methods.rloo.settings import RlooJob
from trainer.rewards.advantages import leave_one_out
from trainer.rewards.weighted import mean
from trainer.text.layout import Group
from trainer.text.model import LanguageModel
from trainer.text.pretrained import Source
from trainer.text.task import Episode, ExportedPolicy, Task, group_of, summarise


@dataclass(frozen=True)
class Learned:
    """What the update found out about one completion."""

    episode: Episode
    log_prob: float
    kl: float
    advantage: float


class Rloo(Method):
    headline = ("reward", "kl")

    def __init__(self, job: RlooJob, context: Context) -> None:
        self.job, self.context, self.libraries = job, context, job.libraries()
        self.task = Task(job, context, Source.of(job.model), job.data.splits())
        self.policy = self.task.load_policy()
        self.reference = self.task.load_reference(self.policy) if job.algorithm.kl_coef else None
        self.optimizer = Optimizer(self.policy.master.named_parameters(), job, context)
        self.parts = {"policy": self.policy, "optimizer": self.optimizer}
        self.train_rows = len(self.task.examples["train"])

    def auto_micro_batch_size(self) -> int:
        return max(self.job.algorithm.k, self.task.sequences_per_pass())

    def step(self, step: int) -> Report:
        groups = self.task.roll_out(self.policy, step, self.job.algorithm.k)
        with self.context.phase("train"):
            learned = self.accumulate(groups)
        self.context.stop_point()
        with self.context.phase("update"):
            update = self.optimizer.step(step)
            self.policy.refresh()
        return self._report(self.context.ranks.concatenate(learned), update)

    def accumulate(self, groups: Sequence[Sequence[Episode]]) -> list[Learned]:
        """Add the gradient of this rank's groups to the optimiser's."""
        at_once = max(1, self.context.micro_batch_size // self.job.algorithm.k)
        learned = []
        for start in range(0, len(groups), at_once):
            if not self.context.stop_requested():
                learned += self._backward(groups[start : start + at_once])
        return learned

    def _backward(self, groups: Sequence[Sequence[Episode]]) -> list[Learned]:
        k, size = self.job.algorithm.k, self.context.micro_batch_size
        episodes = [episode for group in groups for episode in group]
        # A micro-batch smaller than a group cuts it into pieces; otherwise there is one piece.
        pieces = [[group_of(group[start : start + size]) for group in groups] for start in range(0, k, size)]
        with torch.no_grad():
            reference = self._log_probs(self.reference, pieces) if self.reference else None
        # The advantages need the whole group's log-probabilities. With one piece, those are the ones
        # to differentiate, and no second pass is needed.
        with torch.set_grad_enabled(len(pieces) == 1):
            log_probs = self._log_probs(self.policy, pieces)
        reference = log_probs.detach() if reference is None else reference
        given = [math.nan if episode.scored.reward is None else episode.scored.reward for episode in episodes]
        rewards = torch.tensor(given, dtype=torch.float64, device=log_probs.device).view(-1, k)
        advantages = leave_one_out(maths.penalised(rewards, log_probs, reference, self.job.algorithm.kl_coef))
        for piece, part in zip(pieces, advantages.split(size, dim=1), strict=True):
            differentiable = log_probs if len(pieces) == 1 else self._log_probs(self.policy, [piece])
            self.optimizer.backward(maths.loss(differentiable, part, self.job.train.batch_size * k))
        columns = (values.flatten().tolist() for values in (log_probs, log_probs - reference, advantages))
        return [Learned(*found) for found in zip(episodes, *columns, strict=True)]

    def _log_probs(self, model: LanguageModel, pieces: Sequence[Sequence[Group]]) -> Tensor:
        """[G, K] whole-completion log-probabilities."""
        sums = [self.task.distribution.score(model, piece).sum(1).view(len(piece), -1) for piece in pieces]
        return torch.cat(sums, dim=1)

    def _report(self, learned: list[Learned], update: dict[str, float]) -> Report:
        k, episodes = self.job.algorithm.k, [entry.episode for entry in learned]
        tokens = sum(len(episode.completion.ids) for episode in episodes)
        rewards = [
            {episode.scored.reward for episode in episodes[n : n + k]} for n in range(0, len(episodes), k)
        ]
        gaps = (abs(entry.log_prob - sum(entry.episode.completion.log_probs)) for entry in learned)
        metrics = summarise(episodes) | update
        metrics |= {
            "kl": mean(entry.kl for entry in learned) if self.reference else None,
            "equal_groups": mean(len(group - {None}) <= 1 for group in rewards),
            "sampler_gap": sum(gaps) / tokens,
            "tokens": tokens,
        }
        self.task.warn_if_cut_off(episodes)
        return Report(metrics, [entry.episode.record() | {"advantage": entry.advantage} for entry in learned])

    def evaluate(self, split: str) -> Report:
        return self.task.evaluate(self.policy, split)

    def export(self, folder: Path) -> None:
        self.task.export(self.policy, folder)

    @classmethod
    def open_export(cls, job: RlooJob, context: Context, folder: Path, splits: Sequence[str]) -> Exported:
        return ExportedPolicy(job, context, folder, splits)
