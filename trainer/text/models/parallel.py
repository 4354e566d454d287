"""Split a model's passes by their tokens, and a mixture's experts, among several ranks."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from trainer.engine.distributed.context_parallel import ContextGroup
from trainer.text.kernels.types import Attention, LayerAttentionConfig
from trainer.text.models.routing import mixtures_of

_DISPATCH = "ep_dispatch_experts"  # transformers' style for experts to which the tokens travel


class UlyssesAttention:
    """Attention over a packed row of which each rank holds a slice (Jacobs et al., 2023).

    The ranks trade their slices of all heads for the whole row of some heads, and back again. So the row's
    own `attention` runs unchanged, with its shared prompts and its windows.
    """

    def __init__(self, attention: Attention, group: ContextGroup, tokens: int) -> None:
        self._attention, self._group, self._tokens = attention, group, tokens

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_config: LayerAttentionConfig) -> Tensor:
        """Attend with this rank's queries [N / ranks, heads, D], keys and values."""
        group = self._group
        if (copies := group.size // math.gcd(group.size, key.shape[1])) > 1:  # a rank needs whole key heads
            key, value = (each[:, :, None].expand(-1, -1, copies, -1).flatten(1, 2) for each in (key, value))
        query, key, value = map(self._whole_row, (query, key, value))
        attended = group.padded(self._attention.attend(query, key, value, layer_config))
        return group.all_to_all(attended.unflatten(0, (group.size, -1))).transpose(0, 1).flatten(1, 2)

    def _whole_row(self, own: Tensor) -> Tensor:
        by_rank = own.unflatten(1, (self._group.size, -1)).transpose(0, 1)
        return self._group.all_to_all(by_rank).flatten(0, 1)[: self._tokens]


def own_inputs(inputs: Mapping[str, Any], group: ContextGroup) -> dict[str, Any]:
    """Return a model's arguments for this rank's slice of a packed row. Attention never sees the padding."""
    paddings = {"input_ids": 0, "position_ids": 0, "routes": -1}
    own = {
        name: group.own_slice(inputs[name][0], each)[None]
        for name, each in paddings.items()
        if name in inputs
    }
    attention = UlyssesAttention(inputs["attention"], group, inputs["input_ids"].shape[1])
    return {**inputs, **own, "attention": attention}


def why_passes_stay_whole(model: Any, ranks: int, *, packed: bool) -> str | None:
    """Return why this many ranks cannot share a model's passes, or None if they can."""
    if not packed:
        return "it does not train on packed rows"
    if any(hasattr(each, "linear_attn") for each in model.modules()):
        return "it has recurrent layers"
    heads = model.config.get_text_config().num_attention_heads
    return f"{ranks} does not divide its {heads} attention heads" if heads % ranks else None


def why_experts_stay_whole(model: Any, ranks: int) -> str | None:
    """Return why a model's experts cannot be split among this many ranks, or None if they can."""
    plan, mixtures = model.config.get_text_config().base_model_ep_plan or {}, mixtures_of(model).values()
    if not mixtures or _DISPATCH not in plan.values():
        return "transformers has no plan to split its experts"
    if any(hasattr(each.experts, "get_base_layer") for each in mixtures):
        return "its experts have adapters"
    count = next(iter(mixtures)).experts.num_experts
    return f"{ranks} does not divide its {count} experts" if count % ranks else None


def split_experts(experts: nn.Module, mesh: DeviceMesh) -> None:
    """Leave each rank some of a layer's experts, to which transformers then sends the tokens."""
    from transformers.distributed.expert_parallel import apply_expert_parallelism

    plan = {name: "grouped_gemm" for name, _ in experts.named_parameters()} | {"": _DISPATCH}
    apply_expert_parallelism(experts, mesh["expert"], mesh["tensor"], plan, "all_to_all")
