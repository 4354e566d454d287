"""Dealing prompts to the ranks by their last lengths."""

import numpy as np

from trainer.text.rollout.balance import LengthHistory, longest_first
from trainer.text.types import Example, Prompt


def examples(*rows, source=None):
    return [Example({}, Prompt([1]), source=source, number=row) for row in rows]


def test_each_prompt_goes_to_the_least_loaded_rank_from_the_longest_down():
    assert longest_first([5, 4, 3, 3, 9], 2) == [[4, 2], [0, 1, 3]]
    assert longest_first([1], 3) == [[0], [], []]


def test_long_tailed_groups_load_the_ranks_nearly_alike():
    costs = np.random.default_rng(0).lognormal(0, 0.7, 64)
    assert max(costs[each].sum() for each in longest_first(costs, 8)) < 1.03 * costs.sum() / 8


def test_a_new_row_counts_as_the_mean_and_a_first_epoch_is_not_dealt():
    history = LengthHistory([None], lag=0)
    assert history.deal(1, examples(0, 1), 2) is None
    history.observe(1, examples(0, 1, 2), [10, 100, 10])
    assert history.deal(2, examples(0, 1, 2, 7), 2) == [[1], [3, 0, 2]]


def test_a_step_is_dealt_alike_before_and_after_the_steps_that_its_lag_spans():
    history, rows = LengthHistory(["a", "b"], lag=2), examples(0, 1, source="a") + examples(0, source="b")
    history.observe(1, rows, [1, 2, 9])
    early = history.deal(4, rows, 2)
    for step in (2, 3, 4):
        history.observe(step, rows, [9, 2, 1])
    resumed = LengthHistory(["a", "b"], lag=2)
    resumed.load_state_dict(history.state_dict())
    assert resumed.deal(4, rows, 2) == early == [[2], [1, 0]]
    assert resumed.deal(5, rows, 2) == [[0], [1, 2]]
