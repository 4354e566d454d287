"""Broadcast the weights from the ranks' GPUs to the servers', as vLLM's transfer backend `nccl` expects.

Each server has a communicator of its own with one rank of its node. vLLM's side of it is no process group of
torch, and torch has no way to abort a bare communicator, so this calls NCCL's C interface as vLLM does.

A sidecar cannot see the trainer's GPUs, so NCCL reaches it through the pod's network, which is slower than
NVLink.
"""

import base64
import ctypes
import os
import shutil
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from trainer.text.generation.vllm.server import TransferError
from trainer.text.generation.vllm.weights import Sent, ServedWeights, WeightTransport, in_buckets

# This posts a body to one of a server's routes.
Post = Callable[[str, Any], Future[Any]]
_LIBRARY = "libnccl.so.2"
_TYPES = {torch.int8: 0, torch.uint8: 1, torch.int32: 2, torch.int64: 4}  # the values of ncclDataType_t
_TYPES |= {torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}
_ABORT_SECONDS = 10


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


@cache
def library() -> Any:
    """Return the NCCL that torch has loaded."""
    found, pointer, number, size = ctypes.CDLL(_LIBRARY), ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
    found.ncclGetErrorString.restype = ctypes.c_char_p
    found.ncclCommInitRank.argtypes = [pointer, number, _UniqueId, number]
    for collective in (found.ncclAllReduce, found.ncclBroadcast):
        collective.argtypes = [pointer, pointer, size, number, number, pointer, pointer]
    return found


def library_file() -> str:
    """Return the path of the `library`."""
    library()
    return str(next(each.path for each in psutil.Process().memory_maps() if "libnccl.so" in each.path))


def server_environment(shared_folder: Path | None) -> dict[str, str]:
    """Return the variables with which a server runs this process's NCCL, with the same algorithm.

    Two releases of NCCL cannot join, and vLLM's torch brings another. A server in a container of its own gets
    a copy in the `shared_folder`.
    """
    try:
        file = library_file()
    except OSError as error:  # as with a torch that has NCCL linked in
        raise TransferError(f"NCCL cannot be loaded: {error}") from None
    if shared_folder and not (shared_folder / _LIBRARY).exists():
        Path(shutil.copyfile(file, shared_folder / f"nccl-{os.getpid()}")).replace(shared_folder / _LIBRARY)
    pinned = {name: os.environ[name] for name in ("NCCL_ALGO", "NCCL_PROTO") if name in os.environ}
    return pinned | {"VLLM_NCCL_SO_PATH": str(shared_folder / _LIBRARY) if shared_folder else file}


class Link:
    """A communicator between this rank, which is its rank 0, and the `workers` of one server."""

    def __init__(
        self, post: Post, workers: int, device: torch.device, on_progress: Callable[[], None]
    ) -> None:
        self._post, self._size, self._on_progress = post, 1 + workers, on_progress
        self._device = torch.cuda.current_device() if device.index is None else device.index
        self._communicator = ctypes.c_void_p()

    def start_update(self) -> None:
        """Have the server begin an update, after it has joined if this is its first."""
        if not self._communicator:
            self._join()
        self._beside(lambda: None, "/start_weight_update", {})

    def send(self, bucket: Sequence[tuple[str, Tensor]]) -> None:
        """Broadcast some contiguous tensors, and return when the server has loaded them."""
        stream = torch.cuda.current_stream().cuda_stream
        described = {
            "names": [name for name, _ in bucket],
            "dtype_names": [str(each.dtype).removeprefix("torch.") for _, each in bucket],
            "shapes": [list(each.shape) for _, each in bucket],
        }
        buffers = [(each.data_ptr(), each.numel(), _TYPES[each.dtype]) for _, each in bucket]

        def broadcast() -> None:
            for address, count, kind in buffers:
                _check(library().ncclBroadcast(address, address, count, kind, 0, self._communicator, stream))

        self._beside(broadcast, "/update_weights", {"update_info": described})

    def abort(self) -> None:
        """End the communicator, and any of its kernels that wait for a server which is gone."""
        communicator, self._communicator = self._communicator, ctypes.c_void_p()
        if communicator:
            wait([self._in_a_thread(lambda: library().ncclCommAbort(communicator))], _ABORT_SECONDS)

    def _join(self) -> None:
        name, stream = _UniqueId(), torch.cuda.current_stream().cuda_stream
        _check(library().ncclGetUniqueId(ctypes.byref(name)))
        zero = torch.zeros(1, device=torch.device("cuda", self._device))
        address, communicator = zero.data_ptr(), self._communicator

        def join() -> None:
            _check(library().ncclCommInitRank(ctypes.byref(communicator), self._size, name, 0))
            # vLLM warms a new communicator up with this sum, in which every member must take part.
            _check(library().ncclAllReduce(address, address, 1, _TYPES[zero.dtype], 0, communicator, stream))

        info = {"nccl_unique_id_b64": base64.b64encode(bytes(name)).decode(), "packed": False}
        info |= {"rank_offset": 1, "world_size": self._size}
        self._beside(join, "/init_weight_transfer_engine", {"init_info": info})

    def _beside(self, own_part: Callable[[], None], route: str, body: Any) -> None:
        """Make a request while a thread does this rank's part, which blocks for good if the server fails."""
        both = [self._post(route, body), self._in_a_thread(own_part)]
        while True:
            done, waiting = wait(both, 1, FIRST_EXCEPTION)
            if error := next(filter(None, (each.exception() for each in done)), None):
                both[0].cancel()
                self.abort()
                raise error
            if not waiting:
                return
            if not both[0].done():  # the request has a time limit, and NCCL has none
                self._on_progress()

    def _in_a_thread(self, work: Callable[[], object]) -> Future[Any]:
        future = Future[Any]()

        def run() -> None:
            try:
                torch.cuda.set_device(self._device)
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="nccl to vllm", daemon=True).start()
        return future


class NcclTransport(WeightTransport):
    """The servers start with no weights, and get each version straight from the ranks' GPUs."""

    name = "nccl"
    arguments = ('--weight-transfer-config={"backend": "nccl"}', "--load-format=dummy")

    def __init__(self, weights: ServedWeights, root: Path) -> None:
        super().__init__(weights, root)
        self.links: list[Link] = []  # to the servers that this rank sends to
        weights.write(self.folder / "settings", ())

    def send(self) -> Sent:
        return Sent(self.folder / "settings", label=self._new_name())

    def broadcast(self) -> None:
        """Stream the weights to this rank's servers. After a failure it still takes its part in gathering."""
        buckets = in_buckets(self._weights.tensors())
        try:
            for link in self.links:
                link.start_update()
            for bucket in buckets:
                for link in self.links:
                    link.send(bucket)
                self._ranks.on_progress()
        except TransferError:
            for _ in buckets:
                self._ranks.on_progress()
            raise

    def keep_only(self, sent: Sent | None) -> None:
        for link in () if sent else self.links:
            link.abort()
        super().keep_only(sent)


def _check(result: int) -> None:
    if result:
        raise TransferError(f"NCCL has failed: {library().ncclGetErrorString(result).decode()}")
