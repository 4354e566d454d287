"""The settings of tools and environments, and what a row needs to be played in one."""

from collections.abc import Mapping, Sequence
from typing import Literal

from trainer.data.rows import Row
from trainer.errors import suggest
from trainer.spec.fields import CodeRef, Count, Positive, Section, setting
from trainer.usercode.source import check_environment, check_tool

ToolEntry = CodeRef
Environments = CodeRef | dict[str, CodeRef]


class ToolUseSettings(Section):
    """The limits of a tool call, and the threads and instances that rollouts get."""

    timeout_seconds: Positive = setting(
        60.0, "A call that takes longer is given up, and the model reads an error.", on_resume="harmless"
    )
    max_result_tokens: Count | None = setting(
        None, "Longer results are cut to this many tokens; null cuts only those that would not fit."
    )
    max_concurrent: Count | None = setting(
        None, "The most rollouts of a rank whose calls run at once; null is all.", on_resume="harmless"
    )
    threads: bool | Literal["auto"] = setting(
        "auto",
        "With true, different rollouts' sync tools run at once, in threads. Otherwise they run one at a "
        "time in the main thread, as in TRL; or with `auto` and `sampling.lag`, in turn in other threads.",
        on_resume="harmless",
    )
    reuse_environments: bool = setting(
        False, "Whether instances are kept and reset for later rollouts, as in TRL, and not made anew."
    )


def check_sources(tools: Sequence[ToolEntry], environments: Environments | None) -> None:
    """Raise if a tool or an environment cannot work, as far as that shows without running it."""
    for tool in tools:
        check_tool(tool)
    for environment in filter(None, by_name(environments).values()):
        check_environment(environment)


def libraries_of(tools: Sequence[ToolEntry], environments: Environments | None) -> set[str]:
    """Return the optional distributions through which some tools and environments are reached."""
    return set()


def is_single(environments: Environments | None) -> bool:
    """Say whether a job has one environment, which its rows need not choose."""
    return environments is not None and not isinstance(environments, Mapping)


def by_name(environments: Environments | None) -> dict[str | None, CodeRef | None]:
    """Return a job's environments by their names. A single one has the name None, and so has none at all."""
    return dict(environments.items()) if isinstance(environments, Mapping) else {None: environments}


def environment_name(environments: Environments | None, row: Row) -> str | None:
    """Return the name by which a row chooses among several environments, or None if the job has no choice."""
    if not isinstance(environments, Mapping):
        return None
    name = row.need("environment")
    if not isinstance(name, str) or name not in environments:
        raise row.error(
            f"the environment {name!r:.40} is not one of the job's; {suggest(str(name), environments)}"
        )
    return name


def with_a_prompt(row: Row) -> Row:
    """Give a row without a prompt an empty user's turn, for its environment's `reset` to fill."""
    if row.get("prompt") not in (None, ""):
        return row
    return Row(row | {"prompt": [{"role": "user", "content": ""}]}, row.where)
