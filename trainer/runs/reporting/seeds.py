"""The last lines of a sweep's summary: each score's mean and spread over the seeds."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from more_itertools import map_reduce

from trainer.runs.records import Record
from trainer.runs.reporting.console import finite, number
from trainer.runs.reporting.tool_calls import without_checksums


def spread_lines(results: Mapping[tuple[str, ...], Record]) -> list[str]:
    """Return a line for each set of runs that differ in their seed alone, under a heading; or nothing.

    `results` has each finished run's result.json by its overrides, such as ("seed=0", "optimizer.lr=0.1").
    """
    alike = map_reduce(
        results,
        lambda point: " ".join(each for each in point if not each.replace("first.", "").startswith("seed=")),
        lambda point: results[point]["metrics"],
    )
    lines = [
        "  ".join(filter(None, [settings, f"{len(runs)} seeds", *(_line(runs, split) for split in runs[0])]))
        for settings, runs in alike.items()
        if runs[1:] and runs[0]
    ]
    return ["mean ± standard deviation over seeds:", *lines] if lines else []


def _line(runs: Sequence[Record], split: str) -> str:
    """Format the scores of a split as `name before -> after`. `runs` has the scores of each run by split."""

    def over_seeds(when: str, name: str) -> str:
        return _spread([(each.get(split, {}).get(when) or {}).get(name) for each in runs])

    names = without_checksums(runs[0][split]["after"])
    scores = (f"{name} {over_seeds('before', name)} -> {over_seeds('after', name)}" for name in names)
    return "  ".join([f"{split}:", *scores])


def _spread(values: Sequence[Any]) -> str:
    """Format the mean and the sample standard deviation, or a dash unless every seed has a finite value."""
    if None in map(finite, values):
        return "-"
    return f"{number(statistics.fmean(values))} ± {number(float(statistics.stdev(values)))}"
