"""A job: the class that each method's own extends, with its stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import AfterValidator, Field, PrivateAttr, SerializeAsAny, model_validator

from trainer.errors import InputError
from trainer.spec.cluster import ClusterSettings, Servers
from trainer.spec.fields import (
    FileRef,
    ModelRef,
    Natural,
    OnResume,
    Ref,
    Section,
    changeable,
    section_in,
    setting,
    walk,
)
from trainer.spec.refs import OF_STAGE
from trainer.spec.sections import ModelSettings, OptimizerSettings, TrainSettings, WandbSettings
from trainer.spec.yaml_io import Key, dotted


@dataclass(frozen=True)
class ExportTraits:
    """What `rlk eval` and `rlk predict` must know of an export before they load it."""

    # Whether the model that training started from must be at hand: to load the export, and to score it.
    loading_needs_base: bool = False
    scoring_needs_base: bool = False
    # Whether the input is a document with one prediction for each line, blank lines included.
    line_for_line: bool = False
    # The keys of a prediction that can be printed.
    views: tuple[str, ...] = ("text",)


def _check_requirement(text: str) -> str:
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise ValueError("not a pip requirement such as 'sympy>=1.12'") from None
    if requirement.url:
        raise ValueError(
            "a URL cannot be pinned and may carry a password; "
            "name the package, and point pip at your index with PIP_INDEX_URL"
        )
    return text


class Job(Section):
    """A method's own job class adds its data, its algorithm and its defaults to this."""

    # Settings that the user's choice gives to `first` too, where that has only a template's.
    shares_with_first: ClassVar[tuple[tuple[str, ...], ...]] = ()
    may_shard: ClassVar[bool] = False
    # Whether its micro-batches are filled up to a number of tokens.
    may_pack: ClassVar[bool] = False
    # Whether its method splits all work among the ranks by `Context.shares` or by a `Learner`.
    may_be_exact: ClassVar[bool] = False
    # Whether the next stage trains its export. If not, that stage starts from where this one did.
    passes_its_model_on: ClassVar[bool] = True
    # Whether its method settles the sharding itself, as a `ModelLoader` does. Otherwise `auto` is `none`.
    has_planner: ClassVar[bool] = False
    # What a run did before these settings existed. A lock that lacks one of them keeps to that.
    earlier_defaults: ClassVar[dict[str, Any]] = {}

    format: Literal[1] = setting(1, "The version of the job format.")
    method: str = setting(..., "The training method, built in or from an installed plug-in.")
    notes: str | None = setting(None, "Free text, which is kept in the lock.", on_resume="harmless")
    first: SerializeAsAny["Job"] | None = setting(
        None, "A job to finish first, whose export this job then trains; or a list of such jobs, in order."
    )
    seed: Natural = setting(0, "The seed from which every random draw derives.")
    model: ModelSettings = setting(..., "The model to train.")
    optimizer: OptimizerSettings = setting(
        OptimizerSettings(), "The optimiser and its learning-rate schedule."
    )
    train: TrainSettings = setting(TrainSettings(), "The run's length, batches, hardware and checkpoints.")
    files: list[FileRef] = setting(
        [], "Further files or folders that your code reads, which travel with the job."
    )
    requirements: list[Annotated[str, AfterValidator(_check_requirement)]] = setting(
        [], "Pip packages to install into the run directory and pin in the lock."
    )
    share_tokens: list[Literal["HF_TOKEN", "WANDB_API_KEY"]] = setting(
        [],
        "The tokens of rlk's own that your code, and the programs it starts, may read from the environment.",
        on_resume="harmless",
    )
    report_to: list[Literal["wandb", "tensorboard"]] = setting(
        [], "The trackers that get the metrics and samples.", on_resume="harmless"
    )
    wandb: WandbSettings = setting(WandbSettings(), "How the run is named in W&B.", on_resume="harmless")
    cluster: ClusterSettings = Field(
        default_factory=ClusterSettings, exclude=True, description="Where and how the job's pods run."
    )

    # For the lock: the dotted names of the settings that the user gave, and the templates under them.
    _typed: list[str] | None = PrivateAttr(None)
    # The overrides of `cluster`, which outrank RLK_* variables as the job file's own section does not.
    _cluster_overrides: tuple[str, ...] = PrivateAttr(())

    @model_validator(mode="before")
    @classmethod
    def _keep_the_methods_defaults(cls, given: Any) -> Any:
        """`optimizer: {lr: 1}` changes the rate in this method's default section, and nothing else."""
        if not isinstance(given, dict):
            return given
        filled = dict(given)
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Section) and isinstance(given.get(name), dict):
                filled[name] = field.default.model_dump(exclude_unset=True) | given[name]
        return filled

    @model_validator(mode="after")
    def _wandb_is_reported_to(self) -> Self:
        if any(self.wandb.model_dump().values()) and "wandb" not in self.report_to:
            raise ValueError("the `wandb` settings have no effect without `report_to: [wandb]`")
        return self

    @model_validator(mode="after")
    def _can_be_sharded(self) -> Self:
        if self.train.sharding == "fsdp" and not self.may_shard:
            raise ValueError(f"train.sharding: the method {self.method} keeps its model whole on each rank")
        for name in ("context_parallel", "expert_parallel"):
            if getattr(self.train, name) not in ("auto", 1) and not self.has_planner:
                raise ValueError(f"train.{name}: the method {self.method} needs each pass on one rank")
        if self.train.micro_batch_tokens and not self.may_pack:
            raise ValueError(
                f"train: the method {self.method} does not pack by tokens; use train.micro_batch_size"
            )
        return self

    @model_validator(mode="after")
    def _can_be_exact(self) -> Self:
        if self.train.exact and not self.may_be_exact:
            raise ValueError(
                f"train.exact: the method {self.method} does not promise to cut its work alike on any number "
                "of ranks; its job class would say so with `may_be_exact`"
            )
        if self.train.exact and self.first and not self.first.train.exact:
            raise ValueError(
                f"train.exact: the stage before, {self.first.method}, is not exact, so what this one starts "
                "from would depend on the number of ranks; set train.exact there too"
            )
        return self

    @model_validator(mode="after")
    def _names_only_earlier_stages(self) -> Self:
        for key, ref in self.stage_refs().items():
            if not isinstance(ref, ModelRef) or key == ("model", "name"):
                raise ValueError(f"{dotted(key)}: only a reward's model or a teacher can be '{ref}'")
            number = self.first.stage_number(ref.removeprefix(OF_STAGE)) if self.first else None
            if number is None:
                earlier = ", ".join(OF_STAGE + each.method for each in self.stages()[:-1]) or "none"
                raise ValueError(f"{dotted(key)}: '{ref}' is no stage before this one; those are {earlier}")
            is_a_score = "rewards" in key or "metrics" in key
            if self.stages()[number].passes_its_model_on == is_a_score:
                wanted = "a reward model" if is_a_score else "a language model"
                raise ValueError(f"{dotted(key)}: needs {wanted}, which '{ref}' does not export")
        return self

    @classmethod
    def takes_model_setting(cls, name: str, value: Any) -> bool:
        """Say whether this stage takes a setting that the user gave to the `model` of the stage after it."""
        section = section_in(cls.model_fields["model"].annotation)
        # Which model the stages start from is settled for all of them together.
        is_shared = name not in ("name", "revision") and not str(value).startswith(OF_STAGE)
        return is_shared and section is not None and name in section.model_fields

    def stage_refs(self) -> dict[Key, Ref]:
        """Return this stage's settings that name an earlier stage's export, as `stage:reward-model` does."""
        refs = ((key, value) for key, value in walk(self) if isinstance(value, Ref) and key[0] != "first")
        return {key: ref for key, ref in refs if ref.startswith(OF_STAGE)}

    def stage_number(self, name: str) -> int | None:
        """Return the place in `stages()` of the last stage with a method, or of the one numbered from 1."""
        stages = enumerate(self.stages())
        return max((n for n, stage in stages if name in (stage.method, str(n + 1))), default=None)

    def read_data(self) -> Mapping[str, Sequence[Mapping[str, Any]]]:
        """Read and check each split, without loading a model or importing the user's code."""
        return {}

    def sources(self) -> Mapping[str | None, Self]:
        """Return each source of a mixture as a job of its own, by name; or else this job, under None."""
        return {None: self}

    def eval_splits(self) -> list[str]:
        """Return the names of the splits that evaluation scores."""
        return []

    def inputs_to_evaluate(self, split: str) -> tuple[str, ...]:
        """Return the prefixes of the settings whose files are read to score a split."""
        return (f"data.{split}", "rewards")

    def own_servers(self, gpus: int) -> Servers:
        """Return the generation servers that need GPUs of their own for this stage, of a node's so many."""
        return Servers()

    def servers(self, gpus: int) -> Servers:
        """Return the generation servers to start on a node with so many GPUs. All stages share them."""
        wanted = {stage.own_servers(gpus) for stage in self.stages()} - {Servers()}
        if len(wanted) > 1:
            raise InputError("all stages that use vLLM need the same sampling.vllm.servers and .gpus")
        return next(iter(wanted), Servers())

    def export_traits(self) -> ExportTraits:
        """Return what `rlk eval` and `rlk predict` must know of the export before they load it."""
        return ExportTraits()

    def stages(self) -> list["Job"]:
        """Return the jobs to finish, in order; this one is the last."""
        return [*self.first.stages(), self] if self.first else [self]

    def shared_tokens(self) -> set[str]:
        """Return the tokens that any stage's code may read."""
        return {token for stage in self.stages() for token in stage.share_tokens}

    def changeable(self) -> dict[str, OnResume]:
        """Return the settings of all stages that a resume may change, by dotted name."""
        earlier = self.first.changeable() if self.first else {}
        earlier.pop("train.until", None)  # it decides what this stage starts from
        return changeable(type(self)) | {f"first.{name}": effect for name, effect in earlier.items()}

    def to_dict(self) -> dict[str, Any]:
        """Return every setting but `cluster` as JSON data."""
        return self.model_dump(mode="json")
