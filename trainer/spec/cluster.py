"""Where and how a job's pods run, which is no part of its identity, and how vLLM shares a node's GPUs."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from trainer.errors import InputError
from trainer.spec.fields import Count, Natural, Positive, Section, setting

LEAST_CLAIM_GIB, LEAST_GRACE_SECONDS = 100, 360

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|API_?KEY|ACCESS_KEY)(_KEY)?$", re.IGNORECASE)
_URL_WITH_LOGIN = re.compile(r"://[^/\s]*@")
_NOT_IN_POD = {
    "spec": "`pod` is the spec itself, so move its content up a level",
    "metadata": "use the settings labels and annotations",
    "terminationGracePeriodSeconds": "use the setting grace_seconds, which the supervisor is told too",
    "activeDeadlineSeconds": "use the setting time_limit_hours",
    "restartPolicy": "the back end decides which exit codes replace a pod",
    **dict.fromkeys(("hostname", "subdomain"), "the pods find each other by the back end's names"),
}
# The variable through which the ranks learn the sockets of their node's servers, with commas between them.
SOCKETS = "RLK_VLLM_SOCKETS"
SERVER_GPUS = "RLK_VLLM_GPUS"  # and the number of each one's GPUs


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


# Kubernetes wants text where people write bare numbers: `NCCL_IB_DISABLE: 1`.
Text = Annotated[str, BeforeValidator(_as_text)]
Quantity = Annotated[Text, Field(pattern=r"^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$")]
Manifest = dict[str, Any]


class VolumeSettings(Section):
    claim: str | None = setting(None, "An existing claim for runs to share; null gives each run its own.")
    storage_class: str | None = setting(
        None, "The storage class of a run's own claim; null takes the cluster's default."
    )
    size: Quantity | Literal["auto"] = setting(
        "auto", "The size of a run's own claim; `auto` holds what the run writes, and is at least 100Gi."
    )
    access_mode: Literal["auto", "ReadWriteOnce", "ReadWriteMany"] = setting(
        "auto", "The access mode of a run's own claim; `auto` takes ReadWriteMany for several nodes."
    )
    fs_group: bool | None = setting(
        None,
        "Whether the kubelet gives the volume's files to the pods' group; null does, "
        "except on an existing ReadWriteMany claim.",
    )
    queue: str | None = setting(
        None, "The Kueue queue of the small pod that reaches the volume; null leaves it to the namespace."
    )


class VllmContainerSettings(Section):
    image: str = setting(
        "vllm/vllm-openai:v0.36.0",
        "The image of servers that are not colocated, which has `vllm` and `python3`.",
    )
    cpu: Quantity | None = setting(None, "Each server's CPU request; null is 3 for each GPU, or 1.")
    memory: Quantity | None = setting(
        None, "Each server's memory request; null is 16Gi for each GPU, or 4Gi."
    )


class SecretKey(Section):
    name: str = setting(..., "The name of the Secret.")
    key: str = setting("token", "The key within the Secret.")


class ClusterSettings(Section):
    context: str | None = setting(None, "The kubeconfig context; null takes the current one.")
    namespace: str | None = setting(None, "The namespace; null takes the context's.")
    backend: Literal["auto", "pytorchjob", "trainjob", "job"] = setting(
        "auto", "The kind of workload that runs the pods; `auto` takes one that the cluster offers."
    )
    image: str | None = setting(None, "The trainer's image; null takes the last one built.")
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = setting(
        None, "When a node pulls the image."
    )
    image_pull_secrets: list[str] = setting([], "The names of the Secrets with which to pull the image.")
    gpus_per_node: Count = setting(8, "The most GPUs that one pod asks for.")
    gpu_resource: str = setting("nvidia.com/gpu", "The resource name under which nodes offer their GPUs.")
    gpu_memory_gib: Positive | None = setting(
        None, "The memory of each GPU; null takes it from the nodes' labels, or else assumes 80."
    )
    procs_per_node: Count | None = setting(
        None, "The number of ranks in a pod; null is one for each GPU, or 1."
    )
    cpu: Quantity | None = setting(None, "Each pod's CPU request; null is 3 for each GPU, or 1.")
    memory: Annotated[
        Quantity | Literal["auto"], BeforeValidator(lambda given: "auto" if given is None else given)
    ] = setting(
        "auto", "Each pod's memory request and limit; `auto` requests what the model needs, with no limit."
    )
    shared_memory: Quantity = setting("8Gi", "The size of each pod's `/dev/shm`.")
    resources: dict[str, Quantity] = setting(
        {}, "Further resource limits of each pod, such as `{rdma/hca: 1}`."
    )
    vllm: VllmContainerSettings = setting(VllmContainerSettings(), "The containers of the vLLM servers.")
    volume: VolumeSettings = setting(VolumeSettings(), "The volume that holds the run directory.")
    extra_volumes: list[Manifest] = setting([], "Further volumes, written as in a pod's spec.")
    extra_volume_mounts: list[Manifest] = setting([], "Further mounts, written as in a container's spec.")
    node_selector: dict[str, Text] = setting({}, "The labels that a node must have to run a pod.")
    tolerations: list[Manifest] = setting([], "The pods' tolerations, written as in a pod's spec.")
    affinity: Manifest = setting({}, "The pods' affinity, written as in a pod's spec.")
    priority_class: str | None = setting(None, "The name of the pods' priority class.")
    service_account: str | None = setting(None, "The name of the pods' service account.")
    queue: str | None = setting(None, "The Kueue queue in which the run waits.")
    labels: dict[str, Text] = setting({}, "Labels to put on every object of the run.")
    annotations: dict[str, Text] = setting({}, "Annotations to put on the pods.")
    env: dict[str, Text] = setting(
        {}, "The pods' environment variables. One that looks like a secret is refused."
    )
    secrets: dict[str, SecretKey] = setting({}, "Environment variables that take their values from Secrets.")
    pod: Manifest = setting(
        {}, "A part of a pod's spec, merged into the pods' own. The trainer's container is named `trainer`."
    )
    user: Natural | None = setting(1000, "The pods' user and group id; null leaves them to the cluster.")
    time_limit_hours: Positive | None = setting(
        None, "After this many hours the run saves and fails, and can be resumed."
    )
    grace_seconds: Annotated[int, Field(ge=15)] | Literal["auto"] = setting(
        "auto",
        "The seconds that a stopped pod has to save; `auto` follows the checkpoint, and is at least 360.",
    )

    @field_validator("env")
    @classmethod
    def _holds_no_secret(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if _looks_secret(name, value):
                raise ValueError(
                    f"{name} looks like a secret, and would be written into the manifest; keep it in a "
                    f"Secret and name that: secrets: {{{name}: {{name: my-secret, key: token}}}}"
                )
        return env

    @field_validator("pod")
    @classmethod
    def _can_be_merged(cls, pod: Manifest) -> Manifest:
        for key in pod.keys() & _NOT_IN_POD.keys():
            raise ValueError(f"{key} cannot be set here; {_NOT_IN_POD[key]}")
        for kind in ("containers", "initContainers"):
            for container in _named_entries(pod, kind):
                for entry in _named_entries(container, "env"):
                    if "value" in entry and _looks_secret(entry["name"], str(entry["value"])):
                        raise ValueError(
                            f"{entry['name']} looks like a secret, and would be written into the manifest; "
                            "keep it in a Secret and name that: valueFrom: {secretKeyRef: {name: N, key: K}}"
                        )
        return pod


def _looks_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _URL_WITH_LOGIN.search(value))


def _named_entries(section: Manifest, key: str) -> list[Manifest]:
    entries = section.get(key, [])
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and isinstance(entry.get("name"), str) for entry in entries
    ):
        raise ValueError(f"{key} should be a list whose entries each have a name")
    return entries


@dataclass(frozen=True)
class Servers:
    """The servers of one node: how many there are, and the GPUs of each."""

    count: int = 0
    gpus_each: int = 0
    are_colocated: bool = False  # on the GPUs of the ranks, which then start them

    @classmethod
    def within(cls, gpus: int, count: int | None, gpus_each: int) -> "Servers":
        """Divide a node's `gpus`, of which the ranks get the rest. By default the servers take about half."""
        if not gpus:
            return cls(count or 1)
        servers = cls(count or max(1, gpus // 2 // gpus_each), gpus_each)
        if servers.gpus >= gpus:
            raise InputError(
                f"sampling.engine: vLLM takes {servers.gpus} of a node's {gpus} GPUs, which leaves none to "
                "train on; use more GPUs, lower sampling.vllm.servers, set sampling.vllm.colocate, "
                "or give a sampling.url"
            )
        return servers

    @property
    def gpus(self) -> int:
        """The number of GPUs that a node's servers take away from its ranks."""
        return 0 if self.are_colocated else self.count * self.gpus_each
