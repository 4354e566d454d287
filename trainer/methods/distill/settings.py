"""The settings of on-policy distillation, with the teacher under `model`."""

from typing import ClassVar

from trainer.sdk import (
    AnyReward,
    Count,
    ExportTraits,
    Fraction,
    MemoryProfile,
    ModelRef,
    ModelSettings,
    OptimizerSettings,
    PromptJob,
    SamplingSettings,
    Section,
    TextModelSettings,
    setting,
)

_TRL_NAMES = {
    "beta": "algorithm.beta",
    "teacher_model": "model.teacher",
    "teacher_model_name_or_path": "model.teacher",
    "teacher_model_revision": "model.teacher_revision",
}


class DistillModelSettings(TextModelSettings):
    trl_names: ClassVar[dict[str, str]] = _TRL_NAMES

    teacher: ModelRef = setting(..., "The model to learn from, which must have the student's vocabulary.")
    teacher_revision: str = setting(
        "main", "The branch, tag or commit of a teacher on the hub, which the first start pins to a commit."
    )

    def of_the_teacher(self) -> ModelSettings:
        """Return the teacher as a model's settings."""
        return ModelSettings(
            name=self.teacher, revision=self.teacher_revision, trust_remote_code=self.trust_remote_code
        )


class DistillSettings(Section):
    trl_names: ClassVar[dict[str, str]] = _TRL_NAMES

    beta: Fraction = setting(
        1.0,
        "The loss is KL(student || teacher) at 1, KL(teacher || student) at 0, and between them a "
        "Jensen-Shannon divergence.",
    )
    k: Count = setting(1, "The number of completions for each prompt.")


class DistillJob(PromptJob):
    may_be_exact: ClassVar[bool] = True
    may_read_images: ClassVar[bool] = True
    may_pack: ClassVar[bool] = True
    may_use_tools: ClassVar[bool] = True
    may_use_agents: ClassVar[bool] = True
    may_lag: ClassVar[bool] = True
    needs_rewards: ClassVar[bool] = False
    trl_names: ClassVar[dict[str, str]] = _TRL_NAMES

    model: DistillModelSettings
    rewards: list[AnyReward] = setting([], "Scores of the student's completions, which are only logged.")
    sampling: SamplingSettings = SamplingSettings(max_new_tokens=512)
    algorithm: DistillSettings = setting(DistillSettings(), "The method's own hyperparameters.")
    optimizer: OptimizerSettings = OptimizerSettings(lr=1e-6)

    def inputs_to_evaluate(self, split: str) -> tuple[str, ...]:
        return (*super().inputs_to_evaluate(split), "model.teacher")

    def export_traits(self) -> ExportTraits:
        return ExportTraits(scoring_needs_base=True)  # which has `rlk eval` fetch all of `model`

    def load(self) -> MemoryProfile:
        return MemoryProfile(
            reference=self.evaluates_against_its_start(),
            samples=True,
            siblings=self.algorithm.k,
            teacher=self.model.of_the_teacher(),
        )
