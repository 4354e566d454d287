from hypothesis import given, settings, strategies as st

from trainer.text.data.packing import (
    deal_out,
    gains_from_like_lengths,
    groups_of,
    pack_by_count,
    pack_by_length,
    pack_by_tokens,
    packed_tokens,
)
from trainer.text.types import Prompt, Trajectory

GROUPS = st.lists(
    st.tuples(st.integers(1, 20), st.lists(st.integers(1, 40), min_size=1, max_size=6)),
    min_size=1,
    max_size=9,
)


def trajectories(groups):
    return [
        Trajectory(Prompt([1] * prompt), [2] * length, n)
        for n, (prompt, own) in enumerate(groups)
        for length in own
    ]


def tokens(members):
    return sum(map(packed_tokens, groups_of(members)))


def lengths(micro_batches):
    return [[len(each.completion_ids) for each in members] for members in micro_batches]


def test_ranks_are_balanced_by_tokens_and_not_by_count():
    batch = trajectories([(1, [30, 30]), (1, [10, 10]), (1, [10, 10]), (1, [10, 10])])
    first, second = pack_by_tokens(batch, 40, 2, whole_groups=True)
    assert (lengths(first), lengths(second)) == ([[30], [10, 10, 10, 10]], [[30], [10, 10]])
    first, second = pack_by_tokens(batch, 60, 2, whole_groups=True)
    assert (lengths(first), lengths(second)) == ([[30, 30]], [[10] * 6])


def test_one_long_group_is_spread_over_the_ranks_unless_it_must_stay_whole():
    batch = trajectories([(1, [21] * 4), (1, [2] * 4)])
    loads = [
        [sum(map(tokens, own)) for own in pack_by_tokens(batch, 500, 2, whole_groups=w)]
        for w in (False, True)
    ]
    assert loads == [[46, 41], [81, 5]]


def test_by_count_groups_stay_whole_where_they_fit():
    batch = trajectories([(1, [1, 2, 3]), (1, [4, 5, 6]), (1, [7, 8, 9])])
    assert lengths(pack_by_count(batch, 7)) == [[1, 2, 3, 4, 5, 6], [7, 8, 9]]
    assert lengths(pack_by_count(batch[3:], 2)) == [[4, 5], [6], [7, 8], [9]]
    assert lengths(deal_out(batch[3:], 2, "given", 3)) == [[4, 5, 6], [7, 8, 9]]
    assert lengths(deal_out(batch[:6], 2, "whole_step", 3)) == [[1, 2, 3, 4, 5, 6], []]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(GROUPS, st.integers(10, 200), st.integers(1, 4), st.booleans())
def test_each_trajectory_is_packed_once_within_the_budget(groups, budget, ranks, whole_groups):
    batch = trajectories(groups)
    packed = [
        members for own in pack_by_tokens(batch, budget, ranks, whole_groups=whole_groups) for members in own
    ]
    assert sorted(batch.index(each) for members in packed for each in members) == list(range(len(batch)))
    assert all(len(members) == 1 or tokens(members) <= budget for members in packed)
    for group in groups_of(batch):
        if whole_groups and packed_tokens(group) <= budget:
            assert any(set(group) <= set(members) for members in packed)


def test_long_completions_are_packed_with_their_like():
    batch = trajectories([(100, [8000, 500, 7000]), (100, [400, 7500, 600])])
    assert gains_from_like_lengths(batch)
    assert [lengths(own) for own in pack_by_length(batch, 16000, 1)] == [
        [[8000, 7500], [500, 7000, 400, 600]]
    ]
    assert not gains_from_like_lengths(trajectories([(100, [2000, 50, 1500])]))
    assert not gains_from_like_lengths(trajectories([(4000, [3000, 50, 60])]))  # its prompt would cost more


@settings(max_examples=100, derandomize=True, deadline=None)
@given(GROUPS, st.integers(10, 200), st.integers(1, 4))
def test_by_length_too_each_trajectory_is_packed_once_within_the_budget(groups, budget, ranks):
    batch = trajectories(groups)
    packed = [members for own in pack_by_length(batch, budget, ranks) for members in own]
    assert sorted(batch.index(each) for members in packed for each in members) == list(range(len(batch)))
    assert all(len(members) == 1 or tokens(members) <= budget for members in packed)
