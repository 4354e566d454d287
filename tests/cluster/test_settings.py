"""Where cluster settings come from."""

from pathlib import Path

import pytest

from tests.support.running import load
from trainer.cluster import settings
from trainer.errors import InputError


def test_later_sources_of_settings_win(project, tmp_path, monkeypatch):
    (tmp_path / "config/rlk").mkdir(parents=True)
    (tmp_path / "config/rlk/rlk.yaml").write_text(
        "{image: a, namespace: a, queue: a, context: a, priority_class: a}"
    )
    Path("rlk.yaml").write_text("cluster: {image: b, namespace: b, queue: b, context: b}")
    monkeypatch.setenv("RLK_NAMESPACE", "123")
    monkeypatch.setenv("RLK_IMAGE", "d")
    monkeypatch.setenv("RLK_GPUS_PER_NODE", "4")
    monkeypatch.setenv("RLK_CPU", "1")
    monkeypatch.setenv("RLK_VLLM", "/opt/vllm/bin/vllm")  # which is no cluster setting
    Path("job.yaml").write_text("{extends: rloo.yaml, cluster: {image: c, namespace: c, queue: c}}")
    found = settings.load(load("job.yaml", "cluster.cpu=64"), image="e")
    assert found.cpu == "64"
    assert (found.priority_class, found.context, found.queue, found.namespace, found.image) == (
        "a",
        "b",
        "c",
        "123",
        "e",
    )
    assert found.gpus_per_node == 4


def test_a_secret_in_plain_env_is_refused_without_being_shown(project):
    Path("rlk.yaml").write_text("image: x\nenv: {HF_TOKEN: hunter2}\n")
    with pytest.raises(InputError, match=r"rlk\.yaml:2: env: HF_TOKEN looks like a secret") as refusal:
        settings.load()
    assert "hunter2" not in str(refusal.value)
