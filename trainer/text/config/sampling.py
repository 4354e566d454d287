"""The settings by which a language model's completions are sampled in training."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainer.spec.fields import (
    Count,
    Fraction,
    Natural,
    Positive,
    Section,
    setting,
)

TopP = Annotated[float, Field(gt=0, le=1, strict=True)]
Stops = list[Annotated[str, Field(min_length=1)]]
Url = Annotated[str, Field(pattern=r"^https?://[^/\s@]+(/\S*)?$")]
# With these, a server could be reached from outside the job, or its answers would be misread.
_OWN_FLAGS = (
    "--host",
    "--port",
    "--uds",
    "--config",
    "--logprobs-mode",
    "--served-model-name",
    "--weight-transfer-config",
)
_USUAL_BATCH_SIZE = 128
_EARLIER = (("gpus", 1), ("colocate", False))  # stored jobs have these under `vllm`, whatever their engine is


class VllmSettings(Section):
    """The vLLM servers of `sampling.engine: vllm`, and how training allows for their rounding."""

    colocate: bool | Literal["auto"] = setting(
        "auto",
        "Whether the servers share the trainer's GPUs, and sleep while it trains. `auto` does so on GPUs, "
        "unless the job names `engine: vllm` with a `lag` or a number of `servers`.",
        on_resume="rounding",
    )
    servers: Count | Literal["auto"] = setting(
        "auto",
        "The number of servers on each node. `auto` gives them all of its GPUs if they are colocated, and "
        "otherwise up to half.",
        on_resume="rounding",
    )
    gpus: Count | Literal["auto"] = setting(
        "auto",
        "The GPUs of each server, which split the model between them. `auto` takes the fewest that leave "
        "ample room for the KV cache.",
        on_resume="rounding",
    )
    args: list[str] = setting(
        [], "Further arguments of `vllm serve`, such as `--gpu-memory-utilization=0.8`.", on_resume="rounding"
    )
    weights: Literal["auto", "nccl", "patches", "whole"] = setting(
        "auto",
        "How the servers get the weights: over NCCL, or through the volume as patches or whole. `auto` sends "
        "an adapter alone where vLLM can take one, and otherwise takes the first of these that works.",
        on_resume="rounding",
    )
    batch_invariant: bool | Literal["auto"] = setting(
        "auto",
        "Whether the servers use slower GPU kernels whose bits do not depend on the batch. `auto` follows "
        "`train.deterministic`, except for a model with recurrent layers, for which vLLM has none.",
        on_resume="rounding",
    )
    correction: Literal["truncate", "mask", "none"] = setting(
        "truncate",
        "A token's gradient is weighted by its probability in the trainer over that in the server. "
        "`truncate` caps this weight, and `mask` drops a token whose weight is beyond the cap, either way.",
    )
    cap: Annotated[float, Field(gt=1, strict=True)] = setting(2.0, "The cap on that weight.")
    start_minutes: Positive = setting(20, "How long a server may take to start.", on_resume="harmless")
    request_minutes: Positive = setting(
        20,
        "A request is made again after this long, or as long for each 4,096 tokens that it may draw.",
        on_resume="harmless",
    )

    @field_validator("args")
    @classmethod
    def _leave_the_address_alone(cls, args: list[str]) -> list[str]:
        for flag in (each.partition("=")[0].replace("_", "-") for each in args):
            if len(flag) > 2 and any(own.startswith(flag) for own in _OWN_FLAGS):  # vLLM takes abbreviations
                raise ValueError(f"{flag} is set by rlk")
        return args


class SamplingSettings(Section):
    retired_keys: ClassVar[dict[str, tuple[Any, ...]]] = {"noise": ("auto", "splitmix64", "pcg64")}

    max_new_tokens: Count = setting(
        512, "The most tokens in a completion, with all its turns and tool results."
    )
    min_new_tokens: Natural = setting(0, "No stop token is drawn until a completion has this many tokens.")
    ignore_eos: bool = setting(
        False, "Whether a completion goes on past a stop token, as past any other token."
    )
    temperature: Positive = setting(1.0, "The logits are divided by this before a token is drawn.")
    top_k: Count | None = setting(
        None,
        "The distribution is truncated to this many likeliest tokens, in sampling and in the policy "
        "gradient.",
    )
    top_p: TopP = setting(
        1.0,
        "The distribution is truncated to the likeliest tokens that hold this much probability, in sampling"
        " and in the policy gradient.",
    )
    min_p: Fraction | None = setting(
        None,
        "Tokens less likely than this share of the likeliest are ruled out, in sampling and in the policy "
        "gradient.",
    )
    stop: Stops = setting([], "Any of these strings ends a completion.")
    max_turns: Count = setting(
        8,
        "The most turns of the assistant in a rollout with tools, or in one chat of an agent. Calls in the "
        "last are kept, and not run.",
    )
    engine: Literal["auto", "paged", "simple", "vllm"] = setting(
        "auto",
        "`paged` batches continuously over a paged KV cache, and `simple` decodes closed batches. `auto` "
        "checks `paged` at start-up, and falls back to `simple`. "
        "`vllm` uses vLLM's servers, which `auto` takes for a model that `paged` cannot serve on its GPUs.",
        on_resume="settled",
    )
    url: Url | Annotated[list[Url], Field(min_length=1)] | None = setting(
        None,
        "The address of a vLLM server of yours, or a list of them; null has rlk start servers.",
        on_resume="harmless",
    )
    lag: Natural = setting(
        0,
        "How many steps before their own a step's rollouts begin. With vLLM on GPUs of its own, the last of "
        "these overlaps with training. Any other needs `round_tokens`.",
    )
    round_tokens: Count | None = setting(
        None, "The most tokens that a completion draws in each step before its own; null begins none early."
    )
    vllm: VllmSettings = setting(VllmSettings(), "The vLLM servers.")
    batch_size: Count | Literal["auto"] = setting(
        "auto",
        "The most sequences that a rank decodes at once. `auto` is 128, or on a GPU up to 512 if a step has "
        "so many.",
        on_resume="settled",
    )
    kv_cache_gib: Positive | Literal["auto"] = setting(
        "auto",
        "The most GiB of keys and values that a rank holds while it decodes. `auto` is what the plan leaves "
        "free.",
        on_resume="settled",
    )
    share_prefix: bool = setting(
        True, "Whether the completions of a prompt share one computation of it.", on_resume="rounding"
    )
    draft_tokens: Annotated[int, Field(ge=0, le=15, strict=True)] | Literal["auto"] = setting(
        "auto",
        "The most tokens that the paged engine drafts for a sequence and verifies in one pass. `auto` drafts "
        "when few sequences are left and that pays, and 0 never.",
        on_resume="rounding",
    )
    routing_replay: bool | Literal["auto"] = setting(
        "auto",
        "Whether a mixture of experts trains each token on the experts that the paged engine or vLLM chose "
        "for it. `auto` is true.",
    )
    cuda_graphs: bool | Literal["auto"] = setting(
        "auto", "Whether decoding on a GPU is replayed from CUDA graphs.", on_resume="settled"
    )

    @model_validator(mode="after")
    def _the_engine_can_do_it(self) -> Self:
        if self.engine == "paged" and not self.share_prefix:
            raise ValueError(
                "the paged engine always shares a prefix; with share_prefix: false, set engine: simple"
            )
        if self.engine in ("simple", "vllm") and self.draft_tokens not in (0, "auto"):
            raise ValueError(f"draft_tokens has no effect with engine: {self.engine}")
        return self

    @model_validator(mode="after")
    def _a_server_is_used(self) -> Self:
        if self.rounds_ahead and not self.round_tokens:
            raise ValueError(
                "a lag above 1 needs round_tokens"
                if self.overlaps
                else "a lag needs round_tokens, or an engine with devices of its own: set engine: vllm, "
                "and do not colocate it"
            )
        if self.round_tokens and not self.rounds_ahead:
            lag = max(1, -(-self.max_new_tokens // self.round_tokens) - 1) + self._has_own_devices
            raise ValueError(
                f"round_tokens has no effect with lag: {self.lag}; to span max_new_tokens, set lag: {lag}"
            )
        if self.round_tokens and self.engine == "simple":
            raise ValueError("round_tokens needs the paged engine or vLLM")
        # A lock may have pinned the first two under another engine. With `auto`, only the plan can tell.
        unused = self.vllm_changes - {"colocate", "gpus"} if self.engine in ("paged", "simple") else None
        if self.engine != "vllm" and (self.url or unused):
            raise ValueError(f"{'url' if self.url else 'vllm'} has no effect without engine: vllm")
        if self.engine == "vllm" and self.kv_cache_gib != "auto":
            raise ValueError(
                "kv_cache_gib has no effect on vLLM, whose --gpu-memory-utilization is in vllm.args"
            )
        if self.url and (unused := self.vllm_changes & {"args", "colocate", "gpus", "servers"}):
            raise ValueError(f"vllm.{min(unused)} has no effect on the servers of a url")
        if self.url and self.vllm.weights in ("nccl", "patches"):
            raise ValueError(
                f"vllm.weights: {self.vllm.weights} needs servers that rlk starts, and not a url"
            )
        if self.engine == "vllm" and self.min_p and self.top_p < 1:
            raise ValueError("vLLM applies min_p before top_p, and training after it; use one of the two")
        return self

    @property
    def overlaps(self) -> bool:
        """Whether a step's rollouts are sampled while the step before it trains."""
        return self._has_own_devices and self.lag > 0

    @property
    def vllm_changes(self) -> set[str]:
        """The names of the settings under `vllm` that the job has changed, and that only vLLM would use."""
        changed = {name for name, value in self.vllm if (name, value) not in (*VllmSettings(), *_EARLIER)}
        return changed - {"correction", "cap"} if self.lag else changed

    @property
    def _has_own_devices(self) -> bool:
        return self.engine == "vllm" and self.vllm.colocate is not True

    def colocates(self, *, on_gpus: bool) -> bool:
        """Say whether vLLM's servers share the ranks' devices."""
        if self.engine != "vllm" or self.url:
            return False
        is_usual = on_gpus and not self.lag and self.vllm.servers == "auto"
        return is_usual if self.vllm.colocate == "auto" else self.vllm.colocate

    @property
    def rounds_ahead(self) -> int:
        """How many later steps' completions draw tokens in a step's round."""
        return self.lag - self.overlaps

    @property
    def max_sequences(self) -> int:
        """The number that `batch_size` stands for. The planner may replace `auto` by a larger one."""
        return _USUAL_BATCH_SIZE if self.batch_size == "auto" else self.batch_size

    @property
    def urls(self) -> list[str]:
        """The addresses of the user's own servers."""
        return [self.url] if isinstance(self.url, str) else self.url or []

    @model_validator(mode="after")
    def _lengths_are_in_order(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens ({self.min_new_tokens}) is above max_new_tokens ({self.max_new_tokens})"
            )
        if self.ignore_eos and self.min_new_tokens:
            raise ValueError("min_new_tokens has no effect with ignore_eos")
        return self
