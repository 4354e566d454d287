"""Ways to run a job: in this process, which is quick, or through the real command."""

import io
import subprocess
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer import methods
from trainer.__main__ import train as train_rank
from trainer.launch.prepare import Launch, at_its_commits, check, prepare
from trainer.runs import records
from trainer.runs.control.attempt import Attempt
from trainer.runs.directory import RunDirectory
from trainer.runs.reporting.console import Console
from trainer.spec import loading
from trainer.spec.job import Job
from trainer.text.config.job import TextJob

if TYPE_CHECKING:
    from trainer.engine.method import Context, Method

RLK = [sys.executable, "-m", "trainer.cli"]


def load(job: str | Path, *overrides: str) -> Job:
    """Read a job file or a template, with overrides such as `train.steps=2`."""
    return loading.load(job, overrides, methods.SCHEMAS)


def exact_settings(job: Path, sharding: str = "none") -> list[str]:
    """Return the overrides for two steps of an exact run, with each batch in several micro-batches.

    A sum of only two terms would be the same in any order, and so would show nothing.
    """
    settings = [
        "train={exact: true, steps: 2, batch_size: 5, micro_batch_size: 2, micro_batch_tokens: null}",
        f"train.sharding={sharding}",
    ]
    generates = isinstance(loaded := load(job), TextJob) and (
        loaded.load().samples or loaded.generates_in_evaluation()
    )
    return settings + ["sampling.batch_size=3"] * generates


def prepared(launch: Launch, out: str | Path) -> Attempt | None:
    """Return the attempt that a supervisor would hand to the ranks, or None if the run has finished."""
    run = RunDirectory(Path(out).absolute())
    check(at_its_commits(launch, run))
    if not prepare(launch, run, Console(run, io.StringIO())):
        return None
    attempt = Attempt(run, uuid.uuid4().hex)
    attempt.folder.mkdir(parents=True)
    return attempt


def run_attempt(
    attempt: Attempt,
    stop_after: int | None = None,
    on_built: "Callable[[Method, Context], None] | None" = None,
) -> None:
    """Be one rank of an attempt. With `stop_after`, a stop is requested once that step is logged."""

    def stop_requested() -> bool:
        return stop_after is not None and attempt.run.result()["step"] >= stop_after

    train_rank(attempt, Console(attempt.run, io.StringIO()), stop_requested, on_built)


def train(
    job: str | Path | Launch, out: str | Path, *overrides: str, stop_after: int | None = None
) -> RunDirectory:
    """Train or resume on one rank in this process. It saves and stops after the step `stop_after`."""
    if attempt := prepared(job if isinstance(job, Launch) else Launch(load(job, *overrides)), out):
        run_attempt(attempt, stop_after)
    return RunDirectory(Path(out).absolute())


def build(job: str | Path, *overrides: str, micro_batch_size: int = 1000, dtype: str = "fp32") -> Any:
    """Return a job's method as the engine builds it, for tests that call its parts.

    The current folder stands for its run directory.
    """
    import torch

    from trainer.engine import randomness
    from trainer.engine.distributed.ranks import Ranks
    from trainer.engine.method import Context
    from trainer.engine.session import DTYPES

    loaded = load(job, *overrides)
    context = Context(
        Ranks(torch.device("cpu")), DTYPES[dtype], print, folder=Path.cwd(), exact=loaded.train.exact
    )
    randomness.reseed(loaded.seed, "build")
    method = methods.method_named(loaded.method)(loaded, context)
    context.steps, context.micro_batch_size = method.total_steps(loaded.train), micro_batch_size
    return method


def curve(run: RunDirectory, split: str | None = None) -> list[records.Record]:
    """Return the lines of a run's metrics.jsonl without their times, of one split or of all."""
    return [records.computed(record) for record in run.metrics if split in (None, record["split"])]


def said(run: RunDirectory) -> str:
    """Return all that a run has printed on its console."""
    return (run.logs / "console.log").read_text()


def rlk(*arguments: object, code: int = 0, **options: Any) -> "subprocess.CompletedProcess[str]":
    """Run the real command, and assert that it exits with `code`. The `options` go to `subprocess.run`."""
    done = subprocess.run([*RLK, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done
