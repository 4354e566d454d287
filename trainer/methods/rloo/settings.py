from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from trainer.spec.fields import Count, Natural, NonNegative, Positive, Section, setting
from trainer.spec.sections import OptimizerSettings
from trainer.text.config.job import MemoryProfile, PromptJob

_BY_TOKEN = {"baseline": "mean", "ratio": "token", "kl_in": "loss"}
_WITHOUT_KL = _BY_TOKEN | {"divide_by_std": True, "kl_coef": 0.0}
# What each variant changes of the defaults below.
VARIANTS: dict[str, dict[str, Any]] = {
    "rloo": {},
    "grpo": _BY_TOKEN | {"divide_by_std": True, "average_over": "own_tokens", "kl_coef": 0.04},
    "dr_grpo": _BY_TOKEN | {"average_over": "max_tokens", "kl_coef": 0.0},
    "dapo": _BY_TOKEN
    | {"divide_by_std": True, "average_over": "all_tokens", "kl_coef": 0.0, "clip_high": 0.28, "refills": 2},
    "gspo": _WITHOUT_KL
    | {"ratio": "sequence", "average_over": "own_tokens", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": _WITHOUT_KL | {"surrogate": "cispo", "average_over": "all_tokens"},
    "sapo": _WITHOUT_KL | {"surrogate": "sapo", "average_over": "own_tokens"},
}
# The keys that only one surrogate reads.
_READ_BY = {"clip_low": "clip", "clip_high": "clip", "max_ratio": "cispo", "sapo_temperatures": "sapo"}


class RlooSettings(Section):
    variant: Literal["rloo", "grpo", "dr_grpo", "dapo", "gspo", "cispo", "sapo"] = setting(
        "rloo", "The published algorithm whose choices are the defaults of the other keys."
    )
    k: Annotated[int, Field(ge=2, strict=True)] = setting(4, "The number of completions for each prompt.")
    kl_coef: NonNegative = setting(
        0.05, "The weight of the KL penalty against the starting model; 0 turns it off."
    )
    kl_in: Literal["reward", "loss"] = setting(
        "reward", "Whether the KL penalty is subtracted from the reward or added to the loss."
    )
    baseline: Literal["others", "mean"] = setting(
        "others", "The baseline is the mean reward of the group's other completions, or of the whole group."
    )
    divide_by_std: bool | Literal["batch"] = setting(
        False,
        "Whether advantages are divided by their group's standard deviation, or by that of the step's whole "
        "`batch`.",
    )
    normalize_each_reward: bool = setting(
        False,
        "Whether each reward is standardised within its group before the weighted sum, so that its scale "
        "does not matter. `divide_by_std` then defaults to `batch`.",
    )
    average_over: Literal["completions", "own_tokens", "max_tokens", "all_tokens"] = setting(
        "completions",
        "What divides a completion's summed loss besides the number of completions: nothing, its length, "
        "`max_new_tokens`, or the update's mean length.",
    )
    epochs: Count = setting(1, "The number of passes over a step's samples.")
    minibatches: Count = setting(1, "The number of optimiser updates in each pass.")
    ratio: Literal["completion", "token", "sequence"] = setting(
        "completion",
        "Whether the probability ratio is that of a whole `completion`, of each `token`, or the geometric "
        "mean over a `sequence`'s tokens.",
    )
    surrogate: Literal["clip", "cispo", "sapo"] = setting(
        "clip",
        "How a ratio far from 1 is limited: by PPO's `clip`, by `cispo`'s cap on its weight, or by `sapo`'s "
        "smooth gate.",
    )
    clip_low: Positive = setting(0.2, "The probability ratio is clipped at 1 minus this.")
    clip_high: Positive = setting(0.2, "The probability ratio is clipped at 1 plus this.")
    max_ratio: Positive = setting(5.0, "With `cispo`, the most that a ratio weighs.")
    sapo_temperatures: tuple[Positive, Positive] = setting(
        (1.0, 1.05), "With `sapo`, the gate's temperatures for positive and for negative advantages."
    )
    entropy_coef: NonNegative = setting(0.0, "The weight of a bonus for the mean entropy of a token.")
    refills: Natural = setting(
        0, "The most further batches that a step draws to replace groups whose rewards are all equal."
    )
    mask_truncated: bool = setting(False, "Whether completions that were cut off are left out of the loss.")
    overlong_tokens: Count | None = setting(
        None, "A penalty grows from 0 to -1 over this many tokens before `max_new_tokens`."
    )

    @model_validator(mode="before")
    @classmethod
    def _the_variant_sets_the_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        scaling = {"divide_by_std": "batch"} if given.get("normalize_each_reward") is True else {}
        return VARIANTS.get(str(given.get("variant")), {}) | scaling | given

    @model_validator(mode="after")
    def _the_surrogate_reads_its_keys(self) -> Self:
        for name, reader in _READ_BY.items():
            default = VARIANTS[self.variant].get(name, type(self).model_fields[name].default)
            if reader != self.surrogate and getattr(self, name) != default:
                own = [key for key, its in _READ_BY.items() if its == self.surrogate]
                raise ValueError(
                    f"{name} has no effect with {self.surrogate}, which takes {' and '.join(own)}"
                )
        return self


class RlooJob(PromptJob):
    may_be_exact: ClassVar[bool] = True
    may_read_images: ClassVar[bool] = True
    may_pack: ClassVar[bool] = True
    may_use_tools: ClassVar[bool] = True
    may_use_agents: ClassVar[bool] = True
    may_lag: ClassVar[bool] = True

    algorithm: RlooSettings = setting(RlooSettings(), "The method's own hyperparameters.")
    optimizer: OptimizerSettings = OptimizerSettings(lr=1e-6)

    @model_validator(mode="after")
    def _algorithm_fits(self) -> Self:
        algorithm, sampling = self.algorithm, self.sampling
        if algorithm.minibatches > self.train.batch_size:
            raise ValueError(
                "algorithm.minibatches is above train.batch_size; a minibatch needs a whole prompt"
            )
        if (algorithm.overlong_tokens or 0) > sampling.max_new_tokens:
            raise ValueError("algorithm.overlong_tokens is above sampling.max_new_tokens")
        if algorithm.mask_truncated and sampling.min_new_tokens == sampling.max_new_tokens:
            raise ValueError("algorithm.mask_truncated would mask everything; lower sampling.min_new_tokens")
        return self

    def load(self) -> MemoryProfile:
        reference = bool(self.algorithm.kl_coef) or self.evaluates_against_its_start()
        return MemoryProfile(
            reference=reference, samples=True, siblings=self.algorithm.k, epochs=self.algorithm.epochs
        )
