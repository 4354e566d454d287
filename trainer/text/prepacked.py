"""Linear layers for bf16 on a CPU, whose weights are kept in the order that oneDNN multiplies them in.

torch reorders a weight for every product. With a decode step's few rows, that is most of the time.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.engine.hardware import choose_precision

# These read the same input, and one wide product is quicker than several narrow ones.
_TOGETHER = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class Prepacked:
    """Takes the place of some layers' `forward`. It packs their weights when they run without gradients."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = layers
        self._packed: Tensor | None = None
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # a layer's input, and its output for that
        for number, layer in enumerate(layers):
            layer.forward = partial(self._forward, number)

    def forget(self) -> None:
        self._packed, self._waiting = None, {}

    def _forward(self, number: int, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or not inputs.numel():
            self.forget()  # activations need the room
            return type(self.layers[number]).forward(self.layers[number], inputs)
        given, output = self._waiting.pop(number, (None, inputs))
        if given is inputs:
            return output
        if self._packed is None:
            self._pack()
        joined: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            inputs, self._packed, self._bias, "none", [], ""
        )
        if len(self.layers) == 1:
            return joined
        outputs = joined.split_with_sizes(self._widths, -1)
        self._waiting = {other: (inputs, output) for other, output in enumerate(outputs) if other != number}
        return outputs[number]

    def _pack(self) -> None:
        weights = [each.weight.T if isinstance(each, Conv1D) else each.weight for each in self.layers]
        biases = [each.bias for each in self.layers]
        self._widths = [len(weight) for weight in weights]
        self._bias = None if biases[0] is None else torch.cat(biases)
        joined = weights[0] if len(weights) == 1 else torch.cat(weights)
        self._packed = torch.ops.mkldnn._reorder_linear_weight(joined.detach())


def prepack(model: Any) -> list[Prepacked]:
    """Does nothing to a model of another type, or on other hardware."""
    layers = {layer: [layer] for layer in model.modules() if _pays(layer)}
    # In an encoder-decoder's cross-attention, the queries have another input.
    for parent in () if model.config.is_encoder_decoder else model.modules():
        for names in _TOGETHER:
            found: list[Any] = [getattr(parent, name, None) for name in names]
            if all(each in layers for each in found) and len({each.bias is None for each in found}) == 1:
                layers[found[0]] = [layers.pop(each)[0] for each in found]
    return [Prepacked(group) for group in layers.values()]


def _pays(layer: Any) -> bool:
    if type(layer) not in (nn.Linear, Conv1D) or not layer.weight.is_cpu:
        return False
    is_native = choose_precision(layer.weight.device) == "bf16" and torch.backends.mkldnn.is_available()
    return bool(is_native and layer.weight.dtype == torch.bfloat16)
