"""Stack settings from several places, and validate the result with errors that point back at them."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trainer.errors import InputError, suggest
from trainer.spec import yaml_io
from trainer.spec.fields import Section
from trainer.spec.yaml_io import Document, Key, Place, dotted

S = TypeVar("S", bound=Section)

# Two ways to give one length: naming either drops the other where it was inherited.
_ALTERNATIVES = {"steps": "epochs", "epochs": "steps"}


def overlay(base: Document, top: Document, at: Key = ()) -> None:
    """Lay `top` over `base` at a key: mappings merge, lists and scalars replace."""

    def merge(old: Any, new: Any, key: Key) -> Any:
        here = (*at, *key)
        if isinstance(old, dict | list) and not (isinstance(old, dict) and isinstance(new, dict)):
            base.places = {inner: place for inner, place in base.places.items() if inner[: len(here)] != here}
        base.places[here] = top.place_of(key)
        if isinstance(new, list):
            return [merge(None, item, (*key, i)) for i, item in enumerate(new)]
        if not isinstance(new, dict):
            return new
        merged = dict(old) if isinstance(old, dict) else {}
        for name, value in new.items():
            merged[name] = merge(merged.get(name), value, (*key, name))
            _drop_alternative(merged, (*here, name), given=new)
        return merged

    def descend(old: Any, depth: int) -> Any:
        if depth == len(at):
            return merge(old, top.value, ())
        part = at[depth]
        if isinstance(part, int):
            if not isinstance(old, list) or part >= len(old):
                raise InputError(f"{top.place_of(())}: {dotted(at[:depth])} has no item {part}")
            return [descend(item, depth + 1) if i == part else item for i, item in enumerate(old)]
        if isinstance(old, list):
            raise InputError(
                f"{top.place_of(())}: {dotted(at[:depth])} is a list; name an item by its number"
            )
        mapping = dict(old) if isinstance(old, dict) else {}
        base.places.setdefault(at[: depth + 1], top.place_of(()))
        mapping[part] = descend(mapping.get(part), depth + 1)
        _drop_alternative(mapping, at[: depth + 1], given={})
        return mapping

    base.value = descend(base.value, 0)


def _drop_alternative(section: dict[str, Any], key: Key, given: dict[str, Any]) -> None:
    name = str(key[-1])
    if key[-2:-1] == ("train",) and section[name] is not None:
        other = _ALTERNATIVES.get(name)
        if other and other not in given:
            section[other] = None


def parse_override(text: str) -> tuple[Key, Document]:
    """Return the key and the value of an override `a.b=v`. A number in the key picks an item of a list."""
    name, equals, value = text.partition("=")
    if not equals or not all(name.split(".")):
        raise InputError(f"--set {name}: expected KEY=VALUE, such as optimizer.lr=1e-5")
    key = tuple(int(part) if part.isdecimal() else part for part in name.split("."))
    if value.startswith("*"):  # a pattern of files; as YAML it would be an alias of nothing
        value = json.dumps(value, ensure_ascii=False)
    return key, yaml_io.parse(value, f"--set {name}", Path.cwd(), numbered=False)


def sweep_points(sweeps: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the overrides for each point of a grid, whose axes are given as `a.b=1,2,3`."""
    axes = []
    for text in sweeps:
        name, _, listed = text.partition("=")
        values = yaml_io.parse(f"[{listed}]", f"--sweep {name}", Path.cwd(), numbered=False).value
        if not name or not values:
            raise InputError(f"--sweep {text}: expected KEY=A,B, such as seed=0,1,2")
        axes.append([f"{name}={json.dumps(value, ensure_ascii=False)}" for value in values])
    return list(itertools.product(*axes))


def validate(schema: type[S], document: Document, prefix: Key = ()) -> S:
    """Return a document as a `schema`, or raise an `InputError` with the file and line of each fault."""
    try:
        return schema.model_validate(document.value)
    except ValidationError as error:
        causes: dict[Key, list[str]] = {}
        for details in error.errors():
            key = _key_of(details, document.value)
            causes.setdefault(key, []).append(_cause_of(details))
        # A value that fits no member of a union fails once for each; the deepest failure is the telling one.
        keys = [key for key in causes if not any(other[: len(key)] == key != other for other in causes)]
        lines = [
            _describe(document.place_of(key), (*prefix, *key), ", or ".join(dict.fromkeys(causes[key])))
            for key in keys
        ]
        raise InputError("\n".join(lines)) from None


def _describe(place: Place, key: Key, cause: str) -> str:
    return f"{place}: {dotted(key)}: {cause}" if key else f"{place}: {cause}"


def _key_of(details: ErrorDetails, value: Any) -> Key:
    """Return the key that an error is about: pydantic's location, without the names of union members."""
    key: list[str | int] = []
    for part in details["loc"]:
        in_mapping = isinstance(value, dict) and part in value
        in_list = isinstance(value, list) and isinstance(part, int) and part < len(value)
        if in_mapping or in_list:
            key.append(part)
            value = value[part]
    if details["type"] == "unknown_key":
        key.append(details["ctx"]["key"])
    elif details["type"] == "missing":
        key.append(details["loc"][-1])
    return tuple(key)


def _cause_of(details: ErrorDetails) -> str:
    context = details.get("ctx", {})
    match details["type"]:
        case "missing":
            return "is required"
        case "union_tag_not_found":
            return f"needs a {context['discriminator']}"
        case "union_tag_invalid":
            choices = context["expected_tags"].replace("'", "").split(", ")
            return f"unknown type '{context['tag']}'; {suggest(context['tag'], choices)}"
        case "model_type" | "model_attributes_type" | "dict_type":
            return "should be a mapping of keys to values"
        case "string_type" if isinstance(details["input"], int | float):
            return "should be text; put it in quotes"
    return details["msg"].removeprefix("Value error, ").removeprefix("Input ")
