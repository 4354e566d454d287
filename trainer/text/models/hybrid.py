"""Packed rows for hybrid models such as Qwen3.5, in some of whose blocks a recurrence replaces attention.

A recurrence must read each sequence from its start. So those layers alone get the row's tokens as whole
sequences, padded on the right, where a causal layer cannot see it. All else still has a prompt once.

The recurrence takes the kernels of flash-linear-attention where those are installed. torch computes the
convolution, since the package `causal-conv1d` would have to be compiled with CUDA's toolkit.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainer.engine.hardware import to_device
from trainer.text.kernels.packed import Span


class Unpacker:
    """This cuts a packed row into tiles of whole sequences, none with more tokens than the row."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        tokens, tiles = sum(len(each.own) for each in spans), list[list[Span]]()
        for span in sorted(spans, key=lambda each: -each.keys):
            width = tiles[-1][0].keys if tiles else 0
            if not (tiles and 2 * span.keys >= width and (len(tiles[-1]) + 1) * width <= tokens):
                tiles.append([])
            tiles[-1].append(span)
        self._tiles: list[tuple[Tensor, Tensor]] = []  # the [B, T] places that it reads, and those it keeps
        for tile in tiles:
            read, is_own = torch.zeros(2, len(tile), tile[0].keys, dtype=torch.long)
            for row, span in enumerate(tile):
                read[row, : span.keys] = torch.tensor([*span.prefix, *span.own])
                is_own[row, len(span.prefix) : span.keys] = 1
            self._tiles.append((to_device(read, device), to_device(is_own.flatten().nonzero()[:, 0], device)))
        order = torch.tensor([place for tile in tiles for span in tile for place in span.own])
        self._back = to_device(order.argsort(), device)
        # Copies of a long prompt would keep more for the backward pass than the row was planned for.
        self._recomputes = sum(read.numel() for read, _ in self._tiles) > 1.5 * tokens

    def apply(self, layer: Callable[[Tensor], Tensor], row: Tensor) -> Tensor:
        """Run a causal layer, which takes [B, T, H], over the sequences of an [N, H] row. Return [N, H]."""

        def of_a_tile(row: Tensor, read: Tensor, kept: Tensor) -> Tensor:
            whole = row.index_select(0, read.flatten()).unflatten(0, read.shape)
            return layer(whole).flatten(0, 1).index_select(0, kept)

        recomputes = self._recomputes and torch.is_grad_enabled()
        run = partial(checkpoint, of_a_tile, use_reentrant=False) if recomputes else of_a_tile
        return torch.cat([run(row, *tile) for tile in self._tiles]).index_select(0, self._back)


def unpack_for_recurrent_layers(model: Any) -> bool:
    """Make a model's recurrent layers take an `unpacker` among its arguments, and say whether it has any."""
    layers = [each.linear_attn for each in model.modules() if hasattr(each, "linear_attn")]
    for layer in layers:
        layer.forward = partial(_forward, layer.forward)
    return bool(layers)


def _forward(
    forward: Callable[..., Tensor],
    hidden_states: Tensor,
    *args: Any,
    unpacker: Unpacker | None = None,
    **rest: Any,
) -> Tensor:
    if unpacker is None:  # the simple engine decodes padded rows
        return forward(hidden_states, *args, **rest)
    return unpacker.apply(forward, hidden_states[0])[None]
