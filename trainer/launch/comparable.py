"""Decide whether two jobs' scores can be compared: they need the same rows and the same rewards."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from trainer.data.rows import Row
from trainer.errors import InputError, suggest
from trainer.runs import changes
from trainer.runs.scores import ScoredRow, pass_at_k
from trainer.spec import refs
from trainer.spec.fields import Ref, walk
from trainer.spec.inputs import Input
from trainer.spec.job import Job
from trainer.spec.yaml_io import dotted
from trainer.text.config.data import as_a_users_turn
from trainer.text.config.job import TextJob
from trainer.usercode.settings import by_unique_names

_REWARDS = re.compile(r"(^|\.)rewards\.")
# Besides the weights, these decide what a model reads and writes, or how an environment rewards it.
_CONDITIONS = re.compile(
    r"(^|\.)(tools|environment|agent|tool_use|chat|system|evaluation)(\.|$)|^data\.max_prompt_tokens$"
    r"|^sampling\.(temperature|top_k|top_p|min_p|stop|max_turns|(min|max)_new_tokens|ignore_eos)\b"
)


def has_rewards(job: TextJob) -> bool:
    """Say whether a job has rewards, or an environment or an agent that may give one."""
    return any(each.rewards or each.has_environment or each.has_agent for each in job.sources().values())


def rewarded(job: Job, name: str) -> TextJob:
    """Return a job whose evaluation gives each row a reward, and refuse any other."""
    if not (isinstance(job, TextJob) and job.passes_its_model_on):
        raise InputError(f"{name}: --scores compares completions of prompts, and {job.method} makes none")
    if not has_rewards(job):
        raise InputError(f"{name}: --scores needs `rewards` to score each row by; give some with --set")
    return job


def refuse_other_rewards(first: Job, second: Job) -> None:
    """Raise unless two jobs have the same rewards, with the same code and weights."""
    if found := _differences(first, second, _REWARDS):
        raise InputError(
            "the two have other rewards, so their scores cannot be compared:\n"
            + "".join(f"  {change}\n" for change in found)
            + "--set applies to both, so `--set 'rewards=[...]'` scores them by the same ones."
        )


def refuse_other_rows(first: Sequence[Row], second: Sequence[Row]) -> None:
    """Raise unless two splits have the same rows in the same order, whatever their files are called."""
    remedy = "--set applies to both, so `--set data.val=FILE` scores them on the same ones"
    if len(first) != len(second):
        raise InputError(f"the two have other rows, {len(first)} and {len(second)} of them; {remedy}")
    for ours, theirs in zip(first, second, strict=True):
        if _content(ours) != _content(theirs):
            raise InputError(f"the two have other rows, first at {ours.where} and {theirs.where}; {remedy}")


def other_conditions(first: Job, second: Job) -> list[str]:
    """Return a note on each thing besides the weights that bears on a comparison of two jobs' scores."""
    notes = [f"each keeps its own {change}" for change in _differences(first, second, _CONDITIONS)]
    if any(name.endswith(".mode") and value == "rank" for name, value in _settings(first, _REWARDS).items()):
        notes.append("a judge that ranks compares a model's samples with each other, so it favours neither")
    return notes


def row_scorer(job: TextJob, metric: str) -> Callable[[ScoredRow], float | None]:
    """Return the function that gives a row's `reward`, `rewards/NAME` or `pass@K` in a job's evaluation."""
    settings = job.evaluation
    if metric == "reward" or metric.startswith("rewards/"):
        sources = job.sources().values()
        known = ["reward", *(f"rewards/{name}" for each in sources for name in by_unique_names(each.rewards))]
        # The name of an environment's or an agent's reward is known only once it has run.
        if metric not in known and not any(each.has_environment or each.has_agent for each in sources):
            raise InputError(f"--metric: the job has no '{metric}'; {suggest(metric, known)}")
        return lambda row: row.mean(metric.partition("/")[2] or None)
    if not (match := re.fullmatch(r"pass@([1-9]\d*)", metric)):
        raise InputError(f"--metric: expected reward, rewards/NAME or pass@K, got '{metric}'")
    if (k := int(match[1])) > settings.samples:
        raise InputError(f"--metric {metric} needs that many samples; add --set evaluation.samples={k}")
    reward, threshold = settings.named_pass_reward, settings.pass_threshold
    return lambda row: pass_at_k(settings.samples, row.passed(reward, threshold), k)


def _differences(first: Job, second: Job, wanted: re.Pattern[str]) -> list[changes.Change]:
    found = changes.between(_settings(first, wanted), _settings(second, wanted))
    return [change for change in found if change.effect(first.changeable()) != "harmless"]


def _settings(job: Job, wanted: re.Pattern[str]) -> dict[str, Any]:
    """Return the last stage's settings whose dotted names match, with a hash in the place of each path."""

    def matches(name: str) -> bool:
        return bool(wanted.search(name)) and not name.startswith("first.")

    hashes = {
        dotted(key): Input.of(ref, path).sha256
        for key, ref in walk(job)
        if isinstance(ref, Ref) and matches(dotted(key)) and (path := refs.local_path(ref))
    }
    return {name: value for name, value in changes.identity(job.to_dict(), hashes).items() if matches(name)}


def _content(row: Row) -> dict[str, str]:
    """Return a row's values in a form in which NaN equals itself, and plain text equals a user's turn."""
    return {name: repr(value) for name, value in as_a_users_turn(row).items()}
