"""PPO (Schulman et al., 2017): several passes over the rollout, with the probability ratio clipped.

As in RL4LMs, the KL penalty is against the starting model and is part of the reward, where the paper's is
against the previous policy. All updates of a step share one learning rate. The metric `updates` counts them,
and is lower than epochs times minibatches after an early stop.
"""

from torch import Tensor

from trainer.methods.actor_critic import maths
from trainer.methods.actor_critic.method import ActorCritic, Experience, Metrics, averaged
from trainer.methods.actor_critic.settings import PpoJob, PpoSettings
from trainer.rl.maths import bounded_exp, k3


class Ppo(ActorCritic):
    """Proximal policy optimisation."""

    job: PpoJob

    def terms(self, batch: Experience, log_probs: Tensor, values: Tensor) -> dict[str, Tensor]:
        return clipped_terms(self.job.algorithm, batch, log_probs, values)

    def update(self, experience: Experience, step: int) -> Metrics:
        return ppo_epochs(self, experience, step)


def clipped_terms(
    settings: PpoSettings, batch: Experience, log_probs: Tensor, values: Tensor
) -> dict[str, Tensor]:
    """Return PPO's losses and diagnostics, each [N], from the present log-probabilities and values."""
    log_ratios = log_probs - batch.log_probs
    ratios = bounded_exp(log_ratios)
    return {
        "policy_loss": maths.clipped_loss(ratios, batch.advantages, settings.clip),
        "value_loss": maths.value_loss(values, batch.values, batch.returns, settings.value_clip),
        "approx_kl": k3(log_ratios.detach()),
        "clip_fraction": (ratios - 1).abs() > settings.clip,
    }


def ppo_epochs(method: ActorCritic, experience: Experience, step: int) -> Metrics:
    """Update once for each minibatch of each epoch, until the policy has moved too far."""
    settings, key = method.job.algorithm, (method.job.seed, "minibatches", step)
    found, updates = [], 0
    for minibatch in experience.minibatches(settings.epochs, settings.minibatches, *key):
        found.append(method.accumulate(minibatch, last=True))
        if settings.early_stop_kl is not None and found[-1]["approx_kl"] > 1.5 * settings.early_stop_kl:
            method.optimizer.discard()
            break
        found[-1] |= method.learner.optimizer_step(step)
        updates += 1
    return averaged(found) | {"updates": updates}
