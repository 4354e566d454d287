"""`pytest -m gpu`: tiny random models only, so it needs no network."""

import pytest
import torch

from tests.conformance.sameness import assert_same_bits
from tests.support import tiny, tiny_images
from tests.support.running import curve, rlk, train
from tests.support.scoring import score
from tests.text.models.test_decoders import drawn
from tests.text.models.test_paths import FAMILIES, GROUPS, WARM, gradient, one_by_one
from trainer.engine import hardware
from trainer.runs.directory import RunDirectory
from trainer.text.loader import packed_attention_unsupported
from trainer.text.models.language_model import Execution, LanguageModel

DEVICE = "cuda"
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(autouse=True)
def _deterministic_as_in_training():
    before = torch.are_deterministic_algorithms_enabled()
    hardware.make_repeatable(torch.device(DEVICE), 1)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.15)])
def test_the_fast_path_gives_the_gradient_of_each_sequence_alone_on_a_cpu(kind, dtype, tolerance):
    on_cpu, master = (tiny.model(kind, **FAMILIES[kind]).to(device) for device in ("cpu", DEVICE))
    assert packed_attention_unsupported(master, 64) is None
    expected = gradient(on_cpu, one_by_one(on_cpu))
    log_probs = score(WARM, LanguageModel(master, Execution(dtype, shares_prefix=True)), GROUPS).sum(1)
    assert (gradient(master, log_probs.cpu()).cpu() - expected).norm() < tolerance * expected.norm()


@pytest.mark.timeout(600)
def test_the_kernels_the_paged_engine_and_its_graphs_pass_their_checks(tmp_path):
    assert "all checks passed" in rlk("gpu-test", cwd=tmp_path).stdout


def test_it_draws_what_a_cpu_draws():
    model = LanguageModel(tiny.model("llama").to(DEVICE), Execution())
    assert drawn(model, 6) == drawn(LanguageModel(tiny.model("llama"), Execution()), 6)


@pytest.mark.parametrize("case", sorted(path.stem for path in tiny.JOBS.glob("*.yaml")))
def test_stopped_and_resumed_equals_unbroken_in_bf16(project, case):
    tiny_images.write_inputs(project)
    job, settings = f"{case}.yaml", (f"train.device={DEVICE}", "train.precision=bf16")
    train(job, "resumed", *settings, stop_after=2)
    assert_same_bits(train(job, "resumed", *settings), train(job, "unbroken", *settings))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("sharding", ["none", "fsdp"])
def test_two_gpus_take_the_step_of_one(project, sharding):
    rlk("run", "rloo.yaml", "--out=two", "--procs=2", f"--set=train.sharding={sharding}")
    found, expected = (
        curve(run, "train")[0] for run in (RunDirectory(project / "two"), train("rloo.yaml", "one"))
    )
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
