"""How long a step of a language-model job takes, computed from counts of its operations and bytes.

The planner ranks its candidates by this. No figure here was measured on a GPU.
"""

import math
from dataclasses import dataclass

from trainer.spec.job import Job
from trainer.text.config.job import TextJob
from trainer.text.config.parallel import degrees_of
from trainer.text.memory.sizing import Sizing


@dataclass(frozen=True)
class _Rates:
    """What one device is taken to do in a second."""

    operations: float
    memory: float  # bytes read
    in_a_node: float  # bytes gathered from the other ranks
    between_nodes: float


# An H100 at 40% of its 990 TFLOP/s in bf16 and two thirds of its 3.35 TB/s, with NVLink and 200 Gbit/s.
_RATES = {"cuda": _Rates(400e12, 2.2e12, 200e9, 25e9), "cpu": _Rates(100e9, 20e9, 2e9, 1e9)}
# A decode step reads every weight once, so it takes about as long for one sequence as for this many.
_FEW_SEQUENCES = 16
# A GPU does some hundreds of operations in the time that it reads a byte, so a shorter pass waits for memory.
_FEW_TOKENS = 512


def step_seconds(sizing: Sizing, micro_batch: int) -> float:
    """Return the seconds of a step in which every sequence is as long as it may be."""
    sampling, training = sampling_seconds(sizing), training_seconds(sizing, micro_batch)
    return max(sampling, training) if sizing.job.sampling.overlaps else sampling + training


def sampling_seconds(sizing: Sizing) -> float:
    """Return the seconds of a rollout. A decode step reads all weights, and each sequence's keys so far."""
    job, model, rates = sizing.job, sizing.model, _RATES[sizing.device]
    if not job.load().samples:
        return 0
    new, per_token = job.sampling.max_new_tokens, model.cache_per_token(sizing.itemsize)
    mean_length, weights = max(1, sizing.longest - new / 2), sizing.itemsize * model.trunk_weights
    sequences, gpus = float(sizing.sequences), 1
    if sizing.servers.gpus_each:
        sequences *= sizing.ranks_per_node / sizing.servers.count
        at_once, gpus = sizing.server_cache / (mean_length * per_token), sizing.servers.gpus_each
    elif sizing.is_paged:  # where a sequence holds only the pages that it has filled
        at_once = min(sizing.decode_batch, sizing.need(1).kv_cache / (mean_length * per_token))
    else:
        at_once = sizing.sequences_in_the_cache
    steps = new * max(1, sequences / max(1, at_once))
    read = steps * weights + sequences * new * mean_length * per_token
    operations = 2 * model.active_weights * sequences * new
    gathering = weights / _link(sizing) if sizing.is_sharded else 0
    return (read / rates.memory + operations / rates.operations) / gpus + gathering


def training_seconds(sizing: Sizing, micro_batch: int) -> float:
    """Return the seconds of a step's passes and updates."""
    job, model, load, rates = sizing.job, sizing.model, sizing.job.load(), _RATES[sizing.device]
    passes, tokens = _passes(sizing, micro_batch), sizing.sequences * sizing.longest
    if load.samples and sizing.is_packed:  # a prompt is computed once in each pass that has its completions
        new = min(job.sampling.max_new_tokens, sizing.longest)
        prompts = max(passes // sizing.context, sizing.sequences // load.siblings)
        tokens = sizing.sequences * new + prompts * (sizing.longest - new)
    # A forward pass does two operations for each weight, and four for each query and earlier key.
    forward = 2 * model.active_weights + 2 * model.attention_layers * model.query_width * sizing.longest
    # The backward pass costs as much for the inputs' gradients, and again for those of the trained weights.
    own = load.trained * (2 + min(1, sizing.trained / model.weights) + sizing.recomputes)
    computing = (load.epochs * own + load.reference) * forward * tokens / rates.operations
    # Each pass reads the weights for each of those products, and adds to the gradient in fp32.
    weights, gradient = sizing.itemsize * model.weights, 4 * load.trained * sizing.trained
    computing += load.epochs * passes * (own * weights + 2 * gradient) / rates.memory
    computing += (load.epochs * (2 + sizing.recomputes) + load.reference) * tokens * _exchanging(sizing)
    if sizing.is_sharded:  # each pass gathers the weights twice and scatters the gradient, half of it hidden
        held = (model.embedding_weights + model.blocks * sizing.block_on_a_rank) / model.weights
        moved = load.epochs * passes * held * ((2 + load.reference) * weights + gradient) / _link(sizing)
        computing = max(computing, moved) + min(computing, moved) / 2
    replicas = sizing.ranks // sizing.shard_size
    link = rates.between_nodes if sizing.ranks > sizing.ranks_per_node else rates.in_a_node
    return computing + (replicas > 1) * load.epochs * 2 * gradient / sizing.shard_size / link


def pass_seconds(sizing: Sizing, micro_batch: int) -> float:
    """Return the seconds of one forward and backward pass, which a stop must wait for."""
    passes = sizing.job.load().epochs * _passes(sizing, micro_batch)
    return training_seconds(sizing, micro_batch) / passes


def too_small(job: Job, gpus: int, longest: int | None = None) -> str | None:
    """Return a one-line warning if fewer GPUs would do the job's steps about as fast."""
    rows, remedy = job.train.batch_size, "raise train.batch_size, or use fewer GPUs"
    if rows < gpus:
        return f"warning: a step has {rows} rows for {gpus} GPUs, so {gpus - rows} will be idle; {remedy}"
    if gpus <= 1 or not isinstance(job, TextJob):
        return None
    load = job.load()
    sequences = -(-rows // gpus) * load.siblings
    if load.samples and sequences < _FEW_SEQUENCES:
        return (
            f"warning: each GPU decodes at most {sequences} of a step's completions, "
            f"and would take about as long for {_FEW_SEQUENCES}; {remedy}"
        )
    if not load.samples and longest and sequences * longest < _FEW_TOKENS:
        return (
            f"warning: each GPU trains on at most {sequences * longest} tokens in a step, "
            f"and would take about as long for {_FEW_TOKENS}; {remedy}"
        )
    return None


def _passes(sizing: Sizing, micro_batch: int) -> int:
    """Return a rank's passes over a step's sequences. It has a part in all those of its context group."""
    return math.ceil(sizing.context * sizing.sequences / micro_batch)


def _exchanging(sizing: Sizing) -> float:
    """Return the seconds in which a forward pass sends one token to the ranks of its heads and experts."""
    model, rates, seconds = sizing.model, _RATES[sizing.device], 0.0
    widths = 2 * (model.query_width + model.key_width), 2 * model.active_experts * model.hidden
    for degree, width in zip(degrees_of(sizing.job), widths, strict=True):
        link = rates.in_a_node if degree <= sizing.ranks_per_node else rates.between_nodes
        seconds += (1 - 1 / degree) * model.layers * sizing.itemsize * width / link
    return seconds


def _link(sizing: Sizing) -> float:
    rates = _RATES[sizing.device]
    return rates.in_a_node if sizing.shard_size <= sizing.ranks_per_node else rates.between_nodes
