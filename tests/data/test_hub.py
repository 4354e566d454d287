"""Hub data sets. The library and its cache are real; a folder for each commit stands in for the hub."""

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
from huggingface_hub import HfApi, constants

from tests.support import hub as stand_in
from tests.support.running import load, prepared, train
from trainer.data import hub
from trainer.errors import InputError, RlkError
from trainer.launch import hub as launch_hub
from trainer.launch.prepare import Launch, at_its_commits, check
from trainer.runs.lock import Lock
from trainer.spec.secrets import withhold_tokens
from trainer.spec.sources import HubData
from trainer.testing.running import run_attempt

OLD, NEW = "d" * 40, "e" * 40
DATA = (
    "data={train: {dataset: sums, config: main}, val: {dataset: sums, config: main, split: test}, "
    "columns: {prompt: question}}"
)


@pytest.fixture
def server(project, monkeypatch):
    """`main` is the commit of that branch, and `asked` counts the requests. With `is_down` they fail."""
    state, real = SimpleNamespace(main=OLD, is_down=False, asked=0), datasets.load.dataset_module_factory
    for commit, question in ((OLD, "c"), (NEW, "b")):
        files = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
        Path(commit).mkdir()
        Path(commit, "README.md").write_text(
            f"---\nconfigs: {json.dumps([{'config_name': 'main', 'data_files': files}])}\n---\n"
        )
        Path(commit, "train.jsonl").write_text('{"question": "a"}\n{"question": "b"}\n')
        Path(commit, "test.jsonl").write_text(json.dumps({"question": question}) + "\n")

    def find(name, revision, **options):
        state.token = options["download_config"] and options["download_config"].token
        state.asked += 1
        if state.is_down:
            return real(name, revision=revision, **options)  # offline, so it falls back as after any error
        commit = state.main if revision == "main" else revision
        module = real(str(project / commit), **options)
        named = module.builder_kwargs | {"dataset_name": name}
        return dataclasses.replace(module, hash=commit, builder_kwargs=named)

    def dataset_info(name, revision):
        state.asked += 1
        return SimpleNamespace(sha=state.main)

    monkeypatch.setattr(datasets.load, "dataset_module_factory", find)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", project / "cache")
    monkeypatch.setattr("trainer.launch.hub.dataset_info", dataset_info)
    monkeypatch.setattr("huggingface_hub.dataset_info", dataset_info)
    return state


def questions(revision, split="test"):
    return list(hub.load(HubData(dataset="sums", config="main", split=split, revision=revision))["question"])


def test_a_hub_data_set_is_read_by_config_and_split_at_a_pinned_commit(server):
    run = train("rloo.yaml", "run", DATA, "train.steps=1")
    assert [sample["prompt"] for sample in run.predictions("val", 1)] == ["c"]
    assert Lock.read(run.lock).job["data"]["train"]["revision"] == OLD
    assert questions(OLD, "train[1:]") == ["b"]
    with pytest.raises(InputError, match=r"cannot load the data set sums \(dev\): Unknown split"):
        questions("main", "dev")


def test_a_token_that_is_withheld_from_users_code_still_reaches_the_hub(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-0123456789")
    with withhold_tokens(()):
        assert questions(OLD) == ["c"]
    assert server.token == "made-up-0123456789"


def test_neither_a_rank_nor_a_resume_asks_the_hub_although_the_branch_has_moved(server):
    launch = Launch(load("rloo.yaml", DATA, "train.steps=1"))
    attempt = prepared(launch, "run")
    server.main = NEW
    assert questions("main") == ["b"]
    server.is_down, server.asked = True, 0
    check(at_its_commits(launch, attempt.run))
    run_attempt(attempt)
    assert [sample["prompt"] for sample in attempt.run.predictions("val", 1)] == ["c"] and server.asked == 0


def test_another_cached_revision_never_stands_in_for_a_commit(server, monkeypatch):
    notices = []
    monkeypatch.setattr(hub, "notify", notices.append)
    assert questions("main") == ["c"] and not notices
    server.is_down = True
    with pytest.raises(InputError, match=f"did not give revision {NEW}, and the cache has {OLD}"):
        questions(NEW)
    assert questions(OLD) == ["c"] and not notices
    assert questions("main") == ["c"] and OLD in notices[0]


@pytest.mark.parametrize(
    ("troubles", "patience", "error"), [([429, 503], 300, InputError), ([503], 0, RlkError)]
)
def test_a_busy_hub_is_asked_again_and_is_no_bad_input(project, monkeypatch, troubles, patience, error):
    """After its troubles the hub knows no such data set, and that is not asked again."""
    with stand_in.serving() as server:
        server.troubles = list(troubles)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(launch_hub, "dataset_info", HfApi(server.url).dataset_info)
        monkeypatch.setattr(launch_hub, "PATIENCE_SECONDS", patience)
        with pytest.raises(RlkError, match="cannot find the data set sums") as raised:
            launch_hub.fetch(load("rloo.yaml", DATA), quiet=True)
    assert type(raised.value) is error and not server.troubles


@pytest.mark.parametrize(("trouble", "error"), [(503, RlkError), (404, InputError)])
def test_another_cached_revision_does_not_hide_that_the_hub_is_busy(server, monkeypatch, trouble, error):
    assert questions("main") == ["c"]
    server.is_down = True
    job = load("rloo.yaml", f"data={{train: {{dataset: sums, config: main, revision: {NEW}}}, val: null}}")
    with stand_in.serving() as real:
        real.troubles = [trouble]
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.dataset_info", HfApi(real.url).dataset_info)
        monkeypatch.setattr(launch_hub, "PATIENCE_SECONDS", 0)
        with pytest.raises(RlkError, match=f"did not give revision {NEW}.*{trouble}") as raised:
            launch_hub.fetch(job, quiet=True)
    assert type(raised.value) is error
