"""One ILQL step: a batch of scored samples, one update, and now and then a move of the target heads."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.engine import randomness
from trainer.engine.method import Context, Exported, StepOutput
from trainer.methods.ilql import maths
from trainer.methods.ilql.guidance import Guide, Heads, Sweep, scale_of, values_at
from trainer.methods.ilql.settings import IlqlJob
from trainer.methods.ilql.trajectories import TrainingSet
from trainer.text.data.dataset import PromptDataset
from trainer.text.data.order import DataOrder
from trainer.text.eval.evaluator import ExportedModel
from trainer.text.eval.likelihood import RAW
from trainer.text.learner import Figures, MicroBatch
from trainer.text.method import TextMethod
from trainer.text.models.head import Tokens
from trainer.text.types import Group, trajectories_of

_CALIBRATION_SAMPLES = 64


class Ilql(TextMethod):
    """Implicit Language Q-Learning (Snell et al., 2023). `maths.py` has the equations."""

    headline = ("q_loss", "v_loss", "awac_loss")

    job: IlqlJob

    def __init__(self, job: IlqlJob, context: Context) -> None:
        dataset = PromptDataset(job, context, job.eval_splits())
        self.data = TrainingSet(
            dataset.read_rows("train"), dataset.renderer, job.data, context.ranks.on_progress
        )
        context.say(self.data.describe())
        super().__init__(job, context, dataset, max(self.data.lengths))
        self.train_rows, self.longest = len(self.data.trajectories), max(self.data.lengths)
        self._order = DataOrder(job, self.train_rows, self.data.weights)
        self.heads = self._new_heads()
        self.sweep = Sweep(job, self.evaluator, self.policy, self.heads.guide)
        weights = [*self.policy.named_parameters("policy."), *self.heads.named_parameters("heads")]
        self.build_learner(weights, parts={"heads": self.heads}, order="shortest_first")

    def step(self, step: int) -> StepOutput:
        """Make one update on a batch of scored samples, and move the target heads if that is due.

        The metrics `q`, `target_q` and `v` are means over the step's actions, in standard deviations of the
        reward. The four losses are logged before their weights, and `loss` is their weighted sum.
        """
        settings = self.job.algorithm
        if step == 1:
            self._warn_if_targets_lag()
        rows = self._order.rows(step)
        actions = sum(self.data.trajectories[row].actions for row in rows)
        sums = self.accumulate(rows, actions)
        update = self.learner.optimizer_step(step)
        if step % settings.target_every == 0:
            self.heads.sync(settings.target_rate)
        means = {name: total / actions for name, total in sums.items()}
        for name in ("q", "v"):  # Var[x] = E[x^2] - E[x]^2
            means[f"{name}_std"] = max(0.0, means.pop(f"{name}_squared") - means[name] ** 2) ** 0.5
        return StepOutput({**means, **update, "tokens": actions})

    def accumulate(self, rows: Sequence[int], actions_in_step: int) -> dict[str, float]:
        """Add these samples' gradient to the optimiser's, and return each metric's sum over their actions."""
        trajectories = trajectories_of([self.data.trajectories[row].group() for row in rows])

        def loss(batch: MicroBatch) -> tuple[Tensor, Figures]:
            settings, estimates = self.job.algorithm, self.estimate(batch.groups)
            returns = batch.column(self.data.returns[rows[each.group]].item() for each in batch.trajectories)
            targets = maths.td_targets(estimates.v, returns, batch.mask.sum(1), settings.gamma)
            terms = maths.losses(estimates, targets, settings)
            figures = terms | {
                "q": estimates.q.mean(0),
                "target_q": estimates.target_q.amin(0),
                "v": estimates.v,
                "q_squared": estimates.q.mean(0).square(),
                "v_squared": estimates.v.square(),
            }
            return maths.total(terms, settings, actions_in_step), {
                name: each.sum() for name, each in figures.items()
            }

        return self.learner.forward_backward(trajectories, loss).totals

    def estimate(self, groups: Sequence[Group]) -> maths.Estimates:
        """Run the policy and the heads, and return their estimates for the groups' N actions."""
        guide, dtype = self.heads.guide, self.context.dtype
        output, taken = self.policy.predict(groups), Tokens.of(groups, self.context.device)
        states = guide.states(output.hidden)

        def over_all_tokens(head: Any) -> Tensor:
            return RAW.logprobs(replace(output, logits_at=lambda rows: head(states[rows], dtype)), taken).full

        return maths.Estimates(
            q=values_at(self.heads.q, states, taken.ids),
            target_q=values_at(guide.targets, states.detach(), taken.ids),
            v=guide.v(states)[:, 0],
            q_log_probs=torch.stack([over_all_tokens(head) for head in self.heads.q]),
            log_probs=RAW.logprobs(output, taken).full,
        )

    def evaluate(self, split: str) -> StepOutput:
        return self.sweep.evaluate(split)

    def export(self, folder: Path) -> None:
        super().export(folder)
        self.heads.guide.save(folder)

    @classmethod
    def open_export(cls, job: IlqlJob, context: Context, folder: Path, splits: Sequence[str]) -> Exported:
        guide = Guide.load(folder).to(context.device)
        exported = ExportedModel(job, context, folder, splits)
        return Sweep(job, exported.evaluator, exported.model, guide)

    def _new_heads(self) -> Heads:
        settings, context = self.job.algorithm, self.context
        vocabulary, hidden = self.policy.vocabulary, self.policy.hidden_size
        randomness.reseed(self.job.seed, "heads")
        guide = Guide(hidden, settings.head_width or 2 * hidden, vocabulary, settings.q_heads)
        states = self._some_states()  # on every rank, since a sharded model needs them all
        guide.mean, guide.spread = context.ranks.run_on_main(lambda: scale_of(states))
        return Heads(guide.to(context.device))

    @torch.no_grad()
    def _some_states(self) -> Tensor:
        count = min(_CALIBRATION_SAMPLES, self.train_rows)
        rows = randomness.batch_rows(self.job.seed, 1, count, self.train_rows)
        groups = (self.data.trajectories[row].group() for row in rows)
        return torch.cat([self.policy.predict([group]).hidden.cpu() for group in groups])

    def _warn_if_targets_lag(self) -> None:
        settings = self.job.algorithm
        left = (1 - settings.target_rate) ** (self.context.steps // settings.target_every)
        if left > 0.5:
            self.context.say(
                f"warning: after {self.context.steps} steps the target heads, which guide decoding, "
                f"will still be {left:.0%} their initial weights. Raise algorithm.target_rate."
            )
