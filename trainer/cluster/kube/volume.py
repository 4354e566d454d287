"""Reach a run's volume through a short-lived pod that needs no GPU, and choose where that pod may run."""

import io
import json
import shutil
import tarfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import websocket
from kubernetes.utils import parse_quantity

from trainer.cluster.kube import helm, pods
from trainer.cluster.kube.api import Api, UnreachableError
from trainer.errors import RlkError
from trainer.spec.cluster import ClusterSettings, Manifest
from trainer.spec.inputs import Input

Advance = Callable[[int], None]
# Given a caption and a number of bytes, shows a transfer for as long as it is open.
Transfer = Callable[[str, int], AbstractContextManager[Advance]]

_STDIN, _STDOUT, _STDERR, _STATUS = range(4)
_CHUNK = 256 * 1024
_START_SECONDS = 1200  # a new node, and a first pull of a CUDA image, each take minutes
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
            message = self._socket.recv()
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

    def __init__(self, api: Api, pod: str, container: str) -> None:
        self._api, self._pod, self._container = api, pod, container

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
        """Copy the folder `path` into `target`, without the entries named in `skipped`."""
        with self._agent("send", path, *skipped, advance=advance) as command:
            stream = io.BufferedReader(command, _CHUNK)
            with tarfile.open(fileobj=stream, mode="r|") as archive:
                for member in archive:
                    file, source = (target / member.name).resolve(), archive.extractfile(member)
                    if source is None or not file.is_relative_to(target.resolve()):
                        raise RlkError(f"the volume sent '{member.name}', which is not a file of the run")
                    file.parent.mkdir(parents=True, exist_ok=True)
                    with file.open("wb") as copy:
                        shutil.copyfileobj(source, copy)
            stream.read()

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
        self, verb: str, path: Path, *arguments: str, advance: Advance = lambda _: None
    ) -> Iterator[_Command]:
        source = Path(__file__).with_name("agent.py").read_text()
        socket = self._api.execute(
            self._pod, self._container, ["python", "-Ic", source, verb, str(path), *arguments]
        )
        try:
            yield _Command(socket, advance)
        except (ConnectionError, TimeoutError, websocket.WebSocketException, tarfile.ReadError) as error:
            raise UnreachableError(f"lost the connection to the pod {self._pod}: {error}") from None
        finally:
            socket.shutdown()


def open_volume(
    api: Api, name: str, settings: ClusterSettings, say: Callable[[str], None], *, for_gpus: bool = False
) -> AbstractContextManager[Volume]:
    """Start a pod that mounts the run's volume, yield the volume, and then delete the pod.

    `for_gpus` says that a disk which this pod is the first to use must be made where GPUs can reach it.
    """
    return volume_through(api, pod_manifest(api, name, settings, say, for_gpus=for_gpus), say)


@contextmanager
def volume_through(api: Api, pod: Manifest, say: Callable[[str], None]) -> Iterator[Volume]:
    """Start a pod from `pod_manifest`, yield the volume, and then delete the pod."""
    with ExitStack() as cleanup:
        api.create(pod)
        cleanup.callback(api.delete, pod)
        _wait_until_running(api, pod["metadata"]["name"], say)
        yield Volume(api, pod["metadata"]["name"], "volume")


def _wait_until_running(api: Api, name: str, say: Callable[[str], None]) -> None:
    started, said = time.monotonic(), None
    while (pod := api.get("Pod", name)) and pod["status"]["phase"] == "Pending":
        waited, obstacle = time.monotonic() - started, pods.obstacle(api, pod)
        if waited > (30 if obstacle.startswith("image pull") else _START_SECONDS):
            raise RlkError(f"the pod that reaches the volume did not start: {obstacle}")
        if waited > 5 and obstacle != said:
            say(f"waiting for the volume: {(said := obstacle)}")
        time.sleep(0.3)
    if pod is None or pod["status"]["phase"] != "Running":
        raise RlkError(
            f"the pod that reaches the volume ended at once: {pods.ending(pod) if pod else 'deleted'}"
        )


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
    if not is_shared(claim) and (holder := pods.mounting(api, claim_name)):
        _place_beside(spec, holder)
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
