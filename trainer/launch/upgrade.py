"""Let the command that started a run with an earlier release resume it, though it now means another job.

A lock records which settings the user typed. If one that was typed neither then nor now has another value, a
release has changed it. The tables here serve the locks that lack this record, and need no further entries.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trainer import methods
from trainer.assets import JOBS, RECIPES
from trainer.runs.changes import Change
from trainer.runs.lock import Lock, key_of, value_at
from trainer.spec import loading
from trainer.spec.fields import replace, walk
from trainer.spec.job import Job
from trainer.spec.yaml_io import Document, Key, dotted

_EXTENDS = "extends:"
_LENGTH = ("train.steps", "train.epochs")  # naming one drops the other
# Defaults of language-model jobs that have changed, as released and now.
_DEFAULTS: dict[str, tuple[Any, Any]] = {
    "evaluation.pass_reward": (None, "auto"),
    "data.max_tokens": (1024, None),
    "sampling.max_new_tokens": (64, 512),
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


def typed_in(document: Document) -> list[str]:
    """Return the names of the settings that the user gave in a loaded job, and the templates under them."""
    typed = set()
    for key, value in walk(document.value):
        place = document.place_of(key)
        if place.folder in (JOBS, RECIPES):
            typed.add(_EXTENDS + Path(place.label).stem)
        elif not (value and isinstance(value, dict | list)):
            typed.add(dotted(key))
    return sorted(typed)


def as_it_was_started(job: Job, typed: Sequence[str] | None, old: Lock) -> tuple[Job, list[str]]:
    """Return the job with the run's values wherever a release may have changed them, and those settings."""
    before = old.asked_job()
    if typed is None or old.origin.typed is None:
        names = _in_the_tables(job, before)
    else:
        names = _never_typed(job, typed, old.origin.typed, old)
    if names:
        stored = dict(
            walk(loading.resolve(loading.from_dict(before, "the lock", Path()), (), methods.SCHEMAS, only=()))
        )
        names = [name for name in names if key_of(name) in stored]
        for key in map(key_of, names):
            job = replace(job, key, stored[key])
    return job, names


def _never_typed(job: Job, typed: Sequence[str], typed_before: Sequence[str], old: Lock) -> list[str]:
    """Return the settings that differ from the run's, though the user has given them neither then nor now."""
    if any(name.startswith(_EXTENDS) for name in {*typed} ^ {*typed_before}):
        return []
    # An input is compared by its hash, and the history of extensions is rlk's own.
    taken = {*typed, *typed_before, *old.inputs}
    for name in list(taken):
        if name.endswith(_LENGTH):
            taken |= {name.rpartition("train.")[0] + each for each in _LENGTH}
    return [
        name
        for name in map(dotted, _differing(old.asked_job(), job.to_dict()))
        # A word that was typed above it may stand for a whole section, as a reward's type does.
        if not any(f"{each}.".startswith(f"{name}.") or name.startswith(f"{each}.") for each in taken)
        and not name.startswith("train.extended_from")
        and Change(name, None, None).effect(job.changeable()) != "harmless"
    ]


def _differing(before: Any, now: Any, key: Key = ()) -> Iterator[Key]:
    """Yield the innermost keys at which two jobs differ. A section of another shape counts as one value."""
    if isinstance(before, dict) and isinstance(now, dict) and before.keys() == now.keys():
        for name in before:
            yield from _differing(before[name], now[name], (*key, name))
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        for number, pair in enumerate(zip(before, now, strict=True)):
            yield from _differing(pair[0], pair[1], (*key, number))
    elif before != now and key:
        yield key


def _in_the_tables(job: Job, before: dict[str, Any]) -> list[str]:
    """Return the settings that differ from the run's in a way that some release is known to have caused."""
    now, names = job.to_dict(), []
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
    return names
