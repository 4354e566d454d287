"""A2C and PPO train the policy and the critic together, and differ in two of the loss's terms.

L = mean(policy loss) + c_v * mean(value loss) - c_e * mean(entropy)
"""

from abc import abstractmethod
from collections.abc import Iterable

from torch import Tensor, nn

from trainer.methods.actor_critic.experience import Experience
from trainer.methods.actor_critic.method import ActorCritic
from trainer.methods.actor_critic.settings import JointLossJob


class JointLoss(ActorCritic):
    job: JointLossJob

    @abstractmethod
    def terms(self, batch: Experience, log_probs: Tensor, values: Tensor) -> dict[str, Tensor]:
        """For each token: `policy_loss`, `value_loss`, and anything else whose mean is reported."""

    def optimized_parameters(self) -> Iterable[tuple[str, nn.Parameter]]:
        return [*self.policy.named_parameters("policy."), *self.critic.named_parameters()]

    def accumulate(self, minibatch: Experience) -> dict[str, float]:
        """Add this rank's part of the gradient to the optimiser's, and return the terms' means."""
        parts = minibatch.micro_batches(self.context)
        return self.token_means([self._backward(part, minibatch.token_count) for part in parts], minibatch)

    def descend(self, step: int) -> dict[str, float]:
        figures = self.optimizer.step(step)
        self.policy.refresh()
        self.critic.refresh()
        return figures

    def _backward(self, batch: Experience, tokens_in_minibatch: int) -> dict[str, float]:
        settings, groups = self.job.algorithm, batch.groups
        output = self.policy.predict(groups)
        log_probs, entropy = self.as_drawn(output, batch.episodes, entropy=bool(settings.entropy_coef))
        terms = self.terms(batch, log_probs, self.critic.values(groups, output.hidden))
        loss = terms["policy_loss"] + settings.value_coef * terms["value_loss"]
        self.optimizer.backward((loss - settings.entropy_coef * entropy).sum() / tokens_in_minibatch)
        return {name: term.sum().item() for name, term in terms.items()}
