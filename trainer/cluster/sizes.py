"""Plan all stages of a job before it starts, and size its pods, its volume and its grace period by that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trainer.errors import InputError
from trainer.launch import hub
from trainer.launch.machines import Machines, Rows, sizing_of
from trainer.runs import changes
from trainer.spec import refs
from trainer.spec.cluster import LEAST_CLAIM_GIB, LEAST_GRACE_SECONDS, ClusterSettings
from trainer.spec.fields import CodeRef, Ref, walk
from trainer.spec.job import Job
from trainer.spec.sections import checked_shard_size
from trainer.text.config.job import TextJob
from trainer.text.memory import disk, planner, report, speed
from trainer.text.memory.architecture import Architecture
from trainer.text.memory.planner import Plan
from trainer.text.memory.remedies import remedies
from trainer.text.memory.report import Choice
from trainer.text.memory.sizing import GIB

# What a pod requests at least. The smallest cloud machines have 16 GiB for a GPU.
_GIB_PER_GPU_RANK, _GIB_PER_CPU_RANK = 8, 2
# A claim has room beyond the estimate for logs, samples, packages and the file system's own use.
_CLAIM_FACTOR, _CLAIM_SPARE_GIB = 1.2, 20
_VOLUME_BYTES_PER_SECOND = 1e9
_SAVE_OVER_WRITE = 1.6  # the most that a save was measured to take, as a multiple of the bare write
_LEAVING_SECONDS = 30


@dataclass(frozen=True)
class Stage:
    """The plan of one stage, whose settings have the `prefix` in the job."""

    prefix: str
    plan: Plan
    steps: int | None  # None if they follow from rows that could not be read


@dataclass(frozen=True)
class JobSizes:
    """What a job needs on some machines. `stages` has those of its stages that could be planned."""

    job: Job
    machines: Machines
    stages: Sequence[Stage]

    @classmethod
    def of(cls, job: Job, machines: Machines, rows: Sequence[Rows | None] = ()) -> "JobSizes":
        """Plan a job from its model's config.json, and from each stage's training `rows` where given."""
        every, stages = job.stages(), []
        for stage in every:
            if isinstance(stage.train.shard_size, int) and machines.ranks > 1:
                checked_shard_size(stage.train.shard_size, machines.ranks)
        has_plans = any(stage.has_planner for stage in every)
        model = Architecture.of(hub.read_config(every[0].model)) if has_plans else None
        for number, stage in enumerate(every):
            if model and isinstance(stage, TextJob):
                _check_context(stage, model)
                own = rows[number] if rows else None
                plan = planner.plan(sizing_of(stage, model, machines, own))
                stages.append(Stage("first." * (len(every) - 1 - number), plan, _steps(stage, own)))
        return cls(job, machines, stages)

    @property
    def fits(self) -> bool:
        """Whether every planned stage leaves its margin free."""
        return all(each.plan.fits for each in self.stages)

    @property
    def host_gib(self) -> float:
        """The host memory that one pod needs for all its ranks, in the stage that needs most."""
        return max((each.plan.sizing.host(each.plan.micro_batch) for each in self.stages), default=0) / GIB

    @cached_property
    def disk(self) -> dict[str, float]:
        """The bytes that the run puts on its volume, by what they are."""
        parts = {"downloads": self._downloads(), "uploads": self._uploads()}
        for stage in self.stages:
            for name, size in disk.written_bytes(stage.plan, stage.steps).items():
                parts[name] = parts.get(name, 0) + size
        return {name: size for name, size in parts.items() if size}

    @property
    def disk_gib(self) -> float:
        return sum(self.disk.values()) / GIB

    @property
    def disk_text(self) -> str:
        """The disk that the run needs, with its larger parts, as a phrase."""
        parts = ", ".join(
            f"{size / GIB:.1f} of {name}" for name, size in self.disk.items() if size > GIB / 20
        )
        return f"about {self.disk_gib:.1f} GiB" + f" ({parts})" * bool(parts)

    @property
    def gpu_hours(self) -> float | None:
        """The computed hours of all GPUs in the planned stages, or None if their steps are not known."""
        if not all(each.steps for each in self.stages):
            return None
        gpus = self.machines.ranks + self.machines.nodes * self.machines.servers.gpus
        return gpus * sum(each.plan.seconds * (each.steps or 0) for each in self.stages) / 3600

    def cluster_choices(self, settings: ClusterSettings) -> dict[str, Choice]:
        """Return the pod's memory, the claim's size and the grace period, by their keys under `cluster`."""
        ranks, stages = self.machines.ranks_per_node, [each.plan for each in self.stages]
        least = ranks * (_GIB_PER_GPU_RANK if self.machines.gpu_gib else _GIB_PER_CPU_RANK)
        claim = max(LEAST_CLAIM_GIB, math.ceil(_CLAIM_FACTOR * self.disk_gib + _CLAIM_SPARE_GIB))
        checkpoint = max((each.sizing.checkpoint_bytes for each in stages), default=0)
        # At worst a stop waits for the pass in flight and for a periodic save, and then saves again.
        saving = 2 * _SAVE_OVER_WRITE * checkpoint / _VOLUME_BYTES_PER_SECOND
        on_gpus = (each for each in stages if each.sizing.device == "cuda")
        passing = max((speed.pass_seconds(each.sizing, each.micro_batch) for each in on_gpus), default=0)
        grace = max(LEAST_GRACE_SECONDS, math.ceil(_LEAVING_SECONDS + passing + saving))
        chosen = {
            "memory": Choice(
                f"{max(least, math.ceil(self.host_gib))}Gi",
                f"a node's ranks need about {self.host_gib:.1f} GiB of the host's",
            ),
            "volume.size": Choice(f"{claim}Gi", f"the run writes about {self.disk_gib:.1f} GiB"),
            "grace_seconds": Choice(
                grace, f"time to save {checkpoint / GIB:.1f} GiB twice, at 1 GB a second"
            ),
        }
        given = dict(
            zip(chosen, (settings.memory, settings.volume.size, settings.grace_seconds), strict=True)
        )
        return {
            key: each if given[key] == "auto" else Choice(given[key], "set by the cluster settings")
            for key, each in chosen.items()
            if not (key == "volume.size" and settings.volume.claim)
        }

    def choices(self, settings: ClusterSettings) -> dict[str, Choice]:
        """Return all that was chosen for the job, with the reason, by the dotted name of its setting."""
        own = {
            each.prefix + key: choice
            for each in self.stages
            for key, choice in report.choices(each.plan).items()
        }
        return own | {f"cluster.{key}": choice for key, choice in self.cluster_choices(settings).items()}

    def refuse_if_impossible(self, hint: str = "") -> None:
        """Raise `InputError` if a stage cannot fit on the GPUs in any way that the job allows."""
        for stage in self.stages:
            if stage.plan.is_impossible and stage.plan.sizing.device == "cuda":
                raise InputError(
                    self._about(stage, f"the job cannot fit: {report.shortage(stage.plan)}{hint}")
                )

    def lines(self, settings: ClusterSettings) -> list[str]:
        """Return the whole plan as lines to print, and then the warnings."""
        if not self.stages:
            return self.warnings()
        choices = self.choices(settings)
        values = {key: changes.shown(each.value) for key, each in choices.items()}
        keys, width = max(map(len, choices)), max(map(len, values.values()))
        return [
            "plan:",
            *(f"  {key:{keys}}  {values[key]:{width}}  {each.reason}" for key, each in choices.items()),
            *self.memory_lines(),
            f"disk: {self.disk_text}",
            *self._time_lines(),
            *self.warnings(),
        ]

    def memory_lines(self) -> list[str]:
        """Return the lines on each stage's memory."""
        return [self._about(each, line) for each in self.stages for line in report.memory(each.plan)]

    def warnings(self) -> list[str]:
        """Return warnings of a job that is too large or too small for its GPUs, or cannot be planned."""
        lines, longest = [], None
        for stage in self.stages:
            longest = None if stage.prefix else stage.plan.sizing.longest
            lines += report.caveats(stage.plan)
            if stage.plan.sizing.device == "cuda" and not stage.plan.fits:
                lines.append(f"warning: {self._about(stage, report.shortage(stage.plan))}")
        if self.machines.gpu_gib and self.job.has_planner and not self.stages:
            lines.append(
                "warning: the model's config.json cannot be read or understood here, so its memory and disk "
                "are not estimated, and the pods get the least sizes. Provide HF_TOKEN here if the model is "
                "gated, or set cluster.memory, cluster.volume.size and cluster.grace_seconds"
            )
        idle = speed.too_small(self.job, self.machines.ranks, longest) if self.machines.gpu_gib else None
        return list(dict.fromkeys([*lines, *filter(None, [idle])]))

    def record(self, settings: ClusterSettings) -> dict[str, Any]:
        """Return the plan as `rlk check --json` prints it. `memory` is that of the last planned stage."""
        if not self.stages:
            return dict.fromkeys(("plan", "reasons", "memory", "disk_gib", "computed"))
        choices, last = self.choices(settings), self.stages[-1].plan
        hours = self.gpu_hours
        return {
            "plan": {key: each.value for key, each in choices.items()},
            "reasons": {key: each.reason for key, each in choices.items()},
            "memory": {
                "gib_per_gpu": round(last.need.peak / GIB, 1),
                "host_gib": round(self.host_gib, 1),
                "micro_batch_size": last.micro_batch,
                "shard_size": last.sizing.shard_size if last.sizing.is_sharded else None,
                "fits": last.fits,
                "remedies": [] if last.fits else remedies(last.asked),
            },
            "disk_gib": round(self.disk_gib, 1),
            "computed": {"step_seconds": round(last.seconds, 2), "gpu_hours": hours and round(hours, 2)},
        }

    def _time_lines(self) -> list[str]:
        if self.stages[-1].plan.sizing.device == "cpu":
            return []
        steps = " and then ".join(f"{each.plan.seconds:,.1f} s" for each in self.stages)
        hours = "" if (total := self.gpu_hours) is None else f", and {total:,.1f} GPU hours in all"
        return [f"time, computed for H100s and not measured: {steps} a step{hours}, at the longest lengths"]

    def _downloads(self) -> float:
        """Return the bytes of the models that the pods fetch from the hub onto the volume."""
        if not self.stages:
            return 0
        start, first = self.job.stages()[0].model, self.stages[0].plan.sizing
        models = [first.model] if start.name and not refs.local_path(start.name) else []
        for files in (each.plan.sizing.files for each in self.stages):
            models += [each.model for each in files.reward_models] + list(filter(None, [files.teacher]))
        return sum(each.stored_itemsize * each.weights for each in models)

    def _uploads(self) -> float:
        named = (
            each for _, each in walk(self.job) if isinstance(each, Ref) and not isinstance(each, CodeRef)
        )
        paths = {path for each in named if (path := refs.local_path(each)) and path.exists()}
        return sum(file.stat().st_size for path in paths for file in refs.files_under(path))

    def _about(self, stage: Stage, text: str) -> str:
        return f"in the stage {stage.plan.sizing.job.method}, {text}" if stage.prefix else text


def _check_context(job: TextJob, model: Architecture) -> None:
    """Refuse completions that leave no room for any prompt. The run checks each row, with its tokenizer."""
    new, limit = job.sampling.max_new_tokens, model.positions or math.inf
    if job.load().samples and new + (not model.encoder_layers) > limit:
        raise InputError(
            f"sampling.max_new_tokens is {new}, but {job.model.name} has {limit} positions for a prompt and "
            "its completion; lower it, or use a model with a longer context"
        )


def _steps(job: Job, rows: Rows | None) -> int | None:
    train = job.train
    steps = train.steps or (math.ceil((train.epochs or 0) * len(rows) / train.batch_size) if rows else None)
    return min(steps, train.until or steps) if steps else train.until
