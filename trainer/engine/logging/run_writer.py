"""All that a stage writes into its directory while it trains. But for checkpoints, only rank 0 writes."""

import statistics
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import rich.console
import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from trainer.data.images import Image, images_in
from trainer.engine.checkpoint.folders import write_atomically, write_checkpoint
from trainer.engine.checkpoint.state import State
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.journal import Journal
from trainer.engine.logging.trackers import Trackers
from trainer.engine.method import Method, StepOutput
from trainer.errors import InputError, suggest
from trainer.runs import checkpoints, files, records
from trainer.runs.directory import RunDirectory
from trainer.runs.records import Record
from trainer.runs.reporting import console
from trainer.runs.reporting.card import model_card
from trainer.runs.reporting.console import Console, numbers
from trainer.spec.job import Job
from trainer.spec.masking import masked
from trainer.spec.sections import BestSettings


def best_step(evaluations: Sequence[Record], best: BestSettings) -> int | None:
    """Return the earliest evaluated step with the best value of the metric, if any has a value."""
    return next(iter(best_steps(evaluations, best)), None)


def best_steps(evaluations: Sequence[Record], best: BestSettings) -> list[int]:
    """Return the `best.keep` evaluated steps with the best values of the metric, from the best one down."""
    ours = [record for record in evaluations if record["split"] == best.split]
    if ours and best.metric not in ours[0]:
        remedy = suggest(best.metric, set(ours[0]) - {"step", "split"})
        raise InputError(f"train.best.metric: evaluation gives no '{best.metric}'; {remedy}")
    scored = [record for record in ours if record[best.metric] is not None]
    scored.sort(key=lambda record: record[best.metric], reverse=best.mode == "max")  # ties keep their order
    return [int(record["step"]) for record in scored[: best.keep]]


def _masked(report: StepOutput) -> StepOutput:
    return replace(report, samples=masked(report.samples), texts=masked(report.texts))


class RunWriter:
    """Writes a stage's metrics, samples, checkpoints and export, and feeds the trackers and the display."""

    def __init__(
        self,
        job: Job,
        run: RunDirectory,
        method: Method,
        console: Console,
        fence: Callable[[], None],
        ranks: Ranks | None = None,
        journal: Journal | None = None,
    ) -> None:
        """Each of the `ranks` has a writer, and calls its `start_saving`, `finish_saving` and `close`."""
        self._ranks = ranks.for_another_thread() if ranks else Ranks.alone(torch.device("cpu"))
        self._job, self._run, self._method, self._console = job, run, method, console
        self._fence = fence  # raises if another attempt has taken the directory over
        self._journal = journal or Journal()
        self._saver = ThreadPoolExecutor(1, "checkpoint")
        self._painter = ThreadPoolExecutor(1, "thumbnails")
        self._saving: Future[None] | None = None
        self._steps: StepLog | None = None

    def open(self, step: int, steps: int) -> None:
        """Rewind the run's files to `step`, so that they have neither a gap nor a repeat."""
        run = self._run
        run.metrics.rewind(step)
        run.train_samples.rewind(step)
        for file in (*run.samples.glob("*-[0-9]*.jsonl"), *run.samples.glob("*-[0-9]*.png")):
            if int(file.stem.rpartition("-")[2]) > step:
                file.unlink()
        run.update_result(status="running", step=step, steps=steps, weights_sha256=None, metrics=None)
        self._trackers = Trackers(self._job, run, step, self._console.say)
        self._display = StepDisplay(self._console, self._method.headline, step, steps)
        self._steps = StepLog(run, self._trackers, self._console, self._fence)

    def close(self) -> None:
        """Wait for what is being written, and close the display and the trackers.

        The trackers learn how the stage has ended from the exception that is being raised, if there is one.
        """
        self._saver.shutdown()
        self._painter.shutdown()
        self._journal.drain()
        files.wait_for_writes()
        if self._steps:
            self._display.close()
            self._trackers.close(sys.exception())

    def log_step(self, record: Record, report: StepOutput) -> None:
        """Show a training step, and have its metrics and samples written in the background."""
        assert self._steps is not None
        record = masked(record)
        self._keep_thumbnails(report)
        self._steps.add(record, _masked(report), self._display.show(record))
        if self._saving and self._saving.done():
            self.finish_saving()

    def log_evaluation(self, record: Record, report: StepOutput) -> None:
        """Record an evaluation's metrics, predictions and pictures."""
        self._wait_for_steps()
        self._fence()
        split, step = record["split"], record["step"]
        self.keep_predictions(split, step, report)
        record, report = masked(record), _masked(report)
        self._run.metrics.append([record])
        self._trackers.log(record, report)
        self._trackers.flush()
        self._console.say(f"{split} at {step}:  {numbers(report.metrics)}")

    def keep_predictions(self, split: str, step: int, report: StepOutput) -> None:
        """Write an evaluation's samples and pictures."""
        if report.samples:
            self._keep_thumbnails(report)
            lines = records.to_lines(masked(report.samples))
            files.write_text(self._run.predictions(split, step).path, lines)
        for name, png in report.pictures.items():
            files.write_bytes(self._run.picture(split, name, step), png)

    def _keep_thumbnails(self, report: StepOutput) -> None:
        """Have a small copy made of each image in some samples, in the background."""

        def write(images: set[Image]) -> None:
            for each in images:
                if each.has_pixels and not self._run.thumbnail(each).exists():
                    files.write_bytes(self._run.thumbnail(each), each.thumbnail(), durable=False)

        if Image.any_was_read and (images := set(images_in(list(report.samples)))):
            self._painter.submit(write, images)

    def start_saving(self, state: State, step: int, evaluations: Sequence[Record]) -> None:
        """Start to write this rank's share of a checkpoint in a thread, so that training can go on."""
        self._saving = self._saver.submit(self._save, state, step, list(evaluations))

    def finish_saving(self) -> None:
        """Wait for the checkpoint that is being written, and raise its error if it failed."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _wait_for_steps(self) -> None:
        if self._steps:
            self._steps.wait()

    def _update_result(self, **changes: Any) -> None:
        files.write_behind(lambda: self._run.update_result(**changes)).result()  # after the steps' updates

    def _save(self, state: State, step: int, evaluations: Sequence[Record]) -> None:
        def fence() -> None:
            # A checkpoint must never be ahead of the records, even if the machine loses power.
            self._wait_for_steps()
            self._run.metrics.sync()
            self._run.train_samples.sync()
            self._fence()

        self._journal.wait()  # before this rank's share, since `fence` runs on rank 0 alone
        root, train = self._run.checkpoints, self._job.train
        write_checkpoint(state, step, checkpoints.folder_for(root, step), self._ranks, fence)
        if not self._ranks.is_main:
            return
        self._update_result(checkpoint=step)
        steps, spared = checkpoints.steps_in(root), set[int]()
        keep_last = len(steps) if train.keep_last == "all" else train.keep_last
        if train.best:  # a resume from any kept checkpoint needs the best ones up to there
            for kept in steps[-keep_last:]:
                spared.update(best_steps([each for each in evaluations if each["step"] <= kept], train.best))
        checkpoints.prune(root, keep_last, spared)

    def export(self, step: int, scores: Mapping[str, Mapping[str, Any]]) -> str:
        """Write the export, and return the hash of its weights."""

        def fill(folder: Path) -> None:
            self._method.export(folder)
            files.write_text(folder / "README.md", model_card(self._job, step, scores))
            self._fence()

        write_atomically(self._run.export, fill)
        return self._run.hash_export()


class StepDisplay:
    """Shows each step's primary metrics and the time left."""

    def __init__(self, out: console.Console, headline: Sequence[str], step: int, steps: int) -> None:
        self._out, self._steps = out, steps
        self._names = (*headline, "tokens_per_second")
        self._recent_seconds: deque[float] = deque(maxlen=20)
        self._bar: Progress | None = None
        if out.stream.isatty():
            terminal = rich.console.Console(file=out.stream, highlight=False)
            columns = (BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
            self._bar = Progress(*columns, console=terminal, redirect_stdout=False, redirect_stderr=False)
            self._task = self._bar.add_task("", total=steps, completed=step)
            out.show = lambda text: terminal.print(text, markup=False, emoji=False)
            self._bar.start()

    def show(self, record: Record) -> str:
        """Show the record of a step that has just finished, and return its line for the log."""
        self._recent_seconds.append(record["step_seconds"])
        left = statistics.median(self._recent_seconds) * (self._steps - record["step"])
        shown = {name: record[name] for name in self._names if name in record}
        line = console.printable(console.step_line(record["step"], self._steps, shown, left))
        if self._bar:
            self._bar.update(self._task, completed=record["step"], description=line.partition("  ")[2])
        else:
            self._out.show(line)
        return line

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._out.show = self._out.print


class StepLog:
    """Writes each step's metrics, samples and line of the log, and feeds the trackers.

    The steps that end during one write go into the next together, so a slow volume builds up no backlog.
    """

    def __init__(
        self, run: RunDirectory, trackers: Trackers, console: Console, fence: Callable[[], None]
    ) -> None:
        self._run, self._trackers, self._console, self._fence = run, trackers, console, fence
        self._pending: deque[tuple[Record, StepOutput, str]] = deque()
        self._error: Exception | None = None

    def add(self, record: Record, report: StepOutput, line: str) -> None:
        """Have a step written, and return at once. Raises the error of an earlier write."""
        self._raise_if_failed()
        self._pending.append((record, report, line))
        files.write_behind(self._write)

    def wait(self) -> None:
        """Wait until the steps so far are written, and raise if one could not be."""
        files.wait_for_writes()
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def _write(self) -> None:
        steps = [self._pending.popleft() for _ in range(len(self._pending))]
        if not steps or self._error:  # to go on after an error would leave a gap
            return
        try:
            self._fence()
            self._run.train_samples.append(
                {"step": record["step"]} | sample for record, report, _ in steps for sample in report.samples
            )
            self._run.metrics.append(record for record, _, _ in steps)
            self._run.update_result(step=steps[-1][0]["step"])
            self._console.keep("\n".join(line for _, _, line in steps))
            for record, report, _ in steps:
                self._trackers.log(record, report)
            self._trackers.flush()
        except Exception as error:
            self._error = error
