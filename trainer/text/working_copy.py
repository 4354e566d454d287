"""A bf16 copy of a model to compute with, tied to the fp32 weights that are trained.

Autocast would convert every weight again for each decoded token. The copy is converted once a step, and
hands each gradient over to its fp32 weight as soon as it is made.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from trainer.text import cpu_attention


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

    def hand_over(self, working: Tensor) -> None:
        assert working.grad is not None
        if self.master.grad is None:
            self.master.grad = torch.zeros_like(self.master)
        for total, part in _in_pieces(self.master.grad, working.grad):
            total.add_(part)
        working.grad = None


class WorkingCopy:
    def __init__(self, master: Any, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._links: list[_Link] = []
        # Buffers are copied as they are: rotary frequencies must stay in fp32.
        self.module = copy.deepcopy(
            master, {id(weight): self._link(weight) for weight in master.parameters()}
        )
        if master.config.model_type == "gpt2":
            self._tune_gpt2(master)
        is_fused = master.config._attn_implementation == "sdpa"
        if master.device.type == "cpu" and is_fused and not master.config.is_encoder_decoder:
            self.module.set_attn_implementation(cpu_attention.NAME)
        self.refresh(frozen_too=True)

    @torch.no_grad()
    def refresh(self, *, frozen_too: bool) -> None:
        for link in self._links:
            if frozen_too or link.master.requires_grad:
                link.refresh()

    def _link(self, master: nn.Parameter, *, centred: bool = False) -> nn.Parameter:
        working = nn.Parameter(torch.empty_like(master, dtype=self._dtype), master.requires_grad)
        link = _Link(master, working, centred)
        if master.requires_grad:
            working.register_post_accumulate_grad_hook(link.hand_over)
        self._links.append(link)
        return working

    def _tune_gpt2(self, master: Any) -> None:
        for parent in list(self.module.modules()):
            for name, child in parent.named_children():
                if isinstance(child, NewGELUActivation):
                    setattr(parent, name, nn.GELU(approximate="tanh"))  # the same function in one kernel
        # GPT-2's logits lie near -100, where bf16 is coarse. Taking the mean row from the head moves them
        # to 0 and changes neither the softmax nor, as its gradient sums to 0 over the rows, the gradient.
        if (head := master.get_output_embeddings()) is not None:
            self.module.get_output_embeddings().weight = self._link(head.weight, centred=True)


def _in_pieces(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Arithmetic across two types makes a temporary on a CPU; pieces keep it inside the cache."""
    if first.is_cuda or first.ndim < 2:
        return iter([(first, second)])
    rows = max(1, 2**18 // first[0].numel())
    return zip(first.split(rows), second.split(rows), strict=True)
