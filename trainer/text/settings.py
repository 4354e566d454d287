"""The job sections of the language-model methods."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, JsonValue, model_validator

from trainer.data.rows import Row
from trainer.spec import refs
from trainer.spec.fields import CodeRef, Count, FileRef, ModelRef, Natural, Positive, Section
from trainer.spec.job import Job, ModelSettings
from trainer.text.prompts import read_prompts


class TextModelSettings(ModelSettings):
    # `random` reads only the configuration and the tokenizer, and draws the weights from the job's seed.
    weights: Literal["pretrained", "random"] = "pretrained"


class DataSettings(Section):
    train: FileRef
    val: FileRef | None = None
    test: FileRef | None = None
    columns: dict[str, str] = Field(default_factory=dict)

    def splits(self) -> dict[str, FileRef]:
        named = {"train": self.train, "val": self.val, "test": self.test}
        return {split: file for split, file in named.items() if file is not None}


class SamplingSettings(Section):
    max_new_tokens: Count = 64
    min_new_tokens: Natural = 0
    temperature: Positive = 1.0
    batch_size: Count = 128
    share_prefix: bool = True

    @model_validator(mode="after")
    def _lengths_are_in_order(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens ({self.min_new_tokens}) is above max_new_tokens ({self.max_new_tokens})"
            )
        return self


class RewardSettings(Section):
    name: str | None = None
    weight: float = 1.0

    def default_name(self) -> str:
        raise NotImplementedError


class ClassifierSettings(RewardSettings):
    type: Literal["classifier"]
    model: ModelRef
    revision: str = "main"
    trust_remote_code: bool = False
    label: Natural | str | None = None
    include_prompt: bool = True
    batch_size: Count = 32

    def default_name(self) -> str:
        return "classifier"


class PythonSettings(RewardSettings):
    type: Literal["python"]
    function: CodeRef
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)

    def default_name(self) -> str:
        return self.function.rpartition(":")[2]


AnyReward = Annotated[ClassifierSettings | PythonSettings, Field(discriminator="type")]


class TextJob(Job):
    """A job whose model completes prompts."""

    # Whether the prompt "" means "write a whole text"; otherwise it is taken for a mistake.
    empty_prompts: ClassVar[bool] = False

    model: TextModelSettings
    data: DataSettings
    rewards: list[AnyReward] = Field(default_factory=list)
    sampling: SamplingSettings = SamplingSettings()

    @model_validator(mode="after")
    def _keeps_the_first_stages_weights(self) -> Self:
        if self.first and self.model.weights == "random":
            raise ValueError("model.weights: random would discard what `first` trained; set it under `first`")
        return self

    def eval_splits(self) -> list[str]:
        return [split for split in self.data.splits() if split != "train"]

    def read_split(self, split: str) -> list[Row]:
        return read_prompts(Path(self.data.splits()[split]), self.data.columns)

    def read_data(self) -> dict[str, list[Row]]:
        here = (split for split, file in self.data.splits().items() if not refs.is_remote(file))
        return {split: self.read_split(split) for split in here}


class PromptJob(TextJob):
    """A job that is rewarded for its completions."""

    rewards: Annotated[list[AnyReward], Field(min_length=1)]
