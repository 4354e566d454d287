from .data.rows import Row as Row, read_rows as read_rows
from .engine.distributed.ranks import Ranks as Ranks
from .engine.method import (
    Context as Context,
    Exported as Exported,
    LoadParts as LoadParts,
    Method as Method,
    Stateful as Stateful,
    StepOutput as StepOutput,
)
from .engine.optimizer import Optimizer as Optimizer
from .engine.randomness import (
    batch_rows as batch_rows,
    generator as generator,
    minibatches as minibatches,
    seed_for as seed_for,
)
from .errors import InputError as InputError, RlkError as RlkError
from .pretrained import PretrainedSource as PretrainedSource
from .rl.maths import (
    KlCoefficient as KlCoefficient,
    clipped_surrogate as clipped_surrogate,
    gae as gae,
    k3 as k3,
    leave_one_out as leave_one_out,
    standardised as standardised,
)
from .runs.records import Record as Record
from .spec.fields import (
    CodeRef as CodeRef,
    Count as Count,
    DataRef as DataRef,
    FileRef as FileRef,
    Fraction as Fraction,
    ModelRef as ModelRef,
    Natural as Natural,
    NonNegative as NonNegative,
    Positive as Positive,
    Section as Section,
    setting as setting,
)
from .spec.job import ExportTraits as ExportTraits, Job as Job
from .spec.sections import (
    ModelSettings as ModelSettings,
    OptimizerSettings as OptimizerSettings,
    TrainSettings as TrainSettings,
)
from .text.config.data import DataSettings as DataSettings
from .text.config.evaluation import EvaluationSettings as EvaluationSettings
from .text.config.job import MemoryProfile as MemoryProfile, PromptJob as PromptJob, TextJob as TextJob
from .text.config.model import TextModelSettings as TextModelSettings
from .text.config.pairs import PairJob as PairJob
from .text.config.prompts import TokenSequence as TokenSequence
from .text.config.sampling import SamplingSettings as SamplingSettings
from .text.config.scores import AnyReward as AnyReward
from .text.data.dataset import PromptDataset as PromptDataset
from .text.data.order import DataOrder as DataOrder
from .text.data.packing import groups_of as groups_of
from .text.data.pairs import Pair as Pair, PairDataset as PairDataset, sides_of as sides_of
from .text.data.rendering import Renderer as Renderer, ids_to_score as ids_to_score, whole_text as whole_text
from .text.eval.evaluator import Evaluator as Evaluator, ExportedModel as ExportedModel
from .text.eval.likelihood import RAW as RAW, log_likelihoods as log_likelihoods, score_groups as score_groups
from .text.generation.generator import (
    Generator as Generator,
    Request as Request,
    SamplingParams as SamplingParams,
)
from .text.generation.simple import LogitsHook as LogitsHook
from .text.learner import (
    Figures as Figures,
    Learner as Learner,
    MicroBatch as MicroBatch,
    PassOutputs as PassOutputs,
)
from .text.loader import ModelLoader as ModelLoader
from .text.method import TextMethod as TextMethod
from .text.models.head import Distribution as Distribution, ModelOutput as ModelOutput, Tokens as Tokens
from .text.models.language_model import LanguageModel as LanguageModel, SupportsPredict as SupportsPredict
from .text.models.score_head import (
    as_a_trunk as as_a_trunk,
    freeze_language_head as freeze_language_head,
    save_classifier as save_classifier,
    stored_score_head as stored_score_head,
)
from .text.rollout.metrics import rollout_metrics as rollout_metrics, step_metrics as step_metrics
from .text.types import (
    Completion as Completion,
    Example as Example,
    Group as Group,
    LogProbs as LogProbs,
    Prompt as Prompt,
    Trajectory as Trajectory,
    by_source as by_source,
    sampler_gap as sampler_gap,
    trajectories_of as trajectories_of,
)
from .usercode.rewards import mean as mean
from .usercode.sandbox import SandboxResult as SandboxResult, run_python as run_python
