"""The job classes that the language-model methods build on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import PrivateAttr, ValidationError, ValidationInfo, field_validator, model_validator

from trainer.data.indexed import mapped
from trainer.data.notices import notify
from trainer.data.rows import Row
from trainer.errors import InputError, require
from trainer.spec import refs
from trainer.spec.cluster import Servers
from trainer.spec.fields import (
    Section,
    setting,
)
from trainer.spec.job import ExportTraits, Job
from trainer.spec.sections import ModelSettings
from trainer.spec.sources import GymData, default_rewards, is_here, source_libraries
from trainer.text.config.agent import Agent, likely_request
from trainer.text.config.data import DataSettings, as_a_users_turn, read_template
from trainer.text.config.evaluation import EvaluationSettings
from trainer.text.config.images import first_with_an_image, refuse_damaged_images
from trainer.text.config.judge import JudgeSettings
from trainer.text.config.mix import WAYS_TO_PLAY, apportion
from trainer.text.config.model import ExportSettings, TextModelSettings
from trainer.text.config.prompts import TokenSequence, check_prompts
from trainer.text.config.sampling import SamplingSettings
from trainer.text.config.scores import AnyMetric, AnyReward
from trainer.text.config.tools import (
    Environments,
    ToolEntry,
    ToolUseSettings,
    check_sources,
    environment_name,
    is_single,
    libraries_of,
    with_a_prompt,
)
from trainer.usercode.settings import RewardSettings, ScoreSettings, by_unique_names

if TYPE_CHECKING:
    from trainer.text.data.rendering import Renderer

# What an evaluation reports without being asked.
TAKEN_NAMES = {"step", "split", "loss", "reward", "reward_std", "unscored"}
TAKEN_NAMES |= {"completion_length", "truncated", "prompts_truncated"}


@dataclass(frozen=True)
class MemoryProfile:
    """What a method keeps in memory and computes in a step, for the planner."""

    trained: int = 1  # models with an optimiser
    delayed: int = 0  # fp32 copies that decode beside the policy
    reference: bool = False
    vectors: int = 0  # as long as the trained weights
    q_heads: int = 0
    head_width: int | None = None
    activations: int = 1  # in multiples of one model's pass
    samples: bool = False  # whether a step decodes
    siblings: int = 1  # the group size: completions for each prompt
    teacher: ModelSettings | None = None  # a further frozen model, which scores every token
    epochs: int = 1  # passes over a step's sequences


class TextJob(Job):
    """A job whose model completes prompts."""

    # Whether the prompt "" means "write a whole text"; otherwise it is taken for a mistake.
    empty_prompts: ClassVar[bool] = False
    # Whether there is something to train with the whole language model frozen.
    has_own_heads: ClassVar[bool] = False
    may_shard: ClassVar[bool] = True
    # Whether the policy moves by forward-mode derivatives and not by a loss, as in TRPO. Those pass through
    # no fused kernel, recomputed block or 4-bit layer, and leave no loss to add a router's to.
    uses_forward_ad: ClassVar[bool] = False
    # Whether the method changes the logits while it decodes, which only the simple engine allows.
    needs_logits_hooks: ClassVar[bool] = False
    # Whether the method trains on the tokens of an `action_mask` alone, as rollouts with tools need.
    may_use_tools: ClassVar[bool] = False
    # Whether it trains on `sequences_of` its rollouts, of which an agent may give several or none.
    may_use_agents: ClassVar[bool] = False
    # Whether it takes its training rows from `PromptDataset.batch` or `PairDataset`, or from each source.
    may_mix: ClassVar[bool] = False
    # Whether its step calls `sample_ahead`, and updates the weights through the learner every time.
    may_lag: ClassVar[bool] = False
    # Whether it keeps its token ids as they are in all that it gives a model, since those carry the images.
    may_read_images: ClassVar[bool] = False
    has_planner: ClassVar[bool] = True
    earlier_defaults: ClassVar[dict[str, Any]] = {
        "model.counts_blocks": False,
        "model.freeze_towers": False,
        "model.images": False,
        "model.kernels": "torch",
        "model.lora_experts": False,
        "model.resize_embeddings": False,
        "model.router_aux_loss_coef": 0.0,
        "sampling.draft_tokens": 0,
        "sampling.engine": "simple",
        "sampling.routing_replay": False,
        "sampling.vllm.colocate": False,
        "train.context_parallel": 1,
        "train.expert_parallel": 1,
        "train.shard_size": "all",
    }

    model: TextModelSettings
    data: DataSettings = setting(..., "The data to train and evaluate on.")
    tools: list[ToolEntry] = setting(
        [],
        "What the model may call: a function as `file.py:name`, the sandboxed interpreter `python`, or an "
        "MCP server as `{mcp: COMMAND or URL}`.",
    )
    environment: Environments | None = setting(
        None,
        "A class whose methods are tools, as `file.py:name`, with an instance for each rollout; or several "
        "by name, of which a row's column `environment` chooses one. An OpenEnv server is `{openenv: URL}`.",
    )
    tool_use: ToolUseSettings = setting(ToolUseSettings(), "How tools and environments are run.")
    agent: Agent = setting(
        None,
        "Your own program that plays each rollout through OpenAI's or Anthropic's API, as `file.py:name`.",
    )
    rewards: list[AnyReward] = setting([], "The scores whose weighted sum is a completion's reward.")
    metrics: list[AnyMetric] = setting([], "Further scores that evaluation reports.")
    sampling: SamplingSettings = setting(SamplingSettings(), "How completions are sampled.")
    evaluation: EvaluationSettings = setting(EvaluationSettings(), "How evaluation and prediction decode.")
    export: ExportSettings = setting(ExportSettings(), "How the trained model is stored.")

    # If this is one of a mixture's `sources`: its name, its rows in a step, and where its tools are set.
    _source: tuple[str, int, str] | None = PrivateAttr(None)

    @model_validator(mode="before")
    @classmethod
    def _others_may_bring_tasks_and_rewards(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(data := given.get("data"), dict) and data.get("mix"):
            return {"rewards": []} | given | {"data": {"train": None} | data}
        given = default_rewards(given.get("data")) | given if isinstance(given, dict) else given
        if isinstance(given, dict) and given.get("agent") and cls._declares("agent"):  # it may bring rewards
            return {"rewards": []} | given
        if not (isinstance(given, dict) and given.get("environment") and cls._declares("environment")):
            return given
        data = given.get("data") or {}
        return {"rewards": []} | given | {"data": {"train": None} | data if isinstance(data, dict) else data}

    @classmethod
    def takes_model_setting(cls, name: str, value: Any) -> bool:
        is_possible = {
            "weights": False,  # a later stage always has pretrained ones
            "trainable_layers": value != 0 or cls.has_own_heads,
            "gradient_checkpointing": not cls.uses_forward_ad,
            "quantization": not cls.uses_forward_ad,
        }
        return is_possible.get(name, True) and super().takes_model_setting(name, value)

    @classmethod
    def _declares(cls, name: str) -> bool:
        """Say whether a setting is this class's, and not one that a plug-in has under the same name."""
        return cls.model_fields[name].annotation == TextJob.model_fields[name].annotation

    @field_validator("metrics")
    @classmethod
    def _each_has_its_own_name(cls, metrics: list[ScoreSettings]) -> list[ScoreSettings]:
        taken = set(TAKEN_NAMES)
        for metric in metrics:
            name = metric.name or metric.default_name()
            if name in taken:
                raise ValueError(f"two figures would be called '{name}'; give this metric another `name`")
            if isinstance(metric, RewardSettings) and metric.weight != 1:
                raise ValueError(f"'{name}' has a weight, which only a reward takes")
            if isinstance(metric, JudgeSettings) and metric.mode == "rank":
                raise ValueError(f"'{name}' ranks, so its mean would always be 0.5; use mode: score")
            taken.add(name)
        return metrics

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if any(each.passes_its_model_on for each in self.stages()[:-1]) and self.model.weights == "random":
            raise ValueError("model.weights: random would discard what `first` trained; set it under `first`")
        if self.model.trainable_layers == 0 and not self.has_own_heads:
            raise ValueError("model.trainable_layers: 0 leaves nothing to train")
        if self.model.gradient_checkpointing is True and self.uses_forward_ad:
            raise ValueError(f"model.gradient_checkpointing: the method {self.method} needs its activations")
        if self.model.quantization and self.uses_forward_ad:
            raise ValueError(
                f"model.quantization: the method {self.method} cannot differentiate 4-bit layers"
            )
        if self.model.quantization and self.train.sharding == "fsdp":
            raise ValueError("model.quantization: 4-bit weights are not sharded; set train.sharding to none")
        if self.model.quantization and self.sampling.engine == "paged":
            raise ValueError("sampling.engine: a 4-bit model needs the simple engine")
        if self.sampling.engine in ("paged", "vllm") and self.needs_logits_hooks:
            raise ValueError(
                f"sampling.engine: the method {self.method} changes the logits while it decodes, "
                "which needs the simple engine"
            )
        if self.sampling.engine in ("paged", "vllm") and self.evaluation.beams > 1:
            raise ValueError(
                "sampling.engine: evaluation.beams needs the simple engine; "
                "with `auto`, only evaluation takes that"
            )
        if self.sampling.engine == "vllm" and self.train.exact:
            raise ValueError(
                "train.exact: a vLLM server batches requests as they arrive, and rlk cannot prove that this "
                "changes no bit; set sampling.engine to auto"
            )
        if (self.model.images is True or self.model.processor) and not self.may_read_images:
            raise ValueError(f"model.images: the method {self.method} trains on text alone")
        if self.sampling.lag and not self.may_lag:
            raise ValueError(
                f"sampling.lag: the method {self.method} needs rollouts from its present weights"
            )
        if self.sampling.round_tokens and self.agent and self.agent.max_concurrent:
            raise ValueError(
                "agent.max_concurrent: with sampling.round_tokens, all agents that have begun run at once"
            )
        if self.sampling.overlaps and self.uses_tools and not self.tool_use.threads:
            raise ValueError("sampling.lag: tools then run beside training, so they need tool_use.threads")
        if self.sampling.engine == "vllm" and not (self.load().samples or self.generates_in_evaluation()):
            raise ValueError("sampling.engine: this job generates nothing, so vLLM's GPUs would stand idle")
        least, most = self.evaluation.lengths(self.sampling)
        if least and self.sampling.ignore_eos:
            raise ValueError("evaluation.min_new_tokens has no effect with sampling.ignore_eos")
        if least > most:
            raise ValueError(
                f"evaluation would write at least {least} tokens and at most {most}; "
                "set evaluation.min_new_tokens and evaluation.max_new_tokens"
            )
        return self

    @model_validator(mode="after")
    def _each_source_is_a_job(self) -> Self:
        if self.data.curriculum and not (self.load().siblings > 1 and getattr(self, "needs_rewards", False)):
            raise ValueError(
                f"data.curriculum: compares the rewards within a group, which the method {self.method} lacks"
            )
        if not (mix := self.data.mix):
            return self
        if not self.may_mix:
            raise ValueError(
                f"data.mix: the method {self.method} trains on one source; list its files in train"
            )
        for name, job in self.sources().items():
            if not job.rows_in_a_step:
                least = math.ceil(sum(each.share for each in mix.values()) / mix[str(name)].share)
                raise ValueError(
                    f"data.mix.{name}.share: is too small for one of a step's {self.train.batch_size} rows; "
                    f"raise it, or raise train.batch_size to {least}"
                )
            try:
                type(self).model_validate(_given(job) | {"data": _given(job.data)})
            except ValidationError as error:
                fault = error.errors()[0]
                cause = ": ".join([*map(str, fault["loc"]), fault["msg"].removeprefix("Value error, ")])
                raise ValueError(f"data.mix.{name}: {cause}") from None
        unused = ["rewards"] * all(each.rewards is not None for each in mix.values())
        unused += WAYS_TO_PLAY * all(each.plays_its_own_way for each in mix.values())
        if name := next((each for each in unused if getattr(self, each)), None):
            raise ValueError(f"{name}: has no effect, since each source of data.mix has its own")
        return self

    def sources(self) -> dict[str | None, Self]:
        """Return each source of a mixture as a job of its own, by name; or else this job, under None."""
        shares = {name: each.share for name, each in self.data.mix.items()}
        found: dict[str | None, Self] = {}
        for name, count in apportion(self.train.batch_size, shares).items():
            own, changes = self.data.mix[name], dict[str, Any](data=self.data.of_source(name))
            if own.rewards is not None:
                changes["rewards"] = own.rewards
            if own.plays_its_own_way:
                changes |= {"tools": own.tools or [], "environment": own.environment, "agent": own.agent}
            found[name] = job = self.model_copy(update=changes)
            job._source = name, count, f"data.mix.{name}." * own.plays_its_own_way
        return found or {None: self}

    def source_of(self, split: str) -> tuple[Self, str]:
        """Return the source that a split such as `val.maths` belongs to, and the split's name in that."""
        own, _, name = split.partition(".")
        return (self.sources()[name], own) if name in self.data.mix else (self, split)

    @property
    def source_name(self) -> str | None:
        """Its name, if it is a source of a mixture."""
        return self._source[0] if self._source else None

    @property
    def rows_in_a_step(self) -> int:
        """How many rows it gives to each step: its share, if it is a source of a mixture."""
        return self._source[1] if self._source else self.train.batch_size

    @property
    def prefix_of_tools(self) -> str:
        """What precedes `tools` and `environment` in the dotted names that the user gave them."""
        return self._source[2] if self._source else ""

    @model_validator(mode="after")
    def _a_sample_can_pass(self) -> Self:
        if self.data.mix or self.evaluation.samples == 1 or self.has_environment or self.has_agent:
            return self
        if not self.rewards:
            raise ValueError("evaluation.samples: pass@k needs `rewards`, which say whether a sample passes")
        if self.evaluation.named_pass_reward:  # `auto` is judged with the data, so that stored locks open
            try:
                self._check_pass_reward()
            except InputError as error:
                raise ValueError(str(error)) from None
        return self

    def _check_pass_reward(self) -> None:
        named = by_unique_names(self.rewards)
        self.evaluation.check_pass_reward({name: each.weight for name, each in named.items()})

    @model_validator(mode="after")
    def _tools_can_be_used(self) -> Self:
        for name in ("tools", "environment"):
            if getattr(self, name) and self._declares(name) and not self.may_use_tools:
                raise ValueError(f"{name}: the method {self.method} cannot train on several turns")
        if self.agent and self._declares("agent") and not self.may_use_agents:
            raise ValueError(f"agent: the method {self.method} cannot train an agent")
        if self.has_agent and self.uses_tools:
            raise ValueError(
                "agent: an agent runs its own tools, so the job takes no `tools` or `environment`"
            )
        if self.has_agent and (
            found := [each.type for each in self.metrics if each.type in ("kl", "perplexity")]
        ):
            raise ValueError(
                f"metrics: {found[0]} scores one sequence for a row, and an agent may write several"
            )
        if self.data.train is None and not self.data.mix:
            if not (self.uses_tools and is_single(self.environment) and self.load().samples):
                raise ValueError("data.train: is required, unless a single `environment` makes the tasks")
            if (
                self.train.epochs
                or isinstance(self.data.val, float)
                or self.data.weighted_by
                or self.data.curriculum
            ):
                raise ValueError(
                    "data.train: without it, train.epochs, data.weighted_by, data.curriculum and a share as "
                    "data.val have no rows to count"
                )
        if self.environment == {} and self._declares("environment"):
            raise ValueError("environment: names no environment")
        if self.has_turns and (self.sampling.min_new_tokens or self.evaluation.min_new_tokens):
            raise ValueError("min_new_tokens would keep a turn from ending after its tool call; set it to 0")
        if self.has_turns and self.sampling.ignore_eos:
            raise ValueError("sampling.ignore_eos would keep a turn from ending after its tool call")
        if self.has_turns and self.evaluation.beams > 1:
            raise ValueError("evaluation.beams: beam search cannot call tools")
        return self

    @property
    def uses_tools(self) -> bool:
        """Whether rlk's own loop of tools plays the rollouts."""
        return self.may_use_tools and bool(self.tools or self.environment) and not self.data.mix

    @property
    def has_agent(self) -> bool:
        """Whether a user's agent plays the rollouts."""
        return self.may_use_agents and bool(self.agent) and not self.data.mix

    @property
    def has_turns(self) -> bool:
        """Whether a rollout may have several turns."""
        return any(each.uses_tools or each.has_agent for each in self.sources().values())

    def splits(self) -> list[str]:
        """Return the names of the job's splits. `train` is one even where an environment makes its tasks."""
        return list(dict.fromkeys(["train", *self.data.splits()]))

    def load(self) -> MemoryProfile:
        """Return what the method keeps in memory, for the estimate of its memory use."""
        return MemoryProfile(reference=self.evaluates_against_its_start())

    def own_servers(self, gpus: int) -> Servers:
        sampling, settings = self.sampling, self.sampling.vllm
        if sampling.engine != "vllm" or sampling.url or sampling.colocates(on_gpus=gpus > 0):
            return Servers()
        count = None if settings.servers == "auto" else settings.servers
        return Servers.within(gpus, count, 1 if settings.gpus == "auto" else settings.gpus)

    def inputs_to_evaluate(self, split: str) -> tuple[str, ...]:
        if self.data.mix and "." not in split:
            return tuple(key for name in self.data.mix for key in self.inputs_to_evaluate(f"{split}.{name}"))
        job, read = self.source_of(split)
        read = "train" if read == "val" and isinstance(job.data.val, float) else read
        own = ["data.loader", "data.chat", "data.image_folder", "metrics", *WAYS_TO_PLAY]
        own += [f"data.mix.{name}.{key}" for name in self.data.mix for key in WAYS_TO_PLAY]
        own += [f"data.mix.{job.source_name}.{key}" for key in (read, "rewards", "loader") if self.data.mix]
        return (*super().inputs_to_evaluate(read), *own)

    def eval_splits(self) -> list[str]:
        return [split for split in self.data.splits() if split != "train"]

    def generates_in_evaluation(self) -> bool:
        """Return whether there is held-out data whose prompts evaluation completes."""
        return bool(self.eval_splits())

    def read_split(self, split: str) -> Sequence[Row]:
        """Read a split's rows, and check their prompts and what the scores need of them."""
        if split == "train" and self.data.train is None:
            rows: Sequence[Row] = [Row({}, f"task {n + 1}") for n in range(self.rows_in_a_step)]
        else:
            rows = self.data.read(
                split, "prompt", has_environment=self.has_environment, has_agent=self.has_agent
            )
        rows = mapped(rows, self.for_tools) if self.uses_tools else rows
        check_prompts(map(likely_request, rows) if self.has_agent else rows)  # an agent gets its row as it is
        return self.check_scorable(split, rows)

    def new_tokens(self, split: str) -> int:
        """Return the most tokens of a completion in a split, for which its prompts must leave room."""
        return self.sampling.max_new_tokens if split == "train" else self.evaluation.lengths(self.sampling)[1]

    def encode_answers(self, renderer: "Renderer", row: Row) -> list[TokenSequence] | str:
        """Return the sequences in which the method learns a row's given answers, or why it skips the row.

        `rlk check` calls this too, so it must not need torch. A method without given answers has none.
        """
        return []

    @property
    def has_environment(self) -> bool:
        """Whether the job's rollouts are played in an environment."""
        return bool(self.uses_tools and self.environment)

    def for_tools(self, row: Row) -> Row:
        """Return a row as a rollout with tools starts from it: a chat, in one of the environments."""
        environment_name(self.environment, row)
        return as_a_users_turn(with_a_prompt(row) if self.environment else row)

    def check_scorable(self, split: str, rows: Sequence[Row]) -> Sequence[Row]:
        """Return the rows, or raise if one lacks what a reward, a metric or `data.weighted_by` needs."""
        if split != "train" and self.evaluation.samples > 1 and not self.evaluation.named_pass_reward:
            self._check_pass_reward()
        scores = self.rewards if split == "train" else [*self.rewards, *self.metrics]
        demanding = [score for score in scores if score.reads_columns()]
        for row in rows if demanding else ():  # a pass over an indexed file takes a while
            for score in demanding:
                score.check(row)
        if split == "train":
            self.data.weights(rows)
        return rows

    def read_data(self) -> dict[str, Sequence[Row]]:
        if self.data.mix:
            read = ((name, *each) for name, job in self.sources().items() for each in job.read_data().items())
            return {f"{split}.{name}": rows for name, split, rows in read}
        if not self.requirements:  # those are installed later, and may bring the libraries
            self.require_libraries()
        if self.data.chat and self.data.chat.template and (file := refs.local_path(self.data.chat.template)):
            read_template(file)
        if self.uses_tools:
            check_sources(self.tools, self.environment)
        elif self.has_agent and self.agent:
            self.agent.check_source()
            if self.tool_use != ToolUseSettings():
                notify("tool_use has no effect on an agent, which runs its own tools")
        elif not self._source and (
            self.tool_use != ToolUseSettings() or self.sampling.max_turns != SamplingSettings().max_turns
        ):
            notify("tool_use and sampling.max_turns have no effect without `tools` or an `environment`")
        if isinstance(self.data.train, GymData) and "reasoning_gym" not in (
            each.type for each in self.rewards
        ):
            notify(
                f"{self.data.train}: its own reward is not used, since `rewards` does not list reasoning_gym"
            )
        if self.data.loader:
            return {}  # it is the user's code, which only training runs
        splits = self.data.splits().items()
        data = {
            split: self.read_split(split) for split, file in splits if is_here([file, self.data.image_folder])
        }
        if row := next(filter(None, map(first_with_an_image, data.values())), None):
            self._check_images(row)
            for rows in data.values():
                refuse_damaged_images(rows)
        elif self.data.image_folder and data:
            notify("data.image_folder has no effect, since no row has an image")
        return data

    def _check_images(self, row: Row) -> None:
        """Raise if the job cannot take a row with an image, and say which of its scores do not see one."""
        if not self.may_read_images:
            raise row.error(f"has an image, but the method {self.method} trains on text alone")
        for kind in {each.type for each in (*self.rewards, *self.metrics)} & {"classifier", "judge"}:
            notify(f"the score '{kind}' reads the text of a chat, and not its images")

    def export_traits(self) -> ExportTraits:
        return ExportTraits(scoring_needs_base=self.evaluates_against_its_start())

    def evaluates_against_its_start(self) -> bool:
        """Return whether a metric compares the model with the one that training started from."""
        return any(
            each.type == "kl" or (each.type == "perplexity" and each.of == "completions")
            for each in self.metrics
        )

    def libraries(self) -> tuple[str, ...]:
        """Return the optional distributions that the job's results depend on, for `Method.libraries`."""
        if self.data.mix:
            return tuple(sorted({each for job in self.sources().values() for each in job.libraries()}))
        used = {score.library[1] for score in (*self.rewards, *self.metrics) if score.library}
        used |= source_libraries(self.data)
        used |= {"peft"} if self.model.lora or self.model.base else set()
        used |= {"bitsandbytes"} if self.model.quantization else set()
        used |= libraries_of(self.tools, self.environment) if self.uses_tools else set()
        return tuple(sorted(used | {"nltk"} if "rouge-score" in used else used))  # nltk stems for ROUGE

    def require_libraries(self) -> None:
        """Raise if a library that the model, a reward or a metric needs is not installed."""
        if self.model.quantization:
            require("bitsandbytes", "quantization", "model.quantization")
        for score in (*self.rewards, *self.metrics):
            if score.library:
                require(score.library[0], score.library_extra, f"the score '{score.type}'")


def _given(section: Section) -> dict[str, Any]:
    return {name: getattr(section, name) for name in section.model_fields_set}


class PromptJob(TextJob):
    """A job that is rewarded for its completions."""

    # Whether there is nothing to learn from without a reward.
    needs_rewards: ClassVar[bool] = True
    may_mix: ClassVar[bool] = True

    rewards: list[AnyReward]

    @field_validator("rewards")
    @classmethod
    def _something_scores(cls, rewards: list[AnyReward], known: ValidationInfo) -> list[AnyReward]:
        has_others = known.data.get("environment", True) or known.data.get("agent", True)
        has_others = has_others or getattr(known.data.get("data"), "mix", True)
        if cls.needs_rewards and not rewards and not has_others:
            raise ValueError("needs at least 1 entry, unless an `environment` has a `get_reward`")
        return rewards
