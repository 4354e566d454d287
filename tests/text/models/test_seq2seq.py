"""Encoder-decoder models give the numbers that transformers gives for one pair at a time."""

import pytest
import torch

from tests.support import tiny
from tests.support.scoring import score
from trainer.text.generation.simple import sample
from trainer.text.models.head import Distribution
from trainer.text.models.language_model import Execution, LanguageModel
from trainer.text.types import Group, Prompt

GROUPS = [
    Group(Prompt([1, 6, 7, 8, 9]), [[7, 8, 0], [9]]),
    Group(Prompt([1, 10]), [[11, 12, 13, 14], [6, 0]]),
]
PLAIN = Distribution([tiny.EOS])


@pytest.fixture(params=["t5", "bart"])
def model(request):
    return LanguageModel(tiny.seq2seq(request.param), Execution())


def gradient(model, loss):
    model.master.zero_grad()
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.master.parameters()])


def test_scores_and_gradients_equal_those_of_each_pair_alone(model):
    pairs = [(group.prompt.ids, completion) for group in GROUPS for completion in group.completions]
    alone = torch.stack(
        [-model.master(torch.tensor([x]), labels=torch.tensor([y])).loss * len(y) for x, y in pairs]
    )
    together = score(PLAIN, model, GROUPS).sum(1)
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        gradient(model, together.sum()), gradient(model, alone.sum()), atol=1e-4, rtol=0
    )


def test_the_encoder_reads_each_prompt_once(model):
    rows = []
    model.module.get_encoder().register_forward_hook(lambda _, __, out: rows.append(len(out[0])))
    model.predict(GROUPS)
    seeds = list(range(6))
    sample(model.decoder([group.prompt.ids for group in GROUPS], 3, 5, 4), PLAIN, seeds, 4)
    assert rows == [2, 2]


def test_the_sampler_agrees_with_scoring_while_finished_groups_leave(model):
    prompts, often = [[1, 6, 7], [1], [1, 8, 9, 10], [1, 11]] * 2, Distribution([0, 6, 7, 8], 2.0)
    seeds = list(range(16))
    drawn = sample(model.decoder(prompts, 2, 6, 12), often, seeds, 12)
    groups = [
        Group(Prompt(prompt), [each.ids for each in drawn[2 * n : 2 * n + 2]])
        for n, prompt in enumerate(prompts)
    ]
    assert len({max(map(len, group.completions)) for group in groups}) > 2
    for completion, scored in zip(drawn, score(often, model, groups).tolist(), strict=True):
        assert completion.log_probs == pytest.approx(scored[: len(completion.ids)], abs=1e-4)


def test_the_bf16_copy_follows_the_master(model):
    exact = score(PLAIN, model, GROUPS)
    wanted = gradient(model, exact.sum())
    rounded = score(PLAIN, LanguageModel(model.master, Execution(torch.bfloat16)), GROUPS)
    torch.testing.assert_close(rounded, exact, atol=0.15, rtol=0)
    assert torch.cosine_similarity(gradient(model, rounded.sum()), wanted, dim=0) > 0.99
