"""One step of DPO: score the pairs under the reference, and then update the policy on them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from trainer.methods.dpo import maths
from trainer.methods.dpo.settings import DpoJob
from trainer.sdk import (
    RAW,
    Context,
    Exported,
    ExportedModel,
    Figures,
    MicroBatch,
    Pair,
    PairDataset,
    PromptDataset,
    StepOutput,
    SupportsPredict,
    TextMethod,
    Trajectory,
    by_source,
    log_likelihoods,
    sides_of,
)


class Dpo(TextMethod):
    """DPO on pairs of a chosen and a rejected answer. `maths.py` has the losses."""

    samples_in_training = False
    headline = ("loss", "accuracy")

    job: DpoJob

    def __init__(self, job: DpoJob, context: Context) -> None:
        dataset = PromptDataset(job, context, job.generated_splits(job.eval_splits()))
        self.pairs = PairDataset(job, context, dataset, job.splits())
        super().__init__(job, context, dataset, self.pairs.longest)
        self.train_rows, self.reference = len(self.pairs), self.load_reference()
        self.build_learner(order="longest_first", keeps_groups=True)

    def step(self, step: int) -> StepOutput:
        if not (trajectories := self.pairs.batch(step)):
            return StepOutput({**self.learner.optimizer_step(step)})
        settings, learner = self.job.algorithm, self.learner
        totals = len(trajectories) // 2, sum(each.action_count for each in trajectories[::2])
        with torch.no_grad():
            scores = learner.run(trajectories, partial(_summed, self.reference), "score").per_trajectory[
                "sum"
            ]
        reference = dict(zip(trajectories, scores, strict=True))

        def loss(batch: MicroBatch) -> tuple[Tensor, Figures]:
            own, theirs = _summed(self.policy, batch), batch.column(map(reference.get, batch.trajectories))
            lengths = batch.mask.sum(1).view(-1, 2)
            return maths.loss(own["sum"].view(-1, 2), theirs.view(-1, 2), lengths, totals, settings), own

        own = learner.forward_backward(trajectories, loss, last=True).per_trajectory["sum"]
        policy = dict(zip(trajectories, own, strict=True))

        def measure(some: Sequence[Trajectory]) -> dict[str, float | None]:
            sums = (_by_pair([model[each] for each in some]) for model in (policy, reference))
            return maths.metrics(next(sums), next(sums), settings.beta)

        metrics = measure(trajectories) | by_source(trajectories, measure)
        tokens = sum(each.action_count for each in trajectories)
        return StepOutput({**learner.optimizer_step(step), **metrics, "tokens": tokens})

    def evaluate(self, split: str) -> StepOutput:
        own = _evaluate(self.job, self.context, self.policy, self.reference, self.pairs.held_out[split])
        return _joined(own, super().evaluate(split)) if split in self.dataset.examples else own

    @classmethod
    def open_export(cls, job: DpoJob, context: Context, folder: Path, splits: Sequence[str]) -> Exported:
        return _Exported(job, context, folder, splits)


class _Exported(ExportedModel):
    def __init__(self, job: DpoJob, context: Context, folder: Path, splits: Sequence[str]) -> None:
        super().__init__(job, context, folder, job.generated_splits(splits))
        self._job, self._context = job, context
        self._pairs = PairDataset(job, context, self.dataset, splits).held_out

    def evaluate(self, split: str) -> StepOutput:
        own = _evaluate(self._job, self._context, self.model, self.loader.reference(), self._pairs[split])
        return _joined(own, super().evaluate(split)) if split in self.dataset.examples else own


def _summed(model: SupportsPredict, batch: MicroBatch) -> Figures:
    """Return each answer's summed log-probability under a model."""
    return {"sum": batch.logprobs(model, RAW).full.sum(1)}


def _by_pair(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64).view(-1, 2)


def _evaluate(
    job: DpoJob, context: Context, policy: SupportsPredict, reference: SupportsPredict, pairs: Sequence[Pair]
) -> StepOutput:
    """Return the loss and the metrics of held-out pairs, and each pair with its two implicit rewards."""
    sides, settings = sides_of(pairs), job.algorithm
    own, theirs = (_by_pair(log_likelihoods(model, sides, RAW, context)) for model in (policy, reference))
    lengths = _by_pair([side.predicted for side in sides])
    loss = maths.loss(own, theirs, lengths, (len(pairs), int(lengths[:, 0].sum())), settings)
    rewards = (settings.beta * (own - theirs)).tolist()
    samples = [pair.record(*both) for pair, both in zip(pairs, rewards, strict=True)]
    return StepOutput({"loss": loss.item(), **maths.metrics(own, theirs, settings.beta)}, samples)


def _joined(own: StepOutput, generated: StepOutput) -> StepOutput:
    """Join the metrics of the pairs with those of generated completions, which become the samples."""
    return StepOutput(own.metrics | generated.metrics, generated.samples)
