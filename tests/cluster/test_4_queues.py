"""Runs under Kueue. Their pods run short scripts, and their quotas are of CPUs, of which a pod takes 100m."""

import json
import signal

import pytest

from tests.cluster.harness import (
    IDLE,
    kubectl,
    running,
    until_running,
    until_status,
    without_real_controllers,
)
from tests.support.running import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

ROOM_FOR_ONE = {"cpu": "150m", "memory": "64Gi"}


def test_a_queue_that_kueue_would_ignore_is_never_skipped(queued, job):
    queued.add_queue("team", ROOM_FOR_ONE)
    submit = ["submit", job, "--gpus=0", "--set=cluster.queue=team", IDLE]
    refused = queued.rlk(*submit, "--backend=pytorchjob", code=2).stderr
    assert "Kueue is not set up to manage a PyTorchJob" in refused
    assert "so the run is an Indexed Job" in queued.rlk(*submit, "--name=auto").stderr
    until_running(queued, "auto")
    queued.rlk(*submit, "--name=second", "--backend=trainjob")
    until_status(queued, "second", "queued: waiting for its turn in the queue team", "unused quota for cpu")
    assert queued.status("second")["waiting_helps"] is True
    queued.rlk("delete", "auto")
    until_running(queued, "second")


@without_real_controllers
def test_a_queue_is_refused_where_kueue_is_absent(kubeflow, trainer_v2, job):
    submit = ["submit", job, "--gpus=0", "--set=cluster.queue=team", IDLE]
    assert "install Kueue, or unset `queue`" in kubeflow.rlk(*submit, code=2).stderr
    refused = trainer_v2.rlk(*submit, "--name=unmanaged", "--backend=trainjob", code=2).stderr
    assert "install Kueue, or unset `queue`" in refused
    assert trainer_v2.objects("unmanaged") == []


def test_a_run_that_will_never_be_admitted_is_told_so_or_refused(queued, job):
    queued.add_queue("team", ROOM_FOR_ONE)
    queued.add_queue("narrow", {"cpu": "1"})
    submit = ["submit", job, "--gpus=0", "--backend=job", IDLE]
    typo, large = ["--set=cluster.queue=taem"], ["--set=cluster.queue=team", "--nodes=2"]
    assert "cannot see whether the queue 'taem' exists" in queued.rlk(*submit, "--name=typo", *typo).stderr
    queued.rlk(*submit, "--name=large", *large)
    queued.rlk(*submit, "--name=narrow", "--set=cluster.queue=narrow")
    reasons = {"large": "> maximum capacity", "narrow": "resource memory unavailable"}
    for name, reason in reasons.items():
        until_status(queued, name, "queued: ", "waiting will not help", reason)
    until_status(queued, "typo", "the queue may not exist")

    queued.grant_the_optional_rights()
    for name, reason in (reasons | {"typo": "LocalQueue taem doesn't exist"}).items():
        until_status(queued, name, "queued: ", "waiting will not help", reason)
    assert "did you mean 'team'?" in queued.rlk(*submit, "--name=refused", *typo, code=2).stderr
    refused = queued.rlk(*submit, "--name=refused", *large, code=2, **queued.as_admin).stderr
    assert "would never admit 0.2 cpu, since its quota is 0.15" in refused
    assert queued.objects("refused") == []
    assert "problem there is no queue 'taem'" in queued.rlk("doctor", code=1, RLK_QUEUE="taem").stdout


def test_a_preempted_run_says_so_and_a_deactivated_one_can_be_resumed(queued, job):
    queued.add_queue("team", ROOM_FOR_ONE, preemption={"withinClusterQueue": "LowerPriority"})
    kubectl("create", "priorityclass", queued.name, "--value=10", "--preemption-policy=Never")
    submit = ["submit", job, "--gpus=0", "--backend=job", "--set=cluster.queue=team"]
    saving = running("trap 'until [ -f /data/saved ]; do sleep 0.2; done; exit 143' TERM; sleep 3600 & wait")
    queued.rlk(*submit, "--name=low", saving)
    until_running(queued, "low")
    urgent = {"priority_class": queued.name, "labels": {"kueue.x-k8s.io/max-exec-time-seconds": "3"}}
    queued.rlk(*submit, "--name=high", f"--set=cluster={json.dumps(urgent)}", IDLE)
    until_status(queued, "low", "stopping: the pods are saving and leaving; it was preempted")
    (queued.data / "saved").touch()

    until_status(queued, "high", "stopped: Kueue deactivated it", "execution time", "`rlk resume high`")
    assert "Kueue deactivated it" in queued.rlk("wait", "high", code=143).stdout
    until_running(queued, "low")
    assert not queued.admin.get("Job", "low")["status"].get("failed")  # so none of its limit is used up
    assert "created Job high" in queued.rlk("resume", "high").stdout


def test_a_default_queue_admits_a_run_as_a_whole_and_does_not_bar_the_volume(queued, job):
    queued.add_queue("default", ROOM_FOR_ONE, queueingStrategy="StrictFIFO")
    queued.add_queue("small", ROOM_FOR_ONE)
    assert "default queue 'default'" in queued.rlk("doctor").stdout
    queued.rlk("submit", job, "--gpus=0", "--name=first", IDLE)
    until_running(queued, "first")
    said = queued.rlk("submit", job, "--gpus=0", "--nodes=2", "--name=pair", IDLE).stderr
    assert "default queue 'default'" in said and "so the run is an Indexed Job" in said
    until_status(queued, "pair", "queued: ", "> maximum capacity")
    assert queued.pods("pair") == []

    # `pair` now blocks the queue for every pod behind it.
    (logs := queued.run("first").logs).mkdir(parents=True)
    (logs / "console.log").write_text("on the volume\n")
    assert queued.rlk("logs", "first", "--all").stdout == "on the volume\n"
    queued.rlk("cancel", "first")
    assert queued.rlk("logs", "first", "--all", RLK_VOLUME_QUEUE="small").stdout == "on the volume\n"
    reader = queued.start("logs", "first", "--all")
    line = reader.stderr.readline()
    assert "held by Kueue" in line and "queue default" in line and "volume.queue" in line
    reader.send_signal(signal.SIGTERM)
    reader.communicate()
    wait_until(
        lambda: not queued.admin.find("Pod", "app.kubernetes.io/component=volume"), seconds=30, pause=0.5
    )


def test_a_disk_is_read_through_kueues_gate_and_after_its_gpu_nodes_have_gone(queued, job):
    queued.add_queue("default", ROOM_FOR_ONE)
    folder = queued.add_volume("gated-data", "ReadWriteOnce") / "runs/gated/logs"
    folder.mkdir(parents=True)
    (folder / "console.log").write_text("on the disk\n")
    kubectl("label", "node", "node", f"pool={queued.name}", "--overwrite")
    settings = ["--set=cluster.volume.claim=null", f"--set=cluster.node_selector={{pool: {queued.name}}}"]
    queued.rlk("submit", job, "--gpus=0", "--backend=job", "--name=gated", *settings, IDLE)
    until_running(queued, "gated")
    assert queued.rlk("logs", "gated", "--all").stdout == "on the disk\n"
    queued.rlk("cancel", "gated")
    kubectl("label", "node", "node", "pool-")
    assert queued.rlk("logs", "gated", "--all").stdout == "on the disk\n"
