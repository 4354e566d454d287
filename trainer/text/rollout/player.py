"""Play and score the rollouts of one source. Each is a coroutine that awaits its tokens and its tools."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeVar

from more_itertools import map_reduce

from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.engine.method import Context
from trainer.errors import InputError
from trainer.text import rewards
from trainer.text.config.agent import ROW_ROLE
from trainer.text.config.prompts import Message
from trainer.text.data.dataset import PromptDataset
from trainer.text.data.reasoning import CUE_TOKENS
from trainer.text.generation.generator import Generator, Request
from trainer.text.rewards.batch import RewardBatch
from trainer.text.rollout.agent import AgentHost
from trainer.text.rollout.agent_outcomes import BrokenAgentCheck, add_agents_rewards
from trainer.text.rollout.conversation import Conversation
from trainer.text.tools.env import BrokenToolCheck, Content, Env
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
    source: str | None = None
    env: Env | None = None  # if the job has tools
    observation: Content | None = None  # what the environment's `reset` has added to the prompt


class Player:
    """This plays a source's rollouts, in one turn, with tools or by an agent, and gives them its rewards."""

    def __init__(self, context: Context, dataset: PromptDataset) -> None:
        """Build the source's rewards, unless its data set is empty as it is for prediction."""
        self._job, self._context, self._dataset = (job := dataset.job), context, dataset
        self._renderer, self._toolbox, self._say_once = dataset.renderer, dataset.toolbox, cache(context.say)
        if dataset.examples:
            job.require_libraries()
        self._rewards = rewards.Rewards(job.rewards if dataset.examples else [], context)
        needs_rewards = "train" in dataset.examples and getattr(job, "needs_rewards", True)
        if self._toolbox and needs_rewards and not (job.rewards or self._toolbox.reward_names):
            raise InputError("rewards: there are none, and no environment has a method `get_reward`")
        self._host = AgentHost(job, context, dataset) if job.has_agent else None
        self._broken_agent = BrokenAgentCheck(context, needs_a_reward=needs_rewards and not job.rewards)
        self._broken_tools = BrokenToolCheck(context)
        self._gates: dict[asyncio.AbstractEventLoop, AbstractAsyncContextManager[object]] = {}

    @property
    def has_turns(self) -> bool:
        """Whether its rollouts may have several turns. Those of one turn are played alike in every source."""
        return bool(self._toolbox or self._host)

    async def play(
        self, generator: Generator, starts: Sequence[Start], key: Key, first: int
    ) -> list[Trajectory]:
        """Play some rollouts at the same time, and return them."""
        if self._host:
            return await self._host.play(generator, [(each.row, each.group, each.request) for each in starts])
        if not self._toolbox:
            return await asyncio.gather(*(self._complete(generator, each) for each in starts))
        if cause := generator.rounds_because:
            self._say_once(f"with {cause}, a batch waits for all its tools, and each turn is prefilled anew")
        await self._reset(starts, key, first)
        return await asyncio.gather(*(self._call_tools(generator, each) for each in starts))

    def scores(
        self, starts: Sequence[Start], rollouts: Sequence[Trajectory], key: Key, first: int
    ) -> list[Scored]:
        """Call the source's rewards, and then add each environment's own, with the weight 1."""
        batch = self.reward_batch(rollouts)
        if self._job.has_environment:
            batch.environments = [each.env and each.env.environment for each in starts]
        groups = map_reduce(range(len(starts)), lambda number: first + starts[number].group)
        scores = self._rewards.score_groups(batch, groups, (self._job.seed, *key, "rewards"))
        if not (self._toolbox and self._toolbox.reward_names):
            return scores
        envs = [each.env for each in starts if each.env]
        seeds = (randomness.seed_for(each.request.seed, "reward") for each in starts)
        calls = self._gated(env.reward(seed) for env, seed in zip(envs, seeds, strict=True))
        # Each call of the user's code has a time limit, so waiting for one counts as progress.
        values = runner.run(calls, lambda: bool(self._context.ranks.on_progress())) or []
        for env, scored, value in zip(envs, scores, values, strict=True):
            for name in self._toolbox.reward_names:
                logged = f"{name}_environment" if name in self._rewards.names else name
                scored.add(logged, 1.0, value if name == env.class_name else None)
        return scores

    def check(self, starts: Sequence[Start], drawn: Sequence[Trajectory], *, is_training: bool) -> None:
        """Raise if a tool or the agent is broken, given this rank's `starts` and all ranks' trajectories."""
        if self._toolbox:
            self._broken_tools.check([each.env for each in starts if each.env], is_training=is_training)
        if self._host and drawn:
            self._broken_agent.check(drawn, is_training=is_training)

    def add_agents_rewards(self, drawn: Sequence[Trajectory]) -> None:
        """Set what agents have returned as a reward. A failed one's depends on all that were `drawn`."""
        if self._host:
            add_agents_rewards(drawn, self._rewards.names)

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

    def give_back(self, starts: Sequence[Start]) -> None:
        """Close the environments of some rollouts, or keep them for later ones."""
        if self._toolbox:
            self._toolbox.give_back(each.env.instance for each in starts if each.env and each.env.instance)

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
            routes=completion.routes,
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
            (results,) = await self._gated([env.step(calls, conversation.turns, seed)])
            if not conversation.add_results(calls, results):
                break
        generator.end(start.request.number)
        return conversation.trajectory

    async def _reset(self, starts: Sequence[Start], key: Key, first: int) -> None:
        """Give each rollout an environment, and put its text into the prompt."""
        assert self._toolbox is not None
        for each in starts:
            place = randomness.seed_for(each.request.seed, each.request.params.greedy)
            each.env = Env(self._toolbox, self._job.tool_use.timeout_seconds, self._context, place)
        # All members of a group reset with the same random numbers, so that they get one task.
        seeds = (randomness.seed_for(self._job.seed, *key, first + each.group, "group") for each in starts)
        resets = await self._gated(
            each.env.reset(each.row, seed) for each, seed in zip(starts, seeds, strict=True) if each.env
        )
        encoded: dict[tuple[int, str], Example] = {}
        for each, (row, observation) in zip(starts, resets, strict=True):
            if observation is not None:
                if (task := (each.group, repr(observation))) not in encoded:
                    (example,) = self._dataset.encode([row], each.request.params.max_new_tokens, None)
                    encoded[task] = example
                    if example.is_truncated:
                        self._say_once(
                            f"warning: {row.where}: with the text of `reset`, the prompt is too long and "
                            "is cut, and so may others be. Raise data.max_prompt_tokens"
                        )
                each.row, each.observation = row, observation
                each.request = replace(each.request, prompt=encoded[task].prompt)
            self._context.ranks.on_progress()
        if len({(each.group, tuple(each.request.prompt.ids)) for each in starts}) > len(
            {each.group for each in starts}
        ):
            self._say_once(
                "warning: `reset` gave the members of one group different prompts, which spoils their "
                "baseline. Let it draw from `random` or `numpy.random`, or take its task from the row"
            )

    async def _gated(self, work: Iterable[Awaitable[T]]) -> list[T]:
        """Await calls of the user's code at the same time, as far as `tool_use.max_concurrent` allows."""
        loop, most = asyncio.get_running_loop(), self._job.tool_use.max_concurrent
        self._gates = {each: gate for each, gate in self._gates.items() if not each.is_closed()}
        gate = self._gates.setdefault(loop, asyncio.Semaphore(most) if most else nullcontext())

        async def one(call: Awaitable[T]) -> T:
            async with gate:
                return await call

        return await asyncio.gather(*map(one, work))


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
