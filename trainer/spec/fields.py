"""What settings are made of: the section base class, common value types, and references to inputs."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError, core_schema

from trainer.errors import suggest
from trainer.spec.yaml_io import Key

Count = Annotated[int, Field(gt=0, strict=True)]
Natural = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[float, Field(gt=0, strict=True)]
NonNegative = Annotated[float, Field(ge=0, strict=True)]
Fraction = Annotated[float, Field(ge=0, le=1, strict=True)]


class Section(BaseModel):
    """A mapping in a job file."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                context = {"key": key, "remedy": suggest(key, cls.model_fields)}
                raise PydanticCustomError("unknown_key", "unknown key; {remedy}", context)
        return given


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
        """Files beside this one that are read with it, and so must go wherever it goes."""
        return []

    def elsewhere(self) -> Path | None:
        """Where the input is, if it is not at the path that this spells."""
        return None


class FileRef(Ref):
    """A file or a folder."""

    __slots__ = ()


class DataRef(FileRef):
    """A file, a folder, or a pattern such as `parts/*.jsonl`."""

    __slots__ = ()


class CodeRef(Ref):
    """`file.py:name`, or `module:name` for an installed module."""

    __slots__ = ()


class ModelRef(Ref):
    """A hub id, a folder, or `run:RUN`. A `revision` field beside it is pinned to a commit."""

    __slots__ = ()


T = TypeVar("T")


def walk(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every section and value inside `value`, itself included."""
    yield key, value
    for name, child in _children(value):
        yield from walk(child, (*key, name))


def replace(value: T, key: Key, new: Any) -> T:
    """A copy of `value` with `new` at `key`."""
    if not key:
        return new
    children = dict(_children(value))
    children[key[0]] = replace(children[key[0]], key[1:], new)
    if isinstance(value, Section):
        return value.model_copy(update={str(key[0]): children[key[0]]})
    rebuilt: Any = list(children.values()) if isinstance(value, list) else children
    return rebuilt


def map_refs(value: T, change: Callable[[Key, Ref], str]) -> T:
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
