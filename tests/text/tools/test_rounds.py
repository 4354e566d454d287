"""Completions that begin some steps early: their tokens, their weights' versions, and resuming."""

from pathlib import Path

import pytest
import torch

from tests.support.running import build, curve, load, rlk_here, train
from tests.support.scoring import score
from tests.text.tools.test_mixtures import _files  # noqa: F401
from trainer.engine.checkpoint.state import read_part
from trainer.errors import InputError
from trainer.runs.directory import RunDirectory
from trainer.testing import assert_same_bits, running, three_ranks
from trainer.text.models.head import Distribution
from trainer.text.types import Group

PLAIN = ["tools=[]", "environment=null", "data.val=null", "model.name=plain", "sampling.max_new_tokens=12"]
PLAIN += ["train={steps: 5, batch_size: 2}", "algorithm={k: 3, kl_coef: 0}"]
ROUNDS = "sampling={lag: 2, round_tokens: 4}"


@pytest.fixture(autouse=True)
def _model(project, tiny_models):
    Path("plain").symlink_to(tiny_models / "llama")


def test_with_weights_that_stay_each_step_has_the_samples_of_a_run_without_rounds_in_fewer_passes():
    settings = [*PLAIN, "optimizer.lr=1e-30", "sampling={stop: ['a b'], min_new_tokens: 6}"]
    expected, run = (
        train("random.yaml", "whole", *settings),
        train("random.yaml", "rounds", *settings, ROUNDS),
    )
    assert [(each["step"], each["row"], each["completion_ids"]) for each in run.train_samples] == [
        (each["step"], each["row"], each["completion_ids"]) for each in expected.train_samples
    ]
    assert [each["sample/decode_steps"] for each in expected.metrics] == [12] * 5
    assert [each["sample/decode_steps"] for each in run.metrics] == [12, 8, 4, 4, 4]
    assert all(each["importance_weight"] == pytest.approx(1, abs=1e-5) for each in run.metrics)


def test_each_token_keeps_the_version_and_the_log_probability_of_the_weights_that_drew_it():
    method = build("random.yaml", *PLAIN, ROUNDS, "sampling.ignore_eos=true", "optimizer.lr=0.02")
    copies, drawn, sample = [], [], method.sample
    method.sample = lambda *args, **kwargs: drawn.append(sample(*args, **kwargs)) or drawn[-1]
    for step in (1, 2, 3):
        copies.append(build("random.yaml", *PLAIN).policy)
        copies[-1].load_state_dict(method.policy.state_dict())
        method.context.steps_done = step - 1
        metrics = method.step(step).metrics
    each, distribution = drawn[-1][-1], Distribution.of(method.loader.sampling.processor)
    assert each.policy_versions == [(0, 4), (1, 4), (2, 4)] and metrics["policy_age"] == 1
    scores = torch.stack([score(distribution, own, [Group.of([each])])[0] for own in copies])
    expected = scores[torch.arange(12) // 4, torch.arange(12)]
    assert each.sampler_logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    ratios = torch.cat([own.old_logprobs.sampled - torch.tensor(own.sampler_logprobs) for own in drawn[-1]])
    assert metrics["importance_weight"] == pytest.approx(ratios.exp().clamp(max=2).mean().item(), rel=1e-4)
    assert metrics["sampler_gap"] > 0.01


def test_a_step_that_is_cut_short_after_its_round_goes_on_from_the_same_tokens():
    method = build("random.yaml", *PLAIN, ROUNDS)
    method.step(1)
    rounds, expected = method.parts["rounds"], [each.completion for each in method.sample(2, 3)]
    state = rounds.state_dict()
    rounds.load_state_dict(state)
    assert [each.completion for each in method.sample(2, 3)] == expected
    torch.testing.assert_close(rounds.state_dict(), state, atol=0, rtol=0)


def test_a_run_that_was_extended_reruns_from_its_lock():
    settings = [*PLAIN, ROUNDS, "sampling.vllm={cap: 5, correction: mask}"]
    train("random.yaml", "run", *settings, "train.steps=1")
    run = train("random.yaml", "run", *settings, "train.steps=2")
    rlk_here("rerun", "run", "--out=again", "--verify")
    assert [each["policy_age"] for each in run.metrics] == [0, 0]


def test_a_mixture_with_a_curriculum_refills_and_drafts_resumes_with_the_same_bits():
    settings = [ROUNDS, "sampling.draft_tokens=2", "data.curriculum=pass_rate", "algorithm.refills=1"]
    settings += ["train.steps=3", "data.mix.words.val=null", "data.mix.sums.val=null"]
    expected = train("mix.yaml", "whole", *settings)
    train("mix.yaml", "resumed", *settings, stop_after=1)
    assert_same_bits(train("mix.yaml", "resumed", *settings), expected)
    assert curve(expected, "train")[-1]["policy_age"] > 0
    assert any(
        len(each["policy_versions"]) > 1 for each in expected.train_samples if each["source"] == "dice"
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ([*PLAIN, "sampling.round_tokens=4"], "no effect with lag: 0; to span max_new_tokens, set lag: 2"),
        ([*PLAIN, "sampling={engine: vllm, lag: 2}"], "a lag above 1 needs round_tokens"),
        ([*PLAIN, ROUNDS, "sampling.engine=simple"], "needs the paged engine or vLLM"),
        (
            [*PLAIN, ROUNDS, "agent={function: 'clients.py:team', max_concurrent: 2}"],
            "all agents that have begun",
        ),
        ([*PLAIN, "sampling={engine: vllm, draft_tokens: 2}"], "draft_tokens has no effect"),
    ],
)
def test_what_cannot_work_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        load("random.yaml", *settings)


@pytest.mark.long
def test_an_exact_run_in_rounds_with_drafts_changes_its_number_of_ranks_with_the_same_bits():
    job = Path("random.yaml").absolute()
    settings = [*running.exact_settings(job), *PLAIN, ROUNDS, "sampling.draft_tokens=2", "train.batch_size=4"]
    settings += [f"model.name={Path('plain').resolve()}"]
    expected = train(job, "one", *settings)
    train(job, "moved", *settings, stop_after=2)
    three_ranks.train([(job, Path("moved").absolute(), settings, None)])
    assert_same_bits(RunDirectory(Path("moved")), expected)


@pytest.mark.long
def test_three_ranks_that_are_dealt_prompts_by_length_resume_alike_and_draw_the_tokens_of_one():
    job = Path("random.yaml").absolute()
    settings = [*PLAIN, ROUNDS, "train={steps: 7, batch_size: 4}", f"model.name={Path('plain').resolve()}"]
    whole, stopped = Path("whole").absolute(), Path("stopped").absolute()
    three_ranks.train(
        [(job, whole, settings, None), (job, stopped, settings, 5), (job, stopped, settings, None)]
    )
    assert_same_bits(RunDirectory(stopped), RunDirectory(whole))
    assert len(read_part(RunDirectory(whole).checkpoints / "step-000007", "lengths")["tokens"])
    assert [(each["row"], each["completion_ids"]) for each in RunDirectory(whole).train_samples] == [
        (each["row"], each["completion_ids"]) for each in train(job, "one", *settings).train_samples
    ]
