"""Turn prompts into scored trajectories, on all ranks. Each source's `Player` plays and scores its own."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import TypeVar

from more_itertools import flatten, map_reduce

from trainer.engine import randomness
from trainer.engine.method import Context
from trainer.runs.records import DECODE_STEPS, PREEMPTIONS
from trainer.text.config.job import TextJob
from trainer.text.data.dataset import PromptDataset
from trainer.text.data.exchange import bring_images, gather_trajectories
from trainer.text.generation.generator import Generator, Request, SamplingParams
from trainer.text.rewards.batch import RewardBatch
from trainer.text.rollout.balance import LengthHistory
from trainer.text.rollout.player import Key, Player, Start
from trainer.text.types import Example, Trajectory
from trainer.usercode import runner

T = TypeVar("T", Start, Trajectory)


@dataclass
class UnscoredRollouts:
    """One rank's rollouts before they are scored. Their environments stay open until `close`."""

    generator: Generator
    examples: Sequence[Example]  # those of all ranks
    key: Key
    first: int  # the number of the prompt of group 0
    close: Callable[[], None] = lambda: None
    starts: list[Start] = field(default_factory=list)
    rollouts: list[Trajectory] = field(default_factory=list)


class Rollout:
    """This plays each prompt, and scores the results. Every rank calls it with all prompts."""

    def __init__(self, job: TextJob, context: Context, dataset: PromptDataset) -> None:
        self._job, self._context, self._has_preempted = job, context, False
        self._has_images_of_its_own = bool(dataset.renderer.images) and job.has_turns
        self._players = {name: Player(context, each) for name, each in dataset.sources.items()}
        # An exact run's batches and rows follow from the order of the prompts alone.
        is_dealt = context.ranks.world_size > 1 and not context.exact and "train" in dataset.examples
        self.lengths = LengthHistory(dataset.sources, job.sampling.lag) if is_dealt else None
        self.before_sync: Callable[[], None] = lambda: None

    def sync_weights(self, generator: Generator) -> None:
        """Give a generator the present weights, once nothing else is sampling from it."""
        self.before_sync()
        generator.sync_weights()

    def generate(
        self,
        generator: Generator,
        params: SamplingParams,
        examples: Sequence[Example],
        group_size: int,
        key: Key,
        first: int = 0,
    ) -> UnscoredRollouts:
        """Play this rank's share of the prompts `group_size` times each, or until told to stop.

        Its only collective call is that of a colocated server's `release`.
        """
        found = self.nothing_yet(generator, examples, key, first)
        shares = self.starts(generator, params, examples, group_size, key, first)
        try:
            for starts in (each for share in shares for each in self.batches(share).values()):
                found.starts += starts
                # Each call of the user's code has a time limit, so asking may count as a heartbeat.
                played = runner.run(self.play(generator, starts, key, first), self._context.stop_requested)
                if not played:
                    break
                found.rollouts += played
        except BaseException:
            found.close()
            raise
        finally:
            generator.release()
        return found

    def nothing_yet(
        self, generator: Generator, examples: Sequence[Example], key: Key, first: int = 0
    ) -> UnscoredRollouts:
        """Return the record to which this rank's rollouts of some prompts are added."""
        found = UnscoredRollouts(generator, examples, key, first)
        found.close = lambda: self.give_back(found.starts)
        return found

    def starts(
        self,
        generator: Generator,
        params: SamplingParams,
        examples: Sequence[Example],
        group_size: int,
        key: Key,
        first: int = 0,
    ) -> Iterator[list[Start]]:
        """Yield this rank's rollouts, in the batches that decode apart. Prompts are numbered from `first`."""
        dealt = self._dealt(examples, key)
        numbers = _numbers_by_source(examples, flatten(dealt) if dealt else range(len(examples)))
        for share, width in self._shares(generator, examples, group_size, dealt):
            starts = []
            for n, member in product(share, range(group_size)):
                example, number = examples[n], (first + numbers[n]) * group_size + member
                seed = randomness.seed_for(self._job.seed, *key, first + n, member)  # the same on any rank
                request = Request(example.prompt, seed, params, number, None, width)
                starts.append(Start(example.row, n, request, example.source))
            yield starts

    def batches(self, starts: Sequence[Start]) -> dict[Player | None, list[Start]]:
        """Return some rollouts in the batches that decode apart, by their player if they have several turns.

        All rollouts of one turn decode together. Each source of several turns has the engine to itself, since
        its batches are a matter of timing, which must change no other rollout's bits.
        """
        players = self._players
        return map_reduce(
            starts, lambda each: players[each.source] if players[each.source].has_turns else None
        )

    async def play(
        self, generator: Generator, starts: Sequence[Start], key: Key, first: int = 0
    ) -> list[Trajectory]:
        """Play one of the `batches`, and return its rollouts in their order."""
        played = await self._players[starts[0].source].play(generator, starts, key, first)
        for start, trajectory in zip(starts, played, strict=True):
            for each in (*trajectory.branches, trajectory):
                each.source = start.source
        return played

    def score(self, unscored: UnscoredRollouts, *, whole: bool = True) -> list[Trajectory]:
        """Give this rank's rollouts their rewards, close them, and return all ranks' by their groups.

        `gather_trajectories` explains `whole`.
        """
        try:
            self._context.stop_point()
            with self._context.phase("reward"):
                for name, player in self._players.items():
                    starts, own = _of(name, unscored.starts), _of(name, unscored.rollouts)
                    scores = player.scores(starts, own, unscored.key, unscored.first) if own else []
                    for each, scored in zip(own, scores, strict=True):
                        each.scored = scored
        finally:
            unscored.close()
        if not unscored.generator.is_remote:
            self._log_counts(unscored.generator)
        drawn = gather_trajectories(self._context.ranks, unscored.rollouts, unscored.examples, whole=whole)
        drawn.sort(key=lambda each: each.group)
        if self._has_images_of_its_own:  # rank 0 makes the report's thumbnails
            shown = (own for each in drawn if self._context.ranks.is_main for own in each.sequences)
            bring_images(self._context.ranks, ([*each.prompt_ids, *each.completion_ids] for each in shown))
        for name, player in self._players.items():
            player.check(
                _of(name, unscored.starts), _of(name, drawn), is_training=unscored.key[0] == "sample"
            )
        return self.with_agents_rewards(drawn)

    def with_agents_rewards(self, drawn: list[Trajectory]) -> list[Trajectory]:
        """Set what agents have returned as a reward. A failed one's depends on all that were `drawn`."""
        for name, player in self._players.items():
            player.add_agents_rewards(_of(name, drawn))
        return drawn

    def reward_batch(self, trajectories: Sequence[Trajectory]) -> RewardBatch:
        """Return some trajectories of one source as rewards and metrics read them."""
        return self._players[trajectories[0].source].reward_batch(trajectories)

    def close(self) -> None:
        """Close the environments that were kept for later rollouts, and end the tools' servers."""
        for player in self._players.values():
            player.close()

    def give_back(self, starts: Sequence[Start]) -> None:
        """Close the environments of some rollouts, or keep them for later ones."""
        for name, player in self._players.items():
            player.give_back(_of(name, starts))

    def _dealt(self, examples: Sequence[Example], key: Key) -> list[list[int]] | None:
        """Return the numbers of each rank's prompts in a training step, if their lengths can be foreseen."""
        if not self.lengths or key[0] != "sample":
            return None
        return self.lengths.deal(int(key[1]), examples, self._context.ranks.world_size)

    def _shares(
        self,
        generator: Generator,
        examples: Sequence[Example],
        group_size: int,
        dealt: list[list[int]] | None,
    ) -> list[tuple[Sequence[int], int]]:
        """Return the numbers of this rank's prompts in the batches that decode apart, each with its width."""
        numbers, size = range(len(examples)), max(1, self._job.sampling.max_sequences // group_size)
        shares: list[Sequence[int]]
        if dealt:
            shares = [dealt[self._context.ranks.rank]]  # the longest start first
        elif generator.is_batch_invariant:
            shares = [self._context.ranks.share(numbers)]
        else:
            shares = list(self._context.shares(numbers, size))
        # An exact evaluation takes more prompts at a time on more ranks, so there only a batch's own count.
        return [
            (share, max(len(examples[n].ids) for n in (share if self._context.exact else numbers)))
            for share in shares
            if share
        ]

    def _log_counts(self, generator: Generator) -> None:
        """Add the ranks' preemptions and the busiest one's passes to the step's record."""
        counts = self._context.ranks.gather((generator.preemptions or 0, generator.decode_steps))
        of_the_step = self._context.phase_seconds  # which the loop logs, and clears after an evaluation
        of_the_step[DECODE_STEPS] = of_the_step.get(DECODE_STEPS, 0) + max(steps for _, steps in counts)
        count, generator.decode_steps = sum(own for own, _ in counts), 0
        if generator.preemptions is not None:
            of_the_step[PREEMPTIONS], generator.preemptions = of_the_step.get(PREEMPTIONS, 0) + count, 0
        if count and not self._has_preempted:
            self._has_preempted = True
            self._context.say(
                f"the KV cache ran out, so sequences were preempted ({PREEMPTIONS}: {count}). That slows "
                "sampling; raise sampling.kv_cache_gib if the memory allows"
            )


def _of(source: str | None, items: Iterable[T]) -> list[T]:
    return [each for each in items if each.source == source]


def _numbers_by_source(examples: Sequence[Example], order: Iterable[int]) -> dict[int, int]:
    """Number some prompts source after source, so that a source's rollouts fill a batch's rows evenly."""
    order = sorted(order, key=lambda n: examples[n].source or "")
    return {n: place for place, n in enumerate(order)}
