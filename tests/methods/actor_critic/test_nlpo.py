import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.support.running import build, curve, said, train
from trainer.methods.actor_critic import nlpo
from trainer.methods.actor_critic.method import groups_of
from trainer.text.models.head import Tokens
from trainer.text.types import Group, Prompt


def test_masked_distribution_is_renormalised_and_the_penalty_is_not(bandit):
    mask = {"top_p": 0.7, "min_tokens": 1}
    method = build(bandit("nlpo", {"mask": mask}, (0.5, 0.3, 0.15, 0.05)))
    episodes = method.roll_out(1)
    (log_probs, _, kl, entropy) = method.compute_old_logprobs(episodes)
    chances = {
        episode.completion.ids[0]: chance for episode, chance in zip(episodes, log_probs.exp(), strict=True)
    }
    assert chances == pytest.approx({0: 0.625, 1: 0.375})
    assert log_probs.tolist() == pytest.approx([episode.completion.log_probs[0] for episode in episodes])
    assert entropy[0] == pytest.approx(torch.special.entr(torch.tensor([0.625, 0.375])).sum())
    assert not kl.any()


def test_top_p_of_1_is_ppo(project):
    job = yaml.safe_load((project / "nlpo.yaml").read_text())
    del job["algorithm"]["mask"]
    (project / "plain.yaml").write_text(yaml.dump(job | {"method": "ppo"}))
    nlpo, ppo = build("nlpo.yaml", "algorithm.mask.top_p=1"), build("plain.yaml", "sampling.engine=simple")
    for step in (1, 2, 3):
        assert nlpo.step(step).metrics == ppo.step(step).metrics | {"mask_size": 16}


@torch.no_grad()
def masks_under(model, method, groups):
    scores = method.distribution.scores(model.predict(groups).logits, Tokens.of(groups, "cpu").offsets)
    return nlpo.plausible(scores.softmax(-1), 0.7, 3, always=[0, 1, 2, 5])


@pytest.mark.parametrize("model", ["gpt2", "t5"])
def test_sampling_follows_the_new_weights_after_a_refresh_and_not_before(project, model):
    settings = (f"model.name=models/{model}", "train.batch_size=7", "optimizer.lr=1e-2")
    method = build("nlpo.yaml", *settings, "sampling.batch_size=4")
    start, at_refresh = method.reference, method.loader.load_policy()
    for step in range(1, 6):
        episodes = method.roll_out(step)
        groups = groups_of(episodes)
        used = nlpo.unpack_mask(torch.cat([episode.masks for episode in episodes]), 16)
        drawn = torch.tensor([token for episode in episodes for token in episode.completion.ids])
        assert used.gather(1, drawn[:, None]).all()
        assert torch.equal(used, masks_under(start if step <= 3 else at_refresh, method, groups))
        assert torch.equal(used, masks_under(method.policy, method, groups)) == (step == 1)
        assert torch.equal(used, masks_under(start, method, groups)) == (step <= 3)
        if step == 3:
            at_refresh.load_state_dict(method.policy.state_dict())
        assert method.step(step).metrics["sampler_gap"] < 1e-5


def test_four_steps_equal_two_a_restart_and_two_more(project):
    settings = ("train.steps=4", "train.save_every=1", "data.val=null")
    unbroken = train("nlpo.yaml", "unbroken", *settings)
    stopped = train("nlpo.yaml", "resumed", *settings, stop_after=3)
    damaged = stopped.checkpoints / "step-000003" / "mask_model.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-100])
    resumed = train("nlpo.yaml", "resumed", *settings)
    assert "step-000003 is damaged" in said(resumed)
    assert "resuming from checkpoint step-000002" in said(resumed)
    assert curve(resumed) == curve(unbroken)
    assert len({record["kl_coef"] for record in curve(resumed)}) > 1
    for part in ("policy", "critic", "mask_model", "kl_coef"):
        found, expected = (
            load_file(run.checkpoints / f"step-000004/{part}.safetensors") for run in (resumed, unbroken)
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("decoding", ["{beams: 3}", "{temperature: 0}", "{temperature: 2}"])
def test_evaluation_decodes_under_the_mask(project, decoding):
    method = build("nlpo.yaml", f"evaluation={decoding}")
    method.policy.module.lm_head.weight = torch.nn.Parameter(-method.policy.master.lm_head.weight)
    examples, samples = method.dataset.examples["val"], method.evaluate("val").samples
    groups = [
        Group(Prompt(each.ids), [sample["completion_ids"]])
        for each, sample in zip(examples, samples, strict=True)
    ]
    assert (
        masks_under(method.mask_model, method, groups).gather(1, Tokens.of(groups, "cpu").ids[:, None]).all()
    )
    assert samples != method.evaluator.evaluate(method.policy, "val").samples
