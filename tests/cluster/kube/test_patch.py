"""The setting `pod`, merged into the pods of every back end."""

from pathlib import Path

import pytest

from tests.cluster.planning import render
from trainer.cluster import backends, settings
from trainer.cluster.kube.helm import trainer_pod
from trainer.errors import InputError

POD = """
pod:
  runtimeClassName: nvidia
  hostNetwork: true
  enableServiceLinks: null
  securityContext: {supplementalGroups: [1000660000]}
  volumes: [{name: tmp, hostPath: {path: /scratch}}, {name: more, emptyDir: {}}]
  initContainers: [{name: first, image: a}]
  containers:
    - {name: proxy, image: b}
    - name: trainer
      securityContext: {capabilities: {add: [IPC_LOCK]}}
      resources: {limits: {cpu: 30}}
      volumeMounts: [{name: more, mountPath: /more}]
      env:
        - {name: HOME, valueFrom: {secretKeyRef: {name: a, key: b}}}
        - {name: NCCL_IB_DISABLE, value: 0}
        - {name: WORD, value: "on"}
"""


@pytest.mark.parametrize("backend", backends.BY_KIND.values(), ids=lambda backend: backend.name)
def test_pod_is_merged_by_name_and_a_sidecar_ends_with_the_trainer(project, backend):
    on_the_host = "cluster.pod.hostNetwork=true"  # which also gives the run a port of its own
    before = backend.pod_template(render(f"cluster.backend={backend.name}", on_the_host))["spec"]
    Path("rlk.yaml").write_text(POD)
    spec = backend.pod_template(render(f"cluster.backend={backend.name}"))["spec"]
    assert (spec["runtimeClassName"], spec["dnsPolicy"]) == ("nvidia", "ClusterFirstWithHostNet")
    assert before.keys() - spec.keys() == {"enableServiceLinks"}
    assert spec["securityContext"] == before["securityContext"] | {"supplementalGroups": [1000660000]}
    assert spec["volumes"][1:] == [
        *before["volumes"][1:3],
        {"name": "tmp", "hostPath": {"path": "/scratch"}},
        {"name": "more", "emptyDir": {}},
    ]
    assert spec["initContainers"] == [
        {"name": "first", "image": "a"},
        {"name": "proxy", "image": "b", "restartPolicy": "Always"},
    ]
    (container,), (plain,) = spec["containers"], before["containers"]
    assert (container["name"], container["command"]) == (backend.container, plain["command"])
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 8, "cpu": 30}
    assert container["volumeMounts"] == [*plain["volumeMounts"], {"name": "more", "mountPath": "/more"}]
    assert [entry for entry in container["env"] if entry not in plain["env"]] == [
        {"name": "HOME", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}},
        {"name": "NCCL_IB_DISABLE", "value": "0"},
        {"name": "WORD", "value": "on"},
        {"name": "RLK_SECRET_VARIABLES", "value": "HOME"},
    ]
    assert len(container["env"]) == len(plain["env"]) + 3


@pytest.mark.parametrize(
    ("pod", "cause"),
    [
        (
            "{containers: [{name: a, env: [{name: HF_TOKEN, value: hunter2}]}]}",
            "HF_TOKEN looks like a secret",
        ),
        (
            "{initContainers: [{name: a, env: [{name: A, value: 'ftp://a:hunter2@b'}]}]}",
            "A looks like a secret",
        ),
        ("{containers: [{image: a}]}", "containers should be a list whose entries each have a name"),
        ("{containers: [{name: a, env: {A: b}}]}", "env should be a list"),
        ("{spec: {hostNetwork: true}}", "spec cannot be set here; `pod` is the spec itself"),
        ("{terminationGracePeriodSeconds: 5}", "terminationGracePeriodSeconds cannot .* grace_seconds"),
    ],
)
def test_a_pod_that_holds_a_secret_or_cannot_be_merged_is_refused(project, pod, cause):
    Path("rlk.yaml").write_text(f"image: x\npod: {pod}\n")
    with pytest.raises(InputError, match=rf"rlk\.yaml:2: pod: {cause}") as refusal:
        settings.load()
    assert "hunter2" not in str(refusal.value)


def test_a_secret_that_is_taken_whole_is_set_again_under_a_prefix_that_masks_it():
    sources = [{"secretRef": {"name": "keys"}, "prefix": "MY_"}, {"configMapRef": {"name": "plain"}}]
    spec = {"containers": [{"name": "pytorch", "env": []}]}
    merged = trainer_pod(spec, {"containers": [{"name": "trainer", "envFrom": sources}]})
    copy = {"secretRef": {"name": "keys"}, "prefix": "RLK_FROM_SECRET_"}
    assert merged["containers"][0]["envFrom"] == [*sources, copy]
