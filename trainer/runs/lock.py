"""run.lock.json: all that a rerun needs, and the results to compare it with."""

import base64
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from trainer.data.notices import notify
from trainer.errors import InputError
from trainer.runs import files
from trainer.runs.records import Record
from trainer.spec import inputs, loading
from trainer.spec.fields import OnResume, replace
from trainer.spec.job import Job
from trainer.spec.yaml_io import Key, dotted

FORMAT = 1

DEGREES = ("train.context_parallel", "train.expert_parallel")
_LAYOUT = ("train.sharding", "train.shard_size", *DEGREES)
# The settings that the planner chooses before a model loads.
PLANNED = (*_LAYOUT, "model.gradient_checkpointing", "sampling.batch_size", "sampling.kv_cache_gib")
# Settings that stored jobs may hold, and that no longer have any effect.
RETIRED = ("sampling.noise", "train.packing", "model.keyed_dropout")
# The facts of an environment, by their dotted names, on which the bits of an exact run do not depend.
OF_THE_RANKS = re.compile(r"(.*: )?(ranks|nodes|hardware\.nccl\..*|settings\.shard_size)")
_MICRO_BATCH = ("train.micro_batch_size", "train.micro_batch_tokens")
# The keys beside a `revision` that say what it is a revision of.
_REVISION_OF = ("name", "model", "dataset", "reasoning_gym", "settings", "size")
# A choice that was made to fit the memory is made again when one of these settings changes.
_CHOSEN_FOR = {
    "train.shard_size": ("train.sharding",),
    "train.expert_parallel": ("train.sharding", "train.shard_size"),
    "train.micro_batch_size": _LAYOUT,
    "train.halve_micro_batch_at": (*_LAYOUT, *_MICRO_BATCH),
    "model.gradient_checkpointing": (*_LAYOUT, *_MICRO_BATCH),
    **dict.fromkeys(
        ("sampling.vllm.colocate", "sampling.vllm.gpus"),
        ("sampling.engine", "sampling.url", "sampling.vllm.servers"),
    ),
    "sampling.kv_cache_gib": (*_LAYOUT, "sampling.batch_size", "sampling.engine"),
}


class _Part(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Parent(_Part):
    """The run that a branch goes on from, by its name, and the step of the checkpoint."""

    name: str
    step: int


class Origin(_Part):
    """Where a run came from: the facts that only the machine that started or submitted it knows."""

    git_commit: str | None = None
    git_dirty: bool | None = None
    image: str | None = None
    image_digest: str | None = None
    # Where each input was, by setting: relative to the git checkout if it was inside one.
    sources: dict[str, str] = Field(default_factory=dict)
    # On a cluster, the pods' `memory`, the `volume.size` and the `grace_seconds` that it was submitted with.
    sizes: dict[str, str | int] = Field(default_factory=dict)
    # The settings that the user gave, by their dotted names, and each template under them as `extends:NAME`.
    # All other values came with that release of rlk. None in a rerun, and in a lock from before this field.
    typed: list[str] | None = None
    parent: Parent | None = None  # None unless `rlk rerun --from-step` has made the run


class Pins(_Part):
    """The choices of a first start, which a resume or a rerun makes again."""

    settings: dict[str, Any] = Field(default_factory=dict)
    requirements: list[str] | None = None
    ranks: int | None = None

    def revisions(self) -> "Pins":
        """Return only the pins that fix a model or data set to a revision."""
        return Pins(
            settings={name: value for name, value in self.settings.items() if name.endswith("revision")}
        )

    def lasting(self) -> "Pins":
        """Return the pins that hold on any device, which a job takes as if it had named them."""
        endings = (
            "revision",
            "data.date",
            ".lora_experts",
            ".router_aux_loss_coef",
            ".freeze_towers",
            ".counts_blocks",
            ".draft_tokens",
            ".routing_replay",
            "model.images",
            ".resize_embeddings",
            ".schemas",
        )
        return Pins(settings={name: value for name, value in self.settings.items() if name.endswith(endings)})

    def apply(self, job: Job) -> Job:
        """Return `job` with each pinned setting replaced by its pinned value."""
        for name, value in self.settings.items():
            job = replace(job, key_of(name), value)
        return job


class Environment(_Part):
    """Everything besides the job that decides the bits of a step."""

    ranks: int
    nodes: int
    hardware: dict[str, Any]
    settings: dict[str, Any]
    software: dict[str, str]


class Results(_Part):
    """The outcome of one stage. `environments` maps a step to the environment in use from then on."""

    method: str
    plugin: str | None = None  # the `distribution==version` that the method came from, unless it is rlk's
    environments: dict[int, Environment] = Field(default_factory=dict)
    headline: list[str] = Field(default_factory=list)
    step: int = 0
    weights_sha256: str | None = None
    journal_sha256: str | None = None  # None if the stage has recorded no answer
    curve: list[Record] = Field(default_factory=list)


class Replay(_Part):
    """The run from whose journals a rerun takes its answers."""

    source: str  # its directory, or a reference to one on a cluster's volume
    journals: list[str | None]  # the `journal_sha256` of each of its stages


class Lock(_Part):
    """The content of run.lock.json: a run's job, inputs, pinned choices and results."""

    format: int = FORMAT
    job: dict[str, Any]
    # What the job said where `job` now holds a settled value: "auto", or a branch of a hub model.
    asked: dict[str, Any] = Field(default_factory=dict)
    # The settings in which a resume or a rerun may differ, as `Job.changeable` gives them.
    changeable: dict[str, OnResume] = Field(default_factory=dict)
    ranks: int | None = None
    requirements: list[str] | None = None
    inputs: dict[str, str]
    origin: Origin = Field(default_factory=Origin)
    replay: Replay | None = None  # None unless this run is a replay
    stages: list[Results] = Field(default_factory=list)
    # Text as a list of lines, so that a diff of two locks reads well; anything else as base64.
    files: dict[str, list[str] | str] = Field(default_factory=dict)

    @field_validator("files")
    @classmethod
    def _stay_in_their_folder(cls, named: dict[str, Any]) -> dict[str, Any]:
        for name in map(PurePosixPath, named):
            if name.parts[:1] != (inputs.FOLDER,) or ".." in name.parts:
                raise ValueError(f"'{name}' lies outside {inputs.FOLDER}/")
        return named

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a lock file, or raise `InputError` if it is unreadable or not a lock."""
        try:
            return cls.parse(path.read_bytes(), str(path))
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}") from None

    @classmethod
    def parse(cls, text: bytes, name: str) -> Self:
        """Parse the content of a lock file. `name` stands for it in error messages."""
        try:
            record = json.loads(text)
        except ValueError as error:
            raise InputError(f"{name}:{getattr(error, 'lineno', 1)}: not a lock: {error}") from None
        files.check_format(record if isinstance(record, dict) else {}, FORMAT, name)
        try:
            return cls.model_validate(record)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{name}: not a lock: {dotted(first['loc'])}: {first['msg']}") from None

    def write(self, path: Path) -> None:
        """Write the lock to `path` atomically."""
        files.write_text(path, _layout(self.model_dump(mode="json")) + "\n")

    def with_defaults(self, schemas: loading.Schemas, where: object) -> Self:
        """Fill in the settings that were added since the lock was written, so that they are no difference.

        Where a new default would change the result, the lock pins what the run did before.
        """
        for results in self.stages:
            if results.plugin and results.method not in schemas:
                raise InputError(
                    f"{where}: the method '{results.method}' is from a plug-in that is not installed here; "
                    f"`pip install {results.plugin}` adds it"
                )
        document = loading.from_dict(self.job, str(where), Path())
        job = loading.resolve(document, (), schemas, only=())
        asked = {name: value for name, value in self.asked.items() if not name.endswith(RETIRED)}
        filled = self.model_copy(update={"job": job.to_dict(), "asked": asked}, deep=True)
        for results in filled.stages:
            for environment in results.environments.values():
                for name in ("sampling.noise", "packing"):
                    environment.settings.pop(name, None)
        # A lock from before `train.exact` is also from before today's noise, packing and dropout.
        if "exact" not in self.job["train"] or value_at(self.job, "sampling.noise") == "pcg64":
            notify(
                f"{where} is of a release that drew other random numbers for sampling and dropout. The run "
                "goes on with today's, so steps that are run again may differ from those that it recorded"
            )
        filled.changeable = job.changeable()
        for depth, stage in enumerate(reversed(job.stages())):
            for name, value in stage.earlier_defaults.items():
                section, _, last = ("first." * depth + name).rpartition(".")
                if last not in (value_at(self.job, section) or {}):
                    filled.settle("first." * depth + name, value)
        return filled

    def settle(self, name: str, value: Any) -> None:
        """Fix a setting such as `auto` to the value chosen for it, and remember what was asked."""
        section, last = _holder(self.job, name)
        self.asked.setdefault(name, section[last])
        section[last] = value

    def unsettle(self, name: str) -> None:
        """Give a setting back the value that was asked for, if it was settled."""
        if name in self.asked:
            section, last = _holder(self.job, name)
            section[last] = self.asked.pop(name)

    def asked_job(self) -> dict[str, Any]:
        """Return the job as it was given, before `settle` fixed any setting."""
        job = json.loads(json.dumps(self.job))
        for name, value in self.asked.items():
            section, last = _holder(job, name)
            section[last] = value
        return job

    def titles(self) -> list[str]:
        """Return what each stage's method is called in messages."""
        job, titles = self.job, []
        for stage in reversed(self.stages):
            titles.append(method_title({**job, "method": stage.method}))
            job = job.get("first") or {}
        return titles[::-1]

    def pins(self) -> Pins:
        """Return the choices that this run made, for a resume or a rerun to repeat."""
        settings = {name: value_at(self.job, name) for name in self.asked}
        return Pins(settings=settings, requirements=self.requirements, ranks=self.ranks)

    def pins_on_resume(self, job: Job) -> Pins:
        """Return the pins, without those that were chosen to fit settings which `job` has changed."""
        pins, asked, now = self.pins(), self.asked_job(), job.to_dict()
        for name in list(pins.settings):
            key = name.replace("first.", "")
            for other in (name.removesuffix(key) + each for each in _CHOSEN_FOR.get(key, ())):
                if value_at(now, other) not in (value_at(asked, other), value_at(self.job, other)):
                    pins.settings.pop(name, None)
        return pins

    def pins_for(self, job: Job) -> Pins:
        """Return the pins that still hold for `job`, which is the locked job with overrides."""
        asked, now = self.asked_job(), job.to_dict()

        def holds(name: str) -> bool:
            section = name.rpartition(".")[0]
            own = name.rpartition(".")[2].removesuffix("_revision")
            naming = (own,) if own in ("teacher", "tokenizer") else _REVISION_OF
            deciding = [name, *(f"{section}.{key}" for key in naming if name.endswith("revision"))]
            return all(value_at(asked, other) == value_at(now, other) for other in deciding)

        pins = self.pins_on_resume(job)
        pins.settings = {name: value for name, value in pins.settings.items() if holds(name)}
        if asked["requirements"] != now["requirements"]:
            pins.requirements = None
        return pins

    def embed(self, name: str, content: bytes) -> None:
        """Store a small input file in the lock."""
        try:
            self.files[name] = content.decode().split("\n")
        except UnicodeDecodeError:
            self.files[name] = base64.b64encode(content).decode()

    def extract(self, folder: Path) -> None:
        """Write the files into `folder`, which stands for `inputs/`."""
        for name, stored in self.files.items():
            path = folder / PurePosixPath(name).relative_to(inputs.FOLDER)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(
                base64.b64decode(stored) if isinstance(stored, str) else "\n".join(stored).encode()
            )


def is_in_every_curve(step: int) -> bool:
    """Say whether a lock holds the record of a training step, if its run has reached that step.

    Beyond 10,000 steps it holds those with three significant digits, so that it stays small enough to commit.
    """
    return step <= 10_000 or step % 10 ** (len(str(step)) - 3) == 0


def thinned(curve: Iterable[Record], last_step: int) -> list[Record]:
    """Return the records that a lock holds: all evaluations, the last step, and those of every curve."""
    return [
        record
        for record in curve
        if record["split"] != "train" or record["step"] == last_step or is_in_every_curve(record["step"])
    ]


def method_title(job: Mapping[str, Any]) -> str:
    """Return what a job's method is called in messages: for `rloo`, its variant, such as grpo."""
    method = str(job.get("method"))
    return str(value_at(job, "algorithm.variant") or method) if method == "rloo" else method


def key_of(name: str) -> Key:
    """Split a dotted name such as `rewards.0.weight` into its keys and list indices."""
    return tuple(int(part) if part.isdecimal() else part for part in name.split("."))


def value_at(job: Mapping[str, Any], name: str) -> Any:
    """Return the setting with a dotted name, or None if the job has none."""
    try:
        section, last = _holder(job, name)
        return section[last]
    except (LookupError, TypeError):
        return None


def _holder(job: Any, name: str) -> tuple[Any, str | int]:
    """Return the mapping or list that holds a dotted setting, and the setting's key in it."""
    *path, last = key_of(name)
    for part in path:
        job = job[part]
    return job, last


def _layout(value: Any, indent: str = "", name: str = "") -> str:
    """Format a value as indented JSON, with one line for each point of a curve."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(key)}: {_layout(item, inner, key)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value:
        lines = [inner + (json.dumps(item) if name == "curve" else _layout(item, inner)) for item in value]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    return json.dumps(value)
