"""A pod reads back the job that the CLI put into its ConfigMap."""

import base64
import io
import shutil
import sys

import pytest

from tests.cluster.planning import plan
from tests.support.plugins import write_plugin
from tests.support.running import load, train
from trainer import api
from trainer.cluster import settings
from trainer.cluster.plan import RunPlan, Topology
from trainer.errors import InputError
from trainer.launch import plugins, submission
from trainer.launch.prepare import Launch
from trainer.launch.replay import replay_of
from trainer.runs import files
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.runs.reporting.console import Console
from trainer.spec.inputs import Inputs
from trainer.testing import assert_same_bits


@pytest.fixture
def load_in_a_pod(project, tmp_path, monkeypatch):
    config = tmp_path / "mounted"
    monkeypatch.setattr(submission, "CONFIG", config)
    monkeypatch.setattr(submission, "VOLUME", tmp_path / "volume")
    monkeypatch.setattr(submission, "OTHER_VOLUMES", tmp_path / "others")

    def load(planned, run=None):
        values = planned.values()
        files = {name: base64.b64decode(content) for name, content in values["files"].items()}
        files |= {"job.yaml": values["job"].encode(), "launch.json": values["launch"].encode()}
        for name, content in files.items():
            (config / name).parent.mkdir(parents=True, exist_ok=True)
            (config / name).write_bytes(content)
        return submission.load_launch(Console(None, io.StringIO()), run)

    return load


def test_a_pod_gets_the_submitted_inputs_and_origin(load_in_a_pod):
    planned = plan()
    launch = load_in_a_pod(planned)
    assert launch.job.data.train == str(submission.CONFIG / "inputs/prompts.txt")
    assert Inputs(launch.job).hashes() == Inputs(planned.local_job).hashes()
    assert launch.origin == planned.submission.origin


def test_another_runs_export_is_found_on_the_volume_once_it_exists(load_in_a_pod):
    planned = plan("model.name=run:earlier")
    with pytest.raises(InputError, match="the run 'earlier' has no export on the volume"):
        load_in_a_pod(planned)
    export = submission.VOLUME / "runs/earlier/export"
    export.mkdir(parents=True)
    assert load_in_a_pod(planned).job.model.name == str(export)


def test_a_pod_replays_a_cluster_runs_journal_or_an_uploaded_one(load_in_a_pod):
    run = train("rloo.yaml", "run", "train.steps=1", "data.val=null")
    lock, job = Lock.read(run.lock), load("rloo.yaml", "train.steps=1", "data.val=null")

    def planned(source):
        launch = Launch(job, replay=replay_of(lock, job, source))
        return RunPlan.of(launch, settings.load(job), Topology(1, 1), "again", "again")

    of_a_run = planned("run:earlier")
    assert of_a_run.runs_needed() == ["earlier"]
    with pytest.raises(InputError, match=r"runs/earlier/journal/index\.jsonl is missing"):
        load_in_a_pod(of_a_run)
    mounted = shutil.copytree(run.path, submission.OTHER_VOLUMES / "earlier/runs/earlier")
    assert load_in_a_pod(of_a_run).replay.source == str(mounted)

    of_a_folder = planned(str(run.path))
    for folder, item in of_a_folder.uploads.items():
        for file in item.files:
            files.write_bytes(submission.VOLUME / folder / file.relative_to(item.root), file.read_bytes())
    launch = load_in_a_pod(of_a_folder)
    assert not of_a_folder.runs_needed() and launch.replay.source.startswith(str(submission.VOLUME))
    replayed = train(launch, "replayed")
    assert Lock.read(replayed.lock).replay == launch.replay
    assert_same_bits(replayed, run)


@pytest.fixture
def plan_with_a_plugin(project, tmp_path, monkeypatch):
    """Plans on a machine that has the plug-in, which this process then no longer has."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def planned(*overrides):
        sys.path.insert(0, str(write_plugin(tmp_path / "site")))
        found = api.plan(load("flow", "method=toy", *overrides), 0, None, "toy", "toy")
        warnings = plugins.expected_in_the_image(found.job)
        del sys.path[0]
        return found, warnings

    yield planned
    for name in [name for name in sys.modules if name.startswith("rlk_toy")]:
        del sys.modules[name]


def test_a_plugin_that_is_no_requirement_must_be_in_the_image(plan_with_a_plugin, load_in_a_pod):
    planned, (warning,) = plan_with_a_plugin()
    assert "rlk-toy==1.2, which the image must have" in warning
    with pytest.raises(InputError, match=r"rlk-toy==1\.2, which the image lacks"):
        load_in_a_pod(planned)


def test_a_pod_installs_a_required_plugin_before_it_reads_the_job(
    plan_with_a_plugin, load_in_a_pod, monkeypatch
):
    def install(run, wanted, pinned):
        assert (wanted, pinned) == (["RLK_toy>=1"], None)
        write_plugin(run.packages)
        return ["rlk-toy==1.2"]

    monkeypatch.setattr(plugins, "install_requirements", install)
    planned, warnings = plan_with_a_plugin("requirements=[RLK_toy>=1]")
    launch = load_in_a_pod(planned)
    assert (warnings, launch.job.method, launch.pins.requirements) == ([], "toy", ["rlk-toy==1.2"])


def test_a_replaced_pod_takes_the_plugin_from_the_run(
    plan_with_a_plugin, load_in_a_pod, tmp_path, monkeypatch
):
    monkeypatch.delattr(plugins, "install_requirements")
    planned, _ = plan_with_a_plugin("requirements=[rlk-toy]")
    run = RunDirectory(tmp_path / "run")
    write_plugin(run.packages)
    assert load_in_a_pod(planned, run).job.method == "toy"
