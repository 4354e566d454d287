"""Ask the cluster's admission rules about a run's pods and workload, by dry runs, and choose its back end."""

import uuid
from dataclasses import replace
from functools import partial

from trainer.cluster import backends
from trainer.cluster.backends.base import Backend, ClusterProbe
from trainer.cluster.kube import helm
from trainer.cluster.kube.api import Api, ApiError
from trainer.cluster.plan import RunPlan
from trainer.cluster.run import Say
from trainer.errors import InputError
from trainer.spec.cluster import Manifest

# What the webhooks of Trainer and of Kueue say of a TrainJob whose runtime they cannot see.
_NO_RUNTIME = ("must be created before the TrainJob", "denied the request: runtime '")


def choose_backend(api: Api, plan: RunPlan, say: Say) -> str:
    """Return the name of the back end to use, or raise `InputError` if the cluster would not run it."""
    wanted, fallback = backends.named(plan.settings.backend), backends.FALLBACK
    plain = _workload(plan, fallback)
    # A controller's failure to create a pod is silent.
    pod = fallback.pod_of(plain)
    if refusal := _refusal(api, pod):
        raise InputError(f"the cluster would refuse this job's pods: {refusal}")
    _warn_of_idle_capabilities(pod["spec"], say)
    obstacle = wanted.obstacle(ClusterProbe(api.serves, partial(_refusal, api)), pod, plan.shape.nodes)
    if not obstacle and plan.settings.queue and _skips_the_queue(api, _workload(plan, wanted)):
        obstacle = not_managed(wanted)
    if not obstacle:
        return wanted.name
    if plan.settings.queue and _skips_the_queue(api, plain):
        raise InputError(
            "Kueue does not manage this namespace's jobs, so the run would not wait in the queue "
            f"'{plan.settings.queue}'; install Kueue, or unset `queue`"
        )
    if plan.settings.backend != "auto":
        raise InputError(f"{obstacle}; use --backend {fallback.name}")
    say(f"{obstacle}, so the run is an {fallback.title}")
    return fallback.name


def not_managed(backend: Backend) -> str:
    """Say that a back end's workloads would ignore their queue."""
    return f"Kueue is not set up to manage a {backend.title}, which would ignore its queue"


def lacks_its_runtime(error: BaseException) -> bool:
    """Return whether a TrainJob was refused only because a webhook does not see its runtime yet."""
    return isinstance(error, ApiError) and any(words in str(error) for words in _NO_RUNTIME)


def _workload(plan: RunPlan, backend: Backend) -> Manifest:
    settings = plan.settings.model_copy(update={"backend": backend.name})
    return helm.manifests(plan.name, replace(plan, settings=settings).values())[-1]


def _skips_the_queue(api: Api, workload: Manifest) -> bool:
    """Return whether a dry run comes back unsuspended. Kueue suspends all that it manages."""
    # Under another name, since a run that is being resumed still has its old workload.
    renamed = workload | {"metadata": workload["metadata"] | {"name": f"dry-run-{uuid.uuid4().hex[:6]}"}}
    try:
        return not backends.BY_KIND[workload["kind"]].is_suspended(api.create(renamed, dry_run=True))
    except ApiError:  # the submit's own dry run tells, and for a TrainJob once its runtime exists
        return False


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
            "see RDMA in docs/cluster-pods.md"
        )
