"""Refuse, before a GPU is held, a job that could only wait for ever or fail.

The nodes are checked for their GPUs, drivers, CPUs and memory. Dry runs put the pods and the workload to the
cluster's admission rules, which also decides the back end. `storage.py` checks the volume.
"""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from kubernetes.utils import parse_quantity

from trainer.cluster import backends, image, storage
from trainer.cluster.backends import Backend, ClusterProbe
from trainer.cluster.kube import helm, kueue
from trainer.cluster.kube.api import Api, ApiError
from trainer.cluster.kube.volume import gpus_of, with_fs_group
from trainer.cluster.plan import RunPlan, claim_of
from trainer.cluster.run import ClusterRun, Say
from trainer.cluster.sizes import JobSizes
from trainer.errors import InputError, RlkError
from trainer.launch import plugins
from trainer.launch.machines import USUAL_GPU_GIB, Rows
from trainer.launch.prepare import training_rows
from trainer.launch.submission import OTHER_VOLUMES
from trainer.spec.cluster import ClusterSettings, Manifest
from trainer.spec.job import Job

OLDEST_DRIVER = 580  # for CUDA 13, which the pinned torch is built with
# Labels from NVIDIA's feature discovery, and an annotation from GKE's device plug-in.
_DRIVER_KEYS = (
    "nvidia.com/cuda.driver-version.major",
    "nvidia.com/cuda.driver.major",
    "cloud.google.com/cuda.driver-version.major",
)
# What the webhooks of Trainer and of Kueue say of a TrainJob whose runtime they cannot see.
_NO_RUNTIME = ("must be created before the TrainJob", "denied the request: runtime '")


def require_image(settings: ClusterSettings) -> None:
    """Raise `InputError` unless an image is set, or has been built from this project."""
    if image.resolve(settings.image)[0] is None:
        raise InputError(
            "no image is set. Build one with `rlk image build --tag REGISTRY/rlk:TAG --push`, "
            "or name one with --image, RLK_IMAGE or `image:` in rlk.yaml."
        )


def check(api: Api, plan: RunPlan, say: Say) -> RunPlan:
    """Check a plan against the cluster's nodes, claims, Secrets and admission rules.

    Returns the plan with its back end chosen, and with the volumes of the runs that it starts from.
    """
    if warning := image.mismatch(plan.settings.image):
        say(f"warning: {warning}")
    for warning in plugins.expected_in_the_image(plan.job):
        say(f"warning: {warning}")
    ranks = plan.world_size
    if ranks > plan.job.train.batch_size and not plan.shape.gpus:  # with GPUs, the sizes say the same
        say(
            f"warning: {ranks} ranks share train.batch_size {plan.job.train.batch_size}, so some will be idle"
        )
    sizes = check_nodes(api, plan, say)
    claim = storage.check(api, plan, say)
    storage.check_room(plan, claim, sizes, say)
    plan = replace(plan, settings=with_fs_group(plan.settings, claim))
    storage.warn_of_fs_group(api, plan.settings, say)
    check_secrets(api, plan.settings)
    plan = with_other_runs(api, plan, say)
    return admit(api, plan, say)


def _changed(plan: RunPlan, **settings: object) -> RunPlan:
    return replace(plan, settings=plan.settings.model_copy(update=settings))


def check_secrets(api: Api, settings: ClusterSettings) -> None:
    """Raise `InputError` if a Secret or key that the settings name is known to be missing."""
    wanted = [(reference.name, reference.key) for reference in settings.secrets.values()]
    for name, key in [*wanted, *((name, "") for name in settings.image_pull_secrets)]:
        try:
            secret = api.get("Secret", name)
        except ApiError as error:
            if error.status == 403:
                continue
            raise
        if secret is None:
            how = f"generic {name} --from-literal={key}=..." if key else f"docker-registry {name} ..."
            raise InputError(
                f"the Secret '{name}' is missing: `kubectl -n {api.namespace} create secret {how}`"
            )
        if key and key not in secret.get("data", {}):
            raise InputError(
                f"the Secret '{name}' has no key '{key}', only {', '.join(secret.get('data', {})) or 'none'}"
            )


def with_other_runs(api: Api, plan: RunPlan, say: Say) -> RunPlan:
    """Return the plan with the volumes of the runs that it names as `run:NAME` mounted too."""
    volumes, mounts = list(plan.settings.extra_volumes), list(plan.settings.extra_volume_mounts)
    for number, name in enumerate(plan.runs_needed()):
        claim = ClusterRun(api, name, plan.settings, say).require().claim
        if claim != claim_of(plan.name, plan.settings):
            volumes.append(
                {"name": f"run-{number}", "persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
            )
            mounts.append({"name": f"run-{number}", "mountPath": str(OTHER_VOLUMES / name), "readOnly": True})
    return _changed(plan, extra_volumes=volumes, extra_volume_mounts=mounts)


def check_nodes(api: Api, plan: RunPlan, say: Say) -> JobSizes:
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
    """Return a job's sizes on the largest of the nodes' GPUs, or raise `InputError` if it cannot fit.

    NVIDIA's feature discovery labels a node with the MiB of its GPUs.
    """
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
        return training_rows(stage.read_data()) if stage.has_planner else None
    return None


def admit(api: Api, plan: RunPlan, say: Say) -> RunPlan:
    """Return the plan with its queue and back end, or raise `InputError` if the cluster would not run it."""
    wanted, fallback = backends.named(plan.settings.backend), backends.FALLBACK
    plain = _workload(plan, fallback)
    # A controller's failure to create a pod is silent.
    pod = fallback.pod_of(plain)
    if refusal := _refusal(api, pod):
        raise InputError(f"the cluster would refuse this job's pods: {refusal}")
    _warn_of_idle_capabilities(pod["spec"], say)
    if queue := queue_for(api, plain, plan.settings.queue, say):
        for warning in kueue.check_queue(api, queue, kueue.requests_of(pod["spec"], plan.shape.nodes)):
            say(f"warning: {warning}")
        plan = _changed(plan, queue=queue)
    elif plan.shape.nodes > 1 and (admitted := _dry_run(api, pod)) and kueue.gates(admitted):
        raise InputError(
            "Kueue manages this namespace's pods but not its Jobs, so it would admit the run's pods one by "
            "one; have batch/job added to its frameworks"
        )
    obstacle = wanted.obstacle(ClusterProbe(api.serves, partial(_refusal, api)), pod, plan.shape.nodes)
    if not obstacle and queue and wanted is not fallback:
        admitted = _dry_run(api, _workload(plan, wanted))
        obstacle = not_managed(wanted) if admitted and not wanted.is_suspended(admitted) else None
    if not obstacle:
        return _changed(plan, backend=wanted.name)
    if plan.settings.backend != "auto":
        raise InputError(f"{obstacle}; use --backend {fallback.name}")
    say(f"{obstacle}, so the run is an {fallback.title}")
    return _changed(plan, backend=fallback.name)


def queue_for(api: Api, job: Manifest, named: str | None, say: Say) -> str | None:
    """Return the queue in which a Job would wait: the `named` one, the namespace's default, or None.

    Kueue suspends what it manages and labels it with its queue, which shows in a dry run.
    """
    admitted = _dry_run(api, job)
    if admitted is None:
        return named
    if not backends.FALLBACK.is_suspended(admitted):
        if named:
            raise InputError(
                "Kueue does not manage this namespace's jobs, so the run would not wait in the queue "
                f"'{named}'; install Kueue, or unset `queue`"
            )
        return None
    queue = kueue.queue_of(admitted)
    if queue is None:
        say(
            "warning: the cluster suspends jobs that name no queue, and Kueue never starts those; set `queue`"
        )
    elif not named:
        say(f"runs wait in the namespace's default queue '{queue}', since no `queue` is set")
    return queue


def not_managed(backend: Backend) -> str:
    """Return the message that Kueue does not manage a back end's kind of workload."""
    return f"Kueue is not set up to manage a {backend.title}, whose pods would not queue as a whole"


def lacks_its_runtime(error: BaseException) -> bool:
    """Return whether a TrainJob was refused only because a webhook does not see its runtime yet."""
    return isinstance(error, ApiError) and any(words in str(error) for words in _NO_RUNTIME)


def _workload(plan: RunPlan, backend: Backend) -> Manifest:
    settings = plan.settings.model_copy(update={"backend": backend.name})
    return helm.manifests(plan.name, replace(plan, settings=settings).values())[-1]


def _dry_run(api: Api, manifest: Manifest) -> Manifest | None:
    """Return an object as the cluster's webhooks would leave it, or None if it would be refused."""
    # Under another name, since a run that is being resumed still has its old workload.
    renamed = manifest | {"metadata": manifest["metadata"] | {"name": f"dry-run-{uuid.uuid4().hex[:6]}"}}
    try:
        return api.create(renamed, dry_run=True)
    except ApiError:  # the submit's own dry run tells, and for a TrainJob once its runtime exists
        return None


def _refusal(api: Api, pod: Manifest) -> str | None:
    try:
        api.create(pod, dry_run=True)
    except ApiError as error:
        if error.status == 401:
            raise
        # A quota that is full now frees up later, and missing rights on pods say nothing about the job.
        if "exceeded quota" not in str(error) and "cannot create resource" not in str(error):
            return str(error)
    return None


def _warn_of_idle_capabilities(spec: Manifest, say: Say) -> None:
    context = spec.get("securityContext", {}) | spec["containers"][0].get("securityContext", {})
    if (added := context.get("capabilities", {}).get("add")) and context.get("runAsUser") != 0:
        say(
            f"warning: {', '.join(added)} has no effect, since Kubernetes gives capabilities only to root; "
            "see RDMA in docs/reference/cluster.md"
        )
