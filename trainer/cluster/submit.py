"""Create runs: all of them, or, if anything fails, none."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace

import tenacity

from trainer.cluster import backends, preflight
from trainer.cluster.kube import helm
from trainer.cluster.kube.api import Api, ApiError
from trainer.cluster.kube.volume import Advance, open_volume
from trainer.cluster.plan import RunPlan
from trainer.cluster.preflight import admission, storage
from trainer.cluster.run import ClusterRun, Say
from trainer.errors import InputError, RlkError
from trainer.launch.submission import VOLUME
from trainer.spec.cluster import Manifest

# Given a caption and a number of bytes, shows a transfer for as long as it is open.
Transfer = Callable[[str, int], AbstractContextManager[Advance]]

_WEBHOOK_SECONDS = 30  # for a webhook's cache to show an object that was just created


@dataclass(frozen=True)
class SubmitOutcome:
    """What a submit did for one run. `created` is False for a dry run or an existing run."""

    name: str
    kind: str
    created: bool

    def kubectl_logs(self, namespace: str, context: str | None) -> str:
        """Return the kubectl command that follows the run's log."""
        scope = f"-n {namespace}" + (f" --context {context}" if context else "")
        return f"kubectl logs -f {scope} {backends.BY_KIND[self.kind].leader_log_arguments(self.name)}"


def submit(
    api: Api, plans: Sequence[RunPlan], say: Say, transfer: Transfer, *, dry_run: bool = False
) -> list[SubmitOutcome]:
    """Check every plan, then create the runs that do not exist. A failure removes what was created."""
    outcomes, to_create = [], []
    for plan in plans:
        if workload := _already_submitted(api, plan, say):
            outcomes.append(SubmitOutcome(plan.name, workload["kind"], created=False))
            continue
        checked = preflight.check(api, plan, say)
        manifests = _missing(api, checked)
        for manifest in manifests:
            _dry_run(api, manifest)
        to_create.append((checked, manifests))
        outcomes.append(SubmitOutcome(plan.name, manifests[-1]["kind"], created=not dry_run))
    with ExitStack() as undo:
        for plan, manifests in [] if dry_run else to_create:
            storage.probe_before_first_use(api, plan, say)
            _create(api, plan, manifests, say, transfer, undo)
        undo.pop_all()
    return outcomes


def resubmit(run: ClusterRun, plan: RunPlan, transfer: Transfer) -> SubmitOutcome:
    """Replace a run's workload and ConfigMap. The old ConfigMap goes last, so the run is never lost."""
    plan = preflight.check(run.api, plan, run.say)
    storage.probe_before_first_use(run.api, plan, run.say)
    run.cancel()
    manifests = _missing(run.api, plan)
    with ExitStack() as undo:
        _create(run.api, plan, manifests, run.say, transfer, undo)
        undo.pop_all()
    if any(manifest["kind"] == "ConfigMap" for manifest in manifests):
        for config in run.configs:
            run.api.delete(config)
    return SubmitOutcome(plan.name, manifests[-1]["kind"], created=True)


def _already_submitted(api: Api, plan: RunPlan, say: Say) -> Manifest | None:
    run = ClusterRun(api, plan.name, plan.settings, say)
    if run.submission and run.submission.identity != plan.submission.identity:
        raise InputError(
            f"the name '{plan.name}' is taken by a different job, image or number of GPUs. Choose another "
            "--name, change that run with `rlk resume`, or remove it with `rlk delete`."
        )
    workload = run.workload()
    if workload and workload["metadata"].get("deletionTimestamp"):
        raise InputError(f"the run '{plan.name}' is still stopping; submit again once its pods have left")
    return workload


def _missing(api: Api, plan: RunPlan) -> list[Manifest]:
    """Return the objects to create, workload last. An interrupted submit may have left the rest."""
    missing, backend = [], backends.named(plan.settings.backend)
    # JobSet would keep such a Service as it is, and the pods would not find each other.
    if backend.child_job(plan.name) and (service := api.get("Service", plan.name)) and not _is_ours(service):
        raise InputError(f"the name '{plan.name}' is taken by the Service {plan.name}; choose another --name")
    for manifest in helm.manifests(plan.name, replace(plan, submission_id=uuid.uuid4().hex).values()):
        kind, name = manifest["kind"], manifest["metadata"]["name"]
        found = api.get(kind, name)
        if found is None or (kind in backend.helper_kinds and _is_ours(found)):
            missing.append(manifest)
        elif kind in backends.BY_KIND or not _is_ours(found):
            raise InputError(f"the name '{plan.name}' is taken by the {kind} {name}; choose another --name")
    return missing


def _is_ours(manifest: Manifest) -> bool:
    return bool(manifest["metadata"].get("labels", {}).get("app.kubernetes.io/name") == "rlk")


def _dry_run(api: Api, manifest: Manifest) -> None:
    try:
        api.create(manifest, dry_run=True)
    except ApiError as error:
        # Both come after validation: a leftover that `_create` replaces, and a runtime that it creates first.
        if error.status != 409 and not admission.lacks_its_runtime(error):
            raise


def _create(
    api: Api, plan: RunPlan, manifests: list[Manifest], say: Say, transfer: Transfer, undo: ExitStack
) -> None:
    def remove(manifest: Manifest) -> None:
        with suppress(RlkError):  # the error that led here is the one to show
            api.delete(manifest)

    backend, (*others, workload) = backends.named(plan.settings.backend), manifests
    if any(api.get(kind, plan.name) for kind in backend.helper_kinds):
        ClusterRun(api, plan.name, plan.settings, say).cancel()  # it holds the pods of an earlier submit
    for manifest in others:
        api.create(manifest)
        undo.callback(remove, manifest)
    if backend.helper_kinds:
        admitted = _create_once_seen(api, workload, dry_run=True)
        if plan.settings.queue and not backend.is_suspended(admitted):
            raise InputError(f"{admission.not_managed(backend)}; use --backend job, or unset `queue`")
    if plan.uploads:
        _upload(api, plan, say, transfer)
    _create_once_seen(api, workload, dry_run=False)
    undo.callback(remove, workload)


@tenacity.retry(
    retry=tenacity.retry_if_exception(admission.lacks_its_runtime),
    wait=tenacity.wait_fixed(0.3),
    stop=tenacity.stop_after_delay(_WEBHOOK_SECONDS),
    reraise=True,
)
def _create_once_seen(api: Api, workload: Manifest, *, dry_run: bool) -> Manifest:
    """Create a workload, and try again while a webhook does not yet see the runtime that it names."""
    return api.create(workload, dry_run=dry_run)


def _upload(api: Api, plan: RunPlan, say: Say, transfer: Transfer) -> None:
    with open_volume(api, plan.name, plan.settings, say, for_gpus=plan.shape.gpus > 0) as volume:
        for folder, item in plan.uploads.items():
            if volume.exists(VOLUME / folder):
                say(f"{item.path.name} is already on the volume")
            else:
                with transfer(f"uploading {item.path.name}", item.size) as advance:
                    volume.upload(item, VOLUME / folder, advance)
