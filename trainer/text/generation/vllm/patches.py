"""Send only the values that have changed, as files on the volume in vLLM's format `sparse_disk/1`.

A patch has the flat indices and the new values of some tensors. A server starts from a whole model, the base,
and applies the patches after it in the order of their numbers. Each rank compares its own share of the
tensors with what it sent last, and writes patches of its own, so one update takes several numbers.

A changed value takes 6 bytes in bf16. In fp32 nearly every value changes, so whole weights are less to write.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from more_itertools import constrained_batches, map_reduce
from safetensors.torch import save_file
from torch import Tensor

from trainer.text.generation.vllm import weights
from trainer.text.generation.vllm.weights import Sent, ServedWeights, WeightTransport

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COMPARED_AT_ONCE = 2**26


@dataclass(frozen=True)
class Change:
    """The values of one tensor that have changed, at rising flat indices."""

    name: str
    shape: Sequence[int]
    indices: Tensor
    values: Tensor

    @property
    def nbytes(self) -> int:
        return self.indices.nbytes + self.values.nbytes


class PatchTransport(WeightTransport):
    """The first version is a whole model, and each later one some patches."""

    name = "patches"
    arguments = ('--weight-transfer-config={"backend": "sparse_disk"}',)

    def __init__(self, weights: ServedWeights, root: Path) -> None:
        super().__init__(weights, root)
        self._sent: dict[str, Tensor] = {}  # this rank's share of what the servers hold, on the host
        self._last = self._base = 0  # the numbers of the newest patch, and of the newest that the base holds
        self._model_bytes = self._bytes_since_the_base = 0

    def send(self) -> Sent:
        if self._model_bytes:
            self._write_patches()
        else:
            self._sent = {name: each.to("cpu", copy=True) for name, each in self._weights.own_tensors()}
            self._model_bytes = sum(self._ranks.gather(sum(each.nbytes for each in self._sent.values())))
        # A new base bounds the disk, and what a server must read if it starts again.
        if not self._updates or self._bytes_since_the_base > self._model_bytes:
            self._base, self._bytes_since_the_base = self._last, 0
            self._weights.write(self.folder / f"base-{self._base}", self._sent.items())
        return Sent(self.folder / f"base-{self._base}", label=self._new_name(), last_patch=self._last)

    def _write_patches(self) -> None:
        ranks, files, size = self._ranks, list[Path](), 0
        for changes in constrained_batches(
            self._changes(), weights.BUCKET_BYTES, get_len=lambda each: each.nbytes, strict=False
        ):
            files.append(self.folder / f"partial-{ranks.rank}-{len(files)}")
            save_patch(changes, files[-1])
            size += files[-1].stat().st_size
        counts = ranks.gather(len(files))
        for number, file in enumerate(files, self._last + 1 + sum(counts[: ranks.rank])):
            file.rename(self.folder / f"patch-{number:012d}.safetensors")
        self._last += sum(counts)
        self._bytes_since_the_base += sum(ranks.gather(size))

    def _changes(self) -> Iterator[Change]:
        for name, new in self._weights.own_tensors():
            if len((change := change_of(name, self._sent[name], new)).indices):
                self._sent[name].view(-1)[change.indices] = change.values
                yield change

    def _is_needed(self, path: Path, sent: Sent) -> bool:
        is_a_patch = path.name.startswith("patch-")
        return number_of(path) > self._base if is_a_patch else super()._is_needed(path, sent)


def change_of(name: str, old: Tensor, new: Tensor) -> Change:
    """Return on the CPU where a tensor's bits differ from those of `old`, so that -0 differs from 0."""
    indices, values, bits = [], [], _BITS[new.element_size()]
    kind = torch.int32 if new.numel() <= 2**31 else torch.int64
    parts = zip(*(each.flatten().split(_COMPARED_AT_ONCE) for each in (old, new)), strict=True)
    for number, (before, after) in enumerate(parts):
        places = (before.to(after.device).view(bits) != after.view(bits)).nonzero()[:, 0]
        indices.append((places + number * _COMPARED_AT_ONCE).to("cpu", kind))
        values.append(after[places].cpu())
    return Change(name, new.shape, torch.cat(indices), torch.cat(values))


def save_patch(changes: Sequence[Change], file: Path) -> None:
    """Write a patch, in which the changes of each type of value are joined into one group."""
    tensors, entries = {}, []
    for number, group in enumerate(map_reduce(changes, lambda each: each.values.dtype).values()):
        tensors[f"{number}.indices"] = torch.cat([each.indices for each in group])
        tensors[f"{number}.values"] = torch.cat([each.values for each in group])
        entries += [
            {"name": each.name, "shape": list(each.shape), "group": number, "count": len(each.indices)}
            for each in group
        ]
    save_file(tensors, file, {"format": "sparse_disk/1", "patches": json.dumps(entries)})


def number_of(path: Path) -> int:
    """Return the number of a patch, or that of the newest patch which a base holds."""
    return int(path.stem.rpartition("-")[2])
