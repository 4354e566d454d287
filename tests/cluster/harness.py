"""A namespace of the test cluster, as an administrator and as a user who has only rlk's Role."""

import copy
import io
import json
import os
import subprocess
import uuid
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import yaml

from tests.support.running import RLK, rlk, wait_until
from trainer.cli.app import main
from trainer.cluster import backends, discovery
from trainer.cluster.kube.api import Api
from trainer.cluster.kube.pods import newest_by_node
from trainer.runs.directory import RunDirectory

IMAGE = "localhost/rlk:test"
HAS_REAL_CONTROLLERS = bool(os.environ.get("RLK_TEST_CONTROLLERS"))
without_real_controllers = pytest.mark.skipif(
    HAS_REAL_CONTROLLERS, reason="the real ones serve every namespace"
)
KUEUE = "kueue.x-k8s.io"


def kubectl(*arguments, manifest=None):
    text = None if manifest is None else json.dumps(manifest)
    done = subprocess.run(["kubectl", *map(str, arguments)], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def rlk_here(*arguments, code=0, env=()):
    """Run the command's entry point in this process, which spares a second or two of imports."""
    out, err, exited = io.StringIO(), io.StringIO(), 0
    with mock.patch.dict(os.environ, env), mock.patch("sys.argv", ["rlk", *map(str, arguments)]):
        try:
            with redirect_stdout(out), redirect_stderr(err):
                main()
        except SystemExit as leaving:
            exited = leaving.code or 0
    assert exited == code, f"exit {exited}\n{out.getvalue()}\n{err.getvalue()}"
    return subprocess.CompletedProcess(arguments, exited, out.getvalue(), err.getvalue())


def running(script, container=(), **spec):
    """A `--set` flag by which the pods run a shell script in place of the trainer, and so start no torch."""
    trainer = {"name": "trainer", "command": ["sh", "-c", script], **dict(container)}
    return f"--set=cluster.pod={json.dumps(spec | {'containers': [trainer, *spec.get('containers', ())]})}"


IDLE = running("trap 'exit 143' TERM; sleep 3600 & wait")


def until_status(namespace, run, *phrases):
    lines = []

    def said():
        lines.append(namespace.rlk("status", run).stdout)
        return all(phrase in lines[-1] for phrase in phrases) and lines[-1]

    try:
        return wait_until(said, seconds=300, pause=1)
    except AssertionError as error:
        error.add_note("".join(dict.fromkeys(lines)))
        raise


def until_running(namespace, run, count=1):
    def pods():
        found = [pod for pod in namespace.pods(run) if pod["status"]["phase"] == "Running"]
        return len(found) == count and found

    return wait_until(pods, pause=0.5)


class Namespace:
    def __init__(self, name, security_level):
        name += (
            f"-{uuid.uuid4().hex[:4]}"  # several workers, and several runs of pytest, may share the cluster
        )
        self.name, self.state = name, Path(os.environ["RLK_TEST_CLUSTER"])
        kubectl("create", "namespace", name)
        kubectl("label", "namespace", name, f"pod-security.kubernetes.io/enforce={security_level}")
        role = yaml.safe_load(discovery.ROLE.read_text())
        role["rules"] = [rule for rule in role["rules"] if rule["apiGroups"] != [KUEUE]]
        self.kubectl("apply", "-f", "-", manifest=role)
        self.kubectl("create", "serviceaccount", "user")
        self.kubectl("create", "rolebinding", "user", "--role=rlk", f"--serviceaccount={name}:user")
        config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
        config["users"][0]["user"] = {
            "token": self.kubectl("create", "token", "user", "--duration=4h").strip()
        }
        config["contexts"][0]["context"]["namespace"] = name
        self.kubeconfig = self.state / f"{name}.kubeconfig"
        self.kubeconfig.write_text(yaml.safe_dump(config))
        self.env = os.environ | {"KUBECONFIG": str(self.kubeconfig), "RLK_IMAGE": IMAGE, "RLK_CPU": "100m"}
        self.as_admin = {"KUBECONFIG": os.environ["KUBECONFIG"], "RLK_NAMESPACE": name}
        self.admin = Api(None, name)
        self.data = self.add_claim("runs", "ReadWriteMany")
        wait_until(lambda: self.admin.get("ServiceAccount", "default"))

    def kubectl(self, *arguments, **options):
        return kubectl("-n", self.name, *arguments, **options)

    def grant_the_optional_rights(self):
        self.kubectl("apply", "-f", discovery.ROLE)

    def add_queue(self, name, quotas, **spec):
        """Make a LocalQueue that has a ClusterQueue and a flavor to itself."""
        parent = f"{self.name}-{name}"
        flavor = {"name": parent, "resources": [{"name": k, "nominalQuota": v} for k, v in quotas.items()]}
        groups = [{"coveredResources": list(quotas), "flavors": [flavor]}]
        items = [
            {"apiVersion": f"{KUEUE}/v1beta2", "kind": kind, "metadata": {"name": own_name}, "spec": content}
            for kind, own_name, content in (
                ("ResourceFlavor", parent, {}),
                ("ClusterQueue", parent, {"namespaceSelector": {}, "resourceGroups": groups} | spec),
                ("LocalQueue", name, {"clusterQueue": parent}),
            )
        ]
        self.kubectl("create", "-f", "-", manifest={"apiVersion": "v1", "kind": "List", "items": items})

    def using(self, backend):
        view = copy.copy(self)
        view.backend, view.env = backend, self.env | {"RLK_BACKEND": backend}
        return view

    def rlk(self, *arguments, code=0, **variables):
        return rlk_here(*arguments, code=code, env=self.env | variables)

    def rlk_in_a_process(self, *arguments, code=0, **variables):
        return rlk(*arguments, code=code, env=self.env | variables)

    def start(self, *arguments):
        return subprocess.Popen(
            [*RLK, *arguments], env=self.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    def status(self, run):
        return json.loads(self.rlk("status", run, "--json").stdout)

    def add_volume(self, claim, mode, source=lambda folder: {"hostPath": {"path": str(folder)}}):
        """A folder of this machine that waits for the claim, since the cluster has no provisioner."""
        folder = self.state / "volumes" / uuid.uuid4().hex
        folder.mkdir(parents=True)
        folder.chmod(0o777)
        spec = {
            "capacity": {"storage": "100Gi"},
            "accessModes": [mode],
            **source(folder),
            "claimRef": {"namespace": self.name, "name": claim},
        }
        volume = {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": folder.name},
            "spec": spec,
        }
        kubectl("create", "-f", "-", manifest=volume)
        return folder

    def add_claim(self, name, mode, *source):
        folder = self.add_volume(name, mode, *source)
        spec = {
            "accessModes": [mode],
            "volumeName": folder.name,
            "storageClassName": "",
            "resources": {"requests": {"storage": "1Gi"}},
        }
        self.admin.create(
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}
        )
        return folder

    def run(self, name):
        """A run on the shared claim, seen from outside the cluster."""
        return RunDirectory(self.data / "runs" / name)

    def pods(self, run):
        return self.admin.find("Pod", f"app.kubernetes.io/instance={run},app.kubernetes.io/component=trainer")

    def live_pods(self, run):
        return [pod for pod in self.pods(run) if pod["status"]["phase"] in ("Pending", "Running")]

    def pod_of_node(self, run, node):
        return newest_by_node(self.pods(run))[node]["metadata"]["name"]

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self.admin._json("POST", self.admin._path("Pod", pod) + "/eviction", body=eviction)

    def objects(self, run):
        kinds = ("ConfigMap", "PersistentVolumeClaim", "Service", "Pod", *backends.API_PATHS)
        found = (self.admin.find_if_allowed(kind, f"app.kubernetes.io/instance={run}") for kind in kinds)
        return sorted(f"{each['kind']}/{each['metadata']['name']}" for some in found for each in some or ())
