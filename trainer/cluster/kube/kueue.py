"""Ask Kueue why it holds a job or a pod, and whether a queue could ever admit one.

The right to read Kueue's objects is optional. Without it, the reasons come from events.

Kueue's stock configuration has ignored PyTorchJobs since 0.19, so their pods would skip the queue or be
admitted one by one. Events last only an hour, and a queue that does not exist causes none.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kubernetes.utils import parse_quantity

from trainer.cluster.kube import events
from trainer.cluster.kube.api import Api
from trainer.errors import InputError, suggest
from trainer.spec.cluster import Manifest

GROUP = "kueue.x-k8s.io"
QUEUE_LABEL = f"{GROUP}/queue-name"
MORE_RIGHTS = "`rlk setup --print-role` shows the optional rights to Kueue's objects"
_NEVER = ("Misconfigured", "ExceedsMaxQuota", "NoMatchingFlavor")
# Up to 0.19, the reason is Pending or Inadmissible, and only the message tells these cases apart.
_NEVER_IN_WORDS = ("doesn't exist", "> maximum capacity", "unavailable in ClusterQueue")
_DEACTIVATED = "The workload is deactivated"


@dataclass(frozen=True)
class Hold:
    """Why Kueue keeps a job or a pod from running."""

    cause: str
    waiting_helps: bool | None  # None if the login cannot tell
    is_deactivated: bool = False  # if so, it has left its queue


def queue_of(manifest: Manifest) -> str | None:
    """Return the name of the queue that a job or a pod is in, if it is in one."""
    queue: str | None = manifest["metadata"].get("labels", {}).get(QUEUE_LABEL)
    return queue


def gates(pod: Manifest) -> bool:
    """Return whether Kueue keeps a pod from being scheduled."""
    return any(gate["name"].startswith(GROUP) for gate in pod["spec"].get("schedulingGates", ()))


def why_held(api: Api, held: Manifest) -> Hold:
    """Return why a suspended job or a gated pod has not been admitted."""
    queue = queue_of(held)
    if queue is None:
        return Hold("it is suspended and names no queue, so waiting will not help; set `queue`", False)
    workloads = api.find_if_allowed("Workload", f"{GROUP}/job-uid={held['metadata']['uid']}")
    eviction, reason, message = _from_workload(workloads[-1]) if workloads else _from_events(api, held)
    if eviction.startswith(_DEACTIVATED):
        return Hold(f"Kueue deactivated it{eviction.removeprefix(_DEACTIVATED)}", False, is_deactivated=True)
    before = f"Kueue evicted it ({eviction}); " if eviction else ""
    if eviction.startswith("Preempted"):  # the rest is UIDs
        before = "it was preempted; "
    may_fit = "insufficient unused quota" in message  # in one flavor, even if not in another
    if not may_fit and (reason in _NEVER or any(words in message for words in _NEVER_IN_WORDS)):
        return Hold(f"{before}the queue {queue} cannot admit it, and waiting will not help: {message}", False)
    if "is inactive" in message:
        return Hold(f"{before}the queue {queue} admits nothing until it is active again: {message}", None)
    turn = f"{before}waiting for its turn in the queue {queue}"
    if workloads or message or eviction:
        return Hold(f"{turn}: {message}" if message and message != eviction else turn, True)
    if workloads is not None:
        return Hold(f"Kueue has not put it in the queue {queue} yet; is Kueue running?", None)
    return Hold(
        f"held for the queue {queue}, with no reason that this login may read: other jobs may be ahead, or "
        f"the queue may not exist. {MORE_RIGHTS}",
        None,
    )


def _from_workload(workload: Manifest) -> tuple[str, str, str]:
    """Return why a Workload was evicted, and the reason and the message with which it now waits."""
    status = workload.get("status", {})
    conditions = {each["type"]: each for each in status.get("conditions", ())}
    evicted, reserved = conditions.get("Evicted", {}), conditions.get("QuotaReserved", {})
    eviction = evicted["message"] if evicted.get("status") == "True" else ""
    if workload["spec"].get("active") is False:
        return (eviction if eviction.startswith(_DEACTIVATED) else _DEACTIVATED), "", ""
    eviction = "" if eviction.startswith(_DEACTIVATED) else eviction  # it has been activated again
    if reserved.get("status") != "True":
        return eviction, reserved.get("reason", ""), reserved.get("message", "")
    checks = (each for each in status.get("admissionChecks", ()) if each["state"] != "Ready")
    told = (f"the admission check {each['name']} is {each['state']} {each['message']}" for each in checks)
    return eviction, "", "; ".join(map(str.strip, told))


def _from_events(api: Api, held: Manifest) -> tuple[str, str, str]:
    """Return what `_from_workload` does, from the events of a job and of the Workload that they name."""
    own = events.about(api, held)
    stop = next((each for each in own if each["reason"] in ("Started", "Stopped")), None)
    eviction = stop["message"] if stop and stop["reason"] == "Stopped" else ""
    if created := next((each for each in own if each["reason"] == "CreatedWorkload"), None):
        fields = f"involvedObject.kind=Workload,involvedObject.name={created['message'].rpartition('/')[2]}"
        for event in events.newest_first(api, fields):
            is_current = not stop or events.time_of(event) > events.time_of(stop)
            if is_current and event["type"] == "Warning" and "execution time" not in event["message"]:
                return (
                    "" if eviction.startswith(_DEACTIVATED) else eviction,
                    event["reason"],
                    event["message"],
                )
    return eviction, "", ""


def requests_of(spec: Manifest, count: int) -> dict[str, float]:
    """Return what `count` pods with this spec request together while they run, by resource."""
    sidecars = (each for each in spec.get("initContainers", ()) if each.get("restartPolicy") == "Always")
    total: Counter[str] = Counter()
    for container in (*spec["containers"], *sidecars):
        resources = container.get("resources", {})
        for name, amount in (resources.get("limits", {}) | resources.get("requests", {})).items():
            total[name] += count * parse_quantity(amount)
    return {name: float(amount) for name, amount in total.items() if amount}


def check_queue(api: Api, queue: str, requests: Mapping[str, float]) -> Iterator[str]:
    """Raise `InputError` if a queue could never admit `requests`, and yield warnings of what is in doubt."""
    listed = api.find_if_allowed("LocalQueue")
    if listed is None:
        yield f"this login cannot see whether the queue '{queue}' exists. {MORE_RIGHTS}"
        return
    by_name = {each["metadata"]["name"]: each for each in listed}
    if queue not in by_name:
        raise InputError(
            f"there is no queue '{queue}' in the namespace {api.namespace}; {suggest(queue, by_name)}"
        )
    for condition in by_name[queue].get("status", {}).get("conditions", ()):
        if (condition["type"], condition["status"]) == ("Active", "False"):
            yield f"the queue '{queue}' admits nothing now: {condition['message']}"
    parent = by_name[queue]["spec"]["clusterQueue"]
    cluster_queue = api.get_if_allowed("ClusterQueue", parent)
    if cluster_queue is None:
        yield f"the quota of '{queue}' is not checked, since its ClusterQueue {parent} cannot be read"
        return
    quotas = _quotas(cluster_queue)
    for name, amount in requests.items():
        if amount > quotas.get(name, math.inf):
            scale, unit = (2**30, " GiB of") if name in ("memory", "ephemeral-storage") else (1, "")
            raise InputError(
                f"the queue '{queue}' would never admit {amount / scale:g}{unit} {name}, since its quota is "
                f"{quotas[name] / scale:g}; ask for less, or choose another `queue`"
            )
    if uncovered := sorted(requests.keys() - quotas.keys()):
        yield (
            f"the queue '{queue}' has no quota for {' or '.join(uncovered)}, so it never admits the pods "
            "unless Kueue is set up to ignore that"
        )


def _quotas(cluster_queue: Manifest) -> dict[str, float]:
    """Return the most of each resource that a ClusterQueue could give, over all flavors and by borrowing."""
    quotas: dict[str, float] = {}
    for group in cluster_queue["spec"].get("resourceGroups", ()):
        for entry in (entry for flavor in group["flavors"] for entry in flavor["resources"]):
            most = float(parse_quantity(entry["nominalQuota"]))
            if cluster_queue["spec"].get("cohortName"):
                limit = entry.get("borrowingLimit")
                most += math.inf if limit is None else float(parse_quantity(limit))
            quotas[entry["name"]] = quotas.get(entry["name"], 0) + most
    return quotas
