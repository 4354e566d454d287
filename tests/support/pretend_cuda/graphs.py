"""CUDA graphs: a capture notes each launch without its effects, and a replay repeats it on the same memory.

As on a GPU, a graph owns what was allocated during its capture, and knows all else by address alone.
"""

import gc
import itertools
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tests.support.pretend_cuda.log import counts, refuse
from tests.support.pretend_cuda.placement import CPU, place_of, storage_of, tensors_in, unpatched


class Event:
    """An event has nothing to wait for, as all work is done when it is launched."""

    def __init__(self, *_, **__):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        wait_for_gpu("synchronize")


class Stream:
    """A stream orders nothing. It matters only in that the default one cannot be captured."""

    def __init__(self, *_, **__):
        self._outer = []

    def __enter__(self):
        self._outer.append(state.stream)
        state.stream = self
        return self

    def __exit__(self, *_):
        state.stream = self._outer.pop()

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        return event or Event()

    def is_capturing(self):
        return state.capture is not None

    def synchronize(self):
        wait_for_gpu("synchronize")


DEFAULT_STREAM = Stream()
state = SimpleNamespace(capture=None, stream=DEFAULT_STREAM, forbids_syncs=False)
_pool_numbers = itertools.count(1)
_graphs_of_pool = {}


def wait_for_gpu(what):
    """Count something for which the host must wait for the GPU, or refuse it where that is not allowed."""
    if state.capture is not None:
        refuse(f"{what} makes the host wait for the GPU during a capture")
    if state.forbids_syncs:
        refuse(f"{what} makes the host wait for the GPU, which the sync debug mode forbids")
    counts["host syncs"] += 1


def new_pool():
    """Return a handle by which graphs can share their memory."""
    return 0, next(_pool_numbers)


class Graph:
    """This stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self, keep_graph=False):
        self._launches, self._pool = [], None
        self._owned = {}  # storages by their ids
        self._borrowed = {}  # weak references to storages, with the addresses that they had

    def __del__(self):
        if state and state.capture is not None and self._pool:
            refuse("an old graph is destroyed during a capture, as the garbage collector may do at any time")

    def capture_begin(self, pool=None, capture_error_mode="global", **_):
        if state.capture is not None or self._pool:
            refuse("a capture begins during another, or on a graph that already holds one")
        if state.stream is DEFAULT_STREAM:
            refuse("a capture begins on the default stream")
        if pool in _graphs_of_pool and not _graphs_of_pool[pool]:
            refuse("a capture uses a pool whose graphs have all been destroyed")
        self._pool, state.capture = pool or new_pool(), self
        _graphs_of_pool.setdefault(self._pool, weakref.WeakSet()).add(self)
        gc.collect()  # Python may do so at any moment of the capture

    def capture_end(self):
        if state.capture is not self:
            refuse("a capture ends that has not begun")
        state.capture = None
        counts["graph captures"] += 1

    def add(self, work, args, kwargs, allocated=()):
        """Note the launch `work(*args, **kwargs)`, whose results a replay copies into `allocated`."""
        self._owned |= {id(storage): storage for storage in map(storage_of, allocated)}
        with unpatched(), _disable_current_modes():
            args, kwargs, allocated = tree_map_only(torch.Tensor, self._address, (args, kwargs, allocated))
        self._launches.append((work, args, kwargs, allocated))

    def owns(self, tensors):
        return all(id(storage_of(each)) in self._owned for each in tensors)

    def replay(self):
        if not self._pool or state.capture is self:
            refuse("a graph is replayed that holds no finished capture")
        for reference, address in self._borrowed.values():
            if (storage := reference()) is None:
                refuse("a graph is replayed on memory that has been freed")
            if storage.data_ptr() != address:
                refuse("a graph is replayed on memory that has moved")
        counts["graph replays"] += 1
        with unpatched(), _disable_current_modes(), torch.no_grad():
            for work, args, kwargs, allocated in self._launches:
                results = work(*args, **kwargs)
                for target, result in zip(allocated, tensors_in(results), strict=False):
                    target.copy_(result)

    def pool(self):
        return self._pool

    def reset(self):
        _graphs_of_pool.get(self._pool, set()).discard(self)
        self.__init__()

    def _address(self, tensor):
        """Return a tensor on the same memory that does not keep it alive."""
        storage = storage_of(tensor)
        if place_of(tensor) == CPU and tensor.ndim == 0:  # a kernel takes such a tensor by value
            return tensor.clone()
        if id(storage) not in self._owned:
            self._borrowed[id(storage), storage.data_ptr()] = weakref.ref(storage), storage.data_ptr()
        memory = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), storage.device, storage.nbytes()
        )
        alias = torch.empty(0, dtype=tensor.dtype)
        return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


@contextmanager
def capturing(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    """Capture what is launched within this context, as `torch.cuda.graph` does."""
    wait_for_gpu("torch.cuda.graph")
    with stream or Stream():
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
