"""Run CUDA branches on a CPU build of torch, and fail the test on anything that a GPU would refuse.

Tensors stay ordinary CPU tensors, and each storage is marked with the device on which it pretends to lie.
That takes patches to torch which cannot be undone, so the work runs in other processes, and importing this
package patches nothing. A test calls `train`, `call` or `rlk`, and is marked `pretend_gpu`.

    launch           starts the processes, and reads their logs
    log              refusals, and counts of what ran
    placement        where each storage pretends to lie
    functions        answers `tensor.device`, and follows `device=` and `to()`
    operations       checks each of torch's operations, and places its results
    graphs           CUDA graphs, and the streams that they are captured on
    collectives      NCCL, played by Gloo
    kernels          Triton's kernels, in its interpreter
    flash_attention  torch's variable-length FlashAttention
    runtime          `torch.cuda`, and `install`, which puts all of these in place

It knows nothing of races between streams, of speed or of a GPU's rounding, and it never runs out of memory.
Only a process's main thread is checked.
"""

from tests.support.pretend_cuda.launch import Outcome, call, rlk, train
from tests.support.pretend_cuda.log import RefusedError

__all__ = ["Outcome", "RefusedError", "call", "rlk", "train"]
