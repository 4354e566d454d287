"""What every entry of `rewards:` and `metrics:` has."""

from typing import ClassVar, Literal

from pydantic import Field, JsonValue

from trainer.data.rows import Row
from trainer.spec.fields import CodeRef, Section


class ScoreSettings(Section):
    # The optional library that computes it, as (module, distribution).
    library: ClassVar[tuple[str, str] | None] = None

    type: str
    name: str | None = None

    def default_name(self) -> str:
        return self.type

    def check(self, row: Row) -> None:
        """Refuse a row that this cannot score."""


class RewardSettings(ScoreSettings):
    weight: float = 1.0


class PythonSettings(RewardSettings):
    type: Literal["python"]
    function: CodeRef
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)

    def default_name(self) -> str:
        return self.function.rpartition(":")[2]
