"""One step of the RLOO family: sample, score, and update once on-policy, or several times with clipping."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from more_itertools import bucket, flatten, partition, split_when
from torch import Tensor

from trainer.engine import randomness
from trainer.engine.method import Context, StepOutput
from trainer.methods.rloo import maths
from trainer.methods.rloo.settings import RlooJob
from trainer.text.data.packing import groups_of
from trainer.text.learner import Figures, MicroBatch
from trainer.text.method import TextMethod
from trainer.text.rollout.metrics import step_metrics, tool_checksums
from trainer.text.types import (
    LogProbs,
    Trajectory,
    has_equal_rewards,
    sampler_gap,
    sampler_log_ratios,
    sequences_of,
)
from trainer.usercode.rewards import mean

Batch = list[Trajectory]


class Rloo(TextMethod):
    """RLOO, GRPO and their relatives, which differ only in their settings. `maths.py` has the equations.

    A batch has one trajectory for each rollout, and baselines and averages are over those. The learner takes
    their `sequences_of`, which differ only where an agent has branched.
    """

    headline = ("reward", "kl")

    job: RlooJob
    _entropy_weight = 0.0  # of one token's entropy, in the present update

    def __init__(self, job: RlooJob, context: Context) -> None:
        super().__init__(job, context)
        self.reference = self.load_reference() if job.algorithm.kl_coef else None
        self.build_learner(order="whole_step")

    def step(self, step: int) -> StepOutput:
        draws, batch = self.roll_out(step)
        self.sample_ahead(step, self.job.algorithm.k)
        self.score(batch)
        updates, clipped = [], []
        for minibatch in self.minibatches(batch, step):
            clipped += self.forward_backward(minibatch, last=True)
            updates.append(self.learner.optimizer_step(step))
        return self.report_on_main(lambda: self.report(draws, batch, updates, clipped))

    def roll_out(self, step: int) -> tuple[list[Batch], Batch]:
        """Return the trajectories of the first draw and of each refill, and those to train on.

        Refills replace groups whose rewards are all equal, since nothing can be learned from them.
        """
        settings = self.job.algorithm
        draws = [self.sample(step, settings.k, whole=False)]
        groups = groups_of(draws[0])
        for refill in range(1, settings.refills + 1):
            if any(map(has_equal_rewards, groups)):
                draws.append(self.sample(step, settings.k, refill=refill, whole=False))
                unequal = (group for group in groups_of(draws[-1]) if not has_equal_rewards(group))
                spare = bucket(unequal, lambda group: group[0].source)  # so that a mixture keeps its shares
                groups = [
                    next(spare[each[0].source], each) if has_equal_rewards(each) else each for each in groups
                ]
        batch = list(flatten(groups))
        for place, each in enumerate([*batch, *_dropped(draws, batch)]):
            each.group = place // settings.k
        return draws, batch

    def score(self, batch: Batch) -> None:
        """Give the trajectories the log-probabilities and advantages that must be known before the loss."""
        settings, learner = self.job.algorithm, self.learner
        if self.reference:
            scores = learner.logprobs(self.reference, sequences := sequences_of(batch), truncated=False)
            for each, found in zip(sequences, scores, strict=True):
                each.reference_logprobs = found.full
        needs_kl = bool(self.reference) and settings.kl_in == "reward"
        early = list(flatten(group for group in groups_of(batch) if not self._is_left_to_the_loss(group)))
        if needs_kl or not self._is_on_policy:
            sequences = sequences_of(early)
            for each, found in zip(sequences, learner.logprobs(self.policy, sequences), strict=True):
                each.old_logprobs = found
        if early:
            own, reference = torch.tensor([_sums(each) if needs_kl else (0.0, 0.0) for each in early]).T
            advantages = self._advantages(self._rewards(early), own, reference).tolist()
            for each, advantage in zip(early, advantages, strict=True):
                for own in (*each.branches, each):
                    own.advantage = advantage

    def minibatches(self, batch: Batch, step: int) -> Iterator[Batch]:
        """Yield the trajectories of each update. They are whole groups, shuffled anew for each epoch."""
        settings, groups, key = self.job.algorithm, groups_of(batch), (self.job.seed, "minibatches", step)
        for numbers in randomness.minibatches(len(groups), settings.epochs, settings.minibatches, *key):
            minibatch = [each for number in sorted(numbers) for each in groups[number]]
            if any(each.sequences for each in minibatch):
                yield minibatch

    def forward_backward(self, minibatch: Batch, *, last: bool = False) -> list[float]:
        """Add one update's gradient to the optimiser's, and return each trajectory's clipped share."""
        settings = self.job.algorithm
        lengths = [each.sampled_count * (not self._is_masked(each)) for each in minibatch]
        weights = maths.weights(lengths, self.job.sampling.max_new_tokens, settings)
        for each, weight in zip(minibatch, weights, strict=True):
            for own in each.sequences:
                own.loss_weight = weight
        minibatch = sequences_of(minibatch)
        clipped = dict.fromkeys(minibatch, 0.0)
        self._entropy_weight = settings.entropy_coef / max(1, sum(lengths))
        # Without these two terms, a completion with no advantage has a gradient of exactly 0.
        if not (self.reference or settings.entropy_coef) and self.learner.token_budget:
            minibatch = [each for each in minibatch if each.advantage and each.loss_weight] or minibatch[:1]
        # What `_is_left_to_the_loss` has no advantage yet, and goes in passes of its own, as whole groups.
        parts = list(filter(None, map(list, partition(lambda each: each.advantage is None, minibatch))))
        for part in parts:
            whole_groups = any(each.advantage is None for each in part)
            is_last = last and part is parts[-1]
            found = self.learner.forward_backward(part, self.loss, whole_groups=whole_groups, last=is_last)
            for number, each in enumerate(part):
                logprobs = LogProbs(found.per_token["sampled"][number], found.per_token["full"][number])
                each.old_logprobs = each.old_logprobs or logprobs
                each.advantage = found.per_trajectory["advantage"][number]
                clipped[each] = found.per_trajectory["clipped"][number]
        self.health.check_sampler_gap(self.context.ranks.run_on_main(lambda: sampler_gap(minibatch)))
        return list(clipped.values())

    def loss(self, batch: MicroBatch) -> tuple[Tensor, Figures]:
        """Return a micro-batch's part of the loss, and each trajectory's advantage and clipped share."""
        logprobs = batch.logprobs(self.policy, entropy=bool(self._entropy_weight))
        members, old, reference = batch.trajectories, logprobs.sampled.detach(), logprobs.full.detach()
        if not self._is_on_policy:
            old = batch.padded(each.old_logprobs and each.old_logprobs.sampled for each in members)
        if self.reference:
            reference = batch.padded(each.reference_logprobs for each in members)
        if members[0].advantage is None:
            rewards = batch.column(self._rewards(members).tolist(), torch.float64)
            advantages = self._advantages(rewards, logprobs.full.sum(1), reference.sum(1))
        else:
            advantages = batch.column((each.advantage or 0 for each in members), torch.float64)
        weights = None
        if self.source.needs_correction:
            drawn = batch.padded(torch.tensor(each.sampler_logprobs) for each in members)
            weights = self.importance_weights(old - drawn)
        losses, clipped = maths.losses(
            logprobs.sampled,
            old,
            reference,
            batch.mask,
            advantages,
            self.job.algorithm,
            logprobs.full,
            weights,
        )
        total = losses @ batch.column(each.loss_weight for each in members)
        if logprobs.entropy is not None:
            counted = batch.column(bool(each.loss_weight) for each in members)
            total = total - self._entropy_weight * logprobs.entropy.sum(1) @ counted
        return total, {
            "advantage": advantages,
            "clipped": clipped,
            "sampled": logprobs.sampled,
            "full": logprobs.full,
        }

    def report(
        self, draws: list[Batch], batch: Batch, updates: Sequence[dict[str, float]], clipped: list[float]
    ) -> StepOutput:
        """Return the step's metrics and samples. Rewards are the first draw's, as refills would bias them."""
        drawn, sequences = draws[0], sequences_of(batch)
        metrics = step_metrics(drawn) | {name: mean(each[name] for each in updates) for name in updates[0]}
        metrics |= {} if self._is_on_policy else {"clip_fraction": mean(clipped)}
        metrics |= {
            "kl": mean(map(_kl, batch)) if self.reference else None,
            "equal_groups": mean(map(has_equal_rewards, groups_of(drawn))),
            "sampler_gap": sampler_gap(sequences),
            "tokens": sum(each.action_count for each in sequences),
        }
        metrics |= self.source.importance_metrics(sampler_log_ratios(sequences))
        metrics |= self.source.curriculum_metrics(self.context.steps_done + 1) | self.source.age_metrics(
            batch
        )
        metrics |= tool_checksums(list(dict.fromkeys([*drawn, *batch])))  # with those of refills
        self.health.check(metrics)
        samples = [each.record() | {"group": each.group, "advantage": each.advantage} for each in batch]
        for each in _dropped(draws, batch):
            samples.append(each.record() | {"group": each.group, "advantage": None, "dropped": True})
        return StepOutput(metrics, samples)

    def _is_left_to_the_loss(self, group: Batch) -> bool:
        """Say whether `loss` works out a group's advantages, which saves a forward pass.

        With the KL in the reward, an advantage needs its whole group's log-probabilities. On-policy, and
        where the group fits in one micro-batch, the loss has those anyway.
        """
        settings = self.job.algorithm
        needs_kl = bool(self.reference) and settings.kl_in == "reward"
        is_simple = self._is_on_policy and all(len(each.sequences) == 1 for each in group)
        return needs_kl and is_simple and settings.divide_by_std != "batch" and self.learner.fits(group)

    @property
    def _is_on_policy(self) -> bool:
        return self.job.algorithm.epochs * self.job.algorithm.minibatches == 1

    def _is_masked(self, trajectory: Trajectory) -> bool:
        return self.job.algorithm.mask_truncated and trajectory.finish_reason == "length"

    def _rewards(self, members: Sequence[Trajectory]) -> Tensor:
        """Return the [S] rewards of complete groups, with the length penalty. NaN marks a missing one."""
        settings, most = self.job.algorithm, self.job.sampling.max_new_tokens
        rewards = _column(each.reward for each in members)
        if settings.normalize_each_reward:
            sources = split_when(members, lambda one, other: one.source != other.source)
            rewards = torch.cat([_sum_of_standardised(each, settings.k) for each in sources])
        lengths = (max(len(own.completion_ids) for own in (*each.branches, each)) for each in members)
        return rewards + _column(maths.overlong_penalty(n, most, settings.overlong_tokens) for n in lengths)

    def _advantages(self, rewards: Tensor, logprobs: Tensor, reference: Tensor) -> Tensor:
        """Return [S] advantages from [S] arguments, which hold complete groups one after another."""
        settings = self.job.algorithm
        returns = maths.penalised(rewards, logprobs, reference, settings.kl_coef)
        return maths.advantages(returns.view(-1, settings.k), settings).flatten()


def _dropped(draws: Sequence[Batch], batch: Batch) -> Batch:
    """Return the trajectories that were drawn and scored, and that the step does not train on."""
    trained = set(batch)
    return [each for each in flatten(draws) if each not in trained]


def _column(values: Iterable[float | None]) -> Tensor:
    return torch.tensor([math.nan if each is None else each for each in values], dtype=torch.float64)


def _sum_of_standardised(members: Sequence[Trajectory], group_size: int) -> Tensor:
    """Return the [S] rewards of complete groups of one source, each part standardised within its group."""
    weights = members[0].scored.weights
    parts = _column(each.scored.parts[name] for name in weights for each in members)
    return maths.sum_of_standardised(
        parts.view(len(weights), -1, group_size), _column(weights.values())
    ).flatten()


def _sums(rollout: Trajectory) -> tuple[float, float]:
    """Return the summed log-probability of a rollout's tokens under the policy and under the reference."""
    pairs = list(_logprobs(rollout))
    return sum(own.sum().item() for own, _ in pairs), sum(reference.sum().item() for _, reference in pairs)


def _kl(rollout: Trajectory) -> float:
    return sum((own - reference).sum().item() for own, reference in _logprobs(rollout))


def _logprobs(rollout: Trajectory) -> Iterator[tuple[Tensor, Tensor]]:
    for each in rollout.sequences:
        assert each.old_logprobs is not None and each.reference_logprobs is not None
        yield each.old_logprobs.full, each.reference_logprobs
