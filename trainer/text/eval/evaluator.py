"""Score a policy in training, or an export, on a split of the data, and answer a user's prompts."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Protocol

from more_itertools import chunked

from trainer.data.rows import Row
from trainer.engine.method import Context, StepOutput, ToolError
from trainer.errors import suggest
from trainer.pretrained import PretrainedSource
from trainer.runs.directory import RunDirectory
from trainer.runs.records import Record
from trainer.text.config.agent import likely_request
from trainer.text.config.job import TextJob
from trainer.text.config.prompts import check_prompt, is_chat
from trainer.text.data.dataset import PromptDataset
from trainer.text.eval.likelihood import Evaluation
from trainer.text.eval.metrics import Metrics
from trainer.text.generation.simple import LogitsHook
from trainer.text.loader import ModelLoader
from trainer.text.models.head import Distribution
from trainer.text.models.language_model import Policy
from trainer.text.rollout.metrics import rollout_metrics
from trainer.text.rollout.rollout import Rollout
from trainer.text.types import Group, Trajectory
from trainer.usercode.rewards import mean
from trainer.usercode.settings import by_unique_names


class SupportsEvaluate(Protocol):
    """Something that scores a policy on the splits of a data set, as `Evaluator` does."""

    dataset: PromptDataset

    def evaluate(self, policy: Policy | LogitsHook, split: str) -> StepOutput:
        """Return a policy's metrics and samples on a split."""

    def predict(self, policy: Policy | LogitsHook, rows: Sequence[Record]) -> Iterable[Record]:
        """Yield a record with a completion for each row's prompt."""


class Evaluator:
    """This generates as the job's `evaluation` section says, and reports its rewards and metrics."""

    def __init__(
        self, job: TextJob, context: Context, dataset: PromptDataset, loader: ModelLoader, rollout: Rollout
    ) -> None:
        self._job, self._context, self.dataset = job, context, dataset
        self._loader, self._rollout, self._params = loader, rollout, loader.evaluation
        self._metrics = Metrics(job.metrics if set(dataset.examples) - {"train"} else [], context)
        if job.metrics and not job.eval_splits():
            context.say("the job has no val or test data, so its metrics are not computed")

    def evaluate(self, policy: Policy | LogitsHook, split: str) -> StepOutput:
        """Return a policy's rewards and metrics on a split, and its completions. All ranks call this."""
        return self.measure(policy, split, self.draw(policy, split))

    def draw(self, policy: Policy | LogitsHook, split: str) -> list[Trajectory]:
        """Return `evaluation.samples` scored completions of each row in turn, always with the same noise."""
        examples, params, samples = self.dataset.examples[split], self._params, self._job.evaluation.samples
        generator = self._loader.generator(policy, params)
        size = max(1, self._job.sampling.max_sequences // samples) * self._context.ranks.dp_size
        if (
            generator.batches_continuously and not self.dataset.of_split(split).job.has_environment
        ):  # environments cost memory
            size = len(examples)
        drawn: list[Trajectory] = []
        for start in range(0, len(examples), size):
            with self._context.phase("sample"):
                self._rollout.sync_weights(generator)
                part = examples[start : start + size]
                unscored = self._rollout.generate(generator, params, part, samples, ("evaluate",), start)
            drawn += self._rollout.score(unscored)
        return self._rollout.with_agents_rewards(drawn)  # so that they do not depend on the batches

    def measure(self, policy: Policy | LogitsHook, split: str, drawn: Sequence[Trajectory]) -> StepOutput:
        """Return the metrics and the records of what `draw` has returned."""
        examples, params, source = self.dataset.examples[split], self._params, self.dataset.of_split(split)
        batch = self._rollout.reward_batch(drawn)
        batch.scored = [each.scored for each in drawn]
        if self._context.exact:  # what the rewards have drawn so far depends on this rank's share
            self._context.reseed(self._job.seed, "measure", split)
        trained = policy.models[0] if isinstance(policy, LogitsHook) else policy
        figures = self._metrics.measure(
            Evaluation(
                batch,
                completions=[Group.of([each]) for each in drawn],
                references=self.dataset.references[split],
                policy=policy,
                start_model=partial(self._loader.reference, trained),
                distribution=Distribution.of(params.processor).untruncated(),
                context=self._context,
                windows=self.dataset.windows[split],
            )
        )
        metrics = rollout_metrics(drawn) | self._pass_metrics(drawn, source.job) | figures.overall
        if self._job.data.max_prompt_tokens and not source.job.has_agent:
            if source.job.environment:  # whose `reset` has added to the prompts
                examples = source.encode([each.row for each in drawn], 0, None)
            metrics["prompts_truncated"] = mean(example.is_truncated for example in examples)
        records = [
            each.record()
            | {name: each.row[name] for name in ("references",) if name in each.row}
            | ({"metrics": own} if own else {})
            for each, own in zip(drawn, figures.each, strict=True)
        ]
        return StepOutput(metrics, records)

    def predict(self, policy: Policy | LogitsHook, rows: Sequence[Record]) -> Iterable[Record]:
        """Yield each row's prompt, a completion of it, and the `text` that `rlk predict` prints.

        For a model that was trained on chats, a prompt of plain text is a user's turn. In a mixture, a
        row's column `source` says whose tools and system prompt it gets; by default the first source's.
        """
        checked = [row if isinstance(row, Row) else Row(row, f"prompt {n}") for n, row in enumerate(rows, 1)]
        for source, own in groupby(checked, self._source_of):
            yield from self._predict(policy, source, list(own))

    def _source_of(self, row: Row) -> PromptDataset:
        sources, name = self.dataset.sources, row.get("source") if self._job.data.mix else None
        if name is not None and not (isinstance(name, str) and name in sources):
            raise row.error(
                f"the source {name!r:.40} is not one of the job's; {suggest(str(name), self._job.data.mix)}"
            )
        return sources[name] if name else next(iter(sources.values()))

    def _predict(
        self, policy: Policy | LogitsHook, source: PromptDataset, checked: list[Row]
    ) -> Iterable[Record]:
        job = source.job
        checked = list(map(job.for_tools, checked)) if job.uses_tools else checked
        for row in map(likely_request, checked) if job.has_agent else checked:
            if not (job.empty_prompts and row.get("prompt") == ""):
                check_prompt(row)
        if not (job.has_agent or all(map(is_chat, checked))) and source.is_trained_on_chats():
            checked = [row if is_chat(row) else _as_a_users_turn(row) for row in checked]
        size, params = job.sampling.max_sequences, self._params
        generator = self._loader.generator(policy, params)
        for start in range(0, len(checked), size):
            batch = source.encode(checked[start : start + size], params.max_new_tokens, "the inputs")
            self._rollout.sync_weights(generator)
            unscored = self._rollout.generate(generator, params, batch, 1, ("predict",), start)
            unscored.close()
            for each in unscored.rollouts:
                if each.agent and not each.sequences:
                    raise ToolError(f"{each.row.where}: the agent has failed: {each.agent.error}")
                prompt, text = each.row["prompt"], each.text
                is_reply = is_chat(each.row) or source.renderer.config.is_encoder_decoder
                record = {"prompt": prompt, "completion": text, "text": text if is_reply else prompt + text}
                own = each.record()
                yield record | ({key: own[key] for key in ("messages", "status", "error") if key in own})

    def _pass_metrics(self, drawn: Sequence[Trajectory], source: TextJob) -> dict[str, float | None]:
        settings = self._job.evaluation
        if settings.samples == 1:
            return {}
        name, first, own = settings.named_pass_reward, drawn[0].scored, by_unique_names(source.rewards)
        # An environment's reward is not known until its class is imported, and only one scores each row.
        weights = {
            key: weight * (key in own or first.parts[key] is not None)
            for key, weight in first.weights.items()
        }
        settings.check_pass_reward(weights)
        rewards = (each.scored.parts[name] if name else each.reward for each in drawn)
        passes = (reward is not None and reward >= settings.pass_threshold for reward in rewards)
        return pass_metrics([sum(row) for row in chunked(passes, settings.samples)], settings.samples)


def _as_a_users_turn(row: Row) -> Row:
    return Row(row | {"prompt": [{"role": "user", "content": row["prompt"]}]}, row.where)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Return the share of all subsets of k out of a row's `samples` that hold one of those that `passed`.

    This is the estimator of Chen et al. (2021).
    """
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def pass_metrics(passed: Sequence[int], samples: int) -> dict[str, float | None]:
    """Return pass@k for the powers of two and for `samples`, from each row's count of samples that passed.

    `pass@k/se` is the standard error over the rows, which covers both the choice of rows and the sampling.
    """
    metrics: dict[str, float | None] = {}
    for k in sorted({samples, *(2**n for n in range(samples.bit_length()))}):
        rows = [pass_at_k(samples, count, k) for count in passed]
        metrics[f"pass@{k}"] = statistics.fmean(rows)
        metrics[f"pass@{k}/se"] = statistics.stdev(rows) / math.sqrt(len(rows)) if rows[1:] else None
    return metrics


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
