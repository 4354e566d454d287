"""Save and restore a method's parts, keyed by parameter name. Each rank handles only its own rows.

One rank writes `PART.safetensors`. Several write `PART-00003-of-00008.safetensors`, and any number of ranks
can read either, sharded or not.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from trainer.engine.checkpoint import tensor_files
from trainer.engine.checkpoint.tensor_files import Rows
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.distributed.sharding import first_row, is_sharded, local, shard_count
from trainer.engine.method import Stateful
from trainer.errors import InputError

# By part, and then by key: a whole tensor, or some of its rows.
State = dict[str, dict[str, Tensor | Rows]]


def own_share(parts: Mapping[str, Stateful], ranks: Ranks) -> State:
    """Return the rows that this rank is to write, as views that are good until training goes on.

    Rows that several ranks hold are divided among them, so that all write about as much.
    """
    taken: State = {name: {} for name in parts}
    for name, part in parts.items():
        state = part.state_dict()
        for key in dict.fromkeys(_first_names(state).values()):
            tensor, held = state[key], local(state[key]).detach()
            if ranks.world_size == 1 or tensor.ndim == 0 or len(tensor) == 0:
                taken[name] |= {key: held} if ranks.is_main else {}
                continue
            replica, replicas = ranks.rank // shard_count(tensor), ranks.world_size // shard_count(tensor)
            first, last = (-(-len(held) * each // replicas) for each in (replica, replica + 1))
            if first < last:
                taken[name][key] = Rows(held[first:last], first_row(tensor) + first, len(tensor))
    return taken


def size_of(state: State) -> int:
    """Return the number of bytes in a state's tensors."""
    entries = (each for tensors in state.values() for each in tensors.values())
    return sum((each.tensor if isinstance(each, Rows) else each).nbytes for each in entries)


def copy_to_host(state: State) -> State:
    """Return a copy in the host's memory, which training does not change."""

    def copied(entry: Tensor | Rows) -> Tensor | Rows:
        if isinstance(entry, Rows):
            return replace(entry, tensor=entry.tensor.to("cpu", copy=True))
        return entry.to("cpu", copy=True)

    return {name: {key: copied(each) for key, each in tensors.items()} for name, tensors in state.items()}


def write_share(state: State, folder: Path, rank: int = 0, world_size: int = 1) -> dict[str, str]:
    """Write a rank's file for each part, and return their checksums by name."""
    ending = f"-{rank:05d}-of-{world_size:05d}.safetensors" if world_size > 1 else ".safetensors"
    return {name + ending: tensor_files.write(each, folder / (name + ending)) for name, each in state.items()}


def read_part(folder: Path, name: str) -> dict[str, Tensor]:
    """Return the whole tensors of one part of a checkpoint, however many ranks wrote it."""
    stored = _reader(folder, name)
    return {key: _read_whole(stored, key) for key in stored.shapes}


def load_state(parts: Mapping[str, Stateful], folder: Path) -> None:
    """Restore each part from the checkpoint in `folder`."""
    for name, part in parts.items():
        try:
            _load_part(part, _reader(folder, name))
        except (FileNotFoundError, KeyError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{folder} does not fit this job's {name}: {error}") from error


def _load_part(part: Stateful, stored: tensor_files.Reader) -> None:
    """Read into the tensors that the part holds already, where it can take that, so that none is held twice.

    A part says so with `loads_in_place`. Any other might clear its tensors before it copies into them.
    """
    is_a_plain_module = getattr(type(part), "load_state_dict", None) is torch.nn.Module.load_state_dict
    in_place = getattr(part, "loads_in_place", is_a_plain_module)
    if reserve := getattr(part, "reserve", None):  # an optimiser has no state before its first step
        reserve(stored.shapes)
    held, state = part.state_dict(), {}
    for key, shape in stored.shapes.items():
        own = held.get(key)
        fits = own is not None and (own.shape, own.dtype) == (shape, stored.dtypes[key])
        if own is not None and in_place and fits and own.is_contiguous():
            stored.read_into(key, local(own), first_row(own))
            state[key] = own
        else:
            state[key] = _read_whole(stored, key)
    tied = {key: state[first] for key, first in _first_names(held).items() if key != first}
    part.load_state_dict(tied | state)


def _reader(folder: Path, name: str) -> tensor_files.Reader:
    pattern = re.compile(re.escape(name) + r"(-\d+-of-\d+)?\.safetensors")
    if not (paths := sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name))):
        raise FileNotFoundError(f"it has no file {name}.safetensors")
    return tensor_files.Reader(paths)


def _read_whole(stored: tensor_files.Reader, key: str) -> Tensor:
    tensor = torch.empty(stored.shapes[key], dtype=stored.dtypes[key])
    stored.read_into(key, tensor)
    return tensor


def _first_names(state: Mapping[str, Tensor]) -> dict[str, str]:
    """For each name, the first that holds the same tensor: tied weights are stored once."""
    first: dict[object, str] = {}
    return {
        key: key
        if is_sharded(tensor)
        else first.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()), key)
        for key, tensor in state.items()
    }
