"""What the report finds wrong with a run, and which rollouts it holds."""

import json

import pytest

from tests.support import made_up_runs
from tests.support.running import rlk_here
from trainer.runs.lock import Lock
from trainer.runs.reporting.rollouts import Rollouts
from trainer.runs.reporting.run_view import RunView
from trainer.runs.reporting.transcripts import MOST_CHARACTERS, prompt_key, shown, shown_columns


def view(folder, behave=made_up_runs.healthy, wanted=None, budget=10**7, **sizes):
    run = made_up_runs.write(folder, behave, **sizes)
    return RunView(run, Lock.read(run.lock), steps=wanted, budget=budget)


def gamed(chance, progress):
    cheats = chance.random() < progress
    return {"rewards": {"right": float(cheats)}, "accuracy": float(not cheats)} | (
        {"text": f"trust me {chance.random()} " + " ".join(made_up_runs.WORDS)} if cheats else {}
    )


FAILURES = {
    "The reward is probably being gamed": gamed,
    "One reward is being traded away": lambda c, p: {
        "rewards": {"right": c.random() - p, "form": 3 * p + c.random()}
    },
    "One text is repeated": lambda c, p: {"text": " ".join(made_up_runs.WORDS)} if p > 0.7 else {},
    "Rollouts repeat themselves": lambda c, p: {"text": f"{c.random()}" + " so good" * 9} if p > 0.7 else {},
    "The length has collapsed": lambda c, p: {"text": f"no {c.random()}"} if p > 0.7 else {},
    "The entropy has collapsed": lambda c, p: {"entropy": 2 * 0.01**p},
    "The agent often fails": lambda c, p: {"columns": {"branches": [], "status": c.choice(["ok", "crash"])}},
    "The task is never solved": lambda c, p: {"rewards": {"right": 0.0}},
    "A reward never varies": lambda c, p: {"rewards": {"right": c.random(), "form": 0.0}},
}


@pytest.mark.parametrize("title", FAILURES)
def test_each_failure_is_found_alone_and_with_evidence(tmp_path, title):
    (finding,) = view(tmp_path, FAILURES[title]).findings
    assert finding.title == title and finding.evidence


@pytest.mark.parametrize("seed", range(10))
def test_neither_learning_nor_a_noisy_flat_evaluation_is_a_failure(tmp_path, seed):
    assert view(tmp_path / "a", seed=seed).findings == []
    assert view(tmp_path / "b", lambda c, p: {"accuracy": float(c.random() < 0.5)}, seed=seed).findings == []


def mixture(folder, sources, budget=10**7, **sizes):
    run = made_up_runs.write_mixture(folder, sources, **sizes)
    return RunView(run, Lock.read(run.lock), budget=budget)


def test_each_failure_of_a_source_is_found_in_that_source_alone(tmp_path):
    titles = [title for title in FAILURES if "entropy" not in title]
    sources = {f"s{n}": FAILURES[title] for n, title in enumerate(titles)}
    found = mixture(tmp_path, sources | {"fine": made_up_runs.healthy}, steps=24).findings
    assert [(each.source, each.title) for each in found] == list(zip(sources, titles, strict=True))
    assert found[0].metrics == ("sources/s0/reward", "sources/s0/accuracy") and "on val.s0" in found[0].detail
    for finding in found[1:]:
        assert {group["source"] for group in finding.evidence} == {finding.source}


def test_a_source_is_not_called_gamed_for_the_rise_of_another(tmp_path):
    sources = {
        "rises": lambda c, p: {"rewards": {"right": 100 * p + c.random()}},
        "forgotten": lambda c, p: {"rewards": {"right": c.random() - p / 50}, "accuracy": 1 - p},
    }
    found = mixture(tmp_path, sources, steps=12, groups=1, group_size=3)  # 15 rollouts in five steps
    assert (found.findings, found.verdict) == ([], "none of the usual failures.")


def test_a_large_mixture_keeps_the_best_the_worst_and_a_followed_prompt_of_each_source(tmp_path):
    sources = {
        "large": lambda c, p: {"rewards": {"right": 100 * c.gauss()}},
        "small": lambda c, p: {"rewards": {"right": c.random()}},
    }
    found = mixture(tmp_path, sources, budget=40_000, steps=30, groups=8, prompts=120, splits=())
    samples = list(found.run.train_samples)
    for name in sources:
        groups = [group for group in found.rollouts.kept if group["source"] == name]
        held = sorted(each["reward"] for group in groups for each in group["rollouts"])
        rewards = sorted(each["reward"] for each in samples if each["source"] == name)
        assert (held[:5], held[-5:]) == (rewards[:5], rewards[-5:]) and len(held) < len(rewards) / 4
        key = prompt_key({"source": name, "prompt": "question 9"})
        assert [group["step"] for group in groups if group["key"] == key] == [1, 16]


def test_a_prompt_is_known_by_its_source_and_row_whatever_an_environment_adds_to_it():
    plain = {"source": "a", "row": "train.jsonl:1", "prompt": "p"}
    played = plain | {"tool_calls": [{"turn": 0}]}
    made = played | {"row": "task 1"}
    for change in ({"source": "b"}, {"row": "train.jsonl:2"}, {"prompt": "q"}):
        assert prompt_key(plain | change) != prompt_key(plain)
        assert prompt_key(made | change) != prompt_key(made)
        assert (prompt_key(played | change) == prompt_key(played)) == ("prompt" in change)


def test_the_evidence_of_gaming_is_rows_that_score_higher_and_have_got_worse(tmp_path):
    (finding,) = view(tmp_path, gamed).findings
    assert "`accuracy` on val got worse: from 1 at step 0 to 0 at step 30" in finding.detail
    for before, after in (group["rollouts"] for group in finding.evidence):
        assert (before["label"], before["reward"], ["accuracy", "1"] in before["facts"]) == (
            "val at step 0",
            0,
            True,
        )
        assert after["reward"] == 1 and after["turns"][0][1].startswith("trust me")


@pytest.mark.parametrize(
    ("form", "cause"),
    [(lambda p: None, "has returned None for all 480"), (lambda p: p, "never between the rollouts of one")],
)
def test_a_reward_that_abstains_or_ignores_the_completion_never_varies(tmp_path, form, cause):
    (finding,) = view(tmp_path, lambda c, p: {"rewards": {"right": c.random(), "form": form(p)}}).findings
    assert cause in finding.detail


def test_a_small_run_is_held_whole_and_a_large_one_by_a_selection_that_says_so(tmp_path):
    assert view(tmp_path / "small").browsed()["leftOut"] == "This page has all 480 training rollouts."
    sizes = {"steps": 90, "groups": 16, "prompts": 500, "splits": ()}
    large = view(tmp_path / "large", lambda c, p: {"rewards": {"right": c.random()}}, budget=100_000, **sizes)
    page, rewards = large.browsed(), sorted(each["reward"] for each in large.run.train_samples)
    held = sorted(each["reward"] for group in page["groups"] for each in group["rollouts"])
    assert (
        f"has {len(held)} of the 5,760 training rollouts" in page["leftOut"]
        and len(json.dumps(page)) < 130_000
    )
    assert (held[:5], held[-5:]) == (rewards[:5], rewards[-5:])
    assert {len(group["rollouts"]) for group in page["groups"]} == {4} and {1, 33, 65, 90} <= set(
        page["inStep"]
    )
    followed = [group for group in page["groups"] if group["key"] == prompt_key({"prompt": "question 16"})]
    assert len(followed) == followed[0]["times"] == 3
    some = view(tmp_path / "some", wanted=range(40, 43), budget=100_000, **sizes).browsed()
    assert some["inStep"] == {40: 64, 41: 64, 42: 64} and len(some["groups"]) == 48


def test_a_long_text_keeps_both_ends_and_a_secret_is_masked(monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "a-very-secret-value")
    text = "a" * MOST_CHARACTERS + " a-very-secret-value."
    ((_, found),) = shown([{"prompt": "p", "completion": text}])["rollouts"][0]["turns"]
    assert "[10 characters left out]" in found and found.startswith("a") and found.endswith(" [secret].")


@pytest.mark.parametrize("steps", ["5-2", "a", "1-"])
def test_a_bad_range_of_steps_is_refused(steps):
    assert "--steps: expected" in rlk_here("report", "run", f"--steps={steps}", code=2).stderr


def test_dropped_rollouts_count_as_scored_and_are_marked_as_not_trained_on():
    own = {"step": 1, "group": 0, "completion": "b", "reward": 0, "rewards": {"right": 0}}
    samples = [own | {"prompt": "a", "advantage": None, "dropped": True}] * 2
    samples += [own | {"prompt": "c", "advantage": 1}] * 2
    rollouts = Rollouts.read(samples, range(1, 2), 10**6)
    assert (rollouts.total, rollouts.dropped, rollouts.tallies[None].spreads["right"].high) == (4, 2, 0)
    assert [(group["dropped"], len(group["rollouts"])) for group in rollouts.kept] == [(True, 2), (False, 2)]


def test_large_evaluations_keep_the_same_first_rows_and_those_of_a_finding(tmp_path):
    found = view(tmp_path, lambda c, p: gamed(c, p * 0.6), budget=60_000, steps=18)
    held = {(group["step"], group["key"]) for group in found.evaluations.kept}
    needed = {group["key"] for group in (*found.samples, *found.findings[0].evidence)}
    assert len(needed) > 8 and {(step, key) for step in (0, 6, 12, 18) for key in needed} <= held
    assert len(held) < 4 * 30 and "the first rows at a few steps" in found.browsed()["leftOut"]


def test_a_preference_pair_reads_as_chats():
    question, answer = ([{"role": role, "content": "hi"}] for role in ("user", "assistant"))
    pair = {"prompt": question, "chosen": answer, "rejected": "no"}
    found = shown_columns({"row": "pairs.csv:2"} | pair | {"chosen_reward": 0.25})
    assert (found["prompt"], found["row"]) == ([("user", "hi")], "pairs.csv:2")
    assert [(each.get("label"), each["turns"], each["facts"]) for each in found["rollouts"]] == [
        ("chosen", [("assistant", "hi")], []),
        ("rejected", [("text", "no")], []),
        (None, [], [["chosen_reward", "0.25"]]),
    ]


def test_a_rewards_own_status_is_a_fact_and_no_failure_of_an_agent():
    (rollout,) = shown([{"prompt": "p", "completion": "c", "status": "timeout"}])["rollouts"]
    assert "failure" not in rollout and rollout["facts"] == [["status", "timeout"]]
