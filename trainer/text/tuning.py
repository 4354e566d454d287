"""A model in training: all of it, its top blocks, LoRA adapters, or adapters in its top blocks."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from trainer.errors import InputError, suggest
from trainer.text.decoding import Output
from trainer.text.layout import Group
from trainer.text.model import LanguageModel
from trainer.text.settings import LoraSettings, TextModelSettings

ADAPTER_FOLDER = "adapter"


class TunedModel(LanguageModel):
    def __init__(
        self,
        master: Any,
        dtype: torch.dtype,
        settings: TextModelSettings,
        *,
        shares_prefix: bool,
        prepare: Callable[[Any], None] | None = None,
    ) -> None:
        """`prepare` may freeze more of the fp32 model. That does not change what a checkpoint holds."""
        count = settings.trainable_layers
        trained = master if count is None else _top_blocks(master, count)
        # peft's wrapper; the adapters themselves sit inside the model.
        self._adapted = _with_adapters(master, trained, settings.lora) if settings.lora else None
        if count is not None and not settings.lora:
            master.requires_grad_(False)
            trained.requires_grad_(True)
        self._saved = {name: weight for name, weight in master.named_parameters() if weight.requires_grad}
        if prepare:
            prepare(master)
        super().__init__(master, dtype, shares_prefix=shares_prefix)
        if settings.gradient_checkpointing:
            _recompute_blocks(self.module)

    def state_dict(self) -> Mapping[str, Tensor]:
        """What is frozen comes from the job's model again."""
        return {name: weight.detach() for name, weight in self._saved.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if strangers := state.keys() - self._saved.keys():
            raise KeyError(f"{min(strangers)} is not trained")
        for name, weight in self.state_dict().items():
            if weight.shape != state[name].shape:
                raise KeyError(f"{name} has another shape")
            weight.copy_(state[name])
        self.refresh(frozen_too=True)

    def as_it_started(self) -> LanguageModel | None:
        """The starting model at no cost in memory, if there are adapters to switch off."""
        return _WithoutAdapters(self) if self._adapted else None

    def save(self, folder: Path) -> None:
        """As a plain model. Adapters are merged into its weights, and also saved apart."""
        if not self._adapted:
            self.master.save_pretrained(folder)
            return
        self._adapted.save_pretrained(folder / ADAPTER_FOLDER, save_embedding_layers=False)
        # Merged on the CPU, since a GPU may have no room for a second copy.
        on_cpu = {
            id(weight): nn.Parameter(weight.detach().to("cpu", copy=True), weight.requires_grad)
            for weight in self.master.parameters()
        }
        copy.deepcopy(self._adapted, on_cpu).merge_and_unload().save_pretrained(folder)


class _WithoutAdapters(LanguageModel):
    """For scoring only. New adapters add exactly 0, so this is the model that training started from."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model.module, torch.float32, shares_prefix=model.shares_prefix)
        self._layers = [layer for layer in model.module.modules() if hasattr(layer, "lora_A")]

    @torch.no_grad()
    def predict(self, groups: Sequence[Group], *, logits: bool = True, packed: bool = False) -> Output:
        for layer in self._layers:
            layer.enable_adapters(False)
        try:
            return super().predict(groups, logits=logits, packed=packed)
        finally:
            for layer in self._layers:
                layer.enable_adapters(True)


def _blocks(stack: nn.Module) -> nn.ModuleList:
    # The list of blocks goes by many names, but is always the one that holds the most weights.
    lists = (module for module in stack.modules() if isinstance(module, nn.ModuleList))
    return max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()))


def _top_blocks(master: Any, count: int) -> nn.Module:
    blocks = _blocks(master.get_decoder() if master.config.is_encoder_decoder else master)
    if count > len(blocks):
        raise InputError(f"model.trainable_layers is {count}, but the model has {len(blocks)} blocks")
    return blocks[len(blocks) - count :]


def _recompute_blocks(model: Any) -> None:
    """Keep only each block's input for the backward pass. transformers' own switch needs dropout on."""

    def forward(block: nn.Module, *arguments: Any, **options: Any) -> Any:
        plain = partial(type(block).forward, block, **options)
        return (
            checkpoint(plain, *arguments, use_reentrant=False)
            if torch.is_grad_enabled()
            else plain(*arguments)
        )

    for stack in (model.get_encoder(), model.get_decoder()) if model.config.is_encoder_decoder else (model,):
        for block in _blocks(stack):
            block.forward = partial(forward, block)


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
