"""A cluster run's journals travel through the volume's agent, which runs on this machine here."""

from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.cluster.kube.test_volume import Connection
from tests.support.running import load, rlk_here, train
from trainer.cli import runs
from trainer.cluster.kube.volume import Volume
from trainer.launch.replay import check_journals, journals_as_an_input, replay_of
from trainer.runs.lock import Lock

STAGES = "train.steps=1", "data.val=null", "first={extends: rloo.yaml, data: {val: null}, train: {steps: 1}}"


@pytest.mark.long
def test_the_journals_of_all_stages_are_fetched_for_a_replay_here_and_uploaded_for_one_there(
    project, monkeypatch
):
    run, job = train("rloo.yaml", "on-the-volume", *STAGES), load("rloo.yaml", *STAGES)
    api = SimpleNamespace(execute=lambda pod, container, command: Connection(command, 10**9, None))
    volume = Volume(api, "pod", "volume", print)
    remote = SimpleNamespace(
        name="far",
        folder=run.path,
        volume=lambda: nullcontext(volume),
        read=lambda name: (run.path / name).read_bytes(),
    )
    monkeypatch.setattr(runs, "open_run", lambda *_: remote)
    assert "this proves the trainer" in rlk_here("rerun", "far", "--verify", "--replay").stdout

    replay = replay_of(Lock.read(run.lock), job, str(run.path))
    assert all(replay.journals) and len(replay.journals) == 2
    volume.upload(journals_as_an_input(replay, job), Path("uploaded").absolute(), lambda count: None)
    check_journals(replay.model_copy(update={"source": "uploaded"}), job)
