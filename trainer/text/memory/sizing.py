"""How much memory one rank of a language-model job needs, under given settings."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trainer.runs.checkpoints import LARGEST_COPY
from trainer.spec import fields
from trainer.spec.cluster import Servers
from trainer.text.config.job import PromptJob, TextJob
from trainer.text.config.parallel import degrees_of
from trainer.text.memory.architecture import Architecture, ModelFiles, RewardModel
from trainer.text.memory.servers import transports

GIB = 2**30
LOGITS_AT_ONCE = {"cpu": 2**26, "cuda": 2**28}
# A larger pass is no faster for each token.
TOKENS_PER_PASS = {"cpu": 2560, "cuda": 8192}
HOST_PER_GPU = 4 * GIB  # a rank's interpreter and data, and the host's side of CUDA, NCCL and Triton
# The libraries, and what an allocator cannot use of the memory that it holds.
_RESERVED, _FRAGMENTATION = GIB, 1.1
IMAGE_CACHE = 2 * GIB  # the features of the latest images, which each rank keeps on the host
_OPTIMIZER_BYTES = {"adamw": 8, "rmsprop": 4, "sgd": 0}
_NF4_BYTES = 4.5 / 8  # four bits, and an fp32 scale for every 64 weights
_SPARE_CACHE_TOKENS = 48  # a paged sequence's last page, a copy of a shared one, and one in reserve
_SERVER_SHARE = re.compile(r"--gpu[-_]memory[-_]utilization[= ](\d*\.?\d+)")
_SERVER_ACTIVATIONS = 2 * GIB  # on each of a server's GPUs, with its graphs
_SLEEPING_SERVER = (
    2 * GIB
)  # what a colocated one still holds there: its context, its graphs and NCCL's buffers
_EXPERT_TARGETS = {"experts", "gate_up_proj", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}


@dataclass(frozen=True)
class MemoryEstimate:
    """A rank's memory in bytes. Training, decoding and scoring take turns with what the state leaves."""

    state: float  # weights, gradients and the optimiser's
    training: float
    kv_cache: float = 0
    decoding: float = 0  # all that decoding needs besides the cache
    syncing: float = 0  # what decoding needs while its weights are gathered, before there is a cache
    fragmentation: float = _FRAGMENTATION
    reward_models: float = 0  # their weights
    scoring: float = 0  # their activations
    sleeping_server: float = 0

    @property
    def rollout(self) -> float:
        """The most bytes that decoding adds to the state."""
        return max(self.decoding + self.kv_cache, self.syncing)

    @property
    def peak(self) -> float:
        """The most bytes in use at once, with an allowance for libraries and fragmentation."""
        working = max(max(self.training, self.scoring) + self.sleeping_server, self.rollout)
        return _RESERVED + self.fragmentation * (self.state + self.reward_models + working)

    def free_for_the_cache(self, capacity: float) -> float:
        """Return the bytes of the largest KV cache with which a rollout stays within `capacity` bytes."""
        return (capacity - _RESERVED) / self.fragmentation - (self.state + self.reward_models + self.decoding)


def decoding_sequences(job: TextJob, ranks: int) -> int:
    """Return the most sequences that a rank decodes at once while it trains and evaluates."""
    if job.train.exact and (job.load().samples or job.generates_in_evaluation()):
        return exact_decoding_rows(job)
    load, most = job.load(), job.sampling.max_sequences
    in_a_step = (
        -(-job.train.batch_size // ranks) * load.siblings * load.samples * (1 + job.sampling.rounds_ahead)
    )
    return most if job.generates_in_evaluation() else min(most, in_a_step)


def exact_decoding_rows(job: TextJob) -> int:
    """Return the rows of every decode step of an exact run, which are the same on any number of ranks."""
    load, most = job.load(), job.sampling.max_sequences
    in_a_step = job.train.batch_size * load.siblings * load.samples * (1 + job.sampling.rounds_ahead)
    return min(most, in_a_step or most)


def with_settings(job: TextJob, settings: Mapping[str, Any]) -> TextJob:
    """Return the job with other values for some settings, which are given by their dotted names."""
    for name, value in settings.items():
        job = fields.replace(job, tuple(name.split(".")), value)
    return job


@dataclass(frozen=True)
class Sizing:
    """This estimates one rank's memory from a job, its model's dimensions and the devices.

    A setting that is still `auto` counts as its simplest value: unsharded, with no gradient checkpointing,
    and with room in the KV cache for all that decodes.
    """

    job: TextJob
    model: Architecture
    longest: int  # the tokens of a prompt with its completion
    ranks: int
    device: str
    itemsize: int  # of the type that the model computes in
    capacity: float = math.inf  # a device's bytes
    ranks_per_node: int = 1
    files: ModelFiles = ModelFiles()  # noqa: RUF009 - it is frozen
    servers: Servers = Servers()  # noqa: RUF009 - those of a node
    trains: bool = True  # False for a model that only generates
    has_vllm: bool = True  # False where it is known that no server could be started

    def with_settings(self, settings: Mapping[str, Any]) -> "Sizing":
        """Return the sizing of the job with other values for some settings, by their dotted names."""
        return replace(self, job=with_settings(self.job, settings))

    def need(self, micro_batch: int) -> MemoryEstimate:
        """Return the estimated memory with micro-batches of this many sequences."""
        scorers, asked = self.files.reward_models, self.job.sampling.kv_cache_gib
        allowed = math.inf if isinstance(asked, str) else max(asked * GIB, self.least_cache)
        # Gathering a weight makes about four temporaries of its size.
        gathering = 4 * self.itemsize * self._policy.vocabulary * self.model.hidden * self.is_sharded
        need = MemoryEstimate(
            self._state(),
            self._training(micro_batch) if self.trains else 0,
            min(self.wanted_cache, allowed),
            (self._decoding_weights() + self._prepacked() + self._decoding_activations()) * self.decodes,
            self._decoding_weights() + gathering if self.decodes else 0,
            # A sharded CPU rank gives each freed tensor back to the kernel, which leaves no gaps.
            1 if self.is_sharded and self.device == "cpu" else _FRAGMENTATION,
            sum(map(self._weights_of, scorers)),
            max(map(self._scoring, scorers), default=0),
        )
        if not self.servers.are_colocated or self.device == "cpu":
            return need
        # While the weights are sent, a rank holds one block of them in two layouts, and a bucket.
        sending = gathering + 2 * self.itemsize * self.model.block_weights + GIB
        server = self._server_without_a_cache
        cache = max(0, self.server_share * self.capacity - server)
        return replace(
            need, kv_cache=cache, decoding=server, syncing=server + sending, sleeping_server=_SLEEPING_SERVER
        )

    @property
    def certain_need(self) -> float:
        """The bytes that the job cannot do without, however short its sequences turn out to be."""
        need, decoding = self.need(0), self.decodes * (self._decoding_weights() + self.least_cache)
        if self.servers.are_colocated:
            decoding = need.decoding
        return need.state + need.reward_models + max(need.training, decoding)

    @property
    def asked_micro_batch(self) -> int | None:
        """The job's micro-batch as a number of the longest sequences, or None if it is left to `auto`."""
        train = self.job.train
        if train.micro_batch_tokens:
            return max(1, round(train.micro_batch_tokens / self.longest))
        return None if train.micro_batch_size == "auto" else train.micro_batch_size

    @property
    def is_sharded(self) -> bool:
        return self.job.train.sharding == "fsdp" and self.ranks > 1

    @property
    def shard_size(self) -> int:
        """The number of ranks that share one copy of the models, which is 1 without sharding."""
        asked = self.job.train.shard_size
        return (asked if isinstance(asked, int) else self.ranks) if self.is_sharded else 1

    @property
    def recomputes(self) -> bool:
        return self.job.model.gradient_checkpointing is True

    @property
    def sequences(self) -> int:
        """The number of sequences that one rank trains on in a step."""
        return -(-self.job.train.batch_size // self.ranks) * self.job.load().siblings

    @property
    def context(self) -> int:
        """The number of ranks that share the tokens of each pass."""
        return degrees_of(self.job)[0]

    @property
    def block_on_a_rank(self) -> float:
        """The weights of a block that one rank computes with, which are not all if the experts are split."""
        return self.model.block_weights - self.model.expert_weights * (1 - 1 / degrees_of(self.job)[1])

    @property
    def decodes(self) -> bool:
        """Whether the ranks generate on their own devices."""
        job = self.job
        generates = job.load().samples or job.generates_in_evaluation()
        return not self.trains or (generates and job.sampling.engine != "vllm")

    @property
    def is_paged(self) -> bool:
        job = self.job
        ruled_out = job.needs_logits_hooks or job.model.paged_engine_obstacle
        return (
            self.is_packed
            and not (ruled_out or self.model.is_recurrent)
            and job.sampling.engine in ("auto", "paged")
        )

    @property
    def is_packed(self) -> bool:
        return self.job.sampling.share_prefix and not self.model.plain_path_reason(self.longest)

    @property
    def decoded_length(self) -> int:
        """The tokens of the longest sequence that is decoded."""
        job = self.job
        return self.longest + (0 if isinstance(job, PromptJob) else job.evaluation.lengths(job.sampling)[1])

    @property
    def cache_per_sequence(self) -> int:
        """The bytes of the keys and values of the longest sequence, in every model that decodes it."""
        tokens = self.decoded_length + _SPARE_CACHE_TOKENS * self.is_paged
        each = tokens * self.model.cache_per_token(self.itemsize) + self.model.recurrent_state(self.itemsize)
        return (1 + self.job.load().delayed) * each

    @property
    def decode_batch(self) -> int:
        """The most sequences that a rank would decode at once, given the room."""
        return decoding_sequences(self.job, self.ranks) or self.job.sampling.max_sequences

    @property
    def wanted_cache(self) -> float:
        """The bytes of a KV cache in which no sequence ever waits."""
        wanted = (self.decode_batch + self.is_paged) * self.cache_per_sequence
        return max(wanted, self.least_cache) * self.decodes

    @property
    def least_cache(self) -> float:
        """The bytes of the smallest KV cache: one sequence and the next prompt, or else one whole group."""
        return (2 if self.is_paged else self.job.load().siblings) * self.cache_per_sequence

    @property
    def sequences_in_the_cache(self) -> int:
        """The number of sequences of the decode batch that the KV cache holds at their longest."""
        asked = self.job.sampling.kv_cache_gib
        room = self.decode_batch if isinstance(asked, str) else int(asked * GIB / self.cache_per_sequence)
        return max(1, min(self.decode_batch, room))

    @property
    def asked_server_share(self) -> float | None:
        """The `--gpu-memory-utilization` among the servers' arguments, if it is there."""
        found = _SERVER_SHARE.findall(" ".join(self.job.sampling.vllm.args))
        return float(found[-1]) if found else None

    @property
    def server_share(self) -> float:
        """The share of each of its GPUs that a vLLM server takes."""
        return self.asked_server_share or 0.9

    @property
    def least_server_share(self) -> float:
        """The share with which a server holds the model and one sequence."""
        return (self._server_without_a_cache + self.cache_per_sequence / self._key_shards) / self.capacity

    @property
    def server_cache(self) -> float:
        """The bytes of keys and values that a vLLM server has room for, which may be below zero."""
        return self._key_shards * (self.server_share * self.capacity - self._server_without_a_cache)

    @property
    def transport(self) -> str:
        """The way by which weights are first tried to reach the servers, as far as the job tells."""
        lora, model = self.job.model.lora, self.model
        is_merged = self._adapts_experts or self._trains_embeddings or model.is_recurrent
        return transports(self.job, self.servers, adapts=bool(lora and lora.is_a_product and not is_merged))[
            0
        ]

    @property
    def _server_without_a_cache(self) -> float:
        return (
            self.itemsize * (self.model.weights + self._tower_weights) / self.servers.gpus_each
            + _SERVER_ACTIVATIONS
        )

    @property
    def _key_shards(self) -> int:
        """The parts into which a server cuts its KV cache. Any further GPUs hold copies of them."""
        return min(self.servers.gpus_each, self.model.key_heads)

    @property
    def checkpoint_bytes(self) -> float:
        """The bytes of one checkpoint: the trained weights in fp32, and the optimiser's moments."""
        load, moments = self.job.load(), _OPTIMIZER_BYTES[self.job.optimizer.name]
        each = load.trained * (4 + moments) + 4 * load.delayed + self._lag_itemsize
        return each * self.trained + (8 + moments) * self._q_head_weights

    def host(self, micro_batch: int) -> float:
        """Return the bytes of host memory that a node's ranks need together."""
        settings, model, ranks_per_node = self.job.model, self._policy, self.ranks_per_node
        largest = max(model.vocabulary * model.hidden, model.block_weights)
        export = 3 * 4 * largest  # rank 0 converts one block, or the embeddings, at a time in fp32
        if self.device == "cpu":  # where a large checkpoint is written with no copy
            need = self.need(micro_batch)
            exporting = replace(need, training=export, scoring=0)
            exporting = replace(exporting, kv_cache=0, decoding=0, syncing=0)
            return (ranks_per_node - 1) * need.peak + max(need.peak, exporting.peak)
        # During a background save, each rank holds a copy of its part of the checkpoint, if not too large.
        part = self.checkpoint_bytes / self.ranks
        part *= part <= LARGEST_COPY["cuda"]
        # On its way to the GPU, a rank holds a block of the policy if it can be read so, or a reward model.
        is_dora = settings.lora and settings.lora.variant == "dora"
        is_whole = settings.weights == "random" or settings.base or is_dora
        read = model.weights if is_whole else largest
        each = max([part, 4 * read, *map(self._weights_of, self.files.reward_models)])
        return ranks_per_node * (HOST_PER_GPU + IMAGE_CACHE * bool(self._tower_weights)) + _FRAGMENTATION * (
            (ranks_per_node - 1) * each + max(each, export) + self._on_the_host_for_vllm()
        )

    def _on_the_host_for_vllm(self) -> float:
        """Return the bytes of weights that a node's ranks and colocated servers keep on the host."""
        if not self.servers.count:
            return 0
        weights, colocated = (
            self.itemsize * self.model.weights,
            self.servers.count * self.servers.are_colocated,
        )
        copies = {"patches": colocated + self.ranks_per_node / self.ranks, "adapter": colocated}
        return colocated * self.servers.gpus_each * HOST_PER_GPU + copies.get(self.transport, 0) * weights

    @property
    def _policy(self) -> Architecture:
        """The model's dimensions once its embeddings have grown."""
        grown = self.files.grown_vocabulary
        return replace(self.model, vocabulary=grown) if grown > self.model.vocabulary else self.model

    @property
    def _tower_weights(self) -> int:
        """The weights of the vision tower, if the job gives it images."""
        return self.model.tower.weights if self.model.tower and self.job.model.images is True else 0

    @property
    def _trains_tower(self) -> bool:
        settings = self.job.model
        return bool(self._tower_weights) and not settings.freeze_towers and settings.trainable_layers is None

    @property
    def _trained_in_the_tower(self) -> int:
        lora, tower = self.job.model.lora, self.model.tower
        if not (tower and self._trains_tower):
            return 0
        return lora.r * tower.layers * (11 * tower.hidden + 3 * tower.inner) if lora else tower.weights

    def _encoding(self, tokens: float) -> float:
        """Return the tower's activations if images fill the sequences. A frozen one takes one at a time."""
        if not (self._tower_weights and (tower := self.model.tower)):
            return 0
        each = tower.kept_per_token(self.itemsize)
        if not (self._trains_tower and tokens):
            return self.longest * each
        inputs = self.itemsize * tower.patches_in_a_token * tower.hidden
        return tokens * (each + tower.layers * (inputs if self.recomputes else each))

    @property
    def _is_fused(self) -> bool:
        has_kernels = (
            self.device == "cuda" and self.job.model.kernels != "torch" and not self.job.uses_forward_ad
        )
        return has_kernels and self.is_packed and self.model.has_llama_blocks

    @property
    def _is_cpu_bf16(self) -> bool:
        return self.device == "cpu" and self.itemsize == 2

    @property
    def _lag_itemsize(self) -> int:
        """The bytes that `sampling.lag` keeps of each trained weight."""
        return self.job.sampling.overlaps * (4 if self.job.model.lora else self.itemsize)

    @property
    def _trained_blocks(self) -> int:
        count = self.job.model.trainable_layers
        return self.model.blocks if count is None else count

    @property
    def _trains_embeddings(self) -> bool:
        if self.job.model.train_embeddings:
            return True
        settings = self.job.model
        is_whole = not settings.lora and settings.trainable_layers is None
        return is_whole or bool(self.files.grown_vocabulary and self._trained_blocks)

    @property
    def _adapts_experts(self) -> bool:
        lora = self.job.model.lora
        if not (lora and self.job.model.lora_experts and self.model.expert_weights):
            return False
        targets = lora.target_modules if isinstance(lora.target_modules, list) else ["experts"]
        return any(name.rpartition(".")[2] in _EXPERT_TARGETS for name in targets)

    @property
    def trained(self) -> int:
        """The number of weights that are trained in one model."""
        lora, model = self.job.model.lora, self._policy
        block = model.adapter_weights(lora.r, experts=self._adapts_experts) if lora else model.block_weights
        return (
            self._trained_blocks * block
            + self._trains_embeddings * model.embedding_weights
            + self._trained_in_the_tower
        )

    @property
    def _frozen_bytes(self) -> float:
        """The bytes of the weights that are not trained in one model."""
        model, settings = self._policy, self.job.model
        blocks = model.blocks if settings.lora else model.blocks - self._trained_blocks
        weights = blocks * model.block_weights + (not self._trains_embeddings) * model.embedding_weights
        weights += self._tower_weights * bool(settings.lora or not self._trains_tower)
        quantized = blocks * (model.block_weights - model.expert_weights) if settings.quantization else 0
        return _NF4_BYTES * quantized + self.itemsize * (weights - quantized)

    @property
    def _q_head_weights(self) -> int:
        load = self.job.load()
        return load.q_heads * (load.head_width or 2 * self.model.hidden) * self._policy.vocabulary

    @property
    def _has_reference(self) -> bool:
        """Whether a reference is held apart, which with adapters it is only if embeddings train too."""
        return self.job.load().reference and (not self.job.model.lora or self._trains_embeddings)

    def _state(self) -> float:
        job, model, load = self.job, self._policy, self.job.load()
        if not self.trains:
            return (
                self.itemsize
                * (model.weights + self._tower_weights)
                * (1 + job.evaluates_against_its_start())
            )
        # A gradient, which an exact run sums in int64, and the optimiser's moments.
        to_train = (8 if job.train.exact else 4) + _OPTIMIZER_BYTES[job.optimizer.name]
        copies = load.trained + load.delayed
        fp32 = (4 * copies + load.trained * to_train + 4 * load.vectors + self._lag_itemsize) * self.trained
        computing = copies * self._frozen_bytes + self._has_reference * self.itemsize * (
            model.weights + self._tower_weights
        )
        teacher = self.itemsize * self.files.teacher.weights if self.files.teacher else 0
        if not self.is_sharded:
            computing += copies * self.itemsize * self.trained * (self.itemsize < 4)
            computing *= 1.5 if self._is_cpu_bf16 else 1  # prepacked
        # Each of ILQL's Q heads has a target, and neither is sharded. Nor is the tower that encodes images.
        whole = (8 + to_train) * self._q_head_weights + self.is_sharded * self.itemsize * self._tower_weights
        return (fp32 + computing + teacher) / self.shard_size + whole

    def _gathered(self) -> float:
        """Return the bytes that FSDP holds whole in a pass: each model's embeddings, and two blocks."""
        model, load, teacher = self._policy, self.job.load(), self.files.teacher
        models = load.trained + load.delayed + self._has_reference
        weights = models * (model.embedding_weights + self._tower_weights) + 2 * self.block_on_a_rank
        return self.itemsize * (
            weights + (teacher.embedding_weights + 2 * teacher.block_weights if teacher else 0)
        )

    def _training(self, micro_batch: int) -> float:
        model, load, tokens = self._policy, self.job.load(), micro_batch * self.longest / self.context
        per_token = model.kept_per_token(self.itemsize, fused=self._is_fused)
        if self._is_cpu_bf16:  # the scores are kept too
            per_token += self.itemsize * model.heads * min(self.longest, 1024)
        # peft adds the experts' adapters to a copy of their weights, which the backward pass needs.
        block = tokens * per_token + self._adapts_experts * self.itemsize * model.expert_weights
        blocks = model.blocks if self._trains_embeddings else max(1, self._trained_blocks)
        kept = blocks * block
        if self.recomputes:
            kept = blocks * tokens * model.hidden * self.itemsize + block
        # A chunk of logits with its gradient, and the head's gradient on its way to the fp32 weights.
        logits = 2 * self.itemsize * min(tokens * model.vocabulary, LOGITS_AT_ONCE[self.device])
        head = self.itemsize * model.vocabulary * model.hidden
        reduced: float = 0
        if self.is_sharded:  # FSDP takes a unit's whole gradient, and copies it to fp32 to reduce it
            reduced = self._gathered() + (self.itemsize + 4) * self.block_on_a_rank * (
                not self.job.model.lora
            )
            reduced += (head + 4 * model.embedding_weights) * self._trains_embeddings
            reduced += (self.itemsize + 4) * self._trained_in_the_tower
        reduced += self._encoding(micro_batch * self.longest)
        if self.context > 1:  # the whole row's last hidden states: gathered, picked, and their gradient
            reduced += 3 * self.itemsize * tokens * self.context * model.hidden
        return load.activations * (kept + block) + (1 + load.q_heads) * logits + head + reduced

    def _decoding_weights(self) -> float:
        """Return the bytes of the copies of weights that decoding makes."""
        model = self._policy
        weights: float = self.itemsize * (model.weights + self._tower_weights) * self.is_sharded
        if self.is_paged:
            # Adapters are merged into a copy of the blocks. Without any, only joined projections are copied.
            share = 1 if self.job.model.lora else 2 / 3
            weights = max(weights, share * self.itemsize * model.blocks * model.block_weights)
        return (1 + self.job.load().delayed) * weights

    def _prepacked(self) -> float:
        """Return the bytes of the matrices that the paged engine packs on a CPU, once it has the weights."""
        copies = (1 + self.job.load().delayed) * (self.is_paged and self.device == "cpu")
        return copies * self.itemsize * self._policy.trunk_weights

    def _decoding_activations(self) -> float:
        """Return the bytes of a decode step's logits or of one block's prefill, whichever is more."""
        job, model, siblings = self.job, self._policy, self.job.load().siblings
        sequences, prompt = self.decode_batch, max(1, self.decoded_length - job.sampling.max_new_tokens)
        if not self.is_paged:  # the simple engine takes whole groups, as many as the cache holds
            sequences = max(siblings, min(sequences, self.sequences_in_the_cache))
        prefilled = prompt * (-(-sequences // siblings) if self.is_paged else sequences)
        if self.is_paged:
            prefilled = min(prefilled, TOKENS_PER_PASS[self.device])
            if isinstance(drafted := job.sampling.draft_tokens, int) and (job.train.exact or job.has_turns):
                sequences *= 1 + drafted  # each fixed row has further ones for its draft
        return max(
            16 * sequences * model.vocabulary,
            prefilled * model.kept_per_token(self.itemsize),
            self._encoding(0),
        )

    def _weights_of(self, scorer: RewardModel) -> float:
        return (4 if scorer.is_fp32 else self.itemsize) * scorer.model.trunk_weights

    def _scoring(self, scorer: RewardModel) -> float:
        """Return a reward model's activations. Without gradients, those are one block's at a time."""
        texts = scorer.batch_size if self.job.eval_splits() else min(scorer.batch_size, self.sequences)
        tokens = texts * min(self.longest, scorer.model.positions or self.longest)
        return tokens * scorer.model.kept_per_token(4 if scorer.is_fp32 else self.itemsize)
