"""The model card of an export."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainer import __version__
from trainer.runs.lock import method_title
from trainer.runs.records import Record
from trainer.runs.reporting.console import number
from trainer.runs.reporting.tool_calls import without_checksums
from trainer.spec import refs, yaml_io
from trainer.spec.fields import Ref, map_refs
from trainer.spec.job import Job
from trainer.spec.yaml_io import Key


def scores_at(metrics: Iterable[Record], step: int) -> dict[str, dict[str, Any]]:
    """Return the scores `before` training and `after` a step, for each split that was evaluated there."""
    firsts, found = dict[str, Record](), {}
    for record in metrics:
        scores = {name: value for name, value in record.items() if name not in ("step", "split")}
        if record["split"] != "train":
            before = firsts.setdefault(record["split"], scores)
            if record["step"] == step:
                found[record["split"]] = {"before": before, "after": scores}
    return found


def model_card(job: Job, step: int, scores: Mapping[str, Mapping[str, Any]]) -> str:
    """Return the README.md of an export, with its scores and its job.

    Exports get published, so local files appear by their names and not by their paths.
    """

    def named(key: Key, ref: Ref) -> str:
        return Path(ref).name if refs.local_path(ref) else ref

    title = method_title(job.to_dict())
    header: dict[str, Any] = {"tags": ["rlk", title]}
    base = job.stages()[0].model.name
    if base and not refs.local_path(base):
        header["base_model"] = str(base)
    parts = [
        f"---\n{yaml_io.dump(header)}---",
        f"# A model trained by `{title}`",
        f"Step {step} of a run of rlk {__version__}.",
    ]
    for split, own in scores.items():
        rows = [
            (name, number((own["before"] or {}).get(name)), number(value))
            for name, value in without_checksums(own["after"]).items()
        ]
        width = max((len(name) for name, _, _ in rows), default=0)
        lines = (
            f"{name:{width}}  {before:>10}  {after:>10}\n"
            for name, before, after in [("", "before", "after"), *rows]
        )
        parts += [f"## Scores on {split}", _fenced("".join(lines), "text")]
    parts += ["## The job", _fenced(yaml_io.dump(map_refs(job, named).to_dict()), "yaml")]
    return "\n\n".join(parts) + "\n"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"
