"""A model's head, and the distribution over the next token, which sampling and scoring both use.

The head runs apart from the trunk, so that a pass need never hold all its logits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainer.engine.distributed.context_parallel import ContextGroup
from trainer.engine.hardware import to_device
from trainer.rl import maths
from trainer.rl.tensors import by_rows
from trainer.text.kernels import Kernels, load_kernels
from trainer.text.kernels.types import LogitsProcessor
from trainer.text.memory.sizing import LOGITS_AT_ONCE
from trainer.text.models.layout import scored_flags
from trainer.text.types import Group, LogProbs


@dataclass(frozen=True)
class ModelOutput:
    """A model's state before each of N tokens."""

    hidden: Tensor  # [N, H], what the head reads
    logits_at: Callable[[slice], Tensor]
    vocabulary: int
    kernels: Kernels = field(default_factory=lambda: load_kernels("torch"))  # that should read the logits
    context_group: ContextGroup | None = None  # the ranks that all have this output, and share `reduce`

    @property
    def logits(self) -> Tensor:
        """All the [N, V] logits, computed anew. `reduce` needs less memory."""
        return self.logits_at(slice(None))

    def reduce(self, function: Callable[[Tensor, slice], Tensor], copies: int = 1) -> Tensor:
        """Apply `function(logits, rows)` to a chunk of rows at a time, and join the results as [..., N].

        The backward pass computes a chunk's logits again, but for the last one, which it needs first.
        Chunks are smaller for a function whose gradient keeps several `copies` of the logits.
        """

        def of(rows: slice) -> Tensor:
            return function(self.logits_at(rows), rows)

        # Small chunks cost nothing where they need not be computed again.
        most = LOGITS_AT_ONCE[self.hidden.device.type] // (copies if torch.is_grad_enabled() else 8)
        count, size = len(self.hidden), max(1, most // self.vocabulary)

        def in_chunks(own: range) -> Tensor:
            ends = reversed(range(own.stop, own.start, -size))
            *earlier, last = [slice(max(own.start, end - size), end) for end in ends]
            found = [checkpoint(of, rows, use_reentrant=False, preserve_rng_state=False) for rows in earlier]
            return torch.cat([*found, of(last)], dim=-1)

        return (
            self.context_group.map_rows(in_chunks, count) if self.context_group else in_chunks(range(count))
        )


class LmHead:
    """The output layer, and what the common model families then do to its logits."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self._layer = model.get_output_embeddings()
        self._cap = getattr(config, "final_logit_softcapping", None)
        self._scale = (getattr(config, "logit_scale", None) or 1) / (
            getattr(config, "logits_scaling", None) or 1
        )

    def __call__(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._layer(hidden)
        if self._scale != 1:
            logits = logits * self._scale
        return (logits / self._cap).tanh() * self._cap if self._cap else logits


@torch.no_grad()
def is_separable(model: Any) -> bool:
    """Say whether `LmHead` alone gives this model's logits, for an input large enough to meet any cap."""
    layer = model.get_output_embeddings()
    hidden = 10 * torch.arange(layer.weight.shape[1]).to(layer.weight).sin().view(1, 1, -1)
    ids = torch.zeros(1, 1, dtype=torch.long, device=hidden.device)
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    with layer.register_forward_pre_hook(lambda *_: hidden):
        expected = model(**inputs, use_cache=False).logits
    found = LmHead(model)(hidden)
    return found.shape == expected.shape and torch.allclose(found, expected.to(found), rtol=1e-4, atol=1e-4)


@dataclass(frozen=True)
class Tokens:
    """The scored completion tokens of some groups, laid end to end."""

    ids: Tensor  # [N]
    offsets: Tensor  # [N] each token's place in its completion
    mask: Tensor  # [S, T] which places each completion fills

    @classmethod
    def of(cls, groups: Sequence[Group], device: torch.device) -> "Tokens":
        """Return the groups' scored completion tokens, on a device."""
        completions = [completion for group in groups for completion in group.completions]
        lengths = torch.tensor([len(completion) for completion in completions])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        ids = torch.tensor([token for completion in completions for token in completion])
        if (scored := scored_flags(groups)) is not None:
            ids, mask = ids[scored], mask.index_put((mask,), scored)
        return cls(*(to_device(each, device) for each in (ids, mask.nonzero()[:, 1].contiguous(), mask)))

    def padded(self, values: Tensor) -> Tensor:
        """Spread [N] values out to [S, T], with zeros after each completion's end."""
        # Indexing by the mask itself would make the host wait for its count.
        places = torch.nonzero_static(self.mask.flatten(), size=len(values))[:, 0]
        return values.new_zeros(self.mask.numel()).index_copy(0, places, values).view(self.mask.shape)


@dataclass(frozen=True)
class Distribution(LogitsProcessor):
    """A `LogitsProcessor` that also scores given tokens."""

    @classmethod
    def of(cls, processor: LogitsProcessor) -> "Distribution":
        """Return the distribution with a processor's settings."""
        return cls(**vars(processor))

    def logprobs(self, output: ModelOutput, tokens: Tokens, *, entropy: bool = False) -> LogProbs:
        """Return the tokens' [N] log-probabilities, from one pass that never holds all the logits.

        They have a first derivative only.
        """
        forms = (self, self.untruncated()) if self.truncates else (self,)

        def of_a_chunk(logits: Tensor, rows: slice) -> Tensor:
            ids, offsets = tokens.ids[rows], tokens.offsets[rows]
            found = [output.kernels.token_logprobs(logits, ids, offsets, each) for each in forms]
            if entropy:
                found.append(by_rows(lambda *part: maths.entropy(self.scores(*part)), logits, offsets))
            return torch.stack(found) if len(found) > 1 else found[0][None]

        found = output.reduce(of_a_chunk, copies=8 if entropy else 1).unbind()
        return LogProbs(found[0], found[len(forms) - 1], found[-1] if entropy else None)
