"""The registry of methods: those in the folders here, and those of other packages.

A family is a package whose `__init__` lists its methods as
`METHODS = {"name": ("settings:JobClass", "method:MethodClass")}`. Both classes are imported on first use,
and the job class without torch. A plug-in names its family in an entry point for each method:

    [project.entry-points."rlk.methods"]
    name = "my_package"
"""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from trainer.errors import InputError, first_line

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from trainer.engine.method import Method
    from trainer.spec.job import Job

ENTRY_POINT_GROUP = "rlk.methods"


@functools.cache
def built_in() -> dict[str, str]:
    """Return the names of rlk's own methods, each with the package of its family."""
    families = (f"{__name__}.{folder.name}" for folder in pkgutil.iter_modules(__path__))
    return {
        name: family
        for family in families
        for name in getattr(importlib.import_module(family), "METHODS", ())
    }


def plugin_of(name: str) -> str | None:
    """Return the `distribution==version` that provides a method; None if no plug-in does."""
    entry = _entry_point(name)
    return _pin(entry) if entry else None


def method_named(name: str) -> "type[Method]":
    """Import and return the class that trains a method."""
    return _load(name, 1)


class _Schemas(Mapping[str, "type[Job]"]):
    """The job class of each method, by name."""

    def __getitem__(self, name: str) -> Any:
        from trainer.spec.job import Job

        return _load(name, 0, Job)

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def _names(self) -> list[str]:
        return list(dict.fromkeys([*built_in(), *sorted(each.name for each in _entry_points(*sys.path))]))


SCHEMAS = _Schemas()


@functools.lru_cache(maxsize=1)
def _entry_points(*path: str) -> "list[EntryPoint]":
    """Return the plug-ins' entry points. `path` keys the cache, since `sys.path` grows after the start."""
    from importlib import metadata

    return list(metadata.entry_points(group=ENTRY_POINT_GROUP))


def _entry_point(name: str) -> "EntryPoint | None":
    found = [each for each in _entry_points(*sys.path) if each.name == name]
    providers = ["rlk"] * (name in built_in()) + sorted(map(_pin, found))
    if len(providers) > 1:
        raise InputError(
            f"the method '{name}' is defined by {' and by '.join(providers)}; "
            "uninstall a plug-in, or rename its method"
        )
    return found[0] if found else None


def _pin(entry: "EntryPoint") -> str:
    assert entry.dist
    return f"{entry.dist.name}=={entry.dist.version}"


def _load(name: str, place: int, base: type = object) -> Any:
    """Import the class at `place` in a method's row of `METHODS`."""

    def from_family(family: str) -> Any:
        table = getattr(importlib.import_module(family), "METHODS", {})
        if name not in table:
            raise InputError(f"{family} has no table METHODS with a row '{name}'")
        found = pkgutil.resolve_name(f"{family}.{table[name][place]}")
        if not issubclass(found, base):
            raise InputError(f"{family}.{table[name][place]} is not a subclass of {base.__name__}")
        return found

    if (entry := _entry_point(name)) is None:
        return from_family(built_in()[name])
    try:
        return from_family(entry.value)
    except Exception as error:
        raise InputError(
            f"the method '{name}' of {_pin(entry)} cannot be loaded from its entry point, "
            f"{entry.value}: {first_line(error)}"
        ) from error
