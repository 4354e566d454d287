"""Commands that reproduce, compare and present results: rerun, compare, report."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainer.cli.options import (
    AsJson,
    BackendName,
    Image,
    KubeContext,
    Namespace,
    Nodes,
    Overrides,
    Procs,
    Rows,
    Stage,
)
from trainer.errors import Exit, InputError, RlkError

if TYPE_CHECKING:
    from trainer.cluster.run import ClusterRun
    from trainer.launch.prepare import Launch
    from trainer.runs.lock import Lock
    from trainer.runs.reporting.compare import Comparison, OtherAnswer

commands = typer.Typer()

RunSource = Annotated[
    str, typer.Argument(metavar="RUN", help="A lock, a run directory, or a cluster run's name.")
]
Steps = Annotated[int | None, typer.Option(min=1, help="Only this many opening steps.")]
Tolerance = Annotated[
    float | None,
    typer.Option(min=0, help="Used where the environments differ; 0 asks for equality. [default: 0.2]"),
]
Markdown = Annotated[Path | None, typer.Option(help="Append a Markdown summary to this file.")]
Junit = Annotated[Path | None, typer.Option(help="Write JUnit XML to this file.")]


@commands.command()
def rerun(
    source: RunSource,
    verify: Annotated[
        bool, typer.Option("--verify", help="Compare with the lock; exit 3 if they differ.")
    ] = False,
    replay: Annotated[
        bool,
        typer.Option(
            "--replay", help="Take tools' and rewards' answers from the run's journal, and call none."
        ),
    ] = False,
    from_step: Annotated[
        str | None,
        typer.Option(metavar="N", help="Branch: go on from the checkpoint of this step, or the `last` one."),
    ] = None,
    steps: Steps = None,
    out: Annotated[
        Path | None, typer.Option(help="The new run directory. [default: a new one in runs/]")
    ] = None,
    procs: Procs = None,
    gpus: Annotated[
        int | None, typer.Option(min=0, help="Rerun on the cluster, with this many GPUs.")
    ] = None,
    nodes: Nodes = None,
    backend: BackendName = None,
    image: Image = None,
    name: Annotated[str | None, typer.Option(help="The cluster run's name. [default: a new one]")] = None,
    current_inputs: Annotated[
        bool | None,
        typer.Option(
            "--current-inputs/--locked-inputs",
            help="Data and reward files as they are now, or the lock's. [default: current with --verify]",
            show_default=False,
        ),
    ] = None,
    overrides: Overrides = None,
    tolerance: Tolerance = None,
    markdown: Markdown = None,
    junit: Junit = None,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Run a job again from its lock, or branch a run from one of its steps, here or on the cluster."""
    import tempfile
    import uuid

    from trainer.cli.runs import open_run
    from trainer.cli.terminal import say
    from trainer.launch.rerun import launch_from
    from trainer.runs.reporting.compare import changed_inputs, stopped_replay
    from trainer.spec.inputs import Inputs
    from trainer.spec.refs import RUNS_FOLDER

    if gpus is None and (nodes or backend or image or name):
        raise InputError(
            "--nodes, --backend, --image and --name are for a rerun on the cluster; give --gpus too"
        )
    if gpus is not None and (out or procs):
        raise InputError(
            "--out and --procs are for a rerun here, and --gpus for one on the cluster; choose one"
        )
    if not verify and (markdown or junit or tolerance is not None):
        raise InputError("--markdown, --junit and --tolerance need --verify")
    if from_step and (verify or replay):
        raise InputError("--from-step makes a branch, which has no record to --verify or to --replay")
    lock, path = _read_lock(source, namespace, context)
    flags = {"backend": backend, "image": image, "namespace": namespace, "context": context}
    if from_step:
        from trainer.cluster.plan import label
        from trainer.launch.branch import Branch

        parent = None if path.is_file() else _parent_on_the_cluster(source, gpus, namespace, context)
        saved = _steps_on_the_volume(parent, from_step) if parent else None
        branch = Branch.of(lock, path, from_step, overrides or (), steps, out, saved)
        with tempfile.TemporaryDirectory() as scratch:
            launch = branch.launch(Path(scratch), say, current_inputs=bool(current_inputs))
            if gpus is None:
                _rerun_here(branch.with_own_checkpoint(launch), branch.folder, procs, verify=False)
            else:
                _check_shares_the_volume(parent, launch)
                _rerun_on_cluster(launch, lock, gpus, nodes, name or label(branch.name), False, flags)
        return
    last = lock.stages[-1]
    if verify and ((steps or 0) > last.step or (steps is None and last.weights_sha256 is None)):
        remedy = f"; verify its opening with --steps {last.step} or fewer" if last.step else ""
        raise InputError(f"{source} holds the results of only {last.step} steps{remedy}")
    with tempfile.TemporaryDirectory() as scratch:
        given = [*(overrides or ()), *([f"train.until={steps}"] if steps else [])]
        use_current = verify if current_inputs is None else current_inputs
        launch = launch_from(lock, path, Path(scratch), given, current_inputs=use_current)
        hashes = Inputs(launch.job).hashes()
        for change in changed_inputs(lock, {**lock.inputs, **hashes}):
            say(f"changed input: {change} ({launch.origin.sources.get(change.name)})")
        fresh = f"rerun-{uuid.uuid4().hex[:6]}"
        folders = [path.parent, out or RUNS_FOLDER / fresh]
        if replay and path.is_file():
            launch = _replay_of_a_folder(lock, launch, path.parent)
        elif replay:
            run = open_run(source, namespace, context)
            launch = _replay_of_a_cluster_run(lock, launch, run, Path(scratch) if gpus is None else None)
        try:
            if gpus is None:
                found = _rerun_here(launch, folders[1], procs, verify)
            else:
                found = _rerun_on_cluster(launch, lock, gpus, nodes, name or fresh, verify, flags)
        except RlkError as error:
            if error.exit_code != Exit.DIFFERS:
                raise
            _show(stopped_replay(str(error)), markdown, junit, as_json=False)
            return
    if found:
        _conclude(lock, found, folders, steps, tolerance, markdown, junit, as_json=False)


_FETCH_TO_BRANCH = "`rlk fetch {} DIR --checkpoints` brings it here, and that copy can be branched anywhere"


def _parent_on_the_cluster(
    name: str, gpus: int | None, namespace: str | None, context: str | None
) -> "ClusterRun":
    from trainer.cli.runs import open_run

    if gpus is None:
        raise InputError(
            f"{name} is a cluster run, so give --gpus to branch it there; {_FETCH_TO_BRANCH.format(name)}"
        )
    return open_run(name, namespace, context)


def _steps_on_the_volume(run: "ClusterRun", asked: str) -> list[int]:
    """Return those of a cluster run's newest checkpoint and the `asked` one that its volume has."""
    from trainer.runs.checkpoints import folder_for
    from trainer.runs.directory import RunDirectory

    root = RunDirectory(run.folder).checkpoints
    with run.volume() as volume:
        newest = json.loads(volume.read(run.folder / "result.json") or "{}").get("checkpoint")
        steps = {int(each) for each in (asked, str(newest)) if each.isdecimal()}
        return sorted(step for step in steps if volume.exists(folder_for(root, step)))


def _check_shares_the_volume(parent: "ClusterRun | None", launch: "Launch") -> None:
    """Refuse a branch of a cluster run whose pods would not mount the volume that has the checkpoint."""
    from trainer.cluster import settings

    if parent and settings.load(launch.job).volume.claim != parent.claim:
        raise InputError(
            f"the checkpoints of {parent.name} are on the claim {parent.claim}. If that is a shared one, "
            f"name it as volume.claim; or else {_FETCH_TO_BRANCH.format(parent.name)}"
        )


def _replay_of_a_folder(lock: "Lock", launch: "Launch", folder: Path) -> "Launch":
    from trainer.launch.replay import check_journals, replay_of

    replay = replay_of(lock, launch.job, str(folder.absolute()))
    check_journals(replay, launch.job)
    return replace(launch, replay=replay)


def _replay_of_a_cluster_run(
    lock: "Lock", launch: "Launch", run: "ClusterRun", scratch: Path | None
) -> "Launch":
    """Have a rerun read the run's journals from its volume, or from a copy in `scratch` if it runs here."""
    from trainer.cli.terminal import transfer
    from trainer.cluster.run import fetch_journals
    from trainer.launch.replay import replay_of
    from trainer.spec.refs import OF_RUN

    replay = replay_of(lock, launch.job, OF_RUN + run.name)
    if scratch is None:
        return replace(launch, replay=replay)
    fetch_journals(run, launch.job, scratch / "runs" / run.name, transfer)
    return _replay_of_a_folder(lock, launch, scratch / "runs" / run.name)


def _rerun_here(launch: "Launch", folder: Path, procs: int | None, verify: bool) -> "Lock | None":
    from trainer.cli.train import train_here
    from trainer.runs.directory import RunDirectory
    from trainer.runs.lock import Lock
    from trainer.supervisor.local import procs_like

    run = RunDirectory(folder)
    if verify and run.result().get("status") == "succeeded":
        raise InputError(
            f"{folder} holds a finished run, so nothing would be computed again; choose a new --out"
        )
    train_here(launch, folder, procs or procs_like(launch))
    return Lock.read(run.lock) if verify else None


def _rerun_on_cluster(
    launch: "Launch",
    lock: "Lock",
    gpus: int,
    nodes: int | None,
    name: str,
    verify: bool,
    flags: dict[str, str | None],
) -> "Lock | None":
    from trainer.cli.runs import exit_with, watch
    from trainer.cli.submit import announce, create
    from trainer.cluster import image, settings
    from trainer.cluster.plan import RunPlan, Topology
    from trainer.runs.journal import UnknownRequestError

    cluster = settings.load(launch.job, **flags)
    if image.resolve(cluster.image)[0] is None:
        cluster = cluster.model_copy(update={"image": lock.origin.image})
    launch.origin.sizes = lock.origin.sizes  # for a model whose size cannot be read from here
    plan = RunPlan.of(launch, cluster, Topology.of(gpus, nodes, cluster.gpus_per_node), name, name)
    api, outcomes = create([plan])
    announce(api, outcomes, cluster.context, as_json=False)
    if not verify:
        return None
    status = watch(api, name, plan.settings, follow=True)
    if status.exit_code == Exit.DIFFERS:
        raise UnknownRequestError(status.detail)
    exit_with([status])
    return _read_cluster_lock(name, api.namespace, cluster.context)


@commands.command()
def compare(
    first: RunSource,
    second: RunSource,
    scores: Annotated[
        bool,
        typer.Option(
            "--scores", help="Say which model scores better, and exit 0. RUN may be RUN@STEP or a job file."
        ),
    ] = False,
    metric: Annotated[
        str | None, typer.Option(help="With --scores: reward, rewards/NAME or pass@K. [default: reward]")
    ] = None,
    split: Annotated[str | None, typer.Option(help="With --scores: the split. [default: val]")] = None,
    rows: Rows = None,
    overrides: Overrides = None,
    steps: Steps = None,
    tolerance: Tolerance = None,
    markdown: Markdown = None,
    junit: Junit = None,
    as_json: AsJson = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Show how two runs differ in settings, environment and metrics; exit 3 if their results do.

    With --scores, score both models on the same rows with the same noise, and say which is better.
    """
    if scores:
        from trainer.cli.scores import compare_scores

        if steps or tolerance is not None or markdown or junit or namespace or context:
            raise InputError(
                "--scores takes no --steps, --tolerance, --markdown, --junit, --namespace or --context. "
                "RUN@STEP names a checkpoint, and `rlk fetch` brings a cluster run here"
            )
        return compare_scores(
            (first, second), metric or "reward", split or "val", rows, overrides or (), as_json=as_json
        )
    if metric or split or rows or overrides:
        raise InputError("--metric, --split, --rows and --set need --scores")
    (expected, ours), (found, theirs) = (_read_lock(source, namespace, context) for source in (first, second))
    for source, lock in ((first, expected), (second, found)):
        if not lock.stages[-1].curve:
            raise InputError(f"{source} has no results yet; a lock gets them when its run stops or finishes")
    _conclude(
        expected, found, [ours.parent, theirs.parent], steps, tolerance, markdown, junit, as_json=as_json
    )


def _conclude(
    expected: "Lock",
    found: "Lock",
    folders: list[Path],
    steps: int | None,
    tolerance: float | None,
    markdown: Path | None,
    junit: Path | None,
    *,
    as_json: bool,
) -> None:
    from trainer.runs.reporting import compare

    comparison: Comparison = compare.compare(
        expected, found, steps, compare.TOLERANCE if tolerance is None else tolerance
    )
    if comparison.tool and comparison.tool.stage == len(expected.stages) - 1:
        comparison.tool.call = _first_other_call(comparison.tool, folders)
    _show(comparison, markdown, junit, as_json=as_json)


def _show(comparison: "Comparison", markdown: Path | None, junit: Path | None, *, as_json: bool) -> None:
    """Print a verdict and write its reports, and exit with code 3 unless it is a match."""
    from trainer.runs.reporting import compare

    print(json.dumps(compare.as_record(comparison), indent=2) if as_json else compare.as_text(comparison))
    for path, text, mode in ((markdown, compare.as_markdown, "a"), (junit, compare.as_junit, "w")):
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open(mode, encoding="utf-8") as file:
                file.write(text(comparison))
    if not comparison.matches:
        raise typer.Exit(Exit.DIFFERS)


def _first_other_call(answer: "OtherAnswer", folders: list[Path]) -> str | None:
    """Look a call up in the samples of the two runs, where their locks lie in run directories."""
    from trainer.runs.directory import RunDirectory
    from trainer.runs.reporting.tool_calls import first_other_call

    runs, split, step = map(RunDirectory, folders), answer.split, answer.step
    files = (run.train_samples if split == "train" else run.predictions(split, step) for run in runs)
    return first_other_call(files, step, answer.turn, answer.tool)


def _read_lock(source: str, namespace: str | None, context: str | None) -> tuple["Lock", Path]:
    from trainer import methods
    from trainer.runs.directory import RunDirectory
    from trainer.runs.lock import Lock
    from trainer.spec.refs import RUNS_FOLDER

    places = (Path(source), RunDirectory(Path(source)).lock, RunDirectory(RUNS_FOLDER / source).lock)
    if path := next(filter(Path.is_file, places), None):
        return Lock.read(path).with_defaults(methods.SCHEMAS, path), path
    if Path(source).exists() or "/" in source or "." in source:
        raise InputError(f"{source}: no such lock or run directory")
    return _read_cluster_lock(source, namespace, context).with_defaults(methods.SCHEMAS, source), Path(source)


def _read_cluster_lock(name: str, namespace: str | None, context: str | None) -> "Lock":
    from trainer.cli.runs import open_run
    from trainer.runs.lock import Lock

    if text := open_run(name, namespace, context).read("run.lock.json"):
        return Lock.parse(text, name)
    raise InputError(f"{name} has no lock yet, as it has not started")


@commands.command()
def report(
    sources: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run directories.")],
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
    steps: Annotated[
        str | None, typer.Option(metavar="FIRST-LAST", help="Hold the rollouts of these steps alone.")
    ] = None,
    stage: Stage = None,
) -> None:
    """Write one self-contained HTML page about some runs: what looks wrong, their curves and rollouts."""
    from trainer import methods
    from trainer.cli.terminal import say
    from trainer.launch.trained import stage_number
    from trainer.runs.directory import RunDirectory
    from trainer.runs.lock import Lock
    from trainer.runs.reporting.report import page
    from trainer.runs.reporting.run_view import ROLLOUT_BYTES, RunView

    if not (span := re.fullmatch(r"(\d+)(?:-(\d+))?", steps or "0")) or int(span[1]) > int(
        span[2] or span[1]
    ):
        raise InputError(f"--steps: expected a step or a range such as 100-120, got '{steps}'")
    wanted, views = range(int(span[1]), int(span[2] or span[1]) + 1) if steps else None, []
    for source in sources:
        run = RunDirectory.named(source)
        lock = Lock.read(run.lock).with_defaults(methods.SCHEMAS, run.lock)
        number = stage_number(lock, stage)
        while not stage and number and not lock.stages[number].environments:  # it has not begun
            number -= 1
        views.append(view := RunView(run, lock, number, wanted, ROLLOUT_BYTES // len(sources)))
        if cause := view.run.metrics.damage(range(view.first_step + 1, view.result.get("step", 0) + 1)):
            say(f"warning: {cause}")
    if wanted and not any(each.first_step < wanted.stop and wanted.start <= each.last_step for each in views):
        spans = (f"{each.root.path} has the steps {each.first_step} to {each.last_step}" for each in views)
        raise InputError(f"--steps {steps} is out of range: {'; '.join(spans)}")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page(views), "utf-8")
    except OSError as error:
        raise InputError(f"--out: cannot write {out}: {error.strerror}") from None
    print(f"wrote {out}")
