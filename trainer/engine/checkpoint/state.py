"""Save and restore a method's parts, keyed by parameter name. Each rank handles only its own rows.

One rank writes `PART.safetensors`. Several write `PART-00003-of-00008.safetensors`, and any number of ranks
can read either, sharded or not.

A file's metadata says, for a tensor that is not whole, where its rows start and how many the whole has.
"""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from trainer.engine.distributed.ranks import Ranks
from trainer.engine.distributed.sharding import first_row, is_sharded, local, shard_count
from trainer.engine.method import Stateful
from trainer.errors import InputError

_CHUNK_BYTES = 2**24


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of a tensor: `tensor` holds those from `start` on, out of `total`."""

    tensor: Tensor
    start: int
    total: int


def write_tensors(tensors: Mapping[str, Tensor | Rows], path: Path) -> str:
    """Write a new file and flush it to disk, a chunk at a time from any device. Return its SHA-256.

    safetensors' own writer needs all the tensors in the host's memory, and its file would have to be read
    again to be hashed.
    """
    digest = hashlib.sha256()
    with path.open("xb") as file, ThreadPoolExecutor(1, "sha256") as hasher:
        hashing = hasher.submit(lambda: None)
        for chunk in _content(tensors):
            file.write(chunk)
            hashing.result()  # so that at most two chunks are held
            hashing = hasher.submit(digest.update, chunk)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def _content(entries: Mapping[str, Tensor | Rows]) -> Iterator[memoryview]:
    tensors = {key: each.tensor if isinstance(each, Rows) else each for key, each in entries.items()}
    places = {key: f"{each.start}/{each.total}" for key, each in entries.items() if isinstance(each, Rows)}
    header, offsets = file_header(tensors, places)
    yield memoryview(header)
    for key in offsets:
        yield from chunks_of(tensors[key])


def file_header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """Return the header of a safetensors file, and where in the file each tensor starts, in their order."""
    keys = sorted(tensors, key=lambda key: (-tensors[key].itemsize, key))  # the widest first stay aligned
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    starts, end = {}, 0
    for key in keys:
        tensor, starts[key] = tensors[key], end
        offsets = [end, end := end + tensor.nbytes]
        header[key] = {"dtype": _name_of(tensor.dtype), "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, {key: 8 + len(text) + each for key, each in starts.items()}


def chunks_of(tensor: Tensor) -> Iterator[memoryview]:
    """Yield a tensor's bytes from any device, so few at a time that the host never holds them all."""
    if tensor.numel():
        for chunk in tensor.detach().contiguous().view(-1).view(torch.uint8).split(_CHUNK_BYTES):
            yield chunk.cpu().numpy().data


@cache
def _name_of(dtype: torch.dtype) -> str:
    """Return what safetensors calls a type, such as `BF16`."""
    [(_, entry)] = safetensors.deserialize(safetensors.torch.save({"": torch.zeros(1, dtype=dtype)}))
    return str(entry["dtype"])


class Reader:
    """The tensors that some files hold between them. `shapes` and `dtypes` describe the whole tensors."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._pieces: dict[str, list[tuple[Path, range]]] = defaultdict(list)
        for path in paths:
            with safe_open(path, "pt") as file:
                places = file.metadata() or {}
                for key in file.keys():  # noqa: SIM118
                    stored = file.get_tensor(key)  # a view of the mapped file, so nothing is read
                    rows, *rest = stored.shape or [1]
                    start, total = map(int, places.get(key, f"0/{rows}").split("/"))
                    self.shapes[key], self.dtypes[key] = (total, *rest) if stored.ndim else (), stored.dtype
                    self._pieces[key].append((path, range(start, start + rows)))

    def read_whole(self, key: str) -> Tensor:
        """Return a new tensor with all the rows of a stored one."""
        tensor = torch.empty(self.shapes[key], dtype=self.dtypes[key])
        self.read_into(key, tensor)
        return tensor

    def read_into(self, key: str, target: Tensor, start: int = 0) -> None:
        """Fill `target` with the rows of a tensor from `start` on, and read no others."""
        target, filled = torch.atleast_1d(target.detach()), 0
        for path, held in self._pieces[key]:
            first, last = max(start, held.start), min(start + len(target), held.stop)
            if first < last:
                # Pages that were read count as this process's memory until their file is closed.
                with safe_open(path, "pt") as file:
                    stored = torch.atleast_1d(file.get_tensor(key))
                    target[first - start : last - start] = stored[first - held.start : last - held.start]
                filled += last - first
        if filled != len(target):
            raise KeyError(f"some rows of {key} are missing")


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
    return {name + ending: write_tensors(each, folder / (name + ending)) for name, each in state.items()}


def read_part(folder: Path, name: str) -> dict[str, Tensor]:
    """Return the whole tensors of one part of a checkpoint, however many ranks wrote it."""
    stored = _reader(folder, name)
    return {key: stored.read_whole(key) for key in stored.shapes}


def load_state(parts: Mapping[str, Stateful], folder: Path) -> None:
    """Restore each part from the checkpoint in `folder`. That may lack a part which `is_optional`."""
    for name, part in parts.items():
        if getattr(part, "is_optional", False) and not _files(folder, name):
            continue
        try:
            _load_part(part, _reader(folder, name))
        except (FileNotFoundError, KeyError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{folder} does not fit this job's {name}: {error}") from error


def parts_that_start_anew(parts: Mapping[str, Stateful], folder: Path) -> list[str]:
    """Name the parts that another run's checkpoint has no state for, and that can do without one.

    Such a part has a method `can_go_on_from`, which is given the shapes of the stored tensors, if any.
    """
    return [
        name
        for name, part in parts.items()
        if (accepts := getattr(part, "can_go_on_from", None))
        and not accepts(Reader(_files(folder, name)).shapes)
    ]


def _load_part(part: Stateful, stored: Reader) -> None:
    """Read into the tensors that the part holds already, where it can take that, so that none is held twice.

    A part says so with `loads_in_place`. Any other might clear its tensors before it copies into them.
    A part that has `read_later` is given the files, and reads nothing now.
    """
    if read_later := getattr(part, "read_later", None):
        read_later(stored)
        return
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
            state[key] = stored.read_whole(key)
    tied = {key: state[first] for key, first in _first_names(held).items() if key != first}
    part.load_state_dict(tied | state)


def _files(folder: Path, name: str) -> list[Path]:
    pattern = re.compile(re.escape(name) + r"(-\d+-of-\d+)?\.safetensors")
    return sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name))


def _reader(folder: Path, name: str) -> Reader:
    if not (paths := _files(folder, name)):
        raise FileNotFoundError(f"it has no file {name}.safetensors")
    return Reader(paths)


def _first_names(state: Mapping[str, Tensor]) -> dict[str, str]:
    """Return, for each name, the first that holds the same tensor, so that tied weights are stored once."""
    first: dict[object, str] = {}
    return {
        key: key
        if is_sharded(tensor)
        else first.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()), key)
        for key, tensor in state.items()
    }
