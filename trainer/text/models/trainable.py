"""A model in training: all of it, its top blocks, LoRA adapters, or adapters in its top blocks."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.engine.checkpoint.state import Reader
from trainer.engine.distributed.sharding import local, local_shard
from trainer.errors import InputError, RlkError
from trainer.text.config.model import TextModelSettings
from trainer.text.config.sampling import SamplingSettings
from trainer.text.data.rendering import Renderer
from trainer.text.models.export import Exporter
from trainer.text.models.head import ModelOutput
from trainer.text.models.language_model import Execution, LanguageModel, SupportsPredict
from trainer.text.models.lora import adapted_weights, with_adapters
from trainer.text.models.mixed_precision import copy_of
from trainer.text.models.parts import (
    decoder_blocks,
    is_multimodal,
    recompute_blocks,
    text_side,
    train_embeddings,
)
from trainer.text.models.stored import StoredWeights
from trainer.text.models.streaming import ReadWeights, WeightStream
from trainer.text.models.vision import ImageEncoder
from trainer.text.types import Group


class TrainableModel(LanguageModel):
    """A language model with the parts that the job trains unfrozen. It is a part of a checkpoint."""

    loads_in_place = True

    def __init__(
        self,
        master: Any,
        execution: Execution,
        settings: TextModelSettings,
        *,
        prepare: Callable[[Any], None] | None = None,
        exporter: Exporter | None = None,
        has_new_tokens: bool = False,
        stored: StoredWeights | None = None,
        images: ImageEncoder | None = None,
    ) -> None:
        """`prepare` may freeze more of the fp32 model. That does not change what a checkpoint holds.

        With `has_new_tokens` the embeddings and the head are trained too, unless no block is.
        """
        count, lora = settings.trainable_layers, settings.lora
        trains_embeddings = has_new_tokens or settings.train_embeddings
        self._exporter, self._trains_embeddings, self.lora = exporter or Exporter(), trains_embeddings, lora
        trained = text_side(master) if settings.freeze_towers else master
        trained = trained if count is None else _top_blocks(master, count, settings)
        # peft's wrapper; the adapters themselves sit inside the model.
        self._adapted = (
            with_adapters(master, trained, lora, experts=bool(settings.lora_experts)) if lora else None
        )
        if trained is not master and not lora:
            master.requires_grad_(False)
            trained.requires_grad_(True)
        if trains_embeddings and count != 0:
            train_embeddings(master)
        saved = {name for name, weight in master.named_parameters() if weight.requires_grad}
        if prepare:
            prepare(master)
        constants = [weight for name, weight in master.named_parameters() if name not in saved]
        super().__init__(
            master, execution, constants, stored, quantized=bool(settings.quantization), images=images
        )
        self._saved = {name: weight for name, weight in self.named_parameters() if name in saved}
        if settings.gradient_checkpointing is True:
            recompute_blocks(self.module)

    def state_dict(self) -> Mapping[str, Tensor]:
        """Return the weights that are trained. The frozen ones come from the job's model again."""
        return {name: weight.detach() for name, weight in self._saved.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if strangers := state.keys() - self._saved.keys():
            raise KeyError(f"{min(strangers)} is not trained")
        for name, weight in self.state_dict().items():
            if weight.shape != state[name].shape:
                raise KeyError(f"{name} has another shape")
            local(weight).copy_(local_shard(weight, state[name]))
        self.refresh(frozen_too=True)

    def as_it_started(self) -> SupportsPredict | None:
        """Return the starting model at no cost in memory, if there are adapters to switch off."""
        return _WithoutAdapters(self) if self._adapted and not self._trains_embeddings else None

    def stream_weights(
        self, dtype: torch.dtype, *, with_adapters: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the export's tensors by their stored names, whole and on the device, a block at a time.

        Every rank must take them all. A tensor may share its memory with a weight, so do not change it.
        """
        return self.export_stream.tensors(dtype, self.device, with_adapters=with_adapters)

    @cached_property
    def export_stream(self) -> WeightStream:
        """The model in the class of its export, with the weights that it has whenever they are read."""
        model, _, read = self._without_values()
        return WeightStream(self._exporter.in_its_own_class(model), read)

    def text_stream(self) -> WeightStream:
        """Return a new stream of the model in the class that trains, which the caller may change."""
        model, _, read = self._without_values()
        return WeightStream(model, read)

    def export(self, folder: Path, renderer: Renderer, sampling: SamplingSettings) -> None:
        """Save the model with its tokenizer, its processor and its generation settings."""
        self.master.generation_config = training = renderer.generation_config(sampling)
        self.save(folder)
        renderer.tokenizer.save_pretrained(folder)
        self._exporter.save_processor(folder, renderer.images)
        self._exporter.save_generation_config(training, folder)

    def save_processor(self, folder: Path) -> None:
        """Save the processor of a model that is given images, beside its tokenizer."""
        if self.images:
            self._exporter.save_processor(folder, self.images.processor)

    def save(self, folder: Path) -> None:
        """Save a plain transformers model. Adapters are merged into its weights, and also saved apart."""
        model, adapted, read = self._without_values(but=self._saved if self._adapted else ())
        self._exporter.save(model, adapted, read, folder, with_embeddings=self._trains_embeddings)

    @property
    def adapter_config(self) -> Any:
        """peft's configuration, if the adapters are all that is trained, and else None."""
        return self._adapted.active_peft_config if self._adapted and not self._trains_embeddings else None

    def _without_values(self, but: Collection[str] = ()) -> tuple[Any, Any, ReadWeights]:
        """Return a copy on the meta device, its peft wrapper if any, and the means to read its weights.

        The weights that `but` names have their values, in fp32 on the CPU.
        """
        own, held = (
            {each: name for name, each in self.master.named_parameters()},
            dict(self.named_parameters()),
        )
        values = dict(zip(but, self._read(list(but), torch.float32, torch.device("cpu")), strict=True))
        names: dict[Tensor, str] = {}

        def stand_in(pattern: nn.Parameter) -> nn.Parameter:
            name = own[pattern]
            value = values[name] if name in values else torch.empty(held[name].shape, device="meta")
            names[weight := nn.Parameter(value, pattern.requires_grad)] = name
            return weight

        def read(weights: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> dict[Tensor, Tensor]:
            return dict(
                zip(weights, self._read([names[each] for each in weights], dtype, device), strict=True)
            )

        copy = copy_of(self._adapted or self.master, stand_in)
        return (copy.get_base_model(), copy, read) if self._adapted else (copy, None, read)

    def _read(self, names: Sequence[str], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        """Return whole weights. A frozen one has its stored value, and one in NF4 the value that computes."""
        in_4_bits = dict(self._nf4.dequantized(set(names))) if self._nf4 else {}
        others = [name for name in names if name not in in_4_bits]
        values = dict(zip(others, self._precision_wrapper.whole_weights(others, dtype), strict=True))
        if self._stored and (coarse := {name: each for name, each in values.items() if each.dtype != dtype}):
            # The files may know a tied weight by another of its names.
            by_weight = {self.master.get_parameter(name): each for name, each in coarse.items()}
            named = self.master.named_parameters(remove_duplicate=False)
            exact = self._stored.unrounded(
                {name: by_weight[each] for name, each in named if each in by_weight}
            )
            values = {name: exact.get(each, each) for name, each in values.items()}
        values |= in_4_bits
        return [values[name].to(device).to(dtype).contiguous() for name in names]


class ModelToExport(TrainableModel):
    """A model that is only exported. It holds no weights, and reads each block's from the files.

    Those that are trained come from a checkpoint, and the others from the model that the run started from.
    """

    def __init__(
        self, stand_ins: Any, settings: TextModelSettings, start: StoredWeights, **options: Any
    ) -> None:
        super().__init__(stand_ins, Execution(), settings, **options)
        self._start = start

    def read_later(self, checkpoint: Reader) -> None:
        """Take a checkpoint's files, or raise `KeyError` if they hold other weights than are trained."""
        shapes = {name: tuple(weight.shape) for name, weight in self._saved.items()}
        if differing := shapes.items() ^ checkpoint.shapes.items():
            raise KeyError(f"{min(differing)[0]} is missing, is not trained, or has another shape")
        self._checkpoint = checkpoint

    def _read(self, names: Sequence[str], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        weights = {self.master.get_parameter(name): name for name in names}
        frozen = {each for each, name in weights.items() if name not in self._saved}
        named = self.master.named_parameters(remove_duplicate=False)
        values = dict(self._start.read({name: each for name, each in named if each in frozen}))
        try:
            values |= {each: self._checkpoint.read_whole(weights[each]) for each in weights.keys() - frozen}
        except FileNotFoundError:
            raise RlkError(
                "the run has pruned the checkpoint meanwhile; train.keep_last keeps more"
            ) from None
        return [values[each].to(device, dtype).contiguous() for each in weights]


class _WithoutAdapters:
    """New adapters change nothing, so this scores as the model that training started from."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._layers = [layer for _, layer in adapted_weights(model.module).values()]

    @torch.no_grad()
    def predict(self, groups: Sequence[Group]) -> ModelOutput:
        for layer in self._layers:
            layer.enable_adapters(False)
        try:
            return self._model.predict([replace(each, routes=None) for each in groups])
        finally:
            for layer in self._layers:
                layer.enable_adapters(True)


def _top_blocks(master: Any, count: int, settings: TextModelSettings) -> nn.Module:
    counts_blocks = settings.counts_blocks or not is_multimodal(master.config)
    blocks: Any = decoder_blocks(master) if counts_blocks else text_side(master)
    if count > len(blocks):
        raise InputError(f"model.trainable_layers is {count}, but the model has {len(blocks)} blocks")
    return blocks[len(blocks) - count :]
