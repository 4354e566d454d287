"""The base of every language-model method: data, a policy, rollouts, a learner, evaluation and export."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from trainer.engine.method import Context, Exported, LoadParts, Method, Stateful, StepOutput
from trainer.engine.optimizer import Optimizer
from trainer.text.data.dataset import PromptDataset
from trainer.text.data.packing import Order
from trainer.text.eval.evaluator import Evaluator, ExportedModel
from trainer.text.generation.simple import LogitsHook
from trainer.text.learner import Learner
from trainer.text.loader import ModelLoader
from trainer.text.models.language_model import LanguageModel, SupportsPredict
from trainer.text.rewards import gym
from trainer.text.rollout.metrics import HealthChecks
from trainer.text.rollout.rollout import Rollout
from trainer.text.rollout.source import RolloutSource
from trainer.text.types import Trajectory


class TextMethod(Method):
    """The base of a language-model method. A subclass calls `build_learner`, and writes `step`.

    `policy` is the model in training, and `distribution` the one that its tokens are drawn from.
    """

    samples_in_training: ClassVar[bool] = True

    def __init__(
        self, job: Any, context: Context, dataset: PromptDataset | None = None, longest: int = 0
    ) -> None:
        """Read the data, build the rewards and metrics, and only then load the policy.

        A method that trains on sequences of its own passes a `dataset` without the split `train`, and the
        length of its `longest` sequence.
        """
        self.context, self.libraries = context, job.libraries()
        if not context.replays:
            gym.check_sandbox(job.data)
        self.dataset = dataset or PromptDataset(job, context)
        self.train_rows = len(self.dataset.examples.get("train", ()))
        self.loader = ModelLoader(job, context, self.dataset, longest)
        self.job: Any = self.loader.job
        job = self.job
        self.longest = self.loader.longest  # the most tokens of a sequence in training
        self.distribution = self.loader.distribution
        self.rollout = Rollout(job, context, self.dataset)
        self.evaluator = Evaluator(job, context, self.dataset, self.loader, self.rollout)
        self.health = HealthChecks(job, context)
        self.policy = self.loader.load_policy(self.prepare_policy)
        if self.samples_in_training or self.dataset.examples or job.sampling.engine != "auto":
            self.loader.start_engine(self.policy)
        else:  # the paged engine's trial would gather a whole copy of a sharded model
            context.settled |= {"sampling.engine": "simple", "sampling.cuda_graphs": False}
        self.source = RolloutSource(self.loader, context, self.rollout, self.policy)

    @staticmethod
    def prepare_policy(master: Any) -> None:
        """Freeze the parts of the newly loaded transformers model that this method has no gradient for."""

    def build_learner(
        self,
        parameters: Iterable[tuple[str, nn.Parameter]] | None = None,
        *,
        models: Sequence[LanguageModel] = (),
        parts: Mapping[str, Stateful] | None = None,
        order: Order = "given",
        keeps_groups: bool = False,
        own_rates: Mapping[str, float] | None = None,
    ) -> None:
        """Set `learner`, `optimizer` and the `parts` that a checkpoint holds.

        By default the optimiser trains the policy. A method with more to train names all its `parameters`,
        the further language `models` that change, and the further `parts`. `order` is explained in `packing`.
        A loss that compares the members of a group says that it `keeps_groups` in one micro-batch.
        `own_rates` gives some of the weights, by name, another learning rate than the job's.
        """
        named = self.policy.named_parameters() if parameters is None else parameters
        self.optimizer = Optimizer(named, self.job, self.context, own_rates=own_rates)
        self.learner = Learner(
            self.job,
            self.context,
            [self.policy, *models],
            self.optimizer,
            self.distribution,
            self.longest,
            order,
            keeps_groups=keeps_groups,
        )
        self.parts = {
            "policy": self.policy,
            **(parts or {}),
            "optimizer": self.optimizer,
            **self.source.parts,
        }
        self.learner.before_update = self.source.before_update

    def load_reference(self) -> SupportsPredict:
        """Return the job's starting model, whatever checkpoint the policy goes on to load."""
        return self.loader.reference(self.policy)

    def sample(
        self,
        step: int,
        group_size: int,
        *,
        refill: int = 0,
        greedy: bool = False,
        hook: LogitsHook | None = None,
        whole: bool = True,
    ) -> list[Trajectory]:
        """Complete each of the step's prompts `group_size` times, and score the completions.

        Every rank gets all the trajectories, group after group. A second call in a step gets the same prompts
        and noise, unless it names another `refill`. With `greedy`, each token is the likeliest one.

        Unless they are to be `whole`, only rank 0 gets the tokens and texts of other ranks' trajectories. The
        others get their lengths and rewards, and the learner brings each rank the tokens of its own passes.
        """
        return self.source.batch(step, group_size, refill=refill, greedy=greedy, hook=hook, whole=whole)

    def report_on_main(self, report: Callable[[], StepOutput]) -> StepOutput:
        """Have rank 0 report a step, since it alone has all trajectories whole. All get its metrics."""
        found = report() if self.context.ranks.is_main else StepOutput({})
        found.metrics = self.context.ranks.run_on_main(lambda: found.metrics)
        return found

    def sample_ahead(self, step: int, group_size: int) -> None:
        """With `sampling.lag`, begin the next step's `sample`. Call it between sampling and training."""
        self.source.prefetch(step + 1, group_size)

    def importance_weights(self, log_ratios: Tensor) -> Tensor | None:
        """Return each token's weight for log p_trainer - log p_sampler, or None if no correction applies."""
        return self.source.importance_weights(log_ratios)

    def close(self) -> None:
        self.source.close()

    def auto_micro_batch_size(self) -> int:
        return self.loader.micro_batch_size(self.policy, self.longest)

    def evaluate(self, split: str) -> StepOutput:
        return self.evaluator.evaluate(self.policy, split)

    def export(self, folder: Path) -> None:
        self.policy.export(folder, self.dataset.renderer, self.job.sampling)

    @classmethod
    def export_checkpoint(cls, job: Any, context: Context, load: LoadParts, folder: Path) -> None:
        """Load the policy alone, with no data, reward or optimiser, unless the export holds more than it."""
        if cls.export is not TextMethod.export:
            return super().export_checkpoint(job, context, load, folder)
        dataset = PromptDataset(job, context, splits=[])
        policy = ModelLoader(job, context, dataset, trains=False).load_policy(
            cls.prepare_policy, to_export=True
        )
        load({"policy": policy})
        policy.export(folder, dataset.renderer, job.sampling)

    @classmethod
    def open_export(cls, job: Any, context: Context, folder: Path, splits: Sequence[str]) -> Exported:
        return ExportedModel(job, context, folder, splits)
