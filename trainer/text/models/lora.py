"""Put LoRA adapters, or those of one of its relatives, on a model's linear layers and on its experts."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from trainer.errors import InputError, suggest
from trainer.text.config.model import LoraSettings

# transformers stacks a block's experts into 3-D weights. Checkpoints and recipes name them as layers.
_EXPERT_LAYERS = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


def with_adapters(master: Any, trained: nn.Module, settings: LoraSettings, *, experts: bool) -> Any:
    """Adapt the layers within `trained`, in place, and return peft's wrapper of the model."""
    import peft  # it takes seconds to import

    within = set(trained.modules()) - {master.get_output_embeddings()}
    modules = {name: module for name, module in master.named_modules() if module in within}
    layers = {name: module for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D)}
    stacks = expert_weights(modules.items()) if experts else []
    names = _matching([*layers, *stacks], settings.target_modules)
    linear, stacked = [name for name in names if name in layers], [name for name in names if name in stacks]
    variant, is_transposed = settings.variant, isinstance(layers.get(names[0]), Conv1D)
    if stacked and not settings.is_a_product:
        raise InputError(f"model.lora.variant: {variant} cannot adapt experts; set model.lora_experts=false")
    if variant == "ia3":
        # IA3 scales what goes into a feed-forward layer, and what comes out of any other.
        endings = peft.utils.TRANSFORMERS_MODELS_TO_IA3_FEEDFORWARD_MODULES_MAPPING.get(
            master.config.model_type, ["down_proj"]
        )
        feedforward = [name for name in linear if name.endswith(tuple(endings))]
        config: Any = peft.IA3Config(
            target_modules=linear, feedforward_modules=feedforward, fan_in_fan_out=is_transposed
        )
    elif variant in ("loha", "lokr"):
        if is_transposed:
            raise InputError(f"model.lora.variant: peft has no {variant} for GPT-2's transposed layers")
        kind: Any = peft.LoHaConfig if variant == "loha" else peft.LoKrConfig
        config = kind(r=settings.r, alpha=settings.alpha, target_modules=linear)
    else:
        config = peft.LoraConfig(
            r=settings.r,
            lora_alpha=settings.alpha,
            target_modules=linear,
            target_parameters=stacked or None,
            fan_in_fan_out=is_transposed,
            use_rslora=variant == "rslora",
            use_dora=variant == "dora",
        )
    return peft.get_peft_model(master, config).eval()


def expert_weights(modules: Iterable[tuple[str, nn.Module]]) -> list[str]:
    """Return the names of the weights in these modules that hold a matrix for each expert."""
    return [
        f"{name}.{kind}"
        for name, module in modules
        for kind, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and "expert" in f"{name} {type(module).__name__}".lower()
    ]


def adapted_weights(model: nn.Module) -> dict[str, tuple[str, Any]]:
    """Return the name and the peft layer of each adapter, by the name that its weight has once merged."""
    return {
        f"{merged_name(name)}.{getattr(layer, 'parameter_name', 'weight')}": (name, layer)
        for name, layer in model.named_modules()
        if hasattr(layer, "adapter_layer_names")
    }


def merged_name(name: str) -> str:
    """Return the name that a module or a weight has without peft's wrappers, which may be nested."""
    return name.replace(".base_layer", "")


def name_targets_in_full(adapted: Any) -> None:
    """Make peft's configuration list each target by its whole name.

    peft shortens the list to endings such as `up_proj`, which on loading match experts and towers too.
    """
    config, found = adapted.active_peft_config, adapted_weights(adapted.get_base_model())
    stacks = sorted(name for name, (_, layer) in found.items() if hasattr(layer, "parameter_name"))
    config.target_modules = sorted(name.removesuffix(".weight") for name in found if name not in stacks)
    if stacks:
        config.target_parameters = stacks


def _matching(names: list[str], endings: list[str] | str | None) -> list[str]:
    """Return the names with one of the endings. Unlike peft, refuse an ending that matches nothing."""
    if not isinstance(endings, list):
        return names
    matched = set()
    for ending in endings:
        found = {
            name for name in names if any(f".{each}".endswith(f".{ending}") for each in _spellings(name))
        }
        if not found:
            remedy = suggest(ending, {name.rpartition(".")[2] for name in names})
            raise InputError(f"model.lora.target_modules: no linear layer is called '{ending}'; {remedy}")
        matched |= found
    return sorted(matched)


def _spellings(name: str) -> list[str]:
    owner, _, kind = name.rpartition(".")
    if not owner.endswith(".experts"):
        return [name]
    return [name, owner, *(f"{owner}.{other}" for other in _EXPERT_LAYERS.get(kind, ()))]
