"""Send `rlk eval`, `rlk predict` or `rlk export` to the cluster, where a run's checkpoints and data are."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from trainer.errors import InputError, RlkError, first_line

if TYPE_CHECKING:
    from trainer.cluster.run import ClusterRun


def flags(**values: str | bool | Sequence[str] | None) -> list[str]:
    """Spell out options as the words of a command line. A list repeats its flag."""
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words += [f"--{name}"] * value
        else:
            words += [f"--{name}={each}" for each in ([value] if isinstance(value, str) else value or ())]
    return words


@dataclass(frozen=True)
class Remote:
    """A cluster run that a command is to be used on, with the number of GPUs that it asks for."""

    _run: "ClusterRun"
    _gpus: int | None

    @classmethod
    def find(
        cls, folder: Path, asked: bool, namespace: str | None, context: str | None, gpus: int | None
    ) -> "Remote | None":
        """Return None if RUN is a directory here, unless a flag has `asked` for the cluster."""
        from trainer.spec.refs import RUNS_FOLDER

        asked = asked or bool(namespace or context)
        if not asked and (folder.exists() or (RUNS_FOLDER / folder).exists() or folder.parts[1:]):
            if gpus:
                raise InputError("--gpus is for a cluster run; here, --set train.device chooses the device")
            return None
        from trainer.cli.runs import open_run

        try:
            return cls(open_run(str(folder), namespace, context), gpus)
        except RlkError as error:
            if asked:
                raise
            raise InputError(
                f"{folder} is not a run directory, nor a cluster run: {first_line(error)}"
            ) from None

    @property
    def name(self) -> str:
        """The run's name on the cluster."""
        return self._run.name

    def run(
        self,
        command: str,
        words: Sequence[str],
        data: Path | None = None,
        out: Path | None = None,
        typed: str = "",
        *,
        quiet: bool = False,
    ) -> None:
        """Run the command in a pod, show what it prints, and exit with its code if it fails.

        `data` is uploaded for it, `typed` is its standard input, and the files that it writes come to `out`.
        """
        from trainer.cli.terminal import say, show, transfer
        from trainer.cluster.remote_command import run_remotely

        def shown(stream: str, line: str) -> None:
            if stream == "stderr":
                say(line)
            elif not quiet:
                show(line)

        if code := run_remotely(self._run, command, words, shown, transfer, self._gpus, data, out, typed):
            raise typer.Exit(code)
