"""Carry the policy's weights to vLLM's servers: an adapter, or the whole model."""

import copy
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from trainer.engine.checkpoint.folders import write_atomically
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.distributed.sharding import full_tensors
from trainer.text.models.export import convert
from trainer.text.models.lora import adapted_weights
from trainer.text.models.mixed_precision import has_a_centred_head
from trainer.text.models.parts import is_multimodal
from trainer.text.models.trainable import TrainableModel

NamedTensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class Sent:
    """One version of the weights, and how a server comes by it."""

    route: str  # a running server takes them when it is sent `body` here
    body: Mapping[str, Any]
    model: Path  # a server that starts anew loads this folder first
    adapter: str | None = None  # the name by which requests ask for them, if they are an adapter


class WeightTransport(Protocol):
    """A way for weights to reach the servers. Every rank calls it alike."""

    def send(self, named_tensors: NamedTensors, version: int) -> Sent:
        """Send whole tensors under the policy's own names. Each is gathered as it is taken, so take all."""

    def keep_only(self, sent: Sent | None) -> None:
        """Free what earlier versions hold, once every server has this one; or with None, all of it."""


class FileTransport:
    """A `WeightTransport` in which rank 0 writes each version into a new folder on the volume."""

    def __init__(
        self,
        root: Path,
        ranks: Ranks,
        policy: TrainableModel,
        tokenizer: Any,
        *,
        adapts: bool,
        with_base: bool,
    ) -> None:
        """If it `adapts`, it sends adapters. `with_base` first writes the model that they are put on."""
        self._root, self._ranks, self._policy, self._tokenizer = root, ranks, policy, tokenizer
        self._adapts, self._base = adapts, None
        if adapts and with_base:
            self._base = self._write(named_tensors(policy, adapts=False), "base", self._write_base)

    def send(self, named_tensors: NamedTensors, version: int) -> Sent:
        folder = self._write(
            named_tensors, version, self._write_adapter if self._adapts else self._write_whole
        )
        if not self._adapts:
            body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            return Sent("/collective_rpc", body, folder)
        # With `load_inplace`, vLLM 0.32 would read the adapter's files again at every decode step.
        body = {"lora_name": folder.name, "lora_path": str(folder)}
        return Sent("/v1/load_lora_adapter", body, self._base or folder, folder.name)

    def keep_only(self, sent: Sent | None) -> None:
        kept = {sent.model.name, sent.adapter} if sent else set()
        for each in self._root.glob("*") if self._ranks.is_main else ():
            if each.name not in kept:
                shutil.rmtree(each, ignore_errors=True)
        if self._ranks.is_main and not sent:
            shutil.rmtree(self._root, ignore_errors=True)

    def _write(
        self, named_tensors: NamedTensors, version: int | str, fill: Callable[[dict[str, Tensor], Path], None]
    ) -> Path:
        """Have rank 0 fill a new folder. No name recurs, even after a restart, so no cache can be stale."""
        ranks, is_gathered = self._ranks, bool(self._policy.execution.shards)
        folder = self._root / f"{version}-{ranks.gather(uuid.uuid4().hex[:12])[0]}"
        tensors = {name: each.cpu() if is_gathered else each for name, each in named_tensors if ranks.is_main}
        ranks.run_on_main(lambda: write_atomically(folder, lambda partial: fill(tensors, partial)))
        return folder

    def _write_adapter(self, tensors: dict[str, Tensor], folder: Path) -> None:
        """Write the adapter as peft does."""
        renamed = {
            f"base_model.model.{name.replace('.default.', '.')}": each.cpu() for name, each in tensors.items()
        }
        config = copy.deepcopy(self._policy.adapter_config)
        config.target_modules = sorted({name.split(".")[-3] for name in renamed})
        config.save_pretrained(folder)
        save_file(renamed, folder / "adapter_model.safetensors")

    def _write_base(self, tensors: dict[str, Tensor], folder: Path) -> None:
        self._write_whole(tensors, folder, with_adapters=False)

    def _write_whole(self, tensors: dict[str, Tensor], folder: Path, *, with_adapters: bool = True) -> None:
        """Write the model as it computes."""
        policy, dtype = self._policy, self._policy.execution.dtype
        is_centred = has_a_centred_head(policy.master) and dtype != torch.float32
        model = policy.merged(tensors, torch.float32 if is_centred else dtype, with_adapters=with_adapters)
        # The head is written apart even if it is tied, since vLLM on a CPU reloads a tied one wrongly.
        head = model.get_output_embeddings()
        weight = head.weight.detach()
        head.weight = nn.Parameter(weight - weight.mean(0) if is_centred else weight.clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        convert(model, dtype)
        model.generation_config = type(model.generation_config)()
        model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)


def named_tensors(policy: TrainableModel, *, adapts: bool) -> Iterator[tuple[str, Tensor]]:
    """Yield the policy's whole weights, or only its adapter's. With a sharded policy, every rank must."""
    own = policy.state_dict() if adapts else dict(policy.named_parameters())
    return zip(own, full_tensors(each.detach() for each in own.values()), strict=True)


def fits_an_adapter(policy: TrainableModel) -> bool:
    """Say whether an adapter holds all that changes, in layers that vLLM adapts: not GPT-2's, nor experts."""
    is_a_product = policy.lora and policy.lora.is_a_product
    if not is_a_product or policy.adapter_config is None or is_multimodal(policy.master.config):
        return False
    layers = (layer for _, layer in adapted_weights(policy.master).values())
    return all(isinstance(layer.get_base_layer(), nn.Linear) for layer in layers)
