"""Gloo plays NCCL, and a group that was asked for as NCCL takes only the tensors that NCCL takes."""

import weakref

import torch
import torch.distributed.distributed_c10d as c10d

from tests.support.pretend_cuda.log import counts, refuse
from tests.support.pretend_cuda.placement import CPU, place_of, tensors_in

_new_group = c10d._new_process_group_helper
_nccl_groups = weakref.WeakSet()


def install():
    """Have every process group that asks for NCCL made with Gloo."""
    c10d._new_process_group_helper = _new_group_over_gloo


def is_collective(function):
    """Return whether a function that a torch function mode sees is one of `torch.distributed`."""
    return getattr(function, "__module__", None) == c10d.__name__


def check(name, args, kwargs):
    """Count a collective call, and refuse it if its group is NCCL's and its tensors are not for NCCL."""
    is_nccl = (kwargs.get("group") or c10d._get_default_group()) in _nccl_groups
    counts["nccl calls" if is_nccl else "gloo calls"] += 1
    for tensor in tensors_in(args, kwargs) if is_nccl else ():
        if place_of(tensor) == CPU:
            refuse(f"NCCL's {name} is given a CPU tensor")
        if tensor.dtype == torch.int16:
            refuse(f"NCCL's {name} is given int16, which it has no type for")


def check_functional(name, args):
    """Do as `check` does for one of torch's functional collectives, whose last argument names its group."""
    group = c10d._resolve_process_group(args[-1])
    counts["nccl exchanges"] += group in _nccl_groups and name == "all_to_all_single"
    check(name, args, {"group": group})


def _new_group_over_gloo(size, rank, members, backend, *args, **kwargs):
    group, store = _new_group(size, rank, members, str(backend).replace("nccl", "gloo"), *args, **kwargs)
    if "nccl" in backend and group in c10d._world.pg_map:
        _nccl_groups.add(group)
        c10d._world.pg_map[group] = backend, store  # `get_backend` reads this, and new groups inherit it
    return group, store
