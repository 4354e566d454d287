"""Settle a stage's `auto` settings, and pin them in the lock."""

from collections.abc import Callable, Mapping
from typing import Any

from trainer.engine import hardware, micro_batch
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.method import Context
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import PLANNED, Lock, Results, value_at
from trainer.spec.job import Job

_BY_MEMORY = (*PLANNED, "train.micro_batch_size", micro_batch.SETTING)


class AutoSettings:
    """Settles a stage's `auto` settings, as an earlier start did if possible, and notes them in the lock."""

    def __init__(self, job: Job, lock: Lock, ranks: Ranks, prefix: str, earlier: Results) -> None:
        self._job, self._lock, self._ranks, self._prefix = job, lock, ranks, prefix
        self._earlier = earlier
        pins = lock.pins().settings
        self.pinned = {name.removeprefix(prefix): pins[name] for name in pins if name.startswith(prefix)}
        if self.pinned.get("train.device", ranks.device.type) != ranks.device.type:
            self.pinned = {}  # choices made for a GPU do not suit a CPU, nor the reverse
        if lock.ranks != ranks.world_size and not job.train.exact:
            self.pinned.pop("train.threads", None)
        for name in self._to_choose_again():
            self.pinned.pop(name, None)
            for later in range(prefix.count("first.")):  # those stages will see no change
                lock.unsettle("first." * later + name)
        lock.ranks = ranks.world_size
        self.train: dict[str, Any] = {}  # the values in use, by their keys under `train`

    def _to_choose_again(self) -> tuple[str, ...]:
        """Return the settings that were chosen for another number of ranks, or for another kind of GPU."""
        ranks, earlier = self._ranks, self._earlier
        gpu = ranks.gather(hardware.describe(ranks.device).get("gpu"))[0]
        last = earlier.environments[max(earlier.environments)] if earlier.environments else None
        if last and last.hardware.get("gpu") != gpu:
            return _BY_MEMORY
        if (last.ranks if last else self._lock.ranks) in (None, ranks.world_size):
            return ()
        return ("train.shard_size",) if self._job.train.exact else _BY_MEMORY

    def micro_batches(self, context: Context, stage: RunDirectory) -> micro_batch.MicroBatchSchedule:
        """Return the micro-batch of each step, with what the start before found too large for the memory."""
        key, asked = "halve_micro_batch_at", self._job.train.halve_micro_batch_at
        if self._job.train.exact and isinstance(asked, str):
            asked = []  # whether a step runs out of memory depends on the number of ranks
        if not isinstance(asked, str):
            self.train |= {key: asked} if asked else {}
            return micro_batch.MicroBatchSchedule(context, asked, None)
        pinned = self.pinned.get(micro_batch.SETTING, [])
        steps = self._ranks.run_on_main(lambda: micro_batch.with_noted_step(pinned, stage))
        self.record({micro_batch.SETTING: steps})
        if steps:
            self.train[key] = steps
            for environment in self._earlier.environments.values():  # a later step changes nothing for these
                if environment.settings.get(key, []) == pinned:
                    environment.settings[key] = steps
            context.say(f"for lack of memory the micro-batch is halved at step {', '.join(map(str, steps))}")
        return micro_batch.MicroBatchSchedule(context, steps, stage)

    def settle(self, key: str, choose: Callable[[], Any]) -> Any:
        """Return the value of `train.<key>`: the job's, or else the pinned one, or else rank 0's choice."""
        value = getattr(self._job.train, key)
        if value == "auto":
            value = self._ranks.gather(self.pinned.get(f"train.{key}") or choose())[0]
            self.record({f"train.{key}": value})
        self.train[key] = value
        return value

    def record(self, chosen: Mapping[str, Any]) -> None:
        """Pin, in the lock, those of the chosen values that the job left to `auto`."""
        for name, value in chosen.items():
            if value_at(self._job.to_dict(), name) == "auto":
                self._lock.settle(self._prefix + name, value)
