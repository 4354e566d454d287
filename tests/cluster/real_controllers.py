"""Install the controllers' manifests from the folder RLK_TEST_CONTROLLERS, and wait for their webhooks.

run.sh calls this inside the test cluster, once it has loaded the folder's images.
"""

import json
import os
import subprocess
from pathlib import Path

import yaml

from tests.cluster.harness import kubectl
from tests.cluster.stand_ins.controller import NODE_IP
from tests.support.running import wait_until


def fit_to_the_test_cluster(manifest):
    """With no kube-proxy, a pod needs the API server's own address. The node has no registry and few CPUs."""
    if manifest["kind"] == "Deployment":
        address = {"KUBERNETES_SERVICE_HOST": NODE_IP, "KUBERNETES_SERVICE_PORT": "6443"}
        for container in manifest["spec"]["template"]["spec"]["containers"]:
            container.setdefault("env", []).extend({"name": k, "value": v} for k, v in address.items())
            container |= {"imagePullPolicy": "Never", "resources": {}}
    return manifest


def webhooks_answer():
    """Return whether the API server gets an answer for each kind that the tests create, if only a refusal."""
    pod = {"restartPolicy": "Never", "containers": [{"name": "pytorch", "image": "a"}]}
    job = {"template": {"spec": pod}}
    specs = {
        ("v1", "Pod"): pod,
        ("kubeflow.org/v1", "PyTorchJob"): {"pytorchReplicaSpecs": {"Master": job}},
        ("trainer.kubeflow.org/v1alpha1", "TrainJob"): {"runtimeRef": {"name": "a"}},
        ("jobset.x-k8s.io/v1alpha2", "JobSet"): {
            "replicatedJobs": [{"name": "a", "template": {"spec": job}}]
        },
    }
    items = [
        {"apiVersion": version, "kind": kind, "metadata": {"name": "knock"}, "spec": spec}
        for (version, kind), spec in specs.items()
    ]
    command = ["kubectl", "create", "--dry-run=server", "-f", "-"]
    done = subprocess.run(command, input="\n".join(map(json.dumps, items)), capture_output=True, text=True)
    return "failed calling webhook" not in done.stderr


def install(folder):
    found = (yaml.load_all(path.read_text(), yaml.CSafeLoader) for path in sorted(folder.glob("*.yaml")))
    manifests = [fit_to_the_test_cluster(each) for some in found for each in some if each]

    def apply(items):
        kubectl(
            "apply", "--server-side", "-f", "-", manifest={"apiVersion": "v1", "kind": "List", "items": items}
        )

    # Webhooks go last, since Kueue's would refuse the other controllers' pods until it runs itself.
    hooks = [each for each in manifests if each["kind"].endswith("WebhookConfiguration")]
    apply(
        sorted(
            (each for each in manifests if each not in hooks), key=lambda each: each["kind"] != "Namespace"
        )
    )
    count = sum(each["spec"].get("replicas", 1) for each in manifests if each["kind"] == "Deployment")
    wait_until(lambda: len(kubectl("get", "pods", "-A", "-o", "name").split()) >= count, pause=1)
    apply(hooks)
    kubectl("wait", "deployments", "--all", "-A", "--for=condition=Available", "--timeout=5m")
    wait_until(webhooks_answer, pause=2)


if __name__ == "__main__":
    install(Path(os.environ["RLK_TEST_CONTROLLERS"]))
