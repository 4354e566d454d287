"""The settings that all rewards and metrics share, and those of a user's Python function."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar, Literal

from pydantic import JsonValue

from trainer.data.rows import Row
from trainer.errors import InputError, suggest
from trainer.spec import refs
from trainer.spec.fields import CodeRef, Natural, Positive, Section, setting
from trainer.spec.job import Job
from trainer.spec.sections import stateful_and_exact
from trainer.usercode.source import OWN_ARGUMENTS, required_parameters, state_dict_line


class ScoreSettings(Section):
    """An entry of `rewards` or `metrics`."""

    # The optional library that computes it, as (module, distribution), and rlk's extra that installs it.
    library: ClassVar[tuple[str, str] | None] = None
    library_extra: ClassVar[str] = "metrics"

    type: str = setting(..., "The kind of reward or metric.")
    name: str | None = setting(
        None, "The name under which it is logged; null takes its type or its function's name."
    )

    def default_name(self) -> str:
        """Return the name under which the score is logged if the job gives it none."""
        return self.type

    def reads_columns(self) -> bool:
        """Say whether `check` may refuse a row, so that a pass over all rows is worth its time."""
        return type(self).check is not ScoreSettings.check

    def check(self, row: Row) -> None:
        """Raise `InputError` if a row lacks what this score needs."""


class RewardSettings(ScoreSettings):
    """A score of one completion, which may therefore serve as a reward."""

    weight: float = setting(1.0, "Its weight in the sum of the rewards.")


class PythonSettings(RewardSettings):
    """A reward or metric that a user's function computes."""

    type: Literal["python"]
    function: CodeRef = setting(..., "The function to call, as `file.py:name` or `module:name`.")
    kwargs: dict[str, JsonValue] = setting({}, "Further keyword arguments of the function.")
    retries: Natural = setting(
        3,
        "How often a call that raises is made again, after 1, 2, 4 and so on seconds.",
        on_resume="harmless",
    )
    timeout_seconds: Positive | None = setting(
        None, "A call that takes longer than this counts as one that raised.", on_resume="harmless"
    )

    def default_name(self) -> str:
        return self.function.rpartition(":")[2]

    def check_columns(self, split: str, rows: Sequence[Mapping[str, Any]], more: Sequence[str] = ()) -> None:
        """Refuse a split with a file that lacks a column which the function needs. `more` are given too."""
        line, required = required_parameters(self.function)
        needed = [name for name in required if name not in {*OWN_ARGUMENTS, *self.kwargs, *more}]
        # A step may draw all its rows from one file, so a column of another file does not help it.
        for file, own in groupby(rows if needed else (), file_of):
            seen: set[str] = set()
            for row in own:
                seen.update(row)
                if seen.issuperset(needed):
                    break
            if missing := [name for name in needed if name not in seen]:
                raise InputError(
                    self._lacks(missing, seen, line, f"the {split} data{file and f' in {file}'}")
                )
            if file == file_of(rows[-1]):
                return

    def _lacks(self, missing: Sequence[str], columns: set[str], line: int, data: str) -> str:
        takes = f"{refs.local_path(self.function)}:{line}: {self.default_name()} takes"
        if "environments" in missing:
            return f"{takes} 'environments', which only the rewards of a job with an `environment` are given"
        return (
            f"{takes} '{missing[0]}', which is neither a column of {data} nor among its `kwargs`; "
            f"{suggest(missing[0], columns | OWN_ARGUMENTS)}"
        )


def file_of(row: Mapping[str, Any]) -> str:
    """Return the file or the data set that a row was read from, or "" if the row does not say."""
    return row.where.rpartition(":")[0] if isinstance(row, Row) else ""


def check_functions(job: Job, data: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """Refuse a stage whose Python rewards or metrics need a column that `data` lacks, or cannot be exact."""
    for entry in getattr(job, "rewards", ()) if job.train.exact else ():
        if isinstance(entry, PythonSettings) and (line := state_dict_line(entry.function)):
            raise InputError(
                f"{refs.local_path(entry.function)}:{line}: {stateful_and_exact(entry.default_name())}"
            )
    rewards = type(job).model_fields.get("rewards")
    for split, rows in data.items():
        metrics = () if split == "train" else getattr(job, "metrics", ())
        # A method that learns from a file, such as SFT, calls its rewards in evaluation alone.
        is_scored = split != "train" or (rewards is not None and rewards.is_required())
        for entry in (*getattr(job, "rewards", ()), *metrics) if is_scored else ():
            if isinstance(entry, PythonSettings):
                plays = getattr(job, "environment", None) and not any(entry is each for each in metrics)
                entry.check_columns(split, rows, ["environments"] if plays else [])


def by_unique_names(rewards: Sequence[RewardSettings]) -> dict[str, RewardSettings]:
    """Return a job's rewards by the names that they are logged under. A repeated name gains its place."""
    named: dict[str, RewardSettings] = {}
    for number, entry in enumerate(rewards, 1):
        name = entry.name or entry.default_name()
        named[f"{name}_{number}" if name in named else name] = entry
    return named
