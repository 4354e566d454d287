"""A JSON Schema of job files, for editors."""

from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import models_json_schema

from trainer.spec.fields import RLOO_VARIANTS
from trainer.spec.job import Job

_STAGE = {"anyOf": [{"type": "string"}, {"$ref": "#"}]}


def json_schema(schemas: Mapping[str, type[Job]], templates: Mapping[str, str]) -> dict[str, Any]:
    """Return a JSON Schema for the jobs of all methods. `templates` maps each template to its method.

    No key is required, since `extends` or a default may supply it.
    """
    named, shared = models_json_schema([(job, "validation") for job in schemas.values()])
    definitions, choices = _loosened(shared["$defs"]), []
    for method, job in schemas.items():
        reference = named[job, "validation"]
        own = definitions[reference["$ref"].rpartition("/")[2]]["properties"]
        own["extends"] = {
            "type": "string",
            "examples": list(templates),
            "description": "The template or job file whose settings this job starts from.",
        }
        own["first"] = {
            "anyOf": [{"type": "null"}, _STAGE, {"type": "array", "items": _STAGE}],
            "description": job.model_fields["first"].description,
        }
        parents = [name for name, its_method in templates.items() if its_method == method]
        names = [method, *RLOO_VARIANTS] if method == "rloo" else [method]
        is_named = {"required": ["method"], "properties": {"method": {"enum": names}}}
        is_inherited = {
            "required": ["extends"],
            "properties": {"extends": {"enum": parents}, "method": False},
        }
        choices.append({"if": {"anyOf": [is_named, is_inherited]}, "then": reference})
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "An rlk job",
        "type": "object",
        "properties": {"method": {"enum": [*schemas, *RLOO_VARIANTS]}},
        "allOf": choices,
        "$defs": definitions,
    }


def _loosened(node: Any) -> Any:
    """Return a schema without required keys. Several forms of a setting may then fit, so any one will do."""
    if isinstance(node, list):
        return list(map(_loosened, node))
    if not isinstance(node, dict):
        return node
    dropped = ("required", "discriminator") if "additionalProperties" in node or "oneOf" in node else ()
    found = {
        "anyOf" if name == "oneOf" else name: _loosened(value)
        for name, value in node.items()
        if name not in dropped
    }
    if "discriminator" in node:  # `bleu` is short for `{type: bleu}`
        found["anyOf"].append({"enum": list(node["discriminator"]["mapping"])})
    return found
