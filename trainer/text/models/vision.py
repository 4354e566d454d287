"""Give a vision-language model images: encode each once, and put its features at its tokens' places.

An image's features are whatever transformers' own forward pass hands to the language model for it: its
embeddings, Qwen3-VL's further inputs to the early layers, and M-RoPE's positions. A pass then runs with no
pixels, and gets those at the language model's entrance. So nothing here knows a family of models.
"""

import inspect
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainer.data.images import Image, Size
from trainer.engine.distributed.context_parallel import ContextGroup
from trainer.engine.distributed.sharding import full_tensors, is_sharded
from trainer.engine.hardware import to_device
from trainer.errors import RlkError
from trainer.text.config.prompts import image_places
from trainer.text.memory.sizing import IMAGE_CACHE
from trainer.text.models.mixed_precision import copy_of
from trainer.text.models.parts import text_trunk, tower_weights

if TYPE_CHECKING:
    from trainer.text.data.image_processor import ImageProcessor

# By these a model such as Gemma 3 learns which tokens may see their whole image.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class Piece(NamedTuple):
    """The positions of one sequence that a pass feeds, from its flat place `start` on."""

    tokens: Sequence[int]  # from the sequence's beginning
    fed: range
    start: int


@dataclass(frozen=True)
class Placement:
    """The images of a pass of N tokens, M of which stand for their features."""

    places: np.ndarray  # [M], ascending
    values: Tensor | None  # [1 + layers, M, H]: the embeddings, and what is added after the first layers
    shifts: np.ndarray  # [3, N]: what M-RoPE adds to each token's position in time, height and width

    def own_slice(self, group: ContextGroup) -> "Placement":
        """Return the part that lies in this rank's slice of a packed row."""
        shifts = group.own_slice(torch.from_numpy(self.shifts.T)).numpy().T
        start = group.rank * shifts.shape[1]
        first, end = np.searchsorted(self.places, [start, start + shifts.shape[1]])
        values = None if self.values is None else self.values[:, first:end]
        return Placement(self.places[first:end] - start, values, shifts)


class ImageEncoder:
    """This runs a model's tower on one image at a time, so that no feature's bits depend on a batch.

    It keeps the latest features on the host. The sampler, the trainer and the reference share one.
    """

    def __init__(
        self, processor: "ImageProcessor", module: Any = None, *, has_gradient: bool = False
    ) -> None:
        """Without a `module`, `take_tower` gives it one. An encoder that `has_gradient` serves one pass."""
        self.processor, self.module, self._has_gradient = processor, module, has_gradient
        self._features, self._bytes = OrderedDict[str, Tensor](), 0
        # What M-RoPE adds to the position of each feature, and lastly to that of all later tokens.
        self._shifts: dict[Size, np.ndarray] = {}

    @torch.no_grad()
    def take_tower(self, skeleton: Any, weights: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        """Encode with a model's present `weights` from now on. If they are shards, every rank calls this."""
        names = tower_weights(skeleton)
        shards = [weights[name].detach().to(dtype) for name in names if is_sharded(weights[name])]
        whole = (each.clone() for each in full_tensors(iter(shards)))
        values = {
            each: next(whole) if is_sharded(weights[name]) else weights[name] for name, each in names.items()
        }
        # The text side never runs here, but for the embeddings of the few tokens around an image.
        embeddings = skeleton.get_input_embeddings()
        zero = next(iter(values.values())).new_zeros((), dtype=dtype)
        values[embeddings.weight] = zero.expand(embeddings.num_embeddings, embeddings.embedding_dim)
        made = copy_of(
            skeleton, lambda each: nn.Parameter(values.get(each, zero).detach(), requires_grad=False)
        )
        self.module, self._bytes = made.to(zero.device), 0
        self._features.clear()

    def place(self, pieces: Iterable[Piece], size: int) -> Placement | None:
        """Return the images of a pass of `size` tokens, or None if they do not concern it."""
        places, values, shifts = list[np.ndarray](), list[Tensor](), np.zeros((3, size), np.int64)
        for tokens, fed, start in pieces:
            own_shifts = shifts[:, start : start + len(fed)]
            for token, listed in image_places(tokens[: fed.stop]):
                first, own = int(np.searchsorted(listed, fed.start)), np.array(listed) - fed.start
                if first < len(own):
                    places.append(start + own[first:])
                    values.append(self._features_of(token.image, token.count)[:, first : len(own)])
                shift = self._shifts_of(token.image, token.count)
                own_shifts[:, own[first:]] += shift[:, first : len(own)]
                own_shifts[:, max(0, own[-1] + 1) :] += shift[:, -1:]
        if self._has_gradient and torch.is_grad_enabled() and not values:
            # All ranks must have a gradient for the same weights, even if it is zero.
            probe = self.processor.probe
            places, values = (
                [np.zeros(0, np.int64)],
                [self._features_of(probe, self.processor.count(probe))[:, :0]],
            )
        if not values:
            return Placement(np.zeros(0, np.int64), None, shifts) if shifts.any() else None
        return Placement(np.concatenate(places), torch.cat(values, 1), shifts)

    def shift_after(self, ids: Sequence[int]) -> int:
        """Return what the images among some ids add to the rotary position of every later token."""
        return sum(int(self._shifts_of(each.image, each.count)[0, -1]) for each, _ in image_places(ids))

    def _shifts_of(self, image: Image, count: int) -> np.ndarray:
        if image.size not in self._shifts:
            self._features_of(image, count)
        return self._shifts[image.size]

    def _features_of(self, image: Image, count: int) -> Tensor:
        if (name := str(image)) not in self._features:
            with torch.set_grad_enabled(self._has_gradient and torch.is_grad_enabled()):
                found = self._encode(image)
            if found.shape[1] != count:
                raise RlkError(
                    f"the model makes {found.shape[1]} features of an image that has {count} tokens"
                )
            self._features[name] = found if self._has_gradient else found.cpu()
            self._bytes += found.nbytes
        self._features.move_to_end(name)
        while self._bytes > IMAGE_CACHE and len(self._features) > 1:
            self._bytes -= self._features.popitem(last=False)[1].nbytes
        return self._features[name]

    def _encode(self, image: Image) -> Tensor:
        """Run the model on an image between two letters, up to the entrance of its language model."""
        inputs = inputs_for(self.module, self.processor.inputs(image))
        given = _arguments_of_the_trunk(self.module, inputs)
        if given.get("inputs_embeds") is None:
            raise RlkError("the model does not put an image's features among the embeddings of its text")
        ids = inputs["input_ids"][0].cpu()
        places = (ids == self.processor.token_id).nonzero()[:, 0]
        shifts, positions = torch.zeros(3, len(ids), dtype=torch.long), given.get("position_ids")
        if positions is not None and positions.ndim == 3:
            shifts = positions[-3:, 0].cpu() - torch.arange(len(ids))
        self._shifts[image.size] = shifts[:, [*places.tolist(), -1]].numpy()
        embeddings = given["inputs_embeds"][0].index_select(0, places.to(inputs["input_ids"].device))
        return torch.stack([embeddings, *(given.get("deepstack_visual_embeds") or ())])


def inputs_for(module: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a processor's tensors on a model's device, and its pixels in the model's type."""
    like = module.get_input_embeddings().weight
    return {
        name: each.to(like.device, like.dtype if each.is_floating_point() else None)
        if isinstance(each, Tensor)
        else each
        for name, each in inputs.items()
    }


class _ReachedError(Exception):
    """This ends a forward pass at the entrance of the language model."""


def _arguments_of_the_trunk(module: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}

    def stop(trunk: Any, arguments: Any, options: dict[str, Any]) -> None:
        found.update(options)
        raise _ReachedError

    with text_trunk(module).register_forward_pre_hook(stop, with_kwargs=True), suppress(_ReachedError):
        module(**inputs, use_cache=False)
    return found


@contextmanager
def placed(module: Any, images: Placement | None) -> Iterator[None]:
    """Within this, a model's forward pass reads the `images`. It must be given its tokens' `position_ids`."""
    if images is None:
        yield
        return
    with (
        module.register_forward_pre_hook(partial(_add_token_types, images), with_kwargs=True),
        text_trunk(module).register_forward_pre_hook(partial(_add_features, images), with_kwargs=True),
    ):
        yield


def _is_an_image(images: Placement, like: Tensor) -> Tensor:
    """Return a mask of the shape [B, T] that `like` begins with, on its device."""
    mask = np.zeros(images.shifts.shape[1], bool)
    mask[images.places] = True
    return to_device(torch.from_numpy(mask), like.device).view(like.shape[:2])


def _add_token_types(images: Placement, module: Any, arguments: Any, options: dict[str, Any]) -> Any:
    names = inspect.signature(module.forward).parameters.keys() & _TOKEN_TYPES
    return arguments, options | dict.fromkeys(names, _is_an_image(images, options["input_ids"]).long())


def _add_features(images: Placement, trunk: Any, arguments: Any, options: dict[str, Any]) -> Any:
    embeddings, changes = options["inputs_embeds"], {}
    if images.values is not None:
        own, *deeper = images.values.to(embeddings.device, embeddings.dtype)
        mask = _is_an_image(images, embeddings)
        changes["inputs_embeds"] = embeddings.masked_scatter(mask[..., None], own)
        changes |= {"visual_pos_masks": mask, "deepstack_visual_embeds": deeper} if deeper else {}
    if images.shifts.any():
        shifts = to_device(torch.from_numpy(np.ascontiguousarray(images.shifts)), embeddings.device)
        changes["position_ids"] = options["position_ids"] + shifts.view(3, *embeddings.shape[:2])
    return arguments, options | changes
