"""How two jobs differ. A job is its settings and its inputs' hashes, never a path."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trainer.spec.fields import OnResume

# `Job.changeable` does not look into lists, where these lie.
_HOW_A_FUNCTION_IS_CALLED = re.compile(
    r"(first\.)*(data\.mix\.\w+\.)?(rewards|metrics)\.\d+\.(retries|timeout_seconds|max_concurrent|api_key_env)"
)


@dataclass(frozen=True)
class Change:
    """One setting, input or fact that differs between two runs."""

    name: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.name}: {shown(self.before)} -> {shown(self.after)}"

    def effect(self, changeable: Mapping[str, OnResume]) -> OnResume | None:
        """Return what the change does to a run, given `Job.changeable()`; None if it makes another job."""
        if _HOW_A_FUNCTION_IS_CALLED.fullmatch(self.name):
            return "harmless"
        covering = (name for name in changeable if f"{self.name}.".startswith(f"{name}."))
        return changeable.get(next(covering, ""))

    def is_among(self, names: tuple[str, ...]) -> bool:
        """Return whether the change is to one of the settings `names`, or inside one, in any stage.

        An earlier stage's `train.until` is the exception, since it decides what the next stage starts from.
        """
        own = re.sub(r"^(first\.)+(?!first\.|train\.until$)", "", self.name)
        return any(own == name or own.startswith(f"{name}.") for name in names)


def identity(job: Mapping[str, Any], hashes: Mapping[str, str]) -> dict[str, Any]:
    """Return every setting of a job by its dotted name, with a hash in the place of each path."""
    settings = dict(flatten(job))
    for name, digest in hashes.items():
        function = re.search(r"\.py(:\w+)$", str(settings.get(name)))
        settings[name] = f"sha256:{digest}{function[1] if function else ''}"
    return settings


def flatten(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested mappings and lists with their dotted names, skipping None."""
    if isinstance(value, Mapping | list):
        for part, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flatten(child, f"{name}.{part}" if name else str(part))
    elif value is not None:
        yield name, value


def between(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Change]:
    """Return the differences between two flat mappings. A missing name counts as None."""
    names = dict.fromkeys([*before, *after])
    return [
        Change(name, before.get(name), after.get(name))
        for name in names
        if before.get(name) != after.get(name)
    ]


def shown(value: Any) -> str:
    """Format a setting's value for a message, with a hash cut to 12 digits."""
    if isinstance(value, str):
        return re.sub(r"^(sha256:\w{12})\w{52}", r"\1", value)
    return json.dumps(value)


def other_rank_count(before: int, now: int, *, exact: bool) -> str:
    """Say what becomes of a run's result when it goes on with another number of ranks."""
    change = f"the number of ranks changes from {before} to {now}"
    if exact:
        return f"{change}; the run is exact, so on the same kind of device its result stays the same"
    return f"{change}, so the result will differ in its rounding; a run with train.exact keeps its bits"
