"""Give the CPU the two operations behind torch's `varlen_attn`, with the demands that the real kernel makes.

Shapes: Q queries and K keys over all the sequences, H query heads, and D numbers in a head.
"""

import torch

from tests.support.pretend_cuda.log import counts, refuse

_library = torch.library.Library("aten", "IMPL")


def install():
    """Register the forward and the backward pass."""
    _library.impl("_flash_attention_forward", _forward, "CPU")
    _library.impl("_flash_attention_backward", _backward, "CPU")


def _forward(query, key, value, starts_q, starts_k, max_q, max_k, dropout, is_causal, debug=False, **options):
    counts["flash attention forward"] += 1
    _check(query, key, value, starts_q, starts_k, max_q, max_k)
    weights = _weights(query, key, starts_q, starts_k, is_causal, options)
    output = torch.einsum("hqk,khd->qhd", weights, _for_each_head(value, query))
    # The backward pass here recomputes the weights, so it needs neither the log-sum-exp nor a random state.
    unused = torch.zeros(weights.shape[:2]), torch.zeros(2), torch.zeros(0), torch.zeros(0)
    return output.to(query.dtype).contiguous(), *unused


def _backward(d_output, query, key, value, _output, _log_sum_exp, *args, **options):
    counts["flash attention backward"] += 1
    starts_q, starts_k, max_q, max_k, _dropout, is_causal, *_ = args
    _check(query, key, value, starts_q, starts_k, max_q, max_k)
    weights, d_output = _weights(query, key, starts_q, starts_k, is_causal, options), d_output.float()
    d_weights = torch.einsum("qhd,khd->hqk", d_output, _for_each_head(value, query))
    d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True)) * _scale(query, options)
    d_query = torch.einsum("hqk,khd->qhd", d_scores, _for_each_head(key, query))
    d_key = torch.einsum("hqk,qhd->khd", d_scores, query.float())
    d_value = torch.einsum("hqk,qhd->khd", weights, d_output)
    d_key, d_value = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in (d_key, d_value))
    return tuple(each.to(query.dtype).contiguous() for each in (d_query, d_key, d_value))


def _check(query, key, value, starts_q, starts_k, max_q, max_k):
    if not query.dtype == key.dtype == value.dtype or query.dtype not in (torch.bfloat16, torch.float16):
        refuse("FlashAttention takes only bf16 or fp16")
    if not starts_q.dtype == starts_k.dtype == torch.int32:
        refuse("FlashAttention takes the sequences' starts only as int32")
    for each in (query, key, value):
        if each.stride(2) != 1 or each.data_ptr() % 16 or each.stride(0) % 8 or each.stride(1) % 8:
            refuse("FlashAttention needs each head contiguous, and aligned to 16 bytes")
    if starts_q.diff().max() > max_q or starts_k.diff().max() > max_k:
        refuse("FlashAttention is given a sequence that is longer than the stated maximum")
    if starts_q[-1] != len(query) or starts_k[-1] != len(key):
        refuse("FlashAttention is given sequences that do not cover its tensors")


def _weights(query, key, starts_q, starts_k, is_causal, options):
    """Return the attention weights [H, Q, K]. The mask aligns a sequence's last query with its last key."""
    (sequence_q, from_end_q), (sequence_k, from_end_k) = _positions(starts_q), _positions(starts_k)
    distance = from_end_q[:, None] - from_end_k  # by which the key lies before the query
    visible = sequence_q[:, None] == sequence_k
    left, right = options.get("window_size_left"), 0 if is_causal else options.get("window_size_right")
    if left is not None and left >= 0:
        visible &= distance <= left
    if right is not None and right >= 0:
        visible &= distance >= -right
    scores = torch.einsum("qhd,khd->hqk", query.float(), _for_each_head(key, query)) * _scale(query, options)
    return scores.masked_fill(~visible, -torch.inf).softmax(-1)


def _positions(starts):
    """Return each token's sequence, and its position counted from that sequence's end."""
    tokens, ends = torch.arange(starts[-1]), starts[1:].long()
    sequences = torch.bucketize(tokens, ends, right=True)
    return sequences, tokens - ends[sequences]


def _for_each_head(grouped, query):
    return grouped.float().repeat_interleave(query.shape[1] // grouped.shape[1], 1)


def _scale(query, options):
    return options.get("scale") or query.shape[-1] ** -0.5
