"""Linear layers for a CPU, whose weights are kept in the order that oneDNN multiplies them in.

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
_LEAST_FP32_WEIGHTS = 2**16  # a smaller matrix stays in the cache anyway


class Prepacked:
    """This replaces some linear layers' `forward`, and packs their weights for calls without gradients."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = layers
        self._packed: Tensor | None = None
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # a layer's input, and its output for that
        for number, layer in enumerate(layers):
            layer.forward = partial(self._forward, number)

    def forget(self) -> None:
        """Drop the packed weights. The next call without gradients packs them again."""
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


def prepack(model: Any, *, fp32_too: bool = False) -> list[Prepacked]:
    """Make a model's linear layers pack their weights, where the hardware gains by it.

    In fp32 only the few rows of a decode step gain, so that has to be asked for.
    """
    layers = {layer: [layer] for layer in model.modules() if _pays(layer, fp32_too)}
    # In an encoder-decoder's cross-attention, the queries have another input.
    for parent in () if model.config.is_encoder_decoder else model.modules():
        for names in _TOGETHER:
            found: list[Any] = [getattr(parent, name, None) for name in names]
            if all(each in layers for each in found) and len({each.bias is None for each in found}) == 1:
                layers[found[0]] = [layers.pop(each)[0] for each in found]
    return [Prepacked(group) for group in layers.values()]


def _pays(layer: Any, fp32_too: bool) -> bool:
    if type(layer) not in (nn.Linear, Conv1D) or not layer.weight.is_cpu:
        return False
    if layer.weight.dtype == torch.float32:
        is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        gains = fp32_too and is_x86 and layer.weight.numel() >= _LEAST_FP32_WEIGHTS
    else:
        gains = layer.weight.dtype == torch.bfloat16 and choose_precision(layer.weight.device) == "bf16"
    return bool(gains and torch.backends.mkldnn.is_available())
