"""What each back end reads from manifests, and how preflight chooses one. None of it needs a cluster."""

import json
from types import SimpleNamespace
from typing import get_args

import pytest
import yaml

from tests.cluster.planning import plan, render
from trainer import assets
from trainer.cluster import backends, discovery, preflight
from trainer.cluster.kube import pods
from trainer.cluster.kube.api import ApiError
from trainer.cluster.run import ClusterRun
from trainer.cluster.status import status_of
from trainer.cluster.submit import SubmitOutcome
from trainer.errors import InputError
from trainer.spec.cluster import ClusterSettings

KUBEFLOW = "training.kubeflow.org/replica-"
INDEX = "batch.kubernetes.io/job-completion-index"
CLAIM = {"metadata": {}, "spec": {"accessModes": ["ReadWriteMany"]}}


def cluster_with(*objects, has_crd=True, allows_init_containers=True):
    """An `Api` that holds `objects`, and whose login may do anything."""

    def create(pod, *, dry_run):
        assert dry_run
        if pod["kind"] != "Pod":
            return pod
        assert pod["metadata"]["generateName"] == "test-"
        if "initContainers" in pod["spec"] and not allows_init_containers:
            raise ApiError('violates PodSecurity "restricted:latest"', 403)
        return pod

    def find(kind, labels="", fields=""):
        return [each for each in objects if each["kind"] == kind]

    return SimpleNamespace(
        serves=lambda kind: has_crd,
        create=create,
        find=find,
        find_if_allowed=find,
        get=lambda kind, name: CLAIM if kind == "PersistentVolumeClaim" else None,
    )


def status_with(workload):
    run = ClusterRun(cluster_with(workload), "test", ClusterSettings(), print)
    return status_of(run, read_volume=False)


def workload_of(name):
    workload = render(f"cluster.backend={name}")[backends.named(name).kind]
    workload["metadata"]["uid"] = "1"
    return workload


def test_the_setting_the_chart_and_the_role_know_every_back_end(project):
    names = {backend.name for backend in backends.BY_KIND.values()}
    schema = json.loads((assets.CHART / "values.schema.json").read_text())
    assert set(schema["properties"]["backend"]["enum"]) == names
    assert set(get_args(ClusterSettings.model_fields["backend"].annotation)) == {"auto", *names}
    rules = yaml.safe_load(discovery.ROLE.read_text())["rules"]
    for backend in backends.BY_KIND.values():
        assert backend.api_path == f"/apis/{workload_of(backend.name)['apiVersion']}"
        assert any(backend.resource in rule["resources"] for rule in rules)


@pytest.mark.parametrize(
    ("metadata", "node"),
    [
        ({"labels": {f"{KUBEFLOW}type": "master", f"{KUBEFLOW}index": "0"}}, 0),
        ({"labels": {f"{KUBEFLOW}type": "worker", f"{KUBEFLOW}index": "0"}}, 1),
        ({"labels": {}, "annotations": {INDEX: "2"}}, 2),
        ({"labels": {}}, 0),
    ],
)
def test_a_pod_is_matched_to_its_node(metadata, node):
    assert pods.node_index({"metadata": metadata}) == node


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("PyTorchJob", "a-master-0"),
        ("Job", f"--tail=-1 -l batch.kubernetes.io/job-name=a,{INDEX}=0"),
        ("TrainJob", f"--tail=-1 -l batch.kubernetes.io/job-name=a-node-0,{INDEX}=0"),
    ],
)
def test_the_printed_kubectl_command_names_the_leader(kind, arguments):
    command = SubmitOutcome("a", kind, created=True).kubectl_logs("team", "prod")
    assert command == f"kubectl logs -f -n team --context prod {arguments}"


@pytest.mark.parametrize(
    ("name", "cause", "suspended", "success"),
    [
        ("job", "no pod exists yet", {"suspend": True}, "Complete"),
        (
            "trainjob",
            "no pod exists yet; are Kubeflow Trainer and JobSet running?",
            {"suspend": True},
            "Complete",
        ),
        (
            "pytorchjob",
            "no pod exists yet; is the Kubeflow operator running?",
            {"runPolicy": {"suspend": True}},
            "Succeeded",
        ),
    ],
)
def test_status_reads_each_kind_of_workload(project, name, cause, suspended, success):
    workload = workload_of(name)
    assert str(status_with(workload)) == f"test: pending: {cause}"
    assert status_with(workload | {"spec": suspended}).status == "queued"
    for condition, status in ((success, "succeeded"), ("Failed", "failed")):
        ended = workload | {"status": {"conditions": [{"type": condition, "status": "True"}]}}
        assert status_with(ended).status == status


@pytest.mark.parametrize(
    ("cluster", "nodes", "obstacle"),
    [
        ({}, 2, None),
        ({"has_crd": None}, 1, None),
        ({"allows_init_containers": False}, 1, None),
        ({"has_crd": False}, 1, "this cluster has no PyTorchJob CRD"),
        (
            {"allows_init_containers": False},
            2,
            "the namespace's Pod Security level refuses the init container that Kubeflow adds to workers",
        ),
    ],
)
def test_auto_falls_back_where_an_explicit_pytorchjob_is_refused(project, cluster, nodes, obstacle):
    def chosen(asked):
        said, planned = [], plan(f"cluster.backend={asked}", gpus=0, nodes=nodes)
        return preflight.check(cluster_with(**cluster), planned, said.append).settings.backend, said

    assert chosen("job") == ("job", [])
    if obstacle:
        assert chosen("auto") == ("job", [f"{obstacle}, so the run is an Indexed Job"])
        with pytest.raises(InputError, match=f"^{obstacle}; use --backend job$"):
            chosen("pytorchjob")
    else:
        assert chosen("auto") == chosen("pytorchjob") == ("pytorchjob", [])


@pytest.mark.parametrize("has_crd", [True, False])
def test_doctor_asks_for_rights_to_a_custom_resource_only_where_it_exists(has_crd):
    api = cluster_with(has_crd=has_crd)
    api.may = lambda verb, group, resource: verb != "create" or not resource.endswith("jobs")
    ((_, problem),) = discovery._examine_cluster(api, ClusterSettings())
    assert "create jobs" in problem
    assert ("create pytorchjobs" in problem) == has_crd
    assert "trainjobs" not in problem  # a Role from before that back end still passes
    ((_, problem),) = discovery._examine_cluster(api, ClusterSettings(backend="trainjob"))
    assert ("create trainjobs" in problem) == has_crd
