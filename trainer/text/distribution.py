"""The distribution over the next token. Sampling and scoring both use it, so they cannot disagree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trainer.text.head import Prediction
from trainer.text.layout import Group, scored_flags
from trainer.text.model import Scorer


@dataclass(frozen=True)
class Tokens:
    """The scored completion tokens of some groups, laid end to end."""

    ids: Tensor  # [N]
    offsets: Tensor  # [N] each token's place in its completion
    mask: Tensor  # [S, T] which places each completion fills

    @classmethod
    def of(cls, groups: Sequence[Group], device: torch.device) -> "Tokens":
        completions = [completion for group in groups for completion in group.completions]
        lengths = torch.tensor([len(completion) for completion in completions])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        ids = torch.tensor([token for completion in completions for token in completion])
        if (scored := scored_flags(groups)) is not None:
            ids, mask = ids[scored], mask.index_put((mask,), scored)
        return cls(ids.to(device), mask.nonzero()[:, 1].to(device), mask.to(device))

    def at(self, rows: slice) -> "Tokens":
        """Some of them, to score. They cannot be `padded`."""
        return replace(self, ids=self.ids[rows], offsets=self.offsets[rows])

    def padded(self, values: Tensor) -> Tensor:
        """[N] to [S, T], with zeros after each completion's end."""
        return values.new_zeros(self.mask.shape).index_put((self.mask,), values)


@dataclass(frozen=True)
class Distribution:
    """The softmax at a temperature, less the stop tokens until a completion is long enough."""

    stop_ids: Sequence[int]
    temperature: float = 1.0
    min_new_tokens: int = 0

    def scores(self, logits: Tensor, offsets: Tensor) -> Tensor:
        """[N, V] logits to unnormalised log-probabilities, in fp32."""
        return self.adjust_(logits.to(torch.float32, copy=True), offsets)

    def adjust_(self, scores: Tensor, offsets: Tensor) -> Tensor:
        if self.temperature != 1:
            scores /= self.temperature
        if self.min_new_tokens:
            too_early = offsets < self.min_new_tokens
            for stop in self.stop_ids:
                scores[:, stop].masked_fill_(too_early, -torch.inf)
        return scores

    def log_probs(self, logits: Tensor, tokens: Tokens) -> Tensor:
        """[N] the log-probability of each token. It has a first derivative only."""
        return _ChosenLogProb.apply(logits, tokens, self)

    def chosen(self, prediction: Prediction, tokens: Tokens) -> Tensor:
        """[N] the same, without ever holding all the logits."""
        return prediction.reduce(lambda logits, rows: self.log_probs(logits, tokens.at(rows)))

    def score(self, model: Scorer, groups: Sequence[Group]) -> Tensor:
        """[S, T] the log-probability of each completion token under `model`."""
        prediction = model.predict(groups)
        tokens = Tokens.of(groups, prediction.hidden.device)
        return tokens.padded(self.chosen(prediction, tokens))


class _ChosenLogProb(torch.autograd.Function):
    """log_softmax and gather, a few rows at a time: the whole [N, V] never exists in fp32."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tokens, distribution: Distribution) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.tokens, ctx.distribution = tokens, distribution
        chosen = logits.new_empty(len(logits), 1, dtype=torch.float32)
        for rows, scores in _scores_in_pieces(logits, tokens, distribution):
            chosen[rows] = torch.log_softmax(scores, -1, out=scores).gather(1, tokens.ids[rows, None])
        return chosen[:, 0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (logits,), tokens, distribution = ctx.saved_tensors, ctx.tokens, ctx.distribution
        weights = upstream[:, None] / distribution.temperature
        gradient = torch.empty_like(logits)
        for rows, scores in _scores_in_pieces(logits, tokens, distribution):
            # d log p(a) / d logit(v) = ([v = a] - p(v)) / temperature
            part = torch.softmax(scores, -1, out=scores).mul_(-weights[rows])
            gradient[rows] = part.scatter_add_(1, tokens.ids[rows, None], weights[rows])
        return gradient, None, None


def _scores_in_pieces(
    logits: Tensor, tokens: Tokens, distribution: Distribution
) -> Iterator[tuple[slice, Tensor]]:
    """In one buffer, small enough to stay in a CPU's cache or large enough to fill a GPU."""
    size = min(len(logits), max(1, (2**26 if logits.is_cuda else 2**19) // logits.shape[1]))
    buffer = logits.new_empty(size, logits.shape[1], dtype=torch.float32)
    for start in range(0, len(logits), size):
        rows = slice(start, start + size)
        part = logits[rows]
        yield rows, distribution.adjust_(buffer[: len(part)].copy_(part), tokens.offsets[rows])
