"""One step of distillation: the student samples, and moves towards the teacher at each of its own tokens."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor

from trainer.methods.distill.settings import DistillJob
from trainer.methods.distill.teacher import Teacher, checked_source
from trainer.sdk import (
    Context,
    Evaluator,
    Exported,
    ExportedModel,
    Figures,
    Group,
    LanguageModel,
    MicroBatch,
    PromptDataset,
    StepOutput,
    TextMethod,
    score_groups,
    step_metrics,
)


class Distill(TextMethod):
    """On-policy distillation. No gradient flows through the sampling. `maths.py` has the divergence."""

    headline = ("loss",)

    def __init__(self, job: DistillJob, context: Context) -> None:
        dataset = PromptDataset(job, context)
        source = checked_source(job, dataset)
        super().__init__(job, context, dataset)
        self.teacher = Teacher(job, source, self.loader, dataset)
        self.build_learner()

    def step(self, step: int) -> StepOutput:
        drawn = self.sample(step, self.job.algorithm.k)
        self.sample_ahead(step, self.job.algorithm.k)
        tokens = sum(each.action_count for each in drawn)

        def loss(batch: MicroBatch) -> tuple[Tensor, Figures]:
            sums = self.teacher.divergences(self.policy, batch.groups)
            return sums.sum() / tokens, {"sum": sums}

        sums = self.learner.forward_backward(drawn, loss, last=True).per_trajectory["sum"]
        metrics = {**self.learner.optimizer_step(step), **step_metrics(drawn), "tokens": tokens}
        samples = [
            each.record() | {"group": each.group, "divergence": total / each.action_count}
            for each, total in zip(drawn, sums, strict=True)
        ]
        return StepOutput(metrics, samples)

    def evaluate(self, split: str) -> StepOutput:
        return _evaluate(self.evaluator, self.policy, self.teacher, split, self.context)

    @classmethod
    def open_export(cls, job: DistillJob, context: Context, folder: Path, splits: Sequence[str]) -> Exported:
        return _Exported(job, context, folder, splits)


class _Exported(ExportedModel):
    def __init__(self, job: DistillJob, context: Context, folder: Path, splits: Sequence[str]) -> None:
        super().__init__(job, context, folder, splits)
        self._job, self._context = job, context

    def evaluate(self, split: str) -> StepOutput:
        return _evaluate(self.evaluator, self.model, self._teacher, split, self._context)

    @cached_property
    def _teacher(self) -> Teacher:
        return Teacher(self._job, checked_source(self._job, self.dataset), self.loader, self.dataset)


def _evaluate(
    evaluator: Evaluator, student: LanguageModel, teacher: Teacher, split: str, context: Context
) -> StepOutput:
    """Return the evaluator's report, with the mean divergence at the tokens that the student has drawn."""
    drawn = evaluator.draw(student, split)
    report, groups = evaluator.measure(student, split, drawn), [Group.of([each]) for each in drawn]
    total = sum(score_groups(partial(teacher.divergences, student), groups, context))
    report.metrics = {"loss": total / sum(group.predicted for group in groups), **report.metrics}
    return report
