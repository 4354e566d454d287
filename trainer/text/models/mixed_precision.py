"""The copy of a model that computes, tied to the fp32 weights that are trained.

In fp32 it shares those weights. In bf16, autocast would convert every weight again for each decoded token;
the copy is converted once a step, and adds each gradient to its fp32 weight as soon as it is made.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from trainer.engine.distributed.sharding import rounded, take_gradient
from trainer.text.models.cpu import prepack
from trainer.text.models.layout import PACKED_ATTENTION

T = TypeVar("T")


def copy_of(model: Any, weight_for: Callable[[nn.Parameter], nn.Parameter], *, packed: bool = False) -> Any:
    """Copy a model, with `weight_for(weight)` for each weight. With `packed` it attends over packed rows.

    Buffers are copied as they are, since rotary frequencies must stay in fp32.
    """
    made = copy.deepcopy(model, {id(weight): weight_for(weight) for weight in model.parameters()})
    if packed:
        made.set_attn_implementation(PACKED_ATTENTION)
    return made


def without_weights(model: Any) -> Any:
    """Return a copy of the model's structure and buffers, whose weights are empty."""
    return copy_of(model, lambda _: nn.Parameter(torch.empty(0), requires_grad=False))


def has_a_centred_head(master: Any) -> bool:
    """Say whether the model's head computes, in 16 bits, with its mean row taken away."""
    return bool(master.config.model_type == "gpt2")


def held_rounded(master: Any, constants: Collection[nn.Parameter]) -> set[nn.Parameter]:
    """Return the constant weights that need no fp32 value. GPT-2's head does, as it is centred from that."""
    is_centred = has_a_centred_head(master)
    return set(constants) - ({master.get_output_embeddings().weight} if is_centred else set())


def fuse_gelu(model: nn.Module) -> None:
    """Replace GPT-2's activation, which is written as eight operations, by the same function in one."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(parent, name, nn.GELU(approximate="tanh"))


@dataclass
class _Link:
    master: nn.Parameter
    working: nn.Parameter
    centred: bool

    def refresh(self) -> None:
        if not self.centred:
            self.working.copy_(self.master)
            return
        mean_row = self.master.mean(0)
        for working, master in _in_pieces(self.working, self.master):
            working.copy_(master - mean_row)

    def accumulate_main_grad(self, working: Tensor) -> None:
        if hasattr(self.master, "add_gradient"):
            return take_gradient(self.master, working)
        gradient, working.grad = working.grad, None
        assert gradient is not None
        if self.master.grad is None:
            self.master.grad = torch.zeros_like(self.master)
        if gradient.is_sparse:
            self.master.grad.index_add_(0, gradient._indices()[0], gradient._values().float())
            return None
        for total, part in _in_pieces(self.master.grad, gradient):
            total.add_(part)


class MixedPrecisionModel:
    """An unsharded model: `master` has the fp32 weights, and `module` computes in the given type."""

    def __init__(
        self, master: Any, dtype: torch.dtype, *, packed: bool, constants: Collection[nn.Parameter] = ()
    ) -> None:
        self.master, self.device, self._dtype = master, master.device, dtype
        self._constants = held_rounded(master, constants)
        self.weights = dict(master.named_parameters())
        self._links: list[_Link] = []
        is_exact = dtype == torch.float32
        self.module = copy_of(master, (lambda weight: weight) if is_exact else self._link, packed=packed)
        if not is_exact:
            self._tune()
        self._prepacked = prepack(self.module)
        self.refresh(frozen_too=True)

    def run(self, work: Callable[[], T]) -> T:
        """Call `work`, which runs the model. Only a sharded model has more to do here."""
        return work()

    def to_decode(self) -> Any:
        """Return the module to decode with, which is the compute copy."""
        return self.module

    def compute_weights(self) -> dict[str, Tensor]:
        """Return the compute copy's weights, a tied weight under each of its names."""
        return dict(self.module.named_parameters(remove_duplicate=False))

    def whole_weights(self, names: Sequence[str], dtype: torch.dtype) -> list[Tensor]:
        """Return some master weights, with those in fp32 rounded to `dtype`."""
        return [rounded(self.weights[name], dtype) for name in names]

    def freeze(self) -> None:
        """Drop the fp32 weights, and keep only the compute copy."""
        if self._dtype != torch.float32:
            self.master, self.weights, self._links = self.module, {}, []

    @torch.no_grad()
    def refresh(self, *, frozen_too: bool) -> None:
        """Copy the trained master weights, or with `frozen_too` all of them, into the compute copy."""
        for link in self._links:
            if frozen_too or link.master.requires_grad:
                link.refresh()
        for each in self._prepacked:
            if frozen_too or any(layer.weight.requires_grad for layer in each.layers):
                each.forget()

    def _link(self, master: nn.Parameter, *, centred: bool = False) -> nn.Parameter:
        if master in self._constants:
            return self._convert(master)
        working = nn.Parameter(torch.empty_like(master, dtype=self._dtype), master.requires_grad)
        self._links.append(_Link(master, working, centred))
        return _with_grad_hook(working, self._links[-1])

    def _convert(self, master: nn.Parameter) -> nn.Parameter:
        """Round a constant weight. Only the export reads its master, which goes to the CPU unless exact."""
        working = master.detach().to(self._dtype)
        if master.dtype != self._dtype:
            master.data = working if torch.equal(working.float(), master) else master.data.cpu()
        return nn.Parameter(working, requires_grad=False)

    def _tune(self) -> None:
        embedding = self.module.get_input_embeddings()
        if (
            isinstance(embedding, nn.Embedding)
            and self.device.type == "cpu"
            and embedding.weight.requires_grad
        ):
            # A pass reads few rows, so their gradient is sparse. A tied head keeps a dense one of its own.
            link = next(link for link in self._links if link.working is embedding.weight)
            alias = nn.Parameter(link.working.data, link.master.requires_grad)
            embedding.weight, embedding.sparse = _with_grad_hook(alias, link), True
        if not has_a_centred_head(self.master):
            return
        fuse_gelu(self.module)
        # GPT-2's logits lie near -100, where bf16 is coarse. Taking the mean row from the head moves them
        # to 0 and changes neither the softmax nor, as its gradient sums to 0 over the rows, the gradient.
        head = self.master.get_output_embeddings()
        self.module.get_output_embeddings().weight = self._link(head.weight, centred=True)


def _with_grad_hook(working: nn.Parameter, link: _Link) -> nn.Parameter:
    if working.requires_grad:
        working.master = link.master  # type: ignore[attr-defined]  # for `GradientBuckets`
        working.register_post_accumulate_grad_hook(link.accumulate_main_grad)
    return working


def _in_pieces(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Split two tensors alike, so that on a CPU the temporary of mixed-type arithmetic stays in the cache."""
    if first.is_cuda or first.ndim < 2:
        return iter([(first, second)])
    rows = max(1, 2**18 // first[0].numel())
    return zip(first.split(rows), second.split(rows), strict=True)
