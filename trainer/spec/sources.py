"""The settings that say where a split's rows come from, and how their files are read."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Discriminator, Field, Tag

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


def form_of(given: Any) -> str:
    """Return which kind of source a value is, so that validation reports errors for that kind only."""
    if isinstance(given, dict | HubData):
        return "(hub)" if dict(given).keys() & {"dataset", "split"} else "(named)"
    return "(files)" if isinstance(given, list) else "(share)" if isinstance(given, int | float) else "(file)"


Source = DataRef | list[DataRef] | HubData
_Forms = (
    Annotated[DataRef, Tag("(file)")]
    | Annotated[list[DataRef], Field(min_length=1), Tag("(files)")]
    | Annotated[HubData, Tag("(hub)")]
)


def _one_form(given: Any) -> str:
    return {"(named)": "(hub)", "(share)": "(file)"}.get(form := form_of(given), form)


# For settings: one source, or for validation also a share of the training rows, or several by name.
OneSource = Annotated[_Forms, Discriminator(_one_form)]
ValSources = Annotated[
    _Forms
    | Annotated[float, Field(gt=0, lt=1), Tag("(share)")]
    | Annotated[dict[str, OneSource], Tag("(named)")],
    Discriminator(form_of),
]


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
