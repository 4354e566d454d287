"""What methods use to build on a language model: partial scoring, random weights."""

import pytest
import torch

from tests.support.running import build, load
from tests.support.scoring import score
from trainer.errors import InputError
from trainer.text.types import Group, Prompt

MODELS = ["gpt2", "llama", "t5", "bart"]


@pytest.mark.parametrize("name", MODELS)
def test_only_the_scored_tokens_are_predicted(project, name):
    method = build("rloo.yaml", f"model.name=models/{name}")
    whole = [Group(Prompt([1, 6]), [[7, 8, 9], [9, 0]]), Group(Prompt([1]), [[6, 7]])]
    holed = [Group(Prompt([1, 6]), whole[0].completions, [[True, False, True], [False, True]]), whole[1]]
    expected = score(method.distribution, method.policy, whole)
    found = score(method.distribution, method.policy, holed)
    torch.testing.assert_close(found, expected * torch.tensor([[1, 0, 1], [0, 1, 0], [1, 1, 0]]))


def test_random_weights_must_be_asked_for_and_follow_the_seed(project):
    (project / "models/gpt2/model.safetensors").unlink()
    with pytest.raises(InputError, match="cannot load the model"):
        build("rloo.yaml")
    first, again, other = (build("rloo.yaml", "model.weights=random", f"seed={n}") for n in (0, 0, 1))
    weights = [each.master.lm_head.weight for each in (first.reference, again.policy, other.policy)]
    assert [torch.equal(first.policy.master.lm_head.weight, each) for each in weights] == [True, True, False]


def test_random_weights_cannot_follow_a_first_stage(project):
    with pytest.raises(InputError, match="would discard"):
        load("rloo.yaml", "first=rloo.yaml", "model.weights=random")
