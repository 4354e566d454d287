"""What `test_four_ranks.py` needs of four ranks, in one launch. Each rank leaves `found-RANK.pt`."""

import errno
import os
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

from trainer.engine.checkpoint import state
from trainer.engine.distributed import ranks as ranks_module
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.distributed.sharding import local
from trainer.errors import RlkError
from trainer.launch.prepare import Launch
from trainer.runs.control.attempt import Attempt
from trainer.runs.directory import RunDirectory
from trainer.testing import gradients, running
from trainer.text.data.exchange import bring_tokens, gather_trajectories
from trainer.text.types import Example, Prompt, Trajectory
from trainer.usercode.rewards import Scored

JOB = ("model.name=models/llama", "train={steps: 2, eval_every: null, batch_size: 5}", "data.val=null")
FSDP, HYBRID = ("train.sharding=fsdp", "train.shard_size=all"), ("train.sharding=fsdp",)
EXAMPLES = [Example({"prompt": str(number)}, Prompt([number])) for number in range(4)]


def train(ranks, out, *overrides, stop_after=None, on_built=None):
    job = running.load("rloo.yaml", *JOB, *overrides)
    name = ranks.run_on_main(lambda: running.prepared(Launch(job), out).name)
    attempt = Attempt(RunDirectory(Path(out).absolute()), name)
    if on_built:
        running.run_attempt(attempt, stop_after, on_built)
    else:
        gradients.run_attempt(attempt, stop_after)


def trajectories_of(rank):
    """Return none for rank 0, and more for each further one, with and without masks."""
    return [
        Trajectory(
            Prompt([rank]),
            [rank, 150_000][: number + 1],
            rank,
            row=EXAMPLES[rank].row,
            text="ż\ud800" * number,
            sampler_logprobs=[-0.1, -1e-300][: number + 1],
            finish_reason="length",
            scored=Scored(0.1 * rank, {"judge": None}),
            masks=torch.full((2, 40), rank, dtype=torch.uint8) if number else None,
        )
        for number in range(rank)
    ]


def summed_gradient(dtype, count, last):
    """Return the gradient of `count` trajectories, and how many buckets the passes have started."""
    method, early, seen = running.build("sft.yaml", dtype=dtype, micro_batch_size=1), [], []
    batch = [Trajectory(Prompt([1, 6 + number % 5]), [7, 8 + number % 3], number) for number in range(count)]
    start_sum = method.optimizer.start_sum
    method.optimizer.start_sum = lambda: (early.append(len(method.optimizer._buckets._started)), start_sum())
    method.context.on_gradient = lambda gradient: seen.append(method.optimizer.gradient.clone())
    method.learner.forward_backward(
        batch, lambda each: (each.logprobs(method.policy).full.sum(), {}), last=last
    )
    method.learner.optimizer_step(1)
    return seen[0], early


def be_a_rank(rank):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank % 2), "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=4)
    ranks, found = Ranks.join("cpu", lambda: None), {}
    found["trajectories"] = gather_trajectories(ranks, trajectories_of(rank), EXAMPLES)
    own = trajectories_of(rank)
    for each in own:
        each.routes = np.full((len(each.completion_ids), 2, 2), rank, np.int8)
    found["brought"] = outlines = gather_trajectories(ranks, own, EXAMPLES, whole=False)
    bring_tokens(ranks, [[], [outlines[2]], [outlines[2]], [outlines[0], outlines[3]]])
    with patch.object(ranks_module, "_BUCKET", 1000):
        for case in (("fp32", 9), ("bf16", 9), ("fp32", 2)):
            found[case] = [summed_gradient(*case, last) for last in (False, True)]

    train(ranks, "hybrid", *HYBRID, "train.save_every=1")
    for stop_after in (1, None):
        train(ranks, "resumed", *HYBRID, stop_after=stop_after)
    for name, layout in (("to-whole", ()), ("to-sharded", FSDP)):
        train(ranks, name, *layout, "train.from_checkpoint=hybrid/checkpoints/step-000001", "train.until=1")

    def note_types(method, context):
        held = [each for model in (method.policy, method.reference) for _, each in model.named_parameters()]
        found["held"] = {
            (each.requires_grad, each.dtype, local(each).numel() / each.numel()) for each in held
        }

    train(ranks, "frozen", *FSDP, "model.trainable_layers=1", "train.precision=bf16", on_built=note_types)

    real = state.write_tensors

    def fill_up(tensors, path):
        if rank == 2 and "000002" in path.parent.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(tensors, path)

    with patch.object(state, "write_tensors", fill_up):
        try:
            train(ranks, "full", "train.save_every=1")
        except RlkError as error:
            found["full"] = str(error)
    torch.save(found, f"found-{rank}.pt")
    Ranks.leave()


if __name__ == "__main__":
    import transformers.models.gpt2.modeling_gpt2
    import transformers.models.llama.modeling_llama  # noqa: F401

    import trainer.methods.rloo.method  # noqa: F401

    method = "fork" if sys.platform == "linux" else "spawn"
    torch.multiprocessing.start_processes(be_a_rank, nprocs=4, start_method=method)
