"""Test a method: tiny models, ways to run a job in this process, and the conformance suite.

Only `Conformance` and the `assert_same_*` functions need pytest, and they are imported on first use.
"""

import importlib
from typing import TYPE_CHECKING

from trainer.testing import tiny
from trainer.testing.running import build, curve, load, rlk, said, train

if TYPE_CHECKING:
    from trainer.testing.conformance import (
        Conformance,
        assert_same_bits,
        assert_same_gradient,
        assert_same_start,
    )

_WITH_PYTEST = {
    "Conformance": "trainer.testing.conformance",
    "assert_same_bits": "trainer.testing.conformance",
    "assert_same_gradient": "trainer.testing.conformance",
    "assert_same_start": "trainer.testing.conformance",
}

__all__ = [
    "Conformance",
    "assert_same_bits",
    "assert_same_gradient",
    "assert_same_start",
    "build",
    "curve",
    "load",
    "rlk",
    "said",
    "tiny",
    "train",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _WITH_PYTEST:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            import pytest
        except ModuleNotFoundError:
            message = f"{__name__}.{name} needs pytest, which rlk does not install; run `pip install pytest`"
            raise ModuleNotFoundError(message, name="pytest") from None
        pytest.register_assert_rewrite(*_WITH_PYTEST.values())  # so that a failure shows its values
        return getattr(importlib.import_module(_WITH_PYTEST[name]), name)
