from types import SimpleNamespace

from huggingface_hub import constants
from huggingface_hub.errors import LocalEntryNotFoundError

from trainer.launch import hub
from trainer.spec.sections import ModelSettings
from trainer.spec.sources import HubData


def test_a_mirror_that_lists_a_commit_without_having_it_gives_the_one_that_it_has(monkeypatch):
    def snapshot_download(name, revision, **_):
        if revision != "older":
            raise LocalEntryNotFoundError("404 for the tree of the commit `newer`")
        return f"/cache/{name}/{revision}"

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(hub, "hf_hub_download", lambda name, file, revision: f"/cache/{name}/older/{file}")
    assert hub.snapshot("a/model", ["*.json"]).name == "older"


def test_offline_a_data_set_is_at_the_commit_that_its_branch_last_had(tmp_path, monkeypatch):
    source, answers = HubData(dataset="a/rows"), [SimpleNamespace(sha="c" * 40)]
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path))
    monkeypatch.setattr(hub, "dataset_info", lambda *_, **__: answers.pop())
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert hub._commit_of(source) == "c" * 40


def test_a_check_downloads_a_tokenizer_and_no_weights(tmp_path, monkeypatch):
    wanted = []
    (tmp_path / "tokenizer.json").touch()
    monkeypatch.setattr(hub, "_ask_briefly", lambda *_: {})
    monkeypatch.setattr(hub, "snapshot", lambda name, patterns, *_: wanted.extend(patterns) or tmp_path)
    assert hub.fetch_tokenizer(ModelSettings(name="a/model")) is None
    assert "additional_chat_templates/*.jinja" in wanted and not {"*.safetensors", "*.py"} & set(wanted)
