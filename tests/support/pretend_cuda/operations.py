"""Check each of torch's operations as its CUDA form would, and put its results where its inputs are."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.pretend_cuda import collectives, graphs
from tests.support.pretend_cuda.graphs import wait_for_gpu
from tests.support.pretend_cuda.log import counts, refuse
from tests.support.pretend_cuda.placement import (
    CPU,
    EITHER,
    GPU,
    is_pinned,
    place_of,
    put,
    storage_of,
    tensors_in,
    unpatched,
)

# The host needs a value from the device for each of these, be it only the size of the result.
_READ_BACK = {
    *("_local_scalar_dense", "equal", "allclose"),
    *("nonzero", "masked_select", "bincount", "_unique2", "unique_dim", "unique_consecutive"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm"}
# CUDA has only forms with atomics of these, for floating-point numbers.
_NOT_DETERMINISTIC = {
    *("histc", "put_", "nll_loss2d_forward", "grid_sampler_2d_backward", "_adaptive_avg_pool2d_backward"),
    *("reflection_pad1d_backward", "upsample_bicubic2d_backward", "upsample_linear1d_backward"),
}
# `module.to(device)` swaps a parameter's data with these, so their tensors may be on different devices.
_REBINDING = {"set_", "_has_compatible_shallow_copy_type"}


class Operations(TorchDispatchMode):
    """This mode sees every operation, also those of a backward pass and those that C++ code calls."""

    # Where an operation without inputs puts its result. The `Functions` mode knows, from `device=`.
    default_place = EITHER

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(each.__name__ in ("DTensor", "AsyncCollectiveTensor") for each in types):
            return NotImplemented  # it comes back as operations on the tensors inside
        with unpatched():
            return self._run(operation, args, kwargs or {})

    def _run(self, operation, args, kwargs):
        name, inputs = operation.overloadpacket.__name__, tensors_in(args, kwargs)
        places = set(map(place_of, inputs))
        place = next((each for each in (GPU, EITHER, CPU) if each in places), Operations.default_place)
        if getattr(kwargs.get("device"), "type", None) == GPU:
            kwargs["device"], place = torch.device(CPU), GPU
        written = _written(operation, args, kwargs)
        if operation.namespace == "_c10d_functional" and isinstance(args[-1], str):
            collectives.check_functional(name, args)
        if GPU in places and operation.namespace != "c10d" and name not in _REBINDING:
            counts["operations"] += 1
            _check_devices(name, args, inputs, written)
            _check_support(name, inputs, kwargs)
        work = _histc if name == "histc" else operation
        capture = graphs.state.capture if place != CPU else None
        if capture and written and torch.Tag.inplace_view not in operation.tags:
            capture.add(work, args, kwargs)
            # A graph's own memory is written now too, since a later operation may index by it.
            return work(*args, **kwargs) if capture.owns(written) else _unwritten_result(operation, written)
        result = work(*args, **kwargs)
        known = {id(storage_of(each)) for each in inputs}
        allocated = [each for each in tensors_in(result) if id(storage_of(each)) not in known]
        put([allocated, [each for each in written if place_of(each) == EITHER]], place)
        if capture and allocated:
            capture.add(work, args, kwargs, allocated)
        return result


def _written(operation, args, kwargs):
    schema = operation._schema
    if not schema.is_mutable:
        return []
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    return tensors_in([given.get(each.name) for each in schema.arguments if each.is_write])


def _unwritten_result(operation, written):
    """Return what an operation that works in place returns, without running it."""
    count = len(operation._schema.returns)
    return None if count == 0 else written[0] if count == 1 else tuple(written)


def _check_devices(name, args, inputs, written):
    """Refuse CPU tensors beside CUDA ones, except in copies, as indices, and as scalars that are read."""
    on_the_host = [each for each in inputs if place_of(each) == CPU]
    if name == "copy_" and on_the_host:
        is_asynchronous = is_pinned(on_the_host[0]) and args[2:] == (True,)
        if graphs.state.capture or not is_asynchronous:
            wait_for_gpu(f"a copy {'to' if place_of(args[0]) == CPU else 'from'} the CPU")
    elif name in _INDEXING and place_of(args[0]) != CPU:
        if any(place_of(each) == CPU or each.dtype == torch.bool for each in tensors_in(args[1])):
            wait_for_gpu("indexing with a mask or a CPU tensor")
        if any(place_of(each) == CPU and each.ndim for each in tensors_in(args[2:])):
            refuse(f"{name} mixes devices")
    elif any(each.ndim for each in on_the_host) or CPU in map(place_of, written):
        refuse(f"{name} mixes devices")


def _check_support(name, inputs, kwargs):
    """Refuse what CUDA has no kernel for, and count what makes the host wait."""
    if name in _READ_BACK or (name == "repeat_interleave" and "output_size" not in kwargs):
        wait_for_gpu(name)
    if name in _PRODUCTS and not inputs[0].is_floating_point():
        refuse(f"CUDA has no {name} of integers")
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    if name in _NOT_DETERMINISTIC and is_deterministic and inputs[0].is_floating_point():
        refuse(f"CUDA has no deterministic {name}")


def _histc(values, *args, **kwargs):
    """Count integers too, which only CUDA's `histc` does. Mixtures of experts rely on it."""
    counted = values if values.is_floating_point() else values.float()
    return torch.histc(counted, *args, **kwargs).to(values.dtype)
