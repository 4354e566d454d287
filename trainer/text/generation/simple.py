"""The simple engine: one closed batch after another, each through the policy's own `Decoder`."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trainer.text.generation import beams
from trainer.text.generation.generator import Generator, Request, RequestOutput, SamplingParams
from trainer.text.generation.hooks import HookedDecoder, LogitsHook
from trainer.text.generation.sampling import Randomness, sample
from trainer.text.kernels.plain import truncate_
from trainer.text.models.distribution import Distribution
from trainer.text.models.language_model import LanguageModel, Policy
from trainer.text.types import Completion


class SimpleGenerator(Generator):
    """This engine decodes closed batches. It also serves encoder-decoders, beam search and logits hooks."""

    supports_hooks = supports_beams = True

    def __init__(self, policy: Policy | LogitsHook, batch_size: int, noise: str = "splitmix64") -> None:
        self._policy, self._batch_size, self._noise = policy, batch_size, noise
        self._waiting: deque[Request] = deque()

    def add_request(self, request: Request) -> None:
        self._waiting.append(request)

    def step(self, should_stop: Callable[[], bool] = lambda: False) -> list[RequestOutput]:
        if not self._waiting:
            return []
        batch = self._next_batch()
        seeds = [seed for request in batch for seed in request.seeds]
        sources: Randomness = seeds
        if self._noise == "pcg64":
            sources = [np.random.Generator(np.random.PCG64(seed)) for seed in seeds]
        width = max(max(len(request.prompt), request.padded_length) for request in batch)
        prompts = [request.prompt for request in batch]
        completions = iter(decode_batch(self._policy, prompts, width, sources, batch[0].params, should_stop))
        return [RequestOutput(each, n, next(completions)) for each in batch for n in range(len(each.seeds))]

    def sync_weights(self) -> None:
        """Gather the weights of each sharded model. An unsharded model needs nothing."""
        self._drop_gathered()
        for model in self._models():
            model.gather_for_decoding()

    def release(self) -> None:
        self._waiting.clear()
        self._drop_gathered()

    def _drop_gathered(self) -> None:
        for model in self._models():
            model.drop_gathered()

    def _models(self) -> list[LanguageModel]:
        models = self._policy.models if isinstance(self._policy, LogitsHook) else [self._policy]
        return [model for model in models if isinstance(model, LanguageModel)]

    def _next_batch(self) -> list[Request]:
        """Take whole requests that are alike: as many as fit, or one."""
        batch = [first := self._waiting.popleft()]
        room, kind = (
            self._batch_size // (len(first.seeds) * first.params.beams),
            (first.params, len(first.seeds)),
        )
        while (
            len(batch) < room
            and self._waiting
            and (self._waiting[0].params, len(self._waiting[0].seeds)) == kind
        ):
            batch.append(self._waiting.popleft())
        return batch


def decode_batch(
    policy: Policy | LogitsHook,
    prompts: Sequence[Sequence[int]],
    width: int,
    sources: Randomness,
    params: SamplingParams,
    should_stop: Callable[[], bool],
) -> list[Completion]:
    """Return a completion for each source of noise. Each prompt has the same number of them."""
    processor, most = params.processor, params.max_new_tokens
    shape = (prompts, len(sources) // len(prompts), width, most)
    decoder = HookedDecoder(policy, *shape) if isinstance(policy, LogitsHook) else policy.decoder(*shape)
    if params.beams > 1:
        untempered = Distribution(processor.stop_ids, 1.0, processor.min_new_tokens)
        found = beams.search(decoder, untempered, params.beams, most, should_stop)
    else:
        adjust = _only_the_best if params.greedy else partial(truncate_, processor=processor)
        found = sample(decoder, processor, sources, most, adjust=adjust, give_up=should_stop)
    if params.stop:
        found = list(map(params.stop.cut, found))
    if isinstance(decoder, HookedDecoder) and decoder.masks[0] and params.beams == 1:
        kept = (
            torch.stack(masks[: len(each.ids)]).cpu()
            for each, masks in zip(found, decoder.masks, strict=True)
        )
        found = [replace(each, masks=masks) for each, masks in zip(found, kept, strict=True)]
    return found


def _only_the_best(scores: Tensor) -> Tensor:
    return torch.full_like(scores, -torch.inf).scatter_(1, scores.argmax(1, keepdim=True), 0.0)
