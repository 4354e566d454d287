"""Find the first tool that answered two runs differently, from their locks or from their samples."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from more_itertools import map_reduce

from trainer.runs.records import STAGE_CHECKSUM, Record, Records
from trainer.spec.inputs import hash_json

_PREFIX = "tools/checksums/"
_HALF = 2**24  # two such halves make a number that a float holds exactly


def checksums(rollouts: Sequence[Sequence[Record]]) -> dict[str, int]:
    """Sum up the rollouts' `tool_calls` as a metric for each turn and tool.

    Its high half is a hash of the calls, and its low half one of the results. That is small enough for a
    lock, and enough to tell another answer from another question.
    """
    calls = ((number, call) for number, own in enumerate(rollouts) for call in own)
    # A model may call any name, and the answer to one that no tool has is always the same.
    known = (each for each in calls if each[1]["status"] != "unknown")
    sums = {}
    for (turn, name), members in sorted(
        map_reduce(known, lambda each: (each[1]["turn"], each[1]["name"])).items()
    ):
        asked = int(hash_json([(number, call["arguments"]) for number, call in members]), 16)
        answered = int(hash_json([call["sha256"] for _, call in members]), 16)
        sums[f"{_PREFIX}{turn}/{name}"] = asked % _HALF * _HALF + answered % _HALF
    return sums


def without_checksums(metrics: Mapping[str, Any]) -> Record:
    """Return the metrics without the checksums of tools and of exact steps, which no reader needs."""
    return {name: value for name, value in metrics.items() if not name.startswith((_PREFIX, STAGE_CHECKSUM))}


def first_other_answer(expected: Record, found: Record) -> tuple[int, str] | None:
    """Return the first turn and tool that had the same calls and other results in two records of metrics."""
    differing = []
    for key in expected.keys() | found.keys():
        if key.startswith(_PREFIX) and expected.get(key) != found.get(key):
            turn, _, name = key.removeprefix(_PREFIX).partition("/")
            same_calls = expected.get(key, -1) // _HALF == found.get(key, -1) // _HALF
            differing.append((int(turn), not same_calls, name))
    if not differing or min(differing)[1]:  # the model asked something else first
        return None
    return min(differing)[0], min(differing)[2]


def first_other_call(files: Iterable[Records], step: int, turn: int, name: str) -> str | None:
    """Describe the first call of a tool in a step and turn whose results differ in two files of samples."""
    both = ([each for each in file if each.get("step", step) == step] for file in files)
    for number, samples in enumerate(zip(*both, strict=False), 1):
        calls = (
            [call for call in each.get("tool_calls", ()) if (call["turn"], call["name"]) == (turn, name)]
            for each in samples
        )
        for ours, theirs in zip(*calls, strict=False):
            if ours["sha256"] != theirs["sha256"]:
                return (
                    f"in sample {number}, {name} was called with {json.dumps(ours['arguments']):.200}: "
                    f"expected {ours['result']!r:.200}, found {theirs['result']!r:.200}"
                )
    return None
