"""Say whether vLLM can sample for a job, in servers of which sizes, and how weights can reach them."""

import os
import shlex
import shutil

from trainer.errors import InputError
from trainer.spec.cluster import Servers
from trainer.text.config.job import TextJob
from trainer.text.memory.architecture import Architecture


def missing_program() -> str | None:
    """Return the name of the command that starts a server, if this machine lacks it."""
    program = next(iter(shlex.split(os.environ.get("RLK_VLLM", "vllm"))), "")
    return None if shutil.which(program) else program or "''"


def vllm_may_serve(job: TextJob, model: Architecture) -> bool:
    """Say whether a job that leaves its engine open would be valid, and mean the same, with vLLM."""
    sampling = job.sampling
    of_the_method = job.train.exact or job.needs_logits_hooks or job.evaluation.beams > 1
    of_our_engine = sampling.kv_cache_gib != "auto" or sampling.draft_tokens not in (0, "auto")
    filters_otherwise = sampling.min_p and sampling.top_p < 1
    of_our_engine |= sampling.vllm.colocate is False  # `auto` never takes GPUs away from the ranks
    generates = job.load().samples or job.generates_in_evaluation()
    return generates and not (of_the_method or of_our_engine or filters_otherwise or model.encoder_layers)


def server_sizes(model: Architecture, most: int) -> list[int]:
    """Return the numbers of GPUs, up to `most`, among which vLLM can split a model's heads."""
    keys = model.key_heads  # which it splits too, or else repeats
    return [n for n in range(1, most + 1) if model.heads % n == 0 and (keys % n == 0 or n % keys == 0)]


def check_server_size(job: TextJob, model: Architecture) -> None:
    """Refuse a `sampling.vllm.gpus` with which vLLM would not start."""
    size, sizes = job.sampling.vllm.gpus, server_sizes(model, model.heads)
    if job.sampling.engine == "vllm" and size not in ("auto", *sizes):
        raise InputError(
            f"sampling.vllm.gpus: vLLM cannot split the model's {model.heads} heads, with {model.key_heads} "
            f"for the keys, among {size} GPUs; choose from auto, {', '.join(map(str, sizes[:4]))}"
        )


def transports(job: TextJob, servers: Servers, *, adapts: bool) -> list[str]:
    """Return the ways for weights to reach a node's servers, in the order in which they are tried.

    `adapts` says whether an adapter that vLLM can take holds all that is trained.
    """
    asked, obstacle = job.sampling.vllm.weights, None
    if not servers.gpus_each:
        obstacle = "needs GPUs"
    elif servers.are_colocated and servers.count == 1:
        obstacle = "needs a rank on another GPU than the server's, and this one takes all of its node's"
    if asked == "nccl" and obstacle:
        raise InputError(f"sampling.vllm.weights: nccl {obstacle}; set it to auto")
    if asked != "auto":
        return [asked]
    if adapts:
        return ["adapter"]
    # A patch is relative to a model that rlk has written, which a user's own server has not started from.
    return ["whole"] if job.sampling.url else [*["nccl"] * (not obstacle), "patches", "whole"]
