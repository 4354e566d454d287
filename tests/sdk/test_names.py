"""What `trainer.sdk` and `trainer.testing` offer."""

import re
import sys

import pytest

from trainer import sdk, testing
from trainer.assets import ROOT


def test_every_name_of_the_sdk_is_there():
    assert all(hasattr(sdk, name) for name in sdk.__all__) and len(sdk.__all__) > 50
    assert not hasattr(sdk, "Misspelt")


def test_a_test_gets_the_names_that_a_type_checker_sees():
    assert all(hasattr(testing, name) for name in testing.__all__) and len(testing.__all__) == 11
    assert not hasattr(testing, "Misspelt")


def test_the_guide_names_all_of_the_sdk():
    page = (ROOT / "docs/internals/write-a-method.md").read_text()
    assert set(sdk.__all__) - set(re.findall(r"`(\w+)`", page)) == set()


def test_without_pytest_the_suite_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pytest", None)
    monkeypatch.delitem(sys.modules, "trainer.testing.conformance", raising=False)
    monkeypatch.delitem(vars(testing), "Conformance", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r"Conformance needs pytest.*pip install pytest"):
        from trainer.testing import Conformance  # noqa: F401
