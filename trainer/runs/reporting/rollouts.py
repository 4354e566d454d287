"""Choose the training rollouts that a report holds, in one pass and within a budget of bytes."""

import heapq
import json
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any

from more_itertools import flatten, map_reduce

from trainer.runs.records import Record
from trainer.runs.reporting.transcripts import prompt_key, shown

_EXTREMES = 10  # the groups with a source's best rewards, and as many with its worst
_FOLLOWED, _FOLLOWED_TIMES = 8, 8  # prompts whose first few groups are all kept, to be seen over time
_EDGE_STEPS = 5
LEAST_ROLLOUTS = 16  # that a finding is based on

Group = list[Record]  # the rollouts of one prompt in one step


@dataclass
class Spread:
    """The range of one reward's scores over a whole run, and whether they ever differed within a group."""

    low: float = math.inf
    high: float = -math.inf
    varies_in_a_group: bool = False


@dataclass
class Tally:
    """What the findings need to know of all the training rollouts of one source.

    `earliest` and `latest` have the groups of five steps, or of more if those have too few rollouts.
    """

    total: int = 0
    spreads: dict[str, Spread] = field(default_factory=dict)
    largest_group: int = 0
    _first: list[list[Group]] = field(default_factory=list)
    _last: deque[list[Group]] = field(default_factory=deque)

    @property
    def earliest(self) -> list[Group]:
        """The groups of the first steps."""
        return list(flatten(self._first))

    @property
    def latest(self) -> list[Group]:
        """The groups of the last steps."""
        return list(flatten(self._last))

    def add_step(self, groups: list[Group]) -> None:
        """Count the groups of the next step."""
        if not _is_enough(self._first):
            self._first.append(groups)
        self._last.append(groups)
        while _is_enough(list(self._last)[1:]):
            self._last.popleft()
        for group in groups:
            self.total += len(group)
            self.largest_group = max(self.largest_group, len(group))
            for name in group[0].get("rewards", ()):
                if scores := {each["rewards"].get(name) for each in group} - {None}:
                    spread = self.spreads.setdefault(name, Spread())
                    spread.low, spread.high = min(spread.low, *scores), max(spread.high, *scores)
                    spread.varies_in_a_group |= len(scores) > 1


def _is_enough(steps: Sequence[list[Group]]) -> bool:
    return len(steps) >= _EDGE_STEPS and sum(map(len, flatten(steps))) >= LEAST_ROLLOUTS


@dataclass
class Rollouts:
    """The `kept` groups of a run's training rollouts, and a tally of all of them for each source."""

    total: int = 0
    dropped: int = 0  # those of them that were scored, but not trained on
    in_step: Counter[int] = field(default_factory=Counter)
    kept: list[Record] = field(default_factory=list)  # as `shown` gives them
    tallies: dict[str | None, Tally] = field(default_factory=dict)  # a job with no mixture has one, at None

    @classmethod
    def read(
        cls,
        samples: Iterable[Record],
        steps: range,
        budget: int,
        metrics: Mapping[int, Record] | None = None,
        is_mixture: bool = False,
    ) -> "Rollouts":
        """Keep about `budget` bytes of the `steps`: all of them, or else a selection that spans them.

        `metrics` has each training step's record, which tells why a group was dropped.
        """
        found, selection = cls(), _Selection(steps, budget)
        written = (each for each in samples if "completion" in each and "prompt" in each)
        for step, own in groupby(written, lambda each: each["step"]):
            groups = [list(run) for _, run in groupby(own, _group_of)]
            _explain_drops(groups, (metrics or {}).get(step, {}).get("equal_groups"))
            numbered = map_reduce(
                enumerate(groups), lambda each: each[1][0].get("source") if is_mixture else None
            )
            for source, pairs in numbered.items():
                found.tallies.setdefault(source, Tally()).add_step([group for _, group in pairs])
                selection.offer(step, source, dict(pairs))
            found.in_step[step] += sum(map(len, groups))
            found.dropped += sum(len(group) for group in groups if group[0].get("dropped"))
        found.total, found.kept = found.in_step.total(), selection.chosen()
        return found


def _group_of(sample: Record) -> tuple[Any, ...]:
    """Return what the rollouts of one group share. Its number may be missing, or be a dropped group's."""
    return sample.get("group"), sample["prompt"], sample.get("dropped", False)


def _explain_drops(groups: Sequence[Group], equal_share: float | None) -> None:
    """Set each dropped sample's `dropped` to "replaced" if a refill took its place, and else to "spare".

    `equal_share` is the share of the first draw's groups whose rewards were all equal. Those of them that
    were not trained on were replaced, and they come first among the dropped groups.
    """
    dropped = [group for group in groups if group[0].get("dropped")]
    if not dropped or equal_share is None:
        return
    trained = [group for group in groups if not group[0].get("dropped")]
    still_equal = sum(len({each.get("reward") for each in group} - {None}) <= 1 for group in trained)
    replaced = round(equal_share * len(trained)) - still_equal
    for place, group in enumerate(dropped):
        for each in group:
            each["dropped"] = "replaced" if place < replaced else "spare"


class _Selection:
    """The groups that a page holds: each gets a cost, and the cheapest that fit the budget are kept.

    The first and the last step cost least, then the one halfway between them, and so on. Within a step, each
    source's groups with the best and the worst reward cost least.
    """

    def __init__(self, steps: range, budget: int) -> None:
        self._steps, self._room, self._order = steps, budget, count()
        self._heap: list[tuple[float, int, int, Record]] = []  # the dearest first
        self._ceiling = math.inf  # the least cost that has been dropped
        # By source, and by 1 for the best or -1 for the worst.
        self._extremes: dict[tuple[str | None, int], list[tuple[float, int, int, Group]]] = defaultdict(list)
        self._times: Counter[str] = Counter()  # how often each prompt was drawn
        self._followed: dict[str | None, set[str]] = {}

    def offer(self, step: int, source: str | None, groups: Mapping[int, Group]) -> None:
        """Take the groups that one source has in a step, by their places in that step."""
        keys = {place: prompt_key(group[0]) for place, group in groups.items()}
        self._times.update(keys.values())
        if step not in self._steps:
            return
        followed = self._followed.setdefault(source, set(list(keys.values())[:_FOLLOWED]))
        rewards = {
            n: [each["reward"] for each in group if each.get("reward") is not None]
            for n, group in groups.items()
        }
        marked = set()
        for sign in (1, -1):
            heap = self._extremes[source, sign]
            tops = {n: max(sign * each for each in own) for n, own in rewards.items() if own}
            marked |= set(heapq.nlargest(1, tops, key=tops.__getitem__))
            for n in heapq.nlargest(_EXTREMES, tops, key=tops.__getitem__):
                push = heapq.heappush if len(heap) < _EXTREMES else heapq.heappushpop
                push(heap, (tops[n], step, n, groups[n]))
        for rank, (place, key) in enumerate(keys.items()):
            is_followed = key in followed
            cost = 1.5 * self._depth(step) + (0 if is_followed or place in marked else math.log2(rank + 2))
            self._keep(
                0 if is_followed and self._times[key] <= _FOLLOWED_TIMES else cost, groups[place], place
            )

    def chosen(self) -> list[Record]:
        """Return the kept groups in the order of training."""
        groups = [entry[-1] for entry in self._heap]
        groups += [_shown_in_step(group, place) for _, _, place, group in flatten(self._extremes.values())]
        by_place = {(group["step"], group["number"]): group for group in groups}
        return [group | {"times": self._times[group["key"]]} for _, group in sorted(by_place.items())]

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
    return shown(group) | {"split": "train", "number": place + 1, "dropped": group[0].get("dropped", False)}
