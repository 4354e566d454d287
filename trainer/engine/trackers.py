"""Copy metrics and pictures to W&B and TensorBoard. A tracker that fails does not fail the run."""

import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from trainer.runs import files
from trainer.runs.directory import RunDirectory
from trainer.runs.records import Record
from trainer.spec.job import Job


class _TensorBoard:
    def __init__(self, job: Job, run: RunDirectory, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides what an interrupted attempt logged after its last checkpoint.
        self._writer = SummaryWriter(str(run.path / "tensorboard"), purge_step=step + 1)

    def log(self, step: int, scalars: dict[str, float], pictures: dict[str, Path]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)
        for name, file in pictures.items():
            import numpy as np
            from PIL import Image

            with Image.open(file) as picture:
                self._writer.add_image(name, np.array(picture.convert("RGB")), step, dataformats="HWC")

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

    def log(self, step: int, scalars: dict[str, float], pictures: dict[str, Path]) -> None:
        import wandb

        self._run.log(scalars | {name: wandb.Image(str(file)) for name, file in pictures.items()}, step=step)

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

    def log(self, record: Record, pictures: dict[str, Path]) -> None:
        metrics = {name: value for name, value in record.items() if name not in ("step", "split")}
        scalars = {f"{record['split']}/{name}": value for name, value in metrics.items() if value is not None}
        named = {f"{record['split']}/{name}": file for name, file in pictures.items()}
        for name, tracker in list(self._open.items()):
            self._attempt(name, partial(tracker.log, record["step"], scalars, named))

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
