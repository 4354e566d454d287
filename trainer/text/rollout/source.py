"""Where a method gets each step's trajectories: from the present weights, or with a lag from older ones.

With vLLM and a lag, a step's rollouts are sampled while the step before it trains, by the weights that that
step began with. They overlap by one step, however long either side takes. So the rollouts in flight need no
saving: a checkpoint holds the older weights too, and a resume draws the same rollouts from them again.

Any further lag is that of `Rounds`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean
from threading import Thread

import torch
from torch import Tensor

from trainer.engine.distributed.sharding import local, local_shard
from trainer.engine.method import Context, Stateful
from trainer.rl.maths import bounded_exp, importance_weights
from trainer.text.data.packing import groups_of
from trainer.text.generation.generator import Generator
from trainer.text.generation.simple import LogitsHook
from trainer.text.loader import ModelLoader
from trainer.text.models.mixed_precision import has_a_centred_head
from trainer.text.models.trainable import TrainableModel
from trainer.text.rollout.rollout import Rollout, UnscoredRollouts
from trainer.text.rollout.rounds import Rounds
from trainer.text.types import Trajectory, has_equal_rewards


class RolloutSource:
    """This gives a method each step's groups. It owns the lag, its `parts` and the importance weights."""

    def __init__(
        self, loader: ModelLoader, context: Context, rollout: Rollout, policy: TrainableModel
    ) -> None:
        self._job, self._loader, self._context = loader.job, loader, context
        self._rollout, self._policy, engine = rollout, policy, loader.engine
        # Whether the loss should take `importance_weights`.
        sampling = self._job.sampling
        self.needs_correction = (
            bool(sampling.lag or (engine and engine.is_remote)) and sampling.vllm.correction != "none"
        )
        self._lag = _Lag(engine, policy, context) if engine and sampling.overlaps else None
        self.parts: dict[str, Stateful] = {"lagged": self._lag} if self._lag else {}
        self._rounds = Rounds(loader, context, rollout) if sampling.round_tokens else None
        self.parts |= {"rounds": self._rounds} if self._rounds else {}
        self.parts |= {"lengths": rollout.lengths} if rollout.lengths else {}
        sources = loader.dataset.sources.items()
        self._curricula = {name: each.curriculum for name, each in sources if each.curriculum}
        self.parts |= {f"curriculum_{name or 'train'}": each for name, each in self._curricula.items()}
        if self._lag:  # an evaluation must not change the weights under the rollouts that are ahead
            rollout.before_sync = self._lag.wait

    def batch(
        self,
        step: int,
        group_size: int,
        *,
        refill: int = 0,
        greedy: bool = False,
        hook: LogitsHook | None = None,
        whole: bool = True,
    ) -> list[Trajectory]:
        """Return all ranks' scored trajectories of a step, as `TextMethod.sample` describes them."""
        generator, context = self._loader.generator(hook or self._policy), self._context
        generate = partial(self._generate, generator, step, group_size, refill, greedy)
        with context.phase("sample"):
            if self._lag:
                unscored = self._lag.take(step, (step, group_size, refill, greedy), generate)
            else:
                generator.sync_weights()
                unscored = generate()
        drawn = self._rollout.score(unscored, whole=whole)
        if self._rounds and not (refill or greedy):
            self._rounds.keep()
        elif self._rounds:
            for each in drawn:
                each.policy_versions = [(max(0, step - 1 - self._job.sampling.overlaps), each.sampled_count)]
        if self._rollout.lengths and not (refill or greedy):
            tokens = [sum(each.sampled_count for each in group) for group in groups_of(drawn)]
            self._rollout.lengths.observe(step, unscored.examples, tokens)
        for name, curriculum in self._curricula.items() if group_size > 1 and not greedy else ():
            groups = zip(unscored.examples, groups_of(drawn), strict=True)
            own = [
                (each.number or 0, not has_equal_rewards(group))
                for each, group in groups
                if each.source == name
            ]
            curriculum.observe(step, refill, own)
        context.note("data", [each.ids for each in unscored.examples])
        context.note("samples", [own.completion_ids for each in drawn for own in each.sequences])
        context.note("rewards", [each.reward for each in drawn])
        return drawn

    def prefetch(self, step: int, group_size: int) -> None:
        """With a lag, begin the rollouts of a step while the one before it trains."""
        if self._lag and step <= min(self._job.train.until or self._context.steps, self._context.steps):
            generate = partial(
                self._generate, self._loader.generator(self._policy), step, group_size, 0, False
            )
            with self._context.phase("sample"):
                self._lag.start(step, (step, group_size, 0, False), generate)

    def before_update(self, step: int) -> None:
        """With a lag, keep the weights that a step began with."""
        if self._lag:
            self._lag.keep(step)

    def importance_weights(self, log_ratios: Tensor) -> Tensor | None:
        """Return each token's weight for log p_trainer - log p_sampler, or None if no correction applies."""
        settings = self._job.sampling.vllm
        if not self.needs_correction:
            return None
        return importance_weights(log_ratios, settings.cap, masks=settings.correction == "mask")

    def importance_metrics(self, log_ratios: Tensor) -> dict[str, float | None]:
        """Return the mean weight of some tokens and the share that the cap has changed, if any applies."""
        if (weights := self.importance_weights(log_ratios)) is None:
            return {}
        capped = (weights != bounded_exp(log_ratios)).double().mean().item()
        return {"importance_weight": weights.mean().item(), "importance_capped": capped}

    def age_metrics(self, trained: Sequence[Trajectory]) -> dict[str, float]:
        """With rounds, return by how many steps the weights that drew a token are behind, on average."""
        if not (runs := [run for each in trained for run in each.policy_versions if run[1]]):
            return {}
        versions, lengths = zip(*runs, strict=True)
        return {"policy_age": self._context.steps_done - fmean(versions, lengths)}

    def curriculum_metrics(self, step: int) -> dict[str, float]:
        """Return the shares of each source's rows that were new, and that taught, as a step began."""
        return {
            f"{f'sources/{name}/' if name else ''}curriculum/{figure}": share
            for name, each in self._curricula.items()
            for figure, share in each.shares(step).items()
        }

    def close(self) -> None:
        """Drop the rollouts that are ahead, and close the environments and the engine."""
        if self._lag:
            self._lag.close()
        if self._rounds:
            self._rounds.close()
        self._rollout.close()
        if self._loader.engine:
            self._loader.engine.close()

    def _generate(
        self, generator: Generator, step: int, group_size: int, refill: int, greedy: bool
    ) -> UnscoredRollouts:
        if self._rounds and not (refill or greedy):
            return self._rounds.draw(generator, step, group_size)
        examples, params = (
            self._loader.dataset.batch(step, refill),
            replace(self._loader.sampling, greedy=greedy),
        )
        with self._context.journal.of_step(step):  # with a lag, the step before is still training
            first = refill * len(examples)
            return self._rollout.generate(generator, params, examples, group_size, ("sample", step), first)


class _Lag:
    """This holds the weights that sample the next step, as a part of a checkpoint, and the rollouts ahead."""

    loads_in_place = True

    def __init__(self, generator: Generator, policy: TrainableModel, context: Context) -> None:
        self._generator, self._policy = generator, policy
        # A server sees a whole model only as it is rounded, unless something is added to it first.
        dtype = torch.float32 if policy.lora or has_a_centred_head(policy.master) else context.dtype
        self._older = {name: each.to(dtype, copy=True) for name, each in policy.state_dict().items()}
        self._ahead: tuple[object, Future[UnscoredRollouts]] | None = None
        self._served: tuple[int, int | None] | None = None  # a step, and the version that samples it
        self._kept_at = 0

    def take(self, step: int, key: object, generate: Callable[[], UnscoredRollouts]) -> UnscoredRollouts:
        """Return the rollouts that were started under `key`, or `generate` them by the step's weights."""
        self.wait()
        if self._ahead and self._ahead[0] == key:
            (_, future), self._ahead = self._ahead, None
            return future.result()
        if self._served != (step, self._generator.synced_version):  # after a resume or an evaluation
            with self._older_weights():
                self._generator.sync_weights()
            self._served = step, self._generator.synced_version
        return generate()

    def start(self, step: int, key: object, generate: Callable[[], UnscoredRollouts]) -> None:
        """Give the engine the present weights, and begin to `generate` the rollouts of the next `step`."""
        self.wait()
        self._generator.sync_weights()
        self._served, future = (step, self._generator.synced_version), Future[UnscoredRollouts]()

        def work() -> None:
            try:
                future.set_result(generate())
            except BaseException as error:
                future.set_exception(error)

        self._ahead = key, future
        Thread(target=work, name="rollouts ahead", daemon=True).start()

    def wait(self) -> None:
        """Wait until the rollouts that are ahead have been sampled."""
        if self._ahead:
            wait([self._ahead[1]])

    def keep(self, step: int) -> None:
        """Copy the weights that a step began with, just before its first update."""
        if self._kept_at != step:
            self._kept_at = step
            for name, weight in self._policy.state_dict().items():
                local(self._older[name]).copy_(local(weight))

    def close(self) -> None:
        """Drop the rollouts that are ahead. After a stop they end by themselves."""
        self.wait()
        if self._ahead and not self._ahead[1].exception():
            self._ahead[1].result().close()

    def state_dict(self) -> Mapping[str, Tensor]:
        return self._older

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, own in self._older.items():
            local(own).copy_(local_shard(own, state[name]))

    @contextmanager
    def _older_weights(self) -> Iterator[None]:
        weights = {name: local(each) for name, each in self._policy.state_dict().items()}
        present = {name: each.to("cpu", copy=True) for name, each in weights.items()}

        def put(values: Mapping[str, Tensor]) -> None:
            for name, each in weights.items():
                each.copy_(local(values[name]))
            self._policy.refresh()

        put(self._older)
        try:
            yield
        finally:
            put(present)
