"""Run a model's Python under Landlock, seccomp and resource limits. docs/guides/code.md has the rules."""

from trainer.usercode.sandbox.paths import is_readable
from trainer.usercode.sandbox.process import (
    Limits,
    Program,
    SandboxError,
    SandboxResult,
    cores,
    run,
    run_pair,
    run_python,
    serving,
)
from trainer.usercode.sandbox.self_test import check

__all__ = [
    "Limits",
    "Program",
    "SandboxError",
    "SandboxResult",
    "check",
    "cores",
    "is_readable",
    "run",
    "run_pair",
    "run_python",
    "serving",
]
