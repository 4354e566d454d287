"""Between a causal language model with a score head, and the sequence classifier that transformers loads."""

import copy
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from trainer.errors import InputError
from trainer.pretrained import PretrainedSource
from trainer.text.config.model import ExportSettings
from trainer.text.data.rendering import MARK, Renderer, padding_id
from trainer.text.models.export import Exporter
from trainer.text.models.trainable import TrainableModel

_KEY = "score.weight"


def freeze_language_head(master: Any) -> None:
    """Freeze the language head, which gets no gradient, unless it is also the input embedding."""
    head = master.get_output_embeddings().weight
    head.requires_grad_(head.requires_grad and head is master.get_input_embeddings().weight)


def as_a_trunk(source: PretrainedSource) -> PretrainedSource:
    """Return a source whose language head may be missing. Raise if it cannot become a reward model."""
    _blank_classifier(source.config(), source)
    return replace(source, needs_language_head=False)


def stored_score_head(source: PretrainedSource) -> Tensor | None:
    """Return the [1, H] head of a model that is a reward model already, or None for a language model."""
    config = source.config()
    is_a_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    if source.random_weights or not is_a_classifier or config.num_labels != 1:
        return None
    for path in source.folder().glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            if _KEY in file.keys():  # noqa: SIM118
                return file.get_tensor(_KEY)
    raise InputError(f"{source.name} is a reward model, but no safetensors file of it holds {_KEY}")


def save_classifier(
    trunk: TrainableModel, head: Tensor, renderer: Renderer, settings: ExportSettings, folder: Path
) -> None:
    """Save a trunk and its [1, H] head as a sequence classifier with one label. Adapters are merged."""
    stream, tokenizer = trunk.text_stream(), copy.deepcopy(renderer.tokenizer)
    classifier = _blank_classifier(stream.model.config, renderer.source)
    setattr(classifier, classifier.base_model_prefix, stream.model.base_model)
    classifier.score.weight = nn.Parameter(head.detach().to("cpu", torch.float32, copy=True))
    tokenizer.pad_token_id = classifier.config.get_text_config().pad_token_id = padding_id(tokenizer)
    setattr(classifier.config, MARK, True)
    stream.model = classifier
    Exporter(settings).save_stream(stream, folder)
    tokenizer.save_pretrained(folder)


def _blank_classifier(config: Any, source: PretrainedSource) -> Any:
    config, classifier = copy.deepcopy(config), None
    config.num_labels = 1
    with init_empty_weights(), suppress(ValueError):
        classifier = AutoModelForSequenceClassification.from_config(
            config, trust_remote_code=source.trust_remote_code
        )
    if not isinstance(head := getattr(classifier, "score", None), nn.Linear) or head.bias is not None:
        raise InputError(
            f"{source.name} cannot become a reward model, which needs a causal model that transformers can "
            "load as a sequence classifier"
        )
    return classifier
