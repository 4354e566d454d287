"""The data of a report's charts: a line for each run and split, and a band over each set of seeds."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice

from more_itertools import flatten, map_reduce

from trainer.runs.records import Record, is_measured
from trainer.runs.reporting.console import finite
from trainer.runs.reporting.relations import Relations
from trainer.runs.reporting.run_view import RunView
from trainer.runs.reporting.sources import metric_of
from trainer.runs.reporting.tool_calls import without_checksums

_MOST_POINTS = 500  # of a training curve
_ALWAYS_SHOWN = ("margin", "completion_length", "entropy")

Curve = dict[int, float]  # a metric's values by step


class Curves:
    """The charts of some runs by metric. `leading` names those that matter most, and `others` the rest."""

    def __init__(self, relations: Relations) -> None:
        runs = relations.runs
        # A point of a training curve is the mean of so many steps.
        self.window = math.ceil(max(len(run.training) for run in runs) / _MOST_POINTS) or 1
        self.charts: dict[str, Record] = {
            name: {"lines": _lines(curves, relations), "bands": _bands(curves, relations)}
            for name, curves in _curves(runs, self.window).items()
        }
        sources = list(dict.fromkeys(source for run in runs for source in run.sources))
        for source in sources:
            for name, chart in self.charts.items():
                chart |= {"source": source} if name.startswith(metric_of(source, "")) else {}
        headline = [name for run in runs for name in run.stage.headline]
        # In a mixture, the mean of one reward may be over several sources.
        parts = [name for name in self.charts if name.startswith("rewards/") and not name.endswith("/std")]
        scores = [
            metric_of(run.source_of(split), name)
            for run in runs
            for split, name in (
                flatten(map(run.scores_of, run.sources)) if run.sources else islice(run.scores, 2)
            )
        ]
        wanted = [
            *(name for run in runs for each in run.findings for name in each.metrics),
            *(metric_of(source, name) for name in headline for source in (None, *sources)),
            *([] if sources else parts),
            *scores,
            *_ALWAYS_SHOWN,
        ]
        self.leading = [name for name in dict.fromkeys(wanted) if name in self.charts]
        self.others = sorted((name for name in self.charts if name not in self.leading), key=is_measured)


def _curves(runs: Sequence[RunView], window: int) -> dict[str, dict[tuple[int, str], Curve]]:
    """Return each metric's curves, by the place of their run and by their split.

    A source's evaluations go under that source's metrics, so that they share a chart with its training.
    """
    found: dict[str, dict[tuple[int, str], Curve]] = {}
    for place, run in enumerate(runs):
        for record in run.records:
            source = run.source_of(record["split"])
            for name, value in without_checksums(record).items():
                if name != "step" and finite(value) is not None:
                    curve = found.setdefault(metric_of(source, name), {}).setdefault(
                        (place, record["split"]), {}
                    )
                    curve[record["step"]] = value
    for curves in found.values():
        curves |= {key: _averaged(curve, window) for key, curve in curves.items() if key[1] == "train"}
    return found


def _averaged(curve: Curve, window: int) -> Curve:
    """Return the mean of each window of steps, at its last step. All runs have the same windows."""
    windows = map_reduce(curve, lambda step: math.ceil(step / window)).values()
    return {steps[-1]: statistics.fmean(curve[step] for step in steps) for steps in windows}


def _lines(curves: Mapping[tuple[int, str], Curve], relations: Relations) -> list[Record]:
    """Return a line for each curve. A branch's has a `start`: its parent's last point before it."""
    lines = []
    for (place, split), curve in curves.items():
        line: Record = {"run": place, "split": split, "steps": list(curve), "values": _short(curve.values())}
        if (origin := relations.origins[place]) and origin.parent is not None:
            parents = curves.get((origin.parent, split), {})
            if (shared := [step for step in parents if step <= origin.step]) and shared[-1] < min(curve):
                line["start"] = [shared[-1], *_short([parents[shared[-1]]])]
        lines.append(line)
    return lines


def _bands(curves: Mapping[tuple[int, str], Curve], relations: Relations) -> list[Record]:
    """Return the mean, the least and the greatest value of each set of seeds, over those that have a step."""
    bands = []
    for number, seeds in enumerate(relations.seeds):
        for split in dict.fromkeys(split for place, split in curves if place in seeds.places):
            own = [curves.get((place, split), {}) for place in seeds.places]
            steps = sorted({step for curve in own for step in curve})
            values = [[curve[step] for curve in own if step in curve] for step in steps]
            summaries: dict[str, Callable[[list[float]], float]] = {
                "values": statistics.fmean,
                "low": min,
                "high": max,
                "counts": len,
            }
            bands.append(
                {"seeds": number, "split": split, "steps": steps}
                | {name: _short(map(summary, values)) for name, summary in summaries.items()}
            )
    return bands


def _short(values: Iterable[float]) -> list[float]:
    """Round values to six digits, which keeps the page small."""
    return [float(f"{value:.6g}") for value in values]
