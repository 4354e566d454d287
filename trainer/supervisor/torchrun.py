"""One node's torchrun process and its ranks."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from trainer.runs.control.attempt import Attempt
from trainer.runs.provenance import share_of_cores
from trainer.supervisor import reaper

# glibc otherwise returns every large tensor to the kernel, and pays a page fault for each 4 KiB of the next.
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
# If a whole machine is sent SIGTERM, torchrun gets it too, and would kill a save after 30 seconds.
# The supervisor alone decides when the time is up.
_NEVER_KILL = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(7 * 24 * 3600)}
_STACK_SECONDS = 0.5
_LOG_SECONDS = 2
# How C++ reports the exception that aborts a process, as NCCL's watchdog does on an error of NCCL or CUDA.
_ABORT = re.compile(r"what\(\): +(.+?)(?=Exception raised from|\n\n|\Z)", re.DOTALL)
LOST = "a process was lost"
_INJECTED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Placement:
    """A node's place in the process group, and the address at which the group meets."""

    procs: int = 1
    nodes: int = 1
    node: int = 0
    address: str = "127.0.0.1"
    port: int | None = None
    variables: dict[str, str] = field(default_factory=dict, hash=False)  # further ones, for the ranks

    @classmethod
    def of_pod(cls) -> "Placement":
        """Read a pod's placement from torchrun's PET_* variables, which every back end sets."""
        env = os.environ
        procs, nodes = int(env["PET_NPROC_PER_NODE"]), int(env["PET_NNODES"])
        if nodes == 1:
            return cls(procs)
        return cls(
            procs, nodes, int(env["PET_NODE_RANK"]), env["PET_MASTER_ADDR"], int(env["PET_MASTER_PORT"])
        )


class Torchrun:
    """One node's torchrun process for one attempt. Creating the object starts the process."""

    def __init__(self, attempt: Attempt, place: Placement) -> None:
        self._log = attempt.run.logs / f"torchrun-{place.node}.log"
        self._log.parent.mkdir(parents=True, exist_ok=True)
        command = [
            *(sys.executable, "-P", "-m", "torch.distributed.run"),
            *(f"--nnodes={place.nodes}", f"--node-rank={place.node}", f"--nproc-per-node={place.procs}"),
            *(f"--master-addr={place.address}", f"--master-port={place.port or _free_port()}"),
            *("-m", "trainer", str(attempt.run.path.resolve()), attempt.name),
        ]
        inherited = {
            name: value for name, value in os.environ.items() if name not in _INJECTED and name[:4] != "PET_"
        }
        # PYTHONSAFEPATH: a `trainer.py` in the user's folder must not stand in for this package.
        env = (
            KEEP_MEMORY
            | {"TOKENIZERS_PARALLELISM": "false"}
            | inherited
            | place.variables
            | _NEVER_KILL
            | {"PYTHONSAFEPATH": "1", "PYTHONHASHSEED": "0"}
        )
        if "PYTORCH_CUDA_ALLOC_CONF" not in env:  # passes of ever new lengths would fragment a GPU's memory
            env.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
        # torchrun would set this to 1 for several ranks, which then looks like the user's wish.
        env.setdefault("OMP_NUM_THREADS", str(share_of_cores(place.procs)))
        env.setdefault("USE_HUB_KERNELS", "NO")  # transformers would fetch them at whatever their version is
        if place.nodes == 1 and sys.platform == "linux":
            env.setdefault("GLOO_SOCKET_IFNAME", "lo")
        first = place.node * place.procs
        logs = {rank: attempt.run.rank_log(rank) for rank in range(first, first + place.procs)}
        self._rank_logs = {
            rank: (log, log.stat().st_size if log.exists() else 0) for rank, log in logs.items()
        }
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            # In its own session, so that Ctrl-C reaches the supervisor alone. The ranks inherit the pipe.
            self._process = subprocess.Popen(
                reaper.wrap(command), stdin=subprocess.PIPE, stderr=log, env=env, start_new_session=True
            )
        self._reaper, self._procs = psutil.Process(self._process.pid), place.procs
        self._ranks: set[psutil.Process] = set()
        self._asked: set[psutil.Process] = set()

    def is_whole(self) -> bool:
        """Return whether torchrun and every rank that it started are still alive."""
        try:
            if len(self._ranks) < self._procs:
                below = (child for agent in self._reaper.children() for child in agent.children())
                self._ranks |= {child for child in below if "trainer" in child.cmdline()}
        except psutil.Error:
            return self._process.poll() is None and len(self._ranks) < self._procs
        return all(map(_is_alive, self._ranks)) and self._process.poll() is None

    def ask_to_stop(self) -> None:
        """Ask the ranks to save and leave, by SIGUSR2, since a library may have taken over SIGTERM."""
        reaper.send(self._ranks - self._asked, signal.SIGUSR2)
        self._asked |= self._ranks

    def ask_for_stacks(self) -> None:
        """Have each rank write its stack, and give them a moment to do so."""
        reaper.send(self._ranks, signal.SIGUSR1)
        time.sleep(_STACK_SECONDS)

    def end(self, patience: float) -> None:
        """Give the processes `patience` seconds to leave, then kill them and all that they have started."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        # Listed while their parents live, since only on Linux does the reaper inherit orphans.
        doomed = [*reaper.killable(self._reaper), *self._ranks]
        if not all(map(_is_alive, self._ranks)):
            # torchrun logs how a rank died only when the others are gone, and those may wait in a collective.
            reaper.send(self._ranks, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_LOG_SECONDS)
        reaper.send(doomed, signal.SIGKILL)
        self._process.communicate()  # the reaper leaves last, when the logs are written

    def last_error(self) -> str:
        """Return why a rank died without reporting, from its own log or else from torchrun's."""
        for rank, (log, start) in self._rank_logs.items():
            if found := _ABORT.search(_read_from(log, start)):
                return f"rank {rank} aborted: {' '.join(found[1].split()):.1000}"
        text = _read_from(self._log, self._log_start)
        if found := re.search(r"failed \(exitcode: -(\d+)\) local_rank: (\d+)", text):
            name = signal.Signals(int(found[1])).name
            return f"a rank was killed by {name}" + (
                ", perhaps for lack of memory" if name == "SIGKILL" else ""
            )
        return LOST


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _read_from(log: Path, start: int) -> str:
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(start, file.seek(0, os.SEEK_END) - 2**20))
        return file.read().decode(errors="replace")
    return ""


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
