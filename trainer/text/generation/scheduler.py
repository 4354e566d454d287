"""Continuous batching: which sequences decode next. It depends only on the requests and the tokens drawn.

A matrix product rounds a row differently in a batch of another shape. That matters where the batch is a
matter of timing, as with tools, or of the number of ranks, as in an exact run. With `fixed_rows`, nothing
that a sequence computes depends on the others:

- Every decode step has the same number of rows, and request n always takes row n modulo that number.
- Attention sums over a row's own keys alone, in an order that its length decides.
- A prompt, and each tool result, is prefilled in a pass of its own.
- When pages run out, keys and values are swapped to the host. Computing them again would round differently.

An agent may go on from any of its earlier turns, or from one of them twice at once, so what the cache holds
for it is a matter of timing too. Its requests have `prompt_lengths`. The keys and values of their prompts
come from one prefill for each turn, and never from decoding, so they are the same whether kept or made anew.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from trainer.text.generation.block_manager import BlockManager, Operation, PageTable, Prefix, pages_for
from trainer.text.generation.generator import Request
from trainer.text.kernels.types import PAGE_SIZE


@dataclass(eq=False)
class Sequence:
    """One completion that is being decoded. It has a `table` once admitted, or from its last turn."""

    request: Request
    prefix: Prefix  # the start of its prompt, which it may share with others
    table: PageTable | None = None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    # What the images of its prompt add to a later token's rotary position. The runner works it out.
    shift: int | None = None

    @property
    def position(self) -> int:
        """The position of the token that it feeds next."""
        return len(self.request.prompt.ids) - 1 + len(self.ids)

    @property
    def last_token(self) -> int:
        """The token that it feeds next."""
        return (self.ids or self.request.prompt.ids)[-1]

    @property
    def tokens_left(self) -> int:
        """The most tokens that it may still draw."""
        return self.request.params.max_new_tokens - len(self.ids)

    @property
    def pages(self) -> list[int]:
        """Its pages of the KV cache: the prefix's full ones, and then its own."""
        return self.table.pages if self.table else []


class History(NamedTuple):
    """What a conversation keeps of its last turn: a table, and the tokens whose keys and values it has."""

    tokens: Prefix
    table: PageTable
    sequence: Sequence


def prefix_of(request: Request) -> Prefix:
    """Return the part of a request's prompt that is prefilled."""
    return Prefix(tuple(request.prompt.ids[:-1]))


class Scheduler:
    """This starts sequences in the order of their arrival, and preempts the newest when pages run out."""

    def __init__(
        self, rows: int, blocks: BlockManager, *, fixed_rows: bool = False, common: Prefix | None = None
    ) -> None:
        """`rows` is the most sequences that run at once. `blocks` must have `pages_needed` for one.

        `common` is whole pages that many of the prompts begin with.
        """
        self._common = common
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.fixed_rows, self.preemptions, self._rows, self._blocks = fixed_rows, 0, rows, blocks
        # With fixed rows, a conversation keeps its keys and values between turns.
        self.histories: dict[int, History] = {}
        self._idle: dict[PageTable, None] = {}  # the tables in pages that no running sequence has, in order

    @property
    def batch(self) -> list[Sequence | None]:
        """The rows of the next decode step. None is padding."""
        if not self.fixed_rows:
            return list(self.running)
        by_row = {self._row_of(each): each for each in self.running}
        return [by_row.get(row) for row in range(self._rows)]

    def add(self, request: Request) -> Sequence:
        """Queue a request. If it goes on from its conversation's last turn, it starts from those pages."""
        begun = request.begun
        sequence = Sequence(request, self._shared_prefix(request), None, [*begun.ids], [*begun.log_probs])
        if request.conversation in self.histories:
            if reusable := _reusable(self.histories[request.conversation], sequence):
                sequence.table = self.histories.pop(request.conversation).table
                sequence.table.cached = reusable
            self.end(request.conversation)
        if sequence.table is None:
            self._blocks.expect(sequence.prefix)
        self.waiting.append(sequence)
        return sequence

    def schedule(self, steps: int) -> list[Operation]:
        """Give the running sequences room for `steps` more tokens, and then fill the free rows."""
        served = 0
        while served < len(self.running):
            if self._grow(self.running[served], steps):
                served += 1
            else:
                self._preempt(self.running[-1])
        taken = {self._row_of(each) for each in self.running} if self.fixed_rows else set()
        for sequence in list(self.waiting) if len(self.running) < self._rows else ():
            if self.fixed_rows and self._row_of(sequence) in taken:
                continue
            if len(self.running) == self._rows or not self._admit(sequence, steps):
                break
            taken.add(self._row_of(sequence))
        return self._blocks.take_operations()

    def finish(self, sequence: Sequence, kept: int) -> None:
        """Free a running sequence's row. Its completion has `kept` tokens, after any cut at a stop string."""
        table, request = sequence.table, sequence.request
        assert table is not None
        self.running.remove(sequence)
        if not self.fixed_rows or request.conversation is None:
            return self._blocks.free(table)
        # A row that has ended goes on writing at its last position, so that is prefilled again.
        table.cached = len(request.prompt.ids) - 1 + (0 if request.prompt_lengths else kept - 1)
        held = Prefix((*request.prompt.ids, *sequence.ids)[: table.cached])
        self.end(request.conversation)  # an agent may have had another request under way
        self.histories[request.conversation], self._idle[table] = History(held, table, sequence), None

    def end(self, conversation: int) -> None:
        """Free the keys and values of a conversation that has no further turn."""
        if history := self.histories.pop(conversation, None):
            self._idle.pop(history.table, None)
            self._blocks.free(history.table)

    def _shared_prefix(self, request: Request) -> Prefix:
        """Return the start of a request's prompt that is prefilled once for all that have it."""
        whole = prefix_of(request)
        if self.fixed_rows and request.prompt_lengths:
            first = whole.ids[: request.prompt_lengths[0] - 1]
            common = min(request.common_length, len(first) - 1) // PAGE_SIZE * PAGE_SIZE
            return Prefix(first, max(0, common))
        if self._common and whole != self._common and whole.begins_with(self._common):
            return whole._replace(common=len(self._common.ids))
        return whole

    def _grow(self, sequence: Sequence, steps: int) -> bool:
        """Give a running sequence pages for its next steps, and say whether there were enough."""
        length = _length_after(sequence, steps)
        if pages_for(length) > len(sequence.pages):
            while pages_for(length) - len(sequence.pages) > len(self._blocks.free_pages):
                if not (self._make_room() or self._blocks.drop_a_prefix()):
                    return False
            assert sequence.table is not None
            self._blocks.reserve(sequence.table, length)
        return True

    def _admit(self, sequence: Sequence, steps: int) -> bool:
        """Bring all that precedes a waiting sequence's next token into the cache, if there is room."""
        blocks, length = self._blocks, _length_after(sequence, steps)

        def missing() -> int:
            if sequence.table is None:
                return blocks.pages_to_fork(sequence.prefix, length)
            return max(pages_for(length), sequence.table.swapped_pages) - len(sequence.pages)

        # A page is left for each running sequence, or the newcomer would be preempted at once.
        while missing() + len(self.running) > len(blocks.free_pages):
            if not (self._make_room(sequence.table) or (not self.running and blocks.drop_a_prefix())):
                return False
        lengths = sequence.request.prompt_lengths if self.fixed_rows else ()
        table = sequence.table = sequence.table or blocks.fork(sequence.prefix, keep=bool(lengths))
        self._idle.pop(table, None)
        blocks.reserve(table, length)
        for end in (each - 1 for each in lengths if each - 1 > table.cached):
            blocks.prefill(table, sequence.request.prompt.ids[:end])
        blocks.prefill(table, [*sequence.request.prompt.ids, *sequence.ids][:-1])
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """Put a running sequence back at the head of the queue. It keeps the tokens that it has drawn."""
        assert sequence.table is not None
        self.running.remove(sequence)
        self.waiting.insert(0, sequence)
        self.preemptions += 1
        if self.fixed_rows:
            sequence.table.cached = sequence.position
            self._blocks.swap_out(sequence.table)
        else:  # long completions would soon fill the host's memory, so they are prefilled again
            self._blocks.free(sequence.table)

    def _make_room(self, spared: PageTable | None = None) -> bool:
        """Drop an unused prefix, or swap out the conversation that was last to leave its row, if any."""
        if self._blocks.drop_an_unused_prefix():
            return True
        if table := next((each for each in reversed(self._idle) if each is not spared), None):
            del self._idle[table]
            self._blocks.swap_out(table)
            self.preemptions += 1
        return table is not None

    def _row_of(self, sequence: Sequence) -> int:
        return sequence.request.number % self._rows


def _reusable(history: History, sequence: Sequence) -> int:
    """Return how many of a sequence's first tokens can take their keys and values from a history."""
    whole, request, earlier = prefix_of(sequence.request), sequence.request, history.sequence
    if not request.prompt_lengths:
        return len(history.tokens.ids) * whole.begins_with(history.tokens)
    reusable = 0
    for own, theirs in zip(request.prompt_lengths, earlier.request.prompt_lengths, strict=False):
        if own != theirs or whole.ids[reusable : own - 1] != history.tokens.ids[reusable : own - 1]:
            break
        reusable = own - 1
    return reusable * (sequence.prefix == earlier.prefix)


def _length_after(sequence: Sequence, steps: int) -> int:
    return sequence.position + min(steps, sequence.tokens_left)
