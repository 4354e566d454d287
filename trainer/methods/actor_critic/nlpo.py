"""NLPO (Ramamurthy et al., 2023): PPO over the tokens that a delayed copy of the policy allows."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from trainer.engine.method import Context, Exported, Report
from trainer.methods.actor_critic import masking
from trainer.methods.actor_critic.experience import Experience
from trainer.methods.actor_critic.method import Metrics
from trainer.methods.actor_critic.ppo import Ppo
from trainer.methods.actor_critic.settings import ActorCriticJob, MaskSettings, NlpoJob
from trainer.text.model import LanguageModel
from trainer.text.pretrained import Source
from trainer.text.sampling import Steering, Turn
from trainer.text.task import Episode, ExportedPolicy, Task

MASK_FOLDER = "mask_model"  # inside the export


def masked_by(model: LanguageModel, task: Task, settings: MaskSettings, *, keep: bool = False) -> Steering:
    """With `keep`, each completion carries its masks, so that the update sees exactly what sampling did."""
    special = sorted({*task.codec.tokenizer.all_special_ids, *task.codec.stop_ids})

    def adjust(scores: Tensor, turn: Turn) -> Tensor:
        offsets = torch.full_like(turn.sequences, turn.offset)
        probabilities = task.distribution.scores(turn.others[0].logits, offsets).softmax(-1)
        always = [token for token in special if token < scores.shape[1]]
        allowed = masking.plausible(probabilities, settings.top_p, settings.min_tokens, always)
        if keep:
            turn.keep(masking.pack(allowed))
        return scores.where(allowed, -torch.inf)

    return Steering(adjust, alongside=[model])


class Nlpo(Ppo):
    job: NlpoJob

    def __init__(self, job: NlpoJob, context: Context) -> None:
        super().__init__(job, context)
        master = self.task.load_master().requires_grad_(False)
        self.mask_model = LanguageModel(master, context.dtype, shares_prefix=self.policy.shares_prefix)
        self.parts["mask_model"] = self.mask_model

    def roll_out(self, step: int) -> list[Episode]:
        self.task.steering = masked_by(self.mask_model, self.task, self.job.algorithm.mask, keep=True)
        return super().roll_out(step)

    def restrict(self, logits: Tensor, episodes: Sequence[Episode]) -> Tensor:
        packed = torch.cat([_masks_of(episode) for episode in episodes]).to(logits.device)
        return logits.where(masking.unpack(packed, logits.shape[1]), -torch.inf)

    def update(self, experience: Experience, step: int) -> Metrics:
        if step % self.job.algorithm.mask.refresh_every == 0:
            self.mask_model.load_state_dict(self.policy.state_dict())
        allowed = sum(masking.count(_masks_of(episode)) for episode in experience.episodes)
        return super().update(experience, step) | {"mask_size": allowed / experience.token_count}

    def evaluate(self, split: str) -> Report:
        self.task.steering = masked_by(self.mask_model, self.task, self.job.algorithm.mask)
        return super().evaluate(split)

    def export(self, folder: Path) -> None:
        super().export(folder)
        self.mask_model.master.save_pretrained(folder / MASK_FOLDER)

    @classmethod
    def open_export(
        cls, job: ActorCriticJob, context: Context, folder: Path, splits: Sequence[str]
    ) -> Exported:
        assert isinstance(job, NlpoJob)

        def steer(task: Task, policy: LanguageModel) -> Steering:
            source = Source(str(folder / MASK_FOLDER), trust_remote_code=job.model.trust_remote_code)
            master = source.language_model(context.device)
            model = LanguageModel.frozen(master, context.dtype, shares_prefix=policy.shares_prefix)
            return masked_by(model, task, job.algorithm.mask)

        return ExportedPolicy(job, context, folder, splits, steer)


def _masks_of(episode: Episode) -> Tensor:
    assert episode.completion.kept is not None
    return episode.completion.kept
