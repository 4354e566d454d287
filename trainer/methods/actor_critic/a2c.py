"""A2C (Mnih et al., 2016): one gradient step on the whole rollout.

Returns run to the end of a completion, where the paper bootstraps after a few steps.
"""

from torch import Tensor

from trainer.methods.actor_critic import maths
from trainer.methods.actor_critic.method import ActorCritic, Experience


class A2c(ActorCritic):
    """Advantage actor-critic."""

    def terms(self, batch: Experience, log_probs: Tensor, values: Tensor) -> dict[str, Tensor]:
        return {
            "policy_loss": maths.a2c_loss(log_probs, batch.advantages),
            "value_loss": maths.value_loss(values, batch.values, batch.returns),
        }

    def update(self, experience: Experience, step: int) -> dict[str, float]:
        return self.accumulate(experience) | self.learner.optimizer_step(step)
