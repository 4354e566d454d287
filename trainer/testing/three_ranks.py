"""Train several jobs in one launch of three ranks on the CPU, or of other numbers, as starting is slow.

Most of a start goes to imports. So on Linux a fresh process makes them once, and forks the ranks.
"""

import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch.distributed as dist
import torch.multiprocessing
from filelock import FileLock

from trainer import methods
from trainer.engine.distributed.ranks import Ranks
from trainer.launch.prepare import Launch
from trainer.runs.control.attempt import Attempt
from trainer.runs.directory import RunDirectory
from trainer.testing import gradients, running

if TYPE_CHECKING:
    import pytest

# A job file, a run directory, overrides, and the step to be stopped after or None.
Run = tuple[Path, Path, Sequence[str], int | None]


@contextmanager
def once(tmp_path_factory: "pytest.TempPathFactory", name: str) -> Iterator[Path]:
    """Yield a folder that all test workers share. One finds it missing and fills it; the rest wait."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with FileLock(f"{folder}.lock"):
        yield folder


def train(runs: Sequence[Run], path: Sequence[Path] = (), preload: Sequence[str] = ()) -> None:
    """Train the runs in order, and keep each one's first gradient. The ranks can also import from `path`.

    `preload` names slow modules that the methods import only when they need them.
    """
    train_in_turn([(3, runs)], path, preload)


def train_in_turn(
    launches: Sequence[tuple[int, Sequence[Run]]], path: Sequence[Path] = (), preload: Sequence[str] = ()
) -> None:
    """Train several launches one after another, each given as its number of ranks and its runs."""
    env = {"PYTHONPATH": os.pathsep.join([*map(str, path), *sys.path]), "OMP_NUM_THREADS": "1"}
    env |= {"MASTER_ADDR": "127.0.0.1"} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    plan = json.dumps(launches, default=str)
    subprocess.run(
        [sys.executable, "-m", __name__, *preload], input=plan, text=True, check=True, env=os.environ | env
    )


def _be_a_rank(rank: int, world_size: int, store: Path, runs: Sequence[Run]) -> None:
    os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size))
    if world_size > 1:
        dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=world_size)
    ranks = Ranks.join("cpu", lambda: None)
    for job, out, overrides, stop_after in runs:
        attempt = running.prepared(Launch(running.load(job, *overrides)), out) if ranks.is_main else None
        name = ranks.gather(attempt.name if attempt else "")[0]
        gradients.run_attempt(Attempt(RunDirectory(Path(out)), name), stop_after)
    Ranks.leave()


def _import_for(runs: Sequence[Run], preload: Sequence[str]) -> None:
    gc.disable()  # the modules' objects all stay, so there is nothing to collect among them
    for job, _, overrides, _ in runs:
        for stage in running.load(job, *overrides).stages():
            methods.method_named(stage.method)
    for module in ("trainer.engine.session", *preload):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


if __name__ == "__main__":
    planned = json.load(sys.stdin)
    _import_for([run for _, runs in planned for run in runs], sys.argv[1:])
    for size, own in planned:
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.start_processes(
                _be_a_rank,
                (size, Path(scratch, "store"), own),
                nprocs=size,
                start_method="fork" if sys.platform == "linux" else "spawn",
            )
