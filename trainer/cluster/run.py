"""A run on a cluster: its objects, its files, and ending it.

A run is its ConfigMap. The workload comes and goes with `cancel` and `resume`; the volume outlives both.
"""

import base64
import hashlib
import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from trainer.cluster import backends, settings
from trainer.cluster.kube import pods
from trainer.cluster.kube.api import Api
from trainer.cluster.kube.volume import Transfer, Volume, open_volume
from trainer.cluster.plan import check_name, claim_of
from trainer.errors import InputError, RlkError, suggest
from trainer.launch.submission import Submission, run_folder
from trainer.runs.directory import RunDirectory
from trainer.spec.cluster import ClusterSettings, Manifest
from trainer.spec.fields import replace
from trainer.spec.job import Job

OURS = "app.kubernetes.io/name=rlk"
Say = Callable[[str], None]
# Marks a folder as a copy, which a later fetch of the same run may replace.
_FETCH_MARK = ".fetched"


def run_names(api: Api) -> list[str]:
    """Return the names of the runs in the namespace, oldest first."""
    configs = sorted(api.find("ConfigMap", OURS), key=lambda config: config["metadata"]["creationTimestamp"])
    return list(
        dict.fromkeys(config["metadata"]["labels"]["app.kubernetes.io/instance"] for config in configs)
    )


class ClusterRun:
    """A run on a cluster, found by its name. `defaults` apply if it has no stored settings."""

    def __init__(self, api: Api, name: str, defaults: ClusterSettings, say: Say) -> None:
        self.api, self.name, self.say = api, check_name(name), say
        self.folder, self._labels = run_folder(name), f"{OURS},app.kubernetes.io/instance={name}"
        self.configs = sorted(
            self.objects("ConfigMap"), key=lambda config: config["metadata"]["creationTimestamp"]
        )
        self.submission = (
            Submission.model_validate_json(self.configs[-1]["data"]["launch.json"]) if self.configs else None
        )
        if self.submission and self.submission.cluster:
            self.settings = settings.restore(self.submission.cluster)
        else:  # deleted with its results kept, or installed with plain Helm
            own_claim = self.objects("PersistentVolumeClaim")
            self.settings = replace(defaults, ("volume", "claim"), None) if own_claim else defaults
        if defaults.volume.queue:  # it is about how this command reaches the volume, and not about the run
            self.settings = replace(self.settings, ("volume", "queue"), defaults.volume.queue)

    def require(self) -> "ClusterRun":
        """Return this run if it or its results exist, and otherwise raise `InputError`."""
        if self.configs or self.objects("PersistentVolumeClaim"):
            return self
        if self.settings.volume.claim and self.settings.image:
            with self.volume() as volume:
                if volume.exists(self.folder):
                    return self
        remedy = suggest(self.name, run_names(self.api))
        raise InputError(f"no run '{self.name}' in the namespace {self.api.namespace}; {remedy}")

    @property
    def claim(self) -> str:
        """The name of the PersistentVolumeClaim that holds the run's directory."""
        return claim_of(self.name, self.settings)

    def objects(self, kind: str, more_labels: str = "") -> list[Manifest]:
        """List the run's objects of one kind. `more_labels` must start with a comma."""
        return self.api.find(kind, self._labels + more_labels)

    def workload(self) -> Manifest | None:
        """Return the object that owns the run's pods, such as a PyTorchJob, if there is one."""
        for kind, backend in backends.BY_KIND.items():
            find = self.api.find_if_allowed if backend.is_custom_resource else self.api.find
            if found := find(kind, self._labels):
                return found[0]
        return None

    def pods(self) -> list[Manifest]:
        """List the run's trainer pods, including those that have ended."""
        return self.objects("Pod", ",app.kubernetes.io/component=trainer")

    def live_pods(self) -> list[Manifest]:
        """List the run's trainer pods that have not ended."""
        return [pod for pod in self.pods() if not pods.has_ended(pod)]

    def leader(self) -> Manifest | None:
        """Return the newest pod of node 0, if there is one."""
        return pods.newest_by_node(self.pods()).get(0)

    def volume(self) -> AbstractContextManager[Volume]:
        """Open the run's volume, which starts a pod for as long as it is open."""
        return open_volume(self.api, self.name, self.settings, self.say)

    def read(self, name: str) -> bytes:
        """Return a file of the run's directory, or empty bytes if there is no such file."""
        with self.volume() as volume:
            return volume.read(self.folder / name)

    def stored_result(self) -> dict[str, Any]:
        """Return result.json from the volume, or {} if the run has written none."""
        claim = self.api.get("PersistentVolumeClaim", self.claim)
        return (
            json.loads(self.read("result.json") or "{}")
            if claim and claim["status"]["phase"] == "Bound"
            else {}
        )

    def unpack(self, folder: Path) -> Path:
        """Write the submitted job and its small files into `folder`; returns the job file."""
        assert self.submission
        config = self.configs[-1]
        for name in self.submission.files:
            if not (folder / name).resolve().is_relative_to(folder.resolve()):
                raise RlkError(f"the run's ConfigMap names '{name}', which lies outside it")
            key = f"file-{hashlib.sha256(name.encode()).hexdigest()[:12]}"  # as the chart names it
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(base64.b64decode(config["binaryData"][key]))
        (folder / "job.yaml").write_text(config["data"]["job.yaml"], encoding="utf-8")
        return folder / "job.yaml"

    def cancel(self) -> None:
        """Delete the workload, and wait while its pods save and leave.

        Suspending it would do the same, but a queue such as Kueue owns that field and would undo it.
        """
        workload, live = self.workload(), self.live_pods()
        # These have nothing to save, and an init container that ignores SIGTERM would hold the GPUs for the
        # whole grace period. They go first, since a kubelet does not shorten a period that has begun.
        for pod in live:
            if pod["status"]["phase"] == "Pending" and pod["spec"].get("nodeName"):
                self.api.delete(pod, grace_seconds=1)
        for manifest in filter(None, [workload, *self.objects("Service")]):
            self.api.delete(manifest)
        grace = max((pod["spec"].get("terminationGracePeriodSeconds", 0) for pod in live), default=0)
        if any(pod["status"]["phase"] == "Running" for pod in live):
            self.say(f"waiting up to {grace} s for the pods of {self.name} to save and leave")
        grace_ends = time.monotonic() + grace
        deadline = grace_ends + 120
        while (left := self.pods()) or self.workload() or self._children():
            if time.monotonic() > deadline:
                raise RlkError(f"the pods of {self.name} have not left; is their node still up?")
            # By this machine's clock alone, a pod that is still saving might look stuck.
            is_late = time.monotonic() > grace_ends
            for pod in left:
                if pods.is_stuck(pod) and (is_late or pods.has_lost_its_node(pod)):
                    self._remove_by_force(pod)
            time.sleep(0.5)
        # Last, since a controller may hold these while the workload uses them.
        for helper in self._helpers():
            self.api.delete(helper)
        while left := self._helpers():
            if time.monotonic() > deadline:
                raise RlkError(f"the {left[0]['kind']} {self.name} has not gone; is its controller running?")
            time.sleep(0.5)

    def _remove_by_force(self, pod: Manifest) -> None:
        """Remove a pod from a dead node. If it still runs, the lease keeps a second one from writing."""
        if pod["metadata"].get("deletionGracePeriodSeconds"):
            self.say(
                f"removing {pod['metadata']['name']}: its node {pod['spec']['nodeName']} does not answer"
            )
            self.api.delete(pod, grace_seconds=0)

    def _children(self) -> list[Manifest]:
        """List the Job and the Service of the run's JobSet, which outlast a deleted TrainJob for a moment."""
        names = {"Job": backends.named("trainjob").child_job(self.name), "Service": self.name}
        found = (self.api.get(kind, name) for kind, name in names.items() if name and self._helpers())
        return [
            each
            for each in found
            if each
            and any(owner["kind"] == "JobSet" for owner in each["metadata"].get("ownerReferences", ()))
        ]

    def _helpers(self) -> list[Manifest]:
        kinds = [kind for backend in backends.BY_KIND.values() for kind in backend.helper_kinds]
        return [found for kind in kinds for found in self.api.find_if_allowed(kind, self._labels) or ()]

    def delete(self, *, with_data: bool) -> None:
        """Stop the run and delete its objects. Its directory stays unless `with_data` is set."""
        self.cancel()
        if with_data and self.settings.volume.claim:
            with self.volume() as volume:
                volume.remove(self.folder)
        own_claim = self.objects("PersistentVolumeClaim") if with_data else []
        for manifest in (*self.objects("Pod"), *own_claim, *self.configs):
            self.api.delete(manifest)


def fetch_run(run: ClusterRun, folder: Path, transfer: Transfer, *, with_checkpoints: bool) -> None:
    """Copy a cluster run's directory into `folder`, which must be empty or an earlier copy of it."""
    mark, source = folder / _FETCH_MARK, f"{run.api.namespace}/{run.name}"
    is_our_copy = mark.is_file() and mark.read_text() == source
    if folder.is_file() or (any(folder.glob("*")) and not is_our_copy):
        raise InputError(f"{folder} is not empty, and is not an earlier fetch of {run.name}; choose another")
    skipped = ["control", "packages", *([] if with_checkpoints else ["checkpoints"])]
    with run.volume() as volume:
        if not volume.exists(run.folder):
            raise InputError(f"{run.name} has written nothing yet")
        folder.mkdir(parents=True, exist_ok=True)
        mark.write_text(source)  # first, so that a fetch that is cut off can go on in this folder
        try:
            with transfer(f"fetching {run.name}", volume.size(run.folder, skipped)) as advance:
                volume.download(run.folder, folder, skipped, advance)
        except RlkError as error:
            raise RlkError(
                f"{error}. What has arrived is kept, and the same command goes on from there."
            ) from None


def fetch_journals(run: ClusterRun, job: Job, folder: Path, transfer: Transfer) -> None:
    """Copy the journal of each stage of a cluster run to its place in the directory `folder`."""
    stages = zip(*(RunDirectory(each).stages(job) for each in (run.folder, folder)), strict=True)
    with run.volume() as volume:
        for theirs, ours in stages:
            if volume.exists(path := theirs.journal.path):
                with transfer(f"fetching the journal of {run.name}", volume.size(path, [])) as advance:
                    volume.download(path, ours.journal.path, [], advance)
