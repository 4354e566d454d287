"""A stand-in for Kubeflow's Training Operator v1, which cannot be installed without its image.

It follows the operator's source for what rlk uses: the webhook's rules, the names and labels of pods and
Services, the injected variables and port, the workers' init container, `restartPolicy: ExitCode`, events that
stop after a burst, the conditions, success by the Master alone, `suspend`, `cleanPodPolicy`, and the
deadline, which counts from `startTime` and is checked only when something else happens.
"""

import copy
import re
import time
from collections import Counter
from datetime import datetime

from tests.cluster.stand_ins.controller import Controller, holds, now, owned_by, set_condition

LABEL = "training.kubeflow.org/"
PORT = {"name": "pytorchjob-port", "containerPort": 23456}
EVENT_BURST = 25  # after which Kubernetes' client lets one event about an object through in five minutes
NO_EXIT_CODE = 0xBEEF  # the operator's own number for a code that was never recorded


def webhook_refusal(job):
    replicas = job["spec"]["pytorchReplicaSpecs"]
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", job["metadata"]["name"]):
        return "the name is not a DNS-1035 label"
    if set(replicas) - {"Master", "Worker"}:
        return "replica types are Master and Worker"
    if "Master" in replicas and replicas["Master"].get("replicas") != 1:
        return "there must be exactly one Master"
    if replicas.get("Worker", {}).get("replicas") == 0:
        return "Worker.replicas must not be 0"
    for replica in replicas.values():
        containers = replica["template"]["spec"]["containers"]
        if "pytorch" not in [container["name"] for container in containers]:
            return "every replica needs a container called pytorch"
        if not all(container.get("image") for container in containers):
            return "every container needs an image"
    return None


class Operator(Controller):
    kind = "PyTorchJob"

    def __init__(self, api):
        super().__init__(api)
        self._last_seen, self._cleaned, self._events = {}, set(), Counter()

    def review(self, job):
        """Answer as the operator's validating webhook does."""
        return webhook_refusal(job)

    def report(self, job, *event):
        self._events[job["metadata"]["uid"]] += 1
        if self._events[job["metadata"]["uid"]] <= EVENT_BURST:
            super().report(job, *event)

    def reconcile(self, job):
        if job["metadata"]["uid"] in self._cleaned:
            return
        before, policy = copy.deepcopy(job), job["spec"]["runPolicy"]
        pods = self.api.find("Pod", f"{LABEL}job-name={job['metadata']['name']}")
        if holds(job, "Succeeded") or holds(job, "Failed"):
            doomed = {"Running": ("Running", "Pending"), "All": ("Running", "Pending", "Succeeded", "Failed")}
            self.remove(
                pod for pod in pods if pod["status"]["phase"] in doomed.get(policy.get("cleanPodPolicy"), ())
            )
            self._cleaned.add(job["metadata"]["uid"])
            return
        _tell(job, "Created", "it is created")
        if policy.get("suspend"):
            self.remove(pods)
            if holds(job, "Running"):
                set_condition(job, "Running", "PyTorchJobSuspended", "it is suspended", "False")
            _tell(job, "Suspended", "it is suspended")
        else:
            if holds(job, "Suspended"):
                set_condition(job, "Suspended", "PyTorchJobResumed", "it is resumed", "False")
                job["status"]["startTime"] = now()
            job["status"].setdefault("startTime", now())
            self.keep_running(job, {pod["metadata"]["name"]: pod for pod in pods})
        if job != before:
            self.put(job, "/status")

    def keep_running(self, job, pods):
        name, spec = job["metadata"]["name"], job["spec"]
        versions = sorted(pod["metadata"]["resourceVersion"] for pod in pods.values())
        if self._last_seen.get(job["metadata"]["uid"]) != versions:
            self._last_seen[job["metadata"]["uid"]] = versions
            age = time.time() - datetime.fromisoformat(job["status"]["startTime"]).timestamp()
            if age >= spec["runPolicy"].get("activeDeadlineSeconds", float("inf")):
                return _tell(job, "Failed", "it was active longer than specified deadline")
        for kind, replica in spec["pytorchReplicaSpecs"].items():
            assert replica["restartPolicy"] == "ExitCode", "the stand-in knows no other policy"
            for index in range(replica["replicas"]):
                pod = pods.get(f"{name}-{kind.lower()}-{index}")
                phase = pod and pod["status"]["phase"]
                if pod is None:
                    self.create(job, kind, index)
                elif phase == "Failed" and 0 < (code := _exit_code(pod)) < 128:
                    return _tell(job, "Failed", f"{kind} replica {index} failed with code {code}")
                elif phase == "Failed":
                    self.report_exit(job, pod)
                    self.api.delete(pod)
                    self.report(
                        job, "Normal", "SuccessfulDeletePod", f"Deleted pod: {pod['metadata']['name']}"
                    )
                    self.report(job, "Warning", "PyTorchJobRestarting", f"job {name} is restarting")
                    _tell(job, "Restarting", f"{kind} replica {index} failed", replaces=["Running"])
                elif kind == "Master" and phase == "Succeeded":  # even one that is being deleted
                    return _tell(job, "Succeeded", "the Master succeeded")
                elif kind == "Master" and phase == "Running":
                    _tell(job, "Running", "the Master is running", replaces=["Restarting"])

    def remove(self, pods):
        for pod in pods:
            self.api.delete(pod)
            self.api.delete(pod | {"kind": "Service"})  # it has its pod's name

    def report_exit(self, job, pod):
        if (code := _exit_code(pod)) != NO_EXIT_CODE:
            message = f"Pod: {self.api.namespace}.{pod['metadata']['name']} exited with code {code}"
            self.report(job, "Normal", "ExitedWithCode", message)

    def create(self, job, kind, index):
        name, spec = job["metadata"]["name"], job["spec"]
        master, nodes = f"{name}-master-0", sum(r["replicas"] for r in spec["pytorchReplicaSpecs"].values())
        own = {"job-name": name, "replica-type": kind.lower(), "replica-index": str(index)}
        labels = {
            LABEL + key: value for key, value in (own | {"operator-name": "pytorchjob-controller"}).items()
        }
        metadata = {"name": f"{name}-{kind.lower()}-{index}"} | owned_by(job)
        pod = {"apiVersion": "v1", "kind": "Pod"} | copy.deepcopy(
            spec["pytorchReplicaSpecs"][kind]["template"]
        )
        pod["metadata"] |= metadata
        pod["metadata"]["labels"] |= labels | ({f"{LABEL}job-role": "master"} if kind == "Master" else {})
        pod["spec"]["restartPolicy"] = "Never"
        declared = pod["spec"]["containers"][0].setdefault("ports", [])
        if not any(each.get("name") == PORT["name"] for each in declared):
            declared.append(PORT)
        (port,) = (each["containerPort"] for each in declared if each.get("name") == PORT["name"])
        rank = 0 if kind == "Master" else index + 1
        injected = {
            "PYTHONUNBUFFERED": 1,
            "PET_NPROC_PER_NODE": spec["nprocPerNode"],
            "PET_NNODES": nodes,
            "WORLD_SIZE": nodes * int(spec["nprocPerNode"]),
            **dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), master),
            **dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), port),
            **dict.fromkeys(("RANK", "PET_NODE_RANK"), rank),
        }
        for container in pod["spec"]["containers"]:
            container["env"] += [{"name": key, "value": str(value)} for key, value in injected.items()]
        if kind == "Worker":
            wait = f"for i in $(seq 100); do nslookup {master} && exit; sleep 2; done; exit 1"
            init = {"name": "init-pytorch", "image": "alpine:3.10", "command": ["sh", "-c", wait]}
            init["resources"] = {
                "limits": {"cpu": "100m", "memory": "20Mi"},
                "requests": {"cpu": "50m", "memory": "10Mi"},
            }
            pod["spec"].setdefault("initContainers", []).append(init)
        ports = [{"name": "pytorchjob-port", "port": port}]
        service = {"clusterIP": "None", "selector": labels, "ports": ports}
        if self.api.get("Service", metadata["name"]) is None:
            self.api.create({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service})
            self.report(job, "Normal", "SuccessfulCreateService", f"Created service: {metadata['name']}")
        self.api.create(pod)
        self.report(job, "Normal", "SuccessfulCreatePod", f"Created pod: {metadata['name']}")


def _tell(job, kind, message, replaces=()):
    set_condition(job, kind, f"PyTorchJob{kind}", message, replaces=replaces)
    job["status"].setdefault("replicaStatuses", {})


def _exit_code(pod):
    for container in pod["status"].get("containerStatuses", ()):
        if container["name"] == "pytorch" and "terminated" in container["state"]:
            return container["state"]["terminated"]["exitCode"]
    return NO_EXIT_CODE
