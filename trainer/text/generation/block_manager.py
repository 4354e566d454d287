"""Which pages of the KV cache hold whose keys and values.

A prompt, all but its last token, is a prefix that is prefilled once. Its sequences share the prefix's full
pages, and each gets a copy of the last page if that is only partly filled. A sequence then feeds the prompt's
last token as an ordinary decode step, so that every token is drawn in the same place.

This is plain Python. It lists the `Operation`s that the device must do, and `ModelRunner` does them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainer.text.kernels.types import PAGE_SIZE

NULL_PAGE = 0  # the padding rows of a batch write here, and page tables are padded with it


def pages_for(tokens: int) -> int:
    """Return how many pages hold this many tokens."""
    return -(-tokens // PAGE_SIZE)


def pages_needed(sequences: int, max_length: int) -> int:
    """Return how many pages let this many sequences reach `max_length` tokens with none preempted."""
    # Each may have a copy of a partly filled page and a page in reserve, and the next in line its prefix.
    return 1 + (sequences + 1) * (pages_for(max_length) + 2)


class Prefix(NamedTuple):
    """Tokens that sequences start from. Equal ones are shared."""

    ids: tuple[int, ...]
    # Its first tokens, in whole pages, that others begin with too, such as a system prompt and its schemas.
    common: int = 0

    def begins_with(self, other: "Prefix") -> bool:
        """Say whether this has the other's keys and values at its start."""
        return self.ids[: len(other.ids)] == other.ids


@dataclass(eq=False)
class PageTable:
    """The keys and values of a sequence's first `cached` tokens: in pages, or swapped to the host."""

    pages: list[int] = field(default_factory=list)
    cached: int = 0
    swapped_pages: int = 0
    swapped: Any = None  # their content, which the runner keeps here


class Prefill(NamedTuple):
    """Compute the keys and values of `tokens`, after the first `cached` of them, into some pages."""

    tokens: Sequence[int]
    pages: list[int]
    cached: int


class Copy(NamedTuple):
    """Copy one page to another."""

    source: int
    target: int


class Swap(NamedTuple):
    """Move a table's content from some pages to the host if `is_out`, and otherwise back into them."""

    table: PageTable
    pages: list[int]
    is_out: bool


Operation = Prefill | Copy | Swap


class BlockManager:
    """This hands out pages, counts the users of each, and keeps a prefix until its sequences have started."""

    def __init__(self, pages: int) -> None:
        self.free_pages, self._users = list(range(pages - 1, NULL_PAGE, -1)), Counter[int]()
        self._prefixes, self._expected = dict[Prefix, list[int]](), Counter[Prefix]()
        self._operations: list[Operation] = []

    def expect(self, prefix: Prefix) -> None:
        """Note that one more sequence will `fork` from a prefix."""
        self._expected[prefix] += 1

    def pages_to_fork(self, prefix: Prefix, length: int) -> int:
        """Return the most pages that it takes to `fork` a sequence with room for `length` tokens."""
        shared = 0 if prefix in self._prefixes else pages_for(len(prefix.ids))
        return shared + pages_for(length) - len(prefix.ids) // PAGE_SIZE

    def fork(self, prefix: Prefix, *, keep: bool = False) -> PageTable:
        """Return a new table that shares a prefix's full pages, and has a copy of the rest.

        With `keep`, the prefix stays for sequences that are not expected yet, until its pages are needed.
        """
        pages, full = self._pages_of(prefix), len(prefix.ids) // PAGE_SIZE
        own = self._share(pages[:full]) + self._take(len(pages) - full)
        if len(pages) > full:  # the copy holds on to its source, which nothing else may write until then
            self._operations.append(Copy(self._share(pages[-1:])[0], own[-1]))
        self._expected[prefix] -= 1
        if not self._expected[prefix]:
            del self._expected[prefix]
            self._release([] if keep else self._prefixes.pop(prefix))
        return PageTable(own, len(prefix.ids))

    def reserve(self, table: PageTable, length: int) -> None:
        """Give a table pages for `length` tokens, and bring back what it has swapped out."""
        if table.swapped_pages:
            table.pages, table.swapped_pages = self._take(table.swapped_pages), 0
            self._operations.append(Swap(table, list(table.pages), is_out=False))
        table.pages += self._take(pages_for(length) - len(table.pages))

    def prefill(self, table: PageTable, tokens: Sequence[int]) -> None:
        """Compute those of a sequence's tokens that its table does not hold yet."""
        if table.cached < len(tokens):
            self._operations.append(Prefill(tokens, list(table.pages), table.cached))
            table.cached = len(tokens)

    def swap_out(self, table: PageTable) -> None:
        """Free a table's pages, and keep their content on the host."""
        in_use = table.pages[: pages_for(table.cached + 1)]
        self._operations.append(Swap(table, in_use, is_out=True))
        self._release(table.pages)
        table.pages, table.swapped_pages = [], len(in_use)

    def free(self, table: PageTable) -> None:
        """Free a table's pages, and forget their content."""
        self._release(table.pages)
        table.pages, table.cached, table.swapped_pages, table.swapped = [], 0, 0, None

    def drop_a_prefix(self) -> bool:
        """Let go of a prefix, which is prefilled again if it is needed, and say whether there was one."""
        if not self._prefixes:
            return False
        self._release(self._prefixes.popitem()[1])
        return True

    def drop_an_unused_prefix(self) -> bool:
        """Let go of the oldest prefix that no sequence waits for, if that frees a page, and say so."""
        for prefix, pages in self._prefixes.items():
            if pages and self._users[pages[-1]] == 1 and prefix not in self._expected:
                self._release(self._prefixes.pop(prefix))
                return True
        return False

    def take_operations(self) -> list[Operation]:
        """Return what the device must do, in order, before pages are next handed out."""
        operations, self._operations = self._operations, []
        self._release([each.source for each in operations if isinstance(each, Copy)])
        return operations

    def _pages_of(self, prefix: Prefix) -> list[int]:
        if prefix not in self._prefixes:
            common = Prefix(prefix.ids[: prefix.common])
            shared = self._share(self._pages_of(common)) if prefix.common else []
            table = PageTable(
                shared + self._take(pages_for(len(prefix.ids)) - len(shared)), len(shared) * PAGE_SIZE
            )
            self.prefill(table, prefix.ids)
            self._prefixes[prefix] = table.pages
        return self._prefixes[prefix]

    def _take(self, count: int) -> list[int]:
        return self._share([self.free_pages.pop() for _ in range(count)])

    def _share(self, pages: list[int]) -> list[int]:
        self._users.update(pages)
        return pages

    def _release(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                self.free_pages.append(page)
