"""Find the smallest changes with which a job that is too large would fit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, product
from operator import attrgetter
from typing import Any

from trainer.errors import InputError
from trainer.runs.lock import PLANNED
from trainer.spec.cluster import Servers
from trainer.text.config.model import LoraSettings
from trainer.text.memory import planner
from trainer.text.memory.planner import Plan
from trainer.text.memory.servers import vllm_may_serve
from trainer.text.memory.sizing import GIB, Sizing

Change = Mapping[str, Any]  # new values by their dotted names

_MORE_GPUS = "gpus"  # a change with this key multiplies the number of GPUs
_MOST_CHANGES = 3
_FEWEST_NEW_TOKENS = 1024
_OPENED = {"train.micro_batch_size": "auto", "train.micro_batch_tokens": None} | dict.fromkeys(
    PLANNED, "auto"
)


def remedies(asked: Sizing) -> list[str]:
    """Return the smallest sets of changes with which the job would fit, as flags, each with its memory."""
    kinds = [alternatives for alternatives in _changes(asked) if alternatives]
    for count in range(1, _MOST_CHANGES + 1):
        tried = (_first_that_fits(asked, chosen) for chosen in combinations(kinds, count))
        if found := list(filter(None, tried)):
            return found
    return []


def after_running_out(plan: Plan, phase: str | None) -> str:
    """Say what would help a run that has run out of memory in a phase of its step, or outside any."""
    sizing, ways = plan.sizing, []
    if phase == "sample" and sizing.decodes and plan.need.kv_cache > 2 * sizing.least_cache:
        ways.append(f"--set sampling.kv_cache_gib={plan.need.kv_cache / 2 / GIB:.2g}")
    if phase not in ("sample", "sample/sync", "reward", "update"):
        if not sizing.job.uses_forward_ad and not sizing.recomputes:
            ways.append("--set model.gradient_checkpointing=true")
        if plan.micro_batch > 1:
            tokens = sizing.job.train.micro_batch_tokens
            smaller = f"tokens={tokens // 2}" if tokens else f"size={plan.micro_batch // 2}"
            ways.append(f"--set train.micro_batch_{smaller}")
    if phase in ("sample", "sample/sync") and sizing.servers.are_colocated:
        ways.append(f"--set sampling.vllm.args=[--gpu-memory-utilization={0.8 * sizing.server_share:.2f}]")
    if sizing.job.may_shard and not sizing.job.model.quantization:
        if sizing.shard_size < sizing.ranks:
            ways.append("--set train.shard_size=all" if sizing.is_sharded else "--set train.sharding=fsdp")
        else:
            ways.append("more GPUs")
    anew = ["a lower batch_size for each reward model"] * (phase == "reward" and bool(plan.need.scoring))
    anew += ["model.lora"] * (not sizing.job.model.lora)
    if phase in ("sample", "sample/sync") and sizing.decodes and vllm_may_serve(sizing.job, sizing.model):
        anew.append("sampling.engine=vllm")
    return (
        f"The run resumes with {' or '.join([*ways, 'larger GPUs'])}."
        + f" A new run would need less with {' or '.join(anew)}." * bool(anew)
    )


def _changes(asked: Sizing) -> Iterator[Sequence[Change]]:
    """Yield each kind of change as its alternatives, from the mildest on. The mildest kinds come first."""
    job = asked.job
    for name, opened in _OPENED.items():
        yield [{name: opened}] * (attrgetter(name)(job) != opened)
    yield [{_MORE_GPUS: times} for times in (2, 4, 8)]
    if job.sampling.engine == "vllm":
        for name in ("sampling.vllm.gpus", "sampling.vllm.servers"):
            yield [{name: "auto"}] * (attrgetter(name)(job) != "auto")
    elif job.sampling.engine != "auto" or not asked.has_vllm:  # otherwise the planner has tried it
        yield [{"sampling.engine": "vllm"}] * (asked.decodes and vllm_may_serve(job, asked.model))
    yield [{"train.exact": False}] * job.train.exact  # which rules out vLLM and expert parallelism
    yield [{"model.lora": LoraSettings()}] * (not job.model.lora and job.model.trainable_layers != 0)
    yield [{"model.quantization": "nf4"}] * (not job.uses_forward_ad and not job.model.quantization)
    shorter = (job.sampling.max_new_tokens >> halvings for halvings in (1, 2, 3))
    least = max(_FEWEST_NEW_TOKENS, job.sampling.min_new_tokens)
    yield [{"sampling.max_new_tokens": each} for each in shorter if each >= least and job.load().samples]


def _first_that_fits(asked: Sizing, kinds: Sequence[Sequence[Change]]) -> str | None:
    for chosen in product(*kinds):
        change = {name: value for each in chosen for name, value in each.items()}
        with suppress(InputError):  # the degrees or the servers do not suit the changed job
            if (changed := _changed(asked, change)) and (plan := planner.plan(changed)).fits:
                return f"{' '.join(_flags(change, plan))} ({plan.need.peak / GIB:.1f} GiB)"
    return None


def _changed(asked: Sizing, change: Change) -> Sizing | None:
    """Return the sizing of the job after a change, or None if that would be no valid job."""
    sizing = asked.with_settings({name: value for name, value in change.items() if name != _MORE_GPUS})
    job = sizing.job
    has_lora = job.model.lora and job.model.lora.is_a_product
    if job.model.quantization and (
        not has_lora or job.train.sharding == "fsdp" or job.sampling.engine == "paged"
    ):
        return None
    if isinstance(job.train.shard_size, int) and job.train.sharding != "fsdp":
        return None
    if job.sampling.engine == "vllm" and job.sampling.kv_cache_gib != "auto":
        return None
    per_node, nodes = asked.ranks_per_node + asked.servers.gpus, asked.ranks // asked.ranks_per_node
    gpus = per_node * nodes * change.get(_MORE_GPUS, 1)
    if nodes == 1 and _MORE_GPUS in change:  # a node is filled before another is taken
        per_node = max(per_node, min(gpus, job.cluster.gpus_per_node))
    longest = asked.longest + job.sampling.max_new_tokens - asked.job.sampling.max_new_tokens
    sizing = replace(sizing, ranks=gpus, ranks_per_node=per_node, servers=Servers(), longest=longest)
    servers = planner.separate_servers(sizing) if job.own_servers(per_node).gpus else Servers()
    own = per_node - servers.gpus
    ranks, shard_size = gpus // per_node * own, job.train.shard_size
    if gpus % per_node or (isinstance(shard_size, int) and ranks % shard_size):
        return None
    return replace(sizing, ranks=ranks, ranks_per_node=own, servers=servers)


def _flags(change: Change, plan: Plan) -> Iterator[str]:
    """Spell a change out. A setting that it opens gets the plan's value, so that no lock's pin holds."""
    sizing, planned = plan.sizing, plan.settings | {"train.micro_batch_size": plan.micro_batch}
    planned |= {"sampling.vllm.gpus": sizing.servers.gpus_each, "sampling.vllm.servers": sizing.servers.count}
    for name, value in change.items():
        if name == _MORE_GPUS:
            yield f"--gpus {sizing.ranks + sizing.ranks // sizing.ranks_per_node * sizing.servers.gpus}"
        elif name == "model.lora":
            yield f"--set model.lora.r={value.r}"
        else:
            yield f"--set {name}={'null' if value is None else str(planned.get(name, value)).lower()}"
