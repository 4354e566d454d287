"""The command that trains on this machine."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainer.cli.options import JobName, Overrides, Procs, Sweep, load_sweep
from trainer.errors import Exit

if TYPE_CHECKING:
    from trainer.launch.prepare import Launch

commands = typer.Typer()


@commands.command()
def run(
    job: JobName,
    out: Annotated[
        Path | None,
        typer.Option(
            help="The run directory, or the folder of a sweep's. [default: runs/JOB, runs/JOB-sweep]"
        ),
    ] = None,
    procs: Procs = None,
    overrides: Overrides = None,
    profile: Annotated[bool, typer.Option("--profile", help="Write a torch trace of one step.")] = False,
    sweep: Sweep = None,
) -> None:
    """Train on this machine. The same command on the same directory resumes."""
    from trainer.launch.prepare import Launch
    from trainer.spec.refs import RUNS_FOLDER

    jobs, launches = load_sweep(job, [*(overrides or ()), *["train.profile=true"] * profile], sweep), {}
    for point, loaded in jobs.items():
        words = [job, *(word for each in (*(overrides or ()), *point) for word in ("--set", each))]
        command = shlex.join(["rlk", "run", *words, *(["--procs", str(procs)] if procs else [])])
        launches[point] = Launch.of(loaded, command)
    if sweep:
        from trainer.cli.sweep import run_sweep

        run_sweep(launches, out or RUNS_FOLDER / f"{Path(job).stem}-sweep", procs)
    else:
        train_here(launches[()], out or RUNS_FOLDER / Path(job).stem, procs)


def train_here(launch: "Launch", folder: Path, procs: int | None) -> None:
    """Train in `folder` and print the summary. If the run is stopped, exit with the signal's code."""
    from trainer.cli.summary import show_summary
    from trainer.runs.directory import RunDirectory
    from trainer.supervisor.local import run_here

    code = run_here(launch, folder, procs)
    if code != Exit.OK:
        print(f"stopped; the same command resumes the run in {folder}", file=sys.stderr)
        raise typer.Exit(code)
    show_summary(RunDirectory(folder))
