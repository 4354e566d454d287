"""The entries of `rewards:` and `metrics:`. Whatever scores one completion may stand in either list."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from trainer.data.rows import Row
from trainer.errors import suggest
from trainer.spec.fields import Count, ModelRef, Natural, Positive, setting
from trainer.text.config.code import CodeSettings
from trainer.text.config.judge import JudgeSettings
from trainer.text.config.numbers import final_number
from trainer.text.config.references import references_of
from trainer.usercode.settings import PythonSettings, RewardSettings, ScoreSettings

PERPLEXITY_WINDOW = 1024  # GPT-2's positions, for which most published perplexities are given


class ClassifierSettings(RewardSettings):
    type: Literal["classifier"]
    model: ModelRef = setting(..., "The sequence classifier: a hub id or a folder.")
    revision: str = setting(
        "main", "The branch, tag or commit of a hub model, which the first start pins to a commit."
    )
    trust_remote_code: bool = setting(False, "Whether to run the Python code that comes with the model.")
    label: Natural | str | None = setting(
        None,
        "The name or number of the label whose probability is the score. A model with one output needs none.",
    )
    label_column: str | None = setting(None, "The column that gives each row its own `label`.")
    score: Literal["probability", "accuracy"] = setting(
        "probability", "With `accuracy`, the score is 1 if the label is the likeliest one, and otherwise 0."
    )
    include_prompt: bool = setting(True, "Whether the classifier reads the prompt as well as the completion.")
    prompt_column: str | None = setting(
        None, "The column whose text the classifier reads in place of the prompt."
    )
    batch_size: Count = setting(32, "The number of texts in one forward pass.")

    @model_validator(mode="after")
    def _each_setting_counts(self) -> Self:
        if self.label_column and self.label is not None:
            raise ValueError("give either label or label_column")
        if self.prompt_column and not self.include_prompt:
            raise ValueError("prompt_column has no effect with include_prompt: false")
        return self

    def reads_columns(self) -> bool:
        return bool(self.label_column or self.prompt_column)

    def check(self, row: Row) -> None:
        for column, kinds in ((self.label_column, (int, str)), (self.prompt_column, (str,))):
            if column and column not in row:
                raise row.error(f"no column '{column}', which the classifier reads; {suggest(column, row)}")
            if column and type(row[column]) not in kinds:
                wanted = "text" if column == self.prompt_column else "a label's name or number"
                raise row.error(f"'{column}' is {row[column]!r:.40}; it must be {wanted}")


class RepetitionPenaltySettings(RewardSettings):
    type: Literal["repetition_penalty"]
    ngram: Count = setting(
        3, "A completion scores -1 if it repeats this many words in a row from its prompt."
    )


class RegexSettings(RewardSettings):
    type: Literal["regex"]
    pattern: str = setting(..., "A completion scores 1 if this regular expression is found in it.")

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern


class LengthSettings(RewardSettings):
    type: Literal["length"]
    target: Count | None = setting(
        None, "The best number of tokens; with null, the score is the length itself."
    )


class _AgainstReferences(RewardSettings):
    def check(self, row: Row) -> None:
        references_of(row)


class RougeSettings(_AgainstReferences):
    library = ("rouge_score", "rouge-score")

    type: Literal["rouge1", "rouge2", "rougeL", "rougeLsum"]

    def check(self, row: Row) -> None:
        text = "".join(references_of(row))
        if any(map(str.isalpha, text)) and not re.search("[A-Za-z0-9]", text):
            raise row.error(
                f"{self.type} reads only ASCII letters and digits, so every completion would score 0 against "
                f"{text!r:.60}; chrf reads any script"
            )


class SacrebleuSettings(_AgainstReferences):
    library = ("sacrebleu", "sacrebleu")

    type: Literal["bleu", "chrf", "ter"]


class MeteorSettings(_AgainstReferences):
    library = ("nltk", "nltk")

    type: Literal["meteor"]
    synonyms: bool = setting(True, "Whether WordNet's synonyms count as matches.")


class BertScoreSettings(_AgainstReferences):
    library = ("torchmetrics", "torchmetrics")

    type: Literal["bertscore"]
    model: ModelRef = setting(..., "The encoder whose embeddings are compared: a hub id or a folder.")
    revision: str = setting(
        "main", "The branch, tag or commit of a hub model, which the first start pins to a commit."
    )
    trust_remote_code: bool = setting(False, "Whether to run the Python code that comes with the model.")
    layer: Count | None = setting(None, "The layer whose embeddings are compared; null is the last.")


class ExactMatchSettings(_AgainstReferences):
    type: Literal["exact_match"]


class NumericAnswerSettings(RewardSettings):
    type: Literal["numeric_answer"]

    def check(self, row: Row) -> None:
        for reference in references_of(row):
            if final_number(reference) is None:
                raise row.error(
                    f"numeric_answer finds no number in the reference {reference!r:.60}; "
                    "math_answer compares expressions"
                )


class MathAnswerSettings(_AgainstReferences):
    library = ("math_verify", "math-verify")
    library_extra = "math"

    type: Literal["math_answer"]
    timeout_seconds: Positive = setting(
        5.0, "An answer scores 0 if checking it takes more than this many seconds of CPU time."
    )


class ReasoningGymSettings(RewardSettings):
    library = ("reasoning_gym", "reasoning-gym")
    library_extra = "gym"

    type: Literal["reasoning_gym"]
    partial_credit: bool = setting(
        False,
        "Whether to pass on the generator's scores between 0 and 1. A model can earn many of them without "
        "solving anything, so by default they count as 0.",
    )
    timeout_seconds: Annotated[float, Field(gt=0, le=3600)] = setting(
        5.0, "An answer scores 0 if checking it takes more than this many seconds of CPU time."
    )

    def check(self, row: Row) -> None:
        item = row.get("reasoning_gym")
        if not (isinstance(item, dict) and item.keys() == {"generator", "settings", "entry"}):
            raise row.error(
                "the score 'reasoning_gym' needs rows from a source such as `{reasoning_gym: chain_sum}`"
            )


class KlSettings(ScoreSettings):
    type: Literal["kl"]


class PerplexitySettings(ScoreSettings):
    type: Literal["perplexity"]
    of: Literal["references", "completions"] = setting(
        "references",
        "What is scored: the references under the trained model, or its completions under the starting "
        "model.",
    )
    stride: Annotated[int, Field(gt=0, lt=PERPLEXITY_WINDOW, strict=True)] | None = setting(
        None,
        "If given, the references are joined by blank lines, without their prompts, and scored in windows of "
        "1,024 tokens that slide by this many.",
    )

    @model_validator(mode="after")
    def _stride_is_for_references(self) -> Self:
        if self.stride and self.of != "references":
            raise ValueError("stride has no effect unless `of` is references")
        return self

    def check(self, row: Row) -> None:
        if self.of == "references":
            references_of(row)


class CiderSettings(ScoreSettings):
    type: Literal["cider"]

    def check(self, row: Row) -> None:
        references_of(row)


class DiversitySettings(ScoreSettings):
    type: Literal["diversity"]


def _spelt_out(entry: Any) -> Any:
    """Expand an entry that is only a type's name, such as `bleu`, to `{type: bleu}`."""
    return {"type": entry} if isinstance(entry, str) else entry


_OfOneCompletion = (
    ClassifierSettings
    | PythonSettings
    | RegexSettings
    | RepetitionPenaltySettings
    | LengthSettings
    | RougeSettings
    | SacrebleuSettings
    | MeteorSettings
    | BertScoreSettings
    | ExactMatchSettings
    | NumericAnswerSettings
    | MathAnswerSettings
    | ReasoningGymSettings
    | CodeSettings
    | JudgeSettings
)
AnyReward = Annotated[_OfOneCompletion, Field(discriminator="type"), BeforeValidator(_spelt_out)]
AnyMetric = Annotated[
    _OfOneCompletion | KlSettings | PerplexitySettings | CiderSettings | DiversitySettings,
    Field(discriminator="type"),
    BeforeValidator(_spelt_out),
]
