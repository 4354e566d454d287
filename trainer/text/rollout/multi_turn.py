"""Rollouts of several turns: the model writes, its tools answer, and it goes on from the same tokens."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, nullcontext
from functools import cache

from trainer.engine import randomness
from trainer.engine.method import Context, RewardError
from trainer.errors import InputError
from trainer.text.config.job import TextJob
from trainer.text.data.dataset import PromptDataset
from trainer.text.generation.generator import Generator, SamplingParams
from trainer.text.generation.paged import PagedGenerator
from trainer.text.generation.turns import TurnDecoder, decode_together
from trainer.text.generation.vllm.generator import ServerTurns, VllmGenerator
from trainer.text.rollout.conversation import Conversation
from trainer.text.rollout.env import Answered, Env
from trainer.text.rollout.single_turn import Key, Played, Rollout
from trainer.text.types import Completion, Example, ToolCall
from trainer.usercode.runner import BackgroundLoop

_POLL_SECONDS = 0.1  # how soon a request to stop is heard while only tools are at work
_NEEDS_THE_MAIN_THREAD = (
    "only works in main thread",
    "can only be used in that same thread",
    "no current event loop",
)


def rollout_for(job: TextJob, context: Context, dataset: PromptDataset) -> Rollout:
    """Return the rollout of several turns for a job with tools, and that of one turn for any other."""
    return (ToolRollout if job.uses_tools else Rollout)(job, context, dataset)


class ToolRollout(Rollout):
    """A `Rollout` in which each completion may call tools, in an environment of its own."""

    def __init__(self, job: TextJob, context: Context, dataset: PromptDataset) -> None:
        super().__init__(job, context, dataset)
        assert dataset.toolbox is not None
        self._job, self._dataset, self._toolbox = job, dataset, dataset.toolbox
        self._say_once = cache(context.say)
        needs_rewards = "train" in dataset.examples and getattr(job, "needs_rewards", True)
        if needs_rewards and not (job.rewards or self._toolbox.reward_names):
            raise InputError("rewards: there are none, and no environment has a method `get_reward`")

    def play(
        self,
        generator: Generator,
        params: SamplingParams,
        examples: Sequence[Example],
        group_size: int,
        key: Key,
        first: int = 0,
    ) -> Played:
        """Play this rank's rollouts to their ends, or until told to stop."""
        settings = self._job.tool_use
        gate = threading.Semaphore(settings.max_concurrent) if settings.max_concurrent else nullcontext()
        conversations, envs = list[Conversation](), list[Env]()
        with ExitStack() as stack:
            try:
                with BackgroundLoop() as loop:
                    for share in filter(None, self._shares(generator, len(examples), group_size)):
                        begun = len(envs)
                        for number in share:
                            group = [
                                Env(self._toolbox, settings.timeout_seconds, gate) for _ in range(group_size)
                            ]
                            for env in group:
                                stack.callback(env.close)
                            envs += group
                            conversations += self._reset(
                                group, examples[number], number, (*key, first + number), params, loop
                            )
                        playing = _Playing(
                            conversations[begun:], envs[begun:], loop, self._context.stop_requested
                        )
                        self._take_turns(generator, params, playing, (first + share[0]) * group_size)
            finally:
                generator.release()
            self._look_for_thread_errors(conversations)
            seeds = [each.seed for each in conversations]
            return Played(
                [each.trajectory for each in conversations], key, first, envs, seeds, stack.pop_all()
            )

    def _reset(
        self,
        envs: Sequence[Env],
        example: Example,
        group: int,
        key: Key,
        params: SamplingParams,
        loop: BackgroundLoop,
    ) -> list[Conversation]:
        """Start a group. All its members reset with the same random numbers, so that they get one task."""
        examples: dict[str | None, Example] = {None: example}
        conversations = []
        for member, env in enumerate(envs):
            row, observation = env.reset(example.row, randomness.seed_for(self._seed, *key, "group"), loop)
            if observation not in examples:
                (examples[observation],) = self._dataset.encode([row], params.max_new_tokens, None)
                if examples[observation].is_truncated:
                    self._say_once(
                        f"warning: {example.row.where}: with the text of `reset`, the prompt is too long and "
                        "is cut, and so may others be. Raise data.max_prompt_tokens"
                    )
            seed = randomness.seed_for(self._seed, *key, member)
            conversations.append(
                Conversation(self._job, self._dataset, params, examples[observation], group, seed)
            )
            if env.environment is not None:
                name = f"{type(env.environment).__name__}.reset"
                conversations[-1].record(ToolCall(0, name, {}, observation or ""))
            self._context.ranks.on_progress()
        if len({tuple(each.trajectory.prompt_ids) for each in conversations}) > 1:
            self._say_once(
                "warning: `reset` gave the members of one group different prompts, which spoils their "
                "baseline. Let it draw from `random` or `numpy.random`, or take its task from the row"
            )
        return conversations

    def _take_turns(
        self, generator: Generator, params: SamplingParams, playing: "_Playing", first: int
    ) -> None:
        """`first` is the place of the first of these rollouts among those of all ranks."""
        if isinstance(generator, VllmGenerator):
            self._as_results_come(ServerTurns(generator, params), playing)
        elif isinstance(generator, PagedGenerator) and generator.keeps_rows_apart:
            prompts = [each.trajectory.prompt_ids for each in playing.conversations]
            places = range(first, first + len(prompts))
            self._as_results_come(TurnDecoder(generator, params, prompts, places), playing)
        else:
            cause = "a mixture of experts" if isinstance(generator, PagedGenerator) else "the simple engine"
            self._say_once(f"with {cause}, a batch waits for all its tools, and each turn is prefilled anew")
            self._in_rounds(generator, params, playing)

    def _as_results_come(self, decoder: TurnDecoder | ServerTurns, playing: "_Playing") -> None:
        """Each rollout goes on as soon as its own tools have answered."""
        conversations, waiting = playing.conversations, dict[Future[Answered], int]()
        for number, each in enumerate(conversations):
            decoder.add(each.next_turn(number))
        while (waiting or not decoder.is_idle) and not self._context.stop_requested():
            if decoder.is_idle:
                wait(waiting, _POLL_SECONDS, FIRST_COMPLETED)
            for answer in [each for each in waiting if each.done()]:
                if conversations[number := waiting.pop(answer)].add_results(answer.result()):
                    decoder.add(conversations[number].next_turn(number))
                else:
                    decoder.finish(number)
            for number, completion in decoder.step():
                if started := playing.call_tools(number, completion):
                    waiting[started] = number
                else:
                    decoder.finish(number)

    def _in_rounds(self, generator: Generator, params: SamplingParams, playing: "_Playing") -> None:
        """Where a row's rounding depends on its batch, batches follow the rollouts' order and never timing.

        One batch's tools still run while the next batch decodes.
        """
        conversations, should_stop = playing.conversations, self._context.stop_requested
        queue = deque[tuple[int, Future[Answered] | None]]((n, None) for n in range(len(conversations)))
        while queue:
            turns = []
            for _ in range(min(len(queue), self._job.sampling.max_sequences)):
                number, answer = queue.popleft()
                while answer and not wait([answer], _POLL_SECONDS).done:
                    if should_stop():
                        return
                if answer is None or conversations[number].add_results(answer.result()):
                    turns.append(conversations[number].next_turn(number))
            drawn = decode_together(generator, params, turns, self._renderer.positions, should_stop)
            if should_stop():
                return
            for turn, completion in zip(turns, drawn, strict=True):
                if started := playing.call_tools(turn.number, completion):
                    queue.append((turn.number, started))

    def _score(self, played: Played) -> None:
        """Call the job's rewards, and then add each environment's own, with the weight 1."""
        batch = self.reward_batch(played.trajectories)
        batch.environments = [env.environment for env in played.envs] if self._job.environment else None
        scores = self._call_rewards(batch, played)
        with BackgroundLoop() as loop:
            rollouts = zip(played.trajectories, played.envs, played.seeds, scores, strict=True)
            for trajectory, env, seed, scored in rollouts:
                trajectory.scored, owner = scored, type(env.environment).__name__
                value = env.reward(randomness.seed_for(seed, "reward"), loop)
                if value is not None and math.isinf(value):
                    raise RewardError(f"{trajectory.row.where}: {owner}.get_reward gave {value}")
                for name in self._toolbox.reward_names:
                    key = f"{name}_environment" if name in self._rewards.names else name
                    scored.add(key, 1.0, value if name == owner else None)
                self._context.ranks.on_progress()

    def _look_for_thread_errors(self, conversations: Sequence[Conversation]) -> None:
        for call in (call for each in conversations for call in each.trajectory.tool_calls):
            has_failed = self._toolbox.threads and call.status == "error"
            if has_failed and any(sign in str(call.result) for sign in _NEEDS_THE_MAIN_THREAD):
                raise RewardError(
                    f"the tool '{call.name}' needs the main thread ({call.result:.200}); leave "
                    "tool_use.threads at auto, and use no sampling.lag"
                )


class _Playing:
    """The rollouts that are being played, each with its `Env`, by their numbers."""

    def __init__(
        self,
        conversations: Sequence[Conversation],
        envs: Sequence[Env],
        loop: BackgroundLoop,
        should_stop: Callable[[], bool],
    ) -> None:
        self.conversations, self._envs, self._loop, self._should_stop = conversations, envs, loop, should_stop

    def call_tools(self, number: int, completion: Completion) -> Future[Answered] | None:
        """Give a rollout its new turn and start its calls, or return None if the rollout has ended."""
        own = self.conversations[number]
        calls, seed = own.add_turn(completion), randomness.seed_for(own.seed, "calls", own.turns)
        # Sync tools may run here one after another for minutes, and asking also shows that the rank is alive.
        if not calls or self._should_stop():
            return None
        return self._envs[number].step(calls, own.turns, seed, self._loop)
