"""All that a method or a plug-in imports from rlk. docs/write-a-method.md shows how the names fit together.

What a job class needs is imported without torch, so that `rlk check` and `rlk submit` stay quick. The names
for training load torch when they are first asked for.
"""

import importlib
from typing import TYPE_CHECKING

from trainer.data.rows import Row, read_rows
from trainer.errors import InputError, RlkError
from trainer.runs.records import Record
from trainer.spec.exports import ExportTraits
from trainer.spec.fields import (
    CodeRef,
    Count,
    DataRef,
    FileRef,
    Fraction,
    ModelRef,
    Natural,
    NonNegative,
    Positive,
    Section,
    setting,
)
from trainer.spec.job import Job
from trainer.spec.sections import ModelSettings, OptimizerSettings, TrainSettings
from trainer.text.config.data import DataSettings
from trainer.text.config.evaluation import EvaluationSettings
from trainer.text.config.job import MemoryProfile, PromptJob, TextJob
from trainer.text.config.model import TextModelSettings
from trainer.text.config.pairs import PairJob
from trainer.text.config.sampling import SamplingSettings
from trainer.text.config.scores import AnyReward

if TYPE_CHECKING:
    from trainer.engine.distributed.ranks import Ranks
    from trainer.engine.method import Context, Exported, LoadParts, Method, Stateful, StepOutput
    from trainer.engine.optimizer import Optimizer
    from trainer.engine.randomness import batch_rows, generator, minibatches, seed_for
    from trainer.pretrained import PretrainedSource
    from trainer.rewards.weighted import mean
    from trainer.rl.advantages import gae, leave_one_out, standardised
    from trainer.rl.kl import KlCoefficient, k3
    from trainer.rl.losses import clipped_surrogate
    from trainer.text.data.dataset import PromptDataset
    from trainer.text.data.order import DataOrder
    from trainer.text.data.packing import groups_of
    from trainer.text.data.pairs import Pair, PairDataset, sides_of
    from trainer.text.data.rendering import Renderer
    from trainer.text.data.scored_text import ids_to_score, whole_text
    from trainer.text.eval.evaluator import Evaluator
    from trainer.text.eval.exported import ExportedModel
    from trainer.text.eval.likelihood import RAW, log_likelihoods, score_groups
    from trainer.text.generation.generator import Generator, Request, RequestOutput, SamplingParams
    from trainer.text.generation.hooks import LogitsHook
    from trainer.text.learner import Figures, Learner, MicroBatch, PassOutputs
    from trainer.text.loader import ModelLoader
    from trainer.text.method import TextMethod
    from trainer.text.models.distribution import Distribution, Tokens
    from trainer.text.models.head import ModelOutput
    from trainer.text.models.language_model import LanguageModel, SupportsPredict
    from trainer.text.models.score_head import (
        as_a_trunk,
        freeze_language_head,
        save_classifier,
        stored_score_head,
    )
    from trainer.text.rollout.metrics import rollout_metrics, step_metrics
    from trainer.text.types import (
        Completion,
        Example,
        Group,
        LogProbs,
        Trajectory,
        sampler_gap,
        trajectories_of,
    )

# The names that need torch, by their module under `trainer`. They repeat the imports for type checkers above.
_FOR_TRAINING = {
    "engine.distributed.ranks": ["Ranks"],
    "engine.method": ["Context", "Exported", "LoadParts", "Method", "Stateful", "StepOutput"],
    "engine.optimizer": ["Optimizer"],
    "engine.randomness": ["batch_rows", "generator", "minibatches", "seed_for"],
    "pretrained": ["PretrainedSource"],
    "rewards.weighted": ["mean"],
    "rl.advantages": ["gae", "leave_one_out", "standardised"],
    "rl.kl": ["KlCoefficient", "k3"],
    "rl.losses": ["clipped_surrogate"],
    "text.data.dataset": ["PromptDataset"],
    "text.data.order": ["DataOrder"],
    "text.data.packing": ["groups_of"],
    "text.data.pairs": ["Pair", "PairDataset", "sides_of"],
    "text.data.rendering": ["Renderer"],
    "text.data.scored_text": ["ids_to_score", "whole_text"],
    "text.eval.evaluator": ["Evaluator"],
    "text.eval.exported": ["ExportedModel"],
    "text.eval.likelihood": ["RAW", "log_likelihoods", "score_groups"],
    "text.generation.generator": ["Generator", "Request", "RequestOutput", "SamplingParams"],
    "text.generation.hooks": ["LogitsHook"],
    "text.learner": ["Figures", "Learner", "MicroBatch", "PassOutputs"],
    "text.loader": ["ModelLoader"],
    "text.method": ["TextMethod"],
    "text.models.distribution": ["Distribution", "Tokens"],
    "text.models.head": ["ModelOutput"],
    "text.models.language_model": ["LanguageModel", "SupportsPredict"],
    "text.models.score_head": ["as_a_trunk", "freeze_language_head", "save_classifier", "stored_score_head"],
    "text.rollout.metrics": ["rollout_metrics", "step_metrics"],
    "text.types": [
        "Completion",
        "Example",
        "Group",
        "LogProbs",
        "Trajectory",
        "sampler_gap",
        "trajectories_of",
    ],
}

__all__ = [
    "RAW",
    "AnyReward",
    "CodeRef",
    "Completion",
    "Context",
    "Count",
    "DataOrder",
    "DataRef",
    "DataSettings",
    "Distribution",
    "EvaluationSettings",
    "Evaluator",
    "Example",
    "ExportTraits",
    "Exported",
    "ExportedModel",
    "Figures",
    "FileRef",
    "Fraction",
    "Generator",
    "Group",
    "InputError",
    "Job",
    "KlCoefficient",
    "LanguageModel",
    "Learner",
    "LoadParts",
    "LogProbs",
    "LogitsHook",
    "MemoryProfile",
    "Method",
    "MicroBatch",
    "ModelLoader",
    "ModelOutput",
    "ModelRef",
    "ModelSettings",
    "Natural",
    "NonNegative",
    "Optimizer",
    "OptimizerSettings",
    "Pair",
    "PairDataset",
    "PairJob",
    "PassOutputs",
    "Positive",
    "PretrainedSource",
    "PromptDataset",
    "PromptJob",
    "Ranks",
    "Record",
    "Renderer",
    "Request",
    "RequestOutput",
    "RlkError",
    "Row",
    "SamplingParams",
    "SamplingSettings",
    "Section",
    "Stateful",
    "StepOutput",
    "SupportsPredict",
    "TextJob",
    "TextMethod",
    "TextModelSettings",
    "Tokens",
    "TrainSettings",
    "Trajectory",
    "as_a_trunk",
    "batch_rows",
    "clipped_surrogate",
    "freeze_language_head",
    "gae",
    "generator",
    "groups_of",
    "ids_to_score",
    "k3",
    "leave_one_out",
    "log_likelihoods",
    "mean",
    "minibatches",
    "read_rows",
    "rollout_metrics",
    "sampler_gap",
    "save_classifier",
    "score_groups",
    "seed_for",
    "setting",
    "sides_of",
    "standardised",
    "step_metrics",
    "stored_score_head",
    "trajectories_of",
    "whole_text",
]

if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        for module, names in _FOR_TRAINING.items():
            if name in names:
                return getattr(importlib.import_module(f"trainer.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
