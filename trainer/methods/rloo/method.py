"""One step of the RLOO family: sample, score, and update once on-policy, or several times with clipping."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from more_itertools import sliced
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.engine import randomness
from trainer.engine.method import Context, Exported, Method, Report
from trainer.engine.optimizer import Optimizer
from trainer.engine.pretrained import Source
from trainer.methods.rloo import maths
from trainer.methods.rloo.settings import RlooJob
from trainer.rewards.weighted import mean
from trainer.text.episodes import Episode, group_of, summarise
from trainer.text.exported import ExportedPolicy
from trainer.text.model import Scorer
from trainer.text.task import Task

Groups = Sequence[Sequence[Episode]]


@dataclass(frozen=True)
class Assessed:
    """A completion under the policy that drew it, and under the reference."""

    episode: Episode
    log_probs: Tensor  # [T], on the CPU
    reference: Tensor
    advantage: float

    @property
    def kl(self) -> float:
        return (self.log_probs - self.reference).sum().item()


class Rloo(Method):
    headline = ("reward", "kl")

    def __init__(self, job: RlooJob, context: Context) -> None:
        self.job, self.context, self.libraries = job, context, job.libraries()
        self.task = Task(job, context, Source.of(job.model), job.data.splits())
        self.policy = self.task.load_policy()
        self.reference = self.task.load_reference() if job.algorithm.kl_coef else None
        self.optimizer = Optimizer(self.policy.named_parameters(), job, context)
        self.parts = {"policy": self.policy, "optimizer": self.optimizer}
        self.train_rows = len(self.task.examples["train"])

    def auto_micro_batch_size(self) -> int:
        return self.task.micro_batch_size(self.policy)

    def step(self, step: int) -> Report:
        settings, context = self.job.algorithm, self.context
        drawn, groups = self._roll_out(step)
        is_on_policy = settings.epochs * settings.minibatches == 1
        with context.phase("train"):
            mine = self.accumulate(groups) if is_on_policy else self._assess_all(groups)
        context.stop_point()
        with context.phase("update"):
            update = self._update(step) if is_on_policy else self._passes(step, groups, mine)
        return self._report(drawn, context.ranks.concatenate(mine), update)

    def _roll_out(self, step: int) -> tuple[Groups, Groups]:
        """All ranks' groups as first drawn, and those to train on.

        Refills replace groups whose rewards are all equal, since nothing can be learned from them.
        """

        def draw(refill: int) -> Groups:
            return self.context.ranks.concatenate(
                self.task.roll_out(self.policy, step, self.job.algorithm.k, refill)
            )

        groups = drawn = draw(0)
        for refill in range(1, self.job.algorithm.refills + 1):
            if any(map(_is_equal, groups)):
                spare = (group for group in draw(refill) if not _is_equal(group))
                groups = [next(spare, group) if _is_equal(group) else group for group in groups]
        return drawn, groups

    def accumulate(self, groups: Groups) -> list[Assessed]:
        """Add the on-policy gradient of this rank's share of the step's groups to the optimiser's."""
        weights, found = self._weights(groups), []
        for numbers in self._in_passes(self.context.ranks.share(range(len(groups)))):
            part, own = [groups[n] for n in numbers], [weight for n in numbers for weight in weights[n]]
            # Advantages need the whole group's log-probabilities. Where that fits in one pass, those are
            # the ones to differentiate, and no second pass is needed.
            fits = self.job.algorithm.k <= self.context.micro_batch_size
            with torch.set_grad_enabled(fits):
                assessed, log_probs = self._assess(part)
            if fits:
                self._backward(assessed, log_probs, own)
            else:
                self._learn(assessed, own)
            found += assessed
        return found

    @torch.no_grad()
    def _assess_all(self, groups: Groups) -> list[Assessed]:
        passes = self._in_passes(self.context.ranks.share(range(len(groups))))
        return [each for numbers in passes for each in self._assess([groups[n] for n in numbers])[0]]

    def _passes(self, step: int, groups: Groups, mine: list[Assessed]) -> dict[str, float | None]:
        """Minibatches are drawn from the whole step's prompts, and each rank scores those that it holds."""
        settings, ranks, k = self.job.algorithm, self.context.ranks, self.job.algorithm.k
        held = {number: mine[k * n : k * n + k] for n, number in enumerate(ranks.share(range(len(groups))))}
        updates, clipped = [], []
        key = (self.job.seed, "minibatches", step)
        for minibatch in randomness.minibatches(len(groups), settings.epochs, settings.minibatches, *key):
            weights = dict(zip(minibatch, self._weights([groups[n] for n in minibatch]), strict=True))
            for numbers in self._in_passes(sorted(weights.keys() & held), may_give_up=False):
                assessed = [each for n in numbers for each in held[n]]
                clipped += self._learn(assessed, [weight for n in numbers for weight in weights[n]])
            updates.append(self._update(step))
        means = {name: mean(update[name] for update in updates) for name in updates[0]}
        return means | {"clip_fraction": mean(ranks.concatenate(clipped))}

    def _update(self, step: int) -> dict[str, float | None]:
        update = self.optimizer.step(step)
        self.policy.refresh()
        return dict(update)

    def _in_passes(self, numbers: Sequence[int], *, may_give_up: bool = True) -> Iterator[Sequence[int]]:
        """Whole groups: as many as fit in a micro-batch, or one."""
        at_once = max(1, self.context.micro_batch_size // self.job.algorithm.k)
        for part in sliced(numbers, at_once):
            if not (may_give_up and self.context.stop_requested()):
                yield part

    def _weights(self, groups: Groups) -> list[list[float]]:
        settings = self.job.algorithm
        completions = [episode.completion for group in groups for episode in group]
        lengths = [
            len(each.ids) if each.stopped or not settings.mask_truncated else 0 for each in completions
        ]
        flat = maths.weights(lengths, self.job.sampling.max_new_tokens, settings)
        return list(sliced(flat, settings.k))

    def _assess(self, groups: Groups) -> tuple[list[Assessed], Tensor]:
        """Also returns the [S, T] log-probabilities, with their graph if gradients are on."""
        settings, episodes = self.job.algorithm, [episode for group in groups for episode in group]
        with torch.no_grad():
            reference = self._log_probs(self.reference, groups) if self.reference else None
        log_probs = self._log_probs(self.policy, groups)
        own = log_probs.detach().cpu()
        reference = own if reference is None else reference.cpu()
        returns = torch.tensor(list(map(self._reward, episodes)), dtype=torch.float64)
        if settings.kl_in == "reward":
            returns = maths.penalised(returns, own.sum(1), reference.sum(1), settings.kl_coef)
        advantages = maths.advantages(returns.view(-1, settings.k), settings).flatten().tolist()
        lengths = [len(episode.completion.ids) for episode in episodes]
        assessed = [
            Assessed(episodes[n], own[n, :end], reference[n, :end], advantages[n])
            for n, end in enumerate(lengths)
        ]
        return assessed, log_probs

    def _reward(self, episode: Episode) -> float:
        most, ramp = self.job.sampling.max_new_tokens, self.job.algorithm.overlong_tokens
        reward = math.nan if episode.scored.reward is None else episode.scored.reward
        return reward + maths.overlong_penalty(len(episode.completion.ids), most, ramp)

    def _learn(self, assessed: Sequence[Assessed], weights: Sequence[float]) -> list[float]:
        """Score whole groups again. A micro-batch smaller than a group cuts it into pieces."""
        k, size, clipped = self.job.algorithm.k, self.context.micro_batch_size, []
        for part, own in zip(sliced(assessed, size), sliced(weights, size), strict=True):
            groups = list(sliced([each.episode for each in part], k))
            clipped += self._backward(part, self._log_probs(self.policy, groups), own)
        return clipped

    def _backward(
        self, assessed: Sequence[Assessed], log_probs: Tensor, weights: Sequence[float]
    ) -> list[float]:
        def padded(rows: Iterator[Tensor]) -> Tensor:
            return pad_sequence(list(rows), batch_first=True).to(log_probs.device)

        old, reference = (
            padded(each.log_probs for each in assessed),
            padded(each.reference for each in assessed),
        )
        mask = padded(torch.ones_like(each.log_probs, dtype=torch.bool) for each in assessed)
        advantages = log_probs.new_tensor([each.advantage for each in assessed])
        losses, clipped = maths.losses(log_probs, old, reference, mask, advantages, self.job.algorithm)
        self.optimizer.backward(losses @ log_probs.new_tensor(weights))
        return clipped.tolist()

    def _log_probs(self, model: Scorer, groups: Groups) -> Tensor:
        """[S, T]. A group larger than a micro-batch comes alone, and is scored in pieces."""
        size, score = self.context.micro_batch_size, self.task.distribution.score
        if len(groups[0]) <= size:
            return score(model, [group_of(group) for group in groups])
        pieces = (score(model, [group_of(piece)]) for piece in sliced(groups[0], size))
        return pad_sequence([row for piece in pieces for row in piece], batch_first=True)

    def _report(self, drawn: Groups, assessed: list[Assessed], update: dict[str, float | None]) -> Report:
        """Rewards are those of the first draw, since refills are chosen by theirs."""
        episodes = [episode for group in drawn for episode in group]
        tokens = sum(len(each.log_probs) for each in assessed)
        gaps = (
            abs(each.log_probs.sum().item() - sum(each.episode.completion.log_probs)) for each in assessed
        )
        metrics = summarise(episodes) | update
        metrics |= {
            "kl": mean(each.kl for each in assessed) if self.reference else None,
            "equal_groups": mean(map(_is_equal, drawn)),
            "sampler_gap": sum(gaps) / tokens,
            "tokens": tokens,
        }
        self.task.watch(metrics)
        return Report(metrics, [each.episode.record() | {"advantage": each.advantage} for each in assessed])

    def evaluate(self, split: str) -> Report:
        return self.task.evaluate(self.policy, split)

    def export(self, folder: Path) -> None:
        self.task.export(self.policy, folder)

    @classmethod
    def open_export(cls, job: RlooJob, context: Context, folder: Path, splits: Sequence[str]) -> Exported:
        return ExportedPolicy(job, context, folder, splits)


def _is_equal(group: Sequence[Episode]) -> bool:
    return len({episode.scored.reward for episode in group} - {None}) <= 1
