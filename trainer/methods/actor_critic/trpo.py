"""TRPO (Schulman et al., 2015): the longest natural-gradient step that stays within a trust region.

    J = mean(rho * A)                 g = grad J
    D = mean KL(pi || pi_old)         F = Hessian of D + damping * I
    x = F^-1 g                        step j = factor^j * sqrt(2 * max_kl / x'Fx) * x

The first step with D < max_kl and a higher J is taken. The optimiser then fits the critic alone.
"""

import math
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from trainer.engine.distributed.checksum import checksum
from trainer.engine.method import Context
from trainer.errors import RlkError
from trainer.methods.actor_critic import maths
from trainer.methods.actor_critic.experience import Experience
from trainer.methods.actor_critic.method import ActorCritic, Metrics, averaged
from trainer.methods.actor_critic.natural_gradient import FlatPolicy, conjugate_gradient
from trainer.methods.actor_critic.settings import TrpoJob
from trainer.rl.chunking import by_rows, dot
from trainer.rl.losses import bounded_exp
from trainer.text.kernels import plain
from trainer.text.learner import Figures, MicroBatch


class Trpo(ActorCritic):
    """Trust region policy optimisation."""

    job: TrpoJob

    def __init__(self, job: TrpoJob, context: Context) -> None:
        super().__init__(job, context)
        self.flat = FlatPolicy(self.policy, self.distribution, context)

    def optimized_parameters(self) -> Iterable[tuple[str, nn.Parameter]]:
        return self.critic.named_parameters()

    def update(self, experience: Experience, step: int) -> Metrics:
        return self._improve_policy(experience, step) | self._fit_critic(experience, step)

    def _improve_policy(self, batch: Experience, step: int) -> Metrics:
        settings = self.job.algorithm
        gradient, objective, old_logits = self._policy_gradient(batch)
        self.context.on_gradient([gradient])
        if self.context.exact:
            self.context.note("gradient", checksum([gradient], self.context.ranks))
        norm = math.sqrt(dot(gradient, gradient))
        if not math.isfinite(norm):
            raise RlkError(
                f"step {step}: the policy gradient's norm is {norm:g}, so the weights were left as they "
                "are. Check the rewards, or set train.precision to fp32."
            )
        direction = conjugate_gradient(lambda v: self.fisher_product(batch, v), gradient, settings.cg_steps)
        curvature = dot(direction, gradient)  # x'Fx
        metrics: Metrics = {"policy_grad_norm": norm, "step_fraction": 0.0, "step_kl": 0.0, "gain": 0.0}
        if not curvature > 0:
            return metrics
        start, full_length = self.flat.read(), math.sqrt(2 * settings.max_kl / curvature)
        for attempt in range(settings.line_search_steps):
            fraction = settings.line_search_factor**attempt
            self.flat.write(start.add(direction, alpha=fraction * full_length))
            kl, new_objective = self._try(batch, old_logits)
            if kl < settings.max_kl and new_objective > objective:
                return metrics | {"step_fraction": fraction, "step_kl": kl, "gain": new_objective - objective}
        self.flat.write(start)
        return metrics

    def _policy_gradient(self, batch: Experience) -> tuple[Tensor, float, list[Tensor]]:
        """Return g, J, and the logits of each of this rank's micro-batches."""
        self.flat.clear()
        old_logits = []

        def differentiate(part: MicroBatch) -> Figures:
            logits = self.policy.predict(part.groups).logits
            objective = self._objective(batch.of(part), logits)
            (objective / batch.token_count).backward()
            old_logits.append(logits.detach().cpu())
            return {"objective": objective}

        objective = (
            self.learner.run(batch.trajectories, differentiate).totals["objective"] / batch.token_count
        )
        return self.flat.summed().clone(), objective, old_logits

    def fisher_product(self, batch: Experience, vector: Tensor) -> Tensor:
        """Return F v, in a buffer that the next call overwrites."""
        # Conjugate gradients shrink by many orders of magnitude, which an exact run's integers cannot follow.
        scale = 1.0
        if self.context.exact:
            scale = 2.0 ** -math.frexp(math.sqrt(dot(vector, vector)))[1]
        scaled = vector if scale == 1 else scale * vector

        def add_product(part: MicroBatch) -> Figures:
            self.flat.add_fisher_product(part.groups, scaled, batch.token_count)
            return {}

        self.flat.clear()
        self.learner.run(batch.trajectories, add_product)
        return self.flat.summed().div_(scale).add_(vector, alpha=self.job.algorithm.damping)

    @torch.no_grad()
    def _try(self, batch: Experience, old_logits: list[Tensor]) -> tuple[float, float]:
        """Return D and J at the present weights."""
        scores, olds = self.distribution.scores, iter(old_logits)

        def divergence(new: Tensor, old: Tensor, offsets: Tensor) -> Tensor:
            return maths.exact_kl(scores(new, offsets), scores(old, offsets))

        def measure(part: MicroBatch) -> Figures:
            logits = self.policy.predict(part.groups).logits
            kl = by_rows(divergence, logits, next(olds).to(logits.device), part.tokens.offsets)
            return {"kl": kl.sum(), "objective": self._objective(batch.of(part), logits)}

        sums = self.learner.run(batch.trajectories, measure).totals
        return sums["kl"] / batch.token_count, sums["objective"] / batch.token_count

    def _objective(self, part: Experience, logits: Tensor) -> Tensor:
        tokens = part.tokens
        log_probs = plain.token_logprobs(logits, tokens.ids, tokens.offsets, self.distribution)
        ratios = bounded_exp(log_probs - part.log_probs)
        return (ratios * part.advantages).sum()

    def _fit_critic(self, experience: Experience, step: int) -> Metrics:
        settings, key = self.job.algorithm, (self.job.seed, "minibatches", step)
        found = []
        for minibatch in experience.minibatches(settings.epochs, settings.minibatches, *key):
            self.learner.forward_backward(minibatch.trajectories, partial(self._value_loss, minibatch))
            found.append(self.learner.optimizer_step(step))
        metrics = averaged(found)
        return metrics | {"value_loss": metrics["loss"]}

    def _value_loss(self, minibatch: Experience, batch: MicroBatch) -> tuple[Tensor, Figures]:
        # Only the head of a shared critic learns: moving the trunk would leave the trust region.
        with torch.no_grad():
            shared = None if self.critic.trunk else self.policy.predict(batch.groups)
        part, values = (
            minibatch.of(batch),
            self.critic.values(batch.groups, shared.hidden if shared else None),
        )
        return maths.value_loss(values, part.values, part.returns).sum() / minibatch.token_count, {}
