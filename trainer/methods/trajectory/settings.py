"""The settings of the method `trajectory`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, JsonValue, model_validator

from trainer.errors import InputError, require
from trainer.spec import refs
from trainer.spec.fields import Count, FileRef, Fraction, ModelRef, NonNegative, Positive, Section, setting
from trainer.spec.job import Job
from trainer.spec.sections import Decay, ModelSettings, OptimizerSettings, TrainSettings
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
    name: ModelRef | None = setting(  # type: ignore[assignment]
        None, "An earlier export to go on from, whose own sizes and bins then hold."
    )
    layers: Count = setting(4, "The number of transformer blocks.")
    heads: Count = setting(4, "The number of attention heads.")
    width: Count = setting(128, "The transformer's hidden size.")
    dropout: Decay = setting(0.1, "The dropout rate in training, wherever no rate of its own is given.")
    embedding_dropout: Decay | None = setting(None, "The dropout rate of the embeddings; null is `dropout`.")
    attention_dropout: Decay | None = setting(
        None, "The dropout rate of the attention weights; null is `dropout`."
    )
    residual_dropout: Decay | None = setting(
        None, "The dropout rate of what each layer adds to the residual stream; null is `dropout`."
    )
    retired_keys: ClassVar[dict[str, tuple[Any, ...]]] = {
        "lora": (None,),
        "keyed_dropout": ("auto", True, False),
    }

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self

    def dropouts(self) -> tuple[float, float, float]:
        """Return the dropout rates of the embeddings, the attention weights and the residual stream."""

        def rate(own: float | None) -> float:
            return self.dropout if own is None else own

        return rate(self.embedding_dropout), rate(self.attention_dropout), rate(self.residual_dropout)


class CollectSettings(Section):
    episodes: Count = setting(100, "The number of episodes to collect.")
    controller: Literal["random", "pendulum"] = setting("random", "The scripted controller that acts.")
    noise: Annotated[list[NonNegative], Field(min_length=1)] = setting(
        [0.0], "The standard deviations of the noise on actions, which episodes take in turn."
    )


class LogData(Section):
    train: LogRef | list[LogRef] | None = setting(None, "The logged episodes: files, folders or Minari ids.")
    val: LogRef | None = setting(None, "Held-out episodes on which the loss is measured.")
    collect: CollectSettings | None = setting(
        None, "How to collect episodes in the environment when `train` is null."
    )
    keep_observations: Count | None = setting(
        None, "Only this many leading values of each observation are used; null is all."
    )

    def files(self, split: str) -> list[LogRef]:
        named = getattr(self, split)
        return named if isinstance(named, list) else [named] if named else []


class EnvironmentSettings(Section):
    id: str | None = setting(None, "The Gymnasium id; null takes the one that a Minari data set names.")
    kwargs: dict[str, JsonValue] = setting({}, "Keyword arguments with which the environment is made.")
    episodes: Count = setting(10, "The number of episodes in an evaluation.")
    max_steps: Count | None = setting(
        None, "The most steps in an episode; null is the environment's own limit."
    )
    reference_scores: tuple[float, float] | None = setting(
        None,
        "The two returns whose normalised scores are 0 and 100; null takes Minari's, or D4RL's for its "
        "four robots.",
    )

    @model_validator(mode="after")
    def _scores_are_in_order(self) -> Self:
        if self.reference_scores and self.reference_scores[0] >= self.reference_scores[1]:
            raise ValueError("reference_scores are a low return and a higher one")
        return self


class TokenSchedule(Section):
    warmup_epochs: Positive = setting(
        1.0, "The number of epochs of tokens over which the learning rate rises."
    )
    final_epochs: Positive = setting(20.0, "The number of epochs of tokens at which the cosine decay ends.")
    floor: Fraction = setting(0.1, "The smallest factor on the learning rate after the warm-up.")

    @model_validator(mode="after")
    def _ends_after_the_warm_up(self) -> Self:
        if self.final_epochs <= self.warmup_epochs:
            raise ValueError("final_epochs must be above warmup_epochs")
        return self


class TrajectorySettings(Section):
    gamma: Fraction = setting(0.99, "The discount of the reward-to-go.")
    termination_penalty: float | None = setting(
        -100.0, "This replaces the reward of a terminal step; null leaves it."
    )
    window: AtLeastTwo = setting(10, "The number of transitions in a training sequence.")
    stride: Count = setting(1, "The number of environment steps between a window's transitions.")
    bins: Annotated[int, Field(ge=3, le=30000, strict=True)] = setting(
        100, "The number of tokens into which each dimension is discretised."
    )
    binning: Literal["quantile", "uniform"] = setting(
        "quantile", "Whether bins hold equal shares of the data or have equal widths."
    )
    action_weight: NonNegative = setting(
        5.0, "The weight of action tokens in the loss, where observations have 1."
    )
    reward_weight: NonNegative = setting(1.0, "The weight of reward tokens in the loss.")
    value_weight: NonNegative = setting(1.0, "The weight of reward-to-go tokens in the loss.")
    token_schedule: TokenSchedule | None = setting(
        TokenSchedule(), "A warm-up and cosine decay by tokens seen, which multiplies `optimizer.schedule`."
    )
    scale_epochs: bool = setting(
        False, "Whether `train.epochs` counts epochs of a million windows, whatever the data's size."
    )


class PlanningSettings(Section):
    horizon: Count = setting(15, "The number of transitions that a plan looks ahead.")
    beam_width: Count = setting(128, "The number of beams that are kept.")
    n_expand: Count = setting(2, "The number of actions tried from each beam.")
    k_obs: Count | None = setting(1, "Observation tokens are drawn from this many likeliest ones.")
    cdf_obs: Decay | None = setting(
        None, "The least likely observation tokens are dropped while their probability stays below this."
    )
    k_act: Count | None = setting(None, "Action tokens are drawn from this many likeliest ones.")
    cdf_act: Decay | None = setting(
        0.6, "The least likely action tokens are dropped while their probability stays below this."
    )
    k_rew: Count | None = setting(1, "Reward tokens are drawn from this many likeliest ones.")
    cdf_rew: Decay | None = setting(
        None, "The least likely reward tokens are dropped while their probability stays below this."
    )
    percentile: Annotated[float, Field(gt=0, lt=1)] | None = setting(
        None, "Rewards and values are estimated by this quantile; null takes the mean."
    )
    finished_value: float = setting(0.0, "The value of what follows a predicted terminal.")
    plan_freq: Count = setting(1, "The number of actions taken from each plan.")
    max_context_transitions: AtLeastTwo | None = setting(
        None, "The most transitions that the model sees; null is 5, or the whole of a shorter window."
    )
    prefix_context: bool = setting(True, "Whether the model sees the episode's past.")
    batch_size: Count = setting(16, "The number of episodes that a rank plays side by side.")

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
    may_be_exact: ClassVar[bool] = True

    model: GptSettings = GptSettings()
    data: LogData = setting(..., "The data to train and evaluate on.")
    environment: EnvironmentSettings | None = setting(
        None, "The environment in which evaluation plays; with null, nothing is played."
    )
    algorithm: TrajectorySettings = setting(TrajectorySettings(), "The method's own hyperparameters.")
    planning: PlanningSettings = setting(PlanningSettings(), "How beam search chooses actions.")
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
        """Check the logs and the environment, and return a row for each episode of each split."""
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
            from trainer.methods.trajectory.environment import GymEnvironment

            log = next(iter(found.values()), None)
            environment = GymEnvironment.of(settings, log.source if log else {}, self.data.keep_observations)
            sizes = environment.sizes()
            if log:
                log.check_sizes(*sizes, environment.id)
        return {split: log.summaries() for split, log in found.items()}
