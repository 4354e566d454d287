"""Continuous batching: which sequences decode next. It depends only on the requests and the tokens drawn.

A matrix product rounds a row differently in a batch of another shape. That matters where the batch is a
matter of timing, as with tools, or of the number of ranks, as in an exact run. With `fixed_rows`, nothing
that a sequence computes depends on the others:

- Every decode step has the same number of rows, and request n always takes row n modulo that number.
- Attention sums over a row's own keys alone, in an order that its length decides.
- A prompt, and each tool result, is prefilled in a pass of its own.
- When pages run out, keys and values are swapped to the host. Computing them again would round differently.
"""

from dataclasses import dataclass, field

from trainer.text.generation.block_manager import BlockManager, Operation, PageTable, Prefix, pages_for
from trainer.text.generation.generator import Request


@dataclass(eq=False)
class Sequence:
    """One completion that is being decoded. It has a `table` once admitted, or from its last turn."""

    request: Request
    prefix: Prefix
    table: PageTable | None = None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def position(self) -> int:
        """The position of the token that it feeds next."""
        return len(self.prefix.ids) + len(self.ids)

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


def prefix_of(request: Request) -> Prefix:
    """Return the part of a request's prompt that is prefilled."""
    return Prefix(tuple(request.prompt.ids[:-1]), request.prompt.cache_key)


class Scheduler:
    """This starts sequences in the order of their arrival, and preempts the newest when pages run out."""

    def __init__(self, rows: int, blocks: BlockManager, *, fixed_rows: bool = False) -> None:
        """`rows` is the most sequences that run at once. `blocks` must have `pages_needed` for one."""
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.fixed_rows, self.preemptions, self._rows, self._blocks = fixed_rows, 0, rows, blocks
        # With fixed rows, a conversation keeps its keys and values between turns, by the tokens they are of.
        self.histories: dict[int, tuple[Prefix, PageTable]] = {}
        self._idle: dict[PageTable, None] = {}  # the tables in pages that no running sequence has, in order

    @property
    def batch(self) -> list[Sequence | None]:
        """The rows of the next decode step. None is padding."""
        if not self.fixed_rows:
            return list(self.running)
        by_row = {self._row_of(each): each for each in self.running}
        return [by_row.get(row) for row in range(self._rows)]

    def add(self, request: Request) -> None:
        """Queue a request. If it goes on from its conversation's last turn, it starts from those pages."""
        sequence = Sequence(request, prefix_of(request))
        if request.conversation in self.histories:
            if sequence.prefix.begins_with(self.histories[request.conversation][0]):
                sequence.table = self.histories.pop(request.conversation)[1]
            self.end(request.conversation)
        if sequence.table is None:
            self._blocks.expect(sequence.prefix)
        self.waiting.append(sequence)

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
        table.cached = len(sequence.prefix.ids) + kept - 1
        held = Prefix((*request.prompt.ids, *sequence.ids)[: table.cached], request.prompt.cache_key)
        self.histories[request.conversation], self._idle[table] = (held, table), None

    def end(self, conversation: int) -> None:
        """Free the keys and values of a conversation that has no further turn."""
        if history := self.histories.pop(conversation, None):
            self._idle.pop(history[1], None)
            self._blocks.free(history[1])

    def _grow(self, sequence: Sequence, steps: int) -> bool:
        """Give a running sequence pages for its next steps, and say whether there were enough."""
        length = _length_after(sequence, steps)
        if pages_for(length) > len(sequence.pages):
            while pages_for(length) - len(sequence.pages) > len(self._blocks.free_pages):
                if not (self._swap_one_out() or self._blocks.drop_a_prefix()):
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
            return pages_for(length) - len(sequence.pages)

        # A page is left for each running sequence, or the newcomer would be preempted at once.
        while missing() + len(self.running) > len(blocks.free_pages):
            if not (self._swap_one_out(sequence.table) or (not self.running and blocks.drop_a_prefix())):
                return False
        table = sequence.table = sequence.table or blocks.fork(sequence.prefix)
        self._idle.pop(table, None)
        blocks.reserve(table, length)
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

    def _swap_one_out(self, spared: PageTable | None = None) -> bool:
        """Swap out the conversation that was last to leave its row, and say whether there was one."""
        if table := next((each for each in reversed(self._idle) if each is not spared), None):
            del self._idle[table]
            self._blocks.swap_out(table)
            self.preemptions += 1
        return table is not None

    def _row_of(self, sequence: Sequence) -> int:
        return sequence.request.number % self._rows


def _length_after(sequence: Sequence, steps: int) -> int:
    return sequence.position + min(steps, sequence.tokens_left)
