"""Load a job's models, all to compute in the same way, and start the engine that generates with them."""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trainer.engine import randomness
from trainer.engine.distributed.context_parallel import ContextGroup
from trainer.engine.method import Context
from trainer.errors import InputError, first_line
from trainer.pretrained import PretrainedSource
from trainer.text.config.job import TextJob
from trainer.text.config.parallel import degrees_of, parallel_obstacle
from trainer.text.data.dataset import PromptDataset
from trainer.text.generation.generator import Generator, SamplingParams
from trainer.text.generation.selection import choose_kernels, choose_kernels_for_other, start_engine
from trainer.text.generation.simple import LogitsHook, SimpleGenerator
from trainer.text.kernels.types import Attention, LayerAttentionConfig
from trainer.text.memory.architecture import Architecture
from trainer.text.memory.sizing import with_settings
from trainer.text.models.export import Exporter
from trainer.text.models.head import Distribution, is_separable
from trainer.text.models.language_model import Execution, ImageTrial, LanguageModel, Policy, SupportsPredict
from trainer.text.models.layout import pack
from trainer.text.models.parallel import why_experts_stay_whole, why_passes_stay_whole
from trainer.text.models.parts import grow_embeddings, is_multimodal, tokens_without_embeddings
from trainer.text.models.routing import EXPERTS_IMPLEMENTATION, mixtures_of
from trainer.text.models.stored import MustLoadWholeError, StoredWeights
from trainer.text.models.trainable import ModelToExport, TrainableModel
from trainer.text.models.vision import ImageEncoder
from trainer.text.planning import RunPlanner
from trainer.text.types import Group, Prompt

ANY_LENGTH = 2**20
_CPU = torch.device("cpu")
_GROUPS = [Group(Prompt([1, 2, 3]), [[3, 1], [2, 3]]), Group(Prompt([2]), [[1, 1], [3, 2]])]


class ModelLoader:
    """This loads a job's models. The first is tried on the fast path, and the result holds for all.

    `job` is the job with the planner's choices in place of `auto`. `sampling` and `evaluation` are the
    parameters with which training and evaluation generate, and `distribution` scores tokens as training draws
    them.
    """

    def __init__(
        self,
        job: TextJob,
        context: Context,
        dataset: PromptDataset,
        longest: int = 0,
        start: PretrainedSource | None = None,
        *,
        trains: bool = True,
    ) -> None:
        """`longest` is the length of the method's own sequences, if it has any besides the data set's.

        `start` is the model that training started from, where that is not the data set's `source`.
        Unless it `trains`, the plan is for one model that only generates.
        """
        self._context, self.dataset = context, dataset
        self._start = start or dataset.source
        self.longest = max(longest, dataset.longest) or ANY_LENGTH
        config = dataset.source.config().to_dict()
        job = with_settings(job, {"model.images": True}) if dataset.renderer.images else job
        self._planner = RunPlanner(job, context, config, max(longest, dataset.longest), trains=trains)
        self.job = self._planner.job
        if trains:
            _divide_the_ranks(self.job, context, Architecture.of(config))
        self.sampling = SamplingParams.of(dataset.renderer, job.sampling)
        self.evaluation = SamplingParams.of(dataset.renderer, job.sampling, job.evaluation)
        self.distribution = Distribution.of(self.sampling.processor)
        samples, splits = "train" in dataset.examples, set(dataset.examples)
        evaluates = splits != {"train"} and self.evaluation.beams == 1  # with no split at all, it predicts
        self._params_in_use = [self.sampling] * (samples or not evaluates) + [self.evaluation] * evaluates
        self._execution: Execution | None = None
        self._reference: SupportsPredict | None = None
        self.engine: Generator | None = None  # unless that is the simple one, which is made for each use
        self._say_once = cache(context.say)

    def load_policy(
        self, prepare: Callable[[Any], None] | None = None, *, to_export: bool = False
    ) -> TrainableModel:
        """Return a new copy of the model to train. `prepare` may freeze parts of it first.

        A model that is only `to_export` a checkpoint cannot compute, since it may not read any weights yet.
        """
        job, source = self.job, self.dataset.source
        master, stored, has_new_tokens = self._load(source, by_blocks=to_export)
        if len(lineage := source.lineage()) > 1:
            self._say_once(f"starting from {lineage[-1].name} with the adapter {source.name} merged into it")
        if is_multimodal(source.config()) and job.model.freeze_towers:
            self._say_once(f"training the text side of {source.name}; its other parts stay as they are")
        exporter = Exporter(job.export, source, self._context.say)
        options: dict[str, Any] = {"prepare": prepare, "exporter": exporter, "has_new_tokens": has_new_tokens}
        options["images"] = self._encoder()
        if to_export and stored and not job.model.quantization:
            return ModelToExport(master, job.model, stored, **options)
        return TrainableModel(master, self._execution_of(master), job.model, stored=stored, **options)

    def load_frozen(
        self,
        source: PretrainedSource | None = None,
        *,
        quantized: bool = False,
        images: ImageEncoder | None = None,
    ) -> LanguageModel:
        """Return a new copy of the model, or of another `source` like it, that is never trained.

        `images` is the encoder of another copy, if that has the same tower.
        """
        master, stored, _ = self._load(source or self.dataset.source)
        return LanguageModel.frozen(
            master, self._execution_of(master), stored, quantized=quantized, images=images or self._encoder()
        )

    def load_other(self, source: PretrainedSource) -> LanguageModel:
        """Return a frozen model of any architecture, which takes the fast path if it passes the trial."""
        images = self._encoder(source)
        master, stored, _ = self._load(source)
        execution, is_seq2seq = self._execution_of(master), master.config.is_encoder_decoder
        tried = _tried_on_an_image(master, images, source.name)
        if execution.shares_prefix:
            reason = (
                "it has an encoder"
                if is_seq2seq
                else packed_attention_unsupported(master, self._reach, tried)
            )
            if reason:
                tell = self._context.say if is_seq2seq else self._context.fall_back
                tell(f"taking the slower plain path for {source.name}: {reason}")
            execution = dataclasses.replace(
                execution, shares_prefix=not self._context.ranks.any(bool(reason))
            )
        if group := execution.context_group:
            if reason := why_passes_stay_whole(master, group.size, packed=execution.shares_prefix):
                self._context.fall_back(f"each rank runs the whole of {source.name}'s passes: {reason}")
            execution = dataclasses.replace(execution, context_group=None if reason else group)
        if execution.kernels != "torch":  # they were tried at the policy's shapes alone
            kernels = choose_kernels_for_other(
                self._kernels, self.job, self._context, master.config, self._params_in_use, source.name
            )
            execution = dataclasses.replace(execution, kernels=kernels.name, plain_kernels=kernels.plain)
        return LanguageModel.frozen(master, execution, stored, images=images)

    def reference(self, policy: object = None) -> SupportsPredict:
        """Return the model that training started from, loaded at most once.

        If `policy` has LoRA adapters, that is the policy with them switched off.
        """
        if self._reference is None:
            without_adapters = policy.as_it_started() if isinstance(policy, TrainableModel) else None
            quantized = bool(self.job.model.quantization)
            images = policy.images if isinstance(policy, TrainableModel) and not policy.trains_tower else None
            self._reference = without_adapters or self.load_frozen(
                self._start, quantized=quantized, images=images
            )
        return self._reference

    def start_engine(self, policy: LanguageModel) -> None:
        """Settle `sampling.engine` for the model that generates, and build that `engine`."""
        settings = (self.dataset, self._kernels, self._params_in_use, self.longest)
        self.engine, self._served = start_engine(self.job, self._context, policy, *settings), policy
        policy.replays_routes = self.sampling.records_routes

    def generator(self, policy: Policy | LogitsHook, params: SamplingParams | None = None) -> Generator:
        """Return the engine for a policy, or for a hook on one. Hooks and beams take the simple engine."""
        if self.engine and policy is self._served and (params or self.sampling).beams == 1:
            return self.engine
        if self.engine and self._context.settled["sampling.engine"] == self.job.sampling.engine:
            raise InputError(f"sampling.engine: the method {self.job.method} needs the simple engine")
        size, positions = self._planner.closed_batch_size, self.dataset.renderer.positions
        return SimpleGenerator(policy, size, positions, lambda: self._context.stop_requested())

    def micro_batch_size(self, policy: LanguageModel, longest: int) -> int:
        """Return the most sequences of `longest` tokens that are of use in one pass and, by estimate, fit."""
        return self._planner.micro_batch_size(longest)

    @property
    def _reach(self) -> int:
        """The most tokens that a model must be able to attend over."""
        return ANY_LENGTH if self.dataset.has_unmeasured_rows else self.longest

    def _encoder(self, other: PretrainedSource | None = None) -> ImageEncoder | None:
        """Return a new encoder if the job has images: for its model, or an `other` that reads its ids."""
        if not (own := self.dataset.renderer.images) or other is None:
            return ImageEncoder(own) if own else None
        theirs = type(own)(other, self.dataset.renderer.tokenizer, self.job.model.processor)
        if theirs.between("", own.probe, "") != own.between("", own.probe, ""):
            raise InputError(
                f"{other.name} gives an image other tokens than {self.dataset.source.name} does; take a "
                "model of the same family"
            )
        return ImageEncoder(theirs)

    def _load(
        self, source: PretrainedSource, *, by_blocks: bool = False
    ) -> tuple[Any, StoredWeights | None, bool]:
        """Return an fp32 model, its weights if it has only stand-ins yet, and whether its embeddings grew."""
        context, settings, stored = self._context, self.job.model, None
        source = dataclasses.replace(source, with_towers=True) if self.dataset.renderer.images else source
        # A CPU that computes in fp32 keeps all that it reads, just as it is.
        keeps_all = context.device.type == "cpu" and context.dtype == torch.float32
        with torch.random.fork_rng(devices=[]):  # random weights are the same in every copy
            torch.default_generator.manual_seed(randomness.seed_for(self.job.seed, "weights"))
            try:
                if by_blocks or context.shards or settings.quantization or not keeps_all:
                    if settings.lora and settings.lora.variant == "dora":
                        raise MustLoadWholeError("DoRA starts from the norms of its weights")
                    stored = StoredWeights(source)
                master = stored.structure(context.device) if stored else source.language_model(context.device)
            except MustLoadWholeError as reason:
                if context.ranks.world_size > 1 and not source.random_weights:
                    self._say_once(f"each rank loads all of {source.name} into the host's memory: {reason}")
                # One that is to be sharded stays on the CPU, so it need never fit on a GPU.
                stored, master = None, source.language_model(_CPU if context.shards else context.device)
            if mixtures_of(master):
                master.set_experts_implementation(EXPERTS_IMPLEMENTATION)
                context.settled["model.experts_implementation"] = EXPERTS_IMPLEMENTATION
            return master, stored, self._fit_to_tokenizer(master, source)

    def _fit_to_tokenizer(self, master: Any, source: PretrainedSource) -> bool:
        tokenizer, resizes = self.dataset.renderer.tokenizer, self.job.model.resize_embeddings
        if not (new := tokens_without_embeddings(master, tokenizer, placeholders=resizes is True)):
            return False
        problem = (
            f"{source.name} has no embeddings for {len(new)} of the tokenizer's tokens, such as {new[0]}"
        )
        if resizes:
            grow_embeddings(master, tokenizer)
            self._say_once(f"{problem}; they start as the mean embedding")
        else:
            self._say_once(f"warning: {problem}; a row that holds one needs model.resize_embeddings")
        return bool(resizes)

    def _execution_of(self, master: Any) -> Execution:
        if self._execution is None:
            job, context, dataset = self.job, self._context, self.dataset
            shares = job.sampling.share_prefix and not master.config.is_encoder_decoder
            tried = _tried_on_an_image(master, self._encoder(), dataset.source.name)
            if shares and (reason := packed_attention_unsupported(master, self._reach, tried)):
                context.fall_back(f"taking the slower plain path for {dataset.source.name}: {reason}")
                shares = False
            shares = context.settled["sampling.share_prefix"] = not context.ranks.any(not shares)
            _require_a_split(master, context, dataset.source.name, packed=shares)
            self._kernels = choose_kernels(job, context, master.config, self._params_in_use)
            self._execution = Execution(
                context.dtype,
                shares,
                shards=context.shards,
                kernels=self._kernels.name if not job.uses_forward_ad else "torch",
                plain_kernels=self._kernels.plain,
                context_group=context.context_group,
            )
        return self._execution


def _divide_the_ranks(job: TextJob, context: Context, model: Architecture | None) -> None:
    """Give the context the job's context and expert parallelism, or raise if the degrees cannot work."""
    (passes, experts), ranks, shards = degrees_of(job), context.ranks, context.shards
    shard_size = shards.size if shards else 1
    if obstacle := parallel_obstacle(job, model, passes, experts, ranks.world_size, shard_size):
        raise InputError(obstacle)
    if passes > 1 and not context.context_group:
        context.context_group = ContextGroup(ranks, passes)
        context.say(f"sharing the tokens of each pass among {passes} ranks")
    if experts > 1 and shards and not shards.expert_mesh:
        shards.split_experts(experts)
        context.say(f"splitting the experts among {experts} ranks")


def _require_a_split(master: Any, context: Context, name: str, *, packed: bool) -> None:
    """Raise if a model cannot be split as the job asks, for a reason that its config.json does not show."""
    group, mesh = context.context_group, context.shards.expert_mesh if context.shards else None
    if group and (reason := why_passes_stay_whole(master, group.size, packed=packed)):
        raise InputError(f"train.context_parallel: {name} cannot take it, as {reason}; set it to 1")
    if mesh and (reason := why_experts_stay_whole(master, mesh["expert"].size())):
        raise InputError(f"train.expert_parallel: {name} cannot take it, as {reason}; set it to 1")


def _tried_on_an_image(master: Any, images: ImageEncoder | None, name: str) -> ImageTrial | None:
    """Return the trial of an fp32 model that is to read images, or raise if even the plain path fails it."""
    if images is None:
        return None
    try:
        trial = ImageTrial(master, images.processor)
        cause = (
            None
            if trial.passes(Execution())
            else "its output differs from that of transformers' own forward pass"
        )
    except InputError:
        raise
    except Exception as error:  # a model's own code can raise anything
        cause = first_line(error)
    if cause:
        raise InputError(f"rlk cannot give {name} images: {cause}")
    return trial


def packed_attention_unsupported(master: Any, longest: int, images: ImageTrial | None = None) -> str | None:
    """Return why this fp32 model cannot use packed attention for up to `longest` tokens, or None."""
    config = master.config.get_text_config()
    layers = getattr(config, "layer_types", None) or ()
    if (model := Architecture.of(config.to_dict())) and (reason := model.plain_path_reason(longest)):
        return reason
    # transformers says so of any hybrid, for its recurrent layers.
    if not (master.is_backend_compatible() or (model and model.has_gated_delta_layers)):
        return "its attention cannot be replaced"
    if not is_separable(master):
        return "its head alone gives other logits than the model does"
    try:
        shared = LanguageModel(master, Execution(shares_prefix=True))
        agrees, windows = _agrees(shared, LanguageModel(master, Execution())), _windows_of(shared)
        if images and not images.passes(Execution(shares_prefix=True)):
            return "it reads an image otherwise in a packed row, as it does if the image sees itself whole"
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, KeyError) as error:
        return f"its attention cannot be replaced ({type(error).__name__})"
    # The trial is too short to reach the end of a window.
    window = getattr(config, "sliding_window", None) if not layers or "sliding_attention" in layers else None
    if window and window < longest and window not in windows:
        return f"it does not say which layers attend within its window of {window} tokens"
    return None if agrees else "it gives other logits when completions share a prompt"


@torch.no_grad()
def _agrees(shared: LanguageModel, plain: LanguageModel) -> bool:
    found, expected = (model.predict(_GROUPS).logits.log_softmax(-1) for model in (shared, plain))
    # A trained model's logits are far apart, and round more.
    return bool((found - expected).abs().max() <= 1e-3 * (expected.max() - expected.min()))


@torch.no_grad()
def _windows_of(model: LanguageModel) -> set[int | None]:
    inputs = pack([Group(Prompt([1]), [[1]])], model.device).inputs
    recorder = _WindowRecorder(inputs["attention"])
    model.module.base_model(**inputs | {"attention": recorder}, use_cache=False)
    return recorder.windows


class _WindowRecorder:
    def __init__(self, attention: Attention) -> None:
        self._attention, self.windows = attention, set[int | None]()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_config: LayerAttentionConfig) -> Tensor:
        self.windows.add(layer_config.window)
        return self._attention.attend(query, key, value, layer_config)
