"""The step that the four methods share: sample, score each token, estimate advantages, then update."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from trainer.engine import randomness
from trainer.engine.method import Context, StepOutput
from trainer.methods.actor_critic import maths
from trainer.methods.actor_critic.settings import ActorCriticJob
from trainer.rl.maths import KlCoefficient, gae, standardised
from trainer.text.learner import Figures, MicroBatch
from trainer.text.loader import ModelLoader
from trainer.text.method import TextMethod
from trainer.text.models.head import ModelOutput, Tokens
from trainer.text.models.language_model import LanguageModel
from trainer.text.models.score_head import freeze_language_head
from trainer.text.models.trainable import TrainableModel
from trainer.text.rollout.metrics import step_metrics
from trainer.text.types import Group, Prompt, Trajectory, sequences_of
from trainer.usercode.rewards import mean

Metrics = dict[str, float | None]


def groups_of(episodes: Iterable[Trajectory]) -> list[Group]:
    """Return each trajectory as a group of its own, which is what a model reads."""
    return [Group.of([each]) for each in episodes]


@dataclass(frozen=True)
class Experience:
    """Trajectories, and [N] numbers for their tokens as those stood before the update.

    Every rank holds all of it, so any rank can take any completion.
    """

    trajectories: Sequence[Trajectory]
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor

    @property
    def groups(self) -> list[Group]:
        """The trajectories as a model reads them, each as a group of its own."""
        return groups_of(self.trajectories)

    @property
    def tokens(self) -> Tokens:
        """The N completion tokens, laid end to end."""
        return Tokens.of(self.groups, self.log_probs.device)

    @property
    def token_count(self) -> int:
        return len(self.log_probs)

    def of(self, batch: MicroBatch) -> "Experience":
        """Return the part that a micro-batch holds."""
        return self.select([self.trajectories.index(each) for each in batch.trajectories])

    def select(self, numbers: Sequence[int]) -> "Experience":
        """Return the trajectories with these numbers, with their tokens' columns."""
        lengths = [episode.action_count for episode in self.trajectories]

        def of(column: Tensor) -> Tensor:
            by_episode = column.split(lengths)
            return torch.cat([by_episode[number] for number in numbers])

        columns = (self.log_probs, self.values, self.advantages, self.returns)
        return Experience([self.trajectories[number] for number in numbers], *map(of, columns))

    def minibatches(self, epochs: int, count: int, *key: int | str) -> Iterator["Experience"]:
        """Yield minibatches of whole completions, shuffled anew for each epoch and alike on every rank."""
        for numbers in randomness.minibatches(len(self.trajectories), epochs, count, *key):
            yield self.select(sorted(numbers))


class Critic:
    """A value head on `trunk`, its own copy of the starting model; or, if that is None, on the policy."""

    loads_in_place = True

    def __init__(self, loader: ModelLoader, policy: LanguageModel, *, separate: bool) -> None:
        self.trunk = loader.load_policy(prepare=freeze_language_head) if separate else None
        # From zero: on GPT-2's hidden states, a random head starts with values far larger than the rewards.
        self.head = nn.Parameter(torch.zeros(1, policy.hidden_size, device=policy.device))

    def values(self, groups: Sequence[Group], policy_hidden: Tensor | None) -> Tensor:
        """Return the [N] values of the states before the tokens. A shared critic reads `policy_hidden`."""
        hidden = self.trunk.predict(groups).hidden if self.trunk else policy_hidden
        assert hidden is not None
        return hidden.float() @ self.head[0]

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the head's weight, and those of a separate trunk, by name."""
        yield "critic.head", self.head
        if self.trunk:
            yield from self.trunk.named_parameters("critic.trunk.")

    def refresh(self) -> None:
        """Bring a separate trunk's compute copy up to date after its weights change."""
        if self.trunk:
            self.trunk.refresh()

    def state_dict(self) -> Mapping[str, Tensor]:
        trunk = self.trunk.state_dict() if self.trunk else {}
        return {"head": self.head.detach()} | {f"trunk.{name}": value for name, value in trunk.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.head.detach().copy_(state["head"])
        if self.trunk:
            trunk = {name.removeprefix("trunk."): value for name, value in state.items() if name != "head"}
            self.trunk.load_state_dict(trunk)


class ActorCritic(TextMethod):
    """PPO, NLPO, A2C and TRPO. Each of them writes `update`, and all but TRPO the `terms` of this loss:

    L = mean(policy loss) + c_v * mean(value loss) - c_e * mean(entropy)
    """

    headline = ("reward", "kl")

    def __init__(self, job: ActorCriticJob, context: Context) -> None:
        super().__init__(job, context)
        settings = job.algorithm
        self.reference = self.load_reference() if settings.kl_coef else None
        self.critic = Critic(self.loader, self.policy, separate=settings.critic == "separate")
        self.kl_coef = KlCoefficient(settings.kl_coef, settings.kl_target)
        others = self.further_models()
        self.build_learner(
            self.optimized_parameters(),
            models=[*filter(None, [self.critic.trunk]), *others.values()],
            parts={"critic": self.critic, "kl_coef": self.kl_coef, **others},
            own_rates=None if settings.value_head_lr is None else {"critic.head": settings.value_head_lr},
        )

    def further_models(self) -> Mapping[str, TrainableModel]:
        """Load any models that change in training besides the policy and the critic, by their part names."""
        return {}

    def optimized_parameters(self) -> Iterable[tuple[str, nn.Parameter]]:
        """Return the weights that the optimiser trains, by name."""
        return [*self.policy.named_parameters("policy."), *self.critic.named_parameters()]

    @abstractmethod
    def update(self, experience: Experience, step: int) -> Mapping[str, float | None]:
        """Train on the whole step's experience. Every rank gets the same figures."""

    def terms(self, batch: Experience, log_probs: Tensor, values: Tensor) -> dict[str, Tensor]:
        """Return [N] terms by name: `policy_loss`, `value_loss`, and any other whose mean is reported."""
        raise NotImplementedError

    def step(self, step: int) -> StepOutput:
        """Sample, estimate each token's advantage, and update the policy and the critic.

        The metric `kl` is an estimate from samples, and can be negative. `value` is the critic's mean before
        the update. A sample's `advantage` is the mean over its tokens, before any standardising.
        """
        rollouts = self.roll_out(step)
        episodes = sequences_of(rollouts)  # each branch of an agent ends with its rollout's reward
        log_probs, values, kl, entropy = self.compute_old_logprobs(episodes)
        # Time passes with the model's own tokens alone: a tool's result is part of the next state.
        actions = [Group(Prompt(()), [range(each.action_count)]) for each in episodes]
        tokens = Tokens.of(actions, log_probs.device)
        sampled = _as_sampled(episodes)
        gap = (log_probs.cpu() - sampled).abs().mean().item()
        self.health.check_sampler_gap(gap)
        metrics = step_metrics(rollouts) | {
            "kl": kl.sum().item() / len(rollouts) if self.reference else None,
            "kl_per_token": kl.mean().item() if self.reference else None,
            "kl_coef": self.kl_coef.value,
            "entropy": entropy.mean().item(),
            "value": values.mean().item(),
            "sampler_gap": gap,
            "tokens": len(log_probs),
        }
        metrics |= self.source.importance_metrics(log_probs.cpu() - sampled)
        advantages = self._advantages(episodes, tokens, values, kl)
        experience = Experience(episodes, log_probs, values, advantages, advantages + values)
        # A completion that no reward would score has no return to learn from.
        if scored := [n for n, each in enumerate(episodes) if each.reward is not None]:
            experience = experience.select(scored)
            metrics["explained_variance"] = maths.explained_variance(experience.values, experience.returns)
            metrics |= self.update(self._corrected(self._normalized(experience)), step)
        self.kl_coef.adapt(kl.mean().item())
        self.health.check(metrics)
        means = dict(
            zip(episodes, (tokens.padded(advantages).sum(1) / tokens.mask.sum(1)).tolist(), strict=True)
        )
        return StepOutput(metrics, [each.record() | {"advantage": means.get(each)} for each in rollouts])

    def roll_out(self, step: int) -> list[Trajectory]:
        """Return one scored completion of each of the step's prompts."""
        return self.sample(step, group_size=1)

    def mask_logits(self, prediction: ModelOutput, episodes: Sequence[Trajectory]) -> ModelOutput:
        """Return the output with the logits that these trajectories were drawn from."""
        return prediction

    @torch.no_grad()
    def compute_old_logprobs(self, trajectories: list[Trajectory]) -> Tensor:
        """Return [4, N]: each token's log-probability, value, k_t and entropy."""
        found = self.learner.run(trajectories, self._score, "score").per_token
        columns = [torch.cat([*map(Trajectory.at_actions, trajectories, rows)]) for rows in found.values()]
        return torch.stack(columns).to(self.context.device)

    def accumulate(self, minibatch: Experience, *, last: bool = False) -> dict[str, float]:
        """Add the gradient of the joint loss to the optimiser's, and return the means of its terms."""
        sums = self.learner.forward_backward(
            minibatch.trajectories, partial(self._loss, minibatch), last=last
        ).totals
        return {name: total / minibatch.token_count for name, total in sums.items()}

    def _score(self, batch: MicroBatch) -> Figures:
        full, output = self.distribution.untruncated(), self.policy.predict(batch.groups)
        drawn_from = self.mask_logits(output, batch.trajectories)
        log_probs, own, entropy = self.distribution.logprobs(drawn_from, batch.tokens, entropy=True)
        assert entropy is not None
        kl = torch.zeros_like(log_probs)
        if self.reference:  # the penalty compares the models' own distributions
            own = own if drawn_from is output else full.logprobs(output, batch.tokens).full
            kl = own - full.logprobs(self.reference.predict(batch.groups), batch.tokens).full
        values = self.critic.values(batch.groups, output.hidden)
        columns = {"log_probs": log_probs, "values": values, "kl": kl, "entropy": entropy}
        return {name: batch.tokens.padded(column) for name, column in columns.items()}

    def _loss(self, minibatch: Experience, batch: MicroBatch) -> tuple[Tensor, Figures]:
        settings, output = self.job.algorithm, self.policy.predict(batch.groups)
        drawn_from, has_bonus = self.mask_logits(output, batch.trajectories), bool(settings.entropy_coef)
        log_probs, _, entropy = self.distribution.logprobs(drawn_from, batch.tokens, entropy=has_bonus)
        terms = self.terms(minibatch.of(batch), log_probs, self.critic.values(batch.groups, output.hidden))
        loss = terms["policy_loss"] + settings.value_coef * terms["value_loss"]
        if entropy is not None:
            loss = loss - settings.entropy_coef * entropy
        return loss.sum() / minibatch.token_count, {name: term.sum() for name, term in terms.items()}

    def _advantages(
        self, episodes: Sequence[Trajectory], tokens: Tokens, values: Tensor, kl: Tensor
    ) -> Tensor:
        settings, given = self.job.algorithm, [episode.reward for episode in episodes]
        scores = values.new_tensor([reward or 0.0 for reward in given])
        counted = tokens.mask & tokens.mask.new_tensor([reward is not None for reward in given])[:, None]
        rewards = maths.token_rewards(scores, tokens.padded(kl), tokens.mask, self.kl_coef.value)
        if settings.normalize_rewards and counted.any():
            rewards[counted] = standardised(rewards[counted])
        advantages = gae(rewards, tokens.padded(values), settings.gamma, settings.gae_lambda)
        return advantages.masked_fill(~counted, 0)[tokens.mask]

    def _normalized(self, rollout: Experience) -> Experience:
        """Standardise the advantages over the rollout. Within one completion, that would erase its reward."""
        if not self.job.algorithm.normalize_advantages:
            return rollout
        return replace(rollout, advantages=standardised(rollout.advantages))

    def _corrected(self, rollout: Experience) -> Experience:
        """Weigh each token for the gap to a server's probability. Every policy loss scales with A_t."""
        if not self.source.needs_correction:
            return rollout
        weights = self.importance_weights(
            rollout.log_probs - _as_sampled(rollout.trajectories).to(rollout.log_probs)
        )
        return rollout if weights is None else replace(rollout, advantages=weights * rollout.advantages)


def averaged(updates: Sequence[Mapping[str, float]]) -> Metrics:
    """Return each figure's mean over the updates that have it."""
    names = dict.fromkeys(name for update in updates for name in update)
    return {name: mean(update.get(name) for update in updates) for name in names}


def _as_sampled(episodes: Sequence[Trajectory]) -> Tensor:
    """Return the sampler's [N] log-probabilities of the tokens, on the CPU."""
    return torch.cat([each.at_actions(torch.tensor(each.sampler_logprobs)) for each in episodes])
