"""Check that a run's volume exists or can be made, and can do what a run needs."""

import json
import math

from kubernetes.utils import parse_quantity

from trainer.cluster.kube.api import Api
from trainer.cluster.kube.helm import SHARED_FROM_DEFAULT
from trainer.cluster.kube.volume import is_shared, open_volume
from trainer.cluster.plan import RunPlan, claim_of
from trainer.cluster.run import OURS, Say
from trainer.cluster.sizes import JobSizes
from trainer.errors import InputError, RlkError
from trainer.launch.submission import run_folder
from trainer.spec.cluster import ClusterSettings, Manifest
from trainer.text.memory.disk import SAMPLES

_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_PROVISIONER = "volume.kubernetes.io/storage-provisioner"
# The drivers of block devices, on which a file system serves one node.
_DISKS = (
    "pd.csi.storage.gke.io",
    "kubernetes.io/gce-pd",
    "ebs.csi.aws.com",
    "ebs.csi.eks.amazonaws.com",
    "kubernetes.io/aws-ebs",
    "disk.csi.azure.com",
    "kubernetes.io/azure-disk",
    "cinder.csi.openstack.org",
    "rbd.csi.ceph.com",
    "rancher.io/local-path",
)
_BUCKETS = ("gcsfuse.csi.storage.gke.io", "s3.csi.aws.com")
# These drivers' volumes hold more than their claims say.
_UNBOUNDED = ("efs.csi.aws.com", "nfs.csi.k8s.io", "nfs-subdir-external-provisioner", "rancher.io/local-path")
_USE_A_FILE_SYSTEM = "Use a disk or a network file system; a bucket can hold inputs, in extra_volumes."


def check(api: Api, plan: RunPlan, say: Say) -> Manifest | None:
    """Raise `InputError` if the run could not have or use its claim. Returns the claim if it exists."""
    volume, name = plan.settings.volume, claim_of(plan.name, plan.settings)
    claim = api.get("PersistentVolumeClaim", name)
    if claim is None and volume.claim:
        raise InputError(
            f"the claim '{name}' is not in the namespace {api.namespace}; create it, or unset volume.claim"
        )
    if claim and claim["metadata"].get("deletionTimestamp"):
        raise InputError(f"the claim '{name}' is being deleted; submit again once it is gone")
    modes = claim["spec"]["accessModes"] if claim else [volume.access_mode]
    if plan.shape.nodes > 1 and not {"ReadWriteMany", "auto"} & set(modes):
        raise InputError(
            f"{plan.shape.nodes} nodes cannot share the claim '{name}', which is {', '.join(modes)}. "
            "Use a ReadWriteMany claim (volume.claim) or storage class (volume.storage_class)."
        )
    if claim:
        refuse_bucket(api, claim)
    else:
        _check_class(api, plan.settings, plan.shape.nodes > 1 or "ReadWriteMany" in modes, say)
    return claim


def check_room(plan: RunPlan, claim: Manifest | None, sizes: JobSizes, say: Say) -> None:
    """Raise `InputError` if a claim that the user has named or sized cannot hold what the run writes."""
    volume, name = plan.settings.volume, claim_of(plan.name, plan.settings)
    known = [] if volume.size == "auto" or (claim and not volume.claim) else [volume.size]
    if claim:
        # A claim gets what it requests, unless it names a volume, whose size shows only once it is bound.
        requests = (
            {} if claim["spec"].get("volumeName") else claim["spec"].get("resources", {}).get("requests")
        )
        bound = claim.get("status", {}).get("capacity") or requests or {}
        known += filter(None, [bound.get("storage")])
    room = max((float(parse_quantity(each)) / 2**30 for each in known), default=math.inf)
    if room >= sizes.disk_gib:
        return None
    problem = f"the claim '{name}' has {room:.3g} GiB, and the run writes {sizes.disk_text}"
    driver = claim["metadata"].get("annotations", {}).get(_PROVISIONER, "") if claim else ""
    is_close = room >= sizes.disk_gib - sizes.disk.get(SAMPLES, 0) / 2**30
    if is_close or driver.endswith(_UNBOUNDED) or (claim and not volume.claim):  # the last is a resume
        return say(f"warning: {problem}")
    raise InputError(
        f"{problem}. Use a larger claim, a lower train.keep_last, or export.dtype=bf16."
        + " If the volume holds more than its claim says, give its true size as cluster.volume.size."
        * bool(claim)
    )


def is_default(storage_class: Manifest) -> bool:
    """Return whether a storage class serves the claims that name none."""
    return bool(storage_class["metadata"].get("annotations", {}).get(_DEFAULT_CLASS) == "true")


def _check_class(api: Api, settings: ClusterSettings, shared: bool, say: Say) -> None:
    wanted, listed = settings.volume.storage_class, api.find_if_allowed("StorageClass")
    drivers = {entry["metadata"]["name"]: entry["provisioner"] for entry in listed or ()}
    if wanted and drivers and wanted not in drivers:
        raise InputError(f"there is no storage class '{wanted}'; choose from {', '.join(drivers)}")
    name = wanted or next((entry["metadata"]["name"] for entry in listed or () if is_default(entry)), None)
    driver = drivers.get(name, "")
    if driver in _BUCKETS:
        raise InputError(f"the storage class '{name}' mounts buckets ({driver}). {_USE_A_FILE_SYSTEM}")
    if shared and driver.endswith(_DISKS):
        others = [each for each, other in drivers.items() if not other.endswith((*_DISKS, *_BUCKETS))]
        raise InputError(
            f"the storage class '{name}' makes disks ({driver}), which cannot be ReadWriteMany as several "
            "nodes need. Name a claim on a network file system as volume.claim, or its class as "
            "volume.storage_class" + (f", perhaps {' or '.join(others)}." if others else ".")
        )
    if name is None and listed is not None:
        say("warning: the cluster has no default storage class; set volume.storage_class or volume.claim")
    elif name is None and shared:
        say(f"warning: {SHARED_FROM_DEFAULT}")


def bucket_driver(api: Api, claim: Manifest) -> str | None:
    """Return the name of a claim's driver if the login can see it, and it mounts a bucket."""
    bound_to = claim["spec"].get("volumeName")
    volume = api.get_if_allowed("PersistentVolume", bound_to) if bound_to else None
    driver = volume["spec"].get("csi", {}).get("driver") if volume else None
    driver = driver or claim["metadata"].get("annotations", {}).get(_PROVISIONER)
    return driver if driver in _BUCKETS else None


def refuse_bucket(api: Api, claim: Manifest) -> None:
    """Raise `InputError` if a claim is known to be a bucket."""
    if driver := bucket_driver(api, claim):
        raise InputError(
            f"the claim '{claim['metadata']['name']}' is a bucket ({driver}), on which a checkpoint cannot "
            f"appear whole. {_USE_A_FILE_SYSTEM}"
        )


def probe_before_first_use(api: Api, plan: RunPlan, say: Say) -> None:
    """Try out a shared claim, unless a run in the namespace already uses it in the same way."""
    settings = plan.settings
    claim = api.get("PersistentVolumeClaim", settings.volume.claim) if settings.volume.claim else None
    if claim is None or not is_shared(claim):
        return
    for config in api.find("ConfigMap", OURS):
        stored = json.loads(config["data"]["launch.json"]).get("cluster", {})
        if all(stored.get(key) == plan.submission.cluster.get(key) for key in ("volume", "user")):
            return
    probe(api, plan.name, settings, say)


def probe(api: Api, name: str, settings: ClusterSettings, say: Say) -> None:
    """Raise `InputError` if the pods' user cannot do on `volume.claim` all that a run does."""
    try:
        with open_volume(api, name, settings, say) as volume:
            failed = volume.probe(run_folder(name).parent)
    except RlkError as error:
        return say(f"warning: the claim '{settings.volume.claim}' could not be tried out: {error}")
    if failed.startswith("write"):
        raise InputError(
            f"the pods' user ({settings.user or 'chosen by the cluster'}) cannot {failed} on the claim "
            f"'{settings.volume.claim}'. Set `user` to one who may. If the claim holds nobody else's files, "
            "`volume.fs_group: true` asks the kubelet to give them all to the pods' group."
        )
    if failed:
        raise InputError(f"the claim '{settings.volume.claim}' cannot {failed}. {_USE_A_FILE_SYSTEM}")


def warn_of_fs_group(api: Api, settings: ClusterSettings, say: Say) -> None:
    """Warn if the group that is set for the run's own disk would also be given others' files."""
    volume = settings.volume
    if not settings.user or not (not volume.claim if volume.fs_group is None else volume.fs_group):
        return
    for source in filter(None, (extra.get("persistentVolumeClaim") for extra in settings.extra_volumes)):
        claim = (
            None if source.get("readOnly") else api.get("PersistentVolumeClaim", source.get("claimName", "-"))
        )
        if claim and is_shared(claim):
            say(
                f"warning: the kubelet may change the group of every file on '{source['claimName']}'; "
                "give that claim `readOnly: true`, or set volume.fs_group to false"
            )
