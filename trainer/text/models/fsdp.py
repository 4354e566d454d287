"""A language model spread over the ranks by FSDP2. It stands in the place of a `MixedPrecisionModel`.

A pass gathers one block at a time. Decoding gathers the whole model once, into an ordinary copy, so that
the ranks need not keep in step however long their completions are.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn

from trainer.engine.distributed.sharding import Shards, full_tensors
from trainer.text.models.cpu import prepack
from trainer.text.models.layout import choose_rope_by_row
from trainer.text.models.mixed_precision import copy_of
from trainer.text.models.parallel import split_experts, why_experts_stay_whole
from trainer.text.models.parts import all_blocks
from trainer.text.models.routing import mixtures_of

T = TypeVar("T")


class _Root(nn.Module):
    """One entry point for every pass, which FSDP needs since an encoder is called apart from its model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class FsdpModel:
    """A model sharded by FSDP2. Every rank must call `run`, `to_decode` and `whole_weights` in one order."""

    _all: ClassVar[WeakSet["FsdpModel"]] = WeakSet()

    def __init__(
        self,
        master: Any,
        dtype: torch.dtype,
        shards: Shards,
        *,
        packed: bool,
        unread: Mapping[nn.Parameter, torch.dtype] | None = None,
    ) -> None:
        """`master` gives its weights up, and stays as the pattern for full copies.

        The `unread` weights get shards of the given types, which the caller must then fill.
        """
        self.master, self.device, self._dtype = master, shards.ranks.device, dtype
        self.module = copy_of(master, lambda weight: weight, packed=packed)
        self._root = _Root(self.module)
        mesh, blocks, experts = shards.expert_mesh, all_blocks(self.module), {}
        if mesh and not why_experts_stay_whole(master, mesh["expert"].size()):  # a teacher may have none
            experts = {blocks[number]: each.experts for number, each in mixtures_of(self.module).items()}
        for unit in (*blocks, self._root):
            originals = [weight for weight in unit.parameters() if type(weight) is nn.Parameter]
            for weight in originals:
                if unread and weight in unread:
                    weight.data = torch.empty_like(weight, dtype=unread[weight])
            if mesh and unit in experts:
                split_experts(experts[unit], mesh)
                shards.shard(experts[unit], dtype, has_split_experts=True)
            # The root holds the head, which runs after the pass, so the root stays gathered.
            shards.shard(unit, dtype, stays_gathered=unit is self._root)
            for weight in originals:
                weight.data = torch.empty(0)
        self.weights = dict(self.module.named_parameters())
        self._full_copies = shards.whole_copies
        self._shards, self._number = shards, shards.register(self.weights)
        self._all.add(self)

    def run(self, work: Callable[[], T]) -> T:
        """Call `work`, which runs the model, as one FSDP forward pass."""
        self._full_copies.clear()  # of every model, as activations need the room
        result: T = self._root(work)
        return result

    def to_decode(self) -> Any:
        """Return a full copy of the model, gathering it unless that was done since the last pass."""
        if self not in self._full_copies:
            self.refresh(frozen_too=True)
            weights = full_tensors(weight.detach().to(self._dtype) for weight in self.weights.values())
            gathered = {
                id(self.master.get_parameter(name)): nn.Parameter(weight, requires_grad=False)
                for name, weight in zip(self.weights, weights, strict=True)
            }
            copy = copy_of(self.master, lambda pattern: gathered[id(pattern)], packed=False)
            choose_rope_by_row(copy)
            prepack(copy)
            self._full_copies[self] = copy.to(self.device)
        return self._full_copies[self]

    def compute_weights(self) -> dict[str, Tensor]:
        """Return this rank's shards of the weights, a tied weight under each of its names."""
        shards = {self.master.get_parameter(name): weight for name, weight in self.weights.items()}
        return {name: shards[each] for name, each in self.master.named_parameters(remove_duplicate=False)}

    def whole_weights(self, names: Sequence[str], dtype: torch.dtype) -> list[Tensor]:
        """Gather some weights, with those in fp32 rounded to `dtype`."""
        return self._shards.gather(self._number, names, dtype)

    def freeze(self) -> None:
        """Do nothing, since a sharded model holds only its shards anyway."""

    def refresh(self, *, frozen_too: bool) -> None:
        """Drop the gathered weights, so that the next use gathers the present ones."""
        self._full_copies.pop(self, None)
        root: Any = self._root
        root.reshard()

    def drop_gathered(self) -> None:
        """Drop the full copies, embeddings and heads that any model on these shards has left gathered."""
        for model in self._all:
            if model._full_copies is self._full_copies:
                model.refresh(frozen_too=True)
