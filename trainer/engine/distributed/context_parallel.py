"""The ranks that share the tokens of each pass, and the exchanges between them, which have gradients.

All of them compute the pass's loss, from per-token values that they have gathered. Only the first one's
counts: the others take it as padding, times zero, and get their part of its gradient from the exchanges. So a
loss needs no knowledge of the split, and a weight that every rank applies to all tokens is counted once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed import _functional_collectives as collectives

from trainer.engine.distributed.ranks import Ranks


class ContextGroup:
    """The `size` consecutive ranks that share this rank's passes, among which it has the number `rank`."""

    def __init__(self, ranks: Ranks, size: int) -> None:
        self.size, self.rank = size, ranks.rank % size
        self._group = ranks.device_mesh(dp=-1, context=size).get_group("context")
        self.is_sharing = False  # whether all of them are in the same pass just now

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """Within this, the ranks take the same passes, and models split them. Elsewhere each is by itself."""
        self.is_sharing = True
        try:
            yield
        finally:
            self.is_sharing = False

    def padded(self, row: Tensor, value: int = 0) -> Tensor:
        """Return [N, ...] with further rows of `value`, so that the ranks' slices are equally long."""
        missing = -len(row) % self.size
        return torch.cat([row, row.new_full((missing, *row.shape[1:]), value)]) if missing else row

    def own_slice(self, row: Tensor, padding: int = 0) -> Tensor:
        """Return this rank's consecutive slice of [N, ...]."""
        return self.padded(row, padding).chunk(self.size)[self.rank]

    def gather(self, own: Tensor) -> Tensor:
        """Join the ranks' equally large tensors along their first dimension."""
        return collectives.wait_tensor(collectives.all_gather_single(own.contiguous(), 0, self._group))

    def all_to_all(self, parts: Tensor) -> Tensor:
        """Send each rank its entry of [size, ...], and return what each has sent to this one."""
        return collectives.wait_tensor(
            collectives.all_to_all_single(parts.contiguous(), None, None, self._group)
        )

    def map_rows(self, function: Callable[[range], Tensor], count: int) -> Tensor:
        """Return `function(range(count))`, which is [..., count], with each rank computing some rows."""
        each = -(-count // self.size)
        # The last ranks repeat some earlier rows, so that none is idle and all have the same backward pass.
        starts = [min(rank * each, count - each) for rank in range(self.size)]
        found = self.gather(function(range(starts[self.rank], starts[self.rank] + each))[None])
        return torch.cat([found[rank][..., rank * each - start :] for rank, start in enumerate(starts)], -1)
