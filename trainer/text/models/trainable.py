"""A model in training: all of it, its top blocks, LoRA adapters, or adapters in its top blocks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.engine.distributed.sharding import local, local_shard
from trainer.errors import InputError
from trainer.text.config.model import TextModelSettings
from trainer.text.config.sampling import SamplingSettings
from trainer.text.data.rendering import Renderer
from trainer.text.models.export import Exporter
from trainer.text.models.fsdp import FsdpModel
from trainer.text.models.head import ModelOutput
from trainer.text.models.language_model import Execution, LanguageModel, SupportsPredict
from trainer.text.models.lora import adapted_weights, with_adapters
from trainer.text.models.mixed_precision import copy_of
from trainer.text.models.parts import decoder_blocks, recompute_blocks, text_side, train_embeddings
from trainer.text.models.stored import StoredWeights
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
    ) -> None:
        """`prepare` may freeze more of the fp32 model. That does not change what a checkpoint holds.

        With `has_new_tokens` the embeddings and the head are trained too, unless no block is.
        """
        count, lora = settings.trainable_layers, settings.lora
        trains_embeddings = has_new_tokens or settings.train_embeddings
        self._exporter, self._trains_embeddings, self.lora = exporter or Exporter(), trains_embeddings, lora
        trained = text_side(master) if settings.freeze_towers else master
        trained = trained if count is None else _top_blocks(master, count)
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
        super().__init__(master, execution, constants, stored, quantized=bool(settings.quantization))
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

    def gather_export(self) -> None:
        """Bring a sharded model's weights to rank 0, which may then `save` it. Every rank must call this."""
        if isinstance(self._precision_wrapper, FsdpModel):
            self._precision_wrapper.gather_export()

    def export(self, folder: Path, renderer: Renderer, sampling: SamplingSettings) -> None:
        """Save the model with its tokenizer, its processor and its generation settings."""
        self.master.generation_config = training = renderer.generation_config(sampling)
        self.save(folder)
        renderer.tokenizer.save_pretrained(folder)
        self._exporter.save_processor(folder)
        self._exporter.save_generation_config(training, folder)

    def save(self, folder: Path) -> None:
        """Save a plain transformers model. Adapters are merged into its weights, and also saved apart."""
        model, adapted = self._copy_to_export(self._precision_wrapper.to_export(), torch.float32)
        self._exporter.save_weights(model, adapted, folder, with_embeddings=self._trains_embeddings)

    @property
    def adapter_config(self) -> Any:
        """peft's configuration, if the adapters are all that is trained, and else None."""
        return self._adapted.active_peft_config if self._adapted and not self._trains_embeddings else None

    def merged(
        self,
        weights: Mapping[str, Tensor] | None = None,
        dtype: torch.dtype = torch.float32,
        *,
        with_adapters: bool = True,
    ) -> Any:
        """Return a plain transformers model on the CPU with these whole weights, which it may share.

        By default they are those of `gather_export`. Adapters are merged in fp32 whatever `dtype` is.
        """
        weights = weights or self._precision_wrapper.to_export()
        model, adapted = self._copy_to_export(weights, torch.float32 if self._adapted else dtype)
        if not adapted:
            return model
        return adapted.merge_and_unload() if with_adapters else adapted.unload()

    def _copy_to_export(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> tuple[Any, Any]:
        """Return a copy of the model on the CPU, and its peft wrapper if it has adapters."""
        names = {id(weight): name for name, weight in self.master.named_parameters()}
        held: dict[Tensor, Tensor] = {}

        def exported(pattern: nn.Parameter) -> nn.Parameter:
            # Merging changes weights in place, and a GPU may have no room for a second copy.
            own = weights[names[id(pattern)]].detach()
            weight = nn.Parameter(own.to("cpu", dtype, copy=bool(self._adapted)), pattern.requires_grad)
            if not (self._nf4 and pattern in self._nf4.weights):
                held[weight] = own
            return weight

        copy = copy_of(self._adapted or self.master, exported)
        model, adapted = (copy.get_base_model(), copy) if self._adapted else (copy, None)
        if self._stored and dtype == torch.float32:
            self._stored.unround(model, held)
        for name, value in self._nf4.dequantized() if self._nf4 else ():
            model.get_parameter(name).data = value.to("cpu", torch.float32).contiguous()
        return model, adapted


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


def _top_blocks(master: Any, count: int) -> nn.Module:
    blocks = decoder_blocks(master)
    if count > len(blocks):
        raise InputError(f"model.trainable_layers is {count}, but the model has {len(blocks)} blocks")
    return blocks[len(blocks) - count :]
