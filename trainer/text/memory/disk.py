"""How much of a volume one stage of a language-model job fills."""

import math

from trainer.text.memory.planner import Plan

SAMPLES = "samples at their longest"
_BYTES_PER_SAMPLED_TOKEN = 12  # its text, and its id in decimal
_EXPORT_ITEMSIZE = {"fp32": 4, "bf16": 2, "fp16": 2}


def checkpoints_at_once(plan: Plan, steps: int | None) -> int:
    """Return the most checkpoints that exist together. An old one is removed once a new one is whole."""
    train = plan.sizing.job.train
    if train.keep_last != "all":
        return train.keep_last + 1 + (train.best.keep if train.best else 0)
    steps = steps or 1
    by_steps = steps // train.save_every if train.save_every else 0
    by_time = math.floor(steps * plan.seconds / 60 / (train.save_every_minutes or math.inf))
    by_score = steps // train.eval_every if train.best and train.eval_every else 0
    return min(steps, 1 + by_steps + by_time + by_score)


def written_bytes(plan: Plan, steps: int | None) -> dict[str, float]:
    """Return the bytes of all that a stage writes, by what it is."""
    sizing = plan.sizing
    job, weights = sizing.job, sizing.model.weights
    written = {
        "checkpoints": checkpoints_at_once(plan, steps) * sizing.checkpoint_bytes,
        "the export": _EXPORT_ITEMSIZE[job.export.dtype] * weights
        + 4 * sizing.trained * bool(job.model.lora),
    }
    if job.load().samples:
        tokens = (steps or 1) * job.train.batch_size * job.load().siblings * sizing.longest
        written[SAMPLES] = _BYTES_PER_SAMPLED_TOKEN * tokens
    if job.sampling.engine == "vllm":  # the servers read one version while the next is written
        whole = sizing.itemsize * weights
        by_transport = {
            "adapter": whole * (not job.sampling.url) + 2 * 4 * sizing.trained,
            "whole": 2 * whole,
        }
        # Patches grow to a model's size before a new base is written, and NCCL may fall back to them.
        written["vLLM's weights"] = by_transport.get(sizing.transport, 3 * whole)
    return written
