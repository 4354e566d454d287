"""Supervise a run on this machine, and keep its vLLM servers running beside it."""

import os
import subprocess
from pathlib import Path

from trainer.errors import Exit, InputError
from trainer.launch.machines import USUAL_GPU_GIB, as_it_was_served, separate_servers
from trainer.launch.prepare import Launch, check, with_its_pins
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Pins
from trainer.spec.cluster import LEAST_GRACE_SECONDS, Servers
from trainer.spec.job import Job
from trainer.supervisor.leader import Leader
from trainer.supervisor.signals import Signals
from trainer.supervisor.torchrun import Placement
from trainer.text.generation.vllm.keepers import gpu_names, local_servers


def run_here(launch: Launch, folder: Path, procs: int | None = None) -> Exit:
    """Train, or resume, in `folder`. The default is one process for each GPU, or one without any."""
    job, pins = with_its_pins(launch, RunDirectory(folder))
    check(pins.revisions().apply(job))
    gpus = _usable_gpus(launch)
    servers = _separate_servers(job, pins, gpus)
    if servers.gpus and (procs or 0) > gpus - servers.gpus:
        raise InputError(f"--procs {procs}: vLLM takes {servers.gpus} of the {gpus} GPUs")
    grace = launch.job.cluster.grace_seconds
    signals = Signals(LEAST_GRACE_SECONDS if grace == "auto" else grace)
    with signals.listening(), local_servers(servers, gpu_names(gpus)) as variables:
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
    return (
        min(ranks, gpus - _separate_servers(launch.job, launch.pins, gpus).gpus or 1)
        if gpus or trained_on_gpus
        else ranks
    )


def _usable_gpus(launch: Launch) -> int:
    if launch.job.train.device == "cpu":
        return 0
    count = sum(line.startswith("GPU ") for line in _ask_the_driver("--list-gpus").splitlines())
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return count if chosen is None else min(count, sum(name not in ("", "-1") for name in chosen.split(",")))


def _separate_servers(job: Job, pins: Pins, gpus: int) -> Servers:
    """Return the servers that take some of this machine's GPUs away from the ranks."""
    job, gib = as_it_was_served(job, pins), job.cluster.gpu_memory_gib
    if job.servers(gpus).gpus and not gib:
        listing = _ask_the_driver("--query-gpu=memory.total", "--format=csv,noheader,nounits")
        gib = min((int(each) / 1024 for each in listing.split() if each.isdigit()), default=None)
    return separate_servers(job, 1, gpus, gib or USUAL_GPU_GIB)


def _ask_the_driver(*options: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *options], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""
