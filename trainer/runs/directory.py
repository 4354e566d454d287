"""The names inside a run directory, and its result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.runs import files
from trainer.runs.journal import JournalFolder
from trainer.runs.records import Records
from trainer.spec.fields import ModelRef, replace
from trainer.spec.inputs import hash_file, hash_json
from trainer.spec.job import Job
from trainer.spec.refs import OF_STAGE, RUNS_FOLDER

RESULT_FORMAT = 1


@dataclass(frozen=True)
class RunDirectory:
    """The paths inside one run's directory. Creating the object creates nothing on disk."""

    path: Path

    @classmethod
    def named(cls, folder: Path) -> "RunDirectory":
        """Find a run that has started, by its path or by its name under runs/."""
        run = cls(folder if folder.exists() else RUNS_FOLDER / folder)
        if not run.lock.is_file():
            raise InputError(
                f"{folder} is not a run directory; `rlk fetch NAME DIR` brings one back from a cluster"
            )
        return run

    @property
    def job(self) -> Path:
        """The file with the resolved job, which the ranks load."""
        return self.path / "job.yaml"

    @property
    def lock(self) -> Path:
        """The file with all that a rerun needs; see `Lock`."""
        return self.path / "run.lock.json"

    @property
    def checkpoints(self) -> Path:
        """The folder that holds a folder for each checkpoint."""
        return self.path / "checkpoints"

    @property
    def parent_checkpoints(self) -> Path:
        """The folder in which a branch keeps the checkpoint that it has started from."""
        return self.path / "parent"

    @property
    def export(self) -> Path:
        """The folder of the trained model."""
        return self.path / "export"

    @property
    def samples(self) -> Path:
        """The folder of what the model produced in training and evaluation."""
        return self.path / "samples"

    @property
    def journal(self) -> JournalFolder:
        """What the stage's tools, environments, agents and rewards answered."""
        return JournalFolder(self.path / "journal")

    @property
    def logs(self) -> Path:
        """The folder of the console's log, and of each rank's and each torchrun's."""
        return self.path / "logs"

    @property
    def control(self) -> Path:
        """The folder through which supervisors and ranks coordinate."""
        return self.path / "control"

    @property
    def packages(self) -> Path:
        """The folder into which the job's `requirements` are installed."""
        return self.path / "packages"

    @property
    def metrics(self) -> Records:
        """The metrics, with a record for each training step and each evaluation."""
        return Records(self.path / "metrics.jsonl", ("step", "split"))

    @property
    def train_samples(self) -> Records:
        """The samples that were logged during training."""
        return Records(self.samples / "train.jsonl", ("step",))

    def predictions(self, split: str, step: int) -> Records:
        """Return the model's outputs from the evaluation of a split at a step."""
        return Records(self.samples / f"{split}-{step:06d}.jsonl")

    def thumbnail(self, image: str) -> Path:
        """Return the path of the small copy of an image that samples name as `sha256:HASH`."""
        return self.samples / "images" / f"{image.removeprefix('sha256:')[:32]}.jpg"

    def picture(self, split: str, name: str, step: int) -> Path:
        """Return the path of an image from the evaluation of a split at a step."""
        return self.samples / f"{split}-{name}-{step:06d}.png"

    def rank_log(self, rank: int) -> Path:
        """Return the path of the file with all that a rank printed."""
        return self.logs / f"rank-{rank}.log"

    def check_is_a_run_or_empty(self) -> None:
        """Refuse a path that holds other things than a run, or than what is written before one starts."""
        others = set(self.path.glob("*")) - {self.logs, self.parent_checkpoints}
        if self.path.is_file() or (others and not self.control.exists() and not self.lock.exists()):
            raise InputError(f"{self.path} is neither a run directory nor empty; choose another")

    def has_export(self) -> bool:
        """Return whether the trained model's weights are there."""
        return any(self.export.rglob("*.safetensors"))

    def hash_export(self) -> str:
        """Return the SHA-256 of the export's one file of weights, or else of all such files' hashes."""
        weights = sorted(self.export.rglob("*.safetensors"))
        hashes = {file.relative_to(self.export).as_posix(): hash_file(file) for file in weights}
        return next(iter(hashes.values())) if len(hashes) == 1 else hash_json(hashes)

    def has_damaged_export(self) -> bool:
        """Return whether the export's weights differ from those that the run wrote. This reads them all."""
        return (written := self.result().get("weights_sha256")) is not None and written != self.hash_export()

    def check_export(self) -> None:
        """Raise `InputError` if the export's weights are not those that the run wrote."""
        if self.has_damaged_export():
            names = ", ".join(sorted(file.name for file in self.export.rglob("*.safetensors")))
            raise InputError(
                f"{self.export} is damaged: the weights in {names} are not those that the run wrote. The "
                "command that trained the run exports it again, and `rlk fetch` copies a cluster's again"
            )

    def is_finished(self) -> bool:
        """Return whether the run has succeeded, and still has its export."""
        return self.result().get("status") == "succeeded" and self.has_export()

    def is_finished_and_whole(self) -> bool:
        """Return whether the run has succeeded, and its export is as it was written."""
        return self.is_finished() and not self.has_damaged_export()

    def stages(self, job: Job) -> list["RunDirectory"]:
        """Return a run directory for each of `job.stages()`; the last is this one."""
        return [*(self.earlier_stage(n, stage.method) for n, stage in enumerate(job.stages()[:-1])), self]

    def earlier_stage(self, number: int, method: str) -> "RunDirectory":
        """Return the directory of a stage before the last. `number` counts from 0."""
        return RunDirectory(self.path / "stages" / f"{number + 1}-{method}")

    def resolved_stages(self, job: Job) -> list[Job]:
        """Return `job.stages()`, each with the paths of the earlier exports that it starts from or names."""
        exports = [ModelRef(each.export.absolute()) for each in self.stages(job)]
        resolved, start = [], None
        for stage, export in zip(job.stages(), exports, strict=True):
            for key, ref in stage.stage_refs().items():
                assert stage.first
                stage = replace(
                    stage, key, exports[stage.first.stage_number(ref.removeprefix(OF_STAGE)) or 0]
                )
            if start:
                stage = replace(stage, ("model", "name"), start)
            elif stage.first:  # the base of an adapter is found and pinned for the first stage alone
                for name in (
                    {"base", "base_revision"} & set(dict(stage.model)) & set(dict(job.stages()[0].model))
                ):
                    stage = replace(stage, ("model", name), getattr(job.stages()[0].model, name))
            resolved.append(stage)
            start = export if stage.passes_its_model_on else start
        return resolved

    def result(self) -> dict[str, Any]:
        """Return result.json, with the run's status and step, or {} if there is none yet."""
        files.wait_for_writes()
        result = files.read_json(self.path / "result.json")
        files.check_format(result, RESULT_FORMAT, self.path / "result.json")
        return result

    def update_result(self, **changes: Any) -> None:
        """Set fields of result.json; None removes one."""
        result = {"format": RESULT_FORMAT, "status": "running", "step": 0} | self.result() | changes
        files.write_json(self.path / "result.json", {k: v for k, v in result.items() if v is not None})
