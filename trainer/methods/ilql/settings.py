from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from trainer.data.rows import Row
from trainer.methods.ilql.samples import read_held_out, samples_of
from trainer.spec.fields import Count, Fraction, Natural, NonNegative, Section, setting
from trainer.spec.sections import OptimizerSettings
from trainer.text.config.data import DataSettings
from trainer.text.config.evaluation import EvaluationSettings
from trainer.text.config.job import MemoryProfile, TextJob

Token = Natural | str  # an id, or text that is one token


class IlqlSettings(Section):
    expectile: Annotated[float, Field(gt=0, lt=1, strict=True)] = setting(
        0.7, "The expectile of Q that V learns: at 0.5 the data's average action, and towards 1 its best."
    )
    gamma: Fraction = setting(0.99, "The discount for each action.")
    cql_coef: NonNegative = setting(
        0.1, "The weight of the term that lowers Q for tokens that the data never took."
    )
    awac_coef: NonNegative = setting(1.0, "The weight of the language-model term.")
    awac_beta: NonNegative = setting(
        0.0, "Above 0, the language-model term favours tokens of high advantage."
    )
    q_heads: Annotated[int, Field(ge=1, le=2, strict=True)] = setting(
        2, "The number of Q heads; with two, the smaller value counts."
    )
    head_width: Count | None = setting(
        None, "The width of each head's hidden layer; null is twice the model's hidden size."
    )
    target_rate: Annotated[float, Field(gt=0, le=1, strict=True)] = setting(
        0.1, "The share of the way that the target heads move to the Q heads in an update."
    )
    target_every: Count = setting(5, "The number of steps between updates of the target heads.")


class IlqlDataSettings(DataSettings):
    max_length: Annotated[int, Field(ge=2, strict=True)] | None = setting(
        None, "Longer samples are cut to this many tokens; null is the model's own limit."
    )
    truncation_side: Literal["left", "right"] = "right"

    @model_validator(mode="after")
    def _has_a_limit_to_truncate_to(self) -> Self:
        return self  # here there always is one


class MaskRule(Section):
    after: Token | None = setting(None, "The rule applies after this token; null is after any token.")
    forbid: Annotated[list[Token], Field(min_length=1)] | None = setting(
        None, "The tokens that may not follow."
    )
    allow: Annotated[list[Token], Field(min_length=1)] | None = setting(
        None, "The only tokens that may follow."
    )

    @model_validator(mode="after")
    def _has_one_list(self) -> Self:
        if (self.forbid is None) == (self.allow is None):
            raise ValueError("give either forbid or allow")
        return self


class GuidedSettings(EvaluationSettings):
    beta: NonNegative | Annotated[list[NonNegative], Field(min_length=1)] = setting(
        1.0, "How strongly the advantage guides decoding. A list is evaluated side by side."
    )
    top_k: Count | None = setting(
        20,
        "Tokens are drawn from this many with the best guided scores, so a large beta cannot reach absurd "
        "ones.",
    )
    logit_mask: list[MaskRule] = setting([], "Rules that forbid tokens during decoding.")

    def betas(self) -> list[float]:
        """Return the distinct betas, from the largest down."""
        return sorted(set(self.beta), reverse=True) if isinstance(self.beta, list) else [self.beta]


class IlqlJob(TextJob):
    may_be_exact: ClassVar[bool] = True
    empty_prompts: ClassVar[bool] = True
    has_own_heads: ClassVar[bool] = True
    needs_logits_hooks: ClassVar[bool] = True

    data: IlqlDataSettings
    algorithm: IlqlSettings = setting(IlqlSettings(), "The method's own hyperparameters.")
    evaluation: GuidedSettings = GuidedSettings()
    optimizer: OptimizerSettings = OptimizerSettings(lr=5e-5, betas=(0.9, 0.95), max_grad_norm=None)

    def load(self) -> MemoryProfile:
        return replace(super().load(), q_heads=self.algorithm.q_heads, head_width=self.algorithm.head_width)

    def read_split(self, split: str) -> Sequence[Row]:
        if split != "train":
            return self.check_scorable(split, read_held_out(self.data, split))
        rows = self.data.read(split, "text")
        for row in rows:
            samples_of(row)
        self.data.weights(rows)
        return rows
