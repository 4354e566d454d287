"""The settings of the reward `judge`."""

from typing import Literal

from trainer.usercode.settings import RewardSettings


class JudgeSettings(RewardSettings):
    type: Literal["judge"]
