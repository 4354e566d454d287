"""How a mixture names what belongs to a source: a split is `val.NAME`, and a metric `sources/NAME/METRIC`."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.runs.records import Record


def sources_of(job: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the settings of each source of a locked job by name, or nothing if it has no mixture."""
    return job.get("data", {}).get("mix") or {}


def source_of_split(job: Mapping[str, Any], split: str) -> str | None:
    """Return the name of the source that a held-out split belongs to, if the job has a mixture."""
    name = split.partition(".")[2]
    return name if name in sources_of(job) else None


def metric_of(source: str | None, metric: str) -> str:
    """Return the name of a source's own metric. Without a source, that is the metric's name."""
    return metric if source is None else f"sources/{source}/{metric}"


def records_of(job: Mapping[str, Any], source: str | None, records: Sequence[Record]) -> list[Record]:
    """Return a source's records as they would be if it were the job's only one."""
    prefix = metric_of(source, "")
    return [
        {name.removeprefix(prefix): value for name, value in record.items() if name.startswith(prefix)}
        | {"step": record["step"], "split": "train"}
        if record["split"] == "train"
        else record
        for record in records
        if record["split"] == "train" or source_of_split(job, record["split"]) == source
    ]
