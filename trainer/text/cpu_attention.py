"""Attention as two matrix products, for bf16 on a CPU.

torch's fused CPU kernel gains nothing from bf16 instructions, and this is two to four times as fast for
rows of a few hundred tokens. It holds every score at once, so long rows go to the fused kernel.
"""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

NAME = "rlk_matmul"
_MOST_SCORES_PER_HEAD = 1024 * 1024


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    rows, heads, queries, size = query.shape
    key_heads, keys = key.shape[1:3]
    unusual = attention_mask is None or options.get("dropout") or options.get("position_bias") is not None
    if unusual or queries * keys > _MOST_SCORES_PER_HEAD:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # Query heads that share a key head are stacked, so that its keys and values are read once.
    stacked = (query * (options.get("scaling") or size**-0.5)).reshape(rows, key_heads, -1, size)
    scores = (stacked @ key.transpose(2, 3)).view(rows, heads, queries, keys) + attention_mask
    mixed = scores.softmax(-1).view(rows, key_heads, -1, keys) @ value
    return mixed.view(rows, heads, queries, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, eager_mask)
