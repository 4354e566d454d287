"""The checks of `rlk gpu-test`. Each returns its figures, or raises with what is wrong."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from trainer.engine import hardware
from trainer.errors import RlkError
from trainer.gpu_test import layouts, timing, workloads
from trainer.gpu_test.tracing import Launch, trace
from trainer.gpu_test.transfer import check_transfer
from trainer.methods.rloo.method import Rloo
from trainer.runs import files, provenance, records
from trainer.runs.directory import RunDirectory
from trainer.text.generation.generator import Request
from trainer.text.generation.model_runner import Recorder, Step
from trainer.text.generation.paged import PagedGenerator
from trainer.text.generation.selection import kernel_shapes
from trainer.text.kernels.checks import TOLERANCE, kernel_errors
from trainer.text.kernels.types import LogitsProcessor

Figures = dict[str, Any]
_FAST = ("model.kernels=triton", "sampling.engine=paged")
_PLAIN = ("model.kernels=torch", "sampling.engine=simple", "sampling.share_prefix=false")
_FP32 = "train.precision=fp32"


def require(condition: object, failure: str) -> None:
    """Fail the check with the message `failure` unless the condition holds."""
    if not condition:
        raise RlkError(failure)


class Checks:
    """The checks for one device. On a CPU they take tiny shapes, fp32, and Triton's interpreter."""

    def __init__(self, device: torch.device, folder: Path) -> None:
        self._device, self._folder, self._on_a_gpu = device, folder, device.type == "cuda"
        self._has_bf16 = self._on_a_gpu and hardware.choose_precision(device) == "bf16"

    def environment(self) -> Figures:
        """Describe the machine's devices and software."""
        count = torch.cuda.device_count() if self._on_a_gpu else 0
        devices = [torch.device("cuda", number) for number in range(count)] or [self._device]
        described = [
            hardware.describe(each) | {"gib": round(hardware.capacity(each) / 2**30)} for each in devices
        ]
        return {"gpus": count, "devices": described, "software": provenance.software({"triton", "peft"})}

    def kernels(self) -> Figures:
        """Check that every Triton kernel equals its plain form, forward and backward."""
        shapes = [workloads.QWEN_1_5B, workloads.QWEN_7B] if self._on_a_gpu else [workloads.TINY]
        first, *others = (kernel_shapes(transformers.Qwen2Config(**each)) for each in shapes)
        processors = [LogitsProcessor((0,)), LogitsProcessor((0, 2), 0.7, 3, top_k=40, top_p=0.9, min_p=0.01)]
        cases = [(first, processors), (replace(first, window=100), []), (replace(first, cap=2.0), [])]
        dtypes = [torch.bfloat16] * self._has_bf16
        worst: Figures = {}
        for dtype, own in [
            (torch.float32, cases),
            *((each, cases + [(s, []) for s in others]) for each in dtypes),
        ]:
            for shape, chosen in own:
                for name, error in kernel_errors(shape, chosen, self._device, dtype):
                    require(
                        error <= TOLERANCE[dtype], f"{name} is {error:.2g} off in {dtype} at {asdict(shape)}"
                    )
                    worst[f"{name}, {dtype}"] = max(error, worst.get(f"{name}, {dtype}", 0))
        return {"largest_error": max(worst.values()), "errors": worst}

    def graph_replay(self) -> Figures:
        """Check that a decode step's launches are the same in any state, and that its replay equals it."""
        method = self._build(*_FAST, *["sampling.cuda_graphs=true"] * self._on_a_gpu)
        replayed = method.loader.generator(method.policy)
        assert isinstance(replayed, PagedGenerator)
        traces: dict[Step, list[list[Launch]]] = {}

        def tracing(step: Step) -> Step:
            return lambda: traces.setdefault(step, []).append(trace(step))

        traced = PagedGenerator(method.policy, replayed.kernels, replayed.config, Recorder(tracing))
        for step in (1, 2):  # the second has other prompts, and weights that have changed
            params = replace(
                method.loader.sampling, max_new_tokens=min(24, method.job.sampling.max_new_tokens)
            )
            requests = [
                Request(each.prompt, seed, params)
                for each in method.dataset.batch(step)
                for seed in range(method.job.algorithm.k)
            ]
            drawn = []
            for generator in (traced, *[replayed] * self._on_a_gpu):
                generator.sync_weights()
                drawn.append(generator.generate_all(requests))
            require(
                drawn[0] == drawn[-1],
                "a replayed graph draws other tokens or log-probabilities than its step",
            )
            with torch.no_grad():
                for _, weight in method.policy.named_parameters():
                    weight.mul_(1.1)
            method.policy.refresh()
        for first, *later in traces.values():
            require(all(each == first for each in later), "two decode steps launch different operations")
        longest = max(traces.values(), key=len)
        require(len(longest) > 2, "too few steps were compared")
        return {"steps_compared": sum(map(len, traces.values())), "launches_in_a_step": len(longest[0])}

    def determinism(self) -> Figures:
        """Check that two runs of the same steps give the same samples and weights."""
        outcomes = []
        for _ in range(2):
            method = self._build(*_FAST)
            reports = [method.step(step) for step in range(1, 2 + self._on_a_gpu)]
            outcomes.append(
                (reports, torch.cat([each.flatten() for each in method.policy.state_dict().values()]))
            )
        require(outcomes[0][0] == outcomes[1][0], "the samples or the metrics differ between two runs")
        require(torch.equal(outcomes[0][1], outcomes[1][1]), "the weights differ between two runs")
        return {"steps": len(outcomes[0][0])}

    def sampler_against_trainer(self) -> Figures:
        """Check that the fast path gives the plain path's tokens, log-probabilities and gradient."""
        plain, fast = self._build(*_PLAIN, _FP32), self._build(*_FAST, _FP32)
        batches = [each.roll_out(1)[1] for each in (plain, fast)]
        same = [a.completion_ids == b.completion_ids for a, b in zip(*batches, strict=True)]
        # Among thousands of draws, rounding may decide one.
        require(
            same.count(False) <= len(same) // 32,
            f"{same.count(False)} of {len(same)} completions differ in fp32",
        )
        figures: Figures = {"same_completions": sum(same) / len(same)}
        expected = _gradient(plain, batches[0])
        cases = [("fp32", fast, 1e-3, 1e-3)]
        cases += [("bf16", self._build(*_FAST), 0.1, 0.2)] if self._has_bf16 else []
        for name, method, most_gap, most_error in cases:
            error = ((_gradient(method, batches[0]) - expected).norm() / expected.norm()).item()
            gap = method.step(1).metrics["sampler_gap"]
            require(error <= most_error, f"in {name} the gradient is {error:.2g} away from the plain path's")
            require(
                gap is not None and gap <= most_gap, f"in {name} the sampler is {gap} away from the trainer"
            )
            figures |= {f"gradient_error_{name}": error, f"sampler_gap_{name}": gap}
        return figures

    def kill_and_resume(self) -> Figures:
        """Check that a run on all GPUs, killed and resumed, ends bit for bit as an unbroken one does."""
        command = self._command("train={steps: 12, save_every: 2}")
        unbroken, killed = (RunDirectory(self._folder / name) for name in ("unbroken", "killed"))
        _run([*command, f"--out={unbroken.path}"])
        victim = psutil.Popen([*command, f"--out={killed.path}"], stdout=subprocess.DEVNULL)
        while victim.poll() is None and "checkpoint" not in killed.result():
            time.sleep(0.005)
        require(victim.poll() is None, "the run ended before it could be killed")
        processes = [*reversed(victim.children(recursive=True)), victim]
        for process in processes:
            process.kill()
        psutil.wait_procs(processes, timeout=5)
        step = killed.result()["step"]
        require(killed.result()["status"] == "running", "the run ended before it could be killed")
        _run([*command, f"--out={killed.path}"])
        require(_outcome(unbroken) == _outcome(killed), "the resumed run differs from the unbroken one")
        return {"killed_at_step": step}

    def exactness(self) -> Figures:
        """Check that an exact run is the same on one rank, on three that share a GPU, and on all GPUs."""
        gpus = torch.cuda.device_count() if self._on_a_gpu else 0
        # Small passes, so that each rank has some.
        exact = "train={steps: 2, exact: true, micro_batch_size: 1}"

        def outcome(ranks: int, sharding: str, **variables: str) -> object:
            run = RunDirectory(Path(tempfile.mkdtemp(dir=self._folder)))
            command = self._command(exact, f"train.sharding={sharding}")
            _run([*command, f"--out={run.path}", f"--procs={ranks}"], **variables)
            return _outcome(run)

        expected = outcome(1, "none")
        require(
            outcome(3, "none", RLK_SHARE_ONE_GPU="1") == expected, "three ranks on one device differ from one"
        )
        if gpus > 1:
            require(outcome(gpus, "none") == expected, f"{gpus} GPUs differ from one")
            require(outcome(gpus, "fsdp") == outcome(1, "fsdp"), f"with FSDP, {gpus} GPUs differ from one")
        return {"emulated_ranks": 3, "gpus": gpus}

    def transfer(self) -> Figures:
        """Check that each transport gives a real vLLM server the trainer's weights."""
        return check_transfer(self._device, self._folder)

    def layouts(self) -> Figures:
        """Check that context and expert parallelism give the gradient of one process, on up to 8 GPUs."""
        gpus = torch.cuda.device_count() if self._on_a_gpu else 2
        if gpus == 1:
            return {"skipped": "it needs two GPUs"}
        ranks, folder = min(layouts.MOST_RANKS, 1 << gpus.bit_length() - 1), self._folder / "layouts"
        folder.mkdir()
        layouts.workload(small=self._on_a_gpu).write(folder, self._device)
        torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        _run([*torchrun, "-m", layouts.__name__, self._device.type, str(folder)], "torchrun")
        errors = files.read_json(folder / "layouts.json")
        for precision, own in errors.items():
            for layout, error in own.items():
                failure = f"with {layout}, the gradient in {precision} is {error:.2g} away from one process's"
                require(error <= layouts.TOLERANCE[precision], failure)
        return {"ranks": ranks, "largest_error": max(errors["fp32"].values()), "errors": errors}

    def g1(self) -> Figures:
        """Time workload G1, with torch's deterministic mode and without. On a CPU a tiny job stands in."""
        if not self._on_a_gpu:
            method = self._build()
        else:
            (self._folder / "g1").mkdir()
            method = timing.build(
                workloads.WORKLOADS["G1"].write(self._folder / "g1", self._device), self._device
            )
        sequences = method.job.sampling.max_sequences
        figures: Figures = timing.time_steps(method, 3) | method.context.settled
        figures["decode_step_seconds"] = timing.time_decode_step(method, sequences)
        if self._on_a_gpu:
            torch.use_deterministic_algorithms(False)
            figures["step_seconds_if_not_deterministic"] = timing.time_steps(method, 3)["step_seconds"]
        return figures

    @cached_property
    def _job(self) -> Path:
        tiny = workloads.GrpoWorkload(workloads.TINY, 2, 4, 4, group_size=2, prompt_tokens=(3, 18))
        workload = workloads.GrpoWorkload(workloads.SMALL, 8, 300, 100) if self._on_a_gpu else tiny
        return workload.write(self._folder, self._device)

    def _command(self, *overrides: str) -> list[str]:
        settings = [*overrides, "sampling.engine=paged", "optimizer.lr=1e-4"]
        settings += ["model.kernels=triton", "sampling.cuda_graphs=true"] * self._on_a_gpu
        return [sys.executable, "-m", "trainer.cli", "run", str(self._job), *(f"--set={s}" for s in settings)]

    def _build(self, *overrides: str) -> Rloo:
        # Fewer slots than sequences, so that they are refilled.
        slots = f"sampling.batch_size={48 if self._on_a_gpu else 3}"
        return timing.build(self._job, self._device, slots, *[_FP32] * (not self._has_bf16), *overrides)


def _gradient(method: Rloo, batch: list[Any]) -> torch.Tensor:
    copies = [replace(each, old_logprobs=None, advantage=None) for each in batch]
    method.score(copies)
    method.forward_backward(copies)
    gradient = method.optimizer.gradient.clone()
    method.optimizer.discard()
    return gradient


def _outcome(run: RunDirectory) -> object:
    return run.result()["weights_sha256"], list(map(records.computed, run.metrics)), list(run.train_samples)


def _run(command: list[str], name: str = "rlk run", /, **variables: str) -> None:
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    require(done.returncode == 0, f"{name} failed: {done.stderr.strip()[-400:]}")


def check_named(checks: Checks, name: str) -> Callable[[], Figures]:
    """Return the method of `checks` for a name in the report, such as "graph replay"."""
    return getattr(checks, name.replace(" ", "_").lower())
