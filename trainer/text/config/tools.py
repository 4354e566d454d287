"""The settings of tools and environments, and what a row needs to be played in one."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from trainer.data.rows import Row
from trainer.errors import require, suggest
from trainer.spec.command import Command
from trainer.spec.endpoint import Url, Variable
from trainer.spec.fields import CodeRef, Count, Positive, Section, setting
from trainer.usercode.source import check_environment, check_tool


def _checked_schemas(text: str) -> str:
    with suppress(ValueError, LookupError, TypeError):
        if text == "auto" or all(each["name"] and each["parameters"] for each in json.loads(text)["tools"]):
            return text
    raise ValueError("should be `auto`, or the text that a run's lock has for it")


_Schemas = Annotated[str, AfterValidator(_checked_schemas)]
_Names = Annotated[list[str], Field(min_length=1)]
_KEY = "The environment variable that holds a bearer token for the URL; null sends none."
_SCHEMAS = (
    "The tools' schemas as JSON. With `auto`, the first start asks the server, and the lock keeps them."
)


class McpSettings(Section):
    """An MCP server, whose tools the model may call."""

    mcp: Url | Command = setting(
        ..., "The server's URL, or the command that starts it, whose files travel with the job."
    )
    only: _Names | None = setting(None, "The server's tools that the model is offered; null is all.")
    api_key_env: Variable | None = setting(None, _KEY)
    schemas: _Schemas = setting("auto", _SCHEMAS)

    @model_validator(mode="after")
    def _a_key_needs_a_url(self) -> Self:
        if self.api_key_env and not isinstance(self.mcp, str):
            raise ValueError("api_key_env has no effect with a command, which inherits the environment")
        return self


class OpenEnvSettings(Section):
    """An OpenEnv server, on which each rollout has a session."""

    openenv: Url = setting(..., "The server's URL.")
    fields: _Names | None = setting(
        None, "The fields of an observation that the model reads; null is all but `metadata`."
    )
    api_key_env: Variable | None = setting(None, _KEY)
    schemas: _Schemas = setting("auto", _SCHEMAS)


def _form_of_tool(entry: Any) -> str:
    return "server" if isinstance(entry, dict | Section) else "built-in" if entry == "python" else "code"


def _form_of_environment(entry: Any) -> str:
    return "a server" if isinstance(entry, dict | Section) else "a class"


def _form_of_environments(given: Any) -> str:
    """Tell `{openenv: URL}` from a mapping of names, in which one environment may be called `openenv`."""
    if not isinstance(given, dict):
        return _form_of_environment(given)
    value = given.get("openenv", {})
    is_code = isinstance(value, str) and "://" not in value and value.rpartition(":")[2].isidentifier()
    return "by name" if isinstance(value, dict | Section) or (is_code and ":" in value) else "a server"


def _checked_names(named: dict[str, Any]) -> dict[str, Any]:
    for name, entry in named.items():
        # The lock finds a server's schemas by a dotted name, in which a number is a place in a list.
        if isinstance(entry, OpenEnvSettings) and ("." in name or name.isdecimal()):
            raise ValueError(f"the name of an OpenEnv server cannot be a number or have a dot, as '{name}'")
    return named


ToolEntry = Annotated[
    Annotated[Literal["python"], Tag("built-in")]
    | Annotated[CodeRef, Tag("code")]
    | Annotated[McpSettings, Tag("server")],
    Discriminator(_form_of_tool),
]
_Class = Annotated[CodeRef, Tag("a class")]
_Server = Annotated[OpenEnvSettings, Tag("a server")]
Environment = Annotated[_Class | _Server, Discriminator(_form_of_environment)]
_ByName = Annotated[dict[str, Environment], AfterValidator(_checked_names), Tag("by name")]
Environments = Annotated[_Class | _Server | _ByName, Discriminator(_form_of_environments)]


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
        if isinstance(tool, McpSettings):
            require("mcp", "mcp", "an MCP server under `tools`")
        elif isinstance(tool, CodeRef):
            check_tool(tool)
    for environment in by_name(environments).values():
        if isinstance(environment, CodeRef):
            check_environment(environment)


def libraries_of(tools: Sequence[ToolEntry], environments: Environments | None) -> set[str]:
    """Return the optional distributions through which some tools and environments are reached."""
    return {"mcp" for tool in tools if isinstance(tool, McpSettings)}


def is_single(environments: Environments | None) -> bool:
    """Say whether a job has one environment, which its rows need not choose."""
    return environments is not None and not isinstance(environments, Mapping)


def by_name(environments: Environments | None) -> dict[str | None, Environment | None]:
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
