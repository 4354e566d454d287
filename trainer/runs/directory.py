"""The names inside a run directory, and its result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.runs import files
from trainer.runs.records import Records
from trainer.spec.job import Job
from trainer.spec.refs import RUNS_FOLDER

RESULT_FORMAT = 1


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def named(cls, folder: Path) -> "RunDirectory":
        """One that has started, by its path or by its name under runs/."""
        run = cls(folder if folder.exists() else RUNS_FOLDER / folder)
        if not run.lock.is_file():
            raise InputError(
                f"{folder} is not a run directory; `rlk fetch NAME DIR` brings one back from a cluster"
            )
        return run

    @property
    def job(self) -> Path:
        return self.path / "job.yaml"

    @property
    def lock(self) -> Path:
        return self.path / "run.lock.json"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def export(self) -> Path:
        return self.path / "export"

    @property
    def samples(self) -> Path:
        return self.path / "samples"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def control(self) -> Path:
        return self.path / "control"

    @property
    def packages(self) -> Path:
        return self.path / "packages"

    @property
    def metrics(self) -> Records:
        return Records(self.path / "metrics.jsonl")

    @property
    def train_samples(self) -> Records:
        return Records(self.samples / "train.jsonl")

    def predictions(self, split: str, step: int) -> Records:
        return Records(self.samples / f"{split}-{step:06d}.jsonl")

    def picture(self, split: str, name: str, step: int) -> Path:
        return self.samples / f"{split}-{name}-{step:06d}.png"

    def stages(self, job: Job) -> list["RunDirectory"]:
        """A directory for each of `job.stages()`; the last is this one."""
        earlier = enumerate(job.stages()[:-1], 1)
        return [*(RunDirectory(self.path / "stages" / f"{n}-{stage.method}") for n, stage in earlier), self]

    def result(self) -> dict[str, Any]:
        result = files.read_json(self.path / "result.json")
        files.check_format(result, RESULT_FORMAT, self.path / "result.json")
        return result

    def update_result(self, **changes: Any) -> None:
        """Set fields of result.json; None removes one."""
        result = {"format": RESULT_FORMAT, "status": "running", "step": 0} | self.result() | changes
        files.write_json(self.path / "result.json", {k: v for k, v in result.items() if v is not None})
