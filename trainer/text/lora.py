"""Train a part of a model: its top blocks, LoRA adapters, or adapters in its top blocks."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.errors import InputError, suggest
from trainer.text.lora_settings import LoraSettings, TunedModelSettings
from trainer.text.model import LanguageModel

ADAPTER_FOLDER = "adapter"


class Tuning:
    def __init__(self, settings: TunedModelSettings) -> None:
        self._settings = settings
        self._adapted: Any = None  # peft's wrapper; the adapters themselves sit inside the model

    def prepare(self, master: Any) -> None:
        """Change the model in place, so that only what is to be trained requires a gradient."""
        count = self._settings.trainable_layers
        trained = master if count is None else _top_blocks(master, count)
        if self._settings.lora:
            self._adapted = _with_adapters(master, trained, self._settings.lora)
        elif count is not None:
            master.requires_grad_(False)
            trained.requires_grad_(True)

    def export(self, policy: LanguageModel, folder: Path) -> LanguageModel:
        """Save the adapters, if there are any, and return a plain model with them merged into its weights."""
        if self._adapted is None:
            return policy
        self._adapted.save_pretrained(folder / ADAPTER_FOLDER, save_embedding_layers=False)
        merged = copy.deepcopy(self._adapted).merge_and_unload()
        return LanguageModel(merged, torch.float32, shares_prefix=policy.shares_prefix)


class TrainedWeights:
    """A policy's part in a checkpoint. What is frozen comes from the job's model again."""

    def __init__(self, policy: LanguageModel) -> None:
        self._policy = policy

    def state_dict(self) -> dict[str, Tensor]:
        named = self._policy.master.named_parameters()
        return {name: weight.detach() for name, weight in named if weight.requires_grad}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        own = self.state_dict()
        if strangers := state.keys() - own.keys():
            raise KeyError(f"{min(strangers)} is not trained")
        for name, weight in own.items():
            weight.copy_(state[name])
        self._policy.refresh()


def _top_blocks(master: Any, count: int) -> nn.Module:
    decoder = master.get_decoder() if master.config.is_encoder_decoder else master
    # The stack of blocks goes by many names, but is always the list that holds the most weights.
    stacks = (module for module in decoder.modules() if isinstance(module, nn.ModuleList))
    blocks = max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))
    if count > len(blocks):
        raise InputError(f"model.trainable_layers is {count}, but the model has {len(blocks)} blocks")
    return blocks[len(blocks) - count :]


def _with_adapters(master: Any, trained: nn.Module, settings: LoraSettings) -> Any:
    import peft  # it takes seconds to import

    within = set(trained.modules()) - {master.get_output_embeddings()}
    layers = {
        name: module
        for name, module in master.named_modules()
        if module in within and isinstance(module, nn.Linear | Conv1D)
    }
    names = _matching(list(layers), settings.target_modules)
    config = peft.LoraConfig(
        r=settings.r,
        lora_alpha=settings.alpha,
        target_modules=names,
        fan_in_fan_out=isinstance(layers[names[0]], Conv1D),
    )
    return peft.get_peft_model(master, config).eval()


def _matching(names: list[str], endings: list[str] | None) -> list[str]:
    """peft would pass over a misspelt ending as long as another one matches."""
    if endings is None:
        return names
    matched = set()
    for ending in endings:
        found = {name for name in names if f".{name}".endswith(f".{ending}")}
        if not found:
            remedy = suggest(ending, {name.rpartition(".")[2] for name in names})
            raise InputError(f"model.lora.target_modules: no linear layer is called '{ending}'; {remedy}")
        matched |= found
    return sorted(matched)
