"""The nodes that a job is planned for before it starts, and the GPUs that vLLM takes away from its ranks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainer.data.indexed import largest
from trainer.errors import InputError
from trainer.launch import hub
from trainer.runs.lock import Pins
from trainer.spec.cluster import Servers
from trainer.spec.job import Job
from trainer.text.config.agent import UNSEEN_PROMPT_TOKENS
from trainer.text.config.job import PromptJob, TextJob
from trainer.text.config.pairs import PairJob
from trainer.text.memory import planner
from trainer.text.memory.architecture import Architecture, ModelFiles
from trainer.text.memory.sizing import GIB, Sizing

Rows = Sequence[Mapping[str, Any]]

USUAL_GPU_GIB = 80
_BYTES_PER_TOKEN, _TEMPLATE_TOKENS, _UNSEEN_ROW_TOKENS = 3, 40, 512


@dataclass(frozen=True)
class Machines:
    """The nodes that a job runs on. With no `gpu_gib` its ranks run on CPUs."""

    nodes: int
    ranks_per_node: int
    gpu_gib: float | None
    servers: Servers = Servers()  # noqa: RUF009 - it is frozen

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


def as_it_was_served(job: Job, pins: Pins) -> Job:
    """Return the job with its servers kept apart, if it is that of a run from before colocation."""
    apart = {name: each for name, each in pins.settings.items() if name.endswith(".colocate") and not each}
    return Pins(settings=apart).apply(job)


def separate_servers(job: Job, nodes: int, gpus: int, gpu_gib: float) -> Servers:
    """Return the servers that have GPUs of their own, out of the `gpus` of each node."""
    usual = job.servers(gpus)
    if usual.gpus and (model := Architecture.of(hub.read_config(job.stages()[0].model))):
        stage = next(each for each in reversed(job.stages()) if each.own_servers(gpus).count)
        assert isinstance(stage, TextJob)
        with suppress(InputError):  # the plan of the whole job says why
            return planner.separate_servers(sizing_of(stage, model, Machines(nodes, gpus, gpu_gib), None))
    return usual


def sizing_of(job: TextJob, model: Architecture, machines: Machines, rows: Rows | None) -> Sizing:
    """Return the sizing of a stage on some machines, with its training `rows` if they could be read."""
    device = "cuda" if machines.gpu_gib and job.train.device != "cpu" else "cpu"
    precision = job.train.precision.replace("auto", "bf16" if device == "cuda" else "fp32")
    return Sizing(
        job,
        model,
        min(_longest(job, rows), model.positions or 2**20),
        machines.ranks,
        device,
        itemsize=2 if precision == "bf16" else 4,
        capacity=(machines.gpu_gib or USUAL_GPU_GIB) * GIB,  # a pod without GPUs asks for what it needs
        ranks_per_node=machines.ranks_per_node,
        files=ModelFiles.of(job, hub.read_config),
        servers=machines.servers
        if job.sampling.engine == "vllm" and job.sampling.vllm.colocate is not True
        else Servers(),
    )


def _longest(job: TextJob, rows: Rows | None) -> int:
    """Guess the longest sequence's tokens from its bytes, since no tokenizer is loaded."""
    tokens = _UNSEEN_ROW_TOKENS
    if rows:
        read = (
            row.get("prompt") if isinstance(job, PromptJob) else set(map(str, row.values()))
            for row in largest(rows)
        )
        size = max(len(str(each).encode(errors="replace")) for each in read)
        tokens = size // _BYTES_PER_TOKEN + _TEMPLATE_TOKENS
    if isinstance(job, PromptJob):
        written = max(job.sampling.max_new_tokens, job.evaluation.lengths(job.sampling)[1])
        if any(each.has_agent for each in job.sources().values()):
            return (job.data.max_prompt_tokens or tokens + UNSEEN_PROMPT_TOKENS) + written
        return min(tokens, job.data.max_prompt_tokens or tokens) + written
    return min(tokens, job.data.max_tokens or tokens) if isinstance(job, PairJob) else tokens
