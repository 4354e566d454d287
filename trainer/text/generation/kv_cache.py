"""One pool of keys and values for all sequences, and the ways of attending over it.

Attention honours a sliding window, but the pages that have left it are not reused.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from trainer.engine.hardware import to_device
from trainer.text.generation.block_manager import NULL_PAGE, Prefill, pages_for
from trainer.text.kernels import Kernels
from trainer.text.kernels.packed import Span, packed_attention
from trainer.text.kernels.types import PAGE_SIZE, LayerAttentionConfig, PagedBatch, dense_attention

Chunk = list[tuple[Prefill, range]]  # the positions of each prefix that one forward pass prefills


@dataclass(frozen=True)
class CacheShape:
    """The sizes and the type of the keys and values that a model caches for each token."""

    layers: int
    key_heads: int
    head_dim: int
    dtype: torch.dtype
    # The experts that a mixture chooses for a token, over all its blocks. They are kept in further layers of
    # the cache, and so are shared, copied and swapped with the token's keys and values.
    routes: int = 0

    @property
    def all_layers(self) -> int:
        """The layers of the cache, with those that hold routes."""
        return self.layers + -(-self.routes // (2 * self.key_heads * self.head_dim))

    @property
    def page_bytes(self) -> int:
        """The bytes of one page's keys and values, over all layers."""
        return 2 * self.all_layers * self.key_heads * PAGE_SIZE * self.head_dim * self.dtype.itemsize

    def allocate(self, pages: int, device: torch.device) -> Tensor:
        """Return a cache of [layers, 2, key heads, pages, PAGE_SIZE, D]."""
        # Zeros, since the plain attention multiplies unused cells by 0, and those must not be NaN.
        shape = (self.all_layers, 2, self.key_heads, pages, PAGE_SIZE, self.head_dim)
        return torch.zeros(shape, dtype=self.dtype, device=device)


class RouteCache:
    """The layers of a cache that hold routes, read as integers."""

    def __init__(self, cache: Tensor, shape: CacheShape) -> None:
        cells = cache[shape.layers :].flatten(0, 2).flatten(1, 2)  # [R, slots, D]
        self._cells, self._count = cells.view({2: torch.int16, 4: torch.int32}[cache.itemsize]), shape.routes

    def write(self, slots: Tensor, routes: Tensor) -> None:
        """Store N tokens' [N, blocks, top_k] routes. Only slots that are never read may be named twice."""
        rows, _, width = self._cells.shape
        padded = pad(routes.flatten(1).to(self._cells.dtype), (0, rows * width - self._count))
        with _distinct_targets():
            self._cells.index_copy_(1, slots, padded.view(-1, rows, width).transpose(0, 1))

    def read(self, pages: Sequence[int], count: int) -> np.ndarray:
        """Return the routes of a sequence's first tokens, as [count, blocks * top_k]."""
        found = self._cells.index_select(1, to_device(_slots(pages, range(count)), self._cells.device))
        return found.transpose(0, 1).flatten(1)[:, : self._count].cpu().numpy()


def slots_of(batch: PagedBatch) -> Tensor:
    """Return where in a layer of the cache each row of a decode step stores its token."""
    pages = batch.page_table.gather(1, batch.positions[:, None] // PAGE_SIZE)[:, 0]
    return pages.long() * PAGE_SIZE + batch.positions % PAGE_SIZE


def copy_pages(cache: Tensor, copies: Sequence[tuple[int, int]]) -> None:
    """Copy pages in all layers, each from the first of a pair to the second."""
    sources, targets = to_device(torch.tensor(copies).T.contiguous(), cache.device)
    with _distinct_targets():
        cache.index_copy_(3, targets, cache.index_select(3, sources))


def read_pages(cache: Tensor, pages: Sequence[int]) -> Tensor:
    """Return a copy on the host of some pages in all layers."""
    return cache.index_select(3, to_device(torch.tensor(pages), cache.device)).cpu()


def write_pages(cache: Tensor, pages: Sequence[int], content: Tensor) -> None:
    """Put what `read_pages` returned into as many other pages."""
    with _distinct_targets():
        cache.index_copy_(3, to_device(torch.tensor(pages), cache.device), content.to(cache.device))


def prefill_chunks(prefixes: Sequence[Prefill], budget: int) -> Iterator[Chunk]:
    """Cut prefixes into passes of at most `budget` tokens, which bounds the activations of a long prompt."""
    chunk: Chunk = []
    room, earlier = budget, 0
    for prefix in prefixes:
        done, earlier = prefix.cached, earlier + prefix.cached
        if chunk and earlier > budget:  # a pass also copies the keys that each of its prefills goes on from
            yield chunk
            chunk, room, earlier = [], budget, done
        while done < len(prefix.tokens):
            positions = range(done, min(len(prefix.tokens), done + room))
            chunk.append((prefix, positions))
            done, room = positions.stop, room - len(positions)
            if not room:
                yield chunk
                chunk, room, earlier = [], budget, 0
    if chunk:
        yield chunk


class PrefillAttention:
    """The attention of one chunk. It stores the chunk's keys and values, and reads earlier chunks'."""

    def __init__(self, cache: Tensor, chunk: Chunk, kernels: Kernels) -> None:
        self._cache, device = cache.flatten(3, 4), cache.device
        self.slots = to_device(torch.cat([_slots(each.pages, own) for each, own in chunk]), device)
        # The keys that the prefills go on from come after all the new ones.
        earlier = torch.cat([_slots(prefill.pages, range(positions.start)) for prefill, positions in chunk])
        self._earlier = to_device(earlier, device) if len(earlier) else None
        spans, start, begun = [], 0, len(self.slots)
        for _, positions in chunk:
            own = range(start, start := start + len(positions))
            spans.append(Span(own, range(begun, begun := begun + positions.start)))
        self._attention = packed_attention(spans, device, fused=kernels.fuses("varlen_attention"))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_config: LayerAttentionConfig) -> Tensor:
        layer, new = self._cache[layer_config.layer], torch.stack([key, value])
        with _distinct_targets():
            layer.index_copy_(2, self.slots, new.transpose(1, 2))
        if self._earlier is not None:
            new = torch.cat([new, layer.index_select(2, self._earlier).transpose(1, 2)], 1)
        return self._attention.attend(query, new[0], new[1], layer_config)


@dataclass(frozen=True)
class DecodeAttention:
    """The attention of one new token for each sequence."""

    cache: Tensor
    batch: PagedBatch
    kernels: Kernels

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_config: LayerAttentionConfig) -> Tensor:
        return self.kernels.paged_attention(
            query, key, value, self.cache[layer_config.layer], self.batch, layer_config
        )


class DraftAttention:
    """`DecodeAttention` for rows that read each other's new keys, which the fused kernel stores too late."""

    def __init__(self, cache: Tensor, batch: PagedBatch, kernels: Kernels) -> None:
        self._attention = DecodeAttention(cache, batch, kernels)
        self._cache, self._slots = cache.flatten(3, 4), slots_of(batch)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_config: LayerAttentionConfig) -> Tensor:
        with _distinct_targets():  # but for the padding rows, whose results are never read
            self._cache[layer_config.layer].index_copy_(
                2, self._slots, torch.stack([key, value]).transpose(1, 2)
            )
        return self._attention.attend(query, key, value, layer_config)


class RowByRowAttention:
    """`DecodeAttention` for each sequence alone. The plain kernel would pad it to its neighbours' length."""

    def __init__(self, cache: Tensor, batch: PagedBatch, kernels: Kernels) -> None:
        (_, _, heads, pages, _, _), device = cache.shape, cache.device
        table, positions = batch.page_table.long().cpu(), batch.positions.cpu()
        rows = (table[:, 0] != NULL_PAGE).nonzero()[:, 0]
        slots = table[rows, positions[rows] // PAGE_SIZE] * PAGE_SIZE + positions[rows] % PAGE_SIZE
        self._cache, self._rows, self._slots = cache, to_device(rows, device), to_device(slots, device)
        self._lengths = dict(zip(rows.tolist(), (positions[rows] + 1).tolist(), strict=True))
        firsts = torch.arange(2 * heads)[:, None] * pages
        own = [(firsts + table[row, : pages_for(length)]).flatten() for row, length in self._lengths.items()]
        self._pages = [to_device(each, device) for each in own]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_config: LayerAttentionConfig) -> Tensor:
        layer, (_, heads, size) = self._cache[layer_config.layer], key.shape
        new = torch.stack([key, value]).index_select(1, self._rows).transpose(1, 2)
        with _distinct_targets():
            layer.flatten(2, 3).index_copy_(2, self._slots, new)
        # Query heads that share a key head are stacked, so that its keys and values are read once.
        queries, paged = (
            query.reshape(len(query), 1, heads, -1, size).unbind(),
            layer.view(-1, PAGE_SIZE * size),
        )
        attended = [torch.zeros_like(queries[0])] * len(queries)
        for (row, length), pages in zip(self._lengths.items(), self._pages, strict=True):
            seen = min(length, layer_config.window or length)
            keys, values = (
                paged.index_select(0, pages)
                .view(2, 1, heads, -1, size)
                .narrow(3, length - seen, seen)
                .unbind()
            )
            if layer_config.cap:
                attended[row] = dense_attention(queries[row], keys, values, query.new_zeros(()), layer_config)
            else:
                attended[row] = scaled_dot_product_attention(
                    queries[row], keys, values, scale=layer_config.scale
                )
        return torch.cat(attended).reshape(query.shape)


def _slots(pages: Sequence[int], positions: range) -> Tensor:
    places, offsets = np.divmod(np.arange(positions.start, positions.stop), PAGE_SIZE)
    return torch.from_numpy(np.array(pages)[places] * PAGE_SIZE + offsets)


@contextmanager
def _distinct_targets() -> Iterator[None]:
    """Turn off torch's deterministic mode, which would needlessly sort a write to distinct indices."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(0)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
