"""A causal or encoder-decoder model, with the two things that RL asks of it: score, and decode."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from trainer.text import seq2seq
from trainer.text.decoding import Decoder, Output, PlainDecoder, SharedDecoder
from trainer.text.layout import Group, lay_out, pack, scored_flags
from trainer.text.working_copy import WorkingCopy


class Policy(Protocol):
    """What a task needs of a model. A method steers decoding by wrapping a `LanguageModel` in one."""

    def predict(self, groups: Sequence[Group]) -> Output: ...

    def decoder(
        self, prompts: Sequence[Sequence[int]], siblings: int, width: int, new_tokens: int
    ) -> Decoder: ...


class LanguageModel:
    """`master` holds the fp32 weights that are trained, saved and exported; `module` computes."""

    def __init__(self, master: Any, dtype: torch.dtype, *, shares_prefix: bool) -> None:
        self.master, self.shares_prefix = master, shares_prefix
        self._copy = None if dtype == torch.float32 else WorkingCopy(master, dtype)
        self.module = self._copy.module if self._copy else master

    @classmethod
    def frozen(cls, master: Any, dtype: torch.dtype, *, shares_prefix: bool) -> "LanguageModel":
        """A model that is never trained, and so keeps only the weights that it computes with."""
        model = cls(master.requires_grad_(False), dtype, shares_prefix=shares_prefix)
        model.master, model._copy = model.module, None
        return model

    def refresh(self, *, frozen_too: bool = False) -> None:
        """Call after the master weights change."""
        if self._copy:
            self._copy.refresh(frozen_too=frozen_too)

    def predict(self, groups: Sequence[Group], *, logits: bool = True, packed: bool = False) -> Output:
        """The output before each scored completion token, for all completions end to end.

        Without `logits` the head does no work, and the output's logits have no rows. `packed` suits
        groups of one completion and of unlike lengths; a model that takes no custom mask is padded anyway.
        """
        like = self._head.weight
        if self.is_seq2seq:
            layout = seq2seq.lay_out(self.module, groups)
        elif packed and self.shares_prefix:
            layout = pack(groups, like.device, like.dtype)
        else:
            layout = lay_out(groups, self.shares_prefix, like.device, like.dtype)
        scored = scored_flags(groups)
        predicting = layout.predicting if scored is None else layout.predicting[scored.to(like.device)]
        return self._forward(predicting, logits, **layout.inputs, use_cache=False)[0]

    def decoder(
        self,
        prompts: Sequence[Sequence[int]],
        siblings: int,
        width: int,
        new_tokens: int,
        *,
        logits: bool = True,
    ) -> Decoder:
        forward = partial(self._forward, logits=logits)
        if self.is_seq2seq:
            return seq2seq.Seq2SeqDecoder(forward, self.module, prompts, siblings, width)
        if self.shares_prefix:
            return SharedDecoder(forward, prompts, siblings, width, new_tokens, self._head.weight)
        return PlainDecoder(forward, prompts, siblings, width, self._head.weight)

    @property
    def is_seq2seq(self) -> bool:
        return bool(self.master.config.is_encoder_decoder)

    @property
    def hidden_size(self) -> int:
        return self._head.weight.shape[1]

    @property
    def _head(self) -> Any:
        return self.module.get_output_embeddings()

    def _forward(self, predicting: Tensor, logits: bool, **inputs: Any) -> tuple[Output, Any]:
        """Positions are picked at the head's input, so what the model does to its logits still applies."""
        picked = []

        def pick(head: Any, arguments: tuple[Tensor]) -> Tensor:
            picked.append(arguments[0].flatten(0, 1).index_select(0, predicting))
            return picked[0][None] if logits else picked[0][None, :0]

        with self._head.register_forward_pre_hook(pick):
            result = self.module(**inputs)
        return Output(result.logits.squeeze(0), picked[0]), getattr(result, "cache", None)


def why_not_shared(master: Any, longest: int) -> str | None:
    """Why this fp32 model must take the plain path for sequences of up to `longest` tokens, if it must."""
    config = master.config.get_text_config()
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    if window and window < longest:
        return f"it attends within a window of {window} tokens"
    if "local" in getattr(config, "attention_layers", ()):
        return "it has local attention layers"
    if {"linear_attention", "mamba", "conv"} & set(getattr(config, "layer_types", None) or ()):
        return "it has recurrent layers"
    try:
        agrees = _shared_path_agrees(master)
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        return f"it does not take a custom attention mask ({type(error).__name__})"
    return None if agrees else "it gives other logits when completions share a prompt"


@torch.no_grad()
def _shared_path_agrees(master: Any) -> bool:
    shared, plain = (LanguageModel(master, torch.float32, shares_prefix=share) for share in (True, False))
    groups = [Group([1, 2, 3], [[3, 1], [2, 3]]), Group([2], [[1, 1], [3, 2]])]
    decoder = shared.decoder([group.prompt for group in groups], siblings=2, width=3, new_tokens=2)
    firsts = torch.tensor([3, 2, 1, 3], device=master.device)
    decoded = torch.stack([decoder.start().logits, decoder.advance(firsts).logits], dim=1).flatten(0, 1)
    expected = plain.predict(groups).logits.log_softmax(-1)
    candidates = (shared.predict(groups).logits, decoded)
    return all(torch.allclose(logits.log_softmax(-1), expected, atol=2e-3, rtol=0) for logits in candidates)
