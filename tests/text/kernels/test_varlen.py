"""What rlk asks of FlashAttention. torch has no such kernel for CPUs, so its documented rule stands in."""

from itertools import pairwise

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from trainer.text.kernels import packed
from trainer.text.kernels.packed import Span, TiledAttention
from trainer.text.kernels.types import LayerAttentionConfig

CPU = torch.device("cpu")
SPANS = [Span(range(5)), Span(range(5, 6), range(5)), Span(range(6, 12), range(5)), Span(range(12, 15))]


def documented(
    query, key, value, query_bounds, key_bounds, most_queries, most_keys, *, scale, window_size, enable_gqa
):
    """Query i sees the keys from i + keys - queries - left to i + keys - queries + right."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    attended, (left, right) = [], window_size
    for (a, b), (c, d) in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        assert b - a <= most_queries and d - c <= most_keys
        ahead = torch.arange(d - c) - torch.arange(b - a)[:, None] - (d - c) + (b - a)
        seen = (ahead <= right) & ((ahead >= -left) | (left < 0))
        parts = (each.transpose(0, 1) for each in (query[a:b], key[c:d], value[c:d]))
        attended.append(scaled_dot_product_attention(*parts, seen, scale=scale, enable_gqa=enable_gqa))
    return torch.cat(attended, 1).transpose(0, 1)


def without_enable_gqa(*given, scale, window_size):
    """torch 2.11 takes grouped heads without being told."""
    return documented(*given, scale=scale, window_size=window_size, enable_gqa=True)


@pytest.mark.parametrize(
    ("kernel", "window"), [(documented, None), (documented, 1), (documented, 3), (without_enable_gqa, None)]
)
def test_each_completion_sees_its_prompt_and_itself(kernel, window, monkeypatch):
    monkeypatch.setattr(packed, "varlen_attn", kernel)
    parts = torch.randn(15, 8, 8, generator=torch.Generator().manual_seed(0)).bfloat16().split([4, 2, 2], 1)
    attention, layer_config = packed.VarlenAttention(SPANS, CPU), LayerAttentionConfig(0, 0.3, window, None)
    expected = TiledAttention(SPANS, CPU).attend(*(each.float() for each in parts), layer_config)
    torch.testing.assert_close(attention.attend(*parts, layer_config).float(), expected, atol=0.02, rtol=0)
    assert "_tiles" not in vars(attention)


def test_long_spans_attend_alike_without_a_mask(monkeypatch):
    spans = [
        Span(range(5)),
        Span(range(5, 45), range(5)),
        Span(range(45, 78), range(5)),
        Span(range(78, 120)),
    ]
    layer_config = LayerAttentionConfig(0, 0.3, None, None)

    def attended():
        torch.manual_seed(0)
        parts = [torch.randn(120, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
        found = (attention := packed.TiledAttention(spans, torch.device("cpu"))).attend(*parts, layer_config)
        return [found, *torch.autograd.grad((found * torch.randn_like(found)).sum(), parts)], attention._masks

    expected, _ = attended()
    monkeypatch.setattr(packed, "_LONG_SPAN", 8)
    found, masks = attended()
    torch.testing.assert_close(found, expected)
    assert not masks
