"""Test a method: tiny models, ways to run a job in this process, and the conformance suite.

`__init__.pyi` lists the names. Each is imported on first use, since only `Conformance` and the
`assert_same_*` functions need pytest.
"""

import sys

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if _pytest := sys.modules.get("pytest"):
    _pytest.register_assert_rewrite(f"{__name__}.conformance")  # so that a failure shows its values
