"""The Q and V heads, and advantage-guided decoding with them as a logits hook of the generator.

The heads read the hidden state that the language model's own head reads.

The heads are trained in full even under LoRA, so `model.trainable_layers` may be 0. A job that starts from an
export starts with new heads.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import linear

from trainer.engine.method import StepOutput
from trainer.errors import InputError
from trainer.methods.ilql import maths
from trainer.methods.ilql.settings import IlqlJob, MaskRule
from trainer.runs.records import Record
from trainer.text.data.rendering import Renderer
from trainer.text.eval.evaluator import SupportsEvaluate
from trainer.text.models.decoders import DecoderOutput
from trainer.text.models.head import ModelOutput
from trainer.text.models.language_model import LanguageModel
from trainer.text.types import Group

FILE = "heads.safetensors"
_NOT_COMPARED = ("reward_std", "unscored", "prompts_truncated")


def scale_of(hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [H] mean and spread of [N, H] hidden states, which standardise the heads' input.

    A few features of a pretrained model are hundreds of times the size of the rest, and nearly constant.
    Left so, they drown what tells one state from another.
    """
    hidden = hidden.float()
    floor = 0.1 * hidden.square().mean(0).sqrt().median()  # a few examples may all agree in a feature
    return hidden.mean(0), hidden.std(0, correction=0).maximum(floor)


class Head(nn.Module):
    """A two-layer network. It starts at 0, so a token that training never met gets no random advantage."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(inputs, width), nn.Linear(width, outputs)
        nn.init.zeros_(self.outer.weight)
        nn.init.zeros_(self.outer.bias)

    def forward(self, states: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return [N, outputs] for [N, H] states, with the wide product taken in `dtype`."""
        parts = (self.inner(states).relu(), self.outer.weight, self.outer.bias)
        return linear(*(part.to(dtype) for part in parts))

    def at(self, states: Tensor, tokens: Tensor) -> Tensor:
        """Return each state's output for its own token, [N] in fp32, without computing the rest."""
        weights, biases = (part.index_select(0, tokens) for part in (self.outer.weight, self.outer.bias))
        return (self.inner(states).relu() * weights).sum(1) + biases


def values_at(heads: Iterable[Any], states: Tensor, tokens: Tensor) -> Tensor:
    """Return [I, N], each of the I heads' values of the tokens taken."""
    return torch.stack([head.at(states, tokens) for head in heads])


class Guide(nn.Module):
    """The heads that guide decoding, and so are exported: V and the target Q heads."""

    mean: Tensor
    spread: Tensor

    def __init__(self, hidden: int, width: int, vocabulary: int, q_heads: int) -> None:
        super().__init__()
        self.v = Head(hidden, width, 1)
        self.targets = nn.ModuleList(Head(hidden, width, vocabulary) for _ in range(q_heads))
        self.targets.requires_grad_(False)
        self.register_buffer("mean", torch.zeros(hidden))
        self.register_buffer("spread", torch.ones(hidden))

    def states(self, hidden: Tensor) -> Tensor:
        """Return [N, H] hidden states standardised, in fp32, as the heads take them."""
        return (hidden.float() - self.mean) / self.spread

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the [I, N, V] target values of every token, and the [N] state values."""
        states = self.states(hidden)
        return torch.stack([target(states) for target in self.targets]), self.v(states)[:, 0]

    def save(self, folder: Path) -> None:
        """Write the heads into an export's folder."""
        save_file(self.state_dict(), folder / FILE)

    @classmethod
    def load(cls, folder: Path) -> "Guide":
        """Read the heads from an export's folder. Their sizes come from the file."""
        try:
            state = load_file(folder / FILE)
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read the heads in {folder / FILE}: {error}") from None
        vocabulary, width = state["targets.0.outer.weight"].shape
        q_heads = len({name.split(".")[1] for name in state if name.startswith("targets.")})
        guide = cls(len(state["mean"]), width, vocabulary, q_heads)
        guide.load_state_dict(state)
        return guide


class Heads(nn.Module):
    """A guide, and the Q heads that are trained and that its targets follow."""

    def __init__(self, guide: Guide) -> None:
        super().__init__()
        self.guide = guide
        self.q = copy.deepcopy(guide.targets).requires_grad_(True)

    @torch.no_grad()
    def sync(self, rate: float) -> None:
        """Move the target heads the share `rate` of the way to the trained Q heads."""
        for target, online in zip(self.guide.targets.parameters(), self.q.parameters(), strict=True):
            target.lerp_(online, rate)


class LogitMask:
    """A table of which tokens are forbidden after which. Tokens that no `MaskRule` names share one row."""

    def __init__(
        self, rules: Sequence[MaskRule], codec: Renderer, vocabulary: int, device: torch.device
    ) -> None:
        self._renderer, self._vocabulary = codec, vocabulary
        previous = sorted({self._id(rule.after) for rule in rules if rule.after is not None})
        row_of = torch.zeros(vocabulary, dtype=torch.long)
        row_of[previous] = torch.arange(1, len(previous) + 1)
        forbidden = torch.zeros(len(previous) + 1, vocabulary, dtype=torch.bool)
        for rule in rules:
            listed = torch.zeros(vocabulary, dtype=torch.bool)
            listed[[self._id(token) for token in rule.forbid or rule.allow or ()]] = True
            rows = slice(None) if rule.after is None else row_of[self._id(rule.after)]
            forbidden[rows] |= listed if rule.forbid else ~listed
        self._previous, self._row_of, self._forbidden = previous, row_of.to(device), forbidden.to(device)

    def after(self, previous: Tensor) -> Tensor:
        """Return [N, V] flags, True where a token may not follow each of the [N] `previous` tokens."""
        return self._forbidden[self._row_of[previous]]

    def check_leaves_a_token(self, banned: Sequence[int]) -> None:
        """Raise if the mask, with the `banned` stop tokens, can leave no token to draw."""
        allowed = ~self._forbidden
        allowed[:, banned] = False
        for row in (~allowed.any(1)).nonzero()[:, 0].tolist():
            where = f" after {self._renderer.tokenizer.decode(self._previous[row - 1])!r}" if row else ""
            but = " but a stop token, which min_new_tokens forbids" if banned else ""
            raise InputError(f"evaluation.logit_mask leaves no token{where}{but}")

    def _id(self, token: int | str) -> int:
        ids = (
            [token]
            if isinstance(token, int)
            else self._renderer.tokenizer.encode(token, add_special_tokens=False)
        )
        unknown = self._renderer.tokenizer.unk_token_id
        is_unknown = ids == [unknown] and token not in (unknown, self._renderer.tokenizer.unk_token)
        if len(ids) != 1 or is_unknown or ids[0] >= self._vocabulary:
            raise InputError(f"evaluation.logit_mask: {token!r} is not one token of this model")
        return ids[0]


@dataclass(frozen=True)
class GuidedPolicy:
    """The `LogitsHook` that adds beta * (Q - V) to each token's log-probability."""

    model: LanguageModel
    guide: Guide
    beta: float
    mask: LogitMask | None = None

    def predict(self, groups: Sequence[Group]) -> ModelOutput:
        """Return the guided output for likelihood metrics. It has no mask, which could forbid a reference."""
        plain = self.model.predict(groups)

        def logits_at(rows: slice) -> Tensor:
            return self.steer(DecoderOutput(plain.logits_at(rows), plain.hidden[rows]), None).logits

        return replace(plain, logits_at=logits_at)

    @property
    def models(self) -> Sequence[LanguageModel]:
        return [self.model]

    def process_logits(
        self, outputs: Sequence[DecoderOutput], previous: Tensor, offset: int
    ) -> tuple[Tensor, None]:
        return self.steer(outputs[0], previous).logits, None

    def steer(self, output: DecoderOutput, previous: Tensor | None) -> DecoderOutput:
        """Return the output with masked and guided [N, V] scores, which the sampler treats as logits."""
        scores = output.logits.float()
        if self.mask and previous is not None:
            scores = scores.masked_fill(self.mask.after(previous.to(scores.device)), -torch.inf)
        if self.beta:
            target_q, v = self.guide(output.hidden)
            scores = maths.guided(scores, target_q, v, self.beta)
        return DecoderOutput(scores, output.hidden)


class Sweep:
    """One guided policy for each of the job's betas. The largest is the one that stands for the model."""

    def __init__(self, job: IlqlJob, task: SupportsEvaluate, model: LanguageModel, guide: Guide) -> None:
        self._evaluator, self.dataset, mask = task, task.dataset, None
        if rules := job.evaluation.logit_mask:
            mask = LogitMask(rules, task.dataset.renderer, model.vocabulary, model.device)
            least, _ = job.evaluation.lengths(job.sampling)
            mask.check_leaves_a_token(task.dataset.renderer.stop_ids if least else [])
        self._policies = [GuidedPolicy(model, guide, beta, mask) for beta in job.evaluation.betas()]

    def evaluate(self, split: str) -> StepOutput:
        """Evaluate a split at every beta, with the same noise, so that only the guidance differs."""
        reports = {policy.beta: self._evaluator.evaluate(policy, split) for policy in self._policies}
        metrics = dict(reports[max(reports)].metrics)
        compared = [name for name in metrics if name not in _NOT_COMPARED and len(reports) > 1]
        for name in compared:
            metrics |= {f"{name}@beta={beta:g}": report.metrics.get(name) for beta, report in reports.items()}
        samples = [sample | {"beta": beta} for beta, report in reports.items() for sample in report.samples]
        return StepOutput(metrics, samples)

    def predict(self, rows: Sequence[Record]) -> Iterable[Record]:
        """Complete the rows' prompts with the largest beta."""
        return self._evaluator.predict(self._policies[0], rows)
