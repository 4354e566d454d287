"""Supervise a run on this machine, and keep its vLLM servers running beside it."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trainer.assets import CHART
from trainer.errors import Exit, InputError
from trainer.launch.prepare import Launch, at_its_commits, check
from trainer.runs.directory import RunDirectory
from trainer.spec.cluster import LEAST_GRACE_SECONDS, SOCKETS, Servers
from trainer.supervisor.leader import Leader
from trainer.supervisor.signals import Signals
from trainer.supervisor.torchrun import Placement


def run_here(launch: Launch, folder: Path, procs: int | None = None) -> Exit:
    """Train, or resume, in `folder`. The default is one process for each GPU, or one without any."""
    check(at_its_commits(launch, RunDirectory(folder)))
    gpus = _usable_gpus(launch)
    servers = launch.job.servers(gpus)
    if servers.gpus and (procs or 0) > gpus - servers.gpus:
        raise InputError(f"--procs {procs}: vLLM takes {servers.gpus} of the {gpus} GPUs")
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")[:gpus]
    grace = launch.job.cluster.grace_seconds
    signals = Signals(LEAST_GRACE_SECONDS if grace == "auto" else grace)
    with signals.listening(), local_servers(servers, names) as variables:
        place = Placement(procs or gpus - servers.gpus or 1, variables=variables)
        return Leader(RunDirectory(folder), place, signals).supervise(lambda: launch)


def procs_like(launch: Launch) -> int:
    """Return the number of processes that a locked run had, or as many as this machine's GPUs allow.

    A rerun gives the same bits only with the same number, unless it is exact.
    """
    gpus = _usable_gpus(launch)
    if launch.job.train.exact:
        return gpus or 1
    trained_on_gpus = launch.pins.settings.get("train.device", launch.job.train.device) == "cuda"
    ranks = launch.pins.ranks or 1
    return min(ranks, gpus - launch.job.servers(gpus).gpus or 1) if gpus or trained_on_gpus else ranks


def _usable_gpus(launch: Launch) -> int:
    if launch.job.train.device == "cpu":
        return 0
    try:
        listing = subprocess.run(
            ["nvidia-smi", "--list-gpus"], capture_output=True, text=True, check=True
        ).stdout
    except (OSError, subprocess.CalledProcessError):
        return 0
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return count if chosen is None else min(count, sum(name not in ("", "-1") for name in chosen.split(",")))


@contextmanager
def local_servers(servers: Servers, gpus: Sequence[str]) -> Iterator[dict[str, str]]:
    """Start a keeper for each server, on the last of the `gpus`, and yield the variables that the ranks need.

    The sockets lie in a folder that only this user may enter, since a server's control routes take no login.
    """
    if not servers.count:
        yield {}
        return
    program = next(iter(shlex.split(os.environ.get("RLK_VLLM", "vllm"))), "")
    if not shutil.which(program):
        raise InputError(
            f"sampling.engine: there is no command '{program}'. Install vLLM in an environment of its own, "
            "and put it on PATH or name it in RLK_VLLM; or give the sampling.url of a running server"
        )
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlk-")))
        sockets, taken = [str(folder / f"vllm-{n}.sock") for n in range(servers.count)], gpus[-servers.gpus :]
        for number, socket in enumerate(sockets):
            own = ",".join(taken[number * servers.gpus_each :][: servers.gpus_each])
            keeper = subprocess.Popen(
                [sys.executable, "-I", str(CHART / "vllm_keeper.py"), socket, "--until-eof"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": own},
                start_new_session=True,
            )
            stack.enter_context(keeper)  # which closes the pipe, and waits
        yield {SOCKETS: ",".join(sockets)}
