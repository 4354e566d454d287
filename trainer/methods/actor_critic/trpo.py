"""TRPO (Schulman et al., 2015): the longest natural-gradient step that stays within a trust region.

    J = mean(rho * A)                 g = grad J
    D = mean KL(pi || pi_old)         F = Hessian of D + damping * I
    x = F^-1 g                        step j = factor^j * sqrt(2 * max_kl / x'Fx) * x

The first step with D < max_kl and a higher J is taken. The optimiser then fits the critic alone.

F, which has a row for each of the policy's weights, is never formed. At pi = pi_old the Hessian of D is
G' M G. G is the Jacobian of the logits, and M = (diag(p) - p p') / temperature^2. So F v is a forward-mode
derivative followed by an ordinary backward pass, which is less work than differentiating twice.

As in RL4LMs, D is the reverse of the paper's KL, and F is taken on all tokens and not on a subsample. The
metrics `loss`, `grad_norm` and `lr` are the critic's, and `policy_grad_norm` is the norm of g.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainer.engine.distributed.integer_sum import SMALLEST, IntegerSum, underflow
from trainer.engine.method import Context
from trainer.errors import RlkError
from trainer.methods.actor_critic import maths
from trainer.methods.actor_critic.method import ActorCritic, Experience, Metrics, averaged
from trainer.methods.actor_critic.settings import TrpoJob
from trainer.rl.maths import bounded_exp
from trainer.rl.tensors import by_rows, dot
from trainer.text.kernels import plain
from trainer.text.learner import Figures, MicroBatch
from trainer.text.models.head import Distribution, Tokens
from trainer.text.models.language_model import LanguageModel
from trainer.text.types import Group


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
        self.context.note_tensors("gradient", [gradient])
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


def conjugate_gradient(times: Callable[[Tensor], Tensor], target: Tensor, steps: int) -> Tensor:
    """Approach the x for which times(x) = target. After any number of steps, x . times(x) = x . target."""
    solution, residual, direction = torch.zeros_like(target), target.clone(), target.clone()
    error = first_error = dot(residual, residual)
    for _ in range(steps):
        if error <= 1e-10 * first_error:
            break
        product = times(direction)
        length = error / dot(direction, product)
        solution.add_(direction, alpha=length)
        residual.sub_(product, alpha=length)
        previous, error = error, dot(residual, residual)
        torch.add(residual, direction, alpha=error / previous, out=direction)
    return solution


class FlatPolicy(nn.Module):
    """A policy whose weights, and whose gradient, are each one [P] vector."""

    def __init__(
        self, policy: LanguageModel, distribution: Distribution, context: Context | None = None
    ) -> None:
        """Without a `context`, the gradient is that of one rank."""
        super().__init__()
        self._policy, self._distribution, self._context = policy, distribution, context
        self.module = policy.module
        # An embedding hides its padding row from backward passes only, which would make F asymmetric.
        # Nor does a sparse gradient pass through a forward-mode derivative.
        for layer in self.module.modules():
            if isinstance(layer, type(self.module.get_input_embeddings())):
                layer.padding_idx, layer.sparse = None, False
        named = {name: weight for name, weight in policy.master.named_parameters() if weight.requires_grad}
        self._weights = list(named.values())
        self._integers = IntegerSum(named, context.ranks) if context and context.exact else None
        if self._integers:
            self.gradient = self._integers.gradient
        else:
            self.gradient = torch.zeros(sum(map(torch.numel, self._weights)), device=policy.device)
            for weight, part in self._cut(self.gradient).items():
                weight.grad = part

    def clear(self) -> None:
        """Forget the gradient, before the passes that make the next one."""
        if self._integers:
            self._integers.clear()
        else:
            self.gradient.zero_()

    def summed(self) -> Tensor:
        """Sum the gradient over the ranks, and return it."""
        if self._context and self._integers:
            step = self._context.steps_done + 1
            if 0 < (largest := self._integers.finish(step)) < SMALLEST:  # the step's length would scale it up
                raise RlkError(
                    f"{underflow(largest, step)}. Scale the rewards up, or normalise the advantages."
                )
        elif self._context:
            self._context.ranks.sum_(self.gradient)
        return self.gradient

    def forward(self, groups: Sequence[Group]) -> Tensor:
        """Return the [N, V] logits of the groups' predicted tokens."""
        return self._policy.predict(groups).logits

    def read(self) -> Tensor:
        """Return a copy of the trained weights as one [P] vector."""
        return torch.cat([weight.detach().flatten() for weight in self._weights])

    def write(self, vector: Tensor) -> None:
        """Set the trained weights from a [P] vector, and refresh the policy's compute copy."""
        for weight, part in self._cut(vector).items():
            weight.detach().copy_(part)
        self._policy.refresh()

    def add_fisher_product(self, groups: Sequence[Group], vector: Tensor, divisor: int) -> None:
        """Add G' M G v of these groups' tokens, over `divisor`, to the gradient."""
        parts, master = self._cut(vector), self._policy.master
        # The fused attention kernels have no forward-mode derivative.
        with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
            duals = {
                f"module.{name}": forward_ad.make_dual(weight, parts[master.get_parameter(name)].to(weight))
                for name, weight in self.module.named_parameters()
                if weight.requires_grad
            }
            logits, change = forward_ad.unpack_dual(torch.func.functional_call(self, duals, (groups,)))
        assert change is not None

        def curvature(logits: Tensor, change: Tensor, offsets: Tensor) -> Tensor:
            p = self._distribution.scores(logits, offsets).softmax(-1)
            weighted = p * change
            product = weighted.addcmul_(p, weighted.sum(-1, keepdim=True), value=-1)
            return product.div_(divisor * self._distribution.temperature**2).to(logits.dtype)

        change, offsets = change.detach(), Tokens.of(groups, logits.device).offsets
        logits.backward(by_rows(curvature, logits.detach(), change, offsets))

    def _cut(self, vector: Tensor) -> dict[nn.Parameter, Tensor]:
        parts = vector.split([weight.numel() for weight in self._weights])
        return {weight: part.view_as(weight) for weight, part in zip(self._weights, parts, strict=True)}
