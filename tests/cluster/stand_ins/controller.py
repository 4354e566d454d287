"""What the stand-ins for controllers share: a loop, conditions, owners and admission webhooks."""

import base64
import json
import ssl
import subprocess
import sys
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.cluster.harness import kubectl
from tests.support.running import wait_until
from trainer.cluster.kube.api import ApiError

NODE_IP = "10.88.0.1"  # inside the test cluster's own network


class Controller(threading.Thread):
    """Calls `reconcile` for each object of `kind` in one namespace, while it is entered."""

    kind: str

    def __init__(self, api):
        super().__init__(daemon=True)
        self.api, self._stopped = api, threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self.join()

    def run(self):
        while not self._stopped.wait(0.4):
            try:
                self.each_round()
            except Exception:  # as a real controller does, it tries again
                traceback.print_exc(file=sys.__stderr__)

    def each_round(self):
        for found in self.api.find(self.kind):
            if not found["metadata"].get("deletionTimestamp"):
                self.reconcile(found)

    def put(self, manifest, part=""):
        with suppress(ApiError):  # a conflict; the next round tries again
            path = self.api._path(manifest["kind"], manifest["metadata"]["name"])
            self.api._json("PUT", path + part, body=manifest)

    def report(self, manifest, kind, reason, message):
        """Record an event about an object."""
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": f"{manifest['metadata']['name']}.{time.time_ns():x}"},
            "involvedObject": reference_to(manifest) | {"namespace": self.api.namespace},
            "type": kind,
            "reason": reason,
            "message": message,
            "lastTimestamp": now(),
        }
        self.api.create(event)


def schemaless_crds():
    """Return CRDs that accept any content, for the kinds of Kueue and JobSet that the stand-ins use."""
    kinds = {
        "Workload": ("kueue.x-k8s.io", "v1beta2", "Namespaced"),
        "LocalQueue": ("kueue.x-k8s.io", "v1beta2", "Namespaced"),
        "ClusterQueue": ("kueue.x-k8s.io", "v1beta2", "Cluster"),
        "ResourceFlavor": ("kueue.x-k8s.io", "v1beta2", "Cluster"),
        "JobSet": ("jobset.x-k8s.io", "v1alpha2", "Namespaced"),
    }
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    items = [
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {
                "name": f"{kind.lower()}s.{group}",
                "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in"},
            },
            "spec": {
                "group": group,
                "scope": scope,
                "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
            },
        }
        for kind, (group, version, scope) in kinds.items()
    ]
    return {"apiVersion": "v1", "kind": "List", "items": items}


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def holds(manifest, kind):
    conditions = manifest.get("status", {}).get("conditions", ())
    return any(entry["type"] == kind and entry["status"] == "True" for entry in conditions)


def set_condition(manifest, kind, reason, message, status="True", replaces=()):
    conditions = manifest.setdefault("status", {}).setdefault("conditions", [])
    if not any((entry["type"], entry["status"]) == (kind, status) for entry in conditions):
        conditions[:] = [entry for entry in conditions if entry["type"] not in (kind, *replaces)]
        told = {"type": kind, "status": status, "reason": reason, "message": message}
        conditions.append(told | {"lastTransitionTime": now()})


def reference_to(manifest):
    return {key: manifest[key] for key in ("apiVersion", "kind")} | {
        key: manifest["metadata"][key] for key in ("name", "uid")
    }


def owned_by(manifest):
    return {"ownerReferences": [reference_to(manifest) | {"controller": True, "blockOwnerDeletion": True}]}


@contextmanager
def webhook(namespace, kind, resources, review):
    """Let the API server ask `review` about each object of `resources` that is created in a namespace.

    `kind` is Validating or Mutating. `review` returns a refusal as text, a JSON patch as a list, or None.
    """
    asked = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asking = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = asking.pop("request")
            asked.set()
            verdict = None if request["kind"]["kind"] == "ServiceAccount" else review(request["object"])
            response = {"uid": request["uid"], "allowed": not isinstance(verdict, str)}
            if isinstance(verdict, str):
                response["status"] = {"code": 403, "message": verdict}
            elif verdict:
                patch = base64.b64encode(json.dumps(verdict).encode()).decode()
                response |= {"patchType": "JSONPatch", "patch": patch}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(asking | {"response": response}).encode())

        def log_message(self, *_):
            pass

    name = f"{namespace.name}-{resources[0]}"
    key, certificate = (namespace.state / f"{name}.{suffix}" for suffix in ("key", "crt"))
    request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=webhook", "-addext"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run(
        ["openssl", *request, f"subjectAltName=IP:{NODE_IP}", *files], check=True, capture_output=True
    )
    server, tls = ThreadingHTTPServer((NODE_IP, 0), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    rule = {"operations": ["CREATE"], "apiGroups": ["*"], "apiVersions": ["*"]}
    entry = {
        "name": "stand-in.rlk.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
        "rules": [rule | {"resources": [*resources, "serviceaccounts"]}],
        "clientConfig": {
            "url": f"https://{NODE_IP}:{server.server_port}",
            "caBundle": base64.b64encode(certificate.read_bytes()).decode(),
        },
    }
    configuration = {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": f"{kind}WebhookConfiguration",
        "metadata": {"name": name},
        "webhooks": [entry],
    }
    kubectl("create", "-f", "-", manifest=configuration)
    # The API server takes a moment to start calling a new webhook.
    knock = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "knock"}}
    wait_until(lambda: namespace.admin.create(knock, dry_run=True) and asked.is_set(), pause=0.1)
    try:
        yield
    finally:
        kubectl("delete", "-f", "-", manifest=configuration)
        server.shutdown()
        server.server_close()
