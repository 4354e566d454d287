import pytest

from tests.support.running import build, said, train


@pytest.mark.parametrize(
    ("job", "settings", "remedy"),
    [
        ("rloo.yaml", ["rewards.0.weight=0"], "Raise algorithm.k or sampling.temperature"),
        ("rloo.yaml", ["optimizer.lr=0.3", "algorithm.kl_coef=1e-6"], "Raise algorithm.kl_coef"),
        ("ppo.yaml", ["optimizer.lr=0.3", "algorithm.kl_coef=1e-6"], "Raise algorithm.kl_coef"),
    ],
)
def test_a_warning_names_the_setting_once(project, job, settings, remedy):
    assert said(train(job, "bad", "train={steps: 8, eval_every: null}", *settings)).count(remedy) == 1
    assert remedy not in said(train(job, "good", "train={steps: 8, eval_every: null}"))


def test_a_reward_that_is_always_0_is_named(project, capsys):
    method = build("rloo.yaml", "rewards=[length, {type: regex, pattern: '^<think>'}]")
    for step in range(1, 7):
        method.step(step)
    assert capsys.readouterr().out.count("has been 0 for every completion") == 1
