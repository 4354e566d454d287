"""A run's name, and how its GPUs are spread over nodes."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.cluster.planning import plan
from trainer.cluster.kube import helm
from trainer.cluster.plan import Topology
from trainer.cluster.run import ClusterRun
from trainer.cluster.submit import plan_again
from trainer.errors import InputError


@pytest.mark.parametrize(
    ("gpus", "nodes", "remedy"), [(12, None, "use 8 or 16"), (7, 3, "use 6 or 9"), (1, 2, "use 2$")]
)
def test_a_count_that_does_not_divide_is_refused_with_the_nearest(gpus, nodes, remedy):
    with pytest.raises(InputError, match=remedy):
        Topology.of(gpus, nodes, 8)


@pytest.mark.parametrize(
    ("name", "cause"), [("a" * 54, "at most 53"), ("My.Run", "as in 'my-run'"), ("1st", "run-1st")]
)
def test_a_bad_name_is_refused(project, name, cause):
    with pytest.raises(InputError, match=cause):
        plan(name=name)


def test_the_default_name_follows_the_jobs_content_and_not_its_place(project, tmp_path):
    name = plan(name=None).name
    assert plan(name=None, job=shutil.copytree(project, tmp_path / "moved") / "rloo.yaml").name == name
    Path("rewards.py").write_text(Path("rewards.py").read_text() + "# edited\n")
    assert plan(name=None).name != name


@pytest.mark.parametrize(("nodes", "longest"), [(10, 48), (11, 47)])
def test_a_trainjobs_name_leaves_room_for_its_pods(project, nodes, longest):
    options = {"gpus": 0, "nodes": nodes}
    assert (
        len(
            f"{plan('cluster.backend=trainjob', name='a' * longest, **options).name}-node-0-{nodes - 1}-abcde"
        )
        == 63
    )
    with pytest.raises(InputError, match=f"at most {longest}"):
        plan("cluster.backend=trainjob", name="a" * (longest + 1), **options)


def test_a_large_model_raises_the_pods_sizes_and_a_resume_keeps_them(project, tmp_path):
    sizes = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64, "vocab_size": 152064}
    Path("large").mkdir()
    Path("large/config.json").write_text(
        json.dumps(sizes | {"model_type": "qwen2", "num_attention_heads": 40})
    )
    Path("large/model.safetensors").write_bytes(bytes(1_000_000))  # too large for a ConfigMap
    made = plan("model.name=./large")
    # The export of 32 billion weights in fp32 alone is 119 GiB.
    assert made.requests["cpu"] == "24" and int(made.requests["memory"].removesuffix("Gi")) > 119
    assert plan("model.name=./large", "cluster.memory=9Gi").requests["memory"] == "9Gi"

    config = helm.manifests(made.name, made.values())[0]
    config["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    run = ClusterRun(SimpleNamespace(find=lambda *_: [config]), "test", made.settings, print)
    again = plan_again(run, tmp_path, [], None, None, None).values()
    assert all(again[key] == made.values()[key] for key in ("memory", "volume", "graceSeconds"))
    assert again["graceSeconds"] > 1000 and again["volume"]["size"] != "100Gi"


def test_a_time_limit_is_not_rounded_up_by_a_floats_error(project):
    assert plan("cluster.time_limit_hours=0.035").values()["timeLimitSeconds"] == 126
