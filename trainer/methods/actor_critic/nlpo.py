"""NLPO (Ramamurthy et al., 2023): PPO over the tokens that a delayed copy of the policy allows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from trainer.engine.method import Context, Exported, StepOutput
from trainer.methods.actor_critic import masking
from trainer.methods.actor_critic.experience import Experience
from trainer.methods.actor_critic.masked_policy import MaskedPolicy
from trainer.methods.actor_critic.method import ActorCritic, Metrics
from trainer.methods.actor_critic.ppo import clipped_terms, ppo_epochs
from trainer.methods.actor_critic.settings import NlpoJob
from trainer.pretrained import PretrainedSource
from trainer.text.eval.exported import ExportedModel
from trainer.text.models.head import ModelOutput
from trainer.text.models.trainable import TrainableModel
from trainer.text.types import Trajectory

MASK_FOLDER = "mask_model"  # inside the export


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
            allowed = masking.unpack(masks[rows], prediction.vocabulary)
            return prediction.logits_at(rows).where(allowed, -torch.inf)

        return replace(prediction, logits_at=logits_at)

    def terms(self, batch: Experience, log_probs: Tensor, values: Tensor) -> dict[str, Tensor]:
        return clipped_terms(self.job.algorithm, batch, log_probs, values)

    def update(self, experience: Experience, step: int) -> Metrics:
        if step % self.job.algorithm.mask.refresh_every == 0:
            self.mask_model.load_state_dict(self.policy.state_dict())
        mask_size = masking.count(_masks_of(experience.trajectories)) / experience.token_count
        return ppo_epochs(self, experience, step) | {"mask_size": mask_size}

    def evaluate(self, split: str) -> StepOutput:
        return self.evaluator.evaluate(self._masked(), split)

    def gather_export(self) -> None:
        super().gather_export()
        self.mask_model.gather_export()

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
