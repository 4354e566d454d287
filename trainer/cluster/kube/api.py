"""The Kubernetes API of one namespace, in plain dictionaries, with errors fit to show."""

import json
import logging
import logging.handlers
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tenacity
import urllib3
import websocket
import yaml
from kubernetes import client, config
from kubernetes.stream import ws_client

from trainer.cluster import backends
from trainer.errors import InputError, RlkError
from trainer.spec.cluster import Manifest

_GROUPS = {
    **backends.API_PATHS,
    "StorageClass": "/apis/storage.k8s.io/v1",
    **dict.fromkeys(("LocalQueue", "ClusterQueue", "Workload"), "/apis/kueue.x-k8s.io/v1beta2"),
}
_CLUSTER_WIDE = ("Node", "StorageClass", "PersistentVolume", "ClusterQueue")
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class ApiError(RlkError):
    """The API server refused a request; `status` is the HTTP status code."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class UnreachableError(RlkError):
    """The connection failed, or the server is in trouble. Trying again may help."""


@contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    """Leave the block quietly if the API server refuses a request with one of these HTTP statuses."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


class Api:
    """A Kubernetes client for one namespace, which takes and returns manifests as dictionaries.

    It logs in through the kubeconfig, or through the service account inside a pod. A refused request raises
    `ApiError`, and a failed connection `UnreachableError`.
    """

    def __init__(self, context: str | None, namespace: str | None) -> None:
        logging.getLogger("urllib3").setLevel(logging.ERROR)
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)  # the kubeconfig's own choice
        self._configuration = client.Configuration()
        self.context, default_namespace = _load_login(self._configuration, context)
        self.namespace = namespace or default_namespace
        self._configuration.retries = 1
        self._client = client.ApiClient(self._configuration)

    def version(self) -> str:
        """Return the server's Kubernetes version."""
        return str(self._json("GET", "/version")["gitVersion"])

    def serves(self, kind: str) -> bool | None:
        """Return whether the cluster has this kind of object, or None if the login may not ask."""
        try:
            return any(resource["kind"] == kind for resource in self._json("GET", _GROUPS[kind])["resources"])
        except ApiError as error:
            if error.status in (403, 404):
                return None if error.status == 403 else False
            raise

    def get(self, kind: str, name: str) -> Manifest | None:
        """Return the object with this kind and name, or None if there is none."""
        with ignoring(404):
            return self._json("GET", self._path(kind, name))
        return None

    def get_if_allowed(self, kind: str, name: str) -> Manifest | None:
        """Return an object as `get` does, or None if the login may not read it."""
        with ignoring(403):
            return self.get(kind, name)
        return None

    def find(self, kind: str, labels: str = "", fields: str = "") -> list[Manifest]:
        """List the objects of a kind that match a label selector and a field selector."""
        query = [
            (name, value) for name, value in (("labelSelector", labels), ("fieldSelector", fields)) if value
        ]
        return [item | {"kind": kind} for item in self._json("GET", self._path(kind), query)["items"]]

    def find_if_allowed(self, kind: str, labels: str = "", fields: str = "") -> list[Manifest] | None:
        """List objects as `find` does, or return None if the kind is forbidden or not served."""
        with ignoring(403, 404):
            return self.find(kind, labels, fields)
        return None

    def create(self, manifest: Manifest, *, dry_run: bool = False) -> Manifest:
        """Create an object, refusing unknown fields. With `dry_run`, the server only validates it."""
        query = [("fieldValidation", "Strict"), *([("dryRun", "All")] if dry_run else [])]
        return self._json("POST", self._path(manifest["kind"]), query, manifest)

    def delete(self, manifest: Manifest, *, grace_seconds: int | None = None) -> None:
        """Ask for an object to be deleted, without waiting. It is no error if it is already gone.

        `grace_seconds` replaces a pod's own. With 0, the pod goes without its kubelet's word that it ended.
        """
        backend = backends.BY_KIND.get(manifest["kind"])
        query = [("propagationPolicy", backend.deletion if backend else "Background")]
        query += [] if grace_seconds is None else [("gracePeriodSeconds", str(grace_seconds))]
        with ignoring(404):
            self._json("DELETE", self._path(manifest["kind"], manifest["metadata"]["name"]), query)

    def may(self, verb: str, group: str, resource: str) -> bool:
        """Return whether the login may use `verb` on a resource, such as `pods/log`, in the namespace."""
        name, _, subresource = resource.partition("/")
        asked = {
            "namespace": self.namespace,
            "verb": verb,
            "group": group,
            "resource": name,
            "subresource": subresource,
        }
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return bool(
            self._json("POST", path, body={"spec": {"resourceAttributes": asked}})["status"]["allowed"]
        )

    def log(self, pod: str, container: str = "pytorch", **options: str) -> Iterator[str]:
        """Yield the lines of a trainer pod's log. `options` are query parameters, such as `tailLines`."""
        response = self._request(
            "GET", self._path("Pod", pod) + "/log", [("container", container), *options.items()]
        )
        try:
            with self._connection():
                yield from (line.decode(errors="replace").rstrip("\n") for line in response)
        finally:
            response.close()

    def execute(self, pod: str, container: str, command: Sequence[str]) -> websocket.WebSocket:
        """Start a command in a container, and return the WebSocket that carries its streams."""
        query = [("container", container), *((stream, "true") for stream in ("stdin", "stdout", "stderr"))]
        query += [("command", part) for part in command]
        _, url, headers, _, _ = self._serialise("GET", self._path("Pod", pod) + "/exec", query, None)
        headers = {name.lower(): value for name, value in headers.items()}
        headers["sec-websocket-protocol"] = "v4.channel.k8s.io"
        with self._connection():
            try:
                if (self._configuration.proxy or "").startswith("socks"):
                    return self._websocket_through_socks(url, headers)
                return ws_client.create_websocket(
                    self._configuration, "ws" + url.removeprefix("http"), headers
                )
            except websocket.WebSocketBadStatusException as refusal:
                raise self._error(refusal.status_code, refusal.resp_body or b"") from None

    def _websocket_through_socks(self, url: str, headers: Mapping[str, str]) -> websocket.WebSocket:
        """Open a WebSocket on a connection of urllib3's, since the client's own knows only HTTP proxies."""
        connection = self._client.rest_client.pool_manager.connection_from_url(url)._new_conn()
        connection.connect()
        lines = [f"{name}: {value}" for name, value in headers.items() if name.startswith(("auth", "sec-"))]
        return websocket.create_connection(
            "ws" + url.removeprefix("http"), socket=connection.sock, header=lines
        )

    def _path(self, kind: str, name: str = "") -> str:
        plural = kind.lower() + ("es" if kind.endswith("s") else "s")
        scope = "" if kind in _CLUSTER_WIDE else f"/namespaces/{self.namespace}"
        return f"{_GROUPS.get(kind, '/api/v1')}{scope}/{plural}/{name}".rstrip("/")

    def _json(
        self, method: str, path: str, query: Sequence[tuple[str, str]] = (), body: Any = None
    ) -> Manifest:
        with self._connection():
            return dict(json.loads(self._request(method, path, query, body).data))

    def _serialise(self, method: str, path: str, query: Sequence[tuple[str, str]], body: Any) -> Any:
        headers = {"Content-Type": "application/json"}
        return self._client.param_serialize(
            method,
            path,
            query_params=list(query),
            header_params=headers,
            body=body,
            auth_settings=["BearerToken"],
        )

    def _request(self, method: str, path: str, query: Sequence[tuple[str, str]], body: Any = None) -> Any:
        with self._connection():
            request = self._serialise(method, path, query, body)
            response = self._client.call_api(*request, _request_timeout=(5, 60)).response
            if response.status < 300:
                return response
            raise self._error(response.status, response.data)

    def _error(self, status: int, body: bytes) -> RlkError:
        message = _message_of(status, body)
        if status == 401 or (status == 403 and '"system:anonymous"' in message):
            return ApiError(
                f"the login for {self._configuration.host} has expired or is not valid; log in again", 401
            )
        if status == 403 and " cannot " in message:
            message += ". `rlk setup --print-role` shows the Role that rlk needs."
        if status == 429 or status >= 500:
            return UnreachableError(f"the cluster at {self._configuration.host} answers: {message}")
        return ApiError(message, status)

    @contextmanager
    def _connection(self) -> Iterator[None]:
        try:
            yield
        except (
            urllib3.exceptions.HTTPError,
            client.ApiException,
            websocket.WebSocketException,
            OSError,
        ) as error:
            cause = str(getattr(error, "reason", None) or error).rpartition(": ")[2].partition("\n")[0]
            raise UnreachableError(
                f"cannot reach the cluster at {self._configuration.host} (context {self.context}): {cause}"
            ) from None


def retry(action: Callable[[], Any], say: Callable[[str], None], seconds: float = 600) -> Any:
    """Call `action` until the cluster can be reached, for at most `seconds`, and return its result."""

    def say_once(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            say(f"{state.outcome.exception()}; trying again")

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(UnreachableError),
        wait=tenacity.wait_fixed(1),
        stop=tenacity.stop_after_delay(seconds),
        before_sleep=say_once,
        reraise=True,
    )(action)


def _load_login(configuration: Any, context: str | None) -> tuple[str, str]:
    """Load the credentials into `configuration`, and return the context's name and namespace."""
    path = os.environ.get("KUBECONFIG") or "~/.kube/config"
    in_a_pod = "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ
    try:
        if in_a_pod and not context and not Path(path).expanduser().exists():
            config.load_incluster_config(configuration)
            return "in-cluster", _POD_NAMESPACE.read_text()
        with _logged_errors() as failures:
            config.load_kube_config(path, context, configuration)
        contexts, current = config.list_kube_config_contexts(path) if not context else (_contexts(path), None)
    except (config.ConfigException, yaml.YAMLError, OSError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"no cluster to talk to: {cause} ({path}). Set KUBECONFIG, or give --context."
        ) from None
    chosen = current or next(entry for entry in contexts if entry["name"] == context)
    # When a credential plug-in fails, the client only logs that, and would go on with no login.
    if failures and not (configuration.api_key or configuration.cert_file):
        cause = " ".join(failures[-1].getMessage().split())[:300]
        raise RlkError(f"the login for the context {chosen['name']} failed ({cause}); log in again")
    return chosen["name"], chosen["context"].get("namespace") or "default"


@contextmanager
def _logged_errors() -> Iterator[list[logging.LogRecord]]:
    handler = logging.handlers.BufferingHandler(capacity=100)
    handler.setLevel(logging.ERROR)
    logging.root.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.root.removeHandler(handler)


def _contexts(path: str) -> list[Mapping[str, Any]]:
    """List a kubeconfig's contexts without asking for the current one, which it need not have."""
    return [entry.value for entry in config.kube_config.KubeConfigMerger(path).config["contexts"]]


def _message_of(status: int, body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):  # a proxy's page
        text = body.decode(errors="replace")
        title = re.search(r"<title>(.*?)</title>", text, re.DOTALL)
        told = " ".join((title[1] if title else text).split()).removeprefix(f"{status} ")
        return f"HTTP {status} {told[:300]}".strip()
