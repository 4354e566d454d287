"""The simple engine: one closed batch after another, each through the policy's own `Decoder`."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from trainer.text.generation.generator import LocalGenerator, Request, SamplingParams
from trainer.text.kernels.plain import draw, exponential_noise, truncate_
from trainer.text.kernels.types import LogitsProcessor
from trainer.text.models.decoders import Decoder, DecoderOutput
from trainer.text.models.head import Distribution
from trainer.text.models.language_model import LanguageModel, Policy, SupportsPredict
from trainer.text.types import Completion

_SYNC_INTERVAL_ON_A_GPU = 32


@runtime_checkable
class LogitsHook(SupportsPredict, Protocol):
    """A policy that is one or more language models, and a function of what they predict."""

    @property
    def models(self) -> Sequence[LanguageModel]:
        """The models that read each token side by side. The first is the one that is trained."""

    def process_logits(
        self, outputs: Sequence[DecoderOutput], previous: Tensor, offset: int
    ) -> tuple[Tensor, Tensor | None]:
        """Return the [N, V] logits from which token number `offset` of N completions is drawn.

        `outputs` are the models' own, and `previous` [N] the tokens before. The second result may be an
        [N, ...] record of this step, which each completion then keeps in its `masks`.
        """


class SimpleGenerator(LocalGenerator):
    """This engine decodes closed batches. It also serves encoder-decoders, beam search and logits hooks."""

    batches_continuously, rounds_because = False, "the simple engine"

    def __init__(
        self,
        policy: Policy | LogitsHook,
        batch_size: int,
        positions: int | None = None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        """`positions` is the most tokens that the model reads. Once it `should_stop`, a batch ends early."""
        super().__init__()
        self._policy, self._batch_size = policy, batch_size
        self._positions, self._should_stop = positions or math.inf, should_stop
        self._waiting: deque[Request] = deque()

    def add_request(self, request: Request) -> None:
        assert not request.begun.ids, "rounds need the paged engine or vLLM"
        self._waiting.append(request)

    def step(self) -> list[tuple[Request, Completion]]:
        groups = self._next_batch()
        batch = [request for group in groups for request in group]
        width = max(max(len(each.prompt.ids), each.padded_length) for each in batch)
        params = max((each.params for each in batch), key=lambda each: each.max_new_tokens)
        prompts = [group[0].prompt.ids for group in groups]
        seeds = [each.seed for each in batch]
        drawn = decode_batch(self._policy, prompts, width, seeds, params, self._should_stop)
        self.decode_steps += max(len(each.ids) for each in drawn)
        return [(each, _cut(own, each.params)) for each, own in zip(batch, drawn, strict=True)]

    def sync_weights(self) -> None:
        """Gather the weights of each sharded model. An unsharded model needs nothing."""
        self._drop_gathered()
        for model in self._models():
            model.gather_for_decoding()

    def release(self) -> None:
        super().release()
        self._waiting.clear()
        self._drop_gathered()

    def _drop_gathered(self) -> None:
        for model in self._models():
            model.drop_gathered()

    def _models(self) -> list[LanguageModel]:
        models = self._policy.models if isinstance(self._policy, LogitsHook) else [self._policy]
        return [model for model in models if isinstance(model, LanguageModel)]

    def _next_batch(self) -> list[list[Request]]:
        """Take whole groups of one size, as many as fit or else one. A group's requests have one `Prompt`."""
        groups: list[list[Request]] = []
        longest = new = 0
        while self._waiting:
            head = self._waiting[0]
            group = list(takewhile(lambda each: each.prompt is head.prompt, self._waiting))  # noqa: B023
            # All of a batch runs as long as its longest, which must take no row past the last position.
            longest, new = max(longest, len(head.prompt.ids)), max(new, head.params.max_new_tokens)
            if groups and not (
                len(group) == len(groups[0])
                and head.params.batches_with(groups[0][0].params)
                and (len(groups) + 1) * len(group) * head.params.beams <= self._batch_size
                and (head.conversation is None or longest + new <= self._positions)
            ):
                break
            groups.append([self._waiting.popleft() for _ in group])
        return groups


def _cut(drawn: Completion, params: SamplingParams) -> Completion:
    """Return as much of what a batch has drawn as one request of it has asked for."""
    most = params.max_new_tokens
    kept = drawn if len(drawn.ids) <= most else Completion(drawn.ids[:most], drawn.log_probs[:most], False)
    kept = params.stop.cut(kept) if params.stop else kept
    return kept if drawn.masks is None else replace(kept, masks=drawn.masks[: len(kept.ids)])


def decode_batch(
    policy: Policy | LogitsHook,
    prompts: Sequence[Sequence[int]],
    width: int,
    seeds: Sequence[int],
    params: SamplingParams,
    should_stop: Callable[[], bool],
) -> list[Completion]:
    """Return a completion for each seed. Each prompt has the same number of them."""
    processor, most = params.processor, params.max_new_tokens
    shape = (prompts, len(seeds) // len(prompts), width, most)
    decoder = HookedDecoder(policy, *shape) if isinstance(policy, LogitsHook) else policy.decoder(*shape)
    if params.beams > 1:
        untempered = Distribution(processor.stop_ids, 1.0, processor.min_new_tokens)
        found = beam_search(decoder, untempered, params.beams, most, should_stop)
    else:
        adjust = _only_the_best if params.greedy else partial(truncate_, processor=processor)
        found = sample(decoder, processor, seeds, most, adjust=adjust, should_stop=should_stop)
    if isinstance(decoder, HookedDecoder) and decoder.masks[0] and params.beams == 1:
        kept = (
            torch.stack(masks[: len(each.ids)]).cpu()
            for each, masks in zip(found, decoder.masks, strict=True)
        )
        found = [replace(each, masks=masks) for each, masks in zip(found, kept, strict=True)]
    return found


def _only_the_best(scores: Tensor) -> Tensor:
    return torch.full_like(scores, -torch.inf).scatter_(1, scores.argmax(1, keepdim=True), 0.0)


@torch.no_grad()
def sample(
    decoder: Decoder,
    distribution: LogitsProcessor,
    seeds: Sequence[int],
    new_tokens: int,
    *,
    adjust: Callable[[Tensor], Tensor] | None = None,
    should_stop: Callable[[], bool] = lambda: False,
    sync_interval: int | None = None,
) -> list[Completion]:
    """Draw a completion for each of the decoder's sequences, each with the noise of its own seed.

    Finished sequences leave after each `sync_interval` tokens. Only then does the host wait for a GPU.
    """
    output = decoder.prefill()
    device, count = output.logits.device, len(seeds)
    all_seeds, vocabulary = torch.tensor(seeds, device=device), output.logits.shape[1]
    stop_ids = torch.tensor(distribution.stop_ids, dtype=torch.long, device=device)
    ids = torch.zeros(count, new_tokens, dtype=torch.long, device=device)
    log_probs = torch.zeros(count, new_tokens, device=device)
    lengths = torch.zeros(count, dtype=torch.long, device=device)
    stopped = torch.zeros(count, dtype=torch.bool, device=device)
    live = torch.arange(count, device=device)
    sync_interval = sync_interval or (1 if device.type == "cpu" else _SYNC_INTERVAL_ON_A_GPU)
    for offset in range(new_tokens):
        offsets = torch.full_like(live, offset)
        scores = distribution.scores(output.logits, offsets)
        if adjust:
            scores = adjust(scores)
        tokens, log_probs[live, offset] = draw(
            scores, exponential_noise(all_seeds[live], offsets, vocabulary)
        )
        ids[live, offset] = tokens
        lengths[live] += ~stopped[live]
        stopped[live] |= (tokens[:, None] == stop_ids).any(1)
        if offset + 1 == new_tokens or should_stop():
            break
        if (offset + 1) % sync_interval == 0:
            going = (~stopped[live]).nonzero()[:, 0]
            if len(going) == 0:
                break
            if len(going) < len(live):
                decoder.select(going)
                live, tokens = live[going], tokens[going]
        output = decoder.decode(tokens)
    rows = zip(ids.tolist(), log_probs.tolist(), lengths.tolist(), stopped.tolist(), strict=True)
    return [Completion(row[:length], scores[:length], done) for row, scores, length, done in rows]


class HookedDecoder:
    """A `Decoder` that runs a hook's models in step. `masks` collects each sequence's records."""

    def __init__(
        self, hook: LogitsHook, prompts: Sequence[Sequence[int]], group_size: int, width: int, new_tokens: int
    ) -> None:
        self._hook, self._offset = hook, 0
        self._decoders = [model.decoder(prompts, group_size, width, new_tokens) for model in hook.models]
        self._prompt_ends = [prompt[-1] for prompt in prompts for _ in range(group_size)]
        self.masks: list[list[Tensor]] = [[] for _ in self._prompt_ends]
        self._live: list[list[Tensor]] = []  # those of the sequences that are still going, once there are any

    def prefill(self) -> DecoderOutput:
        return self._process([each.prefill() for each in self._decoders], torch.tensor(self._prompt_ends))

    def decode(self, tokens: Tensor) -> DecoderOutput:
        self._offset += 1
        return self._process([each.decode(tokens) for each in self._decoders], tokens)

    def select(self, sequences: Tensor) -> None:
        for decoder in self._decoders:
            decoder.select(sequences)
        if self._live:
            self._live = [self._live[number] for number in sequences.tolist()]

    def _process(self, outputs: Sequence[DecoderOutput], previous: Tensor) -> DecoderOutput:
        logits, masks = self._hook.process_logits(outputs, previous, self._offset)
        if masks is not None:
            self._live = self._live or self.masks
            for own, mask in zip(self._live, masks, strict=True):
                own.append(mask)
        return DecoderOutput(logits, outputs[0].hidden)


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
def beam_search(
    decoder: Decoder, distribution: Distribution, width: int, new_tokens: int, give_up: Callable[[], bool]
) -> list[Completion]:
    """Return the best completion of each prompt. The decoder must have a group size of 1.

    This finds what transformers' beam search finds, and suits any policy.
    """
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
