"""The sections that every method's job has."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from trainer.errors import InputError
from trainer.spec.fields import (
    Count,
    FileRef,
    ModelRef,
    Natural,
    NonNegative,
    Positive,
    Section,
    setting,
)

Decay = Annotated[float, Field(ge=0, lt=1)]


class ModelSettings(Section):
    """The model that a job starts from."""

    retired_keys: ClassVar[dict[str, tuple[Any, ...]]] = {"lora": (None,)}

    name: ModelRef = setting(
        ..., "The model to start from: a hub id, a folder, or `run:RUN` for another run's export."
    )
    revision: str = setting(
        "main", "The branch, tag or commit of a hub model, which the first start pins to a commit."
    )
    trust_remote_code: bool = setting(False, "Whether to run the Python code that comes with the model.")

    def config_changes(self) -> dict[str, Any]:
        """Return the values that replace those of the model's config.json."""
        return {}

    def other_tokenizer(self) -> tuple[str, str] | None:
        """Return the name and the revision of a tokenizer that replaces the model's own."""
        return None

    def subfolders(self, download: Callable[[str], Path]) -> list[str]:
        """Return the folders of a hub repository that hold the model's parts; none if it lies at the top.

        `download` fetches one file of the repository by name, and returns where it is if it exists.
        """
        return []


class OptimizerSettings(Section):
    name: Literal["adamw", "rmsprop", "sgd"] = setting("adamw", "The optimiser to use.")
    lr: NonNegative = setting(1e-5, "The learning rate after the warm-up and before any decay.")
    betas: tuple[Decay, Decay] = setting(
        (0.9, 0.999), "The decay rates of AdamW's two moments. RMSprop uses the second."
    )
    eps: Positive = setting(1e-8, "The term added to the denominator of AdamW and RMSprop.")
    weight_decay: NonNegative = setting(0.0, "The weight decay, which applies to matrices only.")
    max_grad_norm: Positive | None = setting(
        1.0, "The gradient is clipped to this norm; null turns clipping off."
    )
    schedule: Literal["constant", "linear", "cosine"] = setting(
        "linear", "How the learning rate falls towards 0 after the warm-up, if at all."
    )
    warmup_steps: Natural = setting(0, "The number of steps over which the learning rate rises linearly.")


class BestSettings(Section):
    """Export the evaluated step with the best value of a metric, and not the last step."""

    metric: str = setting(..., "The evaluation metric by which steps are compared.")
    mode: Literal["max", "min"] = setting("max", "Whether the highest or the lowest value is best.")
    split: str = setting("val", "The split on which the metric is measured.")
    keep: Count = setting(1, "The number of best steps whose checkpoints are kept.", on_resume="harmless")


class Extension(Section):
    """The run was `steps` long until it was extended `at` a step; the steps so far keep that schedule."""

    steps: Count = setting(..., "The run's length before it was extended.")
    at: Natural = setting(..., "The step at which it was extended.")


class TrainSettings(Section):
    retired_keys: ClassVar[dict[str, tuple[Any, ...]]] = {"packing": ("auto", "tokens", "sequences")}

    steps: Count | None = setting(
        100, "The run's length in steps. Give this or `epochs`.", on_resume="length"
    )
    epochs: Positive | None = setting(
        None, "The run's length in passes over the training rows.", on_resume="length"
    )
    until: Count | None = setting(
        None, "The run finishes at this step, with the schedule of its full length.", on_resume="harmless"
    )
    extended_from: list[Extension] = setting(
        [], "The run's earlier lengths, which rlk records when a run is extended."
    )
    batch_size: Count = setting(8, "The number of prompts or rows in a step, over all ranks.")
    micro_batch_size: Count | Literal["auto"] = setting(
        "auto",
        "The number of sequences in one forward pass; `auto` lets the method choose.",
        on_resume="settled",
    )
    micro_batch_tokens: Count | None = setting(
        None,
        "The most tokens in a micro-batch that is packed by tokens; null is `micro_batch_size` times the "
        "longest sequence.",
        on_resume="rounding",
    )
    halve_micro_batch_at: list[Count] | Literal["auto"] = setting(
        "auto",
        "The steps from which on the micro-batch is half as large as before. `auto` adds each step that runs "
        "out of memory, and with a list such a step fails the run.",
        on_resume="settled",
    )
    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "Where to train; `auto` takes GPUs if there are any.", on_resume="settled"
    )
    precision: Literal["auto", "fp32", "bf16"] = setting(
        "auto",
        "The type to compute in; `auto` takes bf16 where the hardware has it. Trained weights stay in fp32.",
    )
    threads: Count | Literal["auto"] = setting(
        "auto",
        "The number of CPU threads of each rank; `auto` is its share of the cores, or 1 with `exact`.",
        on_resume="settled",
    )
    sharding: Literal["auto", "none", "fsdp"] = setting(
        "auto",
        "With `fsdp`, the models are sharded over the ranks. `auto` leaves that to the planner.",
        on_resume="settled",
    )
    shard_size: Count | Literal["auto", "all"] = setting(
        "auto",
        "The number of ranks that share one copy of a sharded model. `auto` takes the ranks of some whole "
        "nodes, and runs from before this key keep `all`.",
        on_resume="settled",
    )
    context_parallel: Count | Literal["auto"] = setting(
        "auto",
        "The number of ranks that share the tokens of each pass. `auto` leaves that to the planner.",
        on_resume="settled",
    )
    expert_parallel: Count | Literal["auto"] = setting(
        "auto",
        "The number of ranks among which a mixture's experts are split. `auto` leaves that to the planner.",
        on_resume="settled",
    )
    deterministic: bool = setting(
        True, "Whether to use torch's deterministic algorithms on a GPU.", on_resume="rounding"
    )
    exact: bool = setting(
        False, "Whether the samples, metrics and weights are to have the same bits on any number of ranks."
    )
    from_checkpoint: FileRef | None = setting(
        None, "A checkpoint folder of another run to go on from, with its step and optimiser state."
    )
    save_every: Count | None = setting(None, "The number of steps between checkpoints.", on_resume="harmless")
    save_every_minutes: Positive | None = setting(
        10, "The number of minutes between checkpoints.", on_resume="harmless"
    )
    keep_last: Count | Literal["all"] = setting(
        2, "The number of recent checkpoints to keep, or `all`.", on_resume="harmless"
    )
    eval_every: Count | None = setting(
        None,
        "The number of steps between evaluations, which `best` makes part of the result.",
        on_resume="harmless",
    )
    best: BestSettings | None = setting(
        None, "If given, the evaluated step with the best value of a metric is exported in place of the last."
    )
    profile: bool = setting(
        False, "Whether to write a torch trace of the second step into `logs/`.", on_resume="harmless"
    )
    hang_timeout_minutes: Positive = setting(
        30, "The run restarts when no rank has made progress for this many minutes.", on_resume="harmless"
    )
    max_restarts: Natural = setting(
        3, "The run fails after this many restarts in a row without a new checkpoint.", on_resume="harmless"
    )
    node_wait_minutes: Positive | None = setting(
        60,
        "A run on several nodes fails, and frees the others, when a node has been missing for this many "
        "minutes; null waits for ever.",
        on_resume="harmless",
    )

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either steps or epochs")
        return self

    @model_validator(mode="after")
    def _has_one_micro_batch(self) -> Self:
        if self.micro_batch_tokens and self.micro_batch_size != "auto":
            raise ValueError("give either micro_batch_size or micro_batch_tokens")
        return self

    @model_validator(mode="after")
    def _shard_size_has_an_effect(self) -> Self:
        if self.sharding != "fsdp" and isinstance(self.shard_size, int):
            raise ValueError("shard_size has no effect without sharding: fsdp")
        return self

    @model_validator(mode="after")
    def _can_be_exact(self) -> Self:
        if self.exact and not self.deterministic:
            raise ValueError("exact needs deterministic, without which a GPU's kernels add in any order")
        return self


def checked_shard_size(size: int, world_size: int) -> int:
    """Return a number of ranks for `train.shard_size`, or raise if it does not divide the world size."""
    if world_size % size:
        sizes = ", ".join(str(each) for each in range(1, world_size + 1) if world_size % each == 0)
        raise InputError(
            f"train.shard_size: {size} does not divide the number of ranks, {world_size}; "
            f"choose from auto, all, {sizes}"
        )
    return size


def stateful_and_exact(reward: str) -> str:
    """Return why a reward with a state of its own rules `train.exact` out."""
    return (
        f"train.exact: the reward '{reward}' has a state_dict, and each rank's state follows the samples "
        "that this rank has scored. Make it a function of its arguments alone"
    )


class WandbSettings(Section):
    """What is None follows W&B's own variables and defaults."""

    entity: str | None = setting(None, "The W&B user or team that owns the run.")
    project: str | None = setting(None, "The W&B project of the run.")
    group: str | None = setting(None, "The W&B group of the run.")
    name: str | None = setting(None, "The run's name in W&B; null takes that of its directory.")
    tags: list[str] | None = setting(None, "The run's tags in W&B.")
