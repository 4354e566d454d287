"""The settings of a reward model, and how it turns a pair into two token sequences."""

import math
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import model_validator

from trainer.sdk import (
    MemoryProfile,
    NonNegative,
    OptimizerSettings,
    PairJob,
    Row,
    Section,
    TokenSequence,
    setting,
)

if TYPE_CHECKING:
    from trainer.sdk import Renderer

_TRL_NAMES = PairJob.trl_names | {"center_rewards_coefficient": "algorithm.center_coef"}
# These say how any model computes, and a lock pins some of them.
_HOW_IT_COMPUTES = {"engine", "noise", "cuda_graphs", "share_prefix", "batch_size"}


class RewardModelSettings(Section):
    trl_names: ClassVar[dict[str, str]] = _TRL_NAMES

    center_coef: NonNegative = setting(
        0.0, "The weight of a penalty on the square of a pair's summed scores, which keeps scores around 0."
    )


class RewardModelJob(PairJob):
    may_be_exact: ClassVar[bool] = True
    may_read_images: ClassVar[bool] = True
    trl_names: ClassVar[dict[str, str]] = _TRL_NAMES
    numeric_columns: ClassVar[tuple[str, ...]] = ("margin",)
    has_own_heads: ClassVar[bool] = True
    passes_its_model_on: ClassVar[bool] = False

    algorithm: RewardModelSettings = setting(RewardModelSettings(), "The method's own hyperparameters.")
    optimizer: OptimizerSettings = OptimizerSettings(lr=1e-4)

    @model_validator(mode="after")
    def _generates_nothing(self) -> Self:
        unused = self.model_dump(
            include={"rewards", "metrics", "sampling", "evaluation"}, exclude_defaults=True
        )
        stored = {"max_new_tokens"} if self.sampling.max_new_tokens == 64 else set()  # in earlier locks
        unused["sampling"] = unused.get("sampling", {}).keys() - _HOW_IT_COMPUTES - stored
        unused["evaluation"] = unused.get("evaluation", {}).keys() - {"pass_reward"}  # null in stored locks
        unused["sampling.engine"] = self.sampling.engine in ("paged", "vllm")
        unused["export.generation_config"] = self.export.generation_config != "auto"
        if name := next((name for name, given in unused.items() if given), None):
            raise ValueError(f"{name}: has no effect, since a reward model generates nothing")
        if self.data.max_prompt_tokens:
            raise ValueError("data.max_prompt_tokens: a reward model cuts nothing; set data.max_tokens")
        return self

    def as_a_pair(self, row: Row) -> Row:
        given = row.get("margin")
        try:
            margin = 0.0 if given in (None, "") else float(given)
        except (TypeError, ValueError):
            margin = math.nan
        if not math.isfinite(margin):
            raise row.error(f"the margin is {given!r:.40}; it must be a number")
        return Row(super().as_a_pair(row) | {"margin": margin}, row.where)

    def encode_answers(self, renderer: "Renderer", row: Row) -> list[TokenSequence] | str:
        """Return the chosen and the rejected text, scored at their last tokens; or why they are skipped."""
        both = [
            renderer.encode_for_scoring(row, row["prompt"] + row[side]) for side in ("chosen", "rejected")
        ]
        if max(map(len, both)) > (limit := self.token_limit(renderer)):
            return (
                f"they have more than the {limit} tokens of data.max_tokens, and a cut text has another worth"
            )
        return [TokenSequence(ids[:-1], ids[-1:], [True]) for ids in both]

    def load(self) -> MemoryProfile:
        return MemoryProfile(siblings=2)
