"""What every generation engine takes and returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from trainer.text.config.evaluation import EvaluationSettings
from trainer.text.config.sampling import SamplingSettings
from trainer.text.data.rendering import Renderer
from trainer.text.generation.stop_strings import StopStrings
from trainer.text.kernels.types import LogitsProcessor
from trainer.text.types import Completion


@dataclass(frozen=True)
class SamplingParams:
    """How a request's completions are drawn, and when they end."""

    processor: LogitsProcessor
    max_new_tokens: int
    greedy: bool = False
    beams: int = 1
    stop: StopStrings | None = None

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
        return cls(processor, most, changes.temperature == 0, changes.beams, stop)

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
    """A prompt to complete once for each seed. A completion's noise depends on its seed alone."""

    prompt: Sequence[int]
    seeds: Sequence[int]
    params: SamplingParams
    # An engine that pads prompts pads this one so far, which gives it the same arithmetic in any batch.
    padded_length: int = 0
    # The place of its first completion among all ranks' sequences. It fixes a batch-invariant engine's rows.
    number: int = 0


@dataclass(frozen=True)
class RequestOutput:
    """One finished completion: that of the request's seed number `index`."""

    request: Request
    index: int
    completion: Completion


class Generator(ABC):
    """An engine that completes prompts with one model. It works alone: only `sync_weights` is collective."""

    # Whether a method may change the logits of each step, and whether requests may ask for beam search.
    supports_hooks: ClassVar[bool] = False
    supports_beams: ClassVar[bool] = False
    # Whether a request's result has the same bits whatever other requests there are.
    is_batch_invariant: ClassVar[bool] = False

    @abstractmethod
    def add_request(self, request: Request) -> None:
        """Queue a request. That is allowed at any time, also while others are being decoded."""

    @abstractmethod
    def step(self, should_stop: Callable[[], bool] = lambda: False) -> list[RequestOutput]:
        """Decode for a while, and return the completions that have finished since the last call."""

    @abstractmethod
    def sync_weights(self) -> None:
        """Take the model's present weights. Every rank calls this before it generates."""

    @abstractmethod
    def release(self) -> None:
        """Drop all requests, and free the memory until the next `sync_weights`. Every rank calls this."""

    def generate(
        self, requests: Sequence[Request], should_stop: Callable[[], bool] = lambda: False
    ) -> list[list[Completion]]:
        """Return each request's completions, in the order of its seeds; or nothing, if told to stop."""
        for request in requests:
            self.add_request(request)
        finished: dict[tuple[Request, int], Completion] = {}
        while len(finished) < sum(len(request.seeds) for request in requests):
            if should_stop():
                return []
            finished |= {(each.request, each.index): each.completion for each in self.step(should_stop)}
        return [[finished[request, n] for n in range(len(request.seeds))] for request in requests]
