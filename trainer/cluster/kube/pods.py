"""Read from a pod's status and events which node it is, why it waits, and how it ended."""

import json
import re
import time
from datetime import datetime
from typing import Any

from trainer.cluster import backends
from trainer.cluster.kube.api import Api
from trainer.spec.cluster import Manifest

_IMAGE_TROUBLE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_STUCK_SECONDS = 15  # past a pod's grace period, by when a live kubelet has killed and removed it
_STOPS = (0, 130, 143)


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


def _state(pod: Manifest, which: str) -> dict[str, Any]:
    containers = [
        *pod["status"].get("initContainerStatuses", ()),
        *pod["status"].get("containerStatuses", ()),
    ]
    states = [container["state"][which] for container in containers if which in container["state"]]
    return states[0 if which == "waiting" else -1] if states else {}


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
        return dict(json.loads(_state(pod, "terminated").get("message", "")))
    except (ValueError, TypeError):
        return {}


def ran_out_of_memory(pod: Manifest) -> bool:
    """Return whether the pod's container was killed for running out of memory."""
    return _state(pod, "terminated").get("reason") == "OOMKilled"


def ending(pod: Manifest) -> str:
    """Describe in one line how a pod ended."""
    name, state = pod["metadata"]["name"], _state(pod, "terminated")
    if ran_out_of_memory(pod):
        return f"out of memory in {name}; raise cluster.memory or lower train.micro_batch_size"
    told = pod["status"].get("message") or state.get("message") or ""
    return f"{name} ended with exit code {state.get('exitCode', 'unknown')} {told}".strip()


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


def crashes(api: Api, workload: Manifest, pods: list[Manifest]) -> str | None:
    """Describe in one line the pods of a workload that died and were replaced, if any did.

    A Job keeps them. Kubeflow's operator deletes them with their logs, and leaves only events.
    """
    endless = "" if backends.BY_KIND[workload["kind"]].limits_restarts else "; it is replaced without limit"
    if dead := [pod for pod in pods if _state(pod, "terminated").get("exitCode", 0) not in _STOPS]:
        last = max(dead, key=lambda pod: pod["metadata"]["creationTimestamp"])
        return ending(last) + (endless or f" ({len(dead)} of the run's pods died so far)")
    about = f"involvedObject.uid={workload['metadata']['uid']},reason=ExitedWithCode"
    for event in _newest_first(api, about):
        exited = re.search(r"Pod: [^.]+\.(\S+) exited with code (\d+)", event["message"])
        if exited and int(exited[2]) not in _STOPS:
            errors = _newest_first(api, f"involvedObject.name={exited[1]},reason=Failed")
            cause = {"137": "perhaps for lack of memory; raise cluster.memory"}
            cause["128"] = errors[0]["message"] if errors else "its container could not start"
            told = f": {cause[exited[2]]}" if exited[2] in cause else ""
            return f"{exited[1]} ended with exit code {exited[2]}{told}{endless}"
    return None


def _newest_first(api: Api, fields: str) -> list[Manifest]:
    # Controllers that use the newer API for events set eventTime alone.
    events = api.find_if_allowed("Event", fields=fields) or []
    return sorted(events, key=lambda e: e.get("lastTimestamp") or e.get("eventTime") or "", reverse=True)


def obstacle(api: Api, pod: Manifest) -> str:
    """Describe in one line why a Pending pod is not running yet."""
    for condition in pod["status"].get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            cause = condition.get("message", "").partition(" preemption:")[0]
            if condition.get("reason") == "SchedulingGated":
                return f"queued: {cause}"
            of_claim = _claim_trouble(api, pod) if "PersistentVolumeClaim" in cause else ""
            return f"unschedulable: {cause}{of_claim}"
    waiting = _state(pod, "waiting")
    if waiting.get("reason") in _IMAGE_TROUBLE:
        return f"image pull: {waiting.get('message', waiting['reason'])}"
    if waiting.get("message"):
        return f"cannot start: {waiting['message']}"
    return latest_event(api, pod) or _claim_trouble(api, pod).strip() or "starting"


def _claim_trouble(api: Api, pod: Manifest) -> str:
    """Return what a provisioner says of a pod's unbound claim, such as that it lacks the access mode."""
    for volume in pod["spec"].get("volumes", ()):
        name = volume.get("persistentVolumeClaim", {}).get("claimName")
        claim = api.get("PersistentVolumeClaim", name) if name else None
        if claim and claim["status"]["phase"] == "Pending" and (message := latest_event(api, claim)):
            return f" The claim {name}: {message}"
    return ""


def latest_event(api: Api, about: Manifest) -> str | None:
    """Return the message of an object's latest event, if that is a warning or explains a wait."""
    latest = next(iter(_newest_first(api, f"involvedObject.uid={about['metadata']['uid']}")), None)
    return (
        latest["message"]
        if latest and (latest["type"] == "Warning" or latest["reason"] in ("Pulling", "FailedBinding"))
        else None
    )


def mounting(api: Api, claim: str) -> Manifest | None:
    """Return a running rlk pod on a live node that mounts the claim, if there is one."""
    for pod in api.find("Pod", "app.kubernetes.io/name=rlk", "status.phase=Running"):
        if not has_lost_its_node(pod) and any(
            volume.get("persistentVolumeClaim", {}).get("claimName") == claim
            for volume in pod["spec"]["volumes"]
        ):
            return pod
    return None
