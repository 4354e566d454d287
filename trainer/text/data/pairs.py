"""A job's preference pairs as tokens: those of each evaluated split, and the batch of each step."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from trainer.data.indexed import Indexed, largest
from trainer.data.rows import Row
from trainer.engine.method import Context
from trainer.runs.records import Record
from trainer.text.config.pairs import SIDES, PairJob, describe_left_out, name_rows
from trainer.text.data.dataset import PromptDataset, group_of
from trainer.text.data.order import DataOrder
from trainer.text.types import Group, Trajectory, place_of, trajectories_of


@dataclass(frozen=True)
class Pair:
    """A row's two token sequences, each as a group of one. Where their prompts are equal, they share it."""

    row: Row
    chosen: Group
    rejected: Group
    is_cut: bool = False

    def record(self, chosen_reward: float, rejected_reward: float) -> Record:
        """Return the pair's line of an evaluation's samples, with the rewards of its two answers."""
        texts = {name: self.row[name] for name in ("prompt", *SIDES)}
        return (
            {"row": place_of(self.row)}
            | texts
            | {"chosen_reward": chosen_reward, "rejected_reward": rejected_reward}
        )


# This turns a row into a pair of at most so many tokens a side, or else says why the row is left out.
PairEncoder = Callable[[Row, int], Pair | str]


class PairDataset:
    """The pairs of some of a job's splits, as tokens. The user is told of those that are left out.

    Of a training file too large to hold, a row is tokenised when it is drawn. A step then goes without a pair
    that turns out to be of no use.
    """

    def __init__(
        self,
        job: PairJob,
        context: Context,
        prompts: PromptDataset,
        splits: Iterable[str],
        encode: PairEncoder | None = None,
    ) -> None:
        """`prompts` supplies the tokenizer and reads the rows. `encode` replaces `job.encode_answers`."""
        self._name, self._sources, self.held_out = job.source_name, [self], dict[str, list[Pair]]()
        if job.data.mix:
            self._join_sources(context, prompts, list(splits), encode)
            return

        def as_the_job_does(row: Row, limit: int) -> Pair | str:
            sides = job.encode_answers(prompts.renderer, row)
            if isinstance(sides, str):
                return sides
            return Pair(row, group_of(sides[0]), group_of(sides[1]), any(each.is_cut for each in sides))

        self._say, self._encode = context.say, encode or as_the_job_does
        self._limit = job.token_limit(prompts.renderer)
        self._train: Sequence[Any] = ()  # pairs, or the rows of a large file
        measured: list[Pair | str] = []
        for split in splits:
            rows = prompts.read_rows(split)
            if split != "train":
                self.held_out[split] = self._usable(rows, split)
                measured += self.held_out[split]
            elif isinstance(rows, Indexed):
                self._train, self._order = rows, DataOrder(job, len(rows), job.data.weights(rows))
                measured += (self._encode(row, self._limit) for row in largest(rows))
            else:
                self._train = pairs = self._usable(rows, split)
                self._order = DataOrder(job, len(pairs), job.data.weights(each.row for each in pairs))
                measured += pairs
        sizes = (
            self._limit if isinstance(each, str) else max(each.chosen.size, each.rejected.size)
            for each in measured
        )
        self.longest = max(sizes, default=0)  # the most tokens of a prompt with one answer

    def _join_sources(
        self, context: Context, prompts: PromptDataset, splits: Sequence[str], encode: PairEncoder | None
    ) -> None:
        self._sources = []
        for name, part in prompts.sources.items():
            own = {each: each.partition(".")[0] for each in splits if each.partition(".")[2] in ("", name)}
            job: Any = part.job
            pairs = PairDataset(job, context, part, own.values(), encode and partial(_filled, job, encode))
            self._sources.append(pairs)
            self.held_out |= {
                split: pairs.held_out[called] for split, called in own.items() if called != "train"
            }
        self.longest = max(each.longest for each in self._sources)

    def __len__(self) -> int:
        return sum(len(each._train) for each in self._sources)

    def batch(self, step: int) -> list[Trajectory]:
        """Return a step's pairs. Each is a group: the chosen trajectory, and then the rejected one."""
        drawn = [(source._name, pair) for source in self._sources for pair in source._pairs(step)]
        trajectories = trajectories_of(sides_of(pair for _, pair in drawn))
        for number, each in enumerate(trajectories):
            each.source, pair = drawn[number // 2]
            each.group, each.row = number // 2, pair.row
        return trajectories

    def _pairs(self, step: int) -> list[Pair]:
        drawn = [self._train[number] for number in self._order.rows(step)]
        is_indexed = isinstance(self._train, Indexed)
        return self._usable(drawn, f"step {step}", may_be_empty=True) if is_indexed else drawn

    def _usable(self, rows: Sequence[Row], called: str, *, may_be_empty: bool = False) -> list[Pair]:
        pairs, left_out = [], defaultdict(list)
        for row in rows:
            pair = self._encode(row, self._limit)
            if isinstance(pair, str):
                left_out[pair].append(row.where)
            elif pair.chosen == pair.rejected:
                cause = f"cut to {self._limit} tokens" if pair.is_cut else "tokenised"
                left_out[f"their answers are equal once {cause}"].append(row.where)
            else:
                pairs.append(pair)
        for line in describe_left_out(called, left_out, len(rows), may_be_empty=may_be_empty):
            self._say(line)
        if cut := [pair.row.where for pair in pairs if pair.is_cut]:
            self._say(f"{called}: cut {len(cut)} of {len(rows)} pairs that are too long: {name_rows(cut)}")
        return pairs


def _filled(source: PairJob, encode: PairEncoder, row: Row, limit: int) -> Pair | str:
    """Encode a row with its source's system prompt, which a method's own `encode` does not know."""
    return encode(source.data.chat.filled(row) if source.data.chat else row, limit)


def sides_of(pairs: Iterable[Pair]) -> list[Group]:
    """Return the chosen and then the rejected sequence of each pair in turn."""
    return [side for pair in pairs for side in (pair.chosen, pair.rejected)]
