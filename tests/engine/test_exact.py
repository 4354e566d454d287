"""What `train.exact` refuses, and how a rerun of an exact run is judged."""

from pathlib import Path

import pytest

from tests.support.running import build, curve, load, rlk_here, train
from trainer.errors import InputError
from trainer.runs.lock import Lock
from trainer.runs.reporting.compare import as_text, compare

EXACT = "train={exact: true, steps: 3, eval_every: null}"
STATEFUL = """\
class Count:
    def __call__(self, completions):
        return [0] * len(completions)
    def state_dict(self):
        return {}
    def load_state_dict(self, state): ...

hidden = Count()
"""


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("sampling: {engine: vllm}", "a vLLM server batches requests as they arrive"),
        ("train: {deterministic: false}", "exact needs deterministic"),
        ("first: {extends: sft.yaml, train: {exact: false}}", "the stage before, sft, is not exact"),
        ("rewards: [{type: python, function: 'count.py:Count'}]", "count.py:4: train.exact: the reward"),
    ],
)
def test_check_refuses_what_cannot_be_exact(project, setting, reason):
    Path("count.py").write_text(STATEFUL)
    Path("job.yaml").write_text(f"extends: rloo.yaml\n{setting}\n")
    assert reason in rlk_here("check", "job.yaml", f"--set={EXACT}", code=2).stderr


def test_a_state_that_the_source_does_not_show_is_refused_before_the_first_step(project):
    Path("count.py").write_text(STATEFUL)
    with pytest.raises(InputError, match="the reward 'hidden' has a state_dict"):
        train("rloo.yaml", "run", EXACT, "rewards=[{type: python, function: 'count.py:hidden'}]")


def test_a_method_must_say_that_it_can_be_exact(project, monkeypatch):
    monkeypatch.setattr(type(load("rloo.yaml")), "may_be_exact", False)
    with pytest.raises(InputError, match="the method rloo does not promise"):
        load("rloo.yaml", EXACT)


def test_every_stage_of_a_template_becomes_exact():
    assert [stage.train.exact for stage in load("rlhf", "train.exact=true").stages()] == [True] * 3


def test_a_mismatch_names_its_step_and_stage_and_no_number_of_ranks_excuses_it(project):
    lock = Lock.read(train("rloo.yaml", "run", EXACT).lock)
    stages = ["data", "samples", "rewards", "gradient", "weights"]
    for first in range(len(stages)):
        other = lock.model_copy(deep=True)
        other.stages[0].environments[0].ranks = 8
        assert compare(lock, other).matches
        for record in other.stages[0].curve:
            for stage in stages[first if record["step"] == 2 else 0 :]:
                if record["split"] == "train" and record["step"] >= 2:
                    record[f"checksums/{stage}"] += 1
        text = as_text(compare(lock, other))
        assert "differs: first at step 2" in text and "compared bit for bit" in text
        assert f"training first differs at step 2 of rloo, in the {stages[first]}" in text
    other.stages[0].environments[0].hardware["cpu"] = "another"
    assert compare(lock, other).check.startswith("within a tolerance")


def test_a_rerun_finds_the_step_at_which_a_reward_has_changed(project, monkeypatch):
    Path("rewards.py").write_text(
        "import os\n"
        "def early_letters(completion_ids, trainer_state):\n"
        "    drift = float(os.environ['DRIFT']) * (trainer_state.global_step >= 1)\n"
        "    return [sum(ids) % 7 + drift for ids in completion_ids]\n"
    )
    monkeypatch.setenv("DRIFT", "0")
    run = train("rloo.yaml", "run", EXACT)
    (lock := Lock.read(run.lock)).ranks = lock.stages[0].environments[0].ranks = 8
    lock.write(run.lock)
    assert "match: 2 steps agree bit for bit" in rlk_here("rerun", "run", "--verify", "--steps=2").stdout
    monkeypatch.setenv("DRIFT", "1e-9")
    assert "at step 2 of rloo, in the rewards" in rlk_here("rerun", "run", "--verify", code=3).stdout


def test_an_exact_run_learns_what_the_usual_one_does_but_for_rounding(project):
    settings = ["train={steps: 3, batch_size: 5, micro_batch_size: 2}"]
    usual, exact = (
        curve(train("rloo.yaml", str(on), *settings, f"train.exact={on}")) for on in (False, True)
    )
    for ours, theirs in zip(exact, usual, strict=True):
        assert ours.pop("split") == theirs.pop("split")
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-3, abs=1e-5)


def test_async_rewards_see_one_group_each_and_all_groups_at_once(project):
    Path("rewards.py").write_text(
        "import asyncio\n"
        "barrier = asyncio.Barrier(4)\n"
        "async def early_letters(prompts):\n"
        "    await asyncio.wait_for(barrier.wait(), 10)\n"
        "    return [len(prompts)] * len(prompts)\n"
    )
    method = build("rloo.yaml", EXACT, "train.batch_size=4")
    assert [each.reward for each in method.sample(1, 3)] == [3] * 12
