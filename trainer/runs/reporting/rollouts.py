"""Choose the rollouts that a report holds, in one pass over a run's samples and within a budget of bytes."""

import heapq
import json
import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any

from trainer.runs.records import Record, readable
from trainer.runs.reporting.console import number, printable
from trainer.spec.masking import masked

MOST_CHARACTERS = 12_000  # of one text
_EXTREMES = 10  # the groups with the run's best rewards, and as many with its worst
_FOLLOWED, _FOLLOWED_TIMES = 8, 8  # prompts whose first few groups are all kept, to be seen over time
_EDGE_STEPS = 5
_OWN_PLACE = {
    "step",
    "group",
    "prompt",
    "completion",
    "messages",
    "tool_calls",
    "branches",
    "reward",
    "rewards",
    "advantage",
    "dropped",
}

Group = list[Record]  # the rollouts of one prompt in one step


@dataclass
class Spread:
    """The range of one reward's scores over a whole run, and whether they ever differed within a group."""

    low: float = math.inf
    high: float = -math.inf
    varies_in_a_group: bool = False


@dataclass
class Rollouts:
    """The `kept` groups of a run's training rollouts, and what the findings need to know of all of them."""

    total: int = 0
    dropped: int = 0  # those of them that were scored, but not trained on
    in_step: Counter[int] = field(default_factory=Counter)
    kept: list[Record] = field(default_factory=list)  # as `shown` gives them
    earliest: list[Group] = field(default_factory=list)
    latest: list[Group] = field(default_factory=list)
    spreads: dict[str, Spread] = field(default_factory=dict)
    largest_group: int = 0

    @classmethod
    def read(cls, samples: Iterable[Record], steps: range, budget: int) -> "Rollouts":
        """Keep about `budget` bytes of the `steps`: all of them, or else a selection that spans them."""
        found, selection, latest = cls(), _Selection(steps, budget), deque[list[Group]](maxlen=_EDGE_STEPS)
        written = (each for each in samples if "completion" in each and "prompt" in each)
        for step, own in groupby(written, lambda each: each["step"]):
            groups = [list(run) for _, run in groupby(own, _group_of)]
            if len(found.in_step) < _EDGE_STEPS:
                found.earliest += groups
            latest.append(groups)
            for group in groups:
                found._count(step, group)
            selection.offer(step, groups)
        found.latest, found.kept = [group for groups in latest for group in groups], selection.chosen()
        return found

    def _count(self, step: int, group: Group) -> None:
        self.total += len(group)
        self.dropped += sum(bool(each.get("dropped")) for each in group)
        self.in_step[step] += len(group)
        self.largest_group = max(self.largest_group, len(group))
        for name in group[0].get("rewards", ()):
            if scores := {each["rewards"].get(name) for each in group} - {None}:
                spread = self.spreads.setdefault(name, Spread())
                spread.low, spread.high = min(spread.low, *scores), max(spread.high, *scores)
                spread.varies_in_a_group |= len(scores) > 1


def _group_of(sample: Record) -> tuple[Any, ...]:
    """Return what the rollouts of one group share. Its number may be missing, or be a dropped group's."""
    return sample.get("group"), sample["prompt"], sample.get("dropped", False)


class _Selection:
    """The groups that a page holds: each gets a cost, and the cheapest that fit the budget are kept.

    The first and the last step cost least, then the one halfway between them, and so on. Within a step, the
    groups with the best and the worst reward cost least.
    """

    def __init__(self, steps: range, budget: int) -> None:
        self._steps, self._room, self._order = steps, budget, count()
        self._heap: list[tuple[float, int, int, Record]] = []  # the dearest first
        self._ceiling = math.inf  # the least cost that has been dropped
        self._extremes: tuple[list[tuple[float, int, int, Group]], ...] = ([], [])
        self._times: Counter[int] = Counter()  # how often each prompt was drawn
        self._followed: set[int] = set()

    def offer(self, step: int, groups: Sequence[Group]) -> None:
        keys = [hash(str(group[0]["prompt"])) for group in groups]
        self._times.update(keys)
        if step not in self._steps:
            return
        self._followed = self._followed or set(keys[:_FOLLOWED])
        rewards = [[each["reward"] for each in group if each.get("reward") is not None] for group in groups]
        scored = [n for n, own in enumerate(rewards) if own]
        marked = set()
        for sign, heap in zip((1, -1), self._extremes, strict=True):
            tops = {n: max(sign * each for each in rewards[n]) for n in scored}
            marked |= set(heapq.nlargest(1, tops, key=tops.__getitem__))
            for n in heapq.nlargest(_EXTREMES, tops, key=tops.__getitem__):
                push = heapq.heappush if len(heap) < _EXTREMES else heapq.heappushpop
                push(heap, (tops[n], step, n, groups[n]))
        for place, (key, group) in enumerate(zip(keys, groups, strict=True)):
            is_followed = key in self._followed
            cost = 1.5 * self._depth(step) + (0 if is_followed or place in marked else math.log2(place + 2))
            self._keep(0 if is_followed and self._times[key] <= _FOLLOWED_TIMES else cost, group, place)

    def chosen(self) -> list[Record]:
        """Return the kept groups in the order of training."""
        groups = [entry[-1] for entry in self._heap]
        groups += [_shown_in_step(group, place) for heap in self._extremes for _, _, place, group in heap]
        by_place = {(group["step"], group["number"]): group for group in groups}
        numbers: dict[int, int] = {}  # a hash differs from one process to the next
        return [
            group
            | {"key": numbers.setdefault(group["key"], len(numbers)), "times": self._times[group["key"]]}
            for _, group in sorted(by_place.items())
        ]

    def _depth(self, step: int) -> int:
        """Return how often the range of steps must be halved to reach this one."""
        offset = step - self._steps[0]
        if step in (self._steps[0], self._steps[-1]):
            return 0
        return len(self._steps).bit_length() - (offset & -offset).bit_length() + 1

    def _keep(self, cost: float, group: Group, place: int) -> None:
        if cost >= self._ceiling and cost:
            return
        own = _shown_in_step(group, place)
        size = len(json.dumps(own))
        heapq.heappush(self._heap, (-cost, next(self._order), size, own))
        self._room -= size
        while self._room < 0:
            dearest, _, size, _ = heapq.heappop(self._heap)
            self._ceiling, self._room = -dearest, self._room + size


def _shown_in_step(group: Group, place: int) -> Record:
    return shown(group) | {"number": place + 1, "key": hash(str(group[0]["prompt"]))}


def shown(group: Sequence[Record], labels: Sequence[str] = ()) -> Record:
    """Return some rollouts of one prompt as the page's script reads them, each with its label if given."""
    rollouts = [
        _rollout(masked(readable(each))) | {"tokens": len(each.get("completion_ids", ()))} for each in group
    ]
    for rollout, label in zip(rollouts, labels, strict=False):
        rollout["label"] = label
    return {
        "step": group[0].get("step"),
        "prompt": _turns(masked(group[0]["prompt"]), "prompt"),
        "rollouts": rollouts,
    }


def _rollout(sample: Record) -> Record:
    prompt, messages, branches = sample["prompt"], sample.get("messages"), sample.get("branches") or ()
    turns = _turns(
        _after(prompt, messages) if isinstance(messages, list) else sample["completion"], "completion"
    )
    for place, branch in enumerate(branches, 1):  # of an agent
        turns.append(("branch", f"The rollout's other sequence {place} of {len(branches)}:"))
        turns += _turns(_after(prompt, branch["messages"]), "completion")
    others = {name: value for name, value in sample.items() if name not in _OWN_PLACE}
    own_metrics = others.pop("metrics") if isinstance(others.get("metrics"), dict) else {}
    facts = sample.get("rewards", {}) | own_metrics | others
    return {
        "turns": turns,
        "facts": [[_text(name), _text(number(value))] for name, value in facts.items()],
        **{name: _finite(sample.get(name)) for name in ("reward", "advantage")},
        **({"label": "dropped: scored, but not trained on"} if sample.get("dropped") else {}),
    }


def _after(prompt: Any, messages: list[Any]) -> list[Any]:
    """Return the messages after the prompt. An agent's chat need not begin with that, and is then whole."""
    return messages[len(prompt) :] if messages[: len(prompt)] == prompt else messages


def _turns(content: Any, role: str) -> list[tuple[str, str]]:
    """Return a text or a chat as pairs of a role and what it says. Reasoning and calls are turns too."""
    if not (isinstance(content, list) and all(isinstance(each, dict) for each in content)):
        return [(role, _text(content))]
    turns = []
    for message in content:
        said, calls = message.get("content") or "", message.get("tool_calls") or ()
        if isinstance(said, list):
            said = "".join(str(part.get("text", "")) for part in said)
        if reasoning := message.get("reasoning_content") or message.get("thinking"):
            turns.append(("reasoning", reasoning))
        if said or not calls:
            turns.append((" ".join(filter(None, [message.get("role"), message.get("name")])), said))
        for function in (call.get("function", call) for call in calls):
            arguments = function.get("arguments")
            written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            turns.append(("call", f"{function.get('name')}({written})"))
    return [(_text(who), _text(what)) for who, what in turns]


def _text(value: Any) -> str:
    text, half = str(value), MOST_CHARACTERS // 2
    if (cut := len(text) - MOST_CHARACTERS) > 0:
        text = f"{text[:half]}\n[{cut:,} characters left out]\n{text[-half:]}"
    return printable(text)


def _finite(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None
