"""The settings of `data.mix`: several sources of rows, each with its share of a step and its own rewards."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from pydantic import field_validator, model_validator

from trainer.spec.fields import CodeRef, Positive, Section, setting
from trainer.spec.sources import Encoding, OneSource, ValSources, default_rewards
from trainer.text.config.agent import Agent
from trainer.text.config.scores import AnyReward
from trainer.text.config.tools import Environments, ToolEntry

WAYS_TO_PLAY = ("tools", "environment", "agent")


class SourceSettings(Section):
    """One source of a mixture. What it leaves at null, it takes from the job."""

    train: OneSource | None = setting(
        None, "Its training rows. Only a source whose `environment` makes its own tasks needs none."
    )
    val: ValSources | None = setting(None, "Its validation rows, or a share of its training rows.")
    test: OneSource | None = setting(None, "Its test rows.")
    share: Positive = setting(1.0, "Its part of each step's rows, relative to the others' shares.")
    columns: dict[str, str] | None = setting(None, "For each column that rlk reads, its name in these files.")
    encoding: Encoding | None = setting(None, "The encoding of these files.")
    loader: CodeRef | None = setting(None, "Your own function that reads these files.")
    system: str | None = setting(None, "The system prompt of its chats, in place of `data.chat.system`.")
    rewards: list[AnyReward] | None = setting(
        None, "Its rewards, in place of the job's. A `reasoning_gym` source has its own by default."
    )
    tools: list[ToolEntry] | None = setting(None, "Its tools; with `[]` it has none.")
    environment: Environments | None = setting(None, "Its environment.")
    agent: Agent = setting(None, "Its agent.")

    @model_validator(mode="before")
    @classmethod
    def _its_data_may_bring_rewards(cls, given: Any) -> Any:
        return default_rewards(given) | given if isinstance(given, dict) else given

    @field_validator("val")
    @classmethod
    def _is_one_set(cls, val: Any) -> Any:
        if isinstance(val, dict):
            raise ValueError("a source has one validation set, which takes the source's name")
        return val

    @property
    def plays_its_own_way(self) -> bool:
        """Whether it names tools, an environment or an agent, and so takes none of the three from the job."""
        return any(getattr(self, name) is not None for name in WAYS_TO_PLAY)


def apportion(total: int, shares: Mapping[str, float]) -> dict[str, int]:
    """Divide a number by some shares, with what is left going to the largest remainders, or the first."""
    exact = {name: Fraction(str(share)) for name, share in shares.items()}  # 0.1 as typed, and not as stored
    quotas = {name: total * share / sum(exact.values()) for name, share in exact.items()}
    counts = {name: int(quota) for name, quota in quotas.items()}
    for name in sorted(quotas, key=lambda name: -(quotas[name] % 1))[: total - sum(counts.values())]:
        counts[name] += 1
    return counts
