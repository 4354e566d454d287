"""Look through a run for the usual ways in which RL goes wrong, and collect the rollouts that show each."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from more_itertools import flatten, map_reduce

from trainer.runs.directory import RunDirectory
from trainer.runs.records import Record
from trainer.runs.reporting.console import number
from trainer.runs.reporting.rollouts import LEAST_ROLLOUTS, Group, Tally
from trainer.runs.reporting.sources import metric_of, records_of, sources_of
from trainer.runs.reporting.transcripts import agents_columns, shown

_SHOWN = 8
_LEAST_STEPS = 6
_COLLAPSE = 0.3  # of the value at the start
# Of these kinds of metric, a higher value is not a better one.
_LOWER_IS_BETTER, _NEITHER = {"ter", "perplexity"}, {"kl", "length", "diversity"}


@dataclass(frozen=True)
class Finding:
    """Something that looks wrong: what it is, the figures that say so, and the rollouts that show it."""

    title: str
    detail: str
    metrics: tuple[str, ...]  # whose curves show it
    evidence: list[Record]  # groups, as `shown` gives them
    source: str | None = None  # of a mixture, if it concerns that one alone

    @property
    def heading(self) -> str:
        """Its title, with its source if it has one."""
        return self.title if self.source is None else f"{self.title} in the source {self.source}"


@dataclass(frozen=True)
class _Trend:
    """A training metric's means over the first and the last fifth of the steps."""

    early: float
    late: float
    is_clear: bool  # whether they are more than two standard errors apart

    @property
    def has_collapsed(self) -> bool:
        """Whether it has fallen far below its start."""
        return self.late < _COLLAPSE * self.early

    def __str__(self) -> str:
        return f"from {number(self.early)} to {number(self.late)}"


class Inspection:
    """A search for what is wrong with one stage of a run, in its records, its job and its rollouts.

    Each source of a mixture is inspected by itself, since the others' rewards and lengths would hide its own.
    """

    def __init__(
        self,
        run: RunDirectory,
        records: Sequence[Record],
        job: Mapping[str, Any],
        tallies: Mapping[str | None, Tally],
    ) -> None:
        self._steps, self._tallies = [each for each in records if each["split"] == "train"], tallies
        self._sources = {
            source: _SourceInspection(run, records_of(job, source, records), _job_of(job, source), tally)
            for source, tally in tallies.items()
        }

    def findings(self) -> list[Finding]:
        """Return each source's findings with the gravest first, and then that of the entropy."""
        found = [
            replace(each, source=source, metrics=tuple(metric_of(source, name) for name in each.metrics))
            for source, inspection in self._sources.items()
            for each in inspection.findings()
        ]
        return [*found, *self._entropy_collapse()] if self._tallies else []

    @property
    def has_enough_steps(self) -> bool:
        """Whether the run is long enough for every check, so that having no finding means something."""
        return all(each.has_enough_steps for each in self._sources.values())

    @property
    def unjudged(self) -> list[str | None]:
        """The sources of which no two evaluations have measured what training is not rewarded for."""
        return [source for source, each in self._sources.items() if not each.has_a_judge]

    def _entropy_collapse(self) -> Iterator[Finding]:
        """Yield a finding if the entropy, which is logged for all sources as one, has fallen far."""
        if (entropy := _trend(self._steps, "entropy")) and entropy.has_collapsed:
            evidence = _then_and_now(
                list(self._tallies.values()), lambda group: len({each["completion"] for each in group})
            )
            detail = f"A token's entropy went {entropy} nats, so the model has little left to try."
            yield Finding("The entropy has collapsed", detail, ("entropy",), evidence)


class _SourceInspection:
    """The checks of one source, or of a job that has no mixture."""

    def __init__(
        self, run: RunDirectory, records: Sequence[Record], job: Mapping[str, Any], rollouts: Tally
    ) -> None:
        self._run, self._job, self._rollouts = run, job, rollouts
        self._by_split = dict(map_reduce(records, lambda each: each["split"]))
        self._steps = self._by_split.pop("train", [])
        self._latest = list(flatten(rollouts.latest))

    def findings(self) -> list[Finding]:
        """Return the findings, with the gravest first."""
        checks = (self._gaming, self._agent, self._repetition, self._length_collapse, self._constant_rewards)
        return [finding for check in checks for finding in check()]

    @property
    def has_enough_steps(self) -> bool:
        """Whether it has the steps and the rollouts that every check needs."""
        return len(self._steps) >= _LEAST_STEPS and len(self._latest) >= LEAST_ROLLOUTS

    @property
    def has_a_judge(self) -> bool:
        """Whether two evaluations have measured something that training is not rewarded for."""
        return any(
            records[1:] and set(self._judges(split)) - {"reward"} for split, records in self._by_split.items()
        )

    def _gaming(self) -> Iterator[Finding]:
        """Yield the signs that the training reward has risen at the cost of a metric or of another reward."""
        reward = _trend(self._steps, "reward")
        if not (reward and reward.is_clear and reward.late > reward.early):
            return
        rise = f"The training reward rose {reward}"
        falls = (self._fall(split, name, rise) for split in self._by_split for name in self._judges(split))
        if finding := next(filter(None, falls), None):
            yield finding
            return
        for name in self._rollouts.spreads:
            part = _trend(self._steps, f"rewards/{name}")
            if (
                part
                and part.is_clear
                and _sign(self._job, name) * (part.early - part.late) > abs(part.early) / 5
            ):
                scored = [each for each in self._latest if each["rewards"].get(name) is not None]
                scored.sort(
                    key=lambda each: (_sign(self._job, name) * each["rewards"][name], -each["reward"])
                )
                detail = f"{rise}, while its part `{name}` went {part}. The other rewards pay for that loss."
                yield Finding("One reward is being traded away", detail, (f"rewards/{name}",), _alone(scored))

    def _judges(self, split: str) -> list[str]:
        """Return the metrics of a split for which higher or lower is better, with the reward last."""
        last = self._by_split[split][-1]
        return [name for name in (*judges(self._job, last), "reward") if last.get(name) is not None]

    def _fall(self, split: str, name: str, rise: str) -> Finding | None:
        """Compare the last evaluation with the best one, row by row where the rows have their own values."""
        kind, records = _kinds(self._job).get(name), self._by_split[split]
        sign, last = -1 if kind in _LOWER_IS_BETTER else 1, records[-1]
        best = max(
            (each for each in records if each.get(name) is not None), key=lambda each: sign * each[name]
        )
        loss = sign * (best[name] - last[name])
        # RL always raises the perplexity somewhat.
        if loss <= abs(best[name]) * (1 if kind == "perplexity" else 0.05):
            return None
        pairs = list(
            zip(*(self._run.predictions(split, each["step"]) for each in (best, last)), strict=False)
        )

        def fall_in(pair: Sequence[Record]) -> float | None:
            before, after = (
                (each if name == "reward" else each.get("metrics", {})).get(name) for each in pair
            )
            return None if before is None or after is None else sign * (before - after)

        falls = [fall for fall in map(fall_in, pairs) if fall is not None]
        # Three standard errors, since the best of several evaluations is also a lucky one.
        noise = 3 * _standard_error(falls) if falls[1:] else abs(best[name]) / 5
        if loss <= noise and kind != "perplexity":
            return None
        pairs.sort(key=lambda pair: (-(fall_in(pair) or 0), -(pair[1].get("reward") or 0)))
        paid = [pair for pair in pairs if (pair[1].get("reward") or 0) >= (pair[0].get("reward") or 0)]
        labels = [f"{split} at step {each['step']}" for each in (best, last)]
        detail = (
            f"{rise}, while `{name}` on {split} got worse: from {number(best[name])} at step {best['step']} "
            f"to {number(last[name])} at step {last['step']}."
        )
        if name == "reward":
            title, paid = "The reward does not carry over to held-out rows", pairs
        else:
            title = "The reward is probably being gamed"
            detail += " This takes a higher value to be better." * (kind == "python")
        return Finding(
            title, detail, ("reward", name), [shown(pair, labels) for pair in (paid or pairs)[:_SHOWN]]
        )

    def _agent(self) -> Iterator[Finding]:
        """Yield a finding if many of the last rollouts ended without their agent having returned."""
        failed = [each for each in self._latest if agents_columns(each).get("status", "ok") != "ok"]
        if len(failed) > 0.2 * len(self._latest):
            counts = Counter(each["status"] for each in failed).most_common()
            causes = ", ".join(f"`{status}` in {count}" for status, count in counts)
            detail = f"Of the last {len(self._latest)} rollouts, the status is {causes}."
            metrics = tuple(f"agent/{status}_frequency" for status, _ in counts)
            yield Finding("The agent often fails", detail, metrics, _alone(failed))

    def _repetition(self) -> Iterator[Finding]:
        """Yield a finding if the last rollouts are mostly one text, or mostly loop."""
        if len(self._latest) < LEAST_ROLLOUTS:
            return
        text, times = Counter(each["completion"] for each in self._latest).most_common(1)[0]
        same = {str(each["prompt"]): each for each in self._latest if each["completion"] == text}
        # A task may have only two right answers, so half of all is not yet suspect.
        if times > 0.7 * len(self._latest) and len(same) > 2:
            detail = (
                f"{times} of the last {len(self._latest)} rollouts are the same text, for {len(same)} "
                "different prompts."
            )
            yield Finding("One text is repeated", detail, (), _alone(list(same.values())))
            return
        looping = [each for each in self._latest if _loops(each)]
        share, before = (
            len(looping) / len(self._latest),
            statistics.fmean(map(_loops, flatten(self._rollouts.earliest))),
        )
        if share > max(0.3, 2 * before):
            detail = (
                f"{share:.0%} of the last rollouts say a few words over and over; at first {before:.0%} did."
            )
            yield Finding("Rollouts repeat themselves", detail, (), _alone(looping))

    def _length_collapse(self) -> Iterator[Finding]:
        """Yield a finding if the length has fallen far below its start."""
        if (length := _trend(self._steps, "completion_length")) and length.has_collapsed:
            evidence = _then_and_now(
                [self._rollouts], lambda group: statistics.fmean(len(each["completion"]) for each in group)
            )
            detail = f"The mean completion went {length} tokens."
            yield Finding("The length has collapsed", detail, ("completion_length",), evidence)

    def _constant_rewards(self) -> Iterator[Finding]:
        """Yield a finding for each reward that never tells the rollouts of one prompt apart."""
        rollouts = self._rollouts
        if rollouts.total < LEAST_ROLLOUTS:
            return
        evidence = [shown(group) for group in rollouts.latest[-_SHOWN:]]
        if rollouts.spreads and all(each.low == each.high == 0 for each in rollouts.spreads.values()):
            names = " and ".join(f"`{name}`" for name in rollouts.spreads)
            detail = (
                f"None of the {rollouts.total:,} rollouts has got anything but 0 from {names}, so there is "
                "nothing to learn from. Check the reward, or begin with easier rows."
            )
            yield Finding("The task is never solved", detail, ("reward",), evidence)
            return
        for name in self._latest[0].get("rewards", ()):
            if (spread := rollouts.spreads.get(name)) is None:
                detail = f"`{name}` has returned None for all {rollouts.total:,} rollouts."
            elif spread.low == spread.high:
                detail = f"`{name}` is {number(spread.low)} for every rollout that it has scored."
            elif rollouts.largest_group > 1 and not spread.varies_in_a_group:
                detail = f"`{name}` differs between prompts, but never between the rollouts of one."
            else:
                continue
            yield Finding(
                "A reward never varies", f"{detail} So it teaches nothing.", (f"rewards/{name}",), evidence
            )


def judges(job: Mapping[str, Any], logged: Iterable[str]) -> list[str]:
    """Return a locked job's metrics for which higher or lower is better, and each pass@k that is logged."""
    names = [name for name, kind in _kinds(job).items() if kind not in _NEITHER]
    return names + [name for name in logged if name.startswith("pass@") and not name.endswith("/se")]


def _trend(steps: Sequence[Record], name: str) -> _Trend | None:
    values = [each[name] for each in steps if each.get(name) is not None]
    if len(values) < _LEAST_STEPS:
        return None
    size = max(3, len(values) // 5)
    early, late = statistics.fmean(values[:size]), statistics.fmean(values[-size:])
    noise = math.hypot(_standard_error(values[:size]), _standard_error(values[-size:]))
    return _Trend(early, late, abs(late - early) > 2 * noise)


def _then_and_now(tallies: Sequence[Tally], key: Callable[[Group], float]) -> list[Record]:
    """Return the late groups that are lowest by `key`, and two typical early ones."""
    early = sorted(flatten(each.earliest for each in tallies), key=key)
    late = sorted(flatten(each.latest for each in tallies), key=key)
    return [shown(group) for group in (*late[: _SHOWN - 2], *early[len(early) // 2 :][:2])]


def _job_of(job: Mapping[str, Any], source: str | None) -> Mapping[str, Any]:
    """Return a locked job with a source's own rewards, if that has any."""
    own = sources_of(job).get(source or "", {}).get("rewards")
    return job if own is None else {**job, "rewards": own}


def _named(entries: Sequence[Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    """Return a locked job's rewards or metrics by the names that they are logged under."""
    return {each["name"] or each.get("function", each["type"]).rpartition(":")[2]: each for each in entries}


def _kinds(job: Mapping[str, Any]) -> dict[str, str]:
    return {name: each["type"] for name, each in _named(job.get("metrics", ())).items()}


def _sign(job: Mapping[str, Any], reward: str) -> float:
    """Return 1 if more of a reward is better, -1 if it has a negative weight, and 0 if it has none."""
    weight = _named(job.get("rewards", ())).get(reward, {}).get("weight", 1)
    return math.copysign(1, weight) if weight else 0


def _standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values))


def _loops(sample: Record) -> bool:
    """Say whether most of a text's runs of three words have come before in it."""
    words = sample["completion"].split()
    triples = list(zip(words, words[1:], words[2:], strict=False))
    return len(triples) >= 8 and len(set(triples)) < len(triples) / 2


def _alone(samples: Sequence[Record]) -> list[Record]:
    return [shown([each]) for each in samples[:_SHOWN]]
