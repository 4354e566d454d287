"""Choose the evaluations' samples that a report holds: the same rows at each step, within a budget."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from trainer.runs.directory import RunDirectory
from trainer.runs.records import Record
from trainer.runs.reporting.transcripts import prompt_key, shown

_MOST_STEPS = 8  # of one split, if not all samples fit


@dataclass
class Evaluations:
    """The `kept` groups of a run's evaluations. A group has the samples of one row at one step."""

    kept: list[Record] = field(default_factory=list)  # as `shown` gives them
    is_whole: bool = True

    @classmethod
    def read(
        cls,
        run: RunDirectory,
        steps: dict[str, list[int]],
        samples_per_row: int,
        budget: int,
        needed: Collection[str],
    ) -> "Evaluations":
        """Keep the first rows of each split's `steps`, and the prompts whose keys are `needed`."""
        files = {(split, step): run.predictions(split, step) for split in steps for step in steps[split]}
        sizes = {place: file.path.stat().st_size for place, file in files.items() if file.path.exists()}
        found = cls(is_whole=sum(sizes.values()) <= budget)
        chosen = [each for each in sizes if found.is_whole or each[1] in _spaced(steps[each[0]])]
        for split, step in chosen:
            room = budget / len(chosen)
            for number, group in enumerate(_rows(iter(files[split, step]), samples_per_row), 1):
                if found.is_whole or room > 0 or prompt_key(group[0]) in needed:
                    found.kept.append(shown(group) | {"split": split, "step": step, "number": number})
                    room -= len(json.dumps(found.kept[-1]))
        return found


def _spaced(steps: Sequence[int]) -> set[int]:
    """Return a few evenly spaced steps, with the first and the last."""
    return {steps[round(n * (len(steps) - 1) / (_MOST_STEPS - 1))] for n in range(_MOST_STEPS)}


def _rows(samples: Iterator[Record], size: int) -> Iterator[list[Record]]:
    """Yield the `size` rollouts of each row. Samples that are no rollouts are left out."""
    rollouts = enumerate(each for each in samples if "prompt" in each and "completion" in each)
    for _, row in groupby(rollouts, lambda pair: (pair[0] // size, pair[1]["prompt"])):
        yield [each for _, each in row]
