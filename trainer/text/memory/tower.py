"""What config.json says of a vision tower's memory, and of the tokens that an image takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer.data.images import Size

_QWENS_MOST_PIXELS, _MOST_TILES = 12_845_056, 17  # the defaults of Qwen2.5-VL's processor, and of SmolVLM's


@dataclass(frozen=True)
class Tower:
    """The dimensions of a vision transformer, with the projection to its language model."""

    hidden: int
    inner: int
    layers: int
    patch: int  # pixels on a side
    patches_in_a_token: int
    side: int  # the pixels on a side of every image or tile; 0 if each image keeps its own size
    has_tiles: bool
    weights: int

    @classmethod
    def of(cls, config: Mapping[str, Any], text_hidden: int) -> "Tower | None":
        """Read the dimensions from a whole config.json, or return None if it has no tower that is known."""
        if not isinstance(vision := config.get("vision_config"), Mapping):
            return None

        def size(*names: str) -> int:
            found = (each.get(name) for name in names for each in (vision, config))
            return next((each for each in found if type(each) is int), 0)

        hidden, layers, patch = (
            size("embed_dim", "hidden_size"),
            size("depth", "num_hidden_layers"),
            size("patch_size"),
        )
        if not (hidden and layers and patch):
            return None
        inner, merge = size("intermediate_size") or 4 * hidden, size("spatial_merge_size")
        side = 0 if merge else size("image_size")
        patches = (merge or size("scale_factor") or 1) ** 2
        if tokens := size("mm_tokens_per_image"):
            patches = max(1, (side // patch) ** 2 // tokens)
        block = hidden * (4 * hidden + (2 + (vision.get("hidden_act") == "silu")) * inner)
        projection = hidden * (1 if tokens else patches) * (text_hidden + merge**2 * hidden)
        projections = 1 + len(vision.get("deepstack_visual_indexes") or ())
        weights = layers * block + projections * projection + 3 * patch**2 * hidden
        return cls(hidden, inner, layers, patch, patches, side, bool(size("scale_factor")), weights)

    def tokens(self, size: Size, settings: Mapping[str, Any]) -> int:
        """Guess an image's tokens under a job's `model.processor`. A run counts them with the processor."""
        in_a_token = self.patch**2 * self.patches_in_a_token
        if not self.side:
            most = settings.get("max_pixels") or settings.get("size", {}).get("longest_edge")
            return math.ceil(min(math.prod(size), most or _QWENS_MOST_PIXELS) / in_a_token)
        tiles = _MOST_TILES if self.has_tiles and settings.get("do_image_splitting", True) else 1
        return tiles * int(settings.get("image_seq_len") or self.side**2 // in_a_token)

    def kept_per_token(self, itemsize: int) -> int:
        """Return the bytes that one block keeps for the backward pass, for the patches of one token."""
        return itemsize * self.patches_in_a_token * (10 * self.hidden + 3 * self.inner)
