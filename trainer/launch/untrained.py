"""Find the model that a job file starts from, and the stage of the job to score it with."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainer.data.notices import notify
from trainer.errors import InputError, suggest
from trainer.launch.prepare import check, install_requirements
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import method_title
from trainer.spec.fields import replace
from trainer.spec.job import Job
from trainer.spec.yaml_io import dotted
from trainer.text.config.job import TextJob


@dataclass(frozen=True)
class Untrained:
    """One stage of a job that has not been run, with the model that the whole job starts from."""

    job: Job

    @classmethod
    def of(cls, job: Job, stage: str | None) -> "Untrained":
        """Check the stage that `--stage` names, by default the last, and give it the job's first model."""
        stages = job.stages()
        titles = [method_title(each.to_dict()) for each in stages]
        named = [n for n, each in enumerate(stages) if stage in (None, each.method, titles[n], str(n + 1))]
        if not named:
            raise InputError(f"--stage: the job has no stage '{stage}'; {suggest(str(stage), titles)}")
        own = stages[number := named[-1]]
        if own.train.from_checkpoint:
            raise InputError("train.from_checkpoint: score that checkpoint in its own run, with --step")
        remedy = "`--stage 1` scores the first stage's start, and in a run `--step 0` scores this stage's"
        for key, ref in own.stage_refs().items():
            raise InputError(f"{dotted(key)}: '{ref}' exists only once that stage is trained. {remedy}")
        if trainers := [n for n in range(number) if stages[n].passes_its_model_on]:
            earlier = " and ".join(titles[n] for n in trainers)
            if not (isinstance(own, TextJob) and isinstance(start := stages[trainers[0]], TextJob)):
                raise InputError(f"{titles[number]} starts from what {earlier} has yet to train. {remedy}")
            own = replace(own, ("model",), start.model)
            notify(
                f"this is the model before {earlier}, which would train it first. In a run, "
                f"{titles[number]} starts from another model and so from other scores"
            )
        check(own := replace(own, ("first",), None))
        return cls(own)

    @contextmanager
    def with_packages(self) -> Iterator[None]:
        """Make the job's `requirements` importable, from a temporary folder where they are not installed."""
        with tempfile.TemporaryDirectory() as scratch:
            if self.job.requirements:
                install_requirements(run := RunDirectory(Path(scratch)), self.job.requirements, None)
                sys.path.insert(0, str(run.packages))
            yield
