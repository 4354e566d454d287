"""The decode loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer.text.decoding import Decoder, Output
from trainer.text.distribution import Distribution


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # with the stop token, if one was drawn
    log_probs: list[float]  # as the sampler saw them
    stopped: bool


@dataclass(frozen=True)
class Turn:
    """What a method may consult to change the scores of the next token."""

    output: Output
    offset: int
    sequences: Tensor  # [N] which of the sequences the rows are; finished groups have left
    drawn: Tensor  # [S, offset] every sequence's tokens so far


@torch.no_grad()
def sample(
    decoder: Decoder,
    distribution: Distribution,
    generators: Sequence[np.random.Generator],
    siblings: int,
    new_tokens: int,
    *,
    adjust: Callable[[Tensor, Turn], Tensor] | None = None,
    give_up: Callable[[], bool] = lambda: False,
) -> list[Completion]:
    """Draw one completion with each generator; each run of `siblings` generators belongs to one prompt."""
    output = decoder.start()
    device, count = output.logits.device, len(generators)
    noise = _Noise(generators, output.logits.shape[1], new_tokens, device)
    stop_ids = torch.tensor(distribution.stop_ids, dtype=torch.long, device=device)
    ids = torch.zeros(count, new_tokens, dtype=torch.long, device=device)
    log_probs = torch.zeros(count, new_tokens, device=device)
    lengths = torch.zeros(count, dtype=torch.long, device=device)
    stopped = torch.zeros(count, dtype=torch.bool, device=device)
    live = torch.arange(count, device=device)
    for offset in range(new_tokens):
        scores = distribution.scores(output.logits, torch.full_like(live, offset))
        if adjust:
            scores = adjust(scores, Turn(output, offset, live, ids[:, :offset]))
        tokens, log_probs[live, offset] = draw(scores, noise.at(offset)[live])
        ids[live, offset] = tokens
        lengths[live] += ~stopped[live]
        stopped[live] |= torch.isin(tokens, stop_ids)
        going = (~stopped[live].view(-1, siblings).all(1)).nonzero()[:, 0]
        if len(going) == 0 or offset + 1 == new_tokens or give_up():
            break
        if len(going) * siblings < len(live):
            decoder.keep(going)
            live, tokens = (part.view(-1, siblings)[going].flatten() for part in (live, tokens))
        output = decoder.advance(tokens)
    rows = zip(ids.tolist(), log_probs.tolist(), lengths.tolist(), stopped.tolist(), strict=True)
    return [Completion(row[:length], scores[:length], done) for row, scores, length, done in rows]


def draw(scores: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """One token for each row of softmax(scores), and its log-probability.

    With exponential noise E, argmax(p / E) is a draw from p. One such race picks a block of the vocabulary
    and a second a token in it, which needs 2 sqrt(V) random numbers. Inverting the cumulative distribution
    would need one, but there any rounding in the logits moves every boundary, and flips most rare tokens.
    Here a token flips only when two contenders are within the rounding of each other.
    """
    side = noise.shape[-1]
    probabilities = scores.softmax(-1)
    blocks = pad(probabilities, (0, side * side - scores.shape[1])).view(-1, side, side)
    block = (blocks.sum(-1) / noise[:, 0]).argmax(-1)
    rows = torch.arange(len(scores), device=scores.device)
    inside = (blocks[rows, block] / noise[:, 1]).argmax(-1)
    return block * side + inside, blocks[rows, block, inside].log()


class _Noise:
    """[S, 2, sqrt(V)] exponential numbers for each token, made on the CPU so that any device draws alike."""

    AHEAD = 32

    def __init__(
        self,
        generators: Sequence[np.random.Generator],
        vocabulary: int,
        new_tokens: int,
        device: torch.device,
    ) -> None:
        self._generators, self._device = generators, device
        self._shape = (min(self.AHEAD, new_tokens), 2, math.isqrt(vocabulary - 1) + 1)

    def at(self, offset: int) -> Tensor:
        if offset % self.AHEAD == 0:
            drawn = [
                generator.standard_exponential(self._shape, np.float32) for generator in self._generators
            ]
            self._ready = torch.from_numpy(np.stack(drawn, axis=1)).clamp_(min=1e-30).to(self._device)
        return self._ready[offset % self.AHEAD]
