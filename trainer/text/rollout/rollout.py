"""Turn prompts into scored trajectories. Each rollout is a coroutine that awaits its tokens and its tools."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TypeVar

from more_itertools import flatten, map_reduce

from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.engine.method import Context
from trainer.errors import InputError
from trainer.runs.records import PREEMPTIONS
from trainer.text import rewards
from trainer.text.config.agent import ROW_ROLE
from trainer.text.config.job import TextJob
from trainer.text.config.prompts import Message
from trainer.text.data.dataset import PromptDataset
from trainer.text.data.reasoning import CUE_TOKENS
from trainer.text.generation.generator import Generator, Request, SamplingParams
from trainer.text.rewards.batch import RewardBatch
from trainer.text.rollout.agent import AgentHost
from trainer.text.rollout.agent_outcomes import BrokenAgentCheck, add_agents_rewards
from trainer.text.rollout.conversation import Conversation
from trainer.text.rollout.exchange import gather_trajectories
from trainer.text.tools.env import BrokenToolCheck, Env
from trainer.text.types import Example, ToolCall, Trajectory
from trainer.usercode import runner
from trainer.usercode.rewards import Scored

T = TypeVar("T")
Key = tuple[str | int, ...]


@dataclass
class Start:
    """What one rollout starts from."""

    row: Row
    group: int
    request: Request  # for its first turn
    env: Env | None = None  # if the job has tools
    observation: str | None = None  # what the environment's `reset` has added to the prompt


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
    """This plays each prompt, and scores the results. Every rank calls it with all prompts.

    A rollout is a single turn, rlk's loop of tools, or a user's agent.
    """

    def __init__(self, job: TextJob, context: Context, dataset: PromptDataset) -> None:
        """Build the job's rewards, unless the data set is empty as it is for prediction."""
        self._job, self._context, self._dataset = job, context, dataset
        self._renderer, self._toolbox = dataset.renderer, dataset.toolbox
        self._say_once, self._has_preempted = cache(context.say), False
        if dataset.examples:
            job.require_libraries()
        self._rewards = rewards.Rewards(job.rewards if dataset.examples else [], context)
        needs_rewards = "train" in dataset.examples and getattr(job, "needs_rewards", True)
        if self._toolbox and needs_rewards and not (job.rewards or self._toolbox.reward_names):
            raise InputError("rewards: there are none, and no environment has a method `get_reward`")
        self._host = AgentHost(job, context, dataset) if job.has_agent else None
        self._broken_agent = BrokenAgentCheck(context, needs_a_reward=needs_rewards and not job.rewards)
        self.before_sync: Callable[[], None] = lambda: None
        self._broken_tools = BrokenToolCheck(context)
        self._gate: AbstractAsyncContextManager[object] = nullcontext()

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

        A rollout's noise comes from the job's seed, `key`, its prompt's number counted from `first`, and its
        place in its group. So it is the same on any rank and in any batch. This makes no collective call.
        """
        found = UnscoredRollouts(generator, examples, key, first)
        found.close = lambda: self._close(found.starts)
        if self._toolbox and generator.rounds_because:
            cause = generator.rounds_because
            self._say_once(f"with {cause}, a batch waits for all its tools, and each turn is prefilled anew")
        try:
            for share, width in self._shares(generator, examples, group_size):
                starts = []
                for n in share:
                    example = examples[n]
                    for member in range(group_size):
                        seed = randomness.seed_for(self._job.seed, *key, first + n, member)
                        request = Request(
                            example.prompt, seed, params, (first + n) * group_size + member, None, width
                        )
                        starts.append(Start(example.row, n, request))
                found.starts += starts
                if self._toolbox and not self._reset(starts, key, first):
                    break
                if self._host:
                    tasks = [(each.row, each.group, each.request) for each in starts]
                    found.rollouts += flatten(self._together([self._host.play(generator, tasks)]))
                else:
                    play = self._call_tools if self._toolbox else self._complete
                    found.rollouts += self._together(play(generator, each) for each in starts)
        except BaseException:
            found.close()
            raise
        finally:
            generator.release()
        return found

    def score(self, unscored: UnscoredRollouts) -> list[Trajectory]:
        """Give this rank's rollouts their rewards, close them, and return all ranks' trajectories."""
        try:
            self._context.stop_point()
            with self._context.phase("reward"):
                for each, scored in zip(unscored.rollouts, self._scores(unscored), strict=True):
                    each.scored = scored
        finally:
            unscored.close()
        if self._toolbox:
            envs = [each.env for each in unscored.starts if each.env]
            self._broken_tools.check(envs, is_training=unscored.key[0] == "sample")
        if unscored.generator.preemptions is not None:
            self._log_preemptions(unscored.generator)
        drawn = gather_trajectories(self._context.ranks, unscored.rollouts, unscored.examples)
        if self._host:
            self._broken_agent.check(drawn, is_training=unscored.key[0] == "sample")
        return self.with_agents_rewards(drawn)

    def with_agents_rewards(self, drawn: list[Trajectory]) -> list[Trajectory]:
        """Set what agents have returned as a reward. A failed one's depends on all that were `drawn`."""
        if self._host:
            add_agents_rewards(drawn, self._rewards.names)
        return drawn

    def reward_batch(self, trajectories: Sequence[Trajectory]) -> RewardBatch:
        """Return the trajectories as rewards and metrics read them."""
        rows, texts = list(map(_row_for_rewards, trajectories)), [each.text for each in trajectories]
        ids = [each.completion_ids for each in trajectories]
        separator = " " if self._renderer.config.is_encoder_decoder else ""
        batch = RewardBatch(rows, texts, ids, self._context.steps_done, self._context.steps, separator)
        batch.groups = [each.group for each in trajectories]
        if any(each.messages for each in trajectories):  # their texts have been parsed already
            batch.messages = list(map(_messages_for_rewards, trajectories))
            batch.lengths = [each.sampled_count for each in trajectories]
        else:
            batch.cues = [self._renderer.decode(each.prompt_ids[-CUE_TOKENS:]) for each in trajectories]
        return batch

    def close(self) -> None:
        """Close the environments that were kept for later rollouts."""
        if self._toolbox:
            self._toolbox.close()

    async def _complete(self, generator: Generator, start: Start) -> Trajectory:
        """Play a rollout of one turn."""
        request, continues = start.request, self._renderer.is_continued(start.row)
        completion = await generator.generate(request)
        return Trajectory(
            request.prompt,
            completion.ids,
            start.group,
            row=start.row,
            text=request.params.text_of(self._renderer, completion.ids, continues=continues),
            sampler_logprobs=completion.log_probs,
            finish_reason="stop" if completion.stopped else "length",
            masks=completion.masks,
        )

    async def _call_tools(self, generator: Generator, start: Start) -> Trajectory:
        """Play a rollout with tools: the model writes, its tools answer, and it goes on from there."""
        env, conversation = (
            start.env,
            Conversation(self._job, self._dataset, start.row, start.group, start.request),
        )
        assert env is not None
        if env.class_name:
            conversation.record(ToolCall(0, f"{env.class_name}.reset", {}, start.observation or ""))
        while calls := conversation.add_turn(await generator.generate(conversation.next_request())):
            seed = randomness.seed_for(start.request.seed, "calls", conversation.turns)
            results = await self._gated(env.step(calls, conversation.turns, seed))
            if not conversation.add_results(calls, results):
                break
        generator.end(start.request.number)
        return conversation.trajectory

    def _reset(self, starts: Sequence[Start], key: Key, first: int) -> bool:
        """Give each rollout an environment, and put its text into the prompt. Return False on a stop."""
        assert self._toolbox is not None
        for each in starts:
            place = randomness.seed_for(each.request.seed, each.request.params.greedy)
            each.env = Env(self._toolbox, self._job.tool_use.timeout_seconds, self._context, place)
        # All members of a group reset with the same random numbers, so that they get one task.
        seeds = (randomness.seed_for(self._job.seed, *key, first + each.group, "group") for each in starts)
        resets = self._together(
            self._gated(each.env.reset(each.row, seed))
            for each, seed in zip(starts, seeds, strict=True)
            if each.env
        )
        encoded: dict[tuple[int, str], Example] = {}
        for each, (row, observation) in zip(starts, resets, strict=False):
            if observation is not None:
                if (each.group, observation) not in encoded:
                    (example,) = self._dataset.encode([row], each.request.params.max_new_tokens, None)
                    encoded[each.group, observation] = example
                    if example.is_truncated:
                        self._say_once(
                            f"warning: {row.where}: with the text of `reset`, the prompt is too long and "
                            "is cut, and so may others be. Raise data.max_prompt_tokens"
                        )
                each.row, each.observation = row, observation
                each.request = replace(each.request, prompt=encoded[each.group, observation].prompt)
            self._context.ranks.on_progress()
        if len({(each.group, tuple(each.request.prompt.ids)) for each in starts}) > len(
            {each.group for each in starts}
        ):
            self._say_once(
                "warning: `reset` gave the members of one group different prompts, which spoils their "
                "baseline. Let it draw from `random` or `numpy.random`, or take its task from the row"
            )
        return bool(resets)

    def _scores(self, unscored: UnscoredRollouts) -> list[Scored]:
        """Call the job's rewards, and then add each environment's own, with the weight 1."""
        batch, starts = self.reward_batch(unscored.rollouts), unscored.starts
        if self._job.has_environment:
            batch.environments = [each.env and each.env.environment for each in starts]
        groups = map_reduce(range(len(starts)), lambda number: unscored.first + starts[number].group)
        scores = self._rewards.score_groups(batch, groups, (self._job.seed, *unscored.key, "rewards"))
        if not (self._toolbox and self._toolbox.reward_names):
            return scores
        envs = [each.env for each in starts if each.env]
        seeds = (randomness.seed_for(each.request.seed, "reward") for each in starts)
        values = self._together(
            (self._gated(env.reward(seed)) for env, seed in zip(envs, seeds, strict=True)), may_stop=False
        )
        for env, scored, value in zip(envs, scores, values, strict=True):
            for name in self._toolbox.reward_names:
                key = f"{name}_environment" if name in self._rewards.names else name
                scored.add(key, 1.0, value if name == env.class_name else None)
        return scores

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

    def _together(self, work: Iterable[Awaitable[T]], *, may_stop: bool = True) -> list[T]:
        """Await some work at the same time, and return its results, or none if told to stop."""

        async def gather() -> list[T]:
            most = self._job.tool_use.max_concurrent
            self._gate = asyncio.Semaphore(most) if most else nullcontext()
            return await asyncio.gather(*work)

        # Each call of the user's code has a time limit, so asking may count as a heartbeat.
        found = runner.run(gather(), lambda: self._context.stop_requested() and may_stop)
        return found or []

    async def _gated(self, work: Awaitable[T]) -> T:
        """Await calls of the user's code once `tool_use.max_concurrent` allows it."""
        async with self._gate:
            return await work

    def _close(self, starts: Sequence[Start]) -> None:
        if self._toolbox:
            self._toolbox.give_back(each.env.instance for each in starts if each.env and each.env.instance)

    def _log_preemptions(self, generator: Generator) -> None:
        """Add all ranks' preemptions to the step's record, and say what they mean when they first happen."""
        count, generator.preemptions = sum(self._context.ranks.gather(generator.preemptions or 0)), 0
        of_the_step = self._context.phase_seconds  # which the loop logs, and clears after an evaluation
        of_the_step[PREEMPTIONS] = of_the_step.get(PREEMPTIONS, 0) + count
        if count and not self._has_preempted:
            self._has_preempted = True
            self._context.say(
                f"the KV cache ran out, so sequences were preempted ({PREEMPTIONS}: {count}). That slows "
                "sampling; raise sampling.kv_cache_gib if the memory allows"
            )


def _row_for_rewards(rollout: Trajectory) -> Row:
    """Return a rollout's row. If that has no prompt, the request with which its agent began is one."""
    if not (rollout.agent and rollout.row["prompt"][0]["role"] == ROW_ROLE):
        return rollout.row
    prompt = rollout.prompt_messages or [{"role": "user", "content": ""}]
    return Row(rollout.row | {"prompt": prompt}, rollout.row.where)


def _messages_for_rewards(rollout: Trajectory) -> list[Message]:
    """Return the messages after a rollout's prompt. An answer that its agent has returned is the last."""
    messages = rollout.messages or []
    is_returned = rollout.agent and rollout.text != messages[-1]["content"]
    return [*messages, {"role": "assistant", "content": rollout.text}] if is_returned else messages
