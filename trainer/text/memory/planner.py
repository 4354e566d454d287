"""Choose what a job leaves to `auto` and that changes only memory, speed or rounding.

A candidate is a way to shard with or without gradient checkpointing. Each gets the largest useful micro-batch
that fits, and a KV cache of all that is free during a rollout. The fastest candidate that fits is the plan.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

from trainer.runs.lock import PLANNED
from trainer.spec.sections import checked_shard_size
from trainer.text.memory import speed
from trainer.text.memory.sizing import GIB, TOKENS_PER_PASS, MemoryEstimate, Sizing

# The share of a device's memory that a plan may fill. A CPU's is shared with other programs.
FILL = {"cuda": 0.95, "cpu": 0.8}
# A simpler candidate wins unless it is this much slower, since the times are only computed.
_WORTH_THE_TROUBLE = 1.05
_MOST_SEQUENCES = 512  # beyond which a decode step is bound by its operations, and gains nothing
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
        return not self.sizing.servers.gpus or self.sizing.server_cache >= self.sizing.cache_per_sequence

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
    if not (asked.job.train.exact and asked.trains):
        return _best(asked, _candidates(asked))
    # All that changes rounding is chosen for a fixed number of ranks. The shard size changes none.
    reference = _for_exact_ranks(asked)
    settled = asked.with_settings({k: v for k, v in reference.settings.items() if k != _SHARD_SIZE})
    candidates = [Plan(asked, each, reference.micro_batch) for each in _layouts(settled)]
    return replace(_best(asked, candidates), rivals=reference.rivals)


def micro_batch(sizing: Sizing) -> int:
    """Return the job's micro-batch size. For `auto` that is the largest useful one that fits, or 1."""
    if asked := sizing.asked_micro_batch:
        return asked
    load = sizing.job.load()
    useful = max(load.siblings, int(TOKENS_PER_PASS[sizing.device] / (load.activations * sizing.longest)))

    def while_training(size: int) -> float:
        return replace(sizing.need(size), scoring=0, kv_cache=0, decoding=0, syncing=0).peak

    sizes = range(1, min(useful, sizing.sequences) + 1)
    return max(1, bisect_right(sizes, _room(sizing), key=while_training))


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
    for layout in _layouts(_with_a_decode_batch(asked)):
        for each in recomputes:
            sizing = _with_a_cache(layout.with_settings({_RECOMPUTE: each}))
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
