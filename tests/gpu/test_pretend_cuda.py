"""The pretended GPU refuses each planted fault, and computes what it allows as a GPU would.

Each function that a test hands to `pretend_cuda.call` runs in a process of its own.
"""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention.varlen import varlen_attn

from tests.support import pretend_cuda
from trainer.text.kernels import load_kernels

pytestmark = pytest.mark.pretend_gpu

FAULTS = {}


def refused(message):
    """Register a function as a planted fault, which must be refused with this message."""

    def register(function):
        FAULTS[function] = message
        return function

    return register


def ones(*shape, **options):
    return torch.ones(shape or 4, device="cuda", **options)


def captured(step, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        step()
    return graph


def captured_by_hand(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        step()
        graph.capture_end()
    return graph


def attend(query, starts, longest):
    return varlen_attn(query, query, query, starts, starts, longest, longest, window_size=(-1, 0))


@refused("add mixes devices")
def a_sum_of_two_devices():
    ones() + torch.ones(4)


@refused("add_ mixes devices")
def a_sum_into_a_scalar_on_the_cpu():
    torch.zeros(()).add_(ones().sum())


@refused("addmm mixes devices")
def a_module_left_on_the_cpu():
    torch.nn.Linear(4, 4)(ones(2, 4))


@refused("index mixes devices")
def an_index_on_the_gpu_into_a_cpu_tensor():
    torch.ones(4)[ones(dtype=torch.long)]


@refused("mul mixes devices")
def mixed_devices_in_a_backward_pass():
    weight = ones(requires_grad=True)
    weight.register_hook(lambda gradient: gradient * torch.ones(4))
    weight.square().sum().backward()


@refused("add mixes devices")
def a_fault_whose_error_is_swallowed():
    with contextlib.suppress(Exception):
        a_sum_of_two_devices()


@refused("numpy is called on a CUDA tensor")
def numpy_of_a_cuda_tensor():
    ones().numpy()


@refused("pin_memory is called on an expanded tensor")
def pinning_an_expanded_tensor():
    torch.ones(1).expand(4).pin_memory()


@refused("randn is given a generator of another device")
def a_cpu_generator_for_a_cuda_tensor():
    torch.randn(4, device="cuda", generator=torch.Generator())


@refused("CUDA has no mm of integers")
def a_product_of_integers():
    ones(2, 2, dtype=torch.long) @ ones(2, 2, dtype=torch.long)


@refused("CUDA has no deterministic histc")
def atomics_in_deterministic_mode():
    torch.use_deterministic_algorithms(True)
    ones().histc(2)


@refused("wait for the GPU, which the sync debug mode forbids")
def a_read_where_syncs_are_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    ones().tolist()


@refused("_local_scalar_dense makes the host wait for the GPU during a capture")
def a_read_in_a_capture():
    captured(lambda: ones().sum().item())


@refused("a copy to the CPU makes the host wait for the GPU during a capture")
def a_copy_to_the_cpu_in_a_capture_begun_by_hand():
    captured_by_hand(lambda: ones().cpu())


@refused("a copy from the CPU makes the host wait for the GPU during a capture")
def a_tensor_from_a_list_in_a_capture():
    captured(lambda: torch.tensor([1, 2], device="cuda"))


@refused("indexing with a mask or a CPU tensor makes the host wait")
def a_mask_in_a_capture():
    captured(lambda: ones()[ones() > 0])


@refused("a capture begins on the default stream")
def a_capture_on_the_default_stream():
    torch.cuda.CUDAGraph().capture_begin()


@refused("memory that has moved")
def memory_moved_under_a_graph():
    state = ones()
    graph = captured(lambda: state.add_(1))
    state.resize_(4096)
    graph.replay()


@refused("memory that has been freed")
def memory_freed_under_a_graph():
    held = [ones()]
    graph = captured(lambda: held[0][:2] * 2)
    held.clear()
    graph.replay()


@refused("memory that has been freed")
def a_weight_replaced_under_a_kernel_in_a_graph():
    gate, up = ones(2, 8), ones(2, 8)
    graph = captured_by_hand(lambda: load_kernels("triton").silu_mul(gate, up))
    up.data = ones(2, 8)
    graph.replay()


@refused("an old graph is destroyed during a capture")
def an_old_graph_left_to_the_garbage_collector():
    cycle = [captured(ones)]
    cycle.append(cycle)
    del cycle
    captured(ones)


@refused("a pool whose graphs have all been destroyed")
def a_pool_that_has_outlived_its_graphs():
    pool = torch.cuda.graph_pool_handle()
    captured(ones, pool=pool)
    captured(ones, pool=pool)


@refused("NCCL's all_reduce is given a CPU tensor")
def a_cpu_tensor_for_nccl():
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(4))


@refused("NCCL's broadcast is given int16")
def int16_for_a_group_that_inherits_nccl():
    dist.init_process_group("nccl")
    dist.broadcast(ones(dtype=torch.int16), 0, group=dist.new_group())


@refused("the Triton kernel _silu_mul_kernel is given a CPU tensor")
def a_cpu_tensor_for_a_triton_kernel():
    load_kernels("triton").silu_mul(ones(2, 8), torch.ones(2, 8))


@refused("FlashAttention takes only bf16 or fp16")
def flash_attention_in_fp32():
    attend(ones(4, 2, 8), torch.tensor([0, 4], device="cuda").int(), 4)


@refused("longer than the stated maximum")
def flash_attention_with_too_low_a_maximum():
    attend(ones(4, 2, 8).bfloat16(), torch.tensor([0, 4], device="cuda").int(), 3)


@refused("_varlen_attn mixes devices")
def flash_attention_with_its_starts_on_the_cpu():
    attend(ones(4, 2, 8).bfloat16(), torch.tensor([0, 4]).int(), 4)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_test(fault):
    with pytest.raises(pretend_cuda.RefusedError, match=FAULTS[fault]):
        pretend_cuda.call(fault)


def fault_on_the_second_rank():
    dist.init_process_group("nccl")
    dist.all_reduce(ones() if os.environ["RANK"] == "0" else torch.ones(4))


def test_a_fault_on_one_rank_ends_the_other_and_is_reported_with_its_place():
    with pytest.raises(pretend_cuda.RefusedError, match=r"(?s)a CPU tensor.*in fault_on_the_second_rank"):
        pretend_cuda.call(fault_on_the_second_rank, ranks=2)


def count_in_a_graph(capture):
    count, step_size, outputs = ones(1), [1], []
    graph = capture(lambda: outputs.append(count.add_(step_size[0]) * 10))
    seen = [count.item()]
    step_size[0] = 100
    for _ in range(2):
        graph.replay()
        seen.append(outputs[0].item())
    return seen


@pytest.mark.parametrize("capture", [captured, captured_by_hand])
def test_a_capture_has_no_effect_and_a_replay_keeps_the_numbers_that_python_gave_it(capture):
    outcome = pretend_cuda.call(count_in_a_graph, capture)
    assert outcome.result == [1, 20, 30]
    assert (outcome.counts[0]["graph captures"], outcome.counts[0]["graph replays"]) == (1, 2)


def do_what_a_gpu_allows():
    weight = torch.ones(4, requires_grad=True)
    (weight.cuda()[torch.tensor([0, 1])] * torch.tensor(3.0)).sum().backward()
    dist.init_process_group("nccl")
    on_the_gpu, on_the_cpu = ones(1), torch.ones(1)
    dist.all_reduce(on_the_gpu)
    dist.all_reduce(on_the_cpu, group=dist.new_group(backend="gloo"))
    return weight.grad.tolist(), [(each.device.type, each.item()) for each in (on_the_gpu, on_the_cpu)]


def test_scalars_indices_and_gloo_may_stay_on_the_cpu():
    outcome = pretend_cuda.call(do_what_a_gpu_allows, ranks=2)
    assert outcome.result == ([3, 3, 0, 0], [("cuda", 2), ("cpu", 2)])
    assert [(each["nccl calls"], each["gloo calls"]) for each in outcome.counts] == [(1, 1)] * 2


def allocate_and_free():
    held = ones(256)
    while_held = torch.cuda.mem_get_info()
    del held
    return torch.cuda.get_device_properties(0).total_memory, while_held, torch.cuda.memory_allocated()


def test_the_card_has_the_memory_that_the_test_chose_less_what_is_alive_on_it():
    total = 24 * 2**30
    assert pretend_cuda.call(allocate_and_free, memory_gib=24).result == (total, (total - 1024, total), 0)
