"""The `model` section of a job that may train only a part of its model."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from trainer.spec.fields import Count, Natural, Positive, Section
from trainer.text.settings import TextModelSettings


class LoraSettings(Section):
    """There is no dropout, since no method here trains with any."""

    r: Count = 8
    alpha: Positive = 16.0
    # Names of linear layers, matched at their end as in peft. None is all but the language model's head.
    target_modules: Annotated[list[str], Field(min_length=1)] | None = None


class TunedModelSettings(TextModelSettings):
    lora: LoraSettings | None = None  # type: ignore[assignment]
    # Only this many of the decoder's top blocks are trained, or given adapters. None is the whole model.
    trainable_layers: Natural | None = None

    @model_validator(mode="after")
    def _adapters_have_a_place(self) -> Self:
        if self.lora and self.trainable_layers == 0:
            raise ValueError("trainable_layers: 0 leaves no layer for lora to adapt")
        return self
