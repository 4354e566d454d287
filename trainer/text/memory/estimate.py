"""Estimate a language-model job's memory on GPUs and hosts, and find the changes that would make it fit."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from trainer.data.indexed import largest
from trainer.spec import fields
from trainer.text.config.job import PromptJob, TextJob
from trainer.text.config.model import LoraSettings
from trainer.text.config.pairs import PairJob
from trainer.text.memory.architecture import Architecture
from trainer.text.memory.model_files import ConfigReader, ModelFiles
from trainer.text.memory.sizing import MemoryEstimate, Sizing
from trainer.text.memory.utilization import too_small

GIB = 2**30
_CHARACTERS_PER_TOKEN = 3
_TEMPLATE_TOKENS = 40
_UNSEEN_ROW_TOKENS = 512


@dataclass(frozen=True)
class Estimate:
    """A job's estimated memory use on each GPU, compared with the memory that a GPU has."""

    sizing: Sizing
    gpu_gib: float
    ranks_per_node: int = 1
    first: "Estimate | None" = None  # of the stage before, which runs in the same pods

    @property
    def micro_batch(self) -> int:
        """The job's micro-batch size; for `auto`, the largest that fits, and at least 1."""
        return self.sizing.asked_micro_batch or max(1, self.sizing.fitting(self.gpu_gib * GIB))

    @property
    def need(self) -> MemoryEstimate:
        """The estimated bytes on each GPU at that micro-batch size."""
        return self.sizing.need(self.micro_batch)

    @property
    def host_gib(self) -> float:
        """The host memory that one pod needs for all its ranks, in any stage."""
        own = self.sizing.host(self.ranks_per_node, self.micro_batch) / GIB
        return max(own, self.first.host_gib) if self.first else own

    @property
    def fits(self) -> bool:
        """Whether the estimated peak is within a GPU's memory."""
        return self.need.peak <= self.gpu_gib * GIB

    def remedies(self) -> list[str]:
        """Return the smallest sets of changes that would make the job fit, as `--set` flags."""
        changes = [] if self.fits else list(self._changes())
        for count in range(1, len(changes) + 1):
            tried = ((chosen, self._with(chosen)) for chosen in combinations(changes, count))
            if found := [
                f"{changed._flags(chosen)} ({changed._gib})"
                for chosen, changed in tried
                if changed._is_allowed and changed.fits
            ]:
                return found
        return []

    def lines(self) -> list[str]:
        """Return the estimate as lines to print, with warnings if the job is too large or too small."""
        sizing, count = self.sizing, self.ranks_per_node
        lines = [
            self._summary(),
            f"host memory: about {self.host_gib:.1f} GiB on a node with {count} rank{'s' * (count > 1)}",
        ]
        if sizing.files and sizing.files.unknown:
            names = ", ".join(sizing.files.unknown)
            lines.append(f"warning: the estimate leaves out {names}, whose size could not be read")
        if sizing.device == "cpu":
            return lines
        if warning := too_small(sizing.job, sizing.ranks, sizing.longest):
            lines.append(warning)
        if self.fits:
            return lines
        problem = f"warning: {self._gib} is more than a GPU's {self.gpu_gib:g} GiB"
        if not (remedies := self.remedies()):
            return [*lines, f"{problem}; it needs more or larger GPUs, or a smaller model"]
        return [*lines, f"{problem}; each of these would fit:", *(f"  {each}" for each in remedies)]

    def record(self) -> dict[str, Any]:
        """Return the estimate as `rlk check --json` prints it."""
        return {
            "gib_per_gpu": round(self.need.peak / GIB, 1),
            "host_gib": round(self.host_gib, 1),
            "micro_batch_size": self.micro_batch,
            "shard_size": self._shard_size,
            "fits": self.fits,
            "remedies": self.remedies(),
        }

    def _summary(self) -> str:
        sizing, need = self.sizing, self.need
        groups = f" sharded over {self._shard_size}" if self._shard_size else ""
        parts = [
            f"{need.state / GIB:.1f} of weights and optimiser state{groups}",
            f"{need.training / GIB:.1f} to train on {self.micro_batch} x {sizing.longest} tokens",
            f"{need.decoding / GIB:.1f} to decode",
        ]
        if need.reward_models:
            parts.append(
                f"{need.reward_models / GIB:.1f} of reward models and {need.scoring / GIB:.1f} to score"
            )
        unit = ("GPU" if sizing.device == "cuda" else "CPU rank") + "s" * (sizing.ranks > 1)
        return f"memory: about {self._gib} on each of {sizing.ranks} {unit} ({', '.join(parts)})"

    @property
    def _gib(self) -> str:
        return f"{self.need.peak / GIB:.1f} GiB"

    @property
    def _shard_size(self) -> int | None:
        sizing = self.sizing
        is_sharded = sizing.job.train.sharding == "fsdp" and sizing.ranks > 1
        return (sizing.shard_size or sizing.ranks) if is_sharded else None

    @property
    def _is_allowed(self) -> bool:
        job = self.sizing.job
        has_lora = bool(job.model.lora and job.model.lora.is_a_product)
        return not job.model.quantization or (has_lora and job.train.sharding == "none")

    def _changes(self) -> Iterator[tuple[str, Any]]:
        job = self.sizing.job
        if job.train.micro_batch_size != "auto":
            yield "train.micro_batch_size", "auto"
        if job.train.micro_batch_tokens:
            yield "train.micro_batch_tokens", None
        if job.sampling.batch_size > 16:
            yield "sampling.batch_size", 16
        if job.may_shard and job.train.sharding == "none" and self.sizing.ranks > 1:
            yield "train.sharding", "fsdp"
        if isinstance(job.train.shard_size, int):
            yield "train.shard_size", "auto"
        if not job.model.lora and job.model.trainable_layers != 0:
            yield "model.lora", LoraSettings()
        if job.may_recompute and not job.model.gradient_checkpointing:
            yield "model.gradient_checkpointing", True
        if not job.model.quantization and job.sampling.engine != "paged":
            yield "model.quantization", "nf4"

    def _with(self, changes: Sequence[tuple[str, Any]]) -> "Estimate":
        job = self.sizing.job
        for name, value in changes:
            job = fields.replace(job, tuple(name.split(".")), value)
        return replace(self, sizing=replace(self.sizing, job=job).sharded_to_fit(self.ranks_per_node))

    def _flags(self, changes: Sequence[tuple[str, Any]]) -> str:
        spelt = {
            "train.micro_batch_size": f"train.micro_batch_size={self.micro_batch}",
            "train.micro_batch_tokens": "train.micro_batch_tokens=null",
            "model.lora": f"model.lora.r={LoraSettings().r}",
        }
        return " ".join(f"--set {spelt.get(name, f'{name}={value}'.lower())}" for name, value in changes)


def estimate(
    job: TextJob,
    config: Any,
    gpus: int,
    gpu_gib: float,
    rows: Sequence[Mapping[str, Any]] | None,
    ranks_per_node: int = 1,
    read_config: ConfigReader | None = None,
) -> Estimate | None:
    """Estimate a job's memory from its model's config.json; None if that says too little."""
    model = Architecture.of(config)
    if model is None:
        return None
    longest = min(_longest(job, rows), model.positions or 2**20)
    device = "cuda" if gpus and job.train.device != "cpu" else "cpu"
    precision = job.train.precision.replace("auto", "bf16" if device == "cuda" else "fp32")
    itemsize, files = 2 if precision == "bf16" else 4, ModelFiles.of(job, read_config)
    # Without GPUs the number of nodes is not known, so this takes the fewest that the job can run on.
    ranks = gpus or math.lcm(ranks_per_node, size if isinstance(size := job.train.shard_size, int) else 1)
    sizing = Sizing(job, model, longest, ranks, device, itemsize, gpu_gib * GIB, files=files)
    first = None
    if isinstance(job.first, TextJob):
        first = estimate(job.first, config, gpus, gpu_gib, None, ranks_per_node, read_config)
    return Estimate(sizing.sharded_to_fit(ranks_per_node), gpu_gib, ranks_per_node, first)


def _longest(job: TextJob, rows: Any) -> int:
    """Guess the longest sequence's tokens from its characters, since no tokenizer is loaded."""
    tokens = _UNSEEN_ROW_TOKENS
    if rows:
        read = (
            row["prompt"] if isinstance(job, PromptJob) else set(map(str, row.values()))
            for row in largest(rows)
        )
        tokens = max(len(str(each)) for each in read) // _CHARACTERS_PER_TOKEN + _TEMPLATE_TOKENS
    if isinstance(job, PromptJob):
        written = max(job.sampling.max_new_tokens, job.evaluation.lengths(job.sampling)[1])
        return min(tokens, job.data.max_prompt_tokens or tokens) + written
    return min(tokens, job.data.max_tokens or tokens) if isinstance(job, PairJob) else tokens
