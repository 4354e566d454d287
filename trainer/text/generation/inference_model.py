"""The policy as the paged engine runs it: adapters merged, projections joined, weights that never move."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from trainer.engine.distributed.sharding import full_tensors, is_sharded
from trainer.errors import RlkError
from trainer.text.generation.experts import DecodingExperts
from trainer.text.generation.kv_cache import CacheShape
from trainer.text.kernels import Kernels
from trainer.text.kernels.types import Attention, LayerAttentionConfig
from trainer.text.models.cpu import prepack
from trainer.text.models.head import LmHead
from trainer.text.models.language_model import LanguageModel
from trainer.text.models.layout import PACKED_ATTENTION
from trainer.text.models.llama import JOINED_PROJECTIONS, LlamaTrunk, has_llama_blocks
from trainer.text.models.lora import adapted_weights, merged_name
from trainer.text.models.mixed_precision import fuse_gelu, without_weights
from trainer.text.models.parts import text_attention
from trainer.text.models.routing import follows_routes, route_shape
from trainer.text.models.vision import inputs_for


@dataclass(frozen=True)
class _Copy:
    """A weight that must be copied from the policy: its own, or its own and a LoRA adapter's A and B."""

    target: Tensor
    sources: Sequence[Tensor]
    scale: float = 1.0
    is_transposed: bool = False  # GPT-2 stores its matrices so, and gpt-oss its experts

    def fill(self, base: Tensor, *adapter: Tensor) -> None:
        if not adapter:
            self.target.copy_(base)
            return
        a, b = adapter
        if base.ndim == 3:  # peft keeps the experts' A as [E * r, in], and their B as [out, r * E]
            a, b = a.unflatten(0, (len(base), -1)), b.unflatten(1, (-1, len(base))).permute(2, 0, 1)
        add = torch.baddbmm if base.ndim == 3 else torch.addmm
        add(base, *((a.mT, b.mT) if self.is_transposed else (b, a)), alpha=self.scale, out=self.target)


class InferenceModel:
    """A second module over the policy's weights. It shares those that it can use as they are.

    Llama and its relatives run in rlk's own blocks. Any other model runs in transformers' modules, with only
    its attention replaced.
    """

    def __init__(self, policy: LanguageModel, kernels: Kernels, *, records_routes: bool = False) -> None:
        self.device, self.dtype = policy.device, policy.execution.dtype
        self._buffers: list[tuple[Tensor, int]] = []
        self._copies: list[_Copy] = []
        self.module = module = without_weights(policy.skeleton).to(self.device)
        self._stock_attention = module.config._attn_implementation
        self.images = policy.images
        self._attend_with(PACKED_ATTENTION)
        fuse_gelu(module)
        self._adopt(policy.compute_weights())
        self._prepacked = prepack(module, fp32_too=True)
        self._trunk = LlamaTrunk(module, kernels) if has_llama_blocks(module) else self._transformers_trunk
        self.head, self.experts = LmHead(module), DecodingExperts(module)
        self.expert_count = follows_routes(module) if records_routes else 0
        self.route_shape = route_shape(module.config) if self.expert_count else None

    def hidden(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Return the [N, H] states that the head reads, for N tokens at their positions."""
        return self._trunk(ids, positions, attention)

    def hidden_and_routes(
        self, ids: Tensor, positions: Tensor, attention: Attention
    ) -> tuple[Tensor, Tensor]:
        """Return the `hidden` states of a mixture of experts, and the [N, blocks, top_k] that it chose."""
        assert self.route_shape
        routes = torch.full((1, len(ids), *self.route_shape), -1, dtype=torch.int16, device=self.device)
        return self._transformers_trunk(ids, positions, attention, routes=routes), routes[0]

    @torch.no_grad()
    def sync(self) -> None:
        """Copy the policy's present weights into place. With a sharded policy, every rank must."""
        for buffer, size in self._buffers:
            if not buffer.untyped_storage().nbytes():
                buffer.untyped_storage().resize_(size)
        sources = full_tensors(each.detach().to(self.dtype) for copy in self._copies for each in copy.sources)
        for copy in self._copies:
            copy.fill(*islice(sources, len(copy.sources)))
        for layer in self._prepacked:
            layer.forget()

    def release(self) -> None:
        """Free the copies until the next `sync`, after which they have other addresses."""
        for buffer, _ in self._buffers:
            buffer.untyped_storage().resize_(0)
        for layer in self._prepacked:
            layer.forget()

    @cached_property
    @torch.no_grad()
    def cache_shape(self) -> CacheShape:
        """The shape of the model's KV cache, found by running one token through it."""
        probe, zero = _ShapeProbe(), torch.zeros(1, dtype=torch.long, device=self.device)
        self.hidden(zero, zero, probe)
        if len(probe.shapes) != 1:
            raise RlkError("its keys and values do not all have one shape")
        key_heads, head_dim = probe.shapes.pop()
        return CacheShape(probe.layers, key_heads, head_dim, self.dtype, math.prod(self.route_shape or [0]))

    @torch.no_grad()
    def plain_logits(self, ids: Sequence[int], **pixels: Any) -> Tensor:
        """Return one sequence's [T, V] logits as transformers alone computes them, to check the engine by."""
        self._attend_with(self._stock_attention)
        try:
            inputs = inputs_for(self.module, pixels | {"input_ids": torch.tensor([ids])})
            return self.module(**inputs, use_cache=False).logits[0]
        finally:
            self._attend_with(PACKED_ATTENTION)

    def _attend_with(self, implementation: str) -> None:
        self.module.set_attn_implementation(text_attention(self.module.config, implementation))

    def _transformers_trunk(
        self, ids: Tensor, positions: Tensor, attention: Attention, **more: Tensor
    ) -> Tensor:
        inputs = {"input_ids": ids[None], "position_ids": positions[None], "attention": attention}
        return self.module.base_model(**inputs, **more, use_cache=False).last_hidden_state[0]

    def _adopt(self, weights: dict[str, Tensor]) -> None:
        """Give the module its weights, and note how to bring each copy up to date."""
        adapted, unmerged = adapted_weights(self.module), weights
        for name, layer in adapted.values():
            self.module.set_submodule(merged_name(name), layer.get_base_layer())
        weights = {merged_name(name): weight for name, weight in weights.items()}
        targets = self._join(weights) if has_llama_blocks(self.module) else {}
        tied: dict[int, Tensor] = {}
        for name, _ in list(self.module.named_parameters(remove_duplicate=False)):
            if name not in weights:  # a joined matrix
                continue
            (owner, _, kind), source = name.rpartition("."), weights[name]
            wrapper, layer = adapted.get(name, (owner, None))
            if id(source) in tied:
                target = tied[id(source)]
            elif name in targets or layer or is_sharded(source):
                target = tied[id(source)] = targets[name] if name in targets else self._allocate(source.shape)
                self._copies.append(_copy_of(target, source, layer, wrapper, unmerged))
            else:
                target = source.detach()
            setattr(self.module.get_submodule(owner), kind, nn.Parameter(target, requires_grad=False))

    def _join(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Add the joined projections to each block, and return the slices that their parts go into."""
        slices: dict[str, Tensor] = {}
        for number in range(len(self.module.base_model.layers)):
            block = f"{self.module.base_model_prefix}.layers.{number}"
            for name, parts in JOINED_PROJECTIONS.items():
                joined = nn.Linear(1, 1, bias=False, device="meta")
                for kind in ("weight", "bias"):
                    names = [f"{block}.{part}.{kind}" for part in parts]
                    if names[0] in weights:
                        rows = [len(weights[each]) for each in names]
                        buffer = self._allocate((sum(rows), *weights[names[0]].shape[1:]))
                        setattr(joined, kind, nn.Parameter(buffer, requires_grad=False))
                        slices |= zip(names, buffer.split(rows), strict=True)
                self.module.set_submodule(f"{block}.{name}", joined)
        return slices

    def _allocate(self, shape: Sequence[int]) -> Tensor:
        buffer = torch.empty(shape, dtype=self.dtype, device=self.device)
        self._buffers.append((buffer, buffer.nbytes))
        return buffer


def _copy_of(target: Tensor, source: Tensor, adapted: Any, owner: str, weights: dict[str, Tensor]) -> _Copy:
    if adapted is None:
        return _Copy(target, [source])
    (adapter,) = adapted.active_adapters
    matrices = [weights[f"{owner}.lora_{side}.{adapter}.weight"] for side in "AB"]
    is_transposed = adapted.fan_in_fan_out or getattr(adapted.get_base_layer(), "is_transposed", False)
    return _Copy(target, [source, *matrices], adapted.scaling[adapter], is_transposed)


class _ShapeProbe:
    def __init__(self) -> None:
        self.layers, self.shapes = 0, set[tuple[int, ...]]()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_config: LayerAttentionConfig) -> Tensor:
        self.layers = max(self.layers, layer_config.layer + 1)
        self.shapes |= {tuple(key.shape[1:]), tuple(value.shape[1:])}
        return query.new_zeros(*query.shape[:2], value.shape[-1])
