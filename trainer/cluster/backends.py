"""The kinds of Kubernetes workload that can run a job. Each has a `Backend` and a template in the chart."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from trainer.spec.cluster import Manifest

_INDEX = "batch.kubernetes.io/job-completion-index"
_REPLICA_TYPE = "training.kubeflow.org/replica-type"
_REPLICA_INDEX = "training.kubeflow.org/replica-index"


@dataclass(frozen=True)
class ClusterProbe:
    """The questions that a back end may ask a cluster before anything is created there."""

    serves: Callable[[str], bool | None]  # whether it has a kind of object; None if it will not say
    refusal: Callable[[Manifest], str | None]  # why a dry run of a pod is refused, if it is


class Backend(ABC):
    """All that rlk's commands must know about one kind of workload.

    A back end reads manifests and holds no connection. The pods are the same under every back end: each runs
    the supervisor, which learns its place in the group from torchrun's PET_* variables.
    """

    name: str  # the value of the setting `backend`, and of the chart's
    title: str  # its name in messages
    kind: str
    api_path: str
    resource: str  # its name in a Role
    is_custom_resource: bool  # if so, a cluster may lack it, and a login may have no rights to it
    success_condition: str  # the type of the status condition that marks a finished workload
    container = "pytorch"  # the name of the trainer's container
    # In the foreground, a deleted workload stays, and keeps its quota, until its pods have saved and gone.
    deletion = "Foreground"
    helper_kinds: tuple[str, ...] = ()  # kinds in its API group that are made before it, and go with it

    @abstractmethod
    def pod_template(self, manifests: Mapping[str, Manifest]) -> Manifest:
        """Return the template of the run's pods, from its rendered objects by their kind."""

    @abstractmethod
    def node_index(self, pod: Manifest) -> int | None:
        """Return which node of the run a pod is, or None if this back end did not create the pod."""

    @abstractmethod
    def is_suspended(self, workload: Manifest) -> bool:
        """Return whether the workload is held back from starting pods, as it is while it waits in a queue."""

    @abstractmethod
    def leader_log_arguments(self, run: str) -> str:
        """Return the arguments with which `kubectl logs` shows the whole log of a run's node 0."""

    def obstacle(self, cluster: ClusterProbe, pod: Manifest, nodes: int) -> str | None:
        """Return why a cluster that accepts `pod` could not run `nodes` of them this way, or None."""
        return None

    def longest_name(self, nodes: int) -> int:
        """Return how many characters a run's name may have, to leave room for the names made from it."""
        return 63 - len(f"-worker-{max(0, nodes - 2)}")

    def child_job(self, run: str) -> str | None:
        """Return the name of the Job that the workload's controller makes to run the pods, if any."""
        return None

    def reused_pod_names(self, workload: Manifest) -> list[str]:
        """Return the names under which the controller replaces dead pods without limit, if it does so."""
        return []

    def why_no_pods(self, workload: Manifest) -> str:
        """Describe a workload that has no pod, when no event gives the reason."""
        return "no pod exists yet"


class IndexedJob(Backend):
    """Runs a job as a Kubernetes Job in Indexed mode: a pod's completion index is its node."""

    name = "job"
    title = "Indexed Job"
    kind = "Job"
    api_path = "/apis/batch/v1"
    resource = "jobs"
    is_custom_resource = False
    success_condition = "Complete"

    def pod_template(self, manifests: Mapping[str, Manifest]) -> Manifest:
        return dict(manifests[self.kind]["spec"]["template"])

    def node_index(self, pod: Manifest) -> int | None:
        index = pod["metadata"].get("annotations", {}).get(_INDEX)
        return None if index is None else int(index)

    def is_suspended(self, workload: Manifest) -> bool:
        return bool(workload["spec"].get("suspend"))

    def leader_log_arguments(self, run: str) -> str:
        # The pod's name has a random suffix, and with a selector kubectl shows only ten lines by default.
        return f"--tail=-1 -l batch.kubernetes.io/job-name={run},{_INDEX}=0"

    def pod_of(self, workload: Manifest) -> Manifest:
        """Return a Pod such as the Job's controller would create, for a dry run."""
        pod = {"apiVersion": "v1", "kind": "Pod"} | workload["spec"]["template"]
        return pod | {"metadata": pod["metadata"] | {"generateName": f"{workload['metadata']['name']}-"}}


class PyTorchJob(Backend):
    """Runs a job as a Kubeflow PyTorchJob: the Master is node 0, and Worker n is node n + 1."""

    name = "pytorchjob"
    title = kind = "PyTorchJob"
    api_path = "/apis/kubeflow.org/v1"
    resource = "pytorchjobs"
    is_custom_resource = True
    success_condition = "Succeeded"

    def pod_template(self, manifests: Mapping[str, Manifest]) -> Manifest:
        return dict(manifests[self.kind]["spec"]["pytorchReplicaSpecs"]["Master"]["template"])

    def node_index(self, pod: Manifest) -> int | None:
        labels = pod["metadata"]["labels"]
        if _REPLICA_TYPE not in labels:
            return None
        return int(labels[_REPLICA_INDEX]) + int(labels[_REPLICA_TYPE] == "worker")

    def is_suspended(self, workload: Manifest) -> bool:
        return bool(workload["spec"].get("runPolicy", {}).get("suspend"))

    def leader_log_arguments(self, run: str) -> str:
        return f"{run}-master-0"

    def obstacle(self, cluster: ClusterProbe, pod: Manifest, nodes: int) -> str | None:
        if cluster.serves(self.kind) is False:
            return "this cluster has no PyTorchJob CRD"
        if nodes > 1:
            # The operator adds this container, which has no security context, to every Worker.
            worker = copy.deepcopy(pod)
            worker["spec"].setdefault("initContainers", []).append(
                {"name": "init-pytorch", "image": "alpine:3.10"}
            )
            if "PodSecurity" in (cluster.refusal(worker) or ""):
                return (
                    "the namespace's Pod Security level refuses the init container "
                    "that Kubeflow adds to workers"
                )
        return None

    def reused_pod_names(self, workload: Manifest) -> list[str]:
        return [
            f"{workload['metadata']['name']}-{kind.lower()}-{index}"
            for kind, replica in workload["spec"]["pytorchReplicaSpecs"].items()
            for index in range(replica["replicas"])
        ]

    def why_no_pods(self, workload: Manifest) -> str:
        # The CRD can be installed without its operator, and then nothing ever writes a status.
        hint = "" if workload.get("status") else "; is the Kubeflow operator running?"
        return super().why_no_pods(workload) + hint


class TrainJob(IndexedJob):
    """Runs a job as a TrainJob, whose own TrainingRuntime holds the spec of an Indexed Job.

    Trainer turns the two into a JobSet, and that makes the Job and a headless Service.
    """

    name = "trainjob"
    title = kind = "TrainJob"
    api_path = "/apis/trainer.kubeflow.org/v1alpha1"
    resource = "trainjobs"
    is_custom_resource = True
    container = "node"
    deletion = "Background"  # Trainer 2.3 makes the JobSet again for as long as the TrainJob exists
    helper_kinds = ("TrainingRuntime",)

    def pod_template(self, manifests: Mapping[str, Manifest]) -> Manifest:
        (job,) = manifests["TrainingRuntime"]["spec"]["template"]["spec"]["replicatedJobs"]
        return dict(job["template"]["spec"]["template"])

    def leader_log_arguments(self, run: str) -> str:
        return super().leader_log_arguments(self.child_job(run))

    def obstacle(self, cluster: ClusterProbe, pod: Manifest, nodes: int) -> str | None:
        return "this cluster has no TrainJob CRD" if cluster.serves(self.kind) is False else None

    def longest_name(self, nodes: int) -> int:
        # Trainer admits a longer name, and then cannot create the JobSet.
        return 63 - len(f"{self.child_job('')}-{nodes - 1}-abcde")

    def child_job(self, run: str) -> str:
        return f"{run}-node-0"

    def why_no_pods(self, workload: Manifest) -> str:
        hint = "" if workload.get("status") else "; are Kubeflow Trainer and JobSet running?"
        return super().why_no_pods(workload) + hint


DEFAULT = PyTorchJob()
FALLBACK = IndexedJob()  # every cluster can run it
BY_KIND: dict[str, Backend] = {backend.kind: backend for backend in (FALLBACK, DEFAULT, TrainJob())}
API_PATHS = {kind: each.api_path for each in BY_KIND.values() for kind in (each.kind, *each.helper_kinds)}


def named(name: str) -> Backend:
    """Return the back end that a value of the setting `backend` asks for; `auto` asks for the default."""
    return DEFAULT if name == "auto" else {backend.name: backend for backend in BY_KIND.values()}[name]
