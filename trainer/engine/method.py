"""What the engine asks of a method, and what it offers one."""

import math
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar, cast

import torch
from more_itertools import divide, sliced

from trainer.engine import randomness
from trainer.engine.distributed.context_parallel import ContextGroup
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.distributed.sharding import Shards, checksum
from trainer.engine.journal import Journal
from trainer.errors import RlkError
from trainer.runs.records import Record
from trainer.spec.sections import TrainSettings

T = TypeVar("T")


class StopRequestedError(Exception):
    """All ranks have agreed to save and leave."""


class RewardError(RlkError):
    """A user's reward has failed on this rank. No weight has changed in the step, so all ranks save first."""

    culprit = "a reward"


class ToolError(RewardError):
    """A user's tool or environment has failed. As after a reward's failure, all ranks save first."""

    culprit = "a tool or an environment"


class ServerError(RewardError):
    """A generation server has failed on this rank. As after a reward's failure, all ranks save first."""

    culprit = "a vLLM server"


class _KnownLater:
    """A number of the `Context` that is None until it is known, and raises if it is read before then."""

    def __init__(self, default: int | None = None) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, context: object, value: int | None) -> None:
        vars(context)[self._name] = value

    def __get__(self, context: object, owner: type | None = None) -> int:
        if context is None:  # `dataclass` asks the class for the default
            return cast(int, self._default)
        if (value := vars(context)[self._name]) is None:
            raise RuntimeError(
                f"context.{self._name} is not known while a method is being built; read it in `step` or "
                "`evaluate`. An export sets its micro-batch size with `context.fit_micro_batch`."
            )
        return value


@dataclass(repr=False, eq=False)
class Context:
    """What the engine gives a method: its ranks, its precision, and the run's progress."""

    ranks: Ranks
    dtype: torch.dtype
    say: Callable[[str], None] = lambda text: None
    # Whether this rank has heard of a stop. Long work may poll it and give up early, before a `stop_point`.
    # Each poll is also a heartbeat, so do not poll while waiting for something that may hang.
    stop_requested: Callable[[], bool] = lambda: False
    shards: Shards | None = None  # if the run uses FSDP, and there are ranks to spread over
    # A method with a planner calls this with a `train.shard_size` to set `shards`, before it loads a model.
    shard: Callable[[int | str], None] = lambda size: None
    context_group: ContextGroup | None = None  # if several ranks share the tokens of each pass
    # Given the phase in which a GPU has run out of memory, if any, this says what would help.
    memory_advice: Callable[[str | None], str] = lambda phase: (
        "The run resumes with a lower train.micro_batch_size, or with larger GPUs."
    )
    # These follow from the built method: its rows, its checkpoint and its memory. A constructor that reads
    # one gets an error.
    steps: _KnownLater = _KnownLater()
    steps_done: _KnownLater = _KnownLater(0)
    micro_batch_size: _KnownLater = _KnownLater()
    phase_seconds: dict[str, float] = field(default_factory=dict)
    # By their dotted names: what an earlier start chose for `auto` settings, and what this one has chosen.
    pinned: Mapping[str, Any] = field(default_factory=dict)
    settled: dict[str, Any] = field(default_factory=dict)
    # Every rank calls this with each update's gradient, summed over the ranks and not yet clipped.
    # `Optimizer` does so, and a method that updates weights without one should. Tests listen here.
    on_gradient: Callable[[Iterable[torch.Tensor]], None] = lambda gradient: None
    # The job's `train.micro_batch_tokens`. Like `micro_batch_size`, it is halved when memory runs out.
    micro_batch_tokens: int | None = None
    failed_phase: str | None = None  # the innermost `phase` that an error has left
    folder: Path | None = None  # the run's directory, which every node can read; None outside of training
    # The versions of programs outside this process that the result depends on, for the lock.
    software: dict[str, str] = field(default_factory=dict)
    exact: bool = False  # whether the result must have the same bits on any number of ranks
    checksums: dict[str, int] = field(default_factory=dict)  # of what an exact step has noted, by stage
    # What tools, agents and rewards have answered. Outside of training it keeps nothing.
    journal: Journal = field(default_factory=Journal)
    replays: bool = False  # whether tools, agents and rewards are answered from `journal`, and never called
    fallbacks: list[str] = field(default_factory=list)  # the lines that `fall_back` has said
    _key: tuple[int | str, ...] = field(default=(), init=False)
    _calls_of_shares: int = field(default=0, init=False)

    @property
    def device(self) -> torch.device:
        return self.ranks.device

    @property
    def ranks_per_pass(self) -> int:
        """The number of ranks that share each pass, which is the degree of context parallelism."""
        return self.context_group.size if self.context_group else 1

    def fall_back(self, text: str) -> None:
        """Say that a fast path is not in use, and why. The run's last line and its report repeat that."""
        self.fallbacks.append(text)
        self.say(text)

    def autocast(self) -> torch.autocast:
        """Compute in the job's precision, with fp32 weights."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def fit_micro_batch(self, asked: int | str, automatic: int) -> None:
        """Set the micro-batch size of an export, which has no session to settle `auto`."""
        self.micro_batch_size = automatic if isinstance(asked, str) else asked

    def micro_batches(self, items: Sequence[T]) -> Iterator[Sequence[T]]:
        """Yield slices of `micro_batch_size` items, with a heartbeat after each."""
        for batch in sliced(items, self.micro_batch_size):
            yield batch
            self.ranks.on_progress()

    def reseed(self, *key: int | str) -> None:
        """Key the global generators for a step or an evaluation. In an exact run, all ranks' are alike."""
        self._key, self._calls_of_shares = key, 0
        randomness.reseed(*key, 0 if self.exact else self.ranks.dp_rank)

    def shares(self, items: Sequence[T], size: int | None = None) -> Iterator[Sequence[T]]:
        """Yield this rank's share of `items`, in pieces that must each be computed apart from the others.

        Usually there is one piece. An exact run cuts all items into pieces of `size`, by default the
        micro-batch size, and each rank takes some consecutive ones. So a piece is the same on any number of
        ranks, and so is what it draws from the global generators. Every rank must call this.
        """
        if not self.exact:
            return iter([self.ranks.share(items)])
        pieces = list(enumerate(sliced(items, size or self.micro_batch_size)))
        return self._keyed(self.ranks.share(pieces))

    def plan_passes(self, plan_for: Callable[[int], list[list[T]]]) -> list[list[T]]:
        """Return every rank's passes, given a function that plans them for some number of ranks.

        An exact run takes the passes of one rank, and deals them out in their order. Where ranks share their
        passes, those are the first one's, and the others have none of their own.
        """
        count = self.ranks.dp_size // self.ranks_per_pass
        plans = list(map(list, divide(count, plan_for(1)[0]))) if self.exact else plan_for(count)
        return [[] if place else own for own in plans for place in range(self.ranks_per_pass)]

    def _keyed(self, pieces: Iterable[tuple[int, T]]) -> Iterator[T]:
        self._calls_of_shares += 1
        key = (*self._key, "piece", self._calls_of_shares)
        for number, piece in pieces:
            randomness.reseed(*key, number)
            yield piece
        randomness.reseed(*key)

    def total(self, numbers: Iterable[float]) -> float:
        """Return the sum of all ranks' numbers, rounded once, so that it is the same in any order."""
        terms = self.ranks.concatenate(list(numbers))
        return math.fsum(terms) if all(map(math.isfinite, terms)) else sum(terms)

    def note(self, stage: str, value: object) -> None:
        """In an exact run, add to the step's checksum of its `data`, `samples` or `rewards`.

        `value` is Python's own data, or bytes, and covers all ranks. `rlk rerun --verify` names the first
        stage whose checksum differs.
        """
        if self.exact:
            content = value if isinstance(value, bytes) else repr(value).encode(errors="backslashreplace")
            self.checksums[stage] = zlib.crc32(content, self.checksums.get(stage, 0))

    def note_tensors(self, stage: str, tensors: Iterable[torch.Tensor]) -> None:
        """In an exact run, add to the checksum of the step's `gradient` or `weights`, on every rank."""
        if self.exact:
            self.note(stage, checksum(tensors, self.ranks))

    def with_padding(self, plans: Sequence[Sequence[T]]) -> list[list[T]]:
        """Return all the passes that each rank takes `in_lockstep`, with those that it repeats."""
        longest, size = max(plans, key=len) if self._keeps_in_step else (), self.ranks_per_pass
        return [[*own, *longest[len(own) :]] for own in plans[::size] for _ in range(size)]

    @property
    def _keeps_in_step(self) -> bool:
        return bool(self.shards or self.context_group)

    def in_lockstep(
        self, plans: Sequence[Sequence[T]], *, may_stop: bool = True, then: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[T, bool]]:
        """Yield this rank's passes, out of those planned for each rank, and for each whether it is padding.

        A sharded model needs every rank in every pass. So a rank that has run out repeats another's pass,
        whose results it must drop. A pass that ranks share is padding on all but the first of them.

        With `may_stop`, a stop ends the passes and raises `StopRequestedError`.
        `then` is called after the passes, before the ranks next meet.
        """
        own, passes = plans[self.ranks.dp_rank], self.with_padding(plans)[self.ranks.dp_rank]
        numbers: Iterable[int] = range(len(passes))
        if self.exact:
            first = self.ranks.dp_rank - self.ranks.dp_rank % self.ranks_per_pass
            numbers = self._keyed(enumerate(numbers, sum(map(len, plans[:first]))))
        is_agreed = self.ranks.any if self._keeps_in_step else bool
        for number in numbers:
            if may_stop and is_agreed(self.stop_requested()):
                break
            with self.context_group.sharing() if self.context_group else nullcontext():
                yield passes[number], number >= len(own)
            self.ranks.on_progress()
        then()
        if may_stop:
            self.stop_point()

    def stop_point(self) -> None:
        """Leave here if any rank was asked to stop. Within a step, call it only before any state changes."""
        if self.ranks.any(self.stop_requested()):
            raise StopRequestedError

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time part of a step; it is logged as `<name>_seconds`."""
        start = time.perf_counter()
        try:
            with torch.profiler.record_function(name):
                yield
        except Exception:
            self.failed_phase = self.failed_phase or name
            raise
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        key = f"{name}_seconds"
        self.phase_seconds[key] = self.phase_seconds.get(key, 0.0) + time.perf_counter() - start


@dataclass
class StepOutput:
    """What a step or an evaluation found, over all ranks. A metric with no value is None, never NaN."""

    metrics: dict[str, float | None]
    samples: list[Record] = field(default_factory=list)
    pictures: dict[str, bytes] = field(default_factory=dict)  # an evaluation's PNGs; rank 0's are kept
    # For the trackers alone.
    histograms: dict[str, list[float]] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)


class Stateful(Protocol):
    """A part of a method that changes in training, and is the same on every rank or sharded over them."""

    def state_dict(self) -> Mapping[str, torch.Tensor]: ...

    def load_state_dict(self, state: Mapping[str, torch.Tensor], /) -> Any: ...


# This restores some of a method's parts, by their names, from a checkpoint.
LoadParts = Callable[[Mapping[str, Stateful]], None]


class Exported(Protocol):
    """A trained model, as `rlk eval` and `rlk predict` use it."""

    def evaluate(self, split: str) -> StepOutput:
        """Score a split of the job's data."""

    def predict(self, rows: Sequence[Record]) -> Iterable[Record]:
        """Yield a record for each row.

        `rlk predict` prints its "text", and saves each value of type bytes as a file, whose suffix is the
        value's key, such as "png".
        """


class Method(ABC):
    """A training method. Each rank builds one, and calls its methods in step with the others."""

    # The metrics on the progress line. A rerun on other hardware is judged by them.
    headline: ClassVar[tuple[str, ...]]
    # Distributions whose version can change the result, besides torch and its companions.
    libraries: tuple[str, ...] = ()

    parts: dict[str, Stateful]
    train_rows: int

    @abstractmethod
    def __init__(self, job: Any, context: Context) -> None: ...

    @abstractmethod
    def auto_micro_batch_size(self) -> int:
        """Return the micro-batch size that `train.micro_batch_size: auto` stands for."""

    def total_steps(self, train: TrainSettings) -> int:
        """Return the run's length in steps: `train.steps`, or as many as `train.epochs` takes."""
        return train.steps or math.ceil((train.epochs or 0) * self.train_rows / train.batch_size)

    @abstractmethod
    def step(self, step: int) -> StepOutput:
        """Take step number `step` (from 1). The result may depend only on that number and on `parts`."""

    @abstractmethod
    def evaluate(self, split: str) -> StepOutput:
        """Score a split, counting each row once and changing nothing."""

    def close(self) -> None:  # noqa: B027
        """End any work in the background, once the stage has finished or has saved after a stop."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write the trained model, with its weights as safetensors. Only rank 0 calls this."""

    @classmethod
    def export_checkpoint(cls, job: Any, context: Context, load: LoadParts, folder: Path) -> None:
        """Write what `export` would have written at a checkpoint, in a process that does not train."""
        method = cls(job, context)
        load(method.parts)
        method.export(folder)

    @classmethod
    @abstractmethod
    def open_export(cls, job: Any, context: Context, folder: Path, splits: Sequence[str]) -> Exported:
        """Load an export, ready to predict and to evaluate `splits` of the job's data."""
