"""The settings of the language model that a job trains, and of its export."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from trainer.spec.fields import (
    Count,
    ModelRef,
    Natural,
    NonNegative,
    Positive,
    Section,
    setting,
)
from trainer.spec.sections import ModelSettings


class LoraSettings(Section):
    """The settings of LoRA adapters. There is no dropout, since no method here trains with any."""

    variant: Literal["lora", "rslora", "dora", "loha", "lokr", "ia3"] = setting(
        "lora", "The kind of adapter, as peft implements it. `rslora` scales by alpha / sqrt(r)."
    )
    r: Count = setting(8, "The rank of each adapter.")
    alpha: Positive = setting(16.0, "An adapter's output is scaled by alpha / r.")
    target_modules: Annotated[list[str], Field(min_length=1)] | Literal["all-linear"] | None = setting(
        None,
        "The linear layers and experts to adapt, matched at the end of their names; null or `all-linear` is "
        "all but the head.",
    )

    @field_validator("target_modules", mode="before")
    @classmethod
    def _all_linear_is_the_default(cls, given: Any) -> Any:
        return None if given in ("all-linear", ["all-linear"]) else given

    @model_validator(mode="after")
    def _ia3_has_no_rank(self) -> Self:
        unused = [key for key in ("r", "alpha") if getattr(self, key) != type(self).model_fields[key].default]
        if self.variant == "ia3" and unused:
            raise ValueError(f"{unused[0]} has no effect on ia3, which learns one factor for each feature")
        return self

    @property
    def is_a_product(self) -> bool:
        """Whether an adapter only adds B A to its weight, as the paged engine, vLLM and 4-bit layers need."""
        return self.variant in ("lora", "rslora")


class TextModelSettings(ModelSettings):
    base: ModelRef | None = setting(
        None, "If `name` is a peft adapter, the model that it is merged into; null is the one that it names."
    )
    base_revision: str = setting(
        "main", "The branch, tag or commit of an adapter's base on the hub, which the first start pins."
    )
    tokenizer: ModelRef | None = setting(
        None, "A hub id or a folder whose tokenizer is used, and exported, in place of the model's own."
    )
    tokenizer_revision: str = setting(
        "main", "The branch, tag or commit of `tokenizer` on the hub, which the first start pins."
    )
    config: dict[str, JsonValue] = setting(
        {}, "Values that replace those of the model's config.json, in training and in the export."
    )
    weights: Literal["pretrained", "random"] = setting(
        "pretrained",
        "With `random`, only the configuration and the tokenizer are read, and the seed draws the weights.",
    )
    lora: LoraSettings | None = setting(
        None, "If given, LoRA adapters are trained and the model's own weights stay frozen."
    )
    quantization: Literal["nf4"] | None = setting(
        None, "With `nf4`, the linear layers under LoRA's adapters are held in 4 bits, by bitsandbytes."
    )
    lora_experts: bool | Literal["auto"] = setting(
        "auto",
        "Whether LoRA reaches the experts of a mixture. `auto` is true, and runs from before this key keep "
        "false.",
    )
    router_aux_loss_coef: NonNegative | Literal["auto"] = setting(
        "auto",
        "The weight of a mixture's load-balancing loss. `auto` is the model's own if its config.json sets "
        "`output_router_logits`, and else 0, which runs from before this key keep.",
    )
    images: bool | Literal["auto"] = setting(
        "auto",
        "Whether a vision-language model is given images. `auto` is true if a row has one or `processor` is "
        "set. Set it to true if only tools or an agent bring images.",
    )
    processor: dict[str, JsonValue] = setting(
        {}, "Settings of the model's image processor, such as `max_pixels`, in training and in the export."
    )
    freeze_towers: bool | Literal["auto"] = setting(
        "auto",
        "Whether a multimodal model's vision and audio parts are frozen. `auto` is true, and runs from "
        "before this key keep false.",
    )
    train_embeddings: bool = setting(
        False, "Whether the embeddings and the head are trained in full beside `lora` or `trainable_layers`."
    )
    resize_embeddings: bool | Literal["auto"] = setting(
        "auto",
        "Whether tokens that the model has no embeddings for get new ones. `auto` does not do that for "
        "padding and image tokens alone, and runs from before this key keep false.",
    )
    trainable_layers: Natural | None = setting(
        None, "Only this many of the decoder's top blocks are trained or adapted; null is the whole model."
    )
    counts_blocks: bool | Literal["auto"] = setting(
        "auto",
        "Whether `trainable_layers` counts a multimodal model's blocks. `auto` is true. Runs from before "
        "this key keep false, where 1 is the head and 2 the whole language model, as their checkpoints are.",
    )
    gradient_checkpointing: bool | Literal["auto"] = setting(
        "auto",
        "Whether to save memory by computing activations again in the backward pass. `auto` leaves that to "
        "the planner.",
        on_resume="harmless",
    )
    kernels: Literal["auto", "triton", "torch"] = setting(
        "auto",
        "Whether to use Triton kernels or plain torch; `auto` takes Triton where it works.",
        on_resume="settled",
    )

    @model_validator(mode="after")
    def _adapters_have_a_place(self) -> Self:
        if self.lora and self.trainable_layers == 0:
            raise ValueError("trainable_layers: 0 leaves no layer for lora to adapt")
        if self.quantization and not self.lora:
            raise ValueError("4-bit weights cannot be trained, so quantization needs lora")
        if self.quantization and self.lora and not self.lora.is_a_product:
            raise ValueError(f"quantization needs lora.variant to be lora or rslora, not {self.lora.variant}")
        if self.processor and self.images is False:
            raise ValueError("processor has no effect with images: false")
        if self.tokenizer_revision != "main" and not self.tokenizer:
            raise ValueError("tokenizer_revision has no effect without tokenizer")
        return self

    @property
    def paged_engine_obstacle(self) -> str | None:
        """What keeps the paged engine from running the model, if these settings do."""
        if self.lora and not self.lora.is_a_product:
            return f"the model has {self.lora.variant} adapters"
        return "the model is held in 4 bits" if self.quantization else None

    def config_changes(self) -> dict[str, Any]:
        return self.config

    def other_tokenizer(self) -> tuple[str, str] | None:
        return (str(self.tokenizer), self.tokenizer_revision) if self.tokenizer else None


class ExportSettings(Section):
    """The size and the generation settings of a language model's export."""

    dtype: Literal["fp32", "bf16", "fp16"] = setting("fp32", "The type of the exported weights.")
    generation_config: Literal["auto", "checkpoint", "training"] = setting(
        "auto",
        "Whether the export generates as the starting `checkpoint` does, or as `training` sampled. `auto` is "
        "`checkpoint` if that has settings of its own.",
    )
