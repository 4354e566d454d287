"""Assemble the commands, and turn errors into messages and exit codes."""

import io
import sys
from typing import Annotated

import typer

from trainer import __version__
from trainer.cli import chat, inference, jobs, reproduce, runs, setup, submit
from trainer.errors import Exit, RlkError

app = typer.Typer(
    help="Train transformers with reinforcement learning, here or on Kubernetes.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (jobs, inference, chat, submit, runs, reproduce, setup):
    app.add_typer(group.commands)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rlk {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the `rlk` command. An `RlkError` or an `OSError` becomes a message and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the terminal has no letters for
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="rlk")
    except (RlkError, OSError) as error:
        from trainer.runs.reporting.console import printable
        from trainer.spec.secrets import redact

        print(f"error: {printable(redact(str(error)))}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, RlkError) else Exit.FAILED)
