"""The simple engine's decoders, which feed a model one token at a time for K completions of G prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from trainer.text.models.layout import Layout, right_padded
from trainer.text.models.vision import ImageEncoder, Piece
from trainer.text.types import Group


@dataclass(frozen=True)
class DecoderOutput:
    """A model's prediction of the next token of each of N sequences."""

    logits: Tensor  # [N, V]
    hidden: Tensor  # [N, H], what the model's head reads


class Forward(Protocol):
    """A model's forward pass, as a decoder calls it."""

    def __call__(self, predicting: Tensor, **inputs: Any) -> tuple[DecoderOutput, Any]:
        """Run the model, and return its output at the flat positions `predicting` and its KV cache."""


class Decoder(Protocol):
    """This decodes a closed batch of sequences, and holds their KV cache."""

    def prefill(self) -> DecoderOutput:
        """Prefill the prompts, and predict the first token of each of the G * K sequences."""

    def decode(self, tokens: Tensor) -> DecoderOutput:
        """Append a token to each sequence, and predict the next."""

    def select(self, sequences: Tensor) -> None:
        """Go on with these sequences only, in this order. Beam search, with K = 1, may name one twice."""


def _left_padded(
    prompts: Sequence[Sequence[int]], width: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Return [B, T] ids, their mask, and positions that start at each row's first real token."""
    ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=device)
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
    positions = torch.arange(width, device=device) - (width - lengths[:, None])
    return ids, positions >= 0, positions.clamp(min=0)


def _last_of_each_row(ids: Tensor) -> Tensor:
    rows, width = ids.shape
    return torch.arange(1, rows + 1, device=ids.device) * width - 1


class PlainDecoder:
    """A `Decoder` with a row for each sequence, an ordinary mask and the model's own KV cache."""

    def __init__(
        self,
        forward: Forward,
        prompts: Sequence[Sequence[int]],
        group_size: int,
        width: int,
        device: torch.device,
        images: ImageEncoder | None = None,
    ) -> None:
        self._forward, self._images = forward, None
        repeated = [prompt for prompt in prompts for _ in range(group_size)]
        self._ids, real, self._positions = _left_padded(repeated, width, device)
        self._mask = real.long()
        self._cache: Any = None
        self._live = torch.arange(len(repeated), device=device)
        if images:
            pieces = (
                Piece(each, range(len(each)), (n + 1) * width - len(each)) for n, each in enumerate(repeated)
            )
            self._images = images.place(pieces, len(repeated) * width)

    def prefill(self) -> DecoderOutput:
        if not self._images:
            return self._run()
        output = self._run(images=self._images)
        shifts = torch.tensor(
            self._images.shifts[0].reshape(self._ids.shape)[:, -1:], device=self._ids.device
        )
        self._positions, self._images = self._positions + shifts, None  # no prompt ends within an image
        return output

    def decode(self, tokens: Tensor) -> DecoderOutput:
        self._ids = self._ids.new_zeros(len(self._ids), 1).index_put_((self._live,), tokens[:, None])
        self._positions = self._positions[:, -1:] + 1
        self._mask = torch.cat([self._mask, torch.ones_like(self._ids)], dim=1)
        return self._run()

    def select(self, sequences: Tensor) -> None:
        # Not every kind of cache can drop rows, so finished ones stay and only skip the head.
        self._live = self._live[sequences]
        if len(self._live.unique()) < len(self._live):  # beams that fork need a row each
            rows, self._live = self._live, torch.arange(len(self._live), device=sequences.device)
            self._ids, self._positions, self._mask = self._ids[rows], self._positions[rows], self._mask[rows]
            self._cache.reorder_cache(rows)

    def _run(self, **more: Any) -> DecoderOutput:
        inputs = {"input_ids": self._ids, "position_ids": self._positions, "attention_mask": self._mask}
        predicting = _last_of_each_row(self._ids)[self._live]
        output, self._cache = self._forward(predicting, **inputs, **more, cache=self._cache, use_cache=True)
        return output


def lay_out_seq2seq(module: Any, groups: Sequence[Group]) -> Layout:
    """Encode the prompts, and return a layout with a right-padded decoder row for each completion."""
    prompts = [group.prompt.ids for group in groups]
    owners = [number for number, group in enumerate(groups) for _ in group.completions]
    fed = [[start_id(module), *completion[:-1]] for group in groups for completion in group.completions]
    ids, real = right_padded(fed, max(map(len, fed)), module.device)
    encoded = _encode(module, prompts, max(map(len, prompts)), torch.tensor(owners, device=module.device))
    return Layout(_as_inputs(*encoded) | {"decoder_input_ids": ids}, real.flatten().nonzero()[:, 0])


class Seq2SeqDecoder:
    """A `Decoder` for an encoder-decoder model, with a decoder row for each sequence."""

    def __init__(
        self, forward: Forward, module: Any, prompts: Sequence[Sequence[int]], group_size: int, width: int
    ) -> None:
        self._forward, self._module, self._group_size = forward, module, group_size
        self._prompts, self._width = prompts, width
        self._cache: Any = None

    def prefill(self) -> DecoderOutput:
        owners = torch.arange(len(self._prompts), device=self._module.device)
        owners = owners.repeat_interleave(self._group_size)
        self._states, self._mask = _encode(self._module, self._prompts, self._width, owners)
        return self.decode(torch.full_like(owners, start_id(self._module)))

    def decode(self, tokens: Tensor) -> DecoderOutput:
        inputs = _as_inputs(self._states, self._mask) | {"decoder_input_ids": tokens[:, None]}
        everywhere = torch.arange(len(tokens), device=tokens.device)
        output, self._cache = self._forward(everywhere, **inputs, cache=self._cache, use_cache=True)
        return output

    def select(self, sequences: Tensor) -> None:
        self._states, self._mask = self._states[sequences], self._mask[sequences]
        self._cache.batch_select_indices(sequences)


def start_id(module: Any) -> int:
    """Return the token that the model's decoder starts from."""
    configured = getattr(module.config, "decoder_start_token_id", None)
    return module.generation_config.decoder_start_token_id if configured is None else configured


def _encode(
    module: Any, prompts: Sequence[Sequence[int]], width: int, owners: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the encoder's states and mask for each decoder row. `owners` gives each row's prompt."""
    # On the right, since BART counts positions from the start of the row.
    ids, real = right_padded(prompts, width, module.device)
    states = module.get_encoder()(input_ids=ids, attention_mask=real.long()).last_hidden_state
    return states.index_select(0, owners), real.long()[owners]


def _as_inputs(states: Tensor, mask: Tensor) -> dict[str, Any]:
    return {"encoder_outputs": (states,), "attention_mask": mask}
