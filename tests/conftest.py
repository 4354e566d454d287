import compileall
import os
import runpy
from pathlib import Path

import pytest

from tests.support import tiny

ROOT = Path(__file__).resolve().parent.parent
STARTUP = ROOT / "tests" / "support" / "startup"

runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(STARTUP)]))
# Under PYTHONDONTWRITEBYTECODE, each process would otherwise compile the package again.
compileall.compile_dir(ROOT / "trainer", quiet=2)

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ["PATH"] += f"{os.pathsep}{ROOT / '.tools' / 'bin'}"
if not Path("/dev/nvidiactl").exists():  # Triton reads this once, when it is imported
    os.environ["TRITON_INTERPRET"] = "1"
if "RLK_TEST_CLUSTER" not in os.environ:
    os.environ["KUBECONFIG"] = os.devnull


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the conformance suite's tests on three ranks, which are defined in the package."""
    for item in items:
        if "on_three_ranks" in item.fixturenames:
            item.add_marker(pytest.mark.ranks)


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """A folder of tiny random models with a tokenizer each; see trainer/testing/tiny.py."""
    import torch

    torch.set_num_threads(1)
    return tiny.write_models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def project(tmp_path, tiny_models, monkeypatch):
    """The current folder, with `models/` and a small job for each method, such as rloo.yaml."""
    monkeypatch.chdir(tiny.write_project(tmp_path / "project", tiny_models))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return Path.cwd()


@pytest.fixture
def interpreter():
    """For a test that runs Triton's kernels on CPU tensors."""
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("this machine has a GPU; set TRITON_INTERPRET=1 to run kernels on the CPU")


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs the folder of public data sets beside the checkout")
    return folder
