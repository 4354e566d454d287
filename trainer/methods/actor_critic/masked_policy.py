"""A policy that decodes beside its mask model, and draws only the tokens that the mask allows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.methods.actor_critic import masking
from trainer.methods.actor_critic.settings import MaskSettings
from trainer.text.decoding import Decoder, Output
from trainer.text.head import Prediction
from trainer.text.layout import Group
from trainer.text.model import LanguageModel
from trainer.text.task import Task


class MaskedPolicy:
    """With `record`, `masks` gains a list for each sequence decoded, of one packed mask for each token."""

    def __init__(
        self,
        policy: LanguageModel,
        mask_model: LanguageModel,
        task: Task,
        settings: MaskSettings,
        *,
        record: bool = False,
    ) -> None:
        self._models, self._distribution, self._settings = (policy, mask_model), task.distribution, settings
        self._special = sorted({*task.codec.tokenizer.all_special_ids, *task.codec.stop_ids})
        self._record = record
        self.masks: list[list[Tensor]] = []

    def predict(self, groups: Sequence[Group]) -> Prediction:
        """Unmasked, as the KL penalty and perplexity need it."""
        return self._models[0].predict(groups)

    def decoder(
        self, prompts: Sequence[Sequence[int]], siblings: int, width: int, new_tokens: int
    ) -> Decoder:
        decoders = [model.decoder(prompts, siblings, width, new_tokens) for model in self._models]
        records: list[list[Tensor]] = [[] for _ in range(len(prompts) * siblings if self._record else 0)]
        self.masks += records
        return _MaskedDecoder(self, decoders, records)

    def allowed(self, mask_logits: Tensor, offset: int) -> Tensor:
        offsets = torch.full((len(mask_logits),), offset, device=mask_logits.device)
        probabilities = self._distribution.scores(mask_logits, offsets).softmax(-1)
        # More than the stop tokens, or an evaluation's minimum length could leave nothing to draw.
        fewest = max(self._settings.min_tokens, len(self._distribution.stop_ids) + 1)
        special = [token for token in self._special if token < mask_logits.shape[1]]
        return masking.plausible(probabilities, self._settings.top_p, fewest, special)


class _MaskedDecoder:
    def __init__(
        self, policy: MaskedPolicy, decoders: Sequence[Decoder], records: list[list[Tensor]]
    ) -> None:
        self._policy, self._decoders, self._records = policy, decoders, records
        self._offset = 0

    def start(self) -> Output:
        return self._masked(*(decoder.start() for decoder in self._decoders))

    def advance(self, tokens: Tensor) -> Output:
        self._offset += 1
        return self._masked(*(decoder.advance(tokens) for decoder in self._decoders))

    def keep(self, sequences: Tensor) -> None:
        for decoder in self._decoders:
            decoder.keep(sequences)
        if self._records:
            self._records = [self._records[number] for number in sequences.tolist()]

    def _masked(self, own: Output, mask_models: Output) -> Output:
        allowed = self._policy.allowed(mask_models.logits, self._offset)
        if self._records:
            for record, packed in zip(self._records, masking.pack(allowed), strict=True):
                record.append(packed)
        return Output(own.logits.where(allowed, -torch.inf), own.hidden)
