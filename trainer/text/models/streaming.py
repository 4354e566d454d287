"""Turn a model in training into the tensors of a transformers checkpoint, one block at a time."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from more_itertools import map_reduce
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from trainer.engine.checkpoint.state import chunks_of, file_header
from trainer.text.models.mixed_precision import copy_of
from trainer.text.models.stored import block_of

# transformers cuts its files at this size. With another, a rerun would not have the same `weights_sha256`.
FILE_BYTES = 50 * 10**9
# This returns the whole values of some weights of a model on the meta device, in a type and on a device.
ReadWeights = Callable[[Sequence[Tensor], torch.dtype, torch.device], Mapping[Tensor, Tensor]]


class WeightStream:
    """A model's weights as `save_pretrained` would store them, with its adapters merged.

    `model` is the plain transformers model that they belong to. Those of its weights that lie on the meta
    device are read when their block's turn comes, and any others are taken as they are.
    """

    def __init__(self, with_adapters: Any, read: ReadWeights) -> None:
        self.model, self._read = copy_of(with_adapters, lambda weight: weight), read
        self._adapter_of: dict[Tensor, Any] = {}  # the outermost peft layer around a weight
        for name, layer in list(self.model.named_modules()):
            own = list(layer.get_base_layer().parameters()) if hasattr(layer, "adapter_layer_names") else []
            if own and own[0] not in self._adapter_of:
                self._adapter_of |= dict.fromkeys(own, layer)
                self.model.set_submodule(name, layer.get_base_layer())

    def tensors(
        self, dtype: torch.dtype, device: torch.device, *, with_adapters: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor with its stored name. It may share memory with a weight that is in training."""
        held = self._state()
        for block in map_reduce(held, block_of).values():
            weights = {name: held[name] for name in block if isinstance(held[name], nn.Parameter)}
            found = {name: held[name].to(device) for name in block if name not in weights}
            found |= self._values(weights, dtype, device, with_adapters)
            found = revert_weight_conversion(self.model, found)
            for name in list(found):
                yield name, found.pop(name).contiguous()

    def layout(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return what `tensors` yields, but on the meta device. This reads no weight."""
        blank = {}
        for name, each in self._state().items():
            own = saved_dtype(self.model, name, dtype) if isinstance(each, nn.Parameter) else each.dtype
            blank[name] = torch.empty(each.shape, dtype=own, device="meta")
        return {name: each.clone() for name, each in revert_weight_conversion(self.model, blank).items()}

    def _state(self) -> dict[str, Tensor]:
        """Return the weights and buffers that transformers saves, a tied weight under one of its names."""
        model, held = self.model, self.model.state_dict(keep_vars=True)
        names = remove_tied_weights_from_state_dict(model.state_dict(), model)
        return {name: held[name] for name in names if name not in (model._keys_to_ignore_on_save or ())}

    @torch.no_grad()
    def _values(
        self, weights: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device, with_adapters: bool
    ) -> dict[str, Tensor]:
        """Return the values of one block's weights. Adapters are merged in fp32 whatever `dtype` is."""
        types = {name: saved_dtype(self.model, name, dtype) for name in weights}
        adapted = (self._adapter_of.get(each) for each in weights.values() if with_adapters)
        layers = [each for each in dict.fromkeys(adapted) if each is not None]
        wanted = dict.fromkeys([*weights.values(), *(each for own in layers for each in own.parameters())])
        exact = torch.float32 if layers or torch.float32 in types.values() else dtype
        values = {each: each.detach() for each in wanted if not each.is_meta}
        values |= self._read([each for each in wanted if each.is_meta], exact, device)
        for layer in layers:
            values |= _merged(layer, values)
        return {name: values.pop(weight).to(device, types[name]) for name, weight in weights.items()}


def _merged(layer: Any, values: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """Return the weights of the layer under a peft layer, with its adapters added as peft adds them."""
    filled = copy_of(layer, lambda weight: nn.Parameter(values[weight].clone(), requires_grad=False))
    while hasattr(filled, "adapter_layer_names"):  # experts have a layer for each of their matrices
        filled.merge()
        filled = filled.base_layer
    merged = (each.detach() for each in filled.parameters())
    return dict(zip(layer.get_base_layer().parameters(), merged, strict=True))


def saved_dtype(model: Any, name: str, dtype: torch.dtype) -> torch.dtype:
    """Return `dtype`, or fp32 for a weight that transformers would load in fp32 anyway."""
    exact = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return torch.float32 if any(part in name for part in exact) else dtype


def write_weights(layout: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write the files that `save_pretrained` would, putting each tensor in its place as it comes.

    `layout` has the name, shape and type of every tensor.
    """
    split = split_torch_state_dict_into_shards(dict(layout), max_shard_size=FILE_BYTES)
    places: dict[str, tuple[BinaryIO, int]] = {}
    with ExitStack() as files:
        for file_name, names in split.filename_to_tensors.items():
            header, starts = file_header({name: layout[name] for name in names}, {"format": "pt"})
            file: BinaryIO = files.enter_context((folder / file_name).open("wb"))
            file.write(header)
            places |= {name: (file, start) for name, start in starts.items()}
        for name, tensor in tensors:
            assert (tensor.shape, tensor.dtype) == (layout[name].shape, layout[name].dtype), name
            file, start = places.pop(name)
            file.seek(start)
            file.writelines(chunks_of(tensor))
    assert not places, f"{min(places)} was not written"
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))
