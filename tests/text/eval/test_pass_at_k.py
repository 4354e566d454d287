"""pass@k, against counting and against its own samples."""

import math
import statistics
from itertools import combinations

import pytest
from more_itertools import chunked

from tests.support.running import build, load, rlk_here, train
from trainer.errors import InputError
from trainer.runs.lock import Lock
from trainer.text.eval.evaluator import pass_at_k, pass_metrics


def test_it_is_the_share_of_subsets_with_a_pass_and_has_no_bias():
    for k in range(1, 7):
        for passed in range(7):
            subsets = list(combinations([1] * passed + [0] * (6 - passed), k))
            assert pass_at_k(6, passed, k) == pytest.approx(statistics.fmean(map(any, subsets)))
        chances = (math.comb(6, c) * 0.3**c * 0.7 ** (6 - c) for c in range(7))
        assert sum(p * pass_at_k(6, c, k) for c, p in enumerate(chances)) == pytest.approx(1 - 0.7**k)


def test_the_powers_of_two_and_the_standard_error_over_rows():
    found = pass_metrics([0, 6], 6)
    assert list(found)[::2] == ["pass@1", "pass@2", "pass@4", "pass@6"] and set(found.values()) == {0.5}
    assert pass_metrics([1], 2) == {"pass@1": 0.5, "pass@1/se": None, "pass@2": 1, "pass@2/se": None}


def test_an_evaluation_reports_it_for_the_named_reward_in_any_batch(project):
    settings = ["rewards=[length, {type: regex, pattern: a}]", "evaluation={samples: 4, pass_reward: regex}"]
    report = build("sft.yaml", *settings).evaluate("val")
    rows = list(chunked((each["rewards"]["regex"] for each in report.samples), 4))
    assert len(rows) == 4 and 0 < report.metrics["pass@1"] < report.metrics["pass@4"]
    assert report.metrics["pass@1"] == pytest.approx(report.metrics["rewards/regex"])
    assert report.metrics["pass@4"] == statistics.fmean(map(any, rows))
    in_small_batches = build("sft.yaml", *settings, "sampling.batch_size=3").evaluate("val")
    assert [each["rewards"] for each in in_small_batches.samples] == [
        each["rewards"] for each in report.samples
    ]
    alone = build("sft.yaml").evaluate("val")
    assert [each["completion"] for each in alone.samples] == [
        each["completion"] for each in report.samples[::4]
    ]
    assert alone.metrics["perplexity"] == report.metrics["perplexity"]


def test_of_several_rewards_the_job_must_say_which_one_passes_a_completion(project):
    several, one = (f"rewards=[length, {{type: regex, pattern: a, weight: {each}}}]" for each in (1, 0))
    with pytest.raises(InputError, match="name the one of length, regex that means 'correct'"):
        load("rloo.yaml", several, "evaluation.samples=2").read_data()
    assert load("rloo.yaml", several, "evaluation={samples: 2, pass_reward: null}").read_data()
    assert load("rloo.yaml", one, "evaluation.samples=2").read_data()


def test_a_run_that_passed_by_the_sum_when_that_was_the_default_resumes_by_its_own_command(project):
    settings = ["rewards=[length, {type: regex, pattern: a}]", "evaluation.samples=2", "train.steps=2"]
    run = train("rloo.yaml", "run", *settings, "evaluation.pass_reward=null", stop_after=1)
    done = rlk_here("run", "rloo.yaml", "--out=run", *(f"--set={each}" for each in settings))
    assert "resuming from checkpoint" in done.stdout and "finished 2 steps" in done.stdout
    assert Lock.read(run.lock).job["evaluation"]["pass_reward"] is None


@pytest.mark.parametrize(
    ("job", "evaluation", "cause"),
    [
        ("rloo", "{samples: 2, temperature: 0}", "would be the same"),
        ("rloo", "{pass_threshold: 0.5}", "no effect unless samples is above 1"),
        ("rloo", "{samples: 2, pass_reward: clasifier}", "did you mean 'classifier'"),
        ("sft", "{samples: 2}", "needs `rewards`"),
    ],
)
def test_settings_that_give_no_estimate_are_refused(job, evaluation, cause):
    with pytest.raises(InputError, match=cause):
        load(job, f"evaluation={evaluation}")
