"""Refuse, before a GPU is held, a job that could only wait for ever or fail."""

from dataclasses import replace

from trainer.cluster import image
from trainer.cluster.kube.api import Api, ApiError
from trainer.cluster.kube.volume_pod import gpus_of, with_fs_group
from trainer.cluster.plan import RunPlan, claim_of
from trainer.cluster.preflight import admission, nodes, storage
from trainer.cluster.run import ClusterRun, Say
from trainer.errors import InputError
from trainer.launch import plugins
from trainer.launch.submission import OTHER_VOLUMES
from trainer.spec.cluster import ClusterSettings

__all__ = ["check", "check_secrets", "gpus_of", "require_image"]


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
    sizes = nodes.check(api, plan, say)
    claim = storage.check(api, plan, say)
    storage.check_room(plan, claim, sizes, say)
    plan = replace(plan, settings=with_fs_group(plan.settings, claim))
    storage.warn_of_fs_group(api, plan.settings, say)
    check_secrets(api, plan.settings)
    plan = with_other_runs(api, plan, say)
    return _changed(plan, backend=admission.choose_backend(api, plan, say))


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
