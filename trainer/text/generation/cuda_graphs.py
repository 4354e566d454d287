"""Record a decode step as a CUDA graph, whose replay launches all its kernels with one call."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

Step = Callable[[], None]

# Emptying torch's cache makes training allocate all its memory anew, so it is done only for these reasons:
_LEAST_FREE_SHARE = 1 / 8  # a capture can take only memory that is free, and none that torch has cached
_MOST_RELEASED_POOLS = 8  # torch returns a released pool to the driver only when it runs out of memory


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
