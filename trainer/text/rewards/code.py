"""The reward `code`."""

from trainer.engine.method import Context
from trainer.text.config.code import CodeSettings
from trainer.text.rewards.batch import RewardBatch


class Code:
    def __init__(self, settings: CodeSettings, context: Context) -> None:
        raise NotImplementedError

    def __call__(self, batch: RewardBatch) -> list[float | None]:
        raise NotImplementedError
