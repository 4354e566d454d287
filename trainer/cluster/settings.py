"""Cluster settings from rlk.yaml, the job, RLK_* variables and flags; later ones win."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from trainer.errors import InputError
from trainer.spec import yaml_io
from trainer.spec.cluster import ClusterSettings, VolumeSettings
from trainer.spec.job import Job
from trainer.spec.layers import overlay, parse_override, validate
from trainer.spec.yaml_io import Document, Key, Place

FILE = "rlk.yaml"


def nearest(name: str) -> Path | None:
    """Find a file in the current folder or the closest folder above it that has one."""
    return next(
        (folder / name for folder in (Path.cwd(), *Path.cwd().parents) if (folder / name).is_file()), None
    )


def files() -> list[Path]:
    """Return the rlk.yaml files that exist: the user's, then the project's."""
    users = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "rlk" / FILE
    return [path for path in (users, nearest(FILE)) if path and path.is_file()]


def load(job: Job | None = None, **flags: Any) -> ClusterSettings:
    """Merge and validate the cluster settings from every source. Flags that are None are ignored."""
    document = _layer({}, "defaults")
    for path in files():
        found = yaml_io.read(path)
        if not isinstance(found.value, dict | None):
            raise InputError(
                f"{path}:1: expected a mapping of cluster settings, such as `image: REGISTRY/rlk`"
            )
        if found.value:  # the same block may be pasted from a job file, with its heading
            overlay(document, found.section("cluster") if list(found.value) == ["cluster"] else found)
    if job:
        overlay(document, _layer(job.cluster.model_dump(exclude_unset=True), "the job's cluster section"))
    for key, variable in _variables():
        overlay(document, variable, key)
    # These are in the job's section too, but as flags they win over the variables.
    for key, value in map(parse_override, job._cluster_overrides if job else ()):
        overlay(document, value, key[1:])
    return _with_flags(document, flags)


def restore(stored: Mapping[str, Any], job: Job | None = None, **flags: Any) -> ClusterSettings:
    """Return the settings that a run was submitted with, overridden by the job's and the flags."""
    document = _layer(dict(stored), "the run's settings")
    if job:
        overlay(document, _layer(job.cluster.model_dump(exclude_unset=True), "--set cluster"))
    return _with_flags(document, flags)


def _with_flags(document: Document, flags: Mapping[str, Any]) -> ClusterSettings:
    for name, value in flags.items():
        if value is not None:
            overlay(document, _layer(value, f"--{name}"), (name,))
    return validate(ClusterSettings, document)


def _layer(value: Any, label: str) -> Document:
    return Document(value, {(): Place(label, Path.cwd())})


def _variables() -> Iterator[tuple[Key, Document]]:
    """Yield the settings given by variables such as RLK_IMAGE and RLK_VOLUME_CLAIM."""
    fields = {(name,): field for name, field in ClusterSettings.model_fields.items()}
    del fields["vllm",]  # RLK_VLLM names the command that starts a server
    nested = {("volume", name): field for name, field in VolumeSettings.model_fields.items()}
    for key, field in [*fields.items(), *nested.items()]:
        name = "RLK_" + "_".join(key).upper()
        if text := os.environ.get(name):
            is_text = field.annotation is str or get_args(field.annotation) == (str, type(None))
            yield (
                key,
                _layer(text, name) if is_text else yaml_io.parse(text, name, Path.cwd(), numbered=False),
            )
