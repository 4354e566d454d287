"""The training side of a step: pack trajectories, run them through the models, and update the weights."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from more_itertools import flatten
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.engine.hardware import to_device
from trainer.engine.method import Context
from trainer.engine.optimizer import Optimizer
from trainer.text.config.job import TextJob
from trainer.text.data import packing
from trainer.text.data.exchange import bring_tokens
from trainer.text.models.experts import balancing_coefficient, balancing_loss
from trainer.text.models.head import Distribution, Tokens
from trainer.text.models.language_model import LanguageModel, SupportsPredict
from trainer.text.types import Group, LogProbs, Trajectory


class MicroBatch:
    """The S trajectories of one forward pass. Their tensors are [S, T], with zeros after each one's end.

    `groups` is what a model's `predict` takes, and `mask` [S, T] is True at the tokens that are trained on.
    """

    def __init__(
        self, trajectories: Sequence[Trajectory], distribution: Distribution, device: torch.device
    ) -> None:
        self.trajectories, self._distribution, self._device = trajectories, distribution, device
        self.groups = [Group.of(members) for members in packing.sharing_a_prompt(trajectories)]
        self.tokens = Tokens.of(self.groups, device)
        self.mask = self.tokens.mask

    def logprobs(
        self, model: SupportsPredict, distribution: Distribution | None = None, *, entropy: bool = False
    ) -> LogProbs:
        """Return the completions' [S, T] log-probabilities under a model, by default as they are sampled."""
        found = (distribution or self._distribution).logprobs(
            model.predict(self.groups), self.tokens, entropy=entropy
        )
        sampled = self.tokens.padded(found.sampled)
        full = sampled if found.full is found.sampled else self.tokens.padded(found.full)
        return LogProbs(sampled, full, None if found.entropy is None else self.tokens.padded(found.entropy))

    def column(self, values: Iterable[Any], dtype: torch.dtype = torch.float32) -> Tensor:
        """Return a number for each trajectory as [S], on the device."""
        return to_device(torch.tensor(list(values), dtype=dtype), self._device)

    def padded(self, rows: Iterable[Any]) -> Tensor:
        """Return a CPU tensor of its completion's length for each trajectory as [S, T], on the device."""
        return to_device(pad_sequence(list(rows), batch_first=True), self._device)


# What a pass reports, by name: a scalar to be summed, [S] for each trajectory, or [S, T] for each token.
Figures = Mapping[str, Tensor]


@dataclass
class PassOutputs:
    """The figures of all micro-batches on all ranks. Lists are in the order of the trajectories given."""

    totals: dict[str, float] = field(default_factory=dict)
    per_trajectory: dict[str, list[float]] = field(default_factory=dict)
    per_token: dict[str, list[Tensor]] = field(default_factory=dict)  # [completion tokens], on the CPU


class Learner:
    """This runs a method's passes and updates. Every rank calls it alike, with all the step's trajectories.

    Figures stay on the device until a call's last micro-batch is queued, and come back in one read. A stop is
    honoured between micro-batches, until the step has changed any weights.
    """

    def __init__(
        self,
        job: TextJob,
        context: Context,
        models: Sequence[LanguageModel],
        optimizer: Optimizer,
        distribution: Distribution,
        longest: int,
        order: packing.Order = "given",
        *,
        keeps_groups: bool = False,
    ) -> None:
        """`models` are those that change in training, and `longest` is the most tokens of a trajectory.

        With `keeps_groups`, a group is never split, however small the micro-batch is.
        """
        self._keeps_groups, self._has_named_idle_ranks = keeps_groups, False
        self.before_update: Callable[[int], None] = lambda step: None
        self._job, self._context, self._longest, self._order = job, context, longest, order
        self._models, self._optimizer, self._distribution = models, optimizer, distribution
        self._versions_at: dict[int, list[int]] = {}  # the models', at the start of the present step
        self._balancing = balancing_coefficient(job, models[0].module.config, context.say)
        # The trajectories of the coming update, by step, since a method may discard a step's last gradient.
        self._to_balance: dict[int, list[Trajectory]] = {}

    @property
    def token_budget(self) -> int | None:
        """The most tokens in a micro-batch, or None where it holds a fixed number of sequences."""
        if not self._job.may_pack or self._pads:
            return None
        return self._asked_tokens or self._context.micro_batch_size * self._longest

    def fits(self, group: Sequence[Trajectory]) -> bool:
        """Say whether one micro-batch can hold a whole group."""
        budget = self.token_budget
        return packing.packed_tokens(group) <= budget if budget else len(group) <= self._sequences_at_once

    def pack(
        self, trajectories: Sequence[Trajectory], *, whole_groups: bool = False
    ) -> list[list[packing.Members]]:
        """Return every rank's micro-batches. With `whole_groups`, no group that `fits` is split."""
        return self._context.plan_passes(lambda dp_size: self._pack_for(dp_size, trajectories, whole_groups))

    def _pack_for(
        self, dp_size: int, trajectories: Sequence[Trajectory], whole_groups: bool
    ) -> list[list[packing.Members]]:
        size = self._sequences_at_once
        groups = packing.groups_of(trajectories) if self._keeps_groups else []
        size, whole_groups = max([size, *map(len, groups)]), whole_groups or self._keeps_groups
        if budget := self.token_budget:
            is_unbalanced = self._context.device.type == "cuda" and self._job.train.deterministic
            if is_unbalanced and not whole_groups and packing.gains_from_like_lengths(trajectories):
                return packing.pack_by_length(trajectories, budget, dp_size)
            budget = max([budget, *map(packing.packed_tokens, groups)])
            return packing.pack_by_tokens(trajectories, budget, dp_size, whole_groups=whole_groups)
        shares = packing.deal_out(trajectories, dp_size, self._order, self._job.train.batch_size)
        return [packing.pack_by_count(share, size, self._order, pads=self._pads) for share in shares]

    @torch.no_grad()
    def logprobs(
        self, model: SupportsPredict, trajectories: Sequence[Trajectory], *, truncated: bool = True
    ) -> list[LogProbs]:
        """Return each trajectory's log-probabilities under a model. `truncated=False` finds only `full`."""
        distribution = self._distribution if truncated else self._distribution.untruncated()

        def score(batch: MicroBatch) -> Figures:
            sampled, full, _ = batch.logprobs(model, distribution)
            return {"sampled": sampled, "full": full}

        found = self.run(trajectories, score, "score").per_token
        return list(map(LogProbs, found.get("sampled", ()), found.get("full", ())))

    def forward_backward(
        self,
        trajectories: Sequence[Trajectory],
        loss: Callable[[MicroBatch], tuple[Tensor, Figures]],
        *,
        whole_groups: bool = False,
        last: bool = False,
    ) -> PassOutputs:
        """Add the gradient of a loss to the optimiser's, summed over the micro-batches and the ranks.

        `loss` returns a micro-batch's part of the total, already divided for the whole update, and figures.
        Say that this is the `last` call before an update, and the ranks sum the gradient while they compute.
        """
        if "samples" not in self._context.checksums:  # a method that samples has noted its prompts
            self._context.note("data", [(each.prompt_ids, each.completion_ids) for each in trajectories])
        by_rank = self.pack(trajectories, whole_groups=whole_groups) if trajectories else []
        size = self._context.ranks_per_pass
        busy = size * sum(map(bool, by_rank))
        if self._context.exact and busy < len(by_rank) and not self._has_named_idle_ranks:
            self._has_named_idle_ranks = True
            self._context.say(
                f"only {busy} of the {len(by_rank)} ranks have a pass in this update. An "
                "exact run cuts its passes alike on any number of ranks, so a new one with a smaller "
                "micro-batch would use more of them"
            )
        # The sum must not start amid a shared pass's exchanges, since ranks would order the two differently.
        last = last and bool(by_rank) and not self._balancing and size == 1
        final = by_rank[self._context.ranks.dp_rank][-1:] if last else []

        def learn(batch: MicroBatch, is_padding: bool) -> Figures:
            value, figures = loss(batch)
            is_final = any(batch.trajectories is members for members in final)
            self._optimizer.backward(0 * value if is_padding else value, last=is_final)
            return figures

        if self._balancing:
            step = self._context.steps_done
            self._to_balance = {step: [*self._to_balance.get(step, ()), *trajectories]}
        return self._run(trajectories, learn, "train", by_rank, last=last)

    def run(
        self, trajectories: Sequence[Trajectory], work: Callable[[MicroBatch], Figures], phase: str = "train"
    ) -> PassOutputs:
        """Call `work` on each micro-batch, and collect its figures. Its time is `<phase>_seconds`."""
        return self._run(trajectories, lambda batch, is_padding: work(batch), phase)

    def optimizer_step(self, step: int) -> dict[str, float]:
        """Update the weights, and the copies that compute with them. Return `loss`, `grad_norm` and `lr`."""
        if trajectories := self._to_balance.pop(self._context.steps_done, None):
            self._balance_experts(trajectories)
        with self._context.phase("update"):
            self.before_update(step)
            figures = self._optimizer.step(step)
            for model in self._models:
                model.refresh()
        return figures

    @property
    def _pads(self) -> bool:
        return not self._models[0].execution.shares_prefix

    @property
    def _asked_tokens(self) -> int | None:
        return self._context.micro_batch_tokens or self._job.train.micro_batch_tokens

    @property
    def _sequences_at_once(self) -> int:
        asked = self._asked_tokens
        return max(1, asked // self._longest) if asked else self._context.micro_batch_size

    def _balance_experts(self, trajectories: Sequence[Trajectory]) -> None:
        """Add the gradient of the router's balancing loss, which needs the whole update's counts first."""
        policy, ranks, found = self._models[0], self._context.ranks, list[Tensor]()
        top_k = policy.module.config.get_text_config().num_experts_per_tok

        @torch.no_grad()
        def count(batch: MicroBatch, is_padding: bool) -> Figures:
            found.extend([policy.routing(batch.groups)[0]] * (not is_padding))
            return {}

        def learn(batch: MicroBatch, is_padding: bool) -> Figures:
            loss = balancing_loss(policy.routing(batch.groups)[1], all_counts, top_k)
            if loss.requires_grad:  # ILQL may train its heads alone
                self._optimizer.backward(self._balancing * (not is_padding) * loss)
            return {}

        self._run(trajectories, count, "train")
        gathered = ranks.concatenate([each.tolist() for each in found])
        all_counts = to_device(torch.tensor(gathered).sum(0), self._context.device)
        self._run(trajectories, learn, "train")

    def _may_stop(self) -> bool:
        """Say whether the step has changed no weights yet, since a checkpoint after a stop holds the old."""
        step, versions = self._context.steps_done, [model.version for model in self._models]
        self._versions_at = {step: self._versions_at.get(step, versions)}
        return versions == self._versions_at[step]

    def _run(
        self,
        trajectories: Sequence[Trajectory],
        work: Callable[[MicroBatch, bool], Figures],
        phase: str,
        by_rank: Sequence[Sequence[packing.Members]] = (),
        *,
        last: bool = False,
    ) -> PassOutputs:
        if not trajectories:
            return PassOutputs()
        context, by_rank, found = self._context, by_rank or self.pack(trajectories), []
        then = self._optimizer.start_sum if last else lambda: None
        with context.phase(phase):
            bring_tokens(context.ranks, [flatten(each) for each in context.with_padding(by_rank)])
            for members, is_padding in context.in_lockstep(by_rank, may_stop=self._may_stop(), then=then):
                figures = work(MicroBatch(members, self._distribution, context.device), is_padding)
                found += [{name: each.detach() for name, each in figures.items()}] * (not is_padding)
            found = _to_host(found)
        return _merge(trajectories, [each for own in by_rank for each in own], _gathered(context, found))


def _to_host(found: list[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
    """Copy the figures of all micro-batches with one read. fp64 holds each of their types exactly."""
    tensors = [each for figures in found for each in figures.values()]
    if not tensors:
        return found
    joined = torch.cat([each.flatten().double() for each in tensors]).cpu()
    parts = iter(joined.split([each.numel() for each in tensors]))
    return [
        {name: next(parts).view(each.shape).to(each.dtype, copy=True) for name, each in figures.items()}
        for figures in found
    ]


def _gathered(context: Context, found: list[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
    """Return the figures of all ranks' micro-batches, in the order of the ranks."""
    own = {f"{number}/{name}": each for number, figures in enumerate(found) for name, each in figures.items()}
    # The names travel apart, since tensors arrive in no particular order.
    names, tensors = context.ranks.gather([list(each) for each in found]), context.ranks.gather_tensors(own)
    return [
        {name: theirs[f"{number}/{name}"] for name in keys}
        for passes, theirs in zip(names, tensors, strict=True)
        for number, keys in enumerate(passes)
    ]


def _merge(
    trajectories: Sequence[Trajectory], micro_batches: Sequence[packing.Members], found: Sequence[Figures]
) -> PassOutputs:
    outputs = PassOutputs()
    for name, first in found[0].items():
        values = [figures[name] for figures in found]
        if first.ndim == 0:
            outputs.totals[name] = sum(each.item() for each in values)
            continue
        pairs = (zip(members, rows, strict=True) for members, rows in zip(micro_batches, values, strict=True))
        rows = {each: row for pair in pairs for each, row in pair}
        if first.ndim == 1:
            outputs.per_trajectory[name] = [rows[each].item() for each in trajectories]
        else:
            outputs.per_token[name] = [rows[each][: len(each.completion_ids)] for each in trajectories]
    return outputs
