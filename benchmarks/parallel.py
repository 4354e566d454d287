"""Measure a rank's activations at each degree of context parallelism, and its memory during an export.

It runs on CPUs under Linux, in fp32, with random weights. Memory is how far the kernel's high-water mark
rises during a pass or an export, with every freed tensor given back to the kernel.
"""

import argparse
import ctypes
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from trainer.engine.distributed.ranks import Ranks
from trainer.gpu_test import timing, workloads
from trainer.text.types import Group, Prompt, trajectories_of

MIB, CPU = 2**20, torch.device("cpu")
SETTINGS = ["train={precision: fp32, threads: 1}", "algorithm.kl_coef=0", "sampling.engine=simple"]
_M_MMAP_THRESHOLD = -3  # from malloc.h


def shape(width, layers, vocabulary):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    return sizes | {"vocab_size": vocabulary, "num_attention_heads": 8, "num_key_value_heads": 4}


def kernels_count(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(name))


def rise_during(work):
    Path("/proc/self/clear_refs").write_text("5")
    before = kernels_count("VmRSS")
    work()
    return (kernels_count("VmHWM") - before) / MIB


def activations(ranks, job, tokens):
    def one_pass(method, tokens):
        """Train on a prompt of an eighth of the tokens, and on two completions that share it."""
        draw = random.Random(0)
        prompt, *completions = (draw.choices(range(8192), k=tokens * each // 16) for each in (2, 7, 7))
        method.learner.forward_backward(
            trajectories_of([Group(Prompt(prompt), completions)]),
            lambda batch: (-batch.logprobs(method.policy).sampled.mean(), {}),
            whole_groups=True,
        )

    for recomputes in ("false", "true"):
        split = (
            f"train={{sharding: none, context_parallel: {ranks.world_size}, micro_batch_tokens: {tokens}}}"
        )
        method = timing.build(
            job, CPU, *SETTINGS, split, f"model.gradient_checkpointing={recomputes}", ranks=ranks
        )
        torch.set_num_threads(1)
        one_pass(method, 64)
        peak = max(ranks.gather(rise_during(lambda: one_pass(method, tokens))))  # noqa: B023
        if ranks.is_main:
            print(
                f"degree {ranks.world_size}, gradient checkpointing {recomputes}: {peak:.0f} MiB", flush=True
            )


def export(ranks, job, folder):
    method = timing.build(job, CPU, *SETTINGS, "train.sharding=fsdp", ranks=ranks)
    start, shards = time.perf_counter(), method.context.shards
    peaks = ranks.gather(rise_during(lambda: shards.run_on_main(lambda: method.export(folder))))
    if ranks.is_main:
        size, seconds = (folder / "model.safetensors").stat().st_size / MIB, time.perf_counter() - start
        print(
            f"export of {size:.0f} MiB from {ranks.world_size} ranks, in {seconds:.1f} s: "
            f"{peaks[0]:.0f} MiB on rank 0, and {max(peaks[1:]):.0f} on the others"
        )


def be_a_rank(rank, size, store, work, arguments):
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=size)
    work(Ranks(CPU), *arguments)
    Ranks.leave()


def on_ranks(size, work, *arguments):
    with tempfile.TemporaryDirectory() as scratch:
        given = (size, Path(scratch, "store"), work, arguments)
        torch.multiprocessing.start_processes(be_a_rank, given, size, start_method="fork")


def write_job(_, folder, *sizes):
    folder.mkdir()
    workloads.GrpoWorkload(shape(*sizes), 1, 8, 8).write(folder, CPU)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--degrees", type=int, nargs="*", default=[1, 2, 4])
    parser.add_argument("--tokens", type=int, default=4096)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        # In processes of their own, so that the ranks inherit no freed memory to reuse.
        on_ranks(1, write_job, small, 256, 8, 8192)
        for degree in options.degrees:
            on_ranks(degree, activations, small / "job.yaml", options.tokens)
        on_ranks(1, write_job, large, 1024, 24, 8192)
        on_ranks(2, export, large / "job.yaml", Path(scratch, "export"))


if __name__ == "__main__":
    main()
