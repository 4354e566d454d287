"""The example plug-in: installed by pip, used through the real command, and put through its own tests."""

import json
import os
import re
import runpy

import pytest
import yaml

from tests.support import example
from tests.support.running import rlk_here
from trainer.runs.directory import RunDirectory
from trainer.testing import curve, rlk, three_ranks

pytestmark = pytest.mark.whole_runs

FILES = {
    str(file.relative_to(example.PACKAGE)): file.read_text()
    for file in example.PACKAGE.rglob("*")
    if file.suffix in (".py", ".toml", ".yaml", ".txt")
}


@pytest.fixture(scope="module", autouse=True)
def site(tmp_path_factory):
    with three_ranks.once(tmp_path_factory, "example-site") as folder:
        if not folder.exists():
            example.install(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", example.search_path(folder))
        yield folder


class TestInstalled(runpy.run_path(str(example.PACKAGE / "tests/test_conformance.py"))["TestReinforce"]):
    """The example's own test class, run here since a second pytest would import torch again."""


def test_the_commands_take_it_as_one_of_their_own(tmp_path, tiny_models, monkeypatch):
    job = example.write_job(tmp_path / "project", tiny_models)
    monkeypatch.chdir(job.parent)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))

    checked = rlk("check", job, "--json", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert json.loads(checked.stdout)["rows"] == {"train": 5, "val": 2}
    imported = {line.rpartition("|")[2].strip() for line in checked.stderr.splitlines()}
    assert "trainer.sdk" in imported and "torch" not in imported

    manifests = yaml.safe_load_all(
        rlk_here("render", job, "--gpus=0", "--set=requirements=[rlk-reinforce]").stdout
    )
    (sent,) = (each["data"] for each in manifests if each and each["kind"] == "ConfigMap")
    assert json.loads(sent["launch.json"])["plugins"] == {"reinforce": "rlk-reinforce==0.1.0"}
    assert yaml.safe_load(sent["job.yaml"])["algorithm"] == {"k": 3, "decay": 0.5}

    rlk("run", job, "--out=run")
    first, second, *_ = curve(RunDirectory(job.parent / "run"), "train")
    assert (first["baseline"], second["baseline"]) == (0, pytest.approx(first["reward"] / 2))
    assert (
        "match: 6 steps agree bit for bit"
        in rlk_here("rerun", "run/run.lock.json", "--verify", "--out=again").stdout
    )


def test_it_imports_only_what_is_offered():
    modules = {
        name for source in FILES.values() for name in re.findall(r"(?:from|import) (trainer\S*)", source)
    }
    assert modules == {"trainer.sdk", "trainer.testing"}


def test_the_guide_shows_exactly_its_files():
    page = (example.ROOT / "docs/internals/write-a-method.md").read_text()
    blocks = dict(re.findall(r"`([\w./]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL))
    assert blocks == FILES
    assert page.count("```python") == sum(name.endswith(".py") for name in FILES)
