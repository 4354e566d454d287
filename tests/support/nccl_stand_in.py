"""A stand-in for NCCL's C library, whose rank 0 sends to the stand-in for vLLM through a Unix socket.

The unique id holds the socket's path. Each collective call travels with its name, its count and its type, so
that the other side can refuse one that is not the call which vLLM makes.
"""

import ctypes
import pickle
import socket
import tempfile
from pathlib import Path

import torch

_SIZES = {4: 8, 7: 4, 9: 2}  # of NCCL's int64, float32 and bfloat16


def pretend(nccl):
    """Give rlk's module `nccl` a stand-in on the pretended GPU, and return that."""
    library = Library()
    nccl.library, nccl.library_file = lambda: library, lambda: "/libnccl.so.2"
    type(torch.cuda.current_stream()).cuda_stream = 0
    return library


class Library:
    def __init__(self):
        self._folder, self._listeners, self._files = tempfile.TemporaryDirectory(), {}, {}
        self.broadcasts = []

    def ncclGetUniqueId(self, reference):  # noqa: N802
        path = str(Path(self._folder.name, str(len(self._listeners)))).encode()
        self._listeners[path] = listener = socket.socket(socket.AF_UNIX)
        listener.bind(path)
        listener.listen()
        ctypes.memmove(reference, path, len(path))
        return 0

    def ncclCommInitRank(self, reference, size, name, rank):  # noqa: N802
        connection, _ = self._listeners[bytes(name).rstrip(b"\0")].accept()
        reference._obj.value = number = len(self._files) + 1
        self._files[number] = connection.makefile("wb")
        return self._send(reference._obj, ("join", size, rank))

    def ncclAllReduce(self, source, target, count, kind, operation, communicator, stream):  # noqa: N802
        return self._send(communicator, ("all_reduce", count, kind, operation))

    def ncclBroadcast(self, source, target, count, kind, root, communicator, stream):  # noqa: N802
        content = ctypes.string_at(source, count * _SIZES[kind])
        self.broadcasts.append((count, kind, content))
        return self._send(communicator, ("broadcast", count, kind, root, content))

    def ncclCommAbort(self, communicator):  # noqa: N802
        return 0

    def ncclGetErrorString(self, result):  # noqa: N802
        return b"remote process exited"

    def _send(self, communicator, call):
        try:
            pickle.dump(call, self._files[communicator.value])
            self._files[communicator.value].flush()
        except OSError:
            return 6
        return 0
