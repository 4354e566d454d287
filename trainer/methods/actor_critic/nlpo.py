"""NLPO (Ramamurthy et al., 2023): PPO over the tokens that a delayed copy of the policy allows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer.engine.method import Context, Exported, StepOutput
from trainer.methods.actor_critic import nlpo
from trainer.methods.actor_critic.method import ActorCritic, Experience, Metrics
from trainer.methods.actor_critic.ppo import clipped_terms, ppo_epochs
from trainer.methods.actor_critic.settings import MaskSettings, NlpoJob
from trainer.pretrained import PretrainedSource
from trainer.text.eval.evaluator import ExportedModel
from trainer.text.loader import ModelLoader
from trainer.text.models.decoders import DecoderOutput
from trainer.text.models.head import ModelOutput
from trainer.text.models.language_model import LanguageModel
from trainer.text.models.trainable import TrainableModel
from trainer.text.types import Group, Trajectory

MASK_FOLDER = "mask_model"  # inside the export
_ONE = 2**40  # masses are summed as integers, since deterministic CUDA has no float `cumsum`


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
        return outputs[0].logits.where(allowed, -torch.inf), nlpo.pack_mask(allowed) if self._record else None

    def allowed(self, mask_logits: Tensor, offset: int) -> Tensor:
        """Return [N, V], True for the tokens that the mask model's logits allow at this place."""
        offsets = torch.full((len(mask_logits),), offset, device=mask_logits.device)
        probabilities = self._distribution.scores(mask_logits, offsets).softmax(-1)
        # More than the stop tokens, or an evaluation's minimum length could leave nothing to draw.
        fewest = max(self._settings.min_tokens, len(self._distribution.stop_ids) + 1)
        special = [token for token in self._special if token < mask_logits.shape[1]]
        return nlpo.plausible(probabilities, self._settings.top_p, fewest, special)

    def predict(self, groups: Sequence[Group]) -> ModelOutput:
        """Return the policy's output with no mask, as the KL penalty and perplexity need it."""
        return self.models[0].predict(groups)


class Nlpo(ActorCritic):
    """Natural language policy optimisation. Each trajectory keeps the masks that it was drawn under."""

    job: NlpoJob

    def further_models(self) -> Mapping[str, TrainableModel]:
        self.mask_model = self.loader.load_policy(prepare=lambda master: master.requires_grad_(False))
        return {"mask_model": self.mask_model}

    def roll_out(self, step: int) -> list[Trajectory]:
        return self.sample(step, group_size=1, hook=self._masked(record=True))

    def mask_logits(self, prediction: ModelOutput, episodes: Sequence[Trajectory]) -> ModelOutput:
        # A mask that was computed again could round differently, and rule out a token that was drawn.
        masks = _masks_of(episodes).to(self.context.device)

        def logits_at(rows: slice) -> Tensor:
            allowed = unpack_mask(masks[rows], prediction.vocabulary)
            return prediction.logits_at(rows).where(allowed, -torch.inf)

        return replace(prediction, logits_at=logits_at)

    def terms(self, batch: Experience, log_probs: Tensor, values: Tensor) -> dict[str, Tensor]:
        return clipped_terms(self.job.algorithm, batch, log_probs, values)

    def update(self, experience: Experience, step: int) -> Metrics:
        if step % self.job.algorithm.mask.refresh_every == 0:
            self.mask_model.load_state_dict(self.policy.state_dict())
        mask_size = count_allowed(_masks_of(experience.trajectories)) / experience.token_count
        return ppo_epochs(self, experience, step) | {"mask_size": mask_size}

    def evaluate(self, split: str) -> StepOutput:
        return self.evaluator.evaluate(self._masked(), split)

    def export(self, folder: Path) -> None:
        super().export(folder)
        self.mask_model.save(folder / MASK_FOLDER)

    @classmethod
    def open_export(cls, job: NlpoJob, context: Context, folder: Path, splits: Sequence[str]) -> Exported:
        exported = ExportedModel(job, context, folder, splits)
        source = PretrainedSource(str(folder / MASK_FOLDER), trust_remote_code=job.model.trust_remote_code)
        mask_model = exported.loader.load_frozen(source)
        exported.policy = MaskedPolicy(exported.model, mask_model, exported.loader, job.algorithm.mask)
        return exported

    def _masked(self, *, record: bool = False) -> MaskedPolicy:
        return MaskedPolicy(self.policy, self.mask_model, self.loader, self.job.algorithm.mask, record=record)


def _masks_of(trajectories: Sequence[Trajectory]) -> Tensor:
    """Return the [N, V / 8] packed masks of all the tokens."""
    return torch.cat([each.masks for each in trajectories if each.masks is not None])


def plausible(probabilities: Tensor, top_p: float, min_tokens: int, always: Sequence[int] = ()) -> Tensor:
    """Return [N, V] flags for the fewest likeliest tokens whose mass exceeds `top_p`, ties included."""
    if top_p == 1:
        return torch.ones_like(probabilities, dtype=torch.bool)
    allowed = probabilities >= _least_allowed(probabilities, top_p, min_tokens, max(512, min_tokens))
    allowed[:, list(always)] = True
    return allowed


def _least_allowed(probabilities: Tensor, top_p: float, min_tokens: int, searched: int) -> Tensor:
    """Return each row's least allowed probability, [N, 1]. Most rows sort only `searched` tokens."""
    vocabulary = probabilities.shape[1]
    searched = min(searched, vocabulary)
    likeliest = probabilities.topk(searched).values
    needed = ((likeliest * _ONE).long().cumsum(1) <= int(top_p * _ONE)).sum(1) + 1
    least = likeliest.gather(1, needed.clamp(min=min_tokens).clamp(max=searched)[:, None] - 1)
    if searched < vocabulary and (wider := needed > searched).any():
        least[wider] = _least_allowed(probabilities[wider], top_p, min_tokens, 8 * searched)
    return least


def pack_mask(allowed: Tensor) -> Tensor:
    """Pack [N, V] flags into [N, V / 8] bytes."""
    planes = pad(allowed, (0, -allowed.shape[1] % 8)).view(len(allowed), 8, -1)
    return (planes * _bits(allowed.device)).sum(1, dtype=torch.uint8)


def unpack_mask(packed: Tensor, vocabulary: int) -> Tensor:
    """Unpack [N, V / 8] bytes into [N, V] flags."""
    return (packed[:, None] & _bits(packed.device)).bool().flatten(1)[:, :vocabulary]


def count_allowed(packed: Tensor) -> int:
    """Return how many flags are set in packed masks."""
    return int(np.bitwise_count(packed.cpu().numpy()).sum())


def _bits(device: torch.device) -> Tensor:
    return 2 ** torch.arange(8, dtype=torch.uint8, device=device)[:, None]
