"""The ways by which the policy's weights reach vLLM's servers, and the two that write whole files."""

import copy
import json
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from more_itertools import constrained_batches
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from trainer.engine.distributed.ranks import Ranks
from trainer.engine.distributed.sharding import full_tensors
from trainer.text.models.export import save_all_but_weights
from trainer.text.models.lora import adapted_weights
from trainer.text.models.mixed_precision import copy_of, has_a_centred_head
from trainer.text.models.parts import is_multimodal
from trainer.text.models.trainable import TrainableModel

NamedTensors = Iterable[tuple[str, Tensor]]
BUCKET_BYTES = 2**30  # how much a rank collects before it writes or sends it


@dataclass(frozen=True)
class Sent:
    """One version of the weights, and where a server finds it."""

    model: Path  # a server that starts anew loads this folder first
    adapter: Path | None = None  # requests ask for it by its folder's name
    # The name that a server is given for weights from its transfer interface, and repeats in each answer.
    label: str | None = None
    last_patch: int | None = None  # the number of the newest patch beside `model`, if patches carry them


class ServedWeights:
    """The policy as a server holds it: the export's tensors, in the type that computes."""

    def __init__(self, policy: TrainableModel, tokenizer: object, ranks: Ranks) -> None:
        self.policy, self.ranks, self._tokenizer = policy, ranks, tokenizer
        self._dtype, model = policy.execution.dtype, policy.export_stream.model
        self._is_centred = has_a_centred_head(policy.master) and self._dtype != torch.float32
        self._head = self._source = _stored_name(model, model.get_output_embeddings())
        if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
            self._source = _stored_name(model, model.get_input_embeddings())
        # vLLM on a CPU reloads a tied head wrongly, and a centred head is no longer the embeddings.
        self._unties = self._is_centred or policy.device.type == "cpu"

    def tensors(self, *, with_adapters: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Yield one whole tensor at a time. Every rank must take them all."""
        dtype = torch.float32 if self._is_centred else self._dtype
        for name, each in self.policy.stream_weights(dtype, with_adapters=with_adapters):
            if is_the_head := name == self._source and self._unties:
                yield self._head, (each - each.mean(0) if self._is_centred else each).to(self._dtype)
            if not (is_the_head and name == self._head):
                yield name, each.to(self._dtype) if self._is_centred else each

    def own_tensors(self, *, with_adapters: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Yield this rank's share of the `tensors`, which is the same at each call."""
        loads = [0] * self.ranks.world_size
        for name, each in self.tensors(with_adapters=with_adapters):
            rank = loads.index(min(loads))
            loads[rank] += each.nbytes
            self.ranks.on_progress()
            if rank == self.ranks.rank:
                yield name, each

    def write(self, folder: Path, own: NamedTensors) -> None:
        """Write a model's folder, to which each rank adds its `own` tensors in files of its own."""
        self.ranks.run_on_main(lambda: self._write_settings(folder))
        on_the_host = ((name, each.to("cpu", copy=True)) for name, each in own)
        files: dict[str, str] = {}
        for number, bucket in enumerate(in_buckets(on_the_host)):
            file = f"model-{self.ranks.rank}-{number}.safetensors"
            save_file(dict(bucket), folder / file, {"format": "pt"})
            files |= {name: file for name, _ in bucket}
        index = {"metadata": {}, "weight_map": dict(self.ranks.concatenate(list(files.items())))}
        self.ranks.run_on_main(
            lambda: (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        )

    def _write_settings(self, folder: Path) -> None:
        model = copy_of(self.policy.export_stream.model, lambda weight: weight)
        model.generation_config = type(model.generation_config)()
        if self._unties:
            model.config = copy.deepcopy(model.config)
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        save_all_but_weights(model, self._dtype, folder)
        self._tokenizer.save_pretrained(folder)  # type: ignore[attr-defined]


class WeightTransport(ABC):
    """A way for weights to reach the servers. Every rank calls it alike."""

    name: ClassVar[str]
    arguments: ClassVar[tuple[str, ...]] = ()  # those that `vllm serve` needs for it

    def __init__(self, weights: ServedWeights, root: Path) -> None:
        self._weights, self._ranks, self._updates = weights, weights.ranks, 0
        # No folder's name recurs, even after a restart, so no cache can be stale.
        self.folder = root / self._ranks.gather(uuid.uuid4().hex[:12])[0]

    @abstractmethod
    def send(self) -> Sent:
        """Write what the servers need of the policy's present weights."""

    def keep_only(self, sent: Sent | None) -> None:
        """Remove what earlier versions hold, once every server has this one; or with None, all of it."""
        if not self._ranks.is_main:
            return
        for each in [*self.folder.parent.glob("*"), *self.folder.glob("*")] if sent else [self.folder.parent]:
            if not (sent and self._is_needed(each, sent)):
                shutil.rmtree(each, ignore_errors=True) if each.is_dir() else each.unlink(missing_ok=True)

    def _is_needed(self, path: Path, sent: Sent) -> bool:
        return path in (self.folder, sent.model, sent.adapter)

    def _new_name(self) -> str:
        self._updates += 1
        return f"{self.folder.name}-{self._updates}"


class WholeTransport(WeightTransport):
    """Each version is a whole model on the volume, which any release of vLLM can reload."""

    name = "whole"

    def send(self) -> Sent:
        folder = self.folder / self._new_name()
        self._weights.write(folder, self._weights.own_tensors())
        return Sent(folder)


class AdapterTransport(WeightTransport):
    """Each version is an adapter on the volume, in peft's format."""

    name = "adapter"

    def __init__(self, weights: ServedWeights, root: Path, *, with_base: bool) -> None:
        """`with_base` first writes the model that the adapters are put on."""
        super().__init__(weights, root)
        self._base = self.folder / "base" if with_base else None
        if self._base:
            weights.write(self._base, weights.own_tensors(with_adapters=False))

    def send(self) -> Sent:
        folder, own = self.folder / self._new_name(), self._weights.policy.state_dict()
        tensors = {
            f"base_model.model.{name.replace('.default.', '.')}": each.cpu()
            for name, each in zip(own, full_tensors(own.values()), strict=True)
            if self._ranks.is_main
        }

        def write() -> None:
            config = copy.deepcopy(self._weights.policy.adapter_config)
            config.target_modules = sorted({name.split(".")[-3] for name in tensors})
            config.save_pretrained(folder)
            save_file(tensors, folder / "adapter_model.safetensors")

        self._ranks.run_on_main(write)
        return Sent(self._base or folder, adapter=folder)


def in_buckets(tensors: NamedTensors) -> Iterator[tuple[tuple[str, Tensor], ...]]:
    """Group tensors into buckets of at most `BUCKET_BYTES`. A larger tensor has one to itself."""
    return constrained_batches(tensors, BUCKET_BYTES, get_len=lambda each: each[1].nbytes, strict=False)


def fits_an_adapter(policy: TrainableModel) -> bool:
    """Say whether an adapter holds all that changes, in layers that vLLM adapts: not GPT-2's, nor experts."""
    if not (policy.lora and policy.lora.is_a_product and policy.adapter_config):
        return False
    if policy.is_hybrid or is_multimodal(policy.export_stream.model.config):
        return False
    layers = (layer for _, layer in adapted_weights(policy.master).values())
    return all(isinstance(layer.get_base_layer(), nn.Linear) for layer in layers)


def _stored_name(model: nn.Module, layer: nn.Module) -> str:
    """Return the name under which a checkpoint has a layer's weight."""
    name = next(name for name, each in model.named_modules() if each is layer)
    (stored,) = revert_weight_conversion(model, {f"{name}.weight": layer.weight})
    return str(stored)
