"""Find out what a cluster offers: for `rlk setup` to propose, and for `rlk doctor` to check."""

from collections.abc import Iterator
from typing import Any, Literal

import yaml
from kubernetes.utils import parse_quantity

from trainer import assets
from trainer.cluster import backends, image, preflight, storage
from trainer.cluster.kube import helm, kueue
from trainer.cluster.kube.api import Api
from trainer.cluster.kube.volume import gpus_of, is_shared
from trainer.errors import RlkError
from trainer.spec.cluster import ClusterSettings

ROLE = assets.CHART.parent / "cli-role.yaml"
_OPTIONAL = ("secrets", "localqueues", "workloads")
_GPU = ClusterSettings.model_fields["gpu_resource"].default

Finding = tuple[Literal["ok", "note", "problem"], str]


def propose(api: Api) -> tuple[dict[str, Any], list[str]]:
    """Return settings that suit the cluster, and lines that describe what it offers."""
    proposed: dict[str, Any] = {"context": api.context, "namespace": api.namespace}
    seen = [
        f"Kubernetes {api.version()}, context {api.context}, namespace {api.namespace}",
        _default_backend(api),
    ]
    seen += [
        f"{kind} is served, for --backend {backend.name}"
        for kind, backend in backends.BY_KIND.items()
        if backend not in (backends.DEFAULT, backends.FALLBACK) and api.serves(kind)
    ]
    nodes = api.find_if_allowed("Node")
    if with_gpus := [node for node in nodes or () if gpus_of(node, _GPU)]:
        largest = max(with_gpus, key=lambda node: gpus_of(node, _GPU))
        proposed["gpus_per_node"] = gpus_of(largest, _GPU)
        room = {name: parse_quantity(largest["status"]["allocatable"][name]) for name in ("cpu", "memory")}
        seen.append(
            f"{len(with_gpus)} GPU nodes; the largest has {proposed['gpus_per_node']} GPUs, "
            f"{room['cpu']:.0f} CPUs and {room['memory'] / 2**30:.0f} GiB"
        )
        taints = [taint for taint in largest["spec"].get("taints", ()) if "gpu" in taint["key"].lower()]
        if taints:
            proposed["tolerations"] = [{"key": taint["key"], "operator": "Exists"} for taint in taints]
    else:
        seen.append(
            "this login may not list nodes, so their GPUs are unknown"
            if nodes is None
            else "no node has GPUs now"
        )
    claims = [
        c for c in api.find("PersistentVolumeClaim") if is_shared(c) and not storage.bucket_driver(api, c)
    ]
    if shared := [
        c["metadata"]["name"]
        for c in claims
        if c["metadata"].get("labels", {}).get("app.kubernetes.io/name") != "rlk"
    ]:
        seen.append(f"claims that several nodes can share: {', '.join(shared)}")
        proposed["volume"] = {"claim": shared[0]}
    if classes := api.find_if_allowed("StorageClass"):
        seen.append(f"storage classes: {', '.join(entry['metadata']['name'] for entry in classes)}")
        if not shared and not any(map(storage.is_default, classes)):
            proposed["volume"] = {"storage_class": classes[0]["metadata"]["name"]}
    if queues := api.find_if_allowed("LocalQueue"):
        seen.append(f"Kueue queues: {', '.join(queue['metadata']['name'] for queue in queues)}")
        names = [queue["metadata"]["name"] for queue in queues]
        proposed["queue"] = "default" if "default" in names else names[0]
    return proposed, seen


def examine(settings: ClusterSettings) -> Iterator[Finding]:
    """Check the local tools, the image and the cluster, and yield each finding with its level."""
    try:
        yield "ok", f"helm at {helm.find()}"
    except RlkError as error:
        yield "problem", str(error)
    try:
        preflight.require_image(settings)
        reference = image.resolve(settings.image)[0]
        yield ("note", warning) if (warning := image.mismatch(reference)) else ("ok", f"image {reference}")
    except RlkError as error:
        yield "problem", str(error)
        builder = image.find_builder()
        yield (
            "note",
            f"{builder} can build it" if builder else "no docker, podman or buildah is here to build it",
        )
    try:
        yield from _examine_cluster(Api(settings.context, settings.namespace), settings)
    except RlkError as error:
        yield "problem", str(error)


def _examine_cluster(api: Api, settings: ClusterSettings) -> Iterator[Finding]:
    missing = [
        f"{verb} {resource}"
        for rule in yaml.safe_load(ROLE.read_text())["rules"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
        if resource not in _OPTIONAL
        and not api.may(verb, rule["apiGroups"][0], resource)
        and _is_used(api, settings, rule["apiGroups"][0])
    ]
    if missing:
        yield (
            "problem",
            f"this login may not: {', '.join(missing)}. `rlk setup --print-role` shows the Role to grant.",
        )
        return
    proposed, seen = propose(api)
    yield from (("ok", line) for line in seen)
    if proposed.get("gpus_per_node", settings.gpus_per_node) != settings.gpus_per_node:
        yield (
            "note",
            f"gpus_per_node is {settings.gpus_per_node}; the largest node has {proposed['gpus_per_node']}",
        )
    if warning := preflight.old_drivers(api.find_if_allowed("Node") or []):
        yield "note", warning
    yield from _examine_queues(api, settings)
    if settings.volume.claim:
        yield from _examine_claim(api, settings, settings.volume.claim)
    elif not settings.volume.storage_class and api.find_if_allowed("StorageClass") == []:
        yield (
            "problem",
            "the cluster has no storage class to make a run's volume from; name a claim as volume.claim",
        )
    preflight.check_secrets(api, settings)


def _examine_queues(api: Api, settings: ClusterSettings) -> Iterator[Finding]:
    """Find the queue that runs would wait in, and check it with the smallest run on a GPU."""
    values = {
        "backend": "job",
        "queue": settings.queue or "",
        "gpusPerNode": 1,
        "gpuResource": settings.gpu_resource,
    }
    said: list[str] = []
    try:
        job = helm.manifests("doctor", helm.placement_values(settings) | values)[-1]
        if queue := preflight.queue_for(api, job, settings.queue, said.append):
            said += kueue.check_queue(api, queue, kueue.requests_of(job["spec"]["template"]["spec"], 1))
            yield "ok", f"Kueue manages this namespace's jobs, and runs wait in the queue '{queue}'"
            yield from _examine_quota(api, queue, settings, said)
        if settings.volume.queue:
            said += kueue.check_queue(api, settings.volume.queue, {})
        elif queue and not settings.queue:
            said.append("the pod that reaches a volume waits in that queue too; volume.queue names another")
    except RlkError as error:
        yield "problem", str(error)
    yield from (("note", line.removeprefix("warning: ")) for line in dict.fromkeys(said))


def _examine_quota(api: Api, queue: str, settings: ClusterSettings, said: list[str]) -> Iterator[Finding]:
    try:
        said += kueue.check_queue(api, queue, {settings.gpu_resource: settings.gpus_per_node})
    except RlkError as error:
        yield "note", f"a whole node is too much: {error}"


def _examine_claim(api: Api, settings: ClusterSettings, name: str) -> Iterator[Finding]:
    claim, reference = api.get("PersistentVolumeClaim", name), image.resolve(settings.image)[0]
    if claim is None:
        yield "problem", f"the claim '{name}' (volume.claim) does not exist"
        return
    storage.refuse_bucket(api, claim)
    if reference and is_shared(claim):
        said: list[str] = []
        storage.probe(api, "doctor", settings.model_copy(update={"image": reference}), said.append)
        if warnings := [line.removeprefix("warning: ") for line in said if line.startswith("warning: ")]:
            yield "note", warnings[-1]
        else:
            yield "ok", f"the pods' user can write, append and rename on the claim '{name}'"


def _is_used(api: Api, settings: ClusterSettings, group: str) -> bool:
    """Return False for a back end's API group that the cluster lacks or the settings do not choose."""
    return all(
        backend is backends.named(settings.backend) and api.serves(kind)
        for kind, backend in backends.BY_KIND.items()
        if backend.is_custom_resource and backend.api_path.startswith(f"/apis/{group}/")
    )


def _default_backend(api: Api) -> str:
    kind = backends.DEFAULT.kind
    return {
        True: f"{kind} is served, and is the default back end",
        False: f"there is no {kind} CRD, so runs will be {backends.FALLBACK.title}s",
        None: f"this login cannot tell whether {kind} is served",
    }[api.serves(kind)]
