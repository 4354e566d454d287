"""Time the phases of a GRPO step in this process, beside the least that each could take on the device."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch

from trainer import methods
from trainer.engine import hardware, randomness
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.distributed.sharding import Shards
from trainer.engine.method import Context
from trainer.engine.session import DTYPES
from trainer.methods.rloo.method import Rloo
from trainer.methods.rloo.settings import RlooJob
from trainer.spec import loading
from trainer.text.generation.generator import Request
from trainer.text.generation.paged import PagedGenerator
from trainer.text.memory.architecture import Architecture

_WARM_UP_STEPS = 2
# AdamW reads a weight, its gradient and two moments, and writes all four.
OPTIMIZER_BYTES = 32


def build(job_file: Path, device: torch.device, *overrides: str, ranks: Ranks | None = None) -> Rloo:
    """Return the job's method as a run builds it, by default on one rank."""
    job = loading.load(job_file, overrides, methods.SCHEMAS)
    assert isinstance(job, RlooJob)
    hardware.make_repeatable(device, hardware.choose_threads(device), deterministic=job.train.deterministic)
    precision = hardware.choose_precision(device) if job.train.precision == "auto" else job.train.precision
    context = Context(ranks or Ranks(device), DTYPES[precision], print, exact=job.train.exact)
    if ranks and job.train.sharding == "fsdp":
        context.shards = Shards(ranks)
    randomness.reseed(job.seed, "build")
    method = Rloo(job, context)
    context.steps = job.train.steps or 0
    context.fit_micro_batch(job.train.micro_batch_size, method.auto_micro_batch_size())
    return method


def time_steps(method: Rloo, steps: int, first: int = 1) -> dict[str, float]:
    """Take some steps after a warm-up, and return the medians of their phases, floors and tokens."""
    context, records = method.context, []
    rates = peak_rates(context.device, context.dtype)
    for step in range(first, first + _WARM_UP_STEPS + steps):
        context.phase_seconds.clear()
        with context.phase("step"):
            samples = method.step(step).samples
        # The floor of training counts the reference's pass too.
        context.phase_seconds["train_seconds"] += context.phase_seconds.pop("score_seconds", 0)
        lengths = [len(sample["completion_ids"]) for sample in samples]
        prompts = [len(example.ids) for example in method.dataset.batch(step)]
        records.append(
            context.phase_seconds | _floors(method, prompts, lengths, rates) | {"tokens": sum(lengths)}
        )
    medians = {name: median(each[name] for each in records[_WARM_UP_STEPS:]) for name in records[0]}
    return medians | {"peak_memory_gib": hardware.peak_memory_gib(context.device)}


def time_decode_step(method: Rloo, sequences: int) -> float | None:
    """Return the seconds of a decode step with this many sequences, or None without the paged engine."""
    generator, params = method.loader.generator(method.policy), method.loader.sampling
    if not isinstance(generator, PagedGenerator):
        return None
    generator.sync_weights()
    for number in range(sequences):
        generator.add_request(Request(method.dataset.batch(1)[0].prompt, number, params, number))
    generator.step()  # this one prefills too
    # A sequence that stops keeps its row until the next host sync, so the batch size stays the same.
    seconds = _seconds(generator.step, method.context.device)
    generator.release()
    return seconds / generator.config.sync_interval


def peak_rates(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Return the device's operations and bytes a second, each the best of several tries."""
    size = 8192 if device.type == "cuda" else 1536
    square, long = torch.ones(size, size, dtype=dtype, device=device), torch.zeros(2**27, device=device)
    product, sweep = (
        min(_seconds(work, device) for _ in range(10)) for work in (lambda: square @ square.T, long.neg_)
    )
    return 2 * size**3 / product, 2 * long.nbytes / sweep


def _floors(
    method: Rloo, prompts: Sequence[int], lengths: Sequence[int], rates: tuple[float, float]
) -> dict[str, float]:
    """Return each phase's least possible seconds. Bandwidth bounds decoding, and compute bounds training."""
    (operations, bandwidth), itemsize = rates, method.context.dtype.itemsize
    model = Architecture.of(method.policy.master.config.to_dict())
    assert model is not None
    weights = model.blocks * model.block_weights + model.vocabulary * model.hidden
    group_size = len(lengths) // len(prompts)
    own_keys = sum(length * (length + 1) // 2 for length in lengths)
    shared_keys = sum(p * max(lengths[n * group_size : (n + 1) * group_size]) for n, p in enumerate(prompts))
    read = max(lengths) * weights + (own_keys + shared_keys) * 2 * model.layers * model.key_width
    # The reference and the policy take a forward pass each. The backward pass is two, or one with LoRA.
    passes = 3 if method.job.model.lora else 4
    floors = {
        "sample_floor": itemsize * read / bandwidth,
        "train_floor": 2 * passes * weights * (sum(prompts) + sum(lengths)) / operations,
        "update_floor": OPTIMIZER_BYTES * len(method.optimizer.gradient) / bandwidth,
    }
    return floors | {"step_floor": sum(floors.values())}


def _seconds(work: Callable[[], Any], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start
