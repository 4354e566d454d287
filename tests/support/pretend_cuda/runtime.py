"""Stand in for `torch.cuda`, as a node of H100s whose number and memory the test chooses."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch._dynamo  # it lists torch's functions when it is imported, and must find the real ones
import torch.utils.checkpoint

from tests.support.pretend_cuda import collectives, flash_attention, graphs, kernels, log
from tests.support.pretend_cuda.functions import Functions, Generator
from tests.support.pretend_cuda.operations import Operations
from tests.support.pretend_cuda.placement import CPU, GPU, allocated_bytes

_run_backward, _init_autocast = torch.autograd._engine_run_backward, torch.autocast.__init__


def install():
    """Give this process the pretended GPUs, for good. Triton must be in its interpreter's mode."""
    for part in (collectives, flash_attention, kernels):
        part.install()
    for name, stand_in in _cuda().items():
        setattr(torch.cuda, name, stand_in)
    torch.cuda.nccl.version = lambda: (0, 0, 0)
    torch._C._cuda_getCurrentRawStream = _ignore
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device(GPU)
    torch.accelerator.current_stream = torch.cuda.current_stream
    torch.Generator = Generator
    torch.autocast.__init__ = _autocast_on_the_cpu
    torch.autograd._engine_run_backward = _backward_with_devices
    # Gradient checkpointing compares devices too, of which it would see one pretended and one real.
    torch.utils.checkpoint._allowed_determinism_checks_to_fns["default"] = _shape_and_type
    Functions().__enter__()
    Operations().__enter__()


def _cuda():
    """Return the stand-ins for the attributes of `torch.cuda`, by name."""
    without_effect = ("empty_cache", "reset_peak_memory_stats", "manual_seed", "manual_seed_all")
    return {
        **dict.fromkeys((*without_effect, "set_rng_state"), _ignore),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), lambda *_, **__: True),
        "get_rng_state": lambda device="cuda": torch.zeros(16, dtype=torch.uint8),  # a seed and an offset
        "device_count": lambda: int(os.environ.get(log.GPUS, 1)),
        "get_device_properties": _properties,
        "current_device": lambda: Functions.device_index,
        "set_device": _set_device,
        "device": _OnDevice,
        # No peak is kept, so the most that was ever allocated reads as what is allocated now.
        **dict.fromkeys(
            ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"),
            lambda device=None: allocated_bytes(),
        ),
        "mem_get_info": _free_and_total_bytes,
        "synchronize": lambda device=None: graphs.wait_for_gpu("synchronize"),
        "set_sync_debug_mode": _set_sync_debug_mode,
        "Event": graphs.Event,
        "Stream": graphs.Stream,
        "stream": lambda stream: stream or nullcontext(),
        "current_stream": lambda device=None: graphs.state.stream,
        "default_stream": lambda device=None: graphs.DEFAULT_STREAM,
        "CUDAGraph": graphs.Graph,
        "graph": graphs.capturing,
        "graph_pool_handle": graphs.new_pool,
        "is_current_stream_capturing": lambda: graphs.state.capture is not None,
    }


def _ignore(*_, **__):
    pass


def _properties(device=None):
    return SimpleNamespace(
        name="pretended GPU",
        total_memory=int(os.environ.get(log.MEMORY, 80 * 2**30)),
        major=9,
        minor=0,
        multi_processor_count=132,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )


def _free_and_total_bytes(device=None):
    total = _properties().total_memory
    return max(0, total - allocated_bytes()), total


def _set_device(device):
    Functions.device_index = device if isinstance(device, int) else torch.device(device).index or 0


class _OnDevice(nullcontext):
    """This stands in for `torch.cuda.device`, a class. A process uses one GPU, so it changes nothing."""


def _set_sync_debug_mode(mode):
    graphs.state.forbids_syncs = mode in ("error", 2)


def _autocast_on_the_cpu(self, device_type, *args, **kwargs):
    _init_autocast(self, CPU, *args, **kwargs)


def _backward_with_devices(*args, **kwargs):
    with Functions():  # torch has left the mode by now, and hooks and recomputation need it
        return _run_backward(*args, **kwargs)


def _shape_and_type(tensor):
    return {"shape": tensor.shape, "dtype": tensor.dtype}
