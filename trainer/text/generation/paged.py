"""The paged engine: continuous batching over one pool of keys and values, as in vLLM (Kwon et al., 2023)."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trainer.errors import RlkError
from trainer.text.generation.cuda_graphs import Recorder
from trainer.text.generation.generator import Generator, Request, RequestOutput, SamplingParams
from trainer.text.generation.inference_model import InferenceModel
from trainer.text.generation.model_runner import ModelRunner
from trainer.text.generation.scheduler import Scheduler, Sequence as Running, pages_needed
from trainer.text.kernels import Kernels
from trainer.text.models.language_model import LanguageModel
from trainer.text.types import Completion


@dataclass(frozen=True)
class EngineConfig:
    """The sizes of a paged engine. They change its speed and its rounding, and never its noise."""

    max_sequences: int  # that decode at once
    max_length: int = 0  # of a prompt with its completion; the cache grows for a longer one
    cache_bytes: float = math.inf  # beyond which sequences wait, or are preempted
    prefill_tokens: int = 2048  # in one forward pass
    sync_interval: int = 1  # decode steps between two reads of the batch by the host


class PagedGenerator(Generator):
    """Each `step` schedules, prefills the newcomers, and decodes `sync_interval` tokens of every sequence.

    The engine holds memory only from `sync_weights` to `release`: first its copy of the weights, then the
    cache, and with a `recorder` the graphs that point at both. So training can use all of that memory.
    """

    def __init__(
        self,
        policy: LanguageModel,
        kernels: Kernels,
        config: EngineConfig,
        recorder: Recorder | None = None,
    ) -> None:
        self.model, self.config, self.recorder = InferenceModel(policy, kernels), config, recorder
        self.runner: ModelRunner | None = None
        self.policy, self.kernels = policy, kernels
        self.preemptions = 0  # how often a sequence has given up its pages since a rollout last logged it
        self._synced_version: int | None = None
        self._pending: deque[Request] = deque()
        self._params: SamplingParams | None = None  # of all the sequences that the scheduler has
        self._scheduler = Scheduler(0, 0)

    def add_request(self, request: Request) -> None:
        assert request.params.beams == 1, "beam search needs the simple engine"
        self._pending.append(request)

    def step(self, should_stop: Callable[[], bool] = lambda: False) -> list[RequestOutput]:
        assert self._synced_version == self.policy.version, "the weights are stale; call sync_weights"
        self._hand_requests_to_the_scheduler()
        scheduler, runner, params, config = self._scheduler, self.runner, self._params, self.config
        schedule = scheduler.schedule(config.sync_interval)
        self.preemptions += schedule.preemptions
        if not (runner and params and scheduler.running):
            return []
        runner.prefill(schedule, config.prefill_tokens)
        batch, outputs = list(scheduler.running), []
        for row, completion in self.decode(batch, params):
            scheduler.finish(batch[row])
            outputs.append(RequestOutput(batch[row].request, batch[row].index, completion))
        return outputs

    def decode(
        self, batch: Sequence[Running | None], params: SamplingParams, *, row_by_row: bool = False
    ) -> list[tuple[int, Completion]]:
        """Decode `sync_interval` tokens of sequences that have pages, and return the rows that ended."""
        steps = min(self.config.sync_interval, max((each.tokens_left for each in batch if each), default=0))
        if not (steps and self.runner):
            return []
        ended, still_running = [], self.runner.decode(batch, params, steps, row_by_row=row_by_row)
        for row, (sequence, is_running) in enumerate(zip(batch, still_running, strict=True)):
            if sequence is None:
                continue
            if not math.isfinite(sum(sequence.logprobs[-steps:])):
                raise RlkError(
                    "the model's logits are not finite, so nothing can be drawn from them. Lower "
                    "optimizer.lr or set train.precision=fp32; sampling.engine=simple rules the engine out."
                )
            if not is_running or (params.stop and params.stop.has_ended(sequence.ids, steps)):
                drawn = Completion(
                    sequence.ids, sequence.logprobs, sequence.ids[-1] in params.processor.stop_ids
                )
                ended.append((row, params.stop.cut(drawn) if params.stop else drawn))
        return ended

    @property
    def keeps_rows_apart(self) -> bool:
        """Whether a row's result is free of what other rows hold. An expert's batch is all who chose it."""
        return not has_experts(self.policy)

    def sync_weights(self) -> None:
        if self._synced_version != self.policy.version:
            self.policy.drop_gathered()
            self.model.sync()
            self._synced_version = self.policy.version

    def release(self) -> None:
        self._pending.clear()
        self._scheduler = Scheduler(0, 0)
        self._free_the_cache()
        self._synced_version = None
        self.model.release()

    def prepare(self, requests: Sequence[Request] = ()) -> ModelRunner:
        """Make sure of a cache with room for these requests."""
        sequences = self.config.max_sequences
        length = max(map(_length, requests), default=1)
        if self.recorder:  # the same sizes in every rollout, so that no step needs another warm-up
            length = self.config.max_length if length <= self.config.max_length else 1 << length.bit_length()
        elif not self.is_batch_invariant:
            sequences = min(sequences, max(1, sum(len(request.seeds) for request in requests)))
        if not (self.runner and self.runner.sequences >= sequences and self.runner.max_length >= length):
            self._free_the_cache()
            shape = self.model.cache_shape
            affordable = max(self.config.cache_bytes / shape.page_bytes, pages_needed(1, length))
            self.runner = ModelRunner(
                self.model,
                self.kernels,
                shape,
                sequences=sequences,
                max_length=length,
                pages=int(min(pages_needed(sequences, length), affordable)),
                sync_interval=self.config.sync_interval,
                recorder=self.recorder,
            )
        return self.runner

    def _free_the_cache(self) -> None:
        if self.recorder:
            self.recorder.release()
        self.runner = None

    def _hand_requests_to_the_scheduler(self) -> None:
        """A request with other parameters, or too long for the cache, waits until the batch is empty."""
        if self._pending and not (self._scheduler.running or self._scheduler.waiting):
            self._params = self._pending[0].params
            runner = self.prepare(self._pending)
            self._scheduler = Scheduler(runner.sequences, runner.pages)
        while self._pending and self.runner and self._pending[0].params == self._params:
            if _length(self._pending[0]) > self.runner.max_length:
                break
            self._scheduler.add(self._pending.popleft())


def _length(request: Request) -> int:
    return len(request.prompt) + request.params.max_new_tokens


def has_experts(policy: LanguageModel) -> bool:
    """Return whether the model is a mixture of experts, which routes a batch's tokens together."""
    names = (name for name, _ in policy.pattern.named_parameters())
    return any(word in name for name in names for word in ("expert", "moe", "router"))
