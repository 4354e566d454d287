import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from trainer.errors import InputError, require
from trainer.spec import refs
from trainer.spec.fields import Count, FileRef, Fraction, ModelRef, NonNegative, Positive, Section
from trainer.spec.job import Decay, Job, ModelSettings, OptimizerSettings, TrainSettings
from trainer.spec.sources import is_here

if TYPE_CHECKING:
    from trainer.methods.trajectory.logs import Log

AtLeastTwo = Annotated[int, Field(ge=2, strict=True)]


class LogRef(FileRef):
    """A file, a folder, or the id of a Minari data set that has been downloaded."""

    __slots__ = ()

    def elsewhere(self) -> Path | None:
        if not re.fullmatch(r"\w[\w/-]*-v\d+", self):
            return None
        folder = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets"), self).expanduser()
        if not folder.is_dir():
            raise InputError(f"'{self}' is neither a folder nor at {folder}; run `minari download {self}`")
        return folder.absolute()


class GptSettings(ModelSettings):
    # An earlier export to go on from, whose own sizes and bins then hold.
    name: ModelRef | None = None  # type: ignore[assignment]
    layers: Count = 4
    heads: Count = 4
    width: Count = 128
    dropout: Decay = 0.1

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self


class CollectSettings(Section):
    episodes: Count = 100
    controller: Literal["random", "pendulum"] = "random"
    noise: Annotated[list[NonNegative], Field(min_length=1)] = Field(default_factory=lambda: [0.0])


class LogData(Section):
    train: LogRef | list[LogRef] | None = None
    val: LogRef | None = None
    collect: CollectSettings | None = None  # in place of `train`, where that is None
    keep_observations: Count | None = None

    def files(self, split: str) -> list[LogRef]:
        named = getattr(self, split)
        return named if isinstance(named, list) else [named] if named else []


class EnvironmentSettings(Section):
    id: str | None = None  # None takes the one that a Minari data set names
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    episodes: Count = 10
    max_steps: Count | None = None
    reference_scores: tuple[float, float] | None = None

    @model_validator(mode="after")
    def _scores_are_in_order(self) -> Self:
        if self.reference_scores and self.reference_scores[0] >= self.reference_scores[1]:
            raise ValueError("reference_scores are a low return and a higher one")
        return self


class TokenSchedule(Section):
    warmup_epochs: Positive = 1.0
    final_epochs: Positive = 20.0
    floor: Fraction = 0.1

    @model_validator(mode="after")
    def _ends_after_the_warm_up(self) -> Self:
        if self.final_epochs <= self.warmup_epochs:
            raise ValueError("final_epochs must be above warmup_epochs")
        return self


class TrajectorySettings(Section):
    gamma: Fraction = 0.99
    termination_penalty: float | None = -100.0
    window: AtLeastTwo = 10
    stride: Count = 1
    bins: Annotated[int, Field(ge=3, le=30000, strict=True)] = 100
    binning: Literal["quantile", "uniform"] = "quantile"
    action_weight: NonNegative = 5.0
    reward_weight: NonNegative = 1.0
    value_weight: NonNegative = 1.0
    token_schedule: TokenSchedule | None = TokenSchedule()
    scale_epochs: bool = False


class PlanningSettings(Section):
    horizon: Count = 15
    beam_width: Count = 128
    n_expand: Count = 2
    k_obs: Count | None = 1
    cdf_obs: Decay | None = None
    k_act: Count | None = None
    cdf_act: Decay | None = 0.6
    k_rew: Count | None = 1
    cdf_rew: Decay | None = None
    percentile: Annotated[float, Field(gt=0, lt=1)] | None = None  # None scores by the mean
    finished_value: float = 0.0
    plan_freq: Count = 1
    max_context_transitions: AtLeastTwo | None = None  # None is 5, or the whole of a shorter window
    prefix_context: bool = True
    batch_size: Count = 16

    @model_validator(mode="after")
    def _a_plan_lasts_until_the_next(self) -> Self:
        if self.plan_freq > self.horizon:
            raise ValueError(f"plan_freq ({self.plan_freq}) is above horizon ({self.horizon})")
        return self

    def check_fits(self, window: int, stride: int) -> None:
        if (self.max_context_transitions or 0) > window:
            raise InputError(f"planning.max_context_transitions is above the model's window, {window}")
        if self.plan_freq > 1 and stride > 1:
            raise InputError("planning.plan_freq must be 1, since a plan with a stride skips steps")


class TrajectoryJob(Job):
    model: GptSettings = GptSettings()
    data: LogData
    environment: EnvironmentSettings | None = None
    algorithm: TrajectorySettings = TrajectorySettings()
    planning: PlanningSettings = PlanningSettings()
    optimizer: OptimizerSettings = OptimizerSettings(
        lr=6e-4, betas=(0.9, 0.95), weight_decay=0.1, schedule="constant"
    )
    train: TrainSettings = TrainSettings(batch_size=256)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if not (self.data.train or (self.data.collect and self.environment and self.environment.id)):
            raise ValueError("name the episodes as data.train, or give data.collect and environment.id")
        if self.algorithm.scale_epochs and self.train.epochs is None:
            raise ValueError("algorithm.scale_epochs needs train.epochs; with train.steps, set it to false")
        if not self.model.name:
            self.planning.check_fits(self.algorithm.window, self.algorithm.stride)
        return self

    def eval_splits(self) -> list[str]:
        return ["val"] if self.environment or self.data.val else []

    def read_split(self, split: str) -> "Log":
        from trainer.methods.trajectory import logs  # numpy is slow to import

        return logs.read([Path(file) for file in self.data.files(split)], self.data.keep_observations)

    def read_data(self) -> dict[str, list[dict[str, Any]]]:
        """A row for each episode."""
        for module in ("h5py", "gymnasium"):
            require(module, "control", "the method 'trajectory'")
        name = self.model.name
        if name and not (self.first or refs.is_remote(name) or Path(name, "config.json").is_file()):
            raise InputError(f"model.name: `trajectory` goes on only from its own export; {name} is not one")
        named = {split: self.data.files(split) for split in ("train", "val")}
        here = [split for split, files in named.items() if files and is_here(files)]
        found = {split: self.read_split(split) for split in here}
        if len(found) == 2:
            found["val"].check_sizes(*found["train"].sizes, "the training data")
        # An id with a colon imports the user's code, and requirements are installed later.
        settings = self.environment
        if settings and ":" not in (settings.id or "") and not self.requirements and (settings.id or found):
            from trainer.methods.trajectory.environment import Environment

            log = next(iter(found.values()), None)
            environment = Environment.of(settings, log.source if log else {}, self.data.keep_observations)
            sizes = environment.sizes()
            if log:
                log.check_sizes(*sizes, environment.id)
        return {split: log.summaries() for split, log in found.items()}
