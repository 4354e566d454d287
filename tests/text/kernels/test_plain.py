"""The plain forms against known answers. They are in turn what the Triton kernels are held against."""

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from trainer.text.kernels import plain
from trainer.text.kernels.plain import block_size, exponential_noise, splitmix64
from trainer.text.kernels.types import LogitsProcessor

CHANCES = torch.tensor([[0.05, 0.4, 0.1, 0.25, 0.2]])
FIRST = torch.zeros(1, dtype=torch.long)


def kept(logits, **settings):
    processor = LogitsProcessor((), **settings)
    return plain.truncate_(processor.scores(logits, FIRST), processor).isfinite()


def test_splitmix64_gives_its_published_sequence():
    found = splitmix64(torch.tensor(1234567), torch.arange(3)).tolist()
    assert [number % 2**64 for number in found] == [
        6457827717110365317,
        3203168211198807973,
        9817491932198370423,
    ]


def test_the_noise_is_exponential_and_no_two_races_share_any():
    assert [block_size(vocabulary) for vocabulary in (2, 16, 17, 151936)] == [2, 4, 8, 512]
    noise = exponential_noise(torch.arange(100).repeat(2), torch.arange(2).repeat_interleave(100), 151936)
    assert [(noise > x).float().mean() for x in (0.01, 1, 5)] == pytest.approx(
        [0.990, 0.368, 0.0067], abs=0.003
    )
    assert len(noise[:, :, :2].flatten(0, 1).unique(dim=0)) == 400


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({"top_k": 2}, [1, 3]),
        ({"top_k": 9}, [0, 1, 2, 3, 4]),
        ({"top_p": 0.7}, [1, 3, 4]),
        ({"top_p": 0.01}, [1]),
        ({"min_p": 0.3}, [1, 3, 4]),
        ({"min_p": 0.3, "temperature": 0.5}, [1, 3]),  # 0.2 / 0.4 is squared
        ({"top_k": 3, "top_p": 0.7}, [1, 3]),  # 0.65 of the 0.85 that top-k leaves
    ],
)
def test_truncation_worked_by_hand(settings, tokens):
    assert kept(CHANCES.log(), **settings)[0].nonzero()[:, 0].tolist() == tokens


def test_truncation_keeps_what_transformers_keeps_and_all_of_a_tie():
    logits = 3 * torch.randn(50, 200, generator=torch.Generator().manual_seed(0))
    expected = logits
    for warper in (
        TemperatureLogitsWarper(1.3),
        TopKLogitsWarper(30),
        TopPLogitsWarper(0.9),
        MinPLogitsWarper(0.05),
    ):
        expected = warper(None, expected)
    assert torch.equal(kept(logits, temperature=1.3, top_k=30, top_p=0.9, min_p=0.05), expected.isfinite())
    assert kept(torch.tensor([[2.0, 1, 1, 0]]), top_k=2).tolist() == [[True, True, True, False]]


def test_draws_follow_the_truncated_distribution_and_the_trainer_scores_them_alike():
    processor, count = LogitsProcessor((1,), min_new_tokens=1, top_k=3), 40_000
    logits, offsets = CHANCES.log().expand(count, -1), FIRST.expand(count)
    tokens, logprobs = plain.sample(logits, offsets, torch.arange(count), processor)
    expected = torch.tensor([0, 0, 0.1, 0.25, 0.2]) / 0.55
    torch.testing.assert_close(tokens.bincount(minlength=5) / count, expected, atol=0.007, rtol=0)
    torch.testing.assert_close(logprobs, expected[tokens].log())
    torch.testing.assert_close(plain.token_logprobs(logits, tokens, offsets, processor), logprobs)


def test_the_policy_gradient_is_that_of_the_truncated_policy():
    logits, rewards = CHANCES.log().requires_grad_(), torch.tensor([3.0, -1, 2])
    allowed = torch.tensor([1, 3, 4])
    chances = logits[0, allowed].div(0.7).softmax(0)
    logprobs = plain.token_logprobs(
        logits.expand(3, -1), allowed, FIRST.expand(3), LogitsProcessor((), 0.7, top_k=3)
    )
    exact, estimated = (
        torch.autograd.grad(each @ rewards, logits)[0] for each in (chances, chances.detach() * logprobs)
    )
    torch.testing.assert_close(estimated, exact)


def test_a_token_that_newer_weights_would_rule_out_keeps_a_probability():
    found = plain.token_logprobs(CHANCES.log(), torch.tensor([2]), FIRST, LogitsProcessor((), top_k=1))
    assert found.exp().item() == pytest.approx(0.1 / 0.5)
