"""The settings of the reward `judge`."""

import json
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, StringConstraints, model_validator

from trainer.data.rows import Row
from trainer.errors import suggest
from trainer.spec.endpoint import Url, Variable
from trainer.spec.fields import Count, Natural, Positive, setting
from trainer.text.config.references import references_of
from trainer.usercode.settings import RewardSettings

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_SCALE = [0, 10]
_SET_BY_RLK = ("model", "messages", "stream", "n")


class JudgeSettings(RewardSettings):
    type: Literal["judge"]
    url: Url = setting(..., "The base URL of an OpenAI-compatible server, such as `http://judge:8000/v1`.")
    model: _Text = setting(..., "The name under which that server knows the judge.")
    rubric: _Text = setting(..., "What makes an answer good. rlk adds how the verdict is to be written.")
    mode: Literal["score", "rank"] = setting(
        "score", "Whether the judge scores each completion by itself, or ranks the completions of a group."
    )
    scale: Annotated[list[int], Field(min_length=2, max_length=2)] = setting(
        _SCALE, "The judge's worst and best score, which become the rewards 0 and 1."
    )
    columns: list[str] = setting([], "The columns of the row that the judge sees too, such as `references`.")
    params: dict[str, JsonValue] = setting(
        {}, "Further fields of each request, such as `temperature` or `reasoning_effort`."
    )
    api_key_env: Variable | None = setting(
        None, "The environment variable that holds the server's key; null sends none.", on_resume="harmless"
    )
    max_concurrent: Count = setting(
        16, "The most requests that one rank has open at once.", on_resume="harmless"
    )
    retries: Natural = setting(
        8,
        "How often a request is sent again after a 429, a server's error or a timeout.",
        on_resume="harmless",
    )
    timeout_seconds: Positive = setting(
        300.0, "A request that takes longer counts as one that failed.", on_resume="harmless"
    )

    @model_validator(mode="after")
    def _each_setting_counts(self) -> Self:
        if self.scale[0] >= self.scale[1]:
            raise ValueError("scale: give the worst score and then the best, which must be higher")
        if self.mode == "rank" and self.scale != _SCALE:
            raise ValueError("scale has no effect with mode: rank")
        if taken := [name for name in _SET_BY_RLK if name in self.params]:
            raise ValueError(f"params.{taken[0]} is set by rlk; leave it out")
        return self

    def reads_columns(self) -> bool:
        return bool(self.columns)

    def check(self, row: Row) -> None:
        self.shown_columns(row)

    def shown_columns(self, row: Row) -> list[tuple[str, str]]:
        """Return the name and the text of each value of a row that the judge sees. Null is left out."""
        shown = []
        for name in self.columns:
            if name == "references":
                shown += [("reference", text) for text in references_of(row)]
            elif name not in row:
                raise row.error(f"no column '{name}', which the judge is to see; {suggest(name, row)}")
            elif isinstance(value := row[name], str):
                shown.append((name, value))
            elif value is not None:
                shown.append((name, json.dumps(value, ensure_ascii=False, default=str)))
        return shown
