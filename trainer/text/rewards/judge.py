"""The reward `judge`."""

from trainer.engine.method import Context
from trainer.text.config.judge import JudgeSettings
from trainer.text.rewards.batch import RewardBatch


class Judge:
    def __init__(self, settings: JudgeSettings, context: Context) -> None:
        raise NotImplementedError

    def __call__(self, batch: RewardBatch) -> list[float | None]:
        raise NotImplementedError
