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
from trainer.cluster.kube import crashes, events, kueue, pods
from trainer.cluster.kube.api import ApiError, UnreachableError, retry
from trainer.cluster.run import ClusterRun
from trainer.errors import Exit, RlkError
from trainer.runs.directory import RunDirectory
from trainer.runs.reporting import console
from trainer.spec.cluster import Manifest

FINAL = ("succeeded", "failed", "stopped")
_WATCH_SECONDS = 20  # for which to watch a loop for one more death, and for the failed container's output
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
    waiting_helps: bool | None = None  # whether a run that waits will go on by itself; None if unknown
    loops: bool = False  # whether its pods keep dying as they start, with no controller to end that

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
    # A deleted TrainJob is gone before its pods are.
    if workload["metadata"].get("deletionTimestamp") if workload else not all(map(pods.has_ended, everyone)):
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
    """Wait until a run has ended, reporting each change of state, and return its final status.

    A run whose pods loop is stopped, and counts as failed.
    """
    started, said = time.monotonic(), None
    while (status := retry(lambda: status_of(run), run.say)).status not in FINAL:
        if status.loops and (failed := retry(lambda: _end_the_loop(run), run.say)):
            return failed
        if timeout is not None and time.monotonic() - started > timeout:
            raise RlkError(f"still not finished after {timeout:g} seconds; {status}")
        if (status.status, status.cause) != said:
            said = (status.status, status.cause)
            run.say(str(status))
        time.sleep(min(10, 1 + (time.monotonic() - started) / 120))
    return status


def _end_the_loop(run: ClusterRun) -> Status | None:
    """Stop a run whose pods keep dying, and return its failure. Return None if it may have recovered."""
    deadline, counts = time.monotonic() + _WATCH_SECONDS, set()
    while True:
        workload = run.workload()
        crash = crashes.latest(run.api, workload, run.pods()) if workload else None
        if not (crash and crash.is_a_loop):
            return None
        # Earlier deaths are not enough, since the present pod may be the one that starts.
        counts.add(crash.count)
        is_late = time.monotonic() > deadline
        # A log can be read only in the moment between the container's end and the deletion of its pod.
        if len(counts) > 1 and (is_late or not crash.lacks_output):
            break
        if is_late:
            return None
        time.sleep(0.2)
    run.cancel()
    cause = f"{crash.cause}, so rlk stopped the run; `rlk resume {run.name}` tries again"
    return Status(run.name, "failed", cause, exit_code=Exit.FAILED)


def _held(run: ClusterRun, workload: Manifest, everyone: list[Manifest]) -> Status:
    """Return the status of a run whose workload is suspended."""
    hold = kueue.why_held(run.api, workload)
    if not all(map(pods.has_ended, everyone)):
        cause = f"the pods are saving and leaving; {hold.cause}"
        return Status(run.name, "stopping", cause, waiting_helps=hold.waiting_helps)
    if hold.is_deactivated:
        cause = f"{hold.cause}; `rlk resume {run.name}` queues it again"
        return Status(run.name, "stopped", cause, exit_code=Exit.STOPPED, waiting_helps=False)
    return Status(run.name, "queued", hold.cause, waiting_helps=hold.waiting_helps)


def _in_progress(run: ClusterRun, workload: Manifest, everyone: list[Manifest]) -> Status:
    backend = backends.BY_KIND[workload["kind"]]
    if backend.is_suspended(workload):
        return _held(run, workload, everyone)
    # The workload's own condition follows only once the other pods have gone.
    if failed := sorted(filter(pods.fails_its_run, everyone), key=pods.node_index):
        error = pods.last_message(failed[0]).get("error") or pods.ending(failed[0])
        return Status(run.name, "stopping", f"it has failed: {error}", waiting_helps=False)
    # A pod on a dead node may hide behind a newer one, or behind a Pending pod of another node.
    if stranded := [pod for pod in everyone if pods.is_stuck(pod) or pods.has_lost_its_node(pod)]:
        return Status(run.name, "pending", _dead_node(run, stranded[0]))
    if waiting := _why_waiting(run, workload, everyone):
        return waiting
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
    return Status(run.name, "running", lines[-1] if lines else "starting")


def _dead_node(run: ClusterRun, pod: Manifest) -> str:
    state = "is stuck Terminating" if pods.is_stuck(pod) else "is"
    node = pod["spec"].get("nodeName")
    return (
        f"{pod['metadata']['name']} {state} on the node {node}, which does not answer; "
        f"`rlk cancel {run.name}` and then `rlk resume {run.name}` go on without it"
    )


def _why_waiting(run: ClusterRun, workload: Manifest, everyone: list[Manifest]) -> Status | None:
    """Return a status that says why not all of a run's pods are running, or None if they are."""
    backend, newest = backends.BY_KIND[workload["kind"]], pods.newest_by_node(everyone).values()
    pending = [pod for pod in newest if pod["status"]["phase"] == "Pending"]
    leaving = [
        pod
        for pod in newest
        if pod["metadata"].get("deletionTimestamp") or pod["status"]["phase"] == "Failed"
    ]
    if everyone and not (pending or leaving) and len(newest) >= len(backend.reused_pod_names(workload)):
        return None
    if obstacle := next(filter(None, (pods.obstacle(run.api, pod) for pod in pending)), None):
        return Status(run.name, "pending", obstacle.cause, waiting_helps=obstacle.waiting_helps)
    if crash := crashes.latest(run.api, workload, everyone):
        advice = f"; waiting will not help, so `rlk cancel {run.name}`" if crash.is_a_loop else ""
        helps = False if crash.is_a_loop else None
        return Status(run.name, "pending", crash.cause + advice, waiting_helps=helps, loops=crash.is_a_loop)
    if pending:
        return Status(run.name, "pending", pods.progress(run.api, pending[0]))
    if leaving:
        return Status(run.name, "pending", f"{leaving[0]['metadata']['name']} is leaving", waiting_helps=True)
    owners = filter(None, (_child_job(run, workload), workload))
    warnings = filter(None, (events.latest_trouble(run.api, owner) for owner in owners))
    return Status(
        run.name, "pending", next(warnings, "starting" if everyone else backend.why_no_pods(workload))
    )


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
    failed = [pod for pod in failed if pods.has_died(pod)] or failed
    return crashes.describe(run.api, failed[0]) if failed else str(failure.get("message", "unknown"))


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


def follow_log(run: ClusterRun, show: Show) -> Status | None:
    """Show the run's log until it ends, through waits, replaced pods and dropped connections.

    A run whose pods loop is stopped, and its failure is returned, since the cluster keeps no record of it.
    """
    tail, said = _Tail(run, show), None
    while True:
        # The status comes first: once it is final, the read that follows has every line.
        status = retry(lambda: status_of(run, read_volume=False), run.say)
        if status.loops and (failed := retry(lambda: _end_the_loop(run), run.say)):
            return failed
        if status.status != "running" and status.cause not in (said, None):
            said = status.cause
            run.say(f"{status.status}: {status.detail}")
        leader = retry(run.leader, run.say)
        if leader and pods.has_log(leader):
            with suppress(ApiError, UnreachableError):  # the next round finds out what happened
                # With a follower still Pending, come back soon to say why.
                tail.read(leader, follow=status.status == "running")
        if status.status in FINAL:
            if not tail.has_shown:
                show_stored_log(run, show)
            return None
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
