"""Building the image, and pinning it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from trainer import assets
from trainer.cluster import image


@pytest.mark.parametrize("builder", ["docker", "podman"])
def test_a_pushed_image_is_pinned_and_another_build_is_noticed(project, tmp_path, monkeypatch, builder):
    """The builder is a script here, as tests have no registry; the cluster tests build with buildah."""
    script = tmp_path / builder
    script.write_text(
        f"#!{sys.executable}\nimport sys, pathlib\nwords = sys.argv\n"
        "for flag, text in (('--iidfile', 'sha256:local'), ('--digestfile', 'sha256:pushed')):\n"
        "    if flag in words: pathlib.Path(words[words.index(flag) + 1]).write_text(text)\n"
        "if words[1] == 'inspect': print('other/rlk@sha256:other registry.example/rlk@sha256:pushed')\n"
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    image.build("registry.example/rlk:1", None, None, True, [])
    pinned = "registry.example/rlk:1@sha256:pushed"
    assert image.resolve(None) == image.resolve("registry.example/rlk:1") == (pinned, "sha256:pushed")
    assert (image.resolve("other"), image.mismatch(pinned)) == (("other", None), None)
    Path(image.RECORD).write_text(
        json.dumps(json.loads(Path(image.RECORD).read_text()) | {"rlk": "0.0.1+old"})
    )
    assert "holds rlk 0.0.1+old" in image.mismatch(pinned)


def test_the_image_takes_every_extra_for_users_unless_some_are_named():
    def listed(*extras):
        command = [sys.executable, "images/dependencies.py", *extras]
        done = subprocess.run(command, cwd=assets.ROOT, capture_output=True, text=True)
        return done.stdout + done.stderr

    assert [name in listed("all") for name in ("torch>", "nltk", "diffusers", "pytest")] == [
        True,
        True,
        True,
        False,
    ]
    assert [name in listed("metrics") for name in ("torch>", "nltk", "diffusers")] == [True, True, False]
    assert "fla-core" in listed("all") and "vllm" not in listed("all"), "vLLM has an environment of its own"
    assert [listed(each, "--vllm") for each in ("all", "math,vllm", "metrics")] == ["vllm==0.36.0"] * 2 + [""]
    assert listed("metrics,dev").startswith("there is no extra dev; choose from")
