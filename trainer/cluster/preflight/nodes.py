"""Check a plan against the cluster's nodes: their GPUs, drivers, CPUs and memory."""

from collections.abc import Sequence
from contextlib import suppress

from kubernetes.utils import parse_quantity

from trainer.cluster.kube.api import Api
from trainer.cluster.kube.volume_pod import gpus_of
from trainer.cluster.plan import RunPlan
from trainer.cluster.run import Say
from trainer.cluster.sizes import USUAL_GPU_GIB, JobSizes, Rows
from trainer.errors import InputError, RlkError
from trainer.spec.cluster import Manifest
from trainer.spec.job import Job

OLDEST_DRIVER = 580  # for CUDA 13, which the pinned torch is built with
# Labels from NVIDIA's feature discovery, and an annotation from GKE's device plug-in.
_DRIVER_KEYS = (
    "nvidia.com/cuda.driver-version.major",
    "nvidia.com/cuda.driver.major",
    "cloud.google.com/cuda.driver-version.major",
)


def check(api: Api, plan: RunPlan, say: Say) -> JobSizes:
    """Refuse a job that the nodes' GPUs cannot hold, warn of what else they lack, and return its sizes.

    The rest is no reason to refuse: an autoscaler may add other nodes, and an image may hold another torch.
    """
    settings, wanted = plan.settings, plan.shape.gpus_per_node
    nodes = api.find_if_allowed("Node", ",".join(map("=".join, settings.node_selector.items())))
    large_enough = [node for node in nodes or () if gpus_of(node, settings.gpu_resource) >= wanted]
    sizes = _check_memory(plan, large_enough, say)
    if wanted and nodes is not None:
        _check_gpus(plan, nodes, say)
        if warning := old_drivers(large_enough):
            say(f"warning: {warning}")
    _check_requests(plan, large_enough, say)
    return sizes


def old_drivers(nodes: Sequence[Manifest]) -> str | None:
    """Return a line that names the nodes whose driver is known to be too old for the image, if any is."""
    old = {}
    for node in nodes:
        told = node["metadata"].get("annotations", {}) | node["metadata"].get("labels", {})
        version = next((told[key] for key in _DRIVER_KEYS if key in told), "")
        if version.isdigit() and int(version) < OLDEST_DRIVER:
            old[node["metadata"]["name"]] = version
    if not old:
        return None
    name, version = min(old.items())
    others = f", and {len(old) - 1} more have an old one" if len(old) > 1 else ""
    return (
        f"rlk's image needs NVIDIA's driver {OLDEST_DRIVER} or later; the node {name} has {version}{others}"
    )


def _check_gpus(plan: RunPlan, nodes: list[Manifest], say: Say) -> None:
    resource, wanted = plan.settings.gpu_resource, plan.shape.gpus_per_node
    counts = [gpus_of(node, resource) for node in nodes]
    most = max(counts, default=0)
    if 0 < most < wanted:
        raise InputError(
            f"each pod would need {wanted} GPUs, but the largest node has {most}. "
            f"Set `gpus_per_node: {most}` in rlk.yaml, or ask for fewer with --gpus."
        )
    if (room := sum(count // wanted for count in counts)) < plan.shape.nodes:
        say(
            f"warning: the nodes have room for {room} of the {plan.shape.nodes} pods with {wanted} "
            f"{resource}; the job waits until the cluster grows"
        )


def _check_requests(plan: RunPlan, nodes: list[Manifest], say: Say) -> None:
    for name, unit, scale in (("cpu", " CPUs", 1), ("memory", " GiB of memory", 2**30)):
        wanted = parse_quantity(plan.requests[name]) + plan.servers.count * parse_quantity(
            plan.server_requests[name]
        )
        room = [parse_quantity(node["status"].get("allocatable", {}).get(name, "0")) for node in nodes]
        if room and max(room) < wanted:
            say(
                f"warning: each pod requests {float(wanted / scale):g}{unit}, and no node that could take it "
                f"has more than {max(room) / scale:.1f}; the job waits for a larger node unless you set "
                f"cluster.{name} lower"
            )


def _check_memory(plan: RunPlan, nodes: list[Manifest], say: Say) -> JobSizes:
    """Plan for the largest of the nodes' GPUs. NVIDIA's feature discovery labels a node with their MiB."""
    settings, job = plan.settings, plan.local_job
    labels = (node["metadata"].get("labels", {}).get("nvidia.com/gpu.memory", "") for node in nodes)
    labelled = sorted(round(int(label) / 1024, 1) for label in labels if label.isdigit())
    gibs = [settings.gpu_memory_gib] if settings.gpu_memory_gib else labelled or [USUAL_GPU_GIB]
    rows = [_training_rows(stage) for stage in job.stages()]
    sizes = JobSizes.of(job, plan.machines(gibs[-1]), rows)
    if not plan.shape.gpus:
        return sizes
    is_a_guess = not (settings.gpu_memory_gib or labelled)
    sizes.refuse_if_impossible("\nIf the GPUs have more memory, set cluster.gpu_memory_gib." * is_a_guess)
    for line in sizes.lines(settings):
        say(line)
    if gibs[0] < gibs[-1] and sizes.fits and not JobSizes.of(job, plan.machines(gibs[0]), rows).fits:
        say(
            f"warning: the job does not fit the nodes with GPUs of {gibs[0]:g} GiB; set cluster.node_selector"
        )
    if settings.memory != "auto" and parse_quantity(settings.memory) < sizes.host_gib * 2**30:
        say(
            f"warning: a pod needs about {sizes.host_gib:.1f} GiB of host memory, which is more than the "
            f"limit of {settings.memory} (cluster.memory)"
        )
    return sizes


def _training_rows(stage: Job) -> Rows | None:
    with suppress(RlkError):  # a run may be resumed from a machine that lacks its libraries
        return stage.read_data().get("train") if stage.has_planner else None
    return None
