"""Compute on large tensors a chunk at a time, and give weights the alignment that a CPU rounds by."""

from collections.abc import Callable

import torch
from torch import Tensor


def dot(first: Tensor, second: Tensor, chunk_size: int = 2**20) -> float:
    """Return the dot product of two [P] vectors.

    One fp32 sum over millions of products loses digits, so the chunks' sums are added in fp64.
    """
    chunks = zip(first.split(chunk_size), second.split(chunk_size), strict=True)
    return torch.stack([a @ b for a, b in chunks]).double().sum().item()


def rows_per_chunk(logits: Tensor) -> int:
    """Return how many rows of [N, V] logits to process at once, so that fp32 temporaries stay small."""
    return max(1, (2**26 if logits.is_cuda else 2**19) // logits.shape[1])


def by_rows(function: Callable[..., Tensor], logits: Tensor, *others: Tensor) -> Tensor:
    """Apply `function` to chunks of [N, V] logits and of other [N, ...] tensors, and join the results."""
    rows = rows_per_chunk(logits)
    chunks = zip(*(tensor.split(rows) for tensor in (logits, *others)), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks])


def align(module: torch.nn.Module) -> None:
    """Copy those of a module's tensors that are not aligned as torch aligns its own.

    A loader may leave weights in their mapped file, on one rank and not on several. On AMD's CPUs, the
    rounding of MKL's products depends on the address.
    """
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_cpu and tensor.data_ptr() % 64:
            tensor.data = tensor.data.clone()
