"""Let a transformers model attend over a packed row: it hands each layer's tensors to an `Attention`."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from trainer.text.kernels.attention import Attention, LayerAttentionConfig

PACKED_ATTENTION = "rlk_planned"  # its name among transformers' attention implementations


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attention: Attention,
    **given: Any,
) -> tuple[Tensor, None]:
    scale = given.get("scaling") or query.shape[-1] ** -0.5
    config = LayerAttentionConfig(module.layer_idx, scale, given.get("sliding_window"), given.get("softcap"))
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    return attention.attend(query, key, value, config)[None], None


# No mask function is registered under this name, so transformers builds no mask.
AttentionInterface.register(PACKED_ATTENTION, _attend)
