from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from trainer.data.rows import Row, read_rows
from trainer.errors import InputError, require
from trainer.methods.diffusion import inputs
from trainer.rewards.settings import PythonSettings, RewardSettings
from trainer.spec import refs
from trainer.spec.fields import Count, FileRef, Fraction, ModelRef, Natural, NonNegative, Positive, Section
from trainer.spec.job import Job, ModelSettings, OptimizerSettings, TrainSettings
from trainer.spec.sources import OneSource, is_here


def _require(method: str, *modules: str) -> None:
    for module in modules:
        require(module, "diffusion", f"the method '{method}'")


class FlowModelSettings(ModelSettings):
    # An earlier flow export to go on from, whose own sizes then hold.
    name: ModelRef | None = None  # type: ignore[assignment]
    size: Count = 8
    channels: Literal[1, 3] = 1
    patch: Count = 2
    width: Count = 64
    layers: Count = 3
    heads: Count = 4

    @model_validator(mode="after")
    def _sizes_divide(self) -> Self:
        if self.size % self.patch:
            raise ValueError(f"size ({self.size}) must be a multiple of patch ({self.patch})")
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self


class ImageData(Section):
    train: FileRef | None = None  # None takes scikit-learn's digits, with every tenth for validation
    val: FileRef | None = None


class FlowSettings(Section):
    label_dropout: Annotated[float, Field(ge=0, lt=1, strict=True)] = 0.1


class FlowSampling(Section):
    steps: Count = 32
    guidance: NonNegative = 1.0


class FlowJob(Job):
    model: FlowModelSettings = FlowModelSettings()
    data: ImageData = ImageData()
    algorithm: FlowSettings = FlowSettings()
    sampling: FlowSampling = FlowSampling()
    optimizer: OptimizerSettings = OptimizerSettings(lr=2e-3)
    train: TrainSettings = TrainSettings(batch_size=128)

    @model_validator(mode="after")
    def _can_be_guided(self) -> Self:
        if self.sampling.guidance != 1 and not self.algorithm.label_dropout:
            raise ValueError("sampling.guidance needs algorithm.label_dropout above 0")
        return self

    def eval_splits(self) -> list[str]:
        return ["val"] if self.data.val or not self.data.train else []

    def read_split(self, split: str) -> list[Row]:
        folder = getattr(self.data, split)
        return inputs.images_in(Path(folder)) if folder else inputs.digits(split)

    def read_data(self) -> dict[str, list[Row]]:
        _require("flow", "PIL", *([] if self.data.train else ["sklearn"]))
        name = self.model.name
        if name and not self.first and not refs.is_remote(name) and not inputs.is_flow_export(Path(name)):
            raise InputError(
                f"model.name: `flow` goes on only from its own export, and {name} is not one. "
                "To use it as the backbone of a `diffusion` job, set `first: null` there."
            )
        here = [split for split in ("train", *self.eval_splits()) if is_here(getattr(self.data, split))]
        data = {split: self.read_split(split) for split in here}
        if "train" in data:
            inputs.check_classes(data.get("val", []), inputs.classes_of(data["train"]))
        return data


class BackboneSettings(ModelSettings):
    may_be_pipeline = True

    name: ModelRef | None = None  # type: ignore[assignment]  # None only after `first`


class PromptData(Section):
    train: OneSource
    val: OneSource | None = None
    test: OneSource | None = None
    columns: dict[str, str] = Field(default_factory=dict)


class ClosenessSettings(RewardSettings):
    type: Literal["closeness"]
    steps: Count = 64
    tolerance: Positive = 0.0123


class _ModelReward(RewardSettings):
    model: ModelRef
    revision: str = "main"
    trust_remote_code: bool = False
    batch_size: Count = 32


class ImageClassifierSettings(_ModelReward):
    type: Literal["classifier"]
    label: Natural | str | None = None  # None takes each image's prompt for its label


class ClipSettings(_ModelReward):
    type: Literal["clip"]


ImageReward = Annotated[
    ClosenessSettings | ImageClassifierSettings | ClipSettings | PythonSettings, Field(discriminator="type")
]


class DiffusionSampling(Section):
    """What is None follows the backbone."""

    guidance: NonNegative | None = None
    height: Count | None = None
    width: Count | None = None


class DiffusionEvaluation(Section):
    images_per_prompt: Count = 1
    strips: Natural = 10


class ScheduleSettings(Section):
    init_alpha: float = 1.5
    init_beta: float = 0.5
    relative: bool = True
    prediction_type: Literal["alpha_beta", "mode_concentration"] = "alpha_beta"
    max_inference_steps: Count = 28
    min_sigma: Annotated[float, Field(gt=0, lt=1, strict=True)] = 0.01
    channels: Count = 128
    gamma: Fraction = 0.9
    quality_shift: float = 0.0
    kl_coef: NonNegative = 0.05
    mean_kl: bool = False
    k: Annotated[int, Field(ge=2, strict=True)] = 2
    epochs: Count = 4
    minibatches: Count = 1
    clip: Positive = 0.2


class DiffusionJob(Job):
    may_shard: ClassVar[bool] = True

    model: BackboneSettings = BackboneSettings()
    data: PromptData
    rewards: Annotated[list[ImageReward], Field(min_length=1)]
    sampling: DiffusionSampling = DiffusionSampling()
    evaluation: DiffusionEvaluation = DiffusionEvaluation()
    algorithm: ScheduleSettings = ScheduleSettings()
    optimizer: OptimizerSettings = OptimizerSettings(
        lr=1e-6, betas=(0.9, 0.99), eps=1e-5, schedule="constant"
    )
    train: TrainSettings = TrainSettings()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.first and self.first.method != "flow":
            raise ValueError(f"`first` must make a backbone, which `flow` does and `{self.first.method}` not")
        if not (self.first or self.model.name):
            raise ValueError("name a backbone as model.name, or train one with `first: flow`")
        episodes = self.train.batch_size * self.algorithm.k
        if self.algorithm.minibatches > episodes:
            raise ValueError(f"algorithm.minibatches is above the {episodes} images of a step")
        return self

    def eval_splits(self) -> list[str]:
        return [split for split in ("val", "test") if getattr(self.data, split)]

    def read_split(self, split: str) -> list[Row]:
        rows = read_rows(getattr(self.data, split), self.data.columns, "prompt")
        return inputs.as_prompts(rows)

    def read_data(self) -> dict[str, list[Row]]:
        _require("diffusion", "PIL", "matplotlib", "scipy")
        here = (split for split in ("train", *self.eval_splits()) if is_here(getattr(self.data, split)))
        data = {split: self.read_split(split) for split in here}
        classes = self._classes()
        for rows in data.values() if classes else ():
            inputs.check_classes(rows, classes)
        return data

    def export_needs_its_start(self) -> bool:
        return not self.first

    def _classes(self) -> list[str]:
        """The only prompts that the backbone knows. Empty if it reads any text, or if it is not here yet."""
        first: Any = self.first
        if first:
            is_known = not first.model.name and is_here(first.data.train)
            return inputs.classes_of(first.read_split("train")) if is_known else []
        assert self.model.name
        folder = refs.local_path(self.model.name)
        if folder and inputs.is_flow_export(folder):
            return list(inputs.flow_config(folder)["classes"])
        if folder:
            inputs.check_pipeline(folder)
        if not refs.is_remote(self.model.name):
            require("diffusers", "diffusion", "a Stable Diffusion 3 backbone")
        return []
