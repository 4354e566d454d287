"""What Kubernetes does with a run's pods and volumes. The pods here run short scripts, and start no torch."""

import json
import shutil
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.cluster.harness import IDLE, IMAGE, Namespace, kubectl, running, until_running, until_status
from tests.cluster.stand_ins.controller import now
from tests.support import denials
from tests.support.running import wait_until
from trainer import assets
from trainer.cluster.kube import crashes

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

RESTRICTED = {"runAsNonRoot": True, "allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
BACKENDS = ("job", "pytorchjob", "trainjob")


def variables(pod):
    return {entry["name"]: entry.get("value") for entry in pod["spec"]["containers"][0]["env"]}


def test_status_names_a_dead_node_and_cancel_and_resume_go_on_without_it(namespace_for, job):
    """The node is an object with no kubelet. It dies when the test stops sending its heartbeat."""
    namespaces = [namespace_for(name) for name in BACKENDS]
    admin, node = namespaces[0].admin, f"doomed-{namespaces[0].name}"

    def heartbeat():
        condition = {"type": "Ready", "status": "True", "lastHeartbeatTime": now()}
        patch = json.dumps({"status": {"conditions": [condition]}})
        kubectl("patch", "node", node, "--subresource=status", "-p", patch)

    room = {"cpu": "8", "memory": "64Gi", "pods": "8"}
    manifest = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": node, "labels": {"doomed": "yes"}},
        "spec": {"taints": [{"key": "doomed", "effect": "NoSchedule"}]},
        "status": {
            "capacity": room,
            "allocatable": room,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }
    prefer = {"weight": 100, "preference": {"matchExpressions": [{"key": "doomed", "operator": "Exists"}]}}
    settings = {
        "grace_seconds": 15,
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [prefer]}},
        "tolerations": [
            {"key": "doomed", "operator": "Exists"},
            {
                "key": "node.kubernetes.io/unreachable",
                "operator": "Exists",
                "effect": "NoExecute",
                "tolerationSeconds": 0,
            },
        ],
    }
    Path("rlk.yaml").write_text(json.dumps(settings))
    submit = ["submit", job, "--gpus=0", "--name=stranded", "--set=cluster.grace_seconds=15", IDLE]
    for namespace in namespaces:  # so that no pod has to try out the claim once the node exists
        namespace.rlk(*submit)
        namespace.rlk("cancel", "stranded")
    admin.create(manifest)
    try:
        wait_until(lambda: len(admin.get("Node", node)["spec"]["taints"]) == 1, pause=0.5)
        for namespace in namespaces:
            heartbeat()
            namespace.rlk(*submit)
            (pod,) = wait_until(
                lambda n=namespace: [p for p in n.pods("stranded") if "nodeName" in p["spec"]], pause=0.3
            )
            assert pod["spec"]["nodeName"] == node
            ready = [{"type": kind, "status": "True"} for kind in ("Ready", "ContainersReady")]
            patch = json.dumps({"status": {"phase": "Running", "conditions": ready}})
            namespace.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", patch)

        for namespace in namespaces:
            line = until_status(namespace, "stranded", f"is stuck Terminating on the node {node}")
            assert "`rlk cancel stranded` and then `rlk resume stranded`" in line
            assert len(namespace.pods("stranded")) == 1  # nothing replaces it
            assert f"its node {node} does not answer" in namespace.rlk("cancel", "stranded").stderr
            namespace.rlk("resume", "stranded")
            assert until_running(namespace, "stranded")[0]["spec"]["nodeName"] == "node"
            namespace.rlk("delete", "stranded")
    finally:
        admin.delete(manifest)


def test_the_image_compiles_a_kernel_and_confines_a_program_as_the_pods_user_under_a_read_only_root(
    strict, job
):
    """The test image's torch is a CPU build, which brings no Triton, so this environment's is mounted."""
    triton = Path(find_spec("triton").origin).parent
    strict.add_claim("triton", "ReadOnlyMany", lambda _: {"hostPath": {"path": str(triton)}})
    shutil.copy(Path(__file__).with_name("in_the_image.py"), strict.data)
    shutil.copy(denials.__file__, strict.data)
    pod = running(
        "python /data/denials.py && PYTHONPATH=/mnt TRITON_BACKENDS_IN_TREE=1 python /data/in_the_image.py",
        container={
            "volumeMounts": [
                {"name": "triton", "mountPath": "/mnt/triton"},
                {"name": "driver", "mountPath": "/usr/local/nvidia/lib64"},
            ]
        },
        volumes=[
            {"name": "triton", "persistentVolumeClaim": {"claimName": "triton", "readOnly": True}},
            {"name": "driver", "emptyDir": {}},
        ],
    )
    done = strict.rlk("submit", job, "--gpus=0", "--backend=job", "--name=kernel", pod, "--follow")
    assert "the sandbox denied user 1000 all" in done.stdout and "the image has it all" in done.stdout


def test_pods_with_a_sidecar_and_no_set_user_find_each_other_and_finish(backend, job):
    script = (
        "until [ -f /tmp/from-sidecar ] && getent hosts $PET_MASTER_ADDR; do sleep 1; done; "
        "id -u > /data/side-$PET_NODE_RANK; until [ -s /data/side-0 -a -s /data/side-1 ]; do sleep 1; done"
    )
    sidecar = {
        "name": "proxy",
        "image": IMAGE,
        "command": ["sh", "-c", "touch /tmp/from-sidecar; trap exit TERM; sleep 3600 & wait"],
        "securityContext": RESTRICTED,
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
    }
    pod = running(script, containers=[sidecar])
    done = backend.rlk(
        "submit", job, "--gpus=0", "--nodes=2", "--name=side", "--set=cluster.user=null", pod, "--wait"
    )
    assert "side: succeeded" in done.stdout
    assert [(backend.data / f"side-{node}").read_text() for node in (0, 1)] == ["1000\n"] * 2
    assert "side" in [run["name"] for run in json.loads(backend.rlk("list", "--json").stdout)]
    backend.rlk("delete", "side")
    wait_until(
        lambda: backend.objects("side") == [] and backend.admin.get("Service", "side") is None, pause=0.5
    )


def test_ipc_lock_reaches_root_alone_and_submit_says_so(cluster, job):
    lax = Namespace("lax", "privileged").using("job")
    container = {"securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}
    root = {"runAsUser": 0, "runAsNonRoot": False}
    for name, context, effective in (("user", {}, 0), ("root", root, 1 << 14)):
        pod = running("grep CapEff /proc/self/status", container, securityContext=context)
        done = lax.rlk("submit", job, "--gpus=0", f"--name={name}", pod, "--follow")
        assert f"{effective:016x}" in done.stdout
        assert ("IPC_LOCK has no effect" in done.stderr) == (name == "user")


def test_a_shared_claim_keeps_its_files_group_and_is_tried_before_the_first_run(strict, job):
    """The kubelet applies fsGroup to a `local` volume, as it does under a driver with the policy File."""
    on_the_node = {
        "matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node"]}]
    }
    affinity = {"required": {"nodeSelectorTerms": [on_the_node]}}
    folder = strict.add_claim(
        "team", "ReadWriteMany", lambda folder: {"local": {"path": str(folder)}, "nodeAffinity": affinity}
    )
    folder.chmod(0o755)
    (theirs := folder / "theirs").touch(0o600)
    submit = ["submit", job, "--gpus=0", "--backend=job", "--name=team", "--set=cluster.volume.claim=team"]
    refused = strict.rlk(*submit, code=2).stderr
    assert "user (1000) cannot write (Permission denied) on the claim 'team'" in refused
    assert "cannot write" in strict.rlk("doctor", code=1, RLK_VOLUME_CLAIM="team").stdout
    assert (theirs.stat().st_gid, theirs.stat().st_mode & 0o777) == (0, 0o600)
    wait_until(lambda: strict.objects("team") + strict.objects("doctor") == [], pause=0.5)

    strict.rlk(*submit, "--set=cluster.volume.fs_group=true", running("touch /data/ours"), "--wait")
    assert (theirs.stat().st_gid, sorted(path.name for path in folder.iterdir())) == (
        1000,
        ["ours", "theirs"],
    )


def test_a_bucket_and_a_class_of_disks_are_refused(cluster, job):
    cloud = Namespace("cloud", "restricted").using("job")
    cloud.add_claim(
        "bucket", "ReadWriteMany", lambda _: {"csi": {"driver": "s3.csi.aws.com", "volumeHandle": "a"}}
    )
    refused = cloud.rlk(
        "submit", job, "--gpus=0", "--set=cluster.volume.claim=bucket", code=2, **cloud.as_admin
    )
    assert "the claim 'bucket' is a bucket (s3.csi.aws.com)" in refused.stderr

    disks = {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "provisioner": "pd.csi.storage.gke.io",
    }
    cloud.admin.create(disks | {"metadata": {"name": cloud.name}})
    submit = ["submit", job, "--gpus=0", "--nodes=2", "--name=two", "--set=cluster.volume.claim=null"]
    refused = cloud.rlk(*submit, code=2, RLK_VOLUME_STORAGE_CLASS=cloud.name, **cloud.as_admin)
    assert "makes disks (pd.csi.storage.gke.io), which cannot be ReadWriteMany" in refused.stderr
    # A login that may not list classes is warned, and later reads why the claim is not bound.
    assert "on GKE, EKS and AKS cannot give it" in cloud.rlk(*submit).stderr
    until_status(cloud, "two", "The claim two-data: no persistent volumes available")
    cloud.rlk("delete", "two", "--data")


def test_status_names_a_container_that_cannot_start(backend, job):
    absent = '--set=cluster.pod={containers: [{name: trainer, command: ["/absent"]}]}'
    backend.rlk("submit", job, "--gpus=0", "--name=stillborn", absent)
    line = until_status(backend, "stillborn", "ended with exit code 128", "/absent")
    assert ("is replaced without limit" in line) == (backend.backend == "pytorchjob")
    backend.rlk("delete", "stillborn")


def test_a_kill_that_the_supervisor_never_sees_counts_towards_the_jobs_limit(strict, job):
    strict.rlk("submit", job, "--gpus=0", "--backend=job", "--name=killed", running("exit 137"))
    wait_until(lambda: strict.admin.get("Job", "killed")["status"].get("failed"), pause=0.5)
    until_status(strict, "killed", "ended with exit code 137")
    strict.kubectl("patch", "job", "killed", "-p", '{"spec": {"backoffLimit": 0}}')  # as if it were used up
    assert "ended with exit code 137" in strict.rlk("wait", "killed", code=1).stdout


def test_a_preemption_keeps_the_submission_and_a_resume_makes_a_new_one(kubeflow, job):
    def suspend(value):
        patch = json.dumps({"spec": {"runPolicy": {"suspend": value}}})
        kubeflow.kubectl("patch", "pytorchjob", "turns", "--type=merge", "-p", patch)

    def conditions():
        status = kubeflow.admin.get("PyTorchJob", "turns")["status"]
        return {entry["type"] for entry in status["conditions"] if entry["status"] == "True"}

    kubeflow.rlk("submit", job, "--gpus=0", "--name=turns", "--set=cluster.time_limit_hours=2", IDLE)
    first = variables(*until_running(kubeflow, "turns"))
    assert first["RLK_TIME_LIMIT_SECONDS"] == "7200"
    suspend(True)
    wait_until(lambda: not kubeflow.pods("turns") and conditions() == {"Created", "Suspended"}, pause=0.5)
    assert kubeflow.admin.get("Service", "turns-master-0") is None
    assert kubeflow.status("turns")["status"] == "queued"
    suspend(False)
    assert variables(*until_running(kubeflow, "turns")) == first
    wait_until(lambda: conditions() == {"Created", "Running"}, pause=0.5)
    kubeflow.rlk("cancel", "turns")
    kubeflow.rlk("resume", "turns")
    assert variables(*until_running(kubeflow, "turns"))["RLK_SUBMISSION"] != first["RLK_SUBMISSION"]
    kubeflow.rlk("delete", "turns")


def test_a_trainjob_names_its_time_limit_which_only_its_job_knows(trainer_v2, job):
    limited = ["--backend=trainjob", "--name=late", "--set=cluster.time_limit_hours=0.0005", IDLE, "--wait"]
    assert "reached its time limit" in trainer_v2.rlk("submit", job, "--gpus=0", *limited, code=1).stdout


def test_a_runtime_that_was_left_behind_is_replaced_and_a_dry_run_needs_none(trainer_v2, job):
    submit = ["submit", job, "--gpus=0", "--backend=trainjob", "--name=again"]
    assert "would create TrainJob again" in trainer_v2.rlk(*submit, "--dry-run").stdout
    assert trainer_v2.objects("again") == []
    trainer_v2.rlk(*submit, IDLE)
    trainer_v2.kubectl("delete", "trainjob", "again", "--cascade=foreground")
    wait_until(lambda: not trainer_v2.live_pods("again"), pause=0.5)  # they may outlast their TrainJob
    old = trainer_v2.admin.get("TrainingRuntime", "again")["metadata"]["uid"]
    trainer_v2.rlk(*submit, IDLE)
    assert trainer_v2.admin.get("TrainingRuntime", "again")["metadata"]["uid"] != old
    trainer_v2.rlk("delete", "again")


def test_helm_and_kubectl_create_a_trainjob_after_its_runtime(trainer_v2, job):
    """Neither tries again, so here the webhook's cache is never late."""
    values = f"backend=trainjob,image={IMAGE},volume.claim=runs,nodeSelector.pool=absent"
    rendered = trainer_v2.rlk("render", job, "--gpus=0", "--backend=trainjob", "--name=applied", IDLE).stdout
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.cluster.stand_ins.trainer_v2.CACHE_SECONDS", 0)
        subprocess.run(
            ["helm", "install", "plain", assets.CHART, "-n", trainer_v2.name, "--set", values], check=True
        )
        subprocess.run(
            ["kubectl", "create", "-f", "-"], input=rendered, text=True, env=trainer_v2.env, check=True
        )
    until_status(trainer_v2, "plain", "unschedulable")
    until_running(trainer_v2, "applied")
    for name in ("plain", "applied"):
        trainer_v2.rlk("delete", name)


def test_a_pod_that_its_node_rejects_is_explained_and_wait_ends_the_loop(kubeflow, strict, job, monkeypatch):
    monkeypatch.setattr(crashes, "LOOP_SECONDS", 0)
    greedy = running("true", {"resources": {"requests": {"cpu": "6400"}}}, nodeName="node")
    for namespace in (strict.using("job"), kubeflow):
        namespace.rlk("submit", job, "--gpus=0", "--name=rejected", greedy)
        until_status(namespace, "rejected", "was rejected by its node (OutOfcpu)", "requested: 6400000")
    strict.rlk("delete", "rejected")
    until_status(kubeflow, "rejected", "it loops", "waiting will not help")
    failed = kubeflow.rlk("wait", "rejected", code=1).stdout
    assert "failed: " in failed and "OutOfcpu" in failed and "so rlk stopped the run" in failed
    assert kubeflow.admin.get("PyTorchJob", "rejected") is None and kubeflow.pods("rejected") == []


def test_a_failing_init_container_is_named_and_quoted_and_ends_the_run(kubeflow, strict, job, monkeypatch):
    monkeypatch.setattr(crashes, "LOOP_SECONDS", 0)
    monkeypatch.setattr(crashes, "LIMIT", 2)
    stage = {"name": "stage-data", "image": IMAGE, "securityContext": RESTRICTED}
    pod = running("true", initContainers=[stage | {"command": ["sh", "-c", "echo no such bucket; exit 1"]}])
    submit = ["submit", job, "--gpus=0", "--name=staged", pod]
    strict.rlk(*submit, "--backend=job")
    strict.kubectl("patch", "job", "staged", "-p", '{"spec": {"backoffLimit": 0}}')  # as if it were used up
    for failed in (kubeflow.rlk(*submit, "--follow", code=1), strict.rlk("wait", "staged", code=1)):
        assert "failed: the init container stage-data of staged-" in failed.stdout
        assert "ended with exit code 1; it printed: no such bucket" in failed.stdout
    assert kubeflow.pods("staged") == []
    again = strict.rlk(*submit, "--backend=job", code=1)
    assert "staged: failed" in again.stderr and "`rlk resume staged`" in again.stderr


def test_evictions_are_no_loop_and_cancel_does_not_wait_for_an_init_container(kubeflow, job, monkeypatch):
    monkeypatch.setattr(crashes, "LOOP_SECONDS", 0)
    monkeypatch.setattr(crashes, "LIMIT", 1)
    deaf = {"name": "deaf", "image": IMAGE, "command": ["sleep", "3600"]}  # as process 1, it ignores SIGTERM
    kubeflow.rlk("submit", job, "--gpus=0", "--name=slow", running("true", initContainers=[deaf]))
    until_status(kubeflow, "slow", "runs its init container deaf")
    (first,) = kubeflow.pods("slow")
    kubeflow.kubectl("delete", "pod", "slow-master-0", "--grace-period=1", "--wait=false")
    wait_until(
        lambda: [p for p in kubeflow.pods("slow") if p["metadata"]["uid"] != first["metadata"]["uid"]],
        pause=0.5,
    )
    until_status(kubeflow, "slow", "runs its init container deaf")
    started = time.monotonic()
    kubeflow.rlk("cancel", "slow")
    assert time.monotonic() - started < 40  # the grace period is 60 s


def test_a_cancelled_trainjob_is_stopping_and_gets_no_second_jobset(trainer_v2, job):
    saving = running("trap 'until [ -f /data/once ]; do sleep 0.2; done; exit 143' TERM; sleep 3600 & wait")
    trainer_v2.rlk("submit", job, "--gpus=0", "--backend=trainjob", "--name=once", saving)
    until_running(trainer_v2, "once")
    watch = [
        "get",
        "jobsets",
        "--watch",
        "--field-selector=metadata.name=once",
        '-o=jsonpath={.metadata.uid}{"\\n"}',
    ]
    with subprocess.Popen(
        ["kubectl", "-n", trainer_v2.name, *watch], stdout=subprocess.PIPE, text=True
    ) as watcher:
        try:
            first = watcher.stdout.readline()
            cancel = trainer_v2.start("cancel", "once")
            until_status(trainer_v2, "once", "stopping: the pods are saving")
            (trainer_v2.data / "once").touch()
            assert "waiting up to 60 s for the pods" in cancel.communicate()[1]
            assert trainer_v2.status("once")["status"] == "stopped"
        finally:
            watcher.terminate()
        assert set(watcher.stdout) == {first}


@pytest.mark.parametrize("name", ["pytorchjob", "trainjob"])
def test_two_runs_on_the_hosts_network_share_a_node(privileged, job, name):
    pod = running("trap 'exit 143' TERM; sleep 3600 & wait", hostNetwork=True)
    runs = [f"{name}-{letter}" for letter in "ab"]
    for run in runs:
        privileged.rlk("submit", job, "--gpus=0", f"--backend={name}", f"--name={run}", pod)
    first, second = (variables(*until_running(privileged, run)) for run in runs)
    assert first["PET_MASTER_PORT"] != second["PET_MASTER_PORT"]
