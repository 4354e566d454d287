"""The settings by which evaluation and prediction decode."""

from collections.abc import Mapping
from typing import Self

from pydantic import model_validator

from trainer.errors import InputError, suggest
from trainer.spec.fields import (
    Count,
    Fraction,
    Natural,
    NonNegative,
    Section,
    setting,
)
from trainer.text.config.sampling import SamplingSettings, Stops, TopP


class EvaluationSettings(Section):
    """How evaluation and prediction decode. A setting that is None takes its value from `sampling`."""

    max_new_tokens: Count | None = setting(None, "The most tokens in a completion; null follows `sampling`.")
    min_new_tokens: Natural | None = setting(
        None, "The fewest tokens in a completion; null follows `sampling`."
    )
    temperature: NonNegative | None = setting(
        None, "The temperature, where 0 takes the likeliest token; null follows `sampling`."
    )
    top_k: Count | None = setting(
        None, "Tokens are drawn from this many likeliest ones; null follows `sampling`."
    )
    top_p: TopP | None = setting(
        None,
        "Tokens are drawn from the likeliest ones that hold this much probability; null follows `sampling`.",
    )
    min_p: Fraction | None = setting(
        None, "Tokens less likely than this share of the likeliest are never drawn; null follows `sampling`."
    )
    beams: Count = setting(1, "Above 1, beam search with this many beams replaces sampling.")
    stop: Stops = setting(
        [], "A completion ends before the first of these strings; an empty list follows `sampling`."
    )
    samples: Count = setting(
        1, "The number of completions for each row. Above 1, pass@1 and so on up to this number are reported."
    )
    pass_reward: str | None = setting(
        "auto",
        "The name of the reward by which a completion passes; null is the weighted sum of all. "
        "So is `auto`, which is refused if several rewards have a weight.",
    )
    pass_threshold: float = setting(1.0, "A completion passes if its reward is at least this.")

    @property
    def named_pass_reward(self) -> str | None:
        """The reward by which a completion passes, or None for the weighted sum."""
        return None if self.pass_reward == "auto" else self.pass_reward

    def check_pass_reward(self, weights: Mapping[str, float]) -> None:
        """Raise `InputError` unless it is clear which of the rewards with these weights means "correct"."""
        if (name := self.named_pass_reward) and name not in weights:
            raise InputError(
                f"evaluation.pass_reward: no reward is called '{name}'; {suggest(name, weights)}"
            )
        if self.pass_reward == "auto" and len(counted := [each for each in weights if weights[each]]) > 1:
            raise InputError(
                f"evaluation.pass_reward: name the one of {', '.join(counted)} that means 'correct', or give "
                "null for their sum. By the sum, a reward for the format alone can pass a wrong answer"
            )

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and (self.beams > 1 or self.temperature == 0):
            raise ValueError("with beams or temperature: 0, all of a row's samples would be the same")
        if self.samples == 1 and (self.named_pass_reward or self.pass_threshold != 1):
            raise ValueError("pass_reward and pass_threshold have no effect unless samples is above 1")
        return self

    @model_validator(mode="after")
    def _beams_do_not_sample(self) -> Self:
        if self.beams > 1 and (self.temperature or self.top_k):
            raise ValueError("beam search draws nothing, so it takes neither a temperature nor top_k")
        if self.beams > 1 and (self.top_p or self.min_p):
            raise ValueError("beam search draws nothing, so it takes neither top_p nor min_p")
        return self

    def lengths(self, sampling: SamplingSettings) -> tuple[int, int]:
        """Return the least and the most new tokens of an evaluation."""
        least = sampling.min_new_tokens if self.min_new_tokens is None else self.min_new_tokens
        return least, self.max_new_tokens or sampling.max_new_tokens
