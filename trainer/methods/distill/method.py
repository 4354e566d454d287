"""One step of distillation: the student samples, and moves towards the teacher at each of its own tokens."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from trainer.methods.distill import maths
from trainer.methods.distill.settings import DistillJob
from trainer.sdk import (
    Context,
    Evaluator,
    Exported,
    ExportedModel,
    Figures,
    Group,
    InputError,
    LanguageModel,
    MicroBatch,
    ModelLoader,
    PretrainedSource,
    PromptDataset,
    StepOutput,
    SupportsPredict,
    TextMethod,
    Tokens,
    score_groups,
    step_metrics,
)

# The fp32 tensors as large as the logits that the divergence and its gradient hold at once.
_COPIES = 8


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
        """Sample from the student, and take one step towards the teacher.

        Samples from vLLM or from older weights need no importance weights, since the loss compares whole
        distributions. Each sample's record has its own mean `divergence` for a token.
        """
        drawn = self.sample(step, self.job.algorithm.k)
        self.sample_ahead(step, self.job.algorithm.k)
        sequences = [own for each in drawn for own in each.sequences]
        tokens = sum(each.action_count for each in sequences)

        def loss(batch: MicroBatch) -> tuple[Tensor, Figures]:
            sums = self.teacher.divergences(self.policy, batch.groups)
            return sums.sum() / tokens, {"sum": sums}

        found = self.learner.forward_backward(sequences, loss, last=True).per_trajectory["sum"]
        sums = dict(zip(sequences, found, strict=True))
        totals = (sum(sums[own] for own in each.sequences) for each in drawn)
        metrics = {**self.learner.optimizer_step(step), **step_metrics(drawn), "tokens": tokens}
        samples = [
            each.record() | {"group": each.group, "divergence": total / max(1, each.sampled_count)}
            for each, total in zip(drawn, totals, strict=True)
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
    def _teacher(self) -> "Teacher":
        return Teacher(self._job, checked_source(self._job, self.dataset), self.loader, self.dataset)


def _evaluate(
    evaluator: Evaluator, student: LanguageModel, teacher: "Teacher", split: str, context: Context
) -> StepOutput:
    """Return the evaluator's report, with the mean divergence at the tokens that the student has drawn."""
    drawn = evaluator.draw(student, split)
    report = evaluator.measure(student, split, drawn)
    groups = [Group.of([own]) for each in drawn for own in each.sequences]
    total = sum(score_groups(partial(teacher.divergences, student), groups, context))
    report.metrics = {"loss": total / sum(group.predicted for group in groups), **report.metrics}
    return report


def checked_source(job: DistillJob, student: PromptDataset) -> PretrainedSource:
    """Return the teacher's source, or raise if it would read the student's token ids as other tokens."""
    source = PretrainedSource.of(job.model.of_the_teacher())
    problem = f"model.teacher: {source.name} has another vocabulary than {student.source.name}"
    ours, theirs = student.renderer.tokenizer.get_vocab(), source.tokenizer().get_vocab()
    # The teacher may have further tokens after the student's last, since the student never writes those.
    last = max(ours.values())
    compared = ours.keys() | {token for token, number in theirs.items() if number <= last}
    if differing := [token for token in compared if ours.get(token) != theirs.get(token)]:
        token = min(differing)
        places = (f"number {each[token]}" if token in each else "missing" for each in (ours, theirs))
        raise InputError(
            f"{problem}: {len(differing)} tokens differ, such as {token!r}, which is {next(places)} in the "
            f"student and {next(places)} in the teacher. Take a teacher of the student's own family."
        )
    own, config = student.renderer.config.get_text_config(), source.config().get_text_config()
    if config.vocab_size < own.vocab_size:
        raise InputError(
            f"{problem}: it has {config.vocab_size} embeddings, and the student {own.vocab_size}"
        )
    if student.longest > (positions := getattr(config, "max_position_embeddings", None) or student.longest):
        raise InputError(
            f"model.teacher: {source.name} has {positions} positions, and a prompt with its completion may "
            f"take {student.longest}; lower sampling.max_new_tokens, or set data.max_prompt_tokens"
        )
    return source


class Teacher:
    """A frozen model that scores the student's tokens over the whole vocabulary."""

    def __init__(
        self, job: DistillJob, source: PretrainedSource, loader: ModelLoader, student: PromptDataset
    ) -> None:
        ours, theirs = (
            max(each.get_vocab().values()) + 1 for each in (student.renderer.tokenizer, source.tokenizer())
        )
        # The teacher's further tokens may lie in the padding of the student's head, and are not learned.
        self._shared_tokens = ours if theirs > ours else None
        self._model = loader.load_other(source)
        self._beta, self._temperature = job.algorithm.beta, job.sampling.temperature

    def divergences(self, student: SupportsPredict, groups: Sequence[Group]) -> Tensor:
        """Return each completion's summed divergence as [S], holding only a chunk of logits at a time."""
        with torch.no_grad():
            theirs = self._model.predict(groups)
        own = student.predict(groups)

        def of_a_chunk(logits: Tensor, rows: slice) -> Tensor:
            # A family's larger models may pad their head with further rows, which no token has.
            target = theirs.logits_at(rows)[:, : own.vocabulary]
            shared = slice(self._shared_tokens)
            return maths.divergences(logits[:, shared], target[:, shared], self._beta, self._temperature)

        return Tokens.of(groups, own.hidden.device).padded(own.reduce(of_a_chunk, _COPIES)).sum(1)
