"""Create runs, and resume them. A submit creates all of its runs or, if anything fails, none.

A resume is planned from the run's own ConfigMap, so it needs none of the submitter's files.
"""

import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

import tenacity

from trainer import methods
from trainer.cluster import backends, preflight, settings, storage
from trainer.cluster.kube import helm
from trainer.cluster.kube.api import Api, ApiError
from trainer.cluster.kube.volume import Transfer, open_volume
from trainer.cluster.plan import RunPlan, Topology
from trainer.cluster.run import ClusterRun, Say
from trainer.cluster.status import Status, status_of
from trainer.errors import InputError, RlkError
from trainer.launch.prepare import Launch
from trainer.launch.submission import VOLUME
from trainer.runs import changes
from trainer.spec import loading, secrets
from trainer.spec.cluster import Manifest
from trainer.spec.inputs import Inputs

_WEBHOOK_SECONDS = 30  # for a webhook's cache to show an object that was just created


@dataclass(frozen=True)
class SubmitOutcome:
    """What a submit did for one run. `created` is False for a dry run or an existing run."""

    name: str
    kind: str
    created: bool
    ended: Status | None = None  # of an existing run that has failed, or that its queue has stopped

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
        if existing := _already_submitted(api, plan, say):
            outcomes.append(existing)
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


def _already_submitted(api: Api, plan: RunPlan, say: Say) -> SubmitOutcome | None:
    run = ClusterRun(api, plan.name, plan.settings, say)
    if run.submission and run.submission.identity != plan.submission.identity:
        raise InputError(
            f"the name '{plan.name}' is taken by a different job, image or number of GPUs. Choose another "
            "--name, change that run with `rlk resume`, or remove it with `rlk delete`."
        )
    workload = run.workload()
    if workload["metadata"].get("deletionTimestamp") if workload else run.live_pods():
        raise InputError(f"the run '{plan.name}' is still stopping; submit again once its pods have left")
    if workload is None:
        return None
    status = status_of(run, read_volume=False)
    if status.status == "failed":
        say(f"{status}\nThis submit starts nothing; `rlk resume {plan.name}` tries the run again.")
    elif status.waiting_helps is False:
        say(str(status))
    return SubmitOutcome(
        plan.name, workload["kind"], created=False, ended=status if status.exit_code else None
    )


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
        if error.status != 409 and not preflight.lacks_its_runtime(error):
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
            raise InputError(f"{preflight.not_managed(backend)}; use --backend job")
    if plan.uploads:
        _upload(api, plan, say, transfer)
    _create_once_seen(api, workload, dry_run=False)
    undo.callback(remove, workload)


@tenacity.retry(
    retry=tenacity.retry_if_exception(preflight.lacks_its_runtime),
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


def plan_again(
    run: ClusterRun,
    scratch: Path,
    overrides: Sequence[str],
    gpus: int | None,
    nodes: int | None,
    image: str | None,
    *,
    has_servers: bool = True,
    say: Callable[[str], None] = lambda text: None,
) -> RunPlan:
    """Plan the resumption of a run, refusing overrides that would make it a different job.

    The job's small files are unpacked into `scratch`, which must last until the plan is submitted. `say` is
    told whether the result will stay the same.
    """
    stored = run.submission
    if stored is None or not stored.identity:
        raise InputError(
            f"rlk has no record of how {run.name} was submitted; submit its job with --name {run.name}"
        )
    file = run.unpack(scratch)
    before, job = (loading.load(file, given, methods.SCHEMAS) for given in ((), overrides))
    secrets.refuse_secrets(job)
    # The pod has the last word, but most refusals need not wait for a GPU.
    differences = changes.between(
        *(changes.identity(each.to_dict(), Inputs(each).hashes()) for each in (before, job))
    )
    changeable = job.changeable()
    if refused := [str(change) for change in differences if not change.effect(changeable)]:
        raise InputError(
            "a resumed run must keep these settings; submit a new one to change them:\n  "
            + "\n  ".join(refused)
            + "\nOn a shared volume, the new one can go on from a checkpoint of this one, with --set "
            f"train.from_checkpoint=volume:runs/{run.name}/checkpoints/step-NNNNNN"
        )
    cluster = settings.restore(stored.cluster, job, image=image)
    if gpus is None:
        gpus, nodes = stored.gpus, nodes or stored.nodes
    shape = Topology.of(gpus, nodes, cluster.gpus_per_node)
    kept = _sizes_to_keep(run)
    origin = stored.origin.model_copy(update={"sizes": kept})
    plan = RunPlan.of(
        Launch(job, origin, stored.pins, replay=stored.replay if has_servers else None),
        cluster,
        shape,
        run.name,
        run.name,
        has_servers=has_servers,
    )
    earlier = replace(plan, shape=Topology(stored.gpus, stored.nodes), settings=run.settings)
    rounding = [each.name for each in differences if each.effect(changeable) in ("rounding", "settled")]
    if rounding := [name for name in rounding if not (job.train.exact and name.endswith("train.shard_size"))]:
        say(f"{', '.join(rounding)} may change the result in its rounding")
    if earlier.world_size != plan.world_size and not (rounding and job.train.exact):
        say(changes.other_rank_count(earlier.world_size, plan.world_size, exact=job.train.exact))
    if not differences and (shape.gpus, shape.nodes) == (stored.gpus, stored.nodes):
        plan.keep_sizes(kept)
        if image is None:
            plan.submission.identity = stored.identity
            plan.submission.origin = origin.model_copy(update={"sizes": plan.submission.origin.sizes})
    return plan


def _sizes_to_keep(run: ClusterRun) -> dict[str, str | int]:
    """Return the sizes that were chosen for a run, and not those that its settings spelt out."""
    assert run.submission
    requested = run.configs[-1]["metadata"].get("annotations", {}).get("rlk/memory-request")
    sizes = run.submission.origin.sizes or ({"memory": requested} if requested else {})
    return {key: value for key, value in sizes.items() if attrgetter(key)(run.settings) == "auto"}
