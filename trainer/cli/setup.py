"""Commands for first contact with a cluster or a GPU: setup, doctor, image build, gpu-test."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainer.cli.options import AsJson, Image, KubeContext, Namespace
from trainer.errors import Exit, InputError

commands = typer.Typer()
images = typer.Typer(help="The trainer's container image.", no_args_is_help=True)
commands.add_typer(images, name="image")
if TYPE_CHECKING:
    from trainer.runs.records import Record


@commands.command()
def setup(
    image: Image = None,
    claim: Annotated[str | None, typer.Option(help="An existing claim for all runs to share.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Take what was found, and ask nothing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing rlk.yaml.")] = False,
    print_role: Annotated[
        bool, typer.Option("--print-role", help="Print the Role that rlk needs, and stop.")
    ] = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Find what a cluster offers, ask for the rest, and write rlk.yaml."""
    from trainer.cli.runs import connect
    from trainer.cluster import discovery, settings
    from trainer.spec import yaml_io

    if print_role:
        print(discovery.ROLE.read_text(), end="")
        return
    if Path(settings.FILE).exists() and not force:
        raise InputError(f"{settings.FILE} exists already; edit it, or replace it with --force")
    api, known = connect(namespace, context)
    chosen, seen = discovery.propose(api)
    print(*seen, sep="\n")
    if image := image or (known.image or "").partition("@")[0]:
        chosen["image"] = image
    if claim:
        chosen["volume"] = {"claim": claim}
    if not yes and sys.stdin.isatty():
        _ask(chosen)
    settings.restore(chosen)
    Path(settings.FILE).write_text(
        "# Cluster settings for rlk; docs/reference/keys.md lists them all.\n" + yaml_io.dump(chosen)
    )
    build = "rlk image build --push" + ("" if "image" in chosen else " --tag REGISTRY/rlk:TAG")
    print(
        f"wrote {settings.FILE}; next:", build, "rlk doctor", "rlk submit rloo --gpus 1 --follow", sep="\n  "
    )


def _ask(chosen: dict[str, Any]) -> None:
    def answer(question: str, proposed: str | None) -> str | None:
        given = typer.prompt(f"{question} (- for none)", default=proposed or "-").strip()
        return None if given == "-" else given

    if image := answer("Image, such as registry.example.com/team/rlk:0.1.0", chosen.pop("image", None)):
        chosen["image"] = image
    chosen["gpus_per_node"] = typer.prompt("GPUs on a node", default=chosen.get("gpus_per_node", 8), type=int)
    volume = chosen.pop("volume", {})
    if claim := answer(
        "An existing claim for all runs; without one each run gets its own", volume.get("claim")
    ):
        chosen["volume"] = {"claim": claim}
    elif storage_class := answer("Storage class, if not the default", volume.get("storage_class")):
        chosen["volume"] = {"storage_class": storage_class}
    for variable, service in (("HF_TOKEN", "Hugging Face"), ("WANDB_API_KEY", "W&B")):
        if secret := answer(f"The Secret whose key 'token' is your {service} token", None):
            chosen.setdefault("secrets", {})[variable] = {"name": secret, "key": "token"}


@commands.command()
def doctor(namespace: Namespace = None, context: KubeContext = None, as_json: AsJson = False) -> None:
    """Check the sandbox, the tools, the settings and the cluster."""
    from trainer.cluster import discovery, settings

    findings = [_sandbox_finding(), *discovery.examine(settings.load(namespace=namespace, context=context))]
    if as_json:
        print(json.dumps([{"level": level, "finding": text} for level, text in findings], indent=2))
    else:
        print(*(f"{level:8}{text}" for level, text in findings), sep="\n")
    if any(level == "problem" for level, _ in findings):
        raise typer.Exit(Exit.FAILED)


def _sandbox_finding() -> tuple[str, str]:
    from trainer.usercode import sandbox

    try:
        sandbox.check()
    except InputError as error:  # no problem for a machine that only submits runs, whose pods test their own
        return "note", f"the reward `code` and the tool `python` cannot run on this machine: {error}"
    return "ok", "the sandbox works on this machine"


@images.command()
def build(
    tag: Annotated[
        str | None, typer.Option("--tag", "-t", "--image", help="[default: the image in rlk.yaml]")
    ] = None,
    push: Annotated[
        bool, typer.Option("--push", help="Push it, and pin later submits to its digest.")
    ] = False,
    base: Annotated[str | None, typer.Option(help="A base image with Python 3.11 or later.")] = None,
    builder: Annotated[
        str | None, typer.Option(help="docker, podman or buildah. [default: the first that works]")
    ] = None,
    extra: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS]", help="For the builder.")] = None,
) -> None:
    """Build the trainer's image from this rlk, and record it in rlk.image.json."""
    from trainer.cluster import image, settings
    from trainer.cluster.kube.helm import PLACEHOLDER_IMAGE

    tag = tag or (settings.load().image or "").partition("@")[0]
    if push and not tag:
        raise InputError("--push needs a name in your registry; give --tag REGISTRY/rlk:TAG")
    record = image.build(tag or PLACEHOLDER_IMAGE, base, builder, push, extra or [])
    print(f"{'pushed' if push else 'built'} {record['image']} ({record['digest'] or record['id']})")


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
