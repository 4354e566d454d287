"""Put a plan into words: each choice with its reason, the memory, and what to do if that is too much."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from trainer.text.config.job import TextJob
from trainer.text.config.parallel import degrees_of
from trainer.text.memory.planner import Plan
from trainer.text.memory.remedies import remedies
from trainer.text.memory.sizing import GIB, Sizing


@dataclass(frozen=True)
class Choice:
    """The value of a setting, and why it has that value."""

    value: Any
    reason: str


def choices(plan: Plan) -> dict[str, Choice]:
    """Return the plan's choices by job key."""
    sizing = plan.sizing
    values = plan.settings | {"train.micro_batch_size": plan.micro_batch}
    reasons = {"train.sharding": _why_sharding(plan)}
    if sizing.is_sharded:
        reasons["train.shard_size"] = _why_shard_size(plan)
    reasons["train.context_parallel"], reasons["train.expert_parallel"] = (
        _why_context(plan),
        _why_experts(plan),
    )
    reasons["model.gradient_checkpointing"] = _why_recomputing(plan)
    reasons["train.micro_batch_size"] = _why_micro_batch(plan)
    if sizing.decodes or sizing.job.sampling.engine == "vllm":
        reasons["sampling.batch_size"] = _why_decode_batch(sizing)
    if sizing.decodes:
        reasons["sampling.kv_cache_gib"] = (
            f"what a rollout leaves free; it holds {sizing.sequences_in_the_cache} of the "
            f"{sizing.decode_batch} sequences at their longest"
        )
        values["sampling.cuda_graphs"], reasons["sampling.cuda_graphs"] = _graphs(sizing)
    for key, (value, reason) in _of_the_engine(plan).items():
        values[key], reasons[key] = value, reason
    given = {key: attrgetter(key)(plan.asked.job) for key in reasons}
    return {
        key: Choice(values[key], reason) if given[key] == "auto" else Choice(given[key], "set by the job")
        for key, reason in reasons.items()
    }


def memory(plan: Plan) -> list[str]:
    """Return a line on each rank's memory, and one on the vLLM servers' if there are any."""
    sizing, need = plan.sizing, plan.need
    sharded = f" sharded over {sizing.shard_size}" * sizing.is_sharded
    parts = [
        f"{need.state / GIB:.1f} of weights and optimiser state{sharded}",
        f"{need.training / GIB:.1f} to train on {plan.micro_batch} x {sizing.longest} tokens",
        f"{need.rollout / GIB:.1f} to decode",
    ]
    if need.reward_models:
        parts.append(f"{need.reward_models / GIB:.1f} of reward models and {need.scoring / GIB:.1f} to score")
    lines = [f"memory: about {_gib(need.peak)} on {_devices(sizing)} ({', '.join(parts)})"]
    if sizing.servers.gpus_each:
        cache = max(0, sizing.server_cache)
        shared = f", of which it takes {sizing.server_share:.0%} while awake" * sizing.servers.are_colocated
        lines.append(
            f"vLLM: on each node {sizing.servers.count} x {sizing.servers.gpus_each} GPUs{shared}; "
            f"a server has {_gib(sizing.itemsize * sizing.model.weights)} of weights, and {_gib(cache)} of "
            f"KV cache for {int(cache / sizing.cache_per_sequence)} sequences at their longest"
        )
    return lines


def caveats(plan: Plan) -> list[str]:
    """Return warnings of what the estimate leaves out, and of a model that will not get the fast path."""
    sizing, lines = plan.sizing, []
    if names := ", ".join(sizing.files.unknown):
        lines.append(f"warning: the estimate leaves out {names}, whose size could not be read")
    lines += unused_settings(sizing.job)
    reason = sizing.model.plain_path_reason(sizing.longest)
    if reason and sizing.job.sampling.share_prefix and not sizing.model.encoder_layers:
        engine = ", the simple engine and no CUDA graphs" * sizing.decodes
        lines.append(f"warning: the model takes the slower plain path, with padded rows{engine}: {reason}")
    return lines


def unused_settings(job: TextJob) -> list[str]:
    """Return a warning if a planned job has settings for vLLM, and does not sample with it."""
    if job.sampling.engine == "vllm" or not (names := job.sampling.vllm_changes):
        return []
    return [f"warning: sampling.vllm.{min(names)} has no effect, since the job does not sample with vLLM"]


def shortage(plan: Plan) -> str:
    """Say what a plan that does not fit lacks, and with which changes the job would fit."""
    sizing = plan.sizing
    capacity, device = (
        f"{round(sizing.capacity / GIB, 1):g} GiB",
        "GPU" if sizing.device == "cuda" else "rank",
    )
    if not plan.servers_fit:
        problem = (
            f"a vLLM server cannot hold the model and one sequence on {sizing.servers.gpus_each} x {capacity}"
        )
    elif plan.is_impossible:
        problem = (
            f"the weights and optimiser state, with the least that a step needs, take "
            f"{_gib(sizing.certain_need)} on {_devices(sizing)}, and a {device} has {capacity}"
        )
    else:
        how = "more than" if plan.need.peak > sizing.capacity else "close to"
        problem = (
            f"at the longest lengths the job needs {_gib(plan.need.peak)}, {how} a {device}'s {capacity}"
        )
    if sizing.device == "cpu":
        return problem
    if not (found := remedies(plan.asked)):
        return f"{problem}; it needs larger GPUs or a smaller model"
    return "\n  ".join([f"{problem}; each of these would fit:", *found])


def why_vllm(plan: Plan) -> str | None:
    """Return why the planner has taken vLLM in place of rlk's own engine, if it has."""
    if (own := plan.without_vllm) is None:
        return None
    if own.sizing.model.is_recurrent:
        return "rlk's paged engine cannot serve recurrent layers"
    weights = _gib(own.sizing.itemsize * own.sizing.model.weights)
    return (
        f"rlk's own engine decodes with all {weights} of weights on each GPU, with which the job would need "
        f"{_gib(own.need.peak)}"
    )


def _of_the_engine(plan: Plan) -> dict[str, tuple[Any, str]]:
    """Return the engine and the layout of its servers by job key, each with its reason."""
    sizing, servers = plan.sizing, plan.sizing.servers
    if sizing.decodes:
        own = ("paged", "rlk's own engine can serve the job")
        return {"sampling.engine": own if sizing.is_paged else ("simple", "the paged engine cannot serve it")}
    if sizing.job.sampling.engine != "vllm":
        return {}
    found: dict[str, tuple[Any, str]] = {"sampling.engine": ("vllm", why_vllm(plan) or "")}
    if not servers.gpus_each:
        return found
    sharing = "all GPUs sample and then all train, so none stands idle"
    apart = (
        "with a lag they sample while the ranks train" if sizing.job.sampling.lag else "the job counts them"
    )
    held = int(max(0, sizing.server_cache) / sizing.cache_per_sequence)
    ways = {
        "adapter": "only the adapter is sent, through the volume",
        "nccl": "straight from a rank's GPU, on each node",
        "patches": "the changed values go through the volume, as NCCL needs a rank on another GPU",
    }
    return found | {
        "sampling.vllm.colocate": (servers.are_colocated, sharing if servers.are_colocated else apart),
        "sampling.vllm.servers": (servers.count, f"on {servers.count * servers.gpus_each} GPUs of each node"),
        "sampling.vllm.gpus": (
            servers.gpus_each,
            f"they hold the model and {held} sequences at their longest",
        ),
        "sampling.vllm.weights": (
            "auto" if sizing.transport == "adapter" else sizing.transport,
            ways.get(sizing.transport, ""),
        ),
    }


def _why_context(plan: Plan) -> str:
    if plan.sizing.context > 1:
        return _against(plan, lambda each: each.context == 1, "with each pass on one rank")
    return "a pass fits on one rank" if plan.fits else "it would not make the job fit"


def _why_experts(plan: Plan) -> str:
    if degrees_of(plan.sizing.job)[1] > 1:
        return _against(plan, lambda each: degrees_of(each.job)[1] == 1, "with all experts on each rank")
    return "the job fits without it" if plan.sizing.model.experts > 1 else "the model has no experts"


def _why_sharding(plan: Plan) -> str:
    sizing = plan.sizing
    if sizing.job.train.sharding == "fsdp":
        return _against(plan, lambda each: each.job.train.sharding == "none", "unsharded")
    if not sizing.job.may_shard or sizing.job.model.quantization:
        return "4-bit weights are not sharded" if sizing.job.may_shard else "the method keeps its model whole"
    if sizing.ranks == 1:
        return "there is one rank"
    return "the job fits without it" if plan.fits else "it would save nothing"


def _why_shard_size(plan: Plan) -> str:
    size = plan.sizing.shard_size
    if size <= plan.sizing.ranks_per_node:
        return "the ranks of one node"
    return _against(plan, lambda each: each.is_sharded and each.shard_size < size, "over fewer nodes")


def _why_recomputing(plan: Plan) -> str:
    if plan.sizing.recomputes:
        return _against(plan, lambda each: not each.recomputes, "without it")
    if plan.sizing.job.uses_forward_ad:
        return "the method needs its activations"
    return "the job fits without it" if plan.fits else "it would save nothing"


def _why_micro_batch(plan: Plan) -> str:
    sizing, size = plan.sizing, plan.micro_batch
    if sizing.job.train.micro_batch_tokens:
        return "follows from train.micro_batch_tokens"
    if sizing.job.train.exact:
        return "chosen alike for any number of ranks, as the run is exact"
    if size == sizing.context * sizing.sequences:
        return "all of a rank's sequences in a step"
    larger = Plan(plan.asked, sizing, size + 1)
    return "a larger pass would be no faster" if larger.fits else "the most that fit"


def _why_decode_batch(sizing: Sizing) -> str:
    if sizing.job.load().samples and sizing.job.sampling.max_sequences >= sizing.sequences:
        return f"room for all of a rank's {sizing.sequences} sequences in a step"
    return "a larger batch would be little faster"


def _graphs(sizing: Sizing) -> tuple[bool, str]:
    if sizing.device == "cpu":
        return False, "they need a GPU"
    if not sizing.is_paged:
        return False, "the simple engine decodes"
    if sizing.job.model.kernels == "torch":
        return False, "model.kernels is torch"
    return True, "they are recorded for each rollout, and hold no memory in training"


def _against(plan: Plan, is_simpler: Callable[[Sizing], bool], otherwise: str) -> str:
    """Say how the best of the simpler candidates loses to the plan."""
    rivals = [each for each in plan.rivals if is_simpler(each.sizing)]
    if seconds := [each.seconds for each in rivals if each.fits]:
        return f"{otherwise} a step is computed to take {min(seconds) / plan.seconds - 1:.0%} longer"
    if not rivals:
        return "the job needs it"
    return f"{otherwise} the job would need {_gib(min(each.need.peak for each in rivals))}"


def _devices(sizing: Sizing) -> str:
    unit = "GPU" if sizing.device == "cuda" else "CPU rank"
    return f"each of {sizing.ranks} {unit}s" if sizing.ranks > 1 else f"one {unit}"


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
