"""Say why a job cannot train with some degrees of context and expert parallelism."""

from typing import Protocol

from trainer.text.config.job import TextJob

# The last parts of the names by which `model.lora.target_modules` reaches a mixture's experts.
_EXPERT_TARGETS = {"experts", "gate_up_proj", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}


class Dimensions(Protocol):
    """The facts of a model's `Architecture` that limit the degrees."""

    @property
    def heads(self) -> int: ...

    @property
    def experts(self) -> int: ...

    @property
    def is_recurrent(self) -> bool: ...

    def plain_path_reason(self, longest: int) -> str | None: ...


def degrees_of(job: TextJob) -> tuple[int, int]:
    """Return the job's degrees of context and of expert parallelism. One that is still `auto` is 1."""
    context, expert = job.train.context_parallel, job.train.expert_parallel
    return 1 if context == "auto" else context, 1 if expert == "auto" else expert


def parallel_obstacle(
    job: TextJob, architecture: Dimensions | None, context: int, expert: int, world_size: int, shard_size: int
) -> str | None:
    """Return why the degrees cannot work, as a message that starts with the setting, or None if they can.

    `shard_size` is 1 for a model that is not sharded.
    """
    if context > 1 and (reason := _of_the_context(job, architecture, context, world_size)):
        return f"train.context_parallel: {reason}"
    if expert > 1 and (reason := _of_the_experts(job, architecture, expert, shard_size)):
        return f"train.expert_parallel: {reason}"
    return None


def _of_the_context(job: TextJob, model: Dimensions | None, degree: int, world_size: int) -> str | None:
    if job.uses_forward_ad or not job.may_shard:
        return f"the method {job.method} needs each pass on one rank"
    if model is None:
        return "the model's dimensions are not understood"
    if model.is_recurrent:
        return "the model has recurrent layers, which must read each sequence on one rank"
    if not job.sampling.share_prefix:
        return "needs packed rows, which sampling.share_prefix turns off"
    if reason := model.plain_path_reason(0):
        return f"needs packed rows, which the model cannot take: {reason}"
    return _undivided(degree, {"attention heads": model.heads, "ranks": world_size})


def _of_the_experts(job: TextJob, model: Dimensions | None, degree: int, shard_size: int) -> str | None:
    if model is None or model.experts == 1:
        return "the model is no mixture of experts"
    if job.train.exact:
        return "an expert adds up the passes of several ranks at once, which train.exact rules out"
    if _adapts_experts(job):
        return "LoRA cannot adapt experts that are split; set model.lora_experts to false, or this to 1"
    if shard_size == 1:
        return "needs several ranks, and train.sharding to be fsdp"
    return _undivided(degree, {"experts": model.experts, "ranks that share a model": shard_size})


def _adapts_experts(job: TextJob) -> bool:
    if not (job.model.lora and job.model.lora_experts):
        return False
    targets = job.model.lora.target_modules
    return not isinstance(targets, list) or any(each.split(".")[-1] in _EXPERT_TARGETS for each in targets)


def _undivided(degree: int, counts: dict[str, int]) -> str | None:
    """Return which of the counts the degree does not divide, with the degrees that divide all."""
    for name, count in counts.items():
        if count % degree:
            sizes = (n for n in range(1, count + 1) if not any(each % n for each in counts.values()))
            choices = ", ".join(map(str, sizes))
            return f"{degree} does not divide the number of {name}, {count}; choose from auto, {choices}"
    return None
