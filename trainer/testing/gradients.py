"""Train, and leave two more kinds of file in the run directory for tests to compare.

gradient.pt      the first gradient that `Context.on_gradient` was given, as one [P] vector
state-RANK.json  how many numbers the optimisers of each rank hold
"""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from trainer.engine.distributed import sharding
from trainer.engine.method import Context, Method
from trainer.engine.optimizer import Optimizer
from trainer.launch.prepare import Launch
from trainer.runs import files
from trainer.runs.control.attempt import Attempt
from trainer.runs.directory import RunDirectory
from trainer.testing import running


def train(job: Path, out: Path, *overrides: str, stop_after: int | None = None) -> RunDirectory:
    """Train a new run on one rank in this process, and keep its first gradient."""
    attempt = running.prepared(Launch(running.load(job, *overrides)), out)
    assert attempt, f"{out} holds a finished run"
    run_attempt(attempt, stop_after)
    return attempt.run


def run_attempt(attempt: Attempt, stop_after: int | None = None) -> None:
    """Be one rank of an attempt, and keep the first gradient that the attempt computes."""
    recorder = _Recorder(attempt.run.path)
    running.run_attempt(attempt, stop_after, recorder.listen)
    recorder.write_state_size()


class _Recorder:
    """Writes the first gradient of one rank's method, and the size of its optimisers' state."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._has_gradient = folder, False

    def listen(self, method: Method, context: Context) -> None:
        self._method, self._rank = method, context.ranks.rank
        context.on_gradient = self._keep

    def _keep(self, gradient: Iterable[Tensor]) -> None:
        if not self._has_gradient:
            vector = torch.cat([each.flatten() for each in sharding.full_tensors(gradient)])
            if self._rank == 0:
                torch.save(vector.cpu(), self._folder / "gradient.pt")
        self._has_gradient = True

    def write_state_size(self) -> None:
        optimizers = [part for part in self._method.parts.values() if isinstance(part, Optimizer)]
        held = [
            [each.gradient, *each.parameters.values(), *each.state_dict().values()] for each in optimizers
        ]
        numbers = sum(sharding.local(tensor).numel() for tensors in held for tensor in tensors)
        files.write_json(self._folder / f"state-{self._rank}.json", {"numbers": numbers}, durable=False)
