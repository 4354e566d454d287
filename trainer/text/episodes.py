"""A prompt with its tokens, and a completion of it with its reward."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainer.data.rows import Row
from trainer.rewards.weighted import Scored, mean
from trainer.runs.records import Record
from trainer.text import rewards
from trainer.text.layout import Group
from trainer.text.sampling import Completion


@dataclass(frozen=True)
class Example:
    row: Row
    ids: list[int]
    is_truncated: bool = False


@dataclass(frozen=True)
class Episode:
    example: Example
    completion: Completion
    text: str
    scored: Scored

    def record(self) -> Record:
        own = {
            "prompt": self.example.row["prompt"],
            "completion": self.text,
            "completion_ids": self.completion.ids,
        }
        rewarded = {"reward": self.scored.reward, "rewards": self.scored.parts} if self.scored.parts else {}
        extra = self.scored.extra.items()
        return own | rewarded | {name: value for name, value in extra if name not in (*own, "reward", "step")}


def group_of(siblings: Sequence[Episode]) -> Group:
    return Group(siblings[0].example.ids, [episode.completion.ids for episode in siblings])


def summarise(episodes: Sequence[Episode]) -> dict[str, float | None]:
    return rewards.summarise([episode.scored for episode in episodes]) | {
        "completion_length": mean(len(episode.completion.ids) for episode in episodes),
        "truncated": mean(not episode.completion.stopped for episode in episodes),
    }
