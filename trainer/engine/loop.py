"""The training loop: resume, then step, evaluate and save until the end or a stop, then export."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainer.engine import hardware
from trainer.engine.checkpoint.folders import damage, latest_valid_checkpoint
from trainer.engine.checkpoint.reward_state import RewardStates
from trainer.engine.checkpoint.state import (
    copy_to_host,
    load_state,
    own_share,
    parts_that_start_anew,
    size_of,
)
from trainer.engine.distributed.ranks import PeerFailedError
from trainer.engine.logging.run_writer import RunWriter, best_step, best_steps
from trainer.engine.method import Context, Method, RewardError, StepOutput, StopRequestedError
from trainer.engine.micro_batch import MicroBatchSchedule
from trainer.engine.optimizer import Optimizer
from trainer.errors import InputError, RlkError
from trainer.runs import checkpoints, records
from trainer.runs.directory import RunDirectory
from trainer.runs.records import Record
from trainer.spec.job import Job
from trainer.spec.masking import masked

_PATIENCE_STEPS = 10
_PREFIX = "rewards/"


@dataclass(frozen=True)
class Outcome:
    """What a finished stage reports: its last step, its export, and its metrics before and after."""

    step: int
    exported_step: int
    weights_sha256: str
    metrics: dict[str, dict[str, Any]]


class Loop:
    """Trains one stage of a job. Every rank runs it, and only rank 0 keeps the records."""

    def __init__(
        self,
        job: Job,
        run: RunDirectory,
        method: Method,
        context: Context,
        writer: RunWriter,
        stateful_rewards: dict[str, Any] | None = None,
        micro_batches: MicroBatchSchedule | None = None,
    ) -> None:
        self._micro_batches = micro_batches or MicroBatchSchedule(context, (), None)
        self._rewards = RewardStates(stateful_rewards or {}, context)
        self._unscored = UnscoredCheck()
        self._job, self._run, self._method, self._context, self._writer = job, run, method, context, writer
        self._train, self._on_main = job.train, context.ranks.run_on_main
        self._last_step = min(self._train.until or context.steps, context.steps)
        self._first_step = self._resumed_at = self.step = 0
        self._saved_step: int | None = None
        self._saved_at = time.monotonic()
        self._evaluations: list[Record] = []

    def restore(self) -> None:
        """Load the latest valid checkpoint, or else `train.from_checkpoint`, if there is one."""
        start = Path(self._train.from_checkpoint) if self._train.from_checkpoint else None
        own = latest_valid_checkpoint(self._run, self._context.say, self._context.ranks)
        if start and not own and (cause := damage(start, self._context.ranks)):
            raise InputError(f"train.from_checkpoint: {start} is not a whole checkpoint: {cause}")
        self._first_step = checkpoints.step_of(start) if start else 0
        if folder := own or start:
            parts = dict(self._method.parts)
            for name in [] if own else parts_that_start_anew(parts, folder):
                self._context.say(f"the checkpoint has no {name} that fits this job, so that starts empty")
                del parts[name]
            load_state(parts, folder)
            self._rewards.load(folder)
            self._resumed_at = self.step = checkpoints.step_of(folder)
            self._saved_step = self.step if own else None
            self._context.say(f"{'resuming' if own else 'starting'} from checkpoint {folder.name}")
        self._context.steps_done = self.step
        self._micro_batches.apply(self.step)
        if self.step > self._last_step:
            raise InputError(
                f"the checkpoint is at step {self.step}, past the job's last step, {self._last_step}"
            )

    def run(self) -> Outcome:
        """Train and export. If any rank is asked to stop, save and raise `StopRequestedError`.

        If a reward fails on any rank, save too; that rank then raises its error, and the others
        `PeerFailedError`.
        """
        self._on_main(self._check_metrics)
        self._on_main(lambda: self._writer.open(self.step, self._context.steps))
        try:
            self._evaluations = self._on_main(lambda: [r for r in self._run.metrics if r["split"] != "train"])
            self._unscored = self._on_main(
                lambda: UnscoredCheck(r for r in self._run.metrics if r["split"] == "train")
            )
            self._saved_at = time.monotonic()
            self._train_to_the_end()
            return self._finish()
        finally:
            self._writer.close()  # even after an error, the checkpoint in flight needs every rank's share

    def _check_metrics(self) -> None:
        """Name what metrics.jsonl has lost of the steps before a resume."""
        if not (cause := self._run.metrics.damage(range(self._first_step + 1, self.step + 1))):
            return
        if self._train.best:
            raise RlkError(f"{cause}, and train.best chooses by that file; restore it to resume the run")
        self._context.say(f"warning: {cause}; `rlk compare` will not pass a step that has no record")

    def _train_to_the_end(self) -> None:
        try:
            while True:
                self._context.steps_done = self.step
                self._evaluate_if_due()
                if self._save_is_due():
                    self._save(wait=self.step == self._last_step)
                if self.step == self._last_step:
                    return
                self._context.stop_point()
                self._take_step()
        except StopRequestedError:
            self._save(wait=True)
            raise
        except Exception as error:
            if not (culprit := self._culprit(error)):
                if type(error) is RlkError:  # if the answers have caused it, they would do so at every resume
                    with suppress(OSError):
                        self._context.journal.abandon(str(error))
                raise
            if not isinstance(error, PeerFailedError):
                self._context.ranks.announce_failure()
            if self.step > self._first_step:
                self._save(wait=True)
                self._context.say(
                    f"{culprit} has failed; step {self.step} is saved, and a resume starts there"
                )
            raise

    def _culprit(self, error: Exception) -> str | None:
        """Name what has failed, if the last whole step can still be saved after this error."""
        if isinstance(error, PeerFailedError):
            return "another rank"
        if isinstance(error, RewardError):
            return error.culprit
        if "update_seconds" in self._context.phase_seconds:
            return None  # the weights are no longer the last step's
        if isinstance(error, InputError):
            return "a row"
        # After these, the device, the volume or a peer is in doubt, or the weights have diverged.
        is_unsafe = isinstance(error, RuntimeError | OSError | RlkError)
        return "a rollout" if self._context.failed_phase in ("sample", "reward") and not is_unsafe else None

    def _take_step(self) -> None:
        step, context = self.step + 1, self._context
        context.reseed(self._job.seed, "step", step)
        context.checksums.clear()
        self._micro_batches.apply(step)
        context.failed_phase = None
        context.journal.begin("train", step)
        try:
            with self._traced(step), context.phase("step"):
                report = self._method.step(step)
                report.metrics |= self._checksums()
        except RuntimeError as error:
            self._micro_batches.recover(error, step)
            raise
        self.step = step
        self._rewards.keep()
        context.journal.finish(step)
        record: Record = {"step": step, "split": "train"} | report.metrics | context.phase_seconds
        context.phase_seconds.clear()
        record["peak_memory_gib"] = max(context.ranks.gather(hardware.peak_memory_gib(context.device)))
        if "tokens" in record:
            record["tokens_per_second"] = record["tokens"] / record["step_seconds"]
        self._on_main(lambda: self._writer.log_step(record, report))
        self._unscored.check(record, context.steps - self._first_step, context.say)

    def _checksums(self) -> dict[str, int]:
        """Return an exact step's checksum of each stage, as metrics."""
        context = self._context
        models = (part for part in self._method.parts.values() if not isinstance(part, Optimizer))
        context.note_tensors("weights", (each for part in models for each in part.state_dict().values()))
        return {records.STAGE_CHECKSUM + stage: value for stage, value in context.checksums.items()}

    @contextmanager
    def _traced(self, step: int) -> Iterator[None]:
        """Profile the second step after a start, if asked to. The first is slowed by warming up."""
        if not self._train.profile or step != min(self._resumed_at + 2, self._last_step):
            yield
            return
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        file = self._run.logs / f"trace-rank-{self._context.ranks.rank}.json.gz"
        file.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(file))
        self._context.say(f"traced step {step} into {file}")

    def _evaluate_if_due(self) -> None:
        earlier_ends = (old.at for old in self._train.extended_from if old.at == old.steps)
        at_an_end = self.step in (self._first_step, *earlier_ends, self._last_step)
        at_an_interval = self._train.eval_every is not None and self.step % self._train.eval_every == 0
        for split in self._job.eval_splits():
            due = at_an_end or (at_an_interval and split != "test")
            if due and self._logged(split, self.step) is None and self._can_evaluate(split, self.step):
                report = self._evaluate(split, self.step)
                record: Record = {"step": self.step, "split": split} | report.metrics
                self._evaluations.append(record)
                self._on_main(partial(self._writer.log_evaluation, record, report))

    def _can_evaluate(self, split: str, step: int) -> bool:
        """Say whether an evaluation's calls can be answered. A replay may end where its run only trained."""
        return step == self._first_step or not self._context.journal.lacks(split, step)

    def _evaluate(self, split: str, step: int) -> StepOutput:
        """Score a split with the present weights, which are those of `step`."""
        self._context.reseed(self._job.seed, "evaluate", split)
        self._context.journal.begin(split, step)
        report = self._method.evaluate(split)
        self._context.journal.finish(self.step)
        report.metrics = masked(report.metrics)  # they go into the result and the model card too
        self._rewards.rewind()  # how often a run evaluates must not change what it learns
        self._context.phase_seconds.clear()  # they belong to no step
        return report

    def _logged(self, split: str, step: int) -> dict[str, Any] | None:
        for record in self._evaluations:
            if (record["split"], record["step"]) == (split, step):
                return {name: value for name, value in record.items() if name not in ("split", "step")}
        return None

    def _best_step(self) -> int | None:
        return best_step(self._evaluations, self._train.best) if self._train.best else None

    def _save_is_due(self) -> bool:
        every, minutes = self._train.save_every, self._train.save_every_minutes
        best = best_steps(self._evaluations, self._train.best) if self._train.best else []
        if self.step in (self._last_step, *best):
            return True
        if self.step == self._first_step:
            return False
        by_the_clock = minutes is not None and time.monotonic() - self._saved_at >= minutes * 60
        return (every is not None and self.step % every == 0) or self._context.ranks.any(by_the_clock)

    def _save(self, *, wait: bool) -> None:
        """Save a checkpoint. Without `wait`, copy this rank's shard to the host and write it meanwhile."""
        ranks = self._context.ranks
        if self._saved_step != self.step:
            with self._context.phase("save"):  # logged with the step that waited for it
                self._writer.finish_saving()
                state = own_share(self._method.parts, ranks) | self._rewards.snapshot()
                in_place = wait or size_of(state) > checkpoints.LARGEST_COPY[ranks.device.type]
                state = state if in_place else copy_to_host(state)
                self._writer.start_saving(state, self.step, self._evaluations)
                if in_place:
                    self._writer.finish_saving()
            self._saved_step, self._saved_at = self.step, time.monotonic()
        if wait:
            self._writer.finish_saving()
            ranks.gather(None)  # rank 0 has recorded the checkpoint

    def _finish(self) -> Outcome:
        best = self._best_step()
        chosen = self.step if best is None else best
        if chosen != self.step:
            folder = checkpoints.folder_for(self._run.checkpoints, chosen)
            if cause := damage(folder, self._context.ranks):
                raise RlkError(f"the best checkpoint, {folder}, cannot be exported: {cause}")
            load_state(self._method.parts, folder)
            self._rewards.load(folder)
            self._context.say(f"exporting step {chosen}, which scored best")
        metrics = {}
        for split in self._job.eval_splits():
            after = self._logged(split, chosen)
            if after is None:
                if not self._can_evaluate(split, chosen):
                    continue
                report = self._evaluate(split, chosen)
                self._on_main(partial(self._writer.keep_predictions, split, chosen, report))
                after = report.metrics
            metrics[split] = {"before": self._logged(split, self._first_step), "after": after}
        run_on_main = self._context.shards.run_on_main if self._context.shards else self._on_main
        return Outcome(self.step, chosen, run_on_main(partial(self._writer.export, chosen, metrics)), metrics)


class UnscoredCheck:
    """Counts, for each source of reward, the training steps in a row in which it gave only None or NaN."""

    def __init__(self, earlier: Iterable[Record] = ()) -> None:
        self._idle: dict[str, int] = {}
        self._has_scored = False
        for record in earlier:
            self._count(record)

    def check(self, record: Record, steps: int, say: Callable[[str], None]) -> None:
        """Raise if no source has scored by the tenth or last of `steps`, and warn of one that is as idle."""
        self._count(record)
        patience = min(_PATIENCE_STEPS, steps)
        for name in [name for name, count in self._idle.items() if count == patience]:
            cause = f"the reward '{name}' gave only None or NaN for {patience} steps"
            if not self._has_scored:
                raise RlkError(f"{cause}, and no sample has had a reward, so there is nothing to learn from")
            say(f"warning: {cause}")

    def _count(self, record: Record) -> None:
        for key, value in record.items():
            if key.startswith(_PREFIX):
                name = key.removeprefix(_PREFIX)
                self._idle[name] = self._idle.get(name, 0) + 1 if value is None else 0
                self._has_scored |= value is not None
