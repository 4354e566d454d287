"""How a job's engine, kernels and graphs are chosen, said, locked, and given up."""

import pytest
import torch

from tests.conformance.sameness import assert_same_bits
from tests.support.running import build, curve, load, rlk_here, said, train
from trainer.__main__ import _failure
from trainer.errors import InputError, RlkError
from trainer.runs.lock import Lock
from trainer.text.generation.inference_model import InferenceModel
from trainer.text.generation.kv_cache import CacheShape, DecodeAttention

SHORT = "train={steps: 2, eval_every: null}"


def drawn(run):
    return [sample["completion_ids"] for sample in run.train_samples]


@pytest.fixture
def blind_attention(monkeypatch):
    monkeypatch.setattr(DecodeAttention, "attend", lambda self, query, *_: torch.zeros_like(query))


@pytest.mark.parametrize("job", ["rloo.yaml", "rloo-dapo.yaml", "ppo.yaml"])
def test_auto_takes_the_paged_engine_which_trains_as_the_simple_one_does(project, job):
    truncated = "sampling={top_k: 12, top_p: 0.9, min_p: 0.01, stop: [c d, e], batch_size: 5}"
    auto = train(job, "auto", SHORT, truncated)
    simple = train(job, "simple", SHORT, truncated, "sampling.engine=simple", "sampling.batch_size=64")
    lock = Lock.read(auto.lock)
    assert lock.job["sampling"]["engine"] == "paged"
    assert lock.asked["sampling.engine"] == "auto" and "falling back" not in said(auto)
    assert drawn(auto) == drawn(simple)
    for ours, theirs in zip(curve(auto, "train"), curve(simple, "train"), strict=True):
        assert (
            ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4) and ours["sampler_gap"] < 1e-5
        )
    assert not curve(auto, "train")[0]["kl"], "the KL compares the untruncated distributions"


def test_an_export_decodes_with_the_paged_engine_too(project):
    train("rloo.yaml", "run", SHORT, "train.steps=1", "data.val=null")
    done = rlk_here("predict", "run", "a b")
    assert done.stdout and "falling back" not in done.stderr


def test_auto_says_why_it_falls_back_and_keeps_to_that_on_a_resume(project, blind_attention, monkeypatch):
    run = train("rloo.yaml", "run", SHORT, stop_after=1)
    assert "falling back to sampling.engine=simple: its log-probabilities are" in said(run)
    monkeypatch.delattr(DecodeAttention, "attend")
    assert_same_bits(
        train("rloo.yaml", "run", SHORT), train("rloo.yaml", "simple", SHORT, "sampling.engine=simple")
    )
    assert said(run).count("falling back") == 1


def test_a_fallback_is_repeated_in_the_last_line_and_in_the_report(project, blind_attention):
    last_line = rlk_here("run", "rloo.yaml", f"--set={SHORT}", "--out=run").stdout.splitlines()[-1]
    assert last_line.startswith("finished 2 steps") and "falling back to sampling.engine=simple" in last_line
    rlk_here("report", "run", "--out=report.html")
    assert "falling back to sampling.engine=simple" in (project / "report.html").read_text()


def test_paged_never_falls_back(project, blind_attention):
    with pytest.raises(RlkError, match=r"paged cannot run: its log-prob.*--set sampling.engine=simple\.$"):
        build("rloo.yaml", "sampling.engine=paged")
    with pytest.raises(RlkError, match="t5 is an encoder-decoder"):
        build("rloo-t5.yaml", "sampling.engine=paged")


@pytest.mark.parametrize(
    ("job", "setting", "cause"),
    [
        ("nlpo.yaml", "seed=0", "changes the logits"),
        ("ilql.yaml", "seed=0", "changes the logits"),
        ("rloo.yaml", "evaluation.beams=2", "beams needs the simple engine"),
        ("rloo.yaml", "sampling.share_prefix=false", "always shares a prefix"),
    ],
)
def test_what_the_paged_engine_cannot_do_is_refused_before_a_model_loads(project, job, setting, cause):
    with pytest.raises(InputError, match=cause):
        load(job, "sampling.engine=paged", setting)


def test_a_cache_that_does_not_fit_is_one_line_and_the_simple_engine(project, monkeypatch, capsys):
    def allocate(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate\n...")

    monkeypatch.setattr(CacheShape, "allocate", allocate)
    assert build("rloo.yaml").step(1).metrics["sampler_gap"] < 1e-5
    assert capsys.readouterr().out == (
        "falling back to sampling.engine=simple: the GPU ran out of memory, "
        "of which a lower sampling.kv_cache_gib needs less\n"
    )


def test_kernels_that_are_wrong_or_cannot_run_are_refused_by_name(project, interpreter, monkeypatch):
    # The interpreter's bf16 products are wrong, as a miscompiled kernel's would be.
    with pytest.raises(RlkError, match=r"the kernel paged_attention is .* --set model.kernels=torch"):
        build("rloo.yaml", "model.kernels=triton", dtype="bf16")
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(RlkError, match="Triton needs a GPU"):
        build("rloo.yaml", "model.kernels=triton")


def test_samples_from_stale_weights_are_never_learned_from(project, monkeypatch):
    method = build("rloo.yaml", "model.name=models/llama", "sampling.temperature=1")
    monkeypatch.setattr(InferenceModel, "release", lambda self: None)
    method.step(1)
    monkeypatch.setattr(InferenceModel, "sync", lambda self: None)
    for name, weight in method.policy.named_parameters():
        weight.data *= -5 if "up_proj" in name or "v_proj" in name else 1
    before = {name: weight.clone() for name, weight in method.policy.state_dict().items()}
    with pytest.raises(RlkError, match="away from the trainer's, so nothing was learned"):
        method.step(2)
    torch.testing.assert_close(method.policy.state_dict(), before, atol=0, rtol=0)


def test_a_resume_may_change_the_engine_and_the_lock_notes_it(project):
    train("rloo.yaml", "run", SHORT, stop_after=1)
    run = train("rloo.yaml", "run", SHORT, "sampling.share_prefix=false", "sampling.engine=simple")
    environments = Lock.read(run.lock).stages[0].environments
    assert {step: each.settings["sampling.engine"] for step, each in environments.items()} == {
        0: "paged",
        1: "simple",
    }
    assert drawn(run) == drawn(train("rloo.yaml", "unbroken", SHORT))


@pytest.mark.parametrize(
    ("error", "way_on"),
    [
        (
            torch.AcceleratorError("CUDA error: an illegal memory access\nFor debugging"),
            "model.kernels=torch",
        ),
        (RuntimeError("Triton Error [CUDA]: invalid argument"), "model.kernels=torch"),
    ],
)
def test_a_gpus_error_in_a_step_is_one_line_with_a_way_on(project, error, way_on):
    with pytest.raises(type(error)) as raised:
        raise error
    message = _failure(raised.value, 0, "", type("Run", (), {"path": project})).message
    assert way_on in message and "\n" not in message
