from pathlib import Path

import pytest

from tests.support import agents


@pytest.fixture(scope="session")
def agent_models(tmp_path_factory):
    import torch

    torch.set_num_threads(1)
    return agents.write_models(tmp_path_factory.mktemp("agents"))


@pytest.fixture
def project(tmp_path, agent_models, monkeypatch):
    """The current folder, with scripted.yaml, random.yaml and their files."""
    monkeypatch.chdir(agents.write_project(tmp_path / "project", agent_models))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return Path.cwd()
