"""Make tensors answer with the device on which they pretend to lie, and follow requests for a device."""

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from tests.support.pretend_cuda import collectives
from tests.support.pretend_cuda.graphs import wait_for_gpu
from tests.support.pretend_cuda.log import refuse
from tests.support.pretend_cuda.operations import Operations
from tests.support.pretend_cuda.placement import CPU, EITHER, GPU, is_pinned, pin, place_of, put, tensors_in

_MOVES = {"to", "type_as", "cpu", "cuda", "as_tensor", "tensor"}
_FROM_PYTHON_DATA = {"tensor", "as_tensor", "new_tensor"}
_HOST_ONLY = {"numpy", "__array__", "pin_memory"}


class Generator(torch.Generator):
    """This is a CPU's random generator that remembers the device for which it was made."""

    def __new__(cls, device=CPU):
        return super().__new__(cls)

    def __init__(self, device=CPU):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


class Functions(TorchFunctionMode):
    """This mode sees Python's calls before torch parses a device, which a CPU build would refuse."""

    device_index = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return _attribute(function, args[0])
        if collectives.is_collective(function):
            collectives.check(name, args, kwargs)
        is_operation = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        if is_operation or name in ("_parse_to", "backward", "grad"):
            return function(*args, **kwargs)
        if name == "__deepcopy__":
            with _disable_current_modes():
                return put(function(*args), place_of(args[0]))
        if args and _is_on_the_gpu(args[0]):
            if name in _HOST_ONLY:
                refuse(f"{name} is called on a CUDA tensor")
            if name == "tolist":
                wait_for_gpu(name)
        if name == "pin_memory":
            return _pinned_copy(args[0])
        return _call(function, name, args, kwargs)


def _is_on_the_gpu(value):
    return isinstance(value, torch.Tensor) and place_of(value) in (GPU, EITHER)


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if name in ("device", "is_cuda", "is_cpu") and _is_on_the_gpu(tensor):
        return torch.device(GPU, Functions.device_index) if name == "device" else name == "is_cuda"
    return getter(tensor)


def _pinned_copy(tensor):
    if torch._debug_has_internal_overlap(tensor) == 1:  # the copy would keep the strides
        refuse("pin_memory is called on an expanded tensor")
    return pin(put(tensor.clone(), CPU))


def _call(function, name, args, kwargs):
    """Call a function on the CPU, and put its result on the device that it was asked for."""
    wanted, args = _take_device(function, name, args, kwargs)
    places = set(map(place_of, tensors_in(args, kwargs)))
    generator = kwargs.get("generator")
    if generator and generator.device.type != (wanted or (GPU if GPU in places else CPU)):
        refuse(f"{name} is given a generator of another device")
    wants_pinning = kwargs.pop("pin_memory", False)
    outer, Operations.default_place = Operations.default_place, wanted or (EITHER if places - {CPU} else CPU)
    try:
        result = args[0] if name == "cuda" else function(*args, **kwargs)
        if name in _MOVES and args and isinstance(args[0], torch.Tensor):
            moves = wanted in (CPU, GPU) and _device_type(args[0]) not in (wanted, "meta")
            return _Move.apply(result, wanted) if moves else result
    finally:
        Operations.default_place = outer
    if name in _FROM_PYTHON_DATA and (wanted == GPU or (not wanted and args and _is_on_the_gpu(args[0]))):
        wait_for_gpu("a copy from the CPU")
        return put(result.clone(), GPU)  # without the clone, it might share a numpy array's memory
    if wanted in (CPU, GPU):
        put(result, wanted)
    return pin(result) if wants_pinning else result


def _take_device(function, name, args, kwargs):
    """Return the type of device that a call asks for, if any, and its `args` with the CPU for a GPU.

    A GPU in `kwargs` is replaced in place.
    """
    wanted, device = name if name in (CPU, GPU) else None, kwargs.get("device")
    if device is None and function in torch.utils._device._device_constructors():
        device = torch.utils._device.CURRENT_DEVICE  # that of `with torch.device(...)`
    if device is not None:
        wanted = _device_type(device)
        kwargs["device"] = CPU if wanted == GPU else device
    target = args[1] if name in ("to", "type_as") and len(args) > 1 else None
    if isinstance(target, str | int | torch.device | torch.Tensor):
        wanted = _device_type(target)
        if wanted == GPU and not isinstance(target, torch.Tensor):
            args = (args[0], CPU, *args[2:])
    return wanted, args


def _device_type(target):
    if isinstance(target, torch.Tensor):
        return {CPU: CPU, None: "meta"}.get(place_of(target), GPU)
    return GPU if isinstance(target, int) else torch.device(target).type


class _Move(torch.autograd.Function):
    """This copies a tensor to the other device, and its gradient back."""

    @staticmethod
    def forward(ctx, tensor, place):
        ctx.origin = place_of(tensor)
        return put(torch.empty_like(tensor), place).copy_(tensor, non_blocking=is_pinned(tensor))

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, ctx.origin), None
