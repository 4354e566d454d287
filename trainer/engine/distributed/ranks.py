"""The processes of a run, and everything that they do together.

Every rank must make the same calls in the same order, also a rank with no rows in a step.

An error that only follows from another rank's end restarts the group, and a rank's own fails the run.
"""

import copy
import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from accelerate import PartialState
from torch.distributed.device_mesh import DeviceMesh

# NCCL reports a peer's end as a remote, a system or even an internal error, but never as one of these.
_OWN = re.compile(r"ncclUnhandledCudaError|ncclInvalidUsage|ncclInvalidArgument|CUDA error")
_OF_THE_NETWORK = re.compile(r"gloo|nccl|socket|connection|broken pipe", re.IGNORECASE)
T = TypeVar("T")

# The supervisor's watchdog notices a hang; torch's own timeouts would only cut a slow reward short.
_NO_TIMEOUT = timedelta(days=7)
_BUCKET = 2**26
_SHORT = 120  # the most bytes that travel with their length, in one message
_FAILED = -1  # the length by which a rank announces a failure


class PeerLostError(Exception):
    """Another rank is gone, or out of reach. It is reported as the cause only if no other is known."""


class PeerFailedError(Exception):
    """Another rank has called `announce_failure`. It is still there, so collective calls go on working."""


def is_peer_lost(error: BaseException) -> bool:
    """Return whether an error may only mean that another rank is gone.

    FSDP makes collective calls of its own. Gloo's errors have no type, but name its source files.
    """
    if isinstance(error, dist.DistError):
        return not _OWN.search(str(error))
    from_gloo = type(error) is RuntimeError and "gloo/transport" in str(error)
    return from_gloo or isinstance(error, PeerLostError)


@contextmanager
def detecting_lost_peers() -> Iterator[None]:
    """Turn the network's errors in a collective call into `PeerLostError`, and let all others pass."""
    try:
        yield
    except RuntimeError as error:
        text = str(error)
        is_untyped = type(error) is RuntimeError and _OF_THE_NETWORK.search(text) and not _OWN.search(text)
        if is_untyped or is_peer_lost(error):
            raise PeerLostError(text) from error
        raise


def in_one_line(error: BaseException) -> str:
    """Return an error's whole text without its C++ stack. NCCL gives the cause in its last line."""
    return " ".join(str(error).partition("Exception raised from")[0].split())[:1000]


def buckets_of(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """Cut a contiguous tensor into the messages in which it is summed, on which the sum's bits depend."""
    return tensor.view(-1).split(_BUCKET)


def share_one_gpu() -> bool:
    """Return whether a node's ranks all take its first GPU, as `rlk gpu-test` has them do to emulate more."""
    return os.environ.get("RLK_SHARE_ONE_GPU") == "1"


class Ranks:
    """This process's place among the ranks, and their collective calls. Each call is also a heartbeat."""

    def __init__(self, device: torch.device, on_progress: Callable[[], None] = lambda: None) -> None:
        self.device = device
        self.rank, self.world_size = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self.on_progress = on_progress
        # Flags and Python objects travel between CPUs, so that they never wait for a GPU's queue.
        self._cpu_group: Any = None
        if self.world_size > 1 and device.type == "cuda":
            self._cpu_group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)

    @classmethod
    def join(cls, device_type: str, on_progress: Callable[[], None]) -> "Ranks":
        """Meet the other processes that torchrun started: over NCCL on GPUs, over Gloo on CPUs."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls(torch.device(device_type), on_progress)
        with detecting_lost_peers():
            if device_type == "cuda" and share_one_gpu():  # which NCCL refuses
                dist.init_process_group("gloo", timeout=_NO_TIMEOUT)
                return cls(torch.device("cuda", 0), on_progress)
            return cls(PartialState(cpu=device_type == "cpu", timeout=_NO_TIMEOUT).device, on_progress)

    @classmethod
    def alone(cls, device: torch.device) -> "Ranks":
        """Return the ranks of work that this process does by itself, even if it is one of several."""
        ranks = cls(torch.device("cpu"))
        ranks.device, ranks.rank, ranks.world_size = device, 0, 1
        return ranks

    @staticmethod
    def leave() -> None:
        """End the process group. Otherwise a Gloo thread that frees a tensor during the exit aborts it."""
        if dist.is_initialized():
            dist.destroy_process_group()

    @contextmanager
    def with_a_process_group(self) -> Iterator[None]:
        """Within this, even a rank that is alone has a process group, which FSDP needs."""
        if dist.is_initialized():
            yield
            return
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            self.leave()

    def new_group(self, members: Sequence[Sequence[int]] | None = None) -> Any:
        """Return a new process group of all ranks, or that of the groups in `members` which has this rank."""
        with detecting_lost_peers():
            if members is None:
                return dist.new_group(timeout=_NO_TIMEOUT)
            return dist.new_subgroups_by_enumeration(list(map(list, members)), timeout=_NO_TIMEOUT)[0]

    def for_another_thread(self) -> "Ranks":
        """Return the same ranks with a group of their own, whose exchanges may run beside these."""
        other = copy.copy(self)
        if self.world_size > 1:
            with detecting_lost_peers():
                other._cpu_group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
        return other

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which writes the run's files."""
        return self.rank == 0

    @property
    def dp_size(self) -> int:
        """The number of shares into which data is split. Only `Context.plan_passes` may make fewer."""
        return self.world_size

    @property
    def dp_rank(self) -> int:
        """The number of this rank's share of the data."""
        return self.rank

    def device_mesh(self, **sizes: int) -> DeviceMesh:
        """Return the ranks as a mesh with these dimensions, of which one may be -1 to take what is left.

        Every mesh is a view of one order of the ranks, so those along the last dimension are neighbours.
        """
        grid = torch.arange(self.world_size).view(*sizes.values())
        # A mesh never lets go of its groups, and `leave` must be able to end the default one.
        members = (grid.movedim(dim, -1).reshape(-1, size).tolist() for dim, size in enumerate(grid.shape))
        groups = list(map(self.new_group, members))
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=tuple(sizes))

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's slice of `items`. The slices are consecutive, so `concatenate` restores them."""
        size, extra = divmod(len(items), self.dp_size)
        start = self.dp_rank * size + min(self.dp_rank, extra)
        return items[start : start + size + (self.dp_rank < extra)]

    def gather(self, value: T) -> list[T]:
        """Return every rank's small, picklable `value`, in the order of the ranks."""
        if self.world_size == 1:
            self.on_progress()
            return [value]
        return [pickle.loads(each) for each in self._exchange_bytes(pickle.dumps(value))]

    def gather_tensors(self, tensors: Mapping[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
        """Return every rank's CPU tensors, in the order of the ranks. Their names and shapes may differ."""
        if self.world_size == 1:
            return [dict(tensors)]
        content = safetensors.torch.save({name: each.contiguous() for name, each in tensors.items()})
        return [safetensors.torch.load(each) for each in self._exchange_bytes(content)]

    def all_to_all(self, contents: Sequence[bytes]) -> list[bytes]:
        """Send each rank its own of the `contents`, and return what each has sent to this one."""
        sent = list(map(len, contents))
        lengths = self.gather(sent)
        if self.world_size == 1 or not sum(map(sum, lengths)):
            return list(contents)
        received = [each[self.rank] for each in lengths]
        source = torch.from_numpy(np.frombuffer(bytearray().join(contents), np.uint8))
        target = torch.empty(sum(received), dtype=torch.uint8)
        with detecting_lost_peers():
            dist.all_to_all_single(target, source, received, sent, group=self._cpu_group)
        return [each.numpy().tobytes() for each in target.split_with_sizes(received)]

    def _exchange_bytes(self, content: bytes | None) -> list[bytes]:
        """Return every rank's bytes. None announces a failure, at which the other ranks raise."""
        length, own = _FAILED if content is None else len(content), content or b""
        heads = self._all_gather(length.to_bytes(8, signed=True) + own[:_SHORT], 8 + _SHORT)
        lengths = [int.from_bytes(head[:8], signed=True) for head in heads]
        if _FAILED in lengths:
            if content is None:
                return []
            raise PeerFailedError
        bodies = self._all_gather(own, max(lengths)) if max(lengths) > _SHORT else [h[8:] for h in heads]
        self.on_progress()
        return [bytes(body[:length]) for body, length in zip(bodies, lengths, strict=True)]

    def _all_gather(self, content: bytes, size: int) -> list[memoryview]:
        gathered = torch.empty(self.world_size, size, dtype=torch.uint8)
        own = torch.from_numpy(np.frombuffer(bytearray(content.ljust(size, b"\0")), np.uint8))
        with detecting_lost_peers():
            dist.all_gather(list(gathered), own, group=self._cpu_group)
        return [row.numpy().data for row in gathered]

    def announce_failure(self) -> None:
        """Make the other ranks raise `PeerFailedError` in their next collective call, and wait for that."""
        if self.world_size > 1:
            self._exchange_bytes(None)

    def concatenate(self, items: Sequence[T]) -> list[T]:
        """Return all ranks' `items` as one list, in the order of the ranks."""
        return [item for part in self.gather(items) for item in part]

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Do something on rank 0 alone while the others wait, and give all of them its result."""
        result: Any = self.gather(work() if self.is_main else None)[0]
        return result

    def any(self, flag: bool) -> bool:
        """Return whether `flag` is true on any rank."""
        return any(self.gather(flag))

    def total(self, number: float) -> float:
        """Return the sum of a Python number over the ranks."""
        return sum(self.gather(number))

    def sum_(self, tensor: torch.Tensor, group: Any = None) -> torch.Tensor:
        """Sum a contiguous tensor in place, over all ranks or over each rank's `group`."""
        self.gather(None)  # a rank that has failed can only say so in an exchange of bytes
        if self.world_size > 1:
            self.wait_for([self.start_sum(bucket, group) for bucket in buckets_of(tensor)])
        return tensor

    def start_sum(self, bucket: torch.Tensor, group: Any = None) -> Any:
        """Start to sum one message in place, and return what `wait_for` takes."""
        with detecting_lost_peers():
            return dist.all_reduce(bucket, group=group, async_op=True)

    def wait_for(self, sums: Sequence[Any]) -> None:
        """Wait for sums that were started."""
        with detecting_lost_peers():
            for each in sums:
                each.wait()
        self.on_progress()
