"""Write the policy's weights for a vLLM server to read: an adapter, or the whole model."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from trainer.engine.distributed.sharding import full_tensors
from trainer.text.models.export import convert
from trainer.text.models.lora import adapted_weights
from trainer.text.models.mixed_precision import has_a_centred_head
from trainer.text.models.multimodal import is_multimodal
from trainer.text.models.trainable import TrainableModel


def fits_an_adapter(policy: TrainableModel) -> bool:
    """Say whether an adapter holds all that changes, in layers that vLLM adapts: not GPT-2's, nor experts."""
    is_a_product = policy.lora and policy.lora.is_a_product
    if not is_a_product or policy.adapter_config is None or is_multimodal(policy.master.config):
        return False
    layers = (layer for _, layer in adapted_weights(policy.master).values())
    return all(isinstance(layer.get_base_layer(), nn.Linear) for layer in layers)


def write_adapter(policy: TrainableModel, folder: Path | None) -> None:
    """Write the adapter as peft does. Every rank calls this, and all but one with no folder."""
    state = policy.state_dict()
    named = zip(state, full_tensors(state.values()), strict=True)
    tensors = {f"base_model.model.{name.replace('.default.', '.')}": each.cpu() for name, each in named}
    if folder:
        config = copy.deepcopy(policy.adapter_config)
        config.target_modules = sorted({name.split(".")[-3] for name in tensors})
        config.save_pretrained(folder)
        save_file(tensors, folder / "adapter_model.safetensors")


def write_whole(
    policy: TrainableModel, tokenizer: Any, folder: Path | None, *, with_adapters: bool = True
) -> None:
    """Write the model as it computes. Every rank calls this, and all but one with no folder."""
    policy.gather_export()
    if folder is None:
        return
    dtype = policy.execution.dtype
    is_centred = has_a_centred_head(policy.master) and dtype != torch.float32
    model = policy.merged(torch.float32 if is_centred else dtype, with_adapters=with_adapters)
    # The head is written apart even if it is tied, since vLLM on a CPU reloads a tied one wrongly.
    head = model.get_output_embeddings()
    weight = head.weight.detach()
    head.weight = nn.Parameter(weight - weight.mean(0) if is_centred else weight.clone())
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    convert(model, dtype)
    model.generation_config = type(model.generation_config)()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
