"""One supervised step: loss = -sum_t log pi(y_t | x, y_<t) / (the step's number of target tokens)."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.data.indexed import Indexed, expanded, joined, largest
from trainer.data.rows import Row
from trainer.engine.method import Context, Exported, StepOutput
from trainer.errors import InputError
from trainer.methods.sft.settings import SftJob
from trainer.text.data.dataset import PromptDataset, group_of
from trainer.text.data.order import DataOrder
from trainer.text.data.rendering import Renderer
from trainer.text.eval.evaluator import ExportedModel, SupportsEvaluate
from trainer.text.eval.likelihood import RAW, log_likelihoods
from trainer.text.learner import Figures, MicroBatch
from trainer.text.method import TextMethod
from trainer.text.models.language_model import Policy
from trainer.text.types import Example, Group, Prompt, Trajectory, by_source, trajectories_of

# A token is another's twin if their logits differ by less than this share of what is usual.
_TWIN_DISTANCE, _FEWEST_TWINS, _PROBE_TOKENS = 0.02, 3, 17


@dataclass(frozen=True)
class Target:
    """One token sequence to learn, and the row that it comes from."""

    row: Row
    group: Group  # with one completion
    # A dialogue's earlier answers, if its template leaves no one sequence that holds them all.
    earlier: tuple[Group, ...] = ()

    @property
    def groups(self) -> tuple[Group, ...]:
        """All of the target's sequences, which are learned in the same step."""
        return (*self.earlier, self.group)


def targets_of(
    examples: Sequence[Example], job: SftJob, renderer: Renderer, context: Context, split: str | None
) -> list[Target]:
    """Return the examples' targets. If `split` is given, tell the user how many of them were cut."""
    targets, cut = [], 0
    for example in examples:
        for sequences in job.encode_targets(renderer, example.row, list(example.ids)):
            *earlier, last = map(group_of, sequences)
            targets.append(Target(example.row, last, tuple(earlier)))
            cut += any(each.is_cut for each in sequences)
    if cut and split:
        context.say(
            f"{split}: cut {cut} of {len(targets)} completions to {job.data.max_completion_tokens} tokens"
        )
    return targets


def count_targets(row: Row) -> int:
    """Return how many targets a row gives, without tokenising it."""
    return len(row["references"])


Targets = dict[str, list[Group]]  # by split


class _Source:
    """The training targets of one source, and their order."""

    def __init__(self, context: Context, dataset: PromptDataset) -> None:
        job: Any = dataset.job
        self.name, rows = job.source_name, dataset.read_rows("train")

        def targets(some: Sequence[Row], called: str | None) -> list[Target]:
            return targets_of(dataset.encode(some, 1, called), job, dataset.renderer, context, called)

        is_indexed = isinstance(rows, Indexed)
        self.measured = targets(largest(rows), "train's largest rows" if is_indexed else "train")
        self.targets = (
            expanded(rows, count_targets, lambda row: targets([row], None)) if is_indexed else self.measured
        )
        weights = job.data.weights(row for row in rows for _ in range(count_targets(row)))
        self._order = DataOrder(job, len(self.targets), weights)

    def batch(self, step: int) -> list[Group]:
        """Return the sequences of a step's targets."""
        return [group for row in self._order.rows(step) for group in self.targets[row].groups]


class Sft(TextMethod):
    """Supervised fine-tuning on the references of each prompt, or on the answers of a dialogue."""

    samples_in_training = False
    headline = ("loss",)

    def __init__(self, job: SftJob, context: Context) -> None:
        dataset = PromptDataset(job, context, job.eval_splits())
        self._sources = [_Source(context, each) for each in dataset.sources.values()]
        self.targets, measured = joined([each.targets for each in self._sources]), self._sources[0].measured
        held_out = _held_out_targets(context, dataset)
        longest = max(
            group.size for each in self._sources for target in each.measured for group in target.groups
        )
        super().__init__(
            job, context, dataset, max([longest, *(g.size for each in held_out.values() for g in each)])
        )
        self.train_rows, self.longest = len(self.targets), longest
        self.held_out = HeldOut(job, context, self.evaluator, held_out)
        if not context.pinned:  # a run that has begun goes on
            self._refuse_an_untrained_stop_token(measured[0].group)
        self.build_learner(order="longest_first")

    @torch.no_grad()
    def _refuse_an_untrained_stop_token(self, group: Group) -> None:
        """Raise if a frozen head cannot tell the token that ends an answer from several others.

        Base models such as Qwen's leave their chat tokens untrained, and so all but equal to unused ones.
        """
        stop, renderer = group.completions[0][-1], self.dataset.renderer
        if stop not in renderer.stop_ids or self.policy.master.get_output_embeddings().weight.requires_grad:
            return
        probe = [(7 * n + 3) % self.policy.vocabulary for n in range(_PROBE_TOKENS)]
        logits = self.policy.predict([Group(Prompt(probe[:1]), [probe[1:]])]).logits.float()
        distances = (logits - logits[:, stop, None]).abs().amax(0)
        twins = int((distances < _TWIN_DISTANCE * distances.median()).sum()) - 1
        if self.context.ranks.any(twins >= _FEWEST_TWINS):
            raise InputError(
                f"{self.dataset.source.name} has not learned {renderer.tokenizer.decode([stop])}, which ends "
                f"each answer: its head scores that token as it does {twins} others. With the head frozen, "
                "the model would never learn to stop. Set model.train_embeddings: true, or start from the "
                "model's chat version"
            )

    def step(self, step: int) -> StepOutput:
        drawn = [(each.name, group) for each in self._sources for group in each.batch(step)]
        trajectories = trajectories_of([group for _, group in drawn])
        for each in trajectories:
            each.source = drawn[each.group][0]
        tokens = sum(each.action_count for each in trajectories)

        def loss(batch: MicroBatch) -> tuple[Tensor, Figures]:
            logprobs = batch.logprobs(self.policy, RAW).full
            return -logprobs.sum() / tokens, {"sum": logprobs.sum(1)} if self.job.data.mix else {}

        found = self.learner.forward_backward(trajectories, loss, last=True).per_trajectory
        sums = dict(zip(trajectories, found.get("sum", ()), strict=False))

        def of_a_source(own: list[Trajectory]) -> dict[str, float]:
            count = sum(each.action_count for each in own)
            return {"loss": -sum(sums[each] for each in own) / count, "tokens": count}

        metrics = {**self.learner.optimizer_step(step), "tokens": tokens}
        return StepOutput({**metrics, **by_source(trajectories, of_a_source)})

    def evaluate(self, split: str) -> StepOutput:
        return self.held_out.evaluate(self.policy, split)

    @classmethod
    def open_export(cls, job: SftJob, context: Context, folder: Path, splits: Sequence[str]) -> Exported:
        return _Exported(job, context, folder, splits)


class HeldOut:
    """An evaluation that reports the loss of a split's targets beside the scores of generated text."""

    def __init__(
        self, job: SftJob, context: Context, task: SupportsEvaluate, targets: Targets | None = None
    ) -> None:
        self._context, self._evaluator = context, task
        self._targets = _held_out_targets(context, task.dataset) if targets is None else targets

    def evaluate(self, policy: Policy, split: str) -> StepOutput:
        """Return the evaluator's report on a split, with the mean loss of its target tokens added."""
        groups = sorted(self._targets[split], key=lambda group: group.size)
        total = sum(log_likelihoods(policy, groups, RAW, self._context))
        report = self._evaluator.evaluate(policy, split)
        report.metrics = {"loss": -total / sum(group.predicted for group in groups)} | report.metrics
        return report


def _held_out_targets(context: Context, dataset: PromptDataset) -> Targets:
    found = {}
    for split, examples in dataset.examples.items():
        source: Any = dataset.of_split(split)
        targets = targets_of(examples, source.job, source.renderer, context, split)
        found[split] = [group for each in targets for group in each.groups]
    return found


class _Exported(ExportedModel):
    def __init__(self, job: SftJob, context: Context, folder: Path, splits: Sequence[str]) -> None:
        super().__init__(job, context, folder, splits)
        self._held_out = HeldOut(job, context, self.evaluator)

    def evaluate(self, split: str) -> StepOutput:
        return self._held_out.evaluate(self.model, split)
