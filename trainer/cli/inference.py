"""Commands that use a trained model, from an export or a checkpoint: eval, predict, export.

For a cluster run, each is sent to a pod, since the checkpoints and the data are there.
"""

import json
import mimetypes
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainer.cli.options import AsJson, KubeContext, Namespace, Overrides, Rows, Stage
from trainer.errors import InputError, RlkError, first_line

if TYPE_CHECKING:
    from trainer.cluster.run import ClusterRun
    from trainer.data.rows import Row
    from trainer.spec.job import Job

commands = typer.Typer()

RunFolder = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run directory, or the name of a cluster run.")
]
Step = Annotated[
    str | None,
    typer.Option(metavar="N", help="Use the checkpoint of this step, or the `last` one; 0 is the start."),
]
OnCluster = Annotated[bool, typer.Option("--cluster", help="RUN is a cluster run, even if a copy is here.")]
Gpus = Annotated[
    int | None,
    typer.Option(min=0, max=1, help="For a cluster run, the pod's GPUs. [default: 1 if it has any]"),
]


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
        """Return the cluster run called `folder`; None if that is a directory here, unless `asked`."""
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


@commands.command("eval")
def evaluate(
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="RUN", help="A run directory, the name of a cluster run, or a job file before any run."
        ),
    ],
    data: Annotated[Path | None, typer.Option(help="A data file to score, in place of a split.")] = None,
    split: Annotated[
        str | None,
        typer.Option(
            help="The split to score, which may be `train`; `val` is all validation sets. [default: val]"
        ),
    ] = None,
    rows: Rows = None,
    pass_rates: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each row's pass rate, as JSON lines.")
    ] = None,
    gif: Annotated[Path | None, typer.Option(help="Also film an episode, for a model that acts.")] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
    step: Step = None,
    stage: Stage = None,
    cluster: OnCluster = False,
    gpus: Gpus = None,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Score a run's model and save its predictions in samples/eval/, or score a job's starting model."""
    from trainer.cli import models, scores
    from trainer.cli.terminal import say, show
    from trainer.runs.reporting.console import number

    if models.is_a_job_file(folder):
        if gif or cluster or gpus is not None or namespace or context:
            raise InputError(
                "--gif, --cluster, --gpus, --namespace and --context are for a run, not a job file"
            )
    elif remote := Remote.find(folder, cluster, namespace, context, gpus):
        if gif or pass_rates:
            flag = "--gif" if gif else "--pass-rates"
            raise InputError(f"{flag} works on this machine alone; `rlk fetch` brings the run here")
        words = flags(
            split=split, rows=str(rows) if rows else None, set=overrides, json=as_json, step=step, stage=stage
        )
        return remote.run("eval", words, data)
    is_the_default, split, overrides = not (split or data), split or "val", overrides or []
    if data:
        setting = models.data_setting(folder, overrides, stage, step, split)
        overrides = [*overrides, f"{setting}={json.dumps(str(data))}"]
    model = models.find(folder, overrides, stage=stage, step=step, split=split)
    if is_the_default and isinstance(model, models.Untrained):
        model, counts = models.to_score_at_the_start(model, folder, rows)
    else:
        model, splits = models.to_score(model, folder, split, rows)
        counts = dict.fromkeys(splits, rows)
    if pass_rates:
        scores.check_pass_rates_file(model.job, pass_rates)
    models.fetch_to_score(model, quiet=as_json)

    from trainer import inference

    with redirect_stdout(sys.stderr), models.opened(model, list(counts)) as exported:  # a reward may print
        if gif:
            inference.film(exported, gif)
        reports = {
            each: inference.evaluate(exported, model.job, each, count) for each, count in counts.items()
        }
    for each, report in reports.items():
        if isinstance(model, models.Trained):
            name = (data.stem if data else each) + ("" if model.step is None else f"-{model.step:06d}")
            name += f"-{rows}-rows" if rows else ""
            _save_predictions(report.samples, model.run.samples / "eval", name)
    # Named validation sets are told apart as in W&B, such as `val.news/reward`.
    metrics = {
        name if each == split else f"{each}/{name}": value
        for each, report in reports.items()
        for name, value in report.metrics.items()
    }
    lines = (f"{name:{max(map(len, metrics))}}  {number(value)}" for name, value in metrics.items())
    print(json.dumps(metrics, indent=2) if as_json else "\n".join(lines))
    scores.show_pass_rates(model, reports, pass_rates, say if as_json else show)


@commands.command()
def predict(
    folder: RunFolder,
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Inputs. [default: the lines of standard input]")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="A data file of inputs.")] = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="An image that each input shows. Repeatable.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder for images, if the model makes them.")] = Path(
        "predictions"
    ),
    edits: Annotated[bool, typer.Option("--edits", help="Mark what a correcting model changed.")] = False,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
    step: Step = None,
    stage: Stage = None,
    cluster: OnCluster = False,
    gpus: Gpus = None,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Give inputs to a run's model."""
    from trainer.cli import models
    from trainer.data.rows import Row
    from trainer.launch.trained import Trained
    from trainer.runs.reporting.console import printable
    from trainer.text.config.images import first_with_an_image, with_images

    if remote := Remote.find(folder, cluster, namespace, context, gpus):
        if image:
            raise InputError("--image: a cluster run takes images as data URLs in the rows of --data")
        words = flags(edits=edits, set=overrides, json=as_json, step=step, stage=stage)
        typed = "" if prompts or data else standard_input()
        fresh = next(path for n in count(1) if not (path := out / f"{remote.name}-{n}").exists())
        return remote.run("predict", [*words, "--", *(prompts or ())], data, fresh, typed)
    trained = Trained.find(folder, overrides or [], stage=stage, step=step)
    traits, view = trained.job.export_traits(), "marked" if edits else "text"
    if edits and view not in traits.views:
        raise InputError("--edits is for a model that corrects text, which this run's does not")
    rows = _inputs(trained.job, prompts, data, keep_blank_lines=traits.line_for_line)
    if image:
        if data:
            raise InputError("--image is for inputs that are typed; give the rows of --data a column `image`")
        rows = [with_images(Row(row | {"images": image}, row.where), Path) for row in rows]
    trained = trained.reading_images() if first_with_an_image(rows) else trained
    models.fetch_to_predict(trained, quiet=as_json)
    with models.opened(trained, []) as exported:
        for record in exported.predict(rows):
            for suffix in [key for key, value in record.items() if isinstance(value, bytes)]:
                file = _save_file(record.pop(suffix), suffix, out)
                kind = mimetypes.types_map.get(file.suffix, "file").partition("/")[0]  # such as "image"
                record |= {kind: str(file), "text": f"{file}  {record['text']}"}
            print(json.dumps(record) if as_json else printable(record[view]), flush=True)


@commands.command()
def export(
    folder: RunFolder,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder for the model.")] = None,
    push: Annotated[
        str | None, typer.Option(metavar="REPO", help="Upload the model and its card to this hub repository.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Make a new repository public.")] = False,
    overrides: Overrides = None,
    step: Step = None,
    stage: Stage = None,
    cluster: OnCluster = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Write a run's model into a folder, or upload it to the hub."""
    from trainer.cli import models
    from trainer.launch import hub
    from trainer.launch.trained import Trained
    from trainer.runs.files import atomic_directory

    if not (out or push):
        raise InputError("say where the model goes, with --out DIR or --push REPO")
    if public and not push:
        raise InputError("--public has no effect without --push")
    if out and out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"--out: {out} is not empty; choose a new folder")
    if stranger := next((each for each in overrides or () if not each.startswith("export")), None):
        raise InputError(f"--set {stranger}: only the settings under `export` change an export")
    remote = Remote.find(folder, cluster, namespace, context, gpus=0)
    trained = (
        None
        if remote
        else Trained.find(folder, overrides or [], stage=stage, step=step, anew=bool(overrides))
    )
    if trained and trained.step == 0 and not models.has_checkpoint(trained):
        raise InputError("--step 0: the run has no such checkpoint; that is the model that its job names")
    repository = push and hub.create_repository(push, public=public)  # now, since a refusal should come early
    with ExitStack() as stack:
        if trained and not out:
            model = stack.enter_context(models.export_of(trained))
        else:
            model = (
                out.resolve() if out else Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
            )
            with atomic_directory(model) as partial:
                if remote:
                    remote.run(
                        "export", flags(set=overrides, step=step, stage=stage), out=partial, quiet=True
                    )
                elif trained:
                    models.write(trained, partial)
        if out:
            print(f"wrote {out}")
        if repository:
            commit = hub.push(model, repository, "Upload a model trained by rlk")
            print(f"pushed {repository}, at the commit {commit}")


def standard_input() -> str:
    if sys.stdin.isatty():
        print("Type one input a line, then Ctrl-D.", file=sys.stderr)
    return sys.stdin.read()


def _save_predictions(samples: list[dict[str, Any]], folder: Path, name: str) -> None:
    """Save an evaluation's predictions under `name`, with a number if other predictions have that name."""
    from trainer.runs import files, records
    from trainer.spec.masking import masked

    if not samples:
        return
    content = records.to_lines(masked(samples)).encode()
    names = (folder / (f"{name}-{n}.jsonl" if n > 1 else f"{name}.jsonl") for n in count(1))
    try:
        file = next(each for each in names if not each.exists() or each.read_bytes() == content)
        files.write_bytes(file, content)
        print(f"the predictions are in {file}", file=sys.stderr)
    except OSError as error:  # the scores are still worth showing
        print(f"warning: cannot write the predictions into {folder}: {error.strerror}", file=sys.stderr)


def _inputs(
    job: "Job", prompts: list[str] | None, data: Path | None, *, keep_blank_lines: bool
) -> list["Row"]:
    from trainer.data.charsets import read_text
    from trainer.data.rows import Row, read_rows
    from trainer.text.config.job import TextJob

    if data and isinstance(job, TextJob):
        return job.data.inputs(data, has_environment=job.has_environment or job.has_agent)
    if data and not (keep_blank_lines and data.suffix.lower() in ("", ".txt", ".md", ".src")):
        return list(read_rows(data, {}, "prompt"))
    lines = prompts or (read_text(data) if data else standard_input()).removesuffix("\n").split("\n")
    if not any(line.strip() for line in lines):
        raise InputError(
            "nothing to predict from; give inputs as arguments, on standard input, or with --data"
        )
    return [
        Row({"prompt": line.rstrip("\r")}, f"input {number}")
        for number, line in enumerate(lines, 1)
        if line.strip() or keep_blank_lines
    ]


def _save_file(content: bytes, suffix: str, folder: Path) -> Path:
    """Save a predicted file under the first free number, so that no earlier one is lost."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        taken = {entry.name for entry in folder.iterdir()}
        file = folder / next(name for number in count(1) if (name := f"{number:04d}.{suffix}") not in taken)
        file.write_bytes(content)
    except OSError as error:
        raise InputError(f"--out: cannot write into {folder}: {error.strerror}") from None
    return file
