"""A mixture's experts in a decode step whose rows must round alike whatever the other rows hold.

An expert usually multiplies just the tokens that chose it, so its batch follows from all the rows. Here every
expert multiplies every row, and each row keeps the results of its own. The shapes are then fixed, and nothing
is read back, so any GPU can record the step. Up to a few hundred rows, a GPU mostly reads weights either way.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer.text.models.routing import mixtures_of


class DecodingExperts:
    """This lets a model's experts compute densely. `can_be_dense` also holds for a model that has none."""

    def __init__(self, model: Any) -> None:
        experts, self._is_dense = [each.experts for each in mixtures_of(model).values()], False
        names = (name for name, _ in model.named_parameters())
        has_any = any(word in name for name in names for word in ("expert", "moe", "router"))
        self.can_be_dense = not has_any or (bool(experts) and not experts[0].has_post_expert_norm)
        for each in experts if self.can_be_dense else ():
            each.forward = partial(self._forward, each, each.forward)

    @contextmanager
    def dense(self, is_wanted: bool) -> Iterator[None]:
        """Within this, every expert multiplies every row, if that `is_wanted`."""
        self._is_dense = is_wanted
        try:
            yield
        finally:
            self._is_dense = False

    def _forward(self, experts: Any, usual: Callable[..., Tensor], *args: Tensor, **kwargs: Tensor) -> Tensor:
        return dense_experts(experts, *args, *kwargs.values()) if self._is_dense else usual(*args, **kwargs)


def dense_experts(experts: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Return the [N, H] weighted sum of each row's `chosen` [N, top_k] experts."""

    def project(name: str, inputs: Tensor) -> Tensor:
        matrix = getattr(experts, name)
        found = inputs @ (matrix if experts.is_transposed else matrix.mT)
        return found + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else found

    inner = project("gate_up_proj" if experts.has_gate else "up_proj", x.expand(experts.num_experts, -1, -1))
    inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    own = project("down_proj", inner).transpose(0, 1).take_along_dim(chosen[..., None], 1)  # [N, top_k, H]
    return (own.float() * weights[..., None]).sum(1).to(x.dtype)


def has_a_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether torch multiplies each expert's tokens without reading their counts on the host."""
    is_a_gpu = device.type == "cuda"
    return is_a_gpu and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)
