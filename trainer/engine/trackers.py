"""Copy metrics and media to W&B and TensorBoard. A tracker that fails does not fail the run."""

import html
import io
import textwrap
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from trainer.engine.method import Report
from trainer.runs import files
from trainer.runs.directory import RunDirectory
from trainer.runs.records import Record
from trainer.spec.job import Job


def _image(png: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(png)).convert("RGB")


class _TensorBoard:
    def __init__(self, job: Job, run: RunDirectory, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides what an interrupted attempt logged after its last checkpoint.
        self._writer = SummaryWriter(str(run.path / "tensorboard"), purge_step=step + 1)

    def log(self, step: int, split: str, scalars: dict[str, float], report: Report) -> None:
        writer = self._writer
        for name, value in scalars.items():
            writer.add_scalar(f"{split}/{name}", value, step)
        for name, png in report.pictures.items():
            writer.add_image(f"{split}/{name}", np.array(_image(png)), step, dataformats="HWC")
        for name, values in report.histograms.items():
            writer.add_histogram(f"{split}/{name}", np.array(values), step)
        for name, text in report.texts.items():  # indented, it is not read as Markdown
            writer.add_text(f"{split}/{name}", textwrap.indent(text, "    "), step)

    def close(self) -> None:
        self._writer.close()


class _WandB:
    def __init__(self, job: Job, run: RunDirectory, step: int) -> None:
        import wandb

        remembered = run.control / "wandb.json"
        identity = files.read_json(remembered) or {"id": uuid.uuid4().hex}
        files.write_json(remembered, identity)
        self._run = wandb.init(
            id=identity["id"], resume="allow", name=run.path.name, dir=run.path, config=job.to_dict()
        )

    def log(self, step: int, split: str, scalars: dict[str, float], report: Report) -> None:
        import wandb

        logged: dict[str, Any] = dict(scalars)
        logged |= {name: wandb.Image(_image(png)) for name, png in report.pictures.items()}
        logged |= {name: wandb.Histogram(values) for name, values in report.histograms.items()}
        logged |= {name: wandb.Html(f"<pre>{html.escape(text)}</pre>") for name, text in report.texts.items()}
        self._run.log({f"{split}/{name}": value for name, value in logged.items()}, step=step)

    def close(self) -> None:
        self._run.finish()


class Trackers:
    def __init__(self, job: Job, run: RunDirectory, step: int, say: Callable[[str], None]) -> None:
        self._say = say
        self._open: dict[str, Any] = {}
        for name in job.report_to:
            kind = {"wandb": _WandB, "tensorboard": _TensorBoard}[name]
            if tracker := self._attempt(name, partial(kind, job, run, step)):
                self._open[name] = tracker

    def log(self, record: Record, report: Report) -> None:
        scalars = {
            name: value
            for name, value in record.items()
            if name not in ("step", "split") and value is not None
        }
        for name, tracker in list(self._open.items()):
            self._attempt(name, partial(tracker.log, record["step"], record["split"], scalars, report))

    def close(self) -> None:
        for name, tracker in list(self._open.items()):
            self._attempt(name, tracker.close)

    def _attempt(self, name: str, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:
            self._open.pop(name, None)
            self._say(f"warning: training goes on without {name}: {error}")
            return None
