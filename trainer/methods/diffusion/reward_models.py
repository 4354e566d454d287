"""The models that score images: a classifier, CLIP and ImageReward."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from more_itertools import sliced
from PIL.Image import Image
from torch import Tensor, nn
from transformers import (
    AutoModel,
    AutoModelForImageClassification,
    BlipTextConfig,
    BlipTextModel,
    BlipVisionConfig,
    BlipVisionModel,
)

from trainer.data.rows import Row
from trainer.engine.method import Context
from trainer.errors import InputError, suggest
from trainer.methods.diffusion.settings import ClipSettings, ImageClassifierSettings, ImageRewardSettings
from trainer.pretrained import PretrainedSource, label_index

# The authors standardise the scores by these, and read this many tokens of a prompt.
_MEAN, _DEVIATION, _PROMPT_TOKENS = 0.16717362830052426, 1.0333394966054072, 35
_HEAD_WIDTH, _PATCH, _SIDE = 64, 16, 224
# The names of timm's vision transformer, and those of transformers' one.
_VISION_NAMES = {
    r"^cls_token": "embeddings.class_embedding",
    r"^pos_embed": "embeddings.position_embedding",
    r"^patch_embed\.proj": "embeddings.patch_embedding",
    r"^norm": "post_layernorm",
    r"^blocks": "encoder.layers",
    r"\.norm": ".layer_norm",
    r"\.attn\.proj": ".attn.projection",
    r"\.attn": ".self_attn",
}


class _RewardModel(ABC):
    def __init__(self, settings: ClipSettings | ImageClassifierSettings, kind: Any, context: Context) -> None:
        self._source = PretrainedSource(settings.model, settings.revision, settings.trust_remote_code)
        self._processor = self._source.image_processor()
        # In bf16 a PickScore near 20 would move in steps of 0.125, which is about the gap within a group.
        self._model = self._source.model(kind, context.device, torch.float32)
        self._size = settings.batch_size

    @torch.no_grad()
    def score(self, prompts: list[str], images: list[Image]) -> list[float]:
        scores = []
        for start in range(0, len(images), self._size):
            part = slice(start, start + self._size)
            pixels = self._processor(images=images[part], return_tensors="pt")["pixel_values"]
            scores += self._scores(prompts[part], pixels.to(self._model.device, self._model.dtype)).tolist()
        return scores

    @abstractmethod
    def _scores(self, prompts: list[str], pixels: Tensor) -> Tensor: ...


class Classifier(_RewardModel):
    """Scores an image by a classifier's probability of one label, or by its only output."""

    def __init__(self, settings: ImageClassifierSettings, rows: Sequence[Row], context: Context) -> None:
        super().__init__(settings, AutoModelForImageClassification, context)
        config = self._model.config
        self._labels = {name: int(index) for index, name in config.id2label.items()}
        self._label = None
        if settings.label is not None or len(config.id2label) == 1:
            self._label = label_index(settings.model, settings.label, config)
        for row in rows if self._label is None else ():
            if row["prompt"] not in self._labels:
                raise row.error(
                    f"{settings.model} has no label {row['prompt']!r:.60}, and the reward names no "
                    f"`label` to take the prompt's place; {suggest(row['prompt'], self._labels):.200}"
                )

    def _scores(self, prompts: list[str], pixels: Tensor) -> Tensor:
        logits = self._model(pixel_values=pixels).logits.float()
        if logits.shape[1] == 1:
            return logits[:, 0]
        labels = [self._labels[prompt] if self._label is None else self._label for prompt in prompts]
        return logits.softmax(-1)[range(len(labels)), labels]


class Clip(_RewardModel):
    """Scores an image by a CLIP model's logit for it and its prompt, which is how PickScore is defined."""

    def __init__(self, settings: ClipSettings, context: Context) -> None:
        config = PretrainedSource(settings.model, settings.revision, settings.trust_remote_code).config()
        if not (hasattr(config, "text_config") and hasattr(config, "vision_config")):
            raise InputError(
                f"the reward model {settings.model} does not match images with text, as CLIP does"
            )
        super().__init__(settings, AutoModel, context)
        self._tokenizer = self._source.tokenizer()

    def _scores(self, prompts: list[str], pixels: Tensor) -> Tensor:
        # SigLIP reads its last position, so every prompt is padded to the full length.
        length = self._model.config.text_config.max_position_embeddings
        text = self._tokenizer(
            prompts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )
        return self._model(**text.to(pixels.device), pixel_values=pixels).logits_per_image.diagonal().float()


class ImageRewardModel:
    """Scores an image for its prompt as people would rank it (Xu et al., 2023), mostly between -2 and 2.

    BLIP reads the prompt against the image, and linear layers score the result. The authors' package needs
    transformers 4, so their weights are loaded into transformers' own BLIP here.
    """

    def __init__(self, settings: ImageRewardSettings, context: Context) -> None:
        from transformers import CLIPImageProcessorPil

        name, self._size = settings.weights_file, settings.batch_size
        file = Path(settings.model, name)
        if not Path(settings.model).is_dir():
            file = Path(str(try_to_load_from_cache(settings.model, name, revision=settings.revision)))
        if not file.is_file():
            raise InputError(f"the reward model {settings.model} has no file {name}")
        weights = torch.load(file, map_location="cpu", weights_only=True)
        self._vision = _vision_model(_under(weights, "blip.visual_encoder.")).to(context.device).eval()
        self._text = _text_model(_under(weights, "blip.text_encoder.")).to(context.device).eval()
        head = [each.float().to(context.device) for each in _under(weights, "mlp.layers.").values()]
        self._head = list(sliced(head, 2))
        self._tokenizer = PretrainedSource(
            settings.tokenizer, settings.tokenizer_revision, settings.trust_remote_code
        ).tokenizer()
        self._processor = CLIPImageProcessorPil()  # its defaults are the authors' preprocessing

    @torch.no_grad()
    def score(self, prompts: list[str], images: list[Image]) -> list[float]:
        scores, device = [], self._vision.device
        for texts, pictures in zip(sliced(prompts, self._size), sliced(images, self._size), strict=True):
            pixels = self._processor(images=pictures, return_tensors="pt")["pixel_values"].to(device)
            tokens = self._tokenizer(
                texts, padding="max_length", truncation=True, max_length=_PROMPT_TOKENS, return_tensors="pt"
            ).to(device)
            features = self._text(
                input_ids=tokens["input_ids"],
                attention_mask=tokens["attention_mask"],
                encoder_hidden_states=self._vision(pixels).last_hidden_state,
            ).last_hidden_state[:, 0]
            for weight, bias in self._head:  # there is no activation between them
                features = nn.functional.linear(features, weight, bias)
            scores += ((features[:, 0] - _MEAN) / _DEVIATION).tolist()
        return scores


def _under(weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}


def _vision_model(weights: dict[str, Tensor]) -> BlipVisionModel:
    inner, width = weights["blocks.0.mlp.fc1.weight"].shape
    config = BlipVisionConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=sum(name.endswith(".fc1.weight") for name in weights),
        num_attention_heads=width // _HEAD_WIDTH,
        image_size=_SIDE,
        patch_size=_PATCH,
        layer_norm_eps=1e-6,
    )
    for old, new in _VISION_NAMES.items():
        weights = {re.sub(old, new, name): each for name, each in weights.items()}
    (model := BlipVisionModel(config)).load_state_dict(weights)
    return model


def _text_model(weights: dict[str, Tensor]) -> BlipTextModel:
    inner, width = weights["encoder.layer.0.intermediate.dense.weight"].shape
    config = BlipTextConfig(
        vocab_size=len(weights["embeddings.word_embeddings.weight"]),
        hidden_size=width,
        encoder_hidden_size=weights["encoder.layer.0.crossattention.self.key.weight"].shape[1],
        intermediate_size=inner,
        num_hidden_layers=sum(name.endswith(".intermediate.dense.weight") for name in weights),
        num_attention_heads=width // _HEAD_WIDTH,
    )
    weights.pop("embeddings.position_ids", None)
    (model := BlipTextModel(config, add_pooling_layer=False)).load_state_dict(weights)
    return model
