"""Count what decides a step's time on a GPU, with no GPU: `python benchmarks/counts.py`.

The job is G1 on a model with Qwen2.5-1.5B's 28 blocks, made narrow; a count does not depend on the width.
Host reads are counted with one block, since tracing a whole rollout is slow.
"""

import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer.gpu_test import timing, workloads
from trainer.gpu_test.tracing import trace
from trainer.text.generation import inference_model, simple
from trainer.text.generation.generator import Request
from trainer.text.generation.paged import PagedGenerator
from trainer.text.kernels import load_kernels
from trainer.text.types import Prompt

CPU = torch.device("cpu")
SETTINGS = ("train.precision=fp32", "train.micro_batch_size=8")


class HostReads(TorchDispatchMode):
    """Counts the times that the host needs a value computed from the weights, for which it would wait."""

    def __init__(self, weights):
        super().__init__()
        self.count, self._on_device = 0, torch.utils.weak.WeakIdKeyDictionary()
        self._mark(weights)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if any(map(self.holds, tree_leaves((arguments, options)))):
            name = operation.__name__.partition(".")[0]
            self.count += name in ("_local_scalar_dense", "nonzero", "_unique2", "equal")
            self._mark(tree_leaves(result))
        return result

    def holds(self, value):
        return torch.is_tensor(value) and value.untyped_storage() in self._on_device

    def _mark(self, values):
        self._on_device.update({each.untyped_storage(): True for each in filter(torch.is_tensor, values)})


class Copies(TorchFunctionMode):
    """On a CPU, `.cpu()` and `.tolist()` are no operations that `HostReads` could see."""

    def __init__(self, reads):
        super().__init__()
        self._reads = reads

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (torch.Tensor.cpu, torch.Tensor.tolist) and self._reads.holds(arguments[0]):
            self._reads.count += 1
            if function is torch.Tensor.cpu:
                return torch.tensor(arguments[0].tolist(), dtype=arguments[0].dtype)
        return function(*arguments, **options or {})


def launches_for_a_token(method, generator):
    """The difference between completions of 10 tokens and of 9 leaves out the prefill."""

    def launches(tokens):
        prompt, params = Prompt([5, 6, 7]), replace(method.loader.sampling, max_new_tokens=tokens)
        requests = [Request(prompt, seed, params) for seed in range(8)]
        generator.sync_weights()
        return len(trace(lambda: generator.generate_all(requests)))

    if not isinstance(generator, PagedGenerator):
        return launches(10) - launches(9)
    fused = PagedGenerator(method.policy, load_kernels("triton"), generator.config)
    fused.sync_weights()
    runner = fused.prepare()
    return len(trace(lambda: runner.step(method.loader.sampling, 1), run_kernels=False))


def host_reads(method):
    """Return the reads of a rollout, and those of the rest of the step."""
    weights = [*method.policy.module.parameters(), *method.reference.module.parameters()]
    with HostReads(weights) as reads, Copies(reads):
        batch = method.roll_out(1)
        sampled = reads.count
        with mock.patch.object(method, "roll_out", lambda step: batch):
            method.step(1)
    return sampled, reads.count - sampled


def build(folder, engine, blocks):
    """Return G1's method and generator, for a narrow model of that many blocks."""
    shape = workloads.TINY | {"num_hidden_layers": blocks, "vocab_size": 4096}
    job = replace(workloads.WORKLOADS["G1"], shape=shape).write(Path(tempfile.mkdtemp(dir=folder)), CPU)
    method = timing.build(job, CPU, *SETTINGS, f"sampling.engine={engine}")
    generator = method.loader.generator(method.policy)
    if isinstance(generator, PagedGenerator):
        generator.config = replace(generator.config, sync_interval=16)
    return method, generator


def main():
    print("| engine | launches for a token | host reads in a rollout | in training |\n|---|---|---|---|")
    # On a GPU the simple engine looks at its sequences every 32 tokens, and the paged one every 16.
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(simple, "sample", partial(simple.sample, sync_interval=32)),
        mock.patch.object(inference_model, "prepack", lambda *_, **__: []),  # only a CPU packs weights
    ):
        for engine in ("simple", "paged"):
            launches = launches_for_a_token(*build(folder, engine, 28))
            sampling, training = host_reads(build(folder, engine, 1)[0])
            print(f"| {engine} | {launches} | {sampling} | {training} |", flush=True)


if __name__ == "__main__":
    main()
