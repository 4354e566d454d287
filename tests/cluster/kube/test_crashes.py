"""Telling a loop of dead pods from evictions, by events in the kubelet's form."""

from datetime import UTC, datetime
from types import SimpleNamespace
from unittest import mock

import pytest

from trainer.cluster import status
from trainer.cluster.kube import crashes, pods

INIT, TRAINER = "spec.initContainers{stage}", "spec.containers{pytorch}"
REJECTED = [("UnexpectedAdmissionError", None)]
INIT_FAILED = [("Created", INIT), ("Started", INIT)]
NOT_STARTED = [("Created", TRAINER), ("Failed", TRAINER)]
RAN = [*INIT_FAILED, ("Created", TRAINER), ("Started", TRAINER)]
EVICTED = [*RAN, ("Killing", TRAINER)]


def stamp(second):
    return datetime.fromtimestamp(second, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def crash_after(lives, *, seconds_each=15, created=0, exit_code=None):
    def event(second, reason, message, **about):
        metadata = {"name": f"{len(found):04}", "creationTimestamp": stamp(second)}
        told = {"reason": reason, "message": message, "lastTimestamp": stamp(second)}
        found.append({"metadata": metadata, "involvedObject": about} | told)

    found = []
    for number, life in enumerate(lives, 1):
        for reason, path in life:
            about = {"name": "a-master-0", "uid": number} | ({"fieldPath": path} if path else {})
            event(number * seconds_each, reason, "why", **about)
    if exit_code:
        event(1, "ExitedWithCode", f"Pod: team.a-master-0 exited with code {exit_code}")
    workload = {
        "kind": "PyTorchJob",
        "metadata": {"name": "a", "uid": "0", "creationTimestamp": stamp(created)},
        "spec": {"pytorchReplicaSpecs": {"Master": {"replicas": 1}}},
    }
    return crashes.latest(SimpleNamespace(find_if_allowed=lambda *_, **__: found), workload, [])


@pytest.mark.parametrize(
    ("life", "exit_code", "cause"),
    [
        (REJECTED, None, "a-master-0 was rejected by its node (UnexpectedAdmissionError): why"),
        (INIT_FAILED, None, "the init container stage of a-master-0 failed"),
        (NOT_STARTED, None, "a-master-0 ended with exit code 128: why"),
        (RAN, 137, "a-master-0 ended with exit code 137"),
    ],
)
def test_the_seventh_death_in_a_row_is_a_loop(life, exit_code, cause):
    assert not crash_after([life] * 6, exit_code=exit_code).is_a_loop
    crash = crash_after([life] * 7, exit_code=exit_code)
    assert crash.is_a_loop and crash.cause.startswith(cause)


@pytest.mark.parametrize(
    "life",
    [
        EVICTED,
        [*INIT_FAILED, ("Killing", INIT)],
        [*INIT_FAILED, ("Preempted", None)],
        [*INIT_FAILED, ("Pulling", TRAINER), ("Failed", TRAINER)],
        [("Created", "spec.initContainers{init-pytorch}"), ("Started", "spec.initContainers{init-pytorch}")],
        [("Evicted", None)],
        [("FailedScheduling", None)],
    ],
)
def test_pods_that_were_told_to_leave_or_waited_for_node_0_never_count(life):
    assert crash_after([life] * 20, exit_code=137) is None


def test_a_short_burst_a_recovery_an_earlier_submit_and_late_kills_are_no_loop():
    assert not crash_after([REJECTED] * 20, seconds_each=1).is_a_loop
    assert not crash_after([*[REJECTED] * 6, EVICTED, *[REJECTED] * 6]).is_a_loop
    assert crash_after([REJECTED] * 7, created=1000) is None
    assert not crash_after([RAN] * 9, seconds_each=600, exit_code=137).is_a_loop


@pytest.mark.parametrize(("counts", "is_stopped"), [([7] * 100, False), ([7, 7, 8], True)])
def test_a_loop_is_ended_only_once_another_pod_is_seen_to_die(monkeypatch, counts, is_stopped):
    monkeypatch.setattr(status, "time", mock.Mock(**{"monotonic.side_effect": range(100)}))
    seen = [crashes.Crash("it died", is_a_loop=True, count=count) for count in counts]
    monkeypatch.setattr(crashes, "latest", mock.Mock(side_effect=seen))
    run = mock.Mock()
    assert bool(status._end_the_loop(run)) == run.cancel.called == is_stopped


def test_a_users_error_is_final_and_is_not_shown_as_json():
    state = {"terminated": {"exitCode": 1, "message": '{"status": "failed", "error": "rank 0: KeyError"}'}}
    pod = {"metadata": {"name": "a-0"}, "status": {"containerStatuses": [{"state": state}]}}
    assert pods.fails_its_run(pod)
    assert pods.ending(pod) == "a-0 ended with exit code 1: rank 0: KeyError"
    pod["status"]["conditions"] = [{"type": "DisruptionTarget", "status": "True"}]
    assert not pods.fails_its_run(pod) and not pods.has_died(pod)
