"""What the files of a job's models say about its memory, besides the dimensions of the policy."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from trainer.runs.files import read_json
from trainer.spec import refs
from trainer.spec.sections import ModelSettings
from trainer.text.config.job import TextJob
from trainer.text.config.scores import BertScoreSettings, ClassifierSettings
from trainer.text.memory.architecture import Architecture

ConfigReader = Callable[[ModelSettings], Mapping[str, Any]]


@dataclass(frozen=True)
class RewardModel:
    """A model that scores completions, for a reward or a metric. Every rank holds all of it."""

    model: Architecture
    batch_size: int
    is_fp32: bool = False  # whatever type the policy computes in


@dataclass(frozen=True)
class ModelFiles:
    """A job's reward models, and the tokens that its embeddings must grow to hold."""

    reward_models: tuple[RewardModel, ...] = ()
    unknown: tuple[str, ...] = ()  # the names of the reward models whose dimensions could not be read
    grown_vocabulary: int = 0  # 0 if the embeddings stay as they are
    teacher: Architecture | None = None

    @classmethod
    def of(cls, job: TextJob, read_config: ConfigReader | None = None) -> "ModelFiles":
        """Read them from folders and the hub's cache. `read_config` may reach further for a config.json."""
        read, found, unknown = read_config or _read_at_hand, [], []
        for entry in (*job.rewards, *job.metrics):
            if not isinstance(entry, ClassifierSettings | BertScoreSettings):
                continue
            named = ModelSettings.model_construct(name=entry.model, revision=entry.revision)
            if entry.model.startswith(refs.OF_STAGE):  # all stages start from one model
                named = job.model
            if (model := Architecture.of(read(named))) is None:
                unknown.append(str(entry.model))
            elif isinstance(entry, ClassifierSettings):
                found.append(RewardModel(model, entry.batch_size))
            else:
                found.append(RewardModel(model, 1, is_fp32=True))
        named_teacher = job.load().teacher
        if (
            teacher := Architecture.of(read(named_teacher)) if named_teacher else None
        ) is None and named_teacher:
            unknown.append(str(named_teacher.name))
        return cls(tuple(found), tuple(unknown), _grown_vocabulary(job), teacher)


def _grown_vocabulary(job: TextJob) -> int:
    """Return the tokenizer's size, if tokens were added to it that the model has no embeddings for."""
    model = Architecture.of(_read_at_hand(job.model))
    if model is None or not job.model.resize_embeddings:
        return 0
    added = _read_at_hand(job.model, "tokenizer.json").get("added_tokens", [])
    beyond = {each["content"]: each["id"] for each in added if each["id"] >= model.vocabulary}
    if job.model.resize_embeddings == "auto":  # which does not grow them for placeholders alone
        named = _read_at_hand(job.model, "tokenizer_config.json")
        placeholders = [named.get(f"{kind}_token") for kind in ("pad", "image", "audio", "video")]
        needed = [named.get("eos_token"), named.get("bos_token")]
        if all(token in placeholders and token not in needed for token in beyond):
            return 0
    return max(beyond.values(), default=-1) + 1


def _read_at_hand(model: ModelSettings, name: str = "config.json") -> dict[str, Any]:
    """Return one of a model's JSON files from its folder or the hub's cache, or else {}."""
    if model.name is None or refs.is_remote(model.name):
        return {}
    if folder := refs.local_path(model.name):
        return read_json(folder / name)
    with suppress(ValueError):  # the name is no hub id
        if isinstance(cached := try_to_load_from_cache(model.name, name, revision=model.revision), str):
            return read_json(Path(cached))
    return {}
