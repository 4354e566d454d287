"""Run Triton's kernels in its interpreter, on tensors that are on the GPU, and within graphs."""

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from tests.support.pretend_cuda import graphs
from tests.support.pretend_cuda.log import counts, refuse
from tests.support.pretend_cuda.placement import CPU, place_of, tensors_in, unpatched

_run, _dot, _cast = InterpretedFunction.run, InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl


def install():
    """Check and count each launch, and give the interpreter a GPU's bf16.

    The interpreter holds bf16 as uint16. Left alone, it truncates to that type, and multiplies the bits.
    """
    InterpretedFunction.run = _launch
    InterpreterBuilder.create_dot = _dot_in_fp32
    InterpreterBuilder.cast_impl = _cast_with_rounding


def _launch(kernel, *args, **kwargs):
    if CPU in map(place_of, tensors_in(args, kwargs)):
        refuse(f"the Triton kernel {kernel.__name__} is given a CPU tensor")
    if graphs.state.capture:
        graphs.state.capture.add(_interpret, (kernel, *args), kwargs)
    else:
        with unpatched(), _disable_current_modes():
            _interpret(kernel, *args, **kwargs)


def _interpret(kernel, *args, **kwargs):
    counts[f"kernel {kernel.__name__}"] += 1
    with np.errstate(all="ignore"):  # a GPU takes log(0) as -inf, without a word
        _run(kernel, *args, **kwargs)


def _dot_in_fp32(builder, left, right, *args):
    return _dot(builder, _widened(left), _widened(right), *args)


def _cast_with_rounding(builder, source, target_type):
    if target_type.scalar != tl.bfloat16:
        return _cast(builder, _widened(source), target_type)
    rounded = torch.tensor(_widened(source).data).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
