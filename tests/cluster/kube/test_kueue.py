"""What Kueue's objects say in the cases that its stand-in does not have."""

from types import SimpleNamespace

import pytest

from trainer.cluster.kube import kueue
from trainer.errors import InputError

JOB = {"metadata": {"uid": "1", "labels": {kueue.QUEUE_LABEL: "team"}}}
TOO_LARGE = "insufficient quota for cpu in flavor a, request (9) > maximum capacity (8)"


def hold_with(status):
    return kueue.why_held(SimpleNamespace(find_if_allowed=lambda *_: [{"spec": {}, "status": status}]), JOB)


@pytest.mark.parametrize(
    ("reason", "message", "helps"),
    [
        ("Pending", TOO_LARGE, False),
        ("Pending", f"{TOO_LARGE}, insufficient unused quota for cpu in flavor b, 1 more needed", True),
        ("Inadmissible", "LocalQueue team doesn't exist", False),
        ("Suspended", "ClusterQueue all is inactive", None),
    ],
)
def test_whether_waiting_helps_is_read_from_old_and_new_reasons(reason, message, helps):
    condition = {"type": "QuotaReserved", "status": "False", "reason": reason, "message": message}
    hold = hold_with({"conditions": [condition]})
    assert hold.waiting_helps is helps and message in hold.cause


def test_an_admission_check_that_is_pending_is_named():
    checks = [{"name": "nodes", "state": "Pending", "message": "provisioning"}]
    hold = hold_with({"conditions": [{"type": "QuotaReserved", "status": "True"}], "admissionChecks": checks})
    assert hold.cause.endswith("the admission check nodes is Pending provisioning")


@pytest.mark.parametrize(
    ("cohort", "borrowing", "fits"),
    [("", {}, False), ("all", {}, True), ("all", {"borrowingLimit": "4"}, False)],
)
def test_a_quota_includes_what_the_queue_may_borrow(cohort, borrowing, fits):
    flavor = {"resources": [{"name": "nvidia.com/gpu", "nominalQuota": "8"} | borrowing]}
    api = SimpleNamespace(
        find_if_allowed=lambda _: [{"metadata": {"name": "team"}, "spec": {"clusterQueue": "gpus"}}],
        get_if_allowed=lambda *_: {"spec": {"cohortName": cohort, "resourceGroups": [{"flavors": [flavor]}]}},
    )
    container = {"resources": {"limits": {"nvidia.com/gpu": 4}, "requests": {"memory": "1Gi"}}}
    spec = {"containers": [container], "initContainers": [container | {"restartPolicy": "Always"}, container]}
    warnings = kueue.check_queue(api, "team", kueue.requests_of(spec, 2))
    if fits:
        assert "no quota for memory" in next(warnings)
    else:
        with pytest.raises(InputError, match=r"never admit 16 nvidia\.com/gpu"):
            next(warnings)
