"""Preflight against nodes, classes and claims that the one-node cluster cannot have."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.cluster.planning import plan
from trainer.cluster import preflight, storage
from trainer.cluster.kube import agent, volume
from trainer.errors import InputError
from trainer.spec.cluster import ClusterSettings

DEFAULT = {"storageclass.kubernetes.io/is-default-class": "true"}
ZONE = "topology.kubernetes.io/zone"


def cluster_with(**by_kind):
    def find(kind, *_):
        return by_kind.get(kind)

    def get(kind, name):
        return next((each for each in find(kind) or () if each["metadata"]["name"] == name), None)

    return SimpleNamespace(
        find=lambda kind, *_: find(kind) or [], find_if_allowed=find, get=get, namespace="a"
    )


def node(name="a", gpus=8, cpu="207500m", memory="1800Gi", **metadata):
    room = {"nvidia.com/gpu": str(gpus), "cpu": cpu, "memory": memory}
    return {"metadata": {"name": name, **metadata}, "status": {"allocatable": room}}


def claim(name, mode, phase="Bound", **metadata):
    return {
        "metadata": {"name": name, **metadata},
        "spec": {"accessModes": [mode]},
        "status": {"phase": phase},
    }


def storage_class(name, driver, **annotations):
    return {"metadata": {"name": name, "annotations": annotations}, "provisioner": driver}


@pytest.mark.parametrize(
    ("found", "warning"),
    [
        ([node(labels={"nvidia.com/cuda.driver-version.major": "580"})], None),
        ([node(labels={"nvidia.com/cuda.driver.major": "570"})], "driver 580 or later; the node a has 570"),
        ([node(annotations={"cloud.google.com/cuda.driver-version.major": "535"})], "the node a has 535"),
        (
            [node(cpu="15900m"), node("b", gpus=0)],
            "requests 24 CPUs, and no node that could take it has more than 15.9",
        ),
        (
            [node(memory="61440Mi")],
            "requests 64 GiB of memory, and no node that could take it has more than 60.0",
        ),
        ([node(memory="60Gi"), node("b")], None),
    ],
)
def test_an_old_driver_and_a_request_that_no_node_holds_are_one_line_each(project, found, warning):
    said = []
    preflight.check_nodes(cluster_with(Node=found), plan(), said.append)
    lines = [line for line in said if "driver" in line or "requests" in line]
    assert [warning in line for line in lines] == ([True] if warning else [])


def test_several_nodes_cannot_share_a_disk_of_the_default_class(project):
    classes = [
        storage_class("standard-rwo", "pd.csi.storage.gke.io", **DEFAULT),
        storage_class("standard-rwx", "filestore.csi.storage.gke.io"),
    ]
    gke, said = cluster_with(StorageClass=classes), []
    with pytest.raises(InputError, match=r"'standard-rwo' makes disks .* perhaps standard-rwx\.$"):
        storage.check(gke, plan(gpus=16), said.append)
    storage.check(gke, plan(gpus=8), said.append)
    storage.check(gke, plan("cluster.volume.storage_class=standard-rwx", gpus=16), said.append)
    assert said == []
    eks = cluster_with(StorageClass=[storage_class("gp2", "kubernetes.io/aws-ebs")])
    storage.check(eks, plan(gpus=8), said.append)
    assert "no default storage class" in said[0]


def test_the_group_is_set_on_a_disk_and_not_on_what_others_share():
    settings = ClusterSettings(volume={"claim": "a"})
    assert volume.with_fs_group(settings, claim("a", "ReadWriteOnce")).volume.fs_group is True
    assert volume.with_fs_group(settings, claim("a", "ReadWriteMany")).volume.fs_group is False
    api, said = cluster_with(PersistentVolumeClaim=[claim("data", "ReadWriteMany")]), []
    for read_only in (True, False):
        extra = {"name": "a", "persistentVolumeClaim": {"claimName": "data", "readOnly": read_only}}
        storage.warn_of_fs_group(api, ClusterSettings(extra_volumes=[extra]), said.append)
        assert len(said) == (not read_only)


def unsupported(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize(
    ("patch", "failed"),
    [
        (None, ""),
        ((Path, "rename", unsupported), "rename a folder (Function not implemented)"),  # as Mountpoint does
        ((os, "utime", lambda *_: None), "keep a folder's time"),  # as gcsfuse does
    ],
)
def test_the_probe_finds_what_a_bucket_cannot_do_and_leaves_nothing(
    tmp_path, monkeypatch, capsys, patch, failed
):
    if patch:
        monkeypatch.setattr(*patch)
    agent.probe(tmp_path / "runs")
    assert (capsys.readouterr().out, list(tmp_path.iterdir())) == (failed, [])


def placed(phase, found, **settings):
    api = cluster_with(PersistentVolumeClaim=[claim("a-data", "ReadWriteOnce", phase)], Node=found)
    said = []
    spec = volume.pod_manifest(api, "a", ClusterSettings(**settings), said.append, for_gpus=True)["spec"]
    return spec.get("nodeSelector"), spec.get("affinity", {}).get("nodeAffinity"), said


def test_a_new_disk_is_made_where_the_gpus_are_and_an_old_one_needs_no_gpu_node():
    found = [node(labels={ZONE: "b"}), node(gpus=0, labels={ZONE: "c"})]
    in_zone = {
        "nodeSelectorTerms": [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["b"]}]}]
    }
    assert placed("Pending", found) == (None, {"requiredDuringSchedulingIgnoredDuringExecution": in_zone}, [])
    assert placed("Pending", None, node_selector={"pool": "gpu"}) == ({"pool": "gpu"}, None, [])
    assert "set node_selector" in placed("Pending", None)[2][0]
    selector, affinity, _ = placed(
        "Bound", found, node_selector={"pool": "gpu", "kubernetes.io/arch": "arm64"}
    )
    assert selector == {"kubernetes.io/arch": "arm64"}
    assert list(affinity) == ["preferredDuringSchedulingIgnoredDuringExecution"]
