"""The ways to turn prompts into text: plain sampling for training, and evaluation's choices."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from trainer.text import beams
from trainer.text.codec import Codec
from trainer.text.distribution import Distribution
from trainer.text.model import Policy
from trainer.text.sampling import Completion, sample
from trainer.text.settings import EvaluationSettings, SamplingSettings


class Writer:
    def __init__(self, codec: Codec, sampling: SamplingSettings, changes: EvaluationSettings) -> None:
        self._codec, self._changes, self._batch_size = codec, changes, sampling.batch_size
        least, self.new_tokens = changes.lengths(sampling)
        self.distribution = Distribution(codec.stop_ids, changes.temperature or sampling.temperature, least)

    def prompts_at_once(self, siblings: int) -> int:
        return max(1, self._batch_size // (siblings * self._changes.beams))

    def write(
        self,
        policy: Policy,
        prompts: Sequence[Sequence[int]],
        width: int,
        generators: Sequence[np.random.Generator],
        give_up: Callable[[], bool],
    ) -> list[tuple[Completion, str]]:
        """A completion for each generator; each prompt has the same number of them."""
        siblings, new_tokens = len(generators) // len(prompts), self.new_tokens
        decoder = policy.decoder(prompts, siblings, width, new_tokens)
        if self._changes.beams > 1:
            untempered = Distribution(self._codec.stop_ids, 1.0, self.distribution.min_new_tokens)
            found = beams.search(decoder, untempered, self._changes.beams, new_tokens, give_up)
        else:
            found = sample(
                decoder,
                self.distribution,
                generators,
                new_tokens,
                adjust=self._narrow,
                give_up=give_up,
            )
        return [self._until_stop(completion) for completion in found]

    def _narrow(self, scores: Tensor) -> Tensor:
        if self._changes.temperature == 0:
            return torch.full_like(scores, -torch.inf).scatter_(1, scores.argmax(1, keepdim=True), 0.0)
        if self._changes.top_k:
            least = scores.topk(min(self._changes.top_k, scores.shape[1])).values[:, -1:]
            return scores.masked_fill_(scores < least, -torch.inf)
        return scores

    def _until_stop(self, completion: Completion) -> tuple[Completion, str]:
        """The ids go on to the token that completes a stop string, and the text ends before that string."""
        ids, decode, stops = completion.ids, self._codec.decode, self._changes.stop
        text = decode(ids)
        if not any(stop in text for stop in stops):
            return completion, text
        end = bisect_left(range(len(ids)), True, key=lambda n: any(stop in decode(ids[:n]) for stop in stops))
        text = text[: min(text.index(stop) for stop in stops if stop in text)]
        return Completion(ids[:end], completion.log_probs[:end], True), text
