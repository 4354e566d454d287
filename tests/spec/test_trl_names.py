"""TRL's names are accepted, or answered with rlk's."""

import re

import pytest

from tests.support.running import load
from trainer.errors import InputError
from trainer.methods import SCHEMAS
from trainer.spec.fields import OUR_NAMES, section_in


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "dapo"])
def test_a_variant_may_be_named_as_the_method(name):
    assert load("grpo", f"method={name}") == load("grpo", f"algorithm.variant={name}")


def test_a_method_and_a_variant_that_differ_are_refused():
    with pytest.raises(InputError, match="asks for dapo; give one of the two"):
        load("rloo", "method=grpo", "algorithm.variant=dapo")


@pytest.mark.parametrize(
    ("key", "remedy"),
    [
        ("algorithm.num_generations", "use algorithm.k"),
        ("algorithm.beta", "use algorithm.kl_coef"),
        ("learning_rate", "use optimizer.lr"),
        ("model.lora.lora_dropout", "without dropout"),
        ("optimizer.beta", "did you mean 'betas'"),
    ],
)
def test_a_key_of_trl_is_answered_with_ours(key, remedy):
    with pytest.raises(InputError, match=remedy):
        load("rloo", f"{key}=1")


def test_every_remedy_names_a_setting():
    for name in re.findall(r"\w+(?:\.\w+)+", " ".join(OUR_NAMES.values())):
        section = SCHEMAS["rloo"]
        for part in name.split("."):
            assert part in section.model_fields, name
            section = section_in(section.model_fields[part].annotation)


def test_all_linear_is_the_default_of_lora():
    assert load("rloo", "model.lora.target_modules=all-linear") == load("rloo", "model.lora={}")
