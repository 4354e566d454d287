"""The settings of the reward `code`."""

from typing import Literal

from trainer.usercode.settings import RewardSettings


class CodeSettings(RewardSettings):
    type: Literal["code"]
