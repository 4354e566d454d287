"""The GPT, its loss and its schedule."""

import math

import pytest
import torch

from tests.support.running import build, curve, train
from trainer.methods.trajectory import maths
from trainer.methods.trajectory.logs import UNKNOWN
from trainer.methods.trajectory.model import Gpt, GptConfig
from trainer.methods.trajectory.policy import Beams
from trainer.methods.trajectory.settings import TokenSchedule


@pytest.fixture
def gpt():
    torch.manual_seed(0)
    made = Gpt(GptConfig(observations=2, actions=1, bins=6, window=3, layers=2, heads=2, width=16)).eval()
    for weight in made.parameters():
        weight.data.normal_(std=0.3)
    return made


def test_hoppers_sizes():
    hopper = Gpt(GptConfig(observations=11, actions=3, bins=100, window=10, layers=4, heads=4, width=128))
    assert (hopper.shape.columns, hopper.shape.block, hopper.tokens.num_embeddings) == (16, 159, 1601)
    assert hopper.embedding_rows(torch.tensor([[0, 100, 0, 7]])).tolist() == [[0, 1600, 200, 307]]
    hopper.heads.data.zero_()
    tokens = torch.randint(101, (2, 160))
    losses = maths.weighted_losses(hopper(tokens[:, :-1]), tokens[:, 1:], torch.ones(16))
    torch.testing.assert_close(losses, torch.full((2, 159), math.log(101)))


def test_a_token_changes_only_later_logits_and_a_value_changes_none(gpt):
    tokens = torch.randint(6, (1, 14))
    for place in range(14):
        other = tokens.clone()
        other[0, place] = (other[0, place] + 1) % 6
        changed = (gpt(other) != gpt(tokens)).any(-1)[0].tolist()
        assert changed == [place % 5 != 4 and at >= place for at in range(14)]


def test_no_position_attends_to_a_value_position(gpt):
    tokens = torch.randint(6, (1, 14))
    before = gpt(tokens)
    gpt.positions.data[4] += torch.randn(16)
    assert (gpt(tokens) != before).any(-1)[0].tolist() == [at == 4 for at in range(14)]


def test_cached_logits_equal_whole_passes_through_cropping_and_reordering(gpt):
    tokens = torch.randint(6, (3, 7))
    beams = Beams(gpt, tokens, transitions=2, cached=True)
    with torch.no_grad():
        for length in range(7, 25):
            torch.testing.assert_close(beams.logits(), gpt(tokens[:, (length // 5 - 1) * 5 :])[:, -1])
            rows, new = torch.randint(3, (3,)), torch.randint(6, (3, 1))
            beams.select(rows)
            beams.append(new)
            tokens = torch.cat([tokens[rows], new], 1)


def test_the_loss_has_the_weight_of_the_targets_column_and_skips_what_is_unknown():
    targets = torch.tensor([[0, 0, 0, 0, UNKNOWN]])
    losses = maths.weighted_losses(torch.zeros(1, 5, 2), targets, torch.tensor([1.0, 5, 2, 3]))
    assert (losses / math.log(2)).tolist() == [pytest.approx([5, 2, 3, 1, 0])]


def test_the_rate_warms_up_decays_and_stays_down():
    found = [maths.rate_multiplier(epochs, TokenSchedule()) for epochs in (0.5, 1, 10.5, 20, 39)]
    assert found == pytest.approx([0.5, 1, 0.5, 0.1, 0.1])


def test_the_rate_follows_the_tokens_seen(project):
    records = curve(
        train("trajectory.yaml", "run", "algorithm.token_schedule={warmup_epochs: 9, final_epochs: 20}"),
        "train",
    )
    seen = torch.tensor([record["tokens"] for record in records]).cumsum(0)
    # An epoch is 6 windows of 17 targets; 2 of the windows reach past a timeout by one row of 6.
    assert seen[2] == 6 * 17 - 2 * 6
    assert [record["lr"] for record in records] == pytest.approx((3e-3 * seen / (9 * 6 * 17)).tolist())


def test_scaled_epochs_keep_the_number_of_updates(project):
    assert [maths.scaled_epochs(50, windows) for windows in (999_000, 2_000_000, 200_000)] == [50, 25, 250]
    run = train("trajectory.yaml", "run", "train.epochs=1.3e-5", "algorithm.scale_epochs=true")
    assert run.result()["steps"] == 2 * 6 / 2


def test_only_linear_layers_and_heads_decay(project):
    method = build("trajectory.yaml", "optimizer={lr: 1, weight_decay: 0.5}")
    for weight in method.gpt.parameters():
        weight.data.fill_(1)
    method.optimizer.step(1)
    decayed = {name for name, weight in method.gpt.named_parameters() if weight.max() < 1}
    assert decayed == {"heads", *(f"blocks.0.{name}.weight" for name in ("qkv", "mix", "feed.0", "feed.2"))}


def test_a_run_with_dropout_resumes_to_the_same_bits(project):
    train("trajectory.yaml", "broken", "model.dropout=0.3", stop_after=3)
    broken, whole = (train("trajectory.yaml", out, "model.dropout=0.3") for out in ("broken", "whole"))
    assert curve(broken) == curve(whole) != curve(train("trajectory.yaml", "plain"))


@pytest.mark.parametrize("where", ["embedding", "attention", "residual"])
def test_each_dropout_has_a_rate_of_its_own(project, where):
    def loss(*settings):
        return build("trajectory.yaml", *settings).step(1).metrics["loss"]

    others = {f"model.{each}_dropout=0" for each in ("embedding", "attention", "residual") if each != where}
    alone = loss("model.dropout=0", f"model.{where}_dropout=0.5")
    assert loss("model.dropout=0.5", *others) == alone
    assert alone not in (loss("model.dropout=0"), loss("model.dropout=0.5"))
