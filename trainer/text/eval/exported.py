"""A language model's export, as `rlk eval` and `rlk predict` use it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from trainer.engine.method import Context, StepOutput
from trainer.pretrained import PretrainedSource
from trainer.runs.directory import RunDirectory
from trainer.runs.records import Record
from trainer.text.config.job import TextJob
from trainer.text.data.dataset import PromptDataset
from trainer.text.eval.evaluator import Evaluator
from trainer.text.generation.simple import LogitsHook
from trainer.text.loader import ModelLoader
from trainer.text.models.language_model import Policy
from trainer.text.rollout.rollout import Rollout


class ExportedModel:
    """An exported `model`, ready to predict and to evaluate some splits. A method may replace `policy`."""

    def __init__(self, job: TextJob, context: Context, folder: Path, splits: Iterable[str]) -> None:
        source, start = sources_of_export(job, folder)
        self.dataset = PromptDataset(job, context, splits, source)
        self.loader = ModelLoader(job, context, self.dataset, start=start, trains=False)
        job = self.loader.job
        self.evaluator = Evaluator(
            job, context, self.dataset, self.loader, Rollout(job, context, self.dataset)
        )
        self.model = self.loader.load_frozen()
        self.loader.start_engine(self.model)
        self.policy: Policy | LogitsHook = self.model

    def evaluate(self, split: str) -> StepOutput:
        return self.evaluator.evaluate(self.policy, split)

    def predict(self, rows: Sequence[Record]) -> Iterable[Record]:
        return self.evaluator.predict(self.policy, rows)


def sources_of_export(job: TextJob, folder: Path) -> tuple[PretrainedSource, PretrainedSource]:
    """Return the exported model in `folder`, and the model that its run started from."""
    run, start = RunDirectory(folder.parent), PretrainedSource.of(job.model)
    # A small model's folder is kept inside the run, under a relative name.
    kept = run.path / run.resolved_stages(job)[-1].model.name
    exported = PretrainedSource(str(folder), trust_remote_code=job.model.trust_remote_code)
    if start.base and (run.path / start.base).is_dir():
        start = replace(start, base=str(run.path / start.base))
    return exported, replace(start, name=str(kept)) if kept.is_dir() else start
