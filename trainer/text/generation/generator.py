"""`Generator`, the one way to ask for tokens, and what it takes."""

import asyncio
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from trainer.engine import randomness
from trainer.text.config.evaluation import EvaluationSettings
from trainer.text.config.sampling import SamplingSettings
from trainer.text.data.rendering import Renderer
from trainer.text.kernels.types import LogitsProcessor
from trainer.text.types import Completion, Prompt
from trainer.usercode import runner

# The largest mean difference in a token's log-probability that rounding explains, at temperature 1.
MAX_GAP = {torch.float32: 5e-3, torch.bfloat16: 0.5}
_CONTEXT_TOKENS = 4  # a token's text can depend on those before it


class StopStrings:
    """A completion's ids end with the token that completes a stop string, and its text before that string."""

    def __init__(self, strings: Sequence[str], renderer: Renderer) -> None:
        self.strings, self._decode = strings, partial(renderer.decode, continues=True)
        # Decoding leaves some special tokens out, so they are looked for by id.
        added = renderer.tokenizer.added_tokens_decoder.items()
        self._special_ids = {number for number, token in added if token.special and token.content in strings}
        self._reach = max(len(string.encode()) for string in strings) + _CONTEXT_TOKENS

    def has_ended(self, ids: Sequence[int], new: int) -> bool:
        """Say whether the last `new` tokens complete a stop string. Few others are usually decoded."""
        return self._holds_one(ids[-new - self._reach :]) and self._holds_one(ids)

    def cut(self, completion: Completion) -> Completion:
        """Drop what was drawn after the first stop string, however late that string was noticed."""
        ids = completion.ids
        if not self._holds_one(ids):
            return completion
        end = bisect_left(range(len(ids)), True, key=lambda count: self._holds_one(ids[:count]))
        routes = None if completion.routes is None else completion.routes[: end - len(ids) or None]
        return Completion(ids[:end], completion.log_probs[:end], True, routes=routes)

    def before(self, text: str) -> str:
        """Return the text up to its first stop string."""
        return text[: min((text.index(string) for string in self.strings if string in text), default=None)]

    def _holds_one(self, ids: Sequence[int]) -> bool:
        text = self._decode(ids)
        return any(string in text for string in self.strings) or not self._special_ids.isdisjoint(ids)


@dataclass(frozen=True)
class SamplingParams:
    """How a request's completions are drawn, and when they end."""

    processor: LogitsProcessor
    max_new_tokens: int
    greedy: bool = False
    beams: int = 1
    stop: StopStrings | None = None
    records_routes: bool = False  # whether a mixture of experts should say which experts it chose

    @classmethod
    def of(
        cls, renderer: Renderer, sampling: SamplingSettings, evaluation: EvaluationSettings | None = None
    ) -> "SamplingParams":
        """Return the job's parameters for training, or with `evaluation` those for evaluating."""
        changes = evaluation or EvaluationSettings()
        least, most = changes.lengths(sampling)
        processor = LogitsProcessor(
            () if sampling.ignore_eos else tuple(renderer.stop_ids),
            changes.temperature or sampling.temperature,
            least,
            changes.top_k or sampling.top_k,
            changes.top_p or sampling.top_p,
            sampling.min_p if changes.min_p is None else changes.min_p,
        )
        strings = changes.stop or sampling.stop
        stop = StopStrings(strings, renderer) if strings else None
        return cls(
            processor,
            most,
            changes.temperature == 0,
            changes.beams,
            stop,
            bool(sampling.routing_replay) and not evaluation,
        )

    def batches_with(self, other: "SamplingParams") -> bool:
        """Say whether two requests can decode together, which they can if they draw their tokens alike."""
        return (self.processor, self.greedy, self.beams) == (other.processor, other.greedy, other.beams)

    def text_of(self, renderer: Renderer, ids: Sequence[int], *, continues: bool = False) -> str:
        """Return what a completion says, which ends before any stop string. See `Renderer.decode`."""
        text = renderer.decode(ids, continues=continues)
        if not self.stop:
            return text
        # A stop string may begin with the space that a reply's first token loses.
        written = renderer.decode(ids, continues=True)
        return text[: max(0, len(text) - len(written) + len(self.stop.before(written)))]


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt to complete once. The completion's noise depends on the seed alone."""

    prompt: Prompt
    seed: int
    params: SamplingParams
    number: int = 0  # its rollout's place among those of all ranks, which orders a batch and fixes a row
    # The turns of one rollout name the same conversation, so that an engine can keep its keys and values.
    conversation: int | None = None
    # An engine that pads prompts pads this one so far, which gives it the same arithmetic in any batch.
    padded_length: int = 0
    # An agent's request has the length of each prompt that it goes on from, and then that of its own; and
    # how many of the first tokens other requests are likely to begin with too.
    prompt_lengths: tuple[int, ...] = ()
    common_length: int = 0
    # What earlier rounds have drawn. The completion begins with it, and `max_new_tokens` counts it.
    begun: Completion = field(default_factory=lambda: Completion([], [], False))
    max_length: int = 0  # that its conversation may reach, if a round gives this request less room than that

    def for_turn(self, prompt: Prompt, params: SamplingParams, repeat: int = 0) -> "Request":
        """Return the request for a turn of this one's rollout, which has asked the same `repeat` times.

        Its noise is keyed by what the model reads, and never by when it asks, since an agent's requests race.
        """
        seed = randomness.seed_for(self.seed, "turn", prompt.digest(), repeat)
        return replace(self, prompt=prompt, seed=seed, params=params, conversation=self.number)


class Generator(ABC):
    """An engine that completes prompts with one model. Only `sync_weights` and `release` are collective."""

    # Whether a request's result has the same bits whatever other requests there are.
    is_batch_invariant = False
    # Whether it refills its batch as sequences finish, and so does best with all requests at once.
    batches_continuously = True
    # Whether another program computes the model, whose probabilities training should correct for.
    is_remote = False
    # Why it takes turns in rounds, if it does: a round begins once every conversation has asked or ended.
    rounds_because: str | None = None
    # How often a sequence has given up its pages since this was last set to 0, if the engine has pages.
    preemptions: int | None = None
    decode_steps = 0  # its forward passes that decoded since this was last set to 0, if they run here
    synced_version: int | None = None  # the version of the policy's weights that it has

    @abstractmethod
    async def generate(self, request: Request) -> Completion:
        """Return a request's completion. Requests that are awaited at the same time decode together."""

    def begin(self, conversation: int) -> None:  # noqa: B027
        """Expect a conversation whose first request may take a while to come."""

    def end(self, conversation: int) -> None:  # noqa: B027
        """Forget a conversation that has no further turn."""

    @abstractmethod
    def sync_weights(self) -> None:
        """Take the model's present weights. Every rank calls this before it generates."""

    @abstractmethod
    def release(self) -> None:
        """Drop all requests, and free the memory until the next `sync_weights`. Every rank calls this."""

    def close(self) -> None:  # noqa: B027
        """End any work in the background, for good."""

    def generate_all(
        self, requests: Sequence[Request], should_stop: Callable[[], bool] = lambda: False
    ) -> list[Completion]:
        """Return the completions of some requests to a caller that is no coroutine, or none after a stop."""

        async def all_of_them() -> list[Completion]:
            return await asyncio.gather(*map(self.generate, requests))

        return runner.run(all_of_them(), should_stop) or []


class LocalGenerator(Generator):
    """A `Generator` that computes in this thread. It takes a `step` each time round the caller's event loop.

    Coroutines that are started together all make their first request before the first step.
    """

    def __init__(self) -> None:
        self._futures: dict[Request, asyncio.Future[Completion]] = {}
        self._held: list[Request] = []  # the requests that the engine has not been given yet
        self._conversations: set[int] = set()
        self._most_conversations, self._is_due = 0, False

    @abstractmethod
    def add_request(self, request: Request) -> None:
        """Queue a request. That is allowed at any time, also while others are being decoded."""

    @abstractmethod
    def step(self) -> list[tuple[Request, Completion]]:
        """Decode for a while, and return the requests that have finished since the last call."""

    async def generate(self, request: Request) -> Completion:
        future = self._futures[request] = asyncio.get_running_loop().create_future()
        self._held.append(request)
        if request.conversation is not None:
            self.begin(request.conversation)
        self._step_soon()
        try:
            return await future
        finally:
            self._futures.pop(request, None)

    def begin(self, conversation: int) -> None:
        self._conversations.add(conversation)
        self._most_conversations = max(self._most_conversations, len(self._conversations))

    def end(self, conversation: int) -> None:
        self._conversations.discard(conversation)
        if self._held:
            self._step_soon()

    def release(self) -> None:
        self._futures, self._held, self._conversations, self._is_due = {}, [], set(), False
        self._most_conversations = 0

    def _step_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._advance)

    def _advance(self) -> None:
        self._is_due = False
        # Where a row's rounding depends on its batch, batches follow the rollouts' order and never timing.
        if not self.rounds_because or len(self._held) == len(self._futures) >= len(self._conversations):
            held, self._held = sorted(self._held, key=lambda each: each.number), []
            for request in held:
                self.add_request(request)
        if len(self._futures) <= len(self._held) or any(each.cancelled() for each in self._futures.values()):
            return
        try:
            for request, completion in self.step():
                self._futures.pop(request).set_result(completion)
        except Exception as error:  # the loop would only log it
            next(iter(self._futures.values())).set_exception(error)
            self._futures = {}
            return
        self._step_soon()
