"""How much memory one rank of a language-model job needs, and so which micro-batch and shard size fit."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property

from trainer.spec.job import Job
from trainer.spec.sections import checked_shard_size
from trainer.text.config.job import PromptJob, TextJob
from trainer.text.memory.architecture import Architecture
from trainer.text.memory.model_files import ModelFiles, RewardModel

LOGITS_AT_ONCE = {"cpu": 2**26, "cuda": 2**28}
# A larger pass is no faster for each token.
TOKENS_PER_PASS = {"cpu": 2560, "cuda": 8192}
CACHE_SHARE = 0.25  # the most of a device's memory that the paged engine's keys and values take
HOST_PER_GPU = 4 * 2**30  # a rank's interpreter and data, and the host's side of CUDA, NCCL and Triton
# The libraries, and what an allocator cannot use of the memory that it holds.
_RESERVED, _FRAGMENTATION = 2**30, 1.1
_OPTIMIZER_BYTES = {"adamw": 8, "rmsprop": 4, "sgd": 0}
_NF4_BYTES = 4.5 / 8  # four bits, and an fp32 scale for every 64 weights
_EXPERT_TARGETS = {"experts", "gate_up_proj", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}


@dataclass(frozen=True)
class MemoryEstimate:
    """A rank's memory in bytes. The phases of a step reuse it, unless CUDA graphs hold decoding's part."""

    state: float  # weights, gradients and the optimiser's
    training: float
    decoding: float
    decoding_stays: bool = False
    reward_models: float = 0  # their weights
    scoring: float = 0  # their activations

    @property
    def peak(self) -> float:
        """The most bytes in use at once, with an allowance for libraries and fragmentation."""
        passes = max(self.training, self.scoring)
        working = passes + self.decoding if self.decoding_stays else max(passes, self.decoding)
        return _RESERVED + _FRAGMENTATION * (self.state + self.reward_models + working)


def decoding_sequences(job: TextJob, ranks: int) -> int:
    """Return the most sequences that a rank decodes at once while it trains and evaluates."""
    if job.train.exact and (job.load().samples or job.generates_in_evaluation()):
        return exact_decoding_rows(job)
    load = job.load()
    in_a_step = -(-job.train.batch_size // ranks) * load.siblings * load.samples
    return (
        job.sampling.batch_size if job.generates_in_evaluation() else min(job.sampling.batch_size, in_a_step)
    )


def exact_decoding_rows(job: TextJob) -> int:
    """Return the rows of every decode step of an exact run, which are the same on any number of ranks."""
    load = job.load()
    in_a_step = job.train.batch_size * load.siblings * load.samples
    return min(job.sampling.batch_size, in_a_step or job.sampling.batch_size)


@dataclass(frozen=True)
class Sizing:
    """This estimates one rank's memory from a job, its model's dimensions and the world size, `ranks`."""

    job: TextJob
    model: Architecture
    longest: int  # the tokens of a prompt with its completion
    ranks: int
    device: str
    itemsize: int  # of the type that the model computes in
    capacity: float = math.inf  # the device's bytes
    shard_size: int | None = None  # the ranks that share one copy of a sharded model; None is all
    files: ModelFiles | None = None  # None reads them from this machine

    def need(self, micro_batch: int) -> MemoryEstimate:
        """Return the estimated memory with micro-batches of this many sequences."""
        scorers = self._files.reward_models
        return MemoryEstimate(
            self._state(),
            self._training(micro_batch),
            self._decoding(),
            # A CPU rank's allocator keeps what is freed, and FSDP's buffers leave gaps that it cannot reuse.
            self._has_graphs or (self._is_sharded and self.device == "cpu"),
            sum(map(self._weights_of, scorers)),
            max(map(self._scoring, scorers), default=0),
        )

    def fitting(self, capacity: float) -> int:
        """Return the largest useful micro-batch size that fits in `capacity` bytes, or 0."""
        if self.job.train.exact and (self.ranks, self.shard_size) != (self._exact_ranks, None):
            return replace(self, ranks=self._exact_ranks, shard_size=None).fitting(capacity)
        load = self.job.load()
        useful = max(load.siblings, int(TOKENS_PER_PASS[self.device] / (load.activations * self.longest)))
        sizes = range(1, min(useful, self._sequences) + 1)

        def while_training(size: int) -> float:
            need = self.need(size)
            return replace(need, decoding=need.decoding * need.decoding_stays, scoring=0).peak

        return bisect_right(sizes, capacity, key=while_training)

    @property
    def asked_micro_batch(self) -> int | None:
        """The job's micro-batch as a number of the longest sequences, or None if it is left to `auto`."""
        train = self.job.train
        if train.micro_batch_tokens:
            return max(1, round(train.micro_batch_tokens / self.longest))
        return None if train.micro_batch_size == "auto" else train.micro_batch_size

    def sharded_to_fit(self, ranks_per_node: int) -> "Sizing":
        """Return this with the job's shard size. For `auto`, that is the fewest whole nodes that fit."""
        if asked := asked_shard_size(self.job, self.ranks):
            return replace(self, shard_size=asked)
        sizes = (size for size in range(ranks_per_node, self.ranks, ranks_per_node) if self.ranks % size == 0)
        tried = (replace(self, shard_size=size, files=self._files) for size in sizes)
        fitting = (each for each in tried if each.need(self.asked_micro_batch or 1).peak <= self.capacity)
        return next(fitting, replace(self, shard_size=self.ranks))

    def host(self, ranks_per_node: int, micro_batch: int) -> float:
        """Return the bytes of host memory that a node's ranks need together."""
        settings, model, load = self.job.model, self._policy, self.job.load()
        # Rank 0 exports from an fp32 copy. It first gathers a sharded model in the types that it is held in.
        export = 4 * model.weights + self._is_sharded * self._frozen_bytes
        if self.device == "cpu":  # where a large checkpoint is written with no copy
            in_place = not (settings.lora or self._is_sharded)
            need = self.need(micro_batch)
            exporting = replace(need, training=0 if in_place else export, decoding=0, scoring=0).peak
            return (ranks_per_node - 1) * need.peak + max(need.peak, exporting)
        # During a background save, each rank holds a copy of its part of the checkpoint.
        moments = _OPTIMIZER_BYTES[self.job.optimizer.name]
        checkpoint = (load.trained * (4 + moments) + 4 * load.delayed) * self._trained
        part = (checkpoint + (8 + moments) * self._q_head_weights) / self.ranks
        # On its way to the GPU, a rank holds a block of the policy if it can be read so, or a reward model.
        is_dora = settings.lora and settings.lora.variant == "dora"
        is_whole = settings.weights == "random" or settings.base or is_dora
        read = model.weights if is_whole else max(model.vocabulary * model.hidden, model.block_weights)
        each = max([part, 4 * read, *map(self._weights_of, self._files.reward_models)])
        return ranks_per_node * HOST_PER_GPU + _FRAGMENTATION * (
            (ranks_per_node - 1) * each + max(each, export)
        )

    @property
    def _exact_ranks(self) -> int:
        """The world size that an exact run's micro-batch is chosen for, whatever the real one is."""
        return 8 if self.job.train.sharding == "fsdp" else 1

    @cached_property
    def _files(self) -> ModelFiles:
        return self.files or ModelFiles.of(self.job)

    @cached_property
    def _policy(self) -> Architecture:
        """The model's dimensions once its embeddings have grown."""
        return replace(self.model, vocabulary=max(self.model.vocabulary, self._files.grown_vocabulary))

    @property
    def _is_paged(self) -> bool:
        job = self.job
        ruled_out = job.needs_logits_hooks or self.model.encoder_layers or job.model.paged_engine_obstacle
        return job.sampling.share_prefix and not ruled_out and job.sampling.engine in ("auto", "paged")

    @property
    def _has_graphs(self) -> bool:
        job = self.job
        wanted = job.load().samples if job.sampling.cuda_graphs == "auto" else job.sampling.cuda_graphs
        return bool(wanted) and self._is_paged and self.device == "cuda" and job.model.kernels != "torch"

    @property
    def _is_sharded(self) -> bool:
        return self.job.train.sharding == "fsdp" and self.ranks > 1

    @property
    def _is_cpu_bf16(self) -> bool:
        return self.device == "cpu" and self.itemsize == 2

    @property
    def _sequences(self) -> int:
        """The number of sequences that one rank trains on in a step."""
        ranks = self._exact_ranks if self.job.train.exact else self.ranks
        return -(-self.job.train.batch_size // ranks) * self.job.load().siblings

    @property
    def _trained_blocks(self) -> int:
        count = self.job.model.trainable_layers
        return self.model.blocks if count is None else count

    @property
    def _trains_embeddings(self) -> bool:
        settings = self.job.model
        is_whole = not settings.lora and settings.trainable_layers is None
        return is_whole or bool(self._files.grown_vocabulary and self._trained_blocks)

    @property
    def _adapts_experts(self) -> bool:
        lora = self.job.model.lora
        if not (lora and self.job.model.lora_experts and self.model.expert_weights):
            return False
        targets = lora.target_modules if isinstance(lora.target_modules, list) else ["experts"]
        return any(name.rpartition(".")[2] in _EXPERT_TARGETS for name in targets)

    @property
    def _trained(self) -> int:
        """The number of weights that are trained in one model."""
        lora, model = self.job.model.lora, self._policy
        block = model.adapter_weights(lora.r, experts=self._adapts_experts) if lora else model.block_weights
        return self._trained_blocks * block + self._trains_embeddings * model.embedding_weights

    @property
    def _frozen_bytes(self) -> float:
        """The bytes of the weights that are not trained in one model."""
        model, settings = self._policy, self.job.model
        blocks = model.blocks if settings.lora else model.blocks - self._trained_blocks
        weights = blocks * model.block_weights + (not self._trains_embeddings) * model.embedding_weights
        quantized = blocks * (model.block_weights - model.expert_weights) if settings.quantization else 0
        return _NF4_BYTES * quantized + self.itemsize * (weights - quantized)

    @property
    def _q_head_weights(self) -> int:
        load = self.job.load()
        return load.q_heads * (load.head_width or 2 * self.model.hidden) * self._policy.vocabulary

    def _state(self) -> float:
        job, model, load = self.job, self._policy, self.job.load()
        # A gradient, which an exact run sums in int64, and the optimiser's moments.
        to_train = (8 if job.train.exact else 4) + _OPTIMIZER_BYTES[job.optimizer.name]
        # With its adapters off the policy is its own reference, unless its embeddings are trained too.
        has_reference = load.reference and (not job.model.lora or self._trains_embeddings)
        copies = load.trained + load.delayed
        fp32 = (4 * copies + load.trained * to_train + 4 * load.vectors) * self._trained
        fp32 += job.sampling.lag * (4 if job.model.lora else self.itemsize) * self._trained
        computing = copies * self._frozen_bytes + has_reference * self.itemsize * model.weights
        if self._is_sharded:  # each model's embeddings stay gathered, with two blocks at a time
            gathered = (copies + has_reference) * model.embedding_weights + 2 * model.block_weights
            own = (fp32 + computing) / (self.shard_size or self.ranks) + self.itemsize * gathered
        else:
            computing += copies * self.itemsize * self._trained * (self.itemsize < 4)
            own = fp32 + computing * (1.5 if self._is_cpu_bf16 else 1)  # prepacked
        if teacher := self._files.teacher:
            sharded = teacher.weights / (self.shard_size or self.ranks) + teacher.embedding_weights
            own += self.itemsize * (
                sharded + 2 * teacher.block_weights if self._is_sharded else teacher.weights
            )
        # Each of ILQL's Q heads has a target, and neither is sharded.
        return own + (8 + to_train) * self._q_head_weights

    def _training(self, micro_batch: int) -> float:
        model, load, tokens = self._policy, self.job.load(), micro_batch * self.longest
        per_token = model.kept_per_token(self.itemsize)
        if self._is_cpu_bf16:  # the scores are kept too
            per_token += self.itemsize * model.heads * min(self.longest, 1024)
        # peft adds the experts' adapters to a copy of their weights, which the backward pass needs.
        block = tokens * per_token + self._adapts_experts * self.itemsize * model.expert_weights
        blocks = model.blocks if self._trains_embeddings else max(1, self._trained_blocks)
        kept = blocks * block
        if self.job.model.gradient_checkpointing:
            kept = blocks * tokens * model.hidden * self.itemsize + block
        # A chunk of logits with its gradient, and the head's gradient on its way to the fp32 weights.
        logits = 2 * self.itemsize * min(tokens * model.vocabulary, LOGITS_AT_ONCE[self.device])
        head = self.itemsize * model.vocabulary * model.hidden
        reduced = 0
        if self._is_sharded:  # FSDP takes a unit's whole gradient, and copies it to fp32 to reduce it
            reduced = (self.itemsize + 4) * model.block_weights * (not self.job.model.lora)
            reduced += (head + 4 * model.embedding_weights) * self._trains_embeddings
        return load.activations * (kept + block) + (1 + load.q_heads) * logits + head + reduced

    def _decoding(self) -> float:
        job, model, load = self.job, self._policy, self.job.load()
        if job.sampling.engine == "vllm" or not (sequences := decoding_sequences(job, self.ranks)):
            return 0
        if not self._is_paged:  # the simple engine takes whole groups
            sequences = max(sequences, load.siblings)
        length = self.longest + (0 if isinstance(job, PromptJob) else job.evaluation.lengths(job.sampling)[1])
        cache: float = sequences * length * 2 * model.layers * model.key_width * self.itemsize
        weights: float = self.itemsize * model.weights if self._is_sharded else 0
        prompts = -(-sequences // load.siblings) if job.sampling.share_prefix else sequences
        prefilled = prompts * max(1, length - job.sampling.max_new_tokens)
        if self._is_paged:
            cache = min(cache, CACHE_SHARE * self.capacity)
            prefilled = min(prefilled, TOKENS_PER_PASS[self.device])
            # Adapters are merged into a copy of the blocks. Without any, only joined projections are copied.
            copied = self.itemsize * model.blocks * model.block_weights * (1 if job.model.lora else 2 / 3)
            weights = max(weights, copied)
            if self.device == "cpu":  # the matrices are prepacked too
                weights += self.itemsize * model.trunk_weights
        working = max(16 * sequences * model.vocabulary, prefilled * model.kept_per_token(self.itemsize))
        if self._is_sharded and not self._has_graphs:  # with graphs, this reuses the room of training
            # Gathering a weight makes about four temporaries of its size.
            working = max(working, 4 * self.itemsize * model.vocabulary * model.hidden)
        return (1 + load.delayed) * (cache + weights) + working

    def _weights_of(self, scorer: RewardModel) -> float:
        return (4 if scorer.is_fp32 else self.itemsize) * scorer.model.trunk_weights

    def _scoring(self, scorer: RewardModel) -> float:
        """Return a reward model's activations. Without gradients, those are one block's at a time."""
        texts = scorer.batch_size if self.job.eval_splits() else min(scorer.batch_size, self._sequences)
        tokens = texts * min(self.longest, scorer.model.positions or self.longest)
        return tokens * scorer.model.kept_per_token(4 if scorer.is_fp32 else self.itemsize)


def asked_shard_size(job: Job, world_size: int) -> int | None:
    """Return `train.shard_size` as a number of ranks, or None for `auto`. It must divide the world size."""
    asked = job.train.shard_size
    if not isinstance(asked, int):
        return world_size if asked == "all" else None
    return checked_shard_size(asked, world_size)


def choose_shard_size(
    job: Job,
    model: Architecture | None,
    longest: int,
    world_size: int,
    ranks_per_node: int,
    device: str,
    itemsize: int,
    capacity: float,
) -> int:
    """Return the number of ranks that share one copy of a sharded model.

    For `auto` that is a node's ranks, or the fewest nodes' that divide the world size and fit by the
    estimate. If none do, or there is no estimate, it is all of them.
    """
    if model is None or not isinstance(job, TextJob):
        return asked_shard_size(job, world_size) or world_size
    sizing = Sizing(job, model, longest, world_size, device, itemsize, capacity)
    return sizing.sharded_to_fit(ranks_per_node).shard_size or world_size
