"""Play rollouts with a user's own agent, which asks the model through rlk's endpoint."""

import asyncio
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from trainer.data.images import Image, map_images
from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.engine.method import Context
from trainer.errors import first_line
from trainer.spec.masking import masked
from trainer.text.agents.chat import Chat, LimitError, NoRoomError, RefusalError, Reply
from trainer.text.agents.endpoint import Endpoint
from trainer.text.agents.program import Program, Result
from trainer.text.agents.tree import Tree, Turn
from trainer.text.config.agent import as_a_chat
from trainer.text.config.images import with_loaded_parts
from trainer.text.config.job import TextJob
from trainer.text.config.prompts import Message, text_of
from trainer.text.data.dataset import PromptDataset
from trainer.text.generation.generator import Generator, Request
from trainer.text.rollout.partial import PartialRollouts
from trainer.text.types import AgentOutcome, Completion, Prompt, Trajectory
from trainer.usercode import runner

Task = tuple[Row, int, Request]  # a rollout's row, its group, and the request with its seed and its limits
_HAS_BRANCHED = "has branched"  # what the journal is asked of a batch
_HAS_OVERLAPPED = "has overlapped"  # and, with rounds, of a rollout
_QUOTED_CHARACTERS = 200
_Mode = Literal["together", "single chats", "one by one"]


@dataclass
class _Batch:
    """What the rollouts that are played together share.

    An engine that works in rounds rounds a request by the others in its batch. Those are the same in every
    run only while each agent has a single chat. Once one has `branched`, the batch starts anew, and its
    requests are decoded one by one.
    """

    generator: Generator
    tasks: asyncio.TaskGroup
    endpoint: Endpoint
    mode: _Mode
    branched: "asyncio.Future[None]" = field(default_factory=asyncio.Future)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def partial(self) -> PartialRollouts | None:
        """The generator, if the rollouts are sampled in rounds."""
        return self.generator if isinstance(self.generator, PartialRollouts) else None

    async def generate(self, request: Request) -> Completion:
        """Return a request's completion."""
        if self.mode != "one by one":
            return await self.generator.generate(request)
        async with self.lock:
            return await self.generator.generate(replace(request, conversation=None))


class _Session:
    """One rollout's side of the endpoint: its tree, the replies that are under way, and its refusals."""

    def __init__(
        self, batch: _Batch, tree: Tree, number: int, most_refusals: int, say: Callable[[str], None]
    ) -> None:
        self._number, self.has_overlapped = number, asyncio.Future[None]()
        self.ahead: dict[Turn, int] = {}  # the order of the requests that may be sampled before their step
        self._batch, self.tree, self._most_refusals, self._say = batch, tree, most_refusals, say
        self.replies: dict[Turn, asyncio.Future[Reply]] = {}
        self._latest: dict[tuple[str, ...], Turn] = {}  # of each chat, for a retry to get
        self.refusals: list[RefusalError] = []
        self.has_run_away = asyncio.Future[None]()
        self.idle_seconds = 0.0  # since the agent last waited for the model
        self.last_turns: list[Turn] = []  # those that no request has come after

    def answer(self, chat: Chat, *, is_retry: bool) -> "asyncio.Future[Reply]":
        """Begin to sample a reply, or return that of the request which this one repeats."""
        for key in chat.ignored:
            self._say(f"the agent's requests set `{key}`, which has no effect: the job decides how to sample")
        parent, rest, digest = self.tree.locate(chat)
        if is_retry and (earlier := self._latest.get((digest, *chat.stop))):
            return self.replies[earlier]
        is_ahead, before = self._is_ahead(), self.tree.turns[-1] if self.tree.turns else None
        turn, request = self.tree.add(parent, rest)
        self.ahead |= {turn: len(self.ahead)} if is_ahead else {}
        if (
            self._batch.mode == "single chats"
            and turn.parent is not before
            and not self._batch.branched.done()
        ):
            self._batch.branched.set_result(None)
        self._latest[digest, *chat.stop] = turn
        self.last_turns = [*(each for each in self.last_turns if not each.reply), turn]
        self.replies[turn] = self._batch.tasks.create_task(self.sample(turn, request, digest))
        return self.replies[turn]

    def _is_ahead(self) -> bool:
        """Say whether a new request may be sampled in an earlier step's round, or refuse it if it overlaps.

        Which of two overlapping requests reaches a round is a matter of timing, as their weights would be.
        """
        partial = self._batch.partial
        is_ahead = bool(partial and partial.is_ahead(self._number))
        if partial and is_ahead and self.is_waiting:
            partial.start_anew(self._number)
            self.has_overlapped.set_result(None)
        if self.has_overlapped.done():
            raise LimitError("the rollout starts anew")
        return is_ahead

    async def sample(self, turn: Turn, request: Request, digest: str = "") -> Reply:
        """Have the generator complete a turn."""
        completion = await self._batch.generate(request)
        self.idle_seconds = 0.0
        return self.tree.finish(turn, request, completion, digest)

    def history(self, reply_id: str) -> list[Message]:
        """Return the chat that ends with an earlier reply."""
        for turn in self.tree.turns:
            if turn.reply and turn.reply.id == reply_id:
                return masked(turn.messages())  # as they would be if the agent had sent them
        raise RefusalError("`previous_response_id` is not the id of a response in this rollout")

    def count_tokens(self, chat: Chat) -> int:
        """Return the length of a chat's prompt."""
        return self.tree.count_tokens(chat)

    def refused(self, refusal: RefusalError) -> None:
        """Count a refusal. It is said too, since an agent may swallow the error."""
        if not self.refusals and not isinstance(refusal, LimitError):
            self._say(f"warning: a request of the agent was refused: {refusal}")
        if len(self.refusals) < self._most_refusals:
            self.refusals.append(refusal.with_traceback(None))
        elif not self.has_run_away.done():
            self.has_run_away.set_result(None)

    @property
    def is_waiting(self) -> bool:
        """Whether the agent waits for the model."""
        return not all(each.done() for each in self.replies.values())


@dataclass(frozen=True)
class _Played:
    """What an agent has done in a rollout. It is all that the journal needs to play it again."""

    turns: list[Turn]  # those that were answered, each after its parent
    last: Turn | None  # the one that holds its answer
    outcome: AgentOutcome
    answer: str | None
    had_no_room: bool


class AgentHost:
    """This serves the endpoint to a batch of a job's agents, and makes a trajectory of what each has done."""

    def __init__(self, job: TextJob, context: Context, dataset: PromptDataset) -> None:
        """Import the agent, unless the journal stands in for it."""
        assert dataset.agent is not None
        self._job, self._context, self._dataset, self._settings = job, context, dataset, dataset.agent
        self._program = None if context.replays else Program(dataset.agent)
        self._said: set[str] = set()
        self._has_crashed = False

    async def play(self, generator: Generator, tasks: Sequence[Task]) -> list[Trajectory]:
        """Play some rollouts, as many at a time as the job allows."""
        needs_single_chats = bool(generator.rounds_because) and self._job.train.deterministic
        journal, seed = self._context.journal, tasks[0][2].seed
        if not needs_single_chats:
            return await self._play(generator, tasks, "together")
        has_branched = journal.find(seed, _HAS_BRANCHED, "a batch of the agent's rollouts")
        found = [] if has_branched else await self._play(generator, tasks, "single chats")
        if has_branched is None:
            journal.record(seed, _HAS_BRANCHED, not found)
        if not found:
            self._say(
                f"warning: with {generator.rounds_because}, a batch in which an agent has sub-agents or "
                "rewrites its history starts anew and is decoded one request at a time, so that a rerun has "
                "the same bits. That is slow. Set train.deterministic=false, or use sampling.engine=vllm"
            )
        return found or await self._play(generator, tasks, "one by one")

    async def _play(self, generator: Generator, tasks: Sequence[Task], mode: _Mode) -> list[Trajectory]:
        """Return each rollout's trajectory, or none if the batch needs single chats and has other ones."""
        found, waiting = dict[int, Trajectory](), iter(tasks)

        async def take_turns(batch: _Batch) -> None:
            # One rollout ends and the next begins with no round between, whichever has finished first.
            for row, group, request in waiting:
                if batch.branched.done():
                    return
                if mode != "one by one":
                    generator.begin(request.number)
                played, tree = await self._play_one(batch, row, request)
                generator.end(request.number)
                found[request.number] = self._trajectory(played, tree, row, group)

        endpoint = Endpoint()
        try:
            async with endpoint.serving(), asyncio.TaskGroup() as group:
                batch = _Batch(generator, group, endpoint, mode)
                most = self._settings.max_concurrent or self._job.sampling.max_sequences
                for _ in tasks if batch.partial else tasks[:most]:
                    group.create_task(take_turns(batch))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        return [] if batch.branched.done() else [found[request.number] for _, _, request in tasks]

    async def _play_one(self, batch: _Batch, row: Row, request: Request) -> tuple[_Played, Tree]:
        """Replay a rollout, or else run its agent: once more, if its requests overlap while it is ahead."""
        journal, partial = self._context.journal, batch.partial
        overlaps = partial and journal.find(request.seed, _HAS_OVERLAPPED, f"the rollout of {row.where}")
        if partial and overlaps:
            partial.start_anew(request.number)
        while not (found := await self._replay(batch, row, request) or await self._run(batch, row, request)):
            journal.record(request.seed, _HAS_OVERLAPPED, overlaps := True)
            self._say(
                "warning: an agent has made several requests at once. Such a rollout starts anew and is "
                "sampled whole in its own step, so sampling.round_tokens gains it nothing"
            )
        if partial and overlaps is None:
            journal.record(request.seed, _HAS_OVERLAPPED, False)
        return found

    async def _run(self, batch: _Batch, row: Row, request: Request) -> tuple[_Played, Tree] | None:
        """Run the agent until it ends or hangs, and record what it has done. Return None if it overlaps."""
        assert self._program is not None, "a replay has raised at its first unknown request"
        session, seconds = self._session(batch, row, request), self._settings.timeout_seconds
        with batch.endpoint.key_for(session) as key:
            seed = randomness.seed_for(request.seed, "agent")
            agent = asyncio.ensure_future(self._program.run(row, batch.endpoint.base_url, key, seed))
            ends: list[asyncio.Future[Any]] = [
                agent,
                session.has_run_away,
                session.has_overlapped,
                batch.branched,
            ]
            try:
                # Ticks are counted and not the clock, since no request is read while the engine takes a step.
                tick = min(1.0, seconds / 10)
                while not any(each.done() for each in ends) and session.idle_seconds < seconds:
                    await asyncio.wait(ends, timeout=tick, return_when=asyncio.FIRST_COMPLETED)
                    session.idle_seconds += tick * (not session.is_waiting)
            finally:
                agent.cancel()
        # A reply that the agent has not waited for had no part in its reward.
        turns = [each for each in session.tree.turns if each.reply]
        await asyncio.wait([ends[0], *session.replies.values()])
        if session.has_overlapped.done():
            return None
        played = self._played(session, turns, agent)
        if not batch.branched.done():
            entry, is_failure = _entry(played), played.outcome.has_failed
            self._context.journal.record(request.seed, [row, batch.mode], entry, is_failure=is_failure)
        return played, session.tree

    async def _replay(self, batch: _Batch, row: Row, request: Request) -> tuple[_Played, Tree] | None:
        """Make a recorded rollout's requests again, without its agent. Return None if none gets its replies.

        The journal has no sampled token. The model draws each anew, so a replay proves the sampler too.
        """
        called = f"the agent's rollout of {row.where}, with the replies that the model gives now"
        while (entry := self._context.journal.find(request.seed, [row, batch.mode], called)) is not None:
            session, turns = self._session(batch, row, request), list[Turn]()
            for own in entry["turns"]:
                parent = None if own["parent"] is None else turns[own["parent"]]
                chat = Chat(**{"tools": parent.chat.tools if parent else []} | own["chat"])
                chat = replace(chat, messages=with_loaded_parts(chat.messages))
                turn, asked = session.tree.add(parent, chat, own["repeat"])
                await session.sample(turn, asked)
                if _fingerprint(turn) != own["drawn"]:
                    break
                turns.append(turn)
            else:
                last = None if entry["last"] is None else turns[entry["last"]]
                outcome = AgentOutcome(**entry["outcome"])
                return _Played(turns, last, outcome, entry["answer"], entry["had_no_room"]), session.tree
        return None

    def _session(self, batch: _Batch, row: Row, request: Request) -> _Session:
        tree = Tree(self._job, self._dataset, row, request)
        return _Session(batch, tree, request.number, self._settings.max_requests, self._say)

    def _played(self, session: _Session, turns: list[Turn], agent: "asyncio.Future[Result]") -> _Played:
        """Return what has become of an agent that has ended, or was ended."""
        refusals, result, error = session.refusals, Result(), ""
        status: Any = "ok"
        if agent.cancelled() and not session.has_run_away.done():
            status = "timeout"
            error = f"no request within {self._settings.timeout_seconds:g} seconds (agent.timeout_seconds)"
        elif agent.cancelled() or isinstance(agent.exception(), runner.CallError):
            cause = refusals[-1] if agent.cancelled() else agent.exception().error  # type: ignore[union-attr]
            limits = sorted(str(each) for each in refusals if isinstance(each, LimitError))
            status, error = ("limit", limits[0]) if limits else ("crash", first_line(cause))
            if status == "crash" and not self._has_crashed:
                self._has_crashed, shown = True, "".join(traceback.format_exception(cause)[-12:])[-6000:]
                print(f"the first crash of the agent:\n{shown}", file=sys.stderr)
        else:
            result = agent.result()
        if status == "ok" and not turns:
            status = "silent"
            error = (
                str(refusals[0]) if refusals else "it made no request with the URL and the key that it got"
            )
        outcome = AgentOutcome(status, len(turns), len(refusals), masked(error), result.reward)
        # A replay asks in this order, which decides the round of a token that is drawn ahead.
        turns = sorted(turns, key=lambda each: (session.ahead.get(each, math.inf), len(each.path), each.seed))
        had_no_room = any(isinstance(each, NoRoomError) for each in refusals)
        return _Played(
            turns, self._last(session, turns, result.answer), outcome, masked(result.answer), had_no_room
        )

    def _last(self, session: _Session, turns: Sequence[Turn], answer: str | None) -> Turn | None:
        """Return the leaf that holds a rollout's answer: the last request, or one of those that overlapped.

        Which of two sub-agents asks last may be a matter of timing. So where no reward reads that reply, the
        leaf is the one that quotes most of the others, as it would their summaries or their results.
        """
        leaves = {each: each.messages() for each in set(turns) - {each.parent for each in turns}}
        if answer is None and (self._job.rewards or self._job.metrics or not self._dataset.examples):
            leaves = {each: leaves[each] for each in session.last_turns if each in leaves} or leaves
        said = [messages[-1]["content"].strip()[:_QUOTED_CHARACTERS] for messages in leaves.values()]

        def merit(leaf: Turn) -> tuple[int, ...]:
            *before, reply = map(text_of, leaves[leaf])
            read = "\n".join(before)
            return reply == answer, sum(each in read for each in said), len(before), leaf.seed

        return max(leaves, key=merit, default=None)

    def _trajectory(self, played: _Played, tree: Tree, row: Row, group: int) -> Trajectory:
        nothing = Trajectory(
            Prompt([]), [], prompt_messages=[], messages=[{"role": "assistant", "content": ""}]
        )
        *branches, own = tree.trajectories(played.turns, played.last) if played.last else [nothing]
        for each in (*branches, own):
            each.row, each.group = as_a_chat(row), group
        own.branches, own.agent = branches, played.outcome
        own.text = own.text if played.answer is None else played.answer
        if played.had_no_room and played.outcome.status == "limit":
            own.finish_reason = "length"
        return own

    def _say(self, text: str) -> None:
        """Say each thing once, and only so many: a refusal may quote something of its own each time."""
        if text not in self._said and len(self._said) < 32:
            self._said.add(text)
            self._context.say(text)


def _entry(played: _Played) -> dict[str, Any]:
    """Return a rollout for the journal: what each request added to its parent, and a hash of each reply."""
    places = {turn: place for place, turn in enumerate(played.turns)}

    def of(turn: Turn) -> dict[str, Any]:
        left_out = ("ignored", "tools") if turn.parent else ("ignored",)
        chat = {name: value for name, value in vars(turn.chat).items() if name not in left_out}
        parent, drawn = turn.parent and places[turn.parent], _fingerprint(turn)
        return {"parent": parent, "chat": map_images(chat, Image.url), "repeat": turn.repeat, "drawn": drawn}

    return {
        "turns": list(map(of, played.turns)),
        "last": played.last and places[played.last],
        "outcome": vars(played.outcome),
        "answer": played.answer,
        "had_no_room": played.had_no_room,
    }


def _fingerprint(turn: Turn) -> str:
    return Prompt(turn.drawn).digest()[:16]
