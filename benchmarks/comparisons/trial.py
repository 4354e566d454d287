"""One seed of one comparison: its folders, its runs, and the models that they export."""

import json
import shutil
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from trainer import api
from trainer.runs import files
from trainer.runs.directory import RunDirectory
from trainer.runs.records import to_lines
from trainer.spec import yaml_io

HELD_OUT = Path(__file__).resolve().parent.parent / "held_out"
FIRST_TEST_SEED = 100  # lower seeds are for tuning, and get a public data set's validation split


@dataclass(frozen=True)
class Trial:
    seed: int
    folder: Path
    data: Path | None  # the public data sets

    @property
    def split(self):
        """The split of a public data set that this seed is scored on."""
        return "test" if self.seed >= FIRST_TEST_SEED else "val"

    @contextmanager
    def shared(self):
        """Yield the trial of seed 0 that makes what all seeds start from, to one process at a time."""
        (folder := self.folder.parent / "shared").mkdir(exist_ok=True)
        with FileLock(folder / "lock"):
            yield Trial(0, folder, self.data)

    def train(self, name, job, settings=None):
        """Run a template or a job's dictionary on one thread, unless that run has finished."""
        settings = settings or {}
        if isinstance(job, dict):
            job = self.write(f"{name}.yaml", yaml_io.dump(job))
        each_stage = {
            "first." * depth + key: value
            for depth in range(len(api.load(job, settings).stages()))
            for key, value in (("seed", self.seed), ("train.threads", 1))
        }
        result = api.run(api.load(job, settings | each_stage), self.folder / name, procs=1)
        if result.status != "succeeded":
            sys.exit(f"{result.folder} has stopped; the same command goes on from its checkpoint")
        # A finished run needs only its export, and all the runs' checkpoints would take tens of GB.
        for checkpoints in list(result.folder.glob("**/checkpoints/step-*")):
            shutil.rmtree(checkpoints)
        return result

    def write(self, name, content):
        """Write text or rows into the trial's folder, and return the file's path."""
        (self.folder / name).write_text(content if isinstance(content, str) else to_lines(content))
        return str(self.folder / name)

    def once(self, name, measure):
        """Return what `measure` returns, which is kept so that a later start need not call it again."""
        file = self.folder / f"{name}.json"
        if not file.exists():
            files.write_json(file, measure())
        return json.loads(file.read_text())


def reopened(result, split, settings=None):
    """Return a run's export in this process, with other settings."""
    import torch

    from trainer import inference
    from trainer.launch.trained import Trained

    torch.set_num_threads(1)
    overrides = [f"{key}={json.dumps(value, default=str)}" for key, value in (settings or {}).items()]
    job = Trained.find(result.folder, overrides, split=split).job
    return inference.open_export(job, RunDirectory(result.folder), [split])


def evaluated(result, split, settings=None):
    """Return the metrics of a run's export on a split, with other settings."""
    return reopened(result, split, settings).evaluate(split).metrics


def picked(metrics, *names):
    return {name: metrics[name] for name in names if metrics.get(name) is not None}


def training_records(result):
    return [record for record in RunDirectory(result.folder).metrics if record["split"] == "train"]
