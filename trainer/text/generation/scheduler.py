"""Continuous batching: which sequences decode next, and which pages of the KV cache each one has.

A request's prompt, all but its last token, is a `Prefix` that is prefilled once. Its sequences share the
prefix's full pages, and each gets a copy of the last page if that is only partly filled. A sequence then
feeds the prompt's last token as an ordinary decode step, so that every token is drawn in the same place.

This is plain Python, and depends on nothing but the requests and the tokens drawn.
"""

from collections import deque
from collections.abc import Sequence as Items
from dataclasses import dataclass, field

from trainer.text.generation.generator import Request
from trainer.text.kernels.types import PAGE_SIZE

NULL_PAGE = 0  # the padding rows of a batch write here, and page tables are padded with it


def pages_for(tokens: int) -> int:
    """Return how many pages hold this many tokens."""
    return -(-tokens // PAGE_SIZE)


def pages_needed(sequences: int, max_length: int) -> int:
    """Return how many pages let this many sequences reach `max_length` tokens with none preempted."""
    # Each may have a copy of a partly filled page and a page in reserve, and the next in line its prefix.
    return 1 + (sequences + 1) * (pages_for(max_length) + 2)


@dataclass(eq=False)
class Prefix:
    """Tokens whose keys and values some sequences start from. It has pages once it is scheduled."""

    tokens: Items[int]
    users: int  # the sequences that have not finished with it
    pages: list[int] | None = None
    cached: int = 0  # the tokens that its pages hold before the prefill

    @property
    def full_pages(self) -> int:
        return len(self.tokens) // PAGE_SIZE


@dataclass(eq=False)
class Sequence:
    """One completion that is being decoded, with its pages of the KV cache."""

    request: Request
    index: int
    prefix: Prefix
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)  # the prefix's full pages, and then its own

    @property
    def position(self) -> int:
        """The position of the token that it feeds next."""
        return len(self.request.prompt) + len(self.ids) - 1

    @property
    def last_token(self) -> int:
        return (self.ids or self.request.prompt)[-1]

    @property
    def tokens_left(self) -> int:
        return self.request.params.max_new_tokens - len(self.ids)


@dataclass
class Schedule:
    """The prefills and page copies that must be done before the running sequences can decode."""

    prefills: list[Prefix] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # from a page, to a page
    preemptions: int = 0  # the sequences that gave up their pages to make room


class Scheduler:
    """This starts sequences in the order of their arrival, and preempts the newest when pages run out."""

    def __init__(self, max_sequences: int, pages: int) -> None:
        """`pages` must be at least what one sequence needs, by `pages_needed`."""
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.free_pages = list(range(pages - 1, NULL_PAGE, -1))
        self._max_sequences = max_sequences

    def add(self, request: Request) -> None:
        """Queue a sequence for each of the request's seeds. They all share one prefix."""
        prefix = Prefix(request.prompt[:-1], len(request.seeds))
        self.waiting += (Sequence(request, index, prefix) for index in range(len(request.seeds)))

    def schedule(self, steps: int) -> Schedule:
        """Give the running sequences room for `steps` more tokens, and then fill the free slots."""
        schedule, served = Schedule(), 0
        while served < len(self.running):
            sequence = self.running[served]
            missing = self._pages_to_reach(sequence, steps) - len(sequence.pages)
            if missing > len(self.free_pages):
                self._preempt(self.running[-1])
                schedule.preemptions += 1
                continue
            sequence.pages += self._take(missing)
            served += 1
        while self.waiting and len(self.running) < self._max_sequences and self._admit(steps, schedule):
            self.running.append(self.waiting.popleft())
        return schedule

    def finish(self, sequence: Sequence) -> None:
        """Free a running sequence's slot and pages, and its prefix's if it was the last to use them."""
        prefix = sequence.prefix
        self.running.remove(sequence)
        self.free_pages += sequence.pages[prefix.full_pages :]
        sequence.pages, prefix.users = [], prefix.users - 1
        if not prefix.users:
            self.free_pages += prefix.pages or ()

    def _admit(self, steps: int, schedule: Schedule) -> bool:
        """Give the first waiting sequence its pages, if there are enough."""
        sequence, prefix = self.waiting[0], self.waiting[0].prefix
        own = self._pages_to_reach(sequence, steps) - prefix.full_pages
        shared = pages_for(len(prefix.tokens)) if prefix.pages is None else 0
        # A page is left for each running sequence, or the newcomer would be preempted at once.
        if own + shared + len(self.running) > len(self.free_pages):
            return False
        if prefix.pages is None:
            prefix.pages = self._take(shared)
            schedule.prefills.append(prefix)
        sequence.pages = prefix.pages[: prefix.full_pages] + self._take(own)
        if len(prefix.pages) > prefix.full_pages:
            schedule.copies.append((prefix.pages[-1], sequence.pages[prefix.full_pages]))
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """Put a sequence back in the queue. It keeps its tokens, which are prefilled again later."""
        self.finish(sequence)
        sequence.prefix = Prefix([*sequence.request.prompt, *sequence.ids][:-1], 1)
        self.waiting.appendleft(sequence)

    def _pages_to_reach(self, sequence: Sequence, steps: int) -> int:
        return pages_for(sequence.position + min(steps, sequence.tokens_left))

    def _take(self, count: int) -> list[int]:
        return [self.free_pages.pop() for _ in range(count)]
