"""One rank's whole part in an attempt: settle the `auto` settings, then run each stage's loop."""

import gc
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainer.engine import hardware, micro_batch, nccl, randomness
from trainer.engine.checkpoint import reward_state
from trainer.engine.distributed.ranks import PeerLostError, Ranks
from trainer.engine.distributed.sharding import Shards
from trainer.engine.journal import Journal, Recording
from trainer.engine.logging.run_writer import RunWriter
from trainer.engine.loop import Loop
from trainer.engine.method import Context, Method, StopRequestedError
from trainer.errors import InputError
from trainer.runs import changes, checkpoints, provenance, records
from trainer.runs.changes import Change, other_rank_count
from trainer.runs.control import input_files
from trainer.runs.control.attempt import Attempt, Mark, throttled
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import (
    DEGREES,
    OF_THE_RANKS,
    PLANNED,
    Environment,
    Lock,
    Results,
    method_title,
    thinned,
    value_at,
)
from trainer.runs.reporting.console import Console
from trainer.spec.inputs import hash_json
from trainer.spec.job import Job
from trainer.spec.sections import checked_shard_size, stateful_and_exact

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_HEARTBEAT_SECONDS = 5
# The first changes no bit, and `_shard` notes the second where it matters.
_NO_PART_OF_THE_BITS = ("model.gradient_checkpointing", "train.shard_size")
_BY_MEMORY = (*PLANNED, "train.micro_batch_size", micro_batch.SETTING)


class AutoSettings:
    """Settles a stage's `auto` settings, as an earlier start did if possible, and notes them in the lock."""

    def __init__(self, job: Job, lock: Lock, ranks: Ranks, prefix: str, earlier: Results) -> None:
        self._job, self._lock, self._ranks, self._prefix = job, lock, ranks, prefix
        self._earlier = earlier
        pins = lock.pins().settings
        self.pinned = {name.removeprefix(prefix): pins[name] for name in pins if name.startswith(prefix)}
        if self.pinned.get("train.device", ranks.device.type) != ranks.device.type:
            self.pinned = {}  # choices made for a GPU do not suit a CPU, nor the reverse
        if lock.ranks != ranks.world_size and not job.train.exact:
            self.pinned.pop("train.threads", None)
        for name in self._to_choose_again():
            self.pinned.pop(name, None)
            for later in range(prefix.count("first.")):  # those stages will see no change
                lock.unsettle("first." * later + name)
        lock.ranks = ranks.world_size
        self.train: dict[str, Any] = {}  # the values in use, by their keys under `train`

    def _to_choose_again(self) -> tuple[str, ...]:
        """Return the settings that were chosen for another number of ranks, or for another kind of GPU."""
        ranks, earlier = self._ranks, self._earlier
        gpu = ranks.gather(hardware.describe(ranks.device).get("gpu"))[0]
        last = earlier.environments[max(earlier.environments)] if earlier.environments else None
        if last and last.hardware.get("gpu") != gpu:
            return tuple(name for name in _BY_MEMORY if not (self._job.train.exact and name in DEGREES))
        if (last.ranks if last else self._lock.ranks) in (None, ranks.world_size):
            return ()
        return ("train.shard_size",) if self._job.train.exact else _BY_MEMORY

    def require_the_same_degrees(self) -> None:
        """Raise if an exact run is to go on with another degree of parallelism than it has had."""
        environments = self._earlier.environments
        for name in DEGREES if self._job.train.exact and environments else ():
            asked, before = (
                value_at(self._job.to_dict(), name),
                environments[max(environments)].settings.get(name, 1),
            )
            if (now := self.pinned.get(name, before) if asked == "auto" else asked) != before:
                raise InputError(
                    f"{name}: this exact run has trained with {before}, and {now} would change its bits. "
                    f"Set it to {before}, or start another run from its checkpoint with train.from_checkpoint"
                )

    def micro_batches(self, context: Context, stage: RunDirectory) -> micro_batch.MicroBatchSchedule:
        """Return the micro-batch of each step, with what the start before found too large for the memory."""
        key, asked = "halve_micro_batch_at", self._job.train.halve_micro_batch_at
        if self._job.train.exact and isinstance(asked, str):
            asked = []  # whether a step runs out of memory depends on the number of ranks
        if not isinstance(asked, str):
            self.train |= {key: asked} if asked else {}
            return micro_batch.MicroBatchSchedule(context, asked, None)
        pinned = self.pinned.get(micro_batch.SETTING, [])
        steps = self._ranks.run_on_main(lambda: micro_batch.with_noted_step(pinned, stage))
        self.record({micro_batch.SETTING: steps})
        if steps:
            self.train[key] = steps
            for environment in self._earlier.environments.values():  # a later step changes nothing for these
                if environment.settings.get(key, []) == pinned:
                    environment.settings[key] = steps
            context.say(f"for lack of memory the micro-batch is halved at step {', '.join(map(str, steps))}")
        return micro_batch.MicroBatchSchedule(context, steps, stage)

    def settle(self, key: str, choose: Callable[[], Any]) -> Any:
        """Return the value of `train.<key>`: the job's, or else the pinned one, or else rank 0's choice."""
        value = getattr(self._job.train, key)
        if value == "auto":
            value = self._ranks.gather(self.pinned.get(f"train.{key}") or choose())[0]
            self.record({f"train.{key}": value})
        self.train[key] = value
        return value

    def record(self, chosen: Mapping[str, Any]) -> None:
        """Pin, in the lock, those of the chosen values that the job left to `auto`."""
        for name, value in chosen.items():
            if value_at(self._job.to_dict(), name) == "auto":
                self._lock.settle(self._prefix + name, value)


class Session:
    """One rank's part in an attempt: it joins the other ranks, and builds and trains each stage."""

    def __init__(
        self,
        job: Job,
        attempt: Attempt,
        method_named: Callable[[str], type[Method]],
        console: Console,
        stop_requested: Callable[[], bool],
        on_built: Callable[[Method, Context], None] | None = None,
    ) -> None:
        """`on_built` is shown each stage's method before it trains."""
        self._job, self._attempt, self._run, self._on_built = job, attempt, attempt.run, on_built
        self._method_named, self._console, self._stop_requested = method_named, console, stop_requested
        heartbeat = throttled(attempt.beat, min(_HEARTBEAT_SECONDS, job.train.hang_timeout_minutes * 60 / 20))
        if (device := hardware.choose_device(job.train.device)) == "cuda":
            nccl.prepare(self._run.logs, deterministic=job.train.deterministic)
        self._ranks = Ranks.join(device, heartbeat)
        if device == "cuda":
            self._ranks.sum_(torch.zeros(1, device=self._ranks.device)).item()  # NCCL fails here, if at all
            if warning := next(
                filter(None, self._ranks.gather(nccl.transport_warning(self._run.logs))), None
            ):
                self._say(warning)
        self._lock = self._ranks.run_on_main(lambda: Lock.read(self._run.lock))

    def run(self) -> None:
        """Train the stages that have not finished, and mark the attempt as finished or saved."""
        job = self._lock.pins().lasting().apply(self._job)
        stages = list(zip(self._run.resolved_stages(job), self._run.stages(job), strict=True))
        try:
            for index, (stage, folder) in enumerate(stages):
                if self._ranks.run_on_main(folder.is_finished_and_whole):
                    continue
                if index > 0:
                    gc.collect()  # cycles hold the models of the stage before
                if len(stages) > 1:
                    self._say(f"stage {index + 1} of {len(stages)}: {method_title(stage.to_dict())}")
                with ExitStack() as cleanup:
                    self._run_stage(stage, folder, index, cleanup)
            ending = Mark.FINISHED
        except StopRequestedError:
            ending = Mark.SAVED
        self._ranks.run_on_main(lambda: self._attempt.mark(ending))

    def _run_stage(self, job: Job, folder: RunDirectory, index: int, cleanup: ExitStack) -> None:
        prefix = "first." * (len(self._lock.stages) - 1 - index)
        auto = AutoSettings(job, self._lock, self._ranks, prefix, self._lock.stages[index])
        if self._ranks.run_on_main(lambda: checkpoints.steps_in(folder.checkpoints)):
            auto.require_the_same_degrees()
        context = self._set_up(job, auto, cleanup)
        context.journal = Journal(folder.journal.path, self._recording(index))
        context.replays = self._lock.replay is not None
        try:
            self._train(job, folder, index, prefix, context, auto)
        except torch.OutOfMemoryError as error:
            error.add_note(context.memory_advice(context.failed_phase))
            raise

    def _train(
        self, job: Job, folder: RunDirectory, index: int, prefix: str, context: Context, auto: AutoSettings
    ) -> None:
        ranks = self._ranks
        self._verify_inputs(job, prefix)
        with reward_state.collecting() as rewards:
            method = self._build(job, context, auto)
        if rewards and job.train.exact:
            raise InputError(stateful_and_exact(min(rewards)))
        if self._on_built:
            self._on_built(method, context)
        micro_batches = auto.micro_batches(context, folder)
        environment = self._environment(method, context, auto)
        writer = RunWriter(job, folder, method, self._console, self._fence, ranks, context.journal)
        loop = Loop(job, folder, method, context, writer, rewards, micro_batches)
        loop.restore()
        self._verify_inputs(job, prefix)  # a file may have changed while the ranks were reading it
        results = self._lock.stages[index]
        results.headline, results.weights_sha256 = list(method.headline), None
        if loop.step and results.environments:
            before = results.environments[max(results.environments)]
            if before.ranks != ranks.world_size:
                self._say(other_rank_count(before.ranks, ranks.world_size, exact=job.train.exact))
        _enter(results, loop.step, environment)
        ranks.run_on_main(self._write_lock)
        ranks.run_on_main(lambda: micro_batch.forget_note(folder))
        ranks.run_on_main(lambda: self._note_fallbacks(context))
        # These do not promise the same samples twice.
        if context.settled.get("sampling.engine") == "vllm" or not job.train.deterministic:
            context.journal.needs_live_environments = True
        context.journal.open(ranks, loop.step, _identity(self._lock, environment, context), self._fence)
        if context.journal.reaches is not None and not context.replays:
            self._say(f"reusing the journal's answers, which reach step {context.journal.reaches}")
        self._attempt.mark(Mark.TRAINING)
        try:
            outcome = loop.run()
        except StopRequestedError:
            method.close()
            self._say(f"stopped after step {loop.step}, with the state saved")
            ranks.run_on_main(lambda: self._record(results, folder, loop.step, None))
            raise
        method.close()
        ranks.run_on_main(lambda: self._record(results, folder, outcome.step, outcome.weights_sha256))
        ranks.run_on_main(lambda: folder.update_result(status="succeeded", **asdict(outcome)))

    def _recording(self, index: int) -> Recording | None:
        """Return the journal from which a replay takes a stage's answers."""
        if not (replay := self._lock.replay):
            return None
        folder, sha256 = (
            RunDirectory(Path(replay.source)).stages(self._job)[index].journal,
            replay.journals[index],
        )
        return Recording(folder, self._ranks.run_on_main(lambda: folder.matching(sha256)) if sha256 else {})

    def _verify_inputs(self, job: Job, prefix: str) -> None:
        """Wait for all ranks, and then raise if one of a stage's inputs is not what the lock says."""
        self._ranks.gather(None)
        self._ranks.run_on_main(lambda: input_files.verify(self._run, self._lock, job, prefix))

    def _set_up(self, job: Job, auto: AutoSettings, cleanup: ExitStack) -> Context:
        """Settle the device, the threads and the precision, on which building a method depends."""
        ranks, device, exact = self._ranks, self._ranks.device, job.train.exact
        auto.settle("device", lambda: device.type)
        # A CPU's sums depend on its threads, and a rank's share of the cores on the number of ranks.
        threads = auto.settle("threads", lambda: 1 if exact else hardware.choose_threads(device))
        if exact and device.type == "cpu" and job.train.threads == "auto" and threads == 1:
            self._say("an exact run takes one thread for each rank, unless train.threads names a number")
        hardware.make_repeatable(device, threads, deterministic=job.train.deterministic)
        dtype = DTYPES[auto.settle("precision", lambda: hardware.choose_precision(device))]
        context = Context(
            ranks, dtype, self._say, self._poll_stop, steps_done=None, pinned=auto.pinned, exact=exact
        )
        context.micro_batch_tokens, context.folder = job.train.micro_batch_tokens, self._run.path
        context.shard = partial(self._shard, weakref.proxy(context), auto, cleanup)
        if not job.has_planner:
            size = "all" if job.train.shard_size == "auto" else job.train.shard_size
            sharding = job.train.sharding.replace("auto", "none")
            context.settled |= {"train.sharding": sharding, "train.shard_size": size}
            context.settled |= dict.fromkeys(DEGREES, 1)
            if sharding == "fsdp":
                context.shard(size)
        return context

    def _shard(self, context: Context, auto: AutoSettings, cleanup: ExitStack, size: int | str) -> None:
        """Set the context's shards. They change rounding, so an exact run has them even on one rank."""
        ranks = self._ranks
        if context.shards or (ranks.world_size == 1 and not context.exact):
            return
        cleanup.enter_context(ranks.with_a_process_group())
        size = (
            ranks.world_size
            if isinstance(size, str) or ranks.world_size == 1
            else checked_shard_size(size, ranks.world_size)
        )
        if size < ranks.world_size:  # an environment with no shard size has all ranks share one copy
            auto.train["shard_size"] = size
            self._say(f"sharding {ranks.world_size // size} copies of each model over {size} ranks each")
        context.shards = Shards(ranks, size, exact=context.exact)

    def _build(self, job: Job, context: Context, auto: AutoSettings) -> Method:
        """Build the method, and settle what follows from it."""
        randomness.reseed(job.seed, "build")
        method = self._method_named(job.method)(job, context)
        auto.record(context.settled)
        context.steps = method.total_steps(job.train)
        context.micro_batch_size = auto.settle("micro_batch_size", method.auto_micro_batch_size)
        self._say(
            f"{method_title(job.to_dict())}: {context.steps} steps on {context.ranks.world_size} x "
            f"{context.device.type} in {auto.train['precision']}, {method.train_rows} training rows"
        )
        return method

    def _environment(self, method: Method, context: Context, auto: AutoSettings) -> Environment:
        pins = [*(self._lock.requirements or ()), *(stage.plugin for stage in self._lock.stages)]
        installed = {pin.partition("==")[0] for pin in pins if pin}
        compilers = {"triton"} & set(context.settled.values())
        # A degree of 1 is left out, as it is in the locks from before there were any.
        ignored = {*_NO_PART_OF_THE_BITS, *(name for name in DEGREES if context.settled.get(name) == 1)}
        return Environment(
            ranks=self._ranks.world_size,
            nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
            hardware=self._ranks.gather(hardware.describe(context.device))[0],
            settings=auto.train | {k: v for k, v in context.settled.items() if k not in ignored},
            software=provenance.software({*method.libraries, *installed, *compilers}) | context.software,
        )

    def _poll_stop(self) -> bool:
        self._ranks.on_progress()
        return self._stop_requested()

    def _record(self, results: Results, folder: RunDirectory, step: int, weights_sha256: str | None) -> None:
        results.step, results.weights_sha256 = step, weights_sha256
        results.journal_sha256 = folder.journal.sha256()
        results.curve = thinned(map(records.computed, folder.metrics), step)
        self._write_lock()

    def _note_fallbacks(self, context: Context) -> None:
        """Add a stage's fallbacks to those of the run's earlier stages and starts."""
        if context.fallbacks:
            earlier = self._run.result().get("fallbacks", ())
            self._run.update_result(fallbacks=list(dict.fromkeys([*earlier, *context.fallbacks])))

    def _write_lock(self) -> None:
        self._fence()
        self._lock.write(self._run.lock)

    def _fence(self) -> None:
        if not self._attempt.is_current():
            raise PeerLostError("a newer attempt has taken over the run directory")

    def _say(self, text: str) -> None:
        if self._ranks.is_main:
            self._console.say(text)


def _identity(lock: Lock, environment: Environment, context: Context) -> str:
    """Return a hash of all that decides which calls a stage makes, and which code answers them."""
    settings = {
        name: value
        for name, value in changes.identity(lock.asked_job(), lock.inputs).items()
        # A longer time limit may turn a timeout into an answer.
        if name.endswith(("tool_use.timeout_seconds", "agent.timeout_seconds"))
        or Change(name, None, value).effect(lock.changeable) != "harmless"
    }
    facts = {
        name: value
        for name, value in changes.flatten(environment.model_dump())
        # A micro-batch is halved from the step that ran out of memory, whose calls had all been made.
        if not ((context.exact and OF_THE_RANKS.fullmatch(name)) or "halve_micro_batch_at" in name)
    }
    settings.pop("train.until", None)
    return hash_json([settings, facts, context.steps, context.replays])


def _enter(results: Results, step: int, environment: Environment) -> None:
    """Note the environment of the steps after `step`, unless it is that of the steps before."""
    earlier = {start: entry for start, entry in results.environments.items() if start < step}
    unchanged = bool(earlier) and earlier[max(earlier)] == environment
    results.environments = earlier if unchanged else earlier | {step: environment}
