"""Write a trained model so that it can stand in for the checkpoint that it started from."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import AutoModelForImageTextToText, GenerationConfig

from trainer.errors import InputError
from trainer.pretrained import PretrainedSource
from trainer.text.config.model import ExportSettings
from trainer.text.models.lora import expert_weights, name_targets_in_full
from trainer.text.models.mixed_precision import copy_of
from trainer.text.models.parts import is_multimodal, put_text_side, text_side
from trainer.text.models.stored import MustLoadWholeError, StoredWeights
from trainer.text.models.streaming import ReadWeights, WeightStream, saved_dtype, write_weights

if TYPE_CHECKING:
    from trainer.text.data.image_processor import ImageProcessor

ADAPTER_FOLDER = "adapter"
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPU = torch.device("cpu")
_PROCESSOR_FILES = ("*processor_config.json", "*processing_*.py")
# This marks generation settings as those of a run, which a later run's export replaces by its own.
_FROM_TRAINING = "_from_rlk_training"
_NOT_CHOICES = {"transformers_version", "_from_model_config", "use_cache"}


@dataclass(frozen=True)
class Exporter:
    """This saves models in the class, and with the files, of the checkpoint `start`, if that is given.

    Adapters are merged in fp32 and rounded afterwards. The folder `adapter` keeps them in fp32.
    """

    settings: ExportSettings = field(default_factory=ExportSettings)
    start: PretrainedSource | None = None
    say: Callable[[str], None] = print

    def save(
        self, model: Any, adapted: Any, read: ReadWeights, folder: Path, *, with_embeddings: bool
    ) -> None:
        """Save a copy of a model, whose weights on the meta device come from `read`.

        `adapted` is its peft wrapper, if it has one, and must hold the values of all that is trained.
        """
        model = self.in_its_own_class(model)
        if adapted:
            adapted.base_model.model = model
            if is_multimodal(model.config) or expert_weights(model.named_modules()):
                name_targets_in_full(adapted)
            adapted.save_pretrained(folder / ADAPTER_FOLDER, save_embedding_layers=with_embeddings)
        self.save_stream(WeightStream(model, read), folder)

    def save_stream(self, stream: WeightStream, folder: Path) -> None:
        """Save a stream's weights, and its model's configuration and code."""
        dtype = _DTYPES[self.settings.dtype]
        save_all_but_weights(stream.model, dtype, folder)
        write_weights(stream.layout(dtype), stream.tensors(dtype, _CPU), folder)

    def save_processor(self, folder: Path, images: "ImageProcessor | None" = None) -> None:
        """Copy the starting checkpoint's processor with the job's settings. Save the tokenizer first."""
        # transformers prefers a template in this older file to the tokenizer's, which training used.
        template = () if (folder / "chat_template.jinja").exists() else ("chat_template.json",)
        for source in self.start.lineage() if self.start else ():
            for pattern in (*_PROCESSOR_FILES, *template):
                for file in source.folder().glob(pattern):
                    if not (folder / file.name).exists():
                        shutil.copyfile(file, folder / file.name)
        if images:
            images.write_settings(folder)

    def save_generation_config(self, training: GenerationConfig, folder: Path) -> None:
        """Save the checkpoint's generation settings or those of `training`, with training's stop tokens."""
        own = self.start.generation_config() if self.start else GenerationConfig()
        asked = self.settings.generation_config
        if asked == "training" or (asked == "auto" and not _makes_choices(own)):
            own = GenerationConfig.from_dict(training.to_diff_dict())
            setattr(own, _FROM_TRAINING, True)
        else:
            stops = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
            if added := [each for each in training.eos_token_id or () if each not in stops]:
                own.eos_token_id = [each for each in (*stops, *added) if each is not None]
            for name in ("bos_token_id", "pad_token_id", "decoder_start_token_id"):
                if getattr(own, name) is None:
                    setattr(own, name, getattr(training, name))
        # `save_pretrained` refuses what many published files hold, such as a temperature without sampling.
        own.to_json_file(folder / "generation_config.json")

    def in_its_own_class(self, model: Any) -> Any:
        """Put a text model back beside the towers that transformers left out when it loaded it."""
        start = self.start
        if not start or start.random_weights or is_multimodal(model.config):
            return model
        if not is_multimodal(start.config()):
            return model
        try:
            whole = _with_towers(start.lineage()[-1], _DTYPES[self.settings.dtype])
        except InputError as error:
            self.say(f"warning: the export holds the text model alone, as {type(model).__name__}: {error}")
            return model
        put_text_side(whole, model)
        return whole


def _makes_choices(config: GenerationConfig) -> bool:
    """Say whether generation settings are the model's makers' own, and hold more than token ids."""
    names = config.to_diff_dict().keys() - _NOT_CHOICES
    is_choice = (not name.endswith("_token_id") and not name.startswith("output_") for name in names)
    return _FROM_TRAINING not in names and any(is_choice)


def _with_towers(source: PretrainedSource, dtype: torch.dtype) -> Any:
    """Return a multimodal model on the CPU, of which only the parts beside the text side need have values."""
    try:
        stored = StoredWeights(source)
        whole = stored.structure(_CPU, source.model(AutoModelForImageTextToText, "meta"))
    except MustLoadWholeError:
        return source.multimodal_model(dtype)
    text, named = set(text_side(whole).parameters()), whole.named_parameters(remove_duplicate=False)
    for weight, value in stored.read({name: each for name, each in named if each not in text}):
        weight.data = value
    return whole


def save_all_but_weights(model: Any, dtype: torch.dtype, folder: Path) -> None:
    """Save the configuration and any code of a model whose weights will be stored in `dtype`."""
    types = {weight: saved_dtype(model, name, dtype) for name, weight in model.named_parameters()}
    blank = copy_of(
        model, lambda each: nn.Parameter(torch.empty_like(each, dtype=types[each], device="meta"))
    )
    for name in blank.config.sub_configs:
        if part := getattr(blank.config, name, None):
            part.dtype = dtype
    blank.save_pretrained(folder, state_dict={})
