"""Deal a step's trajectories out to the ranks, and cut each rank's into micro-batches.

The result depends on the trajectories' lengths alone, so every rank works out the same one.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal

from more_itertools import divide, map_reduce, sliced

from trainer.text.types import Trajectory

Members = list[Trajectory]
# Where micro-batches hold a number of sequences, the order in which a rank takes its groups: as they are
# given, or by length for less padding. With `whole_step` a group keeps its rank in all of a step's updates.
Order = Literal["given", "longest_first", "shortest_first", "whole_step"]
# A further pass costs about as much as this many tokens, since it handles every weight's gradient again.
_TOKENS_WORTH_A_PASS = 256
# Packing by length saves a completion of L tokens about the time of L^2 / 2^16 tokens of a pass. That is
# computed, for models of 1.5B to 8B on an H100. Up to `_LONG_COMPLETION` tokens, it is not worth a change.
_SCORES_WORTH_A_TOKEN = 2**16
_LONG_COMPLETION = 2048


def groups_of(trajectories: Sequence[Trajectory]) -> list[Members]:
    """Return the trajectories of each prompt, by the groups' numbers."""
    by_number = map_reduce(trajectories, lambda each: each.group)
    return [by_number[number] for number in sorted(by_number)]


def sharing_a_prompt(trajectories: Sequence[Trajectory]) -> list[Members]:
    """Return the neighbours that have one group and prompt. An environment can give a group several."""
    return [list(run) for _, run in groupby(trajectories, lambda each: (each.group, each.prompt))]


def packed_tokens(members: Sequence[Trajectory]) -> int:
    """Count the tokens that a pass feeds for part of a group: its prompt once, and no last token."""
    prompts = sum(len(run[0].prompt_ids) for run in sharing_a_prompt(members))
    return prompts + sum(len(each.completion_ids) - 1 for each in members)


def pack_by_tokens(
    trajectories: Sequence[Trajectory], budget: int, dp_size: int, *, whole_groups: bool
) -> list[list[Members]]:
    """Return each rank's micro-batches, of at most `budget` tokens unless one trajectory alone has more.

    A group is split where it exceeds the budget, or without `whole_groups` a rank's fair share. The pieces go
    to the least loaded rank from the largest down, and there into the first micro-batch that has room.
    """
    groups = groups_of(trajectories)
    fair_share = -(-sum(map(packed_tokens, groups)) // dp_size)
    limit = budget if whole_groups else min(budget, fair_share)
    pieces = [piece for group in groups for piece in _split(group, limit)]
    micro_batches: list[list[Members]] = [[] for _ in range(dp_size)]
    sizes: list[list[int]] = [[] for _ in range(dp_size)]
    for piece in sorted(pieces, key=packed_tokens, reverse=True):
        rank, size = min(range(dp_size), key=lambda rank: sum(sizes[rank])), packed_tokens(piece)
        place = next((n for n, taken in enumerate(sizes[rank]) if taken + size <= budget), None)
        if place is None:
            micro_batches[rank].append(piece)
            sizes[rank].append(size)
        else:
            micro_batches[rank][place] += piece
            sizes[rank][place] += size
    return _in_order_of(trajectories, micro_batches)


def gains_from_like_lengths(trajectories: Sequence[Trajectory]) -> bool:
    """Say whether `pack_by_length` saves more time in attention than its repeated prompts cost."""
    lengths = [len(each.completion_ids) for each in trajectories]
    if max(lengths, default=0) <= _LONG_COMPLETION:
        return False
    apart = sum(packed_tokens([each]) for each in trajectories)
    repeated = apart - sum(map(packed_tokens, groups_of(trajectories)))
    return sum(length**2 for length in lengths) > repeated * _SCORES_WORTH_A_TOKEN


def pack_by_length(trajectories: Sequence[Trajectory], budget: int, dp_size: int) -> list[list[Members]]:
    """Return micro-batches as `pack_by_tokens` does, but each of trajectories that are about equally long.

    In deterministic mode, FlashAttention's backward pass gives every sequence the same share of the GPU, so
    the longest sets the time. Here groups are split, and the trajectories go to the least loaded rank from
    the longest down. Short ones do not fill an earlier micro-batch, whose long ones would lose their share.
    """
    micro_batches: list[list[Members]] = [[] for _ in range(dp_size)]
    loads, room = [0] * dp_size, [0] * dp_size
    for each in sorted(trajectories, key=lambda each: each.length, reverse=True):
        rank, size = loads.index(min(loads)), packed_tokens([each])
        if size > room[rank]:
            micro_batches[rank].append([])
            room[rank] = budget
        micro_batches[rank][-1].append(each)
        loads[rank] += size
        room[rank] -= size
    return _in_order_of(trajectories, micro_batches)


def deal_out(
    trajectories: Sequence[Trajectory], dp_size: int, order: Order, groups_in_step: int
) -> list[Members]:
    """Return each rank's share when it takes as many groups as the others, and consecutive ones."""
    numbers = (
        range(groups_in_step) if order == "whole_step" else dict.fromkeys(each.group for each in trajectories)
    )
    shares = map(set, divide(dp_size, numbers))
    return [[each for each in trajectories if each.group in share] for share in shares]


def pack_by_count(
    trajectories: Members, size: int, order: Order = "given", *, pads: bool = False
) -> list[Members]:
    """Return one rank's micro-batches of at most `size` sequences: whole groups where they fit, or slices.

    Where the model `pads` its rows, going from the longest down also starts a new one if that saves enough.
    """
    groups = [list(members) for _, members in groupby(trajectories, lambda each: each.group)]
    if order in ("longest_first", "shortest_first"):
        groups.sort(key=lambda group: group[0].length, reverse=order == "longest_first")
    micro_batches: list[Members] = []
    for done, group in enumerate(groups):
        room = size - len(micro_batches[-1]) if micro_batches else 0
        saved = 0
        if room and pads and order == "longest_first":
            saved = (micro_batches[-1][0].length - group[0].length) * min(len(groups) - done, room)
        if len(group) <= room and saved <= _TOKENS_WORTH_A_PASS:
            micro_batches[-1] += group
        else:
            micro_batches += sliced(group, size)
    return micro_batches


def _in_order_of(trajectories: Sequence[Trajectory], by_rank: list[list[Members]]) -> list[list[Members]]:
    """Sort each micro-batch as the trajectories were given, so that those of one prompt are neighbours."""
    order = {each: number for number, each in enumerate(trajectories)}
    return [[sorted(members, key=order.__getitem__) for members in own] for own in by_rank]


def _split(group: Members, limit: int) -> Iterator[Members]:
    piece: Members = []
    for each in group:
        if piece and packed_tokens([*piece, each]) > limit:
            yield piece
            piece = []
        piece.append(each)
    yield piece
