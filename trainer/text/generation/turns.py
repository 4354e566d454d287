"""Decode the turns of rollouts that come and go at any time, so that no bit depends on when they do.

A matrix product rounds a row differently in a batch of another shape, and which rollouts are back from their
tools is a matter of timing. So here nothing that a rollout computes depends on the others:

- Every decode step has the same number of rows, and rollout n always takes row n modulo that number.
- Attention sums over a row's own keys alone, in an order that its length decides.
- A prompt, and each tool result, is prefilled in a pass of its own.
- When pages run out, keys and values are swapped to the host. Computing them again would round differently.

For a batch-invariant engine, neither the rows nor the prefills depend on which rollouts this rank was given.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from os.path import commonprefix

from more_itertools import flatten
from torch import Tensor

from trainer.text.generation import kv_cache, scheduler
from trainer.text.generation.generator import Generator, Request, SamplingParams
from trainer.text.generation.paged import PagedGenerator
from trainer.text.generation.scheduler import NULL_PAGE, Prefix, Schedule, pages_for
from trainer.text.kernels.types import PAGE_SIZE
from trainer.text.types import Completion

# Idle rows cost a CPU as much as busy ones. A GPU's step mostly reads the weights, so it takes a full batch.
_ROWS_ON_A_CPU = 16


@dataclass(frozen=True)
class Turn:
    """A request for the next turn of rollout `number`. Its `context` goes on from that of the turn before."""

    number: int
    context: Sequence[int]
    seed: int
    max_new_tokens: int


@dataclass(eq=False)
class _History:
    """The keys and values of a rollout's first `cached` tokens: in pages, or swapped to the host."""

    cached: int = 0
    pages: list[int] = field(default_factory=list)
    swapped: Tensor | None = None


class TurnDecoder:
    """This decodes turns in the paged engine, and keeps each rollout's keys and values between them."""

    def __init__(
        self,
        generator: PagedGenerator,
        params: SamplingParams,
        prompts: Sequence[Sequence[int]],
        places: Sequence[int] = (),
    ) -> None:
        """`prompts` are those of all the rollouts, by their numbers. `params` holds their most new tokens.

        A batch-invariant engine needs the rollouts' `places` among those of all ranks.
        """
        self._generator, self._params, self._steps = generator, params, generator.config.sync_interval
        self._runner = runner = generator.prepare([Request(each, [0], params) for each in prompts])
        rows = min(
            runner.sequences, len(prompts), _ROWS_ON_A_CPU if runner.cache.is_cpu else runner.sequences
        )
        self._places: Sequence[int] = range(len(prompts))
        if generator.is_batch_invariant:
            rows, self._places = runner.sequences, places
        self._rows: list[tuple[int, scheduler.Sequence] | None] = [None] * rows
        self._queues = [deque[tuple[int, scheduler.Sequence]]() for _ in range(rows)]
        self._histories: dict[int, _History] = {}
        self._free, self._users = list(range(runner.pages - 1, NULL_PAGE, -1)), Counter[int]()
        # A group shares its prompt, and all prompts may share the whole pages of a system prompt and schemas.
        prefixes = [tuple(each[:-1]) for each in prompts]
        common = () if generator.is_batch_invariant else tuple(commonprefix(prefixes))  # noqa: RUF071 (they are not paths)
        self._common = common[: len(common) // PAGE_SIZE * PAGE_SIZE]
        self._unstarted, self._prefixes = Counter(prefixes), dict[tuple[int, ...], list[int]]()

    @property
    def is_idle(self) -> bool:
        """Whether there is no turn to decode."""
        return not (any(self._rows) or any(self._queues))

    def add(self, turn: Turn) -> None:
        """Queue a turn for its rollout's row."""
        request = Request(
            turn.context, [turn.seed], replace(self._params, max_new_tokens=turn.max_new_tokens)
        )
        sequence = scheduler.Sequence(request, 0, Prefix((), 1))
        self._queues[self._places[turn.number] % len(self._rows)].append((turn.number, sequence))

    def step(self) -> list[tuple[int, Completion]]:
        """Decode for a while, and return the turns that have ended, each with its rollout's number."""
        self._grow()
        for row, queue in enumerate(self._queues):
            if queue and not self._rows[row] and self._admit(*queue[0]):
                self._rows[row] = queue.popleft()
        batch, ended = [each[1] if each else None for each in self._rows], []
        for row, completion in self._generator.decode(batch, self._params, row_by_row=True):
            number, sequence = self._vacate(row)
            # A row that has ended goes on writing at its last position, so that is prefilled again.
            self._histories[number].cached = len(sequence.request.prompt) + len(completion.ids) - 2
            ended.append((number, completion))
        return ended

    def finish(self, number: int) -> None:
        """Free the keys and values of a rollout that has no further turn."""
        self._release(self._histories.pop(number).pages)

    def _grow(self) -> None:
        """Give the running turns room for the next steps, if need be at the cost of the last rows."""
        for row in range(len(self._rows)):
            while running := self._rows[row]:
                number, sequence = running
                missing = self._pages_to_reach(sequence) - len(sequence.pages)
                if self._make_room(missing, number):
                    sequence.pages += self._take(missing)
                    break
                last = max(place for place, each in enumerate(self._rows) if each)
                number, sequence = self._vacate(last)
                self._histories[number].cached = sequence.position
                self._queues[last].appendleft((number, sequence))

    def _vacate(self, row: int) -> tuple[int, scheduler.Sequence]:
        running, self._rows[row] = self._rows[row], None
        assert running is not None
        return running

    def _admit(self, number: int, sequence: scheduler.Sequence) -> bool:
        """Bring all that precedes a turn's next token into the cache, if there is room."""
        history, context = self._histories.get(number), sequence.request.prompt
        held, needed = len(history.pages) if history else 0, self._pages_to_reach(sequence)
        # One page is for the copy of a prompt's last, and one for each running turn, which will soon grow.
        if not self._make_room(needed - held + 1 + sum(map(bool, self._rows)), number):
            return False
        if history is None:
            history = self._histories[number] = self._fork(tuple(context[:-1]))
        if history.swapped is not None:
            history.pages = self._take(history.swapped.shape[3])
            kv_cache.write_pages(self._runner.cache, history.pages, history.swapped)
            history.swapped = None
        history.pages += self._take(needed - len(history.pages))
        self._prefill(context[:-1], history.pages, history.cached)
        sequence.pages = history.pages
        return True

    def _fork(self, prefix: tuple[int, ...]) -> _History:
        """Return a new history that shares a prompt's full pages, and has a copy of the rest."""
        pages, full = self._pages_of(prefix), len(prefix) // PAGE_SIZE
        own = self._share(pages[:full]) + self._take(len(pages) - full)
        if len(pages) > full:
            kv_cache.copy_pages(self._runner.cache, [(pages[-1], own[-1])])
        self._unstarted[prefix] -= 1
        if not self._unstarted[prefix] and prefix != self._common:
            self._release(self._prefixes.pop(prefix))
        return _History(len(prefix), own)

    def _pages_of(self, prefix: tuple[int, ...]) -> list[int]:
        """Return the pages of a prompt or of the common prefix. Those that were dropped come out the same."""
        if prefix not in self._prefixes:
            shared = [] if prefix == self._common else self._share(self._pages_of(self._common))
            self._prefixes[prefix] = shared + self._take(pages_for(len(prefix)) - len(shared))
            self._prefill(prefix, self._prefixes[prefix], len(shared) * PAGE_SIZE)
        return self._prefixes[prefix]

    def _prefill(self, tokens: Sequence[int], pages: list[int], cached: int) -> None:
        schedule = Schedule([Prefix(tokens, 1, pages, cached)])
        self._runner.prefill(schedule, self._generator.config.prefill_tokens)

    def _make_room(self, pages: int, spared: int) -> bool:
        """Free pages of rollouts that are not decoding, but for `spared`, and say whether that was enough."""
        if len(self._free) < pages:
            running = {each[0] for each in self._rows if each} | {spared}
            for number, history in reversed(self._histories.items()):
                if len(self._free) < pages and number not in running and history.pages:
                    in_use = history.pages[: pages_for(history.cached + 1)]
                    history.swapped = kv_cache.read_pages(self._runner.cache, in_use)
                    self._release(history.pages)
                    history.pages = []
                    self._generator.preemptions += 1
        while len(self._free) < pages and self._prefixes:
            self._release(self._prefixes.popitem()[1])
        return len(self._free) >= pages

    def _pages_to_reach(self, sequence: scheduler.Sequence) -> int:
        return pages_for(sequence.position + min(self._steps, sequence.tokens_left))

    def _take(self, count: int) -> list[int]:
        return self._share([self._free.pop() for _ in range(count)])

    def _share(self, pages: list[int]) -> list[int]:
        self._users.update(pages)
        return pages

    def _release(self, pages: Sequence[int]) -> None:
        self._users.subtract(pages)
        self._free += (page for page in pages if not self._users[page])


def decode_together(
    generator: Generator,
    params: SamplingParams,
    turns: Sequence[Turn],
    positions: int | None,
    should_stop: Callable[[], bool],
) -> list[Completion]:
    """Decode some turns as closed batches in any engine, or nothing if told to stop. No history is kept.

    `positions` is the most tokens that the model can read.
    """
    completions: list[Completion] = []
    for batch in _batches(turns, positions):
        longest = replace(params, max_new_tokens=max(turn.max_new_tokens for turn in batch))
        # The members of a group have one object as their first context, and can share its prefill.
        groups = (list(members) for _, members in groupby(batch, lambda turn: id(turn.context)))
        requests = [Request(group[0].context, [turn.seed for turn in group], longest) for group in groups]
        if not (drawn := generator.generate(requests, should_stop)):
            return []
        for turn, each in zip(batch, flatten(drawn), strict=True):
            most = turn.max_new_tokens
            completions.append(
                Completion(each.ids[:most], each.log_probs[:most], each.stopped and len(each.ids) <= most)
            )
    return completions


def _batches(turns: Sequence[Turn], positions: int | None) -> Iterator[list[Turn]]:
    """All turns of a batch may run as long as the longest, which must not take any past the last position."""
    batch: list[Turn] = []
    context = new = 0
    for turn in turns:
        context, new = max(context, len(turn.context)), max(new, turn.max_new_tokens)
        if batch and positions and context + new > positions:
            yield batch
            batch, context, new = [], len(turn.context), turn.max_new_tokens
        batch.append(turn)
    if batch:
        yield batch
