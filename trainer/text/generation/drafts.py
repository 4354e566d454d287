"""Speculative decoding from n-grams: which tokens to draft, and when that pays.

A drafted token is kept only if the sequence's own noise draws it anyway, so no sample depends on the drafter.
Nothing here reads a clock. What is drafted follows from the tokens so far, and so is the same in a rerun.
"""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Literal

import numpy as np

from trainer.text.generation.scheduler import Sequence
from trainer.text.kernels import plain

Drafts = dict[Sequence, list[int]]

ROWS_WITH_DRAFTS = 128  # the most rows to which drafts fill a batch
_AUTO_TOKENS, _FEW_SEQUENCES = 4, 8
_ALLOWED_LOSS, _MOST_CREDIT = 0.02, 2.0  # as a share of the decode steps, and in steps

# An earlier place votes for the token that followed it, twice as strongly for each further token that
# matches. With this many votes for "something else", the chances fit SmolLM2-135M's on GSM8K.
_LONGEST_NGRAM, _PLACES_FOR_EACH, _OTHER_VOTES, _CANDIDATES = 6, 16, 8, 4
_BOUNDARY = -1
_LONG_TEXT = 80_000  # the tokens whose search doubles the time of a draft


class NgramDrafter:
    """This proposes what has followed a sequence's last tokens in its prompt, its text or its group's."""

    def __init__(self, vocabulary: int) -> None:
        self._side = plain.block_size(vocabulary)
        self._groups: dict[Hashable, dict[Sequence, array[int]]] = defaultdict(dict)

    def join(self, sequence: Sequence, *, alone: bool) -> None:
        """Let a sequence's text serve its group, unless it is `alone` or a turn of a conversation."""
        self._groups[_group_of(sequence, alone)].setdefault(sequence, array("i"))

    def leave(self, sequence: Sequence) -> None:
        """Forget a finished sequence, unless its group can still draft from it."""
        self._groups.pop(sequence, None)

    def text_length(self, sequence: Sequence, *, alone: bool) -> int:
        """Return about how many tokens a sequence's draft is sought in."""
        group = self._groups[_group_of(sequence, alone)]
        return len(sequence.request.prompt.ids) + sum(len(each.ids) for each in group)

    def propose(self, sequence: Sequence, *, alone: bool) -> Iterator[tuple[int, float]]:
        """Yield a sequence's next tokens, each with the chance that it and those before it are drawn."""
        text = self._text_of(self._groups[_group_of(sequence, alone)], sequence)
        latest = [*sequence.request.prompt.ids[-_LONGEST_NGRAM:], *sequence.ids[-_LONGEST_NGRAM:]]
        places, weights = np.flatnonzero(text == latest[-1]), dict[int, int]()
        places = places[text[places + 1] != _BOUNDARY]
        for matched in range(min(_LONGEST_NGRAM, len(latest))):
            places = places[text[places - matched] == latest[-1 - matched]]
            weights |= dict.fromkeys(places[-_PLACES_FOR_EACH:].tolist(), 2**matched)
        offset, chance = len(sequence.ids), 1.0
        while followers := {at + 1: int(text[at + 1]) for at in weights if text[at + 1] != _BOUNDARY}:
            votes = Counter[int]()
            for at, token in followers.items():
                votes[token] += weights[at - 1]
            total = votes.total() + _OTHER_VOTES
            own, token = max(
                (1 / (1 + (total / count - 1) * self._handicap(sequence, offset, token)), token)
                for token, count in votes.most_common(_CANDIDATES)
            )
            offset, chance = offset + 1, chance * own
            yield token, chance
            agreeing = (at for at, follower in followers.items() if follower == token)
            weights = {at: min(2 * weights[at - 1], 2**_LONGEST_NGRAM) for at in agreeing}

    def _handicap(self, sequence: Sequence, offset: int, token: int) -> float:
        """Return the factor by which the noise at a place multiplies the odds against a token.

        The noise is known before the logits are. A likely token has rivals in its own block of `plain.draw`
        only in the first block, where the digits and the punctuation are.
        """
        if sequence.request.params.greedy:
            return 1.0
        block, inside = divmod(token, self._side)
        races = (block, block or self._side + inside)
        return sum(exponential(sequence.request.seed, 2 * self._side * offset + each) for each in races)

    @staticmethod
    def _text_of(group: dict[Sequence, "array[int]"], sequence: Sequence) -> np.ndarray:
        """Return the group's prompt and its completions so far, each between boundaries."""
        prompt, boundary = sequence.request.prompt.ids, np.array([_BOUNDARY], np.int32)
        for number, (member, ids) in enumerate(group.items()):
            start = prompt[-_LONGEST_NGRAM:] if number else prompt
            ids.extend(member.ids[len(ids) - len(start) :] if ids else [*start, *member.ids])
        return np.concatenate([part for ids in group.values() for part in (np.asarray(ids), boundary)])


@dataclass(frozen=True)
class DraftCosts:
    """What drafting adds to a decode step, as shares of the step of a single sequence."""

    row: float  # for each row of the batch
    host: float  # for each sequence that the host drafts for, in a short text

    @classmethod
    def of(cls, weight_bytes: int, *, on_a_gpu: bool) -> "DraftCosts":
        """Estimate them from the time to read the weights once, which is most of a small batch's step."""
        seconds = weight_bytes / 2.5e12 + 1e-3 if on_a_gpu else weight_bytes / 5e9
        return cls(1 / 256 if on_a_gpu else 1 / 16, 2e-4 / seconds)


class Speculation:
    """This chooses a rollout's drafts. With `auto` it keeps an account of their gain, in decode steps.

    The account earns 2% of every step, and `auto` drafts only while it is in credit. So by the estimated
    costs, drafts that are never accepted slow a rollout by 2% and one step.
    """

    def __init__(self, tokens: int | Literal["auto"], drafter: NgramDrafter, costs: DraftCosts) -> None:
        # A model can be so small that the host takes longer over a draft than the model over a token.
        self.tokens = _AUTO_TOKENS * (costs.host < 1 / 2) if tokens == "auto" else tokens
        self.drafter, self._is_auto, self._costs, self._credit = drafter, tokens == "auto", costs, 0.0

    def most_tokens(self, *, fixed_rows: bool) -> int:
        """Return the length of the longest draft. With fixed rows, `auto` could not follow the batch."""
        return 0 if self._is_auto and fixed_rows else self.tokens

    def drafts(self, running: list[Sequence], *, fixed_rows: bool) -> Drafts | None:
        """Return the tokens to verify, or None if it is not the time. With fixed rows, groups share none."""
        count, most = len(running), self.most_tokens(fixed_rows=fixed_rows)
        free = most * count if fixed_rows else ROWS_WITH_DRAFTS - count
        is_due = not self._is_auto or (count <= _FEW_SEQUENCES and self._credit > 0)
        if not (most and free > 0 and is_due):
            return None
        # A row is worth its cost if its chance is above the share of the step that grows with the rows.
        least, offers = 1 - 1 / self._step_cost(count) + self._costs.host if self._is_auto else 0, []
        for each in running:
            own = islice(self.drafter.propose(each, alone=fixed_rows), min(most, each.tokens_left - 1))
            offers += [(chance, each, token) for token, chance in takewhile(lambda it: it[1] >= least, own)]
        found: Drafts = {}
        for _, each, token in sorted(offers, key=lambda offer: -offer[0])[
            :free
        ]:  # chances fall along a draft
            found.setdefault(each, []).append(token)
        searches = sum(1 + self.drafter.text_length(each, alone=fixed_rows) / _LONG_TEXT for each in running)
        spent = searches * self._costs.host + sum(map(len, found.values())) * self._costs.row
        self._credit -= spent / self._step_cost(count)
        return found

    def observe(self, steps: int, sequences: int, accepted: int) -> None:
        """Note some decode steps of so many sequences, in which so many drafted tokens were accepted."""
        self._credit = min(_MOST_CREDIT, self._credit + steps * _ALLOWED_LOSS + accepted / sequences)

    def _step_cost(self, sequences: int) -> float:
        return 1 + sequences * self._costs.row


def exponential(seed: int, counter: int) -> float:
    """Return one of the numbers of `plain.exponential_noise`, which for so few is quicker without torch."""
    state = (seed + (counter + 1) * plain.GAMMA) % 2**64
    state = (state ^ state >> 30) * plain.FIRST_MULTIPLIER % 2**64
    state = (state ^ state >> 27) * plain.SECOND_MULTIPLIER % 2**64
    return -math.log((((state ^ state >> 31) >> 12) + 0.5) * 2.0**-52)


def _group_of(sequence: Sequence, alone: bool) -> Hashable:
    return sequence if alone or sequence.request.conversation is not None else sequence.prefix
