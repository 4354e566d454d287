"""Compare two runs by their locks: settings, environment, and the first metric that differs.

The outcome is put into words for a terminal, a pull request and a CI system.
"""

import html
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any
from xml.etree import ElementTree

from trainer.runs import changes
from trainer.runs.changes import Change
from trainer.runs.lock import OF_THE_RANKS, Lock, Results, is_in_every_curve, value_at
from trainer.runs.records import STAGE_CHECKSUM, STAGES_OF_A_STEP, Record
from trainer.runs.reporting.console import printable
from trainer.runs.reporting.tool_calls import first_other_answer, without_checksums
from trainer.spec.fields import OnResume, changeable
from trainer.spec.job import Job

TOLERANCE = 0.2
WINDOW = 10
# What a replay's verdict adds, by whether the runs match.
_REPLAYED = {
    True: "replayed: this proves the trainer, and not the tools, environments, agents, judges or other "
    "recorded rewards. None of those was called; their answers came from the journal",
    False: "replayed: the tools, environments, agents, judges and other recorded rewards were not called; "
    "their answers came from the journal",
}


@dataclass(frozen=True)
class Drift:
    """A place at which two runs disagree, with the value in each."""

    where: str
    metric: str
    expected: object
    found: object

    def __str__(self) -> str:
        return f"{self.where}, {self.metric}: expected {self.expected}, found {self.found}"


@dataclass
class OtherAnswer:
    """The first tool that gave two runs different results for the same calls."""

    stage: int
    step: int
    split: str
    turn: int
    tool: str
    call: str | None = None  # the first such call and both its results, where the runs' samples are at hand

    def __str__(self) -> str:
        place = f"step {self.step} ({self.split})" + (f", turn {self.turn}" if self.turn else "")
        return f"the tool '{self.tool}' was the first to answer differently, at {place}"


@dataclass
class OtherStage:
    """The first step at which two exact runs differ, and the first stage of it that does."""

    method: str
    step: int
    stage: str

    def __str__(self) -> str:
        return f"training first differs at step {self.step} of {self.method}, in the {self.stage}"


@dataclass
class Comparison:
    """How two runs differ in inputs, settings and environment, and where their results first do."""

    inputs: list[Change]
    settings: list[Change]
    environment: list[Change]
    notes: list[Change]  # differences that cannot change a result
    steps: int
    tolerance: float | None = None  # None where bits are compared
    drift: Drift | None = None
    first_rounding: Drift | None = field(default=None)
    tool: OtherAnswer | None = None
    stage: OtherStage | None = None
    replayed: bool = False  # whether one of the runs took its answers from a journal
    stopped: str | None = None  # the request that a replay found no answer to

    @property
    def matches(self) -> bool:
        """Whether the results agree."""
        return self.drift is None and self.stopped is None

    @property
    def check(self) -> str:
        """A phrase that says how the results were compared: exactly, or within a tolerance."""
        if self.tolerance is None:
            return "bit for bit"
        return (
            "within a tolerance, since the environment differs: each headline metric, averaged over "
            f"{WINDOW} steps, may be off by {self.tolerance:.0%} of the largest value that it reached"
        )


def changed_inputs(expected: Lock, hashes: dict[str, str]) -> list[Change]:
    """Return the inputs whose hashes differ from those in the lock `expected`."""
    before, after = (
        {name: f"sha256:{value}" for name, value in side.items()} for side in (expected.inputs, hashes)
    )
    return changes.between(before, after)


def compare(
    expected: Lock, found: Lock, steps: int | None = None, tolerance: float = TOLERANCE
) -> Comparison:
    """Compare two runs bit for bit, or within `tolerance` if only their environments differ.

    For exact runs, the number of ranks is no part of the environment. With `steps`, the last stage is
    compared only that far, and its exported weights are not compared.
    """
    inputs = changed_inputs(expected, found.inputs)
    differences = changes.between(*(changes.identity(lock.job, lock.inputs) for lock in (expected, found)))
    differences = [change for change in differences if change.name not in {item.name for item in inputs}]
    declared = changeable(Job) | expected.changeable | found.changeable

    def with_effect(*effects: OnResume | None) -> list[Change]:
        return [change for change in differences if change.effect(declared) in effects]

    # A precision that was settled differently is the machine's doing; one that was asked for is the job's.
    machines = ("train.precision",) if _both_left_to_auto(expected, found) else ()
    environment = changes.between(_environment(expected, steps), _environment(found, steps))
    of_the_ranks = []
    if all(value_at(lock.job, "train.exact") for lock in (expected, found)):
        of_the_ranks = [change for change in environment if OF_THE_RANKS.fullmatch(change.name)]
    environment = [change for change in environment if change not in of_the_ranks] + with_effect("rounding")
    comparison = Comparison(
        inputs=inputs,
        settings=[change for change in with_effect(None, "length") if not change.is_among(machines)],
        environment=environment,
        notes=of_the_ranks
        + with_effect("harmless")
        + changes.between(
            *(lock.origin.model_dump(exclude={"sources", "sizes", "typed"}) for lock in (expected, found))
        ),
        steps=steps or expected.stages[-1].step,
        replayed=bool(expected.replay or found.replay),
    )
    comparison.drift = _first_drift(expected, found, steps, None)
    comparison.tool = _first_other_answer(expected, found, steps)
    comparison.stage = _first_other_stage(expected, found, steps)
    # A tolerance excuses rounding on another machine. It never excuses another job.
    if comparison.drift and environment and not inputs and not comparison.settings:
        comparison.tolerance, comparison.first_rounding = tolerance, comparison.drift
        comparison.drift = _first_drift(expected, found, steps, tolerance)
    return comparison


def stopped_replay(cause: str) -> Comparison:
    """Return the outcome of a replay that has made a request which its run did not make."""
    return Comparison([], [], [], [], steps=0, replayed=True, stopped=cause)


def _records_of_both(expected: Lock, found: Lock, steps: int | None) -> Iterator[tuple[int, Record, Record]]:
    """Yield each compared record with its stage's number, and the other run's or an empty one."""
    for stage, (ours, theirs) in enumerate(zip(expected.stages, found.stages, strict=False)):
        others = {(record["split"], record["step"]): record for record in theirs.curve}
        for record in ours.curve:
            if steps is None or record["step"] <= steps or ours is not expected.stages[-1]:
                yield stage, record, others.get((record["split"], record["step"]), {})


def _first_other_answer(expected: Lock, found: Lock, steps: int | None) -> OtherAnswer | None:
    for stage, ours, theirs in _records_of_both(expected, found, steps):
        if answer := first_other_answer(ours, theirs):
            return OtherAnswer(stage, ours["step"], ours["split"], *answer)
    return None


def _first_other_stage(expected: Lock, found: Lock, steps: int | None) -> OtherStage | None:
    for number, ours, theirs in _records_of_both(expected, found, steps):
        for stage in STAGES_OF_A_STEP:
            if (name := STAGE_CHECKSUM + stage) in ours and theirs.get(name, ours[name]) != ours[name]:
                return OtherStage(expected.titles()[number], ours["step"], stage)
    return None


def _both_left_to_auto(*locks: Lock) -> bool:
    return all(lock.asked.get("train.precision") == "auto" for lock in locks)


def _environment(lock: Lock, steps: int | None) -> dict[str, object]:
    """Return each fact of a run's environment by name; for one that changed, all its values in turn."""
    facts: dict[str, object] = {}
    for number, stage in enumerate(lock.stages):
        is_last = number == len(lock.stages) - 1
        history: dict[str, list[tuple[int, object]]] = {}
        for start, environment in sorted(stage.environments.items()):
            if not (is_last and steps and start >= steps):
                for name, value in changes.flatten(environment.model_dump()):
                    if name not in history or history[name][-1][1] != value:
                        history.setdefault(name, []).append((start, value))
        for name, values in history.items():
            moved = ", ".join(f"{value} from step {start}" for start, value in values)
            facts[name if is_last else f"{lock.titles()[number]}: {name}"] = (
                values[0][1] if len(values) == 1 else moved
            )
    return facts


def _first_drift(expected: Lock, found: Lock, steps: int | None, tolerance: float | None) -> Drift | None:
    if (ours := [stage.method for stage in expected.stages]) != (
        theirs := [stage.method for stage in found.stages]
    ):
        return Drift("the run", "stages", ours, theirs)
    for before, after, title in zip(expected.stages, found.stages, expected.titles(), strict=True):
        is_last = before is expected.stages[-1]
        drifts = _drifts(before, after, steps if is_last else None, tolerance)
        if drift := next(drifts, None):
            where = drift.where if is_last else f"stage {title}, {drift.where}"
            return Drift(where, drift.metric, drift.expected, drift.found)
    return None


def _drifts(expected: Results, found: Results, steps: int | None, tolerance: float | None) -> Iterator[Drift]:
    """Yield the places at which two runs of a stage disagree, in the order of their steps."""
    theirs = {(record["split"], record["step"]): record for record in found.curve}
    ours = [record for record in expected.curve if steps is None or record["step"] <= steps]
    scales = {
        name: max((abs(r.get(name) or 0) for r in expected.curve), default=0) for name in expected.headline
    }
    builds = {each.software.get("rlk") for stage in (expected, found) for each in stage.environments.values()}
    # This watches the engine and feeds into no result, and releases have defined it differently.
    ignored = {"sampler_gap"} if len(builds) > 1 else set()
    seen = {record["step"] for record in ours if record["split"] == "train"}
    for step in range(min(expected.environments, default=0) + 1, (steps or expected.step) + 1):
        if step not in seen and is_in_every_curve(step):
            has = "present" if ("train", step) in theirs else "missing"
            yield Drift(f"step {step} (train)", "the step", "missing", has)
    window: list[tuple[Record, Record]] = []
    for record in ours:
        where, other = (
            f"step {record['step']} ({record['split']})",
            theirs.get((record["split"], record["step"])),
        )
        if other is None:
            # How often a run evaluates is its own affair.
            if record["split"] == "train" and is_in_every_curve(record["step"]):
                yield Drift(where, "the step", "present", "missing")
        elif tolerance is None:
            # A metric that only one side logs comes from another release, and says nothing of the result.
            names = dict.fromkeys([*without_checksums(record), *record])  # a checksum says least, so is last
            shared = (name for name in names if name in other and name not in ignored)
            yield from (
                Drift(where, name, record[name], other[name])
                for name in shared
                if record[name] != other[name]
            )
        else:
            if record["split"] == "train":
                window = [*window[1 - WINDOW :], (record, other)]
            pairs = window if record["split"] == "train" else [(record, other)]
            for name, scale in scales.items():
                means = [statistics.fmean(pair[side].get(name) or 0 for pair in pairs) for side in (0, 1)]
                # Early windows are short and so noisier; they get the room that the square-root law asks for.
                room = tolerance * scale * ((WINDOW / len(pairs)) ** 0.5 if record["split"] == "train" else 1)
                if abs(means[0] - means[1]) > room:
                    yield Drift(where, name, f"{means[0]:.4g} ± {room:.2g}", f"{means[1]:.4g}")
    if steps is None and expected.step != found.step:
        yield Drift("the end", "steps", expected.step, found.step)
    if steps is None and tolerance is None and expected.weights_sha256 != found.weights_sha256:
        yield Drift("the end", "weights_sha256", expected.weights_sha256, found.weights_sha256)


def _headline(comparison: Comparison) -> str:
    if comparison.matches:
        return f"match: {comparison.steps} steps agree {comparison.check}"
    if comparison.stopped:
        return f"differs: {comparison.stopped}"
    return f"differs: first at {comparison.drift}; compared {comparison.check}"


def _sections(comparison: Comparison) -> dict[str, list[Change]]:
    sections = {
        "changed inputs": comparison.inputs,
        "changed settings": comparison.settings,
        "changed environment": comparison.environment,
        "other differences": comparison.notes,
    }
    return {title: own for title, own in sections.items() if own}


def _details(comparison: Comparison) -> list[str]:
    lines = [f"the bits first differ at {comparison.first_rounding}"] if comparison.first_rounding else []
    lines += [str(comparison.stage)] if comparison.stage else []
    if tool := comparison.tool:
        lines += [str(tool), *([f"  {tool.call}"] if tool.call else [])]
    for title, own in _sections(comparison).items():
        lines += [f"{title}:", *(f"  {change}" for change in own)]
    has_a_cause = comparison.inputs or comparison.settings or comparison.environment or comparison.tool
    if comparison.replayed:
        lines.append(_REPLAYED[comparison.matches])
    elif not comparison.matches and not has_a_cause:
        lines.append(
            "the job and the environment are the same; does a reward read the clock, a service or a file?"
            " `rlk rerun --verify --replay` checks the trainer without them"
        )
    return lines


def as_text(comparison: Comparison) -> str:
    """Format a comparison for a terminal: the verdict, then the differences."""
    return printable("\n".join([_headline(comparison), *_details(comparison)]))


def as_record(comparison: Comparison) -> dict[str, Any]:
    """Convert a comparison to the dictionary that `rlk compare --json` prints."""
    return {"matches": comparison.matches, "check": comparison.check} | asdict(comparison)


def as_markdown(comparison: Comparison) -> str:
    """Format a comparison as Markdown, for a pull request or a CI summary."""
    # Inside <pre>, a setting's text is neither Markdown nor HTML.
    title = "the runs match" if comparison.matches else "the runs differ"
    return f"### rlk: {title}\n\n<pre>\n{html.escape(as_text(comparison), quote=False)}\n</pre>\n\n"


def as_junit(comparison: Comparison) -> str:
    """Format a comparison as JUnit XML with one test case."""
    suite = ElementTree.Element("testsuite", name="rlk", tests="1", failures=str(int(not comparison.matches)))
    case = ElementTree.SubElement(suite, "testcase", classname="rlk", name="the runs match")
    if not comparison.matches:
        ElementTree.SubElement(case, "failure", message=printable(_headline(comparison))).text = as_text(
            comparison
        )
    ElementTree.SubElement(case, "system-out").text = as_text(comparison)
    return ElementTree.tostring(suite, encoding="unicode", xml_declaration=False) + "\n"
