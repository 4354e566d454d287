"""A stand-in for Kubeflow Trainer 2 and JobSet, which cannot be installed without their images.

It turns a TrainJob and its TrainingRuntime into an empty JobSet, which owns the Indexed Job and the headless
Service. It follows the two in the webhooks' rules, names, labels, defaults, the injected variables and port,
`suspend`, conditions, the finalizer that holds a runtime in use up to Trainer 2.2, and the JobSet that
Trainer 2.3 makes again while a TrainJob is deleted in the foreground.
"""

import copy
import re
import time

from tests.cluster.stand_ins.controller import Controller, holds, owned_by, set_condition
from trainer.cluster.kube.api import ignoring

ANCESTOR = "trainer.kubeflow.org/trainjob-ancestor-step"
IN_USE = "trainer.kubeflow.org/resource-in-use"
INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
CACHE_SECONDS = 1  # the webhook reads a cache, which shows a new runtime late


def runtime_refusal(runtime):
    for job in runtime["spec"]["template"]["spec"]["replicatedJobs"]:
        if job["template"].get("metadata", {}).get("labels", {}).get(ANCESTOR) == "trainer":
            if job.get("replicas", 1) != 1:
                return "replicas: always must be 1"
            if "node" not in [
                each["name"] for each in job["template"]["spec"]["template"]["spec"]["containers"]
            ]:
                return "must contain the required container for the ancestor: trainer"
    return None


class Trainer(Controller):
    kind = "TrainJob"

    def __init__(self, api):
        super().__init__(api)
        self._first_seen, self._leaving = {}, {}
        self._jobsets = f"/apis/jobset.x-k8s.io/v1alpha2/namespaces/{api.namespace}/jobsets"

    def review(self, manifest):
        """Answer as Trainer's validating webhooks do."""
        if manifest["kind"] == "TrainingRuntime":
            return runtime_refusal(manifest)
        reference = manifest["spec"]["runtimeRef"]
        runtime = reference["kind"] == "TrainingRuntime" and self.api.get(
            "TrainingRuntime", reference["name"]
        )
        seen = runtime and self._first_seen.setdefault(runtime["metadata"]["uid"], time.monotonic())
        if not seen or time.monotonic() - seen < CACHE_SECONDS:
            return "not found: specified trainingRuntime must be created before the TrainJob is created"
        if any(
            entry["name"].startswith("PET_") for entry in manifest["spec"].get("trainer", {}).get("env", ())
        ):
            return "must not have reserved envs"
        return None

    def each_round(self):
        runtimes = self.api.find("TrainingRuntime")
        if not runtimes:
            return
        jobs = self.api.find("TrainJob")
        self._leaving |= {
            job["metadata"]["uid"]: job for job in jobs if "deletionTimestamp" in job["metadata"]
        }
        for uid, job in list(self._leaving.items()):
            with ignoring(409):  # its first JobSet is still there
                self.create_jobset(job)
                del self._leaving[uid]
        used = {job["spec"]["runtimeRef"]["name"] for job in jobs}
        for runtime in runtimes:
            wanted = [IN_USE] if runtime["metadata"]["name"] in used else []
            if runtime["metadata"].get("finalizers", []) != wanted:
                runtime["metadata"]["finalizers"] = wanted
                self.put(runtime)
        super().each_round()

    def reconcile(self, job):
        if holds(job, "Complete") or holds(job, "Failed"):
            return
        before, suspended = copy.deepcopy(job), job["spec"].get("suspend", False)
        child = self.api.get("Job", f"{job['metadata']['name']}-node-0") or self.create(job)
        if child["spec"]["suspend"] != suspended:
            child["spec"]["suspend"] = suspended
            self.put(child)
        if suspended or holds(job, "Suspended"):
            reason = "Suspended" if suspended else "Resumed"
            set_condition(job, "Suspended", reason, f"TrainJob is {reason.lower()}", str(suspended))
        if holds(child, "Complete"):
            set_condition(job, "Complete", "AllJobsCompleted", "jobset completed successfully")
        elif holds(child, "Failed"):
            set_condition(job, "Failed", "FailedJobs", "jobset failed due to one or more job failures")
        if job != before:
            self.put(job, "/status")

    def create_jobset(self, job):
        metadata = {"name": job["metadata"]["name"]} | owned_by(job)
        jobset = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": metadata}
        return self.api._json("POST", self._jobsets, body=jobset)

    def create(self, job):
        of_its_jobset = owned_by(self.create_jobset(job))
        name, trainer = job["metadata"]["name"], job["spec"].get("trainer")
        runtime = self.api.get("TrainingRuntime", job["spec"]["runtimeRef"]["name"])["spec"]
        jobset = runtime["template"]["spec"]
        assert set(jobset) == {"replicatedJobs"}, "the stand-in knows no failurePolicy or network"
        (replicated,) = jobset["replicatedJobs"]
        child = {"apiVersion": "batch/v1", "kind": "Job"} | replicated["template"]
        child_name, spec, pod = f"{name}-{replicated['name']}-0", child["spec"], child["spec"]["template"]
        if child["metadata"]["labels"].get(ANCESTOR) == "trainer":
            nodes = (trainer or {}).get("numNodes", runtime["mlPolicy"]["numNodes"])
            spec["parallelism"] = spec["completions"] = nodes
            if trainer is not None and "torch" in runtime["mlPolicy"]:
                injected = {
                    "PET_NNODES": nodes,
                    "PET_NPROC_PER_NODE": trainer.get("numProcPerNode", "auto"),
                    "PET_MASTER_ADDR": f"{name}-node-0-0.{name}",
                    "PET_MASTER_PORT": 29500,
                }
                (container,) = (each for each in pod["spec"]["containers"] if each["name"] == "node")
                container["env"] += [{"name": key, "value": str(value)} for key, value in injected.items()]
                container["ports"] = [*container.get("ports", ()), {"containerPort": 29500}]
                container["env"].append(
                    {"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": INDEX}}}
                )
        last_pod = f"{child_name}-{spec['completions'] - 1}-abcde"
        assert re.fullmatch(r"[a-z][a-z0-9-]{0,62}", last_pod), "JobSet refuses a name this long"
        of_jobset = {"jobset.sigs.k8s.io/jobset-name": name}
        for metadata in (child["metadata"], pod["metadata"]):
            metadata["labels"] |= of_jobset | {"jobset.sigs.k8s.io/replicatedjob-name": replicated["name"]}
        child["metadata"] |= {"name": child_name} | of_its_jobset
        spec.setdefault("completionMode", "Indexed")
        spec["suspend"] = job["spec"].get("suspend", False)
        pod["spec"].setdefault("restartPolicy", "OnFailure")
        pod["spec"]["subdomain"] = name
        if self.api.get("Service", name) is None:
            service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": of_jobset}
            metadata = {"name": name} | of_its_jobset
            self.api.create({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service})
        return self.api.create(child)
