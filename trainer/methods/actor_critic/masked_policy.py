"""NLPO's logits hook: the policy decodes beside its mask model, and draws only what the mask allows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.methods.actor_critic import masking
from trainer.methods.actor_critic.settings import MaskSettings
from trainer.text.loader import ModelLoader
from trainer.text.models.decoders import DecoderOutput
from trainer.text.models.head import ModelOutput
from trainer.text.models.language_model import LanguageModel
from trainer.text.types import Group


class MaskedPolicy:
    """A `LogitsHook`. With `record`, each completion keeps a packed [V / 8] mask for each of its tokens."""

    def __init__(
        self,
        policy: LanguageModel,
        mask_model: LanguageModel,
        loader: ModelLoader,
        settings: MaskSettings,
        *,
        record: bool = False,
    ) -> None:
        self.models, self._distribution, self._settings = (policy, mask_model), loader.distribution, settings
        renderer = loader.dataset.renderer
        self._special = sorted({*renderer.tokenizer.all_special_ids, *renderer.stop_ids})
        self._record = record

    def process_logits(
        self, outputs: Sequence[DecoderOutput], previous: Tensor, offset: int
    ) -> tuple[Tensor, Tensor | None]:
        allowed = self.allowed(outputs[1].logits, offset)
        return outputs[0].logits.where(allowed, -torch.inf), masking.pack(allowed) if self._record else None

    def allowed(self, mask_logits: Tensor, offset: int) -> Tensor:
        """Return [N, V], True for the tokens that the mask model's logits allow at this place."""
        offsets = torch.full((len(mask_logits),), offset, device=mask_logits.device)
        probabilities = self._distribution.scores(mask_logits, offsets).softmax(-1)
        # More than the stop tokens, or an evaluation's minimum length could leave nothing to draw.
        fewest = max(self._settings.min_tokens, len(self._distribution.stop_ids) + 1)
        special = [token for token in self._special if token < mask_logits.shape[1]]
        return masking.plausible(probabilities, self._settings.top_p, fewest, special)

    def predict(self, groups: Sequence[Group]) -> ModelOutput:
        """Return the policy's output with no mask, as the KL penalty and perplexity need it."""
        return self.models[0].predict(groups)
