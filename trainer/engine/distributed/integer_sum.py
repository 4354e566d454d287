"""Sum a gradient over passes and ranks in fixed point, for `train.exact`.

Floats round at every addition, so their sum depends on which rank took which pass and on the network's
topology. Integers add alike in any order. So each weight's gradient is taken from autograd as soon as a pass
has made it, and added to an int64 total in units of 2^-44.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from trainer.engine.distributed.ranks import Ranks
from trainer.engine.distributed.sharding import Shards, is_sharded, local, take_gradient
from trainer.errors import RlkError

UNIT = 2.0**-44
LIMIT = 2**63 * UNIT
SMALLEST = 2**8 * UNIT  # a gradient with no larger entry keeps under 8 bits, which is less than bf16 does
# Temporaries of this many numbers stay in a CPU's cache. A GPU pays for each launch.
_CHUNK = {"cpu": 2**17, "cuda": 2**25}


class IntegerSum:
    """This collects the gradient of some weights, whose own `grad` stays None. Sharded ones must come last.

    `gradient` is the sum as one fp32 vector, from `finish` until `clear`. It shares the totals' memory.
    """

    def __init__(self, weights: Mapping[str, Tensor], ranks: Ranks, shards: Shards | None = None) -> None:
        self._ranks, self._shards, self._chunk = ranks, shards, _CHUNK[ranks.device.type]
        sizes = [local(weight).numel() for weight in weights.values()]
        self._totals = torch.zeros(sum(sizes), dtype=torch.int64, device=ranks.device)
        self._unsharded = sum(weight.numel() for weight in weights.values() if not is_sharded(weight))
        self.gradient = self._totals.view(torch.float32)[: sum(sizes)]
        self._ranges: list[tuple[str, Tensor]] = []  # the least and the greatest entry of each addition
        self._scattered: list[str] = []
        for (name, weight), total in zip(weights.items(), self._totals.split(sizes), strict=True):
            add = self._scatter if is_sharded(weight) else self._add
            weight.add_gradient = partial(add, name, total)  # type: ignore[attr-defined]
            if not is_sharded(weight):
                weight.register_post_accumulate_grad_hook(partial(take_gradient, weight))

    def finish(self, step: int) -> float:
        """Sum over the ranks into `gradient`, and return the largest entry that any one pass has had.

        Every rank raises the same error if an entry was not finite, or if a total may have wrapped.
        """
        largest = self._check(step)
        self._ranks.sum_(self._totals[: self._unsharded])
        if self._shards and self._shards.replicas:
            self._ranks.sum_(self._totals[self._unsharded :], self._shards.replicas)
        # A chunk of floats lands on integers that have been read already.
        for floats, integers in zip(*(each.split(self._chunk) for each in (self.gradient, self._totals))):  # noqa: B905
            torch.mul(integers.float(), UNIT, out=floats)
        return largest

    def clear(self) -> None:
        """Forget all that was added."""
        self._totals.zero_()
        self._ranges, self._scattered = [], []

    def _add(self, name: str, total: Tensor, gradient: Tensor) -> None:
        if gradient.is_sparse:  # some rows of an embedding
            gradient = gradient.float().coalesce()
            rows = self._watched(name, gradient.values())
            total.view(gradient.shape).index_add_(0, gradient.indices()[0], _in_units(rows))
            return
        # Cutting by rows needs no copy of a gradient that is transposed in memory.
        gradient = torch.atleast_1d(self._watched(name, gradient))
        rows_at_once = max(1, self._chunk // gradient[0].numel())
        for own, part in zip(*(each.split(rows_at_once) for each in (total.view_as(gradient), gradient))):  # noqa: B905
            own += _in_units(part)

    def _scatter(self, name: str, total: Tensor, gradient: Tensor) -> None:
        """Add a whole weight's gradient on each rank that shares the weight to every one's shard."""
        assert self._shards is not None
        size, group = self._shards.size, self._shards.group
        self._scattered.append(name)
        flat = self._watched(name, gradient).flatten()
        if missing := -len(gradient) % size * gradient[0].numel():  # the last ranks may hold fewer rows
            flat = pad(flat, (0, missing))
        by_rank, width = flat.view(size, -1), max(1, self._chunk // size)
        for start in range(0, by_rank.shape[1], width):
            sent, own = _in_units(by_rank[:, start : start + width]), total[start : start + width]
            received = sent.new_empty(sent.shape[1])
            dist.reduce_scatter(received, list(sent), group=group)
            own += received[: len(own)]

    def _watched(self, name: str, gradient: Tensor) -> Tensor:
        self._ranges.append((name, torch.stack(torch.aminmax(gradient)).float()))
        return gradient

    def _check(self, step: int) -> float:
        names, ranges = [name for name, _ in self._ranges], [each for _, each in self._ranges]
        peaks = torch.stack(ranges).abs().amax(1).tolist() if ranges else []
        if self._shards:
            orders = self._ranks.gather(self._scattered)
            if any(each != orders[0] for each in orders):
                raise RlkError(
                    f"step {step}: the ranks' passes reached the model's weights in different orders, so "
                    "train.exact cannot shard this model; set train.sharding to none"
                )
        return _largest_in_range(self._ranks.concatenate(list(zip(names, peaks, strict=True))), step)


def _in_units(gradient: Tensor) -> Tensor:
    """Return values as integers in the sum's units, rounded towards zero.

    The scale is a power of two, so it is exact in any type of float.
    """
    return (gradient * (1 / UNIT)).long()


def _largest_in_range(peaks: Sequence[tuple[str, float]], step: int) -> float:
    """Return the largest of the passes' peaks, or raise if those of a weight cannot be added in an int64."""
    if broken := sorted(name for name, peak in peaks if not math.isfinite(peak)):
        raise RlkError(
            f"step {step}: the gradient of {broken[0]} is not finite, so the weights were left as they are. "
            "Lower optimizer.lr, check the rewards, or set train.precision to fp32."
        )
    bounds = Counter[str]()
    for name, peak in sorted(peaks):
        bounds[name] += math.ceil(peak)
    for name, bound in bounds.most_common(1):
        if bound >= LIMIT:
            raise RlkError(
                f"step {step}: overflow in the gradient of {name}, whose entries may add up to {bound:.3g}. "
                f"train.exact holds less than {LIMIT:.0f}, so the weights were left as they are. Scale the "
                "rewards or the loss down, or lower optimizer.lr."
            )
    return max((peak for _, peak in peaks), default=0.0)


def underflow(largest: float, step: int) -> str:
    """Describe a gradient whose largest entry is below `SMALLEST`."""
    return (
        f"step {step}: underflow in the gradient, whose largest entry is {largest:.2g} while train.exact "
        f"counts in units of {UNIT:.2g}"
    )


def squared_norm_of_shards(shard: Tensor, shards: Shards) -> float:
    """Return the squared norm of a vector of which each rank holds a part, however it is cut."""
    ranks = shards.ranks
    if not (largest := max(ranks.gather(shard.abs().max().item() if len(shard) else 0.0))):
        return 0.0
    scale = 2.0**40 / largest**2  # so that 2^22 squares fit in an int64
    sums = [part.double().square_().mul_(scale).round_().long().sum() for part in shard.split(2**22)]
    return sum(ranks.gather(sum(torch.stack(sums).tolist()))[: shards.size]) / scale
