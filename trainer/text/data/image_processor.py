"""A model's own processor, which turns an image into pixels for its tower and into tokens for its text.

A rendered chat holds each image's name at its place. `encode` then gives every token that stands for a part
of an image as an `ImageToken`, so that ids carry their images through all that cuts, joins or compares them.
"""

import copy
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import transformers
from more_itertools import ilen
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from trainer.data.images import Image, Size, images_in
from trainer.errors import InputError, first_line, suggest
from trainer.pretrained import PretrainedSource
from trainer.text.config.images import UnsuitedModelError
from trainer.text.config.prompts import ImageToken, Message, image_places, is_image_part

# Unicode reserves these for a program's own use, so no text means anything by them.
_NAMED = re.compile("\ufdd0(sha256:[0-9a-f]{64})\ufdd1")
_RESERVED, _FIRST_LITERAL = re.compile("[\ufdd0-\ufdd7]"), 0xFDD2
_AS_TEXT = mark_control_tokens("x", re.compile("x")).split("x")  # what transformers puts around such a token
_PROBE_SIZE = (168, 56)  # wide, so that a processor which cuts an image into tiles makes few


class UnreadableImageError(InputError, ValueError):
    """A model's processor has refused an image. A chat template reports it as it does its own failures."""


class ImageProcessor:
    """The processor of a vision-language model, with a job's settings. It always resizes with Pillow."""

    def __init__(self, source: PretrainedSource, tokenizer: Any, settings: Mapping[str, Any]) -> None:
        self._name, self._tokenizer, self._settings = source.name, tokenizer, dict(settings)
        self._processor = processor = _load(source, self._settings)
        token_id = getattr(source.config(), "image_token_id", getattr(processor, "image_token_id", None))
        if not isinstance(getattr(processor, "image_token", None), str) or token_id is None:
            raise UnsuitedModelError(
                f"rlk cannot give {source.name} images: its processor names no token for them"
            )
        # A template writes the first. The tower's output replaces the second, which is usually the same.
        self._placeholder, self.token_id = processor.image_token, token_id
        self._literals = list(dict.fromkeys([self._placeholder, tokenizer.convert_ids_to_tokens(token_id)]))
        self._placeholder_id: int = tokenizer.convert_tokens_to_ids(self._placeholder)
        self._expansions: dict[Size, tuple[str, int]] = {}

    @property
    def chat_template(self) -> str | None:
        """The processor's own template, which may write images where the tokenizer's does not."""
        found = getattr(self._processor, "chat_template", None)
        return found if isinstance(found, str) else None

    @cached_property
    def probe(self) -> Image:
        """A small image of noise, with which a model is tried."""
        noise = np.random.default_rng(0).integers(0, 256, (4, 12, 3), np.uint8)
        return Image.of(PIL.Image.fromarray(noise).resize(_PROBE_SIZE, PIL.Image.Resampling.NEAREST))

    def render(self, chat: Sequence[Message], write: Callable[[list[Message]], str]) -> str:
        """Return what a template's `write` makes of a chat, with each image's name at its place.

        Where a message only spells the image token, that is marked as text.
        """
        images, text = list(images_in(list(chat))), write(self._escaped(list(chat)))
        for each in images:  # an image that the processor refuses is reported with its row
            self.count(each)
        first, *others = text.split(self._placeholder)
        if len(others) != len(images):
            raise ValueError(f"it writes {len(others)} of the chat's {len(images)} images")
        text = first + "".join(f"\ufdd0{each}\ufdd1{rest}" for each, rest in zip(images, others, strict=True))
        for number, literal in enumerate(self._literals):
            text = text.replace(chr(_FIRST_LITERAL + number), literal.join(_AS_TEXT))
        return text

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text that `render` has made, or of a part of one."""
        images = [image for name in _NAMED.findall(text) if (image := Image.by_name(name))]
        waiting = iter(images)
        ids = encode_marked_chat(
            self._tokenizer, _NAMED.sub(lambda _: self._expansion(next(waiting))[0], text)
        )
        tokens = (ImageToken(self.token_id, each, self.count(each)) for each in images)
        filling = (token for token in tokens for _ in range(token.count))
        return [next(filling, each) if each == self.token_id else each for each in ids] if images else ids

    def count(self, image: Image) -> int:
        """Return the number of an image's features, each of which takes a token."""
        return self._expansion(image)[1]

    def between(self, before: str, image: Image, after: str) -> list[int]:
        """Return the ids of an image between two texts, with no chat template."""
        return self.encode(f"{before}\ufdd0{image}\ufdd1{after}")

    def inputs(self, image: Image, before: str = "a", after: str = "a") -> dict[str, Any]:
        """Return the tensors that transformers' own forward pass takes for an image between two texts."""
        return dict(self._call(image.open(), before + self._placeholder + after, return_tensors="pt"))

    def collapsed(self, ids: Sequence[int]) -> list[int]:
        """Return ids with one placeholder for each image, for a server that expands those by itself."""
        found, end, after = list[int](), 0, ""
        for token, places in image_places(ids):
            text = self._expansion(token.image)[0]
            core = self._tokenizer.encode(text.strip(), add_special_tokens=False)
            before, _, following = text.partition(text.strip())
            start = places[0] - core.index(self.token_id)
            found += [*self._trimmed(ids[end:start], after, before), self._placeholder_id]
            end, after = start + len(core), following
        return [*found, *self._trimmed(ids[end:], after, "")]

    def without_sampled_placeholders(self, ids: Sequence[int]) -> list[int]:
        """Return ids with a letter for each image token that was sampled, which a server would expand."""
        letter, special = self.encode("a")[-1], (self._placeholder_id, self.token_id)
        return [letter if type(each) is int and each in special else each for each in ids]

    def write_settings(self, folder: Path) -> None:
        """Put the job's settings into the processor's files, which have been copied into a folder."""
        own = {key: each for key, each in self._settings.items() if key in _keys_of(type(self._processor))}
        of_images = {key: each for key, each in self._settings.items() if key not in own}
        whole, apart = folder / "processor_config.json", folder / "preprocessor_config.json"
        if of_images and apart.exists():
            apart.write_text(json.dumps(json.loads(apart.read_bytes()) | of_images, indent=2))
        if self._settings and (own or whole.exists()):
            config = (json.loads(whole.read_bytes()) if whole.exists() else {}) | own
            config.get("image_processor", {}).update(of_images)
            whole.write_text(json.dumps(config, indent=2))

    def _trimmed(self, ids: Sequence[int], first: str, last: str) -> list[int]:
        """Take the line breaks of the images around some ids off their ends, where they may have merged."""
        decode, kept = self._tokenizer.decode, list(ids)
        if first:
            count = ilen(takewhile(lambda each: decode([each]).isspace(), kept))
            kept[:count] = self.encode(decode(kept[:count]).removeprefix(first))
        if last:
            start = len(kept) - ilen(takewhile(lambda each: decode([each]).isspace(), reversed(kept)))
            kept[start:] = self.encode(decode(kept[start:]).removesuffix(last))
        return kept

    def _expansion(self, image: Image) -> tuple[str, int]:
        """Return the text that takes an image's place, and its number of features. Its size decides both."""
        if image.size not in self._expansions:
            blank = PIL.Image.new("RGB", image.size, "gray")
            found = self._call(blank, self._placeholder, return_text_replacement_offsets=True)
            ids, offsets = list(found["input_ids"][0]), found.get("text_replacement_offsets")
            text = offsets[0][0]["replacement"] if offsets and offsets[0] else self._tokenizer.decode(ids)
            self._expansions[image.size] = text, ids.count(self.token_id)
        return self._expansions[image.size]

    def _call(self, image: PIL.Image.Image, text: str, **options: Any) -> Any:
        if not getattr(self._processor.image_processor, "do_convert_rgb", False):
            image = image.convert("RGB")  # as transformers loads a file
        try:
            return self._processor(images=[[image]], text=[text], add_special_tokens=False, **options)
        except (ValueError, ArithmeticError) as error:
            size = f"{image.width} by {image.height} pixels"
            raise UnreadableImageError(
                f"{self._name} cannot read an image of {size}: {first_line(error)}"
            ) from None

    def _escaped(self, value: Any) -> Any:
        """Return messages with bare places for their images, and a stand-in for each spelt image token."""
        if is_image_part(value):
            return {"type": "image"}
        if isinstance(value, dict):
            return {key: self._escaped(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._escaped, value))
        if isinstance(value, str):
            value = _RESERVED.sub("\ufffd", value)
            for number, literal in enumerate(self._literals):
                value = value.replace(literal.join(_AS_TEXT), literal)
                value = value.replace(literal, chr(_FIRST_LITERAL + number))
        return value


def _keys_of(kind: Any) -> set[str]:
    """Return the settings that a class of processor takes itself, and does not hand to one of its parts."""
    return set(inspect.signature(kind).parameters) - {*kind.get_attributes(), "chat_template", "kwargs"}


def _load(source: PretrainedSource, settings: Mapping[str, Any]) -> Any:
    """Load a processor without its parts for video and sound, which would need further libraries."""
    config, holder = source.config(), source.holder_of("*processor_config.json")
    kind = transformers.PROCESSOR_MAPPING.get(type(config), None)
    if kind is None or "image_processor" not in kind.get_attributes():
        raise UnsuitedModelError(
            f"{source.name} reads no images; take a vision-language model, such as Qwen3-VL"
        )
    own = {key: each for key, each in settings.items() if key in _keys_of(kind)}
    # Qwen's processor writes its file's `max_pixels` into the `size` that it is given.
    of_images = {key: copy.deepcopy(each) for key, each in settings.items() if key not in own}
    parts = {"tokenizer": source.tokenizer(), "image_processor": holder.image_processor(**of_images)}
    known = {*parts["image_processor"].valid_kwargs.__annotations__, *_keys_of(kind)}
    if unknown := sorted(settings.keys() - known):
        raise UnsuitedModelError(
            f"model.processor: {source.name} has no '{unknown[0]}'; {suggest(unknown[0], known)}"
        )
    if "size" in settings and (size := dict(parts["image_processor"].size)) | settings["size"] != size:
        raise UnsuitedModelError(
            f"model.processor.size: {source.name} overrides it; set min_pixels and max_pixels"
        )
    changes = {"check_argument_for_proper_class": lambda *_: None, "__repr__": lambda _: kind.__name__}
    lenient: Any = type(kind.__name__, (kind,), changes)
    absent = dict.fromkeys(kind.get_attributes(), _Absent())
    return holder.load(lenient, "processor", **absent | parts | own)


class _Absent:
    """This stands for a part of a processor that is never called."""

    model_input_names = ()
