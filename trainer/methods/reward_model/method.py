"""One step of a reward model: score both answers of each pair, and widen the gap between them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from more_itertools import longest_common_prefix
from torch import Tensor, nn

from trainer.methods.reward_model import maths
from trainer.methods.reward_model.settings import RewardModelJob
from trainer.sdk import (
    Context,
    Exported,
    Figures,
    Group,
    LanguageModel,
    LoadParts,
    MicroBatch,
    ModelLoader,
    Pair,
    PairDataset,
    PretrainedSource,
    Prompt,
    PromptDataset,
    Record,
    Renderer,
    Row,
    StepOutput,
    TextMethod,
    Trajectory,
    as_a_trunk,
    by_source,
    freeze_language_head,
    save_classifier,
    score_groups,
    seed_for,
    sides_of,
    stored_score_head,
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
        scored = dict(zip(trajectories, scores, strict=True))

        def measure(some: Sequence[Trajectory]) -> dict[str, float | None]:
            return maths.metrics(
                torch.tensor([scored[each] for each in some], dtype=torch.float64).view(-1, 2)
            )

        metrics = measure(trajectories) | by_source(trajectories, measure)
        tokens = sum(each.length - 1 for each in trajectories)
        return StepOutput({**self.learner.optimizer_step(step), **metrics, "tokens": tokens})

    def evaluate(self, split: str) -> StepOutput:
        return _evaluate(self.job, self.context, self.scorer, self.pairs.held_out[split])

    def export(self, folder: Path) -> None:
        save_classifier(self.policy, self.scorer.weight, self.dataset.renderer, self.job.export, folder)

    @classmethod
    def export_checkpoint(cls, job: RewardModelJob, context: Context, load: LoadParts, folder: Path) -> None:
        dataset = _without_prompts(job, context, PretrainedSource.of(job.model))
        trunk = ModelLoader(job, context, dataset, trains=False).load_policy(to_export=True)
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


def _evaluate(job: RewardModelJob, context: Context, scorer: "Scorer", pairs: Sequence[Pair]) -> StepOutput:
    """Return the loss and the metrics of held-out pairs, and each pair with its two scores."""
    scores = torch.tensor(score_groups(scorer.scores, sides_of(pairs), context), dtype=torch.float64).view(
        -1, 2
    )
    margins = torch.tensor([pair.row["margin"] for pair in pairs])
    loss = maths.losses(scores, margins, job.algorithm.center_coef).mean().item()
    samples = [pair.record(*both) for pair, both in zip(pairs, scores.tolist(), strict=True)]
    return StepOutput({"loss": loss, **maths.metrics(scores)}, samples)


class Scorer:
    """A linear head on a language model's state after a text's last token. It is a checkpoint's part."""

    loads_in_place = True

    def __init__(self, model: LanguageModel, renderer: Renderer, seed: int) -> None:
        """Take the head of a model that is a reward model already, or else draw one as transformers does."""
        self._model, weight = model, stored_score_head(renderer.source)
        if weight is None:
            deviation = getattr(renderer.config.get_text_config(), "initializer_range", 0.02)
            generator = torch.Generator().manual_seed(seed_for(seed, "score"))
            weight = deviation * torch.randn(1, model.hidden_size, generator=generator)
        self.weight = nn.Parameter(weight.to(model.device, torch.float32))

    def scores(self, groups: Sequence[Group]) -> Tensor:
        """Return the [S] scores of the groups' sequences. No logits are computed."""
        return self._model.predict(groups).hidden.float() @ self.weight[0]

    def state_dict(self) -> Mapping[str, Tensor]:
        return {"weight": self.weight.detach()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.weight.detach().copy_(state["weight"])


def encode_pair(job: RewardModelJob, renderer: Renderer, row: Row, limit: int) -> Pair | str:
    """Return a row's pair, whose common first tokens are its prompt; or why it is of no use."""
    if isinstance(sides := job.encode_answers(renderer, row), str):
        return sides
    both = [each.prompt + each.completion for each in sides]
    shared = len(list(longest_common_prefix(both)))
    return Pair(row, as_a_group(both[0], shared), as_a_group(both[1], shared))


def as_a_group(ids: list[int], shared: int = 1) -> Group:
    """Return a text as a prompt of its `shared` first tokens, and a completion of the rest.

    A model gives its state before each scored token, so the one scored token is a further one at the end.
    """
    prompt, rest = ids[: max(1, shared)], ids[max(1, shared) :]
    return Group(Prompt(prompt), [[*rest, 0]], [[False] * len(rest) + [True]])
