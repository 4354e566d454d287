"""One HTML page about some runs. It loads nothing, and the only script that it may run is its own."""

import base64
import hashlib
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
from more_itertools import sliced

from trainer.runs import changes
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock, method_title
from trainer.runs.records import Record, is_measured, readable
from trainer.runs.reporting.console import number, printable
from trainer.runs.reporting.findings import Finding, Inspection
from trainer.runs.reporting.rollouts import Rollouts
from trainer.runs.reporting.tool_calls import without_checksums
from trainer.spec.secrets import redact

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 340, 190, 56, 22, 18
_MOST_POINTS = 200

Point = tuple[float, float]
ROLLOUT_BYTES = 8 * 10**6  # in a page, over all its runs
_SAMPLES = 8
_ALWAYS_SHOWN = ("completion_length", "entropy")
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")


@dataclass(frozen=True)
class Series:
    """One line of a chart: a metric on one split of one run. `run` is the run's place in the report."""

    run: int
    split: str
    points: Sequence[Point]


@dataclass(frozen=True)
class Chart:
    """A line chart in pixel coordinates. A tick is a position and its label."""

    title: str
    series: list[Series]  # in pixels
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]

    @classmethod
    def of(cls, title: str, series: Sequence[Series]) -> "Chart":
        """Lay out a chart from series whose points are (step, value)."""
        thinned = [_thinned(each.points) for each in series]
        xs, ys = zip(*(point for points in thinned for point in points), strict=True)
        across, up = _Axis(xs, LEFT, WIDTH - MARGIN), _Axis(ys, HEIGHT - BOTTOM, MARGIN)
        placed = [
            Series(each.run, each.split, [(across.place(x), up.place(y)) for x, y in points])
            for each, points in zip(series, thinned, strict=True)
        ]
        return cls(title, placed, across.ticks(least=1), up.ticks())


class _Axis:
    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        self._low, self._high, self._start, self._end = min(values), max(values), start, end
        if math.isclose(self._low, self._high):
            half = abs(self._low) / 2 or 1
            self._low, self._high = self._low - half, self._high + half

    def place(self, value: float) -> float:
        return round(
            self._start + (self._end - self._start) * (value - self._low) / (self._high - self._low), 1
        )

    def ticks(self, least: float = 0) -> list[tuple[float, str]]:
        """Return ticks at round values, at least `least` apart."""
        rough = max(least, (self._high - self._low) / 5)
        unit = 10 ** math.floor(math.log10(rough))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        values = (gap * n for n in range(math.ceil(self._low / gap), math.floor(self._high / gap) + 1))
        return [(self.place(value), number(float(value))) for value in values]


def _thinned(points: Sequence[Point]) -> list[Point]:
    """Shorten a long curve by averaging its points in windows of equal size."""
    size = math.ceil(len(points) / _MOST_POINTS)
    stretches = sliced(points, size)
    return [
        (statistics.fmean(x for x, _ in each), statistics.fmean(y for _, y in each)) for each in stretches
    ]


class RunView:
    """The data of one run, in the form that the report's template reads."""

    def __init__(
        self,
        name: str,
        run: RunDirectory,
        lock: Lock,
        stage: int = -1,
        steps: range | None = None,
        budget: int = ROLLOUT_BYTES,
    ) -> None:
        """`run` is the directory of the lock's `stage`. Its rollouts of `steps` get `budget` bytes."""
        self.name, self._run, self.lock, self.result = name, run, lock, run.result()
        self.records, self.stage, self._job = list(run.metrics), lock.stages[stage], lock.job
        for _ in lock.stages[stage:][1:]:
            self._job = self._job["first"]
        trained = [record["step"] for record in self.records if record["split"] == "train"]
        first, last = min(trained, default=0), max(trained, default=0)
        self._steps = (
            range(max(first, steps.start), min(last + 1, steps.stop)) if steps else range(first, last + 1)
        )
        self._budget = budget

    @property
    def method(self) -> str:
        """The stage's method, and the other stages if there are any."""
        chain = " \u2192 ".join(self.lock.titles())
        return method_title(self._job) + (f" (of {chain})" if self.lock.stages[1:] else "")

    @property
    def has_a_judge(self) -> bool:
        """Whether evaluation measures anything that training is not rewarded for."""
        return bool(self._splits and self._job.get("metrics"))

    @cached_property
    def rollouts(self) -> Rollouts:
        """The training rollouts that the page holds."""
        return Rollouts.read(self._run.train_samples, self._steps, self._budget)

    @cached_property
    def findings(self) -> list[Finding]:
        """What looks wrong with the run."""
        return Inspection(self._run, self.records, self._job, self.rollouts).findings()

    def browsed(self) -> Record:
        """Return the run's rollouts and findings in the form that the page's script reads."""
        groups, total, in_step = self.rollouts.kept, self.rollouts.total, self.rollouts.in_step
        kept, steps = sum(len(group["rollouts"]) for group in groups), {group["step"] for group in groups}
        left_out = f"This page has all {total:,} rollouts."
        if kept < total:
            left_out = (
                f"This page has {kept:,} of the {total:,} rollouts, from {len(steps):,} of the "
                f"{len(in_step):,} steps, with their best and worst. The findings look at the whole run. "
                "`rlk report --steps FIRST-LAST` gives more of some steps, and samples/train.jsonl has all."
            )
        if self.rollouts.dropped:
            left_out += f" Of all, {self.rollouts.dropped:,} were dropped: scored, but not trained on."
        return {
            "groups": groups,
            "inStep": {step: in_step[step] for step in steps},
            "leftOut": left_out,
            "findings": [asdict(each) | {"detail": _cell(each.detail)} for each in self.findings],
        }

    @cached_property
    def scores(self) -> dict[tuple[str, str], tuple[Any, Any]]:
        """The (before, after) scores by split and metric; for an unfinished run, first and latest."""
        found = {split: (self._at(split, 0), self._at(split, -1)) for split in self._splits}
        found |= {
            split: (own["before"] or {}, own["after"])
            for split, own in self.result.get("metrics", {}).items()
        }
        return {
            (split, name): (before.get(name), value)
            for split, (before, after) in found.items()
            for name, value in without_checksums(after).items()
            if name not in ("step", "split")
        }

    @cached_property
    def phases(self) -> dict[str, float]:
        """The mean seconds that a training step spent in each phase."""
        steps = [record for record in self.records if record["split"] == "train"]
        names = dict.fromkeys(name for record in steps for name in record if name.endswith("_seconds"))
        names = {name: None for name in names if "/" not in name}  # those are parts of another phase
        means = {
            name.removesuffix("_seconds"): statistics.fmean(each.get(name, 0) for each in steps)
            for name in names
        }
        whole = means.pop("step", 0)
        return means | {"other": max(0, whole - sum(means.values()))} if steps else {}

    @cached_property
    def samples(self) -> list[Record]:
        """The first few samples of the last evaluation, or else those of training that are no rollouts."""
        if not self._splits:
            return list(map(_shown, islice(self._run.train_samples, 0 if self.rollouts.total else _SAMPLES)))
        split = self._splits[0]
        earlier = iter(self._run.predictions(split, self._at(split, 0)["step"]))
        rows = []
        for sample in islice(self._run.predictions(split, self._last_step), _SAMPLES):
            before, row = next(earlier, {}), _shown(sample)
            if "completion" in row:
                first = {
                    "prompt": row.pop("prompt"),
                    "before": before.get("completion"),
                    "after": row.pop("completion"),
                }
                row = first | row
            rows.append(row)
        return rows

    @cached_property
    def pictures(self) -> dict[str, str]:
        """The images of the last evaluation as base64 PNG, by name."""
        found = sorted(self._run.samples.glob(f"*-{self._last_step:06d}.png")) if self._splits else []
        return {file.stem: base64.b64encode(file.read_bytes()).decode() for file in found}

    @property
    def _splits(self) -> list[str]:
        return list(dict.fromkeys(record["split"] for record in self.records if record["split"] != "train"))

    @property
    def _last_step(self) -> int:
        step: int | None = self.result.get("exported_step")
        return self._at(self._splits[0], -1)["step"] if step is None else step

    def _at(self, split: str, place: int) -> Record:
        return [record for record in self.records if record["split"] == split][place]


def _shown(sample: Record) -> Record:
    """Return a sample's readable columns, without the `tool_calls` that its `messages` repeat."""
    return {name: value for name, value in readable(sample).items() if name != "tool_calls"}


def _charts(runs: Sequence[RunView]) -> tuple[list[Chart], list[Chart]]:
    """Return the charts of the headline metrics and evaluations, and then the other charts."""
    points: dict[str, dict[tuple[int, str], list[Point]]] = {}
    for place, run in enumerate(runs):
        for record in run.records:
            for name, value in without_checksums(record).items():
                if name != "step" and isinstance(value, int | float):
                    points.setdefault(name, {}).setdefault((place, record["split"]), []).append(
                        (record["step"], value)
                    )
    made = {
        name: Chart.of(name, [Series(*key, own) for key, own in lines.items()])
        for name, lines in points.items()
    }
    headline = [name for run in runs for each in run.findings for name in each.metrics]
    headline += [name for run in runs for name in run.stage.headline]
    rewards = [name for name in made if name.startswith("rewards/") and not name.endswith("/std")]
    scores = (name for run in runs for _, name in islice(run.scores, 2))
    leading = [
        made.pop(name)
        for name in dict.fromkeys([*headline, *rewards, *scores, *_ALWAYS_SHOWN])
        if name in made
    ]
    return leading, sorted(made.values(), key=lambda chart: is_measured(chart.title))


def _differences(runs: Sequence[RunView]) -> dict[str, list[Any]]:
    """Return each run's value for every setting, input and fact of the environment on which they differ."""

    def facts(lock: Lock) -> dict[str, Any]:
        environments = list(lock.stages[-1].environments.values())
        latest = environments[-1].model_dump(exclude={"settings"}) if environments else {}
        return changes.identity(lock.job, lock.inputs) | dict(changes.flatten(latest, "environment"))

    known = [facts(run.lock) for run in runs]
    rows = {name: [each.get(name) for each in known] for own in known for name in own}
    return {
        name: list(map(changes.shown, row))
        for name, row in sorted(rows.items())
        if any(value != row[0] for value in row)
    }


def _cell(value: Any) -> str:
    if isinstance(value, list | dict):
        value = json.dumps(
            json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.3g}")),
            ensure_ascii=False,
        )
    return printable(redact(number(value))).encode(errors="backslashreplace").decode()


def page(runs: Sequence[RunView]) -> str:
    """Render the HTML report of some runs."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["cell"] = _cell
    leading, others = _charts(runs)
    script = Path(__file__).with_suffix(".js").read_text("utf-8")
    return environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8")).render(
        runs=runs,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        browsed=[run.browsed() for run in runs] if any(run.rollouts.total for run in runs) else None,
        colour=lambda place: _COLOURS[place % len(_COLOURS)],
        leading=leading,
        others=others,
        frame={"WIDTH": WIDTH, "HEIGHT": HEIGHT, "LEFT": LEFT, "MARGIN": MARGIN},
        scores=list(dict.fromkeys(key for run in runs for key in run.scores)),
        phases=list(dict.fromkeys(name for run in runs for name in run.phases)),
        slowest=max(sum(run.phases.values()) for run in runs) or 1,
        differences=_differences(runs),
    )
