"""Choose what a job leaves to `auto` and that changes only memory, speed or rounding.

A candidate is a way to shard and to split the experts, with or without gradient checkpointing. Each gets the
largest useful micro-batch that fits, and a KV cache of all that is free during a rollout. The fastest that
fits is the plan. Only if none does are the tokens of a pass split too, or is vLLM taken on the same GPUs.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

from trainer.errors import InputError
from trainer.runs.lock import PLANNED
from trainer.spec.cluster import Servers
from trainer.spec.sections import checked_shard_size
from trainer.text.config.parallel import degrees_of, parallel_obstacle
from trainer.text.memory import speed
from trainer.text.memory.servers import check_server_size, server_sizes, vllm_may_serve
from trainer.text.memory.sizing import GIB, TOKENS_PER_PASS, MemoryEstimate, Sizing

# The share of a device's memory that a plan may fill. A CPU's is shared with other programs.
FILL = {"cuda": 0.95, "cpu": 0.8}
# A simpler candidate wins unless it is this much slower, since the times are only computed.
_WORTH_THE_TROUBLE = 1.05
_MOST_SEQUENCES = 512  # beyond which a decode step is bound by its operations, and gains nothing
_AMPLE_CACHE = 2  # in multiples of a server's weights; more GPUs for it then add little to what it holds
# An exact run is planned for the first of these numbers of ranks that holds it, whatever the real one is.
_EXACT_RANKS = (8, 16, 32, 64, 128, 256, 512)
_SHARDING, _SHARD_SIZE, _CONTEXT, _EXPERT, _RECOMPUTE, _DECODE_BATCH, _CACHE = PLANNED


@dataclass(frozen=True)
class Plan:
    """The sizes of one stage of a job. `asked` has the job as it was given, and `sizing` as it will run."""

    asked: Sizing
    sizing: Sizing
    micro_batch: int
    rivals: Sequence["Plan"] = ()  # the candidates that lost
    without_vllm: "Plan | None" = None  # the best with rlk's own engine, if the planner has taken vLLM

    @cached_property
    def need(self) -> MemoryEstimate:
        """The estimated bytes on each device."""
        return self.sizing.need(self.micro_batch)

    @cached_property
    def seconds(self) -> float:
        """The computed time of a step."""
        return speed.step_seconds(self.sizing, self.micro_batch)

    @property
    def fits(self) -> bool:
        """Whether the estimate leaves the margin free."""
        return self.need.peak <= _room(self.sizing) and self.servers_fit

    @property
    def servers_fit(self) -> bool:
        """Whether each vLLM server, if there are any, holds the model and one sequence."""
        return not self.sizing.servers.gpus_each or self.sizing.server_cache >= self.sizing.cache_per_sequence

    @property
    def is_impossible(self) -> bool:
        """Whether the job cannot run even if the estimate's allowances and lengths are all too large."""
        return self.sizing.certain_need > self.sizing.capacity or not self.servers_fit

    @property
    def settings(self) -> dict[str, Any]:
        """The planned settings by their dotted names, without a KV cache that the job has no use for."""
        values = {name: attrgetter(name)(self.sizing.job) for name in PLANNED}
        return {name: value for name, value in values.items() if value != "auto"}


def plan(asked: Sizing) -> Plan:
    """Return the fastest plan that fits, or if none does the one that needs the least memory."""
    check_server_size(asked.job, asked.model)
    if not (asked.job.train.exact and asked.trains):
        return _with_either_engine(asked)
    given = asked
    asked = asked.with_settings(dict(zip((_CONTEXT, _EXPERT), degrees_of(asked.job), strict=True)))
    # All that changes rounding is chosen for a fixed number of ranks. The shard size changes none.
    reference = _for_exact_ranks(asked)
    settled = asked.with_settings({k: v for k, v in reference.settings.items() if k != _SHARD_SIZE})
    candidates = [Plan(given, each, reference.micro_batch) for each in _possible(_layouts(settled))]
    return replace(_best(given, candidates), rivals=reference.rivals)


def separate_servers(asked: Sizing) -> Servers:
    """Return the servers to which each node gives up some of its GPUs, all of which `asked` has as ranks.

    They take half, or as many less as the ranks need.
    """
    settings, gpus, nodes = asked.job.sampling.vllm, asked.ranks_per_node, asked.ranks // asked.ranks_per_node
    found: list[Plan] = []
    for most in dict.fromkeys([gpus // 2, gpus // 4 or 1, 1, gpus - 1]):
        sizes = server_sizes(asked.model, most) if settings.gpus == "auto" else [settings.gpus]
        options = (
            Servers(max(1, most // size) if settings.servers == "auto" else settings.servers, size)
            for size in sizes
            if most % size == 0 or most == gpus - 1 or settings.gpus != "auto"
        )
        sizings = [
            replace(asked, servers=each, ranks=nodes * (gpus - each.gpus), ranks_per_node=gpus - each.gpus)
            for each in options
            if each.gpus < gpus
        ]
        found += [plan(_of_the_best_size(sizings))] if sizings else []
        if found and found[-1].fits:
            return found[-1].sizing.servers
    return min(found, key=lambda each: each.is_impossible).sizing.servers


def micro_batch(sizing: Sizing) -> int:
    """Return the job's micro-batch size. For `auto` that is the largest useful one that fits, or 1."""
    if asked := sizing.asked_micro_batch:
        return asked
    load = sizing.job.load()
    tokens = sizing.context * TOKENS_PER_PASS[sizing.device]
    useful = max(load.siblings, int(tokens / (load.activations * sizing.longest)))

    def while_training(size: int) -> float:
        return replace(sizing.need(size), scoring=0, kv_cache=0, decoding=0, syncing=0).peak

    sizes = range(1, min(useful, sizing.context * sizing.sequences) + 1)
    return max(1, bisect_right(sizes, _room(sizing), key=while_training))


def _with_either_engine(asked: Sizing) -> Plan:
    """Plan with the job's engine. For `auto` that is rlk's own, unless it cannot serve and vLLM can."""
    job, on_gpus = asked.job, asked.device == "cuda"
    if job.sampling.colocates(on_gpus=on_gpus) and asked.trains and not asked.servers.count:
        return replace(_fitting(asked.with_settings({"sampling.vllm.colocate": True})), asked=asked)
    own = _fitting(asked)
    is_open = job.sampling.engine == "auto" and on_gpus and asked.trains and asked.has_vllm
    if not (is_open and vllm_may_serve(job, asked.model)) or (own.fits and not asked.model.is_recurrent):
        return own
    served = _fitting(asked.with_settings({"sampling.engine": "vllm", "sampling.vllm.colocate": True}))
    is_better = served.fits or (own.is_impossible and not served.is_impossible)
    return replace(served, asked=asked, without_vllm=own) if is_better else own


def _fitting(asked: Sizing) -> Plan:
    """Return the best candidate. The tokens of a pass are split only where that makes the job fit."""
    is_open = asked.job.train.context_parallel == "auto"
    whole = _best(asked, _candidates(asked.with_settings({_CONTEXT: 1}) if is_open else asked))
    if whole.fits or whole.is_impossible or not (is_open and asked.trains):
        return whole
    for degree in range(2, asked.ranks_per_node + 1):
        is_possible = not parallel_obstacle(asked.job, asked.model, degree, 1, asked.ranks, 1)
        if is_possible and asked.ranks_per_node % degree == 0:
            split = _best(asked, _candidates(asked.with_settings({_CONTEXT: degree})))
            if split.fits:
                return replace(split, rivals=[*split.rivals, whole])
    return whole


def _for_exact_ranks(asked: Sizing) -> Plan:
    """Plan for one rank if the job fits there unsharded, as it then does on any number."""
    train, candidates = asked.job.train, list[Plan]()
    if train.sharding != "fsdp":
        candidates = _candidates(replace(asked, ranks=1, ranks_per_node=1))
    if train.sharding == "fsdp" or _may_shard(asked):
        sharded = asked.with_settings({_SHARDING: "fsdp", _SHARD_SIZE: "all"})
        for ranks in _EXACT_RANKS:
            if any(each.fits for each in candidates):
                break
            candidates += _candidates(replace(sharded, ranks=ranks, ranks_per_node=_EXACT_RANKS[0]))
    return _best(asked, candidates)


def _best(asked: Sizing, candidates: Sequence[Plan]) -> Plan:
    """Choose among candidates that are listed from the simplest on."""
    if fitting := [each for each in candidates if each.fits]:
        fastest = min(each.seconds for each in fitting)
        best = next(each for each in fitting if each.seconds <= _WORTH_THE_TROUBLE * fastest)
    else:
        best = min(candidates, key=lambda each: (each.is_impossible, each.need.peak, each.need.training))
    return replace(best, asked=asked, rivals=[each for each in candidates if each is not best])


def _candidates(asked: Sizing) -> list[Plan]:
    job, plans = asked.job, []
    recomputes = [job.model.gradient_checkpointing]
    if recomputes == ["auto"]:
        recomputes = [False, True] if not job.uses_forward_ad and asked.trains else [False]
    layouts = [each for own in _layouts(_with_a_decode_batch(asked)) for each in _with_experts(own)]
    # An exact run's candidates are for other ranks than its own, which are checked once one is chosen.
    for layout in layouts if job.train.exact else _possible(layouts):
        for each in recomputes:
            sizing = _with_a_cache(
                _with_server_limits(_with_servers(layout.with_settings({_RECOMPUTE: each})))
            )
            plans.append(Plan(asked, sizing, micro_batch(sizing)))
    return plans


def _layouts(asked: Sizing) -> list[Sizing]:
    """Return the ways to shard that the job allows: not at all, and then over more and more whole nodes."""
    train, ranks, per_node = asked.job.train, asked.ranks, asked.ranks_per_node
    sizes: Sequence[int | str] = ["all"]
    if isinstance(train.shard_size, int):
        sizes = [checked_shard_size(train.shard_size, ranks) if ranks > 1 else train.shard_size]
    elif train.shard_size == "auto" and ranks > 1:
        sizes = [size for size in range(per_node, ranks, per_node) if ranks % size == 0] + [ranks]
    sharded = [asked.with_settings({_SHARDING: "fsdp", _SHARD_SIZE: size}) for size in sizes]
    if train.sharding == "fsdp":
        return sharded
    whole = asked.with_settings({_SHARDING: "none", _SHARD_SIZE: "all"})
    return [whole, *sharded] if _may_shard(asked) and ranks > 1 else [whole]


def _with_experts(sizing: Sizing) -> list[Sizing]:
    """Return a layout with whole experts and, on GPUs, with them split among as many ranks as a node has."""
    if sizing.job.train.expert_parallel != "auto":
        return [sizing]
    most = math.gcd(sizing.model.experts, sizing.shard_size, sizing.ranks_per_node)
    degrees = dict.fromkeys([1, most if sizing.device == "cuda" else 1])
    return [sizing.with_settings({_EXPERT: each}) for each in degrees]


def _possible(layouts: Sequence[Sizing]) -> list[Sizing]:
    """Return the layouts whose degrees can work, or refuse the job if there is none."""
    obstacles = [
        parallel_obstacle(each.job, each.model, *degrees_of(each.job), each.ranks, each.shard_size)
        for each in layouts
    ]
    if all(obstacles):
        raise InputError(str(obstacles[-1]))
    return [each for each, obstacle in zip(layouts, obstacles, strict=True) if not obstacle]


def _with_servers(sizing: Sizing) -> Sizing:
    """Cut each node's GPUs into colocated servers, if the job has such, and give them all that is free."""
    settings, gpus = sizing.job.sampling.vllm, sizing.ranks_per_node
    if settings.colocate is not True or not sizing.trains:
        return sizing
    if sizing.device == "cpu":
        return replace(
            sizing, servers=Servers(1 if settings.servers == "auto" else settings.servers, 0, True)
        )
    options = [
        Servers(gpus // size, size, True)
        for size in server_sizes(sizing.model, gpus)
        if gpus % size == 0 and settings.gpus in ("auto", size) and settings.servers in ("auto", gpus // size)
    ]
    if not options:
        raise InputError(
            f"sampling.vllm: colocated servers must cover the {gpus} ranks of a node, which "
            f"{settings.servers} servers of {settings.gpus} GPUs do not; set .servers and .gpus to auto"
        )
    return _of_the_best_size([_with_a_share(replace(sizing, servers=each)) for each in options])


def _with_a_share(sizing: Sizing) -> Sizing:
    """Have colocated servers take what a rollout leaves free of each GPU, or the least that they need."""
    settings = sizing.job.sampling.vllm
    changes: dict[str, Any] = {"servers": sizing.servers.count, "gpus": sizing.servers.gpus_each}
    if sizing.asked_server_share is None:
        need = sizing.need(1)
        free = (need.free_for_the_cache(_room(sizing)) + need.decoding) / sizing.capacity
        percent = max(math.floor(100 * free), math.ceil(100 * sizing.least_server_share))
        changes["args"] = [*settings.args, f"--gpu-memory-utilization={min(percent, 100) / 100}"]
    return sizing.with_settings({f"sampling.vllm.{name}": value for name, value in changes.items()})


def _with_server_limits(sizing: Sizing) -> Sizing:
    """Tell servers on GPUs what the plan has assumed of them, where their arguments do not."""
    args, state = sizing.job.sampling.vllm.args, sizing.model.recurrent_state(sizing.itemsize)
    if not sizing.servers.gpus_each:
        return sizing
    if sizing.asked_server_share is None:  # vLLM would leave nothing for NCCL's buffers
        args = [*args, f"--gpu-memory-utilization={sizing.server_share}"]
    # vLLM does not start if its cache lacks a recurrent state for each sequence that it may decode.
    if state and not any(each.replace("_", "-").startswith("--max-num-seqs") for each in args):
        args = [*args, f"--max-num-seqs={max(1, min(_MOST_SEQUENCES, int(sizing.server_cache / state / 2)))}"]
    return sizing.with_settings({"sampling.vllm.args": args})


def _of_the_best_size(sizings: Sequence[Sizing]) -> Sizing:
    """Choose among servers that are listed from the smallest on: the first whose KV cache is ample."""

    def fits(each: Sizing) -> bool:
        is_alone = not each.servers.are_colocated
        has_room = is_alone or replace(each.need(1), training=0, scoring=0).peak <= _room(each)
        return has_room and each.server_cache >= each.cache_per_sequence

    def is_efficient(each: Sizing) -> bool:
        """Say whether no GPU repeats another's keys and values, and NCCL can bring the weights."""
        servers = each.servers
        return servers.gpus_each <= each.model.key_heads and (servers.count > 1 or not servers.are_colocated)

    def is_ample(each: Sizing) -> bool:
        wanted = each.sequences * each.ranks_per_node / each.servers.count * each.cache_per_sequence
        return each.server_cache >= min(wanted, _AMPLE_CACHE * each.itemsize * each.model.weights)

    fitting = list(filter(fits, sizings))
    choices = list(filter(is_efficient, fitting)) or fitting[:1] or list(sizings[-1:])
    return next(filter(is_ample, choices), choices[-1])


def _may_shard(asked: Sizing) -> bool:
    job = asked.job
    return job.train.sharding == "auto" and job.may_shard and not job.model.quantization and asked.trains


def _with_a_decode_batch(asked: Sizing) -> Sizing:
    """Settle the decode batch: on a GPU all of a step's sequences, but few in an exact run, which pads it."""
    job = asked.job
    if job.sampling.batch_size != "auto":
        return asked
    size = job.sampling.max_sequences
    if asked.device == "cuda" and job.load().samples and not job.train.exact:
        size = max(size, min(asked.sequences * (1 + job.sampling.rounds_ahead), _MOST_SEQUENCES))
    return asked.with_settings({_DECODE_BATCH: size})


def _with_a_cache(sizing: Sizing) -> Sizing:
    """Allow the KV cache all that a rollout leaves free. An engine takes only as much of it as it can use."""
    if sizing.job.sampling.kv_cache_gib != "auto" or not sizing.decodes:
        return sizing
    free = sizing.need(sizing.asked_micro_batch or 1).free_for_the_cache(_room(sizing))
    tenths = max(math.floor(10 * free / GIB), math.ceil(10 * sizing.least_cache / GIB))
    return sizing.with_settings({_CACHE: tenths / 10})


def _room(sizing: Sizing) -> float:
    return FILL[sizing.device] * sizing.capacity
