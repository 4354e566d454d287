"""A causal or encoder-decoder model, with the two things that RL asks of it: score, and decode."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from trainer.engine.sharding import Shards
from trainer.text import seq2seq
from trainer.text.decoding import Decoder, Output, PlainDecoder
from trainer.text.head import Head, Prediction, is_separable
from trainer.text.layout import Group, in_rows, scored_flags
from trainer.text.sharded_copy import ShardedCopy
from trainer.text.shared_decoder import SharedDecoder
from trainer.text.tiles import in_one_row
from trainer.text.working_copy import WorkingCopy


class Scorer(Protocol):
    def predict(self, groups: Sequence[Group]) -> Prediction: ...


class Policy(Scorer, Protocol):
    """What a task needs of a model. A method steers decoding by wrapping a `LanguageModel` in one."""

    def decoder(
        self, prompts: Sequence[Sequence[int]], siblings: int, width: int, new_tokens: int
    ) -> Decoder: ...


@dataclass(frozen=True)
class Execution:
    """How a model computes. None of it changes the maths."""

    dtype: torch.dtype = torch.float32
    shares_prefix: bool = False  # the fast path
    cuda_graphs: bool = False
    shards: Shards | None = None


class LanguageModel:
    """`master` is the fp32 model that is trained, saved and exported; `module` computes."""

    def __init__(self, master: Any, execution: Execution) -> None:
        self.execution, self.is_seq2seq = execution, bool(master.config.is_encoder_decoder)
        self.vocabulary, self.hidden_size = master.get_output_embeddings().weight.shape
        self._head_is_separable = is_separable(master)
        dtype, shards, planned = execution.dtype, execution.shards, execution.shares_prefix
        self._copy = (
            ShardedCopy(master, dtype, shards, self._idle_pass, planned=planned)
            if shards
            else WorkingCopy(master, dtype, planned=planned)
        )
        self.module, self.device = self._copy.module, self._copy.device

    @classmethod
    def frozen(cls, master: Any, execution: Execution) -> "LanguageModel":
        """A model that is never trained, and so keeps only the weights that it computes with."""
        model = cls(master.requires_grad_(False), execution)
        model._copy.freeze()
        return model

    @property
    def master(self) -> Any:
        return self._copy.master

    def named_parameters(self, prefix: str = "") -> Iterator[tuple[str, nn.Parameter]]:
        """The fp32 weights, or this rank's shards of them."""
        return ((prefix + name, weight) for name, weight in self._copy.weights.items())

    def refresh(self, *, frozen_too: bool = False) -> None:
        """Call on every rank after the weights change."""
        self._copy.refresh(frozen_too=frozen_too)

    def predict(self, groups: Sequence[Group]) -> Prediction:
        """The state before each scored completion token, for all completions end to end."""
        hidden, logits = self._copy.run(partial(self._read, groups))
        if logits is not None:
            return Prediction(hidden, logits.__getitem__, self.vocabulary)
        head = Head(self.module)
        return Prediction(hidden, lambda rows: head(hidden[rows]), self.vocabulary)

    def decoder(
        self, prompts: Sequence[Sequence[int]], siblings: int, width: int, new_tokens: int
    ) -> Decoder:
        module = self._copy.to_decode()
        if self.is_seq2seq:
            return seq2seq.Seq2SeqDecoder(partial(_forward, module), module, prompts, siblings, width)
        if not self.execution.shares_prefix:
            return PlainDecoder(partial(_forward, module), prompts, siblings, width, self.device)
        shape, graphs = (siblings, width, new_tokens), self.execution.cuda_graphs
        return SharedDecoder(module.base_model, Head(module), prompts, *shape, cuda_graphs=graphs)

    def _read(self, groups: Sequence[Group]) -> tuple[Tensor, Tensor | None]:
        """The hidden states, and their logits if the head cannot run apart."""
        if self.is_seq2seq:
            layout = seq2seq.lay_out(self.module, groups)
        else:
            layout = (in_one_row if self.execution.shares_prefix else in_rows)(groups, self.device)
        scored = scored_flags(groups)
        predicting = layout.predicting if scored is None else layout.predicting[scored.to(self.device)]
        wanted = not self._head_is_separable
        output, _ = _forward(self.module, predicting, wanted, **layout.inputs, use_cache=False)
        return output.hidden, output.logits if wanted else None

    def _idle_pass(self) -> Tensor:
        return self.predict([Group([0], [[0]])]).logits.sum()


def _forward(module: Any, predicting: Tensor, logits: bool = True, **inputs: Any) -> tuple[Output, Any]:
    """Positions are picked at the head's input, so what the model does to its logits still applies."""
    picked = []

    def pick(head: Any, arguments: tuple[Tensor]) -> Tensor:
        picked.append(arguments[0].flatten(0, 1).index_select(0, predicting))
        return picked[0][None] if logits else picked[0][None, :0]

    with module.get_output_embeddings().register_forward_pre_hook(pick):
        result = module(**inputs)
    return Output(result.logits.squeeze(0), picked[0]), getattr(result, "cache", None)
