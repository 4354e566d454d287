"""One step of a reward model: score both answers of each pair, and widen the gap between them."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from trainer.methods.reward_model import maths
from trainer.methods.reward_model.scorer import Scorer, as_a_group, encode_pair
from trainer.methods.reward_model.settings import RewardModelJob
from trainer.sdk import (
    Context,
    Exported,
    Figures,
    LoadParts,
    MicroBatch,
    ModelLoader,
    Pair,
    PairDataset,
    PretrainedSource,
    PromptDataset,
    Record,
    Row,
    StepOutput,
    TextMethod,
    as_a_trunk,
    freeze_language_head,
    save_classifier,
    score_groups,
    sides_of,
    whole_text,
)


class RewardModel(TextMethod):
    """A reward model. `policy` is its trunk, whose language head stays unused. `maths.py` has the loss."""

    samples_in_training = False
    headline = ("loss", "accuracy")
    prepare_policy = staticmethod(freeze_language_head)

    job: RewardModelJob

    def __init__(self, job: RewardModelJob, context: Context) -> None:
        dataset = _without_prompts(job, context, PretrainedSource.of(job.model))
        self.pairs = _read_pairs(job, context, dataset, job.splits())
        super().__init__(job, context, dataset, self.pairs.longest)
        self.train_rows, self.scorer = len(self.pairs), Scorer(self.policy, dataset.renderer, job.seed)
        parameters = [*self.policy.named_parameters(), ("score.weight", self.scorer.weight)]
        self.build_learner(parameters, parts={"score": self.scorer}, order="longest_first", keeps_groups=True)

    def step(self, step: int) -> StepOutput:
        if not (trajectories := self.pairs.batch(step)):
            return StepOutput({**self.learner.optimizer_step(step)})

        def loss(batch: MicroBatch) -> tuple[Tensor, Figures]:
            scores = self.scorer.scores(batch.groups)
            margins = batch.column(each.row["margin"] for each in batch.trajectories[::2])
            losses = maths.losses(scores.view(-1, 2), margins, self.job.algorithm.center_coef)
            return losses.sum() / (len(trajectories) // 2), {"score": scores}

        scores = self.learner.forward_backward(trajectories, loss, last=True).per_trajectory["score"]
        metrics = maths.metrics(torch.tensor(scores, dtype=torch.float64).view(-1, 2))
        tokens = sum(each.length - 1 for each in trajectories)
        return StepOutput({**self.learner.optimizer_step(step), **metrics, "tokens": tokens})

    def evaluate(self, split: str) -> StepOutput:
        return _evaluate(self.job, self.context, self.scorer, self.pairs.held_out[split])

    def export(self, folder: Path) -> None:
        save_classifier(self.policy, self.scorer.weight, self.dataset.renderer, self.job.export, folder)

    @classmethod
    def export_checkpoint(cls, job: RewardModelJob, context: Context, load: LoadParts, folder: Path) -> None:
        dataset = _without_prompts(job, context, PretrainedSource.of(job.model))
        trunk = ModelLoader(job, context, dataset, trains=False).load_policy()
        scorer = Scorer(trunk, dataset.renderer, job.seed)
        load({"policy": trunk, "score": scorer})
        save_classifier(trunk, scorer.weight, dataset.renderer, job.export, folder)

    @classmethod
    def open_export(
        cls, job: RewardModelJob, context: Context, folder: Path, splits: Sequence[str]
    ) -> Exported:
        return _Exported(job, context, folder, splits)


class _Exported:
    def __init__(self, job: RewardModelJob, context: Context, folder: Path, splits: Sequence[str]) -> None:
        source = PretrainedSource(str(folder), trust_remote_code=job.model.trust_remote_code)
        self._job, self._context, self._dataset = job, context, _without_prompts(job, context, source)
        pairs = _read_pairs(job, context, self._dataset, splits)
        trunk = ModelLoader(job, context, self._dataset, pairs.longest, trains=False).load_frozen()
        self._pairs, self._scorer = pairs.held_out, Scorer(trunk, self._dataset.renderer, job.seed)

    def evaluate(self, split: str) -> StepOutput:
        return _evaluate(self._job, self._context, self._scorer, self._pairs[split])

    def predict(self, rows: Sequence[Record]) -> Iterable[Record]:
        """Yield the score of each row's `prompt`, with its `completion` if it has one."""
        renderer = self._dataset.renderer
        for number, given in enumerate(rows, 1):
            row = given if isinstance(given, Row) else Row(given, f"input {number}")
            text = whole_text(row, as_a_chat=bool(self._job.data.chat))
            ids = renderer.encode_for_scoring(row, text)
            renderer.check_fits(row, len(ids), 0, "shorten it")
            (score,) = score_groups(self._scorer.scores, [as_a_group(ids)], self._context)
            own = {name: row[name] for name in ("prompt", "completion") if name in row}
            yield own | {"score": score, "text": f"{score:.4f}"}


def _without_prompts(job: RewardModelJob, context: Context, source: PretrainedSource) -> PromptDataset:
    return PromptDataset(job, context, [], as_a_trunk(source))


def _read_pairs(
    job: RewardModelJob, context: Context, dataset: PromptDataset, splits: Sequence[str]
) -> PairDataset:
    return PairDataset(job, context, dataset, splits, partial(encode_pair, job, dataset.renderer))


def _evaluate(job: RewardModelJob, context: Context, scorer: Scorer, pairs: Sequence[Pair]) -> StepOutput:
    """Return the loss and the metrics of held-out pairs, and each pair with its two scores."""
    scores = torch.tensor(score_groups(scorer.scores, sides_of(pairs), context), dtype=torch.float64).view(
        -1, 2
    )
    margins = torch.tensor([pair.row["margin"] for pair in pairs])
    loss = maths.losses(scores, margins, job.algorithm.center_coef).mean().item()
    samples = [pair.record(*both) for pair, both in zip(pairs, scores.tolist(), strict=True)]
    return StepOutput({"loss": loss, **maths.metrics(scores)}, samples)
