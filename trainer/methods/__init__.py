"""The registry of methods.

A family is a folder whose `__init__` lists its methods as
`METHODS = {"name": ("settings:JobClass", "method:MethodClass")}`. Both classes are imported on first use,
and the job class without torch.
"""

import functools
import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.engine.method import Method
    from trainer.spec.job import Job


@functools.cache
def _entries() -> dict[str, tuple[str, str]]:
    entries = {}
    for folder in pkgutil.iter_modules(__path__):
        family = importlib.import_module(f"{__name__}.{folder.name}")
        for name, (job, method) in getattr(family, "METHODS", {}).items():
            entries[name] = (f"{family.__name__}.{job}", f"{family.__name__}.{method}")
    return entries


class _Schemas(Mapping[str, "type[Job]"]):
    def __getitem__(self, name: str) -> Any:
        return pkgutil.resolve_name(_entries()[name][0])

    def __iter__(self) -> Iterator[str]:
        return iter(_entries())

    def __len__(self) -> int:
        return len(_entries())


SCHEMAS = _Schemas()


def method_named(name: str) -> "type[Method]":
    return pkgutil.resolve_name(_entries()[name][1])
