"""rlk's own blocks for the models that are built as Llama is: Llama, Mistral, Qwen2 and Qwen3.

They use transformers' layers for their weights, and join the operations between those layers.
"""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from trainer.text.kernels import Kernels
from trainer.text.kernels.types import Attention, LayerAttentionConfig

# The projections of a block that read the same input, by the name that they have as one matrix.
JOINED_PROJECTIONS = {
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
}
_CLASSES = {
    f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}Model"
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3")
}


def has_llama_blocks(model: Any) -> bool:
    """Say whether the model is of one of transformers' own four classes, and not a variant of them."""
    trunk = type(model.base_model)
    return f"{trunk.__module__}.{trunk.__name__}" in _CLASSES and model.config.hidden_act == "silu"


class LlamaTrunk:
    """The model up to its head, for inference, in ten kernels a block. Its projections must be joined."""

    def __init__(self, model: Any, kernels: Kernels) -> None:
        self._trunk, self._kernels, config = model.base_model, kernels, model.config
        self._heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self._attention_configs = [_attention_config(block.self_attn) for block in self._trunk.layers]

    def __call__(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Return the [N, H] hidden states of N tokens."""
        trunk, kernels, residual = self._trunk, self._kernels, None
        x = trunk.embed_tokens(ids)
        cos, sin = (each[0] for each in trunk.rotary_emb(x, positions[None]))
        for block, attention_config in zip(trunk.layers, self._attention_configs, strict=True):
            layer, mlp = block.self_attn, block.mlp
            x, residual = self._norm(block.input_layernorm, x, residual)
            query, key, value = layer.qkv_proj(x).view(len(x), -1, layer.head_dim).split(self._heads, 1)
            if hasattr(layer, "q_norm"):
                query, key = self._norm(layer.q_norm, query)[0], self._norm(layer.k_norm, key)[0]
            query, key = kernels.rope(query, key, cos, sin)
            x = layer.o_proj(attention.attend(query, key, value, attention_config).flatten(1))
            x, residual = self._norm(block.post_attention_layernorm, x, residual)
            x = mlp.down_proj(kernels.silu_mul(*mlp.gate_up_proj(x).chunk(2, 1)))
        return self._norm(trunk.norm, x, residual)[0]

    def _norm(self, norm: Any, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._kernels.add_rms_norm(x, residual, norm.weight, norm.variance_epsilon)


def fuse_llama_layers(model: Any, kernels: Kernels) -> None:
    """Make a model that trains on packed rows use `kernels`. The plain ones save time too.

    Its projections are still called as modules, so adapters, FSDP and recomputation go on working.
    """
    for module in model.modules():
        if hasattr(module, "variance_epsilon"):
            module.forward = partial(_norm_forward, module)
    for block in model.base_model.layers:
        block.self_attn.forward = partial(_attention_forward, block.self_attn, kernels)
        block.mlp.forward = partial(_mlp_forward, block.mlp, kernels)


def _norm_forward(norm: Any, x: Tensor) -> Tensor:
    return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)  # fused on a GPU


def _attention_forward(
    layer: Any,
    kernels: Kernels,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    *,
    attention: Attention | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    if attention is None:  # the simple engine decodes padded rows
        return type(layer).forward(layer, hidden_states, position_embeddings, **rest)
    x, (cos, sin) = hidden_states.squeeze(0), position_embeddings
    projections = (layer.q_proj, layer.k_proj, layer.v_proj)
    query, key, value = (each(x).view(len(x), -1, layer.head_dim) for each in projections)
    if hasattr(layer, "q_norm"):
        query, key = layer.q_norm(query), layer.k_norm(key)
    query, key = kernels.rope(query, key, cos[0], sin[0])
    return layer.o_proj(attention.attend(query, key, value, _attention_config(layer)).flatten(1))[None], None


def _mlp_forward(mlp: Any, kernels: Kernels, x: Tensor) -> Tensor:
    rows = x.flatten(0, 1)
    return mlp.down_proj(kernels.silu_mul(mlp.gate_proj(rows), mlp.up_proj(rows))).view_as(x)


def _attention_config(layer: Any) -> LayerAttentionConfig:
    # Qwen's layers each have a window, Mistral has one for all, and Llama has none.
    holder = layer.config if layer.config.model_type == "mistral" else layer
    return LayerAttentionConfig(layer.layer_idx, layer.scaling, getattr(holder, "sliding_window", None), None)
