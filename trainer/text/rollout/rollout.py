"""Turn prompts into scored trajectories, on all ranks. Each source's `Player` plays and scores its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import TypeVar

from more_itertools import map_reduce

from trainer.engine import randomness
from trainer.engine.method import Context
from trainer.runs.records import DECODE_STEPS, PREEMPTIONS
from trainer.text.config.job import TextJob
from trainer.text.data.dataset import PromptDataset
from trainer.text.generation.generator import Generator, Request, SamplingParams
from trainer.text.rewards.batch import RewardBatch
from trainer.text.rollout.exchange import gather_trajectories
from trainer.text.rollout.player import Key, Player, Start
from trainer.text.types import Completion, Example, Trajectory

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
        self._players = {name: Player(context, each) for name, each in dataset.sources.items()}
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
        drawn: Mapping[int, Completion] | None = None,
    ) -> UnscoredRollouts:
        """Play this rank's share of the prompts `group_size` times each, or until told to stop.

        `drawn` has, by their seeds, completions that need no generating. This makes no collective call.
        """
        found = UnscoredRollouts(generator, examples, key, first)
        found.close = lambda: self._give_back(found.starts)
        try:
            for starts in self.starts(generator, params, examples, group_size, key, first):
                for each in starts:
                    each.completion = drawn.get(each.request.seed) if drawn else None
                found.starts += starts
                if not (played := self._play(generator, starts, key, first)):
                    break
                found.rollouts += played
        except BaseException:
            found.close()
            raise
        finally:
            generator.release()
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
        numbers = _numbers_by_source(examples)
        for share, width in self._shares(generator, examples, group_size):
            starts = []
            for n, member in product(share, range(group_size)):
                example, number = examples[n], (first + numbers[n]) * group_size + member
                request = Request(
                    example.prompt, self.seed(key, first + n, member), params, number, None, width
                )
                starts.append(Start(example.row, n, request, example.source))
            yield starts

    def seed(self, key: Key, prompt: int, member: int) -> int:
        """Return a rollout's seed, which is the same on any rank and in any batch."""
        return randomness.seed_for(self._job.seed, *key, prompt, member)

    def has_one_turn(self, start: Start) -> bool:
        """Say whether a rollout is a single completion, with no tools and no agent."""
        return not self._players[start.source].has_turns

    def score(self, unscored: UnscoredRollouts) -> list[Trajectory]:
        """Give this rank's rollouts their rewards, close them, and return all ranks' trajectories."""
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
        drawn = gather_trajectories(self._context.ranks, unscored.rollouts, unscored.examples)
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

    def _play(self, generator: Generator, starts: Sequence[Start], key: Key, first: int) -> list[Trajectory]:
        """Return the rollouts of some starts in their order, or none if told to stop.

        All rollouts of one turn decode together. Each source of several turns has the engine to itself, since
        its batches are a matter of timing, which must change no other rollout's bits.
        """
        players, found = self._players, dict[Request, Trajectory]()
        batches = map_reduce(starts, lambda each: players[each.source].has_turns and players[each.source])
        for own in batches.values():
            if not (played := players[own[0].source].play(generator, own, key, first)):
                return []
            for start, trajectory in zip(own, played, strict=True):
                for each in (*trajectory.branches, trajectory):
                    each.source = start.source
                found[start.request] = trajectory
        return [found[each.request] for each in starts]

    def _shares(
        self, generator: Generator, examples: Sequence[Example], group_size: int
    ) -> list[tuple[Sequence[int], int]]:
        """Return the numbers of this rank's prompts in the batches that decode apart, each with its width."""
        numbers, size = range(len(examples)), max(1, self._job.sampling.max_sequences // group_size)
        shares = (
            [self._context.ranks.share(numbers)]
            if generator.is_batch_invariant
            else list(self._context.shares(numbers, size))
        )
        # An exact evaluation takes more prompts at a time on more ranks, so there only a batch's own count.
        return [
            (share, max(len(examples[n].ids) for n in (share if self._context.exact else numbers)))
            for share in shares
            if share
        ]

    def _give_back(self, starts: Sequence[Start]) -> None:
        for name, player in self._players.items():
            player.give_back(_of(name, starts))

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


def _numbers_by_source(examples: Sequence[Example]) -> dict[int, int]:
    """Number some prompts source after source, so that a source's rollouts fill a batch's rows evenly."""
    order = sorted(range(len(examples)), key=lambda n: examples[n].source or "")
    return {n: place for place, n in enumerate(order)}
