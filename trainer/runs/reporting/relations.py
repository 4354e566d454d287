"""How the runs of a report relate: their names, which are seeds of one job, and which branch from another."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from more_itertools import ilen, longest_common_prefix, map_reduce

from trainer.runs import changes, checkpoints, files
from trainer.runs.lock import Lock
from trainer.runs.reporting.run_view import RunView
from trainer.spec.inputs import hash_file, hash_json

_CHECKPOINT = "train.from_checkpoint"


@dataclass(frozen=True)
class Origin:
    """The run and step that a branch starts from. `parent` is that run's place, if the report has it."""

    name: str
    step: int
    parent: int | None

    def __str__(self) -> str:
        return f"from {self.name} at step {self.step}"


@dataclass(frozen=True)
class Seeds:
    """Several runs that differ in their seed alone, by their places in the report."""

    name: str
    places: list[int]


class Relations:
    """The runs of one report, with each one's name and origin, and the sets of seeds among them."""

    def __init__(self, runs: Sequence[RunView]) -> None:
        self.runs = runs
        self.names = _short_names([run.root.path for run in runs])
        self.origins = list(map(self._origin, runs))
        self.seeds = self._seeds()
        # The place in `seeds` of each run that is one of several seeds, by that run's own place.
        self.seeds_of = {place: n for n, each in enumerate(self.seeds) for place in each.places}

    def differences(self) -> dict[str, list[str]]:
        """Return each run's value of every setting, input and fact of the environment that they differ in."""
        known = [_facts(run.lock) for run in self.runs]
        for facts, run, origin in zip(known, self.runs, self.origins, strict=True):
            if origin:
                facts[run.prefix + _CHECKPOINT] = str(origin)
        rows = {name: [each.get(name) for each in known] for own in known for name in own}
        return {
            name: ["-" if value is None else changes.shown(value) for value in row]
            for name, row in sorted(rows.items())
            if any(value != row[0] for value in row)
        }

    def _origin(self, branch: RunView) -> Origin | None:
        """Find a branch's parent by the checkpoint's hash, or by its path if it has been deleted since."""
        setting, step = branch.prefix + _CHECKPOINT, branch.first_step
        if not (step and (given := branch.job["train"].get("from_checkpoint"))):
            return None
        source = PurePosixPath(branch.lock.origin.sources.get(setting, given).removeprefix("volume:"))
        # `rlk rerun --from-step` gives a branch its own copy of the checkpoint, and notes the parent's name.
        named = PurePosixPath(branch.lock.origin.parent.name) if branch.lock.origin.parent else source
        folder = source.parent.parent if source.parent.name == "checkpoints" else named
        folder = folder.parent.parent if folder.parent.name == "stages" else folder
        hashes = {
            place: _checkpoint_hash(checkpoints.folder_for(run.run.checkpoints, step))
            for place, run in enumerate(self.runs)
            if run is not branch and step in run.training
        }
        wanted = branch.lock.inputs.get(setting)
        by_hash = [place for place, found in hashes.items() if found and found == wanted]
        likeness = {
            place: _shared_ending(self.runs[place].root.path.resolve(), folder)
            for place, found in hashes.items()
            if not (found and wanted)
        }
        by_path = sorted(filter(likeness.__getitem__, likeness), key=lambda place: -likeness[place])
        parent = next(iter(by_hash or by_path), None)
        return Origin(folder.name if parent is None else self.names[parent], step, parent)

    def _seeds(self) -> list[Seeds]:
        jobs = [_job_without_seed(run.lock) for run in self.runs]
        alike = [
            places
            for places in map_reduce(range(len(jobs)), lambda place: hash_json(jobs[place])).values()
            if len({self.runs[place].job["seed"] for place in places}) == len(places) > 1
        ]
        names = dict.fromkeys(name for job in jobs for name in job if not name.endswith(_CHECKPOINT))
        varied = [name for name in names if any(job.get(name) != jobs[0].get(name) for job in jobs)]

        def name_of(places: list[int]) -> str:
            settings = [f"{name}={changes.shown(jobs[places[0]].get(name))}" for name in varied]
            # Many settings would make a long name, and the table of differences has them all.
            which = settings if len(settings) <= 2 else [self.names[places[0]]]
            return f"{len(places)} seeds" + (f" of {', '.join(which)}" if which else "")

        return [Seeds(name_of(places), places) for places in alike]


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Name each path by as few of its last parts as tell it from the others."""
    whole = [Path(os.path.abspath(path)).parts for path in paths]

    def name_of(parts: tuple[str, ...]) -> str:
        others = [each for each in whole if each != parts]
        endings = (parts[-n:] for n in range(1, len(parts) + 1))
        return str(Path(*next(own for own in endings if all(each[-len(own) :] != own for each in others))))

    return list(map(name_of, whole))


def _shared_ending(one: Path, other: PurePosixPath) -> int:
    """Count the last parts that two paths have in common."""
    return ilen(longest_common_prefix([reversed(one.parts), reversed(other.parts)]))


def _checkpoint_hash(folder: Path) -> str | None:
    """Return the hash that a checkpoint has as a job's input. This reads its manifest alone."""
    manifest = folder / checkpoints.MANIFEST
    if listed := files.read_json(manifest).get("files"):
        return hash_json(listed | {manifest.name: hash_file(manifest)})
    return None


def _facts(lock: Lock) -> dict[str, Any]:
    environments = list(lock.stages[-1].environments.values())
    latest = environments[-1].model_dump(exclude={"settings"}) if environments else {}
    return changes.identity(lock.job, lock.inputs) | dict(changes.flatten(latest, "environment"))


def _job_without_seed(lock: Lock) -> dict[str, Any]:
    """Return the settings that decide a run's result, as they were given, and apart from the seed."""
    return {
        name: value
        for name, value in changes.identity(lock.asked_job(), lock.inputs).items()
        if name.replace("first.", "") != "seed"
        and changes.Change(name, None, value).effect(lock.changeable) != "harmless"
    }
