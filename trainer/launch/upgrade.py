"""Let the command that started a run with an earlier release resume it, though it now means another job."""

from pathlib import Path
from typing import Any

from trainer import methods
from trainer.runs.lock import Lock, key_of, value_at
from trainer.spec import loading
from trainer.spec.fields import replace, walk
from trainer.spec.job import Job

# Defaults of language-model jobs that have changed, as released and now.
_DEFAULTS: dict[str, tuple[Any, Any]] = {
    "evaluation.pass_reward": (None, "auto"),
    "data.max_tokens": (1024, None),
}
_CRITIC: dict[str, tuple[Any, Any]] = {
    "algorithm.value_head_lr": (None, 1e-3),
    "algorithm.gamma": (1.0, 0.99),
    "algorithm.gae_lambda": (1.0, 0.95),
}
# For each template that has changed, its settings as released and now. The first marks a job as its own.
_TEMPLATES: dict[str, dict[str, tuple[Any, Any]]] = {
    "ppo": _CRITIC,
    "nlpo": _CRITIC,
    "trpo": {"train.eval_every": (2, 4), "train.steps": (6, 12)},
    "gec": {"algorithm.actions": ("search", "closest")},
    "diffusion": {
        "algorithm.relative": (True, False),
        "algorithm.init_alpha": (2.5, 1.5),
        "algorithm.init_beta": (1.0, 4.5),
        "algorithm.epochs": (2, 1),
        "optimizer.lr": (3e-4, 2e-3),
        "optimizer.schedule": ("constant", "linear"),
        "train.steps": (200, 300),
        "train.eval_every": (50, 100),
    },
    "trajectory": {
        "data.collect.noise": ([0.2, 0.5, 1.0, 2.0, 6.0], [0.5, 20.0, 20.0, 20.0, 20.0]),
        "planning.cdf_act": (0.6, None),
        "train.steps": (6000, 3000),
        "train.eval_every": (2000, 1000),
    },
}


def as_it_was_started(job: Job, old: Lock) -> tuple[Job, list[str]]:
    """Return the job with the run's values wherever a release may have changed them, and those settings."""
    before, now, names = old.asked_job(), job.to_dict(), []
    for depth, stage in enumerate(reversed(job.stages())):
        prefix, changed = "first." * depth, _TEMPLATES.get(stage.method, {})
        found = [
            name
            for name, values in changed.items()
            if (value_at(before, prefix + name), value_at(now, prefix + name)) == values
        ]
        names += [prefix + name for name in found if found[0] == next(iter(changed))]
        names += [
            prefix + name
            for name, values in _DEFAULTS.items()
            if (value_at(before, prefix + name), value_at(now, prefix + name)) == values
        ]
        # The settings of `model` once reached no earlier stage.
        for name in (f"model.{key}" for key in type(stage.model).model_fields if depth):
            is_shared = value_at(now, prefix + name) == value_at(now, name)
            if is_shared and value_at(before, name) != value_at(before, prefix + name) != value_at(now, name):
                names.append(prefix + name)
    if names:
        stored = dict(
            walk(loading.resolve(loading.from_dict(before, "the lock", Path()), (), methods.SCHEMAS, only=()))
        )
        names = [name for name in names if key_of(name) in stored]
        for key in map(key_of, names):
            job = replace(job, key, stored[key])
    return job, names
