"""What a language model's files say of its memory, such as the dimensions in config.json, without torch."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from trainer.runs.files import read_json
from trainer.spec import refs
from trainer.spec.sections import ModelSettings
from trainer.text.config.job import TextJob
from trainer.text.config.scores import BertScoreSettings, ClassifierSettings

# The models that rlk's fused blocks compute, and those whose attention transformers lets nobody replace.
_LLAMA_TYPES = ("llama", "mistral", "qwen2", "qwen3")
OWN_ATTENTION = ("bloom", "falcon", "gpt_neo", "mpt")
_RECURRENT_LAYERS = {"linear_attention", "mamba", "conv"}
ConfigReader = Callable[[ModelSettings], Mapping[str, Any]]


@dataclass(frozen=True)
class GatedDelta:
    """The layers of a hybrid such as Qwen3.5 in which a gated delta rule replaces attention."""

    layers: int
    key_width: int
    value_width: int
    value_heads: int
    convolution: int  # the tokens that it spans
    state_size: int  # the numbers in one layer's state

    @property
    def mixed_width(self) -> int:
        """The width of a token's query, key and value, which pass through the convolution."""
        return 2 * self.key_width + self.value_width


@dataclass(frozen=True)
class Architecture:
    """The dimensions of a transformer that decide its memory use."""

    vocabulary: int
    hidden: int
    layers: int  # the decoder's
    encoder_layers: int
    heads: int
    query_width: int
    key_width: int
    inner: int  # of one feed-forward network
    is_gated: bool
    norms: int  # in a block
    experts: int
    active_experts: int
    is_tied: bool
    positions: int | None
    model_type: str
    attention_chunk: int | None
    long_rope_from: int | None  # the length beyond which LongRoPE takes its second set of factors
    is_recurrent: bool  # in some of its layers
    stored_itemsize: int  # of a weight in its files
    shared_inner: int = 0  # of the expert that every token of a mixture takes
    gated_delta: GatedDelta | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Architecture | None":
        """Read the dimensions from a config.json, or return None if it names them in an unknown way."""
        if isinstance(text := config.get("text_config"), Mapping):
            config = {**config, **text}

        def size(*names: str) -> int:
            return next((config[name] for name in names if type(config.get(name)) is int), 0)

        vocabulary, hidden = size("vocab_size"), size("hidden_size", "n_embd", "d_model", "dim")
        layers = size(
            "num_decoder_layers", "decoder_layers", "num_hidden_layers", "n_layer", "n_layers", "num_layers"
        )
        heads = size("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
        if min(vocabulary, hidden, layers, heads) <= 0:
            return None
        head = size("head_dim", "d_kv") or hidden // heads
        inner = size(
            "moe_intermediate_size", "intermediate_size", "n_inner", "d_ff", "decoder_ffn_dim", "ffn_dim"
        )
        kind = " ".join(str(config.get(name)) for name in ("model_type", "hidden_act", "feed_forward_proj"))
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        short_reach = rope.get("original_max_position_embeddings") or size("original_max_position_embeddings")
        delta, value_heads = None, size("linear_num_value_heads")
        if key_heads := size("linear_num_key_heads"):
            attending = layers // (size("full_attention_interval") or 4)
            delta = GatedDelta(
                list(config.get("layer_types") or ()).count("linear_attention") or layers - attending,
                key_heads * size("linear_key_head_dim"),
                value_heads * size("linear_value_head_dim"),
                value_heads,
                size("linear_conv_kernel_dim"),
                value_heads * size("linear_key_head_dim") * size("linear_value_head_dim"),
            )
        return cls(
            vocabulary=vocabulary,
            hidden=hidden,
            layers=layers,
            encoder_layers=size("encoder_layers", "num_layers") if config.get("is_encoder_decoder") else 0,
            heads=heads,
            query_width=heads * head,
            key_width=(size("num_key_value_heads") or heads) * head,
            inner=inner or 4 * hidden,
            is_gated=any(word in kind for word in ("silu", "gated", "gemma")),
            norms=4 if "gemma2" in kind or "gemma3" in kind else 2,
            experts=size("num_local_experts", "num_experts", "n_routed_experts") or 1,
            active_experts=size("num_experts_per_tok") or 1,
            is_tied=bool(config.get("tie_word_embeddings", True)),
            positions=size("max_position_embeddings", "n_positions") or None,
            model_type=str(config.get("model_type")),
            long_rope_from=short_reach if "long_factor" in rope else None,
            attention_chunk=size("attention_chunk_size") or None,
            is_recurrent=bool(
                _RECURRENT_LAYERS.intersection(map(str, config.get("layer_types") or ()))
                or size("mamba_d_state", "linear_num_key_heads")
            ),
            gated_delta=delta,
            shared_inner=size("shared_expert_intermediate_size"),
            stored_itemsize=2 if "16" in str(config.get("dtype") or config.get("torch_dtype")) else 4,
        )

    def plain_path_reason(self, longest: int) -> str | None:
        """Return why sequences of `longest` tokens cannot be packed, as far as the configuration tells."""
        if self.encoder_layers:
            return "it has an encoder"
        if self.is_recurrent and not self.has_gated_delta_layers:
            return "it has recurrent layers"
        if self.attention_chunk and self.attention_chunk < longest:
            return f"it attends within chunks of {self.attention_chunk} tokens"
        if self.long_rope_from and self.long_rope_from < longest:
            return f"it turns its positions by other factors in sequences above {self.long_rope_from} tokens"
        return "its attention cannot be replaced" if self.model_type in OWN_ATTENTION else None

    @property
    def has_gated_delta_layers(self) -> bool:
        """Whether its recurrent layers are of the one kind that training can give packed rows."""
        return self.gated_delta is not None

    @property
    def attention_layers(self) -> int:
        """The decoder's layers that keep keys and values."""
        return self.layers - (self.gated_delta.layers if self.gated_delta else 0)

    @property
    def key_heads(self) -> int:
        return self.key_width * self.heads // self.query_width

    @property
    def has_llama_blocks(self) -> bool:
        return self.model_type in _LLAMA_TYPES and self.is_gated

    @property
    def blocks(self) -> int:
        return self.layers + self.encoder_layers

    @property
    def embedding_weights(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.is_tied else 2)

    @property
    def block_weights(self) -> int:
        """The number of weights in an average block, without biases and norms."""
        attention = 2 * self.hidden * (self.query_width + self.key_width)
        crossing = attention * self.layers // self.blocks if self.encoder_layers else 0
        if delta := self.gated_delta:  # such a model's attention has a gate as wide as its queries
            recurrent = self.hidden * (delta.mixed_width + 2 * delta.value_width + 2 * delta.value_heads)
            recurrent += delta.convolution * delta.mixed_width
            attention = self._mean_of_layers(attention + self.hidden * self.query_width, recurrent)
        dense = (2 + self.is_gated) * self.hidden * (self.shared_inner if self.experts > 1 else self.inner)
        return attention + crossing + dense + self.expert_weights

    @property
    def expert_weights(self) -> int:
        """The number of weights in a block's experts; 0 if the model is no mixture."""
        return self.experts * (2 + self.is_gated) * self.hidden * self.inner if self.experts > 1 else 0

    @property
    def weights(self) -> int:
        return self.embedding_weights + self.blocks * self.block_weights

    @property
    def trunk_weights(self) -> int:
        """The number of weights without the language-model head, as a classifier has them."""
        return self.vocabulary * self.hidden + self.blocks * self.block_weights

    @property
    def active_weights(self) -> int:
        """The number of weights that a token is multiplied by."""
        idle = self.expert_weights * (self.experts - self.active_experts) // self.experts
        return self.trunk_weights - self.blocks * idle

    def cache_per_token(self, itemsize: int) -> int:
        """Return the bytes of a token's keys and values in all layers."""
        return 2 * self.attention_layers * self.key_width * itemsize

    def recurrent_state(self, itemsize: int) -> int:
        """Return the bytes that the recurrent layers keep of a sequence of any length, mostly in fp32."""
        if not (delta := self.gated_delta):
            return 0
        return delta.layers * (4 * delta.state_size + itemsize * delta.convolution * delta.mixed_width)

    def adapter_weights(self, rank: int, *, experts: bool = True) -> int:
        """Return the number of LoRA weights in one block, with an adapter on each linear layer and expert."""
        attention = 4 * self.hidden + 2 * (self.query_width + self.key_width)
        if self.experts > 1:  # an expert's gate and up projections are one matrix
            each = 2 * self.hidden + (2 + self.is_gated) * self.inner
            return rank * (attention + experts * self.experts * each)
        return rank * (attention + (2 + self.is_gated) * (self.hidden + self.inner))

    def kept_per_token(self, itemsize: int, *, fused: bool = False) -> int:
        """Return the bytes that one block keeps of a token for the backward pass."""
        if fused:  # each norm's input and output, the attention's four tensors, and the network's three
            normed = (self.query_width + self.key_width) * (self.model_type == "qwen3")
            attention = 2 * (self.query_width + self.key_width) + normed
            return itemsize * (2 * self.norms * self.hidden + attention + 3 * self.inner)
        norms = self.norms * self.hidden * (4 + 2 * itemsize)  # they work in fp32
        feed_forward = (self.active_experts * self.inner + self.shared_inner) * (4 if self.is_gated else 2)
        if self.experts > 1:  # a token's input and output are copied for each of its experts
            feed_forward += 2 * self.active_experts * self.hidden
        attention = 5 * self.query_width
        if self.model_type in ("qwen3", "qwen3_moe"):  # which have norms of their queries and keys too
            norms += (self.query_width + self.key_width) * (4 + 2 * itemsize)
        if delta := self.gated_delta:  # with the kernels of flash-linear-attention
            attention = self._mean_of_layers(
                8 * self.query_width, 3 * delta.mixed_width + 10 * delta.value_width
            )
        return norms + itemsize * (attention + feed_forward)

    def _mean_of_layers(self, attending: int, recurrent: int) -> int:
        count = self.attention_layers
        return (count * attending + (self.layers - count) * recurrent) // self.layers


@dataclass(frozen=True)
class RewardModel:
    """A model that scores completions, for a reward or a metric. Every rank holds all of it."""

    model: Architecture
    batch_size: int
    is_fp32: bool = False  # whatever type the policy computes in


@dataclass(frozen=True)
class ModelFiles:
    """A job's reward models, and the tokens that its embeddings must grow to hold."""

    reward_models: tuple[RewardModel, ...] = ()
    unknown: tuple[str, ...] = ()  # the names of the reward models whose dimensions could not be read
    grown_vocabulary: int = 0  # 0 if the embeddings stay as they are
    teacher: Architecture | None = None

    @classmethod
    def of(cls, job: TextJob, read_config: ConfigReader | None = None) -> "ModelFiles":
        """Read them from folders and the hub's cache. `read_config` may reach further for a config.json."""
        read, found, unknown = read_config or _read_at_hand, [], []
        for entry in (*(each for own in job.sources().values() for each in own.rewards), *job.metrics):
            if not isinstance(entry, ClassifierSettings | BertScoreSettings):
                continue
            named = ModelSettings.model_construct(name=entry.model, revision=entry.revision)
            if entry.model.startswith(refs.OF_STAGE):  # all stages start from one model
                named = job.model
            if (model := Architecture.of(read(named))) is None:
                unknown.append(str(entry.model))
            elif isinstance(entry, ClassifierSettings):
                found.append(RewardModel(model, entry.batch_size))
            else:
                found.append(RewardModel(model, 1, is_fp32=True))
        named_teacher = job.load().teacher
        if (
            teacher := Architecture.of(read(named_teacher)) if named_teacher else None
        ) is None and named_teacher:
            unknown.append(str(named_teacher.name))
        return cls(tuple(found), tuple(unknown), _grown_vocabulary(job), teacher)


def _grown_vocabulary(job: TextJob) -> int:
    """Return the tokenizer's size, if tokens were added to it that the model has no embeddings for."""
    model = Architecture.of(_read_at_hand(job.model))
    if model is None or not job.model.resize_embeddings:
        return 0
    added = _read_at_hand(job.model, "tokenizer.json").get("added_tokens", [])
    beyond = {each["content"]: each["id"] for each in added if each["id"] >= model.vocabulary}
    if job.model.resize_embeddings == "auto":  # which does not grow them for placeholders alone
        named = _read_at_hand(job.model, "tokenizer_config.json")
        placeholders = [named.get(f"{kind}_token") for kind in ("pad", "image", "audio", "video")]
        needed = [named.get("eos_token"), named.get("bos_token")]
        if all(token in placeholders and token not in needed for token in beyond):
            return 0
    return max(beyond.values(), default=-1) + 1


def _read_at_hand(model: ModelSettings, name: str = "config.json") -> dict[str, Any]:
    """Return one of a model's JSON files from its folder or the hub's cache, or else {}."""
    if model.name is None or refs.is_remote(model.name):
        return {}
    if folder := refs.local_path(model.name):
        return read_json(folder / name)
    with suppress(ValueError):  # the name is no hub id
        if isinstance(cached := try_to_load_from_cache(model.name, name, revision=model.revision), str):
            return read_json(Path(cached))
    return {}
