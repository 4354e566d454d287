"""The settings that say where a split's rows come from, and how their files are read."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Discriminator, Field, JsonValue, Tag, field_validator

from trainer.spec import refs
from trainer.spec.fields import DataRef, Ref, Section, setting, walk


class HubData(Section):
    """A Hugging Face data set. Its `revision` is pinned to a commit, as a model's is."""

    dataset: Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)?$")] = setting(
        ..., "The data set's id on the hub."
    )
    config: str | None = setting(None, "The name of one of the data set's configurations.")
    split: str = setting("train", "The data set's split to read.")
    revision: str = setting("main", "The branch, tag or commit, which the first start pins to a commit.")

    def __str__(self) -> str:
        return f"{self.dataset} ({self.split})"

    @property
    def is_pinned(self) -> bool:
        """Whether the revision is a commit, whose content cannot change."""
        return re.fullmatch(r"[0-9a-f]{40}", self.revision) is not None


class GymData(Section):
    """The questions of one of reasoning-gym's generators. They do not depend on the job's seed."""

    reasoning_gym: Annotated[str, Field(pattern=r"^[\w-]+$")] = setting(
        ..., "The generator's name, such as `chain_sum`."
    )
    size: Annotated[int, Field(gt=0, le=1_000_000, strict=True)] | None = setting(
        None, "The number of distinct questions; null is 2,000 for training, and 200 for any other split."
    )
    settings: dict[str, JsonValue] = setting({}, "The generator's own settings, such as `max_terms`.")
    instruction: str = setting(
        "Give your final answer between <answer> and </answer>.",
        "The text that follows each question, after a blank line. It may be empty.",
    )
    revision: str | None = setting(
        None, "A hash of the questions and answers, which the first start pins. Other items are then refused."
    )

    @field_validator("settings")
    @classmethod
    def _are_the_generators_own(cls, given: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if "size" in given:
            raise ValueError("`size` belongs beside `settings`, and not in it")
        if "seed" in given:
            raise ValueError("takes no `seed`: rlk keeps the splits apart by their questions")
        return given

    def __str__(self) -> str:
        return f"reasoning_gym {self.reasoning_gym}"

    def size_of(self, split: str) -> int:
        """Return the number of questions that this source is asked for as a split."""
        return self.size or (2000 if split == "train" else 200)


def form_of(given: Any) -> str:
    """Return which kind of source a value is, so that validation reports errors for that kind only."""
    if isinstance(given, dict | HubData | GymData):
        # A validation set may itself be named `reasoning_gym`, if its source is a mapping or a list.
        if not isinstance(dict(given).get("reasoning_gym", {}), dict | list | Section):
            return "(gym)"
        return "(hub)" if dict(given).keys() & {"dataset", "split"} else "(named)"
    return "(files)" if isinstance(given, list) else "(share)" if isinstance(given, int | float) else "(file)"


Source = DataRef | list[DataRef] | HubData | GymData
_Forms = (
    Annotated[DataRef, Tag("(file)")]
    | Annotated[list[DataRef], Field(min_length=1), Tag("(files)")]
    | Annotated[HubData, Tag("(hub)")]
    | Annotated[GymData, Tag("(gym)")]
)


def _one_form(given: Any) -> str:
    if isinstance(given, dict) and any(str(key).startswith("reasoning") for key in given):
        return "(gym)"  # so that a misspelt key gets the right suggestion
    return {"(named)": "(hub)", "(share)": "(file)"}.get(form := form_of(given), form)


# For settings: one source, or for validation also a share of the training rows, or several by name.
OneSource = Annotated[_Forms, Discriminator(_one_form)]
ValSources = Annotated[
    _Forms
    | Annotated[float, Field(gt=0, lt=1), Tag("(share)")]
    | Annotated[dict[str, OneSource], Tag("(named)")],
    Discriminator(form_of),
]


def val_source(train: Source | None, share: float) -> Source | None:
    """Return the source of the validation rows, for a `val` that is a share of the training rows.

    A generator makes that many further questions. Holding out its training questions would not do, since
    another source of a mixture may train on the same ones.
    """
    if isinstance(train, GymData):
        size = max(1, round(share * train.size_of("train")))
        return train.model_copy(update={"size": size, "revision": None})
    return train


def default_rewards(section: Any) -> dict[str, list[str]]:
    """Return the `rewards` that the `train` of a section brings, which may not be validated yet."""
    train = dict(section).get("train") if isinstance(section, dict | Section) else None
    return {"rewards": ["reasoning_gym"]} if _one_form(train) == "(gym)" else {}


def source_libraries(setting: Any) -> set[str]:
    """Return the optional distributions that the rows of a setting's sources depend on."""
    return {"reasoning-gym" for _, each in walk(setting) if isinstance(each, GymData)}


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"'{name}' is not an encoding; examples are utf-8, cp1250 and shift_jis") from None
    return name


Encoding = Annotated[str, AfterValidator(_check_encoding)]


def columns_setting() -> Any:
    """Declare `data.columns`, which every method that reads rows has."""
    return setting({}, "For each column that rlk reads, the name that it has in your files.")


def encoding_setting() -> Any:
    """Declare `data.encoding`, which every method that reads text files has."""
    return setting(
        None,
        "The encoding of the text files, such as `cp1250`; null is UTF-8, or else Windows-1252.",
    )


def is_here(setting: Any) -> bool:
    """Return whether a setting's files are all on this machine, and none only on a cluster."""
    return not any(isinstance(ref, Ref) and refs.is_remote(ref) for _, ref in walk(setting))
