"""Copy metrics and media to W&B and TensorBoard. A tracker that fails does not fail the run."""

import html
import io
import json
import math
import os
import sys
import textwrap
import time
import uuid
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from trainer.engine.method import StepOutput, StopRequestedError
from trainer.errors import Exit
from trainer.runs import files
from trainer.runs.directory import RunDirectory
from trainer.runs.records import Record, Records, readable
from trainer.spec import yaml_io
from trainer.spec.job import Job
from trainer.spec.masking import WITHHELD

Say = Callable[[str], None]

_SAMPLES_SHOWN = 32
_TRAINING_SAMPLES_EVERY = 10  # steps; W&B stores each table as a file of its own
_PATIENCE_SECONDS = 30
_RETRY_SECONDS = 600.0  # the first wait for a server that was out of reach; each later one is twice as long
_DELETED = "previously created and deleted"
_X_AXIS = "train/global_step"  # as in transformers and TRL


def _scalars(record: Record) -> dict[str, float]:
    return {
        name: value for name, value in record.items() if name not in ("step", "split") and value is not None
    }


def _image(png: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(png)).convert("RGB")


def _table(step: int, split: str, report: StepOutput) -> tuple[list[str], list[list[str]]]:
    """Return the first samples of an evaluation, or of every few training steps, as text."""
    is_due = split != "train" or step == 1 or step % _TRAINING_SAMPLES_EVERY == 0
    samples = report.samples[:_SAMPLES_SHOWN] if is_due else []
    names = list(dict.fromkeys(name for sample in samples for name in readable(sample)))
    values = ([sample.get(name) for name in names] for sample in samples)
    return names, [
        [each if isinstance(each, str) else json.dumps(each, default=str) for each in row] for row in values
    ]


class _TensorBoard:
    """Writes a run's metrics and media as TensorBoard's event files."""

    def __init__(self, job: Job, run: RunDirectory, step: int, say: Say) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides what an interrupted attempt logged after its last checkpoint.
        self._writer = SummaryWriter(str(run.path / "tensorboard"), purge_step=step + 1)
        self._text("job", yaml_io.dump(job.to_dict()), step)

    def log(self, step: int, split: str, scalars: dict[str, float], report: StepOutput) -> None:
        writer = self._writer
        for name, value in scalars.items():
            writer.add_scalar(f"{split}/{name}", value, step)
        for name, png in report.pictures.items():
            writer.add_image(f"{split}/{name}", np.array(_image(png)), step, dataformats="HWC")
        for name, values in report.histograms.items():
            writer.add_histogram(f"{split}/{name}", np.array(values), step)
        for name, text in report.texts.items():
            self._text(f"{split}/{name}", text, step)
        names, rows = _table(step, split, report)
        if rows:
            self._text(
                f"{split}/samples", yaml_io.dump([dict(zip(names, row, strict=True)) for row in rows]), step
            )

    def flush(self) -> None:
        self._writer.flush()

    def close(self, error: BaseException | None) -> None:
        self._writer.close()

    def _text(self, name: str, text: str, step: int) -> None:
        self._writer.add_text(
            name, textwrap.indent(text, "    "), step
        )  # indented, it is not read as Markdown


class _WandB:
    """Sends each record of metrics.jsonl once, as a row of one W&B run.

    W&B drops a row whose own step is not above all that it has, and a resume may add an evaluation to the
    last training step. So W&B's step only numbers the rows, and the charts take the training step from them.

    A stop is reported as a preemption, and an error as a failure. A run whose rank 0 is killed shows as
    crashed. A resume sends the metrics that W&B lacks, without pictures, histograms or training samples.
    """

    def __init__(self, job: Job, run: RunDirectory, step: int, say: Say) -> None:
        self._job, self._directory, self._say = job, run, say
        self._state_file = run.control / "wandb.json"
        self._retry_at, self._wait = math.inf, _RETRY_SECONDS
        self._start()

    def _start(self) -> None:
        """Open the W&B run, offline if need be, and send it the records that it lacks."""
        import wandb

        try:
            self._run = self._init_online()
            self._retry_at = math.inf
        except Exception as error:  # no key, or no server
            self._run = self._init(mode="offline")
            if self._retry_at == math.inf:
                cause, folder = str(error).strip().partition("\n")[0], self._directory.path / "wandb"
                self._say(f"warning: no W&B ({cause}); `wandb sync` can send {folder} later")
            if not isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError):
                self._retry_at, self._wait = time.monotonic() + self._wait, 2 * self._wait
        self._catch_up()

    def _init_online(self) -> Any:
        """Open the run on the server, under a new id if it has been deleted there."""
        try:
            return self._init()
        except Exception as error:
            # W&B asks again until it times out, and leaves the server's answer in its log alone.
            log = self._directory.path / "wandb" / "debug-internal.log"
            if _DELETED not in str(error) + (log.read_text(errors="replace") if log.is_file() else ""):
                raise
        self._say("the W&B run has been deleted, so a new one gets the whole curve")
        files.write_json(self._state_file, {"id": uuid.uuid4().hex})
        return self._init()

    def _init(self, **options: Any) -> Any:
        import wandb

        state = files.read_json(self._state_file) or {"id": uuid.uuid4().hex}
        files.write_json(self._state_file, state)
        naming: dict[str, Any] = self._job.wandb.model_dump()
        naming["name"] = self._job.wandb.name or os.environ.get("WANDB_NAME", self._directory.path.name)
        settings = wandb.Settings(
            init_timeout=_PATIENCE_SECONDS,
            finish_timeout=_PATIENCE_SECONDS,
            api_key=WITHHELD.get("WANDB_API_KEY"),
        )
        try:
            return wandb.init(
                id=state["id"],
                resume="allow",
                dir=self._directory.path,
                config=self._job.to_dict(),
                settings=settings,
                **naming | options,
            )
        except Exception:
            wandb.teardown()  # or its service holds on to the run's id, and refuses it
            raise

    def _catch_up(self) -> None:
        """Send the records of metrics.jsonl that the run lacks."""
        run, state = self._directory, files.read_json(self._state_file)
        self._run.define_metric(_X_AXIS)
        self._run.define_metric("*", step_metric=_X_AXIS)
        self._rows = Records(run.control / "wandb-rows.jsonl", ("step", "of"))
        # A kill loses the rows that were on their way. Only a server can say which those are.
        on_the_server = 0 if self._run.offline else self._run.step
        self._rows.rewind(sys.maxsize if self._run.offline else on_the_server - 1)
        rows = list(self._rows)
        self._unrecorded: list[Record] = []
        self._sent = {tuple(row["of"]) for row in rows}
        as_released = state.get("sent", [-1])[0]  # the last step that an earlier rlk has sent
        self._next = max(on_the_server, as_released + 1, *(row["step"] + 1 for row in rows[-1:]))
        for record in run.metrics:
            if (record["step"], record["split"]) not in self._sent:
                samples = islice(run.predictions(record["split"], record["step"]), _SAMPLES_SHOWN)
                self.log(record["step"], record["split"], _scalars(record), StepOutput({}, list(samples)))
        self._record_rows()

    def log(self, step: int, split: str, scalars: dict[str, float], report: StepOutput) -> None:
        import wandb

        if (step, split) in self._sent:
            return
        logged: dict[str, Any] = dict(scalars)
        logged |= {name: wandb.Image(_image(png)) for name, png in report.pictures.items()}
        logged |= {name: wandb.Histogram(values) for name, values in report.histograms.items()}
        logged |= {name: wandb.Html(f"<pre>{html.escape(text)}</pre>") for name, text in report.texts.items()}
        names, rows = _table(step, split, report)
        logged |= {"samples": wandb.Table(columns=names, data=rows)} if rows else {}
        row = {f"{split}/{name}": value for name, value in logged.items()} | {_X_AXIS: step}
        self._run.log(row, step=self._next, commit=True)
        self._unrecorded.append({"step": self._next, "of": [step, split]})
        self._sent.add((step, split))
        self._next += 1

    def flush(self) -> None:
        """Record the rows that have gone out, and try a server that was out of reach again if that is due."""
        import wandb

        self._record_rows()
        if time.monotonic() >= self._retry_at:
            self._run.finish()
            wandb.teardown()
            files.wait_for_writes()  # so that metrics.jsonl has all that was logged offline
            self._start()
            if not self._run.offline:
                self._say("W&B answers again, and has been sent the whole curve")

    def _record_rows(self) -> None:
        self._rows.append(self._unrecorded)
        self._unrecorded.clear()

    def close(self, error: BaseException | None) -> None:
        is_stopped = isinstance(error, StopRequestedError)
        try:
            self._record_rows()
        finally:
            if is_stopped:
                self._run.mark_preempting()
            self._run.finish(int(Exit.STOPPED if is_stopped else Exit.FAILED if error else Exit.OK))


class Trackers:
    """The trackers of a job's `report_to`. One that fails is dropped, with a warning."""

    def __init__(self, job: Job, run: RunDirectory, step: int, say: Say) -> None:
        self._say = say
        self._open: dict[str, Any] = {}
        for name in job.report_to:
            kind = {"wandb": _WandB, "tensorboard": _TensorBoard}[name]
            if tracker := self._attempt(name, partial(kind, job, run, step, say)):
                self._open[name] = tracker

    def log(self, record: Record, report: StepOutput) -> None:
        """Send a step's or an evaluation's metrics and media to each tracker."""
        scalars = _scalars(record)
        for name, tracker in list(self._open.items()):
            self._attempt(name, partial(tracker.log, record["step"], record["split"], scalars, report))

    def flush(self) -> None:
        """Send what the trackers have buffered. A checkpoint waits for that, as no step is logged twice."""
        for name, tracker in list(self._open.items()):
            self._attempt(name, tracker.flush)

    def close(self, error: BaseException | None = None) -> None:
        """Close the trackers. `error` is what has ended the stage, if it has not finished."""
        for name, tracker in list(self._open.items()):
            self._attempt(name, partial(tracker.close, error))

    def _attempt(self, name: str, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:
            self._open.pop(name, None)
            self._say(f"warning: training goes on without {name}: {error}")
            return None
