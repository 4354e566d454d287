"""All that a report says of one run."""

import base64
import statistics
from functools import cached_property
from itertools import islice
from typing import Any

from more_itertools import unique_everseen

from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock, method_title
from trainer.runs.records import Record
from trainer.runs.reporting.console import LOG, finite
from trainer.runs.reporting.evaluations import Evaluations
from trainer.runs.reporting.findings import Finding, Inspection, judges
from trainer.runs.reporting.rollouts import Rollouts
from trainer.runs.reporting.sources import metric_of, source_of_split, sources_of
from trainer.runs.reporting.tool_calls import without_checksums
from trainer.runs.reporting.transcripts import shown, shown_columns

ROLLOUT_BYTES = 8 * 10**6  # in a page, over all its runs
_EVALUATIONS_SHARE = 0.25  # of those bytes
_SAMPLES = 8


class RunView:
    """The data of one stage of a run, in the form that the report's template and script read."""

    def __init__(
        self,
        root: RunDirectory,
        lock: Lock,
        stage: int = -1,
        steps: range | None = None,
        budget: int = ROLLOUT_BYTES,
    ) -> None:
        """The page holds up to `budget` bytes of the rollouts of `steps`, which are by default all."""
        stage %= len(lock.stages)
        self.root, self.lock, self.stage, self.job = root, lock, lock.stages[stage], lock.job
        later = lock.stages[stage + 1 :]
        self.run = root.earlier_stage(stage, self.stage.method) if later else root
        self.prefix = "first." * len(later)  # of this stage's settings in the lock
        for _ in later:
            self.job = self.job["first"]
        self.sources = list(sources_of(self.job))
        self.result, self.records = self.run.result(), list(self.run.metrics)
        if self.result.get("status") != "succeeded":  # how a run has ended is noted at its root alone
            self.result |= {key: value for key, value in root.result().items() if key in ("status", "error")}
        self.first_step = min(self.stage.environments, default=0)  # above 0 in a branch
        self.training = {each["step"]: each for each in self.records if each["split"] == "train"}
        self._steps, self._budget = steps or range(self.last_step + 1), budget

    @property
    def last_step(self) -> int:
        """The last step that has a record."""
        return max((each["step"] for each in self.records), default=self.first_step)

    @property
    def splits(self) -> list[str]:
        """The names of the splits that have been evaluated."""
        return list(dict.fromkeys(record["split"] for record in self.records if record["split"] != "train"))

    @property
    def method(self) -> str:
        """The stage's method, and the other stages if there are any."""
        chain = " \u2192 ".join(self.lock.titles())
        return method_title(self.job) + (f" (of {chain})" if self.lock.stages[1:] else "")

    @property
    def logs(self) -> list[str]:
        """The paths of the logs that say why a run has failed, as far as they exist."""
        return [str(path) for path in (self.root.logs / LOG, self.root.rank_log(0)) if path.exists()]

    @cached_property
    def rollouts(self) -> Rollouts:
        """The training rollouts that the page holds."""
        first, last = min(self.training, default=0), max(self.training, default=0)
        steps = range(max(first, self._steps.start), min(last + 1, self._steps.stop))
        budget = self._budget * (1 - _EVALUATIONS_SHARE * bool(self.splits))
        return Rollouts.read(self.run.train_samples, steps, int(budget), self.training, bool(self.sources))

    @cached_property
    def evaluations(self) -> Evaluations:
        """The evaluations' rollouts that the page holds, with every prompt that it shows elsewhere."""
        steps = {split: [n for n in self._evaluated(split) if n in self._steps] for split in self.splits}
        elsewhere = [*self.samples, *(group for each in self.findings for group in each.evidence)]
        return Evaluations.read(
            self.run,
            steps,
            self._samples_per_row,
            int(self._budget * _EVALUATIONS_SHARE),
            {group["key"] for group in elsewhere if "key" in group},
        )

    @cached_property
    def findings(self) -> list[Finding]:
        """What looks wrong with the run."""
        return self._inspection.findings()

    @property
    def verdict(self) -> str | None:
        """What it means that a run with rollouts has no finding. Only a finished run gets an all-clear."""
        if self.findings or not self.rollouts.total:
            return None
        if not self._inspection.has_enough_steps:
            return "too few steps to judge."
        if self.result.get("status") != "succeeded":
            return f"not finished, so not judged. The checks found nothing up to step {self.last_step}."
        unjudged = self._inspection.unjudged
        which = f" of {', '.join(map(str, unjudged))}" if self.sources else ""
        caveat = f" With no held-out metric beside the rewards{which}, a gamed reward may go unseen."
        return "none of the usual failures." + caveat * bool(unjudged)

    def browsed(self) -> Record:
        """Return the run's rollouts in the form that the page's script reads."""
        steps = {group["step"] for group in self.rollouts.kept}
        return {
            "groups": [*self.rollouts.kept, *self.evaluations.kept],
            "inStep": {step: self.rollouts.in_step[step] for step in steps},
            # By source, and under "" for all of them. The page needs it only where groups were dropped.
            "rewardInStep": {
                step: {
                    source or "": finite(self.training.get(step, {}).get(metric_of(source, "reward")))
                    for source in (None, *self.sources)
                }
                for step in {group["step"] for group in self.rollouts.kept if group["dropped"]}
            },
            "leftOut": self._left_out(),
        }

    @cached_property
    def scores(self) -> dict[tuple[str, str], dict[int, Any]]:
        """Each split's and metric's value by step, at the first evaluation and at the exported or last."""
        found: dict[tuple[str, str], dict[int, Any]] = {}
        for split in dict.fromkeys([*self.splits, *self.result.get("metrics", ())]):
            for step, record in self._before_and_after(split).items():
                for name, value in without_checksums(record).items():
                    if name not in ("step", "split"):
                        found.setdefault((split, name), {})[step] = value
        return found

    def source_of(self, split: str) -> str | None:
        """Return the source that a held-out split belongs to, if the run has a mixture."""
        return source_of_split(self.job, split)

    def scores_of(self, source: str) -> list[tuple[str, str]]:
        """Return the keys of a source's main `scores`: the headline, pass@k and the job's metrics."""
        own = [key for key in self.scores if self.source_of(key[0]) == source]
        main = [key for key in own if key[1] in self.stage.headline or key[1] in judges(self.job, [key[1]])]
        return main or own[:1]

    def latest(self, name: str) -> dict[int, float]:
        """Return the last ten training steps' values of a metric, by step."""
        values = [(step, each[name]) for step, each in self.training.items() if each.get(name) is not None]
        return dict(values[-10:])

    @cached_property
    def phases(self) -> dict[str, float]:
        """The mean seconds that a training step spent in each phase."""
        steps = self.training.values()
        names = dict.fromkeys(name for record in steps for name in record if name.endswith("_seconds"))
        names = {name: None for name in names if "/" not in name}  # those are parts of another phase
        means = {
            name.removesuffix("_seconds"): statistics.fmean(each.get(name, 0) for each in steps)
            for name in names
        }
        whole = means.pop("step", 0)
        return means | {"other": max(0, whole - sum(means.values()))} if names else {}

    @cached_property
    def samples(self) -> list[Record]:
        """The first rows of each source's first split, or else training's samples if not rollouts."""
        if not self.splits:
            first = islice(self.run.train_samples, 0 if self.rollouts.total else _SAMPLES)
            return list(map(shown_columns, first))
        splits = list(unique_everseen(self.splits, self.source_of))
        return [row for split in splits for row in self._first_rows(split, max(2, _SAMPLES // len(splits)))]

    def _first_rows(self, split: str, count: int) -> list[Record]:
        """Return a split's first rows, each with a completion from before and one from after."""
        size = self._samples_per_row
        files = {
            f"{split} at step {step}": rows
            for step in self._before_and_after(split)
            if (rows := list(islice(self.run.predictions(split, step), 0, count * size, size)))
        }
        labels = list(files)
        return [
            shown(row, labels)
            if all("prompt" in each and "completion" in each for each in row)
            else shown_columns(row[-1]) | {"title": labels[-1]}
            for row in zip(*files.values(), strict=False)
        ]

    @cached_property
    def pictures(self) -> dict[str, str]:
        """The images of the exported or last evaluation as base64 PNG, by name."""
        steps = self._before_and_after(self.splits[0]) if self.splits else {}
        found = sorted(self.run.samples.glob(f"*-{max(steps):06d}.png")) if steps else []
        return {file.stem: base64.b64encode(file.read_bytes()).decode() for file in found}

    @cached_property
    def _inspection(self) -> Inspection:
        return Inspection(self.run, self.records, self.job, self.rollouts.tallies)

    @property
    def _samples_per_row(self) -> int:
        return int(self.job.get("evaluation", {}).get("samples", 1))

    def _evaluated(self, split: str) -> dict[int, Record]:
        """Return a split's evaluations by step. That of the exported step may be in the result alone."""
        found = {each["step"]: each for each in self.records if each["split"] == split}
        if final := self.result.get("metrics", {}).get(split):
            found[self._exported_step] = final["after"]
        return dict(sorted(found.items()))

    def _before_and_after(self, split: str) -> dict[int, Record]:
        """Return a split's first evaluation and its exported or last one, by step. They may be the same."""
        found = self._evaluated(split)
        last = self._exported_step if split in self.result.get("metrics", ()) else max(found)
        return {step: found[step] for step in (min(found), last)}

    @property
    def _exported_step(self) -> int:
        return int(self.result.get("exported_step", self.last_step))

    def _left_out(self) -> str:
        rollouts = self.rollouts
        kept, sentences = sum(len(group["rollouts"]) for group in rollouts.kept), []
        if kept < rollouts.total:
            steps = {group["step"] for group in rollouts.kept}
            sentences.append(
                f"This page has {kept:,} of the {rollouts.total:,} training rollouts, from {len(steps):,} of "
                f"the {len(rollouts.in_step):,} steps, with their best and worst. The findings look at the "
                "whole run. `rlk report --steps FIRST-LAST` gives more of some steps, and "
                "`samples/train.jsonl` has all."
            )
        elif kept:
            sentences.append(f"This page has all {kept:,} training rollouts.")
        if rollouts.dropped:
            sentences.append(f"Of all, {rollouts.dropped:,} were dropped: scored, but not trained on.")
        if self.evaluations.kept and not self.evaluations.is_whole:
            sentences.append("Of the evaluations, the page has the first rows at a few steps.")
        return " ".join(sentences)
