"""What every method promises. Each job in jobs/ is a case, and each registered method must have one.

A job here takes 6 steps of 2 rows from at most 7, so it crosses an epoch and leaves one of 3 ranks idle.
"""

import pytest

from tests.conformance.curves import assert_close, columns, stored
from tests.support import tiny
from trainer import methods
from trainer.testing import Conformance, assert_same_bits, curve, load, train

pytestmark = pytest.mark.whole_runs

# Each of these is a method's second job, with another kind of model.
SECOND_MODELS = ["diffusion-sd3", "ilql-t5", "ppo-t5", "sft-bart"]


class TestBuiltInMethods(Conformance):
    jobs = tiny.JOBS
    shardings = ("none",)  # test_sharded.py asks more of FSDP, with fewer jobs
    preload = ("nltk", "peft")

    @classmethod
    def cases(cls):
        return [case for case in super().cases() if case not in SECOND_MODELS]

    @pytest.fixture(scope="class")
    @classmethod
    def job_folder(cls, home):
        return home

    def test_the_defaults_reproduce_their_stored_curve(self, case, unbroken):
        assert_close(columns(curve(unbroken)), stored("defaults")[case])


@pytest.mark.long
class TestSecondModels(TestBuiltInMethods):
    preload = ("diffusers.loaders.single_file_utils", "diffusers.models.autoencoders", "peft")

    @classmethod
    def cases(cls):
        return SECOND_MODELS


def test_every_method_has_a_case(home):
    found = {load(home / f"{case}.yaml").method for case in TestBuiltInMethods.cases()}
    assert found == set(methods.built_in())


@pytest.mark.parametrize(
    ("case", "has_dropout"),
    [("gec-sft", True), ("gec", True), ("trajectory", True), ("rloo", False), ("rloo-dapo", False)],
)
def test_a_resume_in_bf16_with_dropout_on_equals_an_unbroken_run(home, case, has_dropout, tmp_path):
    """Language models train without dropout, whatever their configuration says."""
    job, bf16 = home / f"{case}.yaml", ["train.precision=bf16", "train.steps=4", "train.eval_every=null"]
    settings = [*bf16, *["model.dropout=0.2"] * has_dropout]
    unbroken = train(job, tmp_path / "unbroken", *settings)
    train(job, tmp_path / "resumed", *settings, stop_after=2)
    assert_same_bits(train(job, tmp_path / "resumed", *settings), unbroken)
    if has_dropout:
        without = train(job, tmp_path / "without", *bf16, "train.until=1")
        assert curve(without, "train")[0]["grad_norm"] != curve(unbroken, "train")[0]["grad_norm"]
