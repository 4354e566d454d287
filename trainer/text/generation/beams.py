"""Beam search over a `Decoder`, so that it suits any policy. It finds what transformers finds."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from trainer.text.models.decoders import Decoder
from trainer.text.models.distribution import Distribution
from trainer.text.types import Completion


@dataclass(frozen=True)
class _Beam:
    ids: list[int]
    log_probs: list[float]
    total: float
    row: int  # the decoder's row that it grew from

    def then(self, token: int, log_prob: float, row: int) -> "_Beam":
        return _Beam([*self.ids, token], [*self.log_probs, log_prob], self.total + log_prob, row)

    @property
    def merit(self) -> float:
        """The log-probability per token. The total would always favour stopping early."""
        return self.total / len(self.ids)


@dataclass
class _Search:
    """One prompt's beams."""

    going: list[_Beam]
    finished: list[_Beam] = field(default_factory=list)

    def choose(self, candidates: list[_Beam], width: int, stop_ids: set[int], at_limit: bool) -> None:
        candidates.sort(key=lambda beam: -beam.total)
        self.finished += [beam for beam in candidates[:width] if at_limit or beam.ids[-1] in stop_ids]
        self.finished = sorted(self.finished, key=lambda beam: -beam.merit)[:width]
        self.going = [] if at_limit else [beam for beam in candidates if beam.ids[-1] not in stop_ids][:width]
        if len(self.finished) == width and self.going and self.going[0].merit <= self.finished[-1].merit:
            self.going = []


@torch.no_grad()
def search(
    decoder: Decoder, distribution: Distribution, width: int, new_tokens: int, give_up: Callable[[], bool]
) -> list[Completion]:
    """Return the best completion of each prompt. The decoder must have a group size of 1."""
    logits, stop_ids = decoder.prefill().logits, set(distribution.stop_ids)
    searches = [_Search([_Beam([], [], 0.0, row)]) for row in range(len(logits))]
    # So many of each beam's tokens that `width` go on, even if every stop token is among them.
    most = min(width + len(stop_ids), logits.shape[1])
    for offset in range(new_tokens):
        offsets = torch.full((len(logits),), offset, device=logits.device)
        best = distribution.adjust_(logits.float().log_softmax(-1), offsets).topk(most)
        rows = enumerate(zip(best.indices.tolist(), best.values.tolist(), strict=True))
        at_limit = offset + 1 == new_tokens or give_up()
        for each in searches:
            candidates = [
                beam.then(token, log_prob, row)
                for beam, (row, choices) in zip(each.going, rows, strict=False)
                for token, log_prob in zip(*choices, strict=True)
                if log_prob > -torch.inf
            ]
            each.choose(candidates, width, stop_ids, at_limit)
        going = [beam for each in searches for beam in each.going]
        if not going:
            break
        decoder.select(torch.tensor([beam.row for beam in going], device=logits.device))
        logits = decoder.decode(torch.tensor([beam.ids[-1] for beam in going], device=logits.device)).logits
    winners = (each.finished[0] for each in searches)
    return [Completion(beam.ids, beam.log_probs, beam.ids[-1] in stop_ids) for beam in winners]
