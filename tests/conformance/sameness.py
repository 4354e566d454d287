import pytest
import torch

from tests.support.running import curve


def assert_same_bits(run, expected):
    assert run.result()["status"] == "succeeded"
    assert curve(run) == curve(expected)
    assert run.result()["weights_sha256"] == expected.result()["weights_sha256"]
    assert list(run.train_samples) == list(expected.train_samples)


def assert_same_gradient(run, expected):
    found, wanted = (torch.load(each.path / "gradient.pt") for each in (run, expected))
    assert wanted.norm() > 0
    assert (found - wanted).norm() <= 1e-4 * wanted.norm()


def assert_same_start(run, unbroken):
    found, expected = (each.result()["metrics"]["val"]["before"] for each in (run, unbroken))
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name] == (None if value is None else pytest.approx(value, rel=1e-4, abs=1e-6)), name
