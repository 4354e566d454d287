"""One job file that chains SFT, a reward model and RL."""

import json
import shlex
from pathlib import Path

import pytest

from tests.support.running import load, prepared, rlk_here, train
from trainer.errors import InputError
from trainer.launch.prepare import Launch
from trainer.runs.directory import RunDirectory
from trainer.testing import assert_same_bits
from trainer.testing.running import run_attempt

pytestmark = pytest.mark.whole_runs

CHAIN = """\
extends: rloo.yaml
first:
  - {extends: sft.yaml, metrics: [], train: {steps: 3}}
  - {extends: reward-model.yaml, model: {name: models/gpt2}, train: {steps: 3}}
rewards: [{type: classifier, model: "stage:reward-model"}]
train: {steps: 3}
"""


@pytest.fixture
def chain(project):
    Path("chain.yaml").write_text(CHAIN)
    return "chain.yaml"


def weights(run):
    return run.result()["weights_sha256"]


def stop_after_a_step_of(job, out, method_name):
    """Ask for a stop once the stage with this class of method has taken a step."""

    def on_built(method, context):
        if type(method).__name__ == method_name:
            context.stop_requested = lambda: context.steps_done >= 1

    run_attempt(prepared(Launch(load(job)), out), None, on_built)


def test_it_equals_three_runs_by_hand_resumes_in_each_stage_and_can_be_used(chain):
    run = train(chain, "chain")
    sft, judge, _ = run.stages(load(chain))
    assert weights(sft) == weights(train("sft.yaml", "runs/a", "metrics=[]", "train.steps=3"))
    assert weights(judge) == weights(
        train("reward-model.yaml", "runs/b", "model.name=run:a", "train.steps=3")
    )
    by_hand = ["model.name=run:a", "rewards=[{type: classifier, model: 'run:b'}]", "train.steps=3"]
    assert weights(run) == weights(train("rloo.yaml", "c", *by_hand))

    stages = RunDirectory(Path("broken")).stages(load(chain))
    for stage, name in zip(stages, ("Sft", "RewardModel", "Rloo"), strict=True):
        stop_after_a_step_of(chain, "broken", name)
        assert (stage.result()["checkpoint"], stage.export.exists()) == (1, False)
    refusal = rlk_here("run", chain, "--out=broken", "--set=algorithm.k=2", code=2).stderr
    assert_same_bits(train(chain, "broken"), run)
    assert f"rewards.0.model={stages[1].export.absolute()}" in shlex.split(refusal.splitlines()[-1])
    assert f"model.name={stages[0].export.absolute()}" in shlex.split(refusal.splitlines()[-1])

    Path("chain").rename("moved")
    for flags, stage in (
        ([], "."),
        (["--stage=reward-model"], "stages/2-reward-model"),
        (["--stage=1"], "stages/1-sft"),
    ):
        expected = RunDirectory(Path("moved", stage)).result()["metrics"]["val"]["after"]
        assert json.loads(rlk_here("eval", "moved", "--json", *flags).stdout) == pytest.approx(expected)
    assert "did you mean 'sft'" in rlk_here("eval", "moved", "--stage=sfft", code=2).stderr
    assert "bit for bit" in rlk_here("rerun", "moved", "--verify", "--out=again").stdout


def test_without_sft_the_policy_starts_from_the_jobs_model(chain):
    run = train(chain, "run", "first.first=null", "rewards=[length]")
    assert weights(run) == weights(train("rloo.yaml", "alone", "rewards=[length]", "train.steps=3"))


def test_a_list_of_stages_is_a_chain_whose_items_can_be_set_and_whose_model_is_named_once(project):
    job = load("rlhf", "first.0.seed=5", "first.1.seed=6", "first.0.model.name=models/llama")
    assert [(each.method, each.seed) for each in job.stages()] == [
        ("sft", 5),
        ("reward-model", 6),
        ("rloo", 0),
    ]
    assert {each.model.name for each in job.stages()} == {str(project / "models/llama")}
    assert job == load("rlhf", "first.first.seed=5", "first.seed=6", "model.name=models/llama")
    assert [each.method for each in load("grpo", "first=[sft, dpo]").stages()] == ["sft", "dpo", "rloo"]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("rewards.0.model=stage:dpo", "no stage before this one; those are stage:sft, stage:reward-model"),
        ("rewards.0.model=stage:sft", "needs a reward model, which 'stage:sft' does not export"),
        ("first=null", "those are none"),
        ("data.train=stage:sft", "only a reward's model or a teacher can be"),
        ("first.2.seed=1", "first has no item 2"),
        ("first=[sft, rlhf]", "has a `first` of its own"),
        ("first=[sft, 3]", "expected the name of a template"),
    ],
)
def test_a_stage_that_is_not_there_is_named(setting, cause):
    with pytest.raises(InputError, match=cause):
        load("rlhf", setting)
