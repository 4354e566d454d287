"""Settle `model.kernels`, `sampling.engine` and `sampling.cuda_graphs`, by trying each on this device.

The order of preference is fixed, so a choice never depends on a timing.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, TypeVar

import torch
from more_itertools import map_reduce

from trainer.engine.method import Context
from trainer.errors import InputError, RlkError, first_line
from trainer.text.config.job import TextJob
from trainer.text.data.dataset import PromptDataset
from trainer.text.generation.block_manager import pages_for
from trainer.text.generation.generator import MAX_GAP, Generator, Request, SamplingParams
from trainer.text.generation.model_runner import CudaGraphRecorder
from trainer.text.generation.paged import EngineConfig, PagedGenerator
from trainer.text.generation.vllm.generator import VllmGenerator
from trainer.text.kernels import OPERATIONS, Kernels, load_kernels, plain
from trainer.text.kernels.checks import TOLERANCE, KernelShapes, kernel_errors
from trainer.text.kernels.types import PAGE_SIZE
from trainer.text.memory.architecture import Architecture
from trainer.text.memory.sizing import (
    GIB,
    TOKENS_PER_PASS,
    decoding_sequences,
    exact_decoding_rows,
    with_settings,
)
from trainer.text.models.language_model import LanguageModel
from trainer.text.models.trainable import TrainableModel
from trainer.text.types import Prompt

T = TypeVar("T")
Trial = Callable[[], str | None]  # returns why a choice will not do, if it will not

# The lock's environment names, under these keys, the operations that failed their checks.
_PLAIN_KERNELS, _PLAIN_KERNELS_OF_OTHERS = "model.plain_kernels", "model.plain_kernels_of_other_models"
_SYNC_INTERVAL = 16
_TRIAL_TOKENS = 3
_SPARE_TOKENS = 256


def choose(
    context: Context,
    name: str,
    asked: Any,
    preferred: T,
    fallback: T,
    trials: Sequence[Trial],
    before_each: Callable[[], None] = lambda: None,
    *,
    obstacle: str | None = None,
) -> T:
    """Return the value of a setting: `preferred` if it is wanted and passes its trials on every rank.

    Where it fails, `auto` says why and takes `fallback`, and a job that asked for it by name is refused.
    A trial may fail on one rank alone, so collective work belongs in `before_each`, whose errors end the run.
    An `obstacle` rules `preferred` out by design. It is said too, but the run does not report it as a fault.
    """
    value: T = context.pinned.get(name, preferred) if asked == "auto" else asked
    remedy, tell = f"{name}={str(fallback).lower()}", context.say if obstacle else context.fall_back
    if asked == "auto" and value == fallback != preferred:
        tell(f"keeping {remedy}, which the lock pins")
    for trial in trials if value != fallback else ():
        before_each()
        if reason := obstacle or _failure_on_any_rank(trial, context):
            if asked != "auto" or not _device_works(context.device):
                raise RlkError(
                    f"{name}={str(value).lower()} cannot run: {reason}. Go on with --set {remedy}."
                )
            tell(f"falling back to {remedy}: {reason}")
            value = fallback
            break
    context.settled[name] = value
    return value


def choose_kernels(job: TextJob, context: Context, config: Any, params: Sequence[SamplingParams]) -> Kernels:
    """On a GPU, take each fused kernel that equals its plain form at this model's shapes."""
    preferred = "triton" if context.device.type == "cuda" else "torch"
    kernels = load_kernels("torch")
    if choose(context, "model.kernels", job.model.kernels, preferred, "torch", []) == "triton":
        kernels = _passing(OPERATIONS, job, context, config, params, "")
    context.settled["model.kernels"] = kernels.name
    if kernels.is_fused:
        context.settled[_PLAIN_KERNELS] = ", ".join(sorted(kernels.plain)) or "none"
    return kernels


def choose_kernels_for_other(
    kernels: Kernels, job: TextJob, context: Context, config: Any, params: Sequence[SamplingParams], name: str
) -> Kernels:
    """Keep those of the policy's fused kernels that also pass at the shapes of the model called `name`."""
    fused = [each for each in OPERATIONS if kernels.fuses(each)]
    kept = _passing(fused, job, context, config, params, f" for {name}")
    if failed := sorted(kernels.fused - kept.fused):
        earlier = context.settled.get(_PLAIN_KERNELS_OF_OTHERS)
        context.settled[_PLAIN_KERNELS_OF_OTHERS] = "; ".join(filter(None, [earlier, ", ".join(failed)]))
    return kept


def _passing(
    operations: Sequence[str],
    job: TextJob,
    context: Context,
    config: Any,
    params: Sequence[SamplingParams],
    whose: str,
) -> Kernels:
    """Try each operation's fused form alone, and return the kernels that have those which pass."""
    processors = list(dict.fromkeys(each.processor for each in params))

    def trial(operation: str) -> str | None:
        if context.device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            return "Triton needs a GPU"
        errors = kernel_errors(kernel_shapes(config), processors, context.device, context.dtype, [operation])
        for name, error in errors:
            if not error <= TOLERANCE[context.dtype]:
                return f"the kernel {name} is {error:.2g} away from its plain form"
        return None

    reasons: dict[str, str] = {}
    for operation in operations:
        if reason := _failure_on_any_rank(partial(trial, operation), context):
            if job.model.kernels != "auto" or not _device_works(context.device):
                raise RlkError(
                    f"model.kernels=triton cannot run{whose}: {reason}. Go on with --set model.kernels=torch."
                )
            reasons[operation] = reason
    for reason, failed in map_reduce(reasons, reasons.__getitem__).items():  # a missing compiler fails many
        context.fall_back(f"falling back to plain torch in {', '.join(failed)}{whose}: {reason}")
    return load_kernels("triton", plain=set(OPERATIONS).difference(operations).union(reasons))


def start_engine(
    job: TextJob,
    context: Context,
    policy: LanguageModel,
    dataset: PromptDataset,
    kernels: Kernels,
    params: Sequence[SamplingParams],
    longest: int,
) -> Generator | None:
    """Settle `sampling.engine` for the model that generates. Return that engine, or None for the simple one.

    `params` are all that it will generate with, and `longest` is the most tokens of a sequence.
    """
    name, renderer, obstacle = dataset.source.name, dataset.renderer, None
    if job.sampling.engine == "vllm" and isinstance(policy, TrainableModel):
        if policy.is_seq2seq:
            raise InputError(f"sampling.engine: vLLM does not serve {name}, an encoder-decoder")
        prompt = next((each[0].ids for each in dataset.examples.values()), [])
        most = None if dataset.has_unmeasured_rows else min(longest, renderer.positions or longest)
        context.settled |= {"sampling.engine": "vllm", "sampling.cuda_graphs": False}
        return VllmGenerator(job, context, policy, renderer, prompt, most)
    if job.sampling.engine == "vllm":
        context.say("an export generates with rlk's own engine, whose samples differ from vLLM's")
        job = with_settings(job, {"sampling.engine": "auto"})
    if job.needs_logits_hooks:
        obstacle = f"the method {job.method} changes the logits while it decodes"
    elif job.model.paged_engine_obstacle:
        obstacle = job.model.paged_engine_obstacle
    elif policy.is_seq2seq:
        obstacle = f"{name} is an encoder-decoder"
    elif policy.is_hybrid:
        obstacle = f"{name} has recurrent layers" + ", which vLLM serves faster" * (
            context.device.type == "cuda"
        )
    elif not policy.execution.shares_prefix:
        obstacle = f"{name} takes the plain path"
    # Rows that were not measured may be longer still, and the engine then grows.
    length = dataset.longest_prompt + _SPARE_TOKENS * (dataset.has_unmeasured_rows or not dataset.examples)
    length += max(each.max_new_tokens for each in params)
    return _try_the_paged_engine(job, context, policy, kernels, params, length, obstacle)


def _try_the_paged_engine(
    job: TextJob,
    context: Context,
    policy: LanguageModel,
    kernels: Kernels,
    params: Sequence[SamplingParams],
    max_length: int,
    obstacle: str | None,
) -> PagedGenerator | None:
    """Return the paged engine, checked and holding no memory, unless it fails or there is an `obstacle`."""
    on_a_gpu, built = context.device.type == "cuda", list[PagedGenerator]()
    config = EngineConfig(
        decoding_sequences(job, context.ranks.dp_size) or job.sampling.max_sequences,
        max_length,
        math.inf if job.sampling.kv_cache_gib == "auto" else job.sampling.kv_cache_gib * GIB,
        TOKENS_PER_PASS[context.device.type],
        _SYNC_INTERVAL if on_a_gpu or kernels.is_fused else 1,
        has_fixed_rows=context.exact or job.has_turns,
        draft_tokens=job.sampling.draft_tokens,
        records_routes=any(each.records_routes for each in params),
    )
    if context.exact:
        config = replace(config, max_sequences=exact_decoding_rows(job), batch_invariant=True)

    def record() -> str | None:
        built[0].recorder = CudaGraphRecorder()
        try:
            runner = built[0].prepare()
            runner.has_fixed_rows = config.has_fixed_rows
            for each in params:  # the largest graph needs the most memory
                runner.replay_of(each, runner.sequences, pages_for(runner.max_length))
                if job.sampling.draft_tokens not in (0, "auto"):
                    runner.replay_of(each, runner.columns, pages_for(runner.max_length), has_drafts=True)
        finally:
            built[0].release()
        return None

    def sync() -> None:
        for generator in built:
            generator.sync_weights()

    def build() -> None:
        built.append(PagedGenerator(policy, kernels, config))

    def check() -> str | None:
        return disagreement(built[0], params[0])

    asked, named, trials = job.sampling.cuda_graphs, job.sampling.engine, [build, check]
    chosen = choose(context, "sampling.engine", named, "paged", "simple", trials, sync, obstacle=obstacle)
    if chosen == "simple":
        for generator in built:  # another rank may have failed to build one
            generator.release()
        if asked is True:
            context.say("sampling.cuda_graphs has no effect with the simple engine")
        if job.sampling.draft_tokens not in (0, "auto"):
            context.say("sampling.draft_tokens has no effect with the simple engine")
        context.settled["sampling.cuda_graphs"] = False
        return None
    asked = asked if on_a_gpu or asked == "auto" else _without_a_gpu(asked, context)
    wanted, trials, obstacle = on_a_gpu and kernels.is_fused, [record, check], None
    if asked == "auto" and not wanted:  # that setting is the remedy for a GPU's errors, whatever their cause
        obstacle = "with model.kernels=torch, graphs must be asked for by name"
    elif (config.batch_invariant or job.has_turns) and not kernels.fuses("paged_attention"):
        obstacle = "in an exact run or with tools, the plain attention reads each row's length on the host"
    if not choose(context, "sampling.cuda_graphs", asked, wanted, False, trials, sync, obstacle=obstacle):
        built[0].release()
        built[0].recorder = None
    return built[0]


def disagreement(generator: PagedGenerator, params: SamplingParams) -> str | None:
    """Draw a few tokens, and say how far their log-probabilities are from transformers' own, if too far."""
    model, params = generator.model, replace(params, max_new_tokens=_TRIAL_TOKENS, greedy=False, stop=None)
    config = model.module.config.get_text_config()
    longest = min(PAGE_SIZE + 2, getattr(config, "max_position_embeddings", 2**20) - _TRIAL_TOKENS)
    prompts = [[(7 * n + 3) % config.vocab_size for n in range(length)] for length in (longest, longest, 2)]
    gaps = []
    try:
        requests = [Request(Prompt(each), n + 1, params, n) for n, each in enumerate(prompts)]
        for prompt, completion in zip(prompts, generator.generate_all(requests), strict=True):
            logits = model.plain_logits([*prompt, *completion.ids[:-1]])[len(prompt) - 1 :].cpu()
            ids = torch.tensor(completion.ids)
            expected = plain.token_logprobs(logits, ids, torch.arange(len(ids)), params.processor)
            gaps += (expected - torch.tensor(completion.log_probs)).abs().tolist()
    finally:
        generator.release()
        generator.decode_steps = 0
    if fmean(gaps) <= MAX_GAP[model.dtype] / min(1.0, params.processor.temperature):
        return None
    return f"its log-probabilities are {fmean(gaps):.2g} away from those of transformers' own forward pass"


def kernel_shapes(config: Any) -> KernelShapes:
    """Return the sizes at which to try the kernels for a model with this transformers configuration."""
    text = config.get_text_config()
    if (model := Architecture.of(config.to_dict())) is None:
        return KernelShapes(text.vocab_size, 256, 512, 4, 2, 64)
    head_dim = model.query_width // model.heads
    sizes = (model.vocabulary, model.hidden, model.inner, model.heads, model.key_width // head_dim, head_dim)
    return KernelShapes(
        *sizes, getattr(text, "sliding_window", None), getattr(text, "attn_logit_softcapping", None)
    )


def _without_a_gpu(asked: object, context: Context) -> bool:
    if asked:  # a job for a cluster must still run on a laptop
        context.say("sampling.cuda_graphs has no effect without a GPU")
    return False


def _failure_on_any_rank(trial: Trial, context: Context) -> str | None:
    return next(filter(None, context.ranks.gather(_attempt(trial, context))), None)


def _attempt(trial: Trial, context: Context) -> str | None:
    try:
        return trial()
    except torch.OutOfMemoryError:
        return "the GPU ran out of memory, of which a lower sampling.kv_cache_gib needs less"
    except Exception as error:  # a compiler, a driver or a model's own code can raise anything
        return first_line(error)
    finally:
        context.ranks.on_progress()


def _device_works(device: torch.device) -> bool:
    """Say whether the device still computes, which a GPU does not after an illegal address."""
    try:
        torch.zeros(1, device=device).item()
    except RuntimeError:
        return False
    return True
