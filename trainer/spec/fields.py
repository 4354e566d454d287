"""What settings are made of: the section base class, common value types, and references to inputs.

An unknown key is refused with a remedy, which for a key of TRL or peft is rlk's name for the same setting.
"""

import difflib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError, core_schema

from trainer.errors import suggest
from trainer.spec.yaml_io import Key

Count = Annotated[int, Field(gt=0, strict=True)]
Natural = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[float, Field(gt=0, strict=True)]
NonNegative = Annotated[float, Field(ge=0, strict=True)]
Fraction = Annotated[float, Field(ge=0, le=1, strict=True)]


# What it does to a run when a resume changes a setting:
#   harmless  nothing but what is logged and kept changes
#   rounding  speed and rounding change, so a comparison counts the setting as part of the environment
#   settled   the same, for a setting whose value in use is in `Context.settled`, and so in the lock
#   length    the run grows longer
OnResume = Literal["harmless", "rounding", "settled", "length"]


def setting(default: Any, description: str, *, on_resume: OnResume | None = None) -> Any:
    """Declare a field of a `Section`: its default (`...` if it is required), and a sentence on its meaning.

    Without `on_resume`, a job that differs in this setting is another job, and may not resume the run.
    """
    extra: Any = {"on_resume": on_resume} if on_resume else None
    return Field(default, description=description, json_schema_extra=extra)


class Section(BaseModel):
    """The base class of a mapping in a job file. It is frozen, and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    # Keys that the section no longer has, each with the values that stored jobs may hold for it.
    retired_keys: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # The settings to write for TRL's keys, where this section's differ from those of `OUR_NAMES`.
    trl_names: ClassVar[dict[str, str]] = {}

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        """Let a field that only changes an inherited type or default keep the rest of its declaration."""
        for base in cls.__bases__:
            for name, inherited in base.model_fields.items() if issubclass(base, Section) else ():
                if (own := cls.model_fields[name]).description is None:
                    own.description = inherited.description
                    own.json_schema_extra = own.json_schema_extra or inherited.json_schema_extra

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        retired = {key: values for key, values in cls.retired_keys.items() if key not in cls.model_fields}
        given = {key: value for key, value in given.items() if value not in retired.get(key, ())}
        for key in given:
            if key not in cls.model_fields:
                is_misspelt = difflib.get_close_matches(str(key), cls.model_fields, cutoff=0.85)
                remedy = None if is_misspelt else remedy_for(key, cls.trl_names)
                context = {"key": key, "remedy": remedy or suggest(key, cls.model_fields)}
                raise PydanticCustomError("unknown_key", "unknown key; {remedy}", context)
        return given


def changeable(section: type[Section], prefix: str = "") -> dict[str, OnResume]:
    """Return the settings that a resume may change, by dotted name, in a section and those inside it.

    The entries of a list are not searched, and neither is a section that can take several forms.
    """
    found: dict[str, OnResume] = {}
    for name, field in section.model_fields.items():
        extra: Any = field.json_schema_extra
        if isinstance(extra, dict) and "on_resume" in extra:
            found[prefix + name] = extra["on_resume"]
        elif name != "first" and (inner := section_in(field.annotation)):
            found |= changeable(inner, f"{prefix}{name}.")
    return found


def section_in(annotation: Any) -> type[Section] | None:
    """Return the section that a field of the type `X` or `X | None` holds, if `X` is one."""
    if get_args(annotation)[1:] == (type(None),):
        annotation = get_args(annotation)[0]
    return annotation if isinstance(annotation, type) and issubclass(annotation, Section) else None


class Ref(str):
    """A setting that names an input.

    Giving a field one of the subclasses as its type is all it takes for the input to be found
    relative to the job file, hashed, locked, and carried to the cluster.
    """

    __slots__ = ()

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(cls, core_schema.str_schema(min_length=1))

    def companions(self, path: Path) -> list[Path]:
        """Return the files beside this input that are read with it, and so must go wherever it goes."""
        return []

    def elsewhere(self) -> Path | None:
        """Return where the input lies, if that is not the path that this spells, and otherwise None."""
        return None


class FileRef(Ref):
    """A setting that names a file or a folder."""

    __slots__ = ()


class DataRef(FileRef):
    """A setting that names a file, a folder, or a pattern such as `parts/*.jsonl`."""

    __slots__ = ()


class CodeRef(Ref):
    """A setting that names code, as `file.py:name`, or as `module:name` for an installed module."""

    __slots__ = ()


class Argument(Ref):
    """A word of a command line. It is an input if it names a file, and otherwise it is only text."""

    __slots__ = ()

    def is_input(self, path: Path) -> bool:
        """Return whether the word names an input, given the absolute path that it spells."""
        return os.path.isfile(path)  # noqa: PTH113  # pathlib raises if the text is too long for a name

    def must_exist(self) -> bool:
        """Return whether it is a mistake if no file has this name."""
        return False


class ModelRef(Ref):
    """A setting that names a hub id, a folder, or `run:RUN`. A `revision` beside it is pinned to a commit."""

    __slots__ = ()


T = TypeVar("T")


def walk(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yield `value` and every section and value inside it, each with its key."""
    yield key, value
    for name, child in _children(value):
        yield from walk(child, (*key, name))


def replace(value: T, key: Key, new: Any) -> T:
    """Return a copy of `value` that has `new` at `key`."""
    if not key:
        return new
    children = dict(_children(value))
    children[key[0]] = replace(children[key[0]], key[1:], new)
    if isinstance(value, Section):
        return value.model_copy(update={str(key[0]): children[key[0]]})
    rebuilt: Any = list(children.values()) if isinstance(value, list) else children
    return rebuilt


def map_refs(value: T, change: Callable[[Key, Ref], str]) -> T:
    """Return a copy of `value` in which each `Ref` is replaced by what `change` returns for it."""
    for key, ref in list(walk(value)):
        if isinstance(ref, Ref):
            value = replace(value, key, type(ref)(change(key, ref)))
    return value


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Section):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


# Each of these is the method `rloo` with that `algorithm.variant`.
RLOO_VARIANTS = ("grpo", "dr_grpo", "dapo", "gspo", "cispo", "sapo")

_BATCH = "train.batch_size, which counts prompts over all ranks, and train.micro_batch_size"
# What to write for each of TRL's and peft's keys.
OUR_NAMES = {
    "num_generations": "algorithm.k",
    "beta": "algorithm.kl_coef",
    "num_iterations": "algorithm.epochs",
    "num_ppo_epochs": "algorithm.epochs",
    "steps_per_generation": "algorithm.minibatches",
    "num_mini_batches": "algorithm.minibatches",
    "epsilon": "algorithm.clip_low",
    "epsilon_high": "algorithm.clip_high",
    "loss_type": "algorithm.variant",
    "scale_rewards": "algorithm.divide_by_std",
    "importance_sampling_level": "algorithm.ratio",
    "multi_objective_aggregation": "algorithm.normalize_each_reward",
    "sapo_temperature_pos": "algorithm.sapo_temperatures",
    "sapo_temperature_neg": "algorithm.sapo_temperatures",
    "entropy_coef": "algorithm.entropy_coef",
    "mask_truncated_completions": "algorithm.mask_truncated",
    "max_completion_length": "sampling.max_new_tokens",
    "temperature": "sampling.temperature",
    "top_k": "sampling.top_k",
    "top_p": "sampling.top_p",
    "min_p": "sampling.min_p",
    "environment_factory": "environment",
    "max_tool_calling_iterations": "sampling.max_turns, which is one more",
    "chat_template_kwargs": "data.chat.template_kwargs",
    "chat_template_path": "data.chat.template",
    "use_vllm": "sampling.engine",
    "vllm_mode": "sampling.vllm.colocate",
    "vllm_enable_sleep_mode": "sampling.vllm.colocate",
    "vllm_server_base_url": "sampling.url",
    "vllm_tensor_parallel_size": "sampling.vllm.gpus",
    "vllm_gpu_memory_utilization": "sampling.vllm.args",
    "vllm_importance_sampling_mode": "sampling.vllm.correction",
    "vllm_importance_sampling_clip_max": "sampling.vllm.cap",
    "max_staleness": "sampling.lag",
    "max_prompt_length": "data.max_prompt_tokens",
    "train_dataset": "data.train",
    "eval_dataset": "data.val",
    "reward_funcs": "rewards",
    "reward_weights": "the `weight` of each entry of rewards",
    "model_name_or_path": "model.name",
    "model_revision": "model.revision",
    "peft_config": "model.lora",
    "use_peft": "model.lora",
    "lora_r": "model.lora.r",
    "lora_alpha": "model.lora.alpha",
    "lora_target_modules": "model.lora.target_modules",
    "target_parameters": "model.lora.target_modules",
    "gradient_checkpointing": "model.gradient_checkpointing",
    "router_aux_loss_coef": "model.router_aux_loss_coef",
    "learning_rate": "optimizer.lr",
    "lr_scheduler_type": "optimizer.schedule",
    "optim": "optimizer.name",
    "adam_beta1": "optimizer.betas",
    "adam_beta2": "optimizer.betas",
    "adam_epsilon": "optimizer.eps",
    "weight_decay": "optimizer.weight_decay",
    "max_grad_norm": "optimizer.max_grad_norm",
    "warmup_steps": "optimizer.warmup_steps",
    "warmup_ratio": "optimizer.warmup_steps",
    "max_steps": "train.steps",
    "num_train_epochs": "train.epochs",
    "per_device_train_batch_size": _BATCH,
    "gradient_accumulation_steps": _BATCH,
    "generation_batch_size": _BATCH,
    "bf16": "train.precision",
    "fsdp": "train.sharding",
    "save_steps": "train.save_every",
    "save_total_limit": "train.keep_last",
    "eval_steps": "train.eval_every",
    "metric_for_best_model": "train.best.metric",
    "push_to_hub": "the command `rlk export RUN --push REPO`",
    "num_generations_eval": "evaluation.samples",
    "output_dir": "the flag --out",
}
_WITHOUT_A_MATCH = {
    "lora_dropout": "language models train without dropout here",
    "disable_dropout": "language models train without dropout here",
    "rollout_func": "it reaches into TRL's trainer; write an `environment` in its place",
    "precompute_ref_log_probs": "the reference scores each batch in its step, and with LoRA takes no memory",
    "logging_steps": "every step is logged",
    "resume_from_checkpoint": "the same command again resumes a run",
}


def remedy_for(key: str, own_names: dict[str, str] | None = None) -> str | None:
    """Return what to write in place of one of TRL's keys, or None if the key is not one of those."""
    if key in _WITHOUT_A_MATCH:
        return f"leave it out, since {_WITHOUT_A_MATCH[key]}"
    names = OUR_NAMES | (own_names or {})
    return f"for TRL's {key}, use {names[key]}" if key in names else None
