"""Read from a pod's status and events which node it is, why it waits, and how it ended."""

import json
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from trainer.cluster import backends
from trainer.cluster.kube import events, kueue
from trainer.cluster.kube.api import Api
from trainer.errors import Exit
from trainer.spec.cluster import Manifest

_PULL_FAILED = ("ErrImagePull", "ImagePullBackOff")
_NO_IMAGE = ("ErrImageNeverPull", "InvalidImageName")
_STUCK_SECONDS = 15  # past a pod's grace period, by when a live kubelet has killed and removed it
STOPS = (Exit.OK, Exit.INTERRUPTED, Exit.STOPPED)


@dataclass(frozen=True)
class Obstacle:
    """What keeps a pod from starting."""

    cause: str
    waiting_helps: bool | None = None  # None if that depends on what others do


def node_index(pod: Manifest) -> int:
    """Return which node of its run a trainer pod is. Node 0 is the leader."""
    indices = (backend.node_index(pod) for backend in backends.BY_KIND.values())
    return next((index for index in indices if index is not None), 0)


def newest_by_node(pods: list[Manifest]) -> dict[int, Manifest]:
    """Return the newest pod of each node, by node index, since a replaced pod may linger."""
    ordered = sorted(pods, key=lambda pod: (pod["metadata"]["creationTimestamp"], not has_ended(pod)))
    return dict(sorted({node_index(pod): pod for pod in ordered}.items()))


def has_ended(pod: Manifest) -> bool:
    """Return whether a pod has succeeded or failed."""
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def ended_container(pod: Manifest) -> Manifest | None:
    """Return the status of the container that ended a pod: a failed init container, or else the trainer."""
    sidecars = {
        each["name"] for each in pod.get("spec", {}).get("initContainers", ()) if "restartPolicy" in each
    }
    for each in pod["status"].get("initContainerStatuses", ()):
        if each["name"] not in sidecars and each["state"].get("terminated", {}).get("exitCode"):
            return dict(each)
    return next(
        (each for each in pod["status"].get("containerStatuses", ()) if "terminated" in each["state"]), None
    )


def _end_state(pod: Manifest) -> dict[str, Any]:
    return dict(container["state"]["terminated"]) if (container := ended_container(pod)) else {}


def _ended_in_init(pod: Manifest) -> bool:
    return ended_container(pod) in pod["status"].get("initContainerStatuses", ())


def _was_disrupted(pod: Manifest) -> bool:
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", ())}
    return conditions.get("DisruptionTarget") == "True" or pod["status"].get("reason") == "Evicted"


def _was_rejected(pod: Manifest) -> bool:
    return bool(pod["status"].get("message", "").startswith("Pod was rejected"))


def has_died(pod: Manifest) -> bool:
    """Return whether a pod's node rejected it or a container failed, as opposed to its being stopped."""
    return _was_rejected(pod) or (not _was_disrupted(pod) and _end_state(pod).get("exitCode", 0) not in STOPS)


def fails_its_run(pod: Manifest) -> bool:
    """Return whether a pod's trainer has exited with a code for which no back end replaces it."""
    is_final = _end_state(pod).get("exitCode") in (Exit.FAILED, Exit.BAD_INPUT)
    return is_final and has_died(pod) and not _ended_in_init(pod)


def trainer_container(pod: Manifest) -> str:
    """Return the name of a pod's trainer container, which depends on the back end."""
    names = {backend.container for backend in backends.BY_KIND.values()}
    return next((each["name"] for each in pod["spec"]["containers"] if each["name"] in names), "pytorch")


def servers_in(pod: Manifest) -> list[str]:
    """Describe the container of each vLLM server in a pod."""
    lines = []
    for each in pod["status"].get("initContainerStatuses", ()):
        if each["name"].startswith("vllm-"):
            state, details = next(iter((each["state"] or {"waiting": {}}).items()))
            restarts = f", restarted {each['restartCount']} times" if each.get("restartCount") else ""
            lines.append(
                f"{each['name']} in {pod['metadata']['name']}: {details.get('reason', state)}{restarts}"
            )
    return lines


def has_log(pod: Manifest) -> bool:
    """Return whether a pod's trainer container has started, so that its log can be read."""
    containers, name = pod["status"].get("containerStatuses", ()), trainer_container(pod)
    return any(entry["name"] == name and "waiting" not in entry["state"] for entry in containers)


def last_message(pod: Manifest) -> dict[str, Any]:
    """Return the result that the supervisor left as the pod's termination message, or {}."""
    try:
        return dict(json.loads(_end_state(pod).get("message", "")))
    except (ValueError, TypeError):
        return {}


def ran_out_of_memory(pod: Manifest) -> bool:
    """Return whether the pod's container was killed for running out of memory."""
    return _end_state(pod).get("reason") == "OOMKilled"


def ending(pod: Manifest) -> str:
    """Describe in one line how a pod ended."""
    name, state, result = pod["metadata"]["name"], _end_state(pod), last_message(pod)
    if _was_rejected(pod):
        told = pod["status"]["message"].removeprefix("Pod was rejected:").strip()
        return f"{name} was rejected by its node ({pod['status'].get('reason')}): {told}"
    if (container := ended_container(pod)) and _ended_in_init(pod):
        name = f"the init container {container['name']} of {name}"
    elif ran_out_of_memory(pod):
        return f"out of memory in {name}; raise cluster.memory or lower train.micro_batch_size"
    told = pod["status"].get("message") or (result.get("error") if result else state.get("message"))
    return f"{name} ended with exit code {state.get('exitCode', 'unknown')}" + (f": {told}" if told else "")


def is_stuck(pod: Manifest) -> bool:
    """Return whether a deleted pod has outlived its grace period, as it does for ever on a dead node."""
    due = pod["metadata"].get("deletionTimestamp")
    if not due or has_ended(pod):
        return False
    return time.time() > datetime.fromisoformat(due).timestamp() + _STUCK_SECONDS


def has_lost_its_node(pod: Manifest) -> bool:
    """Return whether Kubernetes has marked a running pod as not ready because its node is not."""
    conditions = {condition["type"]: condition["status"] for condition in pod["status"].get("conditions", ())}
    marked = (conditions.get("Ready"), conditions.get("ContainersReady")) == ("False", "True")
    return marked and pod["status"]["phase"] == "Running" and not pod["spec"].get("readinessGates")


def obstacle(api: Api, pod: Manifest) -> Obstacle | None:
    """Return what keeps a Pending pod from starting, or None if it is on its way."""
    if kueue.gates(pod):
        hold = kueue.why_held(api, pod)
        return Obstacle(f"held by Kueue: {hold.cause}", hold.waiting_helps)
    for condition in pod["status"].get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            cause = condition.get("message", "").partition(" preemption:")[0]
            if condition.get("reason") == "SchedulingGated":
                gates = ", ".join(gate["name"] for gate in pod["spec"].get("schedulingGates", ()))
                return Obstacle(f"queued: held by the scheduling gate {gates}")
            if "PersistentVolumeClaim" in cause:
                return Obstacle(f"unschedulable: {cause}{_claim_trouble(api, pod)}")
            return Obstacle(
                f"unschedulable: {cause} Waiting helps only if other pods leave or nodes are added."
            )
    for each in (
        *pod["status"].get("initContainerStatuses", ()),
        *pod["status"].get("containerStatuses", ()),
    ):
        waiting = each["state"].get("waiting", {})
        told = waiting.get("message", waiting.get("reason"))
        if waiting.get("reason") in _NO_IMAGE:
            return Obstacle(f"image pull: {told}; waiting will not help", False)
        if waiting.get("reason") in _PULL_FAILED:
            return Obstacle(f"image pull: {told}; waiting helps only if the registry is at fault")
        if waiting.get("message"):
            return Obstacle(f"cannot start: the container {each['name']}: {told}")
    return None


def progress(api: Api, pod: Manifest) -> str:
    """Describe in one line what a Pending pod that has no obstacle is doing."""
    busy = [
        each["name"] for each in pod["status"].get("initContainerStatuses", ()) if "running" in each["state"]
    ]
    doing = f"starting: {pod['metadata']['name']} runs its init container {busy[-1]}" if busy else "starting"
    return events.latest_trouble(api, pod) or _claim_trouble(api, pod).strip() or doing


def _claim_trouble(api: Api, pod: Manifest) -> str:
    """Return what a provisioner says of a pod's unbound claim, such as that it lacks the access mode."""
    for volume in pod["spec"].get("volumes", ()):
        name = claim_in(volume)
        claim = api.get("PersistentVolumeClaim", name) if name else None
        if claim and claim["status"]["phase"] == "Pending" and (message := events.latest_trouble(api, claim)):
            return f" The claim {name}: {message}"
    return ""


def mounting(api: Api, claim: str) -> list[Manifest]:
    """List the running rlk pods on live nodes that mount a claim."""
    return [
        pod
        for pod in api.find("Pod", "app.kubernetes.io/name=rlk", "status.phase=Running")
        if not has_lost_its_node(pod) and any(claim_in(volume) == claim for volume in pod["spec"]["volumes"])
    ]


def claim_in(volume: Manifest) -> str | None:
    """Return the name of the claim that an entry of a pod's `volumes` stands for, if it is a claim."""
    name: str | None = volume.get("persistentVolumeClaim", {}).get("claimName")
    return name
