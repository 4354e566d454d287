"""The ranks of the check `layouts`: each way to split a mixture must give the gradient of one process.

torchrun starts this as `python -m trainer.gpu_test.layouts DEVICE_TYPE FOLDER`, which writes layouts.json.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from trainer.engine import hardware
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.distributed.sharding import full_tensors
from trainer.gpu_test import timing, workloads
from trainer.methods.rloo.method import Rloo
from trainer.runs import files
from trainer.text.types import Trajectory

MOST_RANKS = 8  # the model has as many heads and experts
# The largest relative error of a gradient. In bf16, rounding sends some tokens to other experts.
TOLERANCE = {"fp32": 1e-3, "bf16": 0.2}
_MIXTURE = {"model_type": "qwen3_moe", "num_attention_heads": MOST_RANKS, "num_key_value_heads": 2}
_MIXTURE |= {"num_experts": MOST_RANKS, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def workload(*, small: bool) -> workloads.GrpoWorkload:
    """Return a job on a mixture of experts: a `small` one for a GPU, or else a tiny one."""
    if small:
        return workloads.GrpoWorkload(workloads.SMALL | _MIXTURE | {"head_dim": 64}, 8, 300, 100)
    return workloads.GrpoWorkload(workloads.TINY | _MIXTURE | {"head_dim": 8}, 2, 4, 4, 2, (3, 18))


def gradient_errors(job: Path, ranks: Ranks, *overrides: str) -> dict[str, float]:
    """Return, for each layout, how far its gradient lies from one process's. Every rank must call this."""
    settings, size = (
        [*overrides, "model.gradient_checkpointing=true", "sampling.engine=simple"],
        ranks.world_size,
    )
    alone = timing.build(job, ranks.device, *settings, "train.sharding=none", ranks=Ranks.alone(ranks.device))
    batch = ranks.run_on_main(lambda: alone.roll_out(1)[1])
    expected, errors = _gradient(alone, batch), {}
    layouts = [("none", size, 1), ("fsdp", size, 1), ("fsdp", 1, size), ("fsdp", 2, 2)]
    for sharding, context, expert in layouts:
        layout = f"sharding: {sharding}, context_parallel: {context}, expert_parallel: {expert}"
        method = timing.build(job, ranks.device, *settings, f"train={{{layout}}}", ranks=ranks)
        errors[layout] = ((_gradient(method, batch) - expected).norm() / expected.norm()).item()
    return errors


def _gradient(method: Rloo, batch: list[Trajectory]) -> Tensor:
    copies, found = [replace(each, old_logprobs=None, advantage=None) for each in batch], list[Tensor]()
    method.context.on_gradient = lambda parts: found.extend(each.clone() for each in full_tensors(parts))
    method.score(copies)
    method.forward_backward(copies)
    method.learner.optimizer_step(1)
    return torch.cat([each.flatten() for each in found])


def main(device_type: str, folder: Path) -> None:
    """Be one rank of the check, for the job in `folder`."""
    ranks = Ranks.join(device_type, lambda: None)
    kernels = ["model.kernels=torch"] * (device_type == "cpu")
    precisions = ["fp32", hardware.choose_precision(ranks.device) if device_type == "cuda" else "fp32"]
    errors = {
        each: gradient_errors(folder / "job.yaml", ranks, f"train.precision={each}", *kernels)
        for each in dict.fromkeys(precisions)
    }
    ranks.run_on_main(lambda: files.write_json(folder / "layouts.json", errors, durable=False))
    Ranks.leave()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
