"""The device's side of the paged engine: prefill, and the decode step that a CUDA graph records.

A step feeds a token, draws the next and tests for a stop, all on the device. So the host can queue several
steps, and read the batch only between them.

A graph's replay launches all of a step's kernels with one call. Drafts are verified by the same step: each
drafted token is a further row, with its sequence's pages, at the place that it would have.
"""

import gc
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.engine.hardware import to_device
from trainer.text.generation import scheduler
from trainer.text.generation.block_manager import NULL_PAGE, Copy, Operation, Prefill, Swap, pages_for
from trainer.text.generation.experts import has_a_grouped_kernel
from trainer.text.generation.generator import SamplingParams
from trainer.text.generation.inference_model import InferenceModel
from trainer.text.generation.kv_cache import (
    CacheShape,
    DecodeAttention,
    DraftAttention,
    PrefillAttention,
    RouteCache,
    RowByRowAttention,
    copy_pages,
    prefill_chunks,
    read_pages,
    slots_of,
    write_pages,
)
from trainer.text.kernels import Kernels
from trainer.text.kernels.types import Attention, PagedBatch
from trainer.text.models.routing import route_dtype
from trainer.text.models.vision import Piece, placed

Step = Callable[[], None]

# Emptying torch's cache makes training allocate all its memory anew, so it is done only for these reasons:
_LEAST_FREE_SHARE = 1 / 8  # a capture can take only memory that is free, and none that torch has cached
_MOST_RELEASED_POOLS = 8  # torch returns a released pool to the driver only when it runs out of memory
_STATE_ROWS = 7
_NARROWEST_TABLE = pages_for(1024)


class Recorder:
    """This keeps a replay of the decode step for each shape, from its first use until `release`."""

    def __init__(self, record: Callable[[Step], Step]) -> None:
        self._record, self._replays, self._warm = record, dict[Hashable, Step](), set[Hashable]()

    def replay_of(self, step: Step, shape: Hashable, clear_batch: Callable[[], None]) -> Step:
        """Return the replay of a step. Steps of one `shape` must launch the same kernels.

        A shape that was never seen before is warmed up by running it, after a call of `clear_batch`.
        """
        if shape not in self._warm:
            clear_batch()
            self._warm_up(step)
            self._warm.add(shape)
        if shape not in self._replays:
            self._replays[shape] = self._record(step)
        return self._replays[shape]

    def release(self) -> None:
        """Drop all replays, since the memory that they point at is about to be freed."""
        self._replays.clear()

    def _warm_up(self, step: Step) -> None:
        step()  # kernels compile, and libraries set themselves up, in a first call that cannot be recorded


class CudaGraphRecorder(Recorder):
    """A `Recorder` of CUDA graphs. They share one pool of memory, as only one of them runs at a time."""

    def __init__(self) -> None:
        super().__init__(self._capture)
        # cuBLAS keeps a workspace for each stream, and frees it with any graph that was recorded there. So
        # the stream is this recorder's own, and its graphs are only ever destroyed all together.
        self._stream, self._graphs = torch.cuda.Stream(), list[torch.cuda.CUDAGraph]()
        self._pool, self._released_pools = torch.cuda.graph_pool_handle(), 0
        self._is_on_trial = True  # until the first graphs are released

    def release(self) -> None:
        super().release()
        if self._graphs:
            while self._graphs:
                self._graphs.pop().reset()
            self._pool = torch.cuda.graph_pool_handle()  # torch refuses a pool that has lost its last graph
            self._released_pools += 1
            self._is_on_trial = False

    def _warm_up(self, step: Step) -> None:
        super()._warm_up(step)
        if not self._is_on_trial:
            return
        # A read by the host would break the capture halfway. Here it raises an ordinary error. It does so in
        # every thread, so this is not for later rollouts, in which a tool may be using the GPU.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def _capture(self, step: Step) -> Step:
        """Capture as `torch.cuda.graph` does, but without waiting for the GPU or emptying its cache."""
        free, total = torch.cuda.mem_get_info()
        if free < _LEAST_FREE_SHARE * total or self._released_pools >= _MOST_RELEASED_POOLS:
            torch.cuda.empty_cache()
            self._released_pools = 0
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with _without_garbage_collection(), torch.cuda.stream(self._stream):
            # NCCL's watchdog and a checkpoint's writer are other threads, which may go on meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        return graph.replay


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the collector. It might destroy an abandoned graph, which breaks a capture that is under way."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Column(NamedTuple):
    """A token that a decode step feeds: a sequence's last, or one that is drafted so far `ahead` of that."""

    sequence: scheduler.Sequence
    token: int
    ahead: int = 0


class DecodeBatch:
    """All that a decode step reads and writes besides the cache, at addresses that never change.

    The last rows of `integers`, and `logprobs`, hold the latest steps' results.
    """

    def __init__(self, sequences: int, steps: int, table_width: int, device: torch.device) -> None:
        self.integers = torch.zeros(_STATE_ROWS + steps, sequences, dtype=torch.long, device=device)
        self.logprobs = torch.zeros(steps, sequences, device=device)
        self.page_table = torch.zeros(sequences, table_width, dtype=torch.int32, device=device)

    def load(
        self, columns: Sequence[Column | None], size: int | None = None, width: int | None = None
    ) -> None:
        """Write the first `size` columns, with `width` pages. Those without a sequence are never running."""
        state_in_use, table_in_use = self.integers[:_STATE_ROWS, :size], self.page_table[:size, :width]
        state, table = (
            np.zeros(state_in_use.shape, np.int64),
            np.full(table_in_use.shape, NULL_PAGE, np.int32),
        )
        for column, own in enumerate(columns):
            if own is None:
                continue
            each, token, ahead = own
            seed, limit = each.request.seed, each.request.params.max_new_tokens
            position, shift = each.position + ahead, each.shift or 0
            state[:, column] = token, position, len(each.ids) + ahead, limit, seed, shift, 1
            if ahead:
                table[column] = table[column - 1]
            else:
                table[column, : len(each.pages)] = each.pages
        state_in_use.copy_(torch.from_numpy(state))
        table_in_use.copy_(torch.from_numpy(table))

    def read(self, sequences: Sequence[scheduler.Sequence | None], steps: int) -> list[bool]:
        """Append what the last `steps` drew to the sequences, and return whether each is still running."""
        integers, logprobs = self.integers.cpu().numpy(), self.logprobs.cpu().numpy()
        _, _, offsets, _, _, _, running = integers[:_STATE_ROWS].tolist()
        drawn = zip(
            sequences, offsets, integers[-steps:].T.tolist(), logprobs[-steps:].T.tolist(), strict=False
        )
        for each, length, new_ids, new_logprobs in drawn:
            if each:
                each.logprobs += new_logprobs[: length - len(each.ids)]
                each.ids += new_ids[: length - len(each.ids)]
        return [bool(flag) for flag in running[: len(sequences)]]

    def accept(self, columns: Sequence[Column | None]) -> dict[scheduler.Sequence, bool]:
        """Append what each column drew, as long as its sequence has drawn the token that it was fed.

        Return whether each sequence is still running.
        """
        integers, logprobs = self.integers.cpu().numpy(), self.logprobs.cpu().numpy()
        drawn = (each.tolist() for each in (integers[-1], logprobs[-1], integers[_STATE_ROWS - 1]))
        running, follows = dict[scheduler.Sequence, bool](), False
        for own, token, logprob, is_running in zip(columns, *drawn, strict=False):
            if own is None:
                continue
            each = own.sequence
            if follows := not own.ahead or (follows and running[each] and each.last_token == own.token):
                each.ids.append(token)
                each.logprobs.append(logprob)
                running[each] = bool(is_running)
        return running


class ModelRunner:
    """This owns the KV cache and the batch, and runs the model over them."""

    def __init__(
        self,
        model: InferenceModel,
        kernels: Kernels,
        shape: CacheShape,
        *,
        sequences: int,
        max_length: int,
        pages: int,
        sync_interval: int,
        recorder: Recorder | None = None,
        rows_with_drafts: int = 0,
    ) -> None:
        self._model, self._kernels, self._recorder = model, kernels, recorder
        self.sequences, self.max_length, self.pages = sequences, max_length, pages
        self.cache = shape.allocate(pages, model.device)
        self._routes = RouteCache(self.cache, shape) if shape.routes else None
        self._graphs_need_dense = bool(recorder) and not has_a_grouped_kernel(model.device, model.dtype)
        self.has_fixed_rows = False  # whether the present batch has
        self.columns = max(sequences, rows_with_drafts)
        self.batch = DecodeBatch(self.columns, sync_interval, pages_for(max_length), model.device)

    @torch.no_grad()
    def execute(self, operations: Sequence[Operation], token_budget: int, *, one_by_one: bool) -> None:
        """Do a schedule's operations on the cache. Unless `one_by_one`, its prefills share their passes."""
        for together in [[each] for each in operations] if one_by_one else [operations]:
            prefills = [each for each in together if isinstance(each, Prefill)]
            self._prefill([each for each in prefills if not each.cached], token_budget)
            if copies := [each for each in together if isinstance(each, Copy)]:
                copy_pages(self.cache, copies)
            self._prefill([each for each in prefills if each.cached], token_budget)  # which read those pages
            for table, pages, is_out in (each for each in together if isinstance(each, Swap)):
                if not is_out:
                    write_pages(self.cache, pages, table.swapped)
                table.swapped = read_pages(self.cache, pages) if is_out else None

    def _prefill(self, prefills: Sequence[Prefill], token_budget: int) -> None:
        for chunk in prefill_chunks(prefills, token_budget):
            tokens = [(prefill.tokens[n], n) for prefill, positions in chunk for n in positions]
            ids, positions = to_device(torch.tensor(tokens).T.contiguous(), self.cache.device)
            attention = PrefillAttention(self.cache, chunk, self._kernels)
            starts = accumulate((len(own) for _, own in chunk), initial=0)
            pieces = (
                Piece(each.tokens, own, start) for (each, own), start in zip(chunk, starts, strict=False)
            )
            images = self._model.images
            with placed(self._model.module, images.place(pieces, len(ids)) if images else None):
                self._hidden(ids, positions, attention, partial(getattr, attention, "slots"))

    def _hidden(
        self, ids: Tensor, positions: Tensor, attention: Attention, slots: Callable[[], Tensor]
    ) -> Tensor:
        """Run the model up to its head. A mixture of experts stores its routes in the tokens' `slots`."""
        if not self._routes:
            return self._model.hidden(ids, positions, attention)
        hidden, routes = self._model.hidden_and_routes(ids, positions, attention)
        self._routes.write(slots(), routes)
        return hidden

    def routes_of(self, sequence: scheduler.Sequence, kept: int) -> np.ndarray | None:
        """Return the routes of a sequence whose completion has `kept` tokens, if the model records any."""
        if not (self._routes and self._model.route_shape):
            return None
        found = self._routes.read(sequence.pages, len(sequence.request.prompt.ids) + kept - 1)
        return found.astype(route_dtype(self._model.expert_count), order="C").reshape(
            -1, *self._model.route_shape
        )

    def decode(
        self,
        sequences: Sequence[scheduler.Sequence | None],
        params: SamplingParams,
        steps: int,
        *,
        row_by_row: bool = False,
    ) -> list[bool]:
        """Add up to `steps` tokens to each sequence, and return whether each is still running.

        With `row_by_row`, a sequence's attention rounds alike whatever the others' lengths, as Triton's does.
        """
        step = self._load(
            [Column(each, each.last_token) if each else None for each in sequences], params, row_by_row
        )
        for _ in range(steps):
            step()
        return self.batch.read(sequences, steps)

    def verify(
        self,
        sequences: Sequence[scheduler.Sequence | None],
        drafts: Mapping[scheduler.Sequence, Sequence[int]],
        params: SamplingParams,
        rows_for_each: int = 0,
    ) -> list[bool]:
        """In one step, add to each sequence a token, and one more for each of its draft's that it draws.

        With `rows_for_each`, a sequence's rows have a fixed place, and round alike whatever the others are.
        """
        columns: list[Column | None] = []
        for each in sequences:
            tokens = [each.last_token, *drafts.get(each, ())] if each else []
            columns += [Column(each, token, ahead) for ahead, token in enumerate(tokens) if each]
            columns += [None] * (rows_for_each - len(tokens))
        self._load(columns, params, bool(rows_for_each), has_drafts=True)()
        running = self.batch.accept(columns)
        return [each is not None and running[each] for each in sequences]

    def _load(
        self,
        columns: Sequence[Column | None],
        params: SamplingParams,
        row_by_row: bool,
        has_drafts: bool = False,
    ) -> Step:
        """Write some columns into the batch, and return the step that decodes them."""
        if images := self._model.images:
            for each in (own.sequence for own in columns if own and own.sequence.shift is None):
                each.shift = images.shift_after(each.request.prompt.ids)
        size, width = len(columns), max(len(each.sequence.pages) for each in columns if each)
        step: Step = partial(self.step, params, size, width, attention_of=self._attention(has_drafts))
        if row_by_row and not self._kernels.fuses("paged_attention"):
            step = partial(self.step, params, size, width, RowByRowAttention)
        elif self._recorder:
            step = self.replay_of(params, size, width, has_drafts=has_drafts)
            size, width = self._graph_shape(size, width, has_drafts)
        # This comes last, as a new graph's warm-up steps run on an empty batch.
        self.batch.load(columns, size, width)
        return step

    def _attention(self, has_drafts: bool) -> Callable[[Tensor, PagedBatch, Kernels], Attention]:
        return DraftAttention if has_drafts and self._kernels.fuses("paged_attention") else DecodeAttention

    @torch.no_grad()
    def step(
        self,
        params: SamplingParams,
        size: int,
        table_width: int | None = None,
        attention_of: Callable[[Tensor, PagedBatch, Kernels], Attention] = DecodeAttention,
    ) -> None:
        """Decode one token for the first `size` columns of the batch. Nothing here reads a value back."""
        batch, processor = self.batch, params.processor
        last_tokens, positions, offsets, limits, seeds, shifts, running = batch.integers[:_STATE_ROWS, :size]
        pages = PagedBatch(batch.page_table[:size, :table_width], positions)
        attention = attention_of(self.cache, pages, self._kernels)
        turned = positions + shifts if self._model.images else positions
        with self._model.experts.dense(self.has_fixed_rows or self._graphs_need_dense):
            # A sequence that has ended must not overwrite the route of its last position.
            hidden = self._hidden(last_tokens, turned, attention, lambda: slots_of(pages) * running)
        logits = self._model.head(hidden)
        if params.greedy:
            best, tokens = processor.scores(logits, offsets).max(1)
            logprobs = best * 0  # a NaN must still show
        else:
            tokens, logprobs = self._kernels.sample(logits, offsets, seeds, processor)
        for history, latest in (
            (batch.integers[_STATE_ROWS:, :size], tokens),
            (batch.logprobs[:, :size], logprobs),
        ):
            history.copy_(torch.cat([history[1:], latest[None]]))
        # A sequence that has ended stays at its position, on a page of its own, until the host removes it.
        offsets += running
        running *= offsets < limits
        for stop in processor.stop_ids:
            running *= tokens != stop
        positions += running
        last_tokens.copy_(tokens)

    def replay_of(self, params: SamplingParams, rows: int, pages: int, *, has_drafts: bool = False) -> Step:
        """Return the recorded step that serves so many rows, of which the longest has so many pages."""
        assert self._recorder is not None
        size, width = self._graph_shape(rows, pages, has_drafts)
        # Triton compiles a kernel anew for other strides, so the cache's sizes are part of the shape.
        shape = (params.processor, params.greedy, size, width, self.sequences, self.max_length, self.pages)
        step = partial(self.step, params, size, width, attention_of=self._attention(has_drafts))
        return self._recorder.replay_of(
            step, (*shape, has_drafts, self.has_fixed_rows), partial(self.batch.load, [])
        )

    def _graph_shape(self, rows: int, pages: int, has_drafts: bool) -> tuple[int, int]:
        size = min(graph_size(rows), self.columns if has_drafts else self.sequences)
        return size, min(graph_width(pages), self.batch.page_table.shape[1])


def graph_size(sequences: int) -> int:
    """Round a batch size up to one that gets a graph.

    There are few, since each is recorded again in every rollout. Padding costs little in a step that mostly
    reads the weights.
    """
    return next((size for size in (16, 64) if sequences <= size), -(-sequences // 128) * 128)


def graph_width(pages: int) -> int:
    """Round a page table's width up to one that gets a graph. Attention launches programs for all of it."""
    return max(_NARROWEST_TABLE, 1 << (pages - 1).bit_length())
