"""FlashAttention over a packed row, through torch's variable-length kernel. It needs no mask or padding."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from trainer.engine.hardware import to_device
from trainer.text.kernels.attention import Attention, LayerAttentionConfig
from trainer.text.kernels.tiles import Span, TiledAttention


def packed_attention(spans: Sequence[Span], device: torch.device, *, fused: bool) -> Attention:
    """Return the attention of a packed row whose tokens the spans cover, in order."""
    return (VarlenAttention if fused and device.type != "cpu" else TiledAttention)(spans, device)


class VarlenAttention:
    """FlashAttention with a sequence for each span, whose keys are its prefix's and then its own.

    With fewer queries than keys, the kernel aligns the causal mask with the last key. So a completion sees
    all of its prompt, and itself up to each token.
    """

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans, self._device = spans, device
        lengths = [len(span.own) for span in spans], [span.keys for span in spans]
        bounds = torch.tensor([[0, *accumulate(each)] for each in lengths], dtype=torch.int32)
        self._bounds = to_device(bounds, device)
        # For single queries the kernel takes a decoding path, whose sums depend on the batch.
        self._longest = max(2, *lengths[0]), max(2, *lengths[1])
        self._keys = None
        if any(span.prefix for span in spans):
            parts = (np.arange(part.start, part.stop) for span in spans for part in (span.prefix, span.own))
            self._keys = to_device(torch.from_numpy(np.concatenate(list(parts))), device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_config: LayerAttentionConfig) -> Tensor:
        """Attend with queries [N, heads, D] to keys and values [N', key heads, D]."""
        size = query.shape[-1]
        if (
            layer_config.cap
            or query.dtype != torch.bfloat16
            or size % 8
            or size > 256
            or value.shape[-1] != size
        ):
            return self._tiles.attend(query, key, value, layer_config)
        if self._keys is not None:
            key, value = key.index_select(0, self._keys), value.index_select(0, self._keys)
        attended = varlen_attn(
            query,
            key,
            value,
            self._bounds[0],
            self._bounds[1],
            *self._longest,
            scale=layer_config.scale,
            window_size=(layer_config.window - 1 if layer_config.window else -1, 0),
            **_grouped_heads_option(varlen_attn),
        )
        assert isinstance(attended, Tensor)
        return attended

    @cached_property
    def _tiles(self) -> TiledAttention:
        """The fallback for what the kernel does not take: fp32, capped scores and unusual head sizes."""
        return TiledAttention(self._spans, self._device)


@cache
def _grouped_heads_option(function: Callable[..., object]) -> dict[str, Any]:
    """Return the argument that allows grouped key heads. torch 2.11 has none, and takes them anyway."""
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(function).parameters else {}
