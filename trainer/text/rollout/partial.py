"""Partial rollouts: rollouts that draw a limited number of tokens in each round, and wait in between.

They ask for tokens as any rollout does, and do not notice a wait. After a resume they start anew, and get the
tokens that they had drawn from the checkpoint.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from trainer.engine import randomness
from trainer.engine.journal import Journal
from trainer.text.generation.generator import Generator, Request
from trainer.text.types import Completion

TOKEN = np.dtype([("ids", np.int32), ("logprobs", np.float32), ("rounds", np.int32)])
_TOKENS_BY_ROUND = "tokens by round"  # what the journal is asked of a rollout


class Begun(NamedTuple):
    """The tokens that a request has drawn before its `step`. `stopped` says whether the last ends it."""

    step: int
    tokens: np.ndarray  # of `TOKEN`
    stopped: bool

    def before(self, step: int) -> "Begun":
        """Return what the rounds before a step have drawn."""
        tokens = self.tokens[self.tokens["rounds"] < step]
        return Begun(self.step, tokens, self.stopped and len(tokens) == len(self.tokens))

    def completion(self, request: Request) -> Completion:
        """Return the tokens as far as a request allows them, since a branch may have other limits."""
        kept, stop = self.tokens[: request.params.max_new_tokens], request.params.stop
        is_whole = len(kept) == len(self.tokens)
        found = Completion(kept["ids"].tolist(), kept["logprobs"].tolist(), self.stopped and is_whole)
        return stop.cut(found) if stop else found


@dataclass(eq=False)
class _Rollout:
    seed: int
    begun: dict[int, Begun] = field(default_factory=dict)  # by the key of each of its requests
    limits: Mapping[int, int] | None = None  # its tokens in each round, where those are not the usual ones
    left: float = 0  # of its tokens in this round
    waiting: int = 0  # its requests that wait for a later round
    drawing: int = 0  # and those that the engine has
    attempt: int = 0
    has_turns: bool = False
    has_ended: bool = False
    is_ahead: bool = True  # until its own step's round has answered it


class PartialRollouts(Generator):
    """Some rollouts of one step. This is the generator that they ask, and it asks the engine in each round.

    A rollout's tokens in a round are counted over all its turns. Its tools run at once, and cost it none.
    """

    def __init__(
        self, step: int, requests: Iterable[Request], stored: Mapping[int, Begun], journal: Journal
    ) -> None:
        """`requests` are the rollouts' first ones, and `stored` is what a checkpoint has of all ranks'."""
        self._step, self._stored, self._journal = step, stored, journal
        self._rollouts = {each.number: _Rollout(each.seed) for each in requests}
        self._engine: Generator | None = None  # during a round
        self._round = self._offset = 0
        self._wake = asyncio.Event()
        self._busy, self._is_quiet = set(self._rollouts.values()), asyncio.Event()

    def begin_round(self, engine: Generator, step: int, tokens: int, offset: int) -> None:
        """Let each rollout draw some `tokens`, or all in its own step. Its number is moved by `offset`."""
        self._engine, self._round, self._offset = engine, step, offset
        for number, own in self._rollouts.items():
            usual = tokens if own.limits is None else own.limits.get(step, 0)
            own.left = math.inf if step == self._step else usual
            if own.has_turns and not own.has_ended:
                engine.begin(number + offset)
        self._wake_all()

    async def until_quiet(self, playing: "asyncio.Future[Any]") -> None:
        """Wait until every rollout has ended or waits for a later round. Raise what `playing` raises."""
        is_due = self._engine is not None and self._round == self._step
        while not playing.done() and (self._busy or is_due):
            quiet = [] if is_due else [asyncio.ensure_future(self._is_quiet.wait())]
            await asyncio.wait([playing, *quiet], return_when=asyncio.FIRST_COMPLETED)
            for each in quiet:
                each.cancel()
        self._engine = None
        if playing.done():
            playing.result()

    async def generate(self, request: Request) -> Completion:
        own, key = self._rollouts[request.number], randomness.seed_for(request.seed, request.prompt.digest())
        if request.conversation is not None and not own.has_turns:
            own.has_turns, recorded = True, self._recorded_limits(own)
            own.limits = own.limits if recorded is None else recorded
        if key not in own.begun and key in self._stored and not own.attempt:
            own.begun[key] = self._stored[key]
        attempt = own.attempt
        drawn = own.begun.get(key, Begun(self._step, np.zeros(0, TOKEN), False)).completion(request)
        while not drawn.stopped and len(drawn.ids) < request.params.max_new_tokens:
            if self._engine and own.left > 0:
                drawn = await self._draw(self._engine, own, key, replace(request, begun=drawn))
            else:
                await self._wait(own, request.number)
            if own.attempt != attempt:
                raise asyncio.CancelledError
        if request.conversation is None:
            own.has_ended = True
            self._update(own)
        return drawn

    def end(self, conversation: int) -> None:
        own = self._rollouts[conversation]
        counts = [list(each) for each in sorted(self.tokens_ahead(conversation).items())]
        if own.has_turns and not isinstance(own.limits, _Recorded):
            self._journal.record(own.seed, _TOKENS_BY_ROUND, counts)
        own.has_ended = True
        self._leave_the_engine(conversation)
        self._update(own)

    def is_ahead(self, number: int) -> bool:
        """Say whether a rollout's requests may still be answered by other weights than its own step's."""
        return self._rollouts[number].is_ahead

    def start_anew(self, number: int) -> None:
        """Cancel a rollout's requests and forget its tokens. It then draws them all in its own step."""
        own = self._rollouts[number]
        own.begun, own.is_ahead, own.attempt = {}, False, own.attempt + 1
        own.limits = own.limits if isinstance(own.limits, _Recorded) else {}
        own.left = own.left if self._round == self._step else 0
        self._wake_all()

    def tokens_ahead(self, number: int) -> Counter[int]:
        """Return how many tokens a rollout has drawn in each round before its own step's."""
        begun = self._rollouts[number].begun.values()
        return Counter(own for each in begun for own in each.tokens["rounds"].tolist())

    @property
    def begun(self) -> dict[int, Begun]:
        """All that has been drawn ahead, by the keys of the requests."""
        return {key: each for own in self._rollouts.values() for key, each in own.begun.items()}

    def sync_weights(self) -> None:
        """Do nothing, since the engine's owner gives it its weights."""

    def release(self) -> None:
        """Do nothing, since the engine's owner releases it."""

    async def _draw(self, engine: Generator, own: _Rollout, key: int, request: Request) -> Completion:
        """Return a request's completion as far as this round allows, and keep the tokens that are ahead."""
        known, is_due, attempt = len(request.begun.ids), self._round == self._step, own.attempt
        most, number = (
            int(min(request.params.max_new_tokens, known + own.left)),
            request.number + self._offset,
        )
        # Routes are those of the last round, which computes the earlier tokens again.
        params = replace(
            request.params, max_new_tokens=most, records_routes=request.params.records_routes and is_due
        )
        asked = replace(request, params=params, number=number)
        if request.conversation is not None:
            whole = len(request.prompt.ids) + request.params.max_new_tokens
            asked = replace(asked, conversation=number, max_length=whole)
        own.drawing += 1
        self._update(own)
        drawn = await engine.generate(asked)
        own.drawing -= 1
        own.left -= len(drawn.ids) - known
        own.is_ahead &= not is_due
        self._update(own)
        if is_due or own.attempt != attempt:
            return drawn
        new = [(*each, self._round) for each in zip(drawn.ids[known:], drawn.log_probs[known:], strict=True)]
        earlier = [own.begun[key].tokens] if key in own.begun else []
        own.begun[key] = Begun(self._step, np.concatenate([*earlier, np.array(new, TOKEN)]), drawn.stopped)
        return own.begun[key].completion(request)  # as a checkpoint rounds it

    async def _wait(self, own: _Rollout, number: int) -> None:
        own.waiting += 1
        self._leave_the_engine(number)
        self._update(own)
        await self._wake.wait()

    def _wake_all(self) -> None:
        self._wake.set()
        self._wake = asyncio.Event()
        for own in self._rollouts.values():
            own.waiting = 0
            self._update(own)

    def _leave_the_engine(self, number: int) -> None:
        if self._engine and self._rollouts[number].has_turns:
            self._engine.end(number + self._offset)

    def _update(self, own: _Rollout) -> None:
        is_busy = own.drawing or not (own.has_ended or own.waiting)
        (self._busy.add if is_busy else self._busy.discard)(own)
        (self._is_quiet.clear if self._busy else self._is_quiet.set)()

    def _recorded_limits(self, own: _Rollout) -> "_Recorded | None":
        """Return a rollout's tokens in each round, if the journal has all of its step.

        After a resume, a tool or an agent may have answered otherwise, so that the rollout has lost some of
        its tokens and drawn others later. A replay must draw those with the same weights.
        """
        if not self._journal.stands_in_for_environments():
            return None
        found = self._journal.find(own.seed, _TOKENS_BY_ROUND, "the tokens of a rollout in each round")
        return None if found is None else _Recorded(found)


class _Recorded(dict[int, int]):
    """The limits of a rollout that were read from the journal."""
