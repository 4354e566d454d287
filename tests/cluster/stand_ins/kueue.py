"""A stand-in for Kueue with its stock frameworks, among which PyTorchJob is not.

It follows Kueue's source in the default queue, the gates on pods whose owner it does not manage, Workloads
with their conditions and events, quotas of one flavor, StrictFIFO, preemption by priority, and deactivation
after the maximum execution time. It knows no cohorts and no admission checks, and frees a quota at once.
"""

import copy
import time
from collections import Counter

from kubernetes.utils import parse_quantity

from tests.cluster.stand_ins.controller import Controller, holds, owned_by, set_condition

QUEUE, MANAGED = "kueue.x-k8s.io/queue-name", "kueue.x-k8s.io/managed"
JOB_UID, MAX_SECONDS = "kueue.x-k8s.io/job-uid", "kueue.x-k8s.io/max-exec-time-seconds"
NO_FLAVOR = "couldn't assign flavors to pod set main: "


class Kueue(Controller):
    def __init__(self, api):
        super().__init__(api)
        self._admitted_at = {}

    def review(self, manifest):
        """Answer as Kueue's mutating webhooks do."""
        labels, owners = (
            manifest["metadata"].get("labels", {}),
            manifest["metadata"].get("ownerReferences", ()),
        )
        if manifest["kind"] == "PyTorchJob" or any(owner["kind"] in ("Job", "JobSet") for owner in owners):
            return None
        queue = labels.get(QUEUE) or (self.api.get("LocalQueue", "default") and "default")
        if not queue:
            return None
        changes = {"/metadata/labels": labels | {QUEUE: queue}}
        if manifest["kind"] == "Pod":
            changes["/metadata/labels"][MANAGED] = "true"
            changes["/spec/schedulingGates"] = [{"name": "kueue.x-k8s.io/admission"}]
        else:
            changes["/spec/suspend"] = True
        return [{"op": "add", "path": path, "value": value} for path, value in changes.items()]

    def each_round(self):
        jobs = [
            *self.api.find("Job", QUEUE),
            *self.api.find("TrainJob", QUEUE),
            *self.api.find("Pod", MANAGED),
        ]
        known = {each["metadata"]["labels"][JOB_UID]: each for each in self.api.find("Workload")}
        pairs = []
        for job in jobs:
            job["apiVersion"] = job.get("apiVersion") or {"Job": "batch/v1", "Pod": "v1"}[job["kind"]]
            if not (holds(job, "Complete") or holds(job, "Failed") or "deletionTimestamp" in job["metadata"]):
                pairs.append((job, known.get(job["metadata"]["uid"]) or self.create_workload(job)))
        pairs.sort(key=lambda pair: (-pair[1]["spec"]["priority"], pair[0]["metadata"]["creationTimestamp"]))
        before, blocked = copy.deepcopy(pairs), set()
        for job, workload in pairs:
            self.deactivate_if_late(job, workload)
            if workload["spec"]["active"] and not holds(workload, "QuotaReserved"):
                self.schedule(workload, [other for _, other in pairs], blocked)
        for (job, workload), (old_job, old_workload) in zip(pairs, before, strict=True):
            if workload != old_workload:
                self.put(workload)
            self.start_or_stop(job, workload)
            if job != old_job:
                self.put(job)

    def create_workload(self, job):
        name, uid, spec = job["metadata"]["name"], job["metadata"]["uid"], job["spec"]
        if job["kind"] == "TrainJob":
            runtime = self.api.get("TrainingRuntime", name)["spec"]["template"]["spec"]
            spec = runtime["replicatedJobs"][0]["template"]["spec"]
        pod, count = (spec, 1) if job["kind"] == "Pod" else (spec["template"]["spec"], spec["parallelism"])
        resources = pod["containers"][0]["resources"]
        requests = resources.get("limits", {}) | resources["requests"]
        priority = pod.get("priorityClassName") and self.api._json(
            "GET", f"/apis/scheduling.k8s.io/v1/priorityclasses/{pod['priorityClassName']}"
        )
        own_name = f"{job['kind'].lower()}-{name}-{uid[:5]}"
        workload = {
            "apiVersion": "kueue.x-k8s.io/v1beta2",
            "kind": "Workload",
            "metadata": {"name": own_name, "labels": {JOB_UID: uid}} | owned_by(job),
            "spec": {
                "active": True,
                "queueName": job["metadata"]["labels"][QUEUE],
                "priority": priority["value"] if priority else 0,
                "requests": {key: str(count * parse_quantity(value)) for key, value in requests.items()},
            },
        }
        self.report(job, "Normal", "CreatedWorkload", f"Created Workload: {self.api.namespace}/{own_name}")
        return self.api.create(workload)

    def schedule(self, workload, everyone, blocked):
        name = workload["spec"]["queueName"]
        queue = self.api.get("LocalQueue", name)
        if queue is None:  # the scheduler never sees it, so there is no event
            return _wait(workload, "Misconfigured", f"LocalQueue {name} doesn't exist")
        parent = queue["spec"]["clusterQueue"]
        if parent in blocked:
            return _wait(
                workload, "PendingEvaluation", "Workload is pending evaluation in the scheduling queue"
            )
        spec = self.api.get("ClusterQueue", parent)["spec"]
        (flavor,) = spec["resourceGroups"][0]["flavors"]
        admitted = [each for each in everyone if each.get("status", {}).get("admission") == parent]
        may_preempt = spec.get("preemption", {}).get("withinClusterQueue") == "LowerPriority"
        lower = [
            each
            for each in admitted
            if may_preempt and each["spec"]["priority"] < workload["spec"]["priority"]
        ]
        if refusal := _refusal(workload, flavor, [each for each in admitted if each not in lower]):
            if spec.get("queueingStrategy") == "StrictFIFO":
                blocked.add(parent)
            if _wait(workload, *refusal):
                self.report(workload, "Warning", *refusal)
            return None
        for victim in lower if _refusal(workload, flavor, admitted) else ():
            _evict(
                victim,
                "Preempted",
                f"Preempted to accommodate a workload (UID: {workload['metadata']['uid']})",
            )
        set_condition(workload, "QuotaReserved", "QuotaReserved", f"Quota reserved in ClusterQueue {parent}")
        set_condition(workload, "Evicted", "QuotaReserved", "Previously evicted", "False")
        workload["status"]["admission"] = parent
        self._admitted_at[workload["metadata"]["uid"]] = time.monotonic()
        return None

    def deactivate_if_late(self, job, workload):
        limit = float(job["metadata"]["labels"].get(MAX_SECONDS, "inf"))
        if (
            holds(workload, "QuotaReserved")
            and time.monotonic() > self._admitted_at[workload["metadata"]["uid"]] + limit
        ):
            workload["spec"]["active"] = False
            _evict(
                workload,
                "Deactivated",
                "The workload is deactivated due to exceeding the maximum execution time",
            )

    def start_or_stop(self, job, workload):
        is_admitted = holds(workload, "QuotaReserved")
        if job["kind"] == "Pod":
            if is_admitted:
                job["spec"].pop("schedulingGates", None)
        elif job["spec"]["suspend"] == is_admitted:
            job["spec"]["suspend"] = not is_admitted
            (eviction,) = (each for each in workload["status"]["conditions"] if each["type"] == "Evicted")
            self.report(
                job, "Normal", *(("Started", "Admitted") if is_admitted else ("Stopped", eviction["message"]))
            )


def _refusal(workload, flavor, admitted):
    quotas = {entry["name"]: parse_quantity(entry["nominalQuota"]) for entry in flavor["resources"]}
    used = Counter()
    for other in admitted:
        used.update({name: parse_quantity(amount) for name, amount in other["spec"]["requests"].items()})
    wanted = {name: parse_quantity(amount) for name, amount in workload["spec"]["requests"].items()}
    for name in wanted.keys() - quotas.keys():
        return "NoMatchingFlavor", f"{NO_FLAVOR}resource {name} unavailable in ClusterQueue"
    for name, amount in wanted.items():
        what = f"quota for {name} in flavor {flavor['name']}"
        if amount > quotas[name]:
            sums = f"current podset request ({amount}) > maximum capacity ({quotas[name]})"
            return "ExceedsMaxQuota", f"{NO_FLAVOR}insufficient {what}, {sums}"
        if (lack := used[name] + amount - quotas[name]) > 0:
            return "WaitingForQuota", f"{NO_FLAVOR}insufficient unused {what}, {lack} more needed"
    return None


def _wait(workload, reason, message):
    """Say in a Workload why it has no quota, and return whether that is news."""
    set_condition(workload, "QuotaReserved", reason, "", "False")
    (condition,) = (each for each in workload["status"]["conditions"] if each["type"] == "QuotaReserved")
    is_news = condition["message"] != message
    condition |= {"reason": reason, "message": message}
    return is_news


def _evict(workload, reason, message):
    set_condition(workload, "Evicted", reason, message)
    _wait(workload, "PendingEvaluation", message)
    del workload["status"]["admission"]
