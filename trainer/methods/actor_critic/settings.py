from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from trainer.spec.fields import Count, Fraction, NonNegative, Positive, Section, setting
from trainer.spec.sections import OptimizerSettings
from trainer.text.config.job import MemoryProfile, PromptJob


class ActorCriticSettings(Section):
    kl_coef: NonNegative = setting(
        0.1, "The weight of the KL penalty against the starting model; 0 turns it off."
    )
    kl_target: Positive | None = setting(
        None, "If given, `kl_coef` adapts to keep the KL near this many nats for a token."
    )
    gamma: Fraction = setting(0.99, "The discount for each token.")
    gae_lambda: Fraction = setting(0.95, "The lambda of generalised advantage estimation.")
    normalize_rewards: bool = setting(False, "Whether the tokens' rewards are standardised over the step.")
    normalize_advantages: bool = setting(True, "Whether the advantages are standardised over the step.")
    critic: Literal["separate", "shared"] = setting(
        "separate", "Whether the critic is a model of its own, or a head on the policy."
    )
    value_head_lr: NonNegative | None = setting(
        None, "The learning rate of the value head, which starts at 0; null is `optimizer.lr`."
    )

    @model_validator(mode="after")
    def _target_has_a_coefficient_to_steer(self) -> Self:
        if self.kl_target is not None and self.kl_coef == 0:
            raise ValueError("kl_target scales kl_coef, so kl_coef must start above 0")
        return self


class JointLossSettings(ActorCriticSettings):
    """The settings of the methods that train the policy and the critic on one loss."""

    value_coef: NonNegative = setting(0.5, "The weight of the critic's loss.")
    entropy_coef: NonNegative = setting(0.0, "The weight of the entropy bonus.")


class A2cSettings(JointLossSettings):
    gae_lambda: Fraction = 1.0
    normalize_advantages: bool = False


class PpoSettings(JointLossSettings):
    epochs: Count = setting(5, "The number of passes over a step's samples.")
    minibatches: Count = setting(4, "The number of optimiser updates in each pass.")
    clip: Positive = setting(0.2, "The probability ratio is clipped at this distance from 1.")
    value_clip: Positive | None = setting(
        None, "If given, a value is kept within this distance of its old one in the critic's loss."
    )
    early_stop_kl: Positive | None = setting(
        None, "If given, a step ends once a minibatch's `approx_kl` is above 1.5 times this."
    )


class MaskSettings(Section):
    top_p: Fraction = setting(0.9, "The mask keeps the likeliest tokens that hold this much probability.")
    min_tokens: Count = setting(100, "The mask keeps at least this many tokens.")
    refresh_every: Count = setting(5, "The number of steps between copies of the policy into the mask model.")


class NlpoSettings(PpoSettings):
    mask: MaskSettings = setting(MaskSettings(), "How a delayed copy of the policy masks unlikely tokens.")


class TrpoSettings(ActorCriticSettings):
    max_kl: Positive = setting(0.01, "The size of the trust region, in nats for a token.")
    damping: Positive = setting(0.1, "The multiple of the identity that is added to the Fisher matrix.")
    cg_steps: Count = setting(15, "The most conjugate-gradient iterations.")
    line_search_steps: Count = setting(10, "The most step lengths that the line search tries.")
    line_search_factor: Annotated[float, Field(gt=0, lt=1)] = setting(
        0.8, "Each step length that is tried is this times the last."
    )
    epochs: Count = setting(10, "The number of the critic's passes over a step's completions.")
    minibatches: Count = setting(4, "The number of the critic's updates in each pass.")


class ActorCriticJob(PromptJob):
    may_be_exact: ClassVar[bool] = True
    may_use_tools: ClassVar[bool] = True
    may_use_agents: ClassVar[bool] = True

    algorithm: ActorCriticSettings = setting(..., "The method's own hyperparameters.")
    optimizer: OptimizerSettings = OptimizerSettings(
        lr=1e-6, weight_decay=1e-6, max_grad_norm=0.5, schedule="constant"
    )

    @model_validator(mode="after")
    def _no_minibatch_is_empty(self) -> Self:
        minibatches = getattr(self.algorithm, "minibatches", 1)
        if minibatches > self.train.batch_size:
            raise ValueError(
                f"algorithm.minibatches ({minibatches}) is above train.batch_size ({self.train.batch_size}); "
                "a minibatch needs at least one completion"
            )
        return self

    def load(self) -> MemoryProfile:
        models = 2 if self.algorithm.critic == "separate" else 1
        reference = bool(self.algorithm.kl_coef) or self.evaluates_against_its_start()
        epochs = self.algorithm.epochs if isinstance(self.algorithm, PpoSettings) else 1
        return MemoryProfile(
            trained=models, reference=reference, activations=models, samples=True, epochs=epochs
        )


class PpoJob(ActorCriticJob):
    algorithm: PpoSettings = PpoSettings()


class NlpoJob(ActorCriticJob):
    needs_logits_hooks: ClassVar[bool] = True
    may_use_tools: ClassVar[bool] = False
    may_use_agents: ClassVar[bool] = False

    algorithm: NlpoSettings = NlpoSettings()

    def load(self) -> MemoryProfile:
        return replace(super().load(), delayed=1)


class A2cJob(ActorCriticJob):
    algorithm: A2cSettings = A2cSettings()
    optimizer: OptimizerSettings = OptimizerSettings(
        name="rmsprop", lr=1e-6, betas=(0.9, 0.99), eps=1e-5, max_grad_norm=0.5, schedule="constant"
    )


class TrpoJob(ActorCriticJob):
    may_shard: ClassVar[bool] = False  # forward-mode derivatives do not pass through FSDP
    uses_forward_ad: ClassVar[bool] = True

    algorithm: TrpoSettings = TrpoSettings()

    def load(self) -> MemoryProfile:
        """Add three vectors: conjugate gradients take five, two in the place of the optimiser's moments.

        In a Fisher product each activation has a derivative beside it, with intermediates of its own.
        """
        return replace(super().load(), vectors=3, activations=3)
