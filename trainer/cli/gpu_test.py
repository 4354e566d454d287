"""The command that checks and times this machine's GPUs: gpu-test."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainer.errors import Exit, InputError

if TYPE_CHECKING:
    from trainer.runs.records import Record

commands = typer.Typer()


class Device(StrEnum):
    CUDA = "cuda"
    CPU = "cpu"


@commands.command("gpu-test")
def gpu_test(
    device: Annotated[
        Device, typer.Option(help="cuda, or cpu for the same checks on tiny shapes.")
    ] = Device.CUDA,
    out: Annotated[Path, typer.Option(help="The report to write.")] = Path("gpu-test.json"),
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CHECK", help="Run only this check, such as graph-replay. Repeat it for several."
        ),
    ] = None,
) -> None:
    """Check the kernels, the engine and a resume on this machine's GPUs, and time a step."""
    from trainer.errors import require
    from trainer.gpu_test import runner
    from trainer.runs import files

    def write(results: "list[Record]") -> None:
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            files.write_json(out, {"format": runner.FORMAT, "results": results})
        except OSError as error:
            raise InputError(f"--out: cannot write {out}: {error.strerror}") from None

    chosen = runner.checks_named(only) if only else runner.CHECKS
    if device == Device.CPU:
        require("triton", "dev", "--device cpu")
    results: list[Record] = []
    write(results)
    for result in runner.run_checks(device, chosen):
        results.append(result)
        write(results)
        print(_line(result), flush=True)
    failed = sum(not result["passed"] for result in results)
    print(
        f"{failed} of {len(results)} checks failed" if failed else "all checks passed",
        f"; wrote {out}",
        sep="",
    )
    if failed:
        raise typer.Exit(Exit.FAILED)


def _line(result: "Record") -> str:
    from trainer.runs.reporting.console import number, printable

    figures = result.get("figures", {}).items()
    shown = ", ".join(f"{name} {number(value)}" for name, value in figures if isinstance(value, int | float))
    verdict = "ok" if result["passed"] else "FAILED"
    return printable(f"{verdict:7}{result['device']:8}{result['check']:25}{result.get('error', shown)}")
