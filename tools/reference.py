"""Write docs/reference/keys.md from the commands and the job classes: `make docs`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import typer
from pydantic import BaseModel

from trainer import methods
from trainer.cli.app import app
from trainer.spec import loading
from trainer.spec.fields import Section, changeable, section_in
from trainer.spec.job import Job
from trainer.text.config.job import TextJob

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference" / "keys.md"
INTRODUCTION = """# Commands and keys

This page lists every command, recipe and key, and is written by `make docs`. [Job files](jobs.md) and the
guides show how the keys work together.
"""
_HEADER = "| key | takes | default | meaning |\n|---|---|---|---|"
ON_RESUME = {
    "harmless": "A resume may change it.",
    "rounding": "A resume may change it, which changes rounding.",
    "settled": "A resume may change it, which changes rounding.",
    "length": "A resume may raise it.",
}


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _commands() -> Iterator[str]:
    group: Any = typer.main.get_command(app)
    pending = list(group.commands.items())
    while pending:
        name, command = pending.pop(0)
        if hasattr(command, "commands"):
            pending[:0] = [(f"{name} {inner}", each) for inner, each in command.commands.items()]
            continue
        yield from (f"### rlk {name}\n", " ".join(command.help.split()) + "\n")
        rows = []
        for parameter in command.params:
            is_option = parameter.param_type_name == "option"
            names = (
                [*parameter.opts, *parameter.secondary_opts]
                if is_option
                else [parameter.metavar or parameter.name.upper()]
            )
            default = (
                ""
                if parameter.default in (None, False) or parameter.required
                else f" [default: {parameter.default}]"
            )
            rows.append(_row(", ".join(f"`{each}`" for each in names), (parameter.help or "") + default))
        yield from ("| | |\n|---|---|", *rows, "") if rows else ()


def _kind(node: dict[str, Any], definitions: dict[str, Any]) -> str:
    node = definitions.get(node.get("$ref", "").rpartition("/")[2], node)
    if "discriminator" in node:
        return "`type` " + ", ".join(node["discriminator"]["mapping"])
    if choices := node.get("anyOf") or node.get("oneOf"):
        return " or ".join(dict.fromkeys(_kind(choice, definitions) for choice in choices))
    if values := node.get("enum") or ([node["const"]] if "const" in node else None):
        return " or ".join(f"`{value}`" for value in values)
    if "properties" in node:
        return "{" + ", ".join(node["properties"]) + "}"
    if node.get("items"):
        return f"a list of ({_kind(node['items'], definitions)})"
    return {"object": "mapping", "array": "list", "string": "text"}.get(
        node.get("type", ""), node.get("type", "any")
    )


def _keys(
    section: type[Section], defaults: BaseModel | None = None, prefix: str = "", effect: str | None = None
) -> Iterator[tuple[str, str]]:
    schema = section.model_json_schema()
    definitions = schema.get("$defs", {})
    properties = definitions.get(schema.get("$ref", "").rpartition("/")[2], schema)["properties"]
    for name, field in section.model_fields.items():
        default = getattr(defaults, name) if defaults else field.get_default(call_default_factory=True)
        inner = None if name == "first" else section_in(field.annotation)
        own_effect = changeable(section).get(name, effect)
        inner_keys = inner and _keys(
            inner, None if field.is_required() else default, f"{prefix}{name}.", own_effect
        )
        if inner_keys and inner is field.annotation:
            yield from inner_keys
            continue
        value = default.model_dump() if isinstance(default, BaseModel) else default
        shown = "required" if field.is_required() and not defaults else f"`{json.dumps(value)}`"
        kind = "a job, by name or as a mapping" if name == "first" else _kind(properties[name], definitions)
        note = (
            "A resume may change it only without `best`."
            if name == "eval_every"
            else ON_RESUME.get(own_effect)
        )
        meaning = " ".join(filter(None, [field.description, note]))
        yield prefix + name, _row(f"`{prefix}{name}`", kind, shown, meaning)
        yield from inner_keys or ()


def _jobs() -> Iterator[str]:
    """A table has only what it adds to those above it, or changes."""
    tables = {"Every method": (Job, None), "Language-model methods": (TextJob, Job)}
    for method in sorted(methods.built_in()):
        job = methods.SCHEMAS[method]
        tables[method] = (job, TextJob if issubclass(job, TextJob) else Job)
    for title, (job, base) in tables.items():
        inherited = dict(_keys(base)) if base else {}
        rows = [row for key, row in _keys(job) if inherited.get(key) != row]
        yield from (f"### {title}\n", _HEADER, *rows, "")


def _sections_in(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for inner in get_args(annotation):
        yield from _sections_in(inner)


def _entries() -> Iterator[str]:
    """A key that takes a list of mappings, or one of several, has a table for each of them."""
    pending = [("", methods.SCHEMAS[method]) for method in sorted(methods.built_in())]
    seen: set[type[Section]] = set()
    while pending:
        prefix, section = pending.pop(0)
        for name, field in section.model_fields.items():
            for inner in _sections_in(field.annotation) if name != "first" else ():
                if inner in seen:
                    continue
                seen.add(inner)
                pending.append((f"{prefix}{name}.", inner))
                if inner is not section_in(field.annotation):
                    kinds = (
                        get_args(inner.model_fields["type"].annotation)
                        if "type" in inner.model_fields
                        else ()
                    )
                    form = ", ".join(kinds) or f"a mapping with {next(iter(inner.model_fields))}"
                    family = " of images" * ("diffusion" in inner.__module__)
                    rows = (row for key, row in _keys(inner) if key != "type")
                    yield from (f"### {prefix}{name}{family}: {form}\n", _HEADER, *rows, "")


def _recipes() -> Iterator[str]:
    """Each recipe's opening comment says what it is, what it aims at, its cost and whether it has run."""
    yield "| name | what it is | aim | cost | status |\n|---|---|---|---|---|"
    for name, path in loading.recipes().items():
        title, *facts = (line.removeprefix("# ") for line in path.read_text().splitlines()[:4])
        yield _row(f"`{name}`", title, *(fact.partition(": ")[2] for fact in facts))
    yield ""


def reference() -> str:
    return "\n".join(
        [
            INTRODUCTION,
            "## Commands\n",
            *_commands(),
            "## Recipes\n\n[Job files](jobs.md#templates-and-recipes) says how to run one.\n",
            *_recipes(),
            "## Job keys\n\nA method's table has what it adds to the shared ones, or changes.\n",
            *_jobs(),
            "## Entries\n\nThese are the keys of rewards, metrics, data sources and the like.\n",
            *_entries(),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(reference())
