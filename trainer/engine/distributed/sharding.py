"""Shard models with FSDP2, and move between a sharded tensor and the whole one."""

import ctypes
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeGuard, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import wait_tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.functional import pad

from trainer.engine.distributed.ranks import Ranks

T = TypeVar("T")
_MESSAGE = 2**24
_M_MMAP_THRESHOLD, _M_MMAP_MAX = -3, -4  # from malloc.h
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}
_CHUNK = {"cpu": 2**18, "cuda": 2**26}


class Shards:
    """The device mesh over which FSDP shards a run's models.

    Each `size` consecutive ranks share one copy. With several copies, FSDP's traffic stays among those ranks,
    and the optimiser sums each shard's gradient over its `replicas` once for each update.
    In an `exact` run, FSDP only gathers weights, and an `IntegerSum` takes the gradients before it can.
    """

    def __init__(self, ranks: Ranks, size: int | None = None, *, exact: bool = False) -> None:
        self.ranks, self.size, self._exact = ranks, size or ranks.world_size, exact
        self.mesh = ranks.device_mesh(dp_replicate=-1, dp_shard=self.size)
        self.group, self._mesh = self.mesh.get_group("dp_shard"), self.mesh["dp_shard"]
        self.replicas = self.mesh.get_group("dp_replicate") if self.size < ranks.world_size else None
        if ranks.device.type == "cpu":
            _return_large_blocks()
        self.whole_copies: dict[object, nn.Module] = {}  # of the models that have decoded since the last pass
        self.expert_mesh: DeviceMesh | None = None
        self._models: list[Mapping[str, Tensor]] = []
        self._is_alone = False  # whether this is rank 0 within `run_on_main`

    def split_experts(self, degree: int) -> None:
        """Set `expert_mesh`, in which `degree` neighbours hold different experts, and FSDP shards those."""
        sizes = {"expert_shard": self.size // degree, "expert": degree}
        self.expert_mesh = self.ranks.device_mesh(dp_replicate=-1, **sizes, tensor=1)

    def shard(
        self,
        module: nn.Module,
        dtype: torch.dtype | None = None,
        *,
        stays_gathered: bool = False,
        has_split_experts: bool = False,
    ) -> None:
        """Shard a module, after the blocks that it holds. Gradients are summed, and in fp32."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        own = [name for name, weight in module.named_parameters() if not is_sharded(weight)]
        mesh = self.expert_mesh["expert_shard"] if has_split_experts and self.expert_mesh else self._mesh
        unit: Any = fully_shard(module, mesh=mesh, reshard_after_forward=not stays_gathered, mp_policy=policy)
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        if self._exact:
            module.register_forward_pre_hook(
                partial(_divert_gradients, {name: module.get_parameter(name) for name in own})
            )

    def register(self, weights: Mapping[str, Tensor]) -> int:
        """Note a sharded model's weights, and return the number by which `gather` knows the model."""
        self._models.append(weights)
        return len(self._models) - 1

    def gather(self, model: int, names: Sequence[str], dtype: torch.dtype) -> list[Tensor]:
        """Return some of a model's weights whole. Every rank must call this, or be in `run_on_main`."""
        if self._is_alone:
            self.ranks.gather((model, names, dtype))
        return list(full_tensors(rounded(self._models[model][name], dtype) for name in names))

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Do as `Ranks.run_on_main` does, while the other ranks send the weights that `work` gathers."""
        result = None
        if self.ranks.is_main:
            self._is_alone = True
            try:
                result = work()
            finally:
                self._is_alone = False
            self.ranks.gather(None)
        else:
            while request := self.ranks.gather(None)[0]:
                self.gather(*request)
        found: T = self.ranks.gather(result)[0]  # type: ignore[assignment]
        return found


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return an fp32 weight's value in `dtype`, and that of a weight in 16 bits as it is."""
    return weight.detach().to(dtype if weight.dtype == torch.float32 else weight.dtype)


def _divert_gradients(masters: Mapping[str, Tensor], module: nn.Module, inputs: object) -> None:
    """Have a unit's gathered weights, which exist from its first pass on, hand their gradients over."""
    for name, master in masters.items():
        if hasattr(master, "add_gradient"):
            gathered: Any = module.get_parameter(name)
            if gathered.requires_grad and not hasattr(gathered, "master"):
                gathered.master = master
                gathered.register_post_accumulate_grad_hook(partial(take_gradient, master))


def take_gradient(master: Any, computing: Tensor) -> None:
    """Move the gradient of a weight that has computed into the `IntegerSum` of the one that is trained."""
    gradient, computing.grad = computing.grad, None
    master.add_gradient(gradient)


def _return_large_blocks() -> None:
    """Have glibc give freed tensors back to the kernel, which the supervisor turns off for speed.

    FSDP's messages otherwise fragment the heap until a rank holds more than it would without sharding.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_MMAP_MAX, 2**16), (_M_MMAP_THRESHOLD, 2**20)):
            ctypes.CDLL(None).mallopt(option, value)


def is_sharded(tensor: Tensor) -> bool:
    """Return whether each rank holds only some rows of the tensor."""
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a tensor, which shares its memory, or an unsharded tensor itself."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def full_tensors(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield each tensor unsharded, in order. Every rank must take them all.

    `DTensor.full_tensor` sends a message for each tensor, hundreds for a model; here small ones share one.
    """
    waiting: list[Tensor] = []
    size = 0
    for tensor in tensors:
        waiting.append(tensor)
        if (size := size + tensor.numel()) >= _MESSAGE:
            yield from _gathered(waiting)
            waiting, size = [], 0
    yield from _gathered(waiting)


def _gathered(tensors: list[Tensor]) -> list[Tensor]:
    tensors = [wait_tensor(each.full_tensor()) if _has_split_experts(each) else each for each in tensors]
    spread = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
    if not spread:
        return tensors
    mesh, sizes = spread[0].device_mesh, [_rows_of(each) * each.shape[1:].numel() for each in spread]
    # The last ranks may hold fewer rows than the others.
    own = [
        pad(local(each).flatten(), (0, size - local(each).numel()))
        for each, size in zip(spread, sizes, strict=True)
    ]
    joined = torch.cat(own)  # in the widest of their types
    message = joined.new_empty(mesh.size(), sum(sizes))
    dist.all_gather(list(message), joined, group=mesh.get_group())
    parts = iter(message.split(sizes, dim=1))
    return [
        next(parts).flatten()[: each.numel()].view(each.shape).to(each.dtype) if is_sharded(each) else each
        for each in tensors
    ]


def _has_split_experts(tensor: Tensor) -> TypeGuard[DTensor]:
    return isinstance(tensor, DTensor) and tensor.device_mesh.mesh_dim_names == ("expert_shard", "expert")


def _rows_of(tensor: DTensor) -> int:
    return -(-len(tensor) // tensor.device_mesh.size())


def shard_count(tensor: Tensor) -> int:
    """Return the number of ranks over which a tensor's rows are spread."""
    return tensor.device_mesh.size() if isinstance(tensor, DTensor) else 1


def first_row(tensor: Tensor) -> int:
    """Return the number of the first row that this rank holds of a tensor."""
    if not isinstance(tensor, DTensor):
        return 0
    if _has_split_experts(tensor):  # whole experts go to a rank's neighbours, and FSDP then cuts each one's
        (shards, degree), (shard, place) = tensor.device_mesh.shape, tensor.device_mesh.get_coordinate() or ()
        own = len(tensor) // degree
        return place * own + min(own, shard * -(-own // shards))
    if tensor.placements != (Shard(0),):
        raise NotImplementedError(f"a checkpoint holds shards of rows, and not {tensor.placements}")
    (chunk,) = tensor.__create_chunk_list__()  # as torch's own checkpoints ask for a shard's place
    return int(chunk.offsets[0])


def from_local(like: Tensor, part: Tensor) -> Tensor:
    """Wrap this rank's shard as a tensor that is sharded as `like` is. It is the inverse of `local`."""
    if not isinstance(like, DTensor):
        return part
    return DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def local_shard(like: Tensor, tensor: Tensor) -> Tensor:
    """Return the rows of a full tensor that this rank holds when it is sharded as `like` is.

    The result is a view. `distribute_tensor` would first copy the full tensor to the device.
    """
    if isinstance(tensor, DTensor) or not isinstance(like, DTensor):
        return local(tensor)
    return tensor[first_row(like) :][: len(local(like))]


def checksum(tensors: Iterable[Tensor], ranks: Ranks) -> int:
    """Return the sum of x^2 over the bits x of every entry, modulo 2^32. Every rank must call this.

    A plain sum would miss two roundings in opposite directions. It is computed where the tensors lie.
    """
    sums = [torch.zeros((), dtype=torch.int32, device=ranks.device)]
    for tensor in tensors:
        if ranks.rank < shard_count(tensor):  # the other ranks hold copies
            bits = local(tensor).detach().flatten().view(_INTEGERS[tensor.element_size()]).int()
            parts = bits.split(_CHUNK[bits.device.type])
            sums += [(part * part).sum(dtype=torch.int32).to(ranks.device) for part in parts]
    return sum(ranks.gather(int(torch.stack(sums).sum()))) % 2**32
