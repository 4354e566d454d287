"""The paged engine: continuous batching over one pool of keys and values, as in vLLM (Kwon et al., 2023)."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Literal

from trainer.errors import RlkError
from trainer.text.generation import scheduler as scheduling
from trainer.text.generation.block_manager import BlockManager, Prefix, pages_needed
from trainer.text.generation.drafts import ROWS_WITH_DRAFTS, DraftCosts, NgramDrafter, Speculation
from trainer.text.generation.generator import LocalGenerator, Request, SamplingParams
from trainer.text.generation.inference_model import InferenceModel
from trainer.text.generation.model_runner import ModelRunner, Recorder
from trainer.text.generation.scheduler import Scheduler, prefix_of
from trainer.text.kernels import Kernels
from trainer.text.kernels.types import PAGE_SIZE
from trainer.text.models.language_model import LanguageModel
from trainer.text.types import Completion

# Idle rows cost a CPU as much as busy ones. A GPU's step mostly reads the weights, so it takes a full batch.
_FIXED_ROWS_ON_A_CPU = 16


@dataclass(frozen=True)
class EngineConfig:
    """The sizes of a paged engine. They change its speed and its rounding, and never its noise."""

    max_sequences: int  # that decode at once
    max_length: int = 0  # of a prompt with its completion; the cache grows for a longer one
    cache_bytes: float = math.inf  # beyond which sequences wait, or are preempted
    prefill_tokens: int = 2048  # in one forward pass
    sync_interval: int = 1  # decode steps between two reads of the batch by the host
    # Whether neither a sequence's row nor its prefills may depend on which others this rank was given.
    batch_invariant: bool = False
    has_fixed_rows: bool = True  # whether any of its batches may, as in an exact run or with tools
    draft_tokens: int | Literal["auto"] = 0
    records_routes: bool = False  # of a mixture of experts, for the requests that ask


class PagedGenerator(LocalGenerator):
    """Each `step` schedules, prefills the newcomers, and decodes `sync_interval` tokens of every sequence.

    With drafts it decodes once, since the next drafts depend on what was drawn.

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
        super().__init__()
        self.model = InferenceModel(policy, kernels, records_routes=config.records_routes)
        self.config, self.recorder = config, recorder
        self.runner: ModelRunner | None = None
        self.policy, self.kernels, self.preemptions = policy, kernels, 0
        # Otherwise an expert's batch is all the tokens that chose it, so no fixed row keeps a sequence apart.
        self.rounds_because = None if self.model.experts.can_be_dense else "experts of an unusual kind"
        self.is_batch_invariant = config.batch_invariant and not self.rounds_because
        weights = {id(each): each.numel() for each in policy.compute_weights().values()}  # some are tied
        weight_bytes = sum(weights.values()) * self.model.dtype.itemsize
        self._draft_costs = DraftCosts.of(weight_bytes, on_a_gpu=self.model.device.type == "cuda")
        self._pending: deque[Request] = deque()
        self._params: SamplingParams | None = None  # of all the sequences that the scheduler has
        self._scheduler, self._speculation = Scheduler(0, BlockManager(0)), self._new_speculation()

    def add_request(self, request: Request) -> None:
        assert request.params.beams == 1, "beam search needs the simple engine"
        self._pending.append(request)

    def step(self) -> list[tuple[Request, Completion]]:
        assert self.synced_version == self.policy.version, "the weights are stale; call sync_weights"
        self._hand_requests_to_the_scheduler()
        scheduler, runner, params, config = self._scheduler, self.runner, self._params, self.config
        most_drafted = self._speculation.most_tokens(fixed_rows=scheduler.fixed_rows)
        operations = scheduler.schedule(max(config.sync_interval, most_drafted + 1))
        self.preemptions, scheduler.preemptions = (self.preemptions or 0) + scheduler.preemptions, 0
        if not (runner and params and scheduler.running):
            return []
        runner.execute(operations, config.prefill_tokens, one_by_one=scheduler.fixed_rows)
        batch, ended, runner.has_fixed_rows = scheduler.batch, [], scheduler.fixed_rows
        still_running, steps = self._decode(runner, params, most_drafted)
        for sequence, is_running in zip(batch, still_running, strict=True):
            if sequence is None:
                continue
            if not math.isfinite(sum(sequence.logprobs[-steps:])):
                raise RlkError(
                    "the model's logits are not finite, so nothing can be drawn from them. Lower "
                    "optimizer.lr or set train.precision=fp32; sampling.engine=simple rules the engine out."
                )
            stop = sequence.request.params.stop
            if not is_running or (stop and stop.has_ended(sequence.ids, steps)):
                drawn = Completion(
                    sequence.ids, sequence.logprobs, sequence.ids[-1] in params.processor.stop_ids
                )
                drawn = stop.cut(drawn) if stop else drawn
                if sequence.request.params.records_routes:
                    drawn = replace(drawn, routes=runner.routes_of(sequence, len(drawn.ids)))
                scheduler.finish(sequence, len(drawn.ids))
                self._speculation.drafter.leave(sequence)
                ended.append((sequence.request, drawn))
        return ended

    def _decode(
        self, runner: ModelRunner, params: SamplingParams, most_drafted: int
    ) -> tuple[list[bool], int]:
        """Decode the scheduler's batch. Return which rows still run, and the most tokens that any gained."""
        scheduler, fixed_rows = self._scheduler, self._scheduler.fixed_rows
        running, before = scheduler.running, _tokens_of(scheduler.running)
        drafts = self._speculation.drafts(running, fixed_rows=fixed_rows)
        longest = max(each.tokens_left for each in running)
        steps = min(self.config.sync_interval, longest) if drafts is None else 1
        if has_drafts := bool(drafts or (fixed_rows and most_drafted)):
            still_running = runner.verify(
                scheduler.batch, drafts or {}, params, (most_drafted + 1) * fixed_rows
            )
        else:
            still_running = runner.decode(scheduler.batch, params, steps, row_by_row=fixed_rows)
        accepted = _tokens_of(running) - before - len(running) if has_drafts else 0
        self._speculation.observe(steps, len(running), accepted)
        self.decode_steps += steps
        return still_running, most_drafted + 1 if has_drafts else steps

    def _new_speculation(self) -> Speculation:
        drafter = NgramDrafter(self.policy.skeleton.config.get_text_config().vocab_size)
        return Speculation(self.config.draft_tokens, drafter, self._draft_costs)

    def end(self, conversation: int) -> None:
        super().end(conversation)
        self._scheduler.end(conversation)

    def sync_weights(self) -> None:
        if self.synced_version != self.policy.version:
            self.policy.drop_gathered()
            self.model.sync()
            self.policy.sync_tower()
            self.synced_version = self.policy.version

    def release(self) -> None:
        super().release()
        self._pending.clear()
        self._scheduler, self._speculation = Scheduler(0, BlockManager(0)), self._new_speculation()
        self._free_the_cache()
        self.synced_version = None
        self.model.release()

    def prepare(self, requests: Sequence[Request] = ()) -> ModelRunner:
        """Make sure of a cache with room for these requests."""
        sequences = self.config.max_sequences
        length = max(map(_length, requests), default=1)
        # Graphs get the same sizes in every rollout, so that no step needs another warm-up. An agent's first
        # request says little of those to come.
        if self.recorder or any(each.prompt_lengths for each in requests):
            length = self.config.max_length if length <= self.config.max_length else 1 << length.bit_length()
        if not (self.recorder or self.is_batch_invariant):
            sequences = min(sequences, self._expected(requests))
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
                rows_with_drafts=max(
                    ROWS_WITH_DRAFTS * bool(self._speculation.tokens),
                    sequences
                    * (self._speculation.most_tokens(fixed_rows=True) * self.config.has_fixed_rows + 1),
                ),
            )
        return self.runner

    def _expected(self, requests: Sequence[Request]) -> int:
        """Return how many sequences a batch is for. How many agents have asked yet is a matter of timing."""
        return max(1, self._most_conversations if requests and requests[0].prompt_lengths else len(requests))

    def _free_the_cache(self) -> None:
        if self.recorder:
            self.recorder.release()
        self.runner = None

    def _hand_requests_to_the_scheduler(self) -> None:
        """Queue the pending requests. One with other parameters, or too long, waits for an empty batch."""
        scheduler, pending = self._scheduler, self._pending
        is_idle = not (scheduler.running or scheduler.waiting)
        if pending and is_idle and not (scheduler.histories and self._can_join(pending[0])):
            self._params, self._scheduler = pending[0].params, self._scheduler_for(pending)
            # An exact run's batches are dealt to the ranks, so none may draft by what came before it.
            self._speculation = self._new_speculation()
        while pending and self._can_join(pending[0]):
            sequence = self._scheduler.add(pending.popleft())
            self._speculation.drafter.join(sequence, alone=self._scheduler.fixed_rows)

    def _can_join(self, request: Request) -> bool:
        assert self.runner and self._params
        return self._params.batches_with(request.params) and _length(request) <= self.runner.max_length

    def _scheduler_for(self, requests: Sequence[Request]) -> Scheduler:
        """Return an empty scheduler that suits the first requests of a batch."""
        runner = self.prepare(requests)
        if self.is_batch_invariant or self.rounds_because or requests[0].conversation is None:
            return Scheduler(runner.sequences, BlockManager(runner.pages), fixed_rows=self.is_batch_invariant)
        most = _FIXED_ROWS_ON_A_CPU if runner.cache.is_cpu else runner.sequences
        rows = min(runner.sequences, self._expected(requests), most)
        # Prompts with tools all begin with the schemas, and each is prefilled alone, so they share those.
        first, shared = prefix_of(requests[0]), commonprefix([prefix_of(each).ids for each in requests])  # noqa: RUF071 (they are not paths)
        common = Prefix(first.ids[: len(shared) // PAGE_SIZE * PAGE_SIZE])
        return Scheduler(rows, BlockManager(runner.pages), fixed_rows=True, common=common)


def _length(request: Request) -> int:
    return max(request.max_length, len(request.prompt.ids) + request.params.max_new_tokens)


def _tokens_of(sequences: Sequence[scheduling.Sequence]) -> int:
    return sum(len(each.ids) for each in sequences)
