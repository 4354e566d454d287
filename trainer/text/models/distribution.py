"""The distribution over the next token. Sampling and scoring both use it, so they cannot disagree."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.engine.hardware import to_device
from trainer.rl import losses
from trainer.rl.chunking import by_rows
from trainer.text.kernels.types import LogitsProcessor
from trainer.text.models.head import ModelOutput
from trainer.text.models.layout import scored_flags
from trainer.text.types import Group, LogProbs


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
                found.append(by_rows(lambda *part: losses.entropy(self.scores(*part)), logits, offsets))
            return torch.stack(found) if len(found) > 1 else found[0][None]

        found = output.reduce(of_a_chunk, copies=8 if entropy else 1).unbind()
        return LogProbs(found[0], found[len(forms) - 1], found[-1] if entropy else None)
