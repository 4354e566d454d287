"""Start work on pretended GPUs, and raise `RefusedError` in the test if any of it was refused.

Importing torch and transformers takes longer than a tiny job, so `train` and `call` fork their ranks from a
server that has done so once. `rlk` starts the real command, whose processes each import their own.
"""

import importlib
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import socket
import tempfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
import torch.multiprocessing

from tests.support.pretend_cuda import log
from trainer.engine.distributed.ranks import Ranks
from trainer.launch.prepare import Launch
from trainer.runs.directory import RunDirectory
from trainer.testing import running

_ROOT = Path(__file__).resolve().parents[3]
_PRELOADED = f"{__package__}.preloaded"


@dataclass
class Outcome:
    """This is what some work on the pretended GPUs returned, and what each rank did there.

    The counts are of `operations`, `host syncs`, `graph captures`, `graph replays`, `kernel NAME`,
    `flash attention forward`, `flash attention backward`, `nccl calls`, `nccl exchanges` (the
    all-to-all calls with a gradient) and `gloo calls`.
    """

    result: Any = None
    counts: list[Counter] = field(default_factory=list)


def call(function, *args, ranks=1, memory_gib=80):
    """Call a module's function on each rank. The outcome's result is what rank 0 returned.

    The ranks have torchrun's variables, but no process group yet. The arguments and the result are pickled.
    """
    with _node(ranks, memory_gib) as (outcome, folder):
        multiprocessing.set_forkserver_preload([_PRELOADED])
        multiprocessing.forkserver.ensure_running()
        variables = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
        work = (os.environ | variables, folder, function, args)
        started = torch.multiprocessing.start_processes(
            _be_a_rank, work, ranks, join=False, start_method="forkserver"
        )
        try:
            while not started.join(grace_period=1):
                pass
        finally:
            for process in started.processes:
                process.kill()
        outcome.result = pickle.loads((folder / "result").read_bytes())
    return outcome


def train(job, out, *overrides, ranks=1, memory_gib=80, stop_after=None):
    """Train or resume a job, which saves and stops after the step `stop_after`. The result is the run."""
    attempt = running.prepared(Launch(running.load(job, *overrides)), out)
    outcome = call(running.run_attempt, attempt, stop_after, ranks=ranks, memory_gib=memory_gib)
    outcome.result = RunDirectory(Path(out).absolute())
    return outcome


def rlk(*arguments, gpus=1, memory_gib=80, **options):
    """Run the real command as `trainer.testing.rlk` does. The result is the finished process."""
    with _node(gpus, memory_gib) as (outcome, _):
        outcome.result = running.rlk(*arguments, **options)
    return outcome


@contextmanager
def _node(gpus, memory_gib):
    """Give the pretended GPUs to the processes that start within this, and then read their logs."""
    pytest.importorskip("triton")
    if torch.version.cuda or torch.version.hip:
        pytest.skip("the pretended GPU needs a CPU build of torch")
    with tempfile.TemporaryDirectory() as folder:
        outcome = Outcome()
        variables = {log.FOLDER: folder, log.GPUS: str(gpus), log.MEMORY: str(int(memory_gib * 2**30))}
        variables |= {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
        variables["PYTHONPATH"] = os.pathsep.join([str(_ROOT), os.environ["PYTHONPATH"]])
        try:
            with mock.patch.dict(os.environ, variables):
                yield outcome, Path(folder)
        finally:  # a refusal is the cause of any other error, so it takes that error's place
            outcome.counts = log.read(Path(folder))


def _be_a_rank(rank, variables, folder, function, args):
    os.environ.clear()
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    importlib.import_module(_PRELOADED)  # the server hides an ImportError, which this raises again
    result = function(*args)
    Ranks.leave()
    log.write_counts()
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
