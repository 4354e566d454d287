"""The supervisor as a pod's first process."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainer.errors import Exit, RlkError
from trainer.launch.submission import CONFIG, load_launch, run_folder
from trainer.runs.directory import RunDirectory
from trainer.runs.files import read_json
from trainer.runs.reporting.console import Console, finished_line, scores_lines
from trainer.spec import loading, masking
from trainer.spec.inputs import hash_json
from trainer.spec.secrets import redact
from trainer.spec.sections import TrainSettings
from trainer.supervisor.follower import follow
from trainer.supervisor.leader import Leader
from trainer.supervisor.limits import PodLimits
from trainer.supervisor.signals import Signals
from trainer.supervisor.torchrun import Placement

_TERMINATION_LOG = Path("/dev/termination-log")
_TERMINATION_BYTES = 4096


def supervise(signals: Signals) -> Exit:
    """Supervise this pod's node of the run, as leader or follower, and return the pod's exit code."""
    run, place = RunDirectory(run_folder(os.environ["RLK_POD_RUN"])), Placement.of_pod()
    # Whatever comes from a Secret is masked, whatever its variable is called.
    from_secrets = read_json(CONFIG / "launch.json").get("cluster", {}).get("secrets", ())
    os.environ[masking.NAMED] = ",".join([*from_secrets, os.environ.get(masking.NAMED, "")])
    submitted = hash_json([(CONFIG / name).read_text() for name in ("job.yaml", "launch.json")])
    try:
        limits = _limits(submitted)
        if place.node > 0:
            print(f"node {place.node} of {place.nodes}; the run's log is in the pod of node 0", flush=True)
            return follow(run, place, signals, submitted, limits)
        leader = Leader(run, place, signals, pod_job=submitted, limits=limits)
        code = leader.supervise(lambda: load_launch(Console(run), run))
    except RlkError as error:
        print(f"error: {redact(str(error))}", flush=True)
        _leave_message({"status": "failed", "error": redact(str(error))[:1500], "exit_code": error.exit_code})
        return error.exit_code
    result = run.result()
    if code == Exit.OK:
        Console(run).say("\n".join([*scores_lines(result), finished_line(result)]))
    _leave_message(result)
    return code


def _limits(submitted: str) -> PodLimits:
    """Read the limits without the job's class, which may be in a plug-in that is not installed yet."""
    given = loading.read(CONFIG / "job.yaml").value.get("train") or {}
    names = ("max_restarts", "node_wait_minutes")
    try:
        train = TrainSettings(steps=1, **{name: given[name] for name in names if name in given})
    except ValidationError:  # loading the job will name the line
        train = TrainSettings(steps=1)
    return PodLimits(
        submission=os.environ.get("RLK_SUBMISSION") or submitted,
        max_restarts=train.max_restarts,
        node_wait_minutes=train.node_wait_minutes,
        time_limit_seconds=float(os.environ.get("RLK_TIME_LIMIT_SECONDS") or 0),
    )


def _leave_message(result: dict[str, Any]) -> None:
    """Write the pod's termination message, which spares `rlk status` a visit to the volume."""
    message = json.dumps(result)
    if len(message) > _TERMINATION_BYTES:
        message = json.dumps({name: value for name, value in result.items() if name != "metrics"})
    with suppress(OSError):
        _TERMINATION_LOG.write_text(message)
