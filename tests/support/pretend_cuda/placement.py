"""A mark on each storage says where it pretends to lie, so a view is always where its base is."""

import weakref

import torch

CPU, GPU = "cpu", "cuda"
# torch's C++ code makes some tensors, such as a gradient of zeros, without telling for which device.
EITHER = "either"

# Within this context tensors tell the truth, which is that all of them are on the CPU.
unpatched = torch._C.DisableTorchFunction

_on_the_gpu = weakref.WeakValueDictionary()


def tensors_in(*values):
    """Return the tensors among some values, however deep in lists, tuples and dicts."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
        elif isinstance(value, dict):
            found += tensors_in(*value.values())
    return found


def storage_of(tensor):
    """Return the storage of a tensor or of a DTensor's shard, or None if it has no memory, as on `meta`."""
    with unpatched():
        tensor = getattr(tensor, "_local_tensor", tensor)
        is_dense = tensor.is_cpu and tensor.layout == torch.strided and not hasattr(tensor, "fake_mode")
        return tensor.untyped_storage() if is_dense and torch._C._has_storage(tensor) else None


def place_of(tensor):
    """Return `CPU`, `GPU` or `EITHER`, or None for a tensor that has no memory."""
    storage = storage_of(tensor)
    return None if storage is None else getattr(storage, "place", CPU)


def put(value, place):
    """Mark all the tensors in a value as lying in a place, and return the value."""
    for storage in map(storage_of, tensors_in(value)):
        if storage is not None:
            storage.place = place
            if place == GPU:
                _on_the_gpu[id(storage)] = storage
    return value


def pin(tensor):
    """Mark a CPU tensor as page-locked, and return it."""
    storage_of(tensor).page_locked = True
    return tensor


def is_pinned(tensor):
    """Return whether a tensor is page-locked, so that a copy of it need not wait for the GPU."""
    return hasattr(storage_of(tensor), "page_locked")


def allocated_bytes():
    """Return the size of all the storages that are alive on the GPU."""
    return sum(storage.nbytes() for storage in list(_on_the_gpu.values()) if storage.place == GPU)
