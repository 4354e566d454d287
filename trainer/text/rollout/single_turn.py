"""A rollout of one turn: each prompt is completed once for each member of its group, and then scored."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from more_itertools import map_reduce

from trainer.engine import randomness
from trainer.engine.method import Context
from trainer.runs.records import PREEMPTIONS
from trainer.text import rewards
from trainer.text.config.job import TextJob
from trainer.text.data.dataset import PromptDataset
from trainer.text.data.reasoning import CUE_TOKENS
from trainer.text.generation.generator import Generator, Request, SamplingParams
from trainer.text.generation.paged import PagedGenerator
from trainer.text.rewards.batch import RewardBatch
from trainer.text.rollout.env import Env
from trainer.text.rollout.exchange import gather_trajectories
from trainer.text.types import Completion, Example, Trajectory
from trainer.usercode.rewards import Scored

Key = tuple[str | int, ...]


@dataclass
class Played:
    """One rank's rollouts before they are scored. Their environments stay open until `closing` is closed."""

    trajectories: list[Trajectory]
    key: Key = ()
    first: int = 0  # the number of the prompt of group 0
    envs: Sequence[Env] = ()
    seeds: Sequence[int] = ()  # of the environments' random draws
    closing: ExitStack = field(default_factory=ExitStack)


class Rollout:
    """This turns prompts into scored trajectories. Every rank calls it with all of a batch's prompts."""

    def __init__(self, job: TextJob, context: Context, dataset: PromptDataset) -> None:
        """Build the job's rewards, unless the data set is empty as it is for prediction."""
        self._seed, self._context, self._renderer = job.seed, context, dataset.renderer
        self._batch_size, self._has_preempted = job.sampling.max_sequences, False
        if dataset.examples:
            job.require_libraries()
        self._rewards = rewards.Rewards(job.rewards if dataset.examples else [], context)

    def run(
        self,
        generator: Generator,
        params: SamplingParams,
        examples: Sequence[Example],
        group_size: int,
        key: Key,
        first: int = 0,
    ) -> list[Trajectory]:
        """Return all ranks' scored trajectories, group after group. `play` explains the arguments."""
        own = self.run_share(generator, params, examples, group_size, key, first)
        return gather_trajectories(self._context.ranks, own, examples)

    def run_share(
        self,
        generator: Generator,
        params: SamplingParams,
        examples: Sequence[Example],
        group_size: int,
        key: Key,
        first: int = 0,
    ) -> list[Trajectory]:
        """Return the scored trajectories of this rank's share of the prompts."""
        with self._context.phase("sample"):
            generator.sync_weights()
            played = self.play(generator, params, examples, group_size, key, first)
        trajectories = self.score(played)
        if isinstance(generator, PagedGenerator):
            self._log_preemptions(generator)
        return trajectories

    def _log_preemptions(self, generator: PagedGenerator) -> None:
        """Add all ranks' preemptions to the step's record, and say what they mean when they first happen."""
        count, generator.preemptions = sum(self._context.ranks.gather(generator.preemptions)), 0
        of_the_step = self._context.phase_seconds  # which the loop logs, and clears after an evaluation
        of_the_step[PREEMPTIONS] = of_the_step.get(PREEMPTIONS, 0) + count
        if count and not self._has_preempted:
            self._has_preempted = True
            self._context.say(
                f"the KV cache ran out, so sequences were preempted ({PREEMPTIONS}: {count}). That slows "
                "sampling; raise sampling.kv_cache_gib if the memory allows"
            )

    def score(self, played: Played) -> list[Trajectory]:
        """Give this rank's rollouts their rewards, and close their environments. Every rank calls this."""
        with played.closing:
            self._context.stop_point()
            with self._context.phase("reward"):
                self._score(played)
        return played.trajectories

    def _score(self, played: Played) -> None:
        scores = self._call_rewards(self.reward_batch(played.trajectories), played)
        for trajectory, scored in zip(played.trajectories, scores, strict=True):
            trajectory.scored = scored

    def _call_rewards(self, batch: RewardBatch, played: Played) -> list[Scored]:
        """A reward may round, normalise or draw by its batch, so an exact run calls it for each group."""
        if not self._context.exact:
            return self._rewards.score(batch)
        groups = map_reduce(range(len(batch.rows)), lambda number: played.trajectories[number].group)
        key = (self._seed, *played.key, "rewards")
        return self._rewards.score_each(
            {randomness.seed_for(*key, played.first + n): batch.part(own) for n, own in groups.items()}
        )

    def _shares(self, generator: Generator, prompts: int, group_size: int) -> list[Sequence[int]]:
        """Return the numbers of this rank's prompts, in the batches that must be decoded apart."""
        if generator.is_batch_invariant:
            return [self._context.ranks.share(range(prompts))]
        return list(self._context.shares(range(prompts), max(1, self._batch_size // group_size)))

    def generate(
        self,
        generator: Generator,
        params: SamplingParams,
        examples: Sequence[Example],
        group_size: int,
        key: Key,
        first: int = 0,
    ) -> list[Trajectory]:
        """Return what `play` does with the model's present weights, unscored."""
        generator.sync_weights()
        played = self.play(generator, params, examples, group_size, key, first)
        played.closing.close()
        return played.trajectories

    def play(
        self,
        generator: Generator,
        params: SamplingParams,
        examples: Sequence[Example],
        group_size: int,
        key: Key,
        first: int = 0,
    ) -> Played:
        """Complete this rank's share of the prompts `group_size` times each, or none after a request to stop.

        A completion's noise comes from the job's seed, `key`, its prompt's number counted from `first`, and
        its place in its group. So it is the same on any rank and in any batch. This makes no collective call.
        """
        groups: dict[int, list[Completion]] = {}
        try:
            for share in self._shares(generator, len(examples), group_size):
                # An exact evaluation takes more prompts at a time on more ranks.
                width = max(
                    len(examples[n].ids)
                    for n in (share if self._context.exact and share else range(len(examples)))
                )
                requests = []
                for n in share:
                    seeds = [randomness.seed_for(self._seed, *key, first + n, m) for m in range(group_size)]
                    requests.append(Request(examples[n].ids, seeds, params, width, (first + n) * group_size))
                groups |= zip(share, generator.generate(requests, self._context.stop_requested), strict=False)
        finally:
            generator.release()
        trajectories = [
            Trajectory(
                examples[number].ids,
                completion.ids,
                group=number,
                row=examples[number].row,
                text=params.text_of(
                    self._renderer,
                    completion.ids,
                    continues=self._renderer.is_continued(examples[number].row),
                ),
                sampler_logprobs=completion.log_probs,
                finish_reason="stop" if completion.stopped else "length",
                masks=completion.masks,
            )
            for number, group in groups.items()
            for completion in group
        ]
        return Played(trajectories, key, first)

    def reward_batch(self, trajectories: Sequence[Trajectory]) -> RewardBatch:
        """Return the trajectories as rewards and metrics read them."""
        rows, texts = [each.row for each in trajectories], [each.text for each in trajectories]
        ids = [each.completion_ids for each in trajectories]
        separator = " " if self._renderer.config.is_encoder_decoder else ""
        batch = RewardBatch(rows, texts, ids, self._context.steps_done, self._context.steps, separator)
        if any(each.messages for each in trajectories):
            batch.messages = [each.messages or [] for each in trajectories]
            batch.lengths = [each.action_count for each in trajectories]
        else:  # with tools, the texts have been parsed already
            batch.cues = [self._renderer.decode(each.prompt_ids[-CUE_TOKENS:]) for each in trajectories]
        return batch
