"""A command that started a run before a template or the loader changed still resumes it."""

from pathlib import Path

import pytest

from tests.support.running import load, said, train
from trainer import api
from trainer.errors import InputError, RlkError
from trainer.launch import upgrade
from trainer.launch.prepare import Launch
from trainer.launch.upgrade import _TEMPLATES
from trainer.runs.lock import Lock, value_at
from trainer.testing import assert_same_bits

pytestmark = pytest.mark.whole_runs

PPO = (
    "model.name=models/gpt2",
    "rewards.0={model: models/classifier, label: GOOD}",
    "data.val=null",
    "metrics=[]",
    "algorithm={epochs: 1, minibatches: 1}",
)
PPO += (
    "sampling={max_new_tokens: 4, min_new_tokens: 0}",
    "train={steps: 3, batch_size: 2, precision: fp32, threads: 1}",
)
SHORT = ("train.steps=3", "data.val=null", "first.train.steps=2", "first.data.val=null")
PENDULUM = (
    "data.collect.episodes=2",
    "environment={episodes: 1, max_steps: 5}",
    "train={steps: 3, batch_size: 2, precision: fp32, threads: 1}",
    "model={layers: 1, width: 8}",
    "planning={horizon: 2, beam_width: 2}",
)


@pytest.mark.parametrize(
    ("job", "typed", "released"),
    [
        ("ppo", PPO, ["algorithm={gamma: 1.0, gae_lambda: 1.0, value_head_lr: null}"]),
        (
            "trpo",
            (*PPO[:-1], "train={batch_size: 2, precision: fp32, threads: 1}", "algorithm.cg_steps=1"),
            ["train={steps: 6, eval_every: 2}"],
        ),
        ("gec.yaml", ("algorithm.actions=closest", "train.steps=3"), ["algorithm.actions=search"]),
        ("trajectory", PENDULUM, ["data.collect.noise=[0.2, 0.5, 1.0, 2.0, 6.0]", "planning.cdf_act=0.6"]),
        (
            "rloo.yaml",
            ("first=sft.yaml", "first.model.name=null", "model.lora={r: 2}", *SHORT),
            ["first.model.lora=null"],
        ),
    ],
)
def test_a_run_keeps_what_it_was_started_with(project, job, typed, released):
    train(job, "run", *typed, *released, stop_after=1)
    with pytest.raises(InputError, match="holds a run of a different job"):
        train(job, "run", *typed, "seed=1")
    train(Launch.of(api.load(job, typed)), "run", stop_after=2)
    run = train(Launch.of(api.load(job, typed)), "run")
    assert_same_bits(run, train(job, "unbroken", *typed, *released))
    assert "the run keeps the values that it was started with" in said(run)


def test_a_users_own_change_of_such_a_setting_is_still_refused(project):
    train("ppo.yaml", "run", "algorithm.gamma=1.0", stop_after=1)
    with pytest.raises(InputError, match=r"algorithm.gamma: 1.0 -> 0.99"):
        train("ppo.yaml", "run", "algorithm.gamma=0.99")


@pytest.mark.parametrize("template", _TEMPLATES)
def test_the_table_of_changes_has_each_templates_present_values(template):
    job, changes = load(template).to_dict(), _TEMPLATES[template]
    assert {name: value_at(job, name) for name in changes} == {
        name: now for name, (_, now) in changes.items()
    }


def test_a_lock_that_knows_what_was_typed_needs_no_table(project, monkeypatch):
    template = Path("templates/mine.yaml").absolute()
    template.parent.mkdir()
    monkeypatch.setattr(upgrade, "JOBS", template.parent)
    Path("job.yaml").write_text("extends: templates/mine.yaml\ndata: {val: null}\n")

    def release(settings):
        template.write_text(f"extends: ../rloo.yaml\n{settings}\n")

    def run(*typed, stop_after=None):
        return train(Launch.of(api.load("job.yaml", typed)), "run", stop_after=stop_after)

    release("sampling: {temperature: 0.5}\nalgorithm: {clip_low: 0.1}")
    run("seed=3", stop_after=1)
    release("sampling: {temperature: 0.9}\nalgorithm: {epochs: 2}")
    for typed in (["seed=3", "sampling.temperature=0.9"], []):  # each is a change of the user's own
        with pytest.raises(InputError, match="holds a run of a different job"):
            run(*typed)
    run("seed=3", stop_after=2)
    longer = run("seed=3", "train.steps=7")
    job = Lock.read(longer.lock).job
    assert (job["sampling"]["temperature"], job["algorithm"]["clip_low"], job["algorithm"]["epochs"]) == (
        0.5,
        0.1,
        1,
    )
    assert longer.result()["step"] == 7


def test_what_was_typed_is_told_from_a_templates_settings():
    typed = Launch.of(api.load("rloo", {"optimizer.lr": 0.1, "model.lora": {}})).origin.typed
    assert typed == ["extends:rloo", "model.lora", "optimizer.lr"]


def test_another_reward_in_short_form_is_another_job(project):
    typed = ("train.steps=2", "data={train: pairs.jsonl, val: null}")
    train("rloo.yaml", "run", *typed, "rewards=[rouge1]", stop_after=1)
    with pytest.raises(RlkError, match=r"rewards\.0\.type"):
        train("rloo.yaml", "run", *typed, "rewards=[rougeL]")
