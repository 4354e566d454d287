"""The settings of DPO, and how it turns a pair into two token sequences."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from more_itertools import longest_common_prefix
from pydantic import Field, model_validator

from trainer.sdk import (
    MemoryProfile,
    NonNegative,
    OptimizerSettings,
    PairJob,
    Positive,
    Row,
    Section,
    TokenSequence,
    setting,
)

if TYPE_CHECKING:
    from trainer.sdk import Renderer

Loss = Literal["sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "apo_zero", "sft"]
_SIDES = ("chosen", "rejected")
_TRL_NAMES = PairJob.trl_names | {"beta": "algorithm.beta", "loss_type": "algorithm.loss"}


class DpoSettings(Section):
    trl_names: ClassVar[dict[str, str]] = _TRL_NAMES

    beta: Positive = setting(
        0.1, "The scale of the implicit reward. A larger one stays nearer the reference."
    )
    loss: Loss | Annotated[list[Loss], Field(min_length=1)] = setting(
        "sigmoid", "The loss of a pair, or a list of losses to add up."
    )
    loss_weights: list[NonNegative] | None = setting(None, "The weight of each loss; null weighs each by 1.")
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5, strict=True)] = setting(
        0.0, "With the loss `robust`, the share of pairs whose preference is taken to be wrong."
    )

    def weighted_losses(self) -> list[tuple[Loss, float]]:
        """Return each loss with its weight."""
        return list(zip(self._losses(), self.loss_weights or [1.0] * len(self._losses()), strict=True))

    def _losses(self) -> list[Loss]:
        return self.loss if isinstance(self.loss, list) else [self.loss]

    @model_validator(mode="after")
    def _each_key_has_an_effect(self) -> Self:
        if self.loss_weights is not None and len(self.loss_weights) != len(self._losses()):
            raise ValueError(f"loss_weights needs one weight for each loss, so {len(self._losses())}")
        if self.label_smoothing and "robust" not in self._losses():
            raise ValueError("label_smoothing has no effect without the loss `robust`")
        return self


class DpoJob(PairJob):
    may_be_exact: ClassVar[bool] = True
    may_read_images: ClassVar[bool] = True
    trl_names: ClassVar[dict[str, str]] = _TRL_NAMES

    algorithm: DpoSettings = setting(DpoSettings(), "The method's own hyperparameters.")
    optimizer: OptimizerSettings = OptimizerSettings(lr=1e-6)

    def encode_answers(self, renderer: "Renderer", row: Row) -> list[TokenSequence] | str:
        """Return the chosen and the rejected sequence, cut to the token limit; or why it is skipped."""
        if row["prompt"] == []:
            raise row.error(
                "the two chats differ from their first message on, so they have no prompt in common"
            )
        sides, limit = [], self.token_limit(renderer)
        for whole, *rest in (_encode_texts if isinstance(row["prompt"], str) else _encode_chats)(
            renderer, row
        ):
            prompt = renderer.truncated(row, whole, self.data.max_prompt_tokens, self.data.truncation_side)
            if (room := limit - len(prompt)) < 1:
                return f"the prompt alone fills the {limit} tokens of data.max_tokens"
            sides.append(TokenSequence.of([prompt, *rest], room, is_cut=len(prompt) < len(whole)))
        return sides

    def generated_splits(self, splits: Iterable[str]) -> list[str]:
        """Return those of the splits whose prompts evaluation completes."""
        return list(splits) if self.generates_in_evaluation() else []

    def evaluates_against_its_start(self) -> bool:
        return True

    def load(self) -> MemoryProfile:
        return MemoryProfile(reference=True, siblings=2)


def _encode_chats(renderer: "Renderer", row: Row) -> list[list[list[int]]]:
    """Return the ids of each side's turns: a prompt, an answer, a prompt and so on."""
    return [renderer.encode_dialogue(row, row["prompt"] + row[side], len(row["prompt"])) for side in _SIDES]


def _encode_texts(renderer: "Renderer", row: Row) -> list[list[list[int]]]:
    """Return the ids of each side's prompt and answer. A token that spans both counts as the answer's."""
    texts = ("", row["prompt"], *(row["prompt"] + row[side] for side in _SIDES))
    start, *encoded = renderer.tokenize_prompts([Row({"prompt": text}, row.where) for text in texts])
    prompt = list(longest_common_prefix(encoded))
    return [[prompt or start, renderer.stopped(row, ids[len(prompt) :])] for ids in encoded[1:]]
