"""The weighted sum of rewards, any of which may abstain."""

import pytest

from trainer.usercode.rewards import Scored


@pytest.mark.parametrize(
    ("sources", "reward"),
    [
        ([(2, -1.5), (0.5, 4), (1, None)], -1),
        ([(0, 7), (1, None)], None),
        ([(1, float("nan")), (0, 7)], None),
        ([(0, 7), (1, -3)], -3),
        ([(0, 7), (0, None)], 0),
    ],
)
def test_a_source_of_weight_0_is_only_logged(sources, reward):
    scored = Scored()
    for name, (weight, score) in enumerate(sources):
        scored.add(str(name), weight, score)
    assert scored.reward == reward and len(scored.parts) == len(sources)
