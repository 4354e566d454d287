"""The decode loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer.text.decoding import Decoder, stretch_on
from trainer.text.distribution import Distribution


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # with the stop token, if one was drawn
    log_probs: list[float]  # as the sampler saw them
    stopped: bool


@torch.no_grad()
def sample(
    decoder: Decoder,
    distribution: Distribution,
    generators: Sequence[np.random.Generator],
    new_tokens: int,
    *,
    adjust: Callable[[Tensor], Tensor] | None = None,
    give_up: Callable[[], bool] = lambda: False,
    look_every: int | None = None,
) -> list[Completion]:
    """Draw a completion for each of the decoder's sequences, each with its own generator.

    Finished sequences leave after each `look_every` tokens. Only that look makes the host wait for a GPU.
    """
    output = decoder.start()
    device, count = output.logits.device, len(generators)
    noise = _Noise(generators, output.logits.shape[1], new_tokens, device)
    stop_ids = torch.tensor(distribution.stop_ids, dtype=torch.long, device=device)
    ids = torch.zeros(count, new_tokens, dtype=torch.long, device=device)
    log_probs = torch.zeros(count, new_tokens, device=device)
    lengths = torch.zeros(count, dtype=torch.long, device=device)
    stopped = torch.zeros(count, dtype=torch.bool, device=device)
    live = torch.arange(count, device=device)
    look_every = look_every or (1 if device.type == "cpu" else stretch_on(device))
    for offset in range(new_tokens):
        scores = distribution.scores(output.logits, torch.full_like(live, offset))
        if adjust:
            scores = adjust(scores)
        tokens, log_probs[live, offset] = draw(scores, noise.at(offset)[live])
        ids[live, offset] = tokens
        lengths[live] += ~stopped[live]
        stopped[live] |= (tokens[:, None] == stop_ids).any(1)
        if offset + 1 == new_tokens or give_up():
            break
        if (offset + 1) % look_every == 0:
            going = (~stopped[live]).nonzero()[:, 0]
            if len(going) == 0:
                break
            if len(going) < len(live):
                decoder.keep(going)
                live, tokens = live[going], tokens[going]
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
    side, vocabulary = noise.shape[-1], scores.shape[1]
    probabilities = scores.softmax(-1)
    whole = (vocabulary - 1) // side * side  # the last block may be short
    blocks = probabilities[:, :whole].unflatten(1, (whole // side, side))
    sums = torch.cat([blocks.sum(-1), probabilities[:, whole:].sum(-1, keepdim=True)], dim=1)
    block = (sums / noise[:, 0, : sums.shape[1]]).argmax(-1, keepdim=True)
    members = block * side + torch.arange(side, device=scores.device)
    chances = probabilities.gather(1, members.clamp(max=vocabulary - 1)) * (members < vocabulary)
    inside = (chances / noise[:, 1]).argmax(-1, keepdim=True)
    return members.gather(1, inside)[:, 0], chances.gather(1, inside)[:, 0].log()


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
