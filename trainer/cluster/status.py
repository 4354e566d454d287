"""How a run is doing, or in one line why it is not, and its log.

Both come from the run's pods while there are any, and from its volume after that.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer.cluster import backends
from trainer.cluster.kube import pods
from trainer.cluster.kube.api import ApiError, UnreachableError, retry
from trainer.cluster.run import ClusterRun
from trainer.errors import Exit, RlkError
from trainer.runs.directory import RunDirectory
from trainer.runs.reporting import console
from trainer.spec.cluster import Manifest

FINAL = ("succeeded", "failed", "stopped")
Show = Callable[[str], None]


@dataclass
class Status:
    """A run's state and progress, and the cause if it waits or has failed."""

    name: str
    status: str  # queued, pending, running, stopping, or one of FINAL
    cause: str | None = None
    step: int | None = None
    steps: int | None = None
    latest: dict[str, float] = field(default_factory=dict)
    seconds_left: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    weights_sha256: str | None = None
    exit_code: int | None = None
    servers: list[str] = field(default_factory=list)  # a line for each vLLM server's container

    def __str__(self) -> str:
        return f"{self.name}: {self.status}" + (f": {self.detail}" if self.detail else "")

    @property
    def detail(self) -> str:
        """The cause, or else the progress, as one line."""
        if self.cause:
            return console.printable(" ".join(self.cause.split()))
        if self.step is None:
            return ""
        if self.seconds_left is not None:
            return console.step_line(self.step, self.steps or 0, self.latest, self.seconds_left)
        return f"step {self.step}/{self.steps or '?'}"


def status_of(run: ClusterRun, *, read_volume: bool = True) -> Status:
    """Return a cluster run's status.

    The pods are asked first. Reading the volume takes a pod of its own, so that happens only if they hold no
    result, and never without `read_volume`.
    """
    workload = run.workload()
    conditions = {
        c["type"]: c
        for c in (workload or {}).get("status", {}).get("conditions", ())
        if c["status"] == "True"
    }
    everyone = run.pods()
    by_node = pods.newest_by_node(everyone)
    failure = conditions.get("Failed")
    if workload and workload["metadata"].get("deletionTimestamp"):
        return Status(run.name, "stopping", "the pods are saving and leaving")
    if workload and not (failure or backends.BY_KIND[workload["kind"]].success_condition in conditions):
        servers = [line for pod in by_node.values() for line in pods.servers_in(pod)]
        return replace(_in_progress(run, workload, everyone), servers=servers)
    result = pods.last_message(by_node[0]) if 0 in by_node else {}
    if result.get("status") not in ("succeeded", "failed") and read_volume:
        try:
            result = run.stored_result()
        except RlkError as error:
            if workload is None:
                raise
            run.say(f"warning: {error}")
    ended = "failed" if failure else "succeeded" if workload else result.get("status")
    status = Status(
        run.name, ended if ended in FINAL else "stopped", step=result.get("step"), steps=result.get("steps")
    )
    if status.status == "succeeded":
        status.metrics, status.weights_sha256 = result.get("metrics", {}), result.get("weights_sha256")
    elif status.status == "failed":
        status.cause = _root_cause(run, result, _failure_of_child(run, workload) or failure or {}, by_node)
    by_status = {"succeeded": Exit.OK, "stopped": Exit.STOPPED}
    status.exit_code = by_status.get(status.status, result.get("exit_code", Exit.FAILED))
    return status


def status_of_folder(folder: Path) -> Status:
    """Return the status of a run directory on this machine."""
    result = RunDirectory(folder).result()
    known = {name: result[name] for name in ("step", "steps", "metrics", "weights_sha256") if name in result}
    return Status(str(folder), result["status"], result.get("error"), **known)


def wait_for(run: ClusterRun, timeout: float | None = None) -> Status:
    """Wait until a run has ended, reporting each change of state, and return its final status."""
    started, said = time.monotonic(), None
    while (status := retry(lambda: status_of(run), run.say)).status not in FINAL:
        if timeout is not None and time.monotonic() - started > timeout:
            raise RlkError(f"still not finished after {timeout:g} seconds; {status}")
        if (status.status, status.cause) != said:
            said = (status.status, status.cause)
            run.say(str(status))
        time.sleep(min(10, 1 + (time.monotonic() - started) / 120))
    return status


def _in_progress(run: ClusterRun, workload: Manifest, everyone: list[Manifest]) -> Status:
    backend = backends.BY_KIND[workload["kind"]]
    if backend.is_suspended(workload):
        queue = workload["metadata"]["labels"].get("kueue.x-k8s.io/queue-name")
        return Status(
            run.name, "queued", f"waiting for its turn in the queue {queue}" if queue else "suspended"
        )
    # A pod on a dead node may hide behind a newer one, or behind a Pending pod of another node.
    if stranded := [pod for pod in everyone if pods.is_stuck(pod) or pods.has_lost_its_node(pod)]:
        return Status(run.name, "pending", _dead_node(run, stranded[0]))
    if waiting := _why_waiting(run, workload, everyone):
        return Status(run.name, "pending", waiting)
    lines: list[str] = []
    if leader := pods.newest_by_node(everyone).get(0):
        try:
            lines = list(run.api.log(leader["metadata"]["name"], backend.container, tailLines="50"))
        except ApiError:  # the pod has just gone
            pass
        except UnreachableError:  # Kubernetes takes a minute to notice that a node has died
            return Status(run.name, "running", f"the node {leader['spec'].get('nodeName')} sends no log")
    progress = next(filter(None, map(console.parse_step_line, reversed(lines))), None)
    if progress and not lines[-1].startswith("waiting"):
        return Status(run.name, "running", **progress)
    return Status(
        run.name, "running", lines[-1] if lines else pods.crashes(run.api, workload, everyone) or "starting"
    )


def _dead_node(run: ClusterRun, pod: Manifest) -> str:
    state = "is stuck Terminating" if pods.is_stuck(pod) else "is"
    node = pod["spec"].get("nodeName")
    return (
        f"{pod['metadata']['name']} {state} on the node {node}, which does not answer; "
        f"`rlk cancel {run.name}` and then `rlk resume {run.name}` go on without it"
    )


def _why_waiting(run: ClusterRun, workload: Manifest, everyone: list[Manifest]) -> str | None:
    """Return why not all of a run's pods are running, or None if they are."""

    def crashes() -> str | None:
        return pods.crashes(run.api, workload, everyone)

    if not everyone:
        owners = filter(None, (_child_job(run, workload), workload))
        events = filter(None, (pods.latest_event(run.api, owner) for owner in owners))
        return crashes() or next(events, backends.BY_KIND[workload["kind"]].why_no_pods(workload))
    for pod in pods.newest_by_node(everyone).values():
        if pod["status"]["phase"] == "Pending":
            obstacle = pods.obstacle(run.api, pod)
            return (obstacle == "starting" and crashes()) or obstacle
        if pod["status"]["phase"] == "Failed" and (cause := crashes()):
            return cause
        if pod["metadata"].get("deletionTimestamp") or pod["status"]["phase"] == "Failed":
            return f"{pod['metadata']['name']} is leaving"
    return None


def _child_job(run: ClusterRun, workload: Manifest | None) -> Manifest | None:
    name = backends.BY_KIND[workload["kind"]].child_job(run.name) if workload else None
    return run.api.get("Job", name) if name else None


def _failure_of_child(run: ClusterRun, workload: Manifest | None) -> Manifest | None:
    """Return the condition that says why a workload's Job failed, which the workload does not repeat."""
    conditions = (_child_job(run, workload) or {}).get("status", {}).get("conditions", ())
    return next((condition for condition in conditions if condition["type"] == "Failed"), None)


def _root_cause(
    run: ClusterRun, result: dict[str, Any], failure: Manifest, by_node: dict[int, Manifest]
) -> str:
    if result.get("error"):
        return str(result["error"])
    if "deadline" in failure.get("message", "").lower():
        return f"it reached its time limit; `rlk resume {run.name}` goes on from the last checkpoint"
    failed = [pod for pod in by_node.values() if pod["status"]["phase"] == "Failed"]
    return pods.ending(failed[0]) if failed else str(failure.get("message", "unknown"))


def show_stored_log(run: ClusterRun, show: Show, rank: int | None = None, server: int | None = None) -> None:
    """Show a log that is stored on the volume: the run's, a `rank`'s, or a vLLM `server`'s."""
    name = f"vllm-{server}.log" if server is not None else console.LOG if rank is None else f"rank-{rank}.log"
    for line in run.read(f"logs/{name}").decode(errors="replace").splitlines():
        show(line)


def show_log(run: ClusterRun, show: Show) -> None:
    """Show the run's log so far, or its status if it has not started."""
    leader = run.leader()
    if leader and pods.has_log(leader):
        _Tail(run, show).read(leader, follow=False)
    elif (status := status_of(run, read_volume=False)).status in FINAL:
        show_stored_log(run, show)
    else:
        run.say(str(status))


def follow_log(run: ClusterRun, show: Show) -> None:
    """Show the run's log until it ends, through waits, replaced pods and dropped connections."""
    tail, said = _Tail(run, show), None
    while True:
        # The status comes first: once it is final, the read that follows has every line.
        status = retry(lambda: status_of(run, read_volume=False), run.say)
        if status.status in ("queued", "pending") and status.cause != said:
            said = status.cause
            run.say(f"waiting: {status.detail}")
        leader = retry(run.leader, run.say)
        if leader and pods.has_log(leader):
            with suppress(ApiError, UnreachableError):  # the next round finds out what happened
                # With a follower still Pending, come back soon to say why.
                tail.read(leader, follow=status.status == "running")
        if status.status in FINAL:
            return None if tail.has_shown else show_stored_log(run, show)
        time.sleep(1)


class _Tail:
    """Shows each line once, however often a log is opened again."""

    def __init__(self, run: ClusterRun, show: Show) -> None:
        self._run, self._show = run, show
        # For each pod, the time of the last line shown, and how many lines with that time were shown.
        self._newest: dict[str, tuple[str, int]] = {}

    @property
    def has_shown(self) -> bool:
        return bool(self._newest)

    def read(self, pod: Manifest, *, follow: bool) -> None:
        uid = pod["metadata"]["uid"]
        shown = self._newest.get(uid, ("", 0))
        options = {"timestamps": "true", "follow": str(follow).lower()}
        if shown[0]:
            options["sinceTime"] = shown[0].partition(".")[0] + "Z"
        position = ("", 0)
        for line in self._run.api.log(pod["metadata"]["name"], pods.trainer_container(pod), **options):
            stamp, _, text = line.partition(" ")
            if not stamp[:4].isdigit():  # the kubelet's own word that the container is gone
                continue
            position = (stamp, position[1] + 1 if stamp == position[0] else 1)
            if position > shown:
                self._newest[uid] = position
                self._show(text)
