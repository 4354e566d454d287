"""Settle `auto` for this machine, and describe the machine for the lock."""

import ctypes
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from trainer.engine import nccl
from trainer.engine.distributed.ranks import share_one_gpu
from trainer.errors import InputError, RlkError
from trainer.runs import provenance

_FIRST_DRIVERS = {12: 525, 13: 580}  # the oldest driver for each major version of CUDA


def choose_device(asked: str) -> str:
    """Return `cpu` or `cuda` for the setting `train.device`, or raise if the GPUs cannot serve."""
    if asked == "cpu":
        return asked
    found, needed = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if found == 0 and asked == "auto" and os.environ.get("RLK_POD_GPUS", "0") == "0":
        return "cpu"
    if found == 0:
        raise RlkError(
            f"the job asked for GPUs, but torch {torch.__version__} finds none. Check the driver and that "
            "this is a CUDA build of torch, or set train.device to cpu to train without them."
        )
    if found < needed and not share_one_gpu():
        raise InputError(f"{needed} processes on one node need {needed} GPUs, but it has {found}")
    _check_driver()
    return "cuda"


def _check_driver() -> None:
    """Refuse a driver that is too old for torch's CUDA. NVML, by which torch counts GPUs, works with any."""
    if torch.version.cuda is None:  # a build for ROCm
        return
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError as error:
        raise RlkError(
            f"the node has GPUs, but their driver's library cannot be loaded: {error}. "
            "Its folder must be in LD_LIBRARY_PATH."
        ) from None
    # A program runs on any driver of its CUDA's major version, or of a later one.
    major, minor, needed = (
        version.value // 1000,
        version.value % 1000 // 10,
        int(torch.version.cuda.split(".")[0]),
    )
    if 0 < major < needed:
        driver = f"driver {_FIRST_DRIVERS[needed]} or newer" if needed in _FIRST_DRIVERS else "a newer driver"
        raise RlkError(
            f"the NVIDIA driver is too old: it supports CUDA {major}.{minor}, and torch {torch.__version__} "
            f"is built for CUDA {torch.version.cuda}. Install {driver}, or a torch built for CUDA {major}."
        )


def choose_precision(device: torch.device) -> str:
    """Return bf16 if the hardware multiplies it natively, and else fp32, which is then faster."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return "bf16" if native else "fp32"


def choose_threads(device: torch.device) -> int:
    """Return the number of CPU threads for this rank: its share of the cores, up to `OMP_NUM_THREADS`."""
    share = provenance.share_of_cores(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # a list has nested levels
    if asked.isdecimal() and int(asked):
        share = min(share, int(asked))
    return min(share, 8) if device.type == "cuda" else share


def make_repeatable(device: torch.device, threads: int, *, deterministic: bool = True) -> None:
    """Fix the thread count and, on a GPU, the choice of kernels, on which a result's bits depend."""
    torch.set_num_threads(threads)
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(deterministic)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = False
        # torch would prefer cuDNN's attention on an H100, and that builds a plan for each new shape.
        torch.backends.cuda.enable_cudnn_sdp(False)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a CPU tensor to a device. A plain copy would first wait for all the work in a GPU's queue."""
    if torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def capacity(device: torch.device) -> float:
    """Return the bytes of memory that this rank has to itself, whatever is free at the moment."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no such file, or no limit
            limits.append(int(Path(file).read_text()))
    return min(limits) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def peak_memory_gib(device: torch.device) -> float:
    """Return the most memory that this process has held on the device, in GiB."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def describe(device: torch.device) -> dict[str, Any]:
    """Return what the lock records of the device."""
    if device.type == "cuda":
        return {"gpu": torch.cuda.get_device_name(device), "cuda": torch.version.cuda} | nccl.describe()
    return {"cpu": provenance.processor(), "instructions": torch.backends.cpu.get_cpu_capability()}
