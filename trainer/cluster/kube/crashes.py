"""Find the pods of a run that died and were replaced, say why, and tell when that has become a loop.

A Job keeps such pods, and gives up after some. Kubeflow's operator deletes each with its log and never gives
up, so there the history comes from the kubelet's events. The operator's own stop after a burst of 25.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest

from trainer.cluster import backends
from trainer.cluster.kube import events, pods
from trainer.cluster.kube.api import Api, ApiError, UnreachableError
from trainer.spec.cluster import Manifest

LIMIT = 7  # the death at which the chart's Job fails too
LOOP_SECONDS = 60  # a node rejects many pods in the moments that its device plug-in takes to restart
_YOUNG_SECONDS = 30  # a supervisor that lives longer has counted its start, and keeps its own limit
_WAITS_FOR_NODE_0 = "init-pytorch"  # the operator's init container, which fails whenever node 0 is late
_DISRUPTIONS = ("Preempted", "Preempting", "Evicted", "TaintManagerEviction", "NodeShutdown", "NodeNotReady")
_REJECTION = re.compile(
    r"OutOf.+|.*(Admission|Affinity|Alignment)Error|Node(Affinity|Name|Ports)|.*Forbidden"
)


@dataclass(frozen=True)
class Crash:
    """The latest death of a run's pod, and whether such deaths go on with nothing to end them."""

    cause: str
    is_a_loop: bool = False
    lacks_output: bool = False  # an init container failed, and its pod went before its log could be read
    count: int = 0  # of the deaths in a row, with that of a pod that is still there


def latest(api: Api, workload: Manifest, everyone: Sequence[Manifest]) -> Crash | None:
    """Return the latest death among a workload's pods, if any died. Evicted and preempted pods did not."""
    dead = sorted(filter(pods.has_died, everyone), key=lambda pod: pod["metadata"]["creationTimestamp"])
    dead = [pod for pod in dead if (pods.ended_container(pod) or {}).get("name") != _WAITS_FOR_NODE_0]
    cause = describe(api, dead[-1]) if dead else None
    names = backends.BY_KIND[workload["kind"]].reused_pod_names(workload)
    if not names:
        return Crash(f"{cause} ({len(dead)} of the run's pods died so far)") if cause else None
    running = {pod["metadata"]["name"] for pod in everyone if pod["status"]["phase"] == "Running"}
    deaths = _longest_series(api, workload, [name for name in names if name not in running], everyone)
    if not (cause or deaths):
        return None
    is_a_loop = len(deaths) >= LIMIT and deaths[-1][0] - deaths[0][0] >= LOOP_SECONDS
    count = f"it loops: {len(deaths)} pods in a row died, and " if len(deaths) > 1 else ""
    told = cause or deaths[-1][1]
    return Crash(
        f"{told}; {count}it is replaced without limit",
        is_a_loop,
        lacks_output="init container" in told and "; it printed: " not in told,
        count=len(deaths) + bool(dead),
    )


def describe(api: Api, pod: Manifest) -> str:
    """Describe in one line how a pod ended, with the end of the failed container's log if it left no word."""
    container, output = pods.ended_container(pod), ""
    if container and not container["state"]["terminated"].get("message"):
        with suppress(ApiError, UnreachableError):  # the pod has just gone
            lines = api.log(pod["metadata"]["name"], container["name"], tailLines="5")
            output = " | ".join(line for line in lines if line and not line.startswith("unable to retrieve"))
    return pods.ending(pod) + (f"; it printed: {output[-600:]}" if output else "")


def _longest_series(
    api: Api, workload: Manifest, names: Sequence[str], everyone: Sequence[Manifest]
) -> list[tuple[float, str]]:
    """Return the time and the cause of each death since a trainer last ran, for the name with the most."""
    if not names:
        return []
    fields = "involvedObject.kind=Pod" + (f",involvedObject.name={names[0]}" if len(names) == 1 else "")
    lives: dict[str, dict[str, list[Manifest]]] = {name: {} for name in names}
    for event in reversed(events.newest_first(api, fields)):
        name, uid = event["involvedObject"].get("name"), event["involvedObject"].get("uid")
        # A resumed run has the same names as before.
        if (
            name in lives
            and event["metadata"]["creationTimestamp"] > workload["metadata"]["creationTimestamp"]
        ):
            lives[name].setdefault(uid, []).append(event)
    present, kills = {pod["metadata"]["uid"] for pod in everyone}, _kills(api, workload)
    longest: list[tuple[float, str]] = []
    for name, by_uid in lives.items():
        series: list[tuple[float, str]] = []
        for uid, successor in zip_longest(by_uid, list(by_uid.values())[1:]):
            life = by_uid[uid]
            if uid in present:
                continue
            age = events.time_of(successor[0]) - events.time_of(life[-1]) if successor else 0
            if cause := _cause_of_death(name, life, kills.get(name) if age < _YOUNG_SECONDS else None):
                series.append((events.time_of(life[-1]), cause))
            elif any(each["reason"] == "Started" and _is_the_trainers(each) for each in life):
                series = []
        longest = max(longest, series, key=len)
    return longest


def _kills(api: Api, workload: Manifest) -> dict[str, int]:
    """Return, by the pod's name, the last exit code that the operator reported, if a signal caused it."""
    codes = {}
    for event in reversed(events.about(api, workload)):
        if exited := re.search(r"Pod: [^.]+\.(\S+) exited with code (\d+)", event["message"]):
            codes[exited[1]] = int(exited[2])
    return {name: code for name, code in codes.items() if code > 128 and code not in pods.STOPS}


def _is_the_trainers(event: Manifest) -> bool:
    return bool(event["involvedObject"].get("fieldPath", "").startswith("spec.containers"))


def _cause_of_death(name: str, life: Sequence[Manifest], kill: int | None) -> str | None:
    """Return why a pod that has gone died, from its events in order, or None if it was told to leave."""
    if any(event["reason"] in _DISRUPTIONS for event in life):
        return None
    if rejection := next((event for event in life if _REJECTION.fullmatch(event["reason"])), None):
        return f"{name} was rejected by its node ({rejection['reason']}): {rejection['message']}"
    # The kubelet reports Killing for each container that still ran when its pod was deleted, or had failed.
    steps = [each for each in life if each["involvedObject"].get("fieldPath") and each["reason"] != "Killing"]
    if not steps:
        return None
    last, path = steps[-1], steps[-1]["involvedObject"]["fieldPath"]
    if path == f"spec.initContainers{{{_WAITS_FOR_NODE_0}}}":
        return None
    if any(each["reason"] == "Killing" and each["involvedObject"].get("fieldPath") == path for each in life):
        return None
    who = name if _is_the_trainers(last) else f"the init container {path.partition('{')[2][:-1]} of {name}"
    # Without Created, the failure is of a pull or a missing Secret, for which the same pod tries again.
    was_created = any(e["reason"] == "Created" and e["involvedObject"]["fieldPath"] == path for e in steps)
    if last["reason"] == "Failed" and was_created:
        return f"{who} ended with exit code 128: {last['message']}"
    if last["reason"] == "Started" and not _is_the_trainers(last):
        return f"{who} failed"
    if last["reason"] == "Started" and kill:
        hint = ", perhaps for lack of memory (raise cluster.memory)" if kill == 137 else ""
        return f"{who} ended with exit code {kill}{hint}"
    return None
