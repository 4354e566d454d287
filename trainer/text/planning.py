"""Plan a stage as it starts, from its data's true lengths and the devices that it has."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from operator import attrgetter
from typing import Any

from trainer.engine import hardware
from trainer.engine.method import Context
from trainer.errors import InputError
from trainer.runs.changes import shown
from trainer.runs.lock import DEGREES, PLANNED
from trainer.spec.cluster import SERVER_GPUS, SOCKETS, Servers
from trainer.text.config.job import TextJob
from trainer.text.config.parallel import degrees_of, parallel_obstacle
from trainer.text.kernels.autotuning import stop_autotuning
from trainer.text.memory import planner, remedies, report
from trainer.text.memory.architecture import Architecture, ModelFiles
from trainer.text.memory.planner import Plan
from trainer.text.memory.servers import missing_program
from trainer.text.memory.sizing import TOKENS_PER_PASS, Sizing, with_settings

_USUAL_PROMPT_TOKENS = 2048
# What a job gets whose model's dimensions cannot be read.
_WITHOUT_A_PLAN: dict[str, Any] = {
    "train.sharding": "none",
    "train.shard_size": "all",
    "model.gradient_checkpointing": False,
}
_WITHOUT_A_PLAN |= dict.fromkeys(DEGREES, 1)
_COLOCATE, _SERVER_SIZE = "sampling.vllm.colocate", "sampling.vllm.gpus"


class RunPlanner:
    """This settles the planned settings in the context, and shards it. `job` has them in place of `auto`."""

    def __init__(
        self, job: TextJob, context: Context, config: Mapping[str, Any], longest: int, *, trains: bool
    ) -> None:
        """Plan for a model's configuration, and for sequences of `longest` tokens if that is not 0."""
        self._context, self._plan, model = context, None, Architecture.of(config)
        left_open = [name for name in PLANNED if attrgetter(name)(job) == "auto"]
        earlier = {**context.pinned, **context.settled}
        pinned = with_settings(job, {name: earlier[name] for name in left_open if name in earlier})
        if not (
            trains and (context.folder or context.ranks.world_size > 1)
        ):  # one process uses a run's model
            pinned = with_settings(pinned, dict.fromkeys(DEGREES, 1))
        pinned, servers = _with_its_servers(pinned, context) if trains else (pinned, Servers())
        if model:
            self._plan = _plan(
                replace(_sizing(pinned, context, model, longest, trains), servers=servers), context
            )
            self.job = self._plan.sizing.job
            self._announce(self._plan)
            _prepare_recurrent_layers(job, context, model)
        else:
            still_open = (name for name in _WITHOUT_A_PLAN if attrgetter(name)(pinned) == "auto")
            self.job = with_settings(pinned, {name: _WITHOUT_A_PLAN[name] for name in still_open})
            if obstacle := parallel_obstacle(self.job, None, *degrees_of(self.job), 1, 1):
                raise InputError(obstacle)
            if context.device.type == "cuda":
                context.say(
                    "warning: the model's dimensions are not understood, so its memory is not planned"
                )
            if trains and self.job.sampling.colocates(on_gpus=context.device.type == "cuda"):
                raise InputError("sampling.vllm.colocate: needs a plan of the memory; set it to false")
        if self._plan and (servers := self._plan.sizing.servers).gpus_each:
            context.settled[_SERVER_SIZE] = servers.gpus_each
            context.settled |= {_COLOCATE: True} if servers.are_colocated else {}
        values = {name: attrgetter(name)(self.job) for name in PLANNED}
        context.settled |= {name: value for name, value in values.items() if value != "auto"}
        if self.job.train.sharding == "fsdp" and trains:
            context.shard(self.job.train.shard_size)

    @property
    def closed_batch_size(self) -> int:
        """The most sequences in a batch of the simple engine, whose cache holds each at its full length."""
        most = self.job.sampling.max_sequences
        if self._plan is None or self._plan.sizing.sequences_in_the_cache >= self._plan.sizing.decode_batch:
            return most
        return self._plan.sizing.sequences_in_the_cache

    def micro_batch_size(self, longest: int) -> int:
        """Return the largest useful micro-batch that fits the plan, in sequences of `longest` tokens."""
        if self._plan is None:
            return max(1, TOKENS_PER_PASS[self._context.device.type] // longest)
        left_open = {"train.micro_batch_size": "auto", "train.micro_batch_tokens": None}
        sizing = replace(self._plan.sizing, longest=longest, has_vllm=False)
        return planner.plan(sizing.with_settings(left_open)).micro_batch

    def _announce(self, plan: Plan) -> None:
        """Refuse a job that cannot fit on its GPUs, and say what was chosen to make one fit."""
        context, sizing = self._context, plan.sizing
        if not sizing.trains:
            return
        if plan.is_impossible and sizing.device == "cuda":
            raise InputError(f"the job cannot fit: {report.shortage(plan)}")
        context.memory_advice = partial(remedies.after_running_out, plan)
        saves_memory = sizing.shard_size > plan.asked.shard_size or sizing.recomputes > plan.asked.recomputes
        if sizing.device == "cuda" or saves_memory:
            context.say(
                "plan: " + ", ".join(f"{name}={shown(value)}" for name, value in plan.settings.items())
            )
        if reason := report.why_vllm(plan):
            context.say(f"sampling with vLLM, whose samples differ from those of rlk's engines: {reason}")
        for line in [*report.memory(plan)[1:], *report.unused_settings(sizing.job)]:
            context.say(line)
        if not plan.fits:
            context.say(f"warning: {report.shortage(plan)}")


def _with_its_servers(job: TextJob, context: Context) -> tuple[TextJob, Servers]:
    """Return the job with the engine that its run has had, and the servers that were started for it."""
    sampling, sockets = job.sampling, os.environ.get(SOCKETS)
    if sampling.engine == "auto" and context.pinned.get("sampling.engine") == "vllm":
        return with_settings(job, {"sampling.engine": "vllm", _COLOCATE: True}), Servers()
    if sampling.engine != "vllm" or sampling.url or sampling.vllm.colocate is True or not sockets:
        return job, Servers()
    servers = Servers(len(sockets.split(",")), int(os.environ.get(SERVER_GPUS, 0)))
    size = servers.gpus_each or sampling.vllm.gpus
    return with_settings(job, {_COLOCATE: False, _SERVER_SIZE: size}), servers


def _plan(asked: Sizing, context: Context) -> Plan:
    """Plan with the pinned size of colocated servers, unless that no longer suits the ranks."""
    size = context.pinned.get(_SERVER_SIZE)
    if size and asked.job.sampling.vllm.gpus == "auto" and asked.job.sampling.engine == "vllm":
        with suppress(InputError):
            if (kept := planner.plan(asked.with_settings({_SERVER_SIZE: size}))).fits:
                return kept
    return planner.plan(asked)


def _prepare_recurrent_layers(job: TextJob, context: Context, model: Architecture) -> None:
    """On a GPU, note which kernels transformers has for a hybrid, and keep timings from choosing them."""
    if not (model.has_gated_delta_layers and context.device.type == "cuda"):
        return
    try:
        context.software["fla-core"] = metadata.version("fla-core")
    except metadata.PackageNotFoundError:
        context.fall_back(
            "the recurrent layers run in plain torch, which is slow; the extra `hybrid` has kernels"
        )
        return
    if job.train.deterministic:
        stop_autotuning()


def _sizing(job: TextJob, context: Context, model: Architecture, longest: int, trains: bool) -> Sizing:
    ranks, device = context.ranks, context.device
    on_this_node, capacity = (
        int(os.environ.get("LOCAL_WORLD_SIZE", ranks.world_size)),
        hardware.capacity(device),
    )
    if context.exact and device.type == "cpu":  # a rank's part of the memory depends on the number of ranks
        capacity = round(capacity * on_this_node)
    capacities, on_each_node = zip(*ranks.gather((capacity, on_this_node)), strict=True)
    return Sizing(
        job,
        model,
        longest or min(_USUAL_PROMPT_TOKENS + job.sampling.max_new_tokens, model.positions or 2**20),
        ranks.world_size,
        device.type,
        context.dtype.itemsize,
        min(capacities),
        ranks_per_node=min(on_this_node, ranks.world_size)
        if len(set(on_each_node)) == 1
        else ranks.world_size,
        files=ModelFiles.of(job),
        trains=trains,
        # A run keeps the engine that it has sampled with.
        has_vllm=bool(context.folder)
        and "sampling.engine" not in context.pinned
        and not ranks.any(bool(missing_program())),
    )
