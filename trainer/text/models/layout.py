"""Lay prompts and completions out for one forward pass: as one packed row, or as padded rows.

For a packed row, a transformers model hands each layer's tensors to the layout's `Attention`.

There is no setting for the padding side. Masks and positions come from each row's length, so no result
depends on it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from more_itertools import flatten
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from trainer.engine.hardware import to_device
from trainer.text.kernels.packed import Span, TiledAttention
from trainer.text.kernels.types import Attention, LayerAttentionConfig
from trainer.text.types import Group

PACKED_ATTENTION = "rlk_planned"  # its name among transformers' attention implementations
PADDED_ATTENTION = "rlk_padded"  # transformers' SDPA, as the simple engine decodes with it


@dataclass(frozen=True)
class Layout:
    """The inputs of one forward pass, and the positions whose outputs are needed."""

    inputs: dict[str, Any]  # the model's keyword arguments
    predicting: Tensor  # [N] for each completion token, the flat position whose output predicts it
    spans: Sequence[Span] = ()  # the flat positions of each sequence
    ids: Sequence[int] = ()  # at the flat positions


def pack(
    groups: Sequence[Group],
    device: torch.device,
    attention: Callable[[Sequence[Span], torch.device], Attention] | None = None,
) -> Layout:
    """Lay the groups out as one packed row. `attention` gets its spans, and defaults to `TiledAttention`."""
    ids: list[int] = []
    spans: list[Span] = []
    predicting: list[int] = []

    def add(tokens: Sequence[int], prefix: range = range(0)) -> range:
        spans.append(Span(range(len(ids), len(ids) + len(tokens)), prefix))
        ids.extend(tokens)
        return spans[-1].own

    for group in groups:
        fed = [completion[:-1] for completion in group.completions]  # nothing is predicted from a last token
        if len(fed) == 1:
            predicting += add([*group.prompt.ids, *fed[0]])[len(group.prompt.ids) - 1 :]
            continue
        prompt = add(group.prompt.ids)
        for tokens in fed:
            predicting += [prompt[-1], *add(tokens, prompt)]
    positions = [position for span in spans for position in range(len(span.prefix), span.keys)]
    spans = [span for span in spans if span.own]
    inputs = {
        "input_ids": to_device(torch.tensor([ids]), device),
        "position_ids": to_device(torch.tensor([positions]), device),
        "attention": (attention or TiledAttention)(spans, device),
    }
    return Layout(inputs, to_device(torch.tensor(predicting), device), spans, ids)


def copies_in_pack(groups: Sequence[Group]) -> list[int]:
    """Return, for each position of the row that `pack` makes, the number of sequences that share it."""
    copies: list[int] = []
    for group in groups:
        copies += [len(group.completions)] * len(group.prompt.ids)
        copies += [1] * sum(len(completion) - 1 for completion in group.completions)
    return copies


def pad(groups: Sequence[Group], device: torch.device, *, with_positions: bool = False) -> Layout:
    """Lay the groups out with a padded row for each completion, which has its own copy of the prompt."""
    pairs = [(group.prompt.ids, completion) for group in groups for completion in group.completions]
    rows = [[*prompt, *completion[:-1]] for prompt, completion in pairs]
    width = max(map(len, rows))
    ids, real = right_padded(rows, width, device)
    predicting = [
        number * width + position
        for number, (prompt, _) in enumerate(pairs)
        for position in range(len(prompt) - 1, len(rows[number]))
    ]
    inputs = {"input_ids": ids, "attention_mask": real.long()}
    inputs |= {"position_ids": real.cumsum(1) - 1} if with_positions else {}  # padding repeats a row's last
    spans = [Span(range(n * width, n * width + len(row)), range(0)) for n, row in enumerate(rows)]
    flat = list(flatten(row + [0] * (width - len(row)) for row in rows))
    return Layout(inputs, torch.tensor(predicting, device=device), spans, flat)


def choose_rope_by_row(model: Any) -> bool:
    """Have LongRoPE choose its factors by each row's length, and return whether the model has it.

    transformers takes the long factors for a whole pass if any of its rows is long.
    """
    rotaries = [each for each in model.modules() if getattr(each, "rope_type", None) == "longrope"]
    for each in rotaries:
        each.forward = partial(_rope_by_row, each)
    return bool(rotaries)


def _rope_by_row(rotary: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
    is_long = (
        position_ids.amax(1, keepdim=True)
        >= rotary.config.rope_parameters["original_max_position_embeddings"]
    )
    long, short = (type(rotary).forward(rotary, x, each) for each in (position_ids, position_ids * ~is_long))
    return tuple(torch.where(is_long[..., None], *pair) for pair in zip(long, short, strict=True))


def right_padded(rows: Sequence[Sequence[int]], width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the rows as [B, width] ids, and a mask that is True at the real tokens."""
    ids = torch.tensor([list(row) + [0] * (width - len(row)) for row in rows], device=device)
    lengths = torch.tensor([len(row) for row in rows], device=device)
    return ids, torch.arange(width, device=device) < lengths[:, None]


def scored_flags(groups: Sequence[Group]) -> Tensor | None:
    """Return a flag for each completion token that says whether it is predicted, or None if all are."""
    if all(group.scored is None for group in groups):
        return None
    return torch.tensor([flag for group in groups for flags in group.flags() for flag in flags])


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


def _mask_without_a_read(*given: Any, **options: Any) -> Tensor | None:
    """Build SDPA's mask for a decode step without first asking the device whether it could be left out."""
    if options["q_length"] > 1:
        return sdpa_mask(*given, **options)
    padding: Tensor = options["attention_mask"]
    if options["mask_function"] is causal_mask_function and padding.shape[1] == options["kv_length"]:
        return padding[:, None, None]  # the one new token sees all that is not padding
    return sdpa_mask(*given, **options | {"allow_is_causal_skip": False})


AttentionInterface.register(PADDED_ATTENTION, sdpa_attention_forward)
AttentionMaskInterface.register(PADDED_ATTENTION, _mask_without_a_read)
