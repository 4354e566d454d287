"""Reach a run's volume through a short-lived pod that needs no GPU, and choose where that pod may run."""

import io
import json
import shutil
import signal
import ssl
import sys
import tarfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import websocket
from kubernetes.utils import parse_quantity

from trainer.cluster.kube import helm, kueue, pods
from trainer.cluster.kube.api import Api, UnreachableError, retry
from trainer.errors import RlkError
from trainer.runs import files
from trainer.spec.cluster import ClusterSettings, Manifest
from trainer.spec.inputs import Input

Advance = Callable[[int], None]
# Given a caption and a number of bytes, shows a transfer for as long as it is open.
Transfer = Callable[[str, int], AbstractContextManager[Advance]]

_STDIN, _STDOUT, _STDERR, _STATUS = range(4)
_CHUNK = 256 * 1024
_START_SECONDS = 1200  # a new node, and a first pull of a CUDA image, each take minutes
_GATE_SECONDS = 3  # in which Kueue admits a pod that has nothing ahead of it
_SILENCE_SECONDS = 120  # after which a download's connection is taken for lost
_STAGING = ".download.partial"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_ZONE = "topology.kubernetes.io/zone"
_PLATFORM = ("kubernetes.io/arch", "kubernetes.io/os")
# What the setting `pod` says of these also decides whether this pod can start, and read the files.
_SHARED_FIELDS = (
    "securityContext",
    "serviceAccountName",
    "imagePullSecrets",
    "tolerations",
    "nodeSelector",
    "affinity",
)


class _Command(io.RawIOBase):
    """The standard streams of a command in a pod, as a file that holds one WebSocket message at a time."""

    def __init__(self, socket: websocket.WebSocket, advance: Advance) -> None:
        self._socket, self._advance = socket, advance
        self._pending, self._errors = memoryview(b""), b""
        self._status: dict[str, Any] | None = None

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._socket.send_binary(bytes([_STDIN]) + bytes(data))
        self._advance(len(data))
        return len(data)

    def readinto(self, buffer: Any) -> int:
        while not self._pending and self._status is None:
            try:
                message = self._socket.recv()
            except OSError as error:  # to tell it from the error of a local file
                raise ConnectionError(str(error)) from None
            if not isinstance(message, bytes) or not message:
                raise ConnectionError("the connection closed early")
            if message[0] == _STDOUT:
                self._pending = memoryview(message)[1:]
            elif message[0] == _STDERR:
                self._errors += message[1:]
            elif message[0] == _STATUS and message[1:]:
                self._status = json.loads(message[1:])
        if not self._pending and self._status and self._status["status"] != "Success":
            cause = (
                self._errors.decode(errors="replace").strip().rpartition("\n")[2] or self._status["message"]
            )
            raise RlkError(f"on the volume: {cause}")
        size = min(len(buffer), len(self._pending))
        buffer[:size], self._pending = self._pending[:size], self._pending[size:]
        self._advance(size)
        return size


class Volume:
    """The files on a run's volume, reached by running `agent.py` in a pod that mounts it."""

    def __init__(self, api: Api, pod: str, container: str, say: Callable[[str], None]) -> None:
        self._api, self._pod, self._container, self._say = api, pod, container, say

    def exists(self, path: Path) -> bool:
        """Return whether a path exists on the volume."""
        return self._ask("exists", path) == b"yes"

    def read(self, path: Path) -> bytes:
        """Return a file's content, which is empty if there is no such file."""
        return self._ask("read", path)

    def remove(self, path: Path) -> None:
        """Remove a folder from the volume, if it exists."""
        self._ask("remove", path)

    def probe(self, path: Path) -> str:
        """Return what a run must do in the folder `path` and the volume cannot, or an empty string."""
        return self._ask("probe", path).decode()

    def size(self, path: Path, skipped: Sequence[str]) -> int:
        """Return the number of bytes in the files that `download` would copy."""
        return int(self._ask("size", path, *skipped))

    def upload(self, item: Input, path: Path, advance: Advance) -> None:
        """Copy an input's files into the new folder `path`, reporting sent bytes to `advance`."""
        with self._agent("receive", path, str(len(item.files)), advance=advance) as command:
            with (
                suppress(
                    ConnectionError, websocket.WebSocketConnectionClosedException
                ),  # its status says why
                tarfile.open(fileobj=command, mode="w|", bufsize=_CHUNK, dereference=True) as archive,
            ):
                for file in item.files:
                    archive.add(file, file.relative_to(item.root).as_posix())
            command.readall()

    def download(self, path: Path, target: Path, skipped: Sequence[str], advance: Advance) -> None:
        """Copy the folder `path` into `target`, without the entries named in `skipped`.

        What has arrived waits in a hidden folder of `target`, so a download goes on where it was cut off,
        within this call or in the next. At the end, each entry replaces the one of its name in `target`.
        """
        staging, whole = target / _STAGING, target / _STAGING / "whole"
        shutil.rmtree(whole, ignore_errors=True)
        staging.mkdir(parents=True, exist_ok=True)
        advance(sum(_sizes_in(staging).values()))

        def attempt() -> dict[str, str] | None:
            before = _sizes_in(staging)
            try:
                return self._receive(path, staging, skipped, advance)
            except UnreachableError as error:
                if _sizes_in(staging) == before:
                    raise
                self._say(f"{error}; going on from there")
                return None  # since it got further, the time for which `retry` tries starts anew

        while (keys := retry(attempt, self._say)) is None:
            pass
        whole.mkdir()
        for name, key in keys.items():
            (whole / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / key).rename(whole / name)
        for entry in whole.iterdir():
            if entry.is_dir():
                files.remove_folder(target / entry.name)
            entry.replace(target / entry.name)
        shutil.rmtree(staging)

    def _receive(self, path: Path, staging: Path, skipped: Sequence[str], advance: Advance) -> dict[str, str]:
        """Complete the files in `staging`, which are named by their keys, and return the key of each name."""
        keys = {}
        with self._agent("send", path, *skipped, timeout=_SILENCE_SECONDS) as command:
            command.write(json.dumps(_sizes_in(staging)).encode() + b"\n")
            stream = io.BufferedReader(command, _CHUNK)
            while header := stream.readline():
                name, key, left = json.loads(header)
                if not key.isalnum() or Path(name).is_absolute() or ".." in Path(name).parts:
                    raise RlkError(f"the volume sent '{name}', which is not a file of the run")
                keys[name] = key
                with (staging / key).open("ab") as copy:
                    while left:
                        if not (chunk := stream.read1(min(left, _CHUNK))):
                            raise ConnectionError("the connection closed early")
                        left -= copy.write(chunk)
                        advance(len(chunk))
        return keys

    def run_rlk(
        self, path: Path, arguments: Sequence[str], typed: str, show: Callable[[str, str], None]
    ) -> int:
        """Run `rlk` for the run in `path`, pass each line of its output to `show`, and return its code."""
        code = 1
        with self._agent("rlk", path) as command:
            command.write(json.dumps([list(arguments), typed]).encode() + b"\n")
            for kind, content in map(json.loads, io.BufferedReader(command)):
                if kind == "exit":
                    code = content
                elif kind != "alive":
                    show(kind, content)
        if code < 0:
            raise RlkError(
                f"signal {-code} ended the command in the pod; if it ran out of memory, raise cluster.memory"
            )
        return code

    def _ask(self, verb: str, path: Path, *arguments: str) -> bytes:
        with self._agent(verb, path, *arguments) as command:
            return command.readall()

    @contextmanager
    def _agent(
        self,
        verb: str,
        path: Path,
        *arguments: str,
        advance: Advance = lambda _: None,
        timeout: float | None = None,
    ) -> Iterator[_Command]:
        # The command is part of a URL, of which a proxy may allow only 8 kB.
        source = Path(__file__).with_name("agent.py").read_bytes()
        start = f"import sys; exec(sys.stdin.buffer.read({len(source)}))"
        socket = self._api.execute(
            self._pod, self._container, ["python", "-Ic", start, verb, str(path), *arguments]
        )
        try:
            socket.settimeout(timeout)
            socket.send_binary(bytes([_STDIN]) + source)
            yield _Command(socket, advance)
        except (ConnectionError, TimeoutError, ssl.SSLError, websocket.WebSocketException) as error:
            raise UnreachableError(f"lost the connection to the pod {self._pod}: {error}") from None
        finally:
            socket.shutdown()


def _sizes_in(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.iterdir()}


def open_volume(
    api: Api, name: str, settings: ClusterSettings, say: Callable[[str], None], *, for_gpus: bool = False
) -> AbstractContextManager[Volume]:
    """Start a pod that mounts the run's volume, yield the volume, and then delete the pod.

    `for_gpus` says that a disk which this pod is the first to use must be made where GPUs can reach it.
    """
    return volume_through(
        api, pod_manifest(api, name, settings, say, for_gpus=for_gpus), say, may_borrow=True
    )


@contextmanager
def volume_through(
    api: Api, pod: Manifest, say: Callable[[str], None], *, may_borrow: bool = False
) -> Iterator[Volume]:
    """Start a pod from `pod_manifest`, yield the volume, and then delete the pod.

    With `may_borrow`, a running trainer's pod serves in its place if Kueue holds this one back.
    """
    with ExitStack() as cleanup:
        cleanup.enter_context(_unwinding_on_signals())
        cleanup.callback(
            _delete_quietly, api, pod
        )  # first, since a signal may cut off the answer to `create`
        api.create(pod)
        host = _wait_until_running(api, pod["metadata"]["name"], say, may_borrow)
        if host["metadata"]["name"] != pod["metadata"]["name"]:
            api.delete(pod)
        yield Volume(api, host["metadata"]["name"], host["spec"]["containers"][0]["name"], say)


def _delete_quietly(api: Api, pod: Manifest) -> None:
    with suppress(RlkError):  # the pod ends by itself, and an error that led here is the one to show
        api.delete(pod)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit`, since Python would otherwise end without cleaning up."""
    with ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if (
                threading.current_thread() is threading.main_thread()
                and signal.getsignal(number) == signal.SIG_DFL
            ):
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                restore.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _wait_until_running(api: Api, name: str, say: Callable[[str], None], may_borrow: bool) -> Manifest:
    """Return the pod `name` once it runs, or a trainer's pod that can take its place."""
    started, said = time.monotonic(), None
    while (pod := api.get("Pod", name)) and pod["status"]["phase"] == "Pending":
        waited, obstacle = time.monotonic() - started, pods.obstacle(api, pod)
        cause = obstacle.cause if obstacle else pods.progress(api, pod)
        if may_borrow and kueue.gates(pod):
            if waited > _GATE_SECONDS and (trainer := _trainer_like(api, pod)):
                return trainer
            cause += ". To pass the GPU jobs, name a queue with room for a small pod as volume.queue"
        is_hopeless = cause.startswith("image pull") or (obstacle and obstacle.waiting_helps is False)
        if waited > (30 if is_hopeless else _START_SECONDS):
            raise RlkError(f"the pod that reaches the volume did not start: {cause}")
        if waited > 5 and cause != said:
            say(f"waiting for the volume: {(said := cause)}")
        time.sleep(0.3)
    if pod is None or pod["status"]["phase"] != "Running":
        raise RlkError(
            f"the pod that reaches the volume ended at once: {pods.ending(pod) if pod else 'deleted'}"
        )
    return pod


def _trainer_like(api: Api, pod: Manifest) -> Manifest | None:
    """Return a running trainer's pod that has the same volume and user as `pod`, of the same run if any."""

    def access(of: Manifest) -> tuple[str | None, int | None]:
        claims = (pods.claim_in(volume) for volume in of["spec"]["volumes"] if volume["name"] == "data")
        return next(claims, None), of["spec"].get("securityContext", {}).get("runAsUser")

    def label(of: Manifest, name: str) -> str:
        return str(of["metadata"]["labels"].get(f"app.kubernetes.io/{name}"))

    trainers = [
        each
        for each in pods.mounting(api, access(pod)[0] or "")
        if label(each, "component") == "trainer"
        and access(each) == access(pod)
        and not each["metadata"].get("deletionTimestamp")
    ]
    return max(trainers, key=lambda each: label(each, "instance") == label(pod, "instance"), default=None)


def is_shared(claim: Manifest) -> bool:
    """Return whether several nodes can mount a claim at once."""
    return "ReadWriteMany" in claim["spec"]["accessModes"]


def with_fs_group(settings: ClusterSettings, claim: Manifest | None) -> ClusterSettings:
    """Return the settings with `volume.fs_group` decided, if it is unset and they name a claim.

    A disk needs it, or else belongs to root. A shared claim must not have it, since it holds others' files.
    """
    if settings.volume.fs_group is not None or not (claim and settings.volume.claim):
        return settings
    volume = settings.volume.model_copy(update={"fs_group": not is_shared(claim)})
    return settings.model_copy(update={"volume": volume})


def gpus_of(node: Manifest, resource: str) -> int:
    """Return how many GPUs a node can allocate, under a resource name such as `nvidia.com/gpu`."""
    return int(parse_quantity(node["status"].get("allocatable", {}).get(resource, "0")))


def pod_manifest(
    api: Api, name: str, settings: ClusterSettings, say: Callable[[str], None], *, for_gpus: bool
) -> Manifest:
    """Return the pod that mounts the volume of the run `name`."""
    claim_name = settings.volume.claim or f"{name}-data"
    claim = api.get("PersistentVolumeClaim", claim_name)
    own_name = f"{name[:48].rstrip('-')}-volume-{uuid.uuid4().hex[:6]}"
    values = helm.placement_values(with_fs_group(settings, claim)) | {"volumePod": own_name}
    (pod,) = helm.manifests(name, values)
    if settings.volume.queue:
        pod["metadata"]["labels"][kueue.QUEUE_LABEL] = settings.volume.queue
    # Without these, GKE never mounts a bucket, and so it could not be found to be one.
    pod["metadata"]["annotations"] |= {
        k: v for k, v in settings.annotations.items() if k.startswith("gke-gcsfuse/")
    }
    shared = {key: value for key, value in settings.pod.items() if key in _SHARED_FIELDS}
    spec = pod["spec"] = helm.merge(pod["spec"], shared)
    # A cluster adds this only to pods that ask for a GPU.
    spec["tolerations"] = [*spec.get("tolerations", ()), {"key": settings.gpu_resource, "operator": "Exists"}]
    if claim is None:
        return pod
    if not is_shared(claim) and (holders := pods.mounting(api, claim_name)):
        _place_beside(spec, holders[0])
    elif is_shared(claim) or claim["status"]["phase"] == "Bound":
        _prefer_selected_nodes(spec)
    elif for_gpus and not _keep_to_gpu_zones(api, spec, settings.gpu_resource):
        say("warning: no GPU node is visible, so the disk may be made in the wrong zone; set node_selector")
    return pod


def is_beside_another(pod: Manifest) -> bool:
    """Return whether `pod_manifest` has tied a pod to the one node that has its disk."""
    required = pod["spec"].get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED, {})
    return any("matchFields" in term for term in required.get("nodeSelectorTerms", ()))


def _place_beside(spec: Manifest, holder: Manifest) -> None:
    """Tie a pod to the node of `holder`, by affinity, since a pod that Kueue gates may have no `nodeName`."""
    node = {"key": "metadata.name", "operator": "In", "values": [holder["spec"]["nodeName"]]}
    spec.pop("nodeSelector", None)
    spec["affinity"] = {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": [{"matchFields": [node]}]}}}
    cordoned = {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}
    spec["tolerations"] += [*holder["spec"].get("tolerations", ()), cordoned]


def _prefer_selected_nodes(spec: Manifest) -> None:
    """Turn the run's choice of nodes into a preference, so that reading a file never starts a GPU node."""
    selector, affinity = spec.pop("nodeSelector", {}), spec.pop("affinity", {}).get("nodeAffinity", {})
    terms = list(affinity.get(_REQUIRED, {}).get("nodeSelectorTerms", ()))
    if selector:
        matches = [{"key": key, "operator": "In", "values": [value]} for key, value in selector.items()]
        terms.append({"matchExpressions": matches})
        spec["nodeSelector"] = {key: value for key, value in selector.items() if key in _PLATFORM}
    if terms:
        spec["affinity"] = {"nodeAffinity": {_PREFERRED: [{"weight": 100, "preference": t} for t in terms]}}


def _keep_to_gpu_zones(api: Api, spec: Manifest, resource: str) -> bool:
    """Keep the pod, and so a new disk, in the GPUs' zones. Return False if those cannot be known."""
    if spec.get("nodeSelector") or _REQUIRED in spec.get("affinity", {}).get("nodeAffinity", {}):
        return True
    nodes = [node for node in api.find_if_allowed("Node") or () if gpus_of(node, resource)]
    if zones := sorted({node["metadata"].get("labels", {}).get(_ZONE) for node in nodes} - {None}):
        term = {"matchExpressions": [{"key": _ZONE, "operator": "In", "values": zones}]}
        spec["affinity"] = {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": [term]}}}
    return bool(nodes)
