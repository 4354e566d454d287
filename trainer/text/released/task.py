"""`Task`: a language-model method's data, models, rollouts and evaluation behind one object.

Methods written against it may give the ranks unequal work under FSDP. So its sharded models are not in
lockstep, and a rank that waits joins the others' passes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from more_itertools import sliced

from trainer.data.rows import Row
from trainer.engine.method import Context, StepOutput
from trainer.errors import InputError
from trainer.pretrained import PretrainedSource
from trainer.runs.records import Record
from trainer.text.config.job import TextJob
from trainer.text.data.dataset import PromptDataset
from trainer.text.eval.evaluator import Evaluator
from trainer.text.generation.hooks import LogitsHook
from trainer.text.loader import ModelLoader
from trainer.text.models.language_model import LanguageModel, Policy, SupportsPredict
from trainer.text.models.trainable import TrainableModel
from trainer.text.released.episodes import Episode, episode_of
from trainer.text.rollout.health import HealthChecks
from trainer.text.rollout.single_turn import Rollout
from trainer.text.types import Example


class Task:
    """A method's data, models, rollouts and evaluation. Each call goes on to the part that does the work."""

    def __init__(
        self,
        job: TextJob,
        context: Context,
        source: PretrainedSource,
        splits: Iterable[str],
        start: PretrainedSource | None = None,
    ) -> None:
        """`start` is the model that training started from, where that is not `source`."""
        _refuse_tools(job)
        dataset = PromptDataset(job, context, splits, source)
        loader = ModelLoader(job, context, dataset, start=start, lockstep=False, trains=start is None)
        job = loader.job
        rollout = Rollout(job, context, dataset)
        self._adopt(
            job,
            loader,
            rollout,
            Evaluator(job, context, dataset, loader, rollout),
            HealthChecks(job, context),
        )
        self._first: LanguageModel | None = None

    @classmethod
    def of_method(cls, method: Any) -> Self:
        """Return a task over the parts of a `TextMethod`."""
        task = cls.__new__(cls)
        task._adopt(method.job, method.loader, method.rollout, method.evaluator, method.health)
        task._first = method.policy
        return task

    @property
    def longest(self) -> int:
        """The most tokens of a sequence. A method whose own are longer sets this before it loads a model."""
        return self.loader.longest

    @longest.setter
    def longest(self, tokens: int) -> None:
        self.loader.longest = tokens

    def micro_batch_size(self, policy: LanguageModel, longest: int | None = None) -> int:
        """Return the most sequences of `longest` tokens that a micro-batch should hold."""
        return self.loader.micro_batch_size(policy, longest or self.longest)

    def load_policy(self, prepare: Callable[[Any], None] | None = None) -> TrainableModel:
        """Return a new copy of the model to train. `prepare` may freeze parts of it first."""
        policy = self.loader.load_policy(prepare)
        self._note(policy)
        return policy

    def load_frozen(self, source: PretrainedSource | None = None) -> LanguageModel:
        """Return a new copy of the model, or of another `source`, that is never trained."""
        model = self.loader.load_frozen(source)
        self._note(model)
        return model

    def load_reference(self) -> SupportsPredict:
        """Return the model that training started from."""
        return self.loader.reference(self._first)

    def batch(self, step: int, refill: int = 0) -> list[Example]:
        """Return the training prompts of a step. Each `refill` is a further batch for the same step."""
        return self.dataset.batch(step, refill)

    def roll_out(self, policy: Policy, step: int, siblings: int, refill: int = 0) -> list[list[Episode]]:
        """Return this rank's share of the step's prompts, each with `siblings` scored completions."""
        _refuse_tools(self._job)
        batch, generator, params = (
            self.batch(step, refill),
            self.loader.generator(policy),
            self.loader.sampling,
        )
        own = self._rollout.run_share(
            generator, params, batch, siblings, ("sample", step), refill * len(batch)
        )
        return list(sliced([episode_of(each, batch[each.group]) for each in own], siblings))

    def watch(self, metrics: Mapping[str, float | None]) -> None:
        """Take a step's metrics, and warn of what they show to be going wrong."""
        self._health.check(metrics)

    def evaluate(self, policy: Policy | LogitsHook, split: str) -> StepOutput:
        """Return a policy's metrics and samples on a split."""
        return self._evaluator.evaluate(policy, split)

    def predict(self, policy: Policy | LogitsHook, rows: Sequence[Record]) -> Iterable[Record]:
        """Yield a record with a completion for each row's prompt."""
        return self._evaluator.predict(policy, rows)

    def export(self, policy: TrainableModel, folder: Path) -> None:
        """Save the policy with its tokenizer and generation settings."""
        policy.export(folder, self.codec, self._job.sampling)

    def encode(self, rows: Sequence[Row], new_tokens: int, called: str | None) -> list[Example]:
        """Tokenise prompts that must leave room for `new_tokens`, as `PromptDataset.encode` does."""
        return self.dataset.encode(rows, new_tokens, called)

    def read_rows(self, split: str) -> Sequence[Row]:
        """Return a split's checked rows."""
        return self.dataset.read_rows(split)

    def _adopt(
        self, job: TextJob, loader: ModelLoader, rollout: Rollout, evaluator: Evaluator, health: HealthChecks
    ) -> None:
        self._job, self.loader, self._rollout, self._evaluator, self._health = (
            job,
            loader,
            rollout,
            evaluator,
            health,
        )
        self.dataset, self.distribution = evaluator.dataset, loader.distribution
        self.codec, self.examples = self.dataset.renderer, self.dataset.examples

    def _note(self, model: LanguageModel) -> None:
        """The first model that is loaded generates, and without its adapters is the reference."""
        if self._first is None:
            self._first = model
            self.loader.start_engine(model)
            if isinstance(model, TrainableModel) and model.as_it_started():
                self.loader.reference(model)


def _refuse_tools(job: TextJob) -> None:
    """An `Episode` has no action mask, so the tools' results would be trained on."""
    if job.uses_tools:
        raise InputError(f"tools: the method {job.method} is built on `Task`, which has rollouts of one turn")
